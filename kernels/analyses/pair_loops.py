"""The sums of `xpcs` over lists of pixels. It imports numba, so it is imported on first use."""

from __future__ import annotations

import numpy as np

import trainmap as tm

from ..pixels import Array
from ..steps.sparse_loops import lowest_bit

_TOTAL, _BAD, _SQUARES = range(3)  # The kinds of sums over a frame.
_STRIP = 64  # In words of 64 pixels. What the frames list of so many stays in the CPU's cache.
_ONE = np.uint64(1)


@tm.jit
def add_pairs(
    events: tuple[Array, Array, Array],
    bad: Array,
    ring_of: Array,
    earlier: int,
    first_later: int,
    out: tuple[Array, Array],
) -> None:
    """Add up what pairs of frames list in the same pixels, and what single frames list.

    Each frame from `first_later` on is paired with those before it among the first `earlier`.

    Parameters
    ----------
    events
        Where each frame's events begin, and their rising pixels and their values.
    bad
        The bitmap of the bad pixels. Each is listed too, and counts as 1.
    ring_of
        Each pixel's ring, or -1.
    out
        Sums of (kind, ring, later frame, earlier frame), and of (kind, ring, frame). A pair has the
        products, what the earlier frame has where the later is bad, the reverse, and the pixels
        that are bad in both. A frame has its total, its bad pixels and its squares.
    """
    (bounds, pixels, values), (pairs, singles) = events, out
    cursor = bounds[:-1].copy()
    # For each pixel of a strip, what the frames so far list there is a chain from the `last` back.
    room = len(pixels) + 64 * _STRIP * earlier + 1
    last, previous = np.empty(64 * _STRIP, np.uint32), np.empty(room, np.uint32)
    frame_of, value_of = np.empty(room, np.uint32), np.empty(room, np.float64)

    def add(frame: int, pixel: int, value: float, link: int) -> int:
        ring, place = ring_of[np.uint32(pixel)], np.uint32(pixel) % np.uint32(64 * _STRIP)
        if ring < 0:
            return link
        is_bad = np.isnan(value)
        if is_bad:
            singles[_BAD, np.uint32(ring), frame] += 1.0
        else:
            singles[_TOTAL, np.uint32(ring), frame] += value
            singles[_SQUARES, np.uint32(ring), frame] += value * value
        other = last[place] if frame >= first_later else np.uint32(0)
        while other:
            other_is_bad = np.isnan(value_of[other])
            product = (1.0 if is_bad else value) * (1.0 if other_is_bad else value_of[other])
            kind = int(is_bad) + 2 * int(other_is_bad)
            pairs[kind, np.uint32(ring), frame - first_later, frame_of[other]] += product
            other = previous[other]
        if frame >= earlier:
            return link
        at = np.uint32(link)
        previous[at], frame_of[at], value_of[at] = last[place], frame, value
        last[place] = at
        return link + 1

    for first_word in range(0, bad.shape[1], _STRIP):
        end_word = min(first_word + _STRIP, bad.shape[1])
        last[:] = 0
        link = 1
        for frame in range(len(cursor)):
            at, end = np.uint64(cursor[frame]), np.uint64(bounds[frame + 1])
            while at < end and pixels[at] < 64 * end_word:
                link = add(frame, pixels[at], values[at], link)
                at += _ONE
            cursor[frame] = at
            for word in range(first_word, end_word):
                bits = bad[frame, word]
                while bits:
                    link = add(frame, 64 * word + lowest_bit(bits), np.nan, link)
                    bits &= bits - _ONE


@tm.jit
def usable(bounds: Array, pixels: Array, values: Array, bad: Array) -> bool:
    """Whether each frame's pixels rise, and none of them is bad or has NaN."""
    faults = np.uint64(0)
    for frame in range(len(bad)):
        row, before = bad[frame], np.int32(0)
        for at in range(np.uint64(bounds[frame]), np.uint64(bounds[frame + 1])):
            pixel = np.uint64(pixels[at])
            faults |= (row[pixel >> np.uint64(6)] >> (pixel & np.uint64(63))) & _ONE
            faults |= np.uint64((pixels[at] < before) | np.isnan(values[at]))
            before = pixels[at]
    return not faults


@tm.jit
def count_by_ring(bitmap: Array, ring_of: Array, counts: Array) -> None:
    """Add up the pixels of one row of a bitmap."""
    for word in range(len(bitmap)):
        bits = bitmap[word]
        while bits:
            counts[ring_of[64 * word + lowest_bit(bits)]] += 1
            bits &= bits - _ONE
