"""Small conversions on the way into a reducer and out of it."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import numpy as np

from ..functors.columns.field import Name
from ..functors.runtime.arrays import Array, is_masked

T = TypeVar("T")


def changed(reducer: T, **attributes: object) -> T:
    """A copy with other attributes."""
    result = copy.copy(reducer)
    vars(result).update(attributes)
    return result


def field_name(option: str, name: Name) -> Name:
    """The argument of an option that takes a field's name, and not the values themselves."""
    if not isinstance(name, str | tuple):
        raise TypeError(
            f"{option}= takes the name of a field, not a {type(name).__name__}. Join the values "
            "in first, as tm.trains({'data': ..., 'name': values})."
        )
    return name


def joined_units(first: str | None, sign: str, second: str | None) -> str | None:
    """The units of a product or a quotient, if both are known."""
    if not (first and second):
        return None
    if not second.isalpha():
        second = f"({second})"
    return f"{first} {sign} {second}"


def floats(values: Array) -> Array:
    """Contiguous float64, with NaN for what is masked."""
    result = np.ascontiguousarray(values, np.float64)
    return np.where(np.ma.getmaskarray(values), np.nan, result) if is_masked(values) else result


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in this machine's byte order."""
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
