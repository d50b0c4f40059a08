"""Choosing trains by position, mask or ID."""

from __future__ import annotations

import reprlib
import sys
from typing import Any

import numpy as np

from ..columns.ids import as_ids, comparable, look_up
from ..errors import DataError
from ..runtime.arrays import Array


def summary(value: object) -> str:
    """A short text for an argument of a step."""
    if isinstance(value, slice):
        parts = ["" if part is None else str(part) for part in (value.start, value.stop)]
        return ":".join(parts + ([] if value.step is None else [str(value.step)]))
    if isinstance(value, tuple):
        return ", ".join(map(summary, value))
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    if getattr(value, "ndim", 0):
        return f"<{np.size(value)} values>"  # type: ignore[arg-type]
    return reprlib.repr(value).split("\n")[0]


def positions(which: Any, ids: Array) -> Array:
    """The positions that a slice, list or mask stands for."""
    if isinstance(which, slice):
        return np.arange(len(ids))[which]
    if (extra_data := sys.modules.get("extra_data")) is not None:
        if isinstance(which, extra_data.by_id):
            return with_ids(which.value, ids)
        if isinstance(which, extra_data.by_index):
            return positions(which.value, ids)
    index = np.atleast_1d(which)
    if index.ndim != 1 or (index.size and index.dtype.kind not in "biu"):
        raise TypeError(
            f"Trains are chosen by a slice, positions or a mask, not by {summary(which)}. "
            "Use .by_id() for IDs and .select() for fields."
        )
    if index.dtype.kind == "b":
        if "trainId" in getattr(which, "coords", ()):  # A labelled mask goes by its IDs.
            own, chosen = comparable([ids, as_ids(which["trainId"].values)[index]])
            return np.isin(own, chosen).nonzero()[0]
        if len(index) != len(ids):
            raise IndexError(f"The mask has {len(index)} entries for {len(ids)} trains.")
        return index.nonzero()[0]
    outside = index[(index >= len(ids)) | (index < -len(ids))]
    if len(outside):
        raise IndexError(f"There is no position {outside[0]} in {len(ids)} trains. Is it an ID?")
    return np.arange(len(ids))[index.astype(np.int64)]


def with_ids(wanted: Any, ids: Array) -> Array:
    """The positions of the trains with these IDs."""
    if isinstance(wanted, slice):
        keep = np.ones(len(ids), bool)
        if wanted.start is not None:
            keep &= ids >= np.asarray(wanted.start).item()
        if wanted.stop is not None:
            keep &= ids < np.asarray(wanted.stop).item()
        return keep.nonzero()[0][:: wanted.step]
    if isinstance(wanted, set | frozenset):
        wanted = sorted(wanted)
    wanted = as_ids(wanted if np.ndim(wanted) else [wanted])
    found = look_up(wanted, ids, "The source")
    if (found < 0).any():
        raise DataError(
            f"The source has no train {wanted[found < 0][0]} ({(found < 0).sum()} of the "
            f"{len(wanted)} IDs are absent). To pass over those, use "
            "source[np.isin(source.train_ids, ids)]."
        )
    return found
