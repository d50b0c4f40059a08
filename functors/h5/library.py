"""Reading through h5py, for every layout that the direct path declines."""

from __future__ import annotations

import importlib
import itertools
import math
import time
from typing import Any

import numpy as np

from ..columns.field import as_index
from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.clock import clock
from .files import forget_dataset, library_file
from .layout import Layout, check_unchanged, grid_of
from .names import LIBRARY_ERRORS, find_dataset

Box = tuple[range, ...]

# A call of h5py costs about as much as copying this many bytes.
_CALL_BYTES = 1 << 15
_MOST_BYTES = 16 << 20
_MOST_CACHED_BYTES = 128 << 20
_CACHE_SLOTS = 10007


class Reader:
    """Reads rows of one dataset. This one asks h5py; its subclasses do so where they must.

    `live` is a dataset that the user has open, and which is asked instead of the file at `path`.
    """

    live: Any = None

    def __init__(self, path: str, layout: Layout, owner: object) -> None:
        self.path = path
        self.owner = owner
        self.layout = layout
        if layout.reason is not None and layout.filters:
            load_filters()

    def read(self, rows: Array, box: Box, out: Array) -> None:
        """As `Store.read`, for an `out` of the stored type."""
        check_unchanged(self.layout)
        if self.layout.filters or self.layout.kind == "virtual":
            load_filters()
        if self.live:
            return read_rows(self.live, self.layout, rows, box, out)
        # A handle on a file that is being written would stop its writer from closing it.
        with library_file(self.path, keep=self.layout.stamp is not None) as handle:
            name, dataset = handle.datasets.get(self.owner, (None, None))
            if name != self.layout.name:
                forget_dataset(self.owner)
                dataset = self._open(handle.file)
                # A dataset that stayed open would hold the files that it links to.
                if self.layout.path == self.path and self.layout.kind != "virtual":
                    handle.datasets[self.owner] = self.layout.name, dataset
            read_rows(dataset, self.layout, rows, box, out)

    def _open(self, file: Any) -> Any:
        """The dataset, with room to cache the chunks of one block of rows."""
        import h5py

        layout = self.layout
        if not layout.filters or layout.chunks is None:
            return find_dataset(file, layout.name)
        cells = math.prod(grid_of(layout.shape[: len(layout.chunks)], layout.chunks)[1:])
        size = cells * math.prod(layout.chunks) * layout.dtype.itemsize
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_chunk_cache(_CACHE_SLOTS, min(size, _MOST_CACHED_BYTES), 1.0)
        try:
            return h5py.Dataset(h5py.h5d.open(file.id, layout.name.encode(), access), readonly=True)
        except LIBRARY_ERRORS:
            return find_dataset(file, layout.name)  # This says why.

    def reason(self) -> str | None:
        """Why the direct path does not apply, or None if it does."""
        return self.layout.reason

    def prepare(self, first: Array, stop: Array) -> None:
        """Do what workers should inherit, before these runs of rows are read."""

    def advise(self, rows: Array, box: Box) -> None:
        """Hint that these rows will be read soon."""


def load_filters() -> None:
    """Register the compression filters that h5py does not bring."""
    importlib.import_module("hdf5plugin")


def read_rows(dataset: Any, layout: Layout, rows: Array, box: Box, out: Array) -> None:
    """Fill `out` from an open dataset, with one request for each run of nearby rows."""
    inner = len(dataset.shape) - 1
    index = as_index(box)
    order = np.argsort(rows, kind="stable")
    ordered = rows[order]
    row_bytes = max(out[:1].nbytes, 1)
    # Rows between the wanted ones may come from a missing source, or lie in a damaged chunk.
    cuts = np.diff(ordered) > (1 if layout.kind == "virtual" else 1 + _CALL_BYTES // row_bytes)
    if layout.filters and layout.chunks:
        cuts = np.diff(ordered // layout.chunks[0]) > 1
    cuts |= np.diff(ordered // max(_MOST_BYTES // row_bytes, 1)) > 0
    bounds = [0, *(cuts.nonzero()[0] + 1).tolist(), len(rows)]
    for start, stop in itertools.pairwise(bounds):
        low, high = int(ordered[start]), int(ordered[stop - 1])
        began = time.perf_counter()
        try:
            block = dataset[(slice(low, high + 1), *index[:inner])]
        except LIBRARY_ERRORS as error:
            raise unreadable(layout, low, high, error) from None
        if layout.filters:  # h5py does not tell its reading from its decoding, which is dearer.
            clock.decoding += time.perf_counter() - began
        if len(block) != high + 1 - low:
            raise DataError(f"{layout} has shrunk, and no longer has row {high}.")
        block = block[(..., *index[inner:])]
        consecutive = (np.diff(ordered[start:stop]) == 1).all()
        out[order[start:stop]] = block if consecutive else block[ordered[start:stop] - low]


def unreadable(layout: Layout, low: int, high: int, cause: object) -> DataError:
    """The error for rows that cannot be decoded."""
    import h5py

    for entry in layout.filters if layout.reason else ():
        if not h5py.h5z.filter_avail(entry.code):
            return DataError(f"{layout} needs {entry.name}, for which no HDF5 plugin is installed.")
    rows = f"row {low}" if low == high else f"rows {low} to {high}"
    what = "a corrupt chunk" if layout.chunks else "unreadable data"
    return DataError(
        f'{layout} has {what} at {rows} ({cause}). Copy the file again, or pass on_error="skip".'
    )
