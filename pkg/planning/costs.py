"""The price of a proposed pass, in seconds on a fixed reference node."""

from __future__ import annotations

import dataclasses

from .cuts import rows_together
from .plan import Pass
from .strategies import keeps_many_rows
from .work import Work

# A step with constants for each group loads about this many tables of a frame's size.
_TABLES = 3
# The system reads this far around a request, even where the store has no blocks of its own.
_READ_AHEAD = 128 << 10


@dataclasses.dataclass(frozen=True)
class Price:
    """Seconds by cause, and two faults that weigh more than any of them.

    Attributes
    ----------
    too_large
        Whether the caller could not hold what the shares send.
    unfit_for_node
        Whether a large run has fewer shares than a node has workers, or fetches much in vain.
    """

    causes: dict[str, float]
    too_large: bool
    unfit_for_node: bool

    @property
    def seconds(self) -> float:
        return sum(self.causes.values())

    def dearest_beside(self, other: Price) -> str:
        """The cause for which this pays most beyond the other."""
        return max(self.causes, key=lambda cause: self.causes[cause] - other.causes[cause])


def price(proposal: Pass, work: Work) -> Price:
    tuning = work.tuning
    shares = max(proposal.shares, 1)
    read = work.read_bytes * proposal.times_read
    modules = max(1, *(lane.modules / proposal.region_sets for lane in proposal.lanes))
    workers = {
        "setting up": shares * modules * tuning.module_seconds,
        "reading": read / tuning.read_speed,
        "decoding": decoded_bytes(proposal, work) / tuning.decode_speed,
        "scattered reads": _fetched_in_vain(proposal, work) / tuning.fetch_speed,
        "cache misses": _refilled_bytes(proposal, work) / tuning.refill_speed,
    }
    merging = _merged_bytes(proposal, work) / tuning.merge_speed + shares * tuning.share_seconds
    busy = sum(workers.values())
    wall = busy / min(shares, tuning.reference_workers) + merging
    idle = tuning.idle_weight * (tuning.reference_workers * wall - busy)
    too_large = any(
        keeps_many_rows(census, tuning) or census.state_bytes > tuning.largest_merged
        for number, census in work.censuses.items()
        if number not in proposal.owned
    )
    causes = workers | {"merging": merging, "idle workers": idle}
    unfit = shares < work.least_shares or is_wasteful(proposal, work)
    return Price(causes, too_large, unfit)


def is_wasteful(proposal: Pass, work: Work) -> bool:
    """Whether a store would fetch more than 1.5 times the bytes that a large run's shares read."""
    return work.is_large_run and _fetched_in_vain(proposal, work) > work.read_bytes / 2


def decoded_bytes(proposal: Pass, work: Work) -> float:
    """Chunks that hold rows of several shares are decoded for each of them."""
    chunks = work.chunks
    if not chunks.largest:
        return 0
    rows, train_runs = max(int(work.rows.sum()), 1), len(proposal.train_bounds) - 1
    by_trains = min(max(chunks.rows * train_runs / rows, 1), max(train_runs, 1))
    by_groups = min(proposal.group_runs, chunks.rows)
    return work.read_bytes * proposal.times_read * by_trains * by_groups


def _fetched_in_vain(proposal: Pass, work: Work) -> float:
    """Each run of bytes that a share reads brings up to a block of others' bytes with it."""
    if work.chunks.rows > 1 or not work.from_files:
        return 0
    sets_in_module = proposal.region_sets / work.modules
    if sets_in_module > 1:
        run, others = work.stored_row_bytes / sets_in_module, sets_in_module - 1
    else:
        frames = int(work.rows.max(initial=1)) / proposal.group_runs
        together = 1 if proposal.code is None else rows_together(proposal.code)
        run, others = work.stored_row_bytes * max(frames, together), proposal.group_runs - 1
    block = work.tuning.store_block if work.is_large_run else _READ_AHEAD
    return work.read_bytes * min(block / run, others)


def _refilled_bytes(proposal: Pass, work: Work) -> float:
    """States and constants that come from memory again, whenever the rows change their group."""
    per_change = sum(
        census.feed.group_bytes
        for census in work.censuses.values()
        if census.groups > 1 and census.state_bytes > work.tuning.large_state
    )
    if work.sweep is not None:
        per_change += _TABLES * max(column.traits.largest_row for column in work.columns)
    changes = float(work.rows.sum())
    largest = max(census.feed.group_bytes for census in work.censuses.values())
    fits_cache = largest / len(proposal.regions) <= work.tuning.large_state
    if proposal.code is not None and (fits_cache or work.sweep is not None):
        trains = work.trains / (len(proposal.train_bounds) - 1)
        changes /= min(trains, proposal.window_trains)
    return changes * per_change


def _merged_bytes(proposal: Pass, work: Work) -> float:
    total = 0
    for number, census in work.censuses.items():
        if number not in proposal.owned:
            groups = int(census.groups_within(proposal.train_bounds).sum()) * proposal.group_runs
            total += groups * census.feed.group_bytes
            if not census.feed.reducer.per_row:  # Listed rows reach the caller in any plan.
                total += census.kept_bytes
    return total
