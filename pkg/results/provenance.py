"""Where a result came from."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import json
import os
import re
from collections.abc import Iterable

from .._version import VERSION
from ..functors.columns.column import Column, walk
from ..functors.columns.source import Source
from ..functors.columns.stored import Stored
from ..functors.h5.stack import Stack
from ..functors.runtime.arrays import Array
from .overlap import EVERYWHERE, describe_trains
from .settings import settings_of

_LIBRARIES = ("numpy", "numba", "h5py", "extra_data", "xarray", "pyFAI")
_RUN_FILE = re.compile(r"[A-Z]+-R([0-9]+)-")


def provenance(source: Source, columns: Iterable[Column]) -> dict[str, str]:
    """Attributes for a dataset: the selection in words, and all else as JSON."""
    sources = _with_parents(source)
    files = sorted({path for column in walk(columns) for path in column.files()})
    return {
        "files": json.dumps(files),
        "selection": repr(source).partition("\n")[0][1:-1],
        "settings": json.dumps(settings_of(sources)),
        "train_ids": describe_trains(source.train_ids[source._present], _scopes(sources)),
        "versions": json.dumps({"trainmap": VERSION, **_versions()}),
    }


def _with_parents(source: Source) -> list[Source]:
    """A source and all that it was made from, each once."""
    found = {id(source): source}
    waiting = [source]
    while waiting:
        new = {id(each): each for each in waiting.pop()._parents if id(each) not in found}
        found |= new
        waiting += new.values()
    return list(found.values())


def _scopes(sources: list[Source]) -> list[str]:
    """Where the first source's IDs name a train: in a run, in a dataset, or everywhere."""
    roots = [each for each in sources if not each._parents]
    columns = list(walk(column for root in roots for column in root._bind().columns.values()))
    if not any(_are_local(each.train_ids) for each in (sources[0], *roots)):
        names = {os.path.basename(path) for column in columns for path in column.files()}
        runs = {f"run {int(found[1])}" for found in map(_RUN_FILE.match, names) if found}
        return sorted(runs) or [EVERYWHERE]
    scopes = set()
    for column in columns:
        if isinstance(column, Stored) and isinstance(column.store, Stack):
            # Two datasets of one file are two series of rows.
            parts = column.store.parts
            scopes |= {f"{os.path.realpath(part.path)}:{part.name.lstrip('/')}" for part in parts}
        else:
            scopes |= set(map(os.path.realpath, column.files()))
    return sorted(scopes)


def _are_local(ids: Array) -> bool:
    """Whether IDs are names, or count from 0 or 1, as those of any other run may do too."""
    return ids.dtype.kind not in "iu" or (len(ids) > 0 and ids.min() <= 1)


@functools.cache
def _versions() -> dict[str, str]:
    """Those of the installed libraries. Which are loaded by now differs between equal calls."""
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
