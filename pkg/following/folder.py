"""Watching for files, and telling the finished ones from those that are still being written."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from ..functors.errors import DataError
from ..functors.files.hdf5_locks import has_writer
from ..functors.files.paths import refuse_special
from ..functors.h5.files import open_for_writing, opened

T = TypeVar("T")

# A file's size and the time of its last change. Both are the same on every node of a cluster.
Stamp = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Pace:
    """The timing of a follower, in seconds, and the sizes of its updates. Tests pass one in.

    Attributes
    ----------
    poll
        The time between looks at the folder.
    quiet
        How long a file must stay unchanged before it is opened.
    longest_quiet
        The limit of that time, which doubles whenever it has proved too short.
    recheck
        How often files that were finished long ago are looked at again.
    patience
        How long trains wait for a file that does not come, or that stays unreadable.
    first_patience
        The same for an aggregator's first file, which the source may not even need.
    most_trains, most_files
        The size of one update of a run, and of plain files. A backlog thus gives results and
        checkpoints on the way.
    """

    poll: float = 0.1
    quiet: float = 0.5
    longest_quiet: float = 30.0
    recheck: float = 5.0
    patience: float = 120.0
    first_patience: float = 5.0
    most_trains: int = 1024
    most_files: int = 256


@dataclasses.dataclass
class Arrival(Generic[T]):
    """One version of a file. Times are those of ``time.monotonic``, since servers' clocks differ.

    `contents` is None until the file is finished, and `problem` then says why.
    """

    path: str
    stamp: Stamp
    changed: float
    tried: float
    contents: T | None = None
    problem: str = ""

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


class WatchedFolder(Generic[T]):
    """The files that `listed` gives. `inspect` reads one, or raises `DataError` if it is not whole.

    Attributes
    ----------
    last_news
        When a file last appeared, changed or went.
    revision
        A number that rises whenever the finished files change.
    """

    def __init__(
        self, listed: Callable[[], list[str]], inspect: Callable[[str], T], pace: Pace
    ) -> None:
        self._listed = listed
        self._inspect = inspect
        self._pace = pace
        self._listing: list[str] = []
        self._watched: set[str] = set()
        self.quiet = pace.quiet
        self.files: dict[str, Arrival[T]] = {}
        self.revision = 0
        self.last_news = self._last_recheck = time.monotonic()

    def finished(self) -> dict[str, T]:
        files = self.files.items()
        return {path: file.contents for path, file in files if file.contents is not None}

    def unfinished(self) -> list[Arrival[T]]:
        return [file for file in self.files.values() if file.contents is None]

    def distrust(self) -> None:
        """A file has changed after it seemed finished, so its writer pauses for longer."""
        self.quiet = min(2 * self.quiet, self._pace.longest_quiet)

    def look(self, *, last: bool = False) -> None:
        """Poll, as cluster file systems send no notifications. The `last` look tries every file."""
        now = time.monotonic()
        everything = last or now - self._last_recheck >= self._pace.recheck
        if everything:
            self._last_recheck = now
        listing = self._listed()
        if everything or listing != self._listing:
            self._listing = listing
            paths = set(listing)
            for path in self.files.keys() - paths:
                self._forget(path, now)
            self._watched |= paths if everything else paths - self.files.keys()
        # Only new and unfinished files are looked at each time, to keep polls cheap in a long run.
        for path in list(self._watched):
            self._look_at(path, now, last)
            file = self.files.get(path)
            if file is None or (file.contents and now - file.changed >= self._pace.recheck):
                self._watched.remove(path)

    def _look_at(self, path: str, now: float, last: bool) -> None:
        try:
            status = os.stat(path)
        except OSError:  # It was renamed a moment ago, or is a link to a file that is yet to come.
            self._forget(path, now)
            return
        stamp = status.st_size, status.st_mtime_ns
        file = self.files.get(path)
        if file is None or file.stamp != stamp:
            self._forget(path, now)
            problem = f"{path} is still being written."
            self.files[path] = Arrival(path, stamp, now, now, problem=problem)
            self.last_news = now
        elif file.contents is None and (last or now - file.tried >= self.quiet):
            # It is tried again and again, since a writer may close it without a change.
            file.tried = now
            try:
                _check_closed(path, status.st_ino)
                file.contents = self._inspect(path)
            except DataError as error:
                file.problem = str(error)
            else:
                self.revision += 1
                self.last_news = now

    def _forget(self, path: str, now: float) -> None:
        file = self.files.pop(path, None)
        if file is not None:
            self.last_news = now
            if file.contents is not None:
                self.revision += 1


def _check_closed(path: str, inode: int) -> None:
    """Raise `DataError` unless this is an HDF5 file that no writer has open."""
    refuse_special(path)
    busy = DataError(f"{path} is still open for writing.")
    if has_writer(path):
        raise busy
    with opened(path) as file:
        if file.swmr_mode or inode in open_for_writing():  # Such writers may hold no lock.
            raise busy
