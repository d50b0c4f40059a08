"""What a follower needs to know of the files that are arriving."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..functors.functor import Functor
from .folder import Stamp, WatchedFolder


class Recording(Protocol):
    """Files whose data is reduced in order. A *mark* says how far: 0 is the beginning.

    In a European XFEL run a mark is a train ID, and among plain files it is a number of files.
    """

    where: str
    folder: WatchedFolder[Any]

    def is_settling(self) -> bool:
        """Whether more files are expected at once, without which no update is worth making."""

    def must_learn(self) -> bool:
        """Whether there are files of a new kind, of which the source may need some."""

    def learn(self, source: Functor) -> None:
        """Note which files the source of all that is there needs."""

    def ready(self, mark: int) -> int:
        """The mark that the next update can reach. It is `mark` itself if nothing is ready."""

    def end(self) -> int:
        """The mark after all finished files."""

    def opened(self, after: int, until: int) -> AbstractContextManager[object]:
        """What the user's ``source`` gets for the data between two marks."""

    def going_on(self, source: Functor, after: int, until: int, trains: int) -> Functor | None:
        """The source of that data as it follows so many trains, or None if it cannot follow."""

    def files_until(self, mark: int) -> dict[str, Stamp]:
        """The finished files that have data up to a mark."""

    def matters(self, path: str) -> bool:
        """Whether the source may depend on a file."""

    def note_restart(self) -> None:
        """A late file has made the follower start again."""

    def waiting(self, mark: int) -> dict[str, list[int]]:
        """For each thing that is awaited, the IDs of the known trains that it holds up."""
