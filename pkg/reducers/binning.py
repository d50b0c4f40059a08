"""Finding the bins of values, and counting them.

Values are first given a place: 0 below the bins, 1 to n within them, and n + 1 above them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..functors.runtime.arrays import Array, is_masked
from ..functors.runtime.buffers import scratch
from ..functors.runtime.jit import jit
from ..functors.steps.step import Step
from .numeric import flat, loop_rows

_STRIP = 512


@jit
def _place_even(values: Array, edges: Array, grid: Array, places: Array) -> None:
    """Arithmetic finds the places. A strip with a value too near an edge is checked against them.

    `grid` has numbers in the type of the arithmetic; see `_even_grid`.
    """
    first, scale, doubt, half, one, highest = grid[0], grid[1], grid[2], grid[3], grid[4], grid[5]
    for start in range(0, len(values), _STRIP):
        stop, doubtful = min(start + _STRIP, len(values)), np.int32(0)
        # Slices would be counted references, which stall the loop. Unsigned places need no test.
        for p in range(np.uint64(start), np.uint64(stop)):
            place = (grid.dtype.type(values[p]) - first) * scale + one
            place = place if place > half else half
            place = place if place < highest else highest
            whole = np.int32(place)
            places[p] = whole
            from_centre = abs(place - grid.dtype.type(whole) - half)
            doubtful = np.int32(doubtful + (from_centre >= doubt))
        if doubtful:
            _place_by_edges(values[start:stop], edges, places[start:stop])


@jit
def _place_by_edges(values: Array, edges: Array, places: Array) -> None:
    """Arithmetic finds the nearest edge, and comparing with that edge makes the place exact."""
    first, last = edges[0], np.float64(len(edges) - 1)
    scale = last / (edges[-1] - first)
    for p in range(len(values)):
        near = (np.float64(values[p]) - first) * scale + 0.5
        near = near if near > 0 else 0.0
        places[p] = np.int32(near if near < last else last)
    for p in range(len(values)):
        places[p] += np.float64(values[p]) >= edges[places[p]]


def _even_grid(edges: Array, dtype: np.dtype[Any]) -> Array:
    """The numbers for `_place_even`, in the narrowest floats that hold the values.

    The third is how far from its bin's centre a value must be for rounding to matter.
    """
    real, bins = np.promote_types(dtype, np.float32), len(edges) - 1
    with np.errstate(all="ignore"):
        first, scale = np.array([edges[0], bins / (edges[-1] - edges[0])]).astype(real)
        off = np.abs((edges - first) * scale - np.arange(bins + 1)).max()
    doubt = 0.5 - off - 4 * (bins + 2) * float(np.finfo(real).eps)
    return np.array([first, scale, doubt if doubt > 0 else -1, 0.5, 1, bins + 1.5], real)


@jit
def _place_any(values: Array, edges: Array, places: Array) -> None:
    """A binary search without branches, which the processor could not predict."""
    for p in range(len(values)):
        x, low, size = values[p], 0, len(edges) - 1
        while size > 1:
            half = size // 2
            low += half * (edges[low + half] <= x)
            size -= half
        places[p] = low + 1 if edges[0] <= x <= edges[-1] else 0


@jit
def _place_of(code: int, table: Array | None) -> int:
    """Without a table, the codes are the places."""
    if table is None:
        return code
    return table[code]  # type: ignore[no-any-return]


@jit
def tally(counts: Array, codes: Array, table: Array | None, group: Array, weights: Array) -> None:
    bins, pixels = counts.shape[1], codes.shape[1]
    # Neighbours tend to fall in one bin, so they count in separate copies and need not wait.
    copies = np.empty((4, bins + 2 if pixels >= 4 * bins else 0), np.int64)
    a, b, c, d = copies[0], copies[1], copies[2], copies[3]
    for i in range(len(codes)):
        out, row, weight = counts[group[i]], codes[i], weights[i]
        if len(a):
            copies[:] = 0
            for p in range(pixels // 4):
                a[_place_of(row[4 * p], table)] += 1
                b[_place_of(row[4 * p + 1], table)] += 1
                c[_place_of(row[4 * p + 2], table)] += 1
                d[_place_of(row[4 * p + 3], table)] += 1
            for j in range(bins):
                out[j] += weight * (a[j + 1] + b[j + 1] + c[j + 1] + d[j + 1])
            row = row[pixels // 4 * 4 :]
        for p in range(len(row)):
            at = np.int64(_place_of(row[p], table)) - 1
            if 0 <= at < bins:
                out[at] += weight


@jit
def tally_pixels(
    counts: Array, codes: Array, table: Array | None, group: Array, weights: Array
) -> None:
    """A strip at a time, so that the rows of a batch find its counters in the cache."""
    bins = counts.shape[1]
    for start in range(0, codes.shape[1], _STRIP):
        for i in range(len(codes)):
            out, row, weight = counts[group[i]], codes[i, start : start + _STRIP], weights[i]
            for p in range(len(row)):
                j = np.int64(_place_of(row[p], table)) - 1
                if 0 <= j < bins:
                    out[j, start + p] += weight


class Placer:
    """Finds the places of values of one type."""

    def __init__(self, edges: Array, dtype: np.dtype[Any]) -> None:
        common = np.result_type(edges, dtype)
        exact = common.kind != "f" and dtype.itemsize == 8  # Floats would round these.
        self._edges = edges = edges.astype(common if exact else np.float64)
        with np.errstate(all="ignore"):
            scale = (len(edges) - 1) / (edges[-1] - edges[0])
            off = np.abs((edges - edges[0]) * scale - np.arange(len(edges)))
        # Edges within a quarter of a bin of an even grid can be found by arithmetic.
        self._even = not exact and bool((off < 0.25).all())
        if self._even:
            edges[-1] = np.nextafter(edges[-1], np.inf)  # The last bin includes its right edge.
            self._grid = _even_grid(edges, dtype)
        self._dtype = np.uint16 if len(edges) < 2**16 else np.uint32
        # Integers of 16 bits or fewer look their places up, in a table of all their values.
        self._table = None
        if dtype.kind != "f" and dtype.itemsize <= 2:
            every = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
            places = np.searchsorted(edges, every, "right")
            if not self._even:
                places[every == edges[-1]] -= 1
            self._table = places.astype(self._dtype)

    def codes(self, rows: Array, mask: Array | None) -> tuple[Array, Array | None]:
        """Unsigned codes for flat rows, and the table for `_place_of`."""
        if self._table is not None:
            codes = rows.view(f"u{rows.itemsize}")
            if mask is None:
                return codes, self._table
            places = self._table[codes]
        else:
            places = scratch(rows.shape, self._dtype)
            if self._even:
                _place_even(rows.reshape(-1), self._edges, self._grid, places.reshape(-1))
            else:
                _place_any(rows.reshape(-1), self._edges, places.reshape(-1))
        if mask is not None:
            places *= ~flat(mask)
        return places, None


class CountInBins(Step):
    """The histogram of each frame. It takes a module at a time, while that is in the cache."""

    acts_on, adds_up = "module", True

    def __init__(self, edges: Array, dtype: np.dtype[Any]) -> None:
        self._bins = len(edges) - 1
        self._placer = Placer(edges, loop_rows(np.empty(0, dtype)).dtype)

    def __call__(self, data: Array) -> Array:
        mask = np.ma.getmaskarray(data) if is_masked(data) else None
        codes, table = self._placer.codes(loop_rows(np.asarray(data)), mask)
        counts = np.zeros((len(data), self._bins), np.int64)
        tally(counts, codes, table, np.arange(len(data)), np.ones(len(data), np.int64))
        return counts
