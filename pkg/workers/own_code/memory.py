"""Telling whether a worker has written to an array, without reading gigabytes that it has not."""

from __future__ import annotations

import mmap
import os
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds
from zlib_ng import zlib_ng

from ...functors.runtime.arrays import Array

_PAGE = mmap.PAGESIZE
_PAGES_AT_ONCE = 1 << 16
# The bits of an entry in /proc/self/pagemap.
_EXCLUSIVE, _OF_A_FILE, _SWAPPED = np.uint64(1 << 56), np.uint64(1 << 61), np.uint64(1 << 62)


def checksum(array: Array) -> int:
    total = 0
    flags = ["external_loop", "buffered", "zerosize_ok", "refs_ok"]
    for piece in np.nditer(array, flags, buffersize=1 << 16):  # type: ignore[arg-type]
        total = zlib_ng.crc32(np.asarray(piece).tobytes(), total)
    return total


def is_mapped_shared(array: Array) -> bool:
    """Whether the system shares an array's memory, whichever library has asked for that."""
    maps = Path("/proc/self/maps")
    for line in maps.read_bytes().splitlines() if maps.exists() else ():
        span, permissions = line.split()[:2]
        start, stop = (int(address, 16) for address in span.split(b"-"))
        if start <= array.ctypes.data < stop:
            return permissions.endswith(b"s")
    return False


class CallersMemory:
    """The caller's memory, for its forked workers to compare their own with.

    A worker shares each page with the caller until it writes to it, and the system lists the pages
    that it has to itself. Only those are compared, since a page may be copied for other reasons.
    """

    def __init__(self) -> None:
        os.close(os.open("/proc/self/pagemap", os.O_RDONLY))
        # In a forked worker, this descriptor still stands for the memory of the caller.
        self._descriptor = os.open("/proc/self/mem", os.O_RDONLY)

    def close(self) -> None:
        os.close(self._descriptor)

    def differs(self, array: Array) -> bool:
        """In a worker: whether the array is no longer as the caller has it."""
        start, stop = byte_bounds(array)
        end_page = -(-stop // _PAGE)
        with open("/proc/self/pagemap", "rb", 0) as pages, open("/proc/self/mem", "rb", 0) as own:
            for first in range(start // _PAGE, end_page, _PAGES_AT_ONCE):
                count = min(_PAGES_AT_ONCE, end_page - first)
                entries = np.frombuffer(os.pread(pages.fileno(), 8 * count, 8 * first), np.uint64)
                copied = (entries & (_EXCLUSIVE | _SWAPPED) != 0) & (entries & _OF_A_FILE == 0)
                for page in (first + copied.nonzero()[0]).tolist():
                    low, high = max(page * _PAGE, start), min((page + 1) * _PAGE, stop)
                    theirs = os.pread(self._descriptor, high - low, low)
                    if os.pread(own.fileno(), high - low, low) != theirs:
                        return True
        return False
