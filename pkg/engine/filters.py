"""Running a source's filters ahead of a reduction.

After a filter, only reading a whole train tells whether it is there. Shares can then neither own
groups nor take a few frames of one module at a time. Once the dropped trains are known, the rest is
planned like any stored source.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..functors.columns.bundle import BLOCK_BYTES, Bundle, cut, train_bytes
from ..functors.columns.column import Column, Selection, walk
from ..functors.columns.reindex import Take, flags
from ..functors.columns.source import TRAINS_AT_ONCE, Source
from ..functors.errors import DataError
from ..functors.fingerprint.opened import Opened, is_noting, noting_opens, pass_on
from ..functors.runtime.arrays import Array
from ..functors.runtime.buffers import release_buffers
from ..functors.runtime.machine import format_bytes
from ..functors.steps.apply import KernelCall, held_by_kernels
from ..functors.steps.filter import keep_if
from ..planning.cuts import even_bounds
from ..planning.groups import Census
from ..planning.inputs import Feed
from ..planning.labels import Labeller
from ..planning.strategies import could_own_groups, keeps_many_rows
from ..planning.tuning import Tuning
from ..reducers.base import Reducer
from ..workers.driver import Driver
from ..workers.job import Job, Worker
from ..workers.messages import Dropped, Task
from .call import Call

_BLOCKS_HELD = 3


def feeds_after_filters(
    call: Call,
    reducers: Mapping[Any, Reducer],
    source: Source,
    dropped: Column,
    tuning: Tuning,
    memory: int,
    only_plans: bool,
) -> list[Feed] | None:
    """The feeds of the trains that pass, or None if the filters had best run with the reducers.

    With `only_plans` no filter runs, and the feeds have all the trains that might pass.
    """
    try:
        bundle = _unfiltered(source)
        if bundle is None or bundle.dropped is not None:
            return None
        feeds = [Feed.of(name, reducer, bundle) for name, reducer in reducers.items()]
        labeller = Labeller(len(source), _raise)
        censuses = [Census.of(feed, labeller) for feed in feeds]
    except DataError:  # The trains that the filters drop may be the faulty ones.
        return None
    has_large_state = any(
        could_own_groups(c, tuning) or keeps_many_rows(c, tuning) for c in censuses
    )
    if not has_large_state and not _is_quicker_ahead(dropped, feeds, tuning):
        return None
    workers = _workers_within(call, dropped, len(source), memory - labeller.held)
    if only_plans:
        return feeds
    _run_filters(call, dropped, bundle, tuning, workers)
    positions = np.arange(len(source))
    positions[sorted({*call.ledger.dropped, *call.ledger.skipped})] = -1
    passed, taken = Take(positions), dict[Column, Column]()

    def take(column: Column) -> Column:
        if column not in taken:  # Feeds that share a column then still read it once.
            taken[column] = passed.apply(column)
        return taken[column]

    return [feed.with_columns(take) for feed in feeds]


def _is_quicker_ahead(dropped: Column, feeds: list[Feed], tuning: Tuning) -> bool:
    """Whether the steps gain more from small blocks than it costs to read some trains twice."""
    columns, trains = [column for feed in feeds for column in feed.columns], len(feeds[0].ids)
    work_bytes = train_bytes(columns, trains)
    if work_bytes.max(initial=0) <= tuning.block_bytes:
        return False  # Whole trains fit the cache anyway.
    filter_bytes = int(train_bytes([dropped], trains).sum())
    if filter_bytes <= work_bytes.sum() // 4:
        return True
    # Frames that are read again must come from the page cache, and not from the disk.
    return filter_bytes <= tuning.large_run and any(column.traits.computes for column in columns)


def _raise(position: int, error: DataError) -> None:
    raise error


def _unfiltered(source: Source) -> Bundle | None:
    """The bundle as if no filter dropped a train. None if a later step might mind that."""
    if not source._drops:
        return source._fixed
    # A user's function must never see a train that was dropped before it, and a join or a batch
    # does something else with such a train than to drop it.
    if source._fixed is None or source._fixed.dropped is None or len(source._parents) != 1:
        return None
    before = _unfiltered(source._parents[0])
    if before is None or getattr(source._build, "func", None) is keep_if:
        return before
    return source._build(before)


def _workers_within(call: Call, dropped: Column, trains: int, memory: int) -> int | None:
    """How many workers have room for a train each. None on a cluster, which has no budget."""
    if not call.backend.shares_memory:
        return None
    size = held_by_kernels([dropped])
    if _sole_reader(dropped) is not None:  # The train, and one more for the filter's own use.
        size = 2 * int(train_bytes([dropped], trains).max(initial=0))
    if size > memory:
        raise MemoryError(
            f"This reduction needs {format_bytes(size)} to filter one train, and memory= allows "
            f"{format_bytes(memory)}. Give filter() a field= to test, or raise the limit."
        )
    size = max(size, _BLOCKS_HELD * BLOCK_BYTES)  # Small trains are read several at a time.
    workers = max(min(memory // size, call.backend.workers), 1)
    call.held_ahead = max(call.held_ahead, min(workers * size, memory))
    return workers


def _run_filters(
    call: Call, dropped: Column, bundle: Bundle, tuning: Tuning, workers: int | None
) -> None:
    """Afterwards the call's ledger lists the dropped trains."""
    positions = bundle.present().nonzero()[0]
    costs = train_bytes([dropped], len(bundle.ids))
    bounds = even_bounds(np.ones(len(positions)), tuning.reference_workers)
    job = _FilterJob(
        ids=bundle.ids,
        sizes=np.diff(bounds).tolist(),
        seed=call.options.seed,
        skips=call.options.skips,
        dropped=dropped,
        shares=np.split(positions, bounds[1:-1]),
        costs=costs,
        notes_opens=is_noting(),
    )
    call.prepare([dropped])
    quiet = dataclasses.replace(call.options, progress=False)
    with Driver(job, call.backend, quiet, call.ledger, workers=workers) as driver:
        while not driver.finished:
            if (outcome := driver.next()) is not None:
                pass_on(outcome.payload or {})
    release_buffers()  # No plan counts those of filters that ran in this process.


@dataclasses.dataclass(eq=False, kw_only=True)
class _FilterJob(Job):
    dropped: Column
    shares: list[Array]
    costs: Array
    notes_opens: bool

    def runs(self) -> list[object]:
        return [self.dropped]

    def run(self, task: Task, worker: Worker) -> Opened:
        """Tell which trains are dropped, and give the files that the filters opened."""

        def test(trains: Selection) -> None:
            worker.emit(Dropped(trains.index[flags(self.dropped, trains)].tolist()))

        worker.sole_reader = _sole_reader(self.dropped)
        share = self.shares[task.number]
        share = share[~np.isin(share, list(task.skip))]
        opened: Opened = {}
        with noting_opens(opened) if self.notes_opens else contextlib.nullcontext():
            for block in cut(self.costs[share], most=TRAINS_AT_ONCE):
                # If the block fails, each train is tried alone, which also tests the good ones.
                self.guarded(task, worker, Selection(share[block], scope=worker), test, test)
        worker.sole_reader = None
        return opened


def _sole_reader(dropped: Column) -> KernelCall | None:
    """The only filter, if it gets numbers that were read for it alone and so may change them."""
    columns = list(walk([dropped]))
    calls = [column for column in columns if isinstance(column, KernelCall)]
    is_read_afresh = all(
        column.files() for column in columns if column.reads() and not column.inputs
    )
    has_objects = any(column.field.dtype.hasobject for column in columns)
    return calls[0] if len(calls) == 1 and is_read_afresh and not has_objects else None
