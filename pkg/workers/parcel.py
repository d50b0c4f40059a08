"""A pickle with its large arrays out of band, so that packing copies none of them."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..functors.runtime.arrays import Array

# A smaller array is copied into the pickle, which costs less than sending it by itself.
_LEAST_APART = 1 << 14
_ALIGNMENT = 16


class Dumps(Protocol):
    """A function such as `pickle.dumps`."""

    def __call__(
        self,
        value: object,
        protocol: int,
        /,
        *,
        buffer_callback: Callable[[pickle.PickleBuffer], bool],
    ) -> bytes: ...


class Parcel(NamedTuple):
    """Arrays of bytes. The first is the pickle, and the others are the memory of its arrays."""

    buffers: list[Array]

    @classmethod
    def of(
        cls, value: object, dumps: Dumps = pickle.dumps, least_apart: int = _LEAST_APART
    ) -> Parcel:
        """Pack a value. Arrays of `least_apart` bytes or more stay where they are."""
        apart: list[Array] = []

        def goes_into_pickle(buffer: pickle.PickleBuffer) -> bool:
            memory = buffer.raw()
            if memory.nbytes < least_apart:
                return True
            apart.append(np.frombuffer(memory, np.uint8))
            return False

        pickled = dumps(value, 5, buffer_callback=goes_into_pickle)
        return cls([np.frombuffer(pickled, np.uint8), *apart])

    @property
    def sizes(self) -> list[int]:
        """The bytes in each buffer, which a receiver needs to make room."""
        return [len(buffer) for buffer in self.buffers]

    def open(self) -> Any:
        """The value. Its large arrays are views of the buffers."""
        pickled, *apart = self.buffers
        return pickle.loads(pickled.data, buffers=map(_usable, apart))


def _usable(buffer: Array) -> Array:
    """The buffer, or a copy if a network has left it read-only or at an odd address."""
    if buffer.flags.writeable and buffer.ctypes.data % _ALIGNMENT == 0:
        return buffer
    return buffer.copy()
