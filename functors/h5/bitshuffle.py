"""Undoing bitshuffle-LZ4 as far as byte planes, which are what HDF5's own shuffle leaves.

A chunk is its size (8 bytes) and a block's size (4), both big-endian, and then each block's length
(4) and LZ4 data. A block holds a multiple of 8 items as bit planes, lowest first. Up to 7 last
items follow as they are.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from typing import Any

import numpy as np

from ..runtime.arrays import Array
from ..runtime.jit import jit

_HEADER = struct.Struct(">QI")
_FAULTS = (None, "its LZ4 blocks run past its end", "an LZ4 block does not decode")


@functools.cache
def lz4_function() -> Any:
    """The LZ4 decoder inside hdf5plugin's filter, or None. It is not public, so it may vanish."""
    import hdf5plugin

    try:
        library = ctypes.CDLL(hdf5plugin.get_config().registered_filters["bshuf"])
        function = library.LZ4_decompress_safe
    except (AttributeError, KeyError, OSError):
        return None
    function.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 2
    function.restype = ctypes.c_int
    return function if sys.byteorder == "little" else None


def to_planes(data: bytes, planes: Array) -> str | None:
    """Decode a chunk into `planes` of shape (byte, item), or say what is wrong with it."""
    if len(data) < _HEADER.size:
        return _FAULTS[1]
    total, block_bytes = _HEADER.unpack_from(data)
    block = block_bytes // len(planes)
    if total != planes.size or not block or block % 8 or block_bytes > max(total, 1 << 24):
        return "its bitshuffle header is wrong"
    blocks = np.frombuffer(data, np.uint8, offset=_HEADER.size)
    fault: int = _decode(lz4_function(), blocks, block, planes)
    return _FAULTS[fault]


def compile_loops() -> None:
    to_planes(_HEADER.pack(1, 8) + b"\0", np.empty((1, 1), np.uint8))


@jit
def _decode(lz4: Any, data: Any, block: int, planes: Any) -> int:
    itemsize, items = planes.shape
    whole, at = items - items % 8, 0
    bits = np.empty(min(block, whole) * itemsize, np.uint8)
    words = np.empty(min(block, whole) // 8, np.uint64)
    turned = words.view(np.uint8)
    for first in range(0, whole, block):
        count, length = min(block, whole - first), 0
        for byte in data[at : at + 4]:
            length = length << 8 | int(byte)
        at += 4
        if at + length > len(data) or length >= 1 << 31:
            return 1
        size = count * itemsize
        if lz4(data[at:].ctypes.data, bits.ctypes.data, length, size) != size:
            return 2
        at += length
        for byte in range(itemsize):
            _transpose(bits[byte * count : (byte + 1) * count], words[: count // 8])
            plane = planes[byte, first : first + count]
            for i in range(count):
                plane[i] = turned[i]
    if at + (items - whole) * itemsize > len(data):
        return 1
    for i in range((items - whole) * itemsize):
        planes[i % itemsize, whole + i // itemsize] = data[at + i]
    return 0


@jit
def _transpose(bits: Any, words: Any) -> None:
    """Turn eight bit planes into bytes, as one square of 8 by 8 bits for each word."""
    n, u = len(words), np.uint64
    a, b, c, d = bits[:n], bits[n:], bits[2 * n :], bits[3 * n :]
    e, f, g, h = bits[4 * n :], bits[5 * n :], bits[6 * n :], bits[7 * n :]
    for i in range(n):
        x = u(a[i]) | u(b[i]) << u(8) | u(c[i]) << u(16) | u(d[i]) << u(24)
        x |= u(e[i]) << u(32) | u(f[i]) << u(40) | u(g[i]) << u(48) | u(h[i]) << u(56)
        x = _swap(x, u(0x00AA00AA00AA00AA), u(7))
        x = _swap(x, u(0x0000CCCC0000CCCC), u(14))
        words[i] = _swap(x, u(0x00000000F0F0F0F0), u(28))


@jit
def _swap(word: Any, mask: Any, distance: Any) -> Any:
    """Exchange the bits in `mask` with those that lie `distance` above them."""
    differ = (word ^ word >> distance) & mask
    return word ^ differ ^ differ << distance
