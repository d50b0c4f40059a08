"""Forking safely. Every process that trainmap starts comes from `fork`.

A child has only the thread that forked, so a lock that another thread held stays locked for ever.
h5py and logging see to their own locks. This file sees to those of imports, of numba and of the
standard streams. All use of private parts of Python, multiprocessing and numba for that is here,
each with a fallback.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import IO, TYPE_CHECKING, TypeVar, TypeVarTuple

from .machine import default_workers

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

FORK_AFTER_MPI = "TRAINMAP_FORK_AFTER_MPI"

_IMPORT_PATIENCE_SECONDS = 10.0
_PR_SET_PDEATHSIG = 1
_prctl = getattr(ctypes.CDLL(None), "prctl", None)

# In `forked_map`, fewer items than this do not pay for a process.
_LEAST_ITEMS = 24
_MOST_PROCESSES = 16

# Imports that were waited for in vain, such as that of a module which waits for the caller.
_endless_imports: set[str] = set()
_forking_threads: set[int] = set()


def may_fork() -> bool:
    """False while MPI is running, since a fork can corrupt the memory that its network has pinned.

    Whoever knows that their MPI library allows it can say so in the environment.
    """
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or os.environ.get(FORK_AFTER_MPI) == "1":
        return True
    return not mpi.Is_initialized() or bool(mpi.Is_finalized())


def fork(
    run: Callable[[], None],
    *,
    name: str,
    adopt: Callable[[BaseProcess], None],
    if_unsafe: Callable[[], None] = lambda: None,
) -> None:
    """Call `run` in a child process, which ignores Ctrl-C and dies with the calling thread.

    Parameters
    ----------
    adopt
        Gets the process, which it must `reap` in the end. No Ctrl-C comes between the fork and
        this call, so no child is ever lost.
    if_unsafe
        Runs in the child instead of `run`, if another thread began an import at the last moment.
    """
    import multiprocessing  # Its after-fork hooks let a kernel use the program's queues.

    parent = os.getpid()

    def child() -> None:
        _die_with(parent)
        if _imports_under_way():
            if_unsafe()
            os._exit(1)
        # The parent's garbage is not ours to finalise, and looking through it would copy its pages.
        gc.freeze()
        locks.close()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, lambda *_: None)  # The parent decides what Ctrl-C means.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        run()

    caller = multiprocessing.current_process()

    def be_daemon_again() -> None:
        if os.getpid() == parent:
            caller.daemon = True

    with _safe_moment() as locks, uninterrupted():
        process = multiprocessing.get_context("fork").Process(target=child, name=name, daemon=False)
        if caller.daemon:  # Daemons may not fork, lest they leave orphans. These leave none.
            caller.daemon = False
            locks.callback(be_daemon_again)
        # The child starts with Ctrl-C blocked, until it has a handler of its own.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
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


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C. Blocking the signal would not do, since any thread may take it."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupted_at: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: interrupted_at.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupted_at:
            handler(signal.SIGINT, interrupted_at.pop())


def forked_map(function: Callable[[*Arguments], T], items: Sequence[tuple[*Arguments]]) -> list[T]:
    """``[function(*item) for item in items]``, shared among child processes where that pays.

    It is for inspecting many files, where threads would not help, since h5py holds one lock.
    The caller repeats the part of any child that fails, so an error is raised as itself.
    """
    parts = min(len(items) // _LEAST_ITEMS, _MOST_PROCESSES)
    parts = min(parts, default_workers()) if parts > 1 and may_fork() else 1

    def work(part: int) -> list[T]:
        return [function(*item) for item in items[part::parts]]

    with contextlib.ExitStack() as cleanup:
        pipes: dict[int, IO[bytes]] = {}
        with contextlib.suppress(OSError):  # Without processes or descriptors, work alone.
            for part in range(1, parts):
                pipes[part] = _start_part(work, part, cleanup)
        answers: list[list[T]] = []
        for part in range(parts):
            answer = None
            if part in pipes:
                with contextlib.suppress(EOFError, pickle.UnpicklingError):
                    answer = pickle.load(pipes[part])
            answers.append(work(part) if answer is None else answer)
    return [answers[at % parts][at // parts] for at in range(len(items))]


def _start_part(
    work: Callable[[int], object], part: int, cleanup: contextlib.ExitStack
) -> IO[bytes]:
    """Fork a child for ``work(part)``, and give the pipe on which its pickled answer will come."""
    reading_end, writing_end = os.pipe()
    pipe = cleanup.enter_context(os.fdopen(reading_end, "rb"))

    def answer() -> None:
        try:
            pickle.dump(work(part), to_parent)
            to_parent.flush()
        finally:
            os._exit(0)  # Without a traceback, since the parent will meet the same error.

    def adopt(process: BaseProcess) -> None:
        cleanup.callback(reap, process)

    with os.fdopen(writing_end, "wb") as to_parent:
        fork(answer, name=f"trainmap-files-{part}", adopt=adopt)
    return pipe


@contextlib.contextmanager
def _safe_moment() -> Iterator[contextlib.ExitStack]:
    """Wait out other threads' imports and compilations. The child must close what this gives."""
    deadline = time.monotonic() + _IMPORT_PATIENCE_SECONDS
    while modules := _imports_under_way():
        if time.monotonic() > deadline:
            _endless_imports.update(modules)
        time.sleep(0.01)
    with contextlib.ExitStack() as locks:
        compiler = sys.modules.get("numba.core.compiler_lock")
        locks.enter_context(getattr(compiler, "global_compiler_lock", contextlib.nullcontext()))
        locks.callback(_forking_threads.discard, threading.get_ident())
        _forking_threads.add(threading.get_ident())
        yield locks


def _imports_under_way() -> set[str]:
    """The modules that other threads are importing. A child that needed one would hang."""
    locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
    harmless_owners = (None, threading.get_ident())
    modules = {
        name
        for name, reference in locks.copy().items()
        if getattr(reference(), "owner", None) not in harmless_owners
    }
    return modules - _endless_imports


def _die_with(parent: int) -> None:
    """Have the system kill this process when its parent is gone, or else watch for that."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if _prctl is None or _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0) != 0:
        threading.Thread(target=watch, daemon=True).start()
    if os.getppid() != parent:  # It died before the signal was asked for.
        os._exit(1)


def _renew_streams() -> None:
    """Give a child's standard streams new locks and empty buffers, wherever they are referred to.

    Output goes line by line, so that workers' lines do not mix, and none is lost in a crash.
    """
    forked_by_us = threading.get_ident() in _forking_threads
    _forking_threads.clear()
    if not forked_by_us:
        return
    for stream in (sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if type(stream) is not io.TextIOWrapper:
            continue
        with contextlib.suppress(OSError, ValueError):  # It is closed.
            buffer = stream.buffer
            if type(buffer) is io.BufferedReader:
                io.BufferedReader.__init__(buffer, buffer.raw)
            elif type(buffer) is io.BufferedWriter:
                io.BufferedWriter.__init__(buffer, buffer.raw)
            else:
                continue
            encoding, errors = stream.encoding, stream.errors
            io.TextIOWrapper.__init__(stream, buffer, encoding, errors, line_buffering=True)


# multiprocessing closes stdin, which takes its lock, before it runs any code of ours.
os.register_at_fork(after_in_child=_renew_streams)
