"""Counting the photons in each pixel."""

from __future__ import annotations

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ..pixels import Array, Name, Stored, cleaned_field, finite
from ..units import InPhotons, checked_energy, one_photon, refuse_raw
from .mask import Mask

ONE_PHOTON = InPhotons(1.0)


@tm.jit
def _round_to_photons(values: Array, adu: float, shift: float, zero: float) -> None:
    """The three numbers have the type of the values, which keeps the arithmetic in it."""
    for p in range(len(values)):
        photons = values[p] if adu == 1 else values[p] / adu  # Dividing would take longest.
        count = np.floor(photons + shift)
        values[p] = zero if count < zero else count


@suggests_options()
class Photons(Mask):
    """Replaces the frames by whole photons, none below 0. They are floats, with NaN where bad.

    Parameters
    ----------
    adu_per_photon
        The signal of one photon, in the units of the data. By default they must be photons.
    rounding
        The part of a photon from which a signal is rounded up.
    photon_energy
        In keV. It converts frames that are in keV or eV, or that state no units.
    field
        The field with the frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        The bits of the ``mask`` field that make a pixel bad: by default all, and 0 to leave the
        field unread. After `Mask`, `Correct`, `CommonMode` or `Photons` the default is 0.

    Examples
    --------
    >>> next(iter(tm.trains(np.array([[-9, 4, 6, 26.0]])).apply_frames(kernels.Photons(10))))[2]
    array([0., 0., 1., 3.])
    """

    acts_on = "pixel"
    _changes_values = True

    def __init__(
        self,
        adu_per_photon: float = ONE_PHOTON,
        rounding: float = 0.5,
        *,
        photon_energy: float | None = None,
        field: Name | None = None,
        mask: ArrayLike | None = None,
        mask_bits: int | None = None,
    ) -> None:
        super().__init__(field=field, mask=mask, mask_bits=mask_bits)
        if not (finite(adu_per_photon, "adu_per_photon") > 0 and 0 < rounding <= 1):
            raise ValueError(
                "adu_per_photon must be positive, and rounding above 0 and at most 1, not "
                f"{adu_per_photon} and {rounding}."
            )
        self.photon_energy = checked_energy(photon_energy, "adu_per_photon", adu_per_photon)
        self.goes_by_units = isinstance(adu_per_photon, InPhotons)
        self.adu_per_photon = 1.0 if self.goes_by_units else adu_per_photon
        self.rounding = rounding

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        refuse_raw(field, "Photons")
        bound = super().bind(field, stored)
        if self.goes_by_units:
            signal = one_photon(field, self.photon_energy, "Photons", "adu_per_photon=")
            bound.adu_per_photon *= signal
        return bound

    def change(self, frames: Array) -> None:
        numbers = np.array([self.adu_per_photon, 1 - self.rounding, 0], frames.dtype)
        _round_to_photons(frames.reshape(-1), *numbers)

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return cleaned_field(self.pixels, field.dtype, "photons")
