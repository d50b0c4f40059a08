"""Reading a dataset's bytes straight from its file."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from typing import Any

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.buffers import scratch
from ..runtime.clock import clock
from .chunks import DOUBTFUL, list_chunks
from .decode import CorruptError, Decoder
from .extents import Tile, tiles
from .files import decoded, descriptor, truncated
from .layout import Layout
from .library import Box, Reader, unreadable
from .runs import REQUEST_BYTES, bytes_of, fetch_soon, in_memory, read_bytes, read_listed, read_runs

_MOST_STAGED = 4 << 20
_COMPILED_FROM = 1 << 20
# Enough for a 32 MB chunk, its mask and its gain from each of eight modules.
_MOST_DECODED_BYTES = 512 << 20
_MOST_DECODED_STACKS = 128


class Direct(Reader):
    """Reads unfiltered data: only the bytes that are wanted, into the caller's memory."""

    def __init__(self, path: str, layout: Layout, owner: object, dataset: Any) -> None:
        super().__init__(path, layout, owner)
        assert layout.stamp is not None
        self.stamp = layout.stamp
        self.table = list_chunks(dataset, layout)
        self.depth = self.table.shape[0]
        self.geometry = (layout.shape[1:], self.table.shape[1:], layout.dtype.itemsize)
        self.row_bytes = math.prod(self.table.shape[1:]) * layout.dtype.itemsize

    def read(self, rows: Array, box: Box, out: Array) -> None:
        table, wanted = self.table, tiles(*self.geometry, box)
        if not table.regular and (table.offsets[np.unique(rows // self.depth)] == DOUBTFUL).any():
            return super().read(rows, box, out)
        with descriptor(self.layout.path, self.stamp) as handle:
            try:
                self._read(handle.file, rows, wanted, out)
            except EOFError:
                raise truncated(self.layout.path) from None
            except DataError:
                raise
            except OSError as error:
                raise DataError(f"{self.layout} cannot be read: {error}") from error

    def runs(self, rows: Array, box: Box) -> Array | None:
        """Where the box of each row begins in the file, if it is one long run of plain bytes."""
        tile, *others = tiles(*self.geometry, box)
        plain = self.table.regular and not self.layout.filters and tile.crop is None
        if not plain or others or len(tile.starts) > 1 or tile.length < REQUEST_BYTES:
            return None
        offsets: Array = self._offsets(rows, tile) + tile.starts
        return offsets

    def read_at(self, offsets: list[int], out: Array) -> None:
        """Read rows from where `runs` found them. Its errors are not worded for users."""
        stride = out.strides[0]
        places, lengths = range(0, len(out) * stride, stride), [out.nbytes // len(out)] * len(out)
        with descriptor(self.layout.path, self.stamp) as handle:
            read_listed(handle.file, offsets, places, lengths, bytes_of(out).data)

    def _read(self, file: int, rows: Array, wanted: list[Tile], out: Array) -> None:
        for tile in wanted:
            offsets = self._offsets(rows, tile)
            if self.table.regular or (written := offsets >= 0).all():
                self._read_tile(file, offsets, tile, out)
                continue
            target = out[(slice(None), *tile.target)]
            target[~written] = self.table.fill
            if written.any():
                target[written] = self._stage(file, offsets[written], tile)

    def _offsets(self, rows: Array, tile: Tile) -> Array:
        """Where each row begins in the tile's chunk. It is negative if there is no chunk."""
        column = self.table.offsets[:, tile.cell]
        blocks = rows if self.depth == 1 else rows // self.depth
        offsets: Array = column[blocks]
        if self.depth > 1:
            within = (rows - blocks * self.depth) * self.row_bytes
            offsets += within if self.table.regular else np.where(offsets < 0, 0, within)
        return offsets

    def _read_tile(self, file: int, offsets: Array, tile: Tile, out: Array) -> None:
        if tile.crop is None and tile.place is not None:
            _read_hulls(file, offsets, tile, out, tile.place)
            return
        step = max(1, _MOST_STAGED // (len(tile.starts) * tile.length))
        for at in range(0, len(offsets), step):
            batch = slice(at, at + step)
            out[(batch, *tile.target)] = self._stage(file, offsets[batch], tile)

    def _stage(self, file: int, offsets: Array, tile: Tile) -> Array:
        hulls = scratch((len(offsets), *tile.hull), self.layout.dtype)
        _read_hulls(file, offsets, tile, hulls, 0)
        return hulls if tile.crop is None else hulls[(slice(None), *tile.crop)]

    def advise(self, rows: Array, box: Box) -> None:
        wanted = tiles(*self.geometry, box)
        with descriptor(self.layout.path, self.stamp) as handle:
            probes = (int(rows[len(rows) // 2]), int(rows[-1]))
            if not all(in_memory(handle.file, self._last_byte(row, wanted[-1])) for row in probes):
                for tile in wanted:
                    offsets, lengths = self._extents(rows, tile)
                    fetch_soon(handle.file, offsets[offsets >= 0], lengths[offsets >= 0])

    def _last_byte(self, row: int, tile: Tile) -> int:
        block, within = divmod(row, self.depth)
        chunk = int(self.table.offsets[block, tile.cell])
        if self.table.sizes is not None:
            return chunk + int(self.table.sizes[block, tile.cell]) - 1
        return chunk + within * self.row_bytes + int(tile.starts[-1]) + tile.length - 1

    def _extents(self, rows: Array, tile: Tile) -> tuple[Array, Array]:
        if self.table.sizes is not None:
            blocks = np.unique(rows // self.depth)
            return self.table.offsets[blocks, tile.cell], self.table.sizes[blocks, tile.cell]
        offsets = self._offsets(rows, tile)
        offsets = np.add.outer(offsets[offsets >= 0], tile.starts).ravel()
        return offsets, np.full(len(offsets), tile.length)


def _read_hulls(file: int, offsets: Array, tile: Tile, out: Array, place: int) -> None:
    """Read the tile's runs from each offset, end to end from the byte `place` of each row."""
    stride = out.strides[0]
    places = np.arange(place, place + len(out) * stride, stride)
    if len(tile.starts) == 1:
        offsets = offsets + tile.starts
    else:
        offsets = np.add.outer(offsets, tile.starts).ravel()
        places = np.add.outer(places, np.arange(len(tile.starts)) * tile.length).ravel()
    read_runs(file, offsets, places, tile.length, bytes_of(out))


@dataclasses.dataclass
class _Kept:
    """The decoded chunks that hold one block of rows, by cell."""

    reader: Filtered
    block: int
    chunks: dict[int, Array] = dataclasses.field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return len(self.chunks) * self.reader.decoder.size


class Filtered(Direct):
    """Reads compressed chunks. One that is used only in part is kept for the next read."""

    def __init__(self, path: str, layout: Layout, owner: object, dataset: Any) -> None:
        super().__init__(path, layout, owner, dataset)
        itemsize = layout.dtype.itemsize
        large = math.prod(layout.shape) * itemsize >= _COMPILED_FROM
        filters = [entry.name for entry in layout.filters]
        self.decoder = Decoder(filters, itemsize, self.depth * self.row_bytes, large)

    def _read(self, file: int, rows: Array, wanted: list[Tile], out: Array) -> None:
        depth, size = self.depth, self.decoder.size
        if depth == 1 and all(tile.complete and tile.place is not None for tile in wanted):
            memory, stride = bytes_of(out), out.strides[0]
            for tile in wanted:
                for place, row in zip(itertools.count(tile.place or 0, stride), rows.tolist()):
                    self._decode(file, row, tile.cell, memory[place : place + size])
            return
        blocks = rows // depth
        order = None if (blocks[1:] >= blocks[:-1]).all() else np.argsort(blocks, kind="stable")
        if order is not None:
            rows, blocks = rows[order], blocks[order]
        bounds = [0, *((blocks[1:] != blocks[:-1]).nonzero()[0] + 1).tolist(), len(rows)]
        whole = len(wanted) == 1 and wanted[0].complete and out.flags.c_contiguous
        for start, stop in itertools.pairwise(bounds):
            block = int(blocks[start])
            within: Any = rows[start:stop] - block * depth
            places = slice(start, stop) if order is None else order[start:stop]
            if stop - start == 1 or (within[1:] - within[:-1] == 1).all():
                if whole and order is None and stop - start == depth:
                    self._decode(file, block, wanted[0].cell, bytes_of(out[places]))
                    continue
                within = slice(within[0], within[-1] + 1)
            for tile in wanted:
                source = (within, *tile.source)
                out[(places, *tile.target)] = self._chunk(file, block, tile.cell)[source]

    def _decode(self, file: int, block: int, cell: int, out: Array | None = None) -> Array:
        """The bytes of a chunk, in `out` if that is given."""
        table = self.table
        assert table.sizes is not None
        offset = table.offsets.item(block, cell)
        if offset < 0:
            out = scratch((self.decoder.size,), np.uint8) if out is None else out
            out.view(self.layout.dtype)[...] = table.fill
            return out
        data = read_bytes(file, offset, table.sizes.item(block, cell))
        start = time.perf_counter()
        try:
            return self.decoder.decode(data, out)
        except CorruptError as error:
            last = min((block + 1) * self.depth, self.layout.shape[0]) - 1
            raise unreadable(self.layout, block * self.depth, last, error) from None
        finally:
            clock.decoding += time.perf_counter() - start

    def _chunk(self, file: int, block: int, cell: int) -> Array:
        """A decoded chunk. Each thread keeps those of its latest block of each stack."""
        cache = decoded.chunks
        kept = cache.pop(self.owner, None)
        if kept is None or kept.reader is not self or kept.block != block:
            kept = _Kept(self, block)
        cache[self.owner] = kept
        chunk: Array | None = kept.chunks.get(cell)
        if chunk is None:
            room = _MOST_DECODED_BYTES - self.decoder.size
            while len(cache) > 1 and (
                len(cache) > _MOST_DECODED_STACKS or sum(k.nbytes for k in cache.values()) > room
            ):
                del cache[next(iter(cache))]
            chunk = (
                self._decode(file, block, cell).view(self.layout.dtype).reshape(self.table.shape)
            )
            if not kept.chunks or kept.nbytes <= room:
                kept.chunks[cell] = chunk
        return chunk
