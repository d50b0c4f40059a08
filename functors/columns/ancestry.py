"""What a source was made from, also behind a cache."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from .column import Column, walk
from .source import Source

_RUN_FILE = re.compile(r"[A-Z]+-R([0-9]+)-")


def made_from(source: Source) -> tuple[Source, ...]:
    """Its parents. A cache has none, as it may do without their columns, but it has its source."""
    return source._parents or getattr(source._build, "made_from", ())


def ancestry(source: Source) -> list[Source]:
    """A source and all that it was made from, each once. Followers' checkpoints hold the order."""
    found: dict[int, Source] = {}
    waiting = [source]
    while waiting:
        each = waiting.pop()
        if id(each) not in found:
            found[id(each)] = each
            waiting += made_from(each)
    return list(found.values())


def roots(source: Source) -> list[Source]:
    """The sources that were opened, and not made from others."""
    return [each for each in ancestry(source) if not made_from(each)]


def has_local_ids(source: Source) -> bool:
    """Whether its IDs, or its roots', are names or count from 0 or 1, as any other run's may."""
    lists = [each.train_ids for each in (source, *roots(source))]
    return any(ids.dtype.kind not in "iu" or (len(ids) > 0 and ids.min() <= 1) for ids in lists)


def stored_columns(source: Source) -> list[Column]:
    """All the columns of its roots, whether it uses them or not."""
    bundles = [root._fixed for root in roots(source) if root._fixed is not None]
    return list(walk(column for bundle in bundles for column in bundle.columns.values()))


def files_of(source: Source, columns: Iterable[Column]) -> set[str]:
    """The files that these columns of a source read, and those that its caches stand for."""
    used = list(walk(columns))
    for each in ancestry(source):
        if made_from(each) and not each._parents:
            used += stored_columns(each)
    return {path for column in used for path in column.files()}


def runs_of(files: Iterable[str]) -> set[int]:
    """The run numbers in the files' names, as the European XFEL gives them."""
    names = map(os.path.basename, files)
    return {int(found[1]) for found in map(_RUN_FILE.match, names) if found}
