"""Forking a worker safely, and its life from then on.

All use of other libraries' private parts that forking needs is here, each with a fallback.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import MutableSequence, Sequence
from multiprocessing.process import BaseProcess

import numpy as np

from ..engine.errors import Packed
from ..engine.job import Failed, Job, Worker, execute
from ..engine.logs import Forwarder
from ..functors.core.buffers import release_buffers
from ..functors.core.scope import current
from .blas import VARIABLES, one_blas_thread, one_openmp_thread
from .wire import Wire

DUMP_AND_DIE = signal.SIGVTALRM  # Programs seldom use it, and it ends a process by default.
_PR_SET_PDEATHSIG = 1
_IMPORT_PATIENCE = 10.0
_prctl = getattr(ctypes.CDLL(None), "prctl", None)


def fork_worker(
    job: Job,
    number: int,
    end: socket.socket,
    stop: Sequence[int],
    status: MutableSequence[int],
    stacks: int,
) -> BaseProcess:
    """Start a worker that serves `end`, and writes its stack to `stacks` if it crashes."""
    held = contextlib.ExitStack()
    arguments = (job, number, end, stop, status, stacks, os.getpid(), held)
    process = multiprocessing.get_context("fork").Process(
        target=_serve, args=arguments, name=f"trainmap-{number}", daemon=False
    )
    this = multiprocessing.current_process()
    with one_blas_thread(), one_openmp_thread(), held:
        # No other thread may hold a lock that the child needs. h5py sees to its own.
        _await_imports()
        compiler = sys.modules.get("numba.core.compiler_lock")
        held.enter_context(getattr(compiler, "global_compiler_lock", contextlib.nullcontext()))
        if this.daemon:  # Daemons may not leave orphans, but these workers die with their parent.
            this.daemon = False
            held.callback(_daemon_again, this)
        process.start()
    return process


def _daemon_again(process: BaseProcess) -> None:
    if process is multiprocessing.current_process():
        process.daemon = True


def _await_imports() -> None:
    locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
    mine, deadline = (None, threading.get_ident()), time.monotonic() + _IMPORT_PATIENCE
    while time.monotonic() < deadline:
        if all(getattr(lock(), "owner", None) in mine for lock in list(locks.values())):
            return
        time.sleep(0.01)


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if _prctl is None or _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0) != 0:
        threading.Thread(target=watch, daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _serve(
    job: Job,
    number: int,
    end: socket.socket,
    stop: Sequence[int],
    status: MutableSequence[int],
    stacks: int,
    parent: int,
    held: contextlib.ExitStack,
) -> None:
    _die_with(parent)
    held.close()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, lambda *_: None)  # The parent decides what Ctrl-C means.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    faulthandler.enable(stacks, all_threads=False)
    signal.signal(DUMP_AND_DIE, signal.SIG_DFL)
    faulthandler.register(DUMP_AND_DIE, stacks, all_threads=False, chain=True)
    os.environ.update(dict.fromkeys(VARIABLES, "1"))
    if "numpy.random" in sys.modules:
        np.random.seed()
    release_buffers()  # Writing to the parent's would copy them page by page.

    wire = Wire(end)
    worker = current.scope = Worker(number, wire.send, stop, status)
    forwarder = Forwarder(lambda: worker)
    forwarder.install()
    # A process that the kernel forks has no part in this wire, and logs as the program set up.
    os.register_at_fork(after_in_child=forwarder.uninstall)
    with contextlib.suppress(ConnectionError):
        while (tasks := wire.receive(wait=True)) and tasks[0] is not None:
            try:
                wire.send(execute(job, tasks[0], worker, remote=True))
            except Exception as error:  # The outcome does not pickle.
                wire.send(Failed(tasks[0].number, Packed.of(error)))
        try:
            if not stop[0]:
                job.farewell()
        except Warning as error:  # The program's filters turn warnings into errors.
            forwarder.warn(error, type(error), "<kernel>", 0)
    end.detach()  # It stays open until this process is gone, which tells the parent.
