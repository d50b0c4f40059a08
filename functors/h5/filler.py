"""The hot path: a share's rows are looked up once, and each block is then a few system calls.

The functions that run for each block call next to no Python, since the block before has swept the
CPU's caches. They word no errors either. Whatever is out of the ordinary goes to the usual read,
which follows a changed file or says what is wrong.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..columns.column import Fill
from ..runtime.arrays import Array
from ..runtime.clock import clock
from ..runtime.open_files import Handle
from .direct import Direct, Filtered, Located
from .runs import quickest_request

Move = Callable[[Direct, int, int, int, Array], bool]
"""Reads the rows from `start` to `stop` of a reader's open file, and tells whether that worked."""

_MOST_VECTORS = 1024  # The system's limit for one request.


class LocatedRows(NamedTuple):
    """Where one dataset has the rows at these `places` of a share."""

    places: slice | Array
    reader: Direct
    located: Located


def fast_filler(count: int, found: Sequence[LocatedRows], usual: Fill) -> Fill:
    """The filler of `count` rows. Those that were not found go to `usual`."""
    if not found:
        return usual
    model = found[0].located
    compressed = model.sizes is not None
    readers = np.full(count, None)
    offsets = np.zeros((count, model.offsets.shape[1]), np.int64)
    sizes = np.zeros(offsets.shape if compressed else 0, np.int64)
    for places, reader, located in found:
        if located.is_like(model):
            readers[places] = reader
            offsets[places] = located.offsets
            if located.sizes is not None:
                sizes[places] = located.sizes
    readers[(offsets < 0).any(axis=1)] = None

    other_file = readers[1:] != readers[:-1]
    reader_of, file_ends = readers.tolist(), _ends(other_file)
    move = _decoding(offsets, sizes) if compressed else _copying(offsets, model)

    handles: dict[Direct, Handle[int]] = {}

    def fill(run: slice, out: Array) -> None:
        first = start = run.start
        end = first + len(out)
        while start < end:
            reader, stop = reader_of[start], min(file_ends[start], end)
            rows = out[start - first : stop - first]
            done = False
            if reader is not None and rows.dtype == reader.dtype and rows[0].flags.c_contiguous:
                try:
                    # The file is not borrowed, as that takes a lock. Instead it is checked after
                    # the read that it is still open, and still the version that was listed.
                    handle = handles.get(reader)
                    if handle is None or handle.file is None:
                        handle = handles[reader] = reader.open()
                    file = handle.file
                    if file is not None and move(reader, file, start, stop, rows):
                        now = os.fstat(file)
                        stamp = (now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns)
                        done = stamp == reader.stamp and handle.file is not None
                except OSError:
                    pass
            if not done:
                usual(slice(start, stop), rows)
            start = stop

    return fill


def _ends(breaks: Array) -> list[int]:
    """Where the stretch of each item ends, given for each pair of neighbours whether one does."""
    ends = np.append(breaks.nonzero()[0] + 1, len(breaks) + 1)
    listed: list[int] = ends.repeat(np.diff(ends, prepend=0)).tolist()
    return listed


def _copying(offsets: Array, model: Located) -> Move:
    """Moves plain bytes, with one request for each stretch of runs that lie end to end."""
    per_row, length = offsets.shape[1], model.length
    hull, crop = model.hull, model.crop
    apart = np.diff(offsets.reshape(-1)) != length
    apart[_MOST_VECTORS - 1 :: _MOST_VECTORS] = True
    stretch_ends, starts = _ends(apart), offsets.reshape(-1).tolist()
    hulls = np.empty((0, *hull), model.dtype)
    request = quickest_request()

    def move(reader: Direct, file: int, start: int, stop: int, out: Array) -> bool:
        nonlocal hulls
        target = out
        if crop is not None:
            if len(hulls) < len(out):
                hulls = np.empty((len(out), *hull), out.dtype)
            target = hulls[: len(out)]
        memory = target.reshape(len(out), per_row, -1).view(np.uint8)
        packed = memory.flags.c_contiguous
        runs = memory.reshape(-1, length) if packed else [*itertools.chain.from_iterable(memory)]

        first = at = start * per_row
        end = stop * per_row
        while at < end:
            upto = stretch_ends[at] if stretch_ends[at] < end else end
            stretch = runs[at - first : upto - first]
            vectors = [stretch] if packed else stretch
            if request(file, vectors, starts[at]) != (upto - at) * length:
                return False
            at = upto
        if crop is not None:
            out[...] = target[(slice(None), *crop)]
        return True

    return move


def _decoding(offsets: Array, sizes: Array) -> Move:
    """Moves rows that are made of whole compressed chunks, with one call of the decoder."""
    per_row = offsets.shape[1]
    offsets, sizes = offsets.reshape(-1), sizes.reshape(-1)
    stretch_ends, starts = _ends(np.diff(offsets) != sizes[:-1]), offsets.tolist()
    before = [0, *sizes.cumsum().tolist()]  # The stored bytes before each chunk.
    stored = np.empty(0, np.uint8)
    request = quickest_request()

    def move(reader: Direct, file: int, start: int, stop: int, out: Array) -> bool:
        nonlocal stored
        assert isinstance(reader, Filtered)
        first = at = start * per_row
        end = stop * per_row
        base = before[first]
        if len(stored) < before[end] - base:
            stored = np.empty(before[end] - base, np.uint8)
        while at < end:
            upto = stretch_ends[at] if stretch_ends[at] < end else end
            stretch = stored[before[at] - base : before[upto] - base]
            if request(file, [stretch.data], starts[at]) != len(stretch):
                return False
            at = upto

        loop, size = reader.decoder.loop, reader.decoder.size
        assert loop is not None
        memory = out.reshape(len(out), -1).view(np.uint8)
        began = time.perf_counter()
        # The decoder fills contiguous memory, so rows that lie apart go one by one.
        at = first
        for part in [memory] if memory.flags.c_contiguous else memory:
            chunks = part.reshape(-1, size)
            if loop(stored[before[at] - base :], sizes[at : at + len(chunks)], chunks):
                return False
            at += len(chunks)
        clock.decoding += time.perf_counter() - began
        return True

    return move
