"""Chunks as HDF5's shuffle and gzip filters store them.

Shuffling makes a *plane* of each value's first byte, one of its second, and so on. In a column of
numbers most planes are constant, and the lowest may be noise. A deflate stream can be put together
from pieces, so only the other planes need to be compressed.
"""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from ..functors.runtime.arrays import Array
from .runs import Runs

_HEADER, _LAST_BLOCK = b"\x78\x5e", b"\x03\x00"
_ADLER_MODULUS = 65521
_MOST_STORED = 0xFFFF
_SAMPLE = 512  # A plane is noise if so many of its bytes do not shrink.


def shuffled(values: Array) -> Array:
    """The planes of some contiguous values."""
    data, itemsize = values.reshape(-1).view(np.uint8), values.itemsize
    planes = np.empty((itemsize, values.size), np.uint8)
    if itemsize in (2, 4, 8):  # Shifts and casts are vectorised, unlike a strided copy.
        words = data.view(f"<u{itemsize}")
        for byte, plane in enumerate(planes):
            np.right_shift(words, 8 * byte, out=plane, casting="unsafe")
    else:
        planes[...] = data.reshape(-1, itemsize).T
    return planes


def is_column(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Whether `ColumnCompressor` takes rows of this shape and type."""
    return not shape and dtype.kind in "iuf" and dtype.itemsize in (2, 4, 8)


class ColumnCompressor:
    """Shuffles and compresses chunks with one number in each row."""

    def __init__(self, level: int) -> None:
        self._packer = zlib_ng.compressobj(level, wbits=-zlib_ng.MAX_WBITS)

    def __call__(self, rows: Array | Runs) -> bytes:
        values = rows.values if isinstance(rows, Runs) else rows
        words, length = values.view(f"<u{values.itemsize}"), len(rows)
        least, most = int(words.min()), int(words.max())
        pieces, checksum = [_HEADER], 1
        for shift in range(0, 8 * values.itemsize, 8):
            if least >> shift == most >> shift:
                byte = (least >> shift) & 0xFF
                pieces.append(_constant_piece(byte, length))
                checksum = _adler32_of_constant(byte, length, checksum)
                continue
            plane = np.right_shift(words, shift, out=np.empty(len(words), "u1"), casting="unsafe")
            if isinstance(rows, Runs):
                plane = plane.repeat(rows.lengths)
            is_noise = length > _SAMPLE < len(_piece(self._packer, plane[:_SAMPLE]))
            pieces += _stored(plane) if is_noise else [_piece(self._packer, plane)]
            checksum = zlib_ng.adler32(plane.data, checksum)
        return b"".join([*pieces, _LAST_BLOCK, checksum.to_bytes(4, "big")])


def _piece(compressor: Any, plane: Array) -> bytes:
    """Whole bytes of a deflate stream, which refer to nothing before them."""
    return bytes(compressor.compress(plane) + compressor.flush(zlib_ng.Z_FULL_FLUSH))


def _stored(plane: Array) -> list[bytes]:
    """Deflate's blocks without compression, each after its length and the complement of that."""
    blocks = [plane[at : at + _MOST_STORED] for at in range(0, len(plane), _MOST_STORED)]
    return [struct.pack("<BHH", 0, len(b), len(b) ^ 0xFFFF) + b.tobytes() for b in blocks]


@functools.lru_cache(maxsize=1024)
def _constant_piece(byte: int, length: int) -> bytes:
    compressor = zlib_ng.compressobj(2, wbits=-zlib_ng.MAX_WBITS)
    return _piece(compressor, np.full(length, byte, np.uint8))


def _adler32_of_constant(byte: int, length: int, before: int) -> int:
    """``adler32(bytes([byte]) * length, before)``, which is a sum and a sum of running sums."""
    total, of_totals = before & 0xFFFF, before >> 16
    of_totals += length * total + byte * length * (length + 1) // 2
    total += byte * length
    return (of_totals % _ADLER_MODULUS) << 16 | total % _ADLER_MODULUS
