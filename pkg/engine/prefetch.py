"""Ordered parallel iteration: workers fill a ring of shared buffers ahead of the loop."""

from __future__ import annotations

import dataclasses
import pickle
import weakref
from typing import Any, NamedTuple, cast

import numpy as np

from ..functors.columns.bundle import Bundle, cut
from ..functors.columns.column import Selection
from ..functors.columns.source import Source
from ..functors.functor import Functor
from ..functors.runtime.arrays import Array
from ..functors.runtime.buffers import scratch
from ..functors.streams.epochs import Items, as_items, item_bytes, prepared
from ..workers.driver import Driver
from ..workers.job import Job, Task, Worker
from ..workers.options import Options
from ..workers.shared import shared_array
from .call import Call

# While the loop takes one share from each worker, each can fill another.
_SLOTS_PER_WORKER = 2
_MOST_LENT = 3
# Only the pages that are used take memory, so a slot leaves room for items that grow.
_LEAST_SLOT_BYTES = 32 << 20
_ALIGNMENT = 64
_IN_PICKLE = 1 << 10
_TRAINS = 256
_OPAQUE_TRAINS = 8


class _Parcel(NamedTuple):
    """Pickled items, and where in their slot each array lies."""

    body: bytes
    spans: list[tuple[int, int]]


@dataclasses.dataclass(eq=False, kw_only=True)
class _Fetch(Job):
    bundle: Bundle
    shares: list[Array]
    slots: list[Array]
    slot_of: Array

    def run(self, task: Task, worker: Worker) -> _Parcel:
        selection = Selection(self.shares[task.number], scope=worker)
        items, _ = self.guarded(task, worker, selection, self.bundle.items, self.bundle.items)
        slot = self.slots[self.slot_of[task.number]]
        spans: list[tuple[int, int]] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            start = -(-spans[-1][1] // _ALIGNMENT) * _ALIGNMENT if spans else 0
            stop = start + raw.nbytes
            if raw.nbytes < _IN_PICKLE or stop > len(slot):
                return True
            slot[start:stop] = np.frombuffer(raw, np.uint8)
            spans.append((start, stop))
            return False

        return _Parcel(pickle.dumps(items, 5, buffer_callback=stays_in_pickle), spans)

    def advice(self, position: int) -> str:
        return " To debug it, loop without prefetch()."


def prefetch(source: Source, positions: Array, seed: int, workers: int | None) -> Items:
    """The trains at these positions that have data, in that order."""
    if not len(positions):
        return
    with Call(Options(workers=workers, progress=False, seed=seed)) as call:
        window = _SLOTS_PER_WORKER * call.backend.workers
        job = _job(prepared(call.bind(cast(Functor, source))), positions, seed, window)
        slots = _Slots(job)
        with Driver(job, call.backend, call.options, call.ledger, window=window) as driver:
            for number, share in enumerate(job.shares):
                slots.assign(number + window)
                while (outcome := driver.next()) is None:
                    pass
                yield from as_items(job.bundle, share, slots.unpack(number, outcome.payload))


class _Slots:
    """The loop's side of the buffers. It lends them to items, or copies if too many are kept."""

    def __init__(self, job: _Fetch) -> None:
        self._job = job
        self._free = list(range(len(job.slots)))[::-1]
        self._lent: dict[int, weakref.ref[Array]] = {}
        self._assigned = 0

    def assign(self, shares: int) -> None:
        """Give a slot to each of the first so many shares, before it can start."""
        for slot in [slot for slot, loan in self._lent.items() if loan() is None]:
            del self._lent[slot]
            self._free.append(slot)
        while self._assigned < min(shares, len(self._job.shares)):
            self._job.slot_of[self._assigned] = self._free.pop()
            self._assigned += 1

    def unpack(self, number: int, parcel: _Parcel) -> list[Any]:
        slot = int(self._job.slot_of[number])
        used = self._job.slots[slot][: parcel.spans[-1][1] if parcel.spans else 0]
        if len(self._lent) < _MOST_LENT and len(used):
            own = np.frombuffer(used.data, np.uint8)  # Every view of it keeps this array alive.
            self._lent[slot] = weakref.ref(own)
        else:
            own = scratch(used.shape, np.uint8)
            own[...] = used
            self._free.append(slot)
        buffers = [own[start:stop] for start, stop in parcel.spans]
        items: list[Any] = pickle.loads(parcel.body, buffers=buffers)
        return items


def _job(bundle: Bundle, positions: Array, seed: int, slots: int) -> _Fetch:
    costs = item_bytes(bundle)[positions]
    most = _OPAQUE_TRAINS if any(column.traits.opaque for column in bundle.used()) else _TRAINS
    blocks = cut(costs, most=min(most, -(-len(positions) // slots)))
    size = max(_LEAST_SLOT_BYTES, 2 * int(costs.max()))
    return _Fetch(
        ids=bundle.ids,
        sizes=[block.stop - block.start for block in blocks],
        seed=seed,
        lingers=True,
        bundle=bundle,
        shares=[positions[block] for block in blocks],
        slots=[shared_array((size,), np.dtype(np.uint8)) for _ in blocks[: slots + _MOST_LENT]],
        slot_of=shared_array((len(blocks),), np.dtype(np.int64)),
    )
