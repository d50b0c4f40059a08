"""Photons as events, and the way back to dense frames."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.columns.program import Buffer, Program
from ...functors.events.sources import as_photon_list, dense_frames
from ...functors.runtime.public import suggests_options
from ..pixels import Array, Name, Region, Stored, floating
from .masking import Flags
from .photons import ONE_PHOTON, Photons
from .sparse import flagged_places


@tm.jit
def _list_photons(
    rows: Array, flags: Flags, bits: np.uint32, lit: Array, rule: Array, first: int
) -> tuple[Array, Array, Array, float]:
    """The frame, pixel and photons of the good pixels among those that may be `lit`, and the most.

    `rule` has the signal of a photon and the shift that rounds, in the type of the arithmetic.
    """
    frame, pixel = np.empty(len(lit), np.int32), np.empty(len(lit), np.int64)
    photons = np.empty(len(lit), np.int32)
    row, start, found, most = 0, 0, 0, 0.0
    for at in lit:
        while at >= start + rows.shape[1]:
            row, start = row + 1, start + rows.shape[1]
        count = np.floor(rule.dtype.type(rows[row, at - start]) / rule[0] + rule[1])
        if count >= 1 and not (len(flags) and flags[row % len(flags), at - start] & bits):
            frame[found], pixel[found], photons[found] = row, first + at - start, count
            found, most = found + 1, max(most, count)
    return frame[:found], pixel[:found], photons[:found], most


class _PhotonEvents(Photons):
    """Lists what `Photons` would count, without making the image."""

    acts_on: Any = "module"

    def tables_for(self, region: Region, stored: Stored) -> Any:
        """The flat index of the region's first pixel."""
        return (region[0].start or 0) * math.prod(self.pixels.shape[1:]) if region else 0

    def __call__(self, data: Array, mask: Array | None = None) -> Any:
        rows, flags, bits = self._part.masking.rows_and_flags(data, mask)
        rule = np.array([self.adu_per_photon, 1 - self.rounding], floating(rows.dtype))
        # One quick pass finds the few pixels that are worth a closer look.
        least = self.adu_per_photon * (self.rounding - 1e-5)
        is_lit = rows > (least if rows.dtype.kind == "f" else math.floor(least))
        lit = flagged_places(is_lit.reshape(-1))
        frame, pixel, photons, most = _list_photons(rows, flags, bits, lit, rule, self._part.tables)
        if not most < 2.0**31:
            raise tm.DataError(f"A frame has {most} photons in one pixel. Mask that pixel.")
        return {"frame": frame, "pixel": pixel, "photons": photons}

    def _emit(self, program: Program, data: Buffer, **beside: Buffer | None) -> Buffer:
        return tm.Step._emit(self, program, data, **beside)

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
    step = _PhotonEvents(
        adu_per_photon, rounding, photon_energy=photon_energy, mask=mask, mask_bits=mask_bits
    )
    return as_photon_list(frames.events(step, field=name))


@suggests_options()
def to_frames(events: object, *, field: Name = "photons") -> tm.Functor:
    """The dense frames of a photon list, a few at a time. Pixels without an event are 0.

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
