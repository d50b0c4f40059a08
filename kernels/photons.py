"""Counting photons, as images and as lists."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

import trainmap as tm

from ..functors.runtime.declared import fingerprinted
from .analysis import beside, resolve
from .common_mode import CommonMode as CommonMode
from .mask import Mask as Mask
from .pixels import Array, Cleaned, Name, finite


@tm.jit
def _round_to_photons(values: Any, adu: Any, shift: Any, zero: Any) -> None:
    for p in range(len(values)):
        count = np.floor(values[p] / adu + shift)
        values[p] = zero if count < zero else count


@fingerprinted("Photons", "adu_per_photon rounding")
class Photons(Mask):
    """Replaces the frames by whole photons, none below 0. They are floats, with NaN where bad.

    Parameters
    ----------
    adu_per_photon
        The signal of one photon.
    rounding
        The part of a photon from which a signal is rounded up.
    field, mask, mask_bits
        As for `LitPixels`.

    Examples
    --------
    >>> next(iter(tm.trains(np.array([[-9, 4, 6, 26.0]])).apply_frames(kernels.Photons(10))))[2]
    array([0., 0., 1., 3.])
    """

    def __init__(self, adu_per_photon: float = 1.0, rounding: float = 0.5, **masks: Any) -> None:
        super().__init__(**masks)
        if not (finite(adu_per_photon, "adu_per_photon") > 0 and 0 < rounding <= 1):
            raise ValueError(
                "adu_per_photon must be positive, and rounding above 0 and at most 1, not "
                f"{adu_per_photon} and {rounding}."
            )
        self.adu_per_photon = adu_per_photon
        self.rounding = rounding

    def change(self, rows: Array) -> None:
        numbers = np.array([self.adu_per_photon, 1 - self.rounding, 0], rows.dtype)
        _round_to_photons(rows.reshape(-1), *numbers)

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return Cleaned.of(self.pixels, dtype=field.dtype, units="photons")


@fingerprinted("Listing", "name pulses size")
@dataclasses.dataclass(frozen=True)
class _Listing:
    name: Name
    pulses: Name | None
    size: int

    def __call__(self, index: int, train_id: Any, data: Any) -> dict[str, tm.Rows] | None:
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
            found["pulse"] = (
                np.full(len(lit), -1)
                if pulses is None
                else np.ravel(pulses)[frame].astype(np.int64)
            )
        return {name: tm.Rows(values) for name, values in found.items()}


def _entry(data: Any, name: Name) -> Any:
    if not isinstance(data, dict):
        return data
    return data.get(name) if isinstance(name, str) else data.get(name[0], {}).get(name[1])


def photon_list(
    source: Any,
    adu_per_photon: float = 1.0,
    rounding: float = 0.5,
    *,
    field: Name | None = None,
    **masks: Any,
) -> tm.Functor:
    """A source with one row for each pixel that has photons. The parameters are those of `Photons`.

    Its fields are ``image``, the place among the train's frames in `source`; ``pixel``, a flat
    index into a frame; ``photons``; and ``pulse`` if the frames have a ``pulseId``. Keep them with
    `tm.Collect` or `tm.Write`.

    Examples
    --------
    >>> frames = tm.trains(np.array([[0, 2.1, 0], [0.9, 0, 0]]), rows_per_train=2)
    >>> events = next(iter(kernels.photon_list(frames)))[2]
    >>> [events[name].tolist() for name in ("image", "pixel", "photons")]
    [[0, 1], [1, 0], [2, 1]]
    """
    frames = tm.trains(source)
    name, pixels = resolve(frames, field)
    pulses = beside(frames, name, "pulseId")
    counted = frames.apply_frames(Photons(adu_per_photon, rounding, **masks), field=name)
    counted = counted.select(name) if pulses is None else counted.select(name, pulses)
    listed = counted.apply(_Listing(name, pulses, pixels.size))
    return listed.select("image", "pixel", "photons", *["pulse"] * (pulses is not None))
