"""A worker's part of a reduction: one share, from its blocks to its states."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..functors.core.arrays import Array, expand
from ..functors.core.bundle import BLOCK_BYTES, BLOCK_ROWS, cut
from ..functors.core.column import Column, Selection
from ..functors.core.reindex import flags
from ..reducers.base import Arrays
from .budget import share_sizes
from .canvas import Canvas
from .census import Census
from .feed import Feed
from .job import Dropped, Job, Task, Worker
from .plan import Pass, Plan, Share, Stream
from .sink import SpoutMaker
from .state import Key, State

# A share of several groups takes them in turn within this many trains, so its reads lie close.
_WINDOW_TRAINS = 64
_OPAQUE_TRAINS = 256
_ADVISE_BYTES = 32 << 20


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
    gate: Column | None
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
            work = functools.partial(self._take_in, mine, states, unlabelled)
            trial = functools.partial(self._try, mine)
            for selection in self._blocks(share, stream, mine, task, worker):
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
        feeds: Mapping[int, Feed],
        states: Mapping[int, State],
        unlabelled: dict[int, int],
        selection: Selection,
    ) -> None:
        for number, feed in feeds.items():
            unlabelled[number] += feed.take_in(states[number], selection)
        if self.gate is not None and selection.row is None:
            dropped = selection.index[flags(self.gate, selection)]
            if len(dropped) and isinstance(selection.scope, Worker):
                selection.scope.emit(Dropped(dropped.tolist()))

    def _try(self, feeds: Mapping[int, Feed], selection: Selection) -> None:
        states = {number: feed.new_state() for number, feed in feeds.items()}
        self._take_in(feeds, states, dict.fromkeys(feeds, 0), selection)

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

    def _blocks(
        self, share: Share, stream: Stream, feeds: Mapping[int, Feed], task: Task, worker: Worker
    ) -> Iterator[Selection]:
        sweep = self.plan.passes[share.sweep]
        start, stop = sweep.bounds[share.range : share.range + 2].tolist()
        leads = list(dict.fromkeys(feed.lead for feed in feeds.values()))
        block_rows = stream.block_rows
        part = 1.0
        if len(sweep.tiles) > 1:
            part = leads[0].field.size / self.censuses[stream.feeds[0]].feed.lead.field.size
            part = max(part, sweep.again)
            block_rows = min(int(block_rows / part), BLOCK_ROWS)
        index, row = _entries(sweep, stream, start, stop, block_rows)
        if task.skip:
            keep = ~np.isin(index, list(task.skip))
            index, row = index[keep], None if row is None else row[keep]
        if row is None:
            most = _OPAQUE_TRAINS if any(lead.opaque for lead in leads) else BLOCK_ROWS
            blocks = cut(stream.costs[index], int(BLOCK_BYTES / part), most)
        else:
            blocks = [slice(at, at + block_rows) for at in range(0, len(index), block_rows)]
        everything = Selection(index, row, worker)
        ahead = _ADVISE_BYTES // BLOCK_BYTES
        for number, block in enumerate(blocks):
            # Scattered rows defeat the system's read-ahead, so it is told what comes next.
            if number % ahead == 0 and (sweep.order is not None or part < 1):
                last = blocks[min(number + 2 * ahead, len(blocks)) - 1]
                first = blocks[min(number + ahead, len(blocks) - 1)] if number else block
                coming = everything.subset(slice(first.start, last.stop))
                for lead in leads:
                    lead.advise(coming)
            yield everything.subset(block)


def _entries(
    sweep: Pass, stream: Stream, start: int, stop: int, block_rows: int
) -> tuple[Array, Array | None]:
    """A range's trains, or its single rows if a train is more than a block or is not all in it."""
    counts = stream.counts
    if counts is None:
        return np.arange(start, stop), None
    if sweep.order is None:
        index = start + counts[start:stop].nonzero()[0]
        if counts[index].max(initial=0) <= block_rows:
            return index, None
        train, row = expand(counts[index])
        return index[train], row
    rows, ends = sweep.order[start:stop], counts.cumsum()
    index = ends.searchsorted(rows, "right")
    order = np.argsort(index // _WINDOW_TRAINS, kind="stable")
    return index[order], (rows - ends[index] + counts[index])[order]
