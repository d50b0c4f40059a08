"""Matching a pyFAI or EXtra-geom geometry to frames."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

import trainmap as tm

from ..pixels import Array, finite, shown
from .crystfel import EV_METRES, read_geom
from .files import library
from .poni import read_poni

if TYPE_CHECKING:
    from extra_geom.base import DetectorGeometryBase
    from pyFAI.integrator.azimuthal import AzimuthalIntegrator
    from pyFAI.units import Unit

# Corners come as float32, so a flat detector at a distance of metres is this rough.
_FLAT_METRES = 1e-6


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A pyFAI integrator, whose image has any modules one below the other.

    Attributes
    ----------
    places
        For each module of the data, its place in that image, if the user has said.
    numbers
        The module number at each place, if the geometry tells.
    module_shape
        The shape of a module, if the geometry tells.
    """

    integrator: AzimuthalIntegrator
    places: Sequence[int] | None = None
    numbers: range | None = None
    module_shape: tuple[int, ...] | None = None

    @classmethod
    def of(
        cls,
        geometry: AzimuthalIntegrator | DetectorGeometryBase | str | os.PathLike[str],
        distance: float | None,
        wavelength: float | None,
        places: Sequence[int] | None,
    ) -> Geometry:
        """The geometry that a user has given to a step."""
        path = os.fspath(geometry) if isinstance(geometry, str | os.PathLike) else None
        if path is not None and path.lower().endswith(".geom"):
            return cls._of_modules(read_geom(path), distance, wavelength, places)
        if hasattr(geometry, "to_pyfai_detector"):
            return cls._of_modules(geometry, distance, wavelength, places)
        if distance is not None or wavelength is not None:
            raise ValueError("distance= and wavelength= go with EXtra-geom. pyFAI has its own.")
        if path is not None:
            return cls(read_poni(path), places)
        if not hasattr(geometry, "setup_sparse_integrator"):
            raise TypeError(
                "A geometry is a pyFAI integrator, an EXtra-geom geometry, or the path of a .poni "
                f"or .geom file, not a {type(geometry).__name__}."
            )
        return cls(geometry, places)

    @classmethod
    def _of_modules(
        cls,
        geometry: DetectorGeometryBase,
        distance: float | None,
        wavelength: float | None,
        places: Sequence[int] | None,
    ) -> Geometry:
        stated = getattr(geometry, "metadata", {}).get("crystfel", {})
        detector = geometry.to_pyfai_detector()
        # However a file divides the distance between clen and coffset, pyFAI gets all of it as
        # the distance, and the panels keep only how they differ from each other.
        corners = np.array(detector.get_pixel_corners())
        offset = float(corners[..., 0].mean(dtype=float))
        if corners[..., 0].any():
            depth = corners[..., 0] - offset
            corners[..., 0] = 0 if np.abs(depth).max() < _FLAT_METRES else depth
            detector.set_pixel_corners(corners)
        if stated.get("bad"):
            detector.mask = _in_bad_regions(geometry).reshape(detector.shape)

        if distance is None:
            distance = _stated_distance(stated.get("clen"), offset)
        if not finite(distance, "distance") > 0:
            raise ValueError(f"distance must be positive, in metres, not {distance}.")
        if wavelength is None and (stated.get("photon_energy") or 0) > 0:
            wavelength = EV_METRES / stated["photon_energy"]
        if wavelength is not None and not 0 < wavelength < 1e-6:
            raise ValueError(f"wavelength is in metres, such as 1.3e-10, not {wavelength}.")
        make = library("pyFAI.integrator.azimuthal").AzimuthalIntegrator
        integrator = make(distance, detector=detector, wavelength=wavelength)
        shape = tuple(geometry.expected_data_shape[1:])
        return cls(integrator, places, module_numbers(geometry), shape)

    def locate(self, field: tm.Field) -> tuple[tuple[int, ...], Array]:
        """The shape of pyFAI's image, and the flat place in it of each pixel of a frame."""
        module, count = field.shape[-2:], math.prod(field.shape[:-2])
        known = self.integrator.detector.shape
        if len(field.shape) in (2, 3):
            shape = tuple(map(int, known or (count * module[0], module[1])))
            held, rest = divmod(shape[0], module[0])
            if not rest and shape[1] == module[1] and self.module_shape in (None, module):
                places = self._places(field, count, held)
                if len(set(places)) == len(places) == count and set(places) <= set(range(held)):
                    size = math.prod(module)
                    return shape, (np.array(places)[:, None] * size + np.arange(size)).reshape(-1)
        own = f"an image of shape {known}"
        if self.numbers is not None:
            own = f"the modules {list(self.numbers)}, of shape {self.module_shape}"
        raise tm.DataError(
            f"The geometry has {own}, but the data has {shown(field)}. Use corrected frames "
            "without roi(). If they are only some of the geometry's modules, say which with "
            "modules=, counting from 0."
        )

    def _places(self, field: tm.Field, count: int, held: int) -> list[int]:
        if self.places is not None:
            return list(self.places)
        return module_places(field.modules, count, held, self.numbers)

    def unit(self, name: str | Unit) -> tuple[Unit, str, str]:
        """pyFAI's unit, the name of its axis, and its symbol."""
        unit = library("pyFAI.units").to_unit(name)
        if unit is None:
            raise ValueError(f"{name!r} is none of pyFAI's units, such as 'q_nm^-1' or '2th_deg'.")
        axis, _, symbol = str(unit.name).rpartition("_")
        if axis[:1] in ("q", "d") and not self.integrator.wavelength:
            raise ValueError(f"The unit {unit.name} needs the geometry's wavelength.")
        return unit, axis or symbol, symbol


def module_numbers(geometry: DetectorGeometryBase) -> range:
    """The module number at each place of an EXtra-geom geometry. JUNGFRAU counts from 1."""
    first = 1 if "JUNGFRAU" in type(geometry).__name__ else 0
    return range(first, first + geometry.expected_data_shape[0])


def module_places(
    modules: Sequence[int] | None, count: int, held: int, numbers: range | None
) -> list[int]:
    """Where each of the data's `count` modules is among the `held` ones of a geometry.

    `modules` and `numbers` are the module numbers of each, where known. The list is empty if they
    do not tell.
    """
    if modules is None or held == 1:
        return list(range(count)) if count == held else []
    if count == held:  # The data's modules may have been asked for in any order.
        return [sorted(modules).index(number) for number in modules]
    return [number - numbers[0] for number in modules] if numbers else []


def _stated_distance(clen: float | None, offset: float) -> float:
    """CrystFEL's distance, which is ``clen + coffset``."""
    # EXtra-geom gives NaN where a file has no clen, and -1 where that is no plain number.
    if clen is None or clen == -1 or not clen + offset > 0:
        raise ValueError(
            "The geometry does not tell how far the detector is from the sample. Give that "
            "distance=, in metres."
        )
    return clen + offset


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
