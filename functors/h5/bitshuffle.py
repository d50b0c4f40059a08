"""The compiled decoder of bitshuffle-LZ4.

A chunk is its size (8 bytes) and a block's size (4), both big-endian, and then each block's length
(4) and LZ4 data. A block holds a multiple of 8 items as bit planes, lowest first. Up to 7 last
items follow as they are. Each block becomes items while it is still in the first-level cache.
"""

from __future__ import annotations

import numpy as np

from ..runtime.arrays import Array
from ..runtime.jit import jit
from .intrinsics import COLUMNS, call_c, untranspose

FAULTS = {
    1: "its LZ4 blocks run past its end",
    2: "an LZ4 block does not decode",
    3: "its bitshuffle header is wrong",
}
_PAST_END, _UNDECODABLE, _WRONG_HEADER = FAULTS

_HEADER_BYTES = 12
_MOST_BLOCK_BYTES = 1 << 30  # LZ4 counts in 32 bits.


@jit
def decode(lz4: int, itemsize: int, data: Array, sizes: Array, out: Array) -> int:
    """Decode chunks that lie end to end into the rows of `out`. Gives 0, or one of the `FAULTS`."""
    at = 0
    for number in range(len(sizes)):
        fault: int = _decode_chunk(lz4, itemsize, data[at : at + sizes[number]], out[number])
        if fault:
            return fault
        at += sizes[number]
    return 0


@jit
def _decode_chunk(lz4: int, itemsize: int, data: Array, out: Array) -> int:
    if len(data) < _HEADER_BYTES:
        return _PAST_END
    block = _big_endian(data[8:12]) // itemsize * itemsize
    if _big_endian(data[:8]) != len(out) or not 0 < block <= _MOST_BLOCK_BYTES:
        return _WRONG_HEADER
    if block % (8 * itemsize):
        return _WRONG_HEADER
    in_blocks = len(out) - len(out) % (8 * itemsize)
    planes = np.empty(min(block, in_blocks), np.uint8)
    at = _HEADER_BYTES
    for first in range(0, in_blocks, block):
        size, length = min(block, in_blocks - first), _big_endian(data[at : at + 4])
        at += 4
        if at + length > len(data) or length > _MOST_BLOCK_BYTES:
            return _PAST_END
        if call_c(lz4, data[at:].ctypes.data, planes.ctypes.data, length, size) != size:
            return _UNDECODABLE
        at += length
        _to_items(itemsize, planes[:size], out[first : first + size])
    if at + len(out) - in_blocks > len(data):
        return _PAST_END
    for i in range(len(out) - in_blocks):
        out[in_blocks + i] = data[at + i]
    return 0


@jit
def _big_endian(data: Array) -> int:
    number = 0
    for at in range(len(data)):
        number = 256 * number + data[at]
    return number


@jit
def _to_items(itemsize: int, planes: Array, out: Array) -> None:
    """Turn one block's bit planes into its items."""
    width = len(planes) // (8 * itemsize)  # The bytes of one plane.
    in_vectors = width - width % COLUMNS if itemsize in (1, 2, 4, 8) else 0
    for column in range(0, in_vectors, COLUMNS):
        source = np.int64(planes.ctypes.data) + column
        target = np.int64(out.ctypes.data) + 8 * itemsize * column
        if itemsize == 1:
            untranspose(1, source, width, target)
        elif itemsize == 2:
            untranspose(2, source, width, target)
        elif itemsize == 4:
            untranspose(4, source, width, target)
        else:
            untranspose(8, source, width, target)
    for column in range(in_vectors, width):
        for byte in range(itemsize):
            for item in range(8):
                value = 0
                for bit in range(8):
                    value |= (planes[(8 * byte + bit) * width + column] >> item & 1) << bit
                out[(8 * column + item) * itemsize + byte] = value
