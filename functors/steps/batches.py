"""Batches and windows: trains that each hold several trains of their source."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from ..columns.bundle import Bundle, Prober, probe_here
from ..columns.column import Column, Gap, Mapped, Selection, Values, crop, walk
from ..columns.events import EventRows
from ..columns.field import Field, Name, Region, whole
from ..columns.masks import mask_facts
from ..columns.objects import Loose
from ..columns.source import Source
from ..errors import DataError
from ..runtime.arrays import Array, expand, starts
from ..runtime.buffers import private_copy
from .apply import gated
from .fields import FLAG, add_field, has_data
from .order import Spacing, batches, entries
from .stack import filler, gather, mismatch, ranks, stack

VALID_REMEDY = "Rename it, or pass valid='another name'."


class _Slots(NamedTuple):
    """The request to the source, each slot's entry in it (or -1), and the slots of each entry."""

    inner: Selection
    entry: Array
    sizes: Array


class Groups:
    """Group ``i`` has ``sizes[i]`` slots. `members` lists the train in each, or -1 for padding.

    A batch has a row for each slot. A window, whose `length` is set, is one row.
    """

    def __init__(self, members: Array, sizes: Array, length: int | None = None) -> None:
        self.members = members
        self.sizes = sizes
        self.length = length
        self.first = starts(sizes)

    def translate(self, selection: Selection) -> _Slots:
        sizes = self.sizes[selection.index]
        if selection.row is None or self.length is not None:
            served, slot = expand(sizes)
        else:
            sizes = (selection.row < sizes).astype(np.int64)
            served = sizes.nonzero()[0]
            slot = selection.row[served]
        members = self.members[self.first[selection.index[served]] + slot]
        there = members >= 0
        served, members, entry = served[there], members[there], ranks(there)[:-1]
        if self.length is not None and selection.repeat is None:  # Overlaps are read once.
            members, once, again = np.unique(members, return_index=True, return_inverse=True)
            served, entry = served[once], np.append(again, -1)[entry]
        return _Slots(selection.inner(served, members), entry, sizes)

    def fold(self, operation: np.ufunc, values: Array, padding: int = 0) -> Array:
        """Reduce a number for each train of the source to one for each group."""
        result: Array = operation.reduceat(np.append(values, padding)[self.members], self.first)
        return result


class Grouped(Column):
    """A field of each member, stacked. `frames` is the members' number of rows, if it has them.

    Where the members' shapes may vary, kernels get each group in its own shape, and only `read`
    insists that all agree.
    """

    def __init__(
        self,
        column: Column,
        groups: Groups,
        ids: Array,
        name: Name,
        frames: int = 0,
        stacked: bool = True,
        fill: object = None,
    ) -> None:
        own = column.field
        lead: tuple[int, ...] = ()
        if groups.length is not None:
            lead += (groups.length,)
        if own.framed:
            lead += (frames,)
        field = (
            Field(lead + own.shape, own.dtype, units=own.units, **mask_facts(own)) if lead else own
        )
        counts = None
        if column.counts is not None:
            full = groups.sizes if groups.length is None else 1
            counts = (groups.fold(np.maximum, column.counts) > 0) * np.int64(full)
        super().__init__(dataclasses.replace(field, framed=groups.length is None), counts, [column])
        self.groups = groups
        self.ids = ids
        self.name = name
        self.frames = frames
        self.stacked = stacked
        self.fill = fill
        is_padded = column.counts is None or not np.append(column.counts, 0)[groups.members].all()
        if stacked and not is_padded:
            self.zero_part = column.zero_part
        self.ragged: bool = ragged([column]) or (
            own.framed and (column.counts is None or not np.isin(column.counts, (0, frames)).all())
        )
        filler((), own.dtype, fill)

    def _slots(self, selection: Selection) -> _Slots:
        return selection.once(self.groups, self.groups.translate)

    def read(self, selection: Selection) -> Values:
        inner, entry, sizes = self._slots(selection)
        array, counts = inner.get(self.inputs[0])
        if self.inputs[0].field.framed:
            self._check_frames(counts, inner)
            array = array.reshape(np.count_nonzero(counts), self.frames, *array.shape[1:])
        places = ranks(counts > 0)[entry]
        if self.counts is None:
            has = np.bincount(expand(sizes)[0], places >= 0, len(sizes)) > 0
        else:
            has = self.counts[selection.index] > 0
        array = gather(array, places[has.repeat(sizes)], self.fill)
        if self.groups.length is None:
            return Values(array, sizes * has)
        return Values(array.reshape(int(has.sum()), *self.field.shape), has.astype(np.int64))

    def _check_frames(self, counts: Array, inner: Selection) -> None:
        wrong = ((counts != self.frames) & (counts > 0)).nonzero()[0]
        if len(wrong):
            raise DataError(
                f"Train {self.ids[inner.index[wrong[0]]]} has {counts[wrong[0]]} rows of "
                f"{self.name!r} but the first train has {self.frames}, so their batches or windows "
                "are not rows of one shape. Choose equally many frames, or use apply() on them."
            )

    def items(self, selection: Selection) -> list[Any]:
        if self.stacked and not self.ragged:
            return super().items(selection)
        inner, entry, sizes = self._slots(selection)
        found = [None if item is Gap.MISSING else item for item in self.inputs[0].items(inner)]
        found.append(None)
        ids = [*self.ids[inner.index].tolist(), None]
        items: list[Any] = []
        for first, size in zip(starts(sizes).tolist(), sizes.tolist(), strict=True):
            own = entry[first : first + size].tolist()
            values = [found[at] for at in own]
            if all(value is None for value in values):
                items.append(Gap.MISSING)
            elif self.stacked:
                items.append(stack(values, [ids[at] for at in own], self.name, self.fill))
            else:
                items.append([private_copy(value) for value in values])
        return items

    def narrow(self, region: Region) -> Column:
        lead = len(region) - len(self.inputs[0].field.shape)
        column = crop(self.inputs[0], region[lead:])
        grouped = Grouped(
            column, self.groups, self.ids, self.name, self.frames, self.stacked, self.fill
        )
        return crop_lead(grouped, region[:lead])

    def reads(self) -> dict[object, Array]:
        costs = super().reads().items()
        return {(key, self.groups): self.groups.fold(np.add, cost) for key, cost in costs}

    def cuts(self) -> Array | None:
        cuts = super().cuts()
        return (
            None if cuts is None else np.append(cuts, True)[self.groups.members[self.groups.first]]
        )

    def advise(self, selection: Selection) -> None:
        self.inputs[0].advise(self._slots(selection).inner)


def crop_lead(column: Column, lead: Region) -> Column:
    """Cut the first axes of each row after reading, for a column whose others are narrowed."""
    region = lead + whole(column.field.shape[len(lead) :])
    return column if region == whole(column.field.shape) else Column.narrow(column, region)


def ragged(columns: Iterable[Column]) -> bool:
    """Whether kernels may get values from these columns that do not fit their fields."""
    return any(
        isinstance(c, Loose | EventRows) or (isinstance(c, Grouped) and c.ragged)
        for c in walk(columns)
    )


def grouped(
    bundle: Bundle,
    groups: Groups,
    ids: Array,
    stacked: bool,
    fill: object = None,
    probe: Prober | None = None,
) -> Bundle:
    columns: dict[Name, Column] = {}
    for name, column in bundle.columns.items():
        frames = _frames(bundle, column, groups, probe) if column.field.framed else 0
        own_fill = None if name in bundle.hidden else fill
        columns[name] = Grouped(column, groups, bundle.ids, name, frames, stacked, own_fill)
        if stacked and name not in bundle.hidden:
            _check_stackable(column, groups, bundle.ids, name)
    # The rows are now trains or windows, and no frames.
    return dataclasses.replace(bundle, ids=ids, columns=columns, dropped=None, identities={})


def _frames(bundle: Bundle, column: Column, groups: Groups, probe: Prober | None) -> int:
    """The rows in the first member that has any."""
    members = groups.members[groups.members >= 0]
    if column.counts is not None:
        counts = column.counts[members]
        return int(counts[(counts > 0).argmax()]) if len(counts) else 0
    probe = probe or probe_here  # Only events come without one.
    return probe(functools.partial(_rows_in, column), bundle, np.unique(members)) or 0


def _rows_in(column: Column, selection: Selection) -> int | None:
    [item] = column.items(selection)
    return None if item is Gap.MISSING else len(item)


def _check_stackable(column: Column, groups: Groups, ids: Array, name: Name) -> None:
    if column.counts is None or not column.field.framed:
        return
    most = groups.fold(np.maximum, column.counts)
    top = int(most.max(initial=0))
    least = groups.fold(np.minimum, np.where(column.counts > 0, column.counts, top), top)
    for group in (least < most).nonzero()[0][:1]:
        members = groups.members[groups.first[group] :][: groups.sizes[group]]
        members = members[(members >= 0) & (column.counts[members] > 0)]
        shapes = [(rows, *column.field.shape) for rows in column.counts[members].tolist()]
        raise mismatch(name, ids[members].tolist(), shapes)


def batch_groups(
    source: Source, size: int, remainder: bool, by_shape: bool | Name
) -> Groups | None:
    """The members of each batch, or None if only reading can tell."""
    if source._drops:
        return None
    members = source._with_data().nonzero()[0]
    if by_shape is False:
        full, rest = divmod(len(members), size)
        last = [rest] if remainder and rest else []
        sizes = np.array([size] * full + last, np.int64)
        return Groups(members[: sizes.sum()], sizes)
    if source._fixed is None:
        return None
    bundle = source._fixed
    columns = [bundle.column(name) for name in (bundle.visible if by_shape is True else [by_shape])]
    if ragged(columns):
        return None
    keys = zip(*(np.asarray(column.counts)[members].tolist() for column in columns), strict=True)
    lists = list(batches(zip(keys, members.tolist(), strict=True), size, remainder))
    members = np.array([member for own in lists for member in own], np.int64)
    return Groups(members, np.array([len(own) for own in lists], np.int64))


def window_groups(source: Source, spacing: Spacing, gaps: Literal["split", "bridge"]) -> Groups:
    """The members of each window, within runs of consecutive IDs unless `gaps` are bridged."""
    if gaps not in ("split", "bridge"):
        raise ValueError(f"gaps must be 'split' or 'bridge', not {gaps!r}.")
    members = source._present.nonzero()[0]
    ids = source.train_ids[members]
    breaks = np.zeros(max(len(ids) - 1, 0), bool)
    remedy = "Pass gaps='bridge' to take the trains as they come."
    if gaps == "split" and len(breaks):
        if ids.dtype.kind == "U":
            raise ValueError(f"The IDs are strings, so gaps cannot be found. {remedy}")
        breaks = (ids[1:] <= ids[:-1]) | (ids[1:] - ids[:-1] != 1)
    first = np.r_[0, breaks.nonzero()[0] + 1]
    sizes = np.diff(first, append=len(ids))
    number = spacing.number(sizes)
    if not entries(int(number.sum()) * spacing.length) and len(ids) >= spacing.length:
        raise DataError(
            f"No {spacing.length} trains in a row have consecutive IDs and data: train "
            f"{ids[first[1]]} follows {ids[first[1] - 1]}. {remedy}"
        )
    run, window = expand(number)
    places = spacing.places(sizes[run], spacing.first(sizes[run], window))
    members = np.where(places >= 0, members[first[run, None] + places], -1)
    return Groups(members.ravel(), np.full(len(run), spacing.length), spacing.length)


def anchor(spacing: Spacing) -> int:
    """The slot whose train gives a window its ID. It is never padding."""
    return 0 if spacing.pad == "end" else spacing.length - 1


def windows(
    bundle: Bundle,
    groups: Groups,
    ids: Array,
    spacing: Spacing,
    stacked: bool,
    fill: object,
    valid: str,
    probe: Prober | None = None,
) -> Bundle:
    result = grouped(bundle, groups, ids, stacked, fill, probe)
    window_bytes = sum(result.columns[name].field.nbytes for name in result.visible)
    spacing.check_padding(len(bundle.ids), window_bytes // spacing.length)
    has = has_data(bundle)
    mask = Grouped(has, groups, bundle.ids, valid, fill=False)
    if spacing.pad:
        result = add_field(result, valid, mask, VALID_REMEDY)
    needed = slice(anchor(spacing), anchor(spacing) + 1) if spacing.pad else slice(None)
    broken = Mapped(mask, functools.partial(_lacks, needed), FLAG)
    if has.counts is None:
        return gated(result, broken)
    # The windows were laid out before a step's fields were known, and it may have emptied trains.
    lacking = _lacks(needed, bundle.present()[groups.members].reshape(len(ids), spacing.length))
    return result.take(np.where(lacking, -1, np.arange(len(ids))), ids) if lacking.any() else result


def _lacks(needed: slice, valid: Array) -> Array:
    return np.asarray(~valid[:, needed].all(axis=1))
