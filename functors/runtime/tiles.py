"""Compiled loops that work on a tile, which is some rows × some pixels.

A *tile loop* is called as ``loop(*arguments, tile)``, and gives a negative integer if it has
failed. It gets at its pixels through `piece`, so its arrays may hold all rows and pixels or only
those in hand. One loop thus serves a whole batch, and also a chain that passes each tile from loop
to loop while it is in the first-level cache.
"""

from __future__ import annotations

from collections.abc import Callable

from .arrays import Array
from .jit import is_compiled, jit

# The first row and the row to stop at, and the same for the pixels.
Tile = tuple[int, int, int, int]
TileLoop = Callable[..., int]

_loops: list[TileLoop] = []


def tile_loop(function: Callable[..., int]) -> TileLoop:
    """`jit`, for a tile loop."""
    _loops.append(jit(function))
    return _loops[-1]


def has_tile_loops() -> bool:
    """Whether any has been called in this process, as planning does with those of a job."""
    return any(map(is_compiled, _loops))


def compile_chains() -> None:
    """Make ready to chain the tile loops that have been called, so that workers inherit it all."""
    from . import bound_calls

    for loop in filter(is_compiled, _loops):
        bound_calls.compile_for(loop)


def all_of(rows: Array) -> Tile:
    """The tile that is a whole batch of (row, pixel)."""
    return 0, len(rows), 0, rows.shape[1]


@jit
def piece(rows: Array, row: int, tile: Tile) -> Array:
    """The tile's pixels of one row. An array with fewer rows holds them in a ring."""
    if row >= len(rows):
        row %= len(rows)
    pixels: Array = pixels_in(rows[row], tile)
    return pixels


@jit
def pixels_in(values: Array, tile: Tile) -> Array:
    """The tile's pixels. An array that is too short for them holds just those of this tile."""
    start, end = tile[2], tile[3]
    if end > len(values):
        start, end = 0, end - start
    return values[start:end]
