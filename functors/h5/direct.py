"""Reading a dataset's bytes straight from its file."""

from __future__ import annotations

import itertools
import math
import time
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.buffers import scratch
from ..runtime.clock import clock
from ..runtime.open_files import Handle
from ..runtime.slabs import Box
from ..runtime.workspace import workspace
from .chunks import DOUBTFUL, ChunkTable
from .decode import CorruptError, Decoder
from .extents import Extent, extents
from .files import check_descriptor, descriptor, truncated
from .layout import DatasetLayout, check_unchanged
from .library import Reader, unreadable
from .runs import REQUEST_BYTES, bytes_of, fetch_soon, in_memory, read_bytes, read_runs

_MOST_STAGED = 4 << 20
_COMPILED_FROM = 1 << 20
# Each run of each row of a share is listed for the hot path, which takes memory.
_MOST_RUNS_A_ROW = 32


class Located(NamedTuple):
    """Where a box of some rows lies in a file.

    Attributes
    ----------
    offsets
        For each row, where its runs of bytes begin. Negative where there is no sound chunk.
    sizes
        The stored bytes of each run, if the runs are compressed chunks.
    length
        The plain bytes of one run.
    hull, crop
        If the runs hold more than the box: their shape end to end, and the box's index in that.
    """

    offsets: Array
    sizes: Array | None
    length: int
    dtype: np.dtype[np.generic]
    hull: tuple[int, ...] = ()
    crop: tuple[slice, ...] | None = None

    def is_like(self, other: Located) -> bool:
        """Whether both are read in the same way, from whatever offsets."""
        same_runs = self.offsets.shape[1] == other.offsets.shape[1] and self[2:] == other[2:]
        return same_runs and (self.sizes is None) == (other.sizes is None)


class Direct(Reader):
    """Reads unfiltered data: only the bytes that are wanted, into the caller's memory."""

    fills: tuple[np.dtype[np.generic], ...]

    def __init__(self, path: str, layout: DatasetLayout, owner: object, table: ChunkTable) -> None:
        super().__init__(path, layout, owner)
        assert layout.stamp is not None
        self.stamp = layout.stamp
        self.dtype = layout.dtype
        self.fills = (layout.dtype,)  # The types of rows that the hot path can fill.
        self.table = table
        self.depth = self.table.shape[0]
        self.geometry = (layout.shape[1:], self.table.shape[1:], layout.dtype.itemsize)
        self.row_bytes = math.prod(self.table.shape[1:]) * layout.dtype.itemsize

    def open(self) -> Handle[int]:
        """Open the file for the hot path. It may be closed again at any moment."""
        with descriptor(self.layout.path, self.stamp) as handle:
            return handle

    def _see_version(self) -> None:
        """Raise unless the listed version is the one on disk, and the one that this call reads."""
        check_unchanged(self.layout)
        workspace().versions.see(self.layout.path, self.stamp, read=True)

    def read_uncached(self, rows: Array, box: Box, out: Array) -> None:
        table, wanted = self.table, extents(*self.geometry, box)
        if not table.regular and (table.offsets[np.unique(rows // self.depth)] == DOUBTFUL).any():
            super().read_uncached(rows, box, out)
            return
        with descriptor(self.layout.path, self.stamp) as handle:
            assert handle.file is not None
            try:
                self._read(handle.file, rows, wanted, out)
            except EOFError:
                raise truncated(self.layout.path) from None
            except DataError:
                raise
            except OSError as error:
                raise DataError(f"{self.layout} cannot be read: {error}") from error
            finally:
                # Bytes that were read while the file changed mean nothing, nor do their errors.
                check_descriptor(handle, self.layout.path)

    def locate(self, rows: Array, box: Box) -> Located | None:
        """Where the box of each row lies, if the hot path can read it."""
        self._see_version()
        wanted = extents(*self.geometry, box)
        first = wanted[0]
        # Short rows are better read together with the gaps between them.
        if self.row_bytes < REQUEST_BYTES or len(wanted) * len(first.starts) > _MOST_RUNS_A_ROW:
            return None
        if len(wanted) > 1 and not all(_is_one_run_like(extent, first) for extent in wanted):
            return None
        runs = []
        for extent in wanted:
            offsets = self._offsets(rows, extent)[:, None]
            runs.append(np.where(offsets < 0, offsets, offsets + extent.starts))
        hull = () if first.crop is None else first.hull
        return Located(
            np.concatenate(runs, axis=1), None, first.length, self.dtype, hull, first.crop
        )

    def _read(self, file: int, rows: Array, wanted: list[Extent], out: Array) -> None:
        for extent in wanted:
            offsets = self._offsets(rows, extent)
            if self.table.regular or (written := offsets >= 0).all():
                self._read_extent(file, offsets, extent, out)
                continue
            target = out[(slice(None), *extent.target)]
            target[~written] = self.table.fill
            if written.any():
                target[written] = self._stage(file, offsets[written], extent)

    def _offsets(self, rows: Array, extent: Extent) -> Array:
        """Where each row begins in the extent's chunk. It is negative if there is no chunk."""
        column = self.table.offsets[:, extent.cell]
        blocks = rows if self.depth == 1 else rows // self.depth
        offsets: Array = column[blocks]
        if self.depth > 1:
            within = (rows - blocks * self.depth) * self.row_bytes
            offsets += within if self.table.regular else np.where(offsets < 0, 0, within)
        return offsets

    def _read_extent(self, file: int, offsets: Array, extent: Extent, out: Array) -> None:
        if extent.crop is None and extent.place is not None:
            _read_hulls(file, offsets, extent, out, extent.place)
            return
        step = max(1, _MOST_STAGED // (len(extent.starts) * extent.length))
        for at in range(0, len(offsets), step):
            batch = slice(at, at + step)
            out[(batch, *extent.target)] = self._stage(file, offsets[batch], extent)

    def _stage(self, file: int, offsets: Array, extent: Extent) -> Array:
        hulls = scratch((len(offsets), *extent.hull), self.layout.dtype)
        _read_hulls(file, offsets, extent, hulls, 0)
        return hulls if extent.crop is None else hulls[(slice(None), *extent.crop)]

    def advise(self, rows: Array, box: Box) -> None:
        wanted = extents(*self.geometry, box)
        with descriptor(self.layout.path, self.stamp) as handle:
            assert handle.file is not None
            probes = (int(rows[len(rows) // 2]), int(rows[-1]))
            if all(in_memory(handle.file, self._last_byte(row, wanted[-1])) for row in probes):
                return
            # All extents go together, so that neighbouring chunks become one hint.
            offsets, lengths = np.hstack([self._byte_ranges(rows, extent) for extent in wanted])
            fetch_soon(handle.file, offsets[offsets >= 0], lengths[offsets >= 0])

    def _last_byte(self, row: int, extent: Extent) -> int:
        block, within = divmod(row, self.depth)
        chunk = int(self.table.offsets[block, extent.cell])
        if self.table.sizes is not None:
            return chunk + int(self.table.sizes[block, extent.cell]) - 1
        return chunk + within * self.row_bytes + int(extent.starts[-1]) + extent.length - 1

    def _byte_ranges(self, rows: Array, extent: Extent) -> tuple[Array, Array]:
        if self.table.sizes is not None:
            blocks = np.unique(rows // self.depth)
            return self.table.offsets[blocks, extent.cell], self.table.sizes[blocks, extent.cell]
        offsets = self._offsets(rows, extent)
        offsets = np.add.outer(offsets[offsets >= 0], extent.starts).ravel()
        return offsets, np.full(len(offsets), extent.length)


def _read_hulls(file: int, offsets: Array, extent: Extent, out: Array, place: int) -> None:
    """Read the extent's runs from each offset, end to end from the byte `place` of each row."""
    stride = out.strides[0]
    places = np.arange(place, place + len(out) * stride, stride)
    if len(extent.starts) == 1:
        offsets = offsets + extent.starts
    else:
        offsets = np.add.outer(offsets, extent.starts).ravel()
        places = np.add.outer(places, np.arange(len(extent.starts)) * extent.length).ravel()
    read_runs(file, offsets, places, extent.length, bytes_of(out))


def _is_one_run_like(extent: Extent, other: Extent) -> bool:
    """Whether it is one run in the file and in the box, and as long as the other's."""
    one_run = extent.place is not None and extent.crop is None and len(extent.starts) == 1
    return one_run and extent.length == other.length


class Filtered(Direct):
    """Reads compressed chunks."""

    def __init__(self, path: str, layout: DatasetLayout, owner: object, table: ChunkTable) -> None:
        super().__init__(path, layout, owner, table)
        itemsize = layout.dtype.itemsize
        large = math.prod(layout.shape) * itemsize >= _COMPILED_FROM
        filters = [entry.name for entry in layout.filters]
        self.decoder = Decoder(filters, itemsize, self.depth * self.row_bytes, large)
        if self.decoder.gives_flags and layout.dtype.kind in "iu":
            self.fills += (np.dtype(bool),)

    def locate(self, rows: Array, box: Box) -> Located | None:
        self._see_version()
        wanted = extents(*self.geometry, box)
        if not self._fill_rows_whole(wanted) or len(wanted) > _MOST_RUNS_A_ROW:
            return None
        if self.decoder.loop is None:
            return None
        assert self.table.sizes is not None
        chunks = rows[:, None], np.array([extent.cell for extent in wanted])
        offsets, sizes = self.table.offsets[chunks], self.table.sizes[chunks]
        return Located(offsets, sizes, self.decoder.size, self.dtype)

    def _fill_rows_whole(self, wanted: list[Extent]) -> bool:
        """Whether each chunk is wanted whole, as one run of bytes in one row."""
        return self.depth == 1 and all(one.complete and one.place is not None for one in wanted)

    def _read(self, file: int, rows: Array, wanted: list[Extent], out: Array) -> None:
        depth, size = self.depth, self.decoder.size
        if self._fill_rows_whole(wanted):
            memory, stride = bytes_of(out), out.strides[0]
            for extent in wanted:
                for place, row in zip(itertools.count(extent.place or 0, stride), rows.tolist()):
                    self._decode(file, row, extent.cell, memory[place : place + size])
            return
        blocks = rows // depth
        order = None if (blocks[1:] >= blocks[:-1]).all() else np.argsort(blocks, kind="stable")
        if order is not None:
            rows, blocks = rows[order], blocks[order]
        bounds = [0, *((blocks[1:] != blocks[:-1]).nonzero()[0] + 1).tolist(), len(rows)]
        whole = len(wanted) == 1 and wanted[0].complete and out.flags.c_contiguous
        for start, stop in itertools.pairwise(bounds):
            block = int(blocks[start])
            inner = rows[start:stop] - block * depth
            within: slice | Array = inner
            places = slice(start, stop) if order is None else order[start:stop]
            if stop - start == 1 or (inner[1:] - inner[:-1] == 1).all():
                if whole and order is None and stop - start == depth:
                    self._decode(file, block, wanted[0].cell, bytes_of(out[places]))
                    continue
                within = slice(inner[0], inner[-1] + 1)
            for extent in wanted:
                chunk = self._decode(file, block, extent.cell).view(self.dtype)
                source = chunk.reshape(self.table.shape)[(within, *extent.source)]
                out[(places, *extent.target)] = source
                del chunk, source  # So that the next chunk gets the same buffer.

    def _decode(self, file: int, block: int, cell: int, out: Array | None = None) -> Array:
        """The bytes of a chunk, in `out` if that is given."""
        table = self.table
        assert table.sizes is not None
        offset = table.offsets.item(block, cell)
        if out is None:
            out = scratch((self.decoder.size,), np.uint8)
        if offset < 0:
            out.view(self.layout.dtype)[...] = table.fill
            return out
        data = read_bytes(file, offset, table.sizes.item(block, cell))
        start = time.perf_counter()
        try:
            self.decoder.decode(data, out)
            return out
        except CorruptError as error:
            last = min((block + 1) * self.depth, self.layout.shape[0]) - 1
            raise unreadable(self.layout, block * self.depth, last, error) from None
        finally:
            clock.decoding += time.perf_counter() - start
