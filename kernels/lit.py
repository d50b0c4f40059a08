"""Counting lit pixels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import trainmap as tm

from ..functors.runtime.declared import fingerprinted
from .pixel_step import PixelStep
from .pixels import Array, Stored, finite, flat, plain


@tm.jit
def _count(rows: Any, flags: Any, bits: Any, threshold: Any, scaled: bool) -> Any:
    lit, good = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        row = rows[i]
        # Counters of 32 bits put twice as many pixels in a vector.
        above = there = np.int32(0)
        if len(flags):
            flag = flags[i % len(flags)]
            for p in range(len(row)):
                x, used = row[p], np.uint32(flag[p] & bits) == 0
                above = np.int32(above + ((x > threshold) & used))
                there = np.int32(there + ((x == x) & used))
        else:
            for p in range(len(row)):
                above = np.int32(above + (row[p] > threshold))
            for p in range(len(row) if scaled else 0):
                there = np.int32(there + (row[p] == row[p]))
        lit[i], good[i] = above, there
    return lit, good


@fingerprinted("LitPixels", "scaled threshold")
class LitPixels(PixelStep):
    """Adds ``lit``: the number of good pixels above a threshold in each frame.

    A stored ``mask`` beside the data is read and honoured. It can cost more than the data, so
    pass ``mask_bits=0`` where bad pixels are NaN already or `mask` covers them.

    Parameters
    ----------
    threshold
        In the units of the data. About 0.7 photons is usual.
    scaled
        Whether to scale the count by all pixels over good pixels. It is then a float, and NaN
        for a frame without a good pixel.
    field
        The field with the frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        The bits of the ``mask`` field that make a pixel bad: by default all, and 0 to leave the
        field unread. After `Mask`, `Correct`, `CommonMode` or `Photons` the default is 0.

    Examples
    --------
    >>> frames = np.array([[0.0, 1.0, 2.0], [np.nan, 0.1, 0.9]])
    >>> lit = tm.trains(frames).apply_frames(kernels.LitPixels(0.7))
    >>> tm.reduce({"lit": tm.Collect("lit")}, lit)["lit"]["value"].values
    array([2, 1])
    """

    def __init__(self, threshold: float, *, scaled: bool = False, **masks: Any) -> None:
        super().__init__(**masks)
        self.threshold = finite(threshold, "The threshold")
        self.scaled = bool(scaled)

    def prepare(self, field: tm.Field, stored: Stored) -> None:
        if field.size >= 2**31:
            raise tm.DataError(f"LitPixels counts under 2**31 pixels a frame, not {field.size}.")

    def __call__(self, data: Array, mask: Array | None = None) -> dict[str, Array]:
        rows = flat(data)
        lit, good = _count(rows, *self.flags(data, mask), self._level(rows.dtype), self.scaled)
        if self.scaled:
            return {"lit": lit * rows.shape[1] / np.where(good > 0, good, np.nan)}
        return {"lit": lit}

    def _level(self, dtype: np.dtype[Any]) -> Any:
        """The threshold in the data's own type, as NumPy compares it and as is quickest."""
        if dtype.kind == "f":
            return dtype.type(self.threshold)
        whole, limits = math.floor(self.threshold), np.iinfo(dtype)
        return -np.inf if whole < limits.min else dtype.type(min(whole, limits.max))

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return plain(field, units="pixels")

    def __repr__(self) -> str:
        return f"LitPixels({self.threshold})"
