"""Reading the stored labels of all rows ahead of the work, in little memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from ..functors.columns.bundle import cut, train_bytes
from ..functors.columns.column import Column, Selection, Values, walk
from ..functors.columns.stored import array_column
from ..functors.errors import DataError
from ..functors.runtime.arrays import Array, concatenate, expand, starts, unknown
from ..functors.runtime.machine import format_bytes
from .inputs import is_true

OnBad = Callable[[int, DataError], None]
# Gives, a part of the rows at a time, their values and which of those are known.
Parts = Callable[[], Iterator[tuple[Array, Array]]]

# Rows are worked on this many at a time, so that no index of 64 bits is held for all of them.
PART_ROWS = 1 << 18


class Labeller:
    """Reads the labels that no step computes, once each.

    `on_bad` hears of unreadable trains. `held` counts the bytes that stay in memory, which must
    not exceed `memory`.
    """

    def __init__(self, trains: int, on_bad: OnBad, memory: float = np.inf) -> None:
        self.held = 0
        self._trains = trains
        self._on_bad = on_bad
        self._memory = memory
        self._loaded: dict[Column, Column] = {}
        self._codes: dict[tuple[Column, bytes], tuple[Array, Array]] = {}

    def load(self, column: Column) -> Column:
        """The same column, in memory."""
        if column not in self._loaded:
            rows = self._trains if column.counts is None else int(column.counts.sum())
            size = rows * column.field.nbytes
            self._check(2 * size, rows)  # The parts, and the array that joins them.
            for part in walk([column]):
                part.prepare()
            index = np.arange(self._trains)
            costs = train_bytes([column], self._trains)
            blocks = cut(costs, PART_ROWS * column.field.nbytes)
            parts = [part for block in blocks for part in self._read(column, index[block])]
            array = concatenate([np.empty(0, column.field.dtype), *(part.array for part in parts)])
            counts = np.concatenate([np.empty(0, np.int64), *(part.counts for part in parts)])
            self._loaded[column] = loaded = array_column(array, counts, column.field)
            self._loaded[loaded] = loaded
            self.held += size
        return self._loaded[column]

    def _read(self, column: Column, index: Array) -> list[Values]:
        try:
            return [column.read(Selection(index))]
        except DataError as error:
            if len(index) == 1:
                self._on_bad(int(index[0]), error)
                return [Values(np.empty(0, column.field.dtype), np.zeros(1, np.int64))]
        return [part for half in np.array_split(index, 2) for part in self._read(column, half)]

    def _check(self, size: int, rows: int) -> None:
        if self.held + size > self._memory:
            raise MemoryError(
                f"The labels of {rows:,} rows need {format_bytes(self.held + size)}, and memory= "
                f"allows {format_bytes(self._memory)}. Select fewer trains, or raise memory=."
            )

    def levels(self, column: Column) -> Array:
        """A stored column's labels in order."""
        counts = self.load(column).counts
        assert counts is not None
        return _distinct(lambda: self._beside(column, counts), column.field.dtype)

    def code(self, column: Column, counts: Array) -> tuple[Array, Array]:
        """The labels of rows with these `counts` in order, and each row's place among them."""
        key = (self.load(column), counts.tobytes())
        if key not in self._codes:
            parts = functools.partial(self._beside, column, counts)
            self._codes[key] = self._ranked(parts, column.field.dtype, counts)
        return self._codes[key]

    def joint_code(self, one: Array, other: Array, counts: Array) -> tuple[int, Array]:
        """How many pairs of two codes there are, and each row's place among them."""
        width = int(other.max(initial=0)) + 1

        def pairs() -> Iterator[tuple[Array, Array]]:
            for start in range(0, len(one), PART_ROWS):
                first, second = one[start : start + PART_ROWS], other[start : start + PART_ROWS]
                yield first.astype(np.int64) * width + second, (first >= 0) & (second >= 0)

        levels, code = self._ranked(pairs, np.dtype(np.int64), counts)
        return len(levels), code

    def not_excluded(self, where: Column, counts: Array) -> Array:
        """For each row, whether a stored flag is true or absent. Absent ones are reported."""
        self._hold(int(counts.sum()), counts)
        parts = [is_true(flags) | ~known for flags, known in self._beside(where, counts)]
        return np.concatenate([np.empty(0, bool), *parts])

    def _hold(self, size: int, counts: Array) -> None:
        self._check(size, int(counts.sum()))
        self.held += size

    def _ranked(self, parts: Parts, dtype: np.dtype, counts: Array) -> tuple[Array, Array]:
        """The distinct values, and each row's place among them, or -1, in the smallest type."""
        levels = _distinct(parts, dtype)
        smallest = np.min_scalar_type(-len(levels) - 2)
        self._hold(int(counts.sum()) * smallest.itemsize, counts)
        code = np.full(int(counts.sum()), -1, smallest)
        start = 0
        for values, known in parts():
            code[start : start + len(known)][known] = levels.searchsorted(np.asarray(values)[known])
            start += len(known)
        return levels, code

    def _beside(self, column: Column, counts: Array) -> Iterator[tuple[Array, Array]]:
        """The column's value for each row with these `counts`, and whether there is one."""
        loaded = self.load(column)
        for block in cut(counts, PART_ROWS):
            values, have = loaded.read(Selection(np.arange(self._trains)[block]))
            lacking = unknown(values)
            known = np.ones(len(values), bool) if lacking is None else ~lacking
            if np.array_equal(have, counts[block]):
                yield values, known
                continue
            train, row = expand(counts[block])
            there = have[train] > 0
            if not there.any():
                yield np.zeros(len(train), values.dtype), there
                continue
            at = np.where(there, starts(have)[train] + row * column.field.framed, 0)
            yield values[at], known[at] & there


def _distinct(parts: Parts, dtype: np.dtype) -> Array:
    found = [np.unique(np.asarray(values)[known]) for values, known in parts()]
    levels: Array = np.unique(np.concatenate([np.empty(0, dtype), *found]))
    return levels
