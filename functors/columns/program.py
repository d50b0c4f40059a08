"""A program: the work on some rows as a flat list of ops, bound once and run for each block.

Each block sweeps the CPU's caches, so the Python between two blocks runs slowly. Whatever can be
looked up for all the rows is therefore looked up when an op is added.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from ..runtime.arrays import Array, is_masked
from ..runtime.buffers import scratch

# An op gets the block's place among the program's rows. All else is bound to it.
Op = Callable[[slice], object]

_NO_MEMORY = np.empty(0)


class Buffer:
    """Where an op leaves what it has made of the block in hand.

    Attributes
    ----------
    rows
        That value. It is None between blocks, so that its memory can be used again.
    is_private
        Whether just one op reads it, which may therefore change it. It is final once all ops are
        added, so ask when the op runs.
    all_rows
        The rows of all the blocks, if they were looked up beforehand.
    destination
        An array for all the rows, if they are to be kept. `memory` then gives a part of it.
    read_part
        Reads just some rows of just one module, if the rows are stored. So a step can take each
        part while it is in the cache.
    is_taken_in_parts
        Set by a reader that calls `read_part` itself. If it is the only one, no `rows` are made.
    is_taken_as_flags
        Set by a reader that only asks which values are 0. If it is the only one, it may get bools.
    """

    def __init__(self) -> None:
        self.rows: Any = None
        self.is_private = False
        self.all_rows: Array | None = None
        self.destination: Array | None = None
        self.read_part: Callable[[slice, int], Array] | None = None
        self.is_taken_in_parts = False
        self.is_taken_as_flags = False
        self._memory: Array = _NO_MEMORY
        self._unused = 0  # The references to that memory while nothing views it.

    def memory(self, block: slice, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Room for the block's rows. It is that of the block before, unless a user kept a view."""
        if self.destination is not None:
            return self.destination[block]
        rows = block.stop - block.start
        if rows > len(self._memory) or sys.getrefcount(self._memory) != self._unused:
            self._memory = _NO_MEMORY
            self._memory = scratch((rows, *shape), dtype)
            if self._memory.base is not None:
                self._memory = np.asarray(_Lent(self._memory))
            self._unused = sys.getrefcount(self._memory)
        return self._memory[:rows]


class _Lent:
    """Stands between an array and its views, which would otherwise refer to the pool's memory."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__


class Gathered:
    """The rows of all the blocks in one `array`, which widens to their type and their masks."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def put(self, block: slice | Array, rows: Array) -> None:
        if rows.dtype != self.array.dtype:
            self.array = self.array.astype(np.result_type(self.array, rows), copy=False)
        if is_masked(rows):
            self.array = np.ma.asarray(self.array)
        self.array[block] = rows  # NumPy skips this if the rows were made in this very place.


class SumsOverModules(Protocol):
    """The outputs of a step that adds up over modules, for all of a program's rows."""

    @property
    def modules(self) -> int: ...

    def emit_module(self, program: Program, module: int) -> None:
        """Add the ops that work out one module's part of the sums."""

    def advise(self, module: int) -> None:
        """Hint that this module's rows will be read soon."""


class Program:
    """A list of ops, each of which may read the buffers of those before it.

    Parameters
    ----------
    after_modules
        Whether it runs once the modules have had their turns in other programs. A step that adds
        up over modules then reads no frames here, and lists itself in `awaited`.

    Attributes
    ----------
    of_block
        What ops share until their block is done.
    reads_plainly
        Whether an op reads a column that could not be looked up, and all that is behind it.
    """

    def __init__(self, *, after_modules: bool = False) -> None:
        self.after_modules = after_modules
        self.awaited: list[SumsOverModules] = []
        self.of_block: dict[Hashable, Any] = {}
        self.reads_plainly = False
        self._ops: list[Op] = []
        self._buffers: list[Buffer] = []
        self._known: dict[Hashable, Buffer] = {}

    def add(self, op: Op) -> None:
        self._ops.append(op)

    def buffer(self, *, private: bool = False) -> Buffer:
        """A buffer for an op to fill. With `private`, the op gives away memory of its own."""
        buffer = Buffer()
        buffer.is_private = private
        self._buffers.append(buffer)
        return buffer

    def compute(self, function: Op) -> Buffer:
        """Add an op that keeps what a function of the block returns."""
        buffer = self.buffer()

        def keep(block: slice) -> None:
            buffer.rows = function(block)

        self.add(keep)
        return buffer

    def look_up(self, all_rows: Array) -> Buffer:
        """Add an op that takes each block from rows that are known already."""
        buffer = self.compute(all_rows.__getitem__)
        buffer.all_rows = all_rows
        return buffer

    def gather(self, buffer: Buffer, array: Array) -> Gathered:
        """Add an op that keeps each block of a buffer in an array for all the rows."""
        gathered = Gathered(array)
        if buffer.destination is None:
            buffer.destination = array
        self.add(lambda block: gathered.put(block, buffer.rows))
        return gathered

    def once(self, key: Hashable, emit: Callable[[], Buffer]) -> Buffer:
        """``emit()``, but only the first time for each key. A later reader shares the buffer."""
        if key in self._known:
            self._known[key].is_private = False
        else:
            self._known[key] = emit()
        return self._known[key]

    def run(self, block: slice) -> None:
        """Take one block through all the ops."""
        for op in self._ops:
            op(block)
        for buffer in self._buffers:
            buffer.rows = None
        self.of_block.clear()


def blocks_of(rows: int, block_rows: int) -> list[slice]:
    """Runs of `block_rows` rows. The last may be shorter."""
    return [slice(start, min(start + block_rows, rows)) for start in range(0, rows, block_rows)]
