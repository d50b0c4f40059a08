"""Descriptions of frames, and rows in the form that compiled loops take."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

import trainmap as tm

Array = NDArray[Any]
Name = str | tuple[str, str]
Stored = Callable[[str], Array | None]
Region = tuple[slice, ...]
ActsOn = Literal["frame", "module", "pixel"]

ALL_BITS = 0xFFFFFFFF


def cleaned_field(
    pixels: tm.Field,
    dtype: np.dtype[Any],
    units: str | None,
    stored_dtype: np.dtype[Any] | None = None,
) -> tm.Field:
    """The description of these frames once a step has turned their bad pixels into NaN."""
    stored = dtype if stored_dtype is None else stored_dtype
    cleaned = dataclasses.replace(pixels.without_mask(), has_gaps=True, stored_dtype=stored)
    return dataclasses.replace(cleaned, dtype=dtype, units=units)


def stored_dtype(field: tm.Field) -> np.dtype[Any]:
    """The type that a field's values had before any `Mask`."""
    return field.dtype if field.stored_dtype is None else field.stored_dtype


def plain(field: tm.Field, *dims: str, units: str | None = None, **coords: Array) -> tm.Field:
    """The description of an output that is no image, whatever its shape happens to be."""
    return tm.Field(field.shape, field.dtype, field.framed, None, units, dims, coords, mask_bits=0)


def whole(field: tm.Field) -> Region:
    """The region that covers a frame."""
    return tuple(slice(0, length) for length in field.shape)


def loop_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which a compiled loop gets these values. numba lacks some that NumPy has."""
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    if dtype.char == "e":
        return np.dtype(np.float32)
    return np.dtype(dtype.char)  # In the machine's byte order.


def flat(data: Array) -> Array:
    """Contiguous (row, pixel) values of a type that numba takes. They are copied if need be."""
    values = np.asarray(data)
    dtype = loop_dtype(values.dtype)
    if values.dtype != dtype or not values.flags.c_contiguous:
        copied = tm.scratch(values.shape, dtype)
        copied[...] = values
        values = copied
    return values.reshape(len(values), math.prod(values.shape[1:]))


def floating(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The smallest of float32 and float64 that holds these values."""
    return np.promote_types(dtype, np.float32)


def spread(values: ArrayLike, field: tm.Field, what: str) -> Array:
    """A value for each pixel, given for the whole row or for its last axes."""
    array = np.asarray(values)
    if not array.ndim or array.shape != field.shape[-array.ndim :]:
        raise tm.DataError(
            f"{what} has shape {array.shape}, but the data has {shown(field)}. Give one value for "
            "each pixel of a frame, or of one module."
        )
    return np.broadcast_to(array, field.shape)


def compact(array: Array) -> Array:
    """A view in which the axes that an array was broadcast along have length 1."""
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def shown(field: tm.Field) -> str:
    """A field's shape and modules, for an error message."""
    modules = "" if field.modules is None else f" with the modules {list(field.modules)}"
    return f"rows of shape {field.shape}{modules}"


def finite(value: float, name: str) -> float:
    """An argument as a float. NaN and infinity are refused."""
    if not np.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    return float(value)
