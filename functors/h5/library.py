"""Reading through h5py, for every layout that the direct path declines."""

from __future__ import annotations

import importlib
import itertools
import time
from typing import TYPE_CHECKING

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.clock import clock
from ..runtime.slabs import Box, Chunking, read_by_slabs, strips
from .files import library_file
from .layout import DatasetLayout, check_unchanged
from .names import LIBRARY_ERRORS, find_dataset

if TYPE_CHECKING:
    import h5py

# A call of h5py costs about as much as copying this many bytes.
_CALL_BYTES = 1 << 15
_MOST_BYTES = 8 << 20


class Reader:
    """Reads rows of one dataset. This one asks h5py; its subclasses do so where they must.

    Attributes
    ----------
    live
        A dataset that the user has open, and which is asked instead of the file at `path`.
    chunking
        The chunks, if decoded ones are kept in the cache.
    """

    live: h5py.Dataset | None = None

    def __init__(self, path: str, layout: DatasetLayout, owner: object) -> None:
        self.path = path
        self.owner = owner
        self.layout = layout
        self.chunking = None
        # A file without a stamp may change unseen, and a kernel may change the objects it gets.
        if layout.chunk_shape and layout.stamp is not None and not layout.dtype.hasobject:
            self.chunking = Chunking(layout.shape, layout.chunk_shape)
        if layout.reason is not None and layout.filters:
            load_filters()

    def read(self, rows: Array, box: Box, out: Array) -> None:
        """As `Store.read`, for an `out` of the stored type."""
        if self.chunking is None or self.chunking.chunk[0] == 1:
            self.read_uncached(rows, box, out)
        else:
            check_unchanged(self.layout)
            read_by_slabs(self, self.chunking, self.read_uncached, rows, box, out)

    def read_uncached(self, rows: Array, box: Box, out: Array) -> None:
        """`read` from the file itself."""
        self._check_files(rows)
        if self.layout.filters or self.layout.kind == "virtual":
            load_filters()
        self._ask_h5py(rows, box, out)
        self._check_files(rows)  # HDF5 reads zeros from a file that is cut short meanwhile.

    def _check_files(self, rows: Array) -> None:
        check_unchanged(self.layout)
        if self.layout.external is not None:
            self.layout.external.check(rows)

    def _ask_h5py(self, rows: Array, box: Box, out: Array) -> None:
        if self.live:
            read_rows(self.live, self.layout, rows, box, out)
            return
        # A handle on a file that is being written would stop its writer from closing it.
        with library_file(self.path, keep=self.layout.stamp is not None) as handle:
            name, dataset = handle.datasets.get(self.owner, (None, None))
            if name != self.layout.name:
                handle.lender.forget_dataset(self.owner)
                dataset = self._open(handle.file)
                # A dataset that stayed open would hold the files that it links to.
                if self.layout.path == self.path and self.layout.kind != "virtual":
                    handle.datasets[self.owner] = self.layout.name, dataset
            read_rows(dataset, self.layout, rows, box, out)

    def _open(self, file: h5py.File) -> h5py.Dataset:
        """The dataset. HDF5's own cache, which no limit counts, is off where ours serves."""
        import h5py

        name = self.layout.name
        if self.chunking is None:
            return find_dataset(file, name)
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_chunk_cache(1, 0, 1.0)
        try:
            return h5py.Dataset(h5py.h5d.open(file.id, name.encode(), access), readonly=True)
        except LIBRARY_ERRORS:
            return find_dataset(file, name)  # This says why.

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


def read_rows(
    dataset: h5py.Dataset, layout: DatasetLayout, rows: Array, box: Box, out: Array
) -> None:
    """Fill `out` from an open dataset, with one request for each run of nearby rows."""
    order = np.argsort(rows, kind="stable")
    ordered = rows[order]
    ends = _request_ends(layout, ordered, max(out[:1].nbytes, 1))
    chunk_row = (layout.chunk_shape or layout.shape)[1:]
    for start, stop in itertools.pairwise([0, *ends]):
        low, high = int(ordered[start]), int(ordered[stop - 1])
        consecutive = (np.diff(ordered[start:stop]) == 1).all()
        picked = slice(None) if consecutive else ordered[start:stop] - low
        for source, target in strips(box, chunk_row, (high + 1 - low) * out.itemsize):
            block = _request(dataset, layout, low, high, source)
            out[(slice(None), *target)][order[start:stop]] = block[picked]


def _request_ends(layout: DatasetLayout, rows: Array, row_bytes: int) -> list[int]:
    """Where each request ends among these sorted rows."""
    depth = layout.chunk_shape[0] if layout.chunk_shape else 1
    # Rows between the wanted ones may come from a missing source, or lie in a damaged chunk.
    if layout.kind == "virtual" or layout.chunk_shape:
        cuts = np.diff(rows // depth) > 1
    else:
        cuts = np.diff(rows) > 1 + _CALL_BYTES // row_bytes
    # No cut goes through a chunk, which would then be decoded twice.
    most_rows = depth * max(_MOST_BYTES // (depth * row_bytes), 1)
    cuts |= np.diff(rows // most_rows) > 0
    return [*(cuts.nonzero()[0] + 1).tolist(), len(rows)]


def _request(
    dataset: h5py.Dataset, layout: DatasetLayout, low: int, high: int, index: tuple[slice, ...]
) -> Array:
    """Part of the rows from `low` to `high`, both included."""
    stored_axes = len(dataset.shape) - 1  # Any others belong to an array type.
    began = time.perf_counter()
    try:
        block: Array = dataset[(slice(low, high + 1), *index[:stored_axes])]
    except LIBRARY_ERRORS as error:
        raise unreadable(layout, low, high, error) from None
    if layout.filters:  # h5py does not tell its reading from its decoding, which is dearer.
        clock.decoding += time.perf_counter() - began
    if len(block) != high + 1 - low:
        raise DataError(f"{layout} has shrunk, and no longer has row {high}.")
    return block[(slice(None),) * (1 + stored_axes) + index[stored_axes:]]


def unreadable(layout: DatasetLayout, low: int, high: int, cause: object) -> DataError:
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
