"""Calling a kernel for each train."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..functors.columns.bundle import Bundle, train_bytes
from ..functors.columns.column import Column, Gap, Selection
from ..functors.columns.source import TRAINS_AT_ONCE, Source, TrainId, in_blocks
from ..functors.runtime import lru
from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import default_memory
from ..functors.sources.pasha import as_train
from ..planning.cuts import even_bounds, good_cuts
from ..results.report import Report
from ..workers.driver import Driver
from ..workers.job import DONE, Job, Worker
from ..workers.messages import Dropped, Task
from .call import Call

_SHARES = 64
_SHARE_BYTES = 256 << 20


@dataclasses.dataclass(eq=False, kw_only=True)
class KernelJob(Job):
    """A job that calls a kernel. pasha's programs keep pasha's rules, without `watch_writes`."""

    kernel: Callable[..., object]
    watch_writes: bool

    def runs(self) -> list[object]:
        return [self.kernel] if self.watch_writes else []


@dataclasses.dataclass(eq=False, kw_only=True)
class MapJob(KernelJob):
    """Share ``n`` is ``positions[bounds[n]:bounds[n + 1]]``, read `most` trains at a time.

    A worker keeps up to `decoded_bytes` of chunks, so that its next share finds them decoded.
    """

    bundle: Bundle
    positions: Array
    bounds: Array
    costs: Array
    most: int
    decoded_bytes: int

    def runs(self) -> list[object]:
        return [*self.bundle.used(), *super().runs()]

    def run(self, task: Task, worker: Worker) -> dict[str, int]:
        """Gives what the steps have counted."""
        worker.tallies.clear()
        with lru.limited(self.decoded_bytes):
            self._map(task, worker)
        return dict(worker.tallies)

    def _map(self, task: Task, worker: Worker) -> None:
        positions = self.positions[self.bounds[task.number] : self.bounds[task.number + 1]]
        places = np.arange(task.done, len(positions))
        if task.skip:
            places = places[~np.isin(positions[places], list(task.skip))]
        most = 1 if task.train_by_train else self.most
        read = functools.partial(self._read, task, worker, positions)
        kernel, status = self.kernel, worker.status
        trains = in_blocks(positions[places], self.costs, most, read)
        for position, train_id, again, place, data in trains:
            if type(data) is not Gap:
                worker.enter(position, (train_id, again))
                try:
                    kernel(position, train_id, data)
                except (Exception, SystemExit) as error:
                    self.blame(error, task, worker, position)
            status[DONE] = place + 1
            del data  # So that the next block can use the same buffer.

    def _read(
        self, task: Task, worker: Worker, positions: Array, index: Array
    ) -> Iterator[tuple[int, TrainId, int, int, object]]:
        """A block's trains: position, ID, earlier uses of the ID, place in the share, data."""
        read, items = self.bundle.items, None
        while items is None and len(index):
            items, bad = self.guarded(task, worker, Selection(index, scope=worker), read, read)
            if bad:
                index = index[~np.isin(index, bad)]
        lists = (index, self.ids[index], self.bundle.again[index], positions.searchsorted(index))
        trains = list(zip(*(array.tolist() for array in lists), items or (), strict=True))
        if self.bundle.dropped is not None:
            dropped = [train[0] for train in trains if train[-1] is Gap.DROPPED]
            if dropped:
                worker.emit(Dropped(dropped))
        yield from trains
        worker.begin()


def run_map(
    call: Call,
    kernel: Callable[..., object],
    source: Source,
    *,
    idempotent: bool = False,
    only: Array | None = None,
    watch_writes: bool = True,
) -> Report:
    bundle, options = call.bind(source), call.options
    used = bundle.used()
    present = source._present & bundle.present()
    positions = present.nonzero()[0] if only is None else np.unique(only[present[only]])
    costs = train_bytes(used, len(source))
    total = int(costs[positions].sum())
    # Nothing is merged, so here the shares may follow the number of workers.
    shares = max(_SHARES, 8 * call.backend.workers, min(total // _SHARE_BYTES, 1 << 14))
    cuts = good_cuts(used, len(source))
    bounds = even_bounds(np.ones(len(positions)), shares, None if cuts is None else cuts[positions])
    job = MapJob(
        ids=bundle.ids,
        sizes=np.diff(bounds).tolist(),
        seed=options.seed,
        skips=options.skips,
        replayable=idempotent,
        kernel=kernel,
        watch_writes=watch_writes,
        bundle=bundle,
        positions=positions,
        bounds=bounds,
        costs=costs,
        most=1
        if options.timeout or (options.skips and not idempotent and bundle.dropped)
        else TRAINS_AT_ONCE,
        decoded_bytes=_room_for_chunks(used, call.backend.workers),
    )
    call.prepare(used)
    tallies: list[dict[str, int]] = []
    workers = _drive(call, job, tallies)
    report = call.report(
        bundle.ids,
        present,
        workers=workers,
        shares=len(job.sizes),
        bytes_read=total,
        counted=dict(sum(map(collections.Counter, tallies), collections.Counter[str]())),
        lost=dict(bundle.lost),
        unpaired=dict(bundle.unpaired),
    )
    left_out = int(present.sum()) - len(positions)
    return dataclasses.replace(report, processed=report.processed - left_out)


def _room_for_chunks(columns: Sequence[Column], workers: int) -> int:
    """Chunks that span many trains may take a worker's part of half the memory."""
    if not any(column.traits.multi_row_chunks for column in columns):
        return lru.DEFAULT_BYTES
    return default_memory() // (2 * workers)


def _drive(call: Call, job: Job, outcomes: list[Any] | None = None) -> int:
    """Run a job to its end, and tell how many workers it could use."""
    call.planned()
    with Driver(job, call.backend, call.options, call.ledger) as driver:
        while not driver.finished:
            if (outcome := driver.next()) is not None and outcomes is not None:
                outcomes.append(outcome.payload)
    return max(1, min(call.backend.workers, len(job.sizes)))


@dataclasses.dataclass(eq=False, kw_only=True)
class _ForeignJob(KernelJob):
    """The shares of a pasha functor, whose trains show only as it is iterated.

    With `as_given`, the kernel gets each entry as it is.
    """

    functor: Any
    shares: Sequence[Any]
    as_given: bool

    def run(self, task: Task, worker: Worker) -> int:
        count = 0
        for count, entry in enumerate(self.functor.iterate(self.shares[task.number]), 1):
            index, train_id, data = as_train(entry, count - 1)
            position = int(index) if isinstance(index, int | np.integer) else count - 1
            worker.enter(
                position, (train_id.item() if isinstance(train_id, np.generic) else train_id, 0)
            )
            try:
                self.kernel(*(entry if self.as_given else (index, train_id, data)))
            except (Exception, SystemExit) as error:
                error.add_note(f"trainmap: raised at index {index}, train {train_id}.")
                raise
            worker.begin(position, position + 1)
        return count

    def where(self, first: int, last: int) -> str:
        return f"index {first}" if first == last else f"the entry after index {first}"

    def advice(self, position: int) -> str:
        return ""


def run_foreign(
    call: Call,
    kernel: Callable[..., object],
    functor: Any,
    parts: int,
    *,
    idempotent: bool = False,
    as_given: bool = False,
) -> Report:
    shares = list(functor.split(parts))
    job = _ForeignJob(
        ids=np.empty(0, np.int64),
        sizes=[len(range(share.start, share.stop)) if _is_range(share) else 1 for share in shares],
        seed=call.options.seed,
        replayable=idempotent,
        kernel=kernel,
        watch_writes=not as_given,
        functor=functor,
        shares=shares,
        as_given=as_given,
    )
    counts: list[int] = []
    workers = _drive(call, job, counts)
    ids = np.arange(sum(counts))
    return call.report(ids, np.ones(len(ids), bool), workers=workers, shares=len(shares))


def _is_range(share: object) -> bool:
    return isinstance(share, slice) and all(type(end) is int for end in (share.start, share.stop))
