"""The default back end: workers are forked for each job, and share no lock."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import mmap
import os
import resource
import selectors
import signal
import socket
import tempfile
import time
from multiprocessing.process import BaseProcess
from typing import Any

from ..engine.job import (
    ALLOWANCE,
    DONE,
    INDEX,
    LAST,
    STATUS_SLOTS,
    TICK,
    Failed,
    Job,
    Lost,
    Outcome,
    Task,
)
from ..engine.machine import default_workers
from ..engine.options import Options
from .base import GRACE, Backend, Ending
from .blas import one_blas_thread
from .forking import DUMP_AND_DIE, fork_worker
from .wire import Wire

_CHECK_EVERY = 0.05
_CAUSES = {
    "SIGKILL": "most likely for lack of memory: try fewer workers or a lower memory=",
    "SIGSEGV": "a bad memory access in compiled code",
    "SIGBUS": "a memory-mapped file that was truncated, or shared memory that ran out",
    "SIGABRT": "a library gave up",
    "SIGTERM": "sent from outside, perhaps by the batch system",
}


@dataclasses.dataclass(eq=False)
class _Child:
    number: int
    process: BaseProcess
    wire: Wire
    status: Any
    task: Task | None = None
    tick: int = -1
    since: float = 0.0


class Processes(Backend):
    name = "processes"
    forks = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.workers = options.workers or default_workers()

    def start(self, job: Job, workers: int | None) -> None:
        most = min(workers or self.workers, self.workers)
        _allow_descriptors(4 * most)
        self._job = job
        self._unborn = list(range(most))[::-1]
        self._idle: list[_Child] = []
        self._children: list[_Child] = []
        self._checked = time.monotonic()
        # The order to stop comes first, and then each worker's status, on its own cache line.
        self._board = memoryview(mmap.mmap(-1, 8 * STATUS_SLOTS * (most + 1))).cast("q")
        with contextlib.ExitStack() as resources:
            if not job.lingers:  # Lifting the limit wakes BLAS threads, which spin for a while.
                resources.enter_context(one_blas_thread())
            self._selector = resources.enter_context(selectors.DefaultSelector())
            self._stacks = _scratch_file()
            resources.callback(os.close, self._stacks)
            self._resources = resources.pop_all()

    def idle(self) -> bool:
        return bool(self._idle or self._unborn)

    def submit(self, task: Task) -> None:
        child = self._idle.pop() if self._idle else self._fork(self._unborn.pop())
        child.task = task
        child.status[INDEX], child.status[LAST], child.status[DONE] = -1, -1, task.done
        with contextlib.suppress(ConnectionError):  # Its death shows among the events.
            child.wire.send(task)

    def _fork(self, number: int) -> _Child:
        status: Any = self._board[STATUS_SLOTS * (number + 1) : STATUS_SLOTS * (number + 2)]
        # Ctrl-C must wait until the child has its own handler and is on the list.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                theirs.setblocking(True)
                ours.setblocking(True)
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
                wire = Wire(ours)
                try:
                    process = fork_worker(
                        self._job, number, theirs, self._board, status, self._stacks
                    )
                except BaseException:
                    wire.close()
                    raise
            child = _Child(number, process, wire, status)
            self._children.append(child)
            self._selector.register(ours, selectors.EVENT_READ, child)
            return child
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def events(self, timeout: float) -> list[Any]:
        events: list[Any] = []
        for key, _ in self._selector.select(timeout):
            child = key.data
            events += self._receive(child, 64)
            if child.wire.ended:
                events += self._bury(child)
        now = time.monotonic()
        if now - self._checked >= _CHECK_EVERY:
            self._checked = now
            for child in list(self._children):
                if not child.process.is_alive():  # Another process may hold its socket open.
                    events += self._bury(child)
                elif self._overdue(child, now):
                    events += self._bury(child, timed_out=True)
        return events

    def _receive(self, child: _Child, most: int) -> list[Any]:
        events = child.wire.receive(wait=False, most=most)
        if any(isinstance(event, Outcome | Failed) for event in events):
            child.task = None
            self._idle.append(child)
        return events

    def _overdue(self, child: _Child, now: float) -> bool:
        status, timeout = child.status, self.options.timeout
        if timeout is None or child.task is None or status[INDEX] < 0 or status[TICK] != child.tick:
            child.tick, child.since = status[TICK], now
            return False
        return bool(now - child.since > timeout * status[ALLOWANCE])

    def _bury(self, child: _Child, *, timed_out: bool = False) -> list[Any]:
        """Make sure that a worker is gone, and give its last events and the loss of its share."""
        process, status = child.process, child.status
        place = status[INDEX], status[LAST]
        if timed_out and process.pid is not None:
            os.kill(process.pid, DUMP_AND_DIE)
            deadline = time.monotonic() + 0.2
            while process.is_alive() and time.monotonic() < deadline:
                time.sleep(0.005)
        process.kill()
        process.join()
        events = self._receive(child, 1 << 62)
        if child.task is not None:
            late = f"took more than the timeout of {self.options.timeout} s and was ended"
            reason = late if timed_out else _cause(process.exitcode)
            lost = (*place, status[DONE], timed_out, self._read_stack())
            events.append(Lost(child.task.number, reason, *lost))
        self._selector.unregister(child.wire.socket)
        child.wire.close()
        with contextlib.suppress(ValueError):  # Another thread has collected its exit code.
            process.close()
        self._children.remove(child)
        if child in self._idle:
            self._idle.remove(child)
        self._unborn.append(child.number)
        return events

    def _read_stack(self) -> str:
        text = os.pread(self._stacks, 1 << 16, 0).decode(errors="replace")
        # Below the job's own frames lie the engine's and those of the caller.
        lines = text.strip().splitlines()
        cut = next((at for at, line in enumerate(lines) if line.endswith(" in execute")), None)
        if cut is not None:  # Otherwise it may be another worker's, and still being written.
            os.ftruncate(self._stacks, 0)
        return "\n".join(lines[:cut])

    def stop(self, ending: Ending) -> list[Any]:
        events: list[Any] = []
        try:
            if ending is not Ending.AT_ONCE:
                self._board[0] = ending is Ending.AFTER_TRAIN
                for child in self._children:
                    with contextlib.suppress(ConnectionError):
                        child.wire.send(None)
                deadline = time.monotonic() + GRACE
                while self._children and time.monotonic() < deadline:
                    events += self.events(_CHECK_EVERY)
        finally:
            for child in self._children:
                child.process.kill()
            with self._resources:
                for child in list(self._children):
                    events += self._bury(child)
        return events


def _cause(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}, through os._exit() or a library's exit()"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + (f" ({_CAUSES[name]})" if name in _CAUSES else "")


def _scratch_file() -> int:
    """A file without a name, which every worker appends to."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("trainmap-stacks")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor


def _allow_descriptors(count: int) -> None:
    """Raise the soft limit, which is often 1,024, if the workers would take over half of it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * count:
        wanted = soft + count if hard == resource.RLIM_INFINITY else min(soft + count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
