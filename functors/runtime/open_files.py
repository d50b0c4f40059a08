"""A workspace's open files: shared between its threads, capped in number, closed by a fork."""

from __future__ import annotations

import os
import resource
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from .versions import Stamp

if TYPE_CHECKING:
    import h5py

File = TypeVar("File", int, "h5py.File")

_MOST_FILES = 256

# Descriptors belong to the process, so the workspaces that have some must share its limit.
_in_use: weakref.WeakSet[OpenFiles] = weakref.WeakSet()


def most_files() -> int:
    """How many files may stay open. Most of the limit is left to pipes and other libraries."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_FILES if limit < 0 else max(1, min(_MOST_FILES, limit // 8))


class Handle(Generic[File]):
    """A descriptor or an h5py file on loan. Leaving its ``with`` block hands it back."""

    __slots__ = ("datasets", "file", "keep", "lender", "stamp", "users")

    def __init__(self, file: File, stamp: Stamp, lender: OpenFiles) -> None:
        self.file: File | None = file
        self.stamp = stamp
        self.lender = lender
        self.users = 0
        self.keep = False
        self.datasets: dict[object, tuple[str, h5py.Dataset]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self.lender.lock:
            self.users -= 1
            if not self.users and not self.keep:
                self.close()

    def retire(self) -> None:
        """Close the file now, or when it is handed back."""
        self.keep = False
        if not self.users:
            self.close()

    def close(self) -> None:
        file, self.file = self.file, None
        self.datasets.clear()
        if isinstance(file, int):
            os.close(file)
        elif file is not None:
            file.close()


class OpenFiles:
    """Handles in the order of their last use.

    Attributes
    ----------
    keeps
        Whether a file may stay open after it was handed back.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.keeps = True
        self._handles: dict[tuple[str, object], Handle[Any]] = {}

    def lend(
        self, path: str, stamp: Stamp, open_: Callable[[str], File], keep: bool
    ) -> Handle[File]:
        """The file that ``open_(path)`` gives. One with another stamp is opened anew."""
        with self.lock:
            handle = self._handles.pop((path, open_), None)
            if handle is None or handle.file is None or handle.stamp != stamp:
                if handle is not None:
                    handle.retire()
                if self.keeps:
                    _in_use.add(self)
                own_part = most_files() // max(len(_in_use), 1)
                self._shrink(max(own_part - 1, 0))
                handle = Handle(open_(path), stamp, self)
            self._handles[path, open_] = handle
            handle.users += 1
            handle.keep |= keep and self.keeps
            return handle

    def forget_dataset(self, owner: object) -> None:
        """Drop the dataset that is open for this owner, and its cache of chunks."""
        with self.lock:
            for handle in self._handles.values():
                handle.datasets.pop(owner, None)

    def close_all(self) -> None:
        """Close every file. One that is on loan closes when it comes back."""
        with self.lock:
            self._shrink(0)
            _in_use.discard(self)

    def _shrink(self, size: int) -> None:
        while len(self._handles) > size:
            self._handles.pop(next(iter(self._handles))).retire()


def _after_fork() -> None:
    for files in list(_in_use):
        files.lock = threading.RLock()  # Another thread may have held it.
        files.close_all()


os.register_at_fork(after_in_child=_after_fork)
