"""Zarr arrays, and groups that hold one array for each ID."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.field import Field
from ..columns.ids import trains_of_rows
from ..columns.stored import Store, Stored
from ..errors import DataError, near_matches
from ..functor import Functor
from ..runtime import lru
from ..runtime.arrays import Array, starts
from ..runtime.declared import fingerprinted
from ..runtime.slabs import Box, Chunking, read_by_slabs, strips

_RUN_BYTES = 8 << 20  # Neighbouring chunks are fetched in one call, up to this size.


def zarr(
    store: Any, path: str | None = None, *, train_ids: Any = None, rows_per_train: Any = None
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
            listed = _member(root, train_ids)
            with _reading(_address(listed)):
                train_ids = listed[...]
        elif isinstance(train_ids, library.Array):
            train_ids = train_ids[...]
        ids, counts = trains_of_rows(node.shape[0], train_ids, rows_per_train, where)
    field = _describe(next(iter(arrays.values())), framed=counts is not None)
    counts = np.ones(len(ids), np.int64) if counts is None else counts
    column = Stored(ZarrStore(node, list(arrays.values())), field, starts(counts), counts)
    return Functor._of(Bundle(ids, {"data": column}, "bare"), "zarr")


def _library() -> Any:
    try:
        import zarr as library
    except ImportError as error:
        message = "tm.zarr() needs the zarr package: pip install 'trainmap[zarr]'."
        raise ImportError(message, name="zarr") from error
    return library


def _open(store: Any) -> Any:
    library = _library()
    if isinstance(store, library.Array | library.Group):
        return store
    where = str(store)
    if isinstance(store, str | os.PathLike) and "://" not in where:
        store = Path(store).absolute()
        if not store.exists():
            raise FileNotFoundError(f"There is no Zarr store at {store}.")
        if store.is_file():
            store = library.storage.ZipStore(store, mode="r")
    with _reading(where):
        return library.open(store, mode="r")


def _member(root: Any, path: str | None) -> Any:
    if not path or path == "/":
        return root
    if not isinstance(root, _library().Group):
        raise DataError(f"{_address(root)} is a single array, so it has no {path!r}.")
    with _reading(f"{_address(root)}/{path}"):
        if path not in root:
            raise DataError(f"{_address(root)} has no {path!r}. {near_matches(path, root.keys())}")
        return root[path]


def _address(node: Any) -> str:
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


def _check_alike(arrays: Mapping[str, Any], where: str) -> None:
    if not arrays:
        raise DataError(f"The group {where} holds no arrays.")
    first_name, first = next(iter(arrays.items()))
    for name, array in arrays.items():
        if not hasattr(array, "shape"):
            raise DataError(f"{where} holds the group {name!r}. Pass the path of what to read.")
        if not array.shape:
            raise DataError(f"{_address(array)} is a single value, without an axis of rows.")
        if array.shape[1:] != first.shape[1:] or _native(array) != _native(first):
            raise DataError(
                f"In {where}, {name!r} is {array.dtype} {array.shape} but {first_name!r} is "
                f"{first.dtype} {first.shape}. With one array for each ID only the first axis may "
                "differ. To read one array, pass its path."
            )


def _native(array: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(array.dtype)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _describe(array: Any, framed: bool) -> Field:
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


class _Last(threading.local):
    """Holds nothing. It stands for an entry that stored fingerprints have."""


@fingerprinted(
    "ZarrStore",
    "_files _first _forkable _last _opened _store _zipped address chunk_rows coupled paths shapes",
    found={"coupled": "multi_row_chunks", "_last": lambda store: _Last()},
    derived="_chunks",
)
class ZarrStore(Store):
    """The rows of some arrays, end to end."""

    compressed = True

    def __init__(self, node: Any, arrays: list[Any]) -> None:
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
        self._opened = os.getpid(), store, dict(enumerate(arrays))
        self._chunks = tuple(map(int, arrays[0].chunks))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": (None, None, {})}

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self._chunks

    def files(self) -> tuple[str, ...]:
        return self._files

    def prepare(self, first: Array, counts: Array) -> None:
        lru.forget(self)  # The data may have been rewritten since the last pass.

    def read(self, rows: Array, box: Box, out: Array) -> None:
        for number, entries in lru.by_chunk(self._first, rows):
            own = rows[entries] - self._first[number]
            in_a_row = entries[-1] - entries[0] + 1 == len(entries)
            target = out[entries[0] : entries[-1] + 1] if in_a_row else out[entries]
            name = f"{self.address}, array {self.paths[number] or '/'!r}"
            with _reading(f"rows {own.min()} to {own.max()} of {name}"):
                array = self._array(number)
                chunking = Chunking(self.shapes[number], array.chunks)
                decode = functools.partial(_decode, array)
                read_by_slabs(self, chunking, decode, own, box, target, name=number)
            if not in_a_row:
                out[entries] = target

    def _array(self, number: int) -> Any:
        """An open array. zarr itself starts its event loop anew after a fork."""
        library = _library()
        pid, store, arrays = self._opened
        if pid is None or (pid != os.getpid() and not self._forkable):
            if self._zipped:
                store = library.storage.ZipStore(self._files[0], mode="r")
            else:
                store = self._store if self._forkable else copy.deepcopy(self._store)
            arrays = {}
            self._opened = os.getpid(), store, arrays
        if number not in arrays:
            array = library.open_array(store, path=self.paths[number], mode="r")
            if array.shape[1:] != self.shapes[number][1:] or array.shape < self.shapes[number]:
                raise DataError(f"{_address(array)} has changed its shape. Open it again.")
            arrays[number] = array
        return arrays[number]


def _decode(array: Any, rows: Array, box: Box, out: Array) -> None:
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
            out[(order[start:stop], *target)] = array[(slice(low, high), *source)][picked]
