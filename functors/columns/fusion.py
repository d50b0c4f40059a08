"""The work on some rows as one compiled chain, where each of its parts has a tile loop.

`Stages` takes a whole block through one step after another, with Python in between. Here a block
is read, and then each tile of it passes through all the loops, with no Python at all. So blocks can
be small, and what a step makes of them stays in the CPU's nearest caches. The bits are the same.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.buffers import scratch
from ..runtime.tiles import TileLoop

if TYPE_CHECKING:
    from ..runtime.bound_calls import BoundCall

T = TypeVar("T")

READ_FAILED = -2
"""The answer of a loop that reads. Those trains are then tried as stages, to name the fault."""


class CannotFuseError(Exception):
    """A part of the work has no tile loop for these rows, so all of it runs as stages."""


class Fusion:
    """The tile loops for a window of rows. Setting it up changes no reducer's sums.

    Its buffers hold `block_rows` rows, in a ring.

    Attributes
    ----------
    held
        What must stay open while the chain runs. Whoever makes the chain closes it.
    """

    def __init__(self, block_rows: int, tile_pixels: int) -> None:
        self.block_rows = block_rows
        self.held = contextlib.ExitStack()
        self._tile_pixels = tile_pixels
        self._bound: list[tuple[BoundCall, object]] = []  # The calls borrow these arguments.
        self._calls = np.zeros((0, 4), np.int64)
        self._endings: list[Callable[[], None]] = []
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, add: Callable[[], T]) -> T:
        """``add()``, but only the first time for each key."""
        if key not in self._made:
            self._made[key] = add()
        made: T = self._made[key]
        return made

    def tile_buffer(self, pixels: int, dtype: DTypeLike) -> Array:
        """A buffer as (row, pixel) for the tile in hand, of rows that have this many pixels."""
        return scratch((self.block_rows, min(pixels, self._tile_pixels)), dtype)

    def call(self, loop: TileLoop, arguments: tuple[object, ...], pixels: int) -> None:
        """Append a loop over rows of this many pixels. With 1, it runs once for each block."""
        from ..runtime import bound_calls

        bound = bound_calls.bind(loop, arguments)
        if bound is None:
            raise CannotFuseError
        self._bound.append((bound, arguments))
        self._calls = np.vstack([self._calls, np.array([*bound[:3], pixels], np.int64)])

    def at_end(self, ending: Callable[[], None]) -> None:
        """Have a function called after the last block."""
        self._endings.append(ending)

    def runner(self) -> Callable[[slice], None]:
        """What takes some rows through the chain."""
        from ..runtime.bound_calls import run as run_calls

        def run(rows: slice) -> None:
            sizes = self.block_rows, self._tile_pixels
            answer = run_calls(self._calls, rows.start, rows.stop, *sizes)
            if answer == READ_FAILED:
                raise DataError("The system failed to read a file, or the file was cut short.")
            if answer:  # Whatever else a loop may refuse was looked at when it was added.
                raise MemoryError("A compiled loop could not get its working memory.")

        return run

    def end(self) -> None:
        for ending in self._endings:
            ending()
