"""Finding the files of a run that EXtra-data has passed over, because it could not open them.

It only prints their names, and keeps no note. A file that a user has left out looks the same from
here. So a damaged file counts only if the chosen trains or sources lead right up to it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar

from ...errors import DataError
from ...runtime.arrays import Array
from .file_index import FileIndex, read_index

_SEQUENCE = re.compile(r"-S\d+\.h5$")

_listed: ContextVar[bool] = ContextVar("listed", default=False)


@contextlib.contextmanager
def own_list_of_files() -> Iterator[None]:
    """For a caller that has chosen the files itself, and reports those that it has left out."""
    token = _listed.set(True)
    try:
        yield
    finally:
        _listed.reset(token)


def aggregator_of(path: str) -> str:
    """The path without its sequence number."""
    return _SEQUENCE.sub("", path)


def sequences(folder: str) -> dict[str, list[str]]:
    """The sequence files of each aggregator, in their order."""
    found = collections.defaultdict(list)
    for name in sorted(os.listdir(folder)) if os.access(folder, os.R_OK) else ():
        if _SEQUENCE.search(name):
            path = os.path.join(folder, name)
            found[aggregator_of(path)].append(path)
    return found


def passed_over(
    used: Mapping[str, FileIndex], ids: Array, family: Callable[[str], object] | None
) -> dict[str, str]:
    """The reason for each damaged file that would have added to these trains of the `used` files.

    Parameters
    ----------
    family
        Gives the same for aggregators that are opened together, such as a detector's modules.
        One of those may have vanished with all its files.
    """
    if _listed.get() or not len(ids):
        return {}
    damage = functools.cache(_damage)
    own = {aggregator_of(path) for path in used}
    lost: list[str] = []
    for folder in sorted({os.path.dirname(path) for path in used}):
        found = sequences(folder)
        for aggregator in sorted(own & found.keys()):
            lost += _next_to_used(found[aggregator], used, ids, damage)
        if family is not None:
            families = {family(aggregator) for aggregator in own}
            others = [name for name in found.keys() - own if family(name) in families]
            # One sound file among them shows that the user has chosen the sources.
            files = sorted(path for name in others for path in found[name])
            if all(map(damage, files)):
                lost += files
    return {path: damage(path) for path in lost}


def _next_to_used(
    files: Sequence[str], used: Mapping[str, FileIndex], ids: Array, damage: Callable[[str], str]
) -> list[str]:
    """The damaged files of one aggregator, into which the trains `ids` may reach."""
    lost = []
    for at, path in enumerate(files):
        if path not in used or not len(own := used[path].ids[used[path].trusted]):
            continue
        if ids.max() >= own.max():
            lost += _gap(files[at + 1 :], used, damage, entered=ids.max() > own.max())
        if ids.min() <= own.min():
            lost += _gap(files[:at][::-1], used, damage, entered=ids.min() < own.min())
    return lost


def _gap(
    following: Sequence[str], used: Collection[str], damage: Callable[[str], str], entered: bool
) -> list[str]:
    """The damaged files with which these begin. `entered` is whether trains go on toward them."""
    gap: list[str] = []
    for path in following:
        if path in used:
            break
        if not damage(path):
            # The user has left out this sound file, and so perhaps the damaged ones before it.
            return gap if entered else []
        gap.append(path)
    return gap


def _damage(path: str) -> str:
    """Why a file does not open, or else an empty text."""
    try:
        read_index(path, None)
    except DataError as error:
        return str(error)
    return ""
