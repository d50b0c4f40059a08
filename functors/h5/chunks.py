"""The table of where a dataset's chunks lie in its file."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array
from .btree import list_btree
from .layout import DatasetLayout, grid_of

if TYPE_CHECKING:
    import h5py

UNWRITTEN, DOUBTFUL = -1, -2


class ChunkTable(NamedTuple):
    """Chunks, by their place along the rows and their cell within a row.

    Attributes
    ----------
    shape
        That of one chunk. A contiguous dataset is a single chunk.
    offsets
        In the file; or `UNWRITTEN`; or `DOUBTFUL` for a chunk that h5py must judge.
    sizes
        The stored bytes, or None if no chunk is filtered.
    regular
        Whether every offset is real.
    fill
        What h5py reads from an unwritten chunk.
    """

    shape: tuple[int, ...]
    offsets: Array
    sizes: Array | None
    regular: bool
    fill: Array | None

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + (0 if self.sizes is None else self.sizes.nbytes)


def list_chunks(dataset: h5py.Dataset, layout: DatasetLayout) -> ChunkTable:
    """The table of a dataset that can be read directly."""
    assert layout.stamp is not None
    if layout.chunks is None:
        offset = dataset.id.get_offset()
        return ChunkTable(layout.shape, np.array([[offset]], np.int64), None, True, None)
    corners, masks, offsets, sizes = list_btree(dataset, layout) or _list_by_library(dataset)
    grid = grid_of(layout.shape, layout.chunks)
    raw = math.prod(layout.chunks) * layout.dtype.itemsize
    doubtful = (masks != 0) | (offsets <= 0) | (sizes <= 0) | (offsets > layout.stamp.size - sizes)
    if layout.filters:
        # An option that h5py cannot query leaves edge chunks unfiltered, and does not mark them.
        doubtful |= (sizes == raw) & (corners + layout.chunks > layout.shape).any(axis=1)
    else:
        doubtful |= sizes != raw
    # A writer that died may have left chunks beyond the extent that it had recorded.
    inside = ((corners >= 0) & (corners < layout.shape)).all(axis=1)
    cells = np.ravel_multi_index(tuple((corners[inside] // layout.chunks).T), grid)
    table = np.full((grid[0], math.prod(grid[1:])), UNWRITTEN, np.int64)
    table.reshape(-1)[cells] = np.where(doubtful, DOUBTFUL, offsets)[inside]
    found = np.count_nonzero(table != UNWRITTEN)
    if found < min(len(corners), table.size):
        # HDF5 would take the chunks whose entries are damaged for unwritten.
        raise DataError(f"{layout} has a corrupt index of chunks. Copy the file again.")
    stored = None
    if layout.filters:
        stored = np.zeros_like(table)
        stored.reshape(-1)[cells] = sizes[inside]
    fill = None
    if len(unwritten := np.flatnonzero(table == UNWRITTEN)):
        corner = np.multiply(np.unravel_index(unwritten[0], grid), layout.chunks).tolist()
        fill = dataset[tuple(slice(at, at + 1) for at in corner)].reshape(())
    return ChunkTable(layout.chunks, table, stored, bool((table >= 0).all()), fill)


def _list_by_library(dataset: h5py.Dataset) -> tuple[Array, Array, Array, Array]:
    """Each chunk's corner, filter mask, offset and size."""
    numbers: list[int] = []

    def note(chunk: h5py.h5d.StoreInfo) -> None:
        numbers.extend(chunk[0])
        numbers.extend(chunk[1:])

    dataset.id.chunk_iter(note)
    listed = np.array(numbers, np.uint64).view(np.int64).reshape(-1, len(dataset.shape) + 3)
    return listed[:, :-3], listed[:, -3], listed[:, -2], listed[:, -1]
