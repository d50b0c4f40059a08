"""Buffers that are used again, since fresh pages cost more than the copy into them."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
import threading

import numpy as np
from numpy.typing import DTypeLike

from .arrays import Array, compact_rows, is_broadcast

_SMALL = 1 << 16
_LEAST_SPARSE = 1 << 20
_MOST_BUFFERS = 24
_ALIGNMENT = 64


class _Pool(threading.local):
    def __init__(self) -> None:
        self.buffers: list[tuple[Array, int]] = []


_pool = _Pool()


def _references(entry: tuple[Array, int]) -> int:
    return sys.getrefcount(entry[0])


_UNUSED = _references((np.empty(0), 0))


def scratch(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """``np.empty`` from a pool of warm buffers.

    A buffer is handed out again only when no view of it is left, so the array is safe to keep.

    Examples
    --------
    >>> tm.scratch((2, 3), np.float32).shape
    (2, 3)
    """
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL or dtype.hasobject:
        return np.empty(shape, dtype)
    buffers, count = _pool.buffers, sys.getrefcount  # `_references`, without a Python call.
    # The buffer that was used last comes first, as it is the likeliest to be in the CPU's cache.
    for entry in reversed(buffers):
        if size <= len(entry[0]) - _ALIGNMENT <= 4 * size and count(entry[0]) == _UNUSED:
            break
    else:
        # Unused buffers of nearly this size are what a growing request leaves behind.
        buffers[:] = [
            old
            for old in buffers[-_MOST_BUFFERS:]
            if not (size // 2 <= len(old[0]) < size + _ALIGNMENT and _references(old) == _UNUSED)
        ]
        fresh = np.empty(size + _ALIGNMENT, np.uint8)
        entry = (fresh, -fresh.ctypes.data % _ALIGNMENT)
        buffers.append(entry)
    return np.ndarray(shape, dtype, entry[0], entry[1])


def private_copy(value: object) -> object:
    """A copy of an array, list or dict for a user's function to change. Others pass as they are."""
    if type(value) is np.ndarray:
        if value.nbytes >= _LEAST_SPARSE and is_broadcast(value):
            return _sparse_copy(value)
        copy = scratch(value.shape, value.dtype)
        copy[...] = value
        return copy
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) is list:
        return [private_copy(item) for item in value]
    if type(value) is dict:
        return {key: private_copy(item) for key, item in value.items()}
    return value


def _sparse_copy(flags: Array) -> Array:
    """A copy of broadcast flags. Its zeros take neither time nor memory until they are changed."""
    pages = mmap.mmap(-1, flags.nbytes, mmap.MAP_PRIVATE)
    # Huge pages are quicker to read, but one flag would make all of such a page real.
    with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
        pages.madvise(mmap.MADV_NOHUGEPAGE if compact_rows(flags).any() else mmap.MADV_HUGEPAGE)
    copy: Array = np.ndarray(flags.shape, flags.dtype, pages)
    # Each flag stands for the axes after the last one along which the flags vary.
    outer = 1 + max(axis for axis, stride in enumerate(flags.strides) if stride or not axis)
    values = flags[(slice(None),) * outer + (slice(1),) * (flags.ndim - outer)]
    places = values.nonzero()[:outer]
    copy[places] = values[places]
    return copy


def release_buffers() -> None:
    """Give this thread's buffers back to the system."""
    _pool.buffers.clear()
