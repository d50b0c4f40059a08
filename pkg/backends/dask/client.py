"""The back end on a ``distributed.Client``.

Each task is tied to one worker. Dask would otherwise run a lost one again by itself, even where
that is not safe, and would let a train that crashes take worker after worker with it.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import dataclasses
import itertools
import logging
import queue
import time
from collections.abc import Coroutine
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import KilledWorker

from ...workers.backend import GRACE, Ending
from ...workers.errors import WorkerDied, summary
from ...workers.job import Job, Lost, Outcome, Task
from ...workers.options import Options
from ..cluster.runner import Pace, Remote
from ..cluster.shipping import Shipment
from .worker import Order, hold, job_key, release

_log = logging.getLogger("trainmap")

_ROLL_CALL = 0.2
# A task costs Dask milliseconds, so short shares go together until they take this long.
_TASK_SECONDS = 0.15
_MOST_IN_TASK = 16
# Shorter shares wait at the worker, to hide the way to the caller and back.
_AHEAD_BELOW = 2.0
_TELL_OF_WAIT = 10.0
_REPLACEMENT_WAIT = 300.0


@dataclasses.dataclass(eq=False)
class _Host:
    """A Dask worker. `numbers` are the worker IDs of its threads."""

    address: str
    numbers: tuple[int, ...]
    batches: set[_Batch] = dataclasses.field(default_factory=set)
    reserved: bool = False


@dataclasses.dataclass(eq=False)
class _Batch:
    order: Order
    host: _Host
    future: Any
    fetching: Any = None  # The event loop holds its tasks only weakly.


class Dask(Remote):
    name = "dask"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._client = options.backend
        if self._client.asynchronous:
            raise ValueError("backend= needs a blocking Client, not one with asynchronous=True.")
        self._check_client()
        self._count(self._client.nthreads())

    def _check_client(self) -> None:
        if self._client.status in ("closing", "closed"):
            raise ConnectionError("The Dask client is closed, or has lost its scheduler.")

    def _count(self, threads: dict[str, int]) -> None:
        total = max(sum(threads.values()), 1)
        self.workers = min(total, self.options.workers or total)

    def start(self, job: Job, workers: int | None) -> None:
        shipment = Shipment.of(job)
        self._token = shipment.token
        self._most = min(filter(None, [workers, self.options.workers, 1 << 30]))
        self._replayable = job.replayable
        self._all_traced = job.skips and not job.replayable
        self._hosts: dict[str, _Host] = {}
        self._used: set[str] = set()
        self._threads = 0
        self._out = 0
        self._backlog: collections.deque[Task] = collections.deque()
        self._suspects: set[int] = set()
        self._last_loss: Lost | None = None
        self._empty_since: float | None = None
        self._told = False
        self._pace = Pace()
        self._serial = itertools.count()
        self._news: queue.SimpleQueue[tuple[_Batch | None, Any]] = queue.SimpleQueue()
        self._muster(self._client.nthreads())
        # As a task it outlives any worker, and makes an adaptive cluster ask for its first.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
            self._job = self._client.submit(hold, shipment, key=job_key(self._token))
        self._roll_call = self._spawn(self._call_roll(self._news))

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._client.loop.asyncio_loop)

    async def _call_roll(self, news: queue.SimpleQueue[Any]) -> None:
        known = None
        while self._client.status not in ("closing", "closed"):
            with contextlib.suppress(OSError, AttributeError):  # The client is reconnecting.
                if (threads := await self._client.nthreads()) != known:
                    news.put((None, known := threads))
            await asyncio.sleep(_ROLL_CALL)

    async def _fetch(self, batch: _Batch, news: queue.SimpleQueue[Any]) -> None:
        """Ends when the future is released, and must never be cancelled.

        A client's fetches share one request, and if that is cancelled, all later ones fail.
        """
        try:
            news.put((batch, await batch.future))
        except (Exception, asyncio.CancelledError) as error:
            news.put((batch, error))

    def _muster(self, threads: dict[str, int]) -> list[Any]:
        """Take note of the workers that there are now, and give the shares lost with the others."""
        lost = []
        for address in self._hosts.keys() - threads.keys():
            for batch in list(self._hosts.pop(address).batches):
                lost += self._lose(batch)
        taken = {number for host in self._hosts.values() for number in host.numbers}
        free = (number for number in range(self._most) if number not in taken)
        for address, count in threads.items():
            if address not in self._hosts and (numbers := tuple(itertools.islice(free, count))):
                self._hosts[address] = _Host(address, numbers)
        self._threads = sum(len(host.numbers) for host in self._hosts.values())
        self._count(threads)
        return lost

    def _lose(self, batch: _Batch) -> list[Lost]:
        order = batch.order
        place = self._client.get_metadata([order.key], ()) if order.traced else ()
        reason = f"{batch.host.address} died or left the Dask cluster (its log tells why)"
        self._forget(batch)
        lost = [Lost(task.number, reason, *(place or (-1, -1, task.done))) for task in order.tasks]
        self._suspects.update(task.number for task in order.tasks)
        self._last_loss = lost[0]
        return lost

    def _forget(self, batch: _Batch) -> None:
        batch.host.batches.remove(batch)
        batch.host.reserved = False
        self._out -= 1
        batch.future.release()

    @property
    def _size(self) -> int:
        """How many shares go into a task."""
        most = _MOST_IN_TASK if not self._all_traced else 1
        return max(1, min(int(_TASK_SECONDS / max(self._pace.seconds, 1e-6)), most))

    @property
    def _depth(self) -> int:
        """How many tasks a thread may have."""
        return 2 if self._pace.seconds < _AHEAD_BELOW and not self._all_traced else 1

    def idle(self) -> bool:
        return len(self._backlog) < (self._threads * self._depth - self._out) * self._size

    def submit(self, task: Task) -> None:
        self._backlog.append(task)
        if len(self._backlog) >= self._size * self._threads:
            self._dispatch()

    def _alone(self, task: Task) -> bool:
        """A share that was lost gets a worker to itself, so that it alone is blamed next time."""
        return task.train_by_train or task.number in self._suspects

    def _dispatch(self) -> None:
        backlog, depth = self._backlog, self._depth
        if not backlog:
            return
        # One entry for each task that a worker has room for, the idlest workers first.
        places = [
            (at / len(host.numbers), host)
            for host in self._hosts.values()
            for at in range(len(host.batches), depth * len(host.numbers))
        ]
        places.sort(key=lambda place: place[0])
        size = min(self._size, -(-len(backlog) // max(min(len(places), self._threads), 1)))
        for _, host in places:
            if not backlog:
                break
            alone = self._alone(backlog[0])
            if host.reserved or (alone and host.batches):
                continue
            tasks = [backlog.popleft()]
            while not alone and backlog and len(tasks) < size and not self._alone(backlog[0]):
                tasks.append(backlog.popleft())
            host.reserved = alone
            self._send(host, tasks, traced=alone or self._all_traced)

    def _send(self, host: _Host, tasks: list[Task], *, traced: bool) -> None:
        serial = next(self._serial)
        order = Order(f"trainmap-{self._token}{serial:08x}", tasks, host.numbers, traced)
        future = self._client.submit(
            order, self._job, key=order.key, workers=[host.address], priority=-serial, retries=0
        )
        batch = _Batch(order, host, future)
        batch.fetching = self._spawn(self._fetch(batch, self._news))
        host.batches.add(batch)
        self._used.add(host.address)
        self._out += 1

    def events(self, timeout: float) -> list[Any]:
        self._check_client()
        self._dispatch()
        events = self._collect(timeout)
        if self._hosts:
            self._empty_since = None
        elif not events:
            self._await_workers()
        return events

    def _collect(self, timeout: float) -> list[Any]:
        events: list[Any] = []
        with contextlib.suppress(queue.Empty):
            while True:
                batch, news = self._news.get(timeout=timeout)
                timeout = 0
                if batch is None:
                    events += self._muster(news)
                elif batch in batch.host.batches:  # Otherwise it was given up, and runs again.
                    events += self._finish(batch, news)
        return events

    def _finish(self, batch: _Batch, news: Any) -> list[Any]:
        if isinstance(news, KilledWorker):
            return self._lose(batch)
        self._forget(batch)
        if isinstance(news, BaseException):
            self._check_client()
            raise RuntimeError(
                f"Dask could not run a task on {batch.host.address}: {summary(news)}. Every worker "
                "needs the same version of trainmap, and the tasks must not be cancelled."
            ) from news
        events = [parcel.open() for parcel in news]
        for event in events:
            if isinstance(event, Outcome):
                self._pace.note(event)
        return events

    def _await_workers(self) -> None:
        self._empty_since = self._empty_since or time.monotonic()
        waited = time.monotonic() - self._empty_since
        if waited > _TELL_OF_WAIT and not self._told:
            self._told = True
            _log.warning("The Dask cluster has no workers. Waiting for some to join.")
        limit = parse_timedelta(dask.config.get("distributed.scheduler.no-workers-timeout", None))
        if self._last_loss is not None and waited > (limit or _REPLACEMENT_WAIT):
            raise WorkerDied(
                f"At share {self._last_loss.number}, the worker {self._last_loss.reason}. It was "
                f"the last, and no other has joined in {waited:.0f} s."
            )
        if limit and waited > limit:
            raise TimeoutError(f"No worker has joined the Dask cluster in {waited:.0f} s.")

    def stop(self, ending: Ending) -> list[Any]:
        events: list[Any] = []
        patience = 1.0 if ending is Ending.AT_ONCE else GRACE
        # A cluster that is in trouble must not hide the error that ends the job.
        try:
            with contextlib.suppress(Exception):
                self._check_client()
                self._spawn(self._release(patience)).result(patience + 1)
                deadline = time.monotonic() + 1
                while ending is Ending.AFTER_TRAIN and self._out and time.monotonic() < deadline:
                    events += self._collect(_ROLL_CALL)
        finally:
            with contextlib.suppress(RuntimeError):  # The client's loop is closed.
                self._roll_call.cancel()
                for host in self._hosts.values():
                    for batch in list(host.batches):
                        self._forget(batch)
                self._job.release()
        return events

    async def _release(self, patience: float) -> None:
        """End the job on its workers. Dask would wait long for one that leaves meanwhile."""
        client, deadline = self._client, time.monotonic() + patience
        while addresses := sorted(self._used & (await client.nthreads()).keys()):
            options = {"workers": addresses, "on_error": "ignore"}
            call = asyncio.ensure_future(client.run(release, self._token, patience, **options))
            try:
                while (await client.nthreads()).keys() >= set(addresses):
                    done, _ = await asyncio.wait([call], timeout=_ROLL_CALL)
                    if done or time.monotonic() > deadline:
                        return
            finally:
                call.cancel()
