"""A feed: a reducer together with the columns that it draws on."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ..functors.columns.align import check_pair
from ..functors.columns.bundle import Bundle
from ..functors.columns.column import Column, crop, sharing_regions
from ..functors.columns.events import FRAMES, HIT_INDEX, check_same_rows, hit_index_of, is_event
from ..functors.columns.field import Field, Name, Region
from ..functors.columns.frames import PULSE_ID, frame_numbers_of, pulse_ids_of
from ..functors.columns.masks import MASK, valid_columns
from ..functors.events.frame_list import FramesBehind
from ..functors.runtime.arrays import Array, unknown
from ..functors.steps.frame_call import step_output
from ..reducers.base import Reducer, Slot
from ..reducers.groups import Labels, labels_for, one_value
from ..reducers.state import PLACE_SLOTS, State


@dataclasses.dataclass(frozen=True, eq=False)
class Feed:
    """A reducer and its columns.

    Attributes
    ----------
    values
        The reducer's own field, without its bad pixels.
    where, pixels
        Its ``where=``: the first if that has one flag a row, and the second if one a pixel.
    others
        The fields that it needs or wants.
    frames
        Each row's place in its train, if `values` cannot tell it.
    behind
        The frames of events, for a reducer that wants those too.
    frames_field
        The field that the user named, if `values` are sums over its modules.
    """

    name: Hashable
    reducer: Reducer
    ids: Array
    values: Column
    labels: tuple[Labels, ...]
    where: Column | None
    pixels: Column | None
    weights: Column | None
    others: Mapping[Name, Column]
    frames: Column | None = None
    behind: FramesBehind | None = None
    frames_field: Field | None = None

    @classmethod
    def of(cls, name: Hashable, reducer: Reducer, bundle: Bundle, by_module: bool = True) -> Feed:
        field = bundle.resolve(reducer.field)
        taken = [field, *reducer.needs, *([] if reducer.where is None else [reducer.where])]
        by_row = MASK not in reducer.wants
        valid = valid_columns(bundle, [bundle.resolve(each) for each in taken], by_row=by_row)
        values = valid[field]
        where = pixels = weights = None
        if reducer.where is not None:
            flags = valid[bundle.resolve(reducer.where)]
            if flags.field.size != 1 and flags.field.shape == values.field.shape:
                pixels = flags
            else:
                where = one_value(bundle, reducer.where, "where")
        if reducer.weights is not None:
            weights = one_value(bundle, reducer.weights, "weights")
        others = {need: valid[bundle.resolve(need)] for need in reducer.needs}
        for key in (each for each in reducer.wants if each != FRAMES):
            found = bundle.sibling(field, key)
            pulse_ids = pulse_ids_of(bundle, field) if key == PULSE_ID else None
            if pulse_ids is not None:
                others[key] = pulse_ids
            elif key == HIT_INDEX:
                others |= {key: hit_index_of(bundle, field)} if is_event(bundle, field) else {}
            elif found is not None and has_same_rows(values, bundle.columns[found], bundle.ids):
                others[key] = bundle.columns[found]
        lead = bundle.column(field)
        for key, grouping in reducer._labels_beside.items():
            others[key] = labels_for(grouping, bundle, lead)[0].column
        reducer = reducer.bind(values.field, {key: other.field for key, other in others.items()})
        labels = tuple(labels_for(reducer.by, bundle, lead))
        frames = frame_numbers_of(bundle, field)
        behind = None
        if FRAMES in reducer.wants and is_event(bundle, field):
            behind = FramesBehind.of(bundle, field, [reducer.field, *reducer.needs], reducer.where)
        feed = cls(
            name,
            reducer,
            bundle.ids,
            values,
            labels,
            where,
            pixels,
            weights,
            others,
            frames,
            behind,
        )
        named = [reducer.where, reducer.weights, *reducer.needs, *(each.name for each in labels)]
        check_same_rows(bundle, field, named)
        for other, column in feed.sides:
            check_pair(values, column, bundle.ids, (field, other))
        return feed._by_module(field) if by_module else feed

    def _by_module(self, name: Name) -> Feed:
        """The feed of the reducer's sums over modules, if it can make do with those."""
        frames = self.values.field
        # With a computed where=, the step would also run on the rows that are left out.
        chooses = self.pixels is not None or (self.where is not None and self.where.traits.computes)
        if chooses or len(frames.modules or ()) < 2:
            return self
        if (split := self.reducer._after_modules(frames)) is None:
            return self
        sums = step_output(split[0], name, self.values, self.ids)
        return dataclasses.replace(self, reducer=split[1], values=sums, frames_field=frames)

    @property
    def field(self) -> Field:
        """The description of the field that the user named."""
        return self.frames_field or self.values.field

    @functools.cached_property
    def choosers(self) -> list[tuple[object, Column]]:
        """The columns that decide which frame a row is and how it counts, with their names."""
        named = [(self.reducer.where, self.where), (self.reducer.weights, self.weights)]
        named += [(labels.name, labels.column) for labels in self.labels]
        named.append(("frame", self.frames))
        return [(name, column) for name, column in named if column is not None]

    @functools.cached_property
    def sides(self) -> list[tuple[object, Column]]:
        """All columns besides `values`, with their names."""
        pixels = [] if self.pixels is None else [(self.reducer.where, self.pixels)]
        return [*pixels, *self.choosers, *self.others.items()]

    @property
    def columns(self) -> list[Column]:
        return [self.values, *(column for _, column in self.sides)]

    @property
    def counts(self) -> Array | None:
        """The rows of each train, if they can be asked for one by one."""
        known = all(column.counts is not None for column in self.columns)
        return self.values.counts if known else None

    @functools.cached_property
    def slots(self) -> Mapping[str, Slot]:
        slots = dict(self.reducer.state(self.values.field))
        for name, slot in slots.items():
            if not isinstance(slot, Slot):
                raise TypeError(f"{self.reducer!r} must declare {name!r} as a tm.Slot.")
            if name in PLACE_SLOTS and any(slot.kept for slot in slots.values()):
                raise ValueError(f"{self.reducer!r} keeps rows, so the name {name!r} is taken.")
        return slots

    @functools.cached_property
    def group_bytes(self) -> int:
        """The state of one group."""
        return sum(slot.nbytes for slot in self.slots.values() if not slot.kept)

    @functools.cached_property
    def row_bytes(self) -> int:
        """What the state keeps of each row."""
        kept = [slot for slot in self.slots.values() if slot.kept]
        return sum(slot.nbytes for slot in [*kept, *PLACE_SLOTS.values()]) if kept else 0

    def narrow(self, region: Region | None) -> Feed:
        """The feed of one region of the rows. Feeds of the same region share their reads."""
        if region is None:
            return self
        shape = self.values.field.shape
        with sharing_regions():
            values = crop(self.values, region)
            pixels = None if self.pixels is None else crop(self.pixels, region)
            others = {
                name: crop(column, region) if column.field.shape == shape else column
                for name, column in self.others.items()
            }
        return dataclasses.replace(self, values=values, pixels=pixels, others=others)

    def with_columns(self, change: Callable[[Column], Column]) -> Feed:
        """The feed with the same change made to each of its columns."""
        single = {
            field.name: change(column)
            for field in dataclasses.fields(self)
            if isinstance(column := getattr(self, field.name), Column)
        }
        labels = tuple(
            dataclasses.replace(each, column=change(each.column)) for each in self.labels
        )
        others = {name: change(column) for name, column in self.others.items()}
        changes: dict[str, Any] = {**single, "labels": labels, "others": others}
        return dataclasses.replace(self, **changes)

    def new_state(
        self, groups: int = 1, rows: int = 0, limit: float = np.inf, *, collects: bool = False
    ) -> State:
        state = State(self.reducer, self.slots, groups, rows, limit, collects)
        if not self.labels:
            state.places([()])
        return state


def has_same_rows(values: Column, other: Column, ids: Array) -> bool:
    """Whether a wanted field belongs to these rows, and not to those of another source."""
    if not other.field.framed:
        return True
    if not values.field.framed or values.counts is None:
        return False
    try:
        check_pair(values, other, ids, (None, None))
    except ValueError:
        return False
    return True


def is_true(flags: Array) -> Array:
    """The values of a ``where=`` field as bools. An absent one is false."""
    plain, lacking = np.asarray(flags), unknown(flags.ravel())
    if plain.dtype.kind in "OSUT" and any(isinstance(x, str | bytes) for x in plain.flat):
        raise TypeError(
            "where= needs true or false, but its field holds text, of which even 'no' is true. "
            "Compare it in apply_frames(), or group by it."
        )
    if lacking is not None:
        plain = np.where(lacking.reshape(plain.shape), False, plain)
    return plain.astype(bool)
