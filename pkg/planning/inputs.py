"""A feed: a reducer together with the columns that it draws on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..functors.columns.align import beside, check_pair
from ..functors.columns.bundle import Bundle, train_bytes
from ..functors.columns.column import Column, Selection, crop
from ..functors.columns.field import Name, Region
from ..functors.runtime.arrays import Array, is_masked, unknown
from ..reducers.base import Batch, Reducer, Slot
from ..reducers.groups import Labels, labels_for, one_value
from ..reducers.state import PLACE_SLOTS, State, group_keys


@dataclasses.dataclass(frozen=True, eq=False)
class Feed:
    """`lead` is the reducer's own field. `pixels` is a `where` with the shape of its rows."""

    name: Any
    reducer: Reducer
    ids: Array
    lead: Column
    labels: tuple[Labels, ...]
    where: Column | None
    pixels: Column | None
    weights: Column | None
    others: Mapping[Name, Column]

    @classmethod
    def of(cls, name: Any, reducer: Reducer, bundle: Bundle) -> Feed:
        field = bundle.resolve(reducer.field)
        lead = bundle.column(field)
        where = pixels = None
        if reducer.where is not None:
            pixels = bundle.column(reducer.where)
            if pixels.field.size == 1 or pixels.field.shape != lead.field.shape:
                where, pixels = one_value(bundle, reducer.where, "where"), None
        weights = None if reducer.weights is None else one_value(bundle, reducer.weights, "weights")
        others = {need: bundle.column(need) for need in reducer.needs}
        for key in reducer.wants:
            if (found := bundle.sibling(field, key)) is not None:
                with contextlib.suppress(ValueError):  # It belongs to other rows.
                    check_pair(lead, bundle.columns[found], bundle.ids, (field, found))
                    if bundle.columns[found].field.framed <= lead.field.framed and (
                        lead.counts is not None or not bundle.columns[found].field.framed
                    ):
                        others[key] = bundle.columns[found]
        reducer = reducer.bind(lead.field, {key: column.field for key, column in others.items()})
        labels = tuple(labels_for(reducer.by, bundle, lead))
        feed = cls(name, reducer, bundle.ids, lead, labels, where, pixels, weights, others)
        for other, column in feed.sides:
            check_pair(lead, column, bundle.ids, (field, other))
        return feed

    @functools.cached_property
    def sides(self) -> list[tuple[Any, Column]]:
        """The columns besides `lead`, with their names."""
        reducer = self.reducer
        named = [(reducer.where, self.where or self.pixels), (reducer.weights, self.weights)]
        named += [(labels.name, labels.column) for labels in self.labels]
        return [(name, column) for name, column in [*named, *self.others.items()] if column]

    @property
    def columns(self) -> list[Column]:
        return [self.lead, *(column for _, column in self.sides)]

    @property
    def counts(self) -> Array | None:
        """The rows of each train, if they can be asked for one by one."""
        return self.lead.counts if all(c.counts is not None for c in self.columns) else None

    @functools.cached_property
    def slots(self) -> Mapping[str, Slot]:
        slots = dict(self.reducer.state(self.lead.field))
        for name, slot in slots.items():
            if not isinstance(slot, Slot):
                raise TypeError(f"{self.reducer!r} must declare {name!r} as a tm.Slot.")
            if name in PLACE_SLOTS and any(slot.kept for slot in slots.values()):
                raise ValueError(f"{self.reducer!r} keeps rows, so the name {name!r} is taken.")
        return slots

    @property
    def group_bytes(self) -> int:
        return sum(slot.nbytes for slot in self.slots.values() if not slot.kept)

    @property
    def row_bytes(self) -> int:
        kept = [slot for slot in self.slots.values() if slot.kept]
        return sum(slot.nbytes for slot in [*kept, *PLACE_SLOTS.values()]) if kept else 0

    def narrow(self, region: Region, cropped: dict[Column, Column]) -> Feed:
        """The feed of one region of the rows. Feeds that share `cropped` share their reads."""

        def narrowed(column: Column) -> Column:
            if column not in cropped:
                cropped[column] = crop(column, region)
            return cropped[column]

        pixels = self.pixels and narrowed(self.pixels)
        others = {
            name: narrowed(column) if column.field.shape == self.lead.field.shape else column
            for name, column in self.others.items()
        }
        return dataclasses.replace(self, lead=narrowed(self.lead), pixels=pixels, others=others)

    def new_state(self, groups: int = 1, rows: int = 0, limit: float = np.inf) -> State:
        state = State(self.reducer, self.slots, groups, rows, limit)
        if not self.labels:
            state.places([()])
        return state

    def take_in(self, state: State, selection: Selection) -> int:
        """Add the selected rows to a state. Gives how many lacked a label, weight or `where`."""
        values, counts = selection.get(self.lead)
        if not len(values):
            return 0

        def side(name: Any, column: Column) -> Array:
            return beside(selection, counts, column, self.ids, (self.reducer.field, name))

        index = selection.index.repeat(counts)
        if selection.row is not None:
            row = selection.row.repeat(counts)
        else:
            row = np.arange(len(index)) - (counts.cumsum() - counts).repeat(counts)
        labels = [side(each.name, each.column) for each in self.labels]
        weights = None if self.weights is None else side(self.reducer.weights, self.weights)
        where = None if self.where is None else side(self.reducer.where, self.where)
        others = {name: side(name, column) for name, column in self.others.items()}
        hidden = None
        if self.pixels is not None:
            hidden = ~_true(side(self.reducer.where, self.pixels))

        checked = [*labels, *(array for array in (weights, where) if array is not None)]
        masks = [mask for mask in map(unknown, checked) if mask is not None]
        lacking = functools.reduce(np.logical_or, masks) if masks else None
        keep = None if lacking is None else ~lacking
        if where is not None:
            keep = _true(where) if keep is None else keep & _true(where)
        if keep is not None and not keep.all():
            values, index, row = values[keep], index[keep], row[keep]
            labels = [array[keep] for array in labels]
            others = {name: array[keep] for name, array in others.items()}
            weights = None if weights is None else weights[keep]
            hidden = None if hidden is None else hidden[keep]
        if len(values):
            group = np.zeros(len(values), np.int64)
            if labels:
                keys, code = group_keys([np.asarray(array) for array in labels])
                group = state.places(keys) if code is None else state.places(keys)[code]
            weights = None if weights is None else np.array(weights, np.float64)
            frame = self.lead.numbers(index, row)
            state.update(Batch(*_unmask(values, hidden), group, weights, index, frame, others))
        return 0 if lacking is None else int(lacking.sum())


def tileable(feeds: Sequence[Feed]) -> bool:
    """Whether these feeds can all take the same regions of their rows."""
    shapes = {feed.lead.field.shape for feed in feeds}
    return len(shapes) == 1 and all(feed.reducer.pixelwise for feed in feeds)


def part_read_again(feeds: Sequence[Feed]) -> float:
    """The part of their bytes that feeds read for each tile, however small it is.

    That is all that a step needs, even for a label, and rows that are cropped after reading.
    """
    if any(feed.lead.traits.computes for feed in feeds):
        return 1.0
    pixel = tuple(range(min(size, 1)) for size in feeds[0].lead.field.shape)
    cropped: dict[Column, Column] = {}
    least, total = (
        int(train_bytes([c for feed in each for c in feed.columns], len(feeds[0].ids)).sum())
        for each in ([feed.narrow(pixel, cropped) for feed in feeds], feeds)
    )
    return min(least / max(total, 1), 1.0)


def _true(values: Array) -> Array:
    plain, lacking = np.asarray(values), unknown(values.ravel())
    if plain.dtype.kind in "OSUT" and any(isinstance(x, str | bytes) for x in plain.flat):
        raise TypeError(
            "where= needs true or false, but its field holds text, of which even 'no' is true. "
            "Compare it in apply_frames(), or group by it."
        )
    if lacking is not None:
        plain = np.where(lacking.reshape(plain.shape), False, plain)
    return plain.astype(bool)


def _unmask(values: Array, mask: Array | None) -> tuple[Array, Array | None]:
    if is_masked(values):
        own = np.ma.getmaskarray(values)
        values, mask = np.asarray(values), own if mask is None else mask | own
    if mask is None or not mask.any():
        return values, None
    if values.dtype.kind in "fc":
        return np.where(mask, np.array(np.nan, values.dtype), values), None
    return np.where(mask, np.zeros((), values.dtype), values), mask
