"""How a worker goes through a share: in blocks that fit the cache, and in spans of blocks."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from ..functors.columns.bundle import BLOCK_BYTES, BLOCK_ROWS, cut
from ..functors.columns.column import Column, Selection
from ..functors.columns.pieces import pieces
from ..functors.runtime.arrays import Array, expand
from ..functors.runtime.scope import Scope
from ..planning.inputs import Feed
from ..planning.plan import Pass, Share, Stream

# A share of several groups takes them in turn within this many trains, so its reads lie close.
_WINDOW_TRAINS = 64
_OPAQUE_TRAINS = 256
_ADVISE_BYTES = 32 << 20
# Blocks of few, large rows are looked up this many at a time.
_SPAN_BLOCKS = 16
_FEW_ROWS = 512


class Blocks:
    """The blocks of one stream, for `feeds` that may be a tile of the feed `untiled`.

    Attributes
    ----------
    span
        How many blocks are looked up together. Feeds with small rows, such as a count for each
        frame, take in a whole span at once.
    """

    def __init__(
        self,
        sweep: Pass,
        stream: Stream,
        feeds: Mapping[int, Feed],
        untiled: Feed,
        gate: Column | None,
    ) -> None:
        self.feeds = feeds
        self._sweep, self._stream = sweep, stream
        self._leads = list(dict.fromkeys(feed.lead for feed in feeds.values()))
        self._opaque = any(lead.traits.opaque for lead in self._leads)
        self._part = 1.0
        if len(sweep.tiles) > 1:
            self._part = max(self._leads[0].field.size / untiled.lead.field.size, sweep.again)
        self._rows = min(int(stream.block_rows / self._part), BLOCK_ROWS)
        # Rows that are written out must not pile up, and a user's function is rerun after a fault.
        alone = any(
            feed.reducer.ordered or any(column.traits.opaque for column in feed.columns)
            for feed in feeds.values()
        )
        plain = stream.counts is not None and gate is None and not alone
        self.span = _SPAN_BLOCKS if plain and self._rows <= _FEW_ROWS else 1
        room = BLOCK_BYTES // (2 * self.span * self._rows)
        self._small = {
            number: feed
            for number, feed in feeds.items()
            if sum(column.field.nbytes for column in feed.columns) <= room // len(feeds)
        }
        self._large = {number: feed for number, feed in feeds.items() if number not in self._small}

    def spans(self, share: Share, skip: Collection[int], scope: Scope) -> Iterator[Selection]:
        start, stop = self._sweep.bounds[share.range : share.range + 2].tolist()
        index, row = _entries(self._sweep, self._stream, start, stop, self._rows)
        if skip:
            keep = ~np.isin(index, list(skip))
            index, row = index[keep], None if row is None else row[keep]
        everything = Selection(index, row, scope)
        spans = self._cut(everything, self.span)
        ahead = max(_ADVISE_BYTES // (self.span * BLOCK_BYTES), 1)
        # Scattered rows defeat the system's read-ahead, so it is told what comes next.
        scattered = self._sweep.order is not None or self._part < 1
        for number, span in enumerate(spans):
            coming = spans[number + ahead if number else 0 : number + 2 * ahead]
            if scattered and coming and number % ahead == 0:
                hint = everything.subset(slice(coming[0].start, coming[-1].stop))
                for lead in self._leads:
                    lead.advise(hint)
            yield everything.subset(span)

    def turns(self, span: Selection) -> Iterator[tuple[Selection, Mapping[int, Feed]]]:
        """The parts of a span, each with the feeds that are to take it in before the next."""
        if self.span == 1 or len(blocks := self._cut(span, 1)) == 1:
            yield span, self.feeds
            return
        kept = [column for feed in self._small.values() for column in feed.columns]
        for piece in pieces(span, blocks, kept):
            yield piece, self._large
        yield span, self._small

    def _cut(self, selection: Selection, blocks: int) -> list[slice]:
        if selection.row is None:
            costs, size = self._stream.costs[selection.index], int(BLOCK_BYTES / self._part)
            return cut(costs, blocks * size, _OPAQUE_TRAINS if self._opaque else BLOCK_ROWS)
        step, rows = blocks * self._rows, len(selection)
        return [slice(at, min(at + step, rows)) for at in range(0, rows, step)]


def _entries(
    sweep: Pass, stream: Stream, start: int, stop: int, block_rows: int
) -> tuple[Array, Array | None]:
    """A range's trains, or its single rows if a train is more than a block or is not all in it."""
    counts = stream.counts
    if counts is None:
        return np.arange(start, stop), None
    if sweep.order is None:
        index = start + counts[start:stop].nonzero()[0]
        if counts[index].max(initial=0) <= block_rows:
            return index, None
        train, row = expand(counts[index])
        return index[train], row
    rows, ends = sweep.order[start:stop], counts.cumsum()
    index = ends.searchsorted(rows, "right")
    order = np.argsort(index // _WINDOW_TRAINS, kind="stable")
    return index[order], (rows - ends[index] + counts[index])[order]
