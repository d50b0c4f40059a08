"""The one driver: hands out shares, replays lost ones, and gives back outcomes in order."""

from __future__ import annotations

import collections
import dataclasses
import heapq
from types import TracebackType
from typing import Any, Self

from .backend import Backend, Ending
from .errors import Packed, TrainTimeout, WorkerDied
from .job import Dropped, Failed, Job, Lost, Outcome, Skipped, Task
from .logs import Delivery, Logged, Warned
from .options import Options
from .progress import Bar

_POLL = 0.05


@dataclasses.dataclass
class Ledger:
    """What has happened in a call so far. Trains are given by position."""

    skipped: dict[int, str] = dataclasses.field(default_factory=dict)
    dropped: set[int] = dataclasses.field(default_factory=set)
    replays: list[str] = dataclasses.field(default_factory=list)
    seconds: collections.defaultdict[str, float] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(float)
    )


class Driver:
    """Runs a job on a back end. Use it as a context, and call `next` until it is `finished`.

    With a `window`, outcomes come in the order of their shares, and no share starts more than
    that far ahead of the next one due; it grows up to `widest` as workers join. `first` shares are
    taken as done. A `quiet` driver shows no progress, and passes on logs only if the job fails.
    """

    def __init__(
        self,
        job: Job,
        backend: Backend,
        options: Options,
        ledger: Ledger,
        *,
        workers: int | None = None,
        window: int | None = None,
        widest: int = 0,
        first: int = 0,
        quiet: bool = False,
    ) -> None:
        self._job = job
        self._backend = backend
        self._options = options
        self._ledger = ledger
        self._workers = workers
        self._window = window
        self._widest = widest
        self._given = first
        self._skip = frozenset(ledger.skipped)
        self._waiting = [Task(number) for number in range(first, len(job.sizes))]
        self._running: dict[int, Task] = {}
        self._ready: dict[int, Outcome] = {}
        self._spoilt: set[int] = set()
        self._deaths: dict[int, list[Lost]] = collections.defaultdict(list)
        self._held: list[Logged | Warned] | None = [] if quiet else None
        self._deliver = Delivery()
        self._failed = False
        progress = False if quiet else options.progress
        self._bar = Bar(progress, sum(job.sizes), sum(job.sizes[:first]))

    def __enter__(self) -> Self:
        self._backend.start(self._job, self._workers)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        ending = Ending.AT_ONCE
        if self._failed:
            ending = Ending.AFTER_TRAIN
        elif kind is None and not self._running:
            ending = Ending.FINISHED
        try:
            late = self._backend.stop(ending)
            if self._held is not None:
                late, self._held = ([] if kind is None else self._held + late), None
            for event in late:
                if isinstance(event, Logged | Warned):
                    self._handle(event)
        finally:
            self._bar.close()

    @property
    def finished(self) -> bool:
        return self._given == len(self._job.sizes)

    def next(self) -> Outcome | None:
        """The next outcome, or None if there has been none for a moment."""
        self._hand_out()
        if self._due() is None:
            events = collections.deque(self._backend.events(_POLL))
            try:
                while events:
                    self._handle(events.popleft())
            finally:
                for event in events:  # An error must not cost the other workers their records.
                    if isinstance(event, Logged | Warned):
                        self._handle(event)
            self._bar.advance()
            self._hand_out()
        number = self._due()
        if number is None:
            return None
        self._given += 1
        return self._ready.pop(number)

    def _due(self) -> int | None:
        if self._window is None:
            return next(iter(self._ready), None)
        return self._given if self._given in self._ready else None

    def _hand_out(self) -> None:
        limit = len(self._job.sizes)
        if self._window is not None:
            limit = self._given + max(self._window, min(self._widest, 4 * self._backend.workers))
        while self._waiting and self._waiting[0].number < limit and self._backend.idle():
            if len(self._skip) != len(self._ledger.skipped):
                self._skip = frozenset(self._ledger.skipped)
            task = heapq.heappop(self._waiting)._replace(skip=self._skip)
            self._running[task.number] = task
            self._spoilt.discard(task.number)
            self._backend.submit(task)

    def _handle(self, event: Any) -> None:
        if isinstance(event, Outcome):
            self._on_outcome(event)
        elif isinstance(event, Failed):
            del self._running[event.number]
            self._failed = True
            raise event.error.unpack() if isinstance(event.error, Packed) else event.error
        elif isinstance(event, Lost):
            self._on_loss(event)
        elif isinstance(event, Skipped):
            self._ledger.skipped.setdefault(event.position, event.reason)
            self._spoilt.add(event.number)
        elif isinstance(event, Dropped):
            self._ledger.dropped.update(event.positions)
        elif self._held is not None:
            self._held.append(event)
        else:
            with self._bar.aside():
                self._deliver(event)

    def _on_outcome(self, outcome: Outcome) -> None:
        task = self._running.pop(outcome.number)
        for name, seconds in zip(("reading", "decoding", "kernel"), outcome.seconds, strict=True):
            self._ledger.seconds[name] += seconds
        if self._job.atomic and outcome.number in self._spoilt:
            heapq.heappush(self._waiting, task)
        else:
            self._ready[outcome.number] = outcome
            self._bar.advance(self._job.sizes[outcome.number])

    def _on_loss(self, lost: Lost) -> None:
        job, task = self._job, self._running.pop(lost.number)
        deaths = self._deaths[lost.number]
        exact = lost.first == lost.last >= 0
        again = exact and any(earlier[2:4] == lost[2:4] for earlier in deaths)
        place = job.where(lost.first, lost.last) if lost.first >= 0 else f"share {lost.number}"
        message = f"At {place}, the worker {lost.reason}."
        # A first death may have come from outside, and is no reason to give up a train.
        hopeless = lost.timed_out or again or not job.replayable or not self._options.retries
        # Between kernels, even a map that may not repeat a train can go on from where it was.
        resumable = job.replayable or (job.skips and not exact)
        if job.skips and exact and hopeless:
            self._ledger.skipped.setdefault(lost.first, f"The worker {lost.reason}.")
            deaths.clear()
        elif lost.timed_out and not exact and not task.train_by_train and job.replayable:
            self._ledger.replays.append(f"At {place}, a block was slow, and ran train by train.")
        elif resumable and not lost.timed_out and len(deaths) < self._options.retries:
            deaths.append(lost)
            self._ledger.replays.append(f"{message} The share was replayed.")
        else:
            if deaths:
                message += f" Its share was tried {len(deaths) + 1} times."
            if exact:
                message += job.advice(lost.first)
            error = TrainTimeout if lost.timed_out else WorkerDied
            raise error(f"{message}\n{lost.stack}".rstrip())
        done = 0 if job.replayable else lost.done
        train_by_train = task.train_by_train or (
            not exact and (lost.timed_out or len(deaths) > 1 or job.skips)
        )
        heapq.heappush(self._waiting, Task(task.number, train_by_train=train_by_train, done=done))
