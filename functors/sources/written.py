"""The outputs of `trainmap.Write`, which know their own trains, fields and masks."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.field import Name, Region
from ..columns.ids import as_ids, comparable
from ..columns.stored import Masked, Stored
from ..errors import DataError
from ..h5.files import opened
from ..h5.names import LIBRARY_ERRORS, text
from ..runtime.arrays import Array
from ..runtime.declared import fingerprinted

FORMAT = "trainmap rows"
VERSION = 1
MASKS = "masks/"
_LABELS = ("trainId", "frame", "pulseId")


@dataclasses.dataclass(frozen=True)
class _Contents:
    """What must be the same in all files. `datasets` has each one's modules and axis names."""

    fields: list[str]
    framed: bool
    datasets: dict[str, dict[str, Any]]


@fingerprinted("Numbered", "places")
class _Numbered(Column):
    """Frames that know the places they had before only some of them were written."""

    def __init__(self, column: Column, places: Column) -> None:
        super().__init__(column.field, column.counts, [column])
        self.places = places

    def read(self, selection: Selection) -> Values:
        return selection.get(self.inputs[0])

    def narrow(self, region: Region) -> Column:
        return _Numbered(self.inputs[0].narrow(region), self.places)

    def numbers(self, index: Array, row: Array) -> Array:
        return self.places.read(Selection(index, row)).array


def written(
    paths: list[str],
    names: Mapping[str, str | None],
    bare: bool,
    read: Callable[[Mapping[str, str | None], Any, Any, bool], Bundle],
) -> Bundle | None:
    """The bundle of these datasets, or None if the files were not made by `trainmap.Write`.

    ``read(names, train_ids, rows_per_train, bare)`` gives the bundle of any datasets.
    """
    found = []
    for path in paths:
        if (entry := _look(path)) is None:
            return None
        found.append(entry)
        if entry[0] != found[0][0]:
            raise DataError(
                f"{path} has other fields or masks than {paths[0]}. Open each on its own, and "
                "use tm.concat."
            )
    contents = found[0][0]
    wanted = {key: _own_name(paths[0], name or "", contents) for key, name in names.items()}
    if names == {"data": None} and len(contents.fields) > 1:
        wanted, bare = {name: name for name in contents.fields}, False
    elif names == {"data": None}:
        wanted = {"data": contents.fields[0]}
    if not all(name in contents.datasets for name in wanted.values()):
        return None
    hidden = {n: n for n in ("frame", "pulseId") if n in contents.datasets and n not in wanted}
    masks = {MASKS + key: MASKS + n for key, n in wanted.items() if MASKS + n in contents.datasets}
    ids = np.concatenate(comparable([entry[1] for entry in found]))
    counts = np.concatenate([entry[2] for entry in found]) if contents.framed else None
    # Read by name, the IDs are checked again if a file changes. But equal ones would then be
    # taken for the frames of one train.
    repeats = counts is None and (ids[1:] == ids[:-1]).any()
    bundle = read(wanted | hidden | masks, ids if repeats else "index/trainId", counts, bare)
    columns: dict[Name, Column] = {}
    for key, name in (wanted | hidden).items():
        column = bundle.columns[key]
        assert isinstance(column, Stored)
        field = dataclasses.replace(column.field, **contents.datasets[name])
        columns[key] = Stored(column.store, field, column.first, column.counts)
        if MASKS + key in masks:
            columns[key] = Masked(columns[key], bundle.columns[MASKS + key])
    places = [key for key, name in (wanted | hidden).items() if name == "frame"]
    if places and contents.framed and "frame" not in contents.fields:
        columns = {key: _Numbered(column, columns[places[0]]) for key, column in columns.items()}
    aliases = _short_names(list(wanted | hidden))
    return dataclasses.replace(bundle, columns=columns, hidden=frozenset(hidden), aliases=aliases)


def _own_name(path: str, name: str, contents: _Contents) -> str:
    """The name under which a dataset was written, if `name` leads there through a link."""
    name = name.strip("/")
    if name and name not in contents.datasets:
        with opened(path, keep=True) as file, contextlib.suppress(*LIBRARY_ERRORS):
            return next((own for own in contents.fields if file[own] == file[name]), name)
    return name


def _short_names(names: list[str]) -> dict[Name, Name]:
    """The last part of a dataset's path stands for its field, unless another ends so too."""
    ends = [name.rpartition("/")[2] for name in names]
    pairs = zip(ends, names, strict=True)
    return {end: name for end, name in pairs if end != name and ends.count(end) == 1}


def _look(path: str) -> tuple[_Contents, Array, Array] | None:
    """An output's contents, train IDs and counts of rows."""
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
            datasets = {name: _axes(file[name].attrs) for name in names}
            ids = as_ids(file["index/trainId"][:], f"The train IDs of {path}")
            return (
                _Contents(fields, bool(file.attrs["framed"]), datasets),
                ids,
                file["index/count"][:],
            )
        except DataError:
            raise
        except LIBRARY_ERRORS as error:
            raise DataError(f"{path} is damaged: {error}") from error


def _axes(attributes: Any) -> dict[str, Any]:
    modules, dims = attributes.get("modules"), attributes.get("dims")
    return {
        "modules": None if modules is None else tuple(modules.tolist()),
        "dims": None if dims is None else tuple(json.loads(dims)),
        "detector": text(attributes["detector"]) if "detector" in attributes else None,
    }
