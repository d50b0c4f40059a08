"""What can be known of a feed before the work starts: its groups, rows and outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math

import numpy as np

from ..functors.columns.column import Column
from ..functors.columns.valid import ValidValues
from ..functors.runtime.arrays import Array
from ..reducers.base import Arrays, Batch
from .inputs import Feed
from .labels import Labeller

_SHORT_RANGES = 256
_LABEL_BYTES = 32
# Below this size, a state is not worth the count of the groups that each share meets.
_WORTH_COUNTING = 1 << 20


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
    only_met
        Whether the result lacks the `levels` that no row has reached.
    """

    feed: Feed
    levels: tuple[Array, ...] | None
    code: Array | None
    groups: int
    rows: Array
    grows: bool = False
    only_met: bool = False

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
            labels.append(dataclasses.replace(each, column=labeller.load(each.column)))
            if counts is None:
                found = labeller.levels(each.column)
                groups *= len(found)
            elif code is None:
                found, code = labeller.code(each.column, counts)
                groups = len(found)
            else:
                found, further = labeller.code(each.column, counts)
                groups, code = labeller.joint_code(code, further, counts)
            levels.append(found if each.levels is None else each.levels)
        known = [each for each in levels if each is not None]
        most = feed.values.most_rows()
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

    def with_groups_of(self, filtered: Feed, labeller: Labeller) -> Census:
        """After filters have run ahead: the same groups as if they ran with the `filtered` feed."""
        if any(each.levels is None and each.column.traits.computes for each in filtered.labels):
            return dataclasses.replace(self, only_met=True)
        levels = tuple(
            labeller.levels(each.column) if each.levels is None else each.levels
            for each in filtered.labels
        )
        return dataclasses.replace(self, levels=levels)

    def needs_other_order(self, code: Array | None) -> bool:
        """Whether taking the rows by these groups would split trains that it needs whole."""
        if self.feed.reducer.ordered:
            return True
        is_own = self.code is not None and code is not None and np.array_equal(self.code, code)
        return self.feed.reducer.by_train and self.feed.values.field.framed and not is_own

    def check_names(self) -> None:
        """Refuse what xarray would refuse only once all the work is done."""
        feed = self.feed
        taken = {*feed.values.field.axes, *(() if feed.reducer.per_row else self.blank)}
        for each in feed.labels:
            if each.name in taken:
                raise ValueError(
                    f"{feed.name!r} has an output or axis called {each.name!r}, so no group "
                    "dimension can have that name. Use .rename() on the source."
                )

    def within(self, memory: int) -> Census:
        """Rows that are chosen during the work, such as hits, may fit where all would not."""
        feed = self.feed
        chosen = feed.reducer.per_row and (feed.where is not None or feed.values.counts is None)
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
        first_rows = np.append(0, self.rows.cumsum())[bounds].tolist()
        met = [
            np.count_nonzero(np.unique(self.code[start:stop]) >= 0)
            for start, stop in itertools.pairwise(first_rows)
        ]
        return np.maximum(np.array(met, np.int64), 1)

    @functools.cached_property
    def short_state_bytes(self) -> int:
        """The state of a short range of trains."""
        bounds = np.arange(_SHORT_RANGES + 1) * len(self.rows) // _SHORT_RANGES
        return int(self.groups_within(bounds).max()) * self.feed.group_bytes

    @property
    def kept_bytes(self) -> int:
        return int(self.rows.sum()) * self.row_bytes

    @property
    def output_groups(self) -> int:
        """The result has a place for every combination of labels, with rows or without."""
        return self.groups if self.levels is None else math.prod(map(len, self.levels))

    @property
    def group_output_bytes(self) -> int:
        return sum(array.nbytes for array in self.blank.values())

    @property
    def output_bytes(self) -> int:
        if self.feed.reducer.per_row:
            return self.kept_bytes
        return self.output_groups * self.group_output_bytes

    @property
    def finishing_bytes(self) -> int:
        """What the caller holds for a moment, between a merged state and the labelled result."""
        if self.feed.reducer.per_row:  # The order of the rows, and their labels.
            return 0 if self.grows else _LABEL_BYTES * int(self.rows.sum())
        return self.groups * self.group_output_bytes

    @functools.cached_property
    def blank(self) -> Arrays:
        """The outputs of a group without rows. Making them compiles the reducer's loops."""
        feed, shape = self.feed, self.feed.values.field.shape
        if feed.reducer.pixelwise:  # One pixel tells as much as all of them.
            feed = feed.narrow(tuple(range(min(size, 1)) for size in shape))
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
        small
        and not column.traits.computes
        and feed.values.field.framed
        and column is not feed.values
    )


def _rehearse(feed: Feed) -> None:
    """Run a reducer on no rows, so that workers inherit its compiled loops."""
    none = np.empty(0, np.int64)
    values, *others = (
        np.empty((0, *column.field.shape), column.field.dtype)
        for column in (feed.values, *feed.others.values())
    )
    weights = None if feed.weights is None else np.empty(0)
    beside = dict(zip(feed.others, others, strict=True))
    masks: list[Array | None] = [None]
    if isinstance(feed.values, ValidValues) and values.dtype.kind != "f":
        masks.append(np.empty(values.shape, bool))  # Integers have no NaN for their bad pixels.
    states = [feed.new_state(), feed.new_state()]
    with contextlib.suppress(Exception):  # Real batches are never empty, so a reducer may object.
        for state in states:
            state.places([(None,) * len(feed.labels)])
        states[0].merge(*states[1].snapshot())
        for mask in masks:
            states[0].update(Batch(values, mask, none, weights, none, none, beside))
