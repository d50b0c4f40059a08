"""Reading HDF5 files that a recording may open again at any moment.

HDF5 locks a file even to read it, and a writer that meets the lock fails.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_blocks: list[object] = []  # An entry for each block of `without_locks` that is running.


@contextlib.contextmanager
def without_locks() -> Iterator[None]:
    """Let h5py open files for reading without a lock, in this process and in those that it forks.

    That includes the files that EXtra-data and a user's code open. Neither takes such an option,
    and HDF5 reads its environment variable only once, so the default of ``h5py.File`` is changed.
    """
    _wrap_h5py()
    _blocks.append(None)
    try:
        yield
    finally:
        _blocks.pop()


def locks_are_off() -> bool:
    """Whether a block of `without_locks` is running."""
    return bool(_blocks)


@functools.cache
def _wrap_h5py() -> None:
    import h5py

    h5py.File.__init__ = _unlocked(h5py.File.__init__)


def _unlocked(open_file: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(open_file)
    def wrapper(self: object, name: object, mode: str = "r", *more: Any, **options: Any) -> None:
        by_path = isinstance(name, str | bytes | os.PathLike)
        if _blocks and by_path and mode == "r" and options.get("locking") is None:
            try:
                return open_file(self, name, mode, *more, **options | {"locking": False})
            except OSError as error:
                # HDF5 insists on the setting of any handle that this process has already.
                if "file locking" not in str(error):
                    raise
        return open_file(self, name, mode, *more, **options)

    return wrapper


def has_writer(path: str) -> bool:
    """Whether a writer holds HDF5's lock on a file. Asking takes no lock."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)  # NFS shows the locks of all nodes in this way.
        except (BlockingIOError, PermissionError):
            return True
        status = os.fstat(file.fileno())
        place = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
        locks = Path("/proc/locks").read_text().splitlines()
        return any({"WRITE", place} <= set(line.split()) for line in locks)
    return False
