"""Finding the few flagged pixels of a block, faster than ``np.flatnonzero`` does."""

from __future__ import annotations

import numpy as np

import trainmap as tm

from ..pixels import Array

_STRIP = 1024  # In words of 8 flags.


@tm.jit
def flagged_places(flags: Array) -> Array:
    """The places of the true values in a flat, contiguous array of bools."""
    marks = flags.view(np.uint8)
    words = marks[: len(marks) // 8 * 8].view(np.uint64)
    count = np.int64(0)
    for word in words:
        count += np.int64((word * np.uint64(0x0101010101010101)) >> np.uint64(56))
    places = np.empty(count + 8, np.int64)

    # Every place is written, and kept only if it counts. A branch would often be mispredicted.
    marked, found = np.empty(_STRIP + 1, np.uint64), np.uint64(0)
    for start in range(0, len(words), _STRIP):
        kept = np.uint64(0)
        for at in range(np.uint64(start), np.uint64(min(start + _STRIP, len(words)))):
            marked[kept] = at
            kept += np.uint64(words[at] != 0)
        for at in marked[:kept]:
            for byte in range(8):
                place = at * np.uint64(8) + np.uint64(byte)
                places[found] = place
                found += np.uint64(marks[place])
    for last in range(8 * len(words), len(marks)):
        places[found] = last
        found += np.uint64(marks[last])
    return places[:found]
