"""What can be known of a feed before the work starts: its groups, rows and outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from ..functors.columns.bundle import cut, train_bytes
from ..functors.columns.column import Column, Selection, walk
from ..functors.columns.stored import array_column
from ..functors.errors import DataError
from ..functors.runtime.arrays import Array, concatenate, expand, starts, unknown
from ..reducers.base import Arrays, Batch
from .inputs import Feed

OnBad = Callable[[int, DataError], None]

_SHORT_RANGES = 256
_WORTH_COUNTING = 1 << 20


class Labeller:
    """Reads the labels that no step computes, once each. `on_bad` hears of unreadable trains."""

    def __init__(self, trains: int, on_bad: OnBad) -> None:
        self._trains = trains
        self._on_bad = on_bad
        self._loaded: dict[Column, Column] = {}

    def load(self, column: Column) -> Column:
        """The same column, in memory."""
        if column not in self._loaded:
            for part in walk([column]):
                part.prepare()
            index = np.arange(self._trains)
            blocks = cut(train_bytes([column], self._trains))
            parts = [part for block in blocks for part in self._read(column, index[block])]
            array = concatenate([np.empty(0, column.field.dtype), *(part[0] for part in parts)])
            counts = np.concatenate([np.empty(0, np.int64), *(part[1] for part in parts)])
            self._loaded[column] = loaded = array_column(array, counts, column.field)
            self._loaded[loaded] = loaded
        return self._loaded[column]

    def _read(self, column: Column, index: Array) -> list[tuple[Array, Array]]:
        try:
            return [column.read(Selection(index))]
        except DataError as error:
            if len(index) > 1:
                return [
                    part for half in np.array_split(index, 2) for part in self._read(column, half)
                ]
            self._on_bad(int(index[0]), error)
            return [(np.empty(0, column.field.dtype), np.zeros(1, np.int64))]

    def code(self, column: Column, counts: Array | None) -> tuple[Array, Array | None]:
        """A stored column's labels in order, and each row's place among them, or -1."""
        values, have = self.load(column).read(Selection(np.arange(self._trains)))
        lacking = unknown(values)
        known = np.ones(len(values), bool) if lacking is None else ~lacking
        if counts is not None:
            known &= (counts > 0).repeat(have)
        code = np.full(len(values) + 1, -1)
        levels, code[:-1][known] = np.unique(np.asarray(values)[known], return_inverse=True)
        if counts is None:
            return levels, None
        index, row = expand(counts)
        at = starts(have)[index] + (row if column.field.framed else 0)
        return levels, code[np.where(have[index] > 0, at, -1)]


@dataclasses.dataclass(frozen=True, eq=False)
class Census:
    """A feed, and what it will meet.

    Attributes
    ----------
    levels
        The labels along each group dimension, or None if they show only during the work.
    code
        For each row, a number for its stored labels, or -1. None if there are none.
    groups
        The groups that the stored labels make.
    rows
        The rows of each train, or a guess.
    grows
        Whether no memory is set aside for kept rows, which then take what is spare as they come.
    """

    feed: Feed
    levels: tuple[Array, ...] | None
    code: Array | None
    groups: int
    rows: Array
    grows: bool = False

    @classmethod
    def of(cls, feed: Feed, labeller: Labeller) -> Census:
        counts = feed.counts
        labels, levels, groups = [], [], 1
        code: Array | None = None
        for each in feed.labels:
            if each.column.traits.computes:
                labels.append(each)
                levels.append(each.levels)
                continue
            found, own = labeller.code(each.column, counts)
            labels.append(dataclasses.replace(each, column=labeller.load(each.column)))
            levels.append(found if each.levels is None else each.levels)
            groups *= len(found)
            if own is not None:
                own = (
                    own
                    if code is None
                    else np.where((code < 0) | (own < 0), -1, code * len(found) + own)
                )
                code = np.full(len(own), -1)
                seen, code[own >= 0] = np.unique(own[own >= 0], return_inverse=True)
                groups = len(seen)
        known = [each for each in levels if each is not None]
        most = feed.lead.most_rows()
        # One read of a label such as the pulse ID costs less than one for each block.
        others = {
            name: labeller.load(column) if _is_label(column, feed) else column
            for name, column in feed.others.items()
        }
        return cls(
            dataclasses.replace(feed, labels=tuple(labels), others=others),
            tuple(known) if len(known) == len(levels) else None,
            code,
            max(groups, 1),
            np.ones(len(feed.ids), np.int64) if most is None else most,
        )

    def check_names(self) -> None:
        """Refuse what xarray would refuse only once all the work is done."""
        feed = self.feed
        taken = {*feed.lead.field.axes, *(() if feed.reducer.per_row else self.blank)}
        for each in feed.labels:
            if each.name in taken:
                raise ValueError(
                    f"{feed.name!r} has an output or axis called {each.name!r}, so no group "
                    "dimension can have that name. Use .rename() on the source."
                )

    def within(self, memory: int) -> Census:
        """Rows that are chosen during the work, such as hits, may fit where all would not."""
        feed = self.feed
        chosen = feed.reducer.per_row and (feed.where is not None or feed.lead.counts is None)
        return dataclasses.replace(self, grows=chosen and 4 * self.kept_bytes > memory)

    @property
    def row_bytes(self) -> int:
        """The memory to set aside for each row."""
        return 0 if self.grows else self.feed.row_bytes

    @property
    def state_bytes(self) -> int:
        return self.groups * self.feed.group_bytes

    def groups_within(self, bounds: Array) -> Array:
        """The groups that each range of trains meets. In a scan that is a few of them."""
        ranges = len(bounds) - 1
        if self.code is None or self.state_bytes < _WORTH_COUNTING:
            return np.full(ranges, self.groups)
        rows = np.diff(np.append(0, self.rows.cumsum())[bounds])
        pairs = np.arange(ranges).repeat(rows) * self.groups + self.code
        met = np.bincount(np.unique(pairs[self.code >= 0]) // self.groups, minlength=ranges)
        return np.maximum(met, 1)

    @functools.cached_property
    def short_state_bytes(self) -> int:
        """The state of a short range of trains."""
        bounds = np.arange(_SHORT_RANGES + 1) * len(self.rows) // _SHORT_RANGES
        return int(self.groups_within(bounds).max()) * self.feed.group_bytes

    @property
    def kept_bytes(self) -> int:
        return int(self.rows.sum()) * self.row_bytes

    @property
    def output_bytes(self) -> int:
        if self.feed.reducer.per_row:
            return self.kept_bytes
        groups = self.groups if self.levels is None else math.prod(map(len, self.levels))
        return groups * sum(array.nbytes for array in self.blank.values())

    @functools.cached_property
    def blank(self) -> Arrays:
        """The outputs of a group without rows. Making them compiles the reducer's loops."""
        feed, shape = self.feed, self.feed.lead.field.shape
        if feed.reducer.pixelwise:  # One pixel tells as much as all of them.
            feed = feed.narrow(tuple(range(min(size, 1)) for size in shape), {})
        _rehearse(feed)
        state = feed.new_state()
        state.places([(None,) * len(feed.labels)])
        outputs = state.finish()
        if feed.reducer.per_row:
            return outputs
        if not feed.reducer.pixelwise:
            return {name: array[0, ...] for name, array in outputs.items()}
        return {
            name: np.broadcast_to(array[0, ...], array.shape[1 : array.ndim - len(shape)] + shape)
            for name, array in outputs.items()
        }


def _is_label(column: Column, feed: Feed) -> bool:
    small = not column.field.shape and column.field.dtype.kind in "iu"
    return (
        small and not column.traits.computes and feed.lead.field.framed and column is not feed.lead
    )


def _rehearse(feed: Feed) -> None:
    """Run a reducer on no rows, so that workers inherit its compiled loops."""
    none = np.empty(0, np.int64)
    values, *others = (
        np.empty((0, *column.field.shape), column.field.dtype)
        for column in (feed.lead, *feed.others.values())
    )
    weights = None if feed.weights is None else np.empty(0)
    batch = Batch(
        values, None, none, weights, none, none, dict(zip(feed.others, others, strict=True))
    )
    states = [feed.new_state(), feed.new_state()]
    with contextlib.suppress(Exception):  # Real batches are never empty, so a reducer may object.
        for state in states:
            state.places([(None,) * len(feed.labels)])
        states[0].merge(*states[1].snapshot())
        states[0].update(batch)
