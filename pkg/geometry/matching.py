"""Whatever users give as a geometry, and how it lies over the pixels of their frames."""

from __future__ import annotations

import copy
import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.columns.field import Field, recorded_places
from ..functors.errors import DataError
from ..functors.runtime.arrays import Array
from . import extra
from .crystfel import read_crystfel
from .files import file_and_location, is_hdf5, library
from .marks import Marks
from .nexus import read_nexus
from .panels import Panels
from .poni import read_poni
from .units import checked_distance, checked_wavelength

if TYPE_CHECKING:
    from pyFAI.integrator.azimuthal import AzimuthalIntegrator
    from pyFAI.units import Unit

_JUNGFRAU_MODULE = (512, 1024)
_ANY_DISTANCE = 1.0  # It stands in for an unknown one, since x and y do not depend on it.


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A pyFAI integrator, whose image has any modules one below the other.

    Attributes
    ----------
    places
        For each module of the data, its place in that image, if the user has said.
    numbers
        The module number at each place, if EXtra-geom tells.
    module_shape
        The shape of a module, if the geometry tells.
    panels
        What a ``.geom`` or NeXus file says.
    has_distance
        If not, only x and y are known.
    """

    integrator: AzimuthalIntegrator
    places: Sequence[int] | None = None
    numbers: range | None = None
    module_shape: tuple[int, ...] | None = None
    panels: Panels | None = None
    has_distance: bool = True

    @classmethod
    def of(
        cls,
        geometry: Any,
        distance: float | None = None,
        wavelength: float | None = None,
        places: Sequence[int] | None = None,
    ) -> Geometry:
        """From the arguments of `kernels.Azimuthal`, of which ``modules`` is `places`."""
        if distance is not None:
            checked_distance(distance, "The distance")
        if wavelength is not None:
            checked_wavelength(wavelength, "The wavelength")
        if hasattr(geometry, "to_pyfai_detector"):
            return cls._of_extra_geom(geometry, distance, wavelength, places)

        name = "the geometry"
        if isinstance(geometry, str | os.PathLike):
            name, location = file_and_location(os.fspath(geometry), "geometry")
            if name.lower().endswith(".geom"):
                panels = read_crystfel(name, with_wavelength=wavelength is None)
                return cls._of_panels(panels, name, distance, wavelength, places)
            if is_hdf5(name):
                panels = read_nexus(name, location, with_wavelength=wavelength is None)
                return cls._of_panels(panels, name, distance, wavelength, places)
            geometry = read_poni(name)
        if not hasattr(geometry, "setup_sparse_integrator"):
            raise TypeError(
                "A geometry is a pyFAI integrator, an EXtra-geom geometry, or the path of a .poni, "
                f".geom or NeXus file, not a {type(geometry).__name__}."
            )
        if distance is not None or wavelength is not None:
            raise ValueError("pyFAI's geometry has its own distance= and wavelength=.")
        checked_distance(geometry.dist, f"In {name}, the distance")
        if geometry.wavelength:
            checked_wavelength(geometry.wavelength, f"In {name}, the wavelength")
        return cls(geometry, places)

    @classmethod
    def _of_panels(
        cls,
        panels: Panels,
        path: str,
        distance: float | None,
        wavelength: float | None,
        places: Sequence[int] | None,
    ) -> Geometry:
        has_distance = distance is not None or (panels.has_distance and panels.distance > 0)
        if distance is not None or not has_distance:
            panels = panels.moved_to(distance or _ANY_DISTANCE)
        checked_distance(panels.distance, f"In {path}, the distance")
        integrator = panels.integrator(wavelength or panels.wavelength)
        module_shape = panels.shape[-2:] if len(panels.shape) > 2 else None
        return cls(integrator, places, None, module_shape, panels, has_distance)

    @classmethod
    def _of_extra_geom(
        cls,
        geometry: Any,
        distance: float | None,
        wavelength: float | None,
        places: Sequence[int] | None,
    ) -> Geometry:
        detector, stated = extra.detector_and_distance(geometry)
        if distance is None and stated is not None:
            distance = checked_distance(stated, "The geometry's clen + coffset")
        wavelength = wavelength or extra.stated_wavelength(geometry)
        make = library("pyFAI.integrator.azimuthal").AzimuthalIntegrator
        integrator = make(distance or _ANY_DISTANCE, detector=detector, wavelength=wavelength)
        shape = tuple(geometry.expected_data_shape[1:])
        numbers = extra.module_numbers(geometry)
        return cls(integrator, places, numbers, shape, has_distance=distance is not None)

    def unit(self, name: str | Unit) -> tuple[Unit, str, str]:
        """pyFAI's unit, the name of its axis, and its symbol."""
        if not self.has_distance:
            raise ValueError(
                "The geometry does not tell how far the detector is from the sample. Give that "
                "distance=, in metres."
            )
        unit = library("pyFAI.units").to_unit(name)
        if unit is None:
            raise ValueError(f"{name!r} is none of pyFAI's units, such as 'q_nm^-1' or '2th_deg'.")
        axis, _, symbol = str(unit.name).rpartition("_")
        if axis[:1] in ("q", "d") and not self.integrator.wavelength:
            raise ValueError(f"The unit {unit.name} needs the geometry's wavelength.")
        return unit, axis or symbol, symbol

    def over(self, field: Field) -> PixelMap:
        """Where each pixel of these frames lies. It is a DataError if they do not fit."""
        is_shapeless = self.integrator.detector.shape is None
        # An exact fit goes first, since it may be that of a geometry made for the cut frames.
        for fit in (self._as_modules, self._around_panels):
            for shape, picked in _frames_behind(field, is_shapeless):
                if (found := fit(shape, field.modules)) is None:
                    continue
                image_shape, places = found
                places = places.reshape(-1)[picked]
                if self.panels is not None and self.panels.has_shape:
                    places = np.where(self.panels.owners.flat[places] < 0, -1, places)
                return PixelMap(self._sized(image_shape), image_shape, places, field, self.panels)

        own = f"an image of shape {self.integrator.detector.shape}"
        if self.numbers is not None:
            own = f"the modules {list(self.numbers)}, of shape {self.module_shape}"
        elif self.panels is not None:
            own = f"frames of shape {tuple(self.panels.shape[axis] for axis in self.panels.axes)}"
        advice = "If they are only some of its modules, say which with modules=, counting from 0."
        if field.crops is None:
            advice = "Its sources were cut by different roi()s, so give each its own step."
        modules = "" if field.modules is None else f" with the modules {list(field.modules)}"
        raise DataError(
            f"The geometry has {own}, but the data has rows of shape {field.shape}{modules}. Use "
            f"corrected frames of this detector. {advice}"
        )

    def _as_modules(
        self, shape: tuple[int, ...], modules: Sequence[int] | None
    ) -> tuple[tuple[int, ...], Array] | None:
        """The image's shape and the pixels' places in it, if these frames are whole modules."""
        if len(shape) not in (2, 3) or not math.prod(shape):
            return None
        if self.panels is not None and list(self.panels.axes) != sorted(self.panels.axes):
            return None
        module, count = shape[-2:], math.prod(shape[:-2])
        image = tuple(map(int, self.integrator.detector.shape or (count * module[0], module[1])))
        held, rest = divmod(image[0], module[0])
        if rest or image[1] != module[1] or (self.module_shape not in (None, module) and held > 1):
            return None
        places = self._module_places(modules, count, held, module)
        if not (len(set(places)) == len(places) == count and set(places) <= set(range(held))):
            return None
        size = math.prod(module)
        return image, np.array(places)[:, None] * size + np.arange(size)

    def _module_places(
        self, modules: Sequence[int] | None, count: int, held: int, module: tuple[int, ...]
    ) -> list[int]:
        """Where each of the data's `count` modules is among the `held` ones, if that is known."""
        if self.places is not None:
            return list(self.places)
        if modules is None or held == 1:
            return list(range(count)) if count == held else []
        if count == held:  # The data's modules may have been asked for in any order.
            return [sorted(modules).index(number) for number in modules]
        if self.numbers is not None:
            return [number - self.numbers[0] for number in modules]
        if self.panels is not None:
            return [number - _first_module(module) for number in modules]
        return []

    def _around_panels(
        self, shape: tuple[int, ...], modules: Sequence[int] | None
    ) -> tuple[tuple[int, ...], Array] | None:
        """The same for frames with the file's own axes, which may reach beyond the panels."""
        panels = self.panels
        if panels is None or not panels.has_shape or self.places is not None:
            return None
        places = np.arange(panels.owners.size).reshape(panels.shape).transpose(panels.axes)
        # If half of the frame lies outside, the file is that of another detector.
        if places.ndim != len(shape) or 2 * places.size <= math.prod(shape):
            return None
        first = _first_module(shape[-2:])
        if modules is not None and list(modules) != list(range(first, first + len(modules))):
            return None
        beyond = [(0, length - own) for length, own in zip(shape, places.shape, strict=True)]
        if min(beyond) < (0, 0):
            return None
        return panels.image_shape, np.pad(places, beyond, constant_values=-1)

    def _sized(self, shape: tuple[int, ...]) -> AzimuthalIntegrator:
        """Without a shape, pyFAI takes that of its first array, and fails to orient that one."""
        if self.integrator.detector.shape is not None:
            return self.integrator
        sized = copy.copy(self.integrator)  # pyFAI 2025.12 cannot make a deep copy of a sensor.
        sized.detector = copy.copy(sized.detector)
        sized.detector.max_shape = sized.detector.shape = shape
        sized.parallax = self.integrator.parallax  # pyFAI's copy drops it.
        return sized


def _first_module(module_shape: tuple[int, ...]) -> int:
    """JUNGFRAU numbers its modules from 1."""
    return int(module_shape == _JUNGFRAU_MODULE)


def _frames_behind(
    field: Field, is_shapeless: bool
) -> Iterator[tuple[tuple[int, ...], Array | slice]]:
    """The frames that a geometry may describe, each with the flat places in them of the field."""
    recorded = recorded_places(field) if field.crops != () else None
    if recorded is not None:
        shape, places = recorded
        modules = () if field.modules is None else field.shape[:1]
        readings = [(shape, places)]
        # An index may have picked one of several images, such as the signal plane of raw data.
        image_size = math.prod(shape[-2:])
        if len(shape) > 2 and places.ndim <= 2 and len(np.unique(places // image_size)) == 1:
            readings.insert(0 if is_shapeless else 1, (shape[-2:], places % image_size))
        for shape, places in readings:
            starts = np.arange(math.prod(modules))[:, None] * math.prod(shape)
            yield modules + shape, (starts + np.ravel(places)).reshape(-1)
    if field.crops == () or not is_shapeless:
        yield field.shape, slice(None)


@dataclasses.dataclass(frozen=True, eq=False)
class PixelMap:
    """A geometry, laid over the frames of one field.

    Attributes
    ----------
    shape
        That of pyFAI's image.
    places
        For each pixel of a flat frame, its flat place in that image, or -1 if it is on no panel.
    """

    integrator: AzimuthalIntegrator
    shape: tuple[int, ...]
    places: Array
    field: Field
    panels: Panels | None

    def pick(self, image: Array) -> Array:
        """The values of pyFAI's image, in the shape of a frame. Pixels on no panel get any."""
        values = image.reshape(-1, *image.shape[2:])[self.places]
        return values.reshape(self.field.shape + image.shape[2:])

    def _known(self, image: Array) -> Array:
        values = self.pick(image).astype(float)
        values[self.places.reshape(self.field.shape) < 0] = np.nan
        return values

    def bad(self) -> Array:
        """For each pixel, whether the geometry masks it or has no place for it."""
        outside = self.places.reshape(self.field.shape) < 0
        mask = self.integrator.detector.mask
        return outside if mask is None else outside | (self.pick(mask) != 0)

    def marks(self, mask_bits: int | None) -> Marks | None:
        """What else makes a pixel bad, for a step with this argument."""
        if self.panels is None:
            return None
        # The mask of a run of the European XFEL is not the dataset that a geometry file names.
        applies = mask_bits is None and self.field.detector is None
        return Marks.of(self.panels, self.places, with_stored_masks=applies)

    def dummy(self) -> tuple[np.float32, np.float32] | None:
        """The value with which the detector marks a bad pixel, and how far from it that reaches."""
        detector = self.integrator.detector
        if getattr(detector, "dummy", None) is None or self.field.dtype.kind == "b":
            return None
        # An EIGER's markers are the largest values of the type in the file.
        stored = self.field.dtype if self.field.stored_dtype is None else self.field.stored_dtype
        found: tuple[np.float32, np.float32] = detector.get_dummies(stored)
        return found

    def centres(self) -> Array:
        """Each pixel's x, y and z in metres, along a last axis."""
        return self._known(self.integrator.position_array(self.shape)[..., ::-1])

    def radii(self) -> Array:
        """Each pixel's distance from the beam's axis, in pixels."""
        centres = self.centres()
        return np.asarray(np.hypot(centres[..., 0], centres[..., 1]) / self.integrator.pixel2)

    def radial(self, unit: Unit) -> Array:
        """Each pixel's q, or whatever else `Geometry.unit` has given."""
        return self._known(self.integrator.array_from_unit(self.shape, "center", unit, scale=True))

    def solid_angles(self) -> Array:
        """Each pixel's, over that of one that faces the sample at the detector's distance."""
        # pyFAI gives a negative one to a panel that shows the sample its back.
        angles = np.abs(self.pick(self.integrator.solidAngleArray(self.shape)))
        if self.panels is not None and len(self.panels.panels) > 1:
            owners = self.pick(self.panels.owners.reshape(self.shape))
            angles = angles * self.panels.solid_angle_factors()[owners]
        return np.asarray(angles)


def pixel_centres(geometry: object, field: Field) -> Array:
    """x, y and z in metres of each pixel, for whatever `kernels.Azimuthal` takes, or NaN."""
    return Geometry.of(geometry).over(field).centres()
