"""Choosing trains by position, mask, ID or chance."""

from __future__ import annotations

import hashlib
import numbers
import operator
import sys
from typing import Any

import numpy as np

from ..columns import labels
from ..columns.ids import are_positions, as_ids, comparable, look_up
from ..errors import DataError
from ..runtime.arrays import Array
from .arguments import summary


def positions(which: Any, ids: Array) -> Array:
    """The positions that a slice, list or mask stands for."""
    if isinstance(which, slice):
        return np.arange(len(ids))[which]
    if (extra_data := sys.modules.get("extra_data")) is not None:
        if isinstance(which, extra_data.by_id):
            return with_ids(which.value, ids)
        if isinstance(which, extra_data.by_index):
            return positions(which.value, ids)
    flags = labels.flags_of(which) if labels.is_pandas(which) or labels.is_xarray(which) else None
    if flags is not None and (own_ids := _ids_of_mask(which, ids)) is not None:
        return flagged_by_label(own_ids, flags, ids).nonzero()[0]
    index = np.atleast_1d(which if flags is None else flags)
    if index.ndim != 1 or (index.size and index.dtype.kind not in "biu"):
        raise TypeError(
            f"Trains are chosen by a slice, positions or a mask, not by {summary(which)}. "
            "Use .by_id() for IDs, .select() for fields and .roi() for pixels."
        )
    if index.dtype.kind == "b":
        if len(index) != len(ids):
            raise IndexError(f"The mask has {len(index)} entries for {len(ids)} trains.")
        return index.nonzero()[0]
    outside = index[(index >= len(ids)) | (index < -len(ids))]
    if len(outside):
        raise IndexError(f"There is no position {outside[0]} in {len(ids)} trains. Is it an ID?")
    return np.arange(len(ids))[index.astype(np.int64)]


def _ids_of_mask(mask: labels.Labelled, ids: Array) -> Array | None:
    """The train IDs with which a pandas or xarray mask is labelled, if it is."""
    given = labels.row_labels(mask)
    if labels.is_pandas(mask) and labels.is_per_frame(given):
        raise TypeError("This mask has a flag for each frame. Use .frames(mask) for it.")
    if given:
        return given["trainId"] if mask.ndim == 1 else None
    if labels.is_pandas(mask) and mask.index.nlevels == 1 and not are_positions(ids):
        # EXtra-data's data_counts() leaves its index of train IDs without a name.
        index: Array = mask.index.to_numpy()
        is_default = index.dtype.kind in "iu" and are_positions(index)
        if not is_default and not set(ids.tolist()).isdisjoint(index.tolist()):
            return index
    return None


def flagged_by_label(mask_ids: Array, flags: Array, ids: Array) -> Array:
    """For each train, whether a mask that is labelled by train ID has it, and is true there."""
    own, listed = comparable([ids, as_ids(mask_ids)])
    if len(own) and len(listed) and are_positions(own) and not np.isin(own, listed).any():
        raise DataError(
            f"The mask is labelled with the trains {listed[0]} to {listed[-1]}, but the source has "
            "no train IDs and counts from 0. Give it some with train_ids=, or pass the mask's "
            "values alone to go by position."
        )
    return np.isin(own, listed[flags])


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


def sample(ids: Array, present: Array, rate: float, seed: int) -> Array:
    """The positions of the trains whose lot is below `rate`, and of at least one with data."""
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 < rate <= 1:
        raise ValueError(f"rate is a fraction above 0 and at most 1, not {rate!r}.")
    lots = _lots(ids, operator.index(seed))
    chosen = lots < rate
    candidates = present.nonzero()[0] if present.any() else np.arange(len(ids))
    if len(candidates):
        chosen[candidates[lots[candidates].argmin()]] = True
    return chosen.nonzero()[0]


def _bits(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:8])


def _lots(ids: Array, seed: int) -> Array:
    """A number in [0, 1) for each ID. Stored samples rely on it, so it must never change."""
    if ids.dtype.kind == "U":
        state = np.array([_bits(name) for name in ids.tolist()], np.uint64)
    else:
        state = ids.astype(np.uint64)
    state = state * np.uint64(0x9E3779B97F4A7C15) + np.uint64(_bits(f"sample {seed}"))
    # These are the three rounds of SplitMix64.
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    lots: Array = (state >> np.uint64(11)) / 2.0**53
    return lots
