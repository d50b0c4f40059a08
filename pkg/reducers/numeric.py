"""What the compiled reducers share."""

from __future__ import annotations

import math

import numpy as np

from ..functors.columns.field import Field
from ..functors.runtime.arrays import Array

# The loops take this many pixels through all of a batch's rows, so their sums stay in the cache.
STRIP = 2048


def require_real(reducer: object, field: Field) -> None:
    """Refuse a field that does not hold real numbers."""
    if field.dtype.kind not in "biuf" or field.dtype.itemsize > 8:
        raise TypeError(
            f"{reducer!r} needs real numbers of at most 64 bits, but its field holds "
            f"{field.dtype}. Convert it with apply_frames()."
        )


def flat(array: Array) -> Array:
    """Two axes: the first, and all the others. For a state's array this is a view."""
    return array.reshape(len(array), math.prod(array.shape[1:]))


def loop_rows(values: Array) -> Array:
    """Rows as the compiled loops take them: flat, contiguous and of a type that numba knows."""
    dtype = values.dtype
    if dtype.kind == "b":
        values = values.view(np.uint8)
    elif dtype.kind == "f" and dtype.itemsize == 2:
        values = values.astype(np.float32)
    elif not dtype.isnative:
        values = values.astype(dtype.newbyteorder("="))
    return np.ascontiguousarray(values).reshape(len(values), math.prod(values.shape[1:]))


def per_group(array: Array, like: Array) -> Array:
    """One value for each group, shaped to broadcast against an array of the state."""
    return array.reshape((-1,) + (1,) * (like.ndim - 1))
