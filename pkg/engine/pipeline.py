"""A worker's loop over one share.

::

    for each window of rows:                     looked up once
        for each region, such as a module:       its reads, steps and reducers, bound as a program
            for each block of a few frames:      the program's ops, all within the cache
        the reducers of small values, such as a count for each frame, take the whole window
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..functors.columns.align import buffer_beside
from ..functors.columns.column import Column, Selection, Values, sharing_regions
from ..functors.columns.program import Gathered, Program, blocks_of
from ..functors.runtime.arrays import Array
from ..planning.inputs import Feed
from ..planning.plan import Lane
from ..workers.job import Worker
from .intake import Intake
from .windows import Windows


class Turn(NamedTuple):
    """The reducers that take the rows of one region, and the columns whose steps count nothing."""

    intakes: Sequence[Intake]
    repeated: Collection[Column]


class Pipeline:
    """The work of one lane on one share.

    Parameters
    ----------
    turns
        One for each of the share's regions.
    gathered
        The reducers that take whole windows of small values.
    """

    def __init__(
        self,
        lane: Lane,
        windows: Windows,
        turns: Sequence[Turn],
        gathered: Sequence[Intake],
        worker: Worker,
    ) -> None:
        self._lane = lane
        self._windows = windows
        self._turns = turns
        self._gathered = gathered
        self._worker = worker
        self.failed_trains: Array | None = None

    def run(self, window: Selection) -> None:
        """Add a window of rows to the states. After an error, see `failed_trains`."""
        window, blocks = self.in_blocks(window)
        by_module = bool(self._lane.modules)
        with sharing_regions():
            closing = Program(after_modules=by_module)
            small = self._gather(closing, window)
            turns = max([len(self._turns), *(sums.modules for sums in closing.awaited)])
            for turn in range(turns):
                # Small values that wait for no module are made of the first turn's reads.
                program = closing if turn == 0 and not by_module else Program()
                self._emit_sums(program, turn, closing)
                self.run_turn(program, window, blocks, turn)
            if by_module:
                # An op that reads plainly works on whole frames, so it takes them one at a time.
                block_rows = 1 if closing.reads_plainly else len(window)
                self._run_blocks(closing, window, blocks_of(len(window), block_rows))
        self._worker.focus(int(window.index.min()), int(window.index.max()))
        self._hand_over(window, small)

    def _hand_over(self, window: Selection, small: Mapping[Column, Gathered]) -> None:
        """Give the gathered values to their reducers, in the trains' order if one needs that."""
        reducers = [intake.feed.reducer for intake in self._gathered]
        order: Array | slice = slice(None)
        if window.row is not None and any(each.by_train or each.ordered for each in reducers):
            order = np.lexsort((window.row, window.index))
            window = window.subset(order)
        for column, gathered in small.items():
            window.put(column, Values(gathered.array[order], np.ones(len(window), np.int64)))
        for intake in self._gathered:
            intake.take(window)

    def in_blocks(self, window: Selection) -> tuple[Selection, list[slice]]:
        """The window as the programs are to take it, and its blocks."""
        if self._lane.window_blocks == 1:
            return window, [slice(0, len(window))]
        if window.row is None:
            assert self._lane.counts is not None
            window = window.single_rows(self._lane.counts)
        return window, blocks_of(len(window), self._lane.block_rows)

    def _emit_sums(self, program: Program, module: int, closing: Program) -> None:
        for sums in closing.awaited:
            if module < sums.modules:
                if self._windows.scattered and sums.modules > 1:
                    sums.advise(module)
                sums.emit_module(program, module)

    def run_turn(self, program: Program, window: Selection, blocks: list[slice], turn: int) -> None:
        """Add a region's reducers to a program, and run it."""
        intakes, self._worker.repeated = self._turns[turn] if turn < len(self._turns) else ((), ())
        try:
            # A computed where= goes first, since its run of the steps is the one that counts.
            for feed in (intake.feed for intake in intakes if self._worker.repeated):
                _emit_choosers(program, window, feed)
            for intake in intakes:
                intake._emit(program, window)
            self._run_blocks(program, window, blocks)
        finally:
            self._worker.repeated = ()

    def _gather(self, program: Program, window: Selection) -> dict[Column, Gathered]:
        """Add the ops that keep all rows of the columns that the gathered reducers read."""
        gathered = {}
        for feed in (intake.feed for intake in self._gathered):
            for name, column in [(feed.reducer.field, feed.values), *feed.sides]:
                if not column.traits.slight and column not in gathered:
                    names = (feed.reducer.field, name)
                    buffer = buffer_beside(program, window, column, feed.ids, names)
                    array = np.empty((len(window), *column.field.shape), column.field.dtype)
                    gathered[column] = program.gather(buffer, array)
        return gathered

    def _run_blocks(self, program: Program, window: Selection, blocks: list[slice]) -> None:
        starts = [block.start for block in blocks]
        firsts = np.minimum.reduceat(window.index, starts).tolist()
        lasts = np.maximum.reduceat(window.index, starts).tolist()
        focus = self._worker.focus
        for block, first, last in zip(blocks, firsts, lasts, strict=True):
            focus(first, last)
            try:
                program.run(block)
            except BaseException:
                self.failed_trains = window.index[block]
                raise


def _emit_choosers(program: Program, window: Selection, feed: Feed) -> None:
    for name, column in feed.choosers:
        if column.traits.computes and window.row is None:
            program.add(functools.partial(_read, window, column))
        elif column.traits.computes:
            buffer_beside(program, window, column, feed.ids, (feed.reducer.field, name))


def _read(window: Selection, column: Column, block: slice) -> None:
    window.get(column)
