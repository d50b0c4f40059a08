"""A worker's part of a reduction: one share, from its blocks to its states."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..functors.columns.column import Column, Selection
from ..functors.columns.reindex import flags
from ..functors.runtime.arrays import Array
from ..planning.groups import Census
from ..planning.inputs import Feed
from ..planning.memory import share_sizes
from ..planning.plan import Plan, Share
from ..reducers.base import Arrays
from ..reducers.state import Key, State
from ..workers.job import Dropped, Job, Task, Worker
from .blocks import Blocks
from .canvas import Canvas
from .sink import SpoutMaker


class Part(NamedTuple):
    """What a share made for one reducer: a state, or finished outputs if it owns the groups.

    `arrays` is None if they are on the shared canvas already. `unlabelled` counts rows left out.
    """

    keys: list[Key]
    arrays: Arrays | None
    unlabelled: int


@dataclasses.dataclass(eq=False, kw_only=True)
class ReduceJob(Job):
    plan: Plan
    censuses: Sequence[Census]
    dropped: Column | None
    canvases: Mapping[int, Canvas]
    spouts: Mapping[int, SpoutMaker]

    def run(self, task: Task, worker: Worker) -> dict[int, Part] | None:
        with contextlib.ExitStack() as stack:
            return self._run(task, worker, stack)

    def _run(
        self, task: Task, worker: Worker, stack: contextlib.ExitStack
    ) -> dict[int, Part] | None:
        share = self.plan.shares[task.number]
        sweep = self.plan.passes[share.sweep]
        feeds = self._feeds(share.sweep, share.tile)
        spouts = {
            n: stack.enter_context(self.spouts[n](task.number)) for n in feeds if n in self.spouts
        }
        states: dict[int, Any] = dict(spouts)
        for number, feed in feeds.items():
            if number in spouts:
                continue
            rows, groups = (int(each[share.range]) for each in self._sizes[share.sweep][number])
            rows = 0 if self.censuses[number].grows else rows
            planned = groups * feed.group_bytes + rows * feed.row_bytes
            spare = self.plan._spare / (2 * len(self.censuses) * self.plan.workers)
            states[number] = feed.new_state(groups, rows, planned + spare)
        unlabelled = dict.fromkeys(feeds, 0)
        bad: set[int] = set()
        for stream in sweep.streams:
            mine = {number: feeds[number] for number in stream.feeds}
            blocks = Blocks(sweep, stream, mine, self.censuses[stream.feeds[0]].feed, self.dropped)
            work = functools.partial(self._take_in, blocks, worker, states, unlabelled)
            trial = functools.partial(self._try, blocks, worker)
            for selection in blocks.spans(share, task.skip, worker):
                # After a skip the share will run again, but it goes on to find all bad trains.
                if bad:
                    selection = selection.subset(~np.isin(selection.index, list(bad)))
                if len(selection):
                    bad.update(self.guarded(task, worker, selection, work, trial)[1])
                for spout in spouts.values():
                    worker.begin()  # A slow or full disk is no train's fault.
                    spout.flush()
        if bad:
            return None
        worker.begin()
        return {n: self._part(n, share, state, unlabelled[n]) for n, state in states.items()}

    @functools.cached_property
    def _sizes(self) -> list[dict[int, tuple[Array, Array]]]:
        return [
            {number: share_sizes(sweep, number, self.censuses[number]) for number in sweep.feeds}
            for sweep in self.plan.passes
        ]

    def _feeds(self, sweep: int, tile: int) -> dict[int, Feed]:
        region = self.plan.passes[sweep].tiles[tile]
        feeds = {number: self.censuses[number].feed for number in self.plan.passes[sweep].feeds}
        if region is None:
            return feeds
        cropped: dict[Column, Column] = {}
        return {number: feed.narrow(region, cropped) for number, feed in feeds.items()}

    def _take_in(
        self,
        blocks: Blocks,
        worker: Worker,
        states: Mapping[int, State],
        unlabelled: dict[int, int],
        selection: Selection,
    ) -> None:
        for part, feeds in blocks.turns(selection):
            if blocks.span > 1:
                worker.focus(part.index.tolist())
            for number, feed in feeds.items():
                unlabelled[number] += feed.take_in(states[number], part)
        if self.dropped is not None and selection.row is None:
            dropped = selection.index[flags(self.dropped, selection)]
            if len(dropped):
                worker.emit(Dropped(dropped.tolist()))

    def _try(self, blocks: Blocks, worker: Worker, selection: Selection) -> None:
        states = {number: feed.new_state() for number, feed in blocks.feeds.items()}
        self._take_in(blocks, worker, states, dict.fromkeys(states, 0), selection)

    def _part(self, number: int, share: Share, state: Any, unlabelled: int) -> Part:
        sweep = self.plan.passes[share.sweep]
        unlabelled *= share.tile == 0
        if number in self.spouts:
            return Part([], state.receipt(), unlabelled)
        if number not in sweep.owned:
            keys, arrays = state.snapshot()
            return Part(keys, arrays, unlabelled)
        if number not in self.canvases:
            return Part(state.keys, state.finish(), unlabelled)
        self.canvases[number].paint(state.keys, sweep.tiles[share.tile], state.finish())
        return Part(state.keys, None, unlabelled)
