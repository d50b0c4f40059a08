"""The compiled decoder of deflate, with or without HDF5's shuffle before it."""

from __future__ import annotations

import numpy as np

from ..runtime.arrays import Array
from ..runtime.jit import jit
from .intrinsics import COLUMNS, call_c, interleave

FAULTS = {1: "it does not inflate to the size of a chunk"}

MOST_BYTES = (1 << 32) - 1
"""zlib-ng counts the bytes of one call in 32 bits."""

# zlib-ng's stream as 64-bit words, with room to spare, and the places of those that are set here.
_STREAM_WORDS = 32
_NEXT_IN, _AVAILABLE_IN, _NEXT_OUT, _AVAILABLE_OUT = 0, 1, 3, 4
_FINISH, _STREAM_END = 4, 1


@jit
def decode(
    begin: int,
    reset: int,
    inflate: int,
    end: int,
    planes: int,
    size: int,
    data: Array,
    sizes: Array,
    out: Array,
) -> int:
    """Decode chunks that lie end to end into the rows of `out`. Gives 0, or one of the `FAULTS`.

    The first four arguments are the addresses of zlib-ng's functions. A shuffled chunk has one of
    its `planes` for each byte of an item, and any other has one. Rows that are as long as one plane
    of the chunk's `size` bytes get flags for the items that are not 0.
    """
    shuffled = np.empty(size if planes > 1 else 0, np.uint8)
    stream = np.zeros(_STREAM_WORDS, np.int64)
    if call_c(begin, stream.ctypes.data, 0, 0, 0):
        raise MemoryError
    at = done = 0
    for number in range(len(sizes)):
        if number and _repeats(data, at, sizes[number - 1], sizes[number]):
            last, row = out[number - 1], out[number]
            for byte in range(len(row)):
                row[byte] = last[byte]
            at += sizes[number]
            done += 1
            continue
        target = shuffled if planes > 1 else out[number]
        call_c(reset, stream.ctypes.data, 0, 0, 0)
        stream[_NEXT_IN], stream[_AVAILABLE_IN] = data[at:].ctypes.data, sizes[number]
        stream[_NEXT_OUT], stream[_AVAILABLE_OUT] = target.ctypes.data, size
        status = call_c(inflate, stream.ctypes.data, _FINISH, 0, 0)
        if status != _STREAM_END or stream[_AVAILABLE_OUT]:
            break
        if out.shape[1] < size:
            _flag_nonzero(shuffled, out[number])
        elif planes > 1:
            unshuffle(planes, shuffled, out[number])
        at += sizes[number]
        done += 1
    call_c(end, stream.ctypes.data, 0, 0, 0)
    stream[_NEXT_IN] = 0  # numba frees an array after its last use, which must follow that call.
    return 0 if done == len(sizes) else 1


@jit
def _repeats(data: Array, at: int, last_size: int, size: int) -> bool:
    """Whether the chunk at this place is stored as the one before it, as masks often are."""
    if size != last_size:
        return False
    for byte in range(at, at + size):  # noqa: SIM110  numba compiles no generators.
        if data[byte] != data[byte - size]:
            return False
    return True


@jit
def _flag_nonzero(planes: Array, flags: Array) -> None:
    """All that a mask usually has to tell, in a quarter of the bytes."""
    size = len(flags)
    for first in range(0, len(planes), 2 * size):
        one, other = planes[first:], planes[min(first + size, len(planes) - size) :]
        for item in range(size):
            flags[item] = (one[item] | other[item] | (flags[item] if first else 0)) != 0


@jit
def unshuffle(itemsize: int, planes: Array, out: Array) -> None:
    """Make items of one plane for each of their bytes. Both arrays are of bytes."""
    items = len(out) // itemsize
    in_vectors = items - items % COLUMNS if itemsize in (2, 4, 8) else 0
    source, target = np.int64(planes.ctypes.data), np.int64(out.ctypes.data)
    for item in range(0, in_vectors, COLUMNS):
        if itemsize == 2:
            interleave(2, source + item, items, target + 2 * item)
        elif itemsize == 4:
            interleave(4, source + item, items, target + 4 * item)
        else:
            interleave(8, source + item, items, target + 8 * item)
    for item in range(in_vectors, items):
        for byte in range(itemsize):
            out[item * itemsize + byte] = planes[byte * items + item]
