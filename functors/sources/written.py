"""The outputs of `trainmap.Write`, which know their own trains, fields and masks."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import posixpath
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.field import Crop, Field, Name, Region
from ..columns.ids import as_ids, comparable
from ..columns.masks import MASK
from ..columns.program import Buffer, Program
from ..columns.stored import Masked, Stored
from ..errors import DataError
from ..events.stored import Reader, as_events
from ..h5.files import opened
from ..h5.names import LIBRARY_ERRORS, text
from ..runtime.arrays import Array
from .euxfel.models import raw_model
from .limits import check_rows

if TYPE_CHECKING:
    import h5py

FORMAT = "trainmap rows"
VERSION = 1
MASKS = "masks/"
PIXEL_PLACES = "index/pixels/"  # Where the pixels of a dataset that `roi` cut were recorded.
_MOST_PIXELS = 1 << 28
PLACES_ASIDE = "index/frame"  # The frames' places, if the name "frame" is taken by a field.
_LABELS = ("trainId", "frame", "pulseId", PLACES_ASIDE)


class _Described(TypedDict):
    """What a dataset's attributes add to its `Field`."""

    modules: tuple[int, ...] | None
    dims: tuple[str, ...] | None
    detector: str | None
    raw: str | None
    overflows: bool
    has_gaps: bool
    photon_energy: float | None
    padding: float | None
    beamlines: dict[str, None]
    mask_bits: int | None


@dataclasses.dataclass(frozen=True)
class _Contents:
    """What must be the same in all files."""

    fields: list[str]
    framed: bool
    datasets: dict[str, _Described]
    pixel_places: dict[str, tuple[tuple[int, ...], bytes]]  # The recorded shape, and flat places.

    @property
    def places(self) -> str | None:
        """The dataset with each frame's place in its recorded train."""
        name = PLACES_ASIDE if "frame" in self.fields else "frame"
        return name if self.framed and name in self.datasets else None


class WrittenFile(NamedTuple):
    """One file: its trains that have rows, and how many each has."""

    contents: _Contents
    ids: Array
    counts: Array


class Numbered(Column):
    """Frames that know the places they had before only some of them were written."""

    def __init__(self, column: Column, places: Column) -> None:
        super().__init__(column.field, column.counts, [column])
        self.places = places

    def read(self, selection: Selection) -> Values:
        return selection.get(self.inputs[0])

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        return self.inputs[0].buffer_in(program, selection)

    def narrow(self, region: Region) -> Column:
        return Numbered(self.inputs[0].narrow(region), self.places)

    def numbers(self, index: Array, row: Array) -> Array:
        return self.places.read(Selection(index, row)).array


def written(
    paths: list[str],
    names: Mapping[str, str | None],
    bare: bool,
    read: Reader,
) -> Bundle | None:
    """The bundle of these datasets, or None if the files were not made by `trainmap.Write`.

    ``read(names, train_ids, rows_per_train, bare)`` gives the bundle of any datasets.
    """
    outputs = []
    for path in paths:
        if (output := output_in(path)) is None:
            return None
        outputs.append(output)
        if output.contents != outputs[0].contents:
            raise DataError(
                f"{path} has other fields or masks than {paths[0]}. Open each on its own, and "
                "use tm.concat."
            )
    contents = outputs[0].contents
    wanted = {key: _own_name(paths[0], name or "", contents) for key, name in names.items()}
    if names == {"data": None} and len(contents.fields) > 1:
        wanted, bare = {name: name for name in contents.fields}, False
    elif names == {"data": None}:
        wanted = {"data": contents.fields[0]}
    if not all(name in contents.datasets for name in wanted.values()):
        return None
    labels = [name for name in ("frame", "pulseId", PLACES_ASIDE) if name in contents.datasets]
    hidden = {name: name for name in labels if name not in wanted}
    for key, name in wanted.items():  # A mask that was written beside the values goes with them.
        mask = posixpath.join(posixpath.dirname(name), MASK)
        if mask in contents.fields and mask not in wanted.values():
            hidden[MASK if bare else f"{key}.{MASK}"] = mask
    masks = {MASKS + key: MASKS + n for key, n in wanted.items() if MASKS + n in contents.datasets}
    ids = np.concatenate(comparable([output.ids for output in outputs]))
    counts = np.concatenate([output.counts for output in outputs]) if contents.framed else None
    # Read by name, the IDs are checked again if a file changes. But equal ones would then be
    # taken for the frames of one train.
    repeats = counts is None and (ids[1:] == ids[:-1]).any()
    bundle = read(wanted | hidden | masks, ids if repeats else "index/trainId", counts, bare)
    columns: dict[Name, Column] = {}
    for key, name in (wanted | hidden).items():
        column = bundle.columns[key]
        assert isinstance(column, Stored)
        field = dataclasses.replace(column.field, **contents.datasets[name])
        if name in contents.pixel_places:
            field = dataclasses.replace(field, crops=(_crop(field, *contents.pixel_places[name]),))
        columns[key] = Stored(column.store, field, column.first, column.counts)
        if MASKS + key in masks:
            columns[key] = Masked(columns[key], bundle.columns[MASKS + key])
    places = [key for key, name in (wanted | hidden).items() if name == contents.places]
    if places:
        columns = {key: Numbered(column, columns[places[0]]) for key, column in columns.items()}
    aliases = _short_names(list(wanted), taken=hidden)
    rows = dataclasses.replace(bundle, columns=columns, hidden=frozenset(hidden), aliases=aliases)
    return as_events(rows, paths, wanted, next(iter(places), None), read)


def _own_name(path: str, name: str, contents: _Contents) -> str:
    """The name under which a dataset was written, if `name` leads there through a link."""
    name = name.strip("/")
    if name and name not in contents.datasets:
        with opened(path, keep=True) as file, contextlib.suppress(*LIBRARY_ERRORS):
            return next((own for own in contents.fields if file[own] == file[name]), name)
    return name


def _short_names(names: list[str], taken: Container[str]) -> dict[Name, Name]:
    """The last part of a dataset's path stands for its field, unless another ends so too."""
    ends = [name.rpartition("/")[2] for name in names]
    pairs = zip(ends, names, strict=True)
    unique = {end: name for end, name in pairs if ends.count(end) == 1}
    return {end: name for end, name in unique.items() if end != name and end not in taken}


def output_in(path: str) -> WrittenFile | None:
    """The output in a file, or None for any other file."""
    with opened(path, keep=True) as file:
        try:
            if text(file.attrs.get("format")) != FORMAT:
                return None
        except LIBRARY_ERRORS:
            return None
        try:
            if (version := int(file.attrs["version"])) > VERSION:
                raise DataError(
                    f"{path} has version {version} of the format of tm.Write, and this release "
                    f"reads up to version {VERSION}. Upgrade trainmap."
                )
            fields = json.loads(file.attrs["fields"])
            optional = [*_LABELS, *(MASKS + name for name in fields)]
            names = [*fields, *(name for name in optional if name in file)]
            datasets = {name: _described(file[name]) for name in names}
            for name in ("index/trainId", "index/count"):
                check_rows(file[name].size, f"{name} in {path}")
            ids = as_ids(file["index/trainId"][:], f"The train IDs of {path}")
            contents = _Contents(
                fields, bool(file.attrs["framed"]), datasets, _pixel_places(file, fields)
            )
            return WrittenFile(contents, ids, file["index/count"][:])
        except DataError:
            raise
        except LIBRARY_ERRORS as error:
            raise DataError(f"{path} is damaged: {error}") from error


def _pixel_places(file: h5py.File, fields: list[str]) -> dict[str, tuple[tuple[int, ...], bytes]]:
    found = {}
    for name in fields:
        if (places := file.get(PIXEL_PLACES + name)) is not None:
            shape = tuple(places.attrs["recorded_shape"].tolist())
            fits = places.shape == file[name].shape[1 + ("modules" in file[name].attrs) :]
            if not fits or max(math.prod(shape), places.size) > _MOST_PIXELS:
                raise ValueError(f"{places.name} does not fit {name}.")
            flat = np.asarray(places[()], np.int64)
            np.unravel_index(flat, shape)  # It refuses places beyond the shape.
            found[name] = shape, flat.tobytes()
    return found


def _crop(field: Field, recorded: tuple[int, ...], flat: bytes) -> Crop:
    places = np.frombuffer(flat, np.int64).reshape(field.shape[field.modules is not None :])
    return recorded, tuple(np.unravel_index(places, recorded))


def _described(dataset: h5py.Dataset) -> _Described:
    attributes, dtype = dataset.attrs, dataset.dtype
    modules, dims = attributes.get("modules"), attributes.get("dims")
    detector = text(attributes.get("detector"))
    return {
        "raw": text(attributes["raw"]) if "raw" in attributes else raw_model(detector, dtype),
        "overflows": bool(attributes.get("overflows", False)),
        "has_gaps": bool(attributes.get("has_gaps", False)),
        "photon_energy": float(attributes.get("photon_energy", 0)) or None,
        "padding": float(attributes["padding"]) if "padding" in attributes else None,
        "beamlines": dict.fromkeys(json.loads(attributes.get("beamlines", "[]"))),
        "modules": None if modules is None else tuple(modules.tolist()),
        "dims": None if dims is None else tuple(json.loads(dims)),
        "detector": detector,
        "mask_bits": int(attributes["mask_bits"]) if "mask_bits" in attributes else None,
    }
