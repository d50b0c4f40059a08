"""What a worker runs, and how it finds the train at fault."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar, cast

import numpy as np

from ..functors.columns.column import Selection
from ..functors.runtime.arrays import Array
from ..functors.runtime.clock import clock
from ..functors.runtime.workspace import Scope, current
from ..functors.steps.mixed_rows import UnfitFunctionError
from .errors import Packed, stand_in, summary
from .messages import NO_TRAIN, Event, Failed, Outcome, Skipped, Task, TrainId
from .own_code.guard import Guard

T = TypeVar("T")

# The slots of a worker's status. A forked worker keeps them in shared memory, where the caller
# can read them while it hangs or after it has died.
TICK = 0  # Goes up whenever the worker moves on.
FIRST = 1  # The positions of the first and the last train in hand, or NO_TRAIN.
LAST = 2
ALLOWANCE = 3  # How many timeouts the work in hand may take.
DONE = 4  # How many of the share's trains a map has finished.
STATUS_SLOTS = 8  # As int64, they fill one cache line.


class Status(Protocol):
    """`STATUS_SLOTS` integers, as a list or as a view of shared memory."""

    def __getitem__(self, slot: int, /) -> int: ...

    def __setitem__(self, slot: int, value: int, /) -> None: ...


class StopFlag(Protocol):
    """Its item 0 becomes true when workers are to stop. An item can be read without a call."""

    def __getitem__(self, zero: int, /) -> int: ...


class Stopped(BaseException):
    """Ends a share early, once the call has failed elsewhere."""


class Worker(Scope):
    """A worker's side of a call: its status, the order to stop, and a way to send events.

    `begin`, `focus`, `enter` and `leave` run for each block or train, so none calls another.

    Attributes
    ----------
    muted
        Whether its logs are dropped, because it is running trains an extra time.
    """

    def __init__(
        self,
        number: int,
        emit: Callable[[Event], None],
        stop: StopFlag = (0,),
        status: Status | None = None,
    ) -> None:
        super().__init__(worker=number)
        self.emit = emit
        self.stop = stop
        self.status: Status = [0] * STATUS_SLOTS if status is None else status
        self.ids: Array = np.empty(0)
        self.muted = False
        self._block = (NO_TRAIN, NO_TRAIN, 1)

    def begin(self, first: int = NO_TRAIN, last: int = NO_TRAIN, allowance: int = 1) -> None:
        """Note work on a block of trains, which may take the time of `allowance` trains.

        Without arguments, it notes work that belongs to no train and has no timeout.
        """
        if self.stop[0]:
            raise Stopped
        status = self.status
        status[FIRST], status[LAST], status[ALLOWANCE] = self._block = first, last, allowance
        status[TICK] += 1
        self.key = None

    def focus(self, first: int, last: int) -> None:
        """Note work on another block, with the same allowance."""
        if self.stop[0]:
            raise Stopped
        status = self.status
        self._block = first, last, self._block[2]
        status[FIRST], status[LAST], status[ALLOWANCE] = self._block
        status[TICK] += 1
        self.key = None

    def enter(self, index: int, key: tuple[object, ...] | None) -> None:
        """Note that a user's function starts on one train of the block."""
        if self.stop[0]:
            raise Stopped
        status = self.status
        status[FIRST] = status[LAST] = index
        status[ALLOWANCE] = 1
        status[TICK] += 1
        self.key = key

    def leave(self) -> None:
        """Note that the work is on the whole block again."""
        status = self.status
        status[FIRST], status[LAST], status[ALLOWANCE] = self._block
        status[TICK] += 1
        self.key = None

    @property
    def train_id(self) -> TrainId | None:
        """The ID of the train in hand, or None for a block of several."""
        if self.key is not None:
            return cast(TrainId, self.key[0])
        first, last = self.status[FIRST], self.status[LAST]
        if first == last and 0 <= first < len(self.ids):
            return cast(TrainId, self.ids[first].item())
        return None


@dataclasses.dataclass(eq=False, kw_only=True)
class Job:
    """Numbered shares of work on some trains. A job is the same in every worker.

    Attributes
    ----------
    ids
        The ID of the train at each position.
    sizes
        Each share's part of the work, in trains.
    seed
        The seed of `trainmap.rng`.
    skips
        Whether a train that fails is left out.
    replayable
        Whether a share may run again after its worker has died.
    atomic
        Whether a share in which a train was skipped must be thrown away and run again.
    in_background
        Whether the caller computes while the job runs, and so keeps its BLAS threads.
    guard
        What watches the user's code for lost writes, in a worker that has its own copy of the job.
    """

    ids: Array
    sizes: Sequence[float]
    seed: int = 0
    skips: bool = False
    replayable: bool = True
    atomic: bool = False
    in_background: bool = False
    guard: Guard | None = None

    def run(self, task: Task, worker: Worker) -> object:
        """Do a share, and give the payload of its `Outcome`."""
        raise NotImplementedError

    def runs(self) -> list[object]:
        """The columns, reducers and kernel that it runs, among which the user's code is found."""
        return []

    def where(self, first: int, last: int) -> str:
        """Words for the trains at these positions."""
        if first == last:
            return f"index {first}, train {self.ids[first]}"
        return f"one of the trains {self.ids[first]} to {self.ids[last]} (index {first} to {last})"

    def advice(self, position: int) -> str:
        """A sentence on how to debug this train, after a space."""
        return (
            " To replay that train under a debugger, repeat the call with "
            f"backend='serial', only={position}."
        )

    def blame(self, error: BaseException, task: Task, worker: Worker, position: int) -> None:
        """Report a train's exception as a skip, or else raise it with a note."""
        # These are no fault of the train, and skipping would hide them.
        is_general = isinstance(error, MemoryError | UnfitFunctionError)
        trains_fault = isinstance(error, Exception) and not is_general
        if self.skips and trains_fault:
            worker.emit(Skipped(task.number, position, summary(error)))
            return
        place = self.where(position, position)
        error.add_note(f"trainmap: raised at {place}.{self.advice(position)}")
        raise error

    def guarded(
        self,
        task: Task,
        worker: Worker,
        selection: Selection,
        work: Callable[[Selection], T],
        trial: Callable[[Selection], object],
    ) -> tuple[T | None, list[int]]:
        """Do `work` on a block of trains. If it fails, find out which of them is at fault.

        `trial` does the same as `work`, but keeps nothing. It is run on single trains.

        Returns
        -------
        answer
            ``work(selection)``, or None if trains were skipped.
        skipped
            The positions of those trains. Without skipping, the first one's error is raised.
        """
        first, last = int(selection.index.min()), int(selection.index.max())
        allowance = 1
        if task.train_by_train and first != last:
            if skipped := self._try_each_train(task, worker, selection, trial):
                return None, skipped
            allowance = len(selection)  # Each was quick enough alone.

        worker.begin(first, last, allowance)
        try:
            return work(selection), []
        except UnfitFunctionError:
            raise
        except (Exception, SystemExit) as error:
            failure = error  # The search goes on outside, or its errors would be chained to this.

        if first == last:
            self.blame(failure, task, worker, first)
            return None, [first]
        worker.muted = True  # These trains have logged once already.
        try:
            skipped = self._try_each_train(task, worker, selection, trial)
        finally:
            worker.muted = False
        if skipped:
            return None, skipped
        place = self.where(first, last)
        failure.add_note(f"trainmap: raised at {place}, but at none of them alone.")
        raise failure

    def _try_each_train(
        self, task: Task, worker: Worker, selection: Selection, trial: Callable[[Selection], object]
    ) -> list[int]:
        """Run `trial` on the entries of each train alone, and give the trains that were skipped."""
        order = np.argsort(selection.index, kind="stable")
        train_starts = np.diff(selection.index[order]).nonzero()[0] + 1
        skipped = []
        for entries in np.split(order, train_starts):
            position = int(selection.index[entries[0]])
            worker.begin(position, position)
            try:
                trial(selection.subset(entries))
            except (Exception, SystemExit) as error:
                self.blame(error, task, worker, position)
                skipped.append(position)
        return skipped


def execute(job: Job, task: Task, worker: Worker, *, remote: bool) -> Outcome | Failed:
    """Run a share on any back end. In a `remote` worker, an exception is packed for travel."""
    outer_scope = current.scope  # A kernel may make a call of its own.
    current.scope = worker
    worker.seed = job.seed
    worker.ids = job.ids
    worker.status[DONE] = task.done
    process = os.getpid()
    start, reading_before, decoding_before = time.perf_counter(), clock.reading, clock.decoding
    try:
        worker.begin()
        payload = job.run(task, worker)
        worker.begin()
        if job.guard is not None:
            job.guard.after_share()
    except BaseException as error:
        if os.getpid() != process:  # A process that the kernel has forked ends here.
            raise
        if isinstance(error, KeyboardInterrupt) and not remote:
            raise
        failure = _safe_to_raise(error)
        return Failed(task.number, Packed.of(failure) if remote else failure)
    finally:
        current.scope = outer_scope

    # The clock counts decoding as a part of reading.
    reading = clock.reading - reading_before
    decoding = clock.decoding - decoding_before
    all_else = time.perf_counter() - start - reading
    return Outcome(task.number, payload, (max(reading - decoding, 0.0), decoding, all_else))


def _safe_to_raise(error: BaseException) -> BaseException:
    """Replace what would end the caller's program without a word, such as `SystemExit`."""
    if isinstance(error, Exception | Stopped):
        return error
    replacement = stand_in(summary(error), getattr(error, "__notes__", []))
    replacement.__cause__ = error
    return replacement
