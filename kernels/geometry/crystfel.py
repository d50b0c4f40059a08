"""Reading CrystFEL's ``.geom`` files."""

from __future__ import annotations

import re
import warnings
from typing import TYPE_CHECKING

import trainmap as tm

from ...functors.runtime.public import users_stacklevel
from .files import Settings, handed_on, library, number, text_of

if TYPE_CHECKING:
    from extra_geom.base import DetectorGeometryBase

EV_METRES = 1.2398419843320026e-6
"""A photon's energy in eV times its wavelength in metres."""

_MOST_SETTINGS = 200
_MOST_PANELS = 4096
_MOST_REGIONS = 10_000
_LENGTHS = {"": 1.0, "m": 1.0, "mm": 1e-3}
_ENERGIES = {"": 1.0, "ev": 1.0, "kev": 1e3}
_WAVELENGTHS = {"": 1.0, "m": 1.0, "a": 1e-10}
_BY_PANEL_SHAPE = {
    (64, 128): "AGIPD_1MGeometry",
    (32, 128): "LPD_1MGeometry",
    (128, 256): "DSSC_1MGeometry",
    (256, 256): "JUNGFRAUGeometry",
}
_AGIPD_500K_PANELS = 64


def read_geom(path: str, kind: type[DetectorGeometryBase] | None = None) -> DetectorGeometryBase:
    """The geometry in a CrystFEL file. Without `kind`, the panels tell which detector it is."""
    general, panels, regions = _geom_settings(text_of(path), path)
    if not panels:
        raise tm.DataError(
            f"{path} describes no panel of CrystFEL, and by its name is no .poni file."
        )
    if any(re.fullmatch(r"mask\d*_file", key) for panel in panels.values() for key in panel):
        warnings.warn(
            f"{path} names a mask file, which is not read. Pass that mask yourself.",
            stacklevel=users_stacklevel(),
        )
    kind = kind or _detector(panels, path)
    _fold_distances(panels, path)
    lines = [f"photon_energy = {_photon_energy(general)}"]
    for name, settings in (panels | _bad_regions(panels, regions, path)).items():
        lines += [f"{name}/{key} = {value}" for key, value in settings.items()]
    reader = f"CrystFEL geometry of {kind.detector_type_name}"
    with handed_on("\n".join(lines) + "\n", path, reader) as clean:
        geometry = kind.from_crystfel_geom(clean)
    geometry.filename = path
    return geometry


def _geom_settings(
    text: str, path: str
) -> tuple[Settings, dict[str, Settings], dict[str, Settings]]:
    """The general settings, and those of each panel and each bad region."""
    general: Settings = {}
    panels: dict[str, Settings] = {}
    regions: dict[str, Settings] = {}
    for line in text.split("\n"):
        name, equals, value = line.partition(";")[0].partition("=")
        owner, _, key = "".join(name.split()).rpartition("/")
        if not equals or "group" in key:
            continue
        if not owner:
            settings = general
        elif owner.startswith("bad"):
            settings = regions.setdefault(owner, {})
        else:
            if owner not in panels:  # As in CrystFEL, it takes the general settings so far.
                panels[owner] = dict(general)
            settings = panels[owner]
        settings[key] = "".join(value.split())
        if (
            len(settings) > _MOST_SETTINGS
            or len(panels) > _MOST_PANELS
            or len(regions) > _MOST_REGIONS
        ):
            raise tm.DataError(
                f"{path} is over a limit: {_MOST_PANELS} panels, {_MOST_SETTINGS} settings each, "
                f"and {_MOST_REGIONS} bad regions."
            )
    return general, panels, regions


def _bounds(settings: Settings, axis: str, name: str, path: str) -> range:
    """The pixels of a panel or a bad region along ``ss`` or ``fs``."""
    try:
        return range(int(settings[f"min_{axis}"]), int(settings[f"max_{axis}"]) + 1)
    except (KeyError, ValueError):
        raise tm.DataError(
            f"{name} in {path} needs whole numbers for min_{axis} and max_{axis}."
        ) from None


def _detector(panels: dict[str, Settings], path: str) -> type[DetectorGeometryBase]:
    name, panel = next(iter(panels.items()))
    slow, fast = (_bounds(panel, axis, name, path) for axis in ("ss", "fs"))
    shape = (slow.stop - slow.start, fast.stop - fast.start)
    if shape not in _BY_PANEL_SHAPE:
        raise tm.DataError(
            f"{path} has panels of shape {shape}, unlike AGIPD, LPD, DSSC and JUNGFRAU. Open it "
            "with EXtra-geom, and pass that geometry."
        )
    found = _BY_PANEL_SHAPE[shape]
    if found == "AGIPD_1MGeometry" and len(panels) == _AGIPD_500K_PANELS:
        found = "AGIPD_500K2GGeometry"
    kind: type[DetectorGeometryBase] = getattr(library("extra_geom"), found)
    return kind


def _quantity(text: str, units: dict[str, float]) -> float | None:
    """A number with one of these units. None for anything else, such as the name of a dataset."""
    for unit, factor in units.items():
        if text.lower().endswith(unit) and (value := number(text[: len(text) - len(unit)])):
            return value * factor
    return number(text)


def _fold_distances(panels: dict[str, Settings], path: str) -> None:
    """Give all panels one ``clen``, since EXtra-geom keeps only that of the first."""
    written = {name: panel.pop("clen", "") for name, panel in panels.items()}
    lengths = {name: _quantity(text, _LENGTHS) for name, text in written.items()}
    known = {name: length for name, length in lengths.items() if length is not None}
    for name, text in written.items():
        if name not in known and text and not text.startswith("/"):
            raise tm.DataError(
                f"{path} gives clen = {text[:40]}. Write a number with a decimal point, in m or mm."
            )
    if len(known) < len(panels):
        if len(set(written.values())) > 1:
            raise tm.DataError(f"{path} gives some panels a clen that only the data files hold.")
        return
    first = next(iter(known.values()))
    for name, panel in panels.items():
        offset = _quantity(panel.get("coffset", "0"), _LENGTHS)
        if offset is None:
            raise tm.DataError(f"{name} in {path} has a coffset that is no number.")
        # EXtra-geom takes a clen of -1 for unknown, so none is negative.
        panel["clen"] = repr(max(first, 0.0))
        panel["coffset"] = repr(offset + (known[name] - max(first, 0.0)))


def _photon_energy(general: Settings) -> float:
    """In eV, or 0 if the file has no number for it."""
    if wavelength := _quantity(general.get("wavelength", ""), _WAVELENGTHS):
        return EV_METRES / wavelength
    return _quantity(general.get("photon_energy", ""), _ENERGIES) or 0.0


def _bad_regions(
    panels: dict[str, Settings], regions: dict[str, Settings], path: str
) -> dict[str, Settings]:
    """The regions in a form of which EXtra-geom drops none, with the panels marked ``no_index``."""
    whole = {
        name: [_bounds(panel, axis, name, path) for axis in ("ss", "fs")]
        for name, panel in panels.items()
    }
    found: list[Settings] = []
    for name, panel in panels.items():
        if panel.pop("no_index", "0").lower() not in ("0", "false"):
            found.append(_region(name, *whole[name]))
    for name, region in regions.items():
        if "panel" in region and region["panel"] not in panels:
            raise tm.DataError(f"{name} in {path} lies on {region['panel']}, which is no panel.")
        if not any(key.endswith(("_ss", "_fs")) for key in region):
            if not {"min_x", "max_x", "min_y", "max_y"} <= set(region):
                raise tm.DataError(f"{name} in {path} needs min_x, max_x, min_y and max_y.")
            found.append(region)
            continue
        wanted = [_bounds(region, axis, name, path) for axis in ("ss", "fs")]
        for panel_name in [region["panel"]] if "panel" in region else panels:
            shared = [
                range(max(one.start, other.start), min(one.stop, other.stop))
                for one, other in zip(wanted, whole[panel_name], strict=True)
            ]
            if all(shared):
                found.append(_region(panel_name, *shared))
        if len(found) > _MOST_REGIONS:
            raise tm.DataError(f"{path} has over {_MOST_REGIONS} bad regions, which is the limit.")
    return {f"bad_{at}": region for at, region in enumerate(found)}


def _region(panel: str, slow: range, fast: range) -> Settings:
    bounds = {"min_ss": slow[0], "max_ss": slow[-1], "min_fs": fast[0], "max_fs": fast[-1]}
    return {"panel": panel} | {key: str(value) for key, value in bounds.items()}
