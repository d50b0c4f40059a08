"""Counting lit pixels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.columns.program import Buffer, Program
from ...functors.runtime.arrays import is_loop_ready
from ...functors.runtime.public import suggests_options
from ..pixels import Array, Name, Region, Stored, finite, loop_dtype, plain
from ..units import check_raw_threshold
from . import too_bright
from .masking import NO_FLAGS, Flags
from .pixel_step import PixelStep

_BAND = 8192
_PART_BYTES = 512 << 10  # So many stay in the second cache, beside the pages they come from.


@tm.jit
def _count(
    rows: Array,
    flags: Flags,
    bits: np.uint32,
    threshold: float,
    scaled: bool,
    lit: Array,
    good: Array,
) -> None:
    """For each row, count the good pixels above the threshold, and if `scaled` all good pixels."""
    # It goes backwards, since what the step before has made last is still in the cache.
    for stop in range(rows.shape[1], 0, -_BAND):
        band = slice(max(stop - _BAND, 0), stop)
        for i in range(len(rows)):
            row = rows[i, band]
            # Counters of 32 bits put twice as many pixels in a vector.
            above = there = np.int32(0)
            if len(flags):
                flag = flags[i % len(flags), band]
                for p in range(len(row)):
                    value = row[p]
                    used = np.uint32(flag[p] & bits) == 0
                    above = np.int32(above + ((value > threshold) & used))
                    there = np.int32(there + ((value == value) & used))
            elif scaled:
                for p in range(len(row)):
                    above = np.int32(above + (row[p] > threshold))
                    there = np.int32(there + (row[p] == row[p]))
            else:
                for p in range(len(row)):
                    above = np.int32(above + (row[p] > threshold))
            lit[i] += above
            good[i] += there


class _Threshold(NamedTuple):
    """The threshold for rows of one type."""

    dtype: np.dtype[Any]
    value: np.number[Any] | float


@suggests_options()
class LitPixels(PixelStep[None, _Threshold]):
    """Adds ``lit``: the number of good pixels above a threshold in each frame.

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
        Other bits of the field ``mask`` than those that the source counts, or 0 for none.

    Examples
    --------
    >>> frames = np.array([[0.0, 1.0, 2.0], [np.nan, 0.1, 0.9]])
    >>> lit = tm.trains(frames).apply_frames(kernels.LitPixels(0.7))
    >>> tm.reduce({"lit": tm.Collect("lit")}, lit)["lit"]["value"].values
    array([2, 1])
    """

    acts_on = "module"
    adds_up = True
    _overflows = False

    def __init__(
        self,
        threshold: float,
        *,
        scaled: bool = False,
        field: Name | None = None,
        mask: ArrayLike | None = None,
        mask_bits: int | None = None,
    ) -> None:
        super().__init__(field=field, mask=mask, mask_bits=mask_bits)
        self.threshold = finite(threshold, "The threshold")
        self.scaled = bool(scaled)

    @property
    def revision(self) -> int:
        """Pixels that are too bright for their constants were once left out."""
        return int(self._overflows)

    def prepare(self, field: tm.Field, stored: Stored) -> None:
        check_raw_threshold(field, self.threshold, "LitPixels")
        self._overflows = field.overflows
        if field.size >= 2**31:
            raise tm.DataError(f"LitPixels counts under 2**31 pixels a frame, not {field.size}.")

    def tables_for(self, region: Region, stored: Stored) -> _Threshold:
        return self._threshold_for(loop_dtype(self.pixels.dtype))

    def _threshold_for(self, dtype: np.dtype[Any]) -> _Threshold:
        """The threshold in the data's own type, as NumPy compares it and as is quickest."""
        if dtype.kind == "f":
            return _Threshold(dtype, dtype.type(self.threshold))
        whole, limits = math.floor(self.threshold), np.iinfo(dtype)
        if whole < limits.min:
            return _Threshold(dtype, -np.inf)
        return _Threshold(dtype, dtype.type(min(whole, limits.max)))

    def __call__(self, data: Array, mask: Array | None = None) -> Mapping[str, Array]:
        rows, flags, bits = self._part.masking.rows_and_flags(data, mask)
        threshold = self._part.tables
        if rows.dtype != threshold.dtype:  # A subclass has converted the rows.
            threshold = self._threshold_for(rows.dtype)
        lit, good = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int64)
        _count(rows, flags, bits, threshold.value, self.scaled, lit, good)
        if self._overflows:
            bright = too_bright.count(rows, flags, bits)
            lit += bright
            good += bright
        if not self.scaled:
            return {"lit": lit}
        if self._own_region is None:
            return {"lit": _scaled(lit, good, rows.shape[1])}
        return {"lit": lit, "good_pixels": good}

    def _emit(self, program: Program, data: Buffer, **beside: Buffer | None) -> Buffer:
        mask, (dtype, threshold) = beside.get("mask"), self._part.tables
        if self.scaled or self._overflows or not self._part.masking.has_no_flags(mask):
            return super()._emit(program, data, **beside)
        result, no_bits, field = program.buffer(), np.uint32(0), self.binding.field
        # No table is shared between rows, so a few are counted as soon as they are read.
        read_part = data.read_part if field.dtype == dtype else None
        data.is_taken_in_parts = read_part is not None
        module_bytes = max(field.nbytes // len(field.modules or [0]), 1)
        part_rows = max(_PART_BYTES // module_bytes, 1)

        def add(rows: Array, lit: Array) -> None:
            _count(rows.reshape(len(rows), -1), NO_FLAGS, no_bits, threshold, False, lit, lit)

        def count(block: slice) -> None:
            lit = np.zeros(block.stop - block.start, np.int64)
            result.rows = {"lit": lit}
            if data.rows is None and read_part is not None:
                for start in range(block.start, block.stop, part_rows):
                    part = slice(start, min(start + part_rows, block.stop))
                    add(read_part(part, 0), lit[start - block.start :])
            elif is_loop_ready(data.rows, dtype):
                add(data.rows, lit)
            else:
                result.rows = self(data.rows)

        program.add(count)
        return result

    def after_adding(self, sums: Mapping[str, Array]) -> Mapping[str, Array]:
        if "good_pixels" not in sums:
            return sums
        rest = {name: values for name, values in sums.items() if name != "good_pixels"}
        return rest | {"lit": _scaled(sums["lit"], sums["good_pixels"], self.pixels.size)}

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return plain(field, units="pixels")

    def __repr__(self) -> str:
        return f"LitPixels({self.threshold})"


def _scaled(lit: Array, good: Array, pixels: int) -> Array:
    return np.asarray(lit * pixels / np.where(good > 0, good, np.nan))
