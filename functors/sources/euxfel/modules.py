"""Columns that put the modules of a detector side by side."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from ...columns.column import Column, Selection, Values
from ...columns.field import Field, Region, narrowed
from ...columns.program import Buffer, Program
from ...columns.stored import Stored, emit_read
from ...runtime.arrays import Array, is_masked
from ...runtime.buffers import scratch

# The mask of a module that is absent: every bit, so that any choice of bits excludes it.
ABSENT_BITS = -1


def _taken(values: Array, positions: Array) -> Array:
    """The entries of these trains, and zero for position -1."""
    return np.concatenate([values, np.zeros((1, *values.shape[1:]), values.dtype)])[positions]


def _runs(changes: Array, length: int) -> Iterator[tuple[int, int]]:
    """The bounds of the runs of rows, given for each pair of neighbours whether one ends."""
    bounds = [0, *(changes.nonzero()[0] + 1).tolist(), length]
    return zip(bounds[:-1], bounds[1:], strict=True)  # noqa: RUF007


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

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        entry, row, _ = self.locate(selection)
        index = selection.index[entry]
        if not self.inputs or not (
            self.complete or all(part.counts[index].all() for part in self.inputs)
        ):
            return super()._emit(program, selection)
        parts = [(part, part.first[index] + row) for part in self.inputs]
        return emit_read(program, self.field, parts)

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


class Absence(Column):
    """The mask of data that has none stored. `absent` has a flag for each train and module."""

    counts: Array

    def __init__(self, field: Field, counts: Array, absent: Array) -> None:
        # The data of an absent module is NaN or masked as it is, so no reader needs these bits.
        words = dataclasses.replace(field, dtype=np.dtype("u4"), units=None, mask_bits=0)
        super().__init__(words, counts)
        self.absent = absent
        most_absent = absent.sum(axis=tuple(range(1, absent.ndim))).max(initial=0)
        self.zero_part = 1 - int(most_absent) / max(math.prod(absent.shape[1:]), 1)

    def read(self, selection: Selection) -> Values:
        entry, _, counts = self.locate(selection)
        bits = np.where(self.absent[selection.index[entry]], ABSENT_BITS, 0).astype(np.uint32)
        bits = bits.reshape(bits.shape + (1,) * (1 + len(self.field.shape) - bits.ndim))
        return Values(np.broadcast_to(bits, (len(entry), *self.field.shape)), counts)

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        if self.absent[selection.index].any():
            return super()._emit(program, selection)
        return program.look_up(np.broadcast_to(np.uint32(0), (len(selection), *self.field.shape)))

    def narrow(self, region: Region) -> Absence:
        absent = self.absent if self.field.modules is None else self.absent[:, region[0]]
        return Absence(narrowed(self.field, region), self.counts, absent)

    def take(self, positions: Array) -> Absence:
        return Absence(self.field, _taken(self.counts, positions), _taken(self.absent, positions))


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
