"""Memory that serves update after update. Fresh pages cost more than merging or finishing."""

from __future__ import annotations

import math
import weakref

import numpy as np

from ..functors.runtime.arrays import Array
from ..workers.shared import map_pages, shared_array

_SMALL = 1 << 16
_ALIGNMENT = 64


class Recycler:
    """``np.empty`` for results. It uses up to `most_bytes` again, once the user has let them go."""

    def __init__(self) -> None:
        self.most_bytes = 0.0
        # Each piece of memory, and the array that all views of it keep alive.
        self._lent: list[tuple[Array, weakref.ref[Array]]] = []

    @property
    def nbytes(self) -> int:
        return sum(memory.nbytes for memory, _ in self._lent)

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if not _SMALL <= size <= self.most_bytes or dtype.hasobject:
            return np.empty(shape, dtype)
        for place, (memory, user) in enumerate(self._lent):
            if memory.nbytes == size and user() is None:
                del self._lent[place]
                break
        else:
            memory = np.empty(size, np.uint8)
        # Behind a memoryview, NumPy cannot make `memory` itself the base of the views.
        array = np.frombuffer(memory.data, dtype)
        self._lent.append((memory, weakref.ref(array)))
        while self.nbytes > self.most_bytes:
            del self._lent[0]
        return array.reshape(shape)


class WaitingRoom:
    """Where the states of an update wait until it is complete.

    It is shared memory, since writing to private pages copies them while forked workers live.
    """

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._used = 0
        self._mapped = 0

    def clear(self, size: int) -> None:
        """Make room for so many bytes. The arrays of the last update are then overwritten."""
        if not size <= len(self._memory) <= 2 * size:
            self._memory = shared_array((size,), np.dtype(np.uint8))
            self._mapped = 0
        self._used = 0

    def put(self, array: Array) -> Array:
        """A copy in the room, so that the buffer that received the array can take the next."""
        start, stop = self._used, self._used + array.nbytes
        is_plain = type(array) is np.ndarray and not array.dtype.hasobject
        if not is_plain or array.nbytes < _SMALL or stop > len(self._memory):
            return array
        if stop > self._mapped:
            map_pages(self._memory[start:stop])
            self._mapped = stop
        self._used = stop + -stop % _ALIGNMENT
        copy = np.ndarray(array.shape, array.dtype, self._memory, start)
        copy[...] = array
        return copy
