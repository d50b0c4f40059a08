"""Which reducers shared a pass in version 1, and how each pass was cut into ranges."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ...functors.runtime.arrays import Array
from ...planning.groups import Census
from ...planning.labels import Labeller
from .sizes import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    OldLane,
    OldPass,
    even_bounds,
    good_cuts,
    part_read_again,
    tileable,
    took_regions,
    train_bytes,
)

# A state above this is not copied for each share, if shares can own its groups instead.
LARGE_STATE = 8 << 20
LARGE_COUPLED_STATE = 256 << 20
LARGE_KEPT = 32 << 20
_LARGEST_MERGED = 4 << 30

# A share reads at least this much, and this many times the state that it sends back.
SHARE_BYTES = 48 << 20
_READ_PER_STATE = 64
_SMALL_STATE = 2 << 20
_MOST_SHARES = 1024
_LARGEST_SHARE = 4 << 30
# Rows above this are tiled where that is free, so that a tile's state stays in the cache.
TILE_BYTES = 256 << 10
_TILES_FOR_RANGES = 4
# Write makes a file for each share, and h5py holds all of them open to read the whole.
_MOST_PARTS = 512


@dataclasses.dataclass
class _Draft:
    """The reducers of a pass. With `code` its shares are groups; with `whole`, all trains."""

    members: list[int]
    code: Array | None = None
    whole: bool = False
    by: str = "train"


def make_passes(censuses: Sequence[Census], labeller: Labeller) -> list[OldPass]:
    drafts: list[_Draft] = []
    rest = []
    for number, census in enumerate(censuses):
        if not _wants_owner(census):
            rest.append(number)
            continue
        code = census.code if census.groups > 1 else None
        for draft in drafts:
            if _same(draft.code, code) and _suits(census, draft, censuses):
                draft.members.append(number)
                break
        else:
            by = " and ".join(
                each.name for each in census.feed.labels if not each.column.traits.computes
            )
            drafts.append(_Draft([number], code, code is None, "region" if code is None else by))
    general = _Draft([])
    for number in rest:
        homes = [draft for draft in drafts if _suits(censuses[number], draft, censuses)]
        (homes[0] if homes else general).members.append(number)
    if general.members:
        _follow_sweep(general, censuses, labeller)
        drafts.append(general)
    return [_cut(draft, censuses) for draft in drafts]


def _wants_owner(census: Census) -> bool:
    feed = census.feed
    if feed.reducer.per_row or feed.reducer.ordered:
        return False
    grouped = census.code is not None and census.groups > 1
    if census.kept_bytes > LARGE_KEPT:
        return grouped or (took_regions(feed) and feed.values.field.size > 1)
    return grouped and census.state_bytes > _large(census) and not _few_owners(census)


def _few_owners(census: Census) -> bool:
    """Whether groups such as on and off would give far fewer shares than trains, at a fair cost."""
    lead, owners = census.feed.values, census.groups
    if census.state_bytes > _LARGEST_MERGED or census.short_state_bytes > LARGE_COUPLED_STATE:
        return False
    if took_regions(census.feed) and part_read_again([census.feed]) < 0.5:
        if not lead.traits.compressed:
            return False  # Tiles give as many shares as are wanted.
        owners *= len(lead.field.modules or [0])
    total = int(train_bytes(census.feed.columns, len(census.rows)).sum())
    return _count_shares(census.short_state_bytes, total) > 4 * owners


def _large(census: Census) -> int:
    # Each share of a group would decode the other groups' rows as well.
    return LARGE_COUPLED_STATE if census.feed.values.traits.multi_row_chunks else LARGE_STATE


def _same(one: Array | None, other: Array | None) -> bool:
    return one is other or (one is not None and other is not None and np.array_equal(one, other))


def _suits(census: Census, draft: _Draft, censuses: Sequence[Census]) -> bool:
    """Whether a reducer does well to take its rows from another's pass."""
    feed, host = census.feed, censuses[draft.members[0]].feed
    if feed.reducer.ordered or not _same(feed.counts, host.counts):
        return False
    if not feed.values.reads().keys() & host.values.reads().keys():
        return False
    if draft.whole:
        return took_regions(feed) and feed.values.field.shape == host.values.field.shape
    return _same(census.code, draft.code) or not _wants_owner(census)


def _follow_sweep(draft: _Draft, censuses: Sequence[Census], labeller: Labeller) -> None:
    """Go group by group if a step asks for that, to keep its constants in the cache."""
    feeds = [censuses[number].feed for number in draft.members]
    counts = feeds[0].counts
    sweeps = [column.sweep for feed in feeds for column in feed.columns if column.sweep]
    if counts is None or not sweeps or sweeps[0].traits.computes or sweeps[0].field.size != 1:
        return
    if any(
        f.reducer.ordered or f.values.traits.multi_row_chunks or not _same(f.counts, counts)
        for f in feeds
    ):
        return
    if sum(censuses[number].state_bytes for number in draft.members) > LARGE_COUPLED_STATE:
        return
    levels, code = labeller.code(sweeps[0].narrow((0,) * len(sweeps[0].field.shape)), counts)
    if len(levels) >= 16:
        draft.code, draft.by = code, "cell"


def _stream(members: Sequence[int], censuses: Sequence[Census]) -> OldLane:
    feeds = [censuses[number].feed for number in members]
    columns = [column for feed in feeds for column in feed.columns]
    counts = feeds[0].counts if all(feed.counts is not None for feed in feeds) else None
    # What a step makes of a block has to fit in the cache beside it.
    made = {
        feed.values: censuses[number].rows * feed.values.field.nbytes
        for number, feed in zip(members, feeds, strict=True)
    }
    costs = train_bytes(columns, len(feeds[0].ids))
    costs = costs + sum(size for lead, size in made.items() if lead.traits.computes)
    costs = np.maximum.reduce([costs, *made.values()])
    rows = 1 if counts is None else max(int(counts.sum()), 1)
    block_rows = int(np.clip(round(BLOCK_BYTES * rows / max(int(costs.sum()), 1)), 1, BLOCK_ROWS))
    return OldLane(tuple(members), counts, costs, block_rows)


def _streams(members: list[int], censuses: Sequence[Census]) -> tuple[OldLane, ...]:
    """Reducers with the same rows go together, and all do if any needs whole trains."""
    groups: list[list[int]] = []
    whole = any(censuses[number].feed.counts is None for number in members)
    for number in members:
        counts = censuses[number].feed.counts
        same = [g for g in groups if whole or _same(counts, censuses[g[0]].feed.counts)]
        if same:
            same[0].append(number)
        else:
            groups.append([number])
    return tuple(_stream(group, censuses) for group in groups)


def _cut(draft: _Draft, censuses: Sequence[Census]) -> OldPass:
    members = sorted(draft.members)
    streams = _streams(members, censuses)
    costs = sum((stream.costs for stream in streams[1:]), streams[0].costs)
    if draft.whole:
        return OldPass(streams, frozenset(members), np.unique([0, len(costs)]), by=draft.by)
    owned = frozenset(
        number
        for number in members
        if draft.code is not None
        and _same(censuses[number].code, draft.code)
        and not censuses[number].feed.reducer.per_row
    )
    merged = [censuses[number] for number in members if number not in owned]
    sent = sum(c.short_state_bytes if draft.code is None else c.state_bytes for c in merged)
    shares = _count_shares(sent, int(costs.sum()))
    columns = [column for number in members for column in censuses[number].feed.columns]
    if draft.code is None and _wide([censuses[number] for number in members]):
        shares = max(shares // _TILES_FOR_RANGES, 1)
    if any(column.traits.opaque for column in columns):  # Its cost is unknown, and may be large.
        shares = max(shares, int(np.clip((64 << 20) // max(sent, 1), 8, 256)))
    if draft.code is None:
        if any(censuses[number].feed.reducer.ordered for number in members):
            shares = min(shares, _MOST_PARTS)
        weights = np.maximum(costs, 1) * np.any([censuses[n].rows for n in members], axis=0)
        return OldPass(streams, owned, even_bounds(weights, shares, good_cuts(columns, len(costs))))
    size = sum(censuses[n].state_bytes + censuses[n].kept_bytes for n in owned)
    if any(column.traits.multi_row_chunks for column in columns):
        shares = min(shares, 4)
    order = np.argsort(draft.code, kind="stable")
    if not owned:  # Then a group may be cut, and sixteen cells still fill a large node.
        bounds = np.unique(np.arange(shares + 1) * len(order) // shares)
        return OldPass(streams, owned, bounds, order, draft.by)
    shares = max(shares, min(-(-size // max(_large(censuses[members[0]]), 1)), _MOST_SHARES * 64))
    rows = np.bincount(draft.code.astype(np.int64) + 1)  # Rows without a label come first.
    bounds = np.unique(np.append(0, rows.cumsum())[even_bounds(rows, min(shares, len(rows)))])
    return OldPass(streams, owned, bounds, order, draft.by)


def _wide(censuses: Sequence[Census]) -> bool:
    """Whether tiles will be free, and so give shares without more states to merge."""
    feeds = [census.feed for census in censuses]
    return (
        tileable(feeds)
        and part_read_again(feeds) < 0.01
        and not any(feed.values.traits.compressed for feed in feeds)
        and feeds[0].values.field.nbytes >= _TILES_FOR_RANGES * TILE_BYTES
    )


def _count_shares(sent: int, total: int) -> int:
    """As many as merging allows, if each share sends back `sent` bytes of state."""
    sent = max(sent, 1)
    # A short run gets a few all the same, in a number that common worker counts divide.
    # With large states, the root balances the workers' time against the caller's merging.
    few = min(8, total // (2 * sent) if sent < _SMALL_STATE else math.isqrt(total // (4 * sent)))
    few = 1 << few.bit_length() >> 1
    many = min(total // SHARE_BYTES, max(_MOST_SHARES, total // _LARGEST_SHARE))
    return max(1, few, min(many, total // (_READ_PER_STATE * sent)))
