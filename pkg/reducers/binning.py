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

_STRIP = 256
_PIXEL_STRIP = 512
# In shorter rows, clearing copies of the bins takes longer than they save.
_VALUES_FOR_EACH_BIN = 4


@jit
def _guess_places(values: Array, start: int, grid: Array, places: Array, first_place: int) -> bool:
    """Put the places of a strip of values at `first_place`, and tell whether all are certain.

    Arithmetic finds them, with the numbers in `grid`; see `_even_grid`. It cannot be trusted with a
    value too near an edge.
    """
    first, scale, doubt, half, one, highest = grid[0], grid[1], grid[2], grid[3], grid[4], grid[5]
    count, doubtful = min(_STRIP, len(values) - start), np.int32(0)
    # Slices would be counted references, which stall the loop. Unsigned places need no test.
    source, target = np.uint64(start), np.uint64(first_place)
    for p in range(np.uint64(count)):
        place = (grid.dtype.type(values[source + p]) - first) * scale + one
        place = place if place > half else half
        place = place if place < highest else highest
        whole = np.int32(place)
        places[target + p] = whole
        from_centre = abs(place - grid.dtype.type(whole) - half)
        doubtful = np.int32(doubtful + (from_centre >= doubt))
    return not doubtful


@jit
def _place_even(values: Array, edges: Array, grid: Array, places: Array) -> None:
    for start in range(0, len(values), _STRIP):
        if not _guess_places(values, start, grid, places, start):
            _place_by_edges(values[start : start + _STRIP], edges, places[start:])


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
def _count_in_copies(copies: Array, codes: Array, count: int, table: Array | None) -> None:
    """Neighbours tend to fall in one bin, so they count in separate copies and need not wait."""
    for four in range(count // 4):
        for copy in range(4):
            copies[copy, _place_of(codes[np.uint64(4 * four + copy)], table)] += 1
    for p in range(count // 4 * 4, count):
        copies[0, _place_of(codes[p], table)] += 1


@jit
def _empty_copies(copies: Array, weight: Any, out: Array) -> None:
    for j in range(len(out)):
        at = j + 1
        out[j] += weight * (copies[0, at] + copies[1, at] + copies[2, at] + copies[3, at])
    copies[:] = 0


@jit
def _tally(counts: Array, codes: Array, table: Array | None, group: Array, weights: Array) -> None:
    bins, pixels = counts.shape[1], codes.shape[1]
    is_long = pixels >= _VALUES_FOR_EACH_BIN * bins
    copies = np.zeros((4, bins + 2 if is_long else 0), np.uint32)
    for i in range(len(codes)):
        out, row, weight = counts[group[i]], codes[i], weights[i]
        if is_long:
            _count_in_copies(copies, row, pixels, table)
            _empty_copies(copies, weight, out)
            continue
        for p in range(pixels):
            at = np.int64(_place_of(row[p], table)) - 1
            if 0 <= at < bins:
                out[at] += weight


@jit
def _tally_even(
    counts: Array, rows: Array, edges: Array, grid: Array, group: Array, weights: Array
) -> None:
    """Each strip's places are counted at once, while the next strip's values are fetched."""
    copies, places = np.zeros((4, counts.shape[1] + 2), np.uint32), np.empty(_STRIP, np.uint32)
    for i in range(len(rows)):
        row = rows[i]
        for start in range(0, len(row), _STRIP):
            if not _guess_places(row, start, grid, places, 0):
                _place_by_edges(row[start : start + _STRIP], edges, places)
            _count_in_copies(copies, places, min(_STRIP, len(row) - start), None)
        _empty_copies(copies, weights[i], counts[group[i]])


@jit
def tally_pixels(
    counts: Array, codes: Array, table: Array | None, group: Array, weights: Array
) -> None:
    """A strip at a time, so that the rows of a batch find its counters in the cache."""
    bins = counts.shape[1]
    for start in range(0, codes.shape[1], _PIXEL_STRIP):
        for i in range(len(codes)):
            out, row, weight = counts[group[i]], codes[i, start : start + _PIXEL_STRIP], weights[i]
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

    def tally(
        self, counts: Array, rows: Array, mask: Array | None, group: Array, weights: Array
    ) -> None:
        """Add each flat row's histogram, times its weight, to the `counts` of its group."""
        is_long = rows.shape[1] >= _VALUES_FOR_EACH_BIN * counts.shape[1]
        if self._even and self._table is None and mask is None and is_long:
            _tally_even(counts, rows, self._edges, self._grid, group, weights)
        else:
            _tally(counts, *self.codes(rows, mask), group, weights)


class CountInBins(Step):
    """The histogram of each frame. It takes a module at a time, while that is in the cache."""

    acts_on, adds_up = "module", True

    def __init__(self, edges: Array, dtype: np.dtype[Any]) -> None:
        self._bins = len(edges) - 1
        self._placer = Placer(edges, loop_rows(np.empty(0, dtype)).dtype)

    def __call__(self, data: Array) -> Array:
        mask = np.ma.getmaskarray(data) if is_masked(data) else None
        rows, counts = loop_rows(np.asarray(data)), np.zeros((len(data), self._bins), np.int64)
        self._placer.tally(counts, rows, mask, np.arange(len(rows)), np.ones(len(rows), np.int64))
        return counts
