"""The steps that bring the signal, I0 and the flags of a scan into one form."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ..pixels import Array, Stored, plain
from ..steps.regions import RoiSums, region_mask

SIGNAL = "scan_signal"


class Renamed(tm.Step):
    """A number or a profile is the signal as it is."""

    def bind(self, field: tm.Field, stored: Stored) -> tm.Step:
        self.rows = field
        return self

    def __call__(self, data: Array) -> dict[str, Array]:
        return {SIGNAL: data}

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return dataclasses.replace(self.rows, dtype=field.dtype)


class MeanOfImage(RoiSums):
    """The mean of the good pixels in a region, which is summed module by module.

    Modules see different parts of the pattern, so a frame that lacks one of them gives NaN.
    """

    acts_on = "module"
    adds_up = True

    def __init__(self, roi: object, mask: ArrayLike | None, mask_bits: int | None) -> None:
        super().__init__({"roi": roi}, mask=mask, mask_bits=mask_bits)

    def members(self, field: tm.Field) -> tuple[Array, list[Array]]:
        chosen = region_mask(self.regions["roi"], field, "The ROI") & ~self.fixed(field)
        pixels = np.flatnonzero(chosen)
        if not len(pixels):
            raise tm.DataError("The mask leaves no pixel of the ROI. Nonzero means bad.")
        module = pixels // (field.size // len(field.modules or [0]))
        names, starts = np.unique(module, return_index=True)
        return names, np.split(pixels, starts[1:])

    def after_adding(self, totals: Mapping[str, Array]) -> Mapping[str, Array]:
        if SIGNAL in totals:  # A call on whole frames has finished them itself.
            return totals
        sums, counts = totals["roi_sum"], totals["roi_pixels"]
        good_pixels = np.where(counts.all(axis=1), counts.sum(axis=1), np.nan)
        return {SIGNAL: sums.sum(axis=1) / good_pixels}

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return plain(field, units=self.pixels.units)


@dataclasses.dataclass
class Unpadded(tm.Step):
    """NaN in the slots that hold no pulse."""

    padding: float
    slots: tm.Field

    def __call__(self, data: Array) -> Array:
        return np.where(data == self.padding, np.nan, _floats(data))

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return dataclasses.replace(self.slots, dtype=field.dtype)


@dataclasses.dataclass
class Flags(tm.Step):
    """1 or 0, and NaN where it is unknown."""

    inverted: bool

    def __call__(self, data: Array) -> Array:
        values = _floats(data)
        return np.where(np.isnan(values), np.nan, (values != 0) != self.inverted)


@dataclasses.dataclass
class SumOfSlots(tm.Step):
    """The sum over the slots of a train that hold a pulse."""

    padding: float | None
    units: str | None

    def __call__(self, data: Array) -> Array:
        slots = _floats(data).reshape(len(data), math.prod(data.shape[1:]))
        if self.padding is not None:
            slots = np.where(slots == self.padding, np.nan, slots)
        return _sum_of_known(slots, axis=1)

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return plain(field, units=self.units)


def sum_of_pulses(index: int, train_id: object, pulses: Array) -> Array:
    """The kernel that sums a source with a row for each pulse over its train."""
    return _sum_of_known(_floats(pulses), axis=0)


def _sum_of_known(values: Array, axis: int) -> Array:
    """The sum without NaN, or NaN if there is nothing else."""
    return np.where(np.isnan(values).all(axis), np.nan, np.nansum(values, axis))


def _floats(values: Array) -> Array:
    return np.asarray(np.ma.filled(values.astype(float), np.nan))
