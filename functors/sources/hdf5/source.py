"""Datasets in any HDF5 files."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ...columns.bundle import Bundle
from ...columns.column import Column
from ...columns.field import Field, Name
from ...columns.ids import comparable, trains_of_rows
from ...columns.masks import (
    MASK,
    AnyMask,
    checked_bits,
    choose_bits,
    mask_beside,
    own_mask_name,
    with_hidden,
)
from ...columns.recipe import recorded
from ...columns.stored import Stored
from ...errors import DataError
from ...functor import Functor
from ...h5.dataset import NamedDataset
from ...h5.linked import not_repeated
from ...h5.live import LivePart
from ...h5.names import find_dataset
from ...runtime.arrays import Array, starts
from ...runtime.public import suggests_options
from ...runtime.workspace import Workspace
from .. import swissfel
from ..grids import by_point
from ..limits import check_rows
from ..written import written
from .learnt import (
    learn_ids,
    learn_output,
)
from .paths import Path, matching_files
from .series import Series

if TYPE_CHECKING:
    import h5py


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
    paths = matching_files(files)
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
    fields = {key: Series.of(paths, name, bits) for key, name in names.items()}
    longest = max(fields.values(), key=lambda series: int(series.ends[-1]))
    if len(paths) > 1 and longest.indirect:
        # A pattern such as *.h5 matches a master file, and also the files that it stands for.
        remaining = not_repeated(paths, longest.parts)
        if remaining != paths:
            paths = remaining
            fields = {key: Series.of(paths, name, bits) for key, name in names.items()}
    if is_output:
        for path, *groups in zip(paths, *(series.parts for series in fields.values()), strict=True):
            learn_output(path, groups)
    ids: ArrayLike | _Ids | None = train_ids
    if isinstance(train_ids, str):
        by_file = zip(paths, *(series.parts for series in fields.values()), strict=True)
        ids = _Ids([learn_ids(NamedDataset(path, train_ids), groups) for path, *groups in by_file])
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
        series = Series.of_open(part, dataset, mask_bits)
        if isinstance(train_ids, str):
            train_ids = find_dataset(dataset.file, train_ids)
        ids: ArrayLike | _Ids | None = train_ids
        if isinstance(train_ids, h5py.Dataset):
            ids = _Ids([learn_ids(LivePart(train_ids), series.parts)])
        bundle = _bundle({"data": series}, ids, rows_per_train, True, None)
    return Functor._of(bundle, f"Dataset({part.name})")


@dataclasses.dataclass(frozen=True)
class _Ids:
    """The train IDs that each file holds."""

    lists: list[Array]


def _bundle(
    fields: Mapping[str, Series],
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
            usual_units=series.usual_units,
            photon_energy=series.photon_energy,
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
