"""The default back end: workers are forked for each job, and share no lock.

The caller has three things for each worker, and none of them can be left locked by its death:

- a socket, on which tasks go out and events come back;
- its status in shared memory, which tells the train that it is on;
- a file without a name, to which it writes its stack if it crashes.
"""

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

from ...functors.runtime.fork import reap, uninterrupted
from ...workers.backend import GRACE_SECONDS, Backend, Ending, Pool
from ...workers.blas import one_blas_thread
from ...workers.job import ALLOWANCE, DONE, FIRST, LAST, STATUS_SLOTS, TICK, Job, Status, execute
from ...workers.messages import NO_TRAIN, Event, Failed, Lost, Outcome, Task
from ...workers.options import Options
from .child import DUMP_AND_DIE, NEVER_STARTED, Child
from .socket import Connection

_CHECK_EVERY_SECONDS = 0.05
# Workers may be held up while the caller does not listen, so such time counts only this much.
_LONGEST_PAUSE_SECONDS = 0.25
_DUMP_SECONDS = 0.2
# So that a worker that logs without end does not keep the caller from the others.
_EVENTS_AT_A_TIME = 64
_DESCRIPTORS_PER_WORKER = 5
_SOCKET_BYTES = 1 << 20
_STACK_BYTES = 1 << 16
_LIKELY_CAUSES = {
    "SIGKILL": "most likely for lack of memory: try fewer workers or a lower memory=",
    "SIGSEGV": "a bad memory access in compiled code",
    "SIGBUS": "a memory-mapped file that was truncated, or shared memory that ran out",
    "SIGABRT": "a library gave up",
    "SIGTERM": "sent from outside, perhaps by the batch system",
}


class Processes(Backend):
    """Forked workers, which inherit the job and so need nothing to be pickled for them."""

    name = "processes"
    forks = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.workers = options.local_workers()

    def start(self, job: Job, workers: int | None) -> Pool:
        return _ProcessPool(job, min(workers or self.workers, self.workers), self.options.timeout)


@dataclasses.dataclass(eq=False)
class _Handle:
    """The caller's view of one worker. It has stood at `tick` for `seconds_at_tick`."""

    number: int
    process: BaseProcess
    connection: Connection[Task | None, Event]
    status: Status
    stack_file: int
    task: Task | None = None
    tick: int = -1
    seconds_at_tick: float = 0.0


class _ProcessPool:
    """A worker is forked when a task finds none idle, which also replaces those that die."""

    def __init__(self, job: Job, most_workers: int, timeout: float | None) -> None:
        _allow_descriptors(_DESCRIPTORS_PER_WORKER * most_workers)
        self._job = job
        self._timeout = timeout
        self._owner = os.getpid()
        self._workers: list[_Handle] = []
        self._idle: list[_Handle] = []
        self._free_numbers = list(reversed(range(most_workers)))
        self._stopping = False
        self._checked_at = time.monotonic()
        # The order to stop comes first, and then each worker's status, on its own cache line.
        memory = mmap.mmap(-1, 8 * STATUS_SLOTS * (most_workers + 1))
        self._shared = memoryview(memory).cast("q")
        with contextlib.ExitStack() as resources:
            # Lifting the limit after each fork would wake BLAS threads, which spin for a while.
            if not job.in_background:
                resources.enter_context(one_blas_thread())
            self._selector = resources.enter_context(selectors.DefaultSelector())
            self._resources = resources.pop_all()

    def has_room(self) -> bool:
        return bool(self._idle or self._free_numbers)

    def submit(self, task: Task) -> None:
        try:
            worker = self._idle.pop() if self._idle else self._fork(self._free_numbers.pop())
        except OSError as error:
            error.add_note(
                f"trainmap: only {len(self._workers)} workers could be started. Ask for fewer "
                "workers, or raise the limit on open files, processes or memory."
            )
            raise
        worker.task = task
        # In case it dies before it has read the task.
        worker.status[FIRST] = worker.status[LAST] = NO_TRAIN
        worker.status[DONE] = task.done
        with contextlib.suppress(ConnectionError):  # Its death shows among the events.
            worker.connection.send(task)

    def _fork(self, number: int) -> _Handle:
        start = STATUS_SLOTS * (number + 1)
        status = self._shared[start : start + STATUS_SLOTS]
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            connection: Connection[Task | None, Event] = Connection(ours)
            undo.callback(connection.close)
            stack_file = _nameless_file()
            undo.callback(os.close, stack_file)
            for end in (ours, theirs):
                end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)

            def adopt(process: BaseProcess) -> None:
                undo.pop_all()
                worker = _Handle(number, process, connection, status, stack_file)
                self._workers.append(worker)
                self._selector.register(ours, selectors.EVENT_READ, worker)

            child = Child(
                job=self._job,
                number=number,
                end=theirs,
                stop=self._shared,
                status=status,
                stack_file=stack_file,
            )
            child.start(adopt)
        return self._workers[-1]

    def events(self, timeout: float) -> list[Event]:
        events: list[Event] = []
        for key, _ in self._selector.select(timeout):
            worker: _Handle = key.data
            events += self._receive(worker, _EVENTS_AT_A_TIME)
            if worker.connection.ended:
                events += self._remove(worker)
        if time.monotonic() - self._checked_at >= _CHECK_EVERY_SECONDS:
            events += self._check_workers()
        return events

    def _receive(self, worker: _Handle, most: int) -> list[Event]:
        events = worker.connection.receive(wait=False, most=most)
        if any(isinstance(event, Outcome | Failed) for event in events):
            worker.task = None
            self._idle.append(worker)
        return events

    def _check_workers(self) -> list[Event]:
        """Remove the workers that have died or are overdue, and give their events."""
        now = time.monotonic()
        passed = min(now - self._checked_at, _LONGEST_PAUSE_SECONDS)
        self._checked_at = now
        events: list[Event] = []
        for worker in list(self._workers):
            if not worker.process.is_alive():  # Another process may hold its socket open.
                events += self._remove(worker)
            elif self._is_overdue(worker, passed):
                events += self._remove(worker, timed_out=True)
        return events

    def _is_overdue(self, worker: _Handle, passed: float) -> bool:
        """Add the seconds that have `passed` to a worker that is still on the same trains."""
        if self._timeout is None:
            return False
        status = worker.status
        on_trains = worker.task is not None and status[FIRST] != NO_TRAIN
        if not on_trains or status[TICK] != worker.tick:
            worker.tick = status[TICK]
            worker.seconds_at_tick = 0.0
            return False
        worker.seconds_at_tick += passed
        return worker.seconds_at_tick > self._timeout * status[ALLOWANCE]

    def _remove(self, worker: _Handle, *, timed_out: bool = False) -> list[Event]:
        """Make sure that a worker is gone, and give its last events and the loss of its share."""
        # Read first, since a worker that was too slow may move on before it is ended.
        first, last = worker.status[FIRST], worker.status[LAST]
        if timed_out:
            _ask_for_stack(worker.process)
        with uninterrupted():
            exit_code = reap(worker.process)
            self._workers.remove(worker)
            self._free_numbers.append(worker.number)
            self._selector.unregister(worker.connection.socket)
            with contextlib.closing(worker.connection), open(worker.stack_file, "rb") as file:
                # Nothing can be unpickled once the modules are being taken down.
                events = [] if sys.is_finalizing() else self._receive(worker, sys.maxsize)
                stack = os.pread(file.fileno(), _STACK_BYTES, 0)

        if worker.task is None:
            if worker in self._idle:
                self._idle.remove(worker)
        elif worker.status[NEVER_STARTED]:
            if not self._stopping:
                self.submit(worker.task)
        else:
            reason = _describe_exit(exit_code)
            if timed_out:
                reason = f"took more than the timeout of {self._timeout} s and was ended"
            lost = Lost(
                worker.task.number,
                reason,
                first,
                last,
                done=worker.status[DONE],
                timed_out=timed_out,
                stack=_frames_of_job(stack),
            )
            events.append(lost)
        return events

    def stop(self, ending: Ending) -> list[Event]:
        events: list[Event] = []
        if os.getpid() != self._owner:  # A forked copy of a loop that was left half done.
            return events
        self._stopping = True
        try:
            if ending is not Ending.AT_ONCE:
                self._let_workers_end(ending, events)
        finally:
            # The stack removes every worker, even if removing one of them raises.
            with uninterrupted(), self._resources, contextlib.ExitStack() as removals:
                for worker in self._workers:
                    worker.process.kill()
                    removals.callback(lambda killed: events.extend(self._remove(killed)), worker)
        return events

    def _let_workers_end(self, ending: Ending, events: list[Event]) -> None:
        """Tell the workers that no task follows, and add their `events` until they have ended."""
        if ending is Ending.AFTER_TRAIN:
            self._shared[0] = 1
        for worker in self._workers:
            with contextlib.suppress(ConnectionError):
                worker.connection.send(None)
        deadline = time.monotonic() + GRACE_SECONDS
        while self._workers and time.monotonic() < deadline:
            events += self.events(_CHECK_EVERY_SECONDS)


def _ask_for_stack(process: BaseProcess) -> None:
    """Have a worker write its stack and end, and give it a moment for that."""
    if process.pid is not None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, DUMP_AND_DIE)
    deadline = time.monotonic() + _DUMP_SECONDS
    while process.is_alive() and time.monotonic() < deadline:
        time.sleep(0.005)


def _frames_of_job(stack: bytes) -> str:
    """A worker's stack without `execute` and its callers, which are the engine's and the user's."""
    frames = []
    for line in stack.decode(errors="replace").strip().splitlines():
        if f'File "{execute.__code__.co_filename}"' in line and line.endswith(" in execute"):
            break
        frames.append(line)
    return "\n".join(frames)


def _describe_exit(code: int | None) -> str:
    """Words that go on from "the worker". A negative code stands for a signal."""
    if code is None:
        return "died, and the program's handling of SIGCHLD hides how"
    if code >= 0:
        return f"exited with code {code}, through os._exit() or a library's exit()"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    if name in _LIKELY_CAUSES:
        return f"was killed by {name} ({_LIKELY_CAUSES[name]})"
    return f"was killed by {name}"


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("trainmap-stack")
    descriptor, path = tempfile.mkstemp()
    os.unlink(path)
    return descriptor


def _allow_descriptors(count: int) -> None:
    """Raise the soft limit, which is often 1,024, if the workers would take over half of it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * count:
        wanted = soft + count
        if hard != resource.RLIM_INFINITY:
            wanted = min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
