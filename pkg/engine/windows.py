"""The rows of a share in their order: windows that are looked up together, and their blocks."""

from __future__ import annotations

import collections
import contextlib
import itertools
import resource
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ..functors.columns.bundle import BLOCK_ROWS, cut, train_bytes
from ..functors.columns.column import Column, Selection
from ..functors.columns.program import blocks_of
from ..functors.errors import DataError
from ..functors.runtime.arrays import Array, expand
from ..functors.runtime.workspace import Scope
from ..planning.plan import Lane, Pass

# A user's function gets no more trains at once than this, since a fault reruns them all.
_OPAQUE_TRAINS = 256
_FEWEST_LISTED = 4096
_HINTED_BLOCKS = 8
_HINTED_BYTES = 128 << 20

# The positions of trains, and the rows in them or None for whole trains.
_Rows = tuple[Array, Array | None]


def hint(columns: Sequence[Column], rows: Selection) -> None:
    """Have the system start to fetch these rows."""
    with contextlib.suppress(DataError):  # It is left to the read, whose train may be skipped.
        for column in columns:
            column.advise(rows)


class DiskUse:
    """Tells whether the data is cold, from what the system has had to fetch for this process."""

    def __init__(self) -> None:
        self._blocks: int | None = None

    def has_grown(self) -> bool:
        before, self._blocks = self._blocks, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        return before is not None and self._blocks > before


class Windows:
    """The rows that one lane takes from one range of a pass."""

    def __init__(self, within: Pass, lane: Lane, range_number: int, opaque: bool) -> None:
        self._pass = within
        self._lane = lane
        self._range = range_number
        self._trains = within.trains_of(range_number)
        self._most_trains = _OPAQUE_TRAINS if opaque else BLOCK_ROWS

    @property
    def scattered(self) -> bool:
        """Whether the reads jump about in a file, which defeats the system's read-ahead."""
        within = self._pass
        in_pieces = len(within.regions) > 1 and not self._lane.modules
        return within.code is not None or self._lane.wanted is not None or in_pieces

    def each(
        self, skip: Collection[int], scope: Scope, hinted: Sequence[Column]
    ) -> Iterator[Selection]:
        """The windows, without the trains to skip. The `hinted` columns hear what comes next."""
        windows = self._windows(skip, scope)
        if not hinted or not self.scattered:
            yield from windows
            return
        at_once = max(_HINTED_BLOCKS // self._lane.window_blocks, 1)
        ready: collections.deque[Selection] = collections.deque()
        while coming := list(itertools.islice(windows, at_once)):
            hint(hinted, _joined(coming))
            while ready:
                yield ready.popleft()
            ready.extend(coming)
            coming.clear()  # A window holds what was read for it, so none is kept here.
        while ready:
            yield ready.popleft()

    def start(self, columns: Sequence[Column]) -> Selection:
        """The first rows, up to as many bytes of these columns as are worth a hint."""
        counts = self._lane.counts
        assert counts is not None
        index, row = next(self._listed(), (np.empty(0, np.int64), None))
        sizes = train_bytes(columns, len(counts))[index]
        if row is not None:
            sizes = sizes // counts[index]
        return Selection(index, row).subset(sizes.cumsum() <= _HINTED_BYTES)

    def _windows(self, skip: Collection[int], scope: Scope) -> Iterator[Selection]:
        for index, row in self._listed():
            rows = Selection(index, row, scope)
            if skip:
                rows = rows.subset(~np.isin(index, list(skip)))
            for window in self._cut(rows):
                yield rows.subset(window)

    def _cut(self, rows: Selection) -> list[slice]:
        """Runs of entries that are each one window long."""
        lane = self._lane
        if rows.row is None:
            window_bytes = lane.window_blocks * lane.block_bytes
            return cut(lane.costs[rows.index], window_bytes, self._most_trains)
        return blocks_of(len(rows), lane.window_blocks * lane.block_rows)

    def _listed(self) -> Iterator[_Rows]:
        counts, trains = self._lane.counts, self._trains
        if counts is None:
            yield np.arange(trains.start, trains.stop), None
        elif self._pass.code is None:
            yield from self._in_order(counts)
        else:
            windows = max(round(len(trains) / self._pass.window_trains), 1)
            ends = [part * len(trains) // windows for part in range(windows + 1)]
            for start, stop in itertools.pairwise(ends):
                yield self._by_group(trains[start:stop], self._pass.code)

    def _in_order(self, counts: Array) -> Iterator[_Rows]:
        """Whole trains if each fits in a block and is wanted whole, and else single rows."""
        lane, trains = self._lane, self._trains
        index = trains.start + counts[trains.start : trains.stop].nonzero()[0]
        exact_blocks = lane.window_blocks > 1
        fits = counts[index].max(initial=0) <= lane.block_rows
        if fits and lane.wanted is None and not exact_blocks:
            yield index, None
            return
        window_rows = lane.window_blocks * lane.block_rows
        listed = window_rows if exact_blocks else max(window_rows, _FEWEST_LISTED)
        for part in cut(counts[index], listed):
            train, row = expand(counts[index[part]])
            yield self._wanted(index[part][train], row)

    def _by_group(self, trains: range, code: Array) -> tuple[Array, Array]:
        """The rows of the share's groups in these trains, group after group."""
        groups = self._pass.groups_of(self._range)
        firsts = self._lane.first_rows[trains.start : trains.stop + 1]
        own = code[firsts[0] : firsts[-1]]
        places = ((own >= groups.start) & (own < groups.stop)).nonzero()[0]
        numbers = firsts[0] + places[np.argsort(own[places], kind="stable")]
        train = firsts.searchsorted(numbers, "right") - 1
        return self._wanted(trains.start + train, numbers - firsts[train])

    def _wanted(self, index: Array, row: Array) -> tuple[Array, Array]:
        if self._lane.wanted is None:
            return index, row
        keep = self._lane.wanted[self._lane.first_rows[index] + row]
        return index[keep], row[keep]


def _joined(selections: list[Selection]) -> Selection:
    rows = [each.row for each in selections if each.row is not None]
    index = np.concatenate([each.index for each in selections])
    return Selection(index, np.concatenate(rows) if rows else None)
