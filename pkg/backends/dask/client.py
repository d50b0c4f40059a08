"""The back end on a ``distributed.Client``.

The job goes to the cluster once, as the result of a task. Shares follow in batches, each a Dask
task that depends on the job. Every batch is tied to one worker. Dask would otherwise run a lost
one again by itself, even where that is not safe, and would let a train that crashes take worker
after worker with it.

Two kinds of coroutine run on the client's event loop: one watches which workers there are, and
one for each batch waits for its result. They only put news on a queue. All else happens in the
caller's thread.
"""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import logging
import queue
import sys
import time
from collections.abc import Coroutine
from typing import NamedTuple

import dask
from dask.utils import parse_timedelta
from distributed import Client, Future, KilledWorker

from ...workers.backend import GRACE_SECONDS, Ending, Pool
from ...workers.errors import WorkerDied, summary
from ...workers.job import Job
from ...workers.messages import NO_TRAIN, Event, Lost, Task
from ...workers.options import Options
from ...workers.parcel import Parcel
from ..cluster.runner import ClusterBackend, ShareTime
from ..cluster.shipping import Shipment
from .worker import ShareBatch, end_job, hold, job_key

_log = logging.getLogger("trainmap")

_WATCH_EVERY_SECONDS = 0.2
# A task costs Dask milliseconds, so short shares go together until they take this long.
_BATCH_SECONDS = 0.15
_MOST_IN_BATCH = 16
# Shorter shares wait at the worker, to hide the way to the caller and back.
_SEND_AHEAD_BELOW_SECONDS = 2.0
_WARN_OF_NO_WORKERS_SECONDS = 10.0
_WAIT_FOR_REPLACEMENT_SECONDS = 300.0
_BRIEF_WAIT_SECONDS = 1.0


class Dask(ClusterBackend):
    """Each thread of a Dask worker is a worker here. `workers` follows them as they come and go."""

    name = "dask"

    def __init__(self, options: Options, client: Client) -> None:
        super().__init__(options)
        if client.asynchronous:
            raise ValueError("backend= needs a blocking Client, not one with asynchronous=True.")
        _check_open(client)
        self.client = client
        self.count_workers(client.nthreads())

    def count_workers(self, threads: dict[str, int]) -> None:
        total = max(sum(threads.values()), 1)
        self.workers = min(total, self.options.workers or total)

    @functools.cached_property
    def worker_memory(self) -> int | None:
        """The smallest ``--memory-limit`` of the present workers, which their threads share."""
        workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
        limits = [int(worker["memory_limit"]) for worker in workers if worker["memory_limit"]]
        return min(limits, default=None)

    def start(self, job: Job, workers: int | None) -> Pool:
        most_threads = min(workers or sys.maxsize, self.options.workers or sys.maxsize)
        return _DaskPool(self, job, most_threads)


@dataclasses.dataclass(eq=False)
class _Host:
    """A Dask worker.

    Attributes
    ----------
    numbers
        The worker IDs of its threads.
    reserved
        Whether it runs a share that must have it to itself.
    """

    address: str
    numbers: tuple[int, ...]
    sent: set[_Sent] = dataclasses.field(default_factory=set)
    reserved: bool = False


@dataclasses.dataclass(eq=False)
class _Sent:
    """A batch that is on the cluster."""

    batch: ShareBatch
    host: _Host
    future: Future
    # Kept here, because the event loop holds its tasks only weakly.
    fetching: concurrent.futures.Future[None] | None = None


class _WorkersChanged(NamedTuple):
    threads: dict[str, int]


class _BatchEnded(NamedTuple):
    sent: _Sent
    result: list[Parcel] | BaseException


class _DaskPool:
    def __init__(self, backend: Dask, job: Job, most_threads: int) -> None:
        shipment = Shipment.of(job)
        self._backend = backend
        self._client = backend.client
        self._token = shipment.token
        self._most_threads = most_threads
        # A map that skips and may not repeat a train has to know where every death happened.
        self._trace_all = job.skips and not job.replayable
        self._pace = ShareTime()

        self._hosts: dict[str, _Host] = {}
        self._addresses_used: set[str] = set()
        self._threads = 0
        self._backlog: collections.deque[Task] = collections.deque()
        self._batches_out = 0
        self._batch_numbers = itertools.count()
        self._shares_lost: set[int] = set()
        self._last_loss: Lost | None = None
        self._no_workers_since: float | None = None
        self._has_warned = False
        self._news: queue.SimpleQueue[_WorkersChanged | _BatchEnded] = queue.SimpleQueue()

        self._update_hosts(self._client.nthreads())
        # As a task it outlives any worker, and makes an adaptive cluster ask for its first.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
            self._job = self._client.submit(hold, shipment, key=job_key(self._token))
        self._watching = self._on_event_loop(self._watch_workers())

    # Sending shares.

    def has_room(self) -> bool:
        free_places = self._threads * self._batches_per_thread() - self._batches_out
        return len(self._backlog) < free_places * self._shares_per_batch()

    def submit(self, task: Task) -> None:
        self._backlog.append(task)
        if len(self._backlog) >= self._shares_per_batch() * self._threads:
            self._send_backlog()

    def _shares_per_batch(self) -> int:
        if self._trace_all:
            return 1
        fitting = int(_BATCH_SECONDS / max(self._pace.seconds, 1e-6))
        return max(1, min(fitting, _MOST_IN_BATCH))

    def _batches_per_thread(self) -> int:
        if self._trace_all or self._pace.seconds >= _SEND_AHEAD_BELOW_SECONDS:
            return 1
        return 2

    def _runs_alone(self, task: Task) -> bool:
        """A share that was lost gets a worker to itself, so that it alone is blamed next time."""
        return task.train_by_train or task.number in self._shares_lost

    def _free_places(self) -> list[_Host]:
        """Each host once for every batch that it has room for, the least busy first."""
        places = []
        for host in self._hosts.values():
            threads = len(host.numbers)
            for batches in range(len(host.sent), self._batches_per_thread() * threads):
                places.append((batches / threads, host))
        places.sort(key=lambda place: place[0])
        return [host for _, host in places]

    def _send_backlog(self) -> None:
        backlog = self._backlog
        if not backlog:
            return
        places = self._free_places()
        # A short backlog is spread over the threads, and not put into a few full batches.
        takers = max(min(len(places), self._threads), 1)
        size = min(self._shares_per_batch(), -(-len(backlog) // takers))
        for host in places:
            if not backlog:
                break
            alone = self._runs_alone(backlog[0])
            if host.reserved or (alone and host.sent):
                continue
            tasks = [backlog.popleft()]
            while not alone and backlog and len(tasks) < size and not self._runs_alone(backlog[0]):
                tasks.append(backlog.popleft())
            host.reserved = alone
            self._send(host, tasks, traced=alone or self._trace_all)

    def _send(self, host: _Host, tasks: list[Task], *, traced: bool) -> None:
        number = next(self._batch_numbers)
        batch = ShareBatch(f"trainmap-{self._token}{number:08x}", tasks, host.numbers, traced)
        future = self._client.submit(
            batch, self._job, key=batch.key, workers=[host.address], priority=-number, retries=0
        )
        sent = _Sent(batch, host, future)
        sent.fetching = self._on_event_loop(self._fetch(sent))
        host.sent.add(sent)
        self._addresses_used.add(host.address)
        self._batches_out += 1

    # On the client's event loop.

    def _on_event_loop(
        self, coroutine: Coroutine[object, object, None]
    ) -> concurrent.futures.Future[None]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._client.loop.asyncio_loop)

    async def _watch_workers(self) -> None:
        known = None
        while not _is_closed(self._client):
            with contextlib.suppress(OSError, AttributeError):  # The client is reconnecting.
                threads = await self._client.nthreads()
                if threads != known:
                    known = threads
                    self._news.put(_WorkersChanged(threads))
            await asyncio.sleep(_WATCH_EVERY_SECONDS)

    async def _fetch(self, sent: _Sent) -> None:
        """Ends when the future is released, and must never be cancelled.

        A client's fetches share one request, and if that is cancelled, all later ones fail.
        """
        try:
            self._news.put(_BatchEnded(sent, await sent.future))
        except (Exception, asyncio.CancelledError) as error:
            self._news.put(_BatchEnded(sent, error))

    async def _end_job(self, patience: float) -> None:
        """End the job on its workers. Dask would wait long for one that leaves meanwhile."""
        client = self._client
        deadline = time.monotonic() + patience
        while addresses := sorted(self._addresses_used & (await client.nthreads()).keys()):
            request = asyncio.ensure_future(
                client.run(end_job, self._token, patience, workers=addresses, on_error="ignore")
            )
            try:
                while (await client.nthreads()).keys() >= set(addresses):
                    done, _ = await asyncio.wait([request], timeout=_WATCH_EVERY_SECONDS)
                    if done or time.monotonic() > deadline:
                        return
            finally:
                request.cancel()

    # Taking in news.

    def events(self, timeout: float) -> list[Event]:
        _check_open(self._client)
        self._send_backlog()
        events = self._take_news(timeout)
        if self._hosts:
            self._no_workers_since = None
        elif not events:
            self._without_workers()
        return events

    def _take_news(self, timeout: float) -> list[Event]:
        events: list[Event] = []
        with contextlib.suppress(queue.Empty):
            while True:
                news = self._news.get(timeout=timeout)
                timeout = 0  # Only the first is waited for.
                if isinstance(news, _WorkersChanged):
                    events += self._update_hosts(news.threads)
                elif news.sent in news.sent.host.sent:  # Otherwise it was given up, and runs again.
                    events += self._on_batch_end(news.sent, news.result)
        return events

    def _update_hosts(self, threads: dict[str, int]) -> list[Lost]:
        """Take note of the workers that there are now, and give the shares lost with the others."""
        lost = []
        for address in self._hosts.keys() - threads.keys():
            for sent in list(self._hosts.pop(address).sent):
                lost += self._give_up(sent)
        taken = {number for host in self._hosts.values() for number in host.numbers}
        free = (number for number in range(self._most_threads) if number not in taken)
        for address, count in threads.items():
            if address not in self._hosts and (numbers := tuple(itertools.islice(free, count))):
                self._hosts[address] = _Host(address, numbers)
        self._threads = sum(len(host.numbers) for host in self._hosts.values())
        self._backend.count_workers(threads)
        return lost

    def _on_batch_end(self, sent: _Sent, result: list[Parcel] | BaseException) -> list[Event]:
        if isinstance(result, BaseException):
            if isinstance(result, KilledWorker):
                return list(self._give_up(sent))
            self._release(sent)
            _check_open(self._client)
            raise RuntimeError(
                f"Dask could not run a task on {sent.host.address}: {summary(result)}. Every "
                "worker needs the same version of trainmap, and the tasks must not be cancelled."
            ) from result
        self._release(sent)
        events: list[Event] = [parcel.open() for parcel in result]
        for event in events:
            self._pace.note(event)
        return events

    def _give_up(self, sent: _Sent) -> list[Lost]:
        """The loss of each share in a batch whose worker is gone."""
        batch = sent.batch
        traced_place = self._client.get_metadata([batch.key], ()) if batch.traced else ()
        self._release(sent)
        reason = f"{sent.host.address} died or left the Dask cluster (its log tells why)"
        lost = []
        for task in batch.tasks:
            first, last, done = traced_place or (NO_TRAIN, NO_TRAIN, task.done)
            lost.append(Lost(task.number, reason, first, last, done))
            self._shares_lost.add(task.number)
        self._last_loss = lost[0]
        return lost

    def _release(self, sent: _Sent) -> None:
        sent.host.sent.remove(sent)
        sent.host.reserved = False
        self._batches_out -= 1
        sent.future.release()

    def _without_workers(self) -> None:
        """Warn of a cluster that has no workers, and raise once it has had none for too long."""
        if self._no_workers_since is None:
            self._no_workers_since = time.monotonic()
        waited = time.monotonic() - self._no_workers_since
        if waited > _WARN_OF_NO_WORKERS_SECONDS and not self._has_warned:
            self._has_warned = True
            _log.warning("The Dask cluster has no workers. Waiting for some to join.")
        limit = parse_timedelta(dask.config.get("distributed.scheduler.no-workers-timeout", None))
        if self._last_loss is not None and waited > (limit or _WAIT_FOR_REPLACEMENT_SECONDS):
            raise WorkerDied(
                f"At share {self._last_loss.number}, the worker {self._last_loss.reason}. It was "
                f"the last, and no other has joined in {waited:.0f} s."
            )
        if limit and waited > limit:
            raise TimeoutError(f"No worker has joined the Dask cluster in {waited:.0f} s.")

    def stop(self, ending: Ending) -> list[Event]:
        events: list[Event] = []
        patience = _BRIEF_WAIT_SECONDS if ending is Ending.AT_ONCE else GRACE_SECONDS
        try:
            # A cluster that is in trouble must not hide the error that ends the job.
            with contextlib.suppress(Exception):
                _check_open(self._client)
                self._on_event_loop(self._end_job(patience)).result(patience + _BRIEF_WAIT_SECONDS)
                if ending is Ending.AFTER_TRAIN:  # The other shares' logs are still on their way.
                    deadline = time.monotonic() + _BRIEF_WAIT_SECONDS
                    while self._batches_out and time.monotonic() < deadline:
                        events += self._take_news(_WATCH_EVERY_SECONDS)
        finally:
            with contextlib.suppress(RuntimeError):  # The client's loop is closed.
                self._watching.cancel()
                for host in self._hosts.values():
                    for sent in list(host.sent):
                        self._release(sent)
                self._job.release()
        return events


def _is_closed(client: Client) -> bool:
    return client.status in ("closing", "closed")


def _check_open(client: Client) -> None:
    if _is_closed(client):
        raise ConnectionError("The Dask client is closed, or has lost its scheduler.")
