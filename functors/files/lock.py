"""Keeping a file to one writer at a time."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from .commit import explained
from .paths import refuse_special

_held: dict[tuple[int, Path], object] = {}


@contextlib.contextmanager
def exclusive(path: Path, busy: Exception) -> Iterator[None]:
    """Hold the right to write `path`, or raise `busy`. Its folder must exist."""
    lock = path.parent.resolve() / f".{path.name}.lock"
    refuse_special(path)
    refuse_special(lock)
    key, mine = (os.getpid(), lock), object()
    if _held.setdefault(key, mine) is not mine:
        raise busy
    try:
        with explained(path):
            descriptor = _lock(lock)
        if descriptor is None:
            raise busy
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()
            os.close(descriptor)
    finally:
        del _held[key]


def _lock(lock: Path) -> int | None:
    while True:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return descriptor  # This file system has no locks.
            os.close(descriptor)
            return None
        with contextlib.suppress(FileNotFoundError):  # Its last holder has removed it.
            if os.path.samestat(os.fstat(descriptor), lock.stat()):
                return descriptor
        os.close(descriptor)
