"""The panels and masks of a CrystFEL ``.geom`` file, as its manual defines them."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Callable, Sequence

import numpy as np

from ..functors.columns.field import ALL_BITS
from ..functors.errors import DataError
from ..functors.runtime.arrays import Array
from .crystfel_lines import GeomFile, GeomSettings, Line, read_lines
from .files import file_and_location, number
from .masks import read_array
from .panels import Interval, Panel, Panels, StoredMask, above, below, owners_of
from .units import checked_pixel_size, checked_wavelength, electron_wavelength, wavelength_of

_LENGTHS = {"": 1.0, "m": 1.0, "mm": 1e-3}
_TERM = r"([+-]?)((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)?([xyz])"


def read_crystfel(path: str, *, with_wavelength: bool = True) -> Panels:
    """The file's panels. Its wavelength stays unread and unchecked if the user has given one."""
    file = read_lines(path)
    settings = list(file.panels.values())
    clens = _camera_lengths(file)
    shift = _shift(file.detector)
    # Panels in several datasets get a first axis over those, in the order of their appearance.
    datasets = list(dict.fromkeys(own.get("data", "/data/data").value for own in settings))
    panels = [
        _panel(own, datasets, shift + (0, 0, clen or 0.0))
        for own, clen in zip(settings, clens, strict=True)
    ]
    orders = {_axes(own, len(datasets) > 1) for own in settings}
    if len(orders) > 1:
        raise DataError(f"The panels of {path} have their ss and fs along different axes.")

    owners = owners_of(panels, path)
    bad = np.zeros(owners.shape, bool)
    read = functools.cache(_read_mask_file)  # Most files have one mask for all panels.
    for own, panel in zip(settings, panels, strict=True):
        bad[panel.index] = _bad_in_panel(own, panel, read)
    _mark_regions(file, panels, bad)
    return Panels(
        panels,
        owners,
        orders.pop(),
        bad,
        _wavelength(file.detector.lines.get("beam")) if with_wavelength else None,
        has_distance=None not in clens,
        stored_masks=_stored_masks(settings),
    )


# Where the panels lie.


def _camera_lengths(file: GeomFile) -> list[float | None]:
    """Each panel's ``clen``, or None for all if it is absent or in the data files."""
    general = file.detector.get("clen", "/absent")
    lines = [panel.lines.get("clen", general) for panel in file.panels.values()]
    lengths = [line.quantity(_LENGTHS) for line in lines]
    if None in lengths and len({line.value for line in lines}) > 1:
        raise DataError(f"{general.path} gives a number for the clen of some panels only.")
    return lengths


def _length(line: Line) -> float:
    if (metres := line.quantity(_LENGTHS)) is None:
        raise line.refusal("A geometry cannot change from frame to frame. Write a number.")
    return metres


def _shift(detector: GeomSettings) -> Array:
    scan = detector.get("scanv_beamxy", "0")
    if any(number(part) != 0 for part in scan.value.split(",")):
        raise scan.refusal("A geometry cannot change from frame to frame.")
    x, y = (_length(detector.get(f"detector_shift_{axis}", "0")) for axis in "xy")
    return np.array([x, y, 0.0])


def _direction(line: Line) -> Array:
    text = "".join(line.value.lower().split()).replace("+-", "-")
    terms = re.findall(_TERM, text) if len(text) < 200 else []
    if not terms or "".join(map("".join, terms)) != text:
        raise line.refusal("Write a direction such as +0.99x -0.01y.")
    vector = np.zeros(3)
    for sign, factor, axis in terms:
        vector["xyz".index(axis)] += float(sign + (factor or "1"))
    return vector


def _pixel_size(settings: GeomSettings) -> float:
    res = settings["res"]
    return checked_pixel_size(1 / (res.number() or math.inf), f"{res}. The size of a pixel")


def _panel(settings: GeomSettings, datasets: list[str], shift: Array) -> Panel:
    rail = settings.get("rail_direction", "z")
    if _direction(rail).tolist() != [0, 0, 1]:
        raise rail.refusal("CrystFEL has dropped this key. Put its shift into the corners.")
    block = tuple(dim for dim in _dims(settings) if isinstance(dim, int))
    if len(datasets) > 1:
        block = (datasets.index(settings.get("data", "/data/data").value), *block)
    size = _pixel_size(settings)
    x, y = (settings[f"corner_{axis}"].number() * size for axis in "xy")
    return Panel(
        settings.name,
        block,
        settings.span("ss"),
        settings.span("fs"),
        corner=shift + (x, y, _length(settings.get("coffset", "0"))),
        slow=_direction(settings["ss"]) * size,
        fast=_direction(settings["fs"]) * size,
        flagged=tuple(map(_flagged, settings.flags)),
    )


def _dims(settings: GeomSettings) -> list[int | str]:
    """For each axis of the dataset: ``ss``, ``fs``, ``%`` for the frames, or the panel's index."""
    last = max((int(key[3:]) for key in settings.lines if key.startswith("dim")), default=0)
    lines = [settings.get("dim0", "ss"), settings.get("dim1", "fs")]
    lines += [settings[f"dim{axis}"] for axis in range(2, last + 1)]
    dims: list[int | str] = []
    for line in lines:
        word = line.value.lower()
        dims.append(word if word in ("ss", "fs", "%") else line.whole_number())
    if dims.count("ss") != 1 or dims.count("fs") != 1:
        raise DataError(
            f"{settings.name} in {settings.path} has the dims {dims}, but needs one ss and one fs."
        )
    return dims


def _axes(settings: GeomSettings, has_datasets: bool) -> tuple[int, ...]:
    """For each axis of a frame, its place in (*block, row, column)."""
    dims = [0] * has_datasets + [dim for dim in _dims(settings) if dim != "%"]
    places: dict[int | str, int] = {"ss": len(dims) - 2, "fs": len(dims) - 1}
    in_block = iter(range(len(dims)))
    return tuple(places[dim] if dim in places else next(in_block) for dim in dims)


def _wavelength(line: Line | None) -> float | None:
    if line is None:
        return None
    if line.key == "wavelength":
        metres = line.quantity({"": 1.0, "m": 1.0, "A": 1e-10, "Å": 1e-10})
        return None if metres is None else checked_wavelength(metres, str(line))
    if line.key == "electron_voltage":
        volts = line.quantity({"": 1.0, "V": 1.0, "kV": 1e3})
        return None if volts is None else electron_wavelength(volts, str(line))
    energy = line.quantity({"": 1.0, "eV": 1.0, "keV": 1e3})
    if energy is not None and 0 < energy < 100 and number(line.value) is not None:
        raise line.refusal("That looks like keV. Write its unit: keV or eV.")
    return wavelength_of(energy, str(line)) if energy else None


# Which pixels are bad.


def _flagged(line: Line) -> Interval:
    if line.key == "flag_lessthan":
        return below(line.number())
    if line.key == "flag_morethan":
        return above(line.number())
    value = line.number()
    low, high = sorted([value, float(np.float32(value))])  # Frames of float32 hold it rounded.
    return low, high


def _bits(settings: GeomSettings, mask: int) -> tuple[int, int]:
    """The good and the bad bits of a mask."""
    good, bad = (settings.get(f"mask{mask}_{key}", "0") for key in ("goodbits", "badbits"))
    return good.whole_number() & ALL_BITS, bad.whole_number() & ALL_BITS


def _stored_masks(panels: Sequence[GeomSettings]) -> tuple[StoredMask, ...]:
    """The masks that lie in the data files, with one for each choice of bits."""
    found: dict[tuple[int, int], StoredMask] = {}
    for settings in panels:
        for mask in range(8):
            location, bits = settings.lines.get(f"mask{mask}_data"), _bits(settings, mask)
            if location and any(bits) and f"mask{mask}_file" not in settings.lines:
                found.setdefault(bits, StoredMask(location.value, *bits))
    return tuple(found.values())


def _read_mask_file(name: str, location: str, geom_path: str) -> Array:
    # CrystFEL looks in the working directory. People also run from elsewhere.
    beside = os.path.join(os.path.dirname(geom_path), name)
    if not os.path.exists(name) and os.path.exists(beside):
        name = beside
    try:
        return read_array(file_and_location(name, "mask")[0], location)[0]
    except DataError as error:
        raise DataError(f"{geom_path} names a mask that cannot be used. {error}") from error


def _bad_in_panel(
    settings: GeomSettings, panel: Panel, read: Callable[[str, str, str], Array]
) -> Array:
    bad = np.ones((len(panel.rows), len(panel.columns)), bool)
    no_index = settings.get("no_index", "0")
    word = no_index.value.lower()
    if word == "true" or (word != "false" and no_index.number()):
        return bad
    edge = max(settings.get("mask_edge_pixels", "0").whole_number(), 0)
    bad[edge : -edge or None, edge : -edge or None] = False

    for mask in range(8):
        if file := settings.lines.get(f"mask{mask}_file"):
            good_bits, bad_bits = _bits(settings, mask)
            if not (good_bits or bad_bits):
                raise file.refusal(f"Say with mask{mask}_badbits which bits make a pixel bad.")
            whole = read(file.value, settings.get(f"mask{mask}_data", "/").value, file.path)
            words = _panel_of_mask(whole, settings, panel, file).astype(np.int64)
            bad |= (words & good_bits != good_bits) | (words & bad_bits != 0)
    return bad


def _panel_of_mask(mask: Array, settings: GeomSettings, panel: Panel, file: Line) -> Array:
    """A mask has the axes of the data, with or without those of the frames."""
    dims = _dims(settings)
    if mask.ndim < len(dims):
        dims = [dim for dim in dims if dim != "%"]
    if mask.ndim == 2 and not any(panel.block):
        dims = [dim for dim in dims if dim in ("ss", "fs")]
    spans: dict[int | str, range] = {dim: range(dim, dim + 1) for dim in dims if type(dim) is int}
    spans |= {"ss": panel.rows, "fs": panel.columns, "%": range(1)}
    fits = len(dims) == mask.ndim and all(
        length == 1 if dim == "%" else length >= spans[dim].stop
        for dim, length in zip(dims, mask.shape, strict=True)
    )
    if not fits:
        raise file.refusal(f"Its shape {mask.shape} is not that of one frame with {panel.name}.")
    part = mask[tuple(slice(spans[dim].start, spans[dim].stop) for dim in dims)]
    part = np.moveaxis(part, (dims.index("ss"), dims.index("fs")), (-2, -1))
    return part.reshape(part.shape[-2:])


def _mark_regions(file: GeomFile, panels: Sequence[Panel], bad: Array) -> None:
    by_name = {panel.name: panel for panel in panels}
    for region in file.regions.values():
        chosen = panels
        if named := region.lines.get("panel"):
            if named.value not in by_name:
                raise named.refusal("The file has no such panel.")
            chosen = [by_name[named.value]]
        in_data = {key.endswith(("_ss", "_fs")) for key in region.lines if key != "panel"}
        if len(in_data) > 1:
            raise DataError(f"{region.name} in {region.path} mixes x and y with fs and ss.")
        if True in in_data:
            rows, columns = region.span("ss"), region.span("fs")
            if not (rows and columns):
                raise DataError(f"{region.name} in {region.path} ends before it begins.")
            for panel in chosen:
                bad[panel.block][_shared(rows, panel.rows), _shared(columns, panel.columns)] = True
        else:
            low, high = (
                np.array([region[f"{end}_{axis}"].number() for axis in "xy"])
                for end in ("min", "max")
            )
            if (low > high).any():
                raise DataError(f"{region.name} in {region.path} ends before it begins.")
            for panel in chosen:
                _mark_in_lab(panel, _pixel_size(file.panels[panel.name]), low, high, bad)


def _shared(one: range, other: range) -> slice:
    start = max(one.start, other.start)
    return slice(start, max(start, min(one.stop, other.stop)))


def _mark_in_lab(panel: Panel, size: float, low: Array, high: Array, bad: Array) -> None:
    """CrystFEL takes the pixels whose first corner lies between the bounds, which are in pixels."""
    reach = (len(panel.rows) * abs(panel.slow) + len(panel.columns) * abs(panel.fast))[:2] / 2
    centre = panel.centre[:2]
    if (centre + reach < low * size).any() or (centre - reach > high * size).any():
        return
    corners = (panel.first_corners()[..., :2] / size).round(6)  # Whole numbers stay whole.
    bad[panel.index] |= ((corners > low) & (corners < high)).all(axis=-1)
