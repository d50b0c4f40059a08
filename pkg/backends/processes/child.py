"""A forked worker's life: it takes tasks from its socket until it gets None."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess

import numpy as np

from ...functors.runtime.buffers import release_buffers
from ...functors.runtime.fork import fork
from ...functors.runtime.workspace import current
from ...workers.blas import THREAD_VARIABLES, one_blas_thread, one_openmp_thread
from ...workers.errors import Packed
from ...workers.job import STATUS_SLOTS, Job, Status, StopFlag, Worker, execute
from ...workers.logs import WorkerLogs
from ...workers.messages import Event, Failed, Task
from . import openmp
from .socket import Connection

# Makes a worker write its stack and end. Programs seldom use it, and by default it ends a process.
DUMP_AND_DIE = signal.SIGVTALRM
# The status slot of a worker that was forked at a bad moment, and has ended without doing anything.
NEVER_STARTED = STATUS_SLOTS - 1
_NO_SHARE = -1


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Child:
    """What a worker is given.

    Attributes
    ----------
    end
        Its end of its socket.
    stop, status
        Memory that it shares with the caller.
    stack_file
        The descriptor to which it writes its Python stack if it crashes or is timed out.
    """

    job: Job
    number: int
    end: socket.socket
    stop: StopFlag
    status: Status
    stack_file: int

    def start(self, adopt: Callable[[BaseProcess], None]) -> None:
        """Fork the worker, and hand its process to `adopt`."""
        self.status[NEVER_STARTED] = 0
        with one_blas_thread(), one_openmp_thread():
            openmp_states = openmp.thread_states()
            fork(
                lambda: self._live(openmp_states),
                name=f"trainmap-{self.number}",
                adopt=adopt,
                if_unsafe=lambda: self.status.__setitem__(NEVER_STARTED, 1),
            )

    def _live(self, openmp_states: Sequence[openmp.ThreadState]) -> None:
        for state in openmp_states:
            state.reset()
        self._set_up_process()
        connection: Connection[Event, Task | None] = Connection(self.end)
        worker = current.scope = Worker(self.number, connection.send, self.stop, self.status)
        logs = WorkerLogs(worker)
        logs.forward()
        # A process that the kernel forks has no part in this socket, and logs as the program does.
        os.register_at_fork(after_in_child=logs.restore)

        if self.job.guard is not None:
            self.job.guard.start()
        with contextlib.suppress(ConnectionError):  # The caller has gone.
            for task in iter(lambda: _next_task(connection), None):
                self._run(task, worker)
            if self.job.guard is not None and not self.stop[0]:
                try:
                    self.job.guard.after_last_share()
                except Exception as error:
                    worker.emit(Failed(_NO_SHARE, Packed.of(error)))

        for stream in (sys.stdout, sys.stderr):  # multiprocessing fails to, below a thread pool.
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self.end.detach()  # It stays open until this process is gone, which tells the caller.

    def _set_up_process(self) -> None:
        faulthandler.enable(self.stack_file, all_threads=False)
        signal.signal(DUMP_AND_DIE, signal.SIG_DFL)
        faulthandler.register(DUMP_AND_DIE, self.stack_file, all_threads=False, chain=True)
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
        if "numpy.random" in sys.modules:  # Or all workers would draw the same numbers.
            np.random.seed()
        release_buffers()  # Writing to the caller's would copy them page by page.

    def _run(self, task: Task, worker: Worker) -> None:
        ending = execute(self.job, task, worker, remote=True)
        try:
            worker.emit(ending)
        except Exception as error:  # The outcome does not pickle.
            worker.emit(Failed(task.number, Packed.of(error)))


def _next_task(connection: Connection[Event, Task | None]) -> Task | None:
    messages = connection.receive(wait=True)
    return messages[0] if messages else None
