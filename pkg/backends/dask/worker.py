"""What runs inside a Dask worker."""

from __future__ import annotations

import asyncio
import collections
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distributed import get_worker
from distributed.utils import sync

from ...functors.runtime.handles import close_files
from ...workers.job import DONE, INDEX, LAST, Failed, Task, Worker
from ..cluster.runner import Runner
from ..cluster.shipping import Parcel, Shipment

_Name = tuple[str, str]  # A job's token and a worker's ID, since workers may share a process.

_lock = threading.Lock()
_guests: dict[_Name, _Guest] = {}
# A task may still arrive after its job has ended.
_ended: collections.deque[str] = collections.deque(maxlen=64)
_thread = threading.local()
_VISIT = 1.0


class _Guest:
    """A job on one worker. It has threads of its own, whose buffers go when they end."""

    def __init__(self, name: _Name, shipment: Shipment, numbers: tuple[int, ...]) -> None:
        self.name = name
        self.runner = Runner(shipment)
        self.stop = [0]
        self.running = 0
        free = list(numbers)
        self.threads = ThreadPoolExecutor(
            len(numbers), "trainmap", lambda: setattr(_thread, "number", free.pop(0))
        )

    def run(self, tasks: list[Task], tell: Callable[[list[int]], object] | None) -> list[Parcel]:
        events: list[Parcel] = []

        def emit(event: Any) -> None:
            events.append(self.runner.pack(event))

        for task in tasks:
            worker = _Traced(_thread.number, emit, self.stop)
            worker.tell = tell
            try:
                emit(end := self.runner.run(task, worker))
            except KeyboardInterrupt as error:
                emit(end := self.runner.interrupted(task, error))
            if isinstance(end, Failed):
                break
        return events

    def close_if_done(self) -> None:
        if self.stop[0] and not self.running:
            del _guests[self.name]
            self.threads.shutdown(wait=False)
            close_files()


class _Traced(Worker):
    """A worker that can tell where it is before each train, in case it does not survive that."""

    tell: Callable[[list[int]], object] | None = None
    _told: list[int] | None = None

    def enter(self, index: int, key: tuple[object, ...] | None) -> None:
        super().enter(index, key)
        self._trace()

    def begin(self, first: int = -1, last: int = -1, allowance: int = 1) -> None:
        super().begin(first, last, allowance)
        self._trace()

    def _trace(self) -> None:
        if self.tell is not None:
            place = [int(self.status[slot]) for slot in (INDEX, LAST, DONE)]
            if place != self._told:
                self.tell(place)
                self._told = place


def hold(shipment: Shipment) -> Shipment:
    """The task whose result is the job, which Dask then hands from worker to worker."""
    return shipment


class Order:
    """Shares for one thread, as a callable, since Dask would search arguments for its keys.

    With `traced`, the scheduler's metadata under `key` follows the train in hand. Dask deletes it
    together with the task.
    """

    def __init__(self, key: str, tasks: list[Task], numbers: tuple[int, ...], traced: bool) -> None:
        self.key = key
        self.tasks = tasks
        self.numbers = numbers
        self.traced = traced

    def __call__(self, shipment: Shipment) -> list[Parcel]:
        host = get_worker()
        name = shipment.token, host.id

        def tell(place: list[int]) -> None:
            sync(host.loop, host.scheduler.set_metadata, keys=[self.key], value=place)

        with _lock:
            if shipment.token in _ended:
                return []
            if name not in _guests:
                _guests[name] = _Guest(name, shipment, self.numbers)
                host.loop.add_callback(_outlive, host, shipment.token)
            guest = _guests[name]
            guest.running += 1
        try:
            return guest.threads.submit(
                guest.run, self.tasks, tell if self.traced else None
            ).result()
        finally:
            with _lock:
                guest.running -= 1
                guest.close_if_done()


def job_key(token: str) -> str:
    return f"trainmap-job-{token}"


async def _outlive(host: Any, token: str) -> None:
    """End a job when Dask drops it, as it does if the caller has died."""
    while (token, host.id) in _guests and job_key(token) in host.data:
        await asyncio.sleep(_VISIT)
    _dismiss((token, host.id))


def _dismiss(name: _Name) -> _Guest | None:
    with _lock:
        guest = _guests.get(name)
        if guest is not None:
            guest.stop[0] = 1
            guest.close_if_done()
        return guest


async def release(token: str, patience: float, dask_worker: Any) -> None:
    """End a job here, and wait a while for its shares to finish the train in hand."""
    with _lock:
        _ended.append(token)
    guest, deadline = _dismiss((token, dask_worker.id)), time.monotonic() + patience
    while guest is not None and guest.running and time.monotonic() < deadline:
        await asyncio.sleep(0.005)
