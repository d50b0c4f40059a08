"""The frames of detectors that store a train as one row with an axis of cells."""

from __future__ import annotations

import numpy as np

from ...columns.stored import Store
from ...runtime.arrays import Array
from ...runtime.buffers import scratch
from ...runtime.declared import fingerprinted
from .modules import _runs

_LEAST_FRAME_BYTES = 1 << 15


@fingerprinted(
    "Cells", "cells chunk_rows compressed coupled trains", found={"coupled": "multi_row_chunks"}
)
class Cells(Store):
    """The frames of a store whose rows are trains with an axis of `cells`.

    `packed` is the shape of that store's chunks, if they are compressed.
    """

    def __init__(self, trains: Store, cells: int, packed: tuple[int, ...] | None) -> None:
        self.trains = trains
        self.cells = cells
        self.compressed = packed is not None
        self.multi_row_chunks = packed is not None and packed[0] * packed[1] > 1
        self.chunk_rows = packed[0] * cells if packed is not None and packed[0] > 1 else 1

    def read(self, rows: Array, box: tuple[range, ...], out: Array) -> None:
        train, cell = np.divmod(rows, self.cells)
        if self.multi_row_chunks or out[:1].nbytes < _LEAST_FRAME_BYTES:
            self._gather(train, cell, box, out)
            return
        # A store fills contiguous rows, so frames between those of other modules go one by one.
        breaks = (np.diff(rows) != 1) | (cell[1:] == 0) | (not out.flags.c_contiguous)
        for start, stop in _runs(breaks, len(rows)):
            cells = range(int(cell[start]), int(cell[stop - 1]) + 1)
            frames = out[start:stop].reshape(1, stop - start, *out.shape[1:])
            self.trains.read(train[start : start + 1], (cells, *box), frames)

    def _gather(self, train: Array, cell: Array, box: tuple[range, ...], out: Array) -> None:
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

    def advise(self, rows: Array, box: tuple[range, ...]) -> None:
        if len(rows):
            train, cell = np.divmod(rows, self.cells)
            self.trains.advise(np.unique(train), (range(cell.min(), cell.max() + 1), *box))

    def files(self) -> tuple[str, ...]:
        return self.trains.files()
