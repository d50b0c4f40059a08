"""How a dataset is stored, and whether its bytes can be read without the HDF5 library."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..runtime.versions import Stamp
from .codecs import lz4_address
from .external import External, external_of
from .files import ChangedError, stamp_of, truncated

if TYPE_CHECKING:
    import h5py

DEFLATE, SHUFFLE, BITSHUFFLE = 1, 2, 32008

_FILTER_NAMES = {
    DEFLATE: "deflate",
    SHUFFLE: "shuffle",
    3: "fletcher32",
    4: "szip",
    5: "nbit",
    6: "scaleoffset",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4",
    BITSHUFFLE: "bitshuffle",
    32015: "zstd",
}
_KINDS = ("compact", "contiguous", "chunked", "virtual")
_MOST_EMPTY_CHUNKS = 1 << 22
_MOST_CHUNKS_IN_A_ROW = 1024


class Filter(NamedTuple):
    code: int
    options: tuple[int, ...]

    @property
    def name(self) -> str:
        if self.code == BITSHUFFLE and self.options[4:5] == (2,):
            return "bitshuffle-lz4"
        return _FILTER_NAMES.get(self.code, f"filter {self.code}")


@dataclasses.dataclass(frozen=True)
class DatasetLayout:
    """A dataset's header.

    Attributes
    ----------
    path, stamp
        The file that holds the bytes, behind any external link. The stamp is None where the
        bytes on disk cannot be trusted.
    shape, dtype
        As NumPy sees them, so the axes of an array type are part of the shape.
    reason
        Why it must be read through h5py, or None.
    external
        The raw files that hold its bytes, if the HDF5 file does not.
    """

    path: str
    name: str
    stamp: Stamp | None
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    kind: str
    chunks: tuple[int, ...] | None
    filters: tuple[Filter, ...]
    reason: str | None
    external: External | None

    @property
    def chunk_rows(self) -> int:
        """How many rows are compressed together."""
        return self.chunks[0] if self.filters and self.chunks else 1

    @property
    def chunk_shape(self) -> tuple[int, ...] | None:
        """The shape of what is read only as a whole, with an entry for each axis of `shape`."""
        if self.chunks is None:
            return None
        # h5py is as slow to pick a few rows from many plain chunks as from compressed ones.
        spans_rows_in_library = self.reason is not None and self.chunks[0] > 1
        if self.filters or spans_rows_in_library:
            return self.chunks + self.shape[len(self.chunks) :]
        return None

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


def layout_of(dataset: h5py.Dataset, name: str) -> DatasetLayout:
    """Inspect an open dataset."""
    file, creation = dataset.file, dataset.id.get_create_plist()
    path = os.path.abspath(file.filename)
    kind = "external" if creation.get_external_count() else _KINDS[creation.get_layout()]
    chunks = creation.get_chunk() if kind == "chunked" else None
    listed = [creation.get_filter(at) for at in range(creation.get_nfilters())]
    filters = tuple(Filter(entry[0], tuple(entry[2])) for entry in listed)
    stamp, reason = None, _unsettled(file)
    if reason is None:
        stamp = stamp_of(file.id.get_vfd_handle())
        # HDF5 reads zeros from a file that was cut short after it was opened.
        if file.id.get_filesize() > stamp.size:
            raise truncated(path)
        reason = _unsafe_type(dataset) or _unsafe_storage(dataset, kind, chunks, filters)
    dtype = dataset.dtype
    shape = dataset.shape + dtype.shape
    external = external_of(dataset) if kind == "external" else None
    return DatasetLayout(
        path, name, stamp, shape, dtype.base, kind, chunks, filters, reason, external
    )


def check_unchanged(layout: DatasetLayout) -> None:
    """Raise `ChangedError` if the file is not the version that was inspected."""
    if layout.stamp is not None and stamp_of(layout.path) != layout.stamp:
        raise ChangedError.of(layout.path)


def _unsettled(file: h5py.File) -> str | None:
    if file.driver != "sec2":
        return f"the file uses the {file.driver!r} driver"
    if file.id.get_intent():
        return "the file is open for writing"
    with contextlib.suppress(OSError):
        if os.path.samestat(os.stat(file.filename), os.fstat(file.id.get_vfd_handle())):
            return None
    return "the file's path no longer leads to it"


def _unsafe_type(dataset: h5py.Dataset) -> str | None:
    import h5py

    dtype = dataset.dtype
    if dtype.hasobject:
        return "its values have variable length or are references"
    if dtype.shape:
        return "its values are of an array type"
    if dataset.id.get_type() != h5py.h5t.py_create(dtype, logical=True):
        return "its type is not stored as NumPy holds it"
    return None


def _unsafe_storage(
    dataset: h5py.Dataset, kind: str, chunks: tuple[int, ...] | None, filters: tuple[Filter, ...]
) -> str | None:
    import h5py

    if kind == "virtual":
        return None
    if not dataset.size:
        return "it is empty"
    if kind in ("compact", "external"):
        return f"its storage is {kind}"
    if chunks is None:
        return None if dataset.id.get_storage_size() else "nothing was written to it"
    if None in dataset.maxshape[1:]:
        return "an axis other than the first is unlimited"
    if not hasattr(dataset.id, "chunk_iter"):
        return "this build of h5py cannot list chunks"
    if h5py.version.hdf5_version_tuple < (1, 14, 4) and dataset.file.userblock_size:
        return "this version of HDF5 misplaces chunks behind a user block"
    grid = grid_of(dataset.shape, chunks)
    if math.prod(grid[1:]) > _MOST_CHUNKS_IN_A_ROW:
        return f"each row is spread over more than {_MOST_CHUNKS_IN_A_ROW} chunks"
    if math.prod(grid) > _MOST_EMPTY_CHUNKS and math.prod(grid) > 8 * dataset.id.get_num_chunks():
        return "nearly all of its chunks are unwritten"
    return _unsafe_filters(filters, dataset.dtype.itemsize)


def _unsafe_filters(filters: tuple[Filter, ...], itemsize: int) -> str | None:
    names = [entry.name for entry in filters]
    if names not in ([], ["deflate"], ["shuffle"], ["shuffle", "deflate"], ["bitshuffle-lz4"]):
        return f"there is no direct decoder for {' + '.join(names)}"
    if names == ["bitshuffle-lz4"] and lz4_address() is None:
        return "this release of hdf5plugin does not lend its LZ4 decoder"
    for entry in filters:
        size = {SHUFFLE: entry.options[:1], BITSHUFFLE: entry.options[2:3]}.get(entry.code)
        if size not in (None, (itemsize,)):
            return f"{entry.name} was applied with another element size"
    return None


def grid_of(shape: tuple[int, ...], chunks: tuple[int, ...]) -> tuple[int, ...]:
    """The number of chunks along each axis."""
    return tuple(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))
