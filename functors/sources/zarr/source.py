"""Zarr arrays, and groups that hold one array for each ID."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ...columns.bundle import Bundle
from ...columns.field import Field
from ...columns.ids import trains_of_rows
from ...columns.recipe import recorded
from ...columns.stored import Store, Stored
from ...errors import DataError, near_matches
from ...files.paths import refuse_special
from ...functor import Functor
from ...runtime.arrays import Array, starts
from ...runtime.public import suggests_options
from ...runtime.versions import ABSENT, Learnt, digest
from ..limits import check_rows, check_shapes
from ..packed import Unpacked, unpacks
from .arrays import (
    METADATA,
    address_of,
    field_of,
    native_dtype,
    packing_of_array,
    reading,
    zarr_library,
)
from .store import ZarrStore

if TYPE_CHECKING:
    from zarr import Array as ZarrArray
    from zarr import Group


@suggests_options()
@recorded
def zarr(
    store: object,
    path: str | None = None,
    *,
    train_ids: ArrayLike | None = None,
    rows_per_train: ArrayLike | None = None,
    unpack: bool | None = None,
) -> Functor:
    """A Zarr array (v2 or v3, sharded too), or a group with one array for each ID, as a source.

    An array's first axis runs over the trains. In a group, each array is a train: its name is the
    ID, and its first axis runs over that train's rows, whose number may differ.

    Parameters
    ----------
    store
        A folder, a ``.zip`` file, a Zarr store, or an open array or group.
    path
        The array or group within the store.
    train_ids
        For an array: the IDs, or the path of the array in the same store that holds them.
    rows_per_train
        For an array: a number, a count for each train, or ``"auto"`` for runs of equal IDs.
    unpack
        For arrays with a ``scale_factor``, an ``add_offset`` or a value that marks missing data:
        False gives the stored values, instead of those that xarray gives.

    Examples
    --------
    >>> import zarr
    >>> group = zarr.open_group("clips.zarr", mode="w")
    >>> group["a01"], group["b07"] = np.ones((2, 4)), np.ones((3, 4))
    >>> [(train_id, data.shape) for index, train_id, data in tm.zarr("clips.zarr")]
    [('a01', (2, 4)), ('b07', (3, 4))]
    >>> len(tm.zarr("clips.zarr", "b07"))
    3
    """
    library = zarr_library()
    root = _open(store)
    node = _member(root, path)
    where = address_of(node)
    id_array = None
    if isinstance(node, library.Group):
        if train_ids is not None or rows_per_train is not None:
            raise TypeError(
                f"{where} is a group, whose IDs are the names of its arrays. To read one array "
                "with train_ids= or rows_per_train=, pass its path too."
            )
        with reading(where):
            arrays = dict(sorted(node.members()))
        _check_alike(arrays, where)
        ids = np.array(list(arrays), str)
        counts: Array | None = np.array([array.shape[0] for array in arrays.values()], np.int64)
    else:
        arrays = {"": node}
        _check_alike(arrays, where)
        if isinstance(train_ids, str):
            train_ids = _member(root, train_ids)
        if isinstance(train_ids, library.Array):
            id_array, train_ids = train_ids, _read_ids(train_ids)
        ids, counts = trains_of_rows(node.shape[0], train_ids, rows_per_train, where)
    field = _common_field(arrays, counts is not None, where)
    counts = np.ones(len(ids), np.int64) if counts is None else counts
    check_rows(int(counts.max(initial=0)), f"A train of {where}")
    stored = ZarrStore(node, list(arrays.values()))
    if id_array is not None:
        listed = np.asarray(train_ids)
        ask = functools.partial(_first_ids, ZarrStore(id_array, [id_array]), len(listed))
        stored.learnt.append(
            Learnt("train IDs", address_of(id_array), ABSENT, ask, _digest(listed))
        )
    rows: Store = stored
    packings = [packing_of_array(array) for array in arrays.values()]
    if unpacks(packings, unpack):
        lengths = np.array([array.shape[0] for array in arrays.values()], np.int64)
        rows = unpacked = Unpacked(rows, field.dtype, lengths, packings)
        field = dataclasses.replace(field, dtype=unpacked.dtype)
    column = Stored(rows, field, starts(counts), counts)
    return Functor._of(Bundle(ids, {"data": column}, "bare"), "zarr")


def _open(store: object) -> ZarrArray | Group:
    library = zarr_library()
    if isinstance(store, library.Array | library.Group):
        return store
    where = str(store)
    if isinstance(store, str | os.PathLike) and "://" not in where:
        store = Path(store).absolute()
        if not store.exists():
            raise FileNotFoundError(f"There is no Zarr store at {store}.")
        refuse_special(store)
        if store.is_file():
            store = library.storage.ZipStore(store, mode="r")
        for name in METADATA:
            refuse_special(Path(where, name))
    with reading(where):
        return library.open(store, mode="r")


def _member(root: ZarrArray | Group, path: str | None) -> ZarrArray | Group:
    if not path or path == "/":
        return root
    if not isinstance(root, zarr_library().Group):
        raise DataError(f"{address_of(root)} is a single array, so it has no {path!r}.")
    with reading(f"{address_of(root)}/{path}"):
        if path not in root:
            raise DataError(
                f"{address_of(root)} has no {path!r}. {near_matches(path, root.keys())}"
            )
        return root[path]


def _check_alike(arrays: Mapping[str, ZarrArray], where: str) -> None:
    if not arrays:
        raise DataError(f"The group {where} holds no arrays.")
    first_name, first = next(iter(arrays.items()))
    for name, array in arrays.items():
        if not hasattr(array, "shape"):
            raise DataError(f"{where} holds the group {name!r}. Pass the path of what to read.")
        if not array.shape:
            raise DataError(f"{address_of(array)} is a single value, without an axis of rows.")
        check_shapes(array.shape, array.chunks, array.dtype.itemsize, address_of(array))
        if array.shape[1:] != first.shape[1:] or native_dtype(array) != native_dtype(first):
            raise DataError(
                f"In {where}, {name!r} is {array.dtype} {array.shape} but {first_name!r} is "
                f"{first.dtype} {first.shape}. With one array for each ID only the first axis may "
                "differ. To read one array, pass its path."
            )


def _common_field(arrays: Mapping[str, ZarrArray], framed: bool, where: str) -> Field:
    """The description of all the arrays. One that states no units has those of the others."""
    fields = {name: field_of(array, framed) for name, array in arrays.items()}
    by_units = {field.units: name for name, field in fields.items() if field.units}
    if len(by_units) > 1:
        listed = [f"{name!r} is in {units}" for units, name in by_units.items()]
        raise DataError(f"In {where}, {listed[0]}, but {listed[1]}. Open them separately.")
    return dataclasses.replace(next(iter(fields.values())), units=next(iter(by_units), None))


def _read_ids(array: ZarrArray) -> Array:
    where = address_of(array)
    _check_alike({"": array}, where)
    check_rows(math.prod(array.shape), f"The array of train IDs {where}")
    with reading(where):
        ids: Array = array[...]
    return ids


def _digest(ids: Array) -> bytes:
    return digest(ids if ids.dtype.kind in "biuf" else np.array(ids.tolist()))


def _first_ids(store: ZarrStore, count: int) -> bytes:
    """Only so many count, since the array may grow."""
    return _digest(_read_ids(store.array(0))[:count])
