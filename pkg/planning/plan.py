"""A plan: the passes and shares of a reduction, as plain data that a checkpoint can store."""

from __future__ import annotations

import dataclasses
import functools
import html
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..functors.columns.field import Region
from ..functors.errors import counted
from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import format_bytes

_LANES_KEY = "streams"  # In checkpoints.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Lane:
    """Reducers, by number, that take in the same blocks of rows.

    Attributes
    ----------
    counts
        The rows of each train, or None where only whole trains can be read.
    costs
        The bytes of each train, as read and as computed.
    block_rows, block_bytes
        How much is worked on at once: in single rows, and in the `costs` of whole trains.
    window_blocks
        How many blocks are looked up together. With 1, nothing is set up ahead.
    gathered
        The reducers of small values, such as a count for each frame, that take a window at once.
    modules
        How many modules take turns, if those values all come from steps that add up. Otherwise 0.
        In a pass with several sets of regions, each of the modules has a share of its own.
    wanted
        For each row, whether any reducer uses it. None if that is not known beforehand.
    """

    feeds: tuple[int, ...]
    counts: Array | None
    costs: Array
    block_rows: int
    block_bytes: int
    window_blocks: int = 1
    gathered: tuple[int, ...] = ()
    modules: int = 0
    wanted: Array | None = None

    @functools.cached_property
    def first_rows(self) -> Array:
        """The number of each train's first row among all rows, and at the end their total."""
        assert self.counts is not None
        return np.append(0, self.counts.cumsum())


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Pass:
    """One go over the data. Each range of its rows makes a share with each set of its regions.

    Attributes
    ----------
    owned
        The reducers whose groups lie within one share each, which then also finishes them.
    train_bounds, group_bounds
        The ends of the runs of trains and of groups. A range is a run of each.
    code
        Each row's group, or -1. With it, a share goes group by group through `window_trains`
        trains at a time, so that a group's constants and state stay in the cache.
    regions, region_bounds
        The regions of the rows, where None is the whole row, and the ends of the sets of them.
        A share takes the regions of its set in turn. Gathered reducers see no regions.
    times_read
        How often the regions together read the bytes of a row.
    decoded_bytes
        The decoded chunks that a share must keep, to decode each of them once.
    comes_after
        Whether it counts on a pass ahead, which works out the small computed values.
    strategy, by, reason
        Who proposed the pass, what it is cut by, and why it won.
    """

    lanes: tuple[Lane, ...]
    owned: frozenset[int] = frozenset()
    train_bounds: Array
    group_bounds: Array | None = None
    code: Array | None = None
    window_trains: int = 1
    regions: tuple[Region | None, ...] = (None,)
    region_bounds: tuple[int, ...] = (0, 1)
    times_read: float = 1.0
    decoded_bytes: int = 0
    comes_after: bool = False
    strategy: str = ""
    by: str = "train"
    reason: str = ""

    @property
    def feeds(self) -> list[int]:
        return [feed for lane in self.lanes for feed in lane.feeds]

    @property
    def gathered(self) -> list[int]:
        return [feed for lane in self.lanes for feed in lane.gathered]

    @property
    def group_runs(self) -> int:
        return 1 if self.group_bounds is None else len(self.group_bounds) - 1

    @property
    def ranges(self) -> int:
        return (len(self.train_bounds) - 1) * self.group_runs

    @property
    def region_sets(self) -> int:
        return len(self.region_bounds) - 1

    @property
    def shares(self) -> int:
        return self.ranges * self.region_sets

    @property
    def modules_apart(self) -> bool:
        """Whether shares have one module each, so that the caller adds up the sums over them."""
        return self.region_sets > 1 and self.lanes[0].modules > 0

    def trains_of(self, number: int) -> range:
        """The positions of a range's trains."""
        run = number // self.group_runs
        return range(int(self.train_bounds[run]), int(self.train_bounds[run + 1]))

    def groups_of(self, number: int) -> range:
        """The codes of a range's groups."""
        assert self.group_bounds is not None
        run = number % self.group_runs
        return range(int(self.group_bounds[run]), int(self.group_bounds[run + 1]))

    def regions_in(self, region_set: int) -> range:
        return range(self.region_bounds[region_set], self.region_bounds[region_set + 1])

    def regions_for(self, feed: int) -> tuple[Region | None, ...]:
        """The regions that a reducer has a state for."""
        return (None,) if feed in self.gathered else self.regions

    def rows_in_ranges(self, rows: Array) -> Array:
        """The rows of each range, given those of each train."""
        first_rows = np.append(0, rows.cumsum())[self.train_bounds]
        if self.code is None or self.group_bounds is None:
            return np.diff(first_rows)
        found = [np.empty(0, np.int64)]
        for start, stop in itertools.pairwise(first_rows):
            # Sorting copies the small codes, where counting would widen them to 64 bits.
            codes = np.sort(self.code[start:stop], kind="stable")
            found.append(np.diff(codes.searchsorted(self.group_bounds.astype(codes.dtype))))
        return np.concatenate(found)

    def to_plain(self) -> dict[str, Any]:
        """Lists, dicts, numbers, text and arrays alone. The keys are part of a file format."""
        regions = [
            None if region is None else [_plain_axis(axis) for axis in region]
            for region in self.regions
        ]
        plain = _fields(self) | {"owned": sorted(self.owned), "regions": regions}
        del plain["lanes"]
        plain[_LANES_KEY] = [_fields(lane) for lane in self.lanes]
        return plain

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Pass:
        regions = tuple(
            None if region is None else tuple(range(*axis) for axis in region)
            for region in plain["regions"]
        )
        fields: dict[str, Any] = {**plain, "owned": frozenset(plain["owned"]), "regions": regions}
        lanes = tuple(Lane(**lane) for lane in fields.pop(_LANES_KEY))
        return cls(lanes=lanes, **fields)


def _fields(value: Lane | Pass) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _plain_axis(axis: int | range) -> list[int]:
    assert isinstance(axis, range)
    return [axis.start, axis.stop]


class Share(NamedTuple):
    """Some rows × some neighbouring regions: a range and a set of regions of a pass, by number."""

    pass_number: int
    range: int
    region_set: int


@dataclasses.dataclass(frozen=True)
class Room:
    """How the memory that the plan leaves is used.

    Attributes
    ----------
    window, widest_window
        How many shares may be ahead of the next one to merge: on this node, and on a cluster.
    spare
        The bytes for states that grow during the work.
    share_bytes, decoded_bytes
        The most that a worker holds, and in each pass how much of that may be decoded chunks.
    """

    window: int
    widest_window: int
    spare: int
    share_bytes: int
    decoded_bytes: tuple[int, ...]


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
        The estimate for all that the call holds in all its processes, and the budget.
    workers
        How many shares run at once within the budget.
    """

    passes: tuple[Pass, ...]
    shares: tuple[Share, ...]
    bytes_to_read: int
    peak_memory: int
    memory: int
    workers: int
    _room: Room
    _trains: int
    _names: tuple[str, ...]
    _shares_ahead: int = 0

    @property
    def _splits_trains(self) -> bool:
        """Whether a train's rows go to more than one share."""
        first = self.passes[0]
        several_passes = len(self.passes) > 1 or first.comes_after
        return several_passes or first.region_sets > 1 or first.group_runs > 1

    def _share_sizes(self, rows: Sequence[Array]) -> Array:
        """Each share's part of the work, in trains. `rows` has each reducer's rows by train."""
        sizes = []
        for within in self.passes:
            ranges = np.diff(within.train_bounds)
            if within.code is not None:
                ranges = within.rows_in_ranges(rows[within.feeds[0]])
            parts = ranges / max(int(ranges.sum()), 1) / within.region_sets
            sizes.append(parts.repeat(within.region_sets))
        return np.concatenate(sizes) * len(rows[0]) / len(self.passes)

    def __repr__(self) -> str:
        lines = [
            f"Plan: {counted(self._trains, 'train')} in {counted(len(self.shares), 'share')} and "
            f"{counted(len(self.passes), 'pass', 'passes')}",
            f"  to read: {format_bytes(self.bytes_to_read)}",
            f"  peak memory: {format_bytes(self.peak_memory)} of {format_bytes(self.memory)}, "
            f"with {counted(self.workers, 'worker')}",
        ]
        if self._shares_ahead:
            ahead = counted(self._shares_ahead, "share")
            lines.append(f"  ahead of these: the computed where=, by= and weights=; {ahead}")
        for number, each in enumerate(self.passes, 1):
            names = ", ".join(self._names[feed] for feed in each.feeds)
            line = f"  pass {number}: {names}; {counted(each.ranges, 'share')} by {each.by}"
            if each.region_sets > 1:
                line += f" × {each.region_sets} regions"
            elif (modules := max(lane.modules for lane in each.lanes)) > 1:
                line += f", each through {modules} modules in turn"
            lines += [line, f"    why: {each.reason}"]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
