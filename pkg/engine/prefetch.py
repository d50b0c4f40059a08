"""Ordered parallel iteration: workers fill a ring of shared buffers ahead of the loop."""

from __future__ import annotations

import dataclasses
import io
import pickle
import weakref
from typing import Any, NamedTuple, cast

import numpy as np

from ..functors.columns.bundle import Bundle, cut
from ..functors.columns.column import Selection
from ..functors.columns.source import Items, Source, as_items, item_bytes, prepared
from ..functors.functor import Functor
from ..functors.runtime.arrays import Array, compact_rows, is_broadcast
from ..functors.runtime.buffers import private_copy, scratch
from ..functors.runtime.workspace import own_loop
from ..workers.driver import Driver
from ..workers.job import Job, Worker
from ..workers.messages import Task
from ..workers.options import Options
from ..workers.parcel import Parcel
from ..workers.shared import shared_array
from .call import Call

# While the loop takes one share from each worker, each can fill another.
_SLOTS_PER_WORKER = 2
_MOST_LENT = 3
# Only the pages that are used take memory, so a slot leaves room for items that grow.
_LEAST_SLOT_BYTES = 32 << 20
_ALIGNMENT = 64
# A smaller array stays inside the pickle.
_LEAST_IN_SLOT = 1 << 10
_TRAINS_PER_SHARE = 256
_OPAQUE_TRAINS_PER_SHARE = 8  # Their size is unknown until they are made.


@own_loop
def prefetch(source: Source, positions: Array, seed: int, workers: int | None) -> Items:
    """The trains at these positions that have data, in that order."""
    if not len(positions):
        return
    with Call(Options(workers=workers, progress=False, seed=seed)) as call:
        window = _SLOTS_PER_WORKER * call.backend.workers
        job = _plan_job(prepared(call.bind(cast(Functor, source))), positions, seed, window)
        slots = _Slots(job)
        with Driver(job, call.backend, call.options, call.ledger, window=window) as driver:
            for number, share in enumerate(job.shares):
                slots.assign(number + window)
                while (outcome := driver.next()) is None:
                    pass
                yield from as_items(job.bundle, share, slots.unpack(number, outcome.payload))


class _Fetched(NamedTuple):
    """The buffers of a share's `Parcel`. Each is here itself, or is that slice of the slot.

    Attributes
    ----------
    slot_bytes
        How much of the slot they take.
    """

    buffers: list[Array | slice]
    slot_bytes: int


@dataclasses.dataclass(eq=False, kw_only=True)
class _FetchJob(Job):
    """Share ``n`` is the trains ``shares[n]``, and goes into ``slots[slot_of[n]]``.

    The slots and `slot_of` are shared memory, which the loop's side fills in as it goes.
    """

    bundle: Bundle
    shares: list[Array]
    slots: list[Array]
    slot_of: Array

    def run(self, task: Task, worker: Worker) -> _Fetched:
        selection = Selection(self.shares[task.number], scope=worker)
        read = self.bundle.items_to_copy
        items, _ = self.guarded(task, worker, selection, read, read)
        pickled, *arrays = Parcel.of(items, _dumps, _LEAST_IN_SLOT).buffers
        slot = self.slots[self.slot_of[task.number]]
        buffers: list[Array | slice] = [pickled]
        used = 0
        for array in arrays:
            start = -(-used // _ALIGNMENT) * _ALIGNMENT
            place = slice(start, start + len(array))
            if place.stop <= len(slot):
                slot[place] = array
                buffers.append(place)
                used = place.stop
            else:  # It takes the slower way through the socket.
                buffers.append(array)
        return _Fetched(buffers, used)

    def runs(self) -> list[object]:
        return [*self.bundle.used()]

    def advice(self, position: int) -> str:
        return " To debug it, loop without prefetch()."


class _Pickler(pickle.Pickler):
    """Sends a broadcast mask as its few flags. The loop may change all arrays that it gets."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not np.ndarray or value.flags.writeable:
            return NotImplemented
        rows = compact_rows(value) if is_broadcast(value) else value
        return _full_copy, (rows.copy(), value.shape)


def _full_copy(rows: Array, shape: tuple[int, ...]) -> object:
    return private_copy(np.broadcast_to(rows, shape))


def _dumps(value: object, protocol: int, /, **options: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol, **options).dump(value)
    return file.getvalue()


def _plan_job(bundle: Bundle, positions: Array, seed: int, window: int) -> _FetchJob:
    costs = item_bytes(bundle)[positions]
    most_trains = _TRAINS_PER_SHARE
    if any(column.traits.opaque for column in bundle.used()):
        most_trains = _OPAQUE_TRAINS_PER_SHARE
    enough_for_all_workers = -(-len(positions) // window)
    blocks = cut(costs, most=min(most_trains, enough_for_all_workers))
    slot_bytes = max(_LEAST_SLOT_BYTES, 2 * int(costs.max()))
    slots = min(len(blocks), window + _MOST_LENT)
    return _FetchJob(
        ids=bundle.ids,
        sizes=[block.stop - block.start for block in blocks],
        seed=seed,
        in_background=True,
        bundle=bundle,
        shares=[positions[block] for block in blocks],
        slots=[shared_array((slot_bytes,), np.dtype(np.uint8)) for _ in range(slots)],
        slot_of=shared_array((len(blocks),), np.dtype(np.int64)),
    )


class _Slots:
    """The loop's side of the buffers. It lends them to items, or copies if too many are kept."""

    def __init__(self, job: _FetchJob) -> None:
        self._job = job
        self._free = list(reversed(range(len(job.slots))))
        self._lent: dict[int, weakref.ref[Array]] = {}
        self._assigned = 0

    def assign(self, shares: int) -> None:
        """Give a slot to each of the first so many shares, before it can start."""
        returned = [slot for slot, loan in self._lent.items() if loan() is None]
        for slot in returned:
            del self._lent[slot]
            self._free.append(slot)
        while self._assigned < min(shares, len(self._job.shares)):
            self._job.slot_of[self._assigned] = self._free.pop()
            self._assigned += 1

    def unpack(self, number: int, fetched: _Fetched) -> list[object]:
        """The items of a share. Its slot is free again once nothing refers to their arrays."""
        slot = int(self._job.slot_of[number])
        used = self._job.slots[slot][: fetched.slot_bytes]
        if len(self._lent) < _MOST_LENT and len(used):
            memory = np.frombuffer(used.data, np.uint8)  # Every view of it keeps this array alive.
            self._lent[slot] = weakref.ref(memory)
        else:
            memory = scratch(used.shape, np.uint8)
            memory[...] = used
            self._free.append(slot)
        buffers = [memory[each] if isinstance(each, slice) else each for each in fetched.buffers]
        items: list[object] = Parcel(buffers).open()
        return items
