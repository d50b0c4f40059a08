"""A worker's loop over one share.

::

    for each window of rows:                     looked up once
        for each region, such as a module:       its reads, steps and reducers, bound as a program
            for each block of a few frames:      the program's ops, all within the cache
        the reducers of small values, such as a count for each frame, take the whole window
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..functors.columns.align import buffer_beside
from ..functors.columns.column import Column, Selection, Values, sharing_regions
from ..functors.columns.program import Gathered, Program, blocks_of
from ..functors.runtime.arrays import Array
from ..planning.plan import Lane
from ..workers.job import Worker
from .intake import Intake
from .windows import Windows


class Pipeline:
    """The work of one lane on one share.

    Parameters
    ----------
    turns
        For each of the share's regions, the reducers that take its rows.
    gathered
        The reducers that take whole windows of small values.
    """

    def __init__(
        self,
        lane: Lane,
        windows: Windows,
        turns: Sequence[Sequence[Intake]],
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
        window, blocks = self._in_blocks(window)
        by_module = bool(self._lane.modules)
        with sharing_regions():
            closing = Program(after_modules=by_module)
            small = self._gather(closing, window)
            turns = max([len(self._turns), *(sums.modules for sums in closing.awaited)])
            for turn in range(turns):
                # Small values that wait for no module are made of the first turn's reads.
                program = closing if turn == 0 and not by_module else Program()
                self._emit_turn(program, window, turn, closing)
                self._run_blocks(program, window, blocks)
            if by_module:
                # An op that reads plainly works on whole frames, so it takes them one at a time.
                block_rows = 1 if closing.reads_plainly else len(window)
                self._run_blocks(closing, window, blocks_of(len(window), block_rows))

        self._worker.focus(int(window.index.min()), int(window.index.max()))
        for column, gathered in small.items():
            window.put(column, Values(gathered.array, np.ones(len(window), np.int64)))
        for intake in self._gathered:
            intake.take(window)

    def _in_blocks(self, window: Selection) -> tuple[Selection, list[slice]]:
        """The window as the programs are to take it, and its blocks."""
        if self._lane.window_blocks == 1:
            return window, [slice(0, len(window))]
        if window.row is None:
            assert self._lane.counts is not None
            window = window.single_rows(self._lane.counts)
        return window, blocks_of(len(window), self._lane.block_rows)

    def _emit_turn(self, program: Program, window: Selection, turn: int, closing: Program) -> None:
        for sums in closing.awaited:
            if turn < sums.modules:
                if self._windows.scattered and sums.modules > 1:
                    sums.advise(turn)
                sums.emit_module(program, turn)
        if turn < len(self._turns):
            for intake in self._turns[turn]:
                intake._emit(program, window)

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
