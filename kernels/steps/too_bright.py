"""Pixels whose light drove them into a gain stage without constants.

They have no value, so they are NaN. But unlike bad pixels they are known to be lit. So theirs is a
NaN with its own bits, which arithmetic, copies and files all keep.
"""

from __future__ import annotations

import numpy as np

from ..pixels import Array

_BITS = np.uint32(0x7FC00001)


def mark(values: Array, where: Array) -> None:
    """Mark some of these float32 values."""
    values.view(np.uint32)[where] = _BITS


def count(rows: Array, flags: Array, bad_bits: np.uint32) -> Array:
    """The marked pixels in each row, but for those that `flags` call bad."""
    if rows.dtype != np.float32:
        return np.zeros(len(rows), np.int64)
    marked = rows.view(np.uint32) == _BITS
    if len(flags):
        marked &= (flags & bad_bits) == 0
    return np.array([np.count_nonzero(row) for row in marked], np.int64)
