"""Reading pyFAI's ``.poni`` files."""

from __future__ import annotations

import json
import math
import re
from typing import TYPE_CHECKING

import trainmap as tm

from .files import Settings, handed_on, library, number, text_of

if TYPE_CHECKING:
    from pyFAI.integrator.azimuthal import AzimuthalIntegrator

_PONI_NUMBERS = re.compile(r"dist|distance|wavelength|poni[12]|rot[123]|pixelsize[12]")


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
        raise tm.DataError(f"{path} is no .poni file. The name of a CrystFEL file ends in .geom.")
    if "dist" in given:
        given.add("distance")
    for key in ("Distance", "Poni1", "Poni2"):
        if key.lower() not in given:
            raise tm.DataError(f"{path} gives no {key}. Add a line '{key}: ...', in metres.")

    load = library("pyFAI").load
    with handed_on(text, path, "geometry that pyFAI can read") as clean:
        integrator = load(clean)
    if not 0 < integrator.dist < math.inf:
        raise tm.DataError(f"{path} gives the distance {integrator.dist}, which is not positive.")
    if integrator.wavelength and not 0 < integrator.wavelength < 1e-6:
        raise tm.DataError(
            f"{path} gives the wavelength {integrator.wavelength}. It must be in metres, such as "
            "1.3e-10."
        )
    if not (integrator.detector.pixel1 and integrator.detector.pixel2):
        raise tm.DataError(f"{path} gives no size of a pixel, and no detector that pyFAI knows.")
    return integrator


def _json_keys(text: str, path: str) -> set[str]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise tm.DataError(f"{path} is no valid JSON: {error}") from None
    geometry = config["poni"] if isinstance(config.get("poni"), dict) else config
    return {key for key, value in geometry.items() if value is not None}


def _poni_settings(text: str, path: str) -> Settings:
    """The last value of each key counts, since pyFAI appends each calibration to the file."""
    settings: Settings = {}
    for row, line in enumerate(text.split("\n"), 1):
        match = re.fullmatch(r"(\w+)\s*[:=\s]\s*(.*)", line.strip())
        if match is None:
            continue
        key, value = match[1].lower(), match[2]
        if _PONI_NUMBERS.fullmatch(key):
            value = value.partition("#")[0].strip()
            if key == "wavelength" and value == "None":
                continue
            if number(value) is None:
                raise tm.DataError(
                    f"{path}, line {row}: {match[1]} is {value[:40]!r}. Write a number with a "
                    "decimal point and no unit, in metres or radians."
                )
        settings[key] = value
    return settings
