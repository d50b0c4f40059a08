"""Counting photons, as images and as lists."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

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
        count = np.floor(values[p] / adu + shift)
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


# What a kernel gets: a lone field, a dict of fields, or a dict of sources with their keys.
_Train = Array | dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Listing:
    """The kernel that turns a train's photon counts into one row for each pixel with photons."""

    name: Name
    pulses: Name | None
    size: int

    def __call__(self, index: int, train_id: object, data: _Train) -> dict[str, tm.Rows] | None:
        counts = _entry(data, self.name)
        if counts is None:
            return None
        counts = counts.reshape(-1)
        lit = np.flatnonzero(counts > 0)
        photons = counts[lit]
        if len(lit) and not photons.max() < 2.0**31:
            raise tm.DataError(f"Train {train_id} has {photons.max()} photons in one pixel.")
        frame, pixel = np.divmod(lit, self.size)
        found = {
            "image": frame.astype(np.int32),
            "pixel": pixel,
            "photons": photons.astype(np.int32),
        }
        if self.pulses is not None:
            pulses = _entry(data, self.pulses)
            if pulses is None:
                found["pulse"] = np.full(len(lit), -1)
            else:
                found["pulse"] = np.ravel(pulses)[frame].astype(np.int64)
        return {name: tm.Rows(values) for name, values in found.items()}


def _entry(data: _Train, name: Name) -> Array | None:
    if not isinstance(data, dict):
        return data
    fields, key = (data, name) if isinstance(name, str) else (data.get(name[0], {}), name[1])
    values: Array | None = fields.get(key)
    return values


@suggests_options()
def photon_list(
    source: object,
    adu_per_photon: float = ONE_PHOTON,
    rounding: float = 0.5,
    *,
    photon_energy: float | None = None,
    field: Name | None = None,
    mask: ArrayLike | None = None,
    mask_bits: int | None = None,
) -> tm.Functor:
    """A source with one row for each pixel that has photons.

    Its fields are ``image``, the place among the train's frames in `source`; ``pixel``, a flat
    index into a frame; ``photons``; and ``pulse`` if the frames have a ``pulseId``. Keep them with
    `tm.Collect` or `tm.Write`.

    Parameters
    ----------
    source
        Corrected frames, or anything that `tm.trains` takes.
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
    >>> frames = tm.trains(np.array([[0, 2.1, 0], [0.9, 0, 0]]), rows_per_train=2)
    >>> events = next(iter(kernels.photon_list(frames)))[2]
    >>> [events[name].tolist() for name in ("image", "pixel", "photons")]
    [[0, 1], [1, 0], [2, 1]]
    """
    frames = tm.trains(source)
    name = frames.resolve(field)
    pixels = frames.fields[name]
    pulses = frames.sibling(name, "pulseId")
    step = Photons(
        adu_per_photon, rounding, photon_energy=photon_energy, mask=mask, mask_bits=mask_bits
    )
    inputs, outputs = [name], ["image", "pixel", "photons"]
    if pulses is not None:
        inputs.append(pulses)
        outputs.append("pulse")
    counted = frames.apply_frames(step, field=name).select(*inputs)
    return counted.apply(_Listing(name, pulses, pixels.size)).select(*outputs)
