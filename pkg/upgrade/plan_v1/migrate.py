"""A plan of version 1, made again and turned into today's passes with the same blocks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...functors.fingerprint.entries import digest
from ...functors.runtime.arrays import Array
from ...planning.groups import Census
from ...planning.labels import Labeller
from ...planning.plan import Lane, Pass
from ..fingerprints import first_set, old_fingerprint
from . import sizes
from .passes import make_passes
from .tiles import tiled

_WINDOW_TRAINS = 64
_SPAN_BLOCKS = 16
_FEW_ROWS = 512


def passes_of_version_1(
    censuses: Sequence[Census], labeller: Labeller, memory: int, drops: bool
) -> tuple[list[Pass], str]:
    """The passes that were planned for `memory`, and the digest that their checkpoint holds."""
    passes = tiled(make_passes(censuses, labeller), censuses, memory)
    return [_migrated(each, censuses, drops) for each in passes], _digest(passes, censuses)


def _digest(passes: Sequence[sizes.OldPass], censuses: Sequence[Census]) -> str:
    cuts = [
        [each.bounds, each.order, each.tiles, each.owned]
        + [(stream.feeds, stream.counts, stream.block_rows) for stream in each.streams]
        for each in passes
    ]
    states = [(census.feed.name, dict(census.feed.slots)) for census in censuses]
    job = {"passes": cuts, "states": states, "ids": censuses[0].feed.ids}
    return digest(first_set(old_fingerprint(job)))


def _migrated(old: sizes.OldPass, censuses: Sequence[Census], drops: bool) -> Pass:
    train_bounds, group_bounds, code = old.bounds, None, None
    if old.order is not None:
        train_bounds = np.array([0, len(censuses[0].rows)])
        code, group_bounds = _as_groups(old, old.order, censuses)
    return Pass(
        lanes=tuple(_lane(lane, old, censuses, drops) for lane in old.streams),
        owned=old.owned,
        train_bounds=train_bounds,
        group_bounds=group_bounds,
        code=code,
        window_trains=_WINDOW_TRAINS,
        regions=old.tiles,
        region_bounds=tuple(range(len(old.tiles) + 1)),
        times_read=1 + (len(old.tiles) - 1) * old.again,
        by=old.by,
        reason="as the checkpoint was planned",
    )


def _as_groups(old: sizes.OldPass, order: Array, censuses: Sequence[Census]) -> tuple[Array, Array]:
    """A code for each row and runs of codes, which give the same shares in the same order."""
    if old.owned:
        census = censuses[min(old.owned)]
        assert census.code is not None
        firsts = census.code[order[old.bounds[:-1]]].astype(np.int64)
        return census.code, np.append(firsts, census.groups)
    # A share could end within a group, so each row counts as a group of its own.
    code = np.empty(len(order), np.int64)
    code[order] = np.arange(len(order))
    return code, old.bounds


def _lane(
    old: sizes.OldLane, within: sizes.OldPass, censuses: Sequence[Census], drops: bool
) -> Lane:
    """A reducer's bits may depend on its batches, so they are cut as they were."""
    feeds = {number: censuses[number].feed for number in old.feeds}
    part = 1.0
    if (tile := within.tiles[0]) is not None:
        pixels = int(np.prod([np.size(axis) for axis in tile]))
        part = max(pixels / censuses[old.feeds[0]].feed.values.field.size, within.again)
    block_rows = min(int(old.block_rows / part), sizes.BLOCK_ROWS)
    columns = [column for feed in feeds.values() for column in feed.columns]
    ordered = any(feed.reducer.ordered for feed in feeds.values())
    alone = ordered or drops or any(column.traits.opaque for column in columns)
    in_spans = old.counts is not None and not alone and block_rows <= _FEW_ROWS
    room = sizes.BLOCK_BYTES // (2 * _SPAN_BLOCKS * block_rows) // len(feeds)
    small = [n for n, feed in feeds.items() if sum(c.field.nbytes for c in feed.columns) <= room]
    return Lane(
        feeds=old.feeds,
        counts=old.counts,
        costs=old.costs,
        block_rows=block_rows,
        block_bytes=int(sizes.BLOCK_BYTES / part),
        window_blocks=_SPAN_BLOCKS if in_spans else 1,
        gathered=tuple(small) if in_spans and tile is None else (),
    )
