"""Columns that give each train other rows of a column: fewer, in another order, or with blanks.

Which rows these are is itself a column, of their positions in the train. Where that is known
ahead of the work, no other rows are read. After a step that may drop trains or make rows, whole
trains are read, and the rows are taken from them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ..columns.column import Column, Selection, Values, shared, walk
from ..columns.field import Field, Region
from ..columns.frames import NUMBERS, Combined
from ..columns.reindex import Drop, Pick, Reindex, Reindexed
from ..columns.stored import array_column
from ..errors import DataError
from ..runtime.arrays import Array, starts
from .stack import gather, ranks


class WhenRead(Column):
    """Rows that a function of the project's own works out from whole trains of its inputs."""

    def __init__(
        self,
        function: Callable[[Selection], Values],
        inputs: Iterable[Column],
        field: Field = NUMBERS,
    ) -> None:
        super().__init__(field, None, inputs)
        self.function = function

    def read(self, selection: Selection) -> Values:
        return self.function(selection)


class Rearranged(Combined):
    """The `rows` of a column, where -1 is a blank. A train that the column lacks gets no rows."""

    def __init__(self, column: Column, rows: Column) -> None:
        super().__init__(column.field, _counts(column.counts, rows.counts), [column, rows])

    def read(self, selection: Selection) -> Values:
        column = self.inputs[0]
        rows, counts = selection.get(self.inputs[1])
        entry = np.arange(len(counts)).repeat(counts)
        if column.counts is None:
            array, had = selection.get(column)
            wanted = np.where(rows < 0, -1, starts(had)[entry] + rows)
        else:
            had = column.counts[selection.index]
            there = (rows >= 0) & (had[entry] > 0)
            served = entry[there]
            array = selection.inner(served, selection.index[served], rows[there]).get(column).array
            wanted = ranks(there)[:-1]
        return Values(gather(array, wanted[had[entry] > 0], None), counts * (had > 0))

    def narrow(self, region: Region) -> Column:
        return Rearranged(narrow_shared(self.inputs[0], region), self.inputs[1])

    def with_inputs(self, inputs: list[Column]) -> Column:
        return Rearranged(*inputs)

    def numbers(self, index: Array, row: Array) -> Array:
        column, rows = self.inputs
        if rows.counts is None:
            return row  # The bundle has noted the places.
        return column.numbers(index, np.maximum(rows.read(Selection(index, row)).array, 0))

    def most_rows(self) -> Array | None:
        column, rows = self.inputs
        return _counts(column.most_rows(), rows.counts)

    def advise(self, selection: Selection) -> None:
        if selection.row is None:  # Single rows have other numbers in the input.
            super().advise(selection)


def narrow_shared(column: Column, region: Region) -> Column:
    """``column.narrow(region)``, which is read once however many columns ask for it."""
    return shared((column, region), functools.partial(column.narrow, region))


def _counts(had: Array | None, kept: Array | None) -> Array | None:
    return None if had is None or kept is None else np.where(had > 0, kept, 0)


class Growing:
    """An int64 array that is built in pieces. Unlike a list of them, it is never held twice."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def add(self, values: Array) -> None:
        self._bytes += values.astype(np.int64, copy=False).tobytes()

    def array(self) -> Array:
        return np.frombuffer(self._bytes, np.int64)


def picked(column: Column, pick: Pick) -> Column:
    """The rows of a column that a `Pick` lists, which may include blanks."""
    if column.counts is not None and pick.rows.min(initial=0) >= 0:
        return pick.apply(column)
    if isinstance(column, Reindexed) and isinstance(column.change, Drop):
        undropped = column.inputs[0]
        # What the step that drops trains has read anyway is not read a second time.
        if undropped not in set(walk([column.change.dropped])):
            return column.change.apply(picked(undropped, pick))
    return Rearranged(column, array_column(pick.rows, pick.kept))


class Unreadable(Reindex):
    """Trains whose labels could not be read ahead. Reading them fails, for ``on_error`` to see."""

    def __init__(self, errors: Mapping[int, str]) -> None:
        self.errors = dict(errors)

    def counts(self, column: Column) -> Array | None:
        return column.counts

    def translate(self, selection: Selection) -> tuple[Selection, Array | None]:
        failed = selection.index[np.isin(selection.index, list(self.errors))]
        if len(failed):
            raise DataError(self.errors[int(failed[0])])
        return selection, None

    def apply(self, column: Column) -> Column:
        return super().apply(column) if self.errors else column
