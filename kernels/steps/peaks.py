"""Bragg peaks, by the method peakfinder8."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ...geometry import Geometry, Marks
from ..pixels import Array, Name, Stored, finite, spread
from ..units import refuse_raw
from .images import module_numbers
from .marked_step import Dummy, MarkedStep
from .peak_regions import COLUMNS, COUNTED, Criteria, PanelMap, find_peaks
from .ring_tables import RingTables, ring_tables

MOST_BACKGROUND_RADIUS = 50


@suggests_options()
def peaks(
    source: object,
    geometry: object,
    *,
    threshold: float,
    snr: float = 5.0,
    min_pixels: int = 2,
    max_pixels: int = 200,
    background_radius: int = 3,
    min_radius: float = 0.0,
    max_radius: float = math.inf,
    max_peaks: int = 2048,
    modules: Sequence[int] | None = None,
    field: Name | None = None,
    mask: ArrayLike | None = None,
    mask_bits: int | None = None,
) -> tm.Functor:
    """Events, one for each Bragg peak that the method peakfinder8 finds.

    Their fields are the ``module`` number; ``ss`` and ``fs``, the centre of mass as indices into
    that module's image in `source`; the ``intensity`` above the background; the number of
    ``pixels``; and ``snr``, the intensity over the background's standard deviation.

    Parameters
    ----------
    source
        Corrected frames, or anything that `tm.trains` takes.
    geometry
        What `Azimuthal` takes, or an array of each pixel's distance from the beam, in pixels.
    threshold
        A peak's pixels are above this value, in the units of the data.
    snr
        They also exceed the mean of their ring about the beam by so many standard deviations. A
        peak's own ``snr`` must reach this too.
    min_pixels, max_pixels
        The sizes that a peak may have, both included.
    background_radius
        A peak's background is taken within twice so many pixels, as in CrystFEL. It is up to 50.
    min_radius, max_radius
        Pixels nearer to the beam, or further from it, take no part. Both are in pixels.
    max_peaks
        A frame keeps its first so many peaks. The others are counted in ``report.counted``.
    modules
        The place in the geometry of each of the data's modules, as for `Azimuthal`.
    field
        The field with the frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        The bits of the ``mask`` field that make a pixel bad: by default all, and 0 to leave the
        field unread. After `Mask`, `Correct`, `CommonMode` or `Photons` the default is 0.

    Examples
    --------
    >>> frames = np.random.default_rng(0).normal(10, 1, (3, 64, 64))
    >>> frames[1, 20, 50:52] += 100
    >>> radii = np.hypot(*np.indices((64, 64)) - 32)
    >>> found = kernels.peaks(frames, radii, threshold=20)
    >>> fs = tm.reduce({"fs": tm.Collect("fs")}, found)["fs"]["value"]
    >>> fs["trainId"].values, fs.values.round(1)
    (array([1]), array([50.5], dtype=float32))
    """
    step = _Peaks(
        geometry,
        threshold=threshold,
        snr=snr,
        min_pixels=min_pixels,
        max_pixels=max_pixels,
        background_radius=background_radius,
        min_radius=min_radius,
        max_radius=max_radius,
        max_peaks=max_peaks,
        modules=modules,
        mask=mask,
        mask_bits=mask_bits,
    )
    return tm.trains(source).events(step, field=field)


@dataclasses.dataclass(frozen=True)
class _Search:
    """How the frames of one field are searched. `dummy` and `marks` are as for `Azimuthal`."""

    rings: RingTables
    layout: PanelMap
    numbers: Array
    dummy: Dummy | None
    marks: Marks | None


class _Peaks(MarkedStep[_Search, None]):
    """It needs whole frames, since a ring runs through all modules."""

    def __init__(
        self,
        geometry: object,
        *,
        threshold: float,
        snr: float,
        min_pixels: int,
        max_pixels: int,
        background_radius: int,
        min_radius: float,
        max_radius: float,
        max_peaks: int,
        modules: Sequence[int] | None,
        mask: ArrayLike | None,
        mask_bits: int | None,
    ) -> None:
        super().__init__(mask=mask, mask_bits=mask_bits)
        if not (finite(threshold, "The threshold") >= 0 and finite(snr, "snr") > 0):
            raise ValueError(f"threshold must be 0 or more and snr positive: {threshold}, {snr}.")
        if not 1 <= operator.index(min_pixels) <= operator.index(max_pixels):
            raise ValueError(f"min_pixels must be from 1 to {max_pixels}, not {min_pixels}.")
        if not 1 <= operator.index(background_radius) <= MOST_BACKGROUND_RADIUS:
            raise ValueError(
                f"background_radius must be from 1 to {MOST_BACKGROUND_RADIUS} pixels, not "
                f"{background_radius}."
            )
        if not min_radius < max_radius:
            raise ValueError(f"min_radius must be below max_radius: {min_radius}, {max_radius}.")
        if operator.index(max_peaks) < 1:
            raise ValueError(f"max_peaks must be 1 or more, not {max_peaks}.")
        self.geometry: Geometry | Array | None
        if hasattr(geometry, "__array__") or isinstance(geometry, list):
            if modules is not None:
                raise ValueError("modules= needs a geometry. Give radii for the data's own pixels.")
            self.geometry = np.asarray(geometry, float)
        else:
            self.geometry = Geometry.of(geometry, places=modules)
        self.threshold = float(threshold)
        sizes = (min_pixels, max_pixels, 2 * background_radius, max_peaks)
        self.criteria = Criteria(float(snr), *map(int, sizes))
        self.radius_range = min_radius, max_radius

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        refuse_raw(field, "peaks()")
        bound = super().bind(field, stored)
        bound.geometry = bound.mask = None  # Both are in the tables now.
        return bound

    def prepare(self, field: tm.Field, stored: Stored) -> _Search:
        numbers = module_numbers(field, "peaks()")
        bad = self.fixed(field)
        panels = np.zeros(field.shape, np.int64)
        dummy = marks = None
        if isinstance(self.geometry, Geometry):
            pixel_map = self.geometry.over(field)
            radii, bad = pixel_map.radii(), bad | pixel_map.bad()
            if pixel_map.panels is not None and pixel_map.panels.has_shape:
                panels += pixel_map.pick(pixel_map.panels.owners.reshape(pixel_map.shape))
            dummy, marks = pixel_map.dummy(), pixel_map.marks(self.mask_bits)
        else:
            radii = _checked_radii(self.geometry, field)
        least, most = self.radius_range
        good = ~bad & (least <= radii) & (radii <= most) & np.isfinite(radii)
        if not good.any():
            raise tm.DataError(
                f"No good pixel lies {least:g} to {most:g} pixels from the beam. In a mask, "
                "nonzero means bad."
            )
        return _Search(ring_tables(radii, good), _panel_map(panels, good), numbers, dummy, marks)

    def _marks(self) -> tuple[Dummy | None, Marks | None]:
        return self.binding.prepared.dummy, self.binding.prepared.marks

    def __call__(
        self, data: Array, mask: Array | None = None, uncorrected: Array | None = None
    ) -> dict[str, Array]:
        from .ring_thresholds import bright_pixels

        search, criteria = self.binding.prepared, self.criteria
        rows = self._rows(self._without_marked(data, uncorrected), mask)
        above = bright_pixels(rows, search.rings, self.threshold, criteria.snr)
        bright = np.flatnonzero(above)
        table = np.empty((min(len(bright), len(rows) * criteria.max_peaks), len(COLUMNS)))
        counted = np.zeros(len(COUNTED), np.int64)
        states = above.view(np.uint8)
        found = find_peaks(rows, states, bright, search.layout, criteria, table, counted)
        for name, count in zip(COUNTED, counted.tolist(), strict=True):
            self.tally(name, count)
        frame, image, line, fs, intensity, pixels, snr = table[:found].T
        return {
            "frame": frame.astype(np.int32),
            "module": search.numbers[image.astype(np.intp)],
            "ss": (line - image * search.layout.height).astype(np.float32),
            "fs": fs.astype(np.float32),
            "intensity": intensity.astype(np.float32),
            "pixels": pixels.astype(np.int32),
            "snr": snr.astype(np.float32),
        }

    def _rows(self, data: Array, mask: Array | None) -> Array:
        """The frames as floats of (row, pixel), with NaN where bad. Clean ones are not copied."""
        mask = self._with_bad_bits(mask)
        is_clean = mask is None and type(data) is np.ndarray and not self._marks_by_value()
        rows = self._part.masking.cleaned(data, mask, private=is_clean)
        self._blank_marked(rows)
        return rows

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        units = {"intensity": self.pixels.units, "ss": "pixels", "fs": "pixels"}
        return dataclasses.replace(field, units=units.get(str(name)))

    def __repr__(self) -> str:
        return f"peaks(threshold={self.threshold}, snr={self.criteria.snr})"


def _checked_radii(given: Array | None, field: tm.Field) -> Array:
    assert given is not None
    radii = spread(given, field, "The array of radii")
    known = radii[np.isfinite(radii)]
    # Rings one pixel wide cannot be much fewer than the pixels along the detector's edge.
    if len(known) and (known.min() < 0 or np.ptp(known) < math.sqrt(len(known)) / 16):
        raise tm.DataError(
            f"The radii run from {known.min():g} to {known.max():g}, which cannot be the distances "
            f"from the beam of {len(known):,} pixels. Give them in pixels, and not in metres or q."
        )
    return radii


def _panel_map(panels: Array, good: Array) -> PanelMap:
    """From each pixel's panel within its image. No panel reaches into another image."""
    height, width = panels.shape[-2:]
    images = panels.reshape(-1, height, width) + 1
    images += np.arange(len(images))[:, None, None] * (images.max() + 1)
    lines = images.reshape(-1, width)
    around = np.pad(lines, 1, constant_values=-1)
    inner = np.ones(lines.shape, bool)
    for neighbours in (around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]):
        inner &= neighbours == lines
    return PanelMap(np.where(good.reshape(lines.shape), lines, -1).astype(np.int32), inner, height)
