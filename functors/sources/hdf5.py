"""Datasets in any HDF5 files."""

from __future__ import annotations

import dataclasses
import functools
import glob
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
from ..columns.masks import (
    MASK,
    AnyMask,
    WholeParts,
    checked_bits,
    choose_bits,
    mask_beside,
    own_mask_name,
    with_hidden,
)
from ..columns.recipe import recorded
from ..columns.stored import Store, Stored
from ..errors import DataError
from ..functor import Functor
from ..h5.dataset import NamedDataset
from ..h5.files import opened, stamp_of
from ..h5.linked import not_repeated
from ..h5.live import LivePart
from ..h5.names import LIBRARY_ERRORS, find_dataset, stacked_names, text
from ..h5.pixel_mask import StoredMasks, common_masks, stored_masks
from ..h5.stack import Stack
from ..runtime.arrays import Array, starts
from ..runtime.public import suggests_options
from ..runtime.versions import ABSENT, Learnt, Stamp, digest, stamp_of_file
from ..runtime.workspace import Workspace
from . import swissfel
from .euxfel.models import raw_model_of_dataset
from .grids import by_point, grid_of
from .limits import check_rows, check_shapes
from .packed import Packing, Unpacked, packing_of, unpacks
from .written import output_in, written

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
    mask_bits: int | None = None,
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
        are the positions. SwissFEL's channels each go by their own ``pulse_id``.
    rows_per_train
        A number, a count for each train, or ``"auto"`` for runs of equal IDs. Kernels then get a
        frame axis. Among several datasets, one with a row for each train has none.
    unpack
        For datasets with the attributes ``scale_factor``, ``add_offset``, ``_FillValue`` or
        ``missing_value``: False gives the stored values, instead of those that xarray gives.
    mask_bits
        The bits of the file's masks that make a pixel bad: by default all, or the lower 16 of a
        NeXus ``pixel_mask``. With 0, steps and reducers get the values as stored.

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
    bits = None if mask_bits is None else checked_bits(mask_bits)
    bare = dataset is None or isinstance(dataset, str)
    names: Mapping[str, str | None]
    if dataset is None or isinstance(dataset, str):
        names = {"data": dataset}
    else:
        names = dataset if isinstance(dataset, Mapping) else {name: name for name in dataset}
        if not names or not all(isinstance(name, str) for name in (*names, *names.values())):
            raise TypeError("dataset must be a name, or a list or dict with at least one name.")
    with Workspace():
        read = functools.partial(_read, paths, unpack, 0, is_output=True)
        plain = train_ids is None and rows_per_train is None
        own = written(paths, names, bare, read) if plain else None
        if own is None and rows_per_train is None:
            channel = functools.partial(_read_channel, unpack, bits)
            own = swissfel.channels(paths, names, train_ids, bare, channel)
        bundle = own or _read(paths, unpack, bits, names, train_ids, rows_per_train, bare)
        if bits is not None:
            bundle = choose_bits(bundle, bits)
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    return Functor._of(bundle, f"hdf5({os.path.basename(paths[0])}{more})")


def _read_channel(
    unpack: bool | None, bits: int | None, paths: list[str], names: Mapping[str, str], ids: str
) -> Bundle:
    return _read(paths, unpack, bits, names, ids, None, False)


def _read(
    paths: list[str],
    unpack: bool | None,
    bits: int | None,
    names: Mapping[str, str | None],
    train_ids: ArrayLike | None,
    per_train: ArrayLike | None,
    bare: bool,
    is_output: bool = False,
) -> Bundle:
    fields = {key: _Series.of(paths, name, bits) for key, name in names.items()}
    longest = max(fields.values(), key=lambda series: int(series.ends[-1]))
    if len(paths) > 1 and longest.indirect:
        # A pattern such as *.h5 matches a master file, and also the files that it stands for.
        remaining = not_repeated(paths, longest.parts)
        if remaining != paths:
            paths = remaining
            fields = {key: _Series.of(paths, name, bits) for key, name in names.items()}
    if is_output:
        for path, *groups in zip(paths, *(series.parts for series in fields.values()), strict=True):
            _learn_output(path, groups)
    ids: ArrayLike | _Ids | None = train_ids
    if isinstance(train_ids, str):
        by_file = zip(paths, *(series.parts for series in fields.values()), strict=True)
        ids = _Ids([_ids_in(NamedDataset(path, train_ids), groups) for path, *groups in by_file])
        _check_no_train_twice(paths, ids.lists)
    return _bundle(fields, ids, per_train, bare, unpack)


def _check_no_train_twice(paths: list[str], lists: list[Array]) -> None:
    """Refuse a train that two files hold, unless its frames run on from one into the next."""
    files = {path: ids for path, ids in zip(paths, lists, strict=True) if len(ids)}
    # Names, and IDs that count from 0 or 1, may begin again in each file.
    if any(ids.dtype.kind not in "iu" or ids.min() <= 1 for ids in files.values()):
        return
    has_frames = any(len(ids) == 1 or (ids[1:] == ids[:-1]).any() for ids in files.values())
    holders: dict[int, str] = {}
    last = None
    for path, ids in files.items():
        own = set(ids.tolist())
        shared = {train_id for train_id in own if train_id in holders}
        if has_frames and ids[0] == last:
            shared.discard(int(ids[0]))
        if shared:
            raise DataError(
                f"{holders[min(shared)]} and {path} both hold train {min(shared)}, which would "
                "count twice. Leave one out. If their IDs only happen to be equal, open each on "
                "its own and use tm.concat."
            )
        holders |= dict.fromkeys(own, path)
        last = ids[-1]


def from_dataset(
    dataset: h5py.Dataset,
    *,
    train_ids: ArrayLike | None = None,
    rows_per_train: ArrayLike | None = None,
    mask_bits: int | None = None,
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
            ids = _Ids([_ids_in(LivePart(train_ids), [stack.parts])])
        _check_claims(dataset)
        file = dataset.file
        masks = stored_masks(file, [dataset.name], mask_bits) if dataset.name else StoredMasks()
        series = _Series(
            stack,
            [stack.parts],
            _units(dataset),
            [_packing(dataset)],
            False,
            masks,
            {name: Stack([LivePart(find_dataset(file, name))]) for name in masks.datasets},
            raw_model_of_dataset(dataset),
            grid_of(dataset.file, dataset.name) if dataset.name else (),
        )
        if part.on_disk:
            _learn_meaning(part, dataset.file, dataset)
            _learn_masks([part], file, masks, mask_bits)
        bundle = _bundle({"data": series}, ids, rows_per_train, True, None)
    return Functor._of(bundle, f"Dataset({part.name})")


def _paths(files: Path | Iterable[Path]) -> list[str]:
    paths: list[str] = []
    matched: set[str] = set()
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
            matched.update(map(os.path.abspath, found))
        paths += map(os.path.abspath, found)
    if not paths:
        raise DataError("The list of files is empty.")
    return _each_file_once(paths, matched)


def _each_file_once(paths: list[str], matched: set[str]) -> list[str]:
    """Without further names of one file, such as a link ``latest.h5``, and repeated matches.

    A path that was typed twice stays.
    """
    names: dict[object, str] = {}
    for path in sorted(paths, key=os.path.islink):
        stat = os.stat(path) if os.path.exists(path) else None
        # Some network file systems give all files the inode 0.
        names.setdefault((stat.st_dev, stat.st_ino) if stat and stat.st_ino else path, path)
    wanted, once = set(names.values()), []
    for path in paths:
        if path in wanted:
            once.append(path)
            if path in matched:
                wanted.remove(path)
    return once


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
    check_shapes(dataset.shape, dataset.chunks or (), dataset.dtype.itemsize, what)


@dataclasses.dataclass(frozen=True)
class _Series:
    """One field's datasets, and which of them belong to each file that the user named."""

    stack: Stack
    parts: list[list[NamedDataset]]
    units: str | None
    packings: list[Packing]
    indirect: bool  # Whether a file's rows lie in another file.
    masks: StoredMasks
    mask_rows: Mapping[str, Stack]  # The datasets of the `masks` that have a row for each frame.
    raw: str | None
    grid: tuple[int, ...]  # The points of a scan in each row.

    @classmethod
    def of(cls, paths: list[str], name: str | None, bits: int | None) -> _Series:
        parts, units, packings, indirect = [], {}, [], False
        masks: dict[str, StoredMasks] = {}
        for path in paths:
            with opened(path, keep=True) as file:
                try:
                    parts.append([NamedDataset(path, found) for found in stacked_names(file, name)])
                    for part in parts[-1]:
                        dataset = find_dataset(file, part.name)
                        _check_claims(dataset)
                        units[_units(dataset)] = part
                        packings.append(_packing(dataset))
                        _learn_meaning(part, file, dataset)
                        indirect |= dataset.is_virtual or dataset.file.filename != file.filename
                    raw, grid = raw_model_of_dataset(dataset), grid_of(file, part.name)
                    masks[path] = stored_masks(file, [part.name for part in parts[-1]], bits)
                    _learn_masks(parts[-1], file, masks[path], bits)
                except DataError:
                    raise
                except LIBRARY_ERRORS as error:
                    raise DataError(f"{path} is damaged: {error}") from error
        units.pop(None, None)
        if len(units) > 1:
            listed = ", but ".join(f"{part} is in {unit}" for unit, part in list(units.items())[:2])
            raise DataError(f"{listed}. Open files with different units separately.")
        stack = Stack([part for group in parts for part in group])
        common = common_masks(masks)
        mask_rows = {}
        for dataset_name in common.datasets:
            mask_rows[dataset_name] = Stack([NamedDataset(path, dataset_name) for path in paths])
        return cls(
            stack, parts, next(iter(units), None), packings, indirect, common, mask_rows, raw, grid
        )

    def mask_of(self, frames: Stored, grid: tuple[int, ...]) -> Column | None:
        """The mask of each of these frames, if the files have any that varies."""
        found: list[Column] = []
        for name, rows in self.mask_rows.items():
            if not np.array_equal(rows.lengths.cumsum(), self.ends):
                raise DataError(f"{name} does not have one entry for each row of {self}.")
            field = Field(rows.shape, rows.dtype, frames.field.framed)
            column = Stored(rows, field, frames.first, frames.counts)
            if name != self.masks.good_frames:
                found.append(by_point(column, grid))
            elif field.size == 1:
                found.append(WholeParts(column.narrow((0,) * len(field.shape)), frames.field))
            else:
                raise DataError(f"{name} does not have one entry for each row of {self}.")
        if len(found) > 1 or any(each.field.dtype.kind == "f" for each in found):
            return AnyMask(found)
        return found[0] if found else None

    def store(self, unpack: bool | None) -> tuple[Store, np.dtype[np.generic]]:
        """The store that gives the field's values, and their type."""
        stack = self.stack
        if not unpacks(self.packings, unpack):
            return stack, stack.dtype
        limits = self.masks.valid_range
        unpacked = Unpacked(stack, stack.dtype, stack.lengths, self.packings, limits)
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


def _meaning(part: NamedDataset) -> tuple[str | None, str]:
    """What a dataset's attributes now say of its values."""
    with part.anew().inspect() as (dataset, _):
        return _units(dataset), repr(_packing(dataset))


def _masks_now(part: NamedDataset, names: list[str], bits: int | None) -> object:
    with part.anew().open() as (file, _):
        return _summary(stored_masks(file, names, bits))


def _summary(masks: StoredMasks) -> object:
    bad_pixels = None if masks.bad_pixels is None else digest(masks.bad_pixels)
    return bad_pixels, masks.valid_range, masks.datasets


def _first_ids(part: NamedDataset, count: int) -> bytes:
    """Only so many count, since the file may grow."""
    return digest(_read_ids(part.anew())[:count])


def _stamp(file: h5py.File) -> Stamp:
    """The stamp of the version that is open. No stamp shows what this process has not flushed."""
    if file.driver != "sec2" or file.id.get_intent():
        return ABSENT
    return stamp_of(file.id.get_vfd_handle())


def _learn_meaning(part: NamedDataset, file: h5py.File, dataset: h5py.Dataset) -> None:
    """Have a part insist on the units and the scale that it has now."""
    ask = functools.partial(_meaning, part.anew())
    answer = _units(dataset), repr(_packing(dataset))
    what = f"units or scale of {part.name}"
    for holder in {file, dataset.file}:  # The latter may lie behind a link.
        path = os.path.abspath(holder.filename)
        part.learnt.append(Learnt(what, path, _stamp(holder), ask, answer))


def _learn_masks(
    parts: Sequence[NamedDataset], file: h5py.File, masks: StoredMasks, bits: int | None
) -> None:
    """Have the parts of one file insist on its bad pixels."""
    ask = functools.partial(_masks_now, parts[-1].anew(), [part.name for part in parts], bits)
    stamps = {path: stamp_of_file(path) for path in masks.linked_files}
    stamps[parts[-1].path] = _stamp(file)
    answer = _summary(masks)
    learnt = [Learnt("bad pixels", path, stamp, ask, answer) for path, stamp in stamps.items()]
    for part in parts:
        part.learnt += learnt


def _output(path: str) -> object:
    output = output_in(path)
    return output and (output.contents, digest(output.ids, output.counts))


def _learn_output(path: str, groups: Iterable[list[NamedDataset]]) -> None:
    """Have the parts of an output of `Write` insist on its fields, masks and index."""
    ask = functools.partial(_output, path)
    learnt = Learnt("train IDs, counts or fields", path, stamp_of(path), ask, ask())
    for group in groups:
        for part in group:
            part.learnt.append(learnt)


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


def _ids_in(holder: NamedDataset, groups: Iterable[list[NamedDataset]]) -> Array:
    """The IDs in a dataset. The parts that they belong to are told to insist on them."""
    if not holder.on_disk:
        return _read_ids(holder)
    with Workspace() as look:
        ids = _read_ids(holder.anew())
    # No stamp is noted of a file that is open for writing.
    stamps = look.versions.read or {holder.path: ABSENT}
    ask, answer = functools.partial(_first_ids, holder, len(ids)), digest(ids)
    learnt = [Learnt("train IDs", path, stamp, ask, answer) for path, stamp in stamps.items()]
    for group in groups:
        for part in group:
            part.learnt += learnt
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
    grid = max((series.grid for series in fields.values()), key=len)
    columns: dict[Name, Column] = {}
    masks: dict[Name, Column] = {}
    for key, series in fields.items():
        check_in_step(series.ends, series.parts[0][0].name)
        own = counts if series.ends[-1] == rows else None
        store, dtype = series.store(unpack)
        field = Field(
            series.stack.shape,
            dtype,
            own is not None,
            units=series.units,
            bad_pixels=series.masks.bad_pixels,
            # The limits are those of the stored values, so `Unpacked` applies them itself.
            valid_range=series.masks.valid_range if store is series.stack else None,
            mask_bits=series.masks.mask_bits,
            raw=series.raw,
        )
        own = ones if own is None else own
        frames = Stored(store, field, starts(own), own)
        columns[key] = by_point(frames, grid)
        if (mask := series.mask_of(frames, grid)) is not None:
            masks[key] = mask
    bundle = Bundle(ids, columns, "bare" if bare else "dict")
    hidden: dict[Name, Column] = {}
    for name, mask in masks.items():
        if (given := mask_beside(bundle, name)) is None:
            hidden[MASK if bare else own_mask_name(name)] = mask
        elif fields[str(name)].masks.datasets != (fields[str(given)].parts[0][0].name.strip("/"),):
            hidden[own_mask_name(name)] = AnyMask([mask, columns[given]])
    return with_hidden(bundle, hidden)
