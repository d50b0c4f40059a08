"""The memory of results that the user has let go. Fresh pages cost more than finishing a state."""

from __future__ import annotations

import math
import weakref

import numpy as np

from ..functors.runtime.arrays import Array

_SMALL = 1 << 16


class Recycler:
    """``np.empty``, which keeps up to `most_bytes` of its arrays' memory to use again."""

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
