"""The back end under ``mpiexec`` or ``srun``. Rank 0 runs the driver, and the others the shares."""

from __future__ import annotations

import atexit
import contextlib
import functools
import heapq
import math
import os
import sys
from collections.abc import Callable
from typing import Any, Self

from ...workers.backend import GRACE, Ending
from ...workers.errors import Packed
from ...workers.job import Job, Outcome, Task, Worker
from ...workers.options import Options
from ..cluster.runner import Pace, Remote, Runner
from ..cluster.shipping import Parcel, Shipment
from .abort import ECHO, abort, abort_on_error
from .follower import Follower
from .link import Kind, Link, Message, wait_for

# Shorter shares wait at the rank, so that it has work while rank 0 merges.
_AHEAD_BELOW = 0.5
_LONGEST_NAP = 0.001
_LAUNCHED = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


class _World:
    """What a rank knows of its peers from one call to the next.

    Attributes
    ----------
    peers
        The other ranks for rank 0, and rank 0 for the others.
    waiting, unstopped, gone
        The peers that have entered the next call, that are still on an ended job, and whose
        programs have ended.
    """

    def __init__(self) -> None:
        try:
            from mpi4py import MPI as mpi
        except (ImportError, RuntimeError) as error:
            raise ImportError(
                "backend='mpi' needs mpi4py and an MPI library: pip install 'trainmap[mpi]'.",
                name="mpi4py",
            ) from error
        launched = next((os.environ[name] for name in _LAUNCHED if name in os.environ), "1")
        if mpi.COMM_WORLD.size == 1 and launched != "1":
            raise RuntimeError(
                f"{launched} processes were started, but MPI sees this one alone, so each would do "
                "all the work. Use the mpiexec of mpi4py's own library, or srun --mpi=pmix."
            )
        abort_on_error()
        self.link = Link(mpi)
        self.peers = range(1, self.link.size) if self.link.rank == 0 else range(1)
        self.call: MPI | None = None
        self.waiting: set[int] = set()
        self.unstopped: set[int] = set()
        self.gone: set[int] = set()
        self.failed = False
        self.process = os.getpid()
        atexit.register(self._leave, mpi)

    def receive(self) -> Message | None:
        """The next message, after taking note of it."""
        message = self.link.receive()
        if message is not None:
            if message.kind is Kind.HERE:
                self.waiting.add(message.rank)
            elif message.kind is Kind.STOPPED:
                self.unstopped.discard(message.rank)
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

    def _leave(self, mpi: Any) -> None:
        """Tell the peers, so that none waits for a further call, and sleep until they go too."""
        if os.getpid() != self.process or mpi.Is_finalized():
            return
        if self.call is not None:
            self.call.abandon()
        if self.failed and not self.wait_until(lambda: not self.unstopped, GRACE):
            print(f"trainmap: rank {min(self.unstopped)} is stuck in a train.", file=sys.stderr)
            abort()
        for rank in self.peers:
            self.link.post(rank, Kind.GONE)
        self.wait_until(lambda: len(self.gone) == len(self.peers) and self.link.sent())


_world = functools.cache(_World)


class MPI(Remote):
    name = "mpi"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._world = _world()
        self._link = self._world.link
        self._peers = self._world.peers
        self._working = False
        self._queued: dict[int, int] | None = None
        self.workers = max(min(self._link.size - 1, options.workers or self._link.size), 1)

    def __enter__(self) -> Self:
        world = self._world
        if os.getpid() != world.process or (world.call is not None and world.call._working):
            raise RuntimeError("A kernel cannot use backend='mpi' itself. Use backend='serial'.")
        if world.call is not None:
            world.call.abandon()
        if self._link.rank == 0:
            world.wait_until(lambda: len(world.waiting | world.gone) == len(self._peers))
        if world.gone:
            error = _mismatch(min(world.gone))
            self._dismiss(error)
            raise error
        world.call = self
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._world.call is self:
            self._dismiss(None if isinstance(exception[1], GeneratorExit) else exception[1])

    def abandon(self) -> None:
        """End a call whose `watch` loop was left, but whose generator is still held."""
        self.stop(Ending.AT_ONCE)
        self._dismiss(None)

    def _dismiss(self, error: BaseException | None) -> None:
        world = self._world
        world.call, world.failed = None, error is not None
        packed = None if error is None or not world.waiting else Packed.of(error)
        while world.waiting:
            self._link.post(world.waiting.pop(), Kind.RETURN, packed)
        wait_for(self._link.sent, GRACE)

    def follow(self) -> bool:
        if self._link.rank == 0:
            return False
        self._working = True
        last = Follower(self._link).follow()
        if last.kind is Kind.GONE:
            self._world.gone.add(0)
            raise _mismatch(0)
        if last.value is not None:
            error = last.value.unpack()
            with contextlib.suppress(AttributeError):
                setattr(error, ECHO, True)
            raise error
        return True

    def start(self, job: Job, workers: int | None) -> None:
        shipment, world = Shipment.of(job), self._world
        self._pace = Pace()
        self._own: list[Task] = []
        if self._peers:
            world.wait_until(lambda: not world.unstopped)
            buffers = Parcel.of(shipment).buffers
            for rank in self._peers:
                self._link.post(rank, Kind.JOB, [len(buffer) for buffer in buffers])
            self._link.broadcast(buffers)
        else:
            self._runner = Runner(shipment)
        # Each rank's tasks, and a heap of (tasks, rank) in which outdated entries may linger.
        self._queued = dict.fromkeys(self._peers[: self.workers], 0)
        self._idlest = [(0, rank) for rank in self._queued]

    def _ranks(self) -> dict[int, int]:
        if self._queued is None:
            raise RuntimeError(
                "This loop was ended by a later call with backend='mpi'. The ranks serve one call "
                "at a time, so use another back end inside a tm.watch loop."
            )
        return self._queued

    def idle(self) -> bool:
        queued = self._ranks()
        if not self._peers:
            return not self._own
        while self._idlest[0][0] != queued[self._idlest[0][1]]:
            heapq.heappop(self._idlest)
        return self._idlest[0][0] < (2 if self._pace.seconds < _AHEAD_BELOW else 1)

    def submit(self, task: Task) -> None:
        if not self._peers:
            self._own.append(task)
            return
        rank = self._idlest[0][1]
        self._change(rank, +1)
        self._link.post(rank, Kind.TASK, task)

    def _change(self, rank: int, tasks: int) -> None:
        queued = self._ranks()
        queued[rank] += tasks
        heapq.heappush(self._idlest, (queued[rank], rank))

    def events(self, timeout: float) -> list[Any]:
        self._ranks()
        events: list[Any] = []
        if self._own:
            self._working = True
            try:
                events.append(self._runner.run(self._own.pop(), Worker(0, events.append)))
            finally:
                self._working = False
        elif message := wait_for(self._world.receive, timeout, _LONGEST_NAP):
            if message.kind is Kind.GONE:
                raise _mismatch(message.rank)
            events.append(event := message.value.open())
            if message.kind is Kind.ENDED:
                self._change(message.rank, -1)
            if isinstance(event, Outcome):
                self._pace.note(event)
        return events

    def stop(self, ending: Ending) -> list[Any]:
        world = self._world
        events: list[Any] = []

        def stopped() -> bool:
            while message := world.receive():
                if message.kind is Kind.EVENT:
                    events.append(message.value.open())
            return not world.unstopped

        if self._queued is not None:
            self._queued = None
            world.unstopped.update(self._peers)
            for rank in self._peers:
                self._link.post(rank, Kind.STOP)
            # A rank cannot be ended alone. One that is still in a kernel catches up later.
            wait_for(stopped, GRACE, _LONGEST_NAP)
        return events


def _mismatch(rank: int) -> RuntimeError:
    return RuntimeError(
        f"Rank {rank} has ended without making this call. With backend='mpi', every rank must "
        "make the same calls in the same order."
    )
