"""The one driver: it hands out shares, replays lost ones, and gives back their outcomes.

The life of a task, on every back end::

                  submit                 Outcome               next()
      waiting ------------->  running ------------->  ready ------------>  the caller
       ^   ^                  |  |  |
       |   |     Outcome      |  |  |    Failed
       |   +------------------+  |  +------------->  the kernel's exception
       |     of an atomic job    |
       |     that had Skipped    | Lost
       |                         v               FAIL
       +---------------- retries.after_loss ------------>  WorkerDied or TrainTimeout
          REPLAY, SKIP_TRAIN
          or TRAIN_BY_TRAIN

The waiting task with the lowest number goes first, so a replay does not queue behind new work.
While a task runs, its `Skipped` and `Dropped` events go into the `Ledger`, and its `Logged` and
`Warned` events go to the caller's handlers. All this happens in `next`, and in no other thread.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import heapq
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Self

from .backend import Backend, Ending, Pool
from .errors import TrainTimeout, WorkerDied
from .job import Job
from .logs import LogDelivery
from .messages import NO_TRAIN, Dropped, Event, Failed, Logged, Lost, Outcome, Skipped, Task, Warned
from .options import Options
from .own_code.guard import Guard
from .progress import Bar
from .retries import RetryRules, Verdict, after_loss, next_attempt

# `next` returns after this long without news, so that its caller can save or report meanwhile.
_POLL_SECONDS = 0.05
# A window that may grow allows so many shares for each worker.
_WINDOW_PER_WORKER = 4


@dataclasses.dataclass
class Ledger:
    """What has happened in a call so far. Trains are given by position.

    Attributes
    ----------
    skipped
        The trains that were left out, each with its reason.
    dropped
        The trains that a step has dropped.
    replays
        A sentence for each time that a share ran again.
    seconds
        The time of each phase, summed over the workers.
    """

    skipped: dict[int, str] = dataclasses.field(default_factory=dict)
    dropped: set[int] = dataclasses.field(default_factory=set)
    replays: list[str] = dataclasses.field(default_factory=list)
    seconds: collections.defaultdict[str, float] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(float)
    )


class Driver:
    """Runs a job on a back end. Use it as a context, and call `next` until it is `finished`.

    Parameters
    ----------
    workers
        The most shares to run at once, if that is fewer than the back end has workers.
    window
        If given, outcomes come in the order of their shares, and no share starts more than this
        far ahead of the next one due. That bounds the outcomes that wait in memory.
    widest
        How far the window may grow as workers join.
    first
        How many shares are done already, such as those in a checkpoint.
    quiet
        Show no progress, and pass on the workers' logs only if the job fails.
    """

    _pool: Pool  # The job's workers, which exist inside the context.
    _exits: contextlib.ExitStack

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
        self._ledger = ledger
        self._rules = RetryRules(
            skips=job.skips, replayable=job.replayable, retries=options.retries
        )
        self._workers = workers
        self._window = window
        self._widest = widest

        # A share is in one of these three, until it is returned. The first is a heap.
        self._waiting = [Task(number) for number in range(first, len(job.sizes))]
        self._running: dict[int, Task] = {}
        self._ready: dict[int, Outcome] = {}
        self._returned = first

        self._skip = frozenset(ledger.skipped)
        self._with_skips: set[int] = set()  # Running shares that have skipped a train.
        self._deaths: dict[int, list[Lost]] = collections.defaultdict(list)
        self._share_failed = False

        self._quiet = quiet
        self._held_logs: list[Logged | Warned] = []
        self._logs = LogDelivery()
        progress = False if quiet else options.progress
        self._bar = Bar(progress, total=sum(job.sizes), done=sum(job.sizes[:first]))

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as exits:
            self._guard_users_code(exits)
            self._pool = self._backend.start(self._job, self._workers)
            exits.callback(self._bar.close)
            self._exits = exits.pop_all()
        return self

    def _guard_users_code(self, exits: contextlib.ExitStack) -> None:
        """Refuse what can be seen to go wrong. A cluster's workers make their own guards."""
        job, backend = self._job, self._backend
        if not backend.shares_memory:
            return
        guard = Guard(job.runs(), job.ids)
        guard.refuse_races(min(backend.workers, len(job.sizes)), forks=backend.forks)
        if backend.forks:
            guard.before_forks(exits)
            job.guard = guard

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._share_failed:
            ending = Ending.AFTER_TRAIN
        elif kind is None and not self._running:
            ending = Ending.FINISHED
        else:  # Ctrl-C, a dead worker, or a caller that has left its loop.
            ending = Ending.AT_ONCE
        with self._exits:
            last_events = self._pool.stop(ending)
            self._pass_on_logs(last_events)
            if kind is not None:
                for event in self._held_logs:
                    self._logs.deliver(event)
            for failed in last_events:  # A worker's last check has found a lost write.
                if isinstance(failed, Failed) and ending is Ending.FINISHED:
                    raise failed.exception()

    @property
    def finished(self) -> bool:
        """Whether `next` has returned the outcome of every share."""
        return self._returned == len(self._job.sizes)

    def next(self) -> Outcome | None:
        """The next outcome, or None if there has been none for a moment."""
        self._hand_out()
        if self._due() is None:
            self._take_events()
            self._bar.advance()
            self._hand_out()  # So that workers are busy while the caller merges.
        number = self._due()
        if number is None:
            return None
        self._returned += 1
        return self._ready.pop(number)

    def _due(self) -> int | None:
        """The share whose outcome can be returned now, if there is one."""
        if self._window is None:
            return next(iter(self._ready), None)
        if self._returned in self._ready:
            return self._returned
        return None

    def _window_end(self) -> int:
        """The first share that must not start yet."""
        if self._window is None:
            return len(self._job.sizes)
        grown = min(self._widest, _WINDOW_PER_WORKER * self._backend.workers)
        return self._returned + max(self._window, grown)

    def _hand_out(self) -> None:
        end = self._window_end()
        while self._waiting and self._waiting[0].number < end and self._pool.has_room():
            if len(self._skip) != len(self._ledger.skipped):  # It only ever grows.
                self._skip = frozenset(self._ledger.skipped)
            task = heapq.heappop(self._waiting)._replace(skip=self._skip)
            self._running[task.number] = task
            self._with_skips.discard(task.number)
            self._pool.submit(task)

    def _take_events(self) -> None:
        events = collections.deque(self._pool.events(_POLL_SECONDS))
        try:
            while events:
                self._handle(events.popleft())
        finally:
            self._pass_on_logs(events)  # An error must not cost the other workers their records.

    def _handle(self, event: Event) -> None:
        if isinstance(event, Outcome):
            self._on_outcome(event)
        elif isinstance(event, Lost):
            self._on_loss(event)
        elif isinstance(event, Failed):
            del self._running[event.number]
            self._share_failed = True
            raise event.exception()
        elif isinstance(event, Skipped):
            self._ledger.skipped.setdefault(event.position, event.reason)
            self._with_skips.add(event.number)
        elif isinstance(event, Dropped):
            self._ledger.dropped.update(event.positions)
        elif self._quiet:
            self._held_logs.append(event)
        else:
            with self._bar.aside():
                self._logs.deliver(event)

    def _pass_on_logs(self, events: Iterable[Event]) -> None:
        """Handle the records and warnings among events that no longer matter otherwise."""
        for event in events:
            if isinstance(event, Logged | Warned):
                self._handle(event)

    def _on_outcome(self, outcome: Outcome) -> None:
        task = self._running.pop(outcome.number)
        for phase, seconds in zip(("reading", "decoding", "kernel"), outcome.seconds, strict=True):
            self._ledger.seconds[phase] += seconds
        if self._job.atomic and outcome.number in self._with_skips:
            # A part of the bad train may be in its sums, so it runs again without that train.
            heapq.heappush(self._waiting, task)
        else:
            self._ready[outcome.number] = outcome
            self._bar.advance(self._job.sizes[outcome.number])

    def _on_loss(self, lost: Lost) -> None:
        task = self._running.pop(lost.number)
        earlier = self._deaths[lost.number]
        verdict = after_loss(lost, task, earlier, self._rules)
        if verdict is Verdict.FAIL:
            raise self._error(lost, earlier)
        heapq.heappush(self._waiting, next_attempt(lost, task, earlier, self._rules))

        place = self._place(lost)
        if verdict is Verdict.SKIP_TRAIN:
            self._ledger.skipped.setdefault(lost.first, f"The worker {lost.reason}.")
            earlier.clear()  # That train explains them, and the share may have other bad ones.
        elif verdict is Verdict.TRAIN_BY_TRAIN:
            self._ledger.replays.append(f"At {place}, a block was slow, and ran train by train.")
        else:
            earlier.append(lost)
            replay = f"At {place}, the worker {lost.reason}. The share was replayed."
            self._ledger.replays.append(replay)

    def _place(self, lost: Lost) -> str:
        if lost.first == NO_TRAIN:
            return f"share {lost.number}"
        return self._job.where(lost.first, lost.last)

    def _error(self, lost: Lost, earlier: Sequence[Lost]) -> WorkerDied:
        message = f"At {self._place(lost)}, the worker {lost.reason}."
        if earlier:
            message += f" Its share was tried {len(earlier) + 1} times."
        if lost.on_one_train:
            message += self._job.advice(lost.first)
        kind = TrainTimeout if lost.timed_out else WorkerDied
        return kind(f"{message}\n{lost.stack}".rstrip())
