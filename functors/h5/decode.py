"""Undoing deflate, shuffle and bitshuffle-LZ4, straight into the caller's memory."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ..runtime.arrays import Array
from ..runtime.buffers import scratch
from ..runtime.jit import jit
from . import bitshuffle

# Spare room keeps zlib-ng in its fast loop up to the end of a chunk.
_SLACK = 320


class CorruptError(Exception):
    """A chunk does not decode to what it should."""


class Decoder:
    """Decodes the chunks of one dataset, each to `size` bytes.

    Without `compiled`, shuffle does not import numba, which costs more than a small dataset takes.
    """

    def __init__(self, filters: list[str], itemsize: int, size: int, compiled: bool) -> None:
        self.size = size
        self.itemsize = itemsize
        self.bitshuffled = "bitshuffle-lz4" in filters
        self.shuffled = ("shuffle" in filters or self.bitshuffled) and itemsize > 1
        if self.bitshuffled:
            bitshuffle.compile_loops()
        self.zlib: Any = None
        if "deflate" in filters:
            from zlib_ng import zlib_ng

            self.zlib = zlib_ng
        self.loop = None
        if self.shuffled and compiled and sys.byteorder == "little":
            self.loop = _LOOPS.get(itemsize)
            self._unshuffle(np.frombuffer(bytes(itemsize), np.uint8), np.empty(itemsize, np.uint8))

    def decode(self, data: bytes, out: Array | None = None) -> Array:
        """The chunk's bytes, in `out` if that is given."""
        plain = self._expand(data)
        if self.shuffled:
            out = scratch((self.size,), np.uint8) if out is None else out
            self._unshuffle(plain, out)
        elif out is not None:
            out[...] = plain
        return plain if out is None else out

    def _expand(self, data: bytes) -> Array:
        if self.bitshuffled:
            planes = scratch((self.size,), np.uint8)
            if fault := bitshuffle.to_planes(data, planes.reshape(self.itemsize, -1)):
                raise CorruptError(fault)
            return planes
        if self.zlib is not None:
            try:
                data = self.zlib.decompress(data, 15, self.size + _SLACK)
            except self.zlib.error as error:
                raise CorruptError(error) from None
        if len(data) != self.size:
            raise CorruptError(f"it holds {len(data)} bytes instead of {self.size}")
        return np.frombuffer(data, np.uint8)

    def _unshuffle(self, planes: Array, out: Array) -> None:
        if self.loop is not None and (words := out.view(_WORDS[self.itemsize])).flags.aligned:
            self.loop(planes, words)
        else:
            for byte, plane in enumerate(planes.reshape(self.itemsize, -1)):
                out[byte :: self.itemsize] = plane


# Each plane is a slice of its own, since the compiler does not vectorise ``planes[n + i]``.
@jit
def _unshuffle_2(planes: Array, out: Array) -> None:
    n = len(out)
    a, b = planes[:n], planes[n:]
    for i in range(n):
        out[i] = np.uint16(a[i]) | np.uint16(b[i]) << np.uint16(8)


@jit
def _unshuffle_4(planes: Array, out: Array) -> None:
    n = len(out)
    a, b, c, d = planes[:n], planes[n:], planes[2 * n :], planes[3 * n :]
    for i in range(n):
        low = np.uint32(a[i]) | np.uint32(b[i]) << np.uint32(8)
        out[i] = low | np.uint32(c[i]) << np.uint32(16) | np.uint32(d[i]) << np.uint32(24)


@jit
def _unshuffle_8(planes: Array, out: Array) -> None:
    n = len(out)
    a, b, c, d = planes[:n], planes[n:], planes[2 * n :], planes[3 * n :]
    e, f, g, h = planes[4 * n :], planes[5 * n :], planes[6 * n :], planes[7 * n :]
    for i in range(n):
        word = np.uint64(a[i]) | np.uint64(b[i]) << np.uint64(8)
        word |= np.uint64(c[i]) << np.uint64(16) | np.uint64(d[i]) << np.uint64(24)
        word |= np.uint64(e[i]) << np.uint64(32) | np.uint64(f[i]) << np.uint64(40)
        out[i] = word | np.uint64(g[i]) << np.uint64(48) | np.uint64(h[i]) << np.uint64(56)


_LOOPS = {2: _unshuffle_2, 4: _unshuffle_4, 8: _unshuffle_8}
_WORDS = {size: np.dtype(f"u{size}") for size in _LOOPS}
