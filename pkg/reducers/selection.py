"""Exact order statistics of many pixels at once.

Values become unsigned keys in the same order. For a strip of pixels, the key of a given rank is
then built bit by bit, from counts of the keys below a trial. That has no branch that depends on a
value, so it runs on vectors of pixels. Only the bits in which a strip's values differ are tried.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..functors.runtime.arrays import Array
from ..functors.runtime.buffers import scratch
from ..functors.runtime.jit import jit

_AT_ONCE = 8  # Rows for each pass over the counters.
# A strip stays in the second-level cache, and is wide enough to read its rows in long pieces.
_STRIP_BYTES = 256 << 10
_NARROWEST, _WIDEST = 64, 1024


@jit
def _gather(
    rows: Any, mask: Any, members: Any, start: int, code: Any, keys: Any, work: Any
) -> None:
    """Fill a strip with keys, and `work` with each pixel's count, least key and largest key.

    What is masked, and the rows that pad the strip, get the largest key that there is.
    """
    sign, plus, minus, infinite, top = code[0], code[1], code[2], code[3], code[4]
    key_type, raw_type = keys.dtype.type, rows.dtype.type
    count, least, most = work[0], work[1], work[2]
    count[:], least[:], most[:] = 0, top, 0
    keys[len(members) :] = top
    for i in range(len(members)):
        row, out = rows[members[i], start : start + keys.shape[1]], keys[i]
        if len(mask) == 0 and plus == minus:
            for p in range(len(row)):
                key = key_type(row[p] ^ plus)
                out[p] = key
                least[p] = min(least[p], key)
                most[p] = max(most[p], key)
            continue
        if len(mask):
            hidden = mask[members[i], start : start + keys.shape[1]]
            for p in range(len(row)):
                out[p] = hidden[p]
        else:
            for p in range(len(row)):
                out[p] = raw_type(row[p] & ~sign) > infinite
        for p in range(len(row)):
            absent = out[p] != 0
            key = key_type(row[p] ^ (minus if row[p] >= sign else plus))
            out[p] = top if absent else key
            count[p] += absent
            least[p] = min(least[p], top if absent else key)
            most[p] = max(most[p], key_type(0) if absent else key)
    for p in range(len(count)):
        count[p] = len(members) - count[p]


@jit
def _count_below(keys: Any, trial: Any, below: Any) -> None:
    below[:] = 0
    for i in range(0, len(keys), _AT_ONCE):
        a, b, c, d = keys[i], keys[i + 1], keys[i + 2], keys[i + 3]
        e, f, g, h = keys[i + 4], keys[i + 5], keys[i + 6], keys[i + 7]
        for p in range(len(below)):
            t = trial[p]
            first = (a[p] < t) + (b[p] < t) + (c[p] < t) + (d[p] < t)
            below[p] += first + (e[p] < t) + (f[p] < t) + (g[p] < t) + (h[p] < t)


@jit
def _least_from(keys: Any, floor: Any, top: Any, found: Any) -> None:
    """The least key that is not below `floor`. Subtracting wraps the others round to the top."""
    key_type = keys.dtype.type
    found[:] = top
    for i in range(0, len(keys), 4):
        a, b, c, d = keys[i], keys[i + 1], keys[i + 2], keys[i + 3]
        for p in range(len(found)):
            t = floor[p]
            first = min(key_type(a[p] - t), key_type(b[p] - t))
            found[p] = min(found[p], first, key_type(c[p] - t), key_type(d[p] - t))
    for p in range(len(found)):
        found[p] += floor[p]


@jit
def _select(keys: Any, q: float, top: Any, work: Any) -> None:
    """Put the keys on either side of a quantile in ``work[3]`` and ``work[4]``."""
    key_type = keys.dtype.type
    count, least, most, low, high = work[0], work[1], work[2], work[3], work[4]
    rank, floor, trial, below, passed = work[5], work[6], work[7], work[8], work[9]
    span = key_type(0)
    for p in range(len(count)):
        rank[p] = max(np.float64(count[p]) - 1, 0.0) * q
    for p in range(len(count)):
        floor[p], passed[p] = least[p], 0
        span = max(span, key_type(max(most[p], least[p]) - least[p]))
    bit = key_type(1)
    while bit <= key_type(span >> key_type(1)):
        bit = key_type(bit + bit)
    unsettled = True
    while bit and unsettled:
        for p in range(len(count)):
            trial[p] = floor[p] + min(bit, key_type(top - floor[p]))
        _count_below(keys, trial, below)
        unsettled = False
        for p in range(len(count)):
            fits = below[p] <= rank[p]
            floor[p] = trial[p] if fits else floor[p]
            passed[p] = below[p] if fits else passed[p]
            # With just `rank` keys below the floor, the next one up is the answer.
            unsettled |= passed[p] != rank[p]
        bit = key_type(bit >> key_type(1))
    if bit:
        _least_from(keys, floor, top, low)
    else:  # With all its bits tried, the floor is that key.
        for p in range(len(count)):
            low[p] = floor[p]
    for p in range(len(count)):
        trial[p] = low[p] + key_type(low[p] < top)
    _count_below(keys, trial, below)
    _least_from(keys, trial, top, high)
    for p in range(len(count)):
        tied = (below[p] > key_type(rank[p] + key_type(1))) | (low[p] >= most[p])
        high[p] = low[p] if tied else high[p]


@jit
def _neighbours(
    rows: Any, mask: Any, order: Any, ends: Any, qs: Any, code: Any, strip: Any, work: Any, out: Any
) -> None:
    sign, plus, minus, top = code[0], code[1], code[2], code[4]
    counts, pairs = out
    width, pixels = work.shape[1], rows.shape[1]
    for g in range(len(ends) - 1):
        members = order[ends[g] : ends[g + 1]]
        keys = strip[: -(-len(members) // _AT_ONCE) * _AT_ONCE]
        for place in range(0, pixels, width):
            start = min(place, pixels - width)  # The last strip overlaps the one before it.
            _gather(rows, mask, members, start, code, keys, work)
            count, own = counts[g, start : start + width], work[0]
            for p in range(width):
                count[p] = own[p]
            for j in range(len(qs)):
                _select(keys, qs[j], top, work)
                for side in range(2):
                    found, raw = work[3 + side], pairs[side, g, j, start : start + width]
                    for p in range(width):
                        raw[p] = found[p] ^ (plus if found[p] >= sign else minus)


def neighbours(
    rows: Array, mask: Array | None, group: Array, groups: int, qs: Array
) -> tuple[Array, Array, Array]:
    """Each group's and pixel's count, and its sorted values at ``floor((count - 1) * q)`` and next.

    `rows` and `mask` are flat and contiguous. The values have the axes (group, q, pixel), and mean
    nothing where the count is 0. The last value is its own successor.
    """
    sizes = np.bincount(group, minlength=groups)
    longest = -(-int(sizes.max(initial=0)) // _AT_ONCE) * _AT_ONCE
    raw = np.dtype(f"u{rows.itemsize}")
    # Keys and counters share one type, so that a vector holds as many of each.
    key = np.result_type(raw, np.uint16, np.min_scalar_type(longest))
    pixels = rows.shape[1]
    width = _STRIP_BYTES // max(longest * key.itemsize, 1) // _NARROWEST * _NARROWEST
    width = min(max(width, _NARROWEST), _WIDEST, pixels)
    counts = scratch((groups, pixels), key)
    pairs = scratch((2, groups, len(qs), pixels), raw)
    if pixels:
        _neighbours(
            rows.view(raw),
            np.empty((0, 0), np.uint8) if mask is None else mask.view(np.uint8),
            np.argsort(group, kind="stable"),
            np.append(0, sizes.cumsum()),
            qs,
            _code(rows.dtype, key),
            _aligned((longest, width), key),
            _aligned((10, width), key),
            (counts, pairs),
        )
    return counts, pairs[0].view(rows.dtype), pairs[1].view(rows.dtype)


def _code(dtype: np.dtype[Any], key: np.dtype[Any]) -> Array:
    """The sign bit, what flips a value without it and with it, infinity's bits, the top key."""
    sign = 1 << (8 * dtype.itemsize - 1)
    flips = {"i": (sign, sign), "f": (sign, 2 * sign - 1)}.get(dtype.kind, (0, 0))
    infinite = np.array(np.inf, dtype).view(f"u{dtype.itemsize}") if dtype.kind == "f" else sign
    return np.array([sign, *flips, int(infinite), np.iinfo(key).max], key)


def _aligned(shape: tuple[int, int], dtype: np.dtype[Any]) -> Array:
    """An array whose vectors do not straddle cache lines."""
    buffer = np.empty(shape[0] * shape[1] * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % 64)
