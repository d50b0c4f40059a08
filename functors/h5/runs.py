"""Moving runs of bytes from a file into memory, in as few requests as possible."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..runtime.arrays import Array
from ..runtime.buffers import scratch

# A request costs about as much as copying this many bytes.
REQUEST_BYTES = 8192

_MOST_VECTORS = 1024
_MOST_GATHERED = 4 << 20
_FEW = 16
# The kernel cuts a longer hint down to the device's largest request.
_HINT_BYTES = 1 << 20

# ``trainmap bench`` asks to be told the file, offset and length of each request.
# Workers that are forked meanwhile inherit the listener.
listener: ContextVar[Callable[[int, int, int], None] | None] = ContextVar("listener", default=None)


def request(file: int, vectors: Sequence[Any], offset: int) -> int:
    """One system call that reads into `vectors`. It gives the number of bytes read."""
    length = os.preadv(file, vectors, offset)
    if (tell := listener.get()) is not None:
        tell(file, offset, length)
    return length


def quickest_request() -> Callable[[int, Any, int], int]:
    """`request`, or where nobody listens the system call itself, which saves a Python call."""
    return os.preadv if listener.get() is None else request


def read_runs(file: int, offsets: Array, places: Array, length: int, target: Array) -> None:
    """Copy `length` bytes from each of the file's `offsets` to its place in the bytes `target`.

    Raises `EOFError` where the file is too short.
    """
    memory = target.data
    if length >= REQUEST_BYTES or len(offsets) <= _FEW:
        read_listed(file, offsets.tolist(), places.tolist(), [length] * len(offsets), memory)
        return
    apart = (offsets[1:] - offsets[:-1] != length) | (places[1:] - places[:-1] != length)
    bounds = np.concatenate(([0], apart.nonzero()[0] + 1, [len(offsets)]))
    first = bounds[:-1]
    if len(first) > _FEW and len(offsets) * length < len(first) * REQUEST_BYTES:
        _gather(file, offsets, places, length, target)
    else:
        lengths = (bounds[1:] - first) * length
        read_listed(file, offsets[first].tolist(), places[first].tolist(), lengths.tolist(), memory)


def read_listed(
    file: int, offsets: list[int], places: Sequence[int], lengths: list[int], memory: memoryview
) -> None:
    """One request for each stretch of runs that are adjacent in the file."""
    start = end = offsets[0]
    low = high = places[0]
    vectors: list[memoryview] = []
    for offset, place, length in zip(offsets, places, lengths, strict=True):
        if offset != end or place != high:
            vectors.append(memory[low:high])
            low = place
            if offset != end or len(vectors) == _MOST_VECTORS:
                if (done := request(file, vectors, start)) != end - start:
                    _finish(file, vectors, start, done)
                vectors, start = [], offset
        end, high = offset + length, place + length
    vectors.append(memory[low:high])
    if (done := request(file, vectors, start)) != end - start:
        _finish(file, vectors, start, done)


def _finish(file: int, vectors: list[memoryview], offset: int, done: int) -> None:
    """Complete a request that the system has served only in part."""
    for vector in vectors:
        while done < len(vector):
            more = request(file, [vector[done:]], offset + done)
            if not more:
                raise EOFError
            done += more
        offset, done = offset + len(vector), done - len(vector)


def _gather(file: int, offsets: Array, places: Array, length: int, target: Array) -> None:
    """Read short runs together with the short gaps between them, and then pick them out."""
    order = np.argsort(offsets, kind="stable")
    offsets, places = offsets[order], places[order]
    steps = np.diff(offsets, prepend=offsets[0])
    far = steps > length + REQUEST_BYTES
    packed = np.where(far, length, steps).cumsum()
    batches = np.diff(packed // _MOST_GATHERED).nonzero()[0] + 1
    for start, stop in itertools.pairwise([0, *batches.tolist(), len(offsets)]):
        source, at = offsets[start:stop], packed[start:stop] - packed[start]
        first = np.concatenate(([0], far[start + 1 : stop].nonzero()[0] + 1))
        size = int(at[-1]) + length
        buffer = scratch((size,), np.uint8)
        lengths = np.diff(at[first], append=size).tolist()
        read_listed(file, source[first].tolist(), at[first].tolist(), lengths, buffer.data)
        _windows(target, length)[places[start:stop]] = _windows(buffer, length)[at]


def _windows(data: Array, length: int) -> Array:
    """The runs of `length` bytes that begin at each byte, as single items."""
    kind = f"u{length}" if length in (1, 2, 4, 8) else f"V{length}"
    return np.ndarray((len(data) - length + 1,), kind, data, strides=(1,))


def read_bytes(file: int, offset: int, length: int) -> Array:
    """One run, in memory of its own. Raises `EOFError` where the file is too short."""
    data = scratch((length,), np.uint8)
    _finish(file, [data.data], offset, 0)
    return data


def bytes_of(rows: Array) -> Array:
    """The memory from the first of these contiguous rows to the end of the last."""
    if rows.flags.c_contiguous:
        return rows.reshape(-1).view(np.uint8)
    first = rows[:1].reshape(-1).view(np.uint8)
    size = (len(rows) - 1) * rows.strides[0] + len(first)
    return np.lib.stride_tricks.as_strided(first, (size,), (1,))


def in_memory(file: int, offset: int) -> bool:
    """Whether the system is known to have this byte in its cache."""
    try:
        return os.preadv(file, [bytearray(1)], offset, os.RWF_NOWAIT) > 0
    except (OSError, AttributeError, NotImplementedError):
        return False


def fetch_soon(file: int, offsets: Array, lengths: Array) -> None:
    """Ask the system to start reading these runs."""
    if not len(offsets) or not hasattr(os, "posix_fadvise"):
        return
    order = np.argsort(offsets, kind="stable")
    offsets, ends = offsets[order], (offsets + lengths)[order]
    far = offsets[1:] - ends[:-1] > 4 * REQUEST_BYTES
    lows, highs = offsets[np.append(True, far)], ends[np.append(far, True)]
    for low, high in zip(lows.tolist(), highs.tolist(), strict=True):
        for start in range(low, high, _HINT_BYTES):
            os.posix_fadvise(file, start, min(_HINT_BYTES, high - start), os.POSIX_FADV_WILLNEED)
