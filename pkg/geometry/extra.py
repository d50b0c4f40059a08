"""The geometries of EXtra-geom, as pyFAI's detectors."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from ..functors.runtime.arrays import Array
from .panels import FLAT_METRES
from .units import wavelength_of

if TYPE_CHECKING:
    from extra_geom.base import DetectorGeometryBase
    from pyFAI.detectors import Detector


def detector_and_distance(geometry: DetectorGeometryBase) -> tuple[Detector, float | None]:
    """The distance is ``clen + coffset``, if the geometry came from a file that has those."""
    stated = geometry.metadata.get("crystfel", {})
    detector = geometry.to_pyfai_detector()
    # However a file divides the distance between clen and coffset, pyFAI gets all of it as the
    # distance, and the panels keep only how they differ from each other.
    corners = np.array(detector.get_pixel_corners())
    offset = float(corners[..., 0].mean(dtype=float))
    if corners[..., 0].any():
        depth = corners[..., 0] - offset
        corners[..., 0] = 0 if np.abs(depth).max() < FLAT_METRES else depth
        detector.set_pixel_corners(corners)
    if stated.get("bad"):
        detector.mask = _in_bad_regions(geometry).reshape(detector.shape)
    # EXtra-geom gives NaN where a file has no clen, and -1 where that is no plain number.
    clen = stated.get("clen")
    if clen is None or clen == -1 or not clen + offset > 0:
        return detector, None
    return detector, clen + offset


def stated_wavelength(geometry: DetectorGeometryBase) -> float | None:
    energy = geometry.metadata.get("crystfel", {}).get("photon_energy") or 0
    return wavelength_of(energy, "The geometry's photon_energy") if energy > 0 else None


def module_numbers(geometry: DetectorGeometryBase) -> range:
    """The module number at each place of the geometry. JUNGFRAU counts from 1."""
    first = 1 if "JUNGFRAU" in type(geometry).__name__ else 0
    return range(first, first + geometry.expected_data_shape[0])


def _in_bad_regions(geometry: DetectorGeometryBase) -> Array:
    """For each pixel, whether a bad region of the CrystFEL file has it."""
    bad = np.zeros(geometry.expected_data_shape, bool)
    # CrystFEL goes by a pixel's first corner, in pixels. Rounding keeps whole numbers whole.
    corners = geometry.get_pixel_positions(centre=False)[..., :2] / geometry.pixel_size
    x, y = np.moveaxis(corners.round(2), -1, 0)
    rows, columns = np.indices(bad.shape[1:])
    for region in geometry.metadata["crystfel"]["bad"].values():
        place: tuple[int | slice, ...] = (slice(None),) * 3
        if panel := re.fullmatch(r"p(\d+)a(\d+)", region["panel"]):
            slow, fast = (geometry.split_tiles(axis)[int(panel[2])] for axis in (rows, columns))
            place = (int(panel[1]), _span(slow), _span(fast))
        if region["is_fsss"]:
            bad[place] |= (
                (rows[place[1:]] >= region["min_ss"])
                & (rows[place[1:]] <= region["max_ss"])
                & (columns[place[1:]] >= region["min_fs"])
                & (columns[place[1:]] <= region["max_fs"])
            )
        else:
            bad[place] |= (
                (x[place] > region["min_x"])
                & (x[place] < region["max_x"])
                & (y[place] > region["min_y"])
                & (y[place] < region["max_y"])
            )
    return bad


def _span(positions: Array) -> slice:
    return slice(positions.min(), positions.max() + 1)
