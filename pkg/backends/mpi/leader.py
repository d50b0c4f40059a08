"""The back end under ``mpiexec`` or ``srun``. Rank 0 runs the driver, and the others the shares.

Every rank runs the same program, and they meet in each call::

    rank 0 (this file)                        each other rank (follower.py)

    enters the call       <----- HERE ------  enters the call
    plans
    +- for each job of the call -------------------------------------------------+
    | starts the job      ------ JOB ------>  makes room                         |
    |                     ==== broadcast ==>  has the job                        |
    | submits a share     ------ TASK ----->  runs it; one more may wait there   |
    |                     <----- EVENT -----  logs, warnings, skipped trains     |
    | merges              <----- ENDED -----  its outcome, or its exception      |
    |                           . . .                                            |
    | stops the job       ------ STOP ----->  leaves off after the train in hand |
    |                     <---- STOPPED ----  has closed its files               |
    +----------------------------------------------------------------------------+
    returns or raises     ----- RETURN ---->  returns None, or raises the same

    its program ends      <----- GONE ----->  its program ends

`GONE` turns a wait for a rank that will never make the call into an error. A rank that dies sends
nothing, and the launcher then ends all the others.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import heapq
import math
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Self

from ...workers.backend import GRACE_SECONDS, Ending, Pool
from ...workers.errors import Packed
from ...workers.job import Job, Worker
from ...workers.messages import Event, Task
from ...workers.options import Options
from ...workers.parcel import Parcel
from ..cluster.runner import ClusterBackend, Runner, ShareTime
from ..cluster.shipping import Shipment
from .abort import ECHO, abort, abort_on_error
from .follower import follow
from .link import Kind, Message, RankLink, wait_for

# Shorter shares wait at the rank, so that it has work while rank 0 merges.
_SEND_AHEAD_BELOW_SECONDS = 0.5
_LONGEST_NAP_SECONDS = 0.001
# Where launchers tell how many processes they have started.
_LAUNCHER_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


class _World:
    """What a rank knows of its peers from one call to the next.

    Attributes
    ----------
    peers
        The other ranks for rank 0, and rank 0 for the others.
    call
        The call that this rank is in.
    in_share
        Whether this rank is running shares, so that a further call would come from a kernel.
    here, not_stopped, gone
        The peers that have entered the next call, that are still on an ended job, and whose
        programs have ended.
    """

    def __init__(self) -> None:
        _start_mpi()
        abort_on_error()
        self.link = RankLink()
        self.peers = range(1, self.link.size) if self.link.rank == 0 else range(1)
        self.process = os.getpid()
        self.call: MPI | None = None
        self.in_share = False
        self.last_call_failed = False
        self.here: set[int] = set()
        self.not_stopped: set[int] = set()
        self.gone: set[int] = set()
        atexit.register(self._leave)

    def receive(self) -> Message | None:
        """The next message, after taking note of it."""
        message = self.link.receive()
        if message is None:
            return None
        if message.kind is Kind.HERE:
            self.here.add(message.rank)
        elif message.kind is Kind.STOPPED:
            self.not_stopped.discard(message.rank)
        elif message.kind is Kind.GONE:
            self.gone.add(message.rank)
        return message

    def wait_until(self, condition: Callable[[], bool], timeout: float = math.inf) -> bool:
        """Take note of messages meanwhile. Any events among them are of jobs that are over."""

        def poll() -> bool:
            while self.receive():
                pass
            return condition()

        return wait_for(poll, timeout)

    def _leave(self) -> None:
        """Tell the peers, so that none waits for a further call, and sleep until they go too."""
        if os.getpid() != self.process or sys.modules["mpi4py.MPI"].Is_finalized():
            return
        if self.call is not None:
            self.call.abandon()
        if self.last_call_failed:
            self.wait_until(lambda: not self.not_stopped, GRACE_SECONDS)
            if self.not_stopped:
                stuck = min(self.not_stopped)
                print(f"trainmap: rank {stuck} is stuck in a train.", file=sys.stderr)
                abort()
        for rank in self.peers:
            self.link.post(rank, Kind.GONE)
        self.wait_until(lambda: len(self.gone) == len(self.peers) and self.link.all_sent())


_the_world = functools.cache(_World)


def _start_mpi() -> None:
    """Import mpi4py, which initialises MPI, and check that it belongs to the launcher."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "backend='mpi' needs mpi4py and an MPI library: pip install 'trainmap[mpi]'.",
            name="mpi4py",
        ) from error
    launched = next((os.environ[name] for name in _LAUNCHER_VARIABLES if name in os.environ), "1")
    if MPI.COMM_WORLD.size == 1 and launched != "1":
        raise RuntimeError(
            f"{launched} processes were started, but MPI sees this one alone, so each would do "
            "all the work. Use the mpiexec of mpi4py's own library, or srun --mpi=pmix."
        )


class MPI(ClusterBackend):
    """One call, on any rank. It lasts from `HERE` to `RETURN`."""

    name = "mpi"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._world = _the_world()
        self._pool: Pool | None = None
        followers = self._world.link.size - 1
        self.workers = max(min(followers, options.workers or followers), 1)

    def __enter__(self) -> Self:
        world = self._world
        if os.getpid() != world.process or world.in_share:
            raise RuntimeError("A kernel cannot use backend='mpi' itself. Use backend='serial'.")
        if world.call is not None:
            world.call.abandon()
        if world.link.rank == 0:
            world.wait_until(lambda: len(world.here | world.gone) == len(world.peers))
        if world.gone:
            error = _missed_call(min(world.gone))
            self._end_call(error)
            raise error
        world.call = self
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._world.call is self:
            left_a_watch_loop = isinstance(error, GeneratorExit)
            self._end_call(None if left_a_watch_loop else error)

    def abandon(self) -> None:
        """End a call whose `watch` loop was left, but whose generator is still held."""
        if self._pool is not None:
            self._pool.stop(Ending.AT_ONCE)
        self._end_call(None)

    def _end_call(self, error: BaseException | None) -> None:
        """Let the ranks that are in the call return, or raise this error."""
        world = self._world
        world.call = None
        world.last_call_failed = error is not None
        packed = None
        if error is not None and world.here:
            packed = Packed.of(error)
        while world.here:
            world.link.post(world.here.pop(), Kind.RETURN, packed)
        wait_for(world.link.all_sent, GRACE_SECONDS)

    def follow(self) -> bool:
        world = self._world
        if world.link.rank == 0:
            return False
        world.in_share = True
        try:
            last = follow(world.link)
        finally:
            world.in_share = False
        if last.kind is Kind.GONE:
            world.gone.add(0)
            raise _missed_call(0)
        if last.value is not None:
            error = last.value.unpack()
            with contextlib.suppress(AttributeError):
                setattr(error, ECHO, True)
            raise error
        return True

    def start(self, job: Job, workers: int | None) -> Pool:
        shipment = Shipment.of(job)
        if self._world.peers:
            self._pool = _RankPool(self._world, shipment, self.workers)
        else:
            self._pool = _SingleRankPool(self._world, shipment)
        return self._pool


class _RankPool:
    """One job on the other ranks. It lasts from `JOB` to `STOPPED`."""

    def __init__(self, world: _World, shipment: Shipment, workers: int) -> None:
        self._world = world
        self._pace = ShareTime()
        self._stopped = False
        self._tasks_at = dict.fromkeys(world.peers[:workers], 0)
        # A heap of (tasks, rank). Each change adds an entry, and outdated ones go when on top.
        self._least_busy = [(0, rank) for rank in self._tasks_at]

        world.wait_until(lambda: not world.not_stopped)
        parcel = Parcel.of(shipment)
        for rank in world.peers:
            world.link.post(rank, Kind.JOB, parcel.sizes)
        world.link.broadcast(parcel)

    def has_room(self) -> bool:
        _refuse_if(self._stopped)
        most_tasks = 2 if self._pace.seconds < _SEND_AHEAD_BELOW_SECONDS else 1
        return self._tasks_at[self._least_busy_rank()] < most_tasks

    def submit(self, task: Task) -> None:
        rank = self._least_busy_rank()
        self._count_tasks(rank, +1)
        self._world.link.post(rank, Kind.TASK, task)

    def _least_busy_rank(self) -> int:
        while True:
            tasks, rank = self._least_busy[0]
            if tasks == self._tasks_at[rank]:
                return rank
            heapq.heappop(self._least_busy)

    def _count_tasks(self, rank: int, change: int) -> None:
        self._tasks_at[rank] += change
        heapq.heappush(self._least_busy, (self._tasks_at[rank], rank))

    def events(self, timeout: float) -> list[Event]:
        _refuse_if(self._stopped)
        message = wait_for(self._world.receive, timeout, _LONGEST_NAP_SECONDS)
        if message is None:
            return []
        if message.kind is Kind.GONE:
            raise _missed_call(message.rank)
        event: Event = message.value.open()
        if message.kind is Kind.ENDED:
            self._count_tasks(message.rank, -1)
        self._pace.note(event)
        return [event]

    def stop(self, ending: Ending) -> list[Event]:
        world = self._world
        events: list[Event] = []
        if self._stopped:
            return events

        def all_have_stopped() -> bool:
            while message := world.receive():
                if message.kind is Kind.EVENT:
                    events.append(message.value.open())
            return not world.not_stopped

        self._stopped = True
        world.not_stopped.update(world.peers)
        for rank in world.peers:
            world.link.post(rank, Kind.STOP)
        # A rank cannot be ended alone. One that is still in a kernel catches up later.
        wait_for(all_have_stopped, GRACE_SECONDS, _LONGEST_NAP_SECONDS)
        return events


class _SingleRankPool:
    """Rank 0 has no peers, and runs the shares as they would: on a shipped copy of the job."""

    def __init__(self, world: _World, shipment: Shipment) -> None:
        self._world = world
        self._runner = Runner(shipment)
        self._task: Task | None = None
        self._stopped = False

    def has_room(self) -> bool:
        _refuse_if(self._stopped)
        return self._task is None

    def submit(self, task: Task) -> None:
        self._task = task

    def events(self, timeout: float) -> list[Event]:
        _refuse_if(self._stopped)
        task, self._task = self._task, None
        events: list[Event] = []
        if task is not None:
            self._world.in_share = True
            try:
                events.append(self._runner.run(task, Worker(0, events.append)))
            finally:
                self._world.in_share = False
        return events

    def stop(self, ending: Ending) -> list[Event]:
        self._stopped = True
        self._runner.close()
        return []


def _refuse_if(stopped: bool) -> None:
    """A pool is used after its end only by a `watch` loop whose call was abandoned."""
    if stopped:
        raise RuntimeError(
            "This loop was ended by a later call with backend='mpi'. The ranks serve one call "
            "at a time, so use backend='threads' or 'serial' inside a tm.watch loop."
        )


def _missed_call(rank: int) -> RuntimeError:
    return RuntimeError(
        f"Rank {rank} has ended without making this call. With backend='mpi', every rank must "
        "make the same calls in the same order."
    )
