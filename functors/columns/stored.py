"""Columns whose rows lie ready in an array or in files."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from ..runtime.arrays import Array, is_masked, starts
from ..runtime.buffers import scratch
from ..runtime.clock import clock
from .column import Column, Fill, Selection, Values
from .field import Field, Region, as_index, compose, narrowed, whole
from .program import Buffer, Program
from .traits import Traits


class Store:
    """Numbered rows of one shape and type. It pickles without open handles.

    `compressed` says whether part of a row costs as much as all of it, `multi_row_chunks` whether
    several rows are compressed together, and `chunk_rows` the multiple at which shares begin.
    `checks_in_prepare` says that only `prepare` notices a change, as the `files` are folders.
    `casts` says that it can read into an array of another type.
    """

    compressed = False
    multi_row_chunks = False
    chunk_rows = 1
    checks_in_prepare = False
    casts = False

    @property
    def chunk_shape(self) -> tuple[int, ...] | None:
        """The shape, rows first, of what must be decoded whole. None if nothing is compressed."""
        return None

    def read(self, rows: Array, box: tuple[range, ...], out: Array) -> None:
        """Fill ``out[i]`` with the `box` of row ``rows[i]``.

        Rows come in any order and may repeat. Each ``out[i]`` is contiguous, but `out` itself
        may be strided along its first axis.
        """
        raise NotImplementedError

    def filler(self, rows: Array, box: tuple[range, ...]) -> Fill:
        """`read` for runs of these rows. A store may look them all up beforehand."""
        return lambda run, out: self.read(rows[run], box, out)

    def prepare(self, first: Array, counts: Array) -> None:
        """Do what workers should inherit, before these runs of rows are read."""

    def advise(self, rows: Array, box: tuple[range, ...]) -> None:
        """Hint that these rows will be read soon."""

    def files(self) -> tuple[str, ...]:
        """The files that hold the rows."""
        return ()


class Stored(Column):
    """A store and its index: train ``i`` owns ``counts[i]`` rows from ``first[i]``.

    `field` describes the store's whole rows, of which `region` is read.
    """

    counts: Array

    def __init__(
        self, store: Store, field: Field, first: Array, counts: Array, region: Region | None = None
    ) -> None:
        self.region = whole(field.shape) if region is None else region
        super().__init__(narrowed(field, self.region), counts, own=Traits(stores=(store,)))
        self.store = store
        self.stored_field = field
        self.first = first
        self._box = tuple(p if isinstance(p, range) else range(p, p + 1) for p in self.region)
        self._restore = (
            slice(None),
            *(slice(None) if isinstance(part, range) else None for part in self.region),
        )

    def read(self, selection: Selection) -> Values:
        rows, counts = self._rows(selection)
        out = scratch((len(rows), *self.field.shape), self.field.dtype)
        self.fill(rows, out)
        return Values(out, counts)

    def fill(self, rows: Array, out: Array) -> None:
        """Read the region of these rows of the store into `out`."""
        if out.size:
            start = time.perf_counter()
            self.store.read(rows, self._box, out[self._restore])
            clock.reading += time.perf_counter() - start

    @property
    def decodes_to_flags(self) -> bool:
        """Whether bools are quicker to read than the values, as for a compressed mask."""
        is_mask = self.field.dtype.kind in "iu" and self.field.dtype.itemsize in (2, 4)
        return is_mask and not self.traits.slight and self.store.casts and self.store.compressed

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        return emit_read(program, self.field, [(self, self._rows(selection)[0])])

    def narrow(self, region: Region) -> Stored:
        region = compose(self.region, region)
        return type(self)(self.store, self.stored_field, self.first, self.counts, region)

    def take(self, positions: Array) -> Stored:
        # Position -1 finds the appended empty train.
        first, counts = (np.append(index, 0)[positions] for index in (self.first, self.counts))
        return type(self)(self.store, self.stored_field, first, counts, self.region)

    def reads(self) -> dict[object, Array]:
        return {self: self.counts * self.field.nbytes}

    def cuts(self) -> Array | None:
        rows = self.store.chunk_rows
        return self.first % rows == 0 if rows > 1 else None

    def prepare(self) -> None:
        self.store.prepare(self.first, self.counts)

    def advise(self, selection: Selection) -> None:
        self.store.advise(self._rows(selection)[0], self._box)

    def files(self) -> tuple[str, ...]:
        return self.store.files()

    def _rows(self, selection: Selection) -> tuple[Array, Array]:
        entry, row, counts = self.locate(selection)
        return self.first[selection.index[entry]] + row, counts


def emit_read(program: Program, field: Field, parts: Sequence[tuple[Stored, Array]]) -> Buffer:
    """Add the op that reads each block into memory of its own.

    Each of the `parts`, such as a detector's modules, has its rows in its store. They are all
    looked up now, and come to lie side by side in the rows of `field`.
    """
    buffer, shape = program.buffer(private=True), field.shape
    gives_flags = all(part.decodes_to_flags for part, _ in parts)
    fills = [part.store.filler(rows, part._box) for part, rows in parts if field.size]
    part_shape = tuple(map(len, parts[0][0]._box))
    box = (-1, *part_shape)
    one_part = Buffer()

    def read(block: slice) -> None:
        if buffer.is_taken_in_parts and buffer.is_private:
            return
        start = time.perf_counter()
        as_flags = gives_flags and buffer.is_taken_as_flags and buffer.is_private
        buffer.rows = rows = buffer.memory(block, shape, bool if as_flags else field.dtype)
        if len(fills) == 1:
            fills[0](block, rows.reshape(box))
        else:
            for place, fill in enumerate(fills):
                fill(block, rows.reshape(-1, len(fills), *part_shape)[:, place])
        clock.reading += time.perf_counter() - start

    def read_part(block: slice, place: int) -> Array:
        start = time.perf_counter()
        rows = one_part.memory(block, part_shape, field.dtype)
        fills[place](block, rows)
        clock.reading += time.perf_counter() - start
        return rows

    if fills:
        buffer.read_part = read_part
    program.add(read)
    return buffer


class ArrayStore(Store):
    """Rows along the first axis of an array."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def read(self, rows: Array, box: tuple[range, ...], out: Array) -> None:
        array = self.array[(slice(None), *as_index(box))]
        if len(rows) == 1 or (rows[1:] - rows[:-1] == 1).all():
            out[...] = array[rows[0] : rows[-1] + 1]
        else:
            out[...] = array[rows]


class Masked(Column):
    """The values and the mask of a masked array."""

    def __init__(self, values: Column, mask: Column) -> None:
        super().__init__(values.field, values.counts, [values, mask])

    def read(self, selection: Selection) -> Values:
        values, mask = (selection.get(column) for column in self.inputs)
        return Values(np.ma.MaskedArray(values.array, mask.array), values.counts)

    def narrow(self, region: Region) -> Masked:
        return Masked(*(column.narrow(region) for column in self.inputs))


def array_column(array: Array, counts: Array | None = None, field: Field | None = None) -> Column:
    """A column of rows in memory: one a train, or `counts` of them."""
    if field is None:
        field = Field(array.shape[1:], array.dtype, framed=counts is not None)
    if counts is None:
        counts = np.ones(len(array), np.int64)
    if is_masked(array):
        flags = Field(field.shape, np.dtype(bool), field.framed)
        mask = array_column(np.ma.getmaskarray(array), counts, flags)
        return Masked(array_column(np.asarray(array), counts, field), mask)
    return Stored(ArrayStore(array), field, starts(counts), counts)
