"""Matching a pyFAI or EXtra-geom geometry to frames."""

from __future__ import annotations

import dataclasses
import importlib
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

import trainmap as tm

from ..functors.runtime.declared import fingerprinted
from .pixels import Array, finite, shown


def _pyfai(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = "Geometry needs pyFAI and EXtra-geom: pip install 'trainmap[geometry]'."
        raise ImportError(message, name=error.name) from error


@fingerprinted("Geometry", "integrator module_shape numbers places")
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

    integrator: Any
    places: Sequence[int] | None = None
    numbers: range | None = None
    module_shape: tuple[int, ...] | None = None

    @classmethod
    def of(
        cls,
        geometry: Any,
        distance: float | None,
        wavelength: float | None,
        places: Sequence[int] | None,
    ) -> Geometry:
        if hasattr(geometry, "to_pyfai_detector"):
            if distance is None or not finite(distance, "distance") > 0:
                raise ValueError("An EXtra-geom geometry needs a positive distance=, in metres.")
            if wavelength is not None and not 0 < wavelength < 1e-6:
                raise ValueError(f"wavelength is in metres, such as 1.3e-10, not {wavelength}.")
            make = _pyfai("pyFAI.integrator.azimuthal").AzimuthalIntegrator
            integrator = make(
                distance, detector=geometry.to_pyfai_detector(), wavelength=wavelength
            )
            count, *shape = geometry.expected_data_shape
            first = int("JUNGFRAU" in type(geometry).__name__)
            return cls(integrator, places, range(first, first + count), tuple(shape))
        if distance is not None or wavelength is not None:
            raise ValueError("distance= and wavelength= go with EXtra-geom. pyFAI has its own.")
        if isinstance(geometry, str | os.PathLike):
            return cls(_load(os.fspath(geometry)), places)
        if not hasattr(geometry, "setup_sparse_integrator"):
            raise TypeError(
                "A geometry is a pyFAI integrator, the path of a .poni file or an EXtra-geom "
                f"geometry, not a {type(geometry).__name__}."
            )
        return cls(geometry, places)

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
        if field.modules is None or held == 1:
            return list(range(count)) if count == held else []
        if count == held:  # The data's modules may have been asked for in any order.
            return [sorted(field.modules).index(number) for number in field.modules]
        return [number - self.numbers[0] for number in field.modules] if self.numbers else []

    def unit(self, name: Any) -> tuple[Any, str, str]:
        """pyFAI's unit, the name of its axis, and its symbol."""
        unit = _pyfai("pyFAI.units").to_unit(name)
        if unit is None:
            raise ValueError(f"{name!r} is none of pyFAI's units, such as 'q_nm^-1' or '2th_deg'.")
        axis, _, symbol = str(unit.name).rpartition("_")
        if axis[:1] in ("q", "d") and not self.integrator.wavelength:
            raise ValueError(f"The unit {unit.name} needs the geometry's wavelength.")
        return unit, axis or symbol, symbol


def _load(path: str) -> Any:
    if not os.path.isfile(path):
        raise tm.DataError(f"The geometry file {path} does not exist.")
    with open(path, errors="replace") as file:
        text = file.read(1 << 20).lower()
    # pyFAI gives a default geometry for any text that it does not understand.
    if not all(key in text for key in ("dist", "poni1", "poni2")):
        raise tm.DataError(
            f"{path} is no .poni file. Open a CrystFEL or XFEL geometry with EXtra-geom."
        )
    load = _pyfai("pyFAI").load
    try:
        return load(path)
    except Exception as error:
        raise tm.DataError(f"pyFAI cannot read {path}: {error}") from error
