"""The passes of version 1, and the sizes and cuts that they were made from."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ...functors.columns import bundle
from ...functors.columns.column import Column, Cropped, Rerouted, sharing_regions, walk
from ...functors.columns.field import Region
from ...functors.runtime.arrays import Array
from ...planning.inputs import Feed
from ...reducers.ratio import Ratio

BLOCK_BYTES = 4 << 20
BLOCK_ROWS = 1 << 16


@dataclasses.dataclass(frozen=True, eq=False)
class OldLane:
    """Reducers, by number, that take in the same blocks of rows.

    `counts` are the rows of each train, or None where only whole trains can be read. `costs` are
    each train's bytes, and `block_rows` the rows to read at once.
    """

    feeds: tuple[int, ...]
    counts: Array | None
    costs: Array
    block_rows: int


@dataclasses.dataclass(frozen=True, eq=False)
class OldPass:
    """One pass over the data. Each of its ranges makes a share with each of its tiles.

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

    streams: tuple[OldLane, ...]
    owned: frozenset[int]
    bounds: Array
    order: Array | None = None
    by: str = "train"
    tiles: tuple[Region | None, ...] = (None,)
    again: float = 0.0

    @property
    def feeds(self) -> list[int]:
        return [feed for stream in self.streams for feed in stream.feeds]


def train_bytes(columns: Sequence[Column], trains: int) -> Array:
    """The bytes of each train, when a region of a step's output still cost the whole frame."""
    copies: dict[Column, Column] = {}
    return bundle.train_bytes([_uncut(column, copies) for column in columns], trains)


def _uncut(column: Column, copies: dict[Column, Column]) -> Column:
    """The column without the shortcuts through steps, as far as its `reads` can tell."""
    if column in copies:
        return copies[column]
    if isinstance(column, Rerouted):
        copies[column] = Cropped(_uncut(column.uncut, copies), column.region)
    elif any(isinstance(each, Rerouted) for each in walk([column])):
        copies[column] = clone = copy.copy(column)
        clone.inputs = tuple(_uncut(each, copies) for each in column.inputs)
        vars(clone).pop("_input_reads", None)
        if parts := vars(clone).get("columns"):  # Those of a concatenation.
            vars(clone)["columns"] = tuple(part and _uncut(part, copies) for part in parts)
    return copies.get(column, column)


def took_regions(feed: Feed) -> bool:
    """Whether the reducer was pixelwise then, which a ratio of two images was not."""
    is_of_images = isinstance(feed.reducer, Ratio) and feed.reducer._below.size != 1
    return feed.reducer.pixelwise and not is_of_images


def tileable(feeds: Sequence[Feed]) -> bool:
    """Whether these feeds can all take the same regions of their rows."""
    shapes = {feed.values.field.shape for feed in feeds}
    return len(shapes) == 1 and all(map(took_regions, feeds))


def part_read_again(feeds: Sequence[Feed]) -> float:
    """The part of their bytes that feeds read for each tile, however small it is.

    That is all that a step needs, even for a label, and rows that are cropped after reading.
    """
    if any(feed.values.traits.computes for feed in feeds):
        return 1.0
    pixel = tuple(range(min(size, 1)) for size in feeds[0].values.field.shape)
    with sharing_regions():
        cropped = [feed.narrow(pixel) for feed in feeds]
    least, total = (
        int(train_bytes([c for feed in each for c in feed.columns], len(feeds[0].ids)).sum())
        for each in (cropped, feeds)
    )
    return min(least / max(total, 1), 1.0)


def even_bounds(weights: Array, parts: int, allowed: Array | None = None) -> Array:
    """The ends of up to `parts` runs of about equal weight, which begin only where `allowed`."""
    if not len(weights):
        return np.zeros(1, np.int64)
    before = np.cumsum(weights, dtype=np.float64) - weights
    candidates = np.arange(len(weights))
    if allowed is not None:
        candidates = np.union1d(allowed.nonzero()[0], [0])
    targets = np.arange(1, parts) * (float(weights.sum()) / parts)
    at = before[candidates].searchsorted(targets * (1 - 1e-12))
    return np.unique(np.concatenate([[0], candidates[at[at < len(candidates)]], [len(weights)]]))


def good_cuts(columns: Sequence[Column], trains: int) -> Array | None:
    """Where shares split no stored chunk, unless that would leave too few of them."""
    for column in sorted(columns, key=lambda column: -column.field.nbytes)[:1]:
        cuts = column.cuts()
        if cuts is not None and len(cuts) == trains and cuts.sum() >= 4:
            return cuts
    return None


def tiles(shape: tuple[int, ...], count: int) -> tuple[Region | None, ...]:
    """At least `count` regions, or one for each pixel, cut along the outer axes first."""
    if count <= 1 or math.prod(shape) <= 1:
        return (None,)
    axes = []
    for size in shape:
        parts = min(size, count)
        count = -(-count // parts)
        ends = [part * size // parts for part in range(parts + 1)]
        axes.append([range(start, stop) for start, stop in itertools.pairwise(ends)])
    return tuple(itertools.product(*axes))
