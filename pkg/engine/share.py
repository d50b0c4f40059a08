"""The job that workers get for a reduction: one share, from its empty states to its parts."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..functors.columns.column import Column, Selection
from ..functors.columns.field import Region
from ..functors.columns.reindex import flags
from ..functors.fingerprint.opened import Opened, noting_opens
from ..functors.runtime import lru
from ..functors.runtime.arrays import Array
from ..functors.runtime.workspace import Scope, current
from ..planning.groups import Census
from ..planning.memory import share_sizes
from ..planning.plan import Lane, Pass, Plan, Share
from ..reducers.state import State
from ..workers.job import Job, Worker
from ..workers.messages import Dropped, Task
from .collectors import Part, without_zeros
from .intake import Intake
from .module_sums import WindowSums, added_up, steps_of_module, sum_one_module
from .outputs import Outputs
from .pipeline import Pipeline, Turn
from .repeats import repeated
from .sink import ShareWriter, WriterMaker
from .windows import DiskUse, Windows, hint


class Made(NamedTuple):
    """What a share gives back: parts by their reducer's number, and what its steps did.

    A share of one module also has its part of the `sums` over modules.
    """

    parts: list[tuple[int, Part]]
    tallies: dict[str, int]
    opened: Opened
    sums: Sequence[WindowSums] = ()


@dataclasses.dataclass(eq=False, kw_only=True)
class ReduceJob(Job):
    """The shares of a plan.

    Attributes
    ----------
    dropped
        The column that flags the trains that a step drops, if any does.
    outputs
        By reducer: the result's arrays, where workers can write finished groups to them.
    writers
        By reducer: what takes the rows of a sink.
    finishes
        Whether a share finishes the groups that it owns, rather than sending their state.
    notes_opens
        Whether a share tells which files its steps opened.
    hints_ahead
        Whether a worker that finds the data cold has the disk fetch another's next share.
    """

    plan: Plan
    censuses: Sequence[Census]
    dropped: Column | None
    outputs: Mapping[int, Outputs]
    writers: Mapping[int, WriterMaker]
    first_index: int = 0
    finishes: bool = True
    notes_opens: bool = False
    hints_ahead: bool = False

    def runs(self) -> list[object]:
        feeds = [census.feed for census in self.censuses]
        columns = [column for feed in feeds for column in feed.columns]
        return [*columns, self.dropped, *(feed.reducer for feed in feeds)]

    def run(self, task: Task, worker: Worker) -> Made | None:
        share = self.plan.shares[task.number]
        within = self.plan.passes[share.pass_number]
        worker.tallies.clear()
        if self.hints_ahead and current.memos[DiskUse].has_grown():
            self._hint(task.number)
            self._hint(task.number + self.plan.workers)
        room = self.plan._room
        worker.free_bytes = room.share_bytes + room.spare / 2 / self.plan.workers
        with contextlib.ExitStack() as stack:
            opened = stack.enter_context(noting_opens()) if self.notes_opens else {}
            stack.enter_context(lru.limited(room.decoded_bytes[share.pass_number]))
            writers = {
                number: stack.enter_context(self.writers[number](task.number))
                for number in within.feeds
                if number in self.writers
            }
            intakes = {
                (number, region): self._intake(share, number, region, writers)
                for number in within.feeds
                for region in _regions_of(within, share, number)
            }
            bad: set[int] = set()
            sums = [
                each
                for lane in within.lanes
                for each in self._run_lane(task, worker, lane, intakes, writers, bad)
            ]
            if bad:
                return None
            worker.begin()
            parts = [(key[0], self._part(within, *key, each)) for key, each in intakes.items()]
            return Made(parts, dict(worker.tallies), opened, sums)

    def add_up(self, share: Share, modules: Sequence[Made]) -> Made:
        """In the caller: the parts of the gathered reducers, from all the modules of a range."""
        within = self.plan.passes[share.pass_number]
        intakes = {number: self._intake(share, number, 0, {}) for number in within.gathered}
        feeds = [intake.feed for intake in intakes.values()]
        outer, scope = current.scope, Scope()
        current.scope = scope
        try:
            for sums in zip(*(made.sums for made in modules), strict=True):
                window = added_up(feeds, sums)
                for intake in intakes.values():
                    intake.take(window)
        finally:
            current.scope = outer
        parts = [(number, self._part(within, number, 0, each)) for number, each in intakes.items()]
        return Made(parts, dict(scope.tallies), {})

    def _run_lane(
        self,
        task: Task,
        worker: Worker,
        lane: Lane,
        intakes: Mapping[tuple[int, int], Intake],
        writers: Mapping[int, ShareWriter],
        bad: set[int],
    ) -> list[WindowSums]:
        share = self.plan.shares[task.number]
        within = self.plan.passes[share.pass_number]
        in_turns = [number for number in lane.feeds if number not in lane.gathered]
        turns = [
            Turn([intakes[n, region] for n in in_turns], self._repeated(within, in_turns, region))
            for region in within.regions_in(share.region_set)
        ]
        small = [self.censuses[number].feed for number in lane.gathered]
        gathered = [] if within.modules_apart else [intakes[number, 0] for number in lane.gathered]
        opaque = any(self.censuses[number].feed.values.traits.opaque for number in lane.feeds)
        windows = Windows(within, lane, share.range, opaque)
        pipeline = Pipeline(lane, windows, turns, gathered, worker)

        def work(window: Selection, pipeline: Pipeline = pipeline) -> WindowSums | None:
            if within.modules_apart:
                return sum_one_module(pipeline, small, share.region_set, window)
            pipeline.run(window)
            self._report_dropped(window, worker)
            return None

        def trial(train: Selection) -> None:
            """Work on one train with states that are thrown away, to see whether it fails."""
            suspects = pipeline.failed_trains
            if not self.skips and suspects is not None and train.index[0] not in suspects:
                return
            tallies = collections.Counter(worker.tallies)
            spare = [Turn([*map(_spare, turn.intakes)], ()) for turn in turns]
            work(train, Pipeline(lane, windows, spare, [*map(_spare, gathered)], worker))
            worker.tallies = tallies

        sums = []
        for window in windows.each(task.skip, worker, self._hinted(within, share, lane)):
            # After a skip the share will run again, but it goes on to find all the bad trains.
            if bad:
                window = window.subset(~np.isin(window.index, list(bad)))
            if len(window):
                made, skipped = self.guarded(task, worker, window, work, trial)
                bad.update(skipped)
                if made is not None:
                    sums.append(made)
            for writer in writers.values():
                worker.begin()  # A slow or full disk is no train's fault.
                writer.flush()
            del window  # Its buffers are free for the next one.
        return sums

    def _repeated(self, within: Pass, numbers: Sequence[int], region: int) -> set[Column]:
        def columns(at: int) -> list[Column]:
            feeds = [self.censuses[number].feed.narrow(within.regions[at]) for number in numbers]
            return [column for feed in feeds for column in feed.columns]

        if len(within.regions) == 1 or within.lanes[0].modules:
            return set()
        return repeated(columns(region), columns(region - 1) if region else [])

    def _report_dropped(self, selection: Selection, worker: Worker) -> None:
        if self.dropped is not None and selection.row is None:
            positions = selection.index[flags(self.dropped, selection)]
            if len(positions):
                worker.emit(Dropped(positions.tolist()))

    def _hint(self, number: int) -> None:
        """Have the disk fetch the start of a share, while the workers compute."""
        if number >= len(self.plan.shares):
            return
        share = self.plan.shares[number]
        within = self.plan.passes[share.pass_number]
        columns: Sequence[Column]
        for lane in within.lanes:
            if lane.counts is None:  # A step may drop trains, whose frames are then never read.
                continue
            if within.modules_apart:
                small = [self.censuses[each].feed for each in lane.gathered]
                columns = steps_of_module(small, share.region_set)
            else:
                columns = self._hinted(within, share, lane)
            hint(columns, Windows(within, lane, share.range, opaque=False).start(columns))

    def _hinted(self, within: Pass, share: Share, lane: Lane) -> list[Column]:
        """The columns of all that the share reads, unless it goes through several modules."""
        if lane.modules > 1:
            return []
        hull = _hull([within.regions[at] for at in within.regions_in(share.region_set)])
        feeds = [self.censuses[number].feed for number in lane.feeds]
        return list(dict.fromkeys(feed.narrow(hull).values for feed in feeds))

    @functools.cached_property
    def _sizes(self) -> list[dict[int, tuple[Array, Array]]]:
        return [
            {number: share_sizes(within, number, self.censuses[number]) for number in within.feeds}
            for within in self.plan.passes
        ]

    def _intake(
        self,
        share: Share,
        number: int,
        region: int,
        writers: Mapping[int, ShareWriter],
    ) -> Intake:
        census, within = self.censuses[number], self.plan.passes[share.pass_number]
        feed = census.feed.narrow(within.regions_for(number)[region])
        if number in writers:
            return Intake(feed, writers[number], self.first_index)
        rows, groups = (int(each[share.range]) for each in self._sizes[share.pass_number][number])
        if census.grows:
            rows = 0
        planned = groups * feed.group_bytes + rows * feed.row_bytes
        # Half of the spare memory is for the workers, and the other half for the caller.
        regions = max(len(_regions_of(within, share, number)), 1)
        states = len(self.censuses) * regions * self.plan.workers
        spare = self.plan._room.spare / 2 / states
        return Intake(feed, feed.new_state(groups, rows, planned + spare), self.first_index)

    def _part(self, within: Pass, number: int, region: int, intake: Intake) -> Part:
        unlabelled = intake.unlabelled if region == 0 else 0  # Every region has the same rows.
        target = intake.target
        if not isinstance(target, State):
            assert isinstance(target, ShareWriter)
            return Part(region, [], target.receipt(), unlabelled)
        if number not in within.owned or not self.finishes:
            keys, arrays = target.snapshot()
            return Part(region, keys, without_zeros(arrays, target.grouped()), unlabelled)
        if number not in self.outputs:
            return Part(region, target.keys, target.finish(), unlabelled)
        self.outputs[number].finish(target, within.regions_for(number)[region])
        return Part(region, target.keys, None, unlabelled)


def _regions_of(within: Pass, share: Share, number: int) -> range:
    if number not in within.gathered:
        return within.regions_in(share.region_set)
    return range(0 if within.modules_apart else 1)


def _spare(intake: Intake) -> Intake:
    return Intake(intake.feed, intake.feed.new_state())


def _hull(regions: Sequence[Region | None]) -> Region | None:
    """The smallest region around some regions, which come in their order."""
    first, last = regions[0], regions[-1]
    if first is None or last is None:
        return None
    return tuple(
        range(np.min(low), np.max(high) + 1) for low, high in zip(first, last, strict=True)
    )
