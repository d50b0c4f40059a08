"""A chunk: records of the same keys and shapes, in arrays of a fixed capacity."""

from __future__ import annotations

import datetime
import math
import operator
import os
import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ..columns.field import Field
from ..columns.objects import conform
from ..errors import DataError
from ..files.commit import PathLike
from ..files.npz import MOST_BYTES, Npz, write_npz
from ..runtime.arrays import Array, is_masked
from ..runtime.public import suggests_options

NO_SUCCESSOR = "0" * 22
_DIGITS = string.digits + string.ascii_lowercase + string.ascii_uppercase
_NAME = re.compile(r"([^-.][^-]*)-([0-9a-zA-Z]{22})-([0-9a-zA-Z]{22})-([0-9]{1,30})\.npz")
_MOST_CHUNK_BYTES = MOST_BYTES - (1 << 20)  # The file's headers count too.


class ChunkName(NamedTuple):
    time: str
    id: str
    successor: str
    length: int

    def __str__(self) -> str:
        return f"{self.time}-{self.id}-{self.successor}-{self.length}.npz"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _NAME.fullmatch(text)
        return None if match is None else cls(match[1], match[2], match[3], int(match[4]))


def chunk_id(bits: bytes) -> str:
    """128 bits as 22 base-62 characters."""
    number = int.from_bytes(bits[:16])
    return "".join(_DIGITS[number // 62**place % 62] for place in reversed(range(22)))


def open_chunk(path: PathLike, length: int) -> Npz:
    """A chunk's file, whose arrays all have the `length` that its name gives."""
    file = Npz(path, kind="chunk", foreign=True)
    wrong = [key for key, header in file.headers.items() if header.shape[:1] != (length,)]
    if wrong or not file.headers:
        file.close()
        found = f"{wrong[0]!r} has shape {file.headers[wrong[0]].shape}" if wrong else "it is empty"
        raise DataError(f"{path} is damaged: its name promises {length} records, but {found}.")
    return file


@suggests_options()
class Chunk:
    """Up to `capacity` records, each a dict of arrays, in one preallocated array for each key.

    The first record fixes the keys, shapes and types. A later one that differs, or that would
    lose digits, raises `DataError` and leaves the chunk as it was.

    Attributes
    ----------
    time, id, successor
        When the chunk was made (UTC), its random ID, and the ID of the chunk that continues it,
        which is all zeros if none does.

    Examples
    --------
    >>> chunk = tm.Chunk(capacity=4)
    >>> for step in range(3):
    ...     chunk.append({"image": np.full(2, step, np.uint8), "reward": 0.0})
    >>> chunk.update(1, {"reward": [0.5, 1.5]})
    >>> chunk[1:]["reward"], len(chunk), chunk.nbytes
    (array([0.5, 1.5]), 3, 40)
    >>> tm.Chunk.load(chunk.save("replay"))[2]["image"]
    array([2, 2], dtype=uint8)
    """

    def __init__(self, capacity: int = 1024) -> None:
        self.capacity = operator.index(capacity)
        if self.capacity < 1:
            raise ValueError(f"A chunk's capacity must be at least 1, not {capacity}.")
        self.time = datetime.datetime.now(datetime.UTC).strftime("%Y%m%dT%H%M%SF%f")
        self.id = chunk_id(os.urandom(16))
        self.successor = NO_SUCCESSOR
        self._length = 0
        self._arrays: dict[str, Array] = {}
        self._saved: dict[Path, Path] = {}

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<Chunk {self.id}: {len(self)} of {self.capacity} records of {list(self._arrays)}>"

    @property
    def nbytes(self) -> int:
        """The bytes that are allocated, for the whole capacity."""
        return sum(array.nbytes for array in self._arrays.values())

    @property
    def filename(self) -> str:
        """``{time}-{id}-{successor}-{length}.npz``."""
        return str(ChunkName(self.time, self.id, self.successor, len(self)))

    def __getitem__(self, which: int | slice) -> dict[str, Any]:
        """A copy of one record, or of a range of records."""
        if not isinstance(which, slice) and not -len(self) <= operator.index(which) < len(self):
            raise IndexError(f"There is no record {which} in a chunk of {len(self)}.")
        return {key: array[: len(self)][which].copy() for key, array in self._arrays.items()}

    def append(self, record: Mapping[str, ArrayLike]) -> None:
        """Add a record at the end."""
        if len(self) == self.capacity:
            raise IndexError(f"The chunk is full at {len(self)} records. Use a tm.ChunkWriter.")
        if not isinstance(record, Mapping) or not record:
            raise TypeError("A record is a dict from names to arrays, with at least one key.")
        arrays = self._arrays or self._allocated({k: _array(k, v) for k, v in record.items()})
        if record.keys() != arrays.keys():
            raise DataError(f"The record has the keys {list(record)}, not {list(arrays)}.")
        rows = {key: _fit(key, value, arrays[key], many=False) for key, value in record.items()}
        self._arrays = arrays
        self._put(len(self), rows)
        self._length += 1

    def update(self, start: int, records: Mapping[str, ArrayLike]) -> None:
        """Overwrite some keys of the records from `start` on. Each array has a row a record."""
        rows = {}
        for key, value in records.items():
            if key not in self._arrays:
                raise DataError(f"The chunk has no key {key!r}, only {list(self._arrays)}.")
            rows[key] = _fit(key, value, self._arrays[key], many=True)
        lengths = {len(array) for array in rows.values()}
        if len(lengths) > 1:
            raise DataError(f"The arrays of an update have different lengths: {sorted(lengths)}.")
        stop = operator.index(start) + max(lengths, default=0)
        if start < 0 or stop > len(self):
            raise IndexError(f"Records {start} to {stop} lie outside a chunk of {len(self)}.")
        self._put(start, rows)

    @suggests_options()
    def save(self, folder: PathLike, *, overwrite: bool = False) -> Path:
        """Commit the records as a compressed file.

        It replaces the file in that folder that this object was loaded from or last saved to. Any
        other file of its name, such as that of a second copy of the chunk, needs `overwrite`.
        """
        if not len(self):
            raise ValueError("An empty chunk has nothing to save.")
        if ChunkName.parse(self.filename) is None or "/" in self.filename:
            raise ValueError(f"{self.filename!r} is no chunk name. Check time, id and successor.")
        path = Path(folder).absolute() / self.filename
        arrays = {key: array[: len(self)] for key, array in self._arrays.items()}
        is_own = self._saved.get(path.parent) == path
        write_npz(path, arrays, kind="chunk", overwrite=overwrite or is_own)
        before = self._saved.get(path.parent, path)
        self._saved[path.parent] = path
        if before != path:
            before.unlink(missing_ok=True)
        return path

    @classmethod
    @suggests_options()
    def load(cls, path: PathLike, capacity: int | None = None) -> Self:
        """Read a saved chunk. It is full, unless `capacity` gives it more room."""
        path = Path(path).absolute()
        name = ChunkName.parse(path.name)
        if name is None:
            raise DataError(f"{path} is not named time-id-successor-length.npz, as a chunk is.")
        with open_chunk(path, name.length) as file:
            arrays = {key: file.read(key) for key in file.headers}
        chunk = cls(max(name.length, capacity or 1))
        chunk.time, chunk.id, chunk.successor, chunk._length = name
        chunk._saved[path.parent] = path
        chunk._arrays = arrays
        if chunk.capacity > name.length:
            chunk._arrays = chunk._like(chunk)
            chunk._put(0, arrays)
        return chunk

    def _next(self) -> Self:
        """An empty chunk with the same keys, shapes and types."""
        chunk = type(self)(self.capacity)
        chunk._arrays = chunk._like(self)
        return chunk

    def _like(self, other: Chunk) -> dict[str, Array]:
        items = other._arrays.items()
        return self._allocated(
            {k: np.broadcast_to(np.zeros((), a.dtype), a.shape[1:]) for k, a in items}
        )

    def _allocated(self, record: Mapping[str, Array]) -> dict[str, Array]:
        size = sum(math.prod(row.shape) * row.itemsize for row in record.values())
        if size * self.capacity > _MOST_CHUNK_BYTES:
            raise ValueError(
                f"{self.capacity} records of {size} bytes are over the limit of "
                f"{MOST_BYTES >> 30} GiB for a chunk. Choose a smaller capacity."
            )
        return {k: np.zeros((self.capacity, *row.shape), row.dtype) for k, row in record.items()}

    def _put(self, start: int, rows: Mapping[str, Array]) -> None:
        for key, array in rows.items():
            if array.itemsize > self._arrays[key].itemsize:  # Longer text.
                self._arrays[key] = self._arrays[key].astype(array.dtype)
            self._arrays[key][start : start + len(array)] = array


def _array(key: str, value: ArrayLike) -> Array:
    if not isinstance(key, str) or not key or not key.isprintable():
        raise TypeError(f"The keys of a record are printable strings, and {key!r} is not.")
    try:
        array = np.asarray(value)
    except ValueError:  # Ragged.
        array = np.empty(0, object)
    if array.dtype.hasobject or is_masked(value):
        raise DataError(
            f"{key!r} is no plain array of numbers or text, but a {type(value).__name__}. "
            "Give each part, and a mask, a key of its own."
        )
    return array


def _fit(key: str, value: ArrayLike, like: Array, many: bool) -> Array:
    """Rows in the chunk's type. NumPy values go by their type, and Python's by their value."""
    rows = _array(key, value) if many else _array(key, value)[None]
    if rows.ndim != like.ndim or rows.shape[1:] != like.shape[1:]:
        wanted = ("records", *like.shape[1:]) if many else like.shape[1:]
        raise DataError(f"{key!r} has shape {np.shape(value)}, but the chunk needs {wanted}.")
    kinds = rows.dtype.kind + like.dtype.kind
    if rows.dtype == like.dtype or kinds in ("UU", "SS"):
        return rows
    if hasattr(value, "dtype"):
        fits = np.can_cast(rows.dtype, like.dtype)
    else:
        fits = np.can_cast(rows.dtype, like.dtype, "same_kind") or kinds == "iu"
    if fits and like.dtype.kind not in "US":
        try:
            return conform(rows, Field(like.shape[1:], like.dtype), key)
        except DataError:
            pass
    raise DataError(
        f"{key!r} is {rows.dtype}, which the chunk's {like.dtype} cannot hold without loss. "
        "Give every record the type of the first."
    )
