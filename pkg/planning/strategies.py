"""Three ways to cut a pass into shares. Each proposes some, or none if it has nothing to offer.

Which rows a share has, and in what order, follows from the data and the reducers alone. Neither
the workers nor the memory are known here, so they cannot change a bit of the result.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from ..functors.runtime.arrays import Array
from .blocks import in_need_of_order, keeps_order, laid_out, modules_apart, trains_to_gather
from .cuts import even_bounds, good_cuts, rows_together
from .groups import Census
from .labels import Labeller
from .plan import Pass
from .tuning import Tuning
from .work import FREE, Work, same

_SMALL_STATE = 2 << 20
# Write makes a file for each share.
_MOST_PARTS = 512
# With fewer labels than this, a step's constants for all of them stay in the cache anyway.
_FEW_LABELS = 16
# A median in fewer groups cuts modules to fill a node, as one without groups does.
_FEW_GROUPS = 16
# Below this, the calls to the system begin to show in a region's reads.
_SMALLEST_FREE_REGION = 128 << 10
# To give each worker of a node a share, a region may be this small, and a share may read as little
# as this many times the state that it sends back.
_SMALLEST_NODE_REGION = 512
_READ_PER_NODE_STATE = 32
_FEWEST_WINDOW_ROWS = 256


def by_train(work: Work, labeller: Labeller) -> list[Pass]:
    """Runs of trains. Each share sends back a state for every reducer, and the caller merges."""
    states = sum(census.short_state_bytes for census in work.censuses.values())
    bounds = _train_bounds(work, count_shares(states, work))
    draft = Pass(lanes=(), train_bounds=bounds, strategy="by_train")
    return [laid_out(work, draft, 1)]


def by_region(work: Work, labeller: Labeller) -> list[Pass]:
    """Modules or smaller regions, each through as many trains as possible. States are smaller."""
    if not work.cuttable:
        return _by_module(work)
    tuning, chunks = work.tuning, work.chunks
    keeps_much = any(keeps_many_rows(census, tuning) for census in work.censuses.values())
    counts = {work.modules}
    if chunks.rows > 1:
        counts.add(min(math.ceil(chunks.layer / tuning.decoded_bytes), chunks.across))
    if work.frame.nbytes >= 4 * tuning.piece_bytes:
        counts.add(min(work.frame.nbytes // tuning.piece_bytes, chunks.across))
    if keeps_much:
        if not work.is_large_run:  # Few workers would read the run again for each of these.
            counts = {count for count in counts if work.times_read(work.regions(count)) <= FREE}
        free = _free_regions(work, _SMALLEST_FREE_REGION)
        counts = {max(*counts, 4, free, _regions_for_node(work, 1))}
    states = sum(census.short_state_bytes for census in work.censuses.values())
    proposals = []
    for count in sorted(counts - {0, 1}):
        if not keeps_much and work.times_read(work.regions(count)) > FREE:
            continue
        shares = count_shares(states // count, work)
        ranges = tuning.ranges or max(round(shares / count), _least_runs(shares, count, work))
        # A range that ends within a chunk has to decode the rest of it in vain.
        ranges = min(ranges, int(work.rows.sum()) // chunks.rows)
        bounds = _train_bounds(work, 1 if keeps_much else max(ranges, 1))
        owned = frozenset(work.censuses if len(bounds) <= 2 else ())
        by = "region" if owned else "train"
        draft = Pass(lanes=(), owned=owned, train_bounds=bounds, strategy="by_region", by=by)
        proposals.append(laid_out(work, draft, count))
    return proposals


def _by_module(work: Work) -> list[Pass]:
    """Beside sums over modules, each module can still have shares of its own."""
    modules = modules_apart(work)
    if modules == 1 or any(keeps_many_rows(each, work.tuning) for each in work.censuses.values()):
        return []
    states = sum(census.short_state_bytes for census in work.censuses.values())
    shares = count_shares(states // modules, work)
    ranges = work.tuning.ranges or max(shares // modules, _least_runs(shares, modules, work))
    draft = Pass(lanes=(), train_bounds=_train_bounds(work, ranges), strategy="by_region")
    return [laid_out(work, draft, modules)]


def by_group(work: Work, labeller: Labeller) -> list[Pass]:
    """Runs of neighbouring groups, such as memory cells, whose constants and states stay cached.

    Where a reducer's state is large, shares own its groups, and nothing is merged.
    """
    return [each for each in _in_order_of_groups(work, labeller) if keeps_order(work, each)]


def _in_order_of_groups(work: Work, labeller: Labeller) -> list[Pass]:
    if work.counts is None or not work.counts.any():
        return []
    proposals = []
    large = [census for census in work.censuses.values() if could_own_groups(census, work.tuning)]
    if large and not work.ordered:
        sets = {_free_modules(work), _free_regions(work, work.tuning.piece_bytes)}
        if work.is_large_run:  # Few runs of groups are too few shares without the modules.
            sets.add(modules_apart(work))
        if keeps_many_rows(large[0], work.tuning) and large[0].groups < _FEW_GROUPS:
            assert large[0].code is not None
            runs = _most_group_runs(work, large[0].code, large[0].groups)
            sets = {max(count, _regions_for_node(work, runs)) for count in sets}
        proposals += [_owning_groups(work, large[0], count) for count in sorted(sets)]
    if work.chunks.rows > 1:  # Coming back to a chunk for each group would decode it again.
        return proposals
    if work.sweep is not None:
        levels, code = labeller.code(work.sweep, work.counts)
        if len(levels) >= _FEW_LABELS:
            proposals += _groups_in_turn(work, code, len(levels), "cell")
    elif large and work.least_frames_together > 1:
        # Few shares can own groups here, since each needs many neighbouring frames of a train.
        first = large[0]
        assert first.code is not None
        proposals += _groups_in_turn(work, first.code, first.groups, _label_names(first))
    return proposals


STRATEGIES: dict[str, Callable[[Work, Labeller], list[Pass]]] = {
    "by_train": by_train,
    "by_group": by_group,
    "by_region": by_region,
}


def keeps_many_rows(census: Census, tuning: Tuning) -> bool:
    """Whether it needs too many rows at once to send them to the caller, as a median may."""
    return not census.feed.reducer.per_row and census.kept_bytes > tuning.large_kept


def could_own_groups(census: Census, tuning: Tuning) -> bool:
    reducer = census.feed.reducer
    if reducer.per_row or reducer.ordered or census.code is None or census.groups < 2:
        return False
    return census.state_bytes > tuning.large_state or keeps_many_rows(census, tuning)


def _owning_groups(work: Work, owner: Census, sets: int) -> Pass:
    assert owner.code is not None
    tuning = work.tuning
    owned = {
        number: census
        for number, census in work.censuses.items()
        if same(census.code, owner.code) and not census.feed.reducer.per_row
    }
    merged = sum(census.state_bytes for n, census in work.censuses.items() if n not in owned)
    held = sum(census.state_bytes + census.kept_bytes for census in owned.values())
    shares = max(count_shares(merged // sets, work), math.ceil(held / tuning.large_state))
    runs = min(math.ceil(shares / sets), _most_group_runs(work, owner.code, owner.groups))
    if work.chunks.rows > 1:  # Each run of groups decodes the rows of all the others as well.
        runs = min(runs, max(4, math.ceil(held / sets / (32 * tuning.large_state))))
    runs = tuning.ranges or max(runs, 1)
    draft = Pass(
        lanes=(),
        owned=frozenset(owned),
        train_bounds=np.array([0, work.trains]),
        group_bounds=_group_bounds(owner.code, owner.groups, runs),
        code=owner.code,
        window_trains=_window_trains(owner.groups / runs, work),
        strategy="by_group",
        by=_label_names(owner),
    )
    return laid_out(work, draft, sets)


def _groups_in_turn(work: Work, code: Array, groups: int, by: str) -> list[Pass]:
    """Merged shares, each with enough trains to be worth loading a group's constants and state."""
    tuning, sets = work.tuning, max(_free_modules(work), modules_apart(work))
    whole_trains = bool(in_need_of_order(work, code))
    if whole_trains:  # Such reducers must be gathered, and gathered reducers see no regions.
        sets = 1
    states = sum(census.short_state_bytes for census in work.censuses.values())
    shares, trains = count_shares(states // sets, work), int(np.count_nonzero(work.rows))
    ranges = tuning.ranges or max(round(shares / sets), 1)
    most_runs = 1 if whole_trains else _most_group_runs(work, code, groups)
    runs = min(math.ceil(ranges / max(trains // tuning.window_trains, 1)), most_runs)
    window = _window_trains(groups / runs, work)
    if whole_trains:
        window = min(window, trains_to_gather(work))
    draft = Pass(
        lanes=(),
        train_bounds=np.array([0, work.trains]),
        group_bounds=_group_bounds(code, groups, runs),
        code=code,
        window_trains=window,
        strategy="by_group",
        by=by,
    )
    laid = laid_out(work, draft, sets)

    # Fewer runs of trains load the constants less often, but may leave workers idle.
    least = _least_runs(shares, sets * runs, work)
    fewest = max(least, trains // tuning.window_trains)
    counts = [min(max(round(ranges / runs), least), trains)]
    while tuning.ranges is None and counts[-1] // 2 >= fewest:
        counts.append(counts[-1] // 2)
    return [dataclasses.replace(laid, train_bounds=_train_bounds(work, count)) for count in counts]


def _most_group_runs(work: Work, code: Array, groups: int) -> int:
    """Each run must have enough neighbouring frames to use most of the blocks that it fetches."""
    return max(groups // math.ceil(work.least_frames_together / rows_together(code)), 1)


def _least_runs(shares: int, shares_in_run: int, work: Work) -> int:
    """The runs of trains with which rounding does not cost a node the shares that it needs."""
    needed = 1 if work.tuning.ranges else min(shares, work.least_shares)
    return math.ceil(needed / shares_in_run)


def _label_names(census: Census) -> str:
    """The stored labels that a reducer's code is made of."""
    return " and ".join(each.name for each in census.feed.labels if not each.column.traits.computes)


def _window_trains(groups_in_share: float, work: Work) -> int:
    if work.chunks.rows > 1:  # Going back to a train for each group would decode it again.
        return 1
    # Only a store that fetches whole blocks needs a window's trains to be done soon.
    trains = work.tuning.window_trains * (1 if work.is_large_run else 2)
    # A share of few groups takes more trains at once, so that a window is worth setting up.
    return max(trains, int(_FEWEST_WINDOW_ROWS / max(groups_in_share, 1)))


def _free_modules(work: Work) -> int:
    """The number of modules if each can be a share's region at no cost, and otherwise 1."""
    free = work.cuttable and work.times_read(work.regions(work.modules)) <= FREE
    return work.modules if free else 1


def _free_regions(work: Work, least_bytes: int) -> int:
    """The most regions of at least this size that cost no further reading."""
    if work.cuttable:
        most = work.frame.nbytes // least_bytes
        for count in (most, min(most, work.bands), work.modules):
            if count and work.times_read(work.regions(count)) <= FREE:
                return count
    return 1


def _regions_for_node(work: Work, runs: int) -> int:
    """The regions that give each worker of a node a share, if the rows are cut into these runs."""
    regions = math.ceil(work.least_shares / runs)
    return _free_regions(work, max(work.frame.nbytes // regions, _SMALLEST_NODE_REGION))


def _train_bounds(work: Work, ranges: int) -> Array:
    weights = np.maximum(work.train_bytes, 1) * (work.rows > 0)
    return even_bounds(weights, ranges, good_cuts(work.columns, work.trains))


def _group_bounds(code: Array, groups: int, runs: int) -> Array:
    """Runs of groups with about as many rows each. Rows without a label go with the first."""
    firsts = np.sort(code, kind="stable").searchsorted(np.arange(groups + 1, dtype=code.dtype))
    bounds = even_bounds(np.diff(firsts), min(runs, groups))
    bounds[0] = -1
    return bounds


def count_shares(state_bytes: int, work: Work) -> int:
    """As many shares as are worth their start and their merge, if each sends back this state."""
    tuning, read_bytes, state_bytes = work.tuning, work.read_bytes, max(state_bytes, 1)
    if tuning.ranges is not None:
        return tuning.ranges
    worth_starting = read_bytes // tuning.share_bytes
    worth_merging = read_bytes // (tuning.read_per_state * state_bytes)
    # With more shares than this, even a large node would wait for the caller's merging.
    balanced = math.isqrt(int(read_bytes * tuning.merge_speed / tuning.read_speed) // state_bytes)
    manageable = max(min(tuning.most_shares, balanced), read_bytes // tuning.largest_share)
    shares = max(min(worth_starting, worth_merging, manageable), _for_short_run(state_bytes, work))
    if work.opaque:  # The cost of a user's function is unknown, and may be large.
        shares = max(shares, min(max((64 << 20) // state_bytes, 8), 256))
    for_node = min(work.least_shares, work.spanned_bytes // (_READ_PER_NODE_STATE * state_bytes))
    shares = max(shares, for_node)
    return min(shares, _MOST_PARTS) if work.ordered else shares


def _for_short_run(state_bytes: int, work: Work) -> int:
    """1, 2, 4 or 8, which common numbers of workers divide."""
    if state_bytes < _SMALL_STATE:
        affordable = work.read_bytes // (2 * state_bytes)
    else:  # Reading takes 1/n of the time and merging n times as long, so a root balances them.
        affordable = math.isqrt(work.read_bytes // (4 * state_bytes))
    return next((count for count in (8, 4, 2) if count <= affordable), 1)
