"""Locks that other threads may hold at a fork, and that nobody would release in the child."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

_IMPORT_PATIENCE = 10.0
_endless_imports: set[str] = set()  # Such as that of a module which waits for the calling thread.
_forking: set[int] = set()


def imports_under_way() -> set[str]:
    """The modules that other threads are importing. A child that needed one would hang."""
    locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
    mine = (None, threading.get_ident())
    busy = {
        name for name, lock in locks.copy().items() if getattr(lock(), "owner", None) not in mine
    }
    return busy - _endless_imports


@contextlib.contextmanager
def about_to_fork() -> Iterator[contextlib.ExitStack]:
    """Wait out other threads' imports and compilations. h5py and logging see to their own locks.

    The child must close the stack that this gives.
    """
    deadline = time.monotonic() + _IMPORT_PATIENCE
    while names := imports_under_way():
        if time.monotonic() > deadline:
            _endless_imports.update(names)
        time.sleep(0.01)
    with contextlib.ExitStack() as held:
        compiler = sys.modules.get("numba.core.compiler_lock")
        held.enter_context(getattr(compiler, "global_compiler_lock", contextlib.nullcontext()))
        held.callback(_forking.discard, threading.get_ident())
        _forking.add(threading.get_ident())
        yield held


def _renew_streams() -> None:
    """Give a worker's standard streams new locks and empty buffers, wherever they are referred to.

    Output goes line by line, so that workers' lines do not mix, and none is lost in a crash.
    """
    ours = threading.get_ident() in _forking
    _forking.clear()
    streams: list[Any] = [sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    for stream in streams if ours else ():
        with contextlib.suppress(OSError, ValueError):  # It is closed.
            buffer: Any = stream.buffer if type(stream) is io.TextIOWrapper else None
            if type(buffer) in (io.BufferedReader, io.BufferedWriter):
                buffer.__init__(buffer.raw)
                stream.__init__(buffer, stream.encoding, stream.errors, line_buffering=True)


# multiprocessing closes stdin, which takes its lock, before it runs any code of ours.
os.register_at_fork(after_in_child=_renew_streams)
