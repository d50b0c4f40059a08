"""Results in HDF5 files, laid out as netCDF-4 so that xarray opens them.

Each dataset is a group. What netCDF cannot hold, such as a name with a slash or a NumPy type, is
in the root attribute ``contents``, from which `read` restores the datasets as they were.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.errors import DataError
from ..functors.files.commit import PathLike
from ..functors.files.hdf5_commit import commit_hdf5
from ..functors.files.paths import refuse_special
from ..functors.files.values import decode, encode
from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import default_memory, format_bytes
from .report import Report
from .table import SEPARATORS, write_table

if TYPE_CHECKING:
    import h5netcdf
    import xarray

FORMAT = "trainmap result"
VERSION = 1

Json = dict[str, Any]  # The description of a dataset in ``contents``.

_OTHER_FORMATS = (".txt", ".xy", ".xye", ".xls", ".xlsx", ".ods", ".json", ".npy", ".npz", ".png")

_UNFIT_TEXT = re.compile("[\0\ud800-\udfff]")
_UNFIT_IN_GROUP = re.compile("[%/\0-\x1f\ud800-\udfff]|^[.]$")
_UNFIT_IN_VARIABLE = re.compile(r"\s|" + _UNFIT_IN_GROUP.pattern)  # Lists of them split at spaces.
# Attributes that mean something to netCDF or xarray stand in ``contents`` alone.
_FREE_ATTRIBUTE = re.compile(
    r"(?!(coordinates|dtype|scale_factor|add_offset|missing_value)$)[a-z]\w*", re.ASCII
)


def check_name(path: PathLike) -> None:
    """Refuse a name that promises a format which `write` does not write."""
    if (suffix := Path(path).suffix.lower()) in _OTHER_FORMATS:
        raise ValueError(
            f"A result cannot be saved as {suffix}. End the name in .h5, or in .csv or .tsv for a "
            "table."
        )


def write(
    datasets: Mapping[Hashable, xarray.Dataset], report: Report, path: PathLike, overwrite: bool
) -> None:
    """Write the parts of a result to a file, which appears whole or not at all."""
    import h5netcdf

    check_name(path)
    if Path(path).suffix.lower() in SEPARATORS:
        write_table(datasets, path, overwrite)
        return
    groups = _stored_names(datasets, _UNFIT_IN_GROUP)
    with commit_hdf5(path, overwrite=overwrite) as raw, h5netcdf.File(raw, "w") as file:
        contents = {
            name: {"group": groups[name], **_write(file.create_group(groups[name]), data)}
            for name, data in datasets.items()
        }
        file.attrs["format"] = FORMAT
        file.attrs["version"] = VERSION
        file.attrs["contents"] = _to_json(contents)
        file.attrs["report"] = _to_json(dataclasses.asdict(report))


def _stored_names(names: Iterable[Hashable], unfit: re.Pattern[str]) -> dict[Hashable, str]:
    """Distinct names that HDF5 takes: unfit characters are escaped as in a URL."""

    def escape(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))

    stored: dict[Hashable, str] = {}
    taken = {""}
    for name in sorted(dict.fromkeys(names), key=lambda name: not isinstance(name, str)):
        text = unfit.sub(escape, str(name))
        while text in taken:
            text += "%"
        stored[name] = text
        taken.add(text)
    return stored


def _write(group: h5netcdf.Group, dataset: xarray.Dataset) -> Json:
    import h5py

    names = _stored_names([*dataset.sizes, *dataset.variables], _UNFIT_IN_VARIABLE)
    group.dimensions = {names[dim]: size for dim, size in dataset.sizes.items()}
    variables = {}
    for name, variable in dataset.variables.items():
        array, coding, hints = _storable(variable.values)
        text = array.dtype.hasobject
        stored = group.create_variable(
            names[name],
            [names[dim] for dim in variable.dims],
            h5py.string_dtype() if text else array.dtype,
            **({"fletcher32": True} if array.ndim and array.size and not text else {}),
        )
        if array.size:
            stored[...] = array
        stored.attrs.update(_plain_attributes(variable.attrs) | hints)
        variables[name] = {
            "stored": names[name],
            "dims": variable.dims,
            "dtype": variable.dtype.str if variable.dtype.kind != "T" else "T",
            "coding": coding,
            "attrs": dict(variable.attrs),
            "coordinate": name in dataset.coords,
        }
    group.attrs.update(_plain_attributes(dataset.attrs))
    if labels := [names[name] for name in dataset.coords if name not in dataset.sizes]:
        group.attrs["coordinates"] = " ".join(labels)
    return {"attrs": dict(dataset.attrs), "variables": variables}


def _storable(array: Array) -> tuple[Array, str, dict[str, str]]:
    """An array that netCDF takes, how it was coded, and the attributes that tell xarray."""
    kind = array.dtype.kind
    if kind == "b":
        return array.astype(np.int8), "cast", {"dtype": "bool"}
    if kind in "Mm":
        unit = np.datetime_data(array.dtype)[0]
        word = {"s": "", "ms": "milli", "us": "micro", "ns": "nano"}[unit] + "seconds"
        units = f"{word} since 1970-01-01" if kind == "M" else word
        return array.astype(np.int64), "cast", {"units": units}
    if kind in "iufc":
        dtype = np.float32 if kind == "f" and array.itemsize == 2 else array.dtype.newbyteorder("=")
        return array.astype(dtype, copy=False), "cast", {}
    if kind not in "OUST":
        raise TypeError(f"A result with values of type {array.dtype} cannot be saved.")
    items = array.ravel().tolist()
    if all(isinstance(item, str) and not _UNFIT_TEXT.search(item) for item in items):
        return array.astype(object), "cast", {}
    texts = [json.dumps(item) if type(item) in (int, float) else _to_json(item) for item in items]
    return np.array(texts, object).reshape(array.shape), "json", {}


def _plain_attributes(attrs: Mapping[Hashable, object]) -> dict[str, object]:
    def plain(value: object) -> bool:
        if isinstance(value, str):
            return not _UNFIT_TEXT.search(value)
        return isinstance(value, int | float | np.number) and np.asarray(value).dtype.kind in "iuf"

    return {
        key: value
        for key, value in attrs.items()
        if isinstance(key, str) and _FREE_ATTRIBUTE.fullmatch(key) and plain(value)
    }


def _to_json(value: object) -> str:
    arrays: dict[str, Array] = {}
    try:
        coded = encode(value, arrays)
    except TypeError as error:
        raise TypeError(f"The result cannot be saved, as {error}. Convert that to text.") from None
    raw = {name: [a.dtype.str, a.shape, a.tobytes().hex()] for name, a in arrays.items()}
    return json.dumps({"value": coded, "arrays": raw})


def _from_json(text: str) -> Any:
    found = json.loads(text)
    if not isinstance(found, dict):
        return found

    def read(name: str) -> Array:
        dtype, shape, data = found["arrays"][name]
        return np.frombuffer(bytearray.fromhex(data), dtype).reshape(shape)

    return decode(found["value"], read)


def read(path: PathLike) -> tuple[dict[Hashable, xarray.Dataset], Report]:
    """The parts of the result in a file."""
    import h5netcdf

    path = os.fspath(path)
    refuse_special(path)
    with open(path, "rb") as raw:
        try:
            with h5netcdf.File(raw, "r", decode_vlen_strings=True) as file:
                return _read_result(file, path)
        except DataError:
            raise
        except (OSError, KeyError, ValueError, TypeError, IndexError, RuntimeError) as error:
            if Path(path).suffix.lower() in SEPARATORS:
                raise DataError(
                    f"{path} is a table, which lacks what tm.load needs. Open it with pandas, or "
                    "save the result as .h5."
                ) from error
            raise DataError(
                f"{path} is damaged, or is no HDF5 file ({error}). Copy or save it again."
            ) from error


def _read_result(file: h5netcdf.File, path: str) -> tuple[dict[Hashable, xarray.Dataset], Report]:
    if str(file.attrs.get("format")) != FORMAT:
        raise DataError(f"{path} was not written by Result.save(). Open other data with tm.hdf5.")
    if (version := int(file.attrs["version"])) > VERSION:
        raise DataError(
            f"{path} has version {version} of the result format, and this release reads up to "
            f"{VERSION}. Upgrade trainmap."
        )
    contents, report = (_from_json(file.attrs[name]) for name in ("contents", "report"))
    _check_claimed_size(file, contents, path)
    known = {field.name for field in dataclasses.fields(Report)}
    return (
        {name: _read(file.groups[about["group"]], about) for name, about in contents.items()},
        Report(**{name: value for name, value in report.items() if name in known}),
    )


def _check_claimed_size(file: h5netcdf.File, contents: Mapping[Hashable, Json], path: str) -> None:
    """A small file can claim arrays of any size."""
    claimed = 0
    for about in contents.values():
        stored = file.groups[about["group"]].variables
        for variable in about["variables"].values():
            array = stored[variable["stored"]]
            itemsize = max(np.dtype(variable["dtype"]).itemsize, np.dtype(array.dtype).itemsize)
            claimed += math.prod(map(int, array.shape)) * itemsize
    if claimed > (limit := default_memory()):
        raise DataError(
            f"{path} claims {format_bytes(claimed)} of arrays, and the limit is the memory of "
            f"{format_bytes(limit)}. Open parts of it with xarray or h5py."
        )


def _read(group: h5netcdf.Group, about: Json) -> xarray.Dataset:
    import xarray

    data, coords = {}, {}
    for name, variable in about["variables"].items():
        array = np.asarray(group.variables[variable["stored"]][...])
        if variable["coding"] == "json":
            items = map(_from_json, array.ravel().tolist())
            array = np.fromiter(items, object, array.size).reshape(array.shape)
        array = array.astype(variable["dtype"], copy=False)
        if variable["coordinate"]:
            coords[name] = variable["dims"], array, variable["attrs"]
        else:
            data[name] = variable["dims"], array, variable["attrs"]
    return xarray.Dataset(data, coords, about["attrs"])
