"""What was learnt from files, kept from one call to the next while they stay unchanged.

A notebook wraps one run again and again, and opening each of its files would take longer than a
short job does.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from ..errors import DataError
from ..runtime.fork import forked_map
from ..runtime.versions import Stamp
from .files import open_for_writing, stamp_of

T = TypeVar("T")
Key = tuple[str, Stamp, Hashable]

# A file that was changed more recently could change again within one tick of its clock.
_SETTLING_NS = 3_000_000_000


def key_of(path: str, wanted: Hashable, writing: Callable[[], set[int]]) -> Key | None:
    """What identifies a reading of a file. None if the file may change without a sign.

    `writing` gives the inodes that this process has open for writing.
    """
    try:
        stamp = stamp_of(path)
    except DataError:
        return None
    if time.time_ns() - stamp.changed <= _SETTLING_NS or stamp.inode in writing():
        return None
    return path, stamp, wanted


class Remembered(Generic[T]):
    """Answers by their key. All are forgotten when their sizes add up to more than `most`."""

    def __init__(self, most: int, size: Callable[[T], int] = lambda answer: 1) -> None:
        self._most = most
        self._size = size
        self._held = 0
        self._answers: dict[Key | None, T] = {}

    def get(self, key: Key | None) -> T | None:
        return self._answers.get(key)

    def put(self, key: Key | None, answer: T) -> None:
        size = self._size(answer)
        if key is None or size > self._most:
            return
        if self._held + size > self._most:
            self._answers, self._held = {}, 0
        self._answers[key] = answer
        self._held += size

    def read_all(self, read: Callable[..., T], asked: Sequence[tuple[str, Any]]) -> list[T]:
        """``read(path, wanted)`` for each pair. Many unknown files are read in parallel."""
        writing = open_for_writing()
        keys = [key_of(path, repr(wanted), lambda: writing) for path, wanted in asked]
        answers = {at: known for at, key in enumerate(keys) if (known := self.get(key)) is not None}
        unknown = [at for at in range(len(asked)) if at not in answers]
        for at, answer in zip(
            unknown, forked_map(read, [asked[at] for at in unknown]), strict=True
        ):
            answers[at] = answer
            self.put(keys[at], answer)
        return [answers[at] for at in range(len(asked))]
