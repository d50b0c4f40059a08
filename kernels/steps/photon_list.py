"""Photons as events, and the way back to dense frames."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.events.bad_pixels import words_for
from ...functors.events.call import Found
from ...functors.events.sources import as_photon_list, dense_frames
from ...functors.runtime.public import suggests_options
from ..pixels import Array, Name, Region, Stored, floating, loop_dtype
from .photons import ONE_PHOTON, Photons
from .sparse import ListingStep


@tm.jit
def _count_photons(
    lit: Array, values: Array, rule: Array, first: int, out: tuple[Array, Array]
) -> int:
    """`out` gets the flat pixel and the photons of the `lit` pixels, or -1 for too many photons.

    `rule` has the signal of a photon and the shift that rounds, in the type of the arithmetic. The
    result is the number of pixels with less than 1.
    """
    (pixel, photons), adu, shift, faults = out, rule[0], rule[1], 0
    for at in range(len(lit)):
        count = np.floor(rule.dtype.type(values[at]) / adu + shift)
        pixel[at] = first + lit[at]
        photons[at] = np.int32(count if count < 2.0**31 else -1)
        faults += photons[at] < 1
    return faults


class _Tables(NamedTuple):
    """A region's first flat pixel, the bitmap of all its pixels, and the numbers of the loops."""

    first: int
    everywhere: Array
    dark: Array
    rule: Array


class _PhotonEvents(ListingStep[None, Any], Photons):
    """Lists what `Photons` would count, without making the image."""

    acts_on: Any = "module"

    def tables_for(self, region: Region, stored: Stored) -> Any:
        dtype = loop_dtype(self.pixels.dtype)
        # One quick pass finds the few pixels that are worth a closer look.
        least = self.adu_per_photon * (self.rounding - 1e-5)
        if dtype.kind == "f":
            dark = [-math.inf, least]
        else:
            lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
            dark = [lowest, min(max(math.floor(least), 0), highest)]
        pixels = np.broadcast_to(0, self.pixels.shape)[region].size
        return _Tables(
            self.first_pixel(region),
            ~np.zeros(words_for(pixels), np.uint64),
            np.array(dark, dtype),
            np.array([self.adu_per_photon, 1 - self.rounding], floating(dtype)),
        )

    def __call__(self, data: Array, mask: Array | None = None) -> Any:
        first, everywhere, dark, rule = self._part.tables
        lit, per_frame, bad = self.listed(data, mask, dark, everywhere)
        pixel, photons = np.empty(len(lit["pixel"]), np.int64), np.empty_like(lit["pixel"])
        if _count_photons(lit["pixel"], lit["value"], rule, first, (pixel, photons)):
            if photons.min() < 0:
                most = np.floor(float(lit["value"].max()) / self.adu_per_photon + rule[1])
                raise tm.DataError(f"A frame has {most} photons in one pixel. Mask that pixel.")
            kept, frame = photons > 0, np.arange(len(data)).repeat(per_frame)
            pixel, photons = pixel[kept], photons[kept]
            per_frame = np.bincount(frame[kept], minlength=len(data))
        return Found({"pixel": pixel, "photons": photons}, per_frame, bad)

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return dataclasses.replace(field, units="photons") if name == "photons" else field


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
    """Events, one for each pixel that has photons.

    Their fields are ``image``, the position among the train's frames in `source`; ``pixel``, a flat
    index into a frame; ``photons``; and ``pulse`` if the frames have a ``pulseId``. Keep them with
    `tm.Collect` or `tm.Write`. The list also knows each frame's bad pixels, for `to_frames` and
    `xpcs`.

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
    step = _PhotonEvents(
        adu_per_photon, rounding, photon_energy=photon_energy, mask=mask, mask_bits=mask_bits
    )
    return as_photon_list(frames.events(step, field=name))


@suggests_options()
def to_frames(events: object, *, field: Name = "photons") -> tm.Functor:
    """The dense frames of a photon list, a few at a time.

    Good pixels without an event are 0. Bad ones are masked, or NaN in a field of floats.

    Parameters
    ----------
    events
        Events with the field ``pixel``, a flat index into the frames that they were found in.
    field
        The field whose values are added up in each pixel.

    Examples
    --------
    >>> events = kernels.photon_list(tm.trains(np.array([[0, 2.1], [0, 0]]), rows_per_train=2))
    >>> next(iter(kernels.to_frames(events)))[2].tolist()
    [[0, 2], [0, 0]]
    """
    return dense_frames(tm.trains(events), field)
