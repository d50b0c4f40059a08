"""Fitting passes into the memory: tiles, how many shares run at once, or a refusal."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ..functors.columns.bundle import BLOCK_BYTES, train_bytes
from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import format_bytes
from .cuts import tiles
from .groups import Census
from .inputs import part_read_again, tileable
from .plan import Pass, Plan, Share
from .strategies import SHARE_BYTES, TILE_BYTES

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


def fit(
    passes: Sequence[Pass],
    censuses: Sequence[Census],
    memory: int,
    workers: int,
    tiling: int | None,
) -> Plan:
    """The plan within `memory`. Its tiles are sized for `tiling` bytes, by default the same."""
    for census in censuses:  # Before the outputs are sized, which takes a state of one group.
        if not census.feed.reducer.pixelwise and census.feed.group_bytes > memory:
            raise MemoryError(
                f"{census.feed.name!r} needs {format_bytes(census.feed.group_bytes)} for one "
                f"group, and memory= allows {format_bytes(memory)}. Narrow the rows with roi(), "
                "or raise memory=."
            )
    owned = {feed for sweep in passes for feed in sweep.owned}
    fixed = sum(census.output_bytes for census in censuses)
    fixed += sum(
        census.state_bytes + census.kept_bytes
        for number, census in enumerate(censuses)
        if number not in owned
    )
    if fixed > memory:
        raise _refusal(censuses, fixed, memory)
    room = max((tiling or memory) - fixed, 1)
    tiled = [part for sweep in passes for part in _tile(sweep, censuses, room)]
    each = sent = 1
    for sweep in tiled:
        needs, part = _needs(sweep, censuses), _largest_tile(sweep, censuses)
        buffers = max(
            math.ceil(needs.buffers * max(part, sweep.again)),
            min(needs.buffers, _BUFFERS * BLOCK_BYTES),
        )
        each = max(each, math.ceil((needs.held + needs.sent) * part) + buffers)
        sent = max(sent, math.ceil(needs.sent * part))
    if fixed + each > memory:
        raise _refusal(censuses, fixed + each, memory)
    shares = tuple(
        Share(number, part, tile)
        for number, sweep in enumerate(tiled)
        for part in range(len(sweep.bounds) - 1)
        for tile in range(len(sweep.tiles))
    )
    workers = max(1, min(workers, (memory - fixed) // each, len(shares)))
    # Outcomes that wait for a slow share may take a quarter of what is left, up to 256 MB.
    waiting = min(min((memory - fixed - workers * each) // 4, 256 << 20) // sent, len(shares))
    peak = fixed + workers * each + waiting * sent
    return Plan(
        tuple(tiled),
        shares,
        sum(_bytes_read(sweep, censuses) for sweep in tiled),
        peak,
        memory,
        workers,
        _window=workers + waiting,
        _widest=max(workers + waiting, (memory - fixed) // (2 * sent)),
        _spare=memory - peak,
        _trains=len(censuses[0].rows),
        _names=tuple(str(census.feed.name) for census in censuses),
    )


def _needs(sweep: Pass, censuses: Sequence[Census]) -> _Needs:
    held = sent = 0
    for number in sweep.feeds:
        census = censuses[number]
        rows, groups = share_sizes(sweep, number, census)
        size = int((groups * census.feed.group_bytes + rows * census.row_bytes).max(initial=0))
        held += size
        if number in sweep.owned:
            sent += int(groups.max(initial=0)) * sum(part.nbytes for part in census.blank.values())
        else:
            sent += size
    largest = 0
    for stream in sweep.streams:
        per_train = np.maximum(1 if stream.counts is None else stream.counts, 1)
        unit = int((stream.costs // per_train).max(initial=0))
        largest = max(largest, unit, min(BLOCK_BYTES, int(stream.costs.sum())))
    return _Needs(held, sent, _BUFFERS * largest)


def share_sizes(sweep: Pass, number: int, census: Census) -> tuple[Array, Array]:
    """For each range of a pass, a reducer's rows, and the most groups that they can be in."""
    if sweep.order is None:
        rows = np.diff(np.append(0, census.rows.cumsum())[sweep.bounds])
        met = census.groups_within(sweep.bounds)
    else:
        rows = np.diff(sweep.bounds)
        met = np.full(len(rows), census.groups)
    groups = np.minimum(np.maximum(rows, 1), met)
    if number in sweep.owned and sweep.order is not None and census.code is not None:
        first, last = (
            census.code[sweep.order[at]] for at in (sweep.bounds[:-1], sweep.bounds[1:] - 1)
        )
        groups = last - np.maximum(first, 0) + 1
    return rows, groups


def _tile(sweep: Pass, censuses: Sequence[Census], room: int) -> list[Pass]:
    needs = _needs(sweep, censuses)
    size, feeds = needs.held + needs.sent, sweep.feeds
    if not tileable([censuses[number].feed for number in feeds]):
        if size + needs.buffers <= room:
            return [sweep]
        # Too large for whole rows, so the largest reducer gets a further pass that can be tiled.
        large = max(feeds, key=lambda n: censuses[n].state_bytes + censuses[n].kept_bytes)
        if large not in sweep.owned or not censuses[large].feed.reducer.pixelwise:
            return [sweep]
        parts = [_only(sweep, [large]), _only(sweep, [n for n in feeds if n != large])]
        return [part for each in parts for part in _tile(each, censuses, room)]
    leads = [censuses[number].feed.lead for number in feeds]
    field, ranges = leads[0].field, len(sweep.bounds) - 1
    again = part_read_again([censuses[number].feed for number in feeds])
    count = 1
    if sweep.owned:
        count = math.ceil(size / max((room - needs.buffers) / _AT_ONCE, room / (4 * _AT_ONCE), 1))
        count = max(count, math.ceil(4 / max(ranges, 1)))
    if again < _MOST_AGAIN:
        # Modules are stored apart, and so are the pieces of rows that are not compressed.
        free = len(field.modules or [0])
        if not any(lead.traits.compressed for lead in leads):
            free = max(free, field.nbytes // (_SMALLEST_PIECE if sweep.owned else TILE_BYTES))
        free = min(free, int(_MOST_AGAIN / max(again, 1e-9)))
        total = sum(int(stream.costs.sum()) for stream in sweep.streams)
        wanted = min(_ENOUGH_SHARES, total // SHARE_BYTES) // max(ranges, 1)
        wanted = max(
            wanted, min(field.nbytes // TILE_BYTES, total // BLOCK_BYTES // max(ranges, 1))
        )
        count = max(count, min(free, max(wanted, math.ceil(size / _TILE_STATE))))
    regions = tiles(field.shape, min(count, _MOST_TILES))
    return [dataclasses.replace(sweep, tiles=regions, again=again)]


def _only(sweep: Pass, feeds: Sequence[int]) -> Pass:
    """The same shares and blocks, for fewer reducers."""
    streams = (
        dataclasses.replace(stream, feeds=tuple(n for n in stream.feeds if n in feeds))
        for stream in sweep.streams
    )
    kept = tuple(stream for stream in streams if stream.feeds)
    return dataclasses.replace(sweep, streams=kept, owned=sweep.owned & set(feeds))


def _largest_tile(sweep: Pass, censuses: Sequence[Census]) -> float:
    sizes = [math.prod(map(np.size, tile)) for tile in sweep.tiles if tile is not None]
    return max(sizes) / censuses[sweep.feeds[0]].feed.lead.field.size if sizes else 1.0


def _bytes_read(sweep: Pass, censuses: Sequence[Census]) -> int:
    total = 0
    for stream in sweep.streams:
        feeds = [censuses[number].feed for number in stream.feeds]
        columns = [column for feed in feeds for column in feed.columns]
        total += int(train_bytes(columns, len(stream.costs)).sum())
    times = 1 + (len(sweep.tiles) - 1) * sweep.again
    lead = censuses[sweep.feeds[0]].feed.lead
    if lead.traits.compressed:  # Each tile decodes the whole of the modules that it touches.
        times = max(times, len(sweep.tiles) / len(lead.field.modules or [0]))
    return round(total * times)


def _refusal(censuses: Sequence[Census], needed: int, memory: int) -> MemoryError:
    census = max(censuses, key=lambda each: each.output_bytes + each.state_bytes + each.kept_bytes)
    feed = census.feed
    if census.kept_bytes > max(census.state_bytes, census.output_bytes / 2):
        cause = f"keeps {int(census.rows.sum()):,} rows of {format_bytes(feed.row_bytes)}"
        remedy = "Stream them to disk with tm.Write, narrow them with roi(), select fewer trains"
    else:
        groups = census.groups if census.levels is None else math.prod(map(len, census.levels))
        size = max(feed.group_bytes, census.output_bytes // max(groups, 1))
        cause = f"has {groups:,} group{'s' * (groups != 1)} of {format_bytes(size)}"
        remedy = "Narrow the rows with roi()"
        if any(each.column.field.dtype.kind == "f" and each.levels is None for each in feed.labels):
            remedy = (
                "Each distinct float is a group, so for a noisy value use by=tm.Steps(...) or "
                "by=tm.Bins(...). Otherwise narrow the rows with roi()"
            )
    return MemoryError(
        f"This reduction needs {format_bytes(needed)}, and memory= allows {format_bytes(memory)}. "
        f"{feed.name!r} {cause}. {remedy}, or raise memory=."
    )
