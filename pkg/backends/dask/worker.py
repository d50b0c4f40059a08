"""What runs inside a Dask worker."""

from __future__ import annotations

import asyncio
import collections
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import distributed
from distributed.utils import sync

from ...workers.job import DONE, FIRST, LAST, StopFlag, Worker
from ...workers.messages import NO_TRAIN, Event, Failed, Task
from ...workers.parcel import Parcel
from ..cluster.runner import Runner
from ..cluster.shipping import Shipment

# Tells the scheduler the first and the last train in hand, and how many trains are done.
_Trace = Callable[[list[int]], None]

_CHECK_EVERY_SECONDS = 1.0


class _Key(NamedTuple):
    """Names a job on one Dask worker. Several of those may share a process."""

    token: str
    host_id: str


_lock = threading.Lock()
_open_jobs: dict[_Key, _OpenJob] = {}
# The tokens of the latest jobs, since a batch may still arrive after its job has ended.
_ended: collections.deque[str] = collections.deque(maxlen=64)


def job_key(token: str) -> str:
    """The key of the task that runs `hold`."""
    return f"trainmap-job-{token}"


def hold(shipment: Shipment) -> Shipment:
    """The task whose result is the job, which Dask then hands from worker to worker."""
    return shipment


class ShareBatch:
    """Shares for one thread. It is the task's callable, as Dask would search arguments for keys.

    Parameters
    ----------
    numbers
        The worker IDs of the host's threads.
    traced
        Whether the scheduler's metadata under `key` follows the train in hand. Dask deletes it
        together with the task.
    """

    def __init__(self, key: str, tasks: list[Task], numbers: tuple[int, ...], traced: bool) -> None:
        self.key = key
        self.tasks = tasks
        self.numbers = numbers
        self.traced = traced

    def __call__(self, shipment: Shipment) -> list[Parcel]:
        """Run the shares, and give all their events."""
        host = distributed.get_worker()
        key = _Key(shipment.token, host.id)

        def trace(place: list[int]) -> None:
            sync(host.loop, host.scheduler.set_metadata, keys=[self.key], value=place)

        with _lock:
            if shipment.token in _ended:
                return []
            if key not in _open_jobs:
                _open_jobs[key] = _OpenJob(key, shipment, self.numbers)
                host.loop.add_callback(_stop_when_dropped, host, key)
            job = _open_jobs[key]
            job.running += 1
        try:
            return job.threads.submit(job.run, self.tasks, trace if self.traced else None).result()
        finally:
            with _lock:
                job.running -= 1
                job.close_if_done()


async def end_job(token: str, patience: float, dask_worker: distributed.Worker) -> None:
    """End a job here, and wait a while for its shares to finish the train in hand."""
    with _lock:
        _ended.append(token)
    job = _stop(_Key(token, dask_worker.id))
    deadline = time.monotonic() + patience
    while job is not None and job.running and time.monotonic() < deadline:
        await asyncio.sleep(0.005)


async def _stop_when_dropped(host: distributed.Worker, key: _Key) -> None:
    """End a job when Dask drops it, as it does if the caller has died."""
    while key in _open_jobs and job_key(key.token) in host.data:
        await asyncio.sleep(_CHECK_EVERY_SECONDS)
    _stop(key)


def _stop(key: _Key) -> _OpenJob | None:
    with _lock:
        job = _open_jobs.get(key)
        if job is not None:
            job.stop[0] = 1
            job.close_if_done()
        return job


class _OpenJob:
    """A job on one Dask worker. It has threads of its own, whose buffers go when they end.

    Attributes
    ----------
    running
        How many of its batches are under way.
    """

    def __init__(self, key: _Key, shipment: Shipment, numbers: tuple[int, ...]) -> None:
        self.stop = [0]
        self.running = 0
        self.threads = ThreadPoolExecutor(len(numbers), "trainmap", self._take_a_number)
        self._key = key
        self._runner = Runner(shipment)
        self._free_numbers = list(numbers)
        self._thread = threading.local()

    def _take_a_number(self) -> None:
        self._thread.number = self._free_numbers.pop(0)

    def run(self, tasks: list[Task], trace: _Trace | None) -> list[Parcel]:
        events: list[Parcel] = []

        def emit(event: Event) -> None:
            events.append(self._runner.pack(event))

        for task in tasks:
            if trace is None:
                worker = Worker(self._thread.number, emit, self.stop)
            else:
                worker = _TracedWorker(self._thread.number, emit, self.stop, trace)
            try:
                ending = self._runner.run(task, worker)
            except KeyboardInterrupt as error:
                ending = self._runner.interrupted(task, error)
            emit(ending)
            if isinstance(ending, Failed):
                break
        return events

    def close_if_done(self) -> None:
        """Call it with the module's lock held."""
        if self.stop[0] and not self.running:
            del _open_jobs[self._key]
            self.threads.shutdown(wait=False)
            self._runner.close()


class _TracedWorker(Worker):
    """A worker that tells where it is before each train, in case it does not survive that."""

    def __init__(
        self, number: int, emit: Callable[[Event], None], stop: StopFlag, trace: _Trace
    ) -> None:
        super().__init__(number, emit, stop)
        self._trace = trace
        self._last_told: list[int] | None = None

    def begin(self, first: int = NO_TRAIN, last: int = NO_TRAIN, allowance: int = 1) -> None:
        super().begin(first, last, allowance)
        self._tell()

    def focus(self, first: int, last: int) -> None:
        super().focus(first, last)
        self._tell()

    def enter(self, index: int, key: tuple[object, ...] | None) -> None:
        super().enter(index, key)
        self._tell()

    def _tell(self) -> None:
        place = [int(self.status[slot]) for slot in (FIRST, LAST, DONE)]
        if place != self._last_told:
            self._trace(place)
            self._last_told = place
