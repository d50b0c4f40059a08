"""The base of the steps that list the few pixels of a frame that are not dark."""

from __future__ import annotations

import math

import numpy as np

import trainmap as tm

from ...functors.columns.program import Buffer, Program
from ...functors.events.call import Found, NotesBadPixels
from ..pixels import ALL_BITS, Array, Region
from .pixel_step import PixelStep, Prepared, Tables


class ListingStep(PixelStep[Prepared, Tables], NotesBadPixels):
    """It takes a module at a time, and notes its bad pixels in the same pass."""

    @property
    def bad_bits(self) -> int:
        if self.mask_bits is None:
            return self.binding.field.mask_bits or ALL_BITS
        return super().bad_bits

    def first_pixel(self, region: Region) -> int:
        """The flat index at which a module's region begins."""
        return (region[0].start or 0) * math.prod(self.pixels.shape[1:]) if region else 0

    def listed(self, data: Array, mask: Array | None, dark: Array, wanted: Array) -> Found:
        """The ``pixel`` and ``value`` of the good pixels in the bitmap `wanted` that are not dark.

        `dark` has the least and the greatest value of a dark pixel, in the type that loops get.
        The two arrays are small parts of large buffers, so keep copies of them.
        """
        from .sparse_loops import AHEAD, list_pixels

        rows, flags, bits = self._part.masking.rows_and_flags(data, mask)
        pixel = tm.scratch((rows.size + AHEAD,), np.int32)
        value = tm.scratch((rows.size,), rows.dtype)
        per_frame = np.empty(len(rows), np.int64)
        bad = np.empty((len(rows), len(wanted)), np.uint64)
        found = list_pixels(rows, flags, bits, dark, wanted, (pixel, value, per_frame, bad))
        return Found({"pixel": pixel[:found], "value": value[:found]}, per_frame, bad)

    def _emit(self, program: Program, data: Buffer, **beside: Buffer | None) -> Buffer:
        return tm.Step._emit(self, program, data, **beside)
