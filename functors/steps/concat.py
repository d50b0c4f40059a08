"""The trains of several sources, one source after another."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Gap, Mapped, Selection, Values
from ..columns.field import Field, Name, Region, recorded_places
from ..columns.frames import NUMBERS, Combined, identity_of, places_of
from ..columns.identity import Identity
from ..columns.keys import masked_keys
from ..columns.masks import with_masks_alike
from ..columns.names import check_unused
from ..columns.objects import conform
from ..columns.program import Buffer, Gathered, Program
from ..columns.reindex import Reindexed, Take
from ..errors import DataError
from ..h5.beam import one_energy
from ..runtime.arrays import Array, concatenate, expand, occurrences, starts
from ..runtime.buffers import scratch
from .batches import ragged
from .fields import add_field, per_train_column
from .rearrange import narrow_shared
from .stack import gather

_MIX = np.uint64(0x9E3779B97F4A7C15)


class _Parts:
    """Which source each train comes from."""

    def __init__(self, sizes: Array, ids: Array) -> None:
        self.sizes = sizes
        self.first = starts(sizes)
        again = occurrences(ids)
        self.again = again.astype(np.uint64) if again.any() else None

    def split(self, index: Array) -> list[tuple[int, Array, Array]]:
        """For each source that is meant: its number, its entries, and their positions in it."""
        part = self.first.searchsorted(index, "right") - 1
        order = np.argsort(part, kind="stable")
        numbers, bounds = np.unique(part[order], return_index=True)
        return [
            (number, served, index[served] - self.first[number])
            for number, served in zip(numbers.tolist(), np.split(order, bounds)[1:], strict=True)
        ]

    def translate(self, selection: Selection) -> list[tuple[int, Array, Selection]]:
        requests = []
        for number, served, index in self.split(selection.index):
            row = None if selection.row is None else selection.row[served]
            inner = selection.inner(served, index, row)
            if self.again is not None:  # A train that comes again draws afresh.
                again = self.again[selection.index[served]] * _MIX
                inner.repeat = again if inner.repeat is None else inner.repeat * _MIX + again
            requests.append((number, served, inner))
        return requests

    def join(self, arrays: Sequence[Array | None]) -> Array:
        """A number for each train, which is 0 in the sources that have none."""
        pairs = zip(arrays, self.sizes.tolist(), strict=True)
        return np.concatenate([np.zeros(n, np.int64) if own is None else own for own, n in pairs])


class _OneSource:
    """A program of its own for one source, which serves some of a selection's `entries`."""

    def __init__(self, column: Column, entries: Array, inner: Selection, all_entries: int) -> None:
        self._entries = entries
        self._before = entries.searchsorted(np.arange(all_entries + 1)).tolist()
        made: list[Array] = []
        self._made = made  # An op that held `self` would keep the buffers alive in a cycle.
        self._program = Program()
        buffer = column.buffer_in(self._program, inner)
        self._program.add(lambda block: made.append(buffer.rows))

    def rows_of(self, block: slice) -> tuple[Array, Array] | None:
        """The entries of a block that are this source's, and their rows. None if there are none."""
        own = slice(self._before[block.start], self._before[block.stop])
        if own.start == own.stop:
            return None
        self._program.run(own)
        return self._entries[own], self._made.pop()


class _Chained(Combined):
    """One column for each source, or None for a source without data."""

    def __init__(self, columns: Sequence[Column | None], parts: _Parts, name: Name) -> None:
        real = {number: column for number, column in enumerate(columns) if column is not None}
        known = all(column.counts is not None for column in real.values())
        counts = parts.join([None if c is None else c.counts for c in columns]) if known else None
        super().__init__(_common(real, name), counts, real.values())
        self.columns = tuple(columns)
        self.parts = parts
        self.name = name
        self.zero_part = min(column.zero_part for column in real.values())
        if known and all(column.sweep is not None for column in real.values()):
            self.sweep = _Chained([column and column.sweep for column in columns], parts, name)

    def _requests(self, selection: Selection) -> list[tuple[Column, Array, Selection]]:
        requests = selection.once(self.parts, self.parts.translate)
        pairs = ((self.columns[number], served, inner) for number, served, inner in requests)
        return [(column, served, inner) for column, served, inner in pairs if column is not None]

    def _values(self, column: Column, inner: Selection) -> Values:
        array, counts = inner.get(column)
        if self.field.framed and not column.field.framed and inner.row is not None:
            array, counts = array[(inner.row == 0)[counts > 0]], counts * (inner.row == 0)
        return Values(conform(array, self.field, f"Field {self.name!r} of one source"), counts)

    def read(self, selection: Selection) -> Values:
        counts, first = np.zeros((2, len(selection)), np.int64)
        arrays: list[Array] = []
        rows = 0
        for column, served, inner in self._requests(selection):
            array, counts[served] = self._values(column, inner)
            first[served] = rows + starts(counts[served])
            rows += len(array)
            arrays.append(array)
        if not arrays:
            return Values(np.empty((0, *self.field.shape), self.field.dtype), counts)
        entry, row = expand(counts)
        array = arrays[0] if len(arrays) == 1 else concatenate(arrays)
        return Values(gather(array, first[entry] + row, None), counts)

    def items(self, selection: Selection) -> list[Any]:
        items: list[Any] = [Gap.MISSING] * len(selection)
        for column, served, inner in self._requests(selection):
            own = column.field
            if own.framed != self.field.framed or (
                own.dtype != self.field.dtype and not ragged([column])
            ):
                return super().items(selection)
            for entry, item in zip(served.tolist(), column.items(inner), strict=True):
                items[entry] = item
        return items

    def narrow(self, region: Region) -> Column:
        if any(column.field.shape != self.field.shape for column in self.inputs):
            return super().narrow(region)
        columns = [column and narrow_shared(column, region) for column in self.columns]
        return _Chained(columns, self.parts, self.name)

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        requests, field = self._requests(selection), self.field
        kinds = {(each.shape, each.dtype, each.framed) for each in (c.field for c in self.inputs)}
        if kinds != {(field.shape, field.dtype, field.framed)}:
            return super()._emit(program, selection)
        if len(requests) == 1:
            column, _, inner = requests[0]
            return column.buffer_in(program, inner)
        sources = [_OneSource(*request, len(selection)) for request in requests]
        buffer = program.buffer()

        def take_turns(block: slice) -> None:
            count = block.stop - block.start
            parts = [part for source in sources if (part := source.rows_of(block)) is not None]
            if len(parts) == 1:
                buffer.rows = parts[0][1]
                return
            mixed = Gathered(scratch((count, *field.shape), field.dtype))
            for entries, rows in parts:
                mixed.put(entries - block.start, rows)
            buffer.rows = mixed.array

        program.add(take_turns)
        return buffer

    def with_inputs(self, inputs: list[Column]) -> Column:
        others = iter(inputs)
        return _Chained([column and next(others) for column in self.columns], self.parts, self.name)

    def numbers(self, index: Array, row: Array) -> Array:
        result = row.copy()
        for number, served, own in self.parts.split(index):
            if (column := self.columns[number]) is not None:
                result[served] = column.numbers(own, row[served])
        return result

    def most_rows(self) -> Array | None:
        found = [None if column is None else column.most_rows() for column in self.columns]
        known = sum(most is not None for most in found) == len(self.inputs)
        return self.parts.join(found) if known else None

    def reads(self) -> dict[object, Array]:
        # The n-th stored columns of all sources share one array, so memory stays linear.
        lists = [list(column.reads().items()) if column else [] for column in self.columns]
        return {
            (self.parts, *(key for key, _ in layer)): self.parts.join([cost for _, cost in layer])
            for layer in itertools.zip_longest(*lists, fillvalue=(None, None))
        }

    def cuts(self) -> Array | None:
        found = [None if column is None else column.cuts() for column in self.columns]
        if all(cuts is None for cuts in found):
            return None
        return ~self.parts.join([None if cuts is None else ~cuts for cuts in found]).astype(bool)

    def advise(self, selection: Selection) -> None:
        for column, _, inner in self._requests(selection):
            column.advise(inner)


def source_numbers(column: Column, trains: int) -> Array:
    """For each train, a number that tells which of the sources of a `concat` it comes from."""
    numbers = _source_numbers(column)
    return np.zeros(trains, np.int64) if numbers is None or len(numbers) != trains else numbers


def _source_numbers(column: Column) -> Array | None:
    if isinstance(column, _Chained):
        lists, taken = [], 0
        for part, size in zip(column.columns, column.parts.sizes.tolist(), strict=True):
            own = np.zeros(size, np.int64) if part is None else source_numbers(part, size)
            lists.append(own + taken)
            taken += int(own.max(initial=0)) + 1
        return np.concatenate(lists)
    if not column.inputs:
        return getattr(column, "source_numbers", None)  # A cache has noted them.
    numbers = _source_numbers(column.inputs[0])
    if numbers is not None and isinstance(column, Reindexed) and isinstance(column.change, Take):
        positions = column.change.positions
        # Batches further in have trains of their own.
        return np.append(numbers, 0)[positions] if positions.max(initial=0) < len(numbers) else None
    return numbers


def _common(columns: dict[int, Column], name: Name) -> Field:
    """The field that holds the rows of all the columns, which must mean the same thing."""
    fields = {number: column.field for number, column in columns.items()}
    aspects = ["modules", "units"] if ragged(columns.values()) else ["shape", "modules", "units"]
    for aspect in aspects:
        given = [
            (n, getattr(f, aspect)) for n, f in fields.items() if getattr(f, aspect) is not None
        ]
        for number, value in given:
            if value != given[0][1]:
                raise DataError(
                    f"Field {name!r} has {aspect} {given[0][1]} in source {given[0][0]} but "
                    f"{value} in source {number}. Make them agree, or leave it out with select()."
                )
    types = {field.dtype for field in fields.values()}
    if len({dtype.kind in "US" for dtype in types if dtype.kind != "O"}) > 1:
        raise DataError(f"Field {name!r} holds text in some sources and numbers in others.")
    first = next(iter(fields.values()))
    coords = {
        axis: labels
        for axis, labels in first.coords.items()
        if all(np.array_equal(labels, field.coords.get(axis, ())) for field in fields.values())
    }
    dtype = first.dtype if len(types) == 1 else np.result_type(*types)
    framed = any(field.framed for field in fields.values())
    crops = first.crops if all(_cut_alike(first, field) for field in fields.values()) else None
    raw = next((field.raw for field in fields.values() if field.raw), None)
    overflows = any(field.overflows for field in fields.values())
    first = dataclasses.replace(
        first,
        has_gaps=any(field.has_gaps for field in fields.values()),
        photon_energy=one_energy([field.photon_energy for field in fields.values()]),
    )
    return dataclasses.replace(
        first, dtype=dtype, framed=framed, coords=coords, crops=crops, raw=raw, overflows=overflows
    )


def _cut_alike(first: Field, second: Field) -> bool:
    if first.crops == () and second.crops == ():
        return True
    one, other = recorded_places(first), recorded_places(second)
    if one is None or other is None:
        return False
    return one[0] == other[0] and np.array_equal(one[1], other[1])


def chained(*bundles: Bundle, ids: Array) -> Bundle:
    parts = _Parts(np.array([len(bundle.ids) for bundle in bundles], np.int64), ids)
    real = {n: b for n, b in enumerate(bundles) if b.present().any() and not b.fields_unknown}
    real = real or {0: bundles[0]}
    real = dict(zip(real, with_masks_alike(list(real.values())), strict=True))
    lead_number, lead = next(iter(real.items()))
    for number, bundle in real.items():
        for name in sorted(set(lead.visible) ^ set(bundle.visible), key=str)[:1]:
            has, lacks = (lead_number, number) if name in lead.visible else (number, lead_number)
            raise DataError(
                f"Source {has} has a field {name!r} that source {lacks} lacks. Give them the same "
                "fields with select() and rename()."
            )
    columns: dict[Name, Column] = {}
    for name in lead.columns:
        if all(name in bundle.columns for bundle in real.values()):
            own = [real[n].columns[name] if n in real else None for n in range(len(bundles))]
            columns[name] = _Chained(own, parts, name)
    gates = [bundle.dropped for bundle in bundles]
    return dataclasses.replace(
        lead,
        ids=ids,
        columns=columns,
        dropped=_Chained(gates, parts, "dropped") if any(gates) else None,
        lost=dict(sum((Counter(bundle.lost) for bundle in bundles), Counter[str]())),
        identities=_identities(real, columns, parts),
        unpaired=dict(sum((Counter(bundle.unpaired) for bundle in bundles), Counter[str]())),
    )


def _identities(
    bundles: Mapping[int, Bundle], names: Iterable[Name], parts: _Parts
) -> dict[Name, Identity]:
    """The identity of each field for which one of the sources has noted any."""
    identities = {}
    for name in names:
        if not any(name in bundle.identities for bundle in bundles.values()):
            continue
        own = {number: identity_of(bundle, name) for number, bundle in bundles.items()}
        numbers = range(len(parts.sizes))
        places = pulse_ids = None
        if any(each.places for each in own.values()):
            columns = [places_of(bundles[n], name) if n in own else None for n in numbers]
            places = _Chained(columns, parts, "frame")
        if any(each.pulse_ids for each in own.values()):
            columns = [_as_int64(own[n].pulse_ids) if n in own else None for n in numbers]
            pulse_ids = _Chained(columns, parts, "pulseId")
        labels = {each.labelled_by for each in own.values()}
        identities[name] = Identity(places, pulse_ids, labels.pop() if len(labels) == 1 else None)
    return identities


def _as_int64(pulse_ids: Column | None) -> Column | None:
    """Signed and unsigned IDs together would become floats."""
    if pulse_ids is None or pulse_ids.field.dtype == np.int64:
        return pulse_ids
    return Mapped(pulse_ids, masked_keys, NUMBERS)


def with_source_labels(bundle: Bundle, name: str, labels: Array, sizes: Array) -> Bundle:
    """Add a field that holds ``labels[n]`` for the ``sizes[n]`` trains of source ``n``."""
    remedy = "Give label= another name."
    check_unused(name, bundle.columns, remedy)
    labelled = add_field(bundle, name, per_train_column(bundle, labels.repeat(sizes)), remedy)
    if len(bundle.visible) == 1 and bundle.find("data") is None:
        # "data" stood for the only field, and goes on doing so.
        aliases = {**bundle.aliases, "data": bundle.visible[0]}
        return dataclasses.replace(labelled, aliases=aliases)
    return labelled
