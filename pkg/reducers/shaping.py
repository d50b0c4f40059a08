"""Small conversions on the way into a reducer and out of it."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import numpy as np

from ..functors.runtime.arrays import Array, is_masked

T = TypeVar("T")


def changed(reducer: T, **attributes: Any) -> T:
    """A copy with other attributes."""
    result = copy.copy(reducer)
    vars(result).update(attributes)
    return result


def floats(values: Array) -> Array:
    """Contiguous float64, with NaN for what is masked."""
    result = np.ascontiguousarray(values, np.float64)
    return np.where(np.ma.getmaskarray(values), np.nan, result) if is_masked(values) else result


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype.newbyteorder("=")


def with_gaps(values: Array, gaps: Array) -> Array:
    """`values` with NaN in the `gaps`, in the smallest type that keeps the others exact.

    Without gaps they stay as they are. Text gets empty strings instead, and times NaT.
    """
    if not gaps.any():
        return values
    if values.dtype.kind in "USMm":
        return np.where(gaps, np.array("", values.dtype), values)
    dtype = values.dtype if values.dtype.kind == "f" else np.result_type(values.dtype, np.float32)
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        large = (values > 2**53) | (values < -(2**53))
        dtype = np.dtype(object) if (large & ~gaps).any() else dtype
    result = values.astype(dtype)
    result[np.broadcast_to(gaps, values.shape)] = np.nan
    return result
