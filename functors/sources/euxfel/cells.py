"""The frames of detectors that store a train as one row with an axis of cells."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ...columns.column import Fill
from ...columns.stored import Store
from ...h5.filler import LocatedRows, fast_filler
from ...h5.stack import Stack
from ...runtime.arrays import Array
from ...runtime.buffers import scratch
from ...runtime.slabs import Box, Chunking, read_by_slabs

# Smaller frames are read train by train and then picked, rather than with a request each.
_LEAST_FRAME_BYTES = 1 << 15


class Cells(Store):
    """The frames of a store whose rows are trains with an axis of `cells`.

    `packed` is the shape of that store's chunks, if they are compressed.
    """

    def __init__(self, trains: Store, cells: int, packed: tuple[int, ...] | None) -> None:
        self.trains = trains
        self.cells = cells
        self.packed = packed
        self.compressed = packed is not None
        self.multi_row_chunks = packed is not None and packed[0] * packed[1] > 1
        self.chunk_rows = packed[0] * cells if packed is not None and packed[0] > 1 else 1

    @property
    def chunk_shape(self) -> tuple[int, ...] | None:
        if self.packed is None:
            return None
        trains, cells, *pixels = self.packed
        if trains == 1 and self.cells % cells == 0:
            return (cells, *pixels)
        return (trains * self.cells, *pixels)  # No fewer frames in a row make whole chunks.

    def read(self, rows: Array, box: Box, out: Array) -> None:
        if self.packed is None or self.chunk_shape is None:
            self._read_frames(rows, box, out)
        elif self.packed[0] > 1:
            # The store keeps these chunks itself, and only once if no request spans two of them.
            self._read_by_chunk_of_cells(self.packed[1], rows, box, out)
        elif isinstance(self.trains, Stack):
            frames = int(self.trains.lengths.sum()) * self.cells
            chunking = Chunking((frames, *self.trains.shape[1:]), self.chunk_shape)
            read_by_slabs(self, chunking, self._read_frames, rows, box, out)
        else:
            self._read_frames(rows, box, out)

    def filler(self, rows: Array, box: Box) -> Fill:
        usual = super().filler(rows, box)
        return fast_filler(len(rows), list(self._locate(rows, box)), usual)

    def _locate(self, rows: Array, box: Box) -> Iterator[LocatedRows]:
        if self.multi_row_chunks or not isinstance(self.trains, Stack):
            return
        train, cell = np.divmod(rows, self.cells)
        for number in np.unique(cell).tolist():
            own = (cell == number).nonzero()[0]
            for found in self.trains.locate(train[own], (range(number, number + 1), *box)):
                located = found.located
                if located.crop is not None:  # Frames have no axis of cells.
                    located = located._replace(hull=located.hull[1:], crop=located.crop[1:])
                yield LocatedRows(own[found.places], found.reader, located)

    def _read_by_chunk_of_cells(self, width: int, rows: Array, box: Box, out: Array) -> None:
        train, cell = np.divmod(rows, self.cells)
        for chunk in np.unique(cell // width).tolist():
            own = cell // width == chunk
            if own.all():
                self._gather(train, cell, box, out)
                return
            frames = scratch((int(own.sum()), *out.shape[1:]), out.dtype)
            self._gather(train[own], cell[own], box, frames)
            out[own] = frames

    def _read_frames(self, rows: Array, box: Box, out: Array) -> None:
        train, cell = np.divmod(rows, self.cells)
        if self.multi_row_chunks or out[:1].nbytes < _LEAST_FRAME_BYTES:
            self._gather(train, cell, box, out)
            return
        # A store fills contiguous rows, so frames between those of other modules go one by one.
        breaks = (np.diff(rows) != 1) | (cell[1:] == 0) | (not out.flags.c_contiguous)
        bounds = [0, *(breaks.nonzero()[0] + 1).tolist(), len(rows)]
        for start, stop in itertools.pairwise(bounds):
            cells = range(int(cell[start]), int(cell[stop - 1]) + 1)
            frames = out[start:stop].reshape(1, stop - start, *out.shape[1:])
            self.trains.read(train[start : start + 1], (cells, *box), frames)

    def _gather(self, train: Array, cell: Array, box: Box, out: Array) -> None:
        trains, place = np.unique(train, return_inverse=True)
        cells = range(int(cell.min()), int(cell.max()) + 1)
        shape = (len(trains), len(cells), *out.shape[1:])
        order = place * len(cells) + cell - cells.start
        in_order = np.array_equal(order, np.arange(len(trains) * len(cells)))
        direct = in_order and out.flags.c_contiguous
        frames = out if direct else scratch((shape[0] * shape[1], *shape[2:]), out.dtype)
        self.trains.read(trains, (cells, *box), frames.reshape(shape))
        if not direct:
            out[...] = frames if in_order else frames[order]

    def prepare(self, first: Array, counts: Array) -> None:
        self.trains.prepare(first // self.cells, counts // self.cells)

    def advise(self, rows: Array, box: Box) -> None:
        if len(rows):
            train, cell = np.divmod(rows, self.cells)
            self.trains.advise(np.unique(train), (range(cell.min(), cell.max() + 1), *box))

    def files(self) -> tuple[str, ...]:
        return self.trains.files()
