"""Columns that put the modules of a detector side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from ..core.arrays import Array, is_masked
from ..core.buffers import scratch
from ..core.column import Column, Fill, Selection, Values
from ..core.field import Field, Region, narrowed
from ..core.stored import Store, Stored
from ..declared import fingerprinted

# The mask of a module that is absent: every bit, so that any choice of bits excludes it.
ABSENT_BITS = -1
_LEAST_FRAME_BYTES = 1 << 15


def _taken(values: Array, positions: Array) -> Array:
    """The entries of these trains, and zero for position -1."""
    return np.concatenate([values, np.zeros((1, *values.shape[1:]), values.dtype)])[positions]


def _runs(changes: Array, length: int) -> Iterator[tuple[int, int]]:
    """The bounds of the runs of rows, given for each pair of neighbours whether one ends."""
    bounds = [0, *(changes.nonzero()[0] + 1).tolist(), length]
    return zip(bounds[:-1], bounds[1:], strict=True)  # noqa: RUF007


@fingerprinted("Modules", "blank complete")
class Modules(Column):
    """One key of each module. Each is read straight into its place in the rows.

    An absent module is filled with `blank` if that is given, and else is NaN or masked. The
    field has no module axis once a single module has been indexed.
    """

    counts: Array
    inputs: tuple[Stored, ...]

    def __init__(
        self, field: Field, counts: Array, parts: Sequence[Stored], blank: int | None = None
    ) -> None:
        super().__init__(field, counts, parts)
        self.blank = blank
        self.complete = all(np.array_equal(part.counts, counts) for part in parts)

    def read(self, selection: Selection) -> Values:
        entry, row, counts = self.locate(selection)
        index = selection.index[entry]
        out = scratch((len(row), *self.field.shape), self.field.dtype)
        planes = out if self.field.modules is not None else out[:, None]
        mask = None
        for place, part in enumerate(self.inputs):
            rows = part.first[index] + row
            if self.complete or (there := part.counts[index] > 0).all():
                part.fill(rows, planes[:, place])
                continue
            for start, stop in _runs(there[1:] != there[:-1], len(rows)):
                plane = planes[start:stop, place]
                if there[start]:
                    part.fill(rows[start:stop], plane)
                elif self.blank is not None:
                    plane[...] = np.array(self.blank).astype(out.dtype)
                elif out.dtype.kind in "fc":
                    plane[...] = np.nan
                else:
                    mask = np.zeros(planes.shape, bool) if mask is None else mask
                    plane[...], mask[start:stop, place] = 0, True
        if mask is not None:
            return Values(np.ma.MaskedArray(out, mask.reshape(out.shape)), counts)
        return Values(out, counts)

    def filler(self, selection: Selection) -> Fill | None:
        entry, row, _ = self.locate(selection)
        index = selection.index[entry]
        if not self.complete and not all(part.counts[index].all() for part in self.inputs):
            return None
        fills = [part.filler_of(part.first[index] + row) for part in self.inputs]

        def fill(run: slice, out: Array) -> None:
            planes = out if self.field.modules is not None else out[:, None]
            for place, each in enumerate(fills):
                each(run, planes[:, place])

        return fill

    def narrow(self, region: Region) -> Modules:
        parts, within = self.inputs, region
        if self.field.modules is not None:
            places = [region[0]] if isinstance(region[0], int) else region[0]
            parts, within = tuple(parts[place] for place in places), region[1:]
        narrow = [part.narrow(within) for part in parts]
        return Modules(narrowed(self.field, region), self.counts, narrow, self.blank)

    def take(self, positions: Array) -> Modules:
        parts = [part.take(positions) for part in self.inputs]
        return Modules(self.field, _taken(self.counts, positions), parts, self.blank)


@fingerprinted("Absence", "absent")
class Absence(Column):
    """The mask of data that has none stored. `absent` has a flag for each train and module."""

    counts: Array

    def __init__(self, field: Field, counts: Array, absent: Array) -> None:
        super().__init__(dataclasses.replace(field, dtype=np.dtype("u4"), units=None), counts)
        self.absent = absent

    def read(self, selection: Selection) -> Values:
        entry, _, counts = self.locate(selection)
        bits = np.where(self.absent[selection.index[entry]], ABSENT_BITS, 0).astype(np.uint32)
        bits = bits.reshape(bits.shape + (1,) * (1 + len(self.field.shape) - bits.ndim))
        return Values(np.broadcast_to(bits, (len(entry), *self.field.shape)), counts)

    def items(self, selection: Selection) -> list[Any]:
        """A kernel may change its data. The pages of ``np.zeros`` cost nothing until it does."""
        items = super().items(selection)
        for entry, index in enumerate(selection.index.tolist()):
            if isinstance(items[entry], np.ndarray):
                items[entry] = np.zeros(items[entry].shape, np.uint32)
                items[entry][:, self.absent[index]] = np.iinfo(np.uint32).max
        return items

    def narrow(self, region: Region) -> Absence:
        absent = self.absent if self.field.modules is None else self.absent[:, region[0]]
        return Absence(narrowed(self.field, region), self.counts, absent)

    def take(self, positions: Array) -> Absence:
        return Absence(self.field, _taken(self.counts, positions), _taken(self.absent, positions))


@fingerprinted("FromAnyModule", "stages")
class FromAnyModule(Column):
    """One value a frame, such as its cell ID, from the first module that has the train.

    With several `stages`, a train repeats its frames in each, and only the first has labels.
    """

    counts: Array
    inputs: tuple[Stored, ...]

    def __init__(self, parts: Sequence[Stored], stages: int = 1) -> None:
        counts = np.zeros_like(parts[0].counts)
        own: list[Stored] = []
        for part in parts:
            mine = np.where(counts > 0, 0, part.counts)
            if mine.any() or not own:
                own.append(Stored(part.store, part.stored_field, part.first, mine, part.region))
            counts += mine
        super().__init__(parts[0].field, counts, own)
        self.stages = stages

    def read(self, selection: Selection) -> Values:
        entry, row, counts = self.locate(selection)
        index = selection.index[entry]
        if self.stages > 1:
            row = row % (self.counts[index] // self.stages)
        out = np.empty((len(row), *self.field.shape), self.field.dtype)
        for part in self.inputs:
            mine = (part.counts[index] > 0).nonzero()[0]
            values = np.empty((len(mine), *out.shape[1:]), out.dtype)
            part.fill(part.first[index[mine]] + row[mine], values)
            out[mine] = values
        return Values(out, counts)

    def take(self, positions: Array) -> FromAnyModule:
        return FromAnyModule([part.take(positions) for part in self.inputs], self.stages)


@fingerprinted("MaskedOut", "bits value")
class MaskedOut(Column):
    """Data with `value` wherever the mask has any of `bits` (None for all)."""

    def __init__(self, data: Column, mask: Column, bits: Any, value: Any) -> None:
        super().__init__(data.field, data.counts, [data, mask])
        self.bits = bits
        self.value = value

    def read(self, selection: Selection) -> Values:
        # Not through the selection, as both arrays are changed here.
        (array, counts), (mask, _) = (column.read(selection) for column in self.inputs)
        if self.bits is not None:
            mask &= np.array(self.bits).astype(mask.dtype)
        np.putmask(array.data if is_masked(array) else array, mask != 0, self.value)  # type: ignore[arg-type]
        return Values(array, counts)

    def narrow(self, region: Region) -> Self:
        return self._over(*(column.narrow(region) for column in self.inputs))

    def take(self, positions: Array) -> Self:
        return self._over(*(column.take(positions) for column in self.inputs))

    def _over(self, data: Any, mask: Any) -> Self:
        return type(self)(data, mask, self.bits, self.value)


@fingerprinted("Cells", "cells chunk_rows compressed coupled trains")
class Cells(Store):
    """The frames of a store whose rows are trains with an axis of `cells`.

    `packed` is the shape of that store's chunks, if they are compressed.
    """

    def __init__(self, trains: Store, cells: int, packed: tuple[int, ...] | None) -> None:
        self.trains = trains
        self.cells = cells
        self.compressed = packed is not None
        self.coupled = packed is not None and packed[0] * packed[1] > 1
        self.chunk_rows = packed[0] * cells if packed is not None and packed[0] > 1 else 1

    def read(self, rows: Array, box: tuple[range, ...], out: Array) -> None:
        train, cell = np.divmod(rows, self.cells)
        if self.coupled or out[:1].nbytes < _LEAST_FRAME_BYTES:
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
