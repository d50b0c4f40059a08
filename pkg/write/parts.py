"""A worker's side of `Write`: the rows of one share, as an HDF5 file of their own."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from ..functors.columns.field import Field, Name
from ..functors.files.hdf5_commit import PatientFile, commit_hdf5
from ..functors.runtime.arrays import Array, is_masked
from ..functors.sources.written import MASKS
from ..reducers.base import Arrays, Batch
from ..reducers.collect import pulse_ids

ROWS = "rows/"  # In a receipt, the rows of a share that is too small for a part.

# Small rows share a chunk up to the first size. Above the second, each module has its own.
_CHUNK_BYTES = 96 << 10
_LARGE_ROW = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """How one call writes its parts. It travels to the workers, wherever they are.

    Attributes
    ----------
    fields
        Each dataset's field, and its name in `Batch.beside`. The first is `Batch.values`.
    ids
        The source's train IDs.
    labels
        Which of ``trainId``, ``frame`` and ``pulseId`` go with each row.
    small
        A share with no more bytes than this hands back its rows, and writes no part.
    """

    folder: Path
    fields: Mapping[str, tuple[Name, Field]]
    ids: Array
    labels: tuple[str, ...]
    level: int | None
    small: int

    @contextlib.contextmanager
    def __call__(self, share: int) -> Iterator[_Attempt]:
        with contextlib.suppress(_Discarded), contextlib.ExitStack() as stack:
            yield _Attempt(self, share, stack)
            raise _Discarded  # A part that is still open has no receipt.

    def files(self) -> tuple[str, ...]:
        """What a worker on another node must be able to see."""
        return (str(self.folder),)

    def columns(self, batch: Batch) -> Arrays:
        """A batch's rows for each dataset. Masks are there only where something is masked."""
        columns = {}
        for number, (name, (source, _)) in enumerate(self.fields.items()):
            values = batch.beside[source] if number else batch.masked()
            if is_masked(values) and (mask := np.ma.getmaskarray(values)).any():
                floats = values.dtype.kind in "fc"
                values = np.where(mask, np.array(np.nan if floats else 0, values.dtype), values)
                if not floats:
                    columns[MASKS + name] = mask
            columns[name] = storable(np.asarray(values))
        if "trainId" in self.labels:
            columns["trainId"] = storable(self.ids[batch.index])
        if "frame" in self.labels:
            columns["frame"] = batch.frame.astype(np.int64)
        if "pulseId" in self.labels:
            columns["pulseId"] = pulse_ids(batch)
        return columns


class _Discarded(Exception):
    pass


class _Attempt:
    """Each attempt at a share has a name of its own, so none can replace another's part."""

    def __init__(self, parts: Parts, share: int, stack: contextlib.ExitStack) -> None:
        self._parts = parts
        self._stack = stack
        self._path = parts.folder / f"{share:06}-{os.urandom(8).hex()}.h5"
        self._batches: list[Batch] = []
        self._held: list[Arrays] = []
        self._bytes = 0
        self._trains: list[tuple[Array, Array]] = []
        self._table: Table | None = None

    def update(self, batch: Batch) -> None:
        self._batches.append(batch)

    def flush(self) -> None:
        batches, self._batches = self._batches, []
        for batch in batches:
            self._trains.append(np.unique(batch.index, return_counts=True))
            columns = self._parts.columns(batch)
            self._bytes += sum(array.nbytes for array in columns.values())
            if self._bytes <= self._parts.small:  # A view might keep a large block alive.
                columns = {name: array.copy() for name, array in columns.items()}
            self._held.append(columns)
        if self._bytes > self._parts.small:
            if self._table is None:
                file = self._stack.enter_context(new_file(self._path))
                self._table = self._stack.enter_context(Table(file, self._parts.level))
            while self._held:
                self._table.append(self._held.pop(0))

    def receipt(self) -> Arrays:
        """The part's name and size, the rows of each train, and the names of its datasets."""
        self._stack.close()
        none = np.empty(0, np.int64)
        index, counts = map(np.concatenate, zip((none, none), *self._trains, strict=True))
        index, first = np.unique(index, return_index=True)  # A train may span several batches.
        rows = joined(self._held)
        return {
            "name": np.array(f"{self._path.parent.name}/{self._path.name}"),
            "size": np.array(0 if self._table is None else self._path.stat().st_size),
            "index": index,
            "count": np.add.reduceat(counts, first),
            "datasets": np.array(list(rows if self._table is None else self._table.names), str),
            **{ROWS + name: array for name, array in rows.items()},
        }


def joined(blocks: list[Arrays]) -> Arrays:
    """Blocks of rows end to end. One that lacks a mask has nothing masked."""
    return {
        name: np.concatenate(
            [block[name] if name in block else _clear(block, name) for block in blocks]
        )
        for name in dict.fromkeys(name for block in blocks for name in block)
    }


def _clear(block: Arrays, mask: str) -> Array:
    return np.zeros(block[mask.removeprefix(MASKS)].shape, bool)


def storable(array: Array) -> Array:
    """The array in a type that HDF5 has: text becomes UTF-8."""
    if array.dtype.kind != "U":
        return array
    return np.strings.encode(array).astype(f"S{max(array.dtype.itemsize, 1)}")


def file_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    import h5py

    result: np.dtype[Any] = (
        h5py.string_dtype("utf-8", dtype.itemsize) if dtype.kind == "S" else dtype
    )
    return result


@dataclasses.dataclass(frozen=True)
class NewFile:
    """An ``h5py.File``. Call `check` now and then, to stop early if the disk is full."""

    root: Any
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


class Table:
    """Datasets in a file that grow together, row by row. Leaving the context completes them."""

    def __init__(self, file: NewFile, level: int | None, prefix: str = "") -> None:
        self._file = file
        self._level = level
        self._prefix = prefix
        self._datasets: dict[str, _Dataset] = {}
        self._rows = 0

    @property
    def names(self) -> list[str]:
        return list(self._datasets)

    def __enter__(self) -> Table:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is None:
            for dataset in self._datasets.values():
                dataset.finish()

    def append(self, columns: Arrays) -> None:
        for name, array in columns.items():
            if name not in self._datasets:  # A mask may begin late.
                dataset = _Dataset(self._file, self._prefix + name, array, self._level)
                dataset.append(
                    np.broadcast_to(np.zeros((), array.dtype), (self._rows, *array.shape[1:]))
                )
                self._datasets[name] = dataset
        for name, dataset in self._datasets.items():
            dataset.append(columns[name] if name in columns else _clear(columns, name))
        self._rows += len(next(iter(columns.values())))


class _Dataset:
    """Compresses whole chunks itself, which is several times as fast as HDF5's own filter."""

    def __init__(self, file: NewFile, name: str, like: Array, level: int | None) -> None:
        shape, dtype = like.shape[1:], like.dtype
        size = math.prod(shape) * dtype.itemsize
        self._split = size > _LARGE_ROW and len(shape) > 2
        rows = max(_CHUNK_BYTES // size, 1)
        self._file = file
        self._level = level
        self._shuffle = level is not None and dtype.itemsize > 1 and dtype.kind != "S"
        self._dataset = file.root.create_dataset(
            name,
            (0, *shape),
            file_dtype(dtype),
            maxshape=(None, *shape),
            chunks=(1, 1, *shape[1:]) if self._split else (rows, *shape),
            shuffle=self._shuffle,
            compression=None if level is None else "gzip",
            compression_opts=level,
        ).id
        self._chunk = np.zeros((rows, *shape), dtype)
        self._written = 0
        self._filled = 0

    def append(self, rows: Array) -> None:
        chunk = self._chunk
        self._dataset.set_extent((self._written + self._filled + len(rows), *chunk.shape[1:]))
        while len(rows):
            room = len(chunk) - self._filled
            piece, rows = rows[:room], rows[room:]
            if len(piece) == len(chunk):
                self._write(np.ascontiguousarray(piece, chunk.dtype))
                continue
            chunk[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)
            if self._filled == len(chunk):
                self._write(chunk)

    def finish(self) -> None:
        if self._filled:
            self._chunk[self._filled :].view(np.uint8)[...] = 0
            self._write(self._chunk)

    def _write(self, rows: Array) -> None:
        for module, values in enumerate(rows[0] if self._split else [rows]):
            data: Any = values.reshape(-1).view(np.uint8)
            if self._shuffle:
                data = _shuffled(data, rows.dtype.itemsize)
            if self._level is not None:
                data = zlib_ng.compress(data, self._level)
            place = (self._written, module, *(0,) * rows.ndim)[: rows.ndim]
            self._dataset.write_direct_chunk(place, data)
            self._file.check()
        self._written += len(rows)
        self._filled = 0


def _shuffled(data: Array, itemsize: int) -> Array:
    planes = np.empty((itemsize, len(data) // itemsize), np.uint8)
    if itemsize in (2, 4, 8):  # Shifts and casts are vectorised, unlike a strided copy.
        words = data.view(f"<u{itemsize}")
        for byte, plane in enumerate(planes):
            np.right_shift(words, 8 * byte, out=plane, casting="unsafe")
    else:
        planes[...] = data.reshape(-1, itemsize).T
    return planes
