"""Datasets in any HDF5 files."""

from __future__ import annotations

import dataclasses
import functools
import glob
import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ..columns.bundle import Bundle
from ..columns.column import Column
from ..columns.field import Field, Name
from ..columns.ids import as_ids, comparable, trains_of_rows
from ..columns.recipe import recorded
from ..columns.stored import Store, Stored
from ..errors import DataError
from ..functor import Functor
from ..h5.dataset import NamedDataset
from ..h5.files import opened, stamp_of
from ..h5.layout import DatasetLayout
from ..h5.linked import not_repeated
from ..h5.live import LivePart
from ..h5.names import LIBRARY_ERRORS, find_dataset, stacked_names, text
from ..h5.pixel_mask import bad_pixels
from ..h5.stack import Stack
from ..runtime.arrays import Array, starts
from ..runtime.public import suggests_options
from ..runtime.versions import Stamp
from ..runtime.workspace import Workspace
from .limits import check_rows, check_shapes
from .packed import Packing, Unpacked, packing_of, wants_unpacking
from .written import written

if TYPE_CHECKING:
    import h5py

Path = str | os.PathLike[str]

_MOST_ID_BYTES = 1000


@suggests_options()
@recorded
def hdf5(
    files: Path | Iterable[Path],
    dataset: str | Sequence[str] | Mapping[str, str] | None = None,
    *,
    train_ids: ArrayLike | None = None,
    rows_per_train: ArrayLike | None = None,
    unpack: bool | None = None,
) -> Functor:
    """The rows of a dataset in one HDF5 file, or in several laid end to end.

    External links and virtual datasets are followed. No file stays open. An output of `Write`
    brings its own fields, train IDs and masks.

    Parameters
    ----------
    files
        A path, a pattern such as ``"scan_*.h5"``, whose matches are sorted so that 2 comes before
        10, or a list of these in your order.
    dataset
        The name of a dataset, or of a NeXus group or EIGER ``entry/data``. By default, what the
        file's NeXus attributes point to. A list of names gives a field for each, and a dict
        names the fields.
    train_ids
        The name of a dataset in each file, or an array, with an ID for each train or each row.
        Consecutive rows that such a dataset gives the same ID form one train. Otherwise the IDs
        are the positions.
    rows_per_train
        A number, a count for each train, or ``"auto"`` for runs of equal IDs. Kernels then get a
        frame axis. Among several datasets, one with a row for each train has none.
    unpack
        For datasets with the attributes ``scale_factor``, ``add_offset``, ``_FillValue`` or
        ``missing_value``: True gives the values that xarray gives, and False the stored ones. By
        default the stored ones come with a warning.

    Examples
    --------
    >>> import h5py
    >>> for number in (9, 10):
    ...     with h5py.File(f"scan_{number}.h5", "w") as file:
    ...         file["frames"] = np.full((4, 8, 8), number)
    ...         file["train"] = 100 * number + np.array([0, 0, 1, 1])
    >>> source = tm.hdf5("scan_*.h5", "frames", train_ids="train")
    >>> [(train_id, data.shape) for index, train_id, data in source]
    [(900, (2, 8, 8)), (901, (2, 8, 8)), (1000, (2, 8, 8)), (1001, (2, 8, 8))]
    """
    paths = _paths(files)
    bare = dataset is None or isinstance(dataset, str)
    names: Mapping[str, str | None]
    if dataset is None or isinstance(dataset, str):
        names = {"data": dataset}
    else:
        names = dataset if isinstance(dataset, Mapping) else {name: name for name in dataset}
        if not names or not all(isinstance(name, str) for name in (*names, *names.values())):
            raise TypeError("dataset must be a name, or a list or dict with at least one name.")
    with Workspace():
        read = functools.partial(_read, paths, unpack)
        plain = train_ids is None and rows_per_train is None
        own = written(paths, names, bare, read) if plain else None
        bundle = own or read(names, train_ids, rows_per_train, bare)
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    return Functor._of(bundle, f"hdf5({os.path.basename(paths[0])}{more})")


def _read(
    paths: list[str],
    unpack: bool | None,
    names: Mapping[str, str | None],
    train_ids: ArrayLike | None,
    per_train: ArrayLike | None,
    bare: bool,
) -> Bundle:
    fields = {key: _Series.of(paths, name) for key, name in names.items()}
    longest = max(fields.values(), key=lambda series: int(series.ends[-1]))
    if len(paths) > 1 and longest.indirect:
        # A pattern such as *.h5 matches a master file, and also the files that it stands for.
        remaining = not_repeated(paths, longest.parts)
        if remaining != paths:
            paths = remaining
            fields = {key: _Series.of(paths, name) for key, name in names.items()}
    ids: ArrayLike | _Ids | None = train_ids
    if isinstance(train_ids, str):
        by_file = zip(paths, *(series.parts for series in fields.values()), strict=True)
        ids = _Ids([_ids_in(path, train_ids, groups) for path, *groups in by_file])
    return _bundle(fields, ids, per_train, bare, unpack)


def from_dataset(
    dataset: h5py.Dataset,
    *,
    train_ids: ArrayLike | None = None,
    rows_per_train: ArrayLike | None = None,
) -> Functor:
    """The functor of an open ``h5py.Dataset``. `train_ids` may name a dataset in its file."""
    import h5py

    if not dataset:
        raise DataError("This h5py.Dataset belongs to a file that was closed. Use tm.hdf5(path).")
    if not dataset.shape:
        raise DataError(f"{dataset.name} in {dataset.file.filename} is a single value, not rows.")
    part = LivePart(dataset)
    with Workspace():
        stack = Stack([part])
        if isinstance(train_ids, str):
            train_ids = find_dataset(dataset.file, train_ids)
        ids: ArrayLike | _Ids | None = train_ids
        if isinstance(train_ids, h5py.Dataset):
            ids = _Ids([_read_ids(LivePart(train_ids))])
        series = _Series(
            stack,
            [stack.parts],
            _units(dataset),
            [_packing(dataset)],
            False,
            bad_pixels(dataset.file, dataset),
        )
        _check_claims(dataset)
        bundle = _bundle({"data": series}, ids, rows_per_train, True, None)
    return Functor._of(bundle, f"Dataset({part.name})")


def _paths(files: Path | Iterable[Path]) -> list[str]:
    paths: list[str] = []
    for entry in [files] if isinstance(files, str | bytes | os.PathLike) else files:
        if not isinstance(entry, str | bytes | os.PathLike):
            raise TypeError(
                f"tm.hdf5 takes paths, not a {type(entry).__name__}. Use tm.trains for a dataset "
                "that is open."
            )
        path = os.path.expanduser(os.fsdecode(entry))
        found = [path]
        if not os.path.exists(path) and re.search(r"[*?[]", path):
            found = sorted(glob.glob(path, recursive=True), key=_natural)
            if not found:
                raise DataError(f"No file matches {path}.")
        paths += map(os.path.abspath, found)
    if not paths:
        raise DataError("The list of files is empty.")
    return paths


def _natural(path: str) -> tuple[list[str | int], str]:
    pieces = enumerate(re.split(r"([0-9]+)", path))
    return [int(piece) if at % 2 else piece for at, piece in pieces], path


def _units(dataset: h5py.Dataset) -> str | None:
    attributes = dataset.attrs
    if symbol := text(attributes.get("unitSymbol")):
        return (text(attributes.get("metricPrefixSymbol")) or "") + symbol
    return text(attributes.get("units")) or text(attributes.get("unit"))


def _packing(dataset: h5py.Dataset) -> Packing:
    return packing_of(dataset.attrs, dataset.dtype)


def _check_claims(dataset: h5py.Dataset) -> None:
    what = f"{dataset.name} in {dataset.file.filename}"
    check_shapes(dataset.shape[1:], dataset.chunks or (), dataset.dtype.itemsize, what)


@dataclasses.dataclass(frozen=True)
class _Series:
    """One field's datasets, and which of them belong to each file that the user named."""

    stack: Stack
    parts: list[list[NamedDataset]]
    units: str | None
    packings: list[Packing]
    indirect: bool  # Whether a file's rows lie in another file.
    bad_pixels: Array | None

    @classmethod
    def of(cls, paths: list[str], name: str | None) -> _Series:
        parts, units, packings, indirect = [], {}, [], False
        bad: Array | None = None
        for path in paths:
            with opened(path, keep=True) as file:
                try:
                    parts.append([NamedDataset(path, found) for found in stacked_names(file, name)])
                    for part in parts[-1]:
                        dataset = find_dataset(file, part.name)
                        _check_claims(dataset)
                        units[_units(dataset)] = part
                        packings.append(_packing(dataset))
                        indirect |= dataset.is_virtual or dataset.file.filename != file.filename
                    if (own := bad_pixels(file, dataset)) is not None:
                        bad = own if bad is None or bad.shape != own.shape else bad | own
                except DataError:
                    raise
                except LIBRARY_ERRORS as error:
                    raise DataError(f"{path} is damaged: {error}") from error
        units.pop(None, None)
        if len(units) > 1:
            listed = ", but ".join(f"{part} is in {unit}" for unit, part in list(units.items())[:2])
            raise DataError(f"{listed}. Open files with different units separately.")
        stack = Stack([part for group in parts for part in group])
        return cls(stack, parts, next(iter(units), None), packings, indirect, bad)

    def store(self, unpack: bool | None) -> tuple[Store, np.dtype[np.generic]]:
        """The store that gives the field's values, and their type."""
        stack = self.stack
        packings = dict(zip(map(str, stack.parts), self.packings, strict=True))
        if not wants_unpacking(packings, unpack, "tm.hdf5"):
            return stack, stack.dtype
        unpacked = Unpacked(stack, stack.dtype, stack.lengths, self.packings)
        return unpacked, unpacked.dtype

    @property
    def ends(self) -> Array:
        """The number of rows up to the end of each file."""
        ends: Array = self.stack.lengths.cumsum()[np.cumsum([len(p) for p in self.parts]) - 1]
        return ends

    def __str__(self) -> str:
        more = len(self.parts) - 1
        return f"{self.parts[0][0]}{f' and {more} more files' if more else ''}"


@dataclasses.dataclass(frozen=True)
class _Ids:
    """The train IDs that each file holds."""

    lists: list[Array]


@dataclasses.dataclass(frozen=True)
class _SameIds:
    """Refuses a file that was rewritten with other trains, whose rows would get the old IDs."""

    path: str
    name: str
    stamp: Stamp
    count: int
    digest: bytes

    def __call__(self, layout: DatasetLayout) -> None:
        if stamp_of(self.path) == self.stamp:
            return
        if _digest(_read_ids(NamedDataset(self.path, self.name))[: self.count]) != self.digest:
            raise DataError(
                f"The train IDs in {self.path} have changed since it was opened. Open it again."
            )


def _digest(ids: Array) -> bytes:
    return hashlib.sha256(ids.tobytes()).digest()


def _read_ids(part: NamedDataset) -> Array:
    stack = Stack([part])
    if stack.shape not in ((), (1,)):
        raise DataError(f"{part} cannot hold train IDs, since its rows have shape {stack.shape}.")
    check_rows(int(stack.lengths[0]), f"The dataset of train IDs {part}")
    if stack.dtype.itemsize > _MOST_ID_BYTES:
        raise DataError(f"{part} has IDs over the limit of {_MOST_ID_BYTES} bytes.")
    values = np.empty((stack.lengths[0], *stack.shape), stack.dtype)
    stack.read(np.arange(len(values)), tuple(map(range, stack.shape)), values)
    return as_ids(values, f"The train IDs {part}")


def _ids_in(path: str, name: str, groups: Iterable[list[NamedDataset]]) -> Array:
    """The IDs in a file. Its parts are told to insist on them."""
    stamp = stamp_of(path)
    ids = _read_ids(NamedDataset(path, name))
    check = _SameIds(path, name, stamp, len(ids), _digest(ids))
    for group in groups:
        for part in group:
            part.checks.append(check)
    return ids


def _bundle(
    fields: Mapping[str, _Series],
    train_ids: ArrayLike | _Ids | None,
    per_train: ArrayLike | None,
    bare: bool,
    unpack: bool | None,
) -> Bundle:
    """The longest field defines the trains. Any other has as many rows, or one for each train."""
    longest = max(fields.values(), key=lambda series: int(series.ends[-1]))
    rows = int(longest.ends[-1])
    id_ends = None
    if isinstance(train_ids, _Ids):
        id_ends = np.cumsum([len(ids) for ids in train_ids.lists])
        train_ids = np.concatenate(comparable(train_ids.lists))
        if per_train is None and len(train_ids) == rows and (train_ids[1:] == train_ids[:-1]).any():
            per_train = "auto"
    ids, counts = trains_of_rows(rows, train_ids, per_train, str(longest))
    if counts is not None:
        check_rows(int(counts.max(initial=0)), f"A train of {longest}")
    ones = np.ones(len(ids), np.int64)

    def check_in_step(ends: Array, what: str) -> None:
        """Equal totals can hide a file that has too few, and a later one that has too many."""
        if ends[-1] not in (rows, len(ids)):
            raise DataError(
                f"{what} has {ends[-1]} rows, but {longest} has {rows} rows in {len(ids)} trains."
            )
        if counts is not None and ends[-1] != rows:
            ends = np.append(0, counts.cumsum())[ends]
        if len(wrong := (ends != longest.ends).nonzero()[0]):
            raise DataError(f"{what} does not match the rows of {longest.parts[wrong[0]][0]}.")

    if id_ends is not None:
        check_in_step(id_ends, "The dataset of train IDs")
    columns: dict[Name, Column] = {}
    for key, series in fields.items():
        check_in_step(series.ends, series.parts[0][0].name)
        own = counts if series.ends[-1] == rows else None
        store, dtype = series.store(unpack)
        field = Field(
            series.stack.shape,
            dtype,
            own is not None,
            units=series.units,
            bad_pixels=series.bad_pixels,
        )
        own = ones if own is None else own
        columns[key] = Stored(store, field, starts(own), own)
    return Bundle(ids, columns, "bare" if bare else "dict")
