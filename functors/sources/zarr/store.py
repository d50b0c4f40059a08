"""Reading the rows of Zarr arrays, in the version that a call saw first."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from ...columns.stored import Store
from ...errors import DataError
from ...runtime import lru
from ...runtime.arrays import Array, expand, starts
from ...runtime.slabs import Box, Chunking, read_by_slabs, strips
from ...runtime.versions import ABSENT, Learnt, MixedVersionsError, Stamp, stamp_of_file
from ...runtime.workspace import workspace
from .arrays import (
    METADATA,
    address_of,
    meaning,
    reading,
    zarr_library,
)

if TYPE_CHECKING:
    from zarr import Array as ZarrArray
    from zarr import Group

_MOST_LOOKED_UP = 1 << 18  # Of more chunks than this, the files are listed instead.
_RUN_BYTES = 8 << 20  # Neighbouring chunks are fetched in one call, up to this size.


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
        storage = zarr_library().storage
        self.address = address_of(node)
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
        self._meanings = [meaning(array) for array in arrays]
        self._may_grow = not isinstance(
            node, zarr_library().Group
        )  # In a group, an array is a train.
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
            with reading(self.address):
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
            listed[folder] = {os.path.join(*file) for file in files if file[1] not in METADATA}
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
        paths = [place] if self._zipped else [os.path.join(place, name) for name in METADATA]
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
        array = zarr_library().open_array(self._store, path=self.paths[0], mode="r")
        return bool(array.shape[0] > self.shapes[0][0])

    def read(self, rows: Array, box: Box, out: Array) -> None:
        for number, entries in lru.by_chunk(self._first, rows):
            own = rows[entries] - self._first[number]
            in_a_row = entries[-1] - entries[0] + 1 == len(entries)
            target = out[entries[0] : entries[-1] + 1] if in_a_row else out[entries]
            name = f"{self.address}, array {self.paths[number] or '/'!r}"
            with reading(f"rows {own.min()} to {own.max()} of {name}"):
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
            array = zarr_library().open_array(store, path=self.paths[number], mode=mode)
            added = array.shape[0] - self.shapes[number][0] if array.shape else -1
            if added < 0 or (added and not self._may_grow):
                raise DataError(f"{address_of(array)} has changed its shape. Open it again.")
            if meaning(array) != self._meanings[number]:
                raise DataError(
                    f"{address_of(array)} has changed its shape, type, units or scale. "
                    "Open it again."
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
            stores[key] = zarr_library().storage.ZipStore(self._files[0], mode="r")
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
