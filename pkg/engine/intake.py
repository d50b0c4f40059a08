"""Handing rows to a reducer: their groups and weights, the rows that it leaves out, and masks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ..functors.columns.align import beside, buffer_beside
from ..functors.columns.column import Column, Selection
from ..functors.columns.field import Name
from ..functors.columns.program import Buffer, Program
from ..functors.columns.valid import ValidValues
from ..functors.runtime.arrays import Array, expand, is_masked, unknown
from ..functors.steps.step import Step
from ..planning.inputs import Feed, is_true
from ..reducers.base import Batch
from ..reducers.state import State, group_keys
from .sink import ShareWriter


class Target(Protocol):
    """What takes the batches: a reducer's state, or the writer of a sink."""

    def update(self, batch: Batch) -> None: ...


class _Notes(NamedTuple):
    """All that a batch holds besides its fields, for the rows that `keep` flags, or for all."""

    keep: Array | None
    group: Array
    weights: Array | None
    position: Array
    frame: Array


@dataclasses.dataclass(eq=False)
class Intake:
    """One reducer's part in a share, or in one region of it.

    `first_index` is added to the trains' positions. `unlabelled` counts the rows that lacked a
    label, a weight or their ``where=`` value.
    """

    feed: Feed
    target: Target
    first_index: int = 0
    unlabelled: int = 0

    def take(self, selection: Selection) -> None:
        """Read the selected rows, and add them to the target in one batch."""
        feed = self.feed
        values, counts = selection.get(feed.values)

        def side(name: object, column: Column) -> Array:
            return beside(selection, counts, column, feed.ids, (feed.reducer.field, name))

        if feed.behind is not None and isinstance(self.target, ShareWriter):
            # A writer labels events by their frames, since a label for each costs more than it.
            frames, keep = feed.behind.read(selection, feed.ids, self.first_index), None
            if feed.where is not None and len(values):
                keep, _ = self._kept([side(feed.reducer.where, feed.where)])
            frames = frames if keep is None else frames.only(keep)
            self.target.add_frames(frames)
            zeros = np.broadcast_to(np.int64(0), frames.lengths.sum())
            notes, wanted = _Notes(keep, zeros, None, zeros, zeros), feed.reducer.needs
        elif len(values):
            index = selection.index.repeat(counts)
            row = expand(counts)[1] if selection.row is None else selection.row.repeat(counts)
            notes = self._notes(index, row, [side(*chooser) for chooser in feed.choosers])
            wanted = tuple(feed.others)
        if not len(values):
            return
        others = {name: side(name, feed.others[name]) for name in wanted}
        pixels = None if feed.pixels is None else side(feed.reducer.where, feed.pixels)
        self._update(notes, values, others, pixels)

    def _emit(self, program: Program, selection: Selection) -> None:
        """Add the ops that give each block of a selection to the target."""
        if selection.row is None:  # Whole trains tell their rows only when they are read.
            program.add(lambda block: self.take(selection))
            return
        feed = self.feed
        values = feed.values.buffer_in(program, selection)
        others = [
            (name, self._side(name, c, program, selection)) for name, c in feed.others.items()
        ]
        pixels = None
        if feed.pixels is not None:
            pixels = self._side(feed.reducer.where, feed.pixels, program, selection)
        notes_of = self._emit_notes(program, selection)

        def update(block: slice) -> None:
            sides = {}
            for name, buffer in others:
                sides[name] = buffer.rows
            self._update(
                notes_of(block), values.rows, sides, None if pixels is None else pixels.rows
            )

        if isinstance(self.target, State) and not feed.sides:
            group = selection.once(self, self._stored_notes).group
            feed.reducer._emit(program, self.target.grouped(), values, group, update)
        else:
            program.add(update)

    def _stored_notes(self, selection: Selection) -> _Notes:
        """This counts the unlabelled rows, so it is called only once for each selection."""
        assert selection.row is not None
        choosers = [self._lined_up(*chooser, selection) for chooser in self.feed.choosers]
        return self._notes(selection.index, selection.row, choosers)

    def _emit_notes(self, program: Program, selection: Selection) -> Callable[[slice], _Notes]:
        """Stored labels are looked up now for all rows. Computed ones have to wait for a block."""
        feed, index, row = self.feed, selection.index, selection.row
        assert row is not None
        if not all(column.traits.slight for _, column in feed.choosers):
            labels = [self._side(*chooser, program, selection) for chooser in feed.choosers]
            return lambda block: self._notes(index[block], row[block], [x.rows for x in labels])

        keep, group, weights, kept_index, frame = selection.once(self, self._stored_notes)
        kept_before = None if keep is None else np.append(0, keep.cumsum()).tolist()
        make = tuple.__new__  # Unlike the class, this is no Python call.

        def notes_of(rows: slice) -> _Notes:
            kept, flags = rows, None
            if keep is not None and kept_before is not None:
                kept = slice(kept_before[rows.start], kept_before[rows.stop])
                if kept.stop - kept.start < rows.stop - rows.start:
                    flags = keep[rows]
            own_weights = None if weights is None else weights[kept]
            return make(_Notes, (flags, group[kept], own_weights, kept_index[kept], frame[kept]))

        return notes_of

    def _side(self, name: object, column: Column, program: Program, selection: Selection) -> Buffer:
        feed = self.feed
        return buffer_beside(program, selection, column, feed.ids, (feed.reducer.field, name))

    def _lined_up(self, name: object, column: Column, selection: Selection) -> Array:
        one_each = np.ones(len(selection), np.int64)
        return beside(selection, one_each, column, self.feed.ids, (self.feed.reducer.field, name))

    def _kept(self, choosers: Sequence[Array]) -> tuple[Array | None, list[Array]]:
        """Flags for the rows that count, or None for all, and the `choosers` besides ``where=``."""
        feed = self.feed
        masks = [mask for mask in map(unknown, choosers) if mask is not None]
        lacking = functools.reduce(np.logical_or, masks) if masks else None
        keep = None if lacking is None else ~lacking
        labels = list(choosers)
        if feed.where is not None:
            flags = labels.pop(0)
            chosen, unsure = is_true(flags), unknown(flags)
            # Other plans do not read the excluded rows, and so cannot tell what else they lack.
            excluded = ~chosen if unsure is None else ~chosen & ~unsure
            if reason := feed.reducer._unchosen_are:
                Step.tally(reason, int(excluded.sum()))
            lacking = None if lacking is None else lacking & ~excluded
            keep = chosen if keep is None else keep & chosen
        if lacking is not None:
            self.unlabelled += int(lacking.sum())
        if keep is not None and keep.all():
            keep = None
        return keep, labels

    def _notes(self, index: Array, row: Array, choosers: Sequence[Array]) -> _Notes:
        """`choosers` holds the values of `Feed.choosers` for these rows."""
        feed = self.feed
        keep, labels = self._kept(choosers)
        if keep is not None:
            index, row, labels = index[keep], row[keep], [array[keep] for array in labels]
        weights = None if feed.weights is None else np.array(labels.pop(0), np.float64)
        frame = feed.values.numbers(index, row) if feed.frames is None else np.asarray(labels.pop())
        return _Notes(
            keep, self._groups(labels, len(index)), weights, index + self.first_index, frame
        )

    def _groups(self, labels: list[Array], rows: int) -> Array:
        """Each row's place in the state, which gets the groups that are new to it."""
        if not labels or not rows:
            return np.zeros(rows, np.int64)
        assert isinstance(self.target, State)
        keys, code = group_keys([np.asarray(array) for array in labels])
        places = self.target.places(keys)
        return places if code is None else places[code]

    def _update(
        self, notes: _Notes, values: Array, others: Mapping[Name, Array], pixels: Array | None
    ) -> None:
        keep, group, weights, index, frame = notes
        if not len(group):
            return
        if keep is not None:
            values = values[keep]
            others = {name: array[keep] for name, array in others.items()}
            pixels = None if pixels is None else pixels[keep]
        mask = None
        if pixels is None and is_masked(values) and isinstance(self.feed.values, ValidValues):
            values, mask = np.asarray(values), np.ma.getmaskarray(values)  # It has put 0 there.
        elif pixels is not None or type(values) is not np.ndarray:
            values, mask = _unmask(values, None if pixels is None else ~is_true(pixels))
        self.target.update(Batch(values, mask, group, weights, index, frame, others))


def _unmask(values: Array, mask: Array | None) -> tuple[Array, Array | None]:
    """Masked floats become NaN. Other types get 0 there, and keep the mask."""
    if is_masked(values):
        own = np.ma.getmaskarray(values)
        values, mask = np.asarray(values), own if mask is None else mask | own
    if mask is None or not mask.any():
        return values, None
    if values.dtype.kind in "fc":
        return np.where(mask, np.array(np.nan, values.dtype), values), None
    return np.where(mask, np.zeros((), values.dtype), values), mask
