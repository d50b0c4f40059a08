"""Columns that choose or reorder the trains or rows of another."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..runtime.arrays import Array, occurrences, starts
from .column import Column, Gap, Selection, Values, shared
from .field import Region
from .program import Buffer, Program

_MIX = np.uint64(1_000_003)


class Reindex:
    """A change of trains or rows. Columns that share one also share what they read through it."""

    def counts(self, column: Column) -> Array | None:
        """The column's counts after the change."""
        raise NotImplementedError

    def translate(self, selection: Selection) -> tuple[Selection, Array | None]:
        """The request to the input, and the entry that each of its entries serves.

        None stands for one to one.
        """
        raise NotImplementedError

    def cost(self, cost: Array) -> Array:
        """The bytes for each train after the change."""
        return cost

    def source_rows(self, index: Array, row: Array) -> tuple[Array, Array]:
        """Where these rows are in the input."""
        return index, row

    def apply(self, column: Column) -> Column:
        return Reindexed(column, self)


class Reindexed(Column):
    def __init__(self, column: Column, change: Reindex, *inputs: Column) -> None:
        super().__init__(column.field, change.counts(column), [column, *inputs])
        self.change = change
        self.zero_part = column.zero_part
        if column.sweep is not None and self.counts is not None:
            self.sweep = change.apply(column.sweep)

    def _translate(self, selection: Selection) -> tuple[Selection, Array | None]:
        inner, served = selection.once(self.change, self.change.translate)
        return inner, served

    def read(self, selection: Selection) -> Values:
        inner, served = self._translate(selection)
        array, counts = inner.get(self.inputs[0])
        if served is not None:
            counts = np.bincount(served, counts, len(selection)).astype(np.int64)
        return Values(array, counts)

    def items(self, selection: Selection) -> list[Any]:
        inner, served = self._translate(selection)
        if inner.row is not None:
            return super().items(selection)
        found = self.inputs[0].items(inner)
        if served is None:
            return found
        items: list[Any] = [Gap.MISSING] * len(selection)
        for entry, item in zip(served.tolist(), found, strict=True):
            items[entry] = item
        return items

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        inner, _ = self._translate(selection)
        if len(inner) != len(selection):
            return super()._emit(program, selection)
        return self.inputs[0].buffer_in(program, inner)  # The same rows, so this needs no op.

    def narrow(self, region: Region) -> Column:
        column = self.inputs[0]
        narrow = shared((column, region), functools.partial(column.narrow, region))
        return type(self)(narrow, self.change, *self.inputs[1:])

    def numbers(self, index: Array, row: Array) -> Array:
        return self.inputs[0].numbers(*self.change.source_rows(index, row))

    def most_rows(self) -> Array | None:
        if self.counts is not None:
            return self.counts
        most = self.inputs[0].most_rows()
        return None if most is None else self.change.cost(most)

    def cuts(self) -> Array | None:
        return None if isinstance(self.change, Take) else super().cuts()

    def reads(self) -> dict[object, Array]:
        return {(key, self.change): self.change.cost(cost) for key, cost in super().reads().items()}

    def advise(self, selection: Selection) -> None:
        self.inputs[0].advise(self._translate(selection)[0])


class Take(Reindex):
    """Train ``i`` is the input's train ``positions[i]``, or has no data where that is -1."""

    def __init__(self, positions: Array) -> None:
        self.positions = positions
        self._holes = bool((positions < 0).any())
        there = positions[positions >= 0]
        repeats = len(there) and np.bincount(there).max() > 1
        self._again = occurrences(positions).astype(np.uint64) if repeats else None

    def counts(self, column: Column) -> Array | None:
        return None if column.counts is None else self.cost(column.counts)

    def translate(self, selection: Selection) -> tuple[Selection, Array | None]:
        index = self.positions[selection.index]
        served = (index >= 0).nonzero()[0] if self._holes else None
        entries = slice(None) if served is None else served
        row = None if selection.row is None else selection.row[entries]
        inner = selection.inner(entries, index[entries], row)
        if self._again is not None:
            again = self._again[selection.index[entries]]
            inner.repeat = again if inner.repeat is None else inner.repeat * _MIX + again
        return inner, served

    def cost(self, cost: Array) -> Array:
        result: Array = np.append(cost, 0)[self.positions]
        return result

    def source_rows(self, index: Array, row: Array) -> tuple[Array, Array]:
        return self.positions[index], row

    def apply(self, column: Column) -> Column:
        return column.take(self.positions) or Reindexed(column, self)


class Pick(Reindex):
    """Train ``i`` keeps ``kept[i]`` of its ``had[i]`` rows, whose places are listed in `rows`."""

    def __init__(self, had: Array, kept: Array, rows: Array) -> None:
        self.had = had
        self.kept = kept
        self.rows = rows
        self._first = starts(kept)

    def counts(self, column: Column) -> Array:
        assert column.counts is not None
        return np.where(column.counts > 0, self.kept, 0)

    def translate(self, selection: Selection) -> tuple[Selection, Array | None]:
        kept = self.kept[selection.index]
        if selection.row is None:
            served = np.arange(len(kept)).repeat(kept)
            row = np.arange(len(served)) - starts(kept)[served]
        else:
            served = (selection.row < kept).nonzero()[0]
            row = selection.row[served]
        return selection.inner(served, *self.source_rows(selection.index[served], row)), served

    def cost(self, cost: Array) -> Array:
        result: Array = cost // np.maximum(self.had, 1) * self.kept
        return result

    def source_rows(self, index: Array, row: Array) -> tuple[Array, Array]:
        return index, self.rows[self._first[index] + row]


class Drop(Reindex):
    """Trains lose their data where a computed column of flags is true."""

    def __init__(self, gate: Column) -> None:
        self.dropped = gate

    def counts(self, column: Column) -> None:
        return None

    def translate(self, selection: Selection) -> tuple[Selection, Array | None]:
        served = (~flags(self.dropped, selection)).nonzero()[0]
        return selection.subset(served), served

    def apply(self, column: Column) -> Column:
        return _Gated(column, self, self.dropped)


class _Gated(Reindexed):
    change: Drop

    def _translate(self, selection: Selection) -> tuple[Selection, Array | None]:
        if flags(self.change.dropped, selection).any():
            return super()._translate(selection)
        return selection, None  # What the step has read already is used again.

    def reads(self) -> dict[object, Array]:
        return Column.reads(self)

    def advise(self, selection: Selection) -> None:
        Column.advise(self, selection)


def flags(gate: Column, selection: Selection) -> Array:
    """A column of flags, one for each selected train, and false where it has none."""
    array, counts = selection.get(gate)
    if len(array) == len(counts):
        return array
    result = np.zeros(len(counts), bool)
    result[counts > 0] = array
    return result
