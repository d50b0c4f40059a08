"""The lines of CrystFEL's ``.geom`` files, sorted by what they belong to."""

from __future__ import annotations

import dataclasses
import difflib
import re
import warnings
from collections.abc import Mapping

from ..functors.errors import DataError
from ..functors.runtime.public import users_stacklevel
from .files import number, text_of
from .panels import MOST_PANELS

_MOST_REGIONS = 10_000
_MOST_FLAGS = 16  # As in CrystFEL.

FLAGS = ("flag_lessthan", "flag_morethan", "flag_equal")
_BOUNDS = {"min_fs", "max_fs", "min_ss", "max_ss"}
_BEAM = {"wavelength", "photon_energy", "electron_voltage"}
_DETECTOR_KEYS = _BEAM | {"clen", "detector_shift_x", "detector_shift_y", "scanv_beamxy"}
_REGION_KEYS = _BOUNDS | {"min_x", "max_x", "min_y", "max_y", "panel"}
_PANEL_KEYS = {
    *_BOUNDS,
    *FLAGS,
    *("corner_x", "corner_y", "fs", "ss", "res", "clen", "coffset", "rail_direction"),
    *("data", "no_index", "mask_edge_pixels"),
    *(f"dim{axis}" for axis in range(16)),
    *(f"mask{n}_{key}" for n in range(8) for key in ("data", "file", "goodbits", "badbits")),
}
_OLDER_NAMES = {
    "mask": "mask0_data",
    "mask_file": "mask0_file",
    "mask_good": "mask0_goodbits",
    "mask_bad": "mask0_badbits",
}
# Keys of this or earlier versions of CrystFEL that neither move nor mask a pixel.
_OTHER_KEYS = {
    *("adu_per_ev", "adu_per_photon", "max_adu", "saturation_map", "saturation_map_file"),
    *("bandwidth", "photon_energy_bandwidth", "photon_energy_scale", "clen_for_centering"),
    *("peak_list", "peak_list_type", "peak_info_location", "peak_sep", "integr_radius"),
    *("badrow_direction", "rigid_group"),
}


@dataclasses.dataclass(frozen=True)
class Line:
    """One ``key = value``. Its methods read the value, or refuse it with the line's number."""

    path: str
    row: int
    key: str
    value: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.row}: {self.key} = {self.value[:60]}"

    def refusal(self, advice: str) -> DataError:
        return DataError(f"{self}. {advice}")

    def number(self) -> float:
        if (value := number(self.value)) is None:
            raise self.refusal("Write a number with a decimal point and no unit.")
        return value

    def whole_number(self) -> int:
        if re.fullmatch(r"0x[0-9a-f]{1,16}", self.value.lower()):
            return int(self.value, 16)
        value = number(self.value)
        if value is None or not value.is_integer() or abs(value) >= 1 << 62:
            raise self.refusal("Write a whole number.")
        return int(value)

    def quantity(self, units: Mapping[str, float]) -> float | None:
        """A number times the factor of its unit. None if the line names a dataset instead."""
        if re.match(r"[/%]|[A-Za-z]\w\w", self.value):
            return None
        text = self.value.lower()
        for unit, factor in units.items():
            value = number(text.removesuffix(unit.lower()))
            if value is not None and text.endswith(unit.lower()):
                return value * factor
        names = " or ".join(unit for unit in units if unit)
        raise self.refusal(f"Write a number with a decimal point, in {names}.")


@dataclasses.dataclass
class GeomSettings:
    """The lines of a panel or a bad region. The last of a key counts, but flags add up."""

    name: str
    path: str
    lines: dict[str, Line] = dataclasses.field(default_factory=dict)
    flags: tuple[Line, ...] = ()

    def add(self, line: Line) -> None:
        if line.key not in FLAGS:
            self.lines[line.key] = line
        elif len(self.flags) < _MOST_FLAGS:
            self.flags += (line,)
        else:
            raise line.refusal(f"A panel can have {_MOST_FLAGS} flags at most.")

    def __getitem__(self, key: str) -> Line:
        if key not in self.lines:
            raise DataError(
                f"{self.name} in {self.path} needs a value for {key}. A line without a panel's "
                "name counts for the panels that first appear below it."
            )
        return self.lines[key]

    def get(self, key: str, default: str) -> Line:
        return self.lines.get(key) or Line(self.path, 0, key, default)

    def span(self, axis: str) -> range:
        """The pixels along ``ss`` or ``fs``."""
        return range(self[f"min_{axis}"].whole_number(), self[f"max_{axis}"].whole_number() + 1)


@dataclasses.dataclass(frozen=True)
class GeomFile:
    """The settings of the whole detector, of each panel and of each bad region."""

    detector: GeomSettings
    panels: dict[str, GeomSettings]
    regions: dict[str, GeomSettings]


def read_lines(path: str) -> GeomFile:
    file = GeomFile(GeomSettings("The detector", path), {}, {})
    defaults = GeomSettings("The detector", path)
    unused: list[Line] = []  # The defaults that no panel has taken yet.
    clens: dict[str, Line] = {}  # Those that panels have appeared below.
    for row, text in enumerate(text_of(path).split("\n"), 1):
        owner, line = _parse(text, path, row)
        if line is None:
            continue
        if owner.startswith("bad"):
            file.regions.setdefault(owner, GeomSettings(owner, path)).add(line)
        elif owner:
            if owner not in file.panels:
                file.panels[owner] = GeomSettings(owner, path, dict(defaults.lines), defaults.flags)
                unused.clear()
                if clen := file.detector.lines.get("clen"):
                    clens.setdefault(clen.value, clen)
            file.panels[owner].add(line)
        elif line.key in _BEAM:
            file.detector.lines["beam"] = line
        elif line.key in _DETECTOR_KEYS:
            file.detector.add(line)
        else:
            defaults.add(line)
            unused.append(line)
        if len(file.panels) > MOST_PANELS or len(file.regions) > _MOST_REGIONS:
            raise DataError(
                f"{path} is over a limit: {MOST_PANELS} panels and {_MOST_REGIONS} bad regions."
            )
    if not file.panels:
        raise DataError(f"{path} describes no panel of CrystFEL, and by its name is no .poni file.")
    if len(clens) > 1:
        raise [*clens.values()][1].refusal(
            "Panels above it follow another clen, which versions of CrystFEL read differently. "
            "Give one clen, and a coffset for each panel."
        )
    if unused:
        message = f"{unused[0]} has no effect, as in CrystFEL. Move it above the panels."
        warnings.warn(message, stacklevel=users_stacklevel())
    return file


def _parse(text: str, path: str, row: int) -> tuple[str, Line | None]:
    """The name of the panel or region, if any, and the line if it bears on the pixels."""
    text = text.partition(";")[0].strip()
    if not text or text.startswith("#"):
        return "", None
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals and value):
        raise DataError(
            f"{path}, line {row}: {text[:60]!r} is no 'key = value'. A comment begins with ';'."
        )
    owner, _, key = (part.strip() for part in name.rpartition("/"))
    key = key.lower()
    if key in _OTHER_KEYS or name.lower().startswith(("group_", "rigid_group")):
        return "", None
    line = Line(path, row, _OLDER_NAMES.get(key, key), value)
    known = _PANEL_KEYS
    if owner.startswith("bad"):
        known = _REGION_KEYS
    elif not owner:
        known = _PANEL_KEYS | _DETECTOR_KEYS
    if line.key not in known:
        similar = difflib.get_close_matches(
            key[:60], sorted({*known, *_OLDER_NAMES, *_OTHER_KEYS}), 1
        )
        advice = "".join(f" Did you mean {each}?" for each in similar)
        raise DataError(f"{path}, line {row}: CrystFEL has no key {name[:60]!r}.{advice}")
    return owner, line
