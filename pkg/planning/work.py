"""The reducers of one pass, and the facts about their rows that strategies go by."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..functors.columns.bundle import train_bytes
from ..functors.columns.column import Column, walk
from ..functors.columns.field import Field, Region, position_in_detector, whole
from ..functors.runtime.arrays import Array
from ..functors.steps.frame_call import FrameCall
from .chunks import Chunks
from .cuts import Box, cut_box
from .groups import Census
from .inputs import Feed
from .plan import Pass
from .tuning import Tuning

# Regions count as free if they read no more than this many times the bytes of whole rows.
FREE = 1.25


@dataclasses.dataclass(frozen=True, eq=False)
class Work:
    """Reducers, by number, that read the same pass.

    Attributes
    ----------
    drops
        Whether a step may drop trains, which only whole trains can tell.
    wanted
        For each row, whether any of the reducers uses it. None if all may.
    """

    censuses: Mapping[int, Census]
    tuning: Tuning
    drops: bool = False
    wanted: Array | None = None

    @classmethod
    def of(
        cls, within: Pass, censuses: Sequence[Census], tuning: Tuning, drops: bool = False
    ) -> Work:
        """The work that a pass was made for."""
        own = {number: censuses[number] for number in sorted(within.feeds)}
        return cls(own, tuning, drops, within.lanes[0].wanted)

    def only(self, numbers: Iterable[int]) -> Work:
        return dataclasses.replace(self, censuses={n: self.censuses[n] for n in numbers})

    @functools.cached_property
    def feeds(self) -> list[Feed]:
        return [census.feed for census in self.censuses.values()]

    @functools.cached_property
    def columns(self) -> list[Column]:
        return [column for feed in self.feeds for column in feed.columns]

    @property
    def trains(self) -> int:
        return len(self.feeds[0].ids)

    @functools.cached_property
    def counts(self) -> Array | None:
        """The rows of each train, if they are known and the same for all reducers."""
        first = self.feeds[0].counts
        return first if all(same(first, feed.counts) for feed in self.feeds) else None

    @functools.cached_property
    def rows(self) -> Array:
        """The most rows that a reducer may get from each train."""
        most: Array = np.maximum.reduce([census.rows for census in self.censuses.values()])
        return most

    @functools.cached_property
    def wanted_part(self) -> Array:
        """For each train, the part of its rows that is read."""
        if self.wanted is None or self.counts is None:
            return np.ones(self.trains)
        firsts = (self.counts.cumsum() - self.counts)[self.counts > 0]
        wanted = np.zeros(self.trains)
        wanted[self.counts > 0] = np.add.reduceat(self.wanted, firsts, dtype=np.int64)
        part: Array = wanted / np.maximum(self.counts, 1)
        return part

    @functools.cached_property
    def train_bytes(self) -> Array:
        """The uncompressed bytes to read for each train."""
        return (train_bytes(self.columns, self.trains) * self.wanted_part).astype(np.int64)

    @property
    def read_bytes(self) -> int:
        return int(self.train_bytes.sum())

    @property
    def is_large_run(self) -> bool:
        return self.from_files and self.read_bytes > self.tuning.large_run

    @functools.cached_property
    def spanned_bytes(self) -> int:
        """The stored frames that the reads reach into. A small ROI costs a read for each too."""
        modules = max(len(column.field.modules or [0]) for column in walk(self.columns))
        rows = int((self.rows * self.wanted_part).sum())
        return max(self.read_bytes, rows * modules * self.stored_row_bytes)

    @property
    def least_shares(self) -> int:
        is_large = self.from_files and self.spanned_bytes > self.tuning.large_run
        return self.tuning.node_workers if is_large else 1

    @functools.cached_property
    def from_files(self) -> bool:
        return any(column.files() for column in walk(self.columns))

    @property
    def opaque(self) -> bool:
        return any(column.traits.opaque for column in self.columns)

    @property
    def ordered(self) -> bool:
        return any(feed.reducer.ordered for feed in self.feeds)

    @property
    def frame(self) -> Field:
        """The largest rows that a reducer takes."""
        return max((feed.values.field for feed in self.feeds), key=lambda field: field.nbytes)

    @property
    def modules(self) -> int:
        return len(self.frame.modules or [0])

    @functools.cached_property
    def cuttable(self) -> bool:
        """Whether all the reducers can take the same regions of their rows."""
        same_shape = len({feed.values.field.shape for feed in self.feeds}) == 1
        pixelwise = all(feed.reducer.pixelwise and not feed.reducer.per_row for feed in self.feeds)
        return same_shape and pixelwise and self.frame.size > 1 and not self.ordered

    @functools.cached_property
    def chunks(self) -> Chunks:
        return Chunks.behind(self.columns, self.frame)

    def regions(self, count: int) -> list[Box]:
        """At least `count` regions if there are that many pixels, of whole chunks if possible."""
        box = tuple(range(size) for size in self.frame.shape)
        grain = self.chunks.grain if count <= self.chunks.across else [1] * len(box)
        return cut_box(box, count, grain, self.seams)

    @functools.cached_property
    def seams(self) -> list[Array]:
        """For each axis of the frame, where the bands meet that a step such as CommonMode takes."""
        seams = [np.empty(0, np.int64) for _ in self.frame.shape]
        calls = [column for column in walk(self.columns) if isinstance(column, FrameCall)]
        band = max([0, *(call.cutting.band for call in calls)])
        if band and seams:
            found = position_in_detector(self.frame)
            recorded = whole(self.frame.shape) if found is None else found[1]
            # The lines are the last axis only where a ROI has picked one pixel of each.
            axis = -2 if len(seams) - (self.frame.modules is not None) > 1 else -1
            seams[axis] = np.diff(np.array(recorded[axis]) // band).nonzero()[0] + 1
        return seams

    @property
    def bands(self) -> int:
        """The regions of the frame that have one band of one module each."""
        return self.modules * math.prod(len(each) + 1 for each in self.seams)

    def times_read(self, regions: Sequence[Region]) -> float:
        """How often these regions read the bytes of a row, judged by the first of them.

        That is once for each region where a step needs the whole frame, or a chunk holds it.
        """
        if len(regions) == 1:
            return 1.0
        columns = [c for feed in self.feeds for c in feed.narrow(regions[0]).columns]
        part = train_bytes(columns, self.trains).sum()
        total = train_bytes(self.columns, self.trains).sum()
        by_steps = len(regions) * float(part) / max(float(total), 1)
        return max(by_steps, len(regions) / self.chunks.across, 1.0)

    @functools.cached_property
    def sweep(self) -> Column | None:
        """The stored label by which a step wants its rows together, such as the memory cell."""
        sweep = next((column.sweep for column in self.columns if column.sweep), None)
        if sweep is None or sweep.traits.computes or sweep.field.size != 1:
            return None
        return sweep.narrow((0,) * len(sweep.field.shape)) if sweep.field.shape else sweep

    @functools.cached_property
    def stored_row_bytes(self) -> int:
        """The room that a frame takes in its file: that of one module, before any ROI."""
        leaves = [column for column in walk(self.columns) if column.files()]
        fields = [getattr(leaf, "stored_field", leaf.field) for leaf in leaves]
        return max([1, *(field.nbytes for field in fields)])

    @property
    def least_frames_together(self) -> int:
        """The neighbouring frames that a share needs, so that most of a fetched block is used."""
        if not self.is_large_run:
            return 1
        # A run touches one block more than its length, so this keeps the waste under a half.
        return math.ceil(2.25 * self.tuning.store_block / self.stored_row_bytes)


def same(one: Array | None, other: Array | None) -> bool:
    if one is None or other is None:
        return one is other
    return one is other or np.array_equal(one, other)
