"""Small array helpers that the columns share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]


def starts(counts: Array) -> Array:
    """Where each run begins, when runs of these lengths lie end to end."""
    result: Array = counts.cumsum() - counts
    return result


def expand(counts: Array) -> tuple[Array, Array]:
    """For each row of runs that lie end to end: which run it is in, and its place there."""
    run = np.arange(len(counts)).repeat(counts)
    return run, np.arange(len(run)) - starts(counts)[run]


def occurrences(values: Array) -> Array:
    """For each value, how often it has come before."""
    order = np.argsort(values, kind="stable")
    result = np.empty(len(values), np.int64)
    result[order] = expand(np.unique(values, return_counts=True)[1])[1]
    return result


def is_masked(array: object) -> bool:
    """Whether this is a masked array, without importing ``numpy.ma`` for plain ones."""
    return type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)


def is_loop_ready(rows: object, dtype: DTypeLike) -> bool:
    """Whether these are plain rows of that type, which a compiled loop can take as they are."""
    return type(rows) is np.ndarray and rows.dtype == dtype and rows.flags.carray


def is_broadcast(rows: object) -> bool:
    """Whether these are flags that repeat over pixels, as in the mask of a raw detector."""
    if type(rows) is not np.ndarray or rows.ndim < 2 or rows.strides[-1]:
        return False
    return rows.dtype.kind in "bu" and not rows.flags.writeable and rows.size > 0


def compact_rows(rows: Array) -> Array:
    """A view in which the axes that each row was broadcast along have length 1."""
    return rows[:, *(slice(None) if stride else slice(1) for stride in rows.strides[1:])]


def blank(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Absent values: NaN where the type has it, and otherwise a masked array."""
    if dtype.kind in "fc":
        return np.full(shape, np.nan, dtype)
    return np.ma.MaskedArray(np.zeros(shape, dtype), mask=True)


def concatenate(arrays: Sequence[Array]) -> Array:
    """``np.concatenate`` that keeps masks, and keeps broadcast flags broadcast."""
    if len(arrays) and all(map(is_broadcast, arrays)):
        compact = [compact_rows(array) for array in arrays]
        shapes = {(a.shape[1:], c.shape[1:]) for a, c in zip(arrays, compact, strict=True)}
        if len(shapes) == 1:
            joined = np.concatenate(compact)
            return np.broadcast_to(joined, (len(joined), *arrays[0].shape[1:]))
    join: Any = np.ma.concatenate if any(map(is_masked, arrays)) else np.concatenate
    result: Array = join(arrays)
    return result


def absent(array: Array) -> Array | None:
    """Where values are masked or NaN, or None if the array can hold neither."""
    mask: Array | None = np.ma.getmaskarray(array) if is_masked(array) else None
    if array.dtype.kind not in "fc":
        return mask
    nan: Array = np.isnan(np.asarray(array))
    return nan if mask is None else nan | mask


def unknown(labels: Array) -> Array | None:
    """`absent` for one value a row, of any type: None, NaT and pandas' NA count as well."""
    if labels.dtype.hasobject:
        items = labels.tolist()
        return np.array([x is None or type(x).__name__ == "NAType" or x != x for x in items], bool)
    if labels.dtype.kind in "mM":
        never: Array = np.isnat(np.asarray(labels)) | np.ma.getmaskarray(labels)
        return never
    return absent(labels)
