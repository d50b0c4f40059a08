"""The one cache of decoded chunks, which HDF5, Zarr, the chunk store and ``.cache()`` share.

Each thread of a workspace has its own, so no worker waits for another. It lasts from one share to
the next. A chunk leaves when room is needed and it has been unused the longest.
One that has been read to its end leaves sooner, so a pass in order holds few chunks.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar, cast

import numpy as np

from .arrays import Array
from .workspace import current

T = TypeVar("T")
Key = tuple[Hashable, Hashable]
"""A chunk's owner, such as a store, and the chunk's name there."""

DEFAULT_BYTES = 512 << 20
"""The limit outside `limited`. It holds a 32 MB chunk from each of 16 modules."""

_ENTRY_BYTES = 512  # What Python needs to keep any chunk, so that tiny ones count too.
_MOST_REMEMBERED = 4096
_WHOLE = 1 - 1e-9  # Fractions that add up to 1 may fall short of it in their last bits.


@dataclasses.dataclass(slots=True)
class _Entry:
    value: object
    nbytes: int
    used: float = 0.0


class _Cache:
    def __init__(self) -> None:
        self.limit = DEFAULT_BYTES
        self.entries: dict[Key, _Entry] = {}  # In the order of their last use.
        self.nbytes = 0
        self.used_up: set[Key] = set()
        self.pushed_out: set[Key] = set()
        self.reloads: dict[Hashable, int] = {}

    def drop(self, key: Key) -> None:
        self.nbytes -= self.entries.pop(key).nbytes
        self.used_up.discard(key)

    def make_room(self, nbytes: int) -> None:
        while self.entries and self.nbytes + nbytes > self.limit:
            oldest = next(iter(self.entries))
            self.drop(oldest)
            if len(self.pushed_out) >= _MOST_REMEMBERED:
                self.pushed_out.clear()
            self.pushed_out.add(oldest)


@contextlib.contextmanager
def limited(nbytes: int) -> Iterator[None]:
    """Let this thread keep at most `nbytes` of decoded chunks. One chunk always fits.

    What is kept stays after the block, for the next share.
    """
    cache: _Cache = current.memos[_Cache]
    before, cache.limit = cache.limit, nbytes
    try:
        if len(cache.entries) > 1:
            cache.make_room(0)
        yield
    finally:
        cache.limit = before


def limit() -> int:
    """The most bytes that this thread keeps."""
    cache: _Cache = current.memos[_Cache]
    return cache.limit


def held() -> int:
    """The bytes that this thread keeps now."""
    cache: _Cache = current.memos[_Cache]
    return cache.nbytes


def reloads(owner: Hashable) -> int:
    """How often a chunk of this owner was needed again after it had lost its place."""
    cache: _Cache = current.memos[_Cache]
    return cache.reloads.get(owner, 0)


def fetch(key: Key, load: Callable[[], tuple[T, int]], *, nbytes: int = 0, used: float = 0.0) -> T:
    """The kept chunk, or else what `load` gives.

    Parameters
    ----------
    key
        The chunk's owner, and its name there.
    load
        Decodes the chunk, and gives it with its size in bytes.
    nbytes
        That size, if it is known beforehand. Room is then made before the chunk is decoded.
    used
        The fraction of the chunk that the caller is about to take.
    """
    cache: _Cache = current.memos[_Cache]
    entry = cache.entries.pop(key, None)
    if entry is None:
        if key in cache.pushed_out:
            cache.pushed_out.remove(key)
            cache.reloads[key[0]] = reloads(key[0]) + 1
        for finished in list(cache.used_up):
            cache.drop(finished)
        cache.make_room(nbytes)
        value, nbytes = load()
        entry = _Entry(value, nbytes + _ENTRY_BYTES)
        cache.make_room(entry.nbytes)
        cache.nbytes += entry.nbytes
    cache.entries[key] = entry
    entry.used += used
    if entry.used >= _WHOLE:
        cache.used_up.add(key)
    return cast(T, entry.value)


def forget(owner: Hashable) -> None:
    """Drop the chunks of one owner, whose data may have changed."""
    cache: _Cache = current.memos[_Cache]
    for key in [key for key in cache.entries if key[0] is owner]:
        cache.drop(key)


def by_chunk(first: Array, rows: Array) -> list[tuple[int, Array]]:
    """For chunks that begin at `first`: each one that holds some of the rows, and which ones."""
    numbers = first.searchsorted(rows, "right") - 1
    if len(rows) < 2:
        return [(number, np.zeros(1, np.int64)) for number in numbers.tolist()]
    order = np.argsort(numbers, kind="stable")
    groups = np.split(order, np.diff(numbers[order]).nonzero()[0] + 1)
    return [(int(numbers[entries[0]]), entries) for entries in groups]
