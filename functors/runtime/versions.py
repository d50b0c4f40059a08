"""Making sure that a result comes from one version of each file.

Within a call, rows from two versions would make one wrong result. So the first version that a
workspace sees is noted, and any other is an error. Forked workers and threads share these notes.
Workers on other computers do not, so for them the caller compares the files when the call ends.

Between calls a file may change, and is then read as it now is. What a source has kept of it, such
as an index, is a `Learnt`, which is checked before it is used again.
"""

from __future__ import annotations

import dataclasses
import hashlib
import os
import stat
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..errors import DataError
from .arrays import Array


class Stamp(NamedTuple):
    """What tells one version of a file from the next."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


ABSENT = Stamp(0, 0, 0, 0)
"""The stamp of a file that is not there."""


class MixedVersionsError(DataError):
    """A file has changed during a call."""


class Versions:
    """The version of each file that one workspace saw first.

    Attributes
    ----------
    read
        Those of the files from which values were read, and not only headers.
    """

    def __init__(self) -> None:
        self.read: dict[str, Stamp] = {}
        self._seen: dict[str, Stamp] = {}
        self._remote: dict[str, Stamp] = {}

    def see(self, path: str, stamp: Stamp, read: bool = False) -> None:
        """Note the version that a reader has found, and raise if it is not the first one."""
        first = self._seen.setdefault(path, stamp)
        if first != stamp:
            check_same(path, first, stamp)
        if read:
            self.read[path] = first

    def read_elsewhere(self, paths: Iterable[str]) -> None:
        """Note the files that workers on other computers are about to read."""
        for path in paths:
            if (stamp := stamp_of_file(path)) != ABSENT:
                self._remote.setdefault(path, stamp)

    def check_remote(self) -> None:
        """Raise if one of those has changed. One that is gone has failed its reads already."""
        for path, first in self._remote.items():
            if (now := stamp_of_file(path)) == ABSENT:
                continue
            still_being_written = now.inode == first.inode and now.size > first.size
            if (change := _change(first, now)) and not still_being_written:
                raise _mixed(path, change)


@dataclasses.dataclass(slots=True)
class Learnt:
    """Something that a source has learnt from a file when it was made, with that file's stamp.

    Attributes
    ----------
    what
        Its name in a message, such as "train IDs".
    stamp
        That of the file just before, or `ABSENT` if no stamp would show a change.
    ask, answer
        ``ask()`` gave `answer`. Without `ask`, any change of the file makes it stale.
    """

    what: str
    path: str
    stamp: Stamp
    ask: Callable[[], object] | None = None
    answer: object = None

    def check(self) -> None:
        """Raise if it is no longer true. The file is asked again only if it has changed."""
        now = stamp_of_file(self.path)
        if self.ask is None:
            holds = _change(self.stamp, now) is None
        else:
            holds = now == self.stamp != ABSENT or self.ask() == self.answer
        if not holds:
            raise DataError(
                f"The {self.what} in {self.path} have changed since it was opened. Open it again."
            )
        if self.stamp != ABSENT:
            self.stamp = now


def digest(*arrays: Array) -> bytes:
    """A short answer for a `Learnt`, in place of these arrays."""
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(array.tobytes())
    return hashed.digest()


def check_same(path: str, first: Stamp, now: Stamp) -> None:
    """Raise if a file's contents have changed between two stamps."""
    if change := _change(first, now):
        raise _mixed(path, change)


def stamp_of_file(path: str) -> Stamp:
    """The stamp of a regular file, or else `ABSENT`."""
    try:
        status = os.stat(path)
    except OSError:
        return ABSENT
    return Stamp.of(status) if stat.S_ISREG(status.st_mode) else ABSENT


def _change(first: Stamp, now: Stamp) -> str | None:
    """What was done to the contents. A new owner, mode or hard link changes none."""
    if ABSENT in (first, now) and first != now:
        return "made" if first == ABSENT else "deleted"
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
