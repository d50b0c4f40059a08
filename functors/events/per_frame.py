"""`Functor.per_frame`: from events back to their frames, as counts and sums."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.events import (
    HIT_INDEX,
    before_spreading,
    frames_of,
    is_about_frames,
    is_event,
    link_of,
)
from ..columns.field import Field, Name
from ..columns.frames import identity_of
from ..columns.program import Buffer, Program
from ..columns.reindex import Reindexed, Take
from ..runtime.arrays import Array, absent, blank, starts
from .call import EventField

COUNT = "count"


class _Totals(Column):
    """For each frame the sum of a field over its events, or their number if `values` is None.

    It reads the events of whole trains.
    """

    def __init__(self, values: Column | None, link: Column, frames: Column) -> None:
        inputs = [link, frames, *filter(None, [values])]
        super().__init__(_total_field(values.field if values else None, frames), None, inputs)
        self.values = values

    def read(self, selection: Selection) -> Values:
        (link, _), (places, frames) = map(selection.get, self.inputs[:2])
        totals = np.bincount(link, minlength=len(places))
        if self.values is not None:
            values = selection.get(self.values).array
            if (link[1:] < link[:-1]).any():  # A kernel has put the events in another order.
                values = values[np.argsort(link, kind="stable")]
            totals = _sums(values, totals, self.field.dtype)
        lacking = absent(places)  # An outer join may add frames that were never looked at.
        if lacking is not None and lacking.any():
            known, totals = totals[~lacking], blank(totals.shape, totals.dtype)
            totals[~lacking] = known
        return Values(totals, frames)

    def numbers(self, index: Array, row: Array) -> Array:
        return self.inputs[1].numbers(index, row)

    def most_rows(self) -> Array | None:
        return self.inputs[1].most_rows()


class _TotalsOfCall(Column):
    """`_Totals` straight from the function, which can run on single frames.

    A reducer of the frames themselves, with these as ``where=``, then needs no whole trains.
    """

    def __init__(self, field: EventField, is_count: bool) -> None:
        own = _total_field(None if is_count else field.field, field.frames)
        super().__init__(own, field.frames.counts, [field.events, field.frames])
        self.events = field.events
        self.name = None if is_count else field.name

    def read(self, selection: Selection) -> Values:
        fields, totals, _ = self.events.found(selection)[0]
        if self.name is not None:
            totals = _sums(fields[self.name], totals, self.field.dtype)
        return Values(totals, self.locate(selection)[2])

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        return program.look_up(selection.get(self).array)  # The events have their own programs.

    def numbers(self, index: Array, row: Array) -> Array:
        return self.inputs[1].numbers(index, row)


def _total_field(field: Field | None, frames: Column) -> Field:
    if field is None:
        return Field((), np.dtype(np.int64), frames.field.framed)
    widest = {"f": np.float64, "c": np.complex128}.get(field.dtype.kind, np.int64)
    dtype = field.dtype if field.dtype == np.uint64 else np.dtype(widest)
    return Field(field.shape, dtype, frames.field.framed, units=field.units, dims=field.dims)


def _sums(values: Array, counts: Array, dtype: np.dtype[Any]) -> Array:
    """The sum of each run of values. Absent ones are left out, as reducers leave them out."""
    lacking = absent(values)
    if lacking is not None:
        values = np.where(lacking, np.zeros((), values.dtype), np.asarray(values))
    sums = np.zeros((len(counts), *values.shape[1:]), dtype)
    sums[counts > 0] = np.add.reduceat(values, starts(counts)[counts > 0], dtype=dtype)
    return sums


def _from_call(column: Column, is_count: bool) -> Column | None:
    """`_TotalsOfCall`, if no more than a choice of trains lies between the call and this column."""
    if isinstance(column, EventField) and column.events.call.counts is not None:
        return _TotalsOfCall(column, is_count)
    if isinstance(column, Reindexed) and isinstance(column.change, Take):
        inner = _from_call(column.inputs[0], is_count)
        return inner and column.change.apply(inner)
    return None


def per_frame(bundle: Bundle) -> Bundle:
    names = [name for name in bundle.columns if is_event(bundle, name)]
    if not names and bundle.fields_unknown:
        return bundle
    if not names:
        raise ValueError("per_frame() needs events, as events() or kernels.photon_list() make.")
    if len({frames_of(bundle, name) for name in names}) > 1:
        raise ValueError("This source has events of several kinds. Call per_frame() on each.")
    if COUNT in bundle.columns:
        raise ValueError(f"per_frame() gives a field {COUNT!r}, so rename() the one there is.")
    frames = frames_of(bundle, names[0])
    links: dict[Column | None, Column] = {}

    def totals(name: Name, is_count: bool = False) -> Column:
        column = bundle.columns[name]
        link = links.setdefault(bundle.identities[name].places, link_of(bundle, name))
        values = None if is_count else column
        return _from_call(column, is_count) or _Totals(values, link, bundle.columns[frames])

    columns: dict[Name, Column] = {COUNT: totals(names[0], is_count=True)}
    for name in names:
        is_own = bundle.identities[name].labelled_by == "event"
        is_label = name in bundle.hidden or name == HIT_INDEX
        if is_own and not is_label and bundle.columns[name].field.dtype.kind in "biufc":
            columns[name] = totals(name)
    return with_frames(bundle, frames, columns)


def with_frames(bundle: Bundle, frames: Name, made: Mapping[Name, Column]) -> Bundle:
    """The bundle of the frames behind events: what was `made` of these, and what they had."""
    by_frame, others = dict(made), {}
    for name, column in bundle.columns.items():
        if name in made or is_about_frames(name):
            continue
        if not is_event(bundle, name):
            others[name] = column
        elif bundle.identities[name].labelled_by == "frameOfEvent":
            own = before_spreading(column)
            by_frame |= {name: own} if own else {}
    identities = {name: each for name, each in bundle.identities.items() if name in others}
    if bundle.columns[frames].field.framed:
        identities |= dict.fromkeys(by_frame, identity_of(bundle, frames))
    columns = {**by_frame, **others}
    hidden = (bundle.hidden & set(columns)) - set(made)
    return dataclasses.replace(
        bundle, columns=columns, form="dict", hidden=hidden, identities=identities
    )
