"""Reading pyFAI's ``.poni`` files.

pyFAI passes over a line that it does not understand, and then uses a default, such as a distance
of 1 m. So the lines are read here first, and handed on in the spelling that it knows.
"""

from __future__ import annotations

import difflib
import json
import re
import tempfile
from typing import TYPE_CHECKING

from ..functors.errors import DataError
from .files import library, number, text_of
from .units import checked_pixel_size

if TYPE_CHECKING:
    from pyFAI.integrator.azimuthal import AzimuthalIntegrator

_NUMBERS = {
    *("poni_version", "dist", "distance", "wavelength", "pixelsize1", "pixelsize2"),
    *("poni1", "poni2", "rot1", "rot2", "rot3"),
}
_KEYS = _NUMBERS | {"detector", "detector_config", "splinefile", "parallax", "calibrant", "image"}


def read_poni(path: str) -> AzimuthalIntegrator:
    """The integrator of a ``.poni`` file, or of pyFAI's configuration in JSON."""
    text = text_of(path)
    if text.lstrip().startswith("{"):
        given = _json_keys(text, path)
    else:
        settings = _poni_settings(text, path)
        given = set(settings)
        text = "".join(f"{key}: {value}\n" for key, value in settings.items())
    if not given & {"poni1", "poni2"}:
        raise DataError(f"{path} is no .poni file. The name of a CrystFEL file ends in .geom.")
    if "dist" in given:
        given.add("distance")
    for key in ("Distance", "Poni1", "Poni2"):
        if key.lower() not in given:
            raise DataError(f"{path} gives no {key}. Add a line '{key}: ...', in metres.")

    integrator = _load(text, path)
    detector = integrator.detector
    if not (detector.pixel1 and detector.pixel2):
        raise DataError(f"{path} gives no size of a pixel, and no detector that pyFAI knows.")
    for size in (detector.pixel1, detector.pixel2):
        checked_pixel_size(size, f"In {path}, the size of a pixel")
    return integrator


def _load(text: str, path: str) -> AzimuthalIntegrator:
    load = library("pyFAI").load
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(text)
        file.flush()
        try:
            return load(file.name)
        except Exception as error:  # The parser raises whatever it runs into.
            cause = f"{type(error).__name__}: {error}".replace(file.name, path)[:300]
            raise DataError(f"{path} is no geometry that pyFAI can read ({cause}).") from error


def _json_keys(text: str, path: str) -> set[str]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is no valid JSON: {error}") from None
    geometry = config["poni"] if isinstance(config.get("poni"), dict) else config
    return {key for key, value in geometry.items() if value is not None}


def _poni_settings(text: str, path: str) -> dict[str, str]:
    """The last value of each key counts, since pyFAI appends each calibration to the file."""
    settings: dict[str, str] = {}
    for row, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        name, value = re.split(r"\s*[:=]\s*|\s+|$", line, maxsplit=1)
        key, place = name.lower(), f"{path}, line {row}"
        if key not in _KEYS:
            similar = difflib.get_close_matches(
                line.partition(":")[0][:60].lower(), sorted(_KEYS), 1
            )
            advice = f"Did you mean {similar[0]}?" if similar else "A CrystFEL file ends in .geom."
            raise DataError(f"{place}: {line[:60]!r} is no line of a .poni file. {advice}")
        if key in _NUMBERS or key == "parallax":
            value = value.partition("#")[0].strip()
        if key == "wavelength" and value == "None":
            continue
        if key in _NUMBERS and number(value) is None:
            raise DataError(
                f"{place}: {name} is {value[:40]!r}. Write a number with a decimal point and no "
                "unit, in metres or radians."
            )
        if key == "parallax" and value.lower() not in ("true", "false"):
            raise DataError(f"{place}: {name} is {value[:40]!r}. Write True or False.")
        if key.startswith("rot") and abs(float(value)) > 7:
            raise DataError(f"{place}: {name} is {value}, which is over a full turn in radians.")
        settings["distance" if key == "dist" else key] = value
    return settings
