"""The hot path: a share's rows are looked up once, and each block is then a few system calls.

The functions that run for each block call next to no Python, since the block before has swept the
CPU's caches. They word no errors either. Whatever is out of the ordinary goes to the usual read,
which follows a changed file or says what is wrong.
"""

from __future__ import annotations

import bisect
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
    readers: list[Direct | None] = [None] * count
    if isinstance(found[0].places, slice) and len(model.offsets) == count:  # All are in one file.
        offsets, sizes = model.offsets, model.sizes
        readers = [found[0].reader] * count
    else:
        offsets = np.zeros((count, model.offsets.shape[1]), np.int64)
        sizes = None if model.sizes is None else offsets.copy()
        for places, reader, located in (each for each in found if each.located.is_like(model)):
            for place in np.arange(count)[places].tolist():
                readers[place] = reader
            offsets[places] = located.offsets
            if sizes is not None:
                sizes[places] = located.sizes
    for place in (offsets < 0).nonzero()[0].tolist():
        readers[place] = None
    file_ends = [*itertools.accumulate(len([*same]) for _, same in itertools.groupby(readers))]
    move = _copying(offsets, model) if sizes is None else _decoding(offsets, sizes)

    handles: dict[Direct, Handle[int]] = {}

    def fill(run: slice, out: Array) -> None:
        first = start = run.start
        end = first + len(out)
        while start < end:
            reader, stop = readers[start], min(file_ends[bisect.bisect(file_ends, start)], end)
            rows = out if stop - start == len(out) else out[start - first : stop - first]
            done = False
            is_packed = rows.flags.c_contiguous or rows[0].flags.c_contiguous
            if reader is not None and rows.dtype in reader.fills and is_packed:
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
    """Where each stretch of items ends, given for each pair of neighbours whether one does."""
    return [*(breaks.nonzero()[0] + 1).tolist(), len(breaks) + 1]


def _copying(offsets: Array, model: Located) -> Move:
    """Moves plain bytes, with one request for each stretch of runs that lie end to end."""
    per_row, length = offsets.shape[1], model.length
    hull, crop = model.hull, model.crop
    offsets = offsets.reshape(-1)
    apart = offsets[1:] - offsets[:-1] != length
    apart[_MOST_VECTORS - 1 :: _MOST_VECTORS] = True
    stretch_ends, starts = _ends(apart), offsets.tolist()
    hulls = np.empty((0, *hull), model.dtype)
    request = quickest_request()

    def move(reader: Direct, file: int, start: int, stop: int, out: Array) -> bool:
        nonlocal hulls
        target = out
        if crop is not None:
            if len(hulls) < len(out):
                hulls = np.empty((len(out), *hull), out.dtype)
            target = hulls[: len(out)]
        memory, runs = None, []
        if target.flags.c_contiguous:  # Slices of a memoryview are the quickest to make and pass.
            memory = target.reshape(-1).view(np.uint8).data
        else:
            runs = [
                *itertools.chain.from_iterable(target.reshape(len(out), per_row, -1).view(np.uint8))
            ]

        first = at = start * per_row
        end, stretch = stop * per_row, bisect.bisect(stretch_ends, at)
        while at < end:
            upto = stretch_ends[stretch] if stretch_ends[stretch] < end else end
            low, high = at - first, upto - first
            vectors = runs[low:high] if memory is None else [memory[low * length : high * length]]
            if request(file, vectors, starts[at]) != (high - low) * length:
                return False
            at, stretch = upto, stretch + 1
        if crop is not None:
            out[...] = target[(slice(None), *crop)]
        return True

    return move


def _decoding(offsets: Array, sizes: Array) -> Move:
    """Moves rows that are made of whole compressed chunks, with one call of the decoder."""
    per_row = offsets.shape[1]
    offsets, sizes = offsets.reshape(-1), sizes.reshape(-1)
    stretch_ends, starts = _ends(offsets[1:] - offsets[:-1] != sizes[:-1]), offsets.tolist()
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
            upto = min(stretch_ends[bisect.bisect(stretch_ends, at)], end)
            stretch = stored[before[at] - base : before[upto] - base]
            if request(file, [stretch.data], starts[at]) != len(stretch):
                return False
            at = upto

        loop, size = reader.decoder.loop, out[0].nbytes // per_row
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
