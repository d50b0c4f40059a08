"""The geometry that ``--geometry`` names, and detector images laid out by it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import trainmap as tm

from ..functors.files.paths import refuse_special
from ..functors.runtime.arrays import Array
from ..kernels.geometry.crystfel import read_geom
from ..kernels.geometry.matching import module_numbers, module_places
from .errors import Failure
from .inputs import described

if TYPE_CHECKING:
    from extra_geom.base import DetectorGeometryBase

_BY_MODULE_SHAPE: dict[tuple[int, ...], str] = {
    (512, 128): "AGIPD_1MGeometry",
    (256, 256): "LPD_1MGeometry",
    (128, 512): "DSSC_1MGeometry",
    (512, 1024): "JUNGFRAUGeometry",
}


class Assembled(NamedTuple):
    """An image, and its left, right, bottom and top in millimetres."""

    image: Array
    extent: tuple[float, float, float, float]


def load(path: str | None, source: tm.Functor) -> DetectorGeometryBase | str | None:
    """The path of a ``.poni`` file, or the EXtra-geom geometry that fits the source's frames."""
    if path is None:
        return None
    if path != "example" and not os.path.exists(path):
        raise Failure(f"--geometry {path} is no geometry file: it is absent.")
    refuse_special(path)
    if path.lower().endswith(".poni"):
        return path
    try:
        import extra_geom
    except ImportError:
        raise Failure("--geometry needs EXtra-geom: pip install 'trainmap[geometry]'.") from None

    field = described(source)
    name = _BY_MODULE_SHAPE.get(field.shape[-2:])
    if name is None:
        raise Failure(
            f"--geometry {path} needs whole modules of AGIPD, LPD, DSSC or JUNGFRAU, but the "
            f"frames have the shape {field.shape}. Leave out --roi, or give a .poni file."
        )
    if "AGIPD500K" in repr(source):
        name = "AGIPD_500K2GGeometry"
    kind = getattr(extra_geom, name)
    if path == "example":
        return kind.example() if kind.n_modules else kind.example(max(field.modules or [1]))
    geometry = read_geom(path, kind)
    _places(geometry, field.modules, field.shape[0] if len(field.shape) > 2 else 1)
    return geometry


def _places(geometry: DetectorGeometryBase, modules: Sequence[int] | None, count: int) -> list[int]:
    """Where each module of the data is in the geometry, as `kernels.Azimuthal` has it."""
    numbers = module_numbers(geometry)
    held = len(numbers)
    places = module_places(modules, count, held, numbers)
    if not places or not set(places) <= set(range(held)):
        raise Failure(f"The geometry has {held} modules, but the data has {modules or count}.")
    return places


def assemble(
    geometry: DetectorGeometryBase | str | None, frame: Array, modules: Sequence[int] | None
) -> Assembled | None:
    """The frame as seen along the beam, or None if the geometry does not lay it out."""
    if geometry is None or isinstance(geometry, str):
        return None
    shape = geometry.expected_data_shape
    if frame.shape[-2:] != shape[1:]:
        return None
    stack = frame.reshape(-1, *shape[1:])
    whole = np.full(shape, np.nan, np.float32)
    whole[_places(geometry, modules, len(stack))] = stack
    image, centre = geometry.position_modules(whole)
    # DSSC's pixels are not square, which only this private attribute tells.
    width, height = np.multiply(getattr(geometry, "_pixel_shape", [geometry.pixel_size] * 2), 1e3)
    (top, right), (bottom, left) = np.subtract(image.shape, centre), np.negative(centre)
    return Assembled(image, (left * width, right * width, bottom * height, top * height))
