"""Back ends that run shares in the calling process."""

from __future__ import annotations

import contextlib
import contextvars
import queue
import threading
import time
from typing import Any

from ..functors.runtime.machine import default_workers
from ..workers.backend import GRACE, Backend, Ending
from ..workers.blas import one_blas_thread, one_openmp_thread
from ..workers.job import Failed, Job, Task, Worker, execute
from ..workers.logs import tagging
from ..workers.options import Options
from .processes.child import uninterrupted


class _InProcess(Backend):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.timeout is not None:
            raise ValueError(
                f"timeout= must be able to end a worker, which backend={self.name!r} cannot. "
                "Use backend='processes'."
            )

    def start(self, job: Job, workers: int | None) -> None:
        self._job = job
        self._settings = contextlib.ExitStack()
        self._settings.enter_context(one_blas_thread())
        self._settings.enter_context(tagging())


class Serial(_InProcess):
    """One share after another, in the calling thread, where a debugger can follow."""

    name = "serial"

    def start(self, job: Job, workers: int | None) -> None:
        super().start(job, workers)
        self._settings.enter_context(one_openmp_thread())
        self._task: Task | None = None

    def idle(self) -> bool:
        return self._task is None

    def submit(self, task: Task) -> None:
        self._task = task

    def events(self, timeout: float) -> list[Any]:
        task, self._task = self._task, None
        events: list[Any] = []
        if task is not None:
            events.append(execute(self._job, task, Worker(0, events.append), remote=False))
        return events

    def stop(self, ending: Ending) -> list[Any]:
        self._settings.close()
        return []


class Threads(_InProcess):
    """Threads, for kernels that release the GIL."""

    name = "threads"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.workers = options.workers or default_workers()

    def start(self, job: Job, workers: int | None) -> None:
        super().start(job, workers)
        self._most = min(workers or self.workers, self.workers)
        self._busy = 0
        self._threads: list[threading.Thread] = []
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[tuple[Any, bool]] = queue.SimpleQueue()
        self._stop = [0]

    def idle(self) -> bool:
        return self._busy < self._most

    def submit(self, task: Task) -> None:
        self._busy += 1
        if len(self._threads) < self._busy:
            arguments = (len(self._threads), self._job, self._tasks, self._events, self._stop)
            run = contextvars.copy_context().run  # It holds np.errstate, which a fork keeps too.
            thread = threading.Thread(target=run, args=(_serve, *arguments), daemon=True)
            with uninterrupted():
                thread.start()
                self._threads.append(thread)
        self._tasks.put(task)

    def events(self, timeout: float) -> list[Any]:
        try:
            event, last = self._events.get(timeout=timeout)
        except queue.Empty:
            return []
        self._busy -= last
        return [event]

    def stop(self, ending: Ending) -> list[Any]:
        self._stop[0] = 1
        try:
            for _ in self._threads:
                self._tasks.put(None)
            # A thread cannot be killed. One that is still in a kernel ends when that returns.
            deadline = time.monotonic() + (0.5 if ending is Ending.AT_ONCE else GRACE)
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))
        finally:
            self._settings.close()
        return []


def _serve(
    number: int,
    job: Job,
    tasks: queue.SimpleQueue[Task | None],
    events: queue.SimpleQueue[tuple[Any, bool]],
    stop: list[int],
) -> None:
    one_openmp_thread()
    worker = Worker(number, lambda event: events.put((event, False)), stop)
    while (task := tasks.get()) is not None:
        try:
            events.put((execute(job, task, worker, remote=False), True))
        except KeyboardInterrupt as error:  # Raised by the kernel itself.
            events.put((Failed(task.number, error), True))
