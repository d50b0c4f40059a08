"""Back ends that run shares in the calling process."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import queue
import threading
import time
import warnings
from collections.abc import Iterator

from ..functors.runtime.fork import FORK_AFTER_MPI, uninterrupted
from ..functors.runtime.workspace import workspace
from ..workers.backend import GRACE_SECONDS, Backend, Ending, Pool
from ..workers.blas import one_blas_thread, one_openmp_thread
from ..workers.job import Job, Worker, execute
from ..workers.logs import WorkerLogs
from ..workers.messages import Event, Failed, Outcome, Task
from ..workers.options import Options

# How long Ctrl-C waits for threads that are in a kernel.
_BRIEF_WAIT_SECONDS = 0.5


class _InProcess(Backend):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.timeout is not None:
            raise ValueError(
                f"timeout= must be able to end a worker, which backend={self.name!r} cannot. "
                "Use backend='processes'."
            )


class Serial(_InProcess):
    """One share after another, in the calling thread, where a debugger can follow."""

    name = "serial"

    def start(self, job: Job, workers: int | None) -> Pool:
        return _SerialPool(job)


class SerialUnderMPI(Serial):
    """What ``backend="processes"`` becomes while MPI forbids forks.

    Threads would be quicker, but would share the scratch arrays that a kernel takes for its own.
    """

    def __init__(self, options: Options) -> None:
        super().__init__(dataclasses.replace(options, timeout=None))
        self._wanted_workers = options.local_workers()
        self._wanted_timeout = options.timeout is not None

    def start(self, job: Job, workers: int | None) -> Pool:
        losses = []
        if min(self._wanted_workers, len(job.sizes)) > 1:
            losses.append("with one worker")
        if self._wanted_timeout:
            losses.append("without its timeout=")
        if losses:
            warnings.warn(
                "MPI is initialised, which makes forking unsafe, so the call runs in this process, "
                f"{' and '.join(losses)}. Use backend='mpi' or backend='threads', or set "
                f"{FORK_AFTER_MPI}=1 if your MPI library allows forks.",
                RuntimeWarning,
                stacklevel=1,
            )
        return super().start(job, workers)


class Threads(_InProcess):
    """Threads, for kernels that release the GIL."""

    name = "threads"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.workers = options.local_workers()

    def start(self, job: Job, workers: int | None) -> Pool:
        return _ThreadPool(job, min(workers or self.workers, self.workers))


@contextlib.contextmanager
def _like_a_worker() -> Iterator[None]:
    """Give this process and this thread the settings that a forked worker has."""
    with one_blas_thread(), one_openmp_thread(), WorkerLogs.tag_in_place():
        yield


class _SerialPool:
    """A task runs when its events are asked for."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._task: Task | None = None
        self._settings = contextlib.ExitStack()
        if not job.in_background:
            self._settings.enter_context(_like_a_worker())

    def has_room(self) -> bool:
        return self._task is None

    def submit(self, task: Task) -> None:
        self._task = task

    def events(self, timeout: float) -> list[Event]:
        task, self._task = self._task, None
        if task is None:
            return []
        if self._job.in_background:  # Between shares, the caller needs its own settings.
            with _like_a_worker():
                return self._run(task)
        return self._run(task)

    def _run(self, task: Task) -> list[Event]:
        events: list[Event] = []
        ending = execute(self._job, task, Worker(0, events.append), remote=False)
        return [*events, ending]

    def stop(self, ending: Ending) -> list[Event]:
        self._settings.close()
        return []


class _ThreadPool:
    """Threads that take tasks from one queue. One is started when all others are busy."""

    def __init__(self, job: Job, most_threads: int) -> None:
        self._job = job
        self._workspace = workspace()
        self._most_threads = most_threads
        self._threads: list[threading.Thread] = []
        self._running = 0
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._stop = [0]
        with contextlib.ExitStack() as settings:
            settings.enter_context(one_blas_thread())
            settings.enter_context(WorkerLogs.tag_in_place())
            self._settings = settings.pop_all()

    def has_room(self) -> bool:
        return self._running < self._most_threads

    def submit(self, task: Task) -> None:
        self._running += 1
        if len(self._threads) < self._running:
            context = contextvars.copy_context()  # It holds np.errstate, which a fork keeps too.
            number = len(self._threads)
            thread = threading.Thread(target=context.run, args=(self._serve, number), daemon=True)
            with uninterrupted():
                thread.start()
                self._threads.append(thread)
        self._tasks.put(task)

    def _serve(self, number: int) -> None:
        worker = Worker(number, self._events.put, self._stop)
        with self._workspace.active(), one_openmp_thread():
            while (task := self._tasks.get()) is not None:
                try:
                    self._events.put(execute(self._job, task, worker, remote=False))
                except KeyboardInterrupt as error:  # Raised by the kernel itself.
                    self._events.put(Failed(task.number, error))

    def events(self, timeout: float) -> list[Event]:
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            return []
        if isinstance(event, Outcome | Failed):
            self._running -= 1
        return [event]

    def stop(self, ending: Ending) -> list[Event]:
        self._stop[0] = 1
        with self._settings:
            for _ in self._threads:
                self._tasks.put(None)
            # A thread cannot be killed. One that is still in a kernel ends when that returns.
            patience = _BRIEF_WAIT_SECONDS if ending is Ending.AT_ONCE else GRACE_SECONDS
            deadline = time.monotonic() + patience
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))
        return []
