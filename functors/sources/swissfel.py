"""SwissFEL's channels: groups of ``data`` with their own ``pulse_id``, each with its own gaps."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..columns.bundle import Bundle
from ..columns.column import Column
from ..columns.field import Name
from ..columns.ids import comparable, look_up
from ..errors import DataError
from ..h5.files import opened

_IDS = "pulse_id"

# Opens datasets in some files, given their fields' names and the dataset of their IDs.
Read = Callable[[list[str], Mapping[str, str], str], Bundle]


def _ids_beside(name: str) -> str:
    return posixpath.join(posixpath.dirname(name), _IDS)


def _holds(path: str, name: str) -> bool:
    with opened(path, keep=True) as file:
        return name in file


def is_channel(paths: Sequence[str], name: str | None) -> bool:
    """Whether this is a channel's ``data``, in the first of the files that has it."""
    if name is None or not name.endswith("/data"):
        return False
    holder = next((path for path in paths if _holds(path, name)), None)
    return holder is not None and _holds(holder, _ids_beside(name))


def channels(
    paths: Sequence[str],
    names: Mapping[str, str | None],
    train_ids: ArrayLike | None,
    bare: bool,
    read: Read,
) -> Bundle | None:
    """The datasets, joined by the pulse IDs of each, or None unless they are channels.

    The trains are those of the channel whose IDs `train_ids` names, or else those that all have.
    """
    named = train_ids if isinstance(train_ids, str) else None
    if train_ids is not None and (named is None or posixpath.basename(named) != _IDS):
        return None
    datasets = {key: name for key, name in names.items() if name and is_channel(paths, name)}
    if not datasets:
        return None
    groups = {posixpath.dirname(name) for name in datasets.values()}
    parts: dict[str, Bundle] = {}
    lead = None
    for key, name in names.items():
        own = str(name) if posixpath.dirname(str(name)) in groups else None
        ids_name = named if own is None else _ids_beside(own)
        if name is None or ids_name is None:
            raise DataError(f"{name} has no {_IDS} beside it, unlike the other datasets.")
        holders = [path for path in paths if _holds(path, name)]
        parts[key] = read(holders or list(paths), {key: name}, ids_name)
        if named is not None and ids_name.strip("/") == named.strip("/"):
            lead = parts[key].ids
    lists = comparable([part.ids for part in parts.values()])
    ids = functools.reduce(np.intersect1d, lists) if lead is None else lead
    if all(np.array_equal(lists[0], each) for each in lists):
        ids = next(iter(parts.values())).ids
    elif not len(ids):
        raise DataError(f"The channels {', '.join(sorted(groups))} have no {_IDS} in common.")
    columns: dict[Name, Column] = {}
    hidden = frozenset[Name]().union(*(part.hidden for part in parts.values()))
    for key, part in parts.items():
        wanted, has = comparable([ids, part.ids])
        if not np.array_equal(wanted, has):
            part = part.take(look_up(ids, part.ids, str(names[key])), ids)
        columns |= part.columns
    return Bundle(ids, columns, "bare" if bare else "dict", hidden)
