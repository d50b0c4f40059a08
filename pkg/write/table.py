"""HDF5 datasets that grow row by row, in a file that appears whole or not at all."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from zlib_ng import zlib_ng

from ..functors.files.hdf5_commit import PatientFile, commit_hdf5
from ..functors.runtime.arrays import Array
from ..functors.sources.written import MASKS
from ..reducers.base import Arrays
from .deflate import ColumnCompressor, is_column, shuffled
from .runs import Runs, as_array

if TYPE_CHECKING:
    import h5py

Columns = Mapping[str, Array | Runs]  # Rows for each dataset.

_PADDED = "index/padded/"  # The group with the chunks behind virtual datasets.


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
    of_events
        Whether the rows are events. Those are many, and are only read in whole trains, so their
        columns get larger chunks.
    """

    level: int | None
    chunk: int = 96 << 10
    large_row: int = 1 << 20
    small_shares: int = 16 << 20
    of_events: bool = False


@dataclasses.dataclass(frozen=True)
class NewFile:
    """An open HDF5 file. Call `check` now and then, to stop early if the disk is full."""

    root: h5py.File
    _raw: PatientFile

    def check(self) -> None:
        self._raw.check()


@contextlib.contextmanager
def new_file(path: Path, *, overwrite: bool = False, durable: bool = True) -> Iterator[NewFile]:
    """An HDF5 file that gets its name once the block has ended without an error."""
    import h5py

    with (
        commit_hdf5(path, overwrite=overwrite, durable=durable) as raw,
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


def joined(blocks: list[Columns]) -> Arrays:
    """Blocks of rows end to end. One that lacks a mask has nothing masked."""
    columns = {}
    for name in dict.fromkeys(name for block in blocks for name in block):
        columns[name] = np.concatenate([as_array(_column(block, name)) for block in blocks])
    return columns


def _column(block: Columns, name: str) -> Array | Runs:
    if name in block:
        return block[name]
    return np.zeros(as_array(block[name.removeprefix(MASKS)]).shape, bool)


class GrowingDatasets:
    """Datasets in a file that grow together, row by row. Call `finish` after the last."""

    def __init__(self, file: NewFile, storage: Storage) -> None:
        self.file = file
        self._storage = storage
        self._datasets: dict[str, _Dataset] = {}
        self._apart: dict[str, _Dataset] = {}
        self._rows = 0

    @property
    def names(self) -> list[str]:
        return list(self._datasets)

    def add_dataset(self, name: str, like: Array) -> None:
        """Make sure that there is a dataset for such rows. A new one is zero in the rows so far."""
        if name not in self._datasets:
            self._datasets[name] = _Dataset(self.file, name, like, self._storage)
            self._datasets[name].append_zeros(self._rows)

    def append(self, columns: Columns) -> None:
        """Add rows. A mask may be left out where nothing is masked, and so may begin late."""
        for name, array in columns.items():
            self.add_dataset(name, as_array(array[:0]))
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

    def append_apart(self, name: str, rows: Array | h5py.Dataset) -> None:
        """Add rows, from memory or from a part, to a dataset that grows on its own."""
        if name not in self._apart:
            self._apart[name] = _Dataset(self.file, name, rows[:0], self._storage)
        if isinstance(rows, np.ndarray):
            self._apart[name].append(rows)
        else:
            self._apart[name].append_stored(rows)

    def finish(self) -> None:
        for dataset in (*self._datasets.values(), *self._apart.values()):
            dataset.finish()


class _Dataset:
    """Compresses whole chunks itself, which is several times as fast as HDF5's own filter.

    Chunks from a part are copied as they are. Where small rows share a chunk, the last chunk of a
    part is seldom full, which leaves padding between the rows. The dataset is then moved aside in
    the end, and a virtual dataset in the same file shows its rows without the padding.
    """

    def __init__(self, file: NewFile, name: str, like: Array, storage: Storage) -> None:
        shape, dtype, level = like.shape[1:], like.dtype, storage.level
        row_bytes = math.prod(shape) * dtype.itemsize
        self._by_module = row_bytes > storage.large_row and len(shape) > 2
        chunk = storage.chunk * (4 if storage.of_events and not shape else 1)
        chunk_rows = max(chunk // row_bytes, 1)
        self._chunk_shape = (1, 1, *shape[1:]) if self._by_module else (chunk_rows, *shape)
        self._file = file
        self._name = name
        self._level = level
        self._shuffle = level is not None and dtype.itemsize > 1 and dtype.kind != "S"
        self._compress_column = None
        if level is not None and is_column(shape, dtype):
            self._compress_column = ColumnCompressor(level)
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
        self._runs: list[slice] = []  # The rows that are no padding.

    def append(self, rows: Array | Runs) -> None:
        buffer, done, length = self._buffer, 0, len(rows)
        self._grow(length)
        while done < length:
            size = min(len(buffer) - self._waiting, length - done)
            piece, done = rows[done : done + size], done + size
            if size == len(buffer):
                self._write(piece)
                continue
            buffer[self._waiting : self._waiting + size] = as_array(piece)
            self._waiting += size
            if self._waiting == len(buffer):
                self._write(buffer)

    def append_zeros(self, rows: int) -> None:
        """Add rows of zeros, whose chunks are all alike and so are compressed once."""
        if not rows:
            return
        zeros = np.zeros_like(self._buffer)
        to_fill = min(rows, -self._waiting % len(zeros))
        whole, rest = divmod(rows - to_fill, len(zeros))
        self.append(zeros[:to_fill])
        self._grow(whole * len(zeros))
        chunks = self._compressed(zeros) if whole else []
        for _ in range(whole):
            self._store(chunks)
        self.append(zeros[:rest])

    def append_stored(self, stored: h5py.Dataset) -> None:
        """Add the rows of a dataset that was written with the same `Storage`."""
        rows, chunk_rows = len(stored), len(self._buffer)
        if rows < chunk_rows or stored.chunks != self._chunk_shape:
            for start in range(0, rows, chunk_rows):
                self.append(stored[start : start + chunk_rows])
            return
        self._pad()
        self._grow(rows)
        modules = range(self._buffer.shape[1] if self._by_module else 1)
        read = stored.id.read_direct_chunk
        for row in range(0, rows, chunk_rows):
            self._store(read(self._corner(row, module))[1] for module in modules)

    def finish(self) -> None:
        self._pad()
        if len(self._runs) > 1:
            self._hide_padding()

    def _pad(self) -> None:
        """Fill up the chunk that is begun."""
        if self._waiting:
            self._buffer[self._waiting :].view(np.uint8)[...] = 0
            if self._compress_column is not None:  # This keeps the upper bytes constant.
                self._buffer[self._waiting :] = self._buffer[self._waiting - 1]
            self._write(self._buffer)

    def _hide_padding(self) -> None:
        import h5py

        root, aside = self._file.root, _PADDED + self._name
        root.require_group(aside.rpartition("/")[0])
        root.move(self._name, aside)
        padded = root[aside]
        shape = (sum(run.stop - run.start for run in self._runs), *padded.shape[1:])
        target, source = h5py.h5s.create_simple(shape), h5py.h5s.create_simple(padded.shape)
        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation.set_obj_track_times(False)
        start = 0
        for run in self._runs:  # h5py's VirtualLayout would take ten times as long.
            box = (run.stop - run.start, *shape[1:])
            for space, row in ((target, start), (source, run.start)):
                space.select_hyperslab((row, *[0] * len(shape[1:])), (1,) * len(shape), block=box)
            # "." is this very file, whatever its name will be. In a name, "%" begins a pattern.
            creation.set_virtual(target, b".", aside.replace("%", "%%").encode(), source)
            start += box[0]
        target.select_all()
        root[self._name] = h5py.Dataset(
            h5py.h5d.create(root.id, None, padded.id.get_type(), target, creation)
        )

    def _grow(self, rows: int) -> None:
        if not rows:
            return
        start = self._written + self._waiting
        stop = start + rows
        if self._runs and self._runs[-1].stop == start:
            start = self._runs.pop().start
        self._runs.append(slice(start, stop))
        self._dataset.set_extent((stop, *self._buffer.shape[1:]))

    def _write(self, rows: Array | Runs) -> None:
        """Compress and store as many rows as a chunk has."""
        self._store(self._compressed(rows))
        self._waiting = 0

    def _compressed(self, rows: Array | Runs) -> list[bytes | Array]:
        """The chunk of these rows, or the chunk of each module."""
        if not isinstance(rows, Runs):
            rows = np.ascontiguousarray(rows, self._buffer.dtype)
        if self._compress_column is not None:
            return [self._compress_column(rows)]
        rows = as_array(rows)
        chunks = []
        for values in rows[0] if self._by_module else [rows]:
            data = shuffled(values) if self._shuffle else values.reshape(-1).view(np.uint8)
            if self._level is not None:
                data = zlib_ng.compress(data, self._level)
            chunks.append(data)
        return chunks

    def _store(self, chunks: Iterable[bytes | Array]) -> None:
        for module, data in enumerate(chunks):
            self._dataset.write_direct_chunk(self._corner(self._written, module), data)
            self._file.check()
        self._written += len(self._buffer)

    def _corner(self, row: int, module: int) -> tuple[int, ...]:
        """The index of a chunk's first value."""
        axes = len(self._chunk_shape)
        return (row, module, *[0] * axes)[:axes]
