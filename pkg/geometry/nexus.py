"""The geometry in a NeXus file: NXmx's chains of transformations, or a detector's plain fields.

The package nxmx is not used, as it takes only files that declare NXmx, and never returns from a
chain that runs in a circle.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..functors.errors import DataError
from ..functors.h5.beam import ENERGIES, LENGTHS, beam_datasets, first_dataset, groups_of_class
from ..functors.runtime.arrays import Array
from .files import MOST_PIXELS, open_hdf5
from .masks import defects
from .panels import Interval, Panel, Panels, above, below, owners_of
from .units import checked_pixel_size, checked_wavelength, wavelength_of

if TYPE_CHECKING:
    import h5py

_ANGLES = {"rad": 1.0, "radian": 1.0, "mrad": 1e-3, "deg": math.pi / 180, "degree": math.pi / 180}
_MOST_LINKS = 100  # Of a chain of transformations.
_DISTANCES = ("distance", "detector_distance")


def read_nexus(path: str, location: str, *, with_wavelength: bool = True) -> Panels:
    """The geometry of the file's detector, or of the one at `location`."""
    with open_hdf5(path) as file:
        detector = _detector(file, location)
        shape = _frame_shape(detector)
        modules = _placed_modules(detector)
        if modules:
            panels = [_module(module, shape if len(modules) == 1 else None) for module in modules]
        else:
            panels = [_plain_panel(detector, shape or (1, 1))]
        if len({len(panel.block) for panel in panels}) > 1:
            raise DataError(f"The modules of {_named(detector)} differ in their axes.")
        flagged = _flagged(detector)
        panels = [dataclasses.replace(panel, flagged=flagged) for panel in panels]
        owners = owners_of(panels, path)
        return Panels(
            panels,
            owners,
            tuple(range(owners.ndim)),
            _bad_pixels(detector, owners.shape),
            _wavelength(detector) if with_wavelength else None,
            has_distance=bool(modules) or panels[0].corner[2] != 0,
            has_shape=bool(modules or shape),
        )


# Groups, values and units.


def _named(item: h5py.HLObject) -> str:
    return f"{item.name} in {item.file.filename}"


def _text(value: object) -> str:
    item = next(iter(np.ravel(np.asarray(value))), "")
    return (item.decode(errors="replace") if isinstance(item, bytes) else str(item)).strip()


def _values(dataset: h5py.Dataset) -> Array:
    if dataset.dtype.kind not in "iuf" or not dataset.size or dataset.size > MOST_PIXELS:
        raise DataError(f"{_named(dataset)} holds no number.")
    return np.ravel(dataset[()]).astype(float)


def _is_constant(values: Array) -> bool:
    """Whether the readings of a run are one value, but for an encoder's noise."""
    return bool(np.ptp(values) <= 1e-4 * np.abs(values).max())


def _value(dataset: h5py.Dataset) -> float:
    values = _values(dataset)
    if not (np.isfinite(values).all() and _is_constant(values)):
        raise DataError(
            f"{_named(dataset)} runs from {values.min():g} to {values.max():g}, but a geometry "
            "needs one value."
        )
    return float(np.median(values))


def _factor(dataset: h5py.Dataset, units: Mapping[str, float], attribute: str = "units") -> float:
    unit = _text(dataset.attrs.get(attribute, ""))
    if (factor := units.get(unit.lower().removesuffix("s"))) is None:
        raise DataError(
            f"{_named(dataset)} has the {attribute} {unit!r}, but needs one of {list(units)}."
        )
    return factor


def _quantity(dataset: h5py.Dataset, units: Mapping[str, float]) -> float:
    value = _value(dataset)
    return value and value * _factor(dataset, units)  # Zero needs no unit.


def _vector(dataset: h5py.Dataset, attribute: str) -> Array:
    vector = np.ravel(dataset.attrs.get(attribute, ()))
    if vector.shape != (3,) or vector.dtype.kind not in "iuf" or not np.isfinite(vector).all():
        raise DataError(f"{_named(dataset)} needs an attribute {attribute} of three numbers.")
    return vector.astype(float)


# The detector.


def _detector(file: h5py.File, location: str) -> h5py.Group:
    import h5py

    if location:
        if not isinstance(file.get(location), h5py.Group):
            raise DataError(f"{file.filename} has no group {location}.")
        return file[location]
    detectors = [
        detector
        for entry in groups_of_class(file, "NXentry")
        for instrument in groups_of_class(entry, "NXinstrument")
        for detector in groups_of_class(instrument, "NXdetector")
        if _placed_modules(detector) or "beam_center_x" in detector
    ]
    if not detectors:
        raise DataError(
            f"{file.filename} has no geometry: no NXdetector has a beam_center_x, or an "
            "NXdetector_module with a fast_pixel_direction."
        )
    if len(detectors) > 1:
        raise DataError(
            f"{file.filename} has the detectors {[each.name for each in detectors]}. Name one, as "
            f"{file.filename}::{detectors[0].name}."
        )
    return detectors[0]


def _placed_modules(detector: h5py.Group) -> list[h5py.Group]:
    return [
        each
        for each in groups_of_class(detector, "NXdetector_module")
        if "fast_pixel_direction" in each
    ]


def _frame_shape(detector: h5py.Group) -> tuple[int, ...] | None:
    """The rows and columns of the detector's frames, if the file tells them."""
    image = first_dataset(detector, "pixel_mask", "detectorSpecific/pixel_mask", "data")
    if image is not None and image.ndim >= 2:
        return tuple(image.shape[-2:])
    counts = [
        first_dataset(detector, f"detectorSpecific/{axis}_pixels_in_detector") for axis in "yx"
    ]
    return tuple(int(_value(count)) for count in counts) if None not in counts else None


def _plain_panel(detector: h5py.Group, shape: tuple[int, ...]) -> Panel:
    """A detector that faces the beam, with x along its columns and y along its rows."""

    def required(name: str) -> h5py.Dataset:
        if (dataset := first_dataset(detector, name)) is None:
            raise DataError(f"{_named(detector)} has no {name}.")
        return dataset

    if first_dataset(detector, "depends_on") is not None:
        turn = _placement(detector, _text(detector["depends_on"][()]))[:3, :3]
        if turn[2, 2] < 1 - 1e-9:
            raise DataError(
                f"{_named(detector)} is turned away from the beam, and has no NXdetector_module to "
                "tell how its pixels lie. Give a .poni file."
            )
    sizes, corner = [], []
    for axis in "xy":
        pixel = required(f"{axis}_pixel_size")
        size = checked_pixel_size(_quantity(pixel, LENGTHS), _named(pixel))
        units = dict.fromkeys(["pixel", "px", ""], size) | LENGTHS
        sizes.append(size)
        corner.append(-_quantity(required(f"beam_center_{axis}"), units))
    distance = first_dataset(detector, *_DISTANCES)
    corner.append(0.0 if distance is None else _quantity(distance, LENGTHS))
    fast, slow = np.diag([*sizes, 0])[:2]
    return Panel(detector.name, (), range(shape[0]), range(shape[1]), np.array(corner), slow, fast)


def _module(module: h5py.Group, frame_shape: tuple[int, ...] | None) -> Panel:
    """`frame_shape` is given if this is the only module."""
    names = ("data_origin", "data_size", "slow_pixel_direction", "fast_pixel_direction")
    fields: list[h5py.Dataset] = [first_dataset(module, name) for name in names]
    if None in fields:
        raise DataError(f"{_named(module)} has no {names[fields.index(None)]}.")
    start, size = (tuple(map(int, _values(field))) for field in fields[:2])
    if size[::-1] == frame_shape:  # Many master files of EIGERs have the two the wrong way round.
        size = size[::-1]
    stride = first_dataset(module, "data_stride")
    has_gaps = stride is not None and (_values(stride) > 1).any()
    if len(start) != len(size) or len(size) < 2 or math.prod(size[:-2]) != 1 or has_gaps:
        raise DataError(
            f"{_named(module)} has the data_origin {start} and the data_size {size}. It must be "
            "one whole rectangle of the frame, without a stride."
        )

    steps = []
    for direction in fields[2:]:
        placement = _placement(direction.parent, _text(direction.attrs.get("depends_on", ".")))
        step = _vector(direction, "vector") * _quantity(direction, LENGTHS)
        checked_pixel_size(float(np.linalg.norm(step)), _named(direction))
        steps.append(placement[:3, :3] @ step)
    corner = (placement @ (*_offset(direction), 1))[:3]  # That of the fast direction, the last.
    rows, columns = (range(at, at + n) for at, n in zip(start[-2:], size[-2:], strict=True))
    return Panel(module.name, start[:-2], rows, columns, corner, slow=steps[0], fast=steps[1])


def _offset(axis: h5py.Dataset) -> Array:
    if "offset" not in axis.attrs or not _vector(axis, "offset").any():
        return np.zeros(3)
    attribute = "offset_units" if "offset_units" in axis.attrs else "units"
    return _vector(axis, "offset") * _factor(axis, LENGTHS, attribute)


def _placement(group: h5py.Group, name: str) -> Array:
    """The 4 x 4 matrix of a chain of transformations, from its first link's name in a group."""
    matrix = np.eye(4)
    for _ in range(_MOST_LINKS):
        if name in (".", ""):
            return matrix
        # Some programs leave out the first slash of an absolute path.
        if (axis := first_dataset(group, name, f"/{name}")) is None:
            raise DataError(f"{_named(group)} depends on {name}, which the file lacks.")
        matrix = _transformation(axis) @ matrix
        group, name = axis.parent, _text(axis.attrs.get("depends_on", "."))
    raise DataError(f"The transformations of {_named(group)} depend on each other in a circle.")


def _transformation(axis: h5py.Dataset) -> Array:
    matrix = np.eye(4)
    matrix[:3, 3] = _offset(axis)
    kind = _text(axis.attrs.get("transformation_type", ""))
    vector = _vector(axis, "vector")
    if kind == "translation":
        matrix[:3, 3] += vector * _quantity(axis, LENGTHS)
    elif kind != "rotation":
        raise DataError(f"{_named(axis)} needs the transformation_type translation or rotation.")
    elif angle := _quantity(axis, _ANGLES):
        if not vector.any():
            raise DataError(f"{_named(axis)} is a rotation about no axis.")
        cross = np.cross(np.eye(3), vector / np.linalg.norm(vector))  # Rodrigues' formula.
        matrix[:3, :3] += math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross
    return matrix


def _bad_pixels(detector: h5py.Group, shape: tuple[int, ...]) -> Array:
    mask = first_dataset(detector, "pixel_mask", "detectorSpecific/pixel_mask")
    if mask is None or mask.ndim < 2:
        return np.zeros(shape, bool)
    while mask.ndim > len(shape) and len(mask) == 1:
        mask = mask[0]
    covers = mask.ndim == len(shape) and (np.array(mask.shape) >= shape).all()
    if not covers or mask.dtype.kind not in "biu":
        raise DataError(
            f"The pixel_mask of {_named(detector)} has {mask.dtype} of shape {mask.shape}, which "
            f"are no flags for frames of shape {shape}."
        )
    return defects(mask[tuple(map(slice, shape))])


def _flagged(detector: h5py.Group) -> tuple[Interval, ...]:
    """NeXus calls the values beyond a detector's saturation and underload invalid."""
    flagged = []
    if (highest := first_dataset(detector, "saturation_value")) is not None and _value(highest) > 0:
        flagged.append(above(_value(highest)))
    if (lowest := first_dataset(detector, "underload_value")) is not None:
        flagged.append(below(_value(lowest)))
    return tuple(flagged)


# The beam.


def _wavelength(detector: h5py.Group) -> float | None:
    for field in beam_datasets(detector.parent, [detector]):
        if field is None or not _value(field):
            continue
        if field.name.endswith("energy"):
            return wavelength_of(_quantity(field, ENERGIES), _named(field))
        return checked_wavelength(_quantity(field, LENGTHS), _named(field))
    return None
