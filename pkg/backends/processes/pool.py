"""The default back end: workers are forked for each job, and share no lock."""

from __future__ import annotations

import contextlib
import dataclasses
import mmap
import os
import resource
import selectors
import signal
import socket
import sys
import tempfile
import time
from multiprocessing.process import BaseProcess
from typing import Any

from ...functors.runtime.machine import default_workers
from ...workers.backend import GRACE, Backend, Ending
from ...workers.blas import one_blas_thread
from ...workers.job import (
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
    execute,
)
from ...workers.options import Options
from .child import DUMP_AND_DIE, UNFIT, fork_worker, reap, uninterrupted
from .socket import Wire

_CHECK_EVERY = 0.05
# Workers may be held up while the caller does not listen, so such time counts only this much.
_LONGEST_PAUSE = 0.25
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
    stack: int
    task: Task | None = None
    tick: int = -1
    spent: float = 0.0


class Processes(Backend):
    name = "processes"
    forks = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.workers = options.workers or default_workers()

    def start(self, job: Job, workers: int | None) -> None:
        most = min(workers or self.workers, self.workers)
        _allow_descriptors(5 * most)
        self._job = job
        self._owner = os.getpid()
        self._stopping = False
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
            self._resources = resources.pop_all()

    def idle(self) -> bool:
        return bool(self._idle or self._unborn)

    def submit(self, task: Task) -> None:
        try:
            child = self._idle.pop() if self._idle else self._fork(self._unborn.pop())
        except OSError as error:
            error.add_note(
                f"trainmap: only {len(self._children)} workers could be started. Ask for fewer "
                "workers, or raise the limit on open files, processes or memory."
            )
            raise
        child.task = task
        child.status[INDEX], child.status[LAST], child.status[DONE] = -1, -1, task.done
        with contextlib.suppress(ConnectionError):  # Its death shows among the events.
            child.wire.send(task)

    def _fork(self, number: int) -> _Child:
        status: Any = self._board[STATUS_SLOTS * (number + 1) : STATUS_SLOTS * (number + 2)]
        status[UNFIT] = 0
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            wire = Wire(ours)
            undo.callback(wire.close)
            stack = _scratch_file()
            undo.callback(os.close, stack)
            theirs.setblocking(True)
            ours.setblocking(True)
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)

            def adopt(process: BaseProcess) -> None:
                undo.pop_all()
                self._children.append(child := _Child(number, process, wire, status, stack))
                self._selector.register(ours, selectors.EVENT_READ, child)

            fork_worker(self._job, number, theirs, self._board, status, stack, adopt)
        return self._children[-1]

    def events(self, timeout: float) -> list[Any]:
        events: list[Any] = []
        for key, _ in self._selector.select(timeout):
            child = key.data
            events += self._receive(child, 64)
            if child.wire.ended:
                events += self._bury(child)
        now = time.monotonic()
        if (passed := now - self._checked) >= _CHECK_EVERY:
            self._checked = now
            for child in list(self._children):
                if not child.process.is_alive():  # Another process may hold its socket open.
                    events += self._bury(child)
                elif self._overdue(child, min(passed, _LONGEST_PAUSE)):
                    events += self._bury(child, timed_out=True)
        return events

    def _receive(self, child: _Child, most: int) -> list[Any]:
        events = child.wire.receive(wait=False, most=most)
        if any(isinstance(event, Outcome | Failed) for event in events):
            child.task = None
            self._idle.append(child)
        return events

    def _overdue(self, child: _Child, passed: float) -> bool:
        status, timeout = child.status, self.options.timeout
        if timeout is None or child.task is None or status[INDEX] < 0 or status[TICK] != child.tick:
            child.tick, child.spent = status[TICK], 0.0
            return False
        child.spent += passed
        return bool(child.spent > timeout * status[ALLOWANCE])

    def _bury(self, child: _Child, *, timed_out: bool = False) -> list[Any]:
        """Make sure that a worker is gone, and give its last events and the loss of its share."""
        process, status = child.process, child.status
        place = status[INDEX], status[LAST]
        if timed_out and process.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, DUMP_AND_DIE)
            deadline = time.monotonic() + 0.2
            while process.is_alive() and time.monotonic() < deadline:
                time.sleep(0.005)
        with uninterrupted():
            code = reap(process)
            self._children.remove(child)
            self._unborn.append(child.number)
            self._selector.unregister(child.wire.socket)
            with contextlib.closing(child.wire), open(child.stack, "rb") as stack:
                # Nothing can be unpickled once the modules are being taken down.
                events = [] if sys.is_finalizing() else self._receive(child, 1 << 62)
                dump = os.pread(stack.fileno(), 1 << 16, 0)
        if child.task is None:
            with contextlib.suppress(ValueError):
                self._idle.remove(child)
        elif not status[UNFIT]:
            late = f"took more than the timeout of {self.options.timeout} s and was ended"
            lost = (*place, status[DONE], timed_out, _own_frames(dump))
            events.append(Lost(child.task.number, late if timed_out else _cause(code), *lost))
        elif not self._stopping:
            self.submit(child.task)
        return events

    def stop(self, ending: Ending) -> list[Any]:
        events: list[Any] = []
        if os.getpid() != self._owner:  # A forked copy of a loop that was left half done.
            return events
        self._stopping = True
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
            with uninterrupted(), self._resources, contextlib.ExitStack() as burials:
                for child in self._children:
                    child.process.kill()
                    burials.callback(lambda child: events.extend(self._bury(child)), child)
        return events


def _own_frames(dump: bytes) -> str:
    """Below the job's own frames lie the engine's and those of the caller."""
    lines = dump.decode(errors="replace").strip().splitlines()
    last = f'File "{execute.__code__.co_filename}"'
    ends = (at for at, line in enumerate(lines) if last in line and line.endswith(" in execute"))
    return "\n".join(lines[: next(ends, None)])


def _cause(code: int | None) -> str:
    if code is None:
        return "died, and the program's handling of SIGCHLD hides how"
    if code >= 0:
        return f"exited with code {code}, through os._exit() or a library's exit()"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + (f" ({_CAUSES[name]})" if name in _CAUSES else "")


def _scratch_file() -> int:
    """A file without a name."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("trainmap-stack")
    descriptor, path = tempfile.mkstemp()
    os.unlink(path)
    return descriptor


def _allow_descriptors(count: int) -> None:
    """Raise the soft limit, which is often 1,024, if the workers would take over half of it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * count:
        wanted = soft + count if hard == resource.RLIM_INFINITY else min(soft + count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
