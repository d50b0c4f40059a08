"""Zarr arrays, and groups that hold one array for each ID."""

from __future__ import annotations

import base64
import contextlib
import copy
import dataclasses
import functools
import importlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ..columns.bundle import Bundle
from ..columns.field import Field
from ..columns.ids import trains_of_rows
from ..columns.recipe import recorded
from ..columns.stored import Store, Stored
from ..errors import DataError, near_matches
from ..files.paths import refuse_special
from ..functor import Functor
from ..runtime import lru
from ..runtime.arrays import Array, expand, starts
from ..runtime.public import suggests_options
from ..runtime.slabs import Box, Chunking, read_by_slabs, strips
from ..runtime.versions import ABSENT, Learnt, MixedVersionsError, Stamp, digest, stamp_of_file
from ..runtime.workspace import workspace
from .limits import check_rows, check_shapes
from .packed import Packing, Unpacked, packing_of, unpacks

if TYPE_CHECKING:
    from zarr import Array as ZarrArray
    from zarr import Group

_METADATA = ("zarr.json", ".zarray", ".zgroup")
_MOST_LOOKED_UP = 1 << 18  # Of more chunks than this, the files are listed instead.
_RUN_BYTES = 8 << 20  # Neighbouring chunks are fetched in one call, up to this size.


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
    library = _library()
    root = _open(store)
    node = _member(root, path)
    where = _address(node)
    id_array = None
    if isinstance(node, library.Group):
        if train_ids is not None or rows_per_train is not None:
            raise TypeError(
                f"{where} is a group, whose IDs are the names of its arrays. To read one array "
                "with train_ids= or rows_per_train=, pass its path too."
            )
        with _reading(where):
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
    field = _describe(next(iter(arrays.values())), framed=counts is not None)
    counts = np.ones(len(ids), np.int64) if counts is None else counts
    check_rows(int(counts.max(initial=0)), f"A train of {where}")
    stored = ZarrStore(node, list(arrays.values()))
    if id_array is not None:
        listed = np.asarray(train_ids)
        ask = functools.partial(_first_ids, ZarrStore(id_array, [id_array]), len(listed))
        stored.learnt.append(Learnt("train IDs", _address(id_array), ABSENT, ask, _digest(listed)))
    rows: Store = stored
    packings = [_packing(array) for array in arrays.values()]
    if unpacks(packings, unpack):
        lengths = np.array([array.shape[0] for array in arrays.values()], np.int64)
        rows = unpacked = Unpacked(rows, field.dtype, lengths, packings)
        field = dataclasses.replace(field, dtype=unpacked.dtype)
    column = Stored(rows, field, starts(counts), counts)
    return Functor._of(Bundle(ids, {"data": column}, "bare"), "zarr")


def _library() -> ModuleType:
    try:
        return importlib.import_module("zarr")
    except ImportError as error:
        message = "tm.zarr() needs the zarr package: pip install 'trainmap[zarr]'."
        raise ImportError(message, name="zarr") from error


def _open(store: object) -> ZarrArray | Group:
    library = _library()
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
        for name in _METADATA:
            refuse_special(Path(where, name))
    with _reading(where):
        return library.open(store, mode="r")


def _member(root: ZarrArray | Group, path: str | None) -> ZarrArray | Group:
    if not path or path == "/":
        return root
    if not isinstance(root, _library().Group):
        raise DataError(f"{_address(root)} is a single array, so it has no {path!r}.")
    with _reading(f"{_address(root)}/{path}"):
        if path not in root:
            raise DataError(f"{_address(root)} has no {path!r}. {near_matches(path, root.keys())}")
        return root[path]


def _address(node: ZarrArray | Group) -> str:
    return str(node.store_path).removeprefix("file://")


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Each codec has errors of its own.
        raise DataError(
            f"Cannot read {what}: it is damaged, or not Zarr ({type(error).__name__}: {error})."
        ) from error


def _check_alike(arrays: Mapping[str, ZarrArray], where: str) -> None:
    if not arrays:
        raise DataError(f"The group {where} holds no arrays.")
    first_name, first = next(iter(arrays.items()))
    for name, array in arrays.items():
        if not hasattr(array, "shape"):
            raise DataError(f"{where} holds the group {name!r}. Pass the path of what to read.")
        if not array.shape:
            raise DataError(f"{_address(array)} is a single value, without an axis of rows.")
        check_shapes(array.shape, array.chunks, array.dtype.itemsize, _address(array))
        if array.shape[1:] != first.shape[1:] or _native(array) != _native(first):
            raise DataError(
                f"In {where}, {name!r} is {array.dtype} {array.shape} but {first_name!r} is "
                f"{first.dtype} {first.shape}. With one array for each ID only the first axis may "
                "differ. To read one array, pass its path."
            )


def _read_ids(array: ZarrArray) -> Array:
    where = _address(array)
    _check_alike({"": array}, where)
    check_rows(math.prod(array.shape), f"The array of train IDs {where}")
    with _reading(where):
        ids: Array = array[...]
    return ids


def _digest(ids: Array) -> bytes:
    return digest(ids if ids.dtype.kind in "biuf" else np.array(ids.tolist()))


def _first_ids(store: ZarrStore, count: int) -> bytes:
    """Only so many count, since the array may grow."""
    return _digest(_read_ids(store.array(0))[:count])


def _meaning(array: ZarrArray) -> tuple[object, ...]:
    """All that a source has learnt from an array's metadata, but for its length."""
    return array.shape[1:], _native(array), repr(_packing(array)), repr(array.attrs.get("units"))


def _packing(array: ZarrArray) -> Packing:
    attributes = dict(array.attrs)
    fill = attributes.get("_FillValue")
    if isinstance(fill, str) and array.dtype.kind == "f":  # As xarray writes a float in version 3.
        with _reading(_address(array)):
            attributes["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")
    # In version 2, xarray marks missing values with the array's own fill value. Other writers
    # leave that at 0, and mean nothing by it.
    by_xarray = array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes
    fill = array.metadata.fill_value
    if by_xarray and fill is not None and (fill != 0 or packing_of(attributes, array.dtype)):
        attributes["_FillValue"] = fill
    return packing_of(attributes, array.dtype)


def _native(array: ZarrArray) -> np.dtype[np.generic]:
    dtype: np.dtype[np.generic] = np.dtype(array.dtype)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _describe(array: ZarrArray, framed: bool) -> Field:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    named = names and len(names) == array.ndim and all(names)
    units = array.attrs.get("units")
    return Field(
        array.shape[1:],
        _native(array),
        framed,
        units=units if isinstance(units, str) else None,
        dims=tuple(names[1:]) if named else None,
    )


class _Opened:
    """The Zarr stores and arrays that a thread has opened during a call."""

    def __init__(self) -> None:
        self.stores: dict[tuple[ZarrStore, int], Any] = {}
        self.arrays: dict[tuple[ZarrStore, int, int], ZarrArray] = {}


class ZarrStore(Store):
    """The rows of some arrays, end to end. Each call opens them anew.

    Attributes
    ----------
    learnt
        What is checked before each call.
    """

    compressed = True
    checks_in_prepare = True

    def __init__(self, node: ZarrArray | Group, arrays: list[ZarrArray]) -> None:
        storage = _library().storage
        self.address = _address(node)
        self.paths = [array.path for array in arrays]
        self.shapes = [array.shape for array in arrays]
        self.multi_row_chunks = any(array.chunks[0] > 1 for array in arrays)
        if len(arrays) == 1:
            self.chunk_rows = int((arrays[0].shards or arrays[0].chunks)[0])
        self._first = starts(np.array([shape[0] for shape in self.shapes], np.int64))
        self._store = store = node.store
        self._files: tuple[str, ...] = ()
        self._zipped = isinstance(store, storage.ZipStore)
        if self._zipped:
            self._files, self._store = (os.path.abspath(store.path),), None
        elif isinstance(store, storage.LocalStore):
            self._files = (os.path.abspath(store.root / node.path),)
        # Other stores hold a file position or a connection, which a fork must not share.
        self._forkable = isinstance(store, storage.LocalStore | storage.MemoryStore)
        self._given = os.getpid(), store, self._zip_stamp()
        self._meanings = [_meaning(array) for array in arrays]
        self._may_grow = not isinstance(node, _library().Group)  # In a group, an array is a train.
        self.learnt: list[Learnt] = []
        self._chunks = tuple(map(int, arrays[0].chunks))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_given": (None, None, ABSENT)}

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self._chunks

    def files(self) -> tuple[str, ...]:
        return self._files

    def prepare(self, first: Array, counts: Array) -> None:
        for learnt in self.learnt:
            learnt.check()
        try:
            self._see_version()
            self._see_all_chunks(first[counts > 0], (first + counts)[counts > 0])
        except MixedVersionsError:
            raise
        except DataError:
            pass  # Reading reports it.

    def _see_all_chunks(self, first: Array, stop: Array) -> None:
        """Note the version of the chunks with these runs of rows, before any of them is read."""
        if self._zipped or not self._files:
            return
        for number, entries in lru.by_chunk(self._first, first):
            with _reading(self.address):
                array = self.array(number)
            depth, *sizes = array.shards or array.chunks
            lows = (first[entries] - self._first[number]) // depth
            highs = (stop[entries] - self._first[number] - 1) // depth
            across = zip(array.shape[1:], sizes, strict=True)
            chunks = int((highs + 1 - lows).sum()) * math.prod(-(-a // b) for a, b in across)
            if chunks > _MOST_LOOKED_UP:
                self._see_stored_chunks(array)
                continue
            run, within = expand(highs + 1 - lows)
            rows = (lows[run] + within) * depth
            self._see_chunks(array, rows, tuple(map(range, array.shape[1:])), read=False)

    def _see_stored_chunks(self, array: ZarrArray) -> None:
        """Note the version of each file of an array, which may have far fewer than it claims."""
        folder = os.path.abspath(self._store.root / array.path)
        listed: dict[str, set[str]] = workspace().shared(self, dict)
        if folder not in listed:
            files = ((inner, name) for inner, _, names in os.walk(folder) for name in names)
            listed[folder] = {os.path.join(*file) for file in files if file[1] not in _METADATA}
        for path in listed[folder]:
            workspace().versions.see(path, stamp_of_file(path))

    def _see_chunks(self, array: ZarrArray, rows: Array, box: Box, read: bool) -> None:
        """Raise if a file with part of these rows is not the version that this call saw first."""
        if self._zipped or not self._files:
            return
        depth, *sizes = array.shards or array.chunks
        across = [
            range(part.start // size, (part.stop - 1) // size + 1)
            for part, size in zip(box, sizes, strict=True)
        ]
        folder, versions = os.path.abspath(self._store.root / array.path), workspace().versions
        listed: dict[str, set[str]] = workspace().shared(self, dict)
        stored = listed.get(folder)
        for place in itertools.product(np.unique(rows // depth).tolist(), *across):
            path = os.path.join(folder, array.metadata.encode_chunk_key(place))
            try:
                if stored is not None and path not in stored:
                    versions.see(path, ABSENT)
                versions.see(path, stamp_of_file(path), read)
            except MixedVersionsError:
                # Appending rewrites the last chunk, if that has room.
                had_room = self._may_grow and (place[0] + 1) * depth > self.shapes[0][0]
                if not (had_room and self._has_grown()):
                    raise

    def _decode(self, array: ZarrArray, rows: Array, box: Box, out: Array) -> None:
        try:
            _decode(array, rows, box, out)
        finally:  # A chunk that changes meanwhile may look damaged, too.
            self._see_version(read=True)
            self._see_chunks(array, rows, box, read=True)

    def _zip_stamp(self) -> Stamp:
        return stamp_of_file(self._files[0]) if self._zipped else ABSENT

    def _see_version(self, read: bool = False) -> None:
        """Raise if the store was replaced during this call. Zarr would give fill values."""
        if not self._files:
            return
        place = self._files[0]
        paths = [place] if self._zipped else [os.path.join(place, name) for name in _METADATA]
        path = next(filter(os.path.exists, paths), None)
        if path is None:
            raise DataError(f"The Zarr store {place} is gone. Copy it again.")
        try:
            workspace().versions.see(path, stamp_of_file(path), read and self._zipped)
        except MixedVersionsError:
            if self._zipped or not self._has_grown():
                raise

    def _has_grown(self) -> bool:
        """Whether rows were appended, which rewrites the metadata but changes no earlier row."""
        array = _library().open_array(self._store, path=self.paths[0], mode="r")
        return bool(array.shape[0] > self.shapes[0][0])

    def read(self, rows: Array, box: Box, out: Array) -> None:
        for number, entries in lru.by_chunk(self._first, rows):
            own = rows[entries] - self._first[number]
            in_a_row = entries[-1] - entries[0] + 1 == len(entries)
            target = out[entries[0] : entries[-1] + 1] if in_a_row else out[entries]
            name = f"{self.address}, array {self.paths[number] or '/'!r}"
            with _reading(f"rows {own.min()} to {own.max()} of {name}"):
                array = self.array(number)
                chunking = Chunking(self.shapes[number], array.chunks)
                decode = functools.partial(self._decode, array)
                read_by_slabs(self, chunking, decode, own, box, target, name=number)
            if not in_a_row:
                out[entries] = target

    def array(self, number: int) -> ZarrArray:
        """An open array. zarr itself starts its event loop anew after a fork."""
        arrays, key = workspace().memo(_Opened).arrays, (self, os.getpid(), number)
        if key not in arrays:
            self._see_version()
            store = self._open_store()
            mode = "r" if store.read_only else "r+"  # Not every store can be made read-only.
            array = _library().open_array(store, path=self.paths[number], mode=mode)
            added = array.shape[0] - self.shapes[number][0] if array.shape else -1
            if added < 0 or (added and not self._may_grow):
                raise DataError(f"{_address(array)} has changed its shape. Open it again.")
            if _meaning(array) != self._meanings[number]:
                raise DataError(
                    f"{_address(array)} has changed its shape, type, units or scale. Open it again."
                )
            arrays[key] = array
        return arrays[key]

    def _open_store(self) -> Any:
        """The store that was given, or another where that one cannot serve."""
        pid, store, zip_stamp = self._given
        if self._forkable:
            return self._store
        if pid == os.getpid() and zip_stamp == self._zip_stamp():
            return store
        stores, key = workspace().memo(_Opened).stores, (self, os.getpid())
        if key not in stores and self._zipped:
            stores[key] = _library().storage.ZipStore(self._files[0], mode="r")
        elif key not in stores:
            stores[key] = copy.deepcopy(self._store)
        return stores[key]


def _decode(array: ZarrArray, rows: Array, box: Box, out: Array) -> None:
    """Fill `out`, with one request for each run of neighbouring chunks."""
    order = np.argsort(rows, kind="stable")
    rows, depth = rows[order], array.chunks[0]
    most_chunks = max(_RUN_BYTES // max(depth * out[:1].nbytes, 1), 1)
    chunks = rows // depth
    cuts = (np.diff(chunks) > 1) | (np.diff((chunks - chunks[0]) // most_chunks) > 0)
    for start, stop in itertools.pairwise([0, *(cuts.nonzero()[0] + 1).tolist(), len(rows)]):
        low, high = int(rows[start]), int(rows[stop - 1]) + 1
        consecutive = (np.diff(rows[start:stop]) == 1).all()
        picked = slice(None) if consecutive else rows[start:stop] - low
        for source, target in strips(box, array.chunks[1:], (high - low) * out.itemsize):
            block = array[(slice(low, high), *source)]
            out[(slice(None), *target)][order[start:stop]] = block[picked]
