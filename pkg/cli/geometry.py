"""The geometry that ``--geometry`` names."""

from __future__ import annotations

import os

import trainmap as tm

from ..plotting.drawing import Drawing
from ..plotting.images import Placement
from .errors import Failure
from .inputs import described

_BY_MODULE_SHAPE: dict[tuple[int, ...], str] = {
    (512, 128): "AGIPD_1MGeometry",
    (256, 256): "LPD_1MGeometry",
    (128, 512): "DSSC_1MGeometry",
    (512, 1024): "JUNGFRAUGeometry",
}


def drawing(path: str | None, source: tm.Functor, *, against_time: bool = False) -> Drawing:
    """How the results of these frames are drawn."""
    if path is None:
        return Drawing(against_time=against_time)
    if path != "example" and not os.path.exists(path.partition("::")[0]):
        raise Failure(f"--geometry {path} is no geometry file: it is absent.")
    geometry = _example(source) if path == "example" else path
    frames = described(source)
    placement = Placement(geometry, frames)
    # A geometry that does not fit is refused before the work. Raw frames' planes have no place.
    shape = frames.shape if len(frames.shape) < 4 else (frames.shape[0], *frames.shape[-2:])
    placement.centres(shape, frames.modules)
    return Drawing(placement, against_time)


def _example(source: tm.Functor) -> object:
    """EXtra-geom's ideal layout of the detector that has such frames."""
    try:
        import extra_geom
    except ImportError:
        raise Failure("--geometry needs EXtra-geom: pip install 'trainmap[geometry]'.") from None

    field = described(source)
    name = _BY_MODULE_SHAPE.get(field.shape[-2:])
    if name is None:
        raise Failure(
            "--geometry example needs whole modules of AGIPD, LPD, DSSC or JUNGFRAU, but the "
            f"frames have the shape {field.shape}. Leave out --roi, or give a geometry file."
        )
    if "AGIPD500K" in repr(source):
        name = "AGIPD_500K2GGeometry"
    kind = getattr(extra_geom, name)
    return kind.example() if kind.n_modules else kind.example(max(field.modules or [1]))
