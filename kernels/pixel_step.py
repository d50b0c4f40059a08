"""The base of the steps on pixels, and their masks."""

from __future__ import annotations

import copy
import operator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ..functors.runtime.declared import fingerprinted
from .pixels import ALL_BITS, Array, Cleaned, Name, Stored, compact, flat, floating, spread

_NO_FLAGS = np.zeros((0, 0), np.uint32)


@tm.jit
def blank(rows: Any, flags: Any, bits: Any, out: Any) -> None:
    for i in range(len(rows)):
        row, to = rows[i], out[i]
        if len(flags):
            flag = flags[i % len(flags)]
            for p in range(len(row)):
                x = row[p]
                to[p] = np.nan if flag[p] & bits else x
        else:
            for p in range(len(row)):
                to[p] = row[p]


@fingerprinted("PixelStep", "_bits _static field mask mask_bits needs pixels wants")
class PixelStep(tm.Step):
    """A step that leaves out NaN, masked values, a fixed mask and the ``mask`` field.

    Attributes
    ----------
    pixels
        The description of the frames that the step is bound to.
    """

    pixels: tm.Field
    has_own_bits = False  # Whether `mask_bits` has a use without the field.
    _bits: int
    _static: Array

    def __init__(
        self,
        *,
        field: Name | None = None,
        mask: ArrayLike | None = None,
        mask_bits: int | None = None,
    ) -> None:
        if mask is not None and np.ndim(mask) == 0:
            raise TypeError(
                "mask= takes an array that is nonzero at bad pixels. To leave the stored mask "
                "unread, pass mask_bits=0."
            )
        if mask_bits is not None and not -ALL_BITS - 1 <= operator.index(mask_bits) <= ALL_BITS:
            raise ValueError(f"mask_bits must fit in 32 bits, unlike {mask_bits}.")
        self.field = field
        self.mask = None if mask is None else np.asarray(mask) != 0
        self.mask_bits = mask_bits

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        name = type(self).__name__
        if field.dtype.kind not in "biuf" or field.dtype.itemsize > 8:
            raise tm.DataError(f"{name} works on real numbers, not on {field.dtype}.")
        bound = copy.copy(self)  # The step may be added to other sources too.
        bound.pixels = field
        bound.prepare(field, stored)
        if dict(zip(bound.pixels.axes, bound.pixels.shape, strict=True)).get("data_gain", 1) > 1:
            raise tm.DataError(
                f"{name} would take the gain plane of raw data for pixels. Apply Correct first, "
                "or keep the signal plane with roi(0)."
            )
        bound._bits = ALL_BITS if self.mask_bits is None else int(self.mask_bits) & ALL_BITS
        if self.mask_bits and not self.has_own_bits:
            bound.needs = (*bound.needs, "mask")
        elif self.mask_bits or (self.mask_bits is None and not isinstance(field, Cleaned)):
            bound.wants = (*bound.wants, "mask")
        bound._static = _NO_FLAGS
        if bound.mask is not None:
            bound._static = bound.fixed(bound.pixels).astype(np.uint32, order="C").reshape(1, -1)
        return bound

    def prepare(self, field: tm.Field, stored: Stored) -> None:
        """Check the data and make the tables for it. This is called on a copy of the step."""

    def fixed(self, field: tm.Field) -> Array:
        """For each pixel, whether `mask` has it."""
        if self.mask is None:
            return np.zeros(field.shape, bool)
        return spread(self.mask, field, f"The mask of {type(self).__name__}")

    def flags(self, data: Array, mask: Array | None) -> tuple[Array, np.uint32]:
        """Flags for no row, for all rows alike or for each, and the bits that mark a bad pixel."""
        if not hasattr(self, "pixels"):
            raise TypeError(f"Use {type(self).__name__} as tm.trains(x).apply_frames(step).")
        if mask is not None:
            if mask.shape != data.shape or mask.dtype.kind not in "biu":
                raise tm.DataError(
                    f"The field mask has {mask.dtype} rows of shape {mask.shape[1:]}, which are no "
                    f"flags for data of shape {data.shape[1:]}. Pass mask_bits=0 to go without it."
                )
            if mask.dtype != np.uint32 or np.ma.isMaskedArray(mask):
                words = mask.astype(np.uint32) * np.uint32(ALL_BITS if mask.dtype == bool else 1)
                mask = np.ma.filled(words, ALL_BITS)  # Where no mask was stored, no pixel is safe.
            elif not mask.strides[-1] and not compact(mask).any():
                mask = None
        if not np.ma.isMaskedArray(data):
            if mask is None:
                return self._static, np.uint32(1)
            if not len(self._static):
                return flat(mask), np.uint32(self._bits)
        flags = tm.scratch((len(data), self.pixels.size), np.uint32)
        np.bitwise_and(0 if mask is None else flat(mask), np.uint32(self._bits), out=flags)
        if len(self._static):
            flags |= self._static
        if np.ma.isMaskedArray(data):
            flags |= flat(np.ma.getmaskarray(data))
        return flags, np.uint32(ALL_BITS)

    def cleaned(self, data: Array, mask: Array | None) -> Array:
        """A copy of the data as floats of (row, pixel), with NaN in the bad pixels."""
        rows = flat(data)
        out = tm.scratch(rows.shape, floating(rows.dtype))
        blank(rows, *self.flags(data, mask), out)
        return out

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"
