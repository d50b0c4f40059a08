"""HDF5 datasets that grow row by row, in a file that appears whole or not at all."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from zlib_ng import zlib_ng

from ..functors.files.hdf5_commit import PatientFile, commit_hdf5
from ..functors.runtime.arrays import Array
from ..functors.sources.written import MASKS
from ..reducers.base import Arrays

if TYPE_CHECKING:
    import h5py


@dataclasses.dataclass(frozen=True)
class Storage:
    """How rows are stored. The sizes are in bytes, and only tests choose others.

    Attributes
    ----------
    level
        The gzip level, or None for no compression.
    chunk
        Small rows share a chunk up to this size.
    large_row
        In a row above this size, each module has a chunk of its own.
    small_shares
        The rows of small shares stay with the caller, up to this much for all of them together.
    """

    level: int | None
    chunk: int = 96 << 10
    large_row: int = 1 << 20
    small_shares: int = 16 << 20


@dataclasses.dataclass(frozen=True)
class NewFile:
    """An open HDF5 file. Call `check` now and then, to stop early if the disk is full."""

    root: h5py.File
    _raw: PatientFile

    def check(self) -> None:
        self._raw.check()


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[NewFile]:
    """An HDF5 file that gets its name once the block has ended without an error."""
    import h5py

    with (
        commit_hdf5(path) as raw,
        h5py.File(raw, "w", libver=("v110", "v110"), track_order=True) as root,
    ):
        yield NewFile(root, raw)


def storable(array: Array) -> Array:
    """The array in a type that HDF5 has: text becomes UTF-8."""
    if array.dtype.kind != "U":
        return array
    return np.strings.encode(array).astype(f"S{max(array.dtype.itemsize, 1)}")


def file_dtype(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """The type to declare in the file, which tells readers that bytes are UTF-8."""
    import h5py

    if dtype.kind == "S":
        dtype = h5py.string_dtype("utf-8", dtype.itemsize)
    return dtype


def joined(blocks: list[Arrays]) -> Arrays:
    """Blocks of rows end to end. One that lacks a mask has nothing masked."""
    columns = {}
    for name in dict.fromkeys(name for block in blocks for name in block):
        columns[name] = np.concatenate([_column(block, name) for block in blocks])
    return columns


def _column(block: Arrays, name: str) -> Array:
    if name in block:
        return block[name]
    return np.zeros(block[name.removeprefix(MASKS)].shape, bool)


class GrowingDatasets:
    """Datasets in a file that grow together, row by row. Leaving the context completes them."""

    def __init__(self, file: NewFile, storage: Storage, prefix: str = "") -> None:
        self._file = file
        self._storage = storage
        self._prefix = prefix
        self._datasets: dict[str, _Dataset] = {}
        self._rows = 0

    @property
    def names(self) -> list[str]:
        return list(self._datasets)

    def __enter__(self) -> GrowingDatasets:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is None:
            for dataset in self._datasets.values():
                dataset.finish()

    def append(self, columns: Arrays) -> None:
        """Add rows. A mask may be left out where nothing is masked, and so may begin late."""
        for name, array in columns.items():
            if name not in self._datasets:
                dataset = _Dataset(self._file, self._prefix + name, array, self._storage)
                dataset.append_zeros(self._rows)
                self._datasets[name] = dataset
        for name, dataset in self._datasets.items():
            dataset.append(_column(columns, name))
        self._rows += len(next(iter(columns.values())))

    def append_part(self, part: h5py.File, rows: int) -> None:
        """Add the rows of a file that another table has written, for the datasets of this one."""
        for name, dataset in self._datasets.items():
            if name.startswith(MASKS) and name not in part:
                dataset.append_zeros(rows)
            else:
                dataset.append_stored(part[name])
        self._rows += rows


class _Dataset:
    """Compresses whole chunks itself, which is several times as fast as HDF5's own filter."""

    def __init__(self, file: NewFile, name: str, like: Array, storage: Storage) -> None:
        shape, dtype, level = like.shape[1:], like.dtype, storage.level
        row_bytes = math.prod(shape) * dtype.itemsize
        self._by_module = row_bytes > storage.large_row and len(shape) > 2
        chunk_rows = max(storage.chunk // row_bytes, 1)
        self._chunk_shape = (1, 1, *shape[1:]) if self._by_module else (chunk_rows, *shape)
        self._file = file
        self._level = level
        self._shuffle = level is not None and dtype.itemsize > 1 and dtype.kind != "S"
        self._dataset = file.root.create_dataset(
            name,
            (0, *shape),
            file_dtype(dtype),
            maxshape=(None, *shape),
            chunks=self._chunk_shape,
            shuffle=self._shuffle,
            compression=None if level is None else "gzip",
            compression_opts=level,
        ).id
        # Rows wait in the buffer until they fill a chunk.
        self._buffer = np.zeros((self._chunk_shape[0], *shape), dtype)
        self._waiting = 0
        self._written = 0

    def append(self, rows: Array) -> None:
        buffer = self._buffer
        self._grow(len(rows))
        while len(rows):
            room = len(buffer) - self._waiting
            piece, rows = rows[:room], rows[room:]
            if len(piece) == len(buffer):
                self._write(np.ascontiguousarray(piece, buffer.dtype))
                continue
            buffer[self._waiting : self._waiting + len(piece)] = piece
            self._waiting += len(piece)
            if self._waiting == len(buffer):
                self._write(buffer)

    def append_zeros(self, rows: int) -> None:
        zero = np.zeros((), self._buffer.dtype)
        self.append(np.broadcast_to(zero, (rows, *self._buffer.shape[1:])))

    def append_stored(self, stored: h5py.Dataset) -> None:
        """Add the rows of a dataset that was written with the same `Storage`."""
        chunk_rows = len(self._buffer)
        if chunk_rows > 1 or stored.chunks != self._chunk_shape:
            # The rows fall into other chunks here, so they have to be compressed again.
            for start in range(0, len(stored), chunk_rows):
                self.append(stored[start : start + chunk_rows])
            return
        self._grow(len(stored))
        for row in range(len(stored)):
            for module in range(self._buffer.shape[1] if self._by_module else 1):
                _, data = stored.id.read_direct_chunk(self._corner(row, module))
                self._store(module, data)
            self._written += 1

    def finish(self) -> None:
        if self._waiting:
            self._buffer[self._waiting :].view(np.uint8)[...] = 0
            self._write(self._buffer)

    def _grow(self, rows: int) -> None:
        length = self._written + self._waiting + rows
        self._dataset.set_extent((length, *self._buffer.shape[1:]))

    def _write(self, rows: Array) -> None:
        """Compress and store as many rows as a chunk has."""
        for module, values in enumerate(rows[0] if self._by_module else [rows]):
            data = values.reshape(-1).view(np.uint8)
            if self._shuffle:
                data = _shuffled(data, rows.dtype.itemsize)
            if self._level is not None:
                data = zlib_ng.compress(data, self._level)
            self._store(module, data)
        self._written += len(rows)
        self._waiting = 0

    def _store(self, module: int, data: bytes | Array) -> None:
        self._dataset.write_direct_chunk(self._corner(self._written, module), data)
        self._file.check()

    def _corner(self, row: int, module: int) -> tuple[int, ...]:
        """The index of a chunk's first value."""
        axes = len(self._chunk_shape)
        return (row, module, *[0] * axes)[:axes]


def _shuffled(data: Array, itemsize: int) -> Array:
    """HDF5's shuffle filter: the first byte of every value, then the second, and so on."""
    planes = np.empty((itemsize, len(data) // itemsize), np.uint8)
    if itemsize in (2, 4, 8):  # Shifts and casts are vectorised, unlike a strided copy.
        words = data.view(f"<u{itemsize}")
        for byte, plane in enumerate(planes):
            np.right_shift(words, 8 * byte, out=plane, casting="unsafe")
    else:
        planes[...] = data.reshape(-1, itemsize).T
    return planes
