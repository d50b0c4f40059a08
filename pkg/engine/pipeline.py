"""A worker's loop over one share.

::

    for each window of rows:                     looked up once
        for each region, such as a module:       its steps and reducers, set up as a flat list
            for each block of a few frames:      read, steps, updates, all within the cache
        the reducers of small values, such as a count for each frame, take the whole window

Where all of a region's steps and reducers have tile loops, they run as one compiled chain in place
of that list. Rows that cannot be set up ahead, such as those after a filter, are pulled block by
block.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..functors.columns.column import Column, Selection, Values, sharing_regions
from ..functors.columns.fusion import CannotFuseError, Fusion
from ..functors.columns.stages import ModuleSums, Stages
from ..functors.runtime.arrays import Array, concatenate, expand
from ..functors.steps.frame_call import staged_beside
from ..planning.plan import Lane
from ..planning.tuning import Tuning
from ..workers.job import Worker
from .intake import Intake
from .windows import Windows

_FUSED_BLOCKS_AT_ONCE = 16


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
        stream: Lane,
        windows: Windows,
        turns: Sequence[Sequence[Intake]],
        gathered: Sequence[Intake],
        regions: dict[Hashable, Any],
        worker: Worker,
        tuning: Tuning,
    ) -> None:
        self._stream = stream
        self._windows = windows
        self._turns = turns
        self._gathered = gathered
        self._regions = regions
        self._worker = worker
        self._tuning = tuning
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
            # The small values are made of the same reads. They go with whole rows, in one turn.
            small = self._gather(window, stages) if number == 0 else {}
            if not small and self._run_fused(window, intakes):
                continue
            for intake in intakes:
                intake.stage(window, stages)
            self._each_block(window, blocks, stages.run)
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
            if self._run_fused(window, intakes, adding, module):
                continue
            stages = Stages()
            for each in adding:
                each.add_module(module, stages)
            for intake in intakes:
                intake.stage(window, stages)
            self._each_block(window, blocks, stages.run)
        # A stage that pulls its rows works on whole frames, so it takes them one at a time.
        step = 1 if after_sums.pulls else len(window)
        rows = [slice(start, start + step) for start in range(0, len(window), step)]
        self._each_block(window, rows, after_sums.run)
        _hand_over(window, small)

    def _run_fused(
        self,
        window: Selection,
        intakes: Sequence[Intake],
        adding: Sequence[ModuleSums] = (),
        module: int = 0,
    ) -> bool:
        """Do a turn as one compiled chain, and tell whether that could be done."""
        if not self._tuning.tile_pixels or not (intakes or adding):
            return False
        fusion = Fusion(self._fused_block_rows, self._tuning.tile_pixels)
        with fusion.held:
            try:
                for each in adding:
                    each.fuse_module(module, fusion)
                for intake in intakes:
                    intake.fuse(window, fusion)
            except CannotFuseError:
                return False
            # Python has its turn now and then, to show the caller which trains are in hand.
            step, rows = _FUSED_BLOCKS_AT_ONCE * fusion.block_rows, len(window)
            blocks = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
            self._each_block(window, blocks, fusion.runner())
            fusion.end()
        return True

    @property
    def _fused_block_rows(self) -> int:
        """With no Python between them, blocks can be small enough for the second cache."""
        planned = self._stream.block_rows
        small = planned * self._tuning.fused_block_bytes // self._tuning.block_bytes
        # Loops with a table or a sum for each pixel load it once for four rows.
        together = 4 if any(self._turns) or self._windows.scattered else 1
        return min(max(small // together, 1) * together, planned)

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

    def _each_block(
        self, window: Selection, blocks: list[slice], run: Callable[[slice], None]
    ) -> None:
        starts = [block.start for block in blocks]
        firsts = np.minimum.reduceat(window.index, starts).tolist()
        lasts = np.maximum.reduceat(window.index, starts).tolist()
        focus = self._worker.focus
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
