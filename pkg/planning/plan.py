"""A plan: the passes and shares of a reduction, as plain data."""

from __future__ import annotations

import dataclasses
import html
from typing import NamedTuple

from ..functors.columns.field import Region
from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import format_bytes


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """Reducers, by number, that take in the same blocks of rows.

    `counts` are the rows of each train, or None where only whole trains can be read. `costs` are
    each train's bytes, and `block_rows` the rows to read at once.
    """

    feeds: tuple[int, ...]
    counts: Array | None
    costs: Array
    block_rows: int


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """One sweep over the data. Each of its ranges makes a share with each of its tiles.

    Attributes
    ----------
    owned
        The reducers whose groups lie within one share each, which then also finishes them.
    bounds
        The ends of the ranges: positions of trains, or with `order`, places in that.
    order
        All rows, by their numbers across the source, sorted by group.
    tiles
        Regions of the rows. None stands for whole rows.
    again
        The part of a range's bytes that each of its tiles reads, besides its own pixels.
    """

    streams: tuple[Stream, ...]
    owned: frozenset[int]
    bounds: Array
    order: Array | None = None
    by: str = "train"
    tiles: tuple[Region | None, ...] = (None,)
    again: float = 0.0

    @property
    def feeds(self) -> list[int]:
        return [feed for stream in self.streams for feed in stream.feeds]


class Share(NamedTuple):
    """A range and a tile of a pass, each by number."""

    sweep: int
    range: int
    tile: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How a reduction would run. Print it, or read its attributes.

    The shares, and so the result's bits, depend on the data and the reducers alone.

    Attributes
    ----------
    passes, shares
        Sequences with one entry for each. Only their lengths are public.
    bytes_to_read
        Uncompressed bytes, over all passes.
    peak_memory, memory
        The estimate for results, states and buffers over all processes, and the budget.
    workers
        How many shares run at once within the budget.
    """

    passes: tuple[Pass, ...]
    shares: tuple[Share, ...]
    bytes_to_read: int
    peak_memory: int
    memory: int
    workers: int
    _window: int
    _widest: int
    _spare: int
    _trains: int
    _names: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [
            f"Plan: {self._trains:,} trains in {len(self.shares):,} shares and "
            f"{len(self.passes)} pass{'' if len(self.passes) == 1 else 'es'}",
            f"  to read: {format_bytes(self.bytes_to_read)}",
            f"  peak memory: {format_bytes(self.peak_memory)} of {format_bytes(self.memory)}, "
            f"with {self.workers} worker{'' if self.workers == 1 else 's'}",
        ]
        for number, sweep in enumerate(self.passes, 1):
            names = ", ".join(self._names[feed] for feed in sweep.feeds)
            tiles = f" × {len(sweep.tiles)} regions" if len(sweep.tiles) > 1 else ""
            ranges = len(sweep.bounds) - 1
            lines.append(f"  pass {number}: {names}; {ranges:,} shares by {sweep.by}{tiles}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
