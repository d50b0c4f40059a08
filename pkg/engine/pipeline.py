"""A worker's loop over one share.

::

    for each window of rows:                     looked up once
        for each region, such as a module:       its steps and reducers, set up as a flat list
            for each block of a few frames:      read, steps, updates, all within the cache
        the reducers of small values, such as a count for each frame, take the whole window

Rows that cannot be set up ahead, such as those after a filter, are pulled block by block.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..functors.columns.column import Column, Selection, Values, sharing_regions
from ..functors.columns.stages import Stages
from ..functors.runtime.arrays import Array, concatenate, expand
from ..functors.steps.frame_call import staged_beside
from ..planning.plan import Stream
from ..workers.job import Worker
from .intake import Intake
from .windows import Windows


class Pipeline:
    """The work of one stream on one share.

    Parameters
    ----------
    turns
        For each of the share's regions, the reducers that take its rows.
    gathered
        The reducers that take whole windows of small values.
    regions
        The narrowed columns that the turns were made with, so that all of them share their reads.
    """

    def __init__(
        self,
        stream: Stream,
        windows: Windows,
        turns: Sequence[Sequence[Intake]],
        gathered: Sequence[Intake],
        regions: dict[Hashable, Any],
        worker: Worker,
    ) -> None:
        self._stream = stream
        self._windows = windows
        self._turns = turns
        self._gathered = gathered
        self._regions = regions
        self._worker = worker
        self._intakes = [*(intake for turn in turns for intake in turn), *gathered]
        self.failed_trains: Array | None = None

    def run(self, window: Selection) -> None:
        """Add a window of rows to the states. After an error, see `failed_trains`."""
        if self._stream.window_blocks == 1:
            self.pull(window)
            return
        blocks = self._windows.cut(window)
        if window.row is None:
            assert self._stream.counts is not None
            window, blocks = _as_single_rows(window, blocks, self._stream.counts)
        with sharing_regions(self._regions):
            if self._stream.modules:
                self._module_by_module(window, blocks)
            else:
                self._turn_by_turn(window, blocks)
        self._worker.focus(int(window.index.min()), int(window.index.max()))
        for intake in self._gathered:
            intake.take(window)

    def pull(self, rows: Selection) -> None:
        """Add a few rows to the states in one batch, with nothing set up ahead."""
        for intake in self._intakes:
            intake.take(rows)

    def _turn_by_turn(self, window: Selection, blocks: list[slice]) -> None:
        for number, intakes in enumerate(self._turns):
            stages = Stages()
            for intake in intakes:
                intake.stage(window, stages)
            # The small values are made of the same reads. They go with whole rows, in one turn.
            small = self._gather(window, stages) if number == 0 else {}
            self._each_block(window, blocks, stages)
            _hand_over(window, small)

    def _module_by_module(self, window: Selection, blocks: list[slice]) -> None:
        """The small values come from sums over the modules, so they follow the last module."""
        after_sums = Stages(after_sums=True)
        small = self._gather(window, after_sums)
        sums = after_sums.sums or []
        turns = max([len(self._turns), *(each.modules for each in sums)])
        for module in range(turns):
            intakes = self._turns[module] if module < len(self._turns) else ()
            adding = [each for each in sums if module < each.modules]
            if self._windows.scattered and turns > 1:
                for each in adding:
                    each.advise(module)
            stages = Stages()
            for each in adding:
                each.add_module(module, stages)
            for intake in intakes:
                intake.stage(window, stages)
            self._each_block(window, blocks, stages)
        # A stage that pulls its rows works on whole frames, so it takes them one at a time.
        step = 1 if after_sums.pulls else len(window)
        rows = [slice(start, start + step) for start in range(0, len(window), step)]
        self._each_block(window, rows, after_sums)
        _hand_over(window, small)

    def _gather(self, window: Selection, stages: Stages) -> dict[Column, list[Array]]:
        """Add a stage that keeps each block of the columns that the gathered reducers read."""
        places: dict[Column, int] = {}
        for feed in (intake.feed for intake in self._gathered):
            for name, column in [(feed.reducer.field, feed.values), *feed.sides]:
                if not column.traits.slight:
                    names = (feed.reducer.field, name)
                    places[column] = staged_beside(window, column, stages, feed.ids, names)
        kept: dict[Column, list[Array]] = {column: [] for column in places}

        def keep(rows: slice, made: list[Any]) -> None:
            for column, at in places.items():
                kept[column].append(made[at].copy())  # A view would hold on to a large buffer.

        if places:
            stages.add(keep)
        return kept

    def _each_block(self, window: Selection, blocks: list[slice], stages: Stages) -> None:
        starts = [block.start for block in blocks]
        firsts = np.minimum.reduceat(window.index, starts).tolist()
        lasts = np.maximum.reduceat(window.index, starts).tolist()
        focus, run = self._worker.focus, stages.run
        for block, first, last in zip(blocks, firsts, lasts, strict=True):
            focus(first, last)
            try:
                run(block)
            except BaseException:
                self.failed_trains = window.index[block]
                raise


def _hand_over(window: Selection, gathered: Mapping[Column, list[Array]]) -> None:
    """Let the window give these columns without reading them again."""
    one_each = np.ones(len(window), np.int64)
    for column, blocks in gathered.items():
        window.put(column, Values(concatenate(blocks), one_each))


def _as_single_rows(
    trains: Selection, blocks: list[slice], counts: Array
) -> tuple[Selection, list[slice]]:
    """The rows of whole trains, and the same blocks in terms of those rows."""
    entry, row = expand(counts[trains.index])
    ends = np.append(0, counts[trains.index].cumsum()).tolist()
    in_rows = [slice(ends[block.start], ends[block.stop]) for block in blocks]
    return trains.inner(entry, trains.index[entry], row), in_rows
