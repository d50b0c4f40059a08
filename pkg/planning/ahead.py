"""Small computed values, such as a hit flag, that a pass of their own works out ahead of the rest.

A ``where=`` that comes from the whole frame ties the frame's regions together: a share must have
all of them, or each region works it out again. Once it is known, it is as good as a stored one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from ..functors.columns.bundle import train_bytes
from ..functors.columns.column import Column, Selection, Values
from ..functors.columns.stored import array_column
from ..functors.columns.traits import SLIGHT_BYTES
from ..functors.runtime.arrays import Array, is_masked
from ..reducers.collect import Collect
from .groups import Census
from .inputs import Feed
from .labels import Labeller
from .memory import Budget
from .passes import make_passes
from .plan import Pass
from .tuning import Tuning
from .work import Work

# For its reading alone, a further pass must leave no more than this part of the bytes.
_WORTH_A_PASS = 0.75
# The bytes of a row's number, and of the flags that say whether it is known and wanted.
_BESIDE_A_ROW = 10


class _Known(Column):
    """The rows of a computed column, in memory."""

    def __init__(self, computed: Column, rows: Array) -> None:
        stored = array_column(rows, computed.counts, computed.field)
        super().__init__(computed.field, computed.counts, [stored])
        self._computed = computed

    def read(self, selection: Selection) -> Values:
        return selection.get(self.inputs[0])

    def numbers(self, index: Array, row: Array) -> Array:
        return self._computed.numbers(index, row)


def _small_computed_columns(censuses: Sequence[Census]) -> list[Column]:
    """Those that a pass ahead would work out. It takes them all, as it has the frames in hand."""
    columns = dict.fromkeys(column for census in censuses for column in census.feed.columns)
    return [
        column
        for column in columns
        if column.traits.computes
        and column.counts is not None
        and column.field.nbytes <= SLIGHT_BYTES
        and column.field.dtype.kind in "biuf"
    ]


def collecting_feeds(censuses: Sequence[Census]) -> list[Feed]:
    """The feeds of the pass ahead. A row's ``frame`` is its number among all the column's rows."""
    feeds, ids = [], censuses[0].feed.ids
    for number, column in enumerate(_small_computed_columns(censuses)):
        numbers = array_column(np.arange(_rows(column)), column.counts)
        feeds.append(Feed(number, Collect(), ids, column, (), None, None, None, {}, numbers))
    return feeds


def in_order(column: Column, collected: Mapping[str, Array]) -> Array:
    """All rows of a column, from what its feed has kept. Those of skipped trains are 0."""
    values = collected["value"]
    zeros = np.ma.zeros if is_masked(values) else np.zeros
    rows: Array = zeros((_rows(column), *column.field.shape), values.dtype)
    rows[collected["frame"]] = values
    return rows


def knowing(censuses: Sequence[Census], values: Mapping[Column, Array]) -> list[Census]:
    """The censuses, with these rows in place of the computed columns."""
    known = {column: _Known(column, rows) for column, rows in values.items()}
    return [
        dataclasses.replace(each, feed=each.feed.with_columns(lambda c: known.get(c, c)))
        for each in censuses
    ]


def budget_after(budget: Budget) -> Budget:
    """The budget of the passes that follow, beside which the caller holds the values."""
    columns = _small_computed_columns(budget.censuses)
    size = sum(_rows(column) * (column.field.nbytes + _BESIDE_A_ROW) for column in columns)
    return dataclasses.replace(budget, censuses=_with_stand_ins(budget.censuses), taken=size)


def _with_stand_ins(censuses: Sequence[Census]) -> list[Census]:
    """The censuses to plan with, in which every row is chosen."""
    ones = {
        column: np.broadcast_to(column.field.dtype.type(1), (_rows(column), *column.field.shape))
        for column in _small_computed_columns(censuses)
    }
    return knowing(censuses, ones)


def passes_after(
    plain: Sequence[Pass], censuses: Sequence[Census], labeller: Labeller, tuning: Tuning
) -> list[Pass] | None:
    """The passes that would follow one ahead, or None if the `plain` ones are as good."""
    small = _small_computed_columns(censuses)
    if not any(column in small for each in censuses for _, column in each.feed.sides):
        return None
    bytes_ahead = int(train_bytes(small, len(censuses[0].rows)).sum())
    plain_bytes, plain_idles = _weighed(plain, censuses, tuning)
    if not plain_idles and bytes_ahead >= _WORTH_A_PASS * plain_bytes:
        return None
    known = _with_stand_ins(censuses)
    after = make_passes(known, labeller, tuning, drops=False)
    bytes_after, idles = _weighed(after, known, tuning)
    reads_less = bytes_ahead + bytes_after < _WORTH_A_PASS * plain_bytes
    if reads_less or (plain_idles and not idles):
        return [dataclasses.replace(each, comes_after=True) for each in after]
    return None


def _weighed(
    passes: Sequence[Pass], censuses: Sequence[Census], tuning: Tuning
) -> tuple[float, bool]:
    """The bytes that the passes read, and whether one of them leaves workers of a node idle."""
    pairs = [(each, Work.of(each, censuses, tuning)) for each in passes]
    read = sum(work.read_bytes * each.times_read for each, work in pairs)
    return read, any(each.shares < work.least_shares for each, work in pairs)


def _rows(column: Column) -> int:
    assert column.counts is not None
    return int(column.counts.sum())
