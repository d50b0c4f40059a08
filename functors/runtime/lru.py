"""Reading chunk by chunk, and keeping decoded chunks for the next read."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from .arrays import Array

T = TypeVar("T")

_MOST_BYTES = 64 << 20


def by_chunk(first: Array, rows: Array) -> list[tuple[int, Array]]:
    """For chunks that begin at `first`: each one that holds some of the rows, and which ones."""
    numbers = first.searchsorted(rows, "right") - 1
    if len(rows) < 2:
        return [(number, np.zeros(1, np.int64)) for number in numbers.tolist()]
    order = np.argsort(numbers, kind="stable")
    groups = np.split(order, np.diff(numbers[order]).nonzero()[0] + 1)
    return [(int(numbers[entries[0]]), entries) for entries in groups]


class Recent(threading.local):
    """Parts of the chunks that a thread read last. The newest chunk stays, whatever its size."""

    def __init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, ()

    def clear(self) -> None:
        self._chunks: dict[Hashable, dict[Hashable, tuple[Any, int]]] = {}
        self._bytes = 0

    def get(self, chunk: Hashable, part: Hashable, load: Callable[[], tuple[T, int]]) -> T:
        """The kept part, or else what `load` gives, along with its size in bytes."""
        parts = self._chunks[chunk] = self._chunks.pop(chunk, {})
        if part not in parts:
            parts[part] = load()
            self._bytes += parts[part][1]
            while self._bytes > _MOST_BYTES and len(self._chunks) > 1:
                oldest = self._chunks.pop(next(iter(self._chunks)))
                self._bytes -= sum(size for _, size in oldest.values())
        value: T = parts[part][0]
        return value
