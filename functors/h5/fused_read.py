"""Reading plain rows from within a compiled chain, so that no Python runs between its blocks.

As on the hot path, anything out of the ordinary is left to the usual read.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterable
from types import BuiltinFunctionType

import numpy as np

from ..columns.fusion import READ_FAILED, CannotFuseError, Fusion
from ..errors import DataError
from ..runtime import versions
from ..runtime.arrays import Array
from ..runtime.clock import clock
from ..runtime.jit import jit
from ..runtime.tiles import Tile, TileLoop, tile_loop
from .direct import Direct
from .files import descriptor, most_files, stamp_of
from .filler import LocatedRows

_MOST_FILES = 16  # All that a window reads are open at once.
_ATTEMPTS = 3  # A signal may interrupt a request.
_CLOCK = time.CLOCK_MONOTONIC


def fuse_read(count: int, found: Iterable[LocatedRows], out: Array, fusion: Fusion) -> None:
    """Add the reading of `count` rows into the ring `out`, if all of them are plain bytes."""
    # ``trainmap bench`` wraps this function to learn what is read, and must see every request.
    if not isinstance(os.preadv, BuiltinFunctionType):
        raise CannotFuseError
    files, offsets = np.full(count, -1, np.int64), None
    opened: dict[Direct, int] = {}
    for places, reader, located in found:
        is_plain = located.sizes is None and located.crop is None and located.dtype == out.dtype
        if offsets is None:
            offsets = np.full((count, located.offsets.shape[1]), -1, np.int64)
        if not is_plain or located.offsets.shape[1] != offsets.shape[1]:
            raise CannotFuseError
        if reader not in opened:
            if len(opened) >= min(_MOST_FILES, most_files()):
                raise CannotFuseError
            opened[reader] = _borrow(reader, fusion)
        files[places], offsets[places] = opened[reader], located.offsets
    if offsets is None or offsets.min() < 0:
        raise CannotFuseError

    runs = out.reshape(len(out), offsets.shape[1], -1).view(np.uint8)
    nanoseconds = np.zeros(1, np.int64)
    fusion.call(_read_loop(), (files, offsets, runs, nanoseconds), pixels=1)

    def count_time() -> None:
        clock.reading += int(nanoseconds[0]) / 1e9

    fusion.at_end(count_time)


def compile_read() -> None:
    """Compile the loop, so that workers inherit it."""
    nothing = np.zeros(0, np.int64)
    runs = np.zeros((0, 1, 1), np.uint8)
    _read_loop()(nothing, nothing.reshape(0, 1), runs, np.zeros(1, np.int64), (0, 0, 0, 1))


def _borrow(reader: Direct, fusion: Fusion) -> int:
    """A descriptor of the version that was listed. It must still be that after the last read."""
    path, stamp = reader.layout.path, reader.stamp
    try:
        file = fusion.held.enter_context(descriptor(path, stamp)).file
    except DataError:
        raise CannotFuseError from None
    if file is None or stamp_of(file) != stamp:
        raise CannotFuseError
    fusion.at_end(lambda: versions.check_same(path, stamp, stamp_of(file)))
    return file


@functools.cache
def _read_loop() -> TileLoop:
    """It is made on first use, since naming a C function imports numba."""
    from numba import types

    pread = types.ExternalFunction("pread", types.int64(types.intc, *[types.int64] * 3))
    clock_gettime = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.int64))

    @jit
    def now(spec: Array) -> int:
        clock_gettime(_CLOCK, np.int64(spec.ctypes.data))
        return int(spec[0] * 1_000_000_000 + spec[1])

    @jit
    def read_whole(file: int, address: int, length: int, offset: int) -> bool:
        failures = 0
        while length and failures < _ATTEMPTS:
            done = pread(np.intc(file), address, length, offset)
            failures = 0 if done > 0 else failures + 1
            done = max(done, 0)
            address, length, offset = address + done, length - done, offset + done
        return length == 0

    @tile_loop
    def read(files: Array, offsets: Array, runs: Array, nanoseconds: Array, tile: Tile) -> int:
        """One request for each stretch of runs that lie end to end, in the file and in the ring."""
        spec = np.empty(2, np.int64)
        began = now(spec)
        ring, per_row, run_bytes = runs.shape
        file = address = offset = length = 0
        for row in range(tile[0], tile[1]):
            for run in range(per_row):
                to = np.int64(runs.ctypes.data) + (row % ring * per_row + run) * run_bytes
                follows = files[row] == file and offsets[row, run] == offset + length
                if not follows or to != address + length:
                    if not read_whole(file, address, length, offset):
                        return READ_FAILED
                    file, address, offset, length = files[row], to, offsets[row, run], 0
                length += run_bytes
        if not read_whole(file, address, length, offset):
            return READ_FAILED
        nanoseconds[0] += now(spec) - began
        return 0

    return read
