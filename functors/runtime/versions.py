"""Making sure that one call reads one version of each file.

Between calls a file may change, and is then read as it now is. Within a call, rows from two
versions would make one wrong result. So the first version that a call sees is noted, and any other
is an error. Forked workers and threads share these notes. Workers on other computers do not, so
for them the caller compares the files when the call ends.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import DataError


class Stamp(NamedTuple):
    """What tells one version of a file from the next."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class MixedVersionsError(DataError):
    """A file has changed during a call."""


class Versions:
    """The version of each file that one workspace saw first."""

    def __init__(self) -> None:
        self._seen: dict[str, Stamp] = {}
        self._remote: dict[str, Stamp] = {}

    def see(self, path: str, stamp: Stamp) -> None:
        """Note the version that a reader has found, and raise if it is not the first one."""
        first = self._seen.setdefault(path, stamp)
        if first != stamp:
            check_same(path, first, stamp)

    def read_elsewhere(self, paths: Iterable[str]) -> None:
        """Note the files that workers on other computers are about to read."""
        for path in paths:
            if (stamp := _stamp_of_file(path)) is not None:
                self._remote.setdefault(path, stamp)

    def check_remote(self) -> None:
        """Raise if one of those has changed. One that is gone has failed its reads already."""
        for path, first in self._remote.items():
            now = _stamp_of_file(path) or first
            still_being_written = now.inode == first.inode and now.size > first.size
            if (change := _change(first, now)) and not still_being_written:
                raise _mixed(path, change)


def check_same(path: str, first: Stamp, now: Stamp) -> None:
    """Raise if a file's contents have changed between two stamps."""
    if change := _change(first, now):
        raise _mixed(path, change)


def _stamp_of_file(path: str) -> Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return Stamp.of(status) if stat.S_ISREG(status.st_mode) else None


def _change(first: Stamp, now: Stamp) -> str | None:
    """What was done to the contents. A new owner, mode or hard link changes none."""
    if now.inode != first.inode:
        return "replaced"
    if now.size < first.size:
        return "cut short"
    if now.size > first.size or now.modified != first.modified:
        return "written to"
    return None


def _mixed(path: str, change: str) -> MixedVersionsError:
    return MixedVersionsError(
        f"{path} was {change} while it was being read, so the result would mix two versions of "
        "it. Run again once its writer has finished."
    )
