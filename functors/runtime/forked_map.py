"""Inspecting many files at once. Threads would not help, since h5py holds one lock."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
from collections.abc import Callable, Sequence
from typing import IO, Any, TypeVar

T = TypeVar("T")

# Fewer files than this do not pay for a fork.
_LEAST_ITEMS = 24
_MOST_PROCESSES = 16


def forked_map(function: Callable[..., T], items: Sequence[tuple[Any, ...]]) -> list[T]:
    """``[function(*item) for item in items]``, shared among child processes where that pays.

    The caller repeats the part of any child that fails, so an error is raised as itself.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    parts = max(1, min(cores, _MOST_PROCESSES, len(items) // _LEAST_ITEMS))
    results: list[Any] = [None] * len(items)

    def work(part: int) -> list[T]:
        return [function(*item) for item in items[part::parts]]

    with contextlib.ExitStack() as cleanup:
        pipes: dict[int, IO[bytes]] = {}
        with contextlib.suppress(OSError):  # Without processes or descriptors, work alone.
            for part in range(1, parts):
                pipes[part] = _start(work, part, cleanup)
        for part in range(parts):
            found = None
            if part in pipes:
                with contextlib.suppress(EOFError, pickle.UnpicklingError):
                    found = pickle.load(pipes[part])
            results[part::parts] = work(part) if found is None else found
    return results


def _start(work: Callable[[int], object], part: int, cleanup: contextlib.ExitStack) -> IO[bytes]:
    reading, writing = os.pipe()
    pipe = cleanup.enter_context(os.fdopen(reading, "rb"))
    with os.fdopen(writing, "wb") as answer:
        child = os.fork()
        if not child:
            try:
                pipe.close()  # So that writing fails, and does not block, if the parent is gone.
                pickle.dump(work(part), answer)
                answer.flush()
            finally:
                os._exit(0)
        cleanup.callback(_end, child)
    return pipe


def _end(child: int) -> None:
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        if not os.waitpid(child, os.WNOHANG)[0]:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
