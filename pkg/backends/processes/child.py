"""Forking a worker safely, and its life from then on.

All use of multiprocessing's private parts is here, each with a fallback.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from multiprocessing.process import BaseProcess

import numpy as np

from ...functors.runtime.buffers import release_buffers
from ...functors.runtime.fork import about_to_fork, imports_under_way
from ...functors.runtime.scope import current
from ...workers.blas import VARIABLES, one_blas_thread, one_openmp_thread
from ...workers.errors import Packed
from ...workers.job import STATUS_SLOTS, Failed, Job, Worker, execute
from ...workers.logs import Forwarder
from .socket import Wire

DUMP_AND_DIE = signal.SIGVTALRM  # Programs seldom use it, and it ends a process by default.
UNFIT = STATUS_SLOTS - 1  # Set by a worker that was forked at a bad moment, and did nothing.
_PR_SET_PDEATHSIG = 1
_prctl = getattr(ctypes.CDLL(None), "prctl", None)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C. Blocking the signal would not do, since any thread may take it."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    frames = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames.pop())


def fork_worker(
    job: Job,
    number: int,
    end: socket.socket,
    stop: Sequence[int],
    status: MutableSequence[int],
    stacks: int,
    adopt: Callable[[BaseProcess], None],
) -> None:
    """Start a worker that serves `end`, and writes its stack to `stacks` if it crashes.

    No Ctrl-C comes between its start and the call of `adopt`.
    """
    this = multiprocessing.current_process()
    with one_blas_thread(), one_openmp_thread(), about_to_fork() as held, uninterrupted():
        arguments = (job, number, end, stop, status, stacks, os.getpid(), held)
        process = multiprocessing.get_context("fork").Process(
            target=_serve, args=arguments, name=f"trainmap-{number}", daemon=False
        )
        if this.daemon:  # Daemons may not leave orphans, but these workers die with their parent.
            this.daemon = False
            held.callback(_daemon_again, this)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # For the child's sake.
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # Otherwise other threads would collect its exit code, and the program wait for it at exit.
        getattr(multiprocessing.process, "_children", set()).discard(process)
        adopt(process)


def reap(process: BaseProcess) -> int | None:
    """End a process and free its descriptors. Gives its exit code, unless another has taken it."""
    process.kill()
    process.join()
    code = process.exitcode
    if code is None and (handle := getattr(process, "_popen", None)):
        handle.returncode = 1  # Or it would count as running, and could not be closed.
    with contextlib.suppress(ValueError):
        process.close()
    return code


def _daemon_again(process: BaseProcess) -> None:
    if process is multiprocessing.current_process():
        process.daemon = True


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
    if imports_under_way():
        status[UNFIT] = 1
        os._exit(1)
    # The parent's garbage is not ours to finalise, and looking through its objects would copy them.
    gc.freeze()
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
            ending = execute(job, tasks[0], worker, remote=True)
            try:
                wire.send(ending)
            except Exception as error:  # The outcome does not pickle.
                wire.send(Failed(tasks[0].number, Packed.of(error)))
            del ending
        try:
            if not stop[0]:
                job.farewell()
        except Warning as error:  # The program's filters turn warnings into errors.
            forwarder.warn(error, type(error), "<kernel>", 0)
    for stream in (sys.stdout, sys.stderr):  # multiprocessing fails to, below a thread pool.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    end.detach()  # It stays open until this process is gone, which tells the parent.
