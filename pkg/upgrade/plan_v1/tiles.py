"""How version 1 cut rows into tiles for a budget of memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ...functors.runtime.arrays import Array
from ...planning.groups import Census
from .passes import SHARE_BYTES, TILE_BYTES
from .sizes import BLOCK_BYTES, OldPass, part_read_again, tileable, tiles, took_regions

# A worker holds its input, a step's output and one more copy.
_BUFFERS = 3
# Tiles are sized so that this many shares could run at once, or more if tiles cost nothing.
_AT_ONCE = 8
_ENOUGH_SHARES = 512
_TILE_STATE = 32 << 20
_SMALLEST_PIECE = 128 << 10  # Below this, the calls to the system begin to show.
_MOST_TILES = 1 << 16
# Tiles that the memory does not call for may add this much to the bytes read.
_MOST_AGAIN = 0.25


@dataclasses.dataclass(frozen=True)
class _Needs:
    """The bytes of a pass's largest share, untiled: held while it runs, sent back, and read."""

    held: int
    sent: int
    buffers: int


def tiled(passes: Sequence[OldPass], censuses: Sequence[Census], memory: int) -> list[OldPass]:
    owned = {feed for each_pass in passes for feed in each_pass.owned}
    fixed = sum(census.output_bytes for census in censuses)
    for number, census in enumerate(censuses):
        if number not in owned:
            fixed += census.state_bytes + census.kept_bytes
    room = max(memory - fixed, 1)
    return [part for each_pass in passes for part in _tile(each_pass, censuses, room)]


def _needs(each_pass: OldPass, censuses: Sequence[Census]) -> _Needs:
    held = sent = 0
    for number in each_pass.feeds:
        census = censuses[number]
        rows, groups = share_sizes(each_pass, number, census)
        size = int((groups * census.feed.group_bytes + rows * census.row_bytes).max(initial=0))
        held += size
        if number in each_pass.owned:
            sent += int(groups.max(initial=0)) * sum(part.nbytes for part in census.blank.values())
        else:
            sent += size
    largest = 0
    for stream in each_pass.streams:
        per_train = np.maximum(1 if stream.counts is None else stream.counts, 1)
        unit = int((stream.costs // per_train).max(initial=0))
        largest = max(largest, unit, min(BLOCK_BYTES, int(stream.costs.sum())))
    return _Needs(held, sent, _BUFFERS * largest)


def share_sizes(each_pass: OldPass, number: int, census: Census) -> tuple[Array, Array]:
    """For each range of a pass, a reducer's rows, and the most groups that they can be in."""
    if each_pass.order is None:
        rows = np.diff(np.append(0, census.rows.cumsum())[each_pass.bounds])
        met = census.groups_within(each_pass.bounds)
    else:
        rows = np.diff(each_pass.bounds)
        met = np.full(len(rows), census.groups)
    groups = np.minimum(np.maximum(rows, 1), met)
    if number in each_pass.owned and each_pass.order is not None and census.code is not None:
        first, last = (
            census.code[each_pass.order[at]].astype(np.int64)
            for at in (each_pass.bounds[:-1], each_pass.bounds[1:] - 1)
        )
        groups = last - np.maximum(first, 0) + 1
    return rows, groups


def _tile(each_pass: OldPass, censuses: Sequence[Census], room: int) -> list[OldPass]:
    needs = _needs(each_pass, censuses)
    size, feeds = needs.held + needs.sent, each_pass.feeds
    if not tileable([censuses[number].feed for number in feeds]):
        if size + needs.buffers <= room:
            return [each_pass]
        # Too large for whole rows, so the largest reducer gets a further pass that can be tiled.
        large = max(feeds, key=lambda n: censuses[n].state_bytes + censuses[n].kept_bytes)
        if large not in each_pass.owned or not took_regions(censuses[large].feed):
            return [each_pass]
        parts = [_only(each_pass, [large]), _only(each_pass, [n for n in feeds if n != large])]
        return [part for each in parts for part in _tile(each, censuses, room)]
    leads = [censuses[number].feed.values for number in feeds]
    field, ranges = leads[0].field, len(each_pass.bounds) - 1
    again = part_read_again([censuses[number].feed for number in feeds])
    count = 1
    if each_pass.owned:
        count = math.ceil(size / max((room - needs.buffers) / _AT_ONCE, room / (4 * _AT_ONCE), 1))
        count = max(count, math.ceil(4 / max(ranges, 1)))
    if again < _MOST_AGAIN:
        # Modules are stored apart, and so are the pieces of rows that are not compressed.
        free = len(field.modules or [0])
        if not any(lead.traits.compressed for lead in leads):
            free = max(free, field.nbytes // (_SMALLEST_PIECE if each_pass.owned else TILE_BYTES))
        free = min(free, int(_MOST_AGAIN / max(again, 1e-9)))
        total = sum(int(stream.costs.sum()) for stream in each_pass.streams)
        wanted = min(_ENOUGH_SHARES, total // SHARE_BYTES) // max(ranges, 1)
        wanted = max(
            wanted, min(field.nbytes // TILE_BYTES, total // BLOCK_BYTES // max(ranges, 1))
        )
        count = max(count, min(free, max(wanted, math.ceil(size / _TILE_STATE))))
    regions = tiles(field.shape, min(count, _MOST_TILES))
    return [dataclasses.replace(each_pass, tiles=regions, again=again)]


def _only(each_pass: OldPass, feeds: Sequence[int]) -> OldPass:
    """The same shares and blocks, for fewer reducers."""
    streams = (
        dataclasses.replace(stream, feeds=tuple(n for n in stream.feeds if n in feeds))
        for stream in each_pass.streams
    )
    kept = tuple(stream for stream in streams if stream.feeds)
    return dataclasses.replace(each_pass, streams=kept, owned=each_pass.owned & set(feeds))
