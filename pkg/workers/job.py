"""What the driver, the back ends and the workers say to each other, and how a share is run."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..functors.columns.column import Selection
from ..functors.runtime.arrays import Array
from ..functors.runtime.clock import clock
from ..functors.runtime.scope import Scope, current
from .errors import Packed, stand_in, summary

T = TypeVar("T")

# A worker's status, which the parent can read even after the worker has died.
TICK, INDEX, LAST, ALLOWANCE, DONE = range(5)
STATUS_SLOTS = 8


class Task(NamedTuple):
    """An order to run a share.

    `skip` lists trains to leave out. With `careful`, each train is first tried on its own, so
    that a crash can be laid at its door. `done` trains of the share have been mapped already.
    """

    number: int
    skip: frozenset[int] = frozenset()
    train_by_train: bool = False
    done: int = 0


class Outcome(NamedTuple):
    """A share is done. `seconds` went to reading, decoding and all else."""

    number: int
    payload: Any
    seconds: tuple[float, float, float]


class Failed(NamedTuple):
    """A share raised an exception."""

    number: int
    error: BaseException | Packed


class Lost(NamedTuple):
    """A share's worker is gone. It was on the trains `first` to `last`, or on none if -1."""

    number: int
    reason: str
    first: int = -1
    last: int = -1
    done: int = 0
    timed_out: bool = False
    stack: str = ""


class Skipped(NamedTuple):
    """A train failed under ``on_error="skip"``."""

    number: int
    position: int
    reason: str


class Dropped(NamedTuple):
    """A step dropped these trains."""

    positions: list[int]


class Stopped(BaseException):
    """Ends a share early, once the call has failed elsewhere."""


class Worker(Scope):
    """A worker's side of a call: its status, the order to stop, and a way to send events."""

    def __init__(
        self,
        number: int,
        emit: Callable[[Any], None],
        stop: Sequence[int] = (0,),
        status: MutableSequence[int] | None = None,
    ) -> None:
        super().__init__(worker=number)
        self.emit = emit
        self.stop = stop
        self.status = [0] * STATUS_SLOTS if status is None else status
        self.ids: Array = np.empty(0)
        self.muted = False
        self._block = (-1, -1, 1)

    def begin(self, first: int = -1, last: int = -1, allowance: int = 1) -> None:
        """Note work on a block of trains, which may take the time of `allowance` trains."""
        if self.stop[0]:
            raise Stopped
        self._block = (first, last, allowance)
        self.leave()

    def focus(self, trains: Sequence[int]) -> None:
        """Note work on other trains, with the same allowance."""
        self.begin(min(trains), max(trains), self._block[2])

    def enter(self, index: int, key: tuple[object, ...] | None) -> None:
        if self.stop[0]:
            raise Stopped
        status = self.status
        status[INDEX] = status[LAST] = index
        status[ALLOWANCE] = 1
        status[TICK] += 1
        self.key = key

    def leave(self) -> None:
        status = self.status
        status[INDEX], status[LAST], status[ALLOWANCE] = self._block
        status[TICK] += 1
        self.key = None

    @property
    def train_id(self) -> Any:
        """The ID of the train in hand, or None for a block of several."""
        if self.key is not None:
            return self.key[0]
        index = self.status[INDEX]
        single = 0 <= index < len(self.ids) and index == self.status[LAST]
        return self.ids[index].item() if single else None


@dataclasses.dataclass(eq=False, kw_only=True)
class Job:
    """Numbered shares of work on some trains. A job is the same in every worker.

    Attributes
    ----------
    sizes
        Each share's part of the work, in trains.
    replayable
        Whether a share may run again after its worker has died.
    atomic
        Whether a share in which a train was skipped must be thrown away and run again.
    lingers
        Whether the caller does work of its own while the job runs, and so needs its BLAS threads.
    """

    ids: Array
    sizes: Sequence[float]
    seed: int = 0
    skips: bool = False
    replayable: bool = True
    atomic: bool = False
    lingers: bool = False

    def run(self, task: Task, worker: Worker) -> Any:
        """Do a share, and give what the driver's caller is to get."""
        raise NotImplementedError

    def farewell(self) -> None:
        """Called in a forked worker that is about to end normally."""

    def where(self, first: int, last: int) -> str:
        """Words for the trains at these positions."""
        if first == last:
            return f"index {first}, train {self.ids[first]}"
        return f"one of the trains {self.ids[first]} to {self.ids[last]} (index {first} to {last})"

    def advice(self, position: int) -> str:
        return (
            " To replay that train under a debugger, repeat the call with "
            f"backend='serial', only={position}."
        )

    def blame(self, error: BaseException, task: Task, worker: Worker, position: int) -> None:
        """Report a train's exception as a skip, or else raise it with a note."""
        if self.skips and isinstance(error, Exception) and not isinstance(error, MemoryError):
            worker.emit(Skipped(task.number, position, summary(error)))
            return
        error.add_note(
            f"trainmap: raised at {self.where(position, position)}.{self.advice(position)}"
        )
        raise error

    def guarded(
        self,
        task: Task,
        worker: Worker,
        selection: Selection,
        work: Callable[[Selection], T],
        trial: Callable[[Selection], object],
    ) -> tuple[T | None, list[int]]:
        """``work(selection)``, or else None and the trains that were skipped.

        When a block of trains fails, `trial` is run on each alone to find which it was.
        """
        first, last = int(selection.index.min()), int(selection.index.max())
        if (
            task.train_by_train
            and first != last
            and (bad := self._isolate(task, worker, selection, trial))
        ):
            return None, bad
        worker.begin(first, last, len(selection) if task.train_by_train and first != last else 1)
        try:
            return work(selection), []
        except (Exception, SystemExit) as error:
            failure = error
        if first == last:
            self.blame(failure, task, worker, first)
            return None, [first]
        worker.muted = True
        try:
            bad = self._isolate(task, worker, selection, trial)
        finally:
            worker.muted = False
        if bad:
            return None, bad
        failure.add_note(
            f"trainmap: raised at {self.where(first, last)}, but at none of them alone."
        )
        raise failure

    def _isolate(
        self, task: Task, worker: Worker, selection: Selection, trial: Callable[[Selection], object]
    ) -> list[int]:
        bad = []
        order = np.argsort(selection.index, kind="stable")
        for entries in np.split(order, np.diff(selection.index[order]).nonzero()[0] + 1):
            position = int(selection.index[entries[0]])
            worker.begin(position, position)
            try:
                trial(selection.subset(entries))
            except (Exception, SystemExit) as error:
                self.blame(error, task, worker, position)
                bad.append(position)
        return bad


def execute(job: Job, task: Task, worker: Worker, *, remote: bool) -> Outcome | Failed:
    """Run a share on any back end. In a `remote` worker, an exception is packed for travel."""
    outer, current.scope = current.scope, worker
    worker.seed, worker.ids = job.seed, job.ids
    worker.status[DONE] = task.done
    process = os.getpid()
    start, reading, decoding = time.perf_counter(), clock.reading, clock.decoding
    try:
        worker.begin()
        payload = job.run(task, worker)
        worker.begin()
    except BaseException as error:
        # A process that the kernel has forked ends here, as by sys.exit().
        if (isinstance(error, KeyboardInterrupt) and not remote) or os.getpid() != process:
            raise
        failure = error
        if not isinstance(error, Exception | Stopped):
            failure = stand_in(summary(error), getattr(error, "__notes__", []))
            failure.__cause__ = error
        return Failed(task.number, Packed.of(failure) if remote else failure)
    finally:
        current.scope = outer
    reading, decoding = clock.reading - reading, clock.decoding - decoding
    rest = time.perf_counter() - start - reading
    return Outcome(task.number, payload, (max(reading - decoding, 0.0), decoding, rest))
