"""Datasets whose bytes lie in raw files beside the HDF5 file.

HDF5 reads zeros past the end of such a file, so its size is checked here.
"""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, NamedTuple

from ..files.paths import refuse_special
from ..runtime.arrays import Array
from .files import stamp_of, truncated

if TYPE_CHECKING:
    import h5py


class Segment(NamedTuple):
    """`size` bytes of a dataset, which lie at `offset` in the file at `path`."""

    path: str
    offset: int
    size: int


class External(NamedTuple):
    """The segments of a dataset, end to end, and the stored bytes of one of its rows."""

    segments: tuple[Segment, ...]
    row_bytes: int

    def needed(self, rows: Array) -> dict[str, int]:
        """The files that hold these rows, each with the least size that it must have."""
        low, high = int(rows.min()) * self.row_bytes, (int(rows.max()) + 1) * self.row_bytes
        sizes: dict[str, int] = {}
        start = 0
        for path, offset, size in self.segments:
            if start < high and start + size > low:
                sizes[path] = max(sizes.get(path, 0), offset + min(size, high - start))
            start += size
        return sizes

    def check(self, rows: Array) -> None:
        """Raise `DataError` unless the files hold these rows."""
        for path, size in self.needed(rows).items():
            refuse_special(path)
            if stamp_of(path).size < size:
                raise truncated(path)


def external_of(dataset: h5py.Dataset) -> External | None:
    """A dataset's raw files, if it has any."""
    if not dataset.external:
        return None
    # HDF5 looks in the working directory, unless HDF5_EXTFILE_PREFIX names another.
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    segments = tuple(
        Segment(os.path.abspath(os.path.join(prefix, name)), offset, size)
        for name, offset, size in dataset.external
    )
    return External(segments, math.prod(dataset.shape[1:]) * dataset.id.get_type().get_size())
