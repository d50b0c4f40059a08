"""Fitting passes into the memory: finer regions, how many shares run at once, or a refusal.

The budget changes only what cannot change a bit of the result.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from ..functors.cache.memory import cache_memory
from ..functors.columns.column import walk
from ..functors.columns.field import Region
from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import format_bytes
from ..functors.steps.apply import KernelCall
from ..functors.steps.held import held_for_trials, made_of_a_row, users_calls
from .blocks import keeps_order, laid_out
from .costs import is_wasteful
from .groups import Census
from .labels import Labeller
from .plan import Lane, Pass, Plan, Room, Share
from .tuning import Tuning
from .work import FREE, Work

# A worker holds its input, a step's output and one more copy.
_BUFFERS = 3
# For each row in hand: its train, place, group and weight, and the sorting and looking up of them.
_INDEX_BYTES = 96
# Up to this many workers, regions are cut until all can run, even if that means some reading again.
_FEW_AT_ONCE = 8
_MOST_MORE_READING = 1.5
_SATURATING_WORKERS = 16
_SMALLEST_REGION = 8 << 10
_SMALLEST_BLOCK = 128 << 10
_MOST_REGIONS = 1 << 16
_MOST_WAITING = 256 << 20
# The blocks of a cache have no fixed shape, and this holds a few of them.
_CACHE_BLOCKS = 64 << 20


@dataclasses.dataclass(frozen=True)
class Needs:
    """The bytes of a pass's largest share.

    Attributes
    ----------
    states, sent
        Held while it runs, and made at its end for the caller.
    buffers
        Blocks, gathered values, indexes, and the one chunk that is being decoded.
    decoded
        The chunks to keep. With less room they are decoded again, which is slow but right.
    """

    states: int
    sent: int
    buffers: int
    decoded: int

    @property
    def least(self) -> int:
        return self.states + self.sent + self.buffers

    @property
    def total(self) -> int:
        return self.least + self.decoded


@dataclasses.dataclass(frozen=True, eq=False)
class Budget:
    """The memory of one call, and what its reducers and labels hold in the caller.

    `taken` is what the call's other passes hold meanwhile.
    """

    memory: int
    censuses: Sequence[Census]
    labeller: Labeller
    tuning: Tuning
    drops: bool
    taken: int = 0

    def check_single_groups(self) -> None:
        """This comes before the outputs are sized, which takes three states of one group."""
        for census in self.censuses:
            feed = census.feed
            size = 3 * feed.group_bytes
            if not feed.reducer.pixelwise and size > self.memory:
                raise MemoryError(
                    f"{feed.name!r} needs {format_bytes(size)} for one group, and "
                    f"memory= allows {format_bytes(self.memory)}. Narrow the rows with roi(), or "
                    "raise memory=."
                )

    def with_finer_regions(self, passes: Sequence[Pass], workers: int) -> list[Pass]:
        """The passes, with regions so small that enough shares can run at once."""
        room = self.memory - self.in_caller(passes)
        return [part for each in passes for part in self._finer(each, room, workers)]

    def plan(self, passes: Sequence[Pass], workers: int, worker_memory: int | None = None) -> Plan:
        """The plan of these passes, for at most this many workers with so much memory each."""
        in_caller = self.in_caller(passes)
        room = self.memory - in_caller
        needs = [self._needs(each) for each in passes]
        least = max([1, *(each.least for each in needs)])
        if least > room:
            raise self._refusal(in_caller + least, f"memory= allows {format_bytes(self.memory)}")
        if worker_memory is not None and least > worker_memory:
            raise self._refusal(least, f"a worker's own limit is {format_bytes(worker_memory)}")
        share_bytes = min(max([1, *(each.total for each in needs)]), room, worker_memory or room)
        shares = tuple(
            Share(number, part, region_set)
            for number, each in enumerate(passes)
            for part in range(each.ranges)
            for region_set in range(each.region_sets)
        )
        workers = max(1, min(workers, room // share_bytes, len(shares)))
        # Outcomes that wait for a slow share may take a quarter of what is left.
        sent = max([1, *(each.sent for each in needs)])
        for_waiting = min((room - workers * share_bytes) // 4, _MOST_WAITING)
        waiting = min(for_waiting // sent, len(shares))
        peak = in_caller + workers * share_bytes + waiting * sent
        return Plan(
            passes=tuple(passes),
            shares=shares,
            bytes_to_read=self.bytes_to_read(passes),
            peak_memory=peak,
            memory=self.memory,
            workers=workers,
            _room=Room(
                window=workers + waiting,
                widest_window=max(workers + waiting, room // (2 * sent)),
                spare=self.memory - peak,
                share_bytes=share_bytes,
                decoded_bytes=tuple(max(share_bytes - each.least, 0) for each in needs),
            ),
            _trains=len(self.censuses[0].rows),
            _names=tuple(str(census.feed.name) for census in self.censuses),
        )

    def bytes_to_read(self, passes: Sequence[Pass]) -> int:
        return sum(round(self._work(each).read_bytes * each.times_read) for each in passes)

    @functools.cached_property
    def _caches(self) -> tuple[int, int]:
        """The bytes of the caches in memory, and those that each worker holds to fill a cache."""
        return cache_memory([column for each in self.censuses for column in each.feed.columns])

    def _work(self, within: Pass) -> Work:
        return Work.of(within, self.censuses, self.tuning, self.drops)

    def in_caller(self, passes: Sequence[Pass]) -> int:
        """The labels and the results, and the merged states with what it takes to finish them."""
        owned = {feed for each in passes for feed in each.owned}
        size = self.taken + self.labeller.held + self._caches[0]
        for number, census in enumerate(self.censuses):
            size += census.output_bytes
            if number not in owned:
                size += census.state_bytes + census.kept_bytes + census.finishing_bytes
        # The shares of a range's modules wait for the last of them.
        apart = [each for each in passes if each.modules_apart]
        size += max([0, *(each.region_sets * self._needs(each).sent for each in apart)])
        if size > self.memory:
            raise self._refusal(size, f"memory= allows {format_bytes(self.memory)}")
        return size

    def _needs(self, within: Pass) -> Needs:
        work = self._work(within)
        states = sent = 0.0
        for number, census in work.censuses.items():
            rows, groups = share_sizes(within, number, census)
            part = _largest_set(within, number, census)
            sizes = groups * census.feed.group_bytes + rows * census.row_bytes
            state = part * int(sizes.max(initial=0))
            states += state
            if number in within.owned:
                sent += part * int(groups.max(initial=0)) * census.group_output_bytes
            else:
                sent += state  # The caller gets a copy while the worker still has its own.
        if within.modules_apart:  # Each row's sums over the share's module go to the caller.
            share_rows = int(within.rows_in_ranges(work.rows).max(initial=0))
            gathered = work.only(within.gathered).columns
            sums = share_rows * sum(column.field.nbytes for column in gathered)
            states, sent = states + sums, sent + sums
        buffers = max(_buffers(lane, within, work) for lane in within.lanes)
        # A chunk is held compressed, inflated and unshuffled.
        decoding = 0 if work.chunks.of_cache else 3 * work.chunks.largest
        decoded = within.decoded_bytes
        if not decoded and any(column.traits.multi_row_chunks for column in work.columns):
            decoded = min(work.read_bytes, _CACHE_BLOCKS)
        return Needs(
            math.ceil(states), math.ceil(sent), buffers + decoding + self._caches[1], decoded
        )

    def _finer(self, within: Pass, room: int, workers: int) -> list[Pass]:
        work = self._work(within)
        if work.cuttable:
            return [self._cut_finer(within, work, room, workers)]
        needs = self._needs(within)
        at_once = room // max(needs.least, 1)
        # A further pass takes up to twice the time, so it must let many more workers run.
        is_crowded = 4 * at_once <= min(workers, within.shares) and needs.states > needs.buffers
        if at_once and not is_crowded:
            return [within]
        # Too large for whole rows, so the largest reducer gets a further pass that can be cut.
        large = max(work.censuses, key=lambda n: _held(self.censuses[n]))
        if large not in within.owned or not work.only([large]).cuttable:
            return [within]
        alone = dataclasses.replace(within, owned=frozenset([large]))
        rest = _without(within, large)
        return [
            *self._finer(laid_out(work.only([large]), alone, 1), room, workers),
            *self._finer(rest, room, workers),
        ]

    def _cut_finer(self, within: Pass, work: Work, room: int, workers: int) -> Pass:
        most = min(work.frame.size, _MOST_REGIONS)
        while within.region_sets < most:
            needs = self._needs(within)
            at_once = room // max(needs.total, 1)
            if at_once >= min(within.shares, self.tuning.reference_workers):
                break
            # Regions would have to be tiny before they shrank a block, which has more rows instead.
            is_crowded = at_once < min(workers, within.shares)
            if is_crowded and work.tuning.block_bytes > _SMALLEST_BLOCK:
                halved = _with_half_the_block(work)
                leaner = laid_out(halved, within, within.region_sets)
                if self._needs(leaner).total < 0.75 * needs.total and keeps_order(work, leaner):
                    work, within = halved, leaner
                    continue
            finer = laid_out(work, within, min(2 * within.region_sets, most))
            if finer.region_sets == within.region_sets or not keeps_order(work, finer):
                break
            # Small regions are slow, so they must gain workers, or save much memory.
            region_bytes = work.frame.nbytes // finer.region_sets
            holds_little = needs.states + needs.sent <= self.tuning.large_kept
            if region_bytes < self.tuning.piece_bytes and holds_little and not is_crowded:
                break
            more_reading = finer.times_read / within.times_read
            is_dear = region_bytes < _SMALLEST_REGION or more_reading > FREE
            # Finer regions shrink the states, and perhaps the chunks, but hardly the buffers.
            finer_needs = self._needs(finer)
            shrinks = finer_needs.total < 0.9 * needs.total
            if not shrinks and finer_needs.buffers > room:  # No regions will fit.
                break
            if at_once and (not shrinks or (is_dear and at_once >= min(workers, _FEW_AT_ONCE))):
                break
            # So many workers read as fast as a store delivers, and more would only fetch in vain.
            if at_once >= _SATURATING_WORKERS and is_wasteful(finer, work):
                break
            # Twice the workers gain nothing if they have twice the work.
            if at_once and more_reading > _MOST_MORE_READING:
                break
            # A share that fits with fewer decoded chunks gains nothing from reading them again.
            if needs.least <= room and more_reading > FREE and not shrinks:
                break
            if at_once and is_dear and not within.owned:
                break
            within = finer
        return within

    def _refusal(self, needed: int, limit: str) -> MemoryError:
        census = max(self.censuses, key=lambda each: each.output_bytes + _held(each))
        feed = census.feed
        remedy = "Narrow the rows with roi()"
        chunk = Work(dict(enumerate(self.censuses)), self.tuning).chunks.largest
        if self._caches[0] > needed / 2:
            cause = f"reads a cache of {format_bytes(self._caches[0])} in memory"
            remedy = "Give .cache() a path"
        elif self.labeller.held > max(census.output_bytes + _held(census), 3 * chunk):
            cause, remedy = (
                f"has {format_bytes(self.labeller.held)} of labels",
                "Select fewer trains",
            )
        elif 3 * chunk > census.output_bytes + _held(census):
            cause, remedy = f"decodes chunks of {format_bytes(chunk)}", "Store smaller chunks"
        elif census.kept_bytes > max(census.state_bytes, census.output_bytes / 2):
            cause = f"keeps {int(census.rows.sum()):,} rows of {format_bytes(feed.row_bytes)}"
            remedy = (
                "Stream them to disk with tm.Write, narrow them with roi(), select fewer trains"
            )
        else:
            groups = census.output_groups
            size = max(feed.group_bytes, census.group_output_bytes)
            cause = f"has {groups:,} {'group' if groups == 1 else 'groups'} of {format_bytes(size)}"
            unbinned = [each.column.field for each in feed.labels if each.levels is None]
            if any(field.dtype.kind == "f" for field in unbinned):
                remedy = (
                    "Each distinct float is a group, so for a noisy value use by=tm.Steps(...) or "
                    "by=tm.Bins(...). Otherwise narrow the rows with roi()"
                )
        return MemoryError(
            f"This reduction needs {format_bytes(needed)}, and {limit}. "
            f"{feed.name!r} {cause}. {remedy}, or raise the limit."
        )


def share_sizes(within: Pass, number: int, census: Census) -> tuple[Array, Array]:
    """For each range of a pass, a reducer's rows, and the most groups that they can be in."""
    rows = within.rows_in_ranges(census.rows)
    if number in within.owned and within.group_bounds is not None:
        met = np.diff(np.maximum(within.group_bounds, 0))
    else:
        met = census.groups_within(within.train_bounds).repeat(within.group_runs)
    return rows, np.minimum(np.maximum(rows, 1), met)


def _with_half_the_block(work: Work) -> Work:
    tuning = dataclasses.replace(work.tuning, block_bytes=work.tuning.block_bytes // 2)
    return dataclasses.replace(work, tuning=tuning)


def _held(census: Census) -> int:
    return census.state_bytes + census.kept_bytes


def _largest_set(within: Pass, number: int, census: Census) -> float:
    """The largest part of a reducer's rows that one share has."""
    if within.regions_for(number) == (None,):
        return 1.0
    sizes = [
        sum(_pixels(within.regions[region]) for region in within.regions_in(region_set))
        for region_set in range(within.region_sets)
    ]
    return max(sizes) / census.feed.values.field.size


def _pixels(region: Region | None) -> int:
    return math.prod(len(axis) for axis in region or () if isinstance(axis, range))


def _buffers(lane: Lane, within: Pass, work: Work) -> int:
    """The bytes that a worker holds to go through a lane, besides the states."""
    part = min(within.times_read / len(within.regions), 1.0)
    if lane.modules:
        part = 1 / lane.modules
    rows = work.only(lane.feeds).rows
    total_rows = max(int(rows.sum()), 1)
    least_rows = 1 if lane.counts is None else np.maximum(lane.counts, 1)
    least = int((lane.costs // least_rows).max(initial=0))
    block = min(max(least, lane.block_bytes), int(lane.costs.sum()))
    of_all = block / max(int(lane.costs.sum()), 1)
    block_rows = math.ceil(total_rows * of_all)
    own_code = _for_users_code(work.only(lane.feeds), block_rows, block / max(least, 1), part)
    share_rows = int(within.rows_in_ranges(rows).max(initial=0))
    in_hand = min(block_rows * lane.window_blocks, share_rows)
    gathered = sum(column.field.nbytes for column in work.only(lane.gathered).columns)
    return math.ceil(_BUFFERS * block * part + own_code) + in_hand * (_INDEX_BYTES + 4 * gathered)


def _for_users_code(work: Work, rows: int, trains: float, part: float) -> float:
    """What users' functions add to a block of so many `rows` or `trains`, and `part` of a frame."""
    calls = users_calls(work.columns)
    # A block has room for the largest output. Built-in steps work in that place, and others do not.
    further = sum(sorted(map(made_of_a_row, calls))[:-1])
    kernels = [column for column in walk(work.columns) if isinstance(column, KernelCall)]
    results = sum(kernel.result_bytes for kernel in kernels)
    return (rows * further + held_for_trials(calls)) * part + int(trains) * results


def _without(within: Pass, feed: int) -> Pass:
    """The same shares and blocks, for one reducer less."""
    lanes = [
        dataclasses.replace(
            lane,
            feeds=tuple(number for number in lane.feeds if number != feed),
            gathered=tuple(number for number in lane.gathered if number != feed),
        )
        for lane in within.lanes
    ]
    kept = tuple(lane for lane in lanes if lane.feeds)
    return dataclasses.replace(within, lanes=kept, owned=within.owned - {feed})
