"""Descriptions of frames, and rows in the form that compiled loops take."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

import trainmap as tm

from ..functors.runtime.declared import fingerprinted

Array = NDArray[Any]
Name = str | tuple[str, str]
Stored = Callable[[str], Array | None]

ALL_BITS = 0xFFFFFFFF


@fingerprinted("Cleaned")
class Cleaned(tm.Field):
    """A field whose bad pixels are NaN already, so that later kernels leave the mask unread."""

    @classmethod
    def of(cls, field: tm.Field, **changes: Any) -> Self:
        own = {each.name: getattr(field, each.name) for each in dataclasses.fields(field)}
        return cls(**own | changes)


def plain(field: tm.Field, *dims: str, units: str | None = None, **coords: Array) -> tm.Field:
    """The description of an output that is no image, whatever its shape happens to be."""
    return tm.Field(field.shape, field.dtype, field.framed, None, units, dims, coords)


def flat(data: Array) -> Array:
    """Contiguous (row, pixel) values of a type that numba takes. They are copied if need be."""
    values = np.asarray(data)
    dtype = values.dtype if values.dtype.isnative else values.dtype.newbyteorder("=")
    if dtype.char in "?e":
        dtype = np.dtype(np.uint8 if dtype.kind == "b" else np.float32)
    if values.dtype is not dtype or not values.flags.c_contiguous:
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


def shown(field: tm.Field) -> str:
    modules = "" if field.modules is None else f" with the modules {list(field.modules)}"
    return f"rows of shape {field.shape}{modules}"


def finite(value: float, name: str) -> float:
    if not np.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def compact(array: Array) -> Array:
    """Each value of a broadcast array once."""
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def __getattr__(name: str) -> Any:
    if name != "PixelStep":
        raise AttributeError(name)
    from .pixel_step import PixelStep

    return PixelStep
