"""Undoing deflate, shuffle and bitshuffle-LZ4, straight into the caller's memory."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ..runtime.arrays import Array
from ..runtime.jit import dispatcher
from .codecs import inflate_addresses, lz4_address

Loop = Callable[[Array, Array, Array], int]
"""Takes the bytes of chunks that lie end to end, their sizes, and a row of bytes to fill for each.

It gives 0, or the number of a fault.
"""


class CorruptError(Exception):
    """A chunk does not decode to what it should."""


class Decoder:
    """Decodes the chunks of one dataset, each to `size` bytes.

    Without `compiled`, deflate does not import numba, which costs more than a small dataset takes.

    Attributes
    ----------
    loop
        The compiled decoder, if there is one. Calling it runs no Python.
    gives_flags
        Whether `loop` also fills rows of one byte for each item, with whether that is not 0.
    """

    def __init__(self, filters: list[str], itemsize: int, size: int, compiled: bool) -> None:
        self.size = size
        self._planes = itemsize if "shuffle" in filters else 1
        self._deflated = "deflate" in filters
        self._faults: dict[int, str] = {}
        self.loop: Loop | None = None
        self.gives_flags = False
        if "bitshuffle-lz4" in filters:
            from . import bitshuffle

            self.loop = functools.partial(dispatcher(bitshuffle.decode), lz4_address(), itemsize)
            self._faults = bitshuffle.FAULTS
        elif self._deflated and compiled and (functions := inflate_addresses()):
            from . import deflate

            if 2 * size < deflate.MOST_BYTES:
                loop = dispatcher(deflate.decode)
                self.loop = functools.partial(loop, *functions, self._planes, size)
                self.gives_flags = self._planes > 1
                self._faults = deflate.FAULTS
        if self.loop is not None:  # Compile it now, so that forked workers inherit the code.
            self.loop(np.empty(0, np.uint8), np.empty(0, np.int64), np.empty((0, 0), np.uint8))

    def decode(self, data: Array, out: Array) -> None:
        """Decode the bytes of one chunk into the bytes `out`."""
        if self.loop is None:
            self._decode_with_numpy(data, out)
        elif fault := self.loop(data, np.array([len(data)]), out.reshape(1, -1)):
            raise CorruptError(self._faults[fault])

    def _decode_with_numpy(self, data: Array, out: Array) -> None:
        from zlib_ng import zlib_ng

        if self._deflated:
            inflater = zlib_ng.decompressobj()
            try:
                # One byte more tells a chunk that is too long, without inflating all of it.
                data = np.frombuffer(inflater.decompress(data.data, self.size + 1), np.uint8)
            except zlib_ng.error as error:  # type: ignore[misc]
                raise CorruptError(error) from None
            if not inflater.eof:
                raise CorruptError("it does not inflate to the size of a chunk")
        if len(data) != self.size:
            raise CorruptError(f"it holds {len(data)} bytes instead of {self.size}")
        for byte, plane in enumerate(data.reshape(self._planes, -1)):
            out[byte :: self._planes] = plane
