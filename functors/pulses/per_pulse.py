"""Matching arrays with a slot for each pulse to frames."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
from numpy.typing import ArrayLike

from ..columns.align import beside
from ..columns.bundle import Bundle
from ..columns.column import Column, Mapped, Selection, Values
from ..columns.field import Field, Name
from ..columns.frames import (
    NUMBERS,
    Places,
    frame_pulse_ids,
    identities_for,
    noted_places_of,
    places_of,
)
from ..columns.identity import Identity, Label
from ..columns.keys import Keys, as_keys, find
from ..columns.labels import pulse_axis
from ..columns.stored import array_column
from ..errors import DataError
from ..runtime.arrays import Array, expand, starts
from ..steps.frames import framed, frames_unknown
from ..steps.keep_frames import keep_frames
from ..steps.stack import filler
from .checks import check_some_id_matches, warn_if_places_shift


class _PerPulse(Column):
    """Reads the slots, and the frames' pulse IDs if given, but never the frames.

    Parameters
    ----------
    like, noted
        The column of the frames, and that of their places if it cannot tell them itself.
    pulse_ids
        The pulse ID of each frame, and an array of the slots' IDs for each train.
    """

    def __init__(
        self,
        column: Column,
        ids: Array,
        name: Name,
        like: Column,
        noted: Column | None = None,
        slots: Array | None = None,
        pulse_ids: tuple[Column, Column] | None = None,
    ) -> None:
        self.places = noted or Places(like)
        inputs = [column, *(pulse_ids or ())]
        if noted is not None or self.places.counts is None:
            inputs.append(self.places)
        counts = None
        if column.counts is not None and all(each.counts is not None for each in inputs):
            counts = np.where(column.counts > 0, np.asarray(self.places.counts), 0)
        field = Field(column.field.shape[1:], column.field.dtype, True, units=column.field.units)
        super().__init__(field, counts, inputs)
        self.ids = ids
        self.name = name
        self.like = like
        self.noted = noted
        self.slots = slots
        self.pulse_ids = pulse_ids

    def read(self, selection: Selection) -> Values:
        places, counts = selection.get(self.places)
        # Single rows ask for the same train many times, but its array is read once.
        trains, train_of_entry = selection, np.arange(len(selection))
        if selection.row is not None:
            _, once, train_of_entry = np.unique(
                selection.index, return_index=True, return_inverse=True
            )
            trains = selection.inner(once, selection.index[once])
        array, have = trains.get(self.inputs[0])
        entry = expand(counts)[0]
        there = have[train_of_entry[entry]] > 0
        train, index = train_of_entry[entry[there]], selection.index[entry[there]]
        if self.pulse_ids is not None:
            own = beside(selection, counts, self.pulse_ids[0], self.ids, (self.name, "pulseId"))
            slot = self._slots_with_ids(Keys(train, as_keys(own)[there]), trains)
        else:
            slot = places[there]
            if self.slots is not None:
                self._check(slot, len(self.slots), index, "slots= lists")
                slot = self.slots[slot]
        self._check(slot, array.shape[1], index, f"{self.name!r} has")
        counts = counts * (have[train_of_entry] > 0)
        if (slot >= 0).all():
            return Values(array[starts(have)[train], slot], counts)
        found = filler((len(slot), *self.field.shape), self.field.dtype, None)
        found[slot >= 0] = array[starts(have)[train[slot >= 0]], slot[slot >= 0]]
        return Values(found, counts)

    def _slots_with_ids(self, wanted: Keys, trains: Selection) -> Array:
        """The first slot that has each frame's pulse ID, or -1."""
        assert self.pulse_ids is not None
        ones = np.ones(len(trains), np.int64)
        listed = beside(trains, ones, self.pulse_ids[1], self.ids, (self.name, "pulse_ids="))
        train, slot = expand(ones * listed.shape[1])
        found: Array = np.append(slot, -1)[find(wanted, Keys(train, as_keys(listed.ravel())))]
        return found

    def _check(self, slot: Array, slots: int, index: Array, holder: str) -> None:
        if (slot >= slots).any():
            raise DataError(
                f"Train {self.ids[index[slot.argmax()]]} needs pulse {slot.max()}, but {holder} "
                f"only {slots}."
            )

    def numbers(self, index: Array, row: Array) -> Array:
        return self.like.numbers(index, row)

    def most_rows(self) -> Array | None:
        return self.places.counts if self.counts is None else self.counts

    def advise(self, selection: Selection) -> None:
        pass


def listed_slots(given: ArrayLike) -> Array:
    """The argument ``slots=``, if it is a list."""
    slots = np.array(given)
    if slots.ndim != 1 or slots.dtype.kind not in "iu" or (slots < -1).any():
        raise ValueError("slots= must be a slice, or a list of slots with -1 for none.")
    return slots


def per_pulse(
    bundle: Bundle,
    field: Name,
    like: Name | None,
    slots: ArrayLike | slice | None,
    pulse_ids: ArrayLike | Name | None,
) -> Bundle:
    name = bundle.resolve(field)
    if name not in bundle.columns or frames_unknown(bundle, like):
        return bundle
    column = bundle.column(name)
    if column.field.framed or not column.field.shape:
        raise ValueError(
            f"per_pulse() needs one array for each train, which {name!r} is not. Rows that are "
            "pulses already are paired by tm.trains({...}, on='pulseIndex')."
        )
    if slots is not None and pulse_ids is not None:
        raise ValueError("Give slots= or pulse_ids=, not both.")
    like = framed(bundle, like)
    frames = bundle.column(like)
    if pulse_ids is None:
        if isinstance(slots, slice):
            slots = np.arange(column.field.shape[0])[slots]
        listed = None if slots is None else listed_slots(slots)
        warn_if_places_shift(bundle, like, "per_pulse()", "Give pulse_ids=, the ID of each slot.")
        noted = noted_places_of(bundle, like, "per_pulse()")
        rows = _PerPulse(column, bundle.ids, name, frames, noted, slots=listed)
    else:
        matched = frame_pulse_ids(bundle, like), _ids_of_slots(bundle, pulse_ids)
        remedy = "Without pulse_ids=, frames take the slots by their places."
        both = (matched[0], _as_rows(matched[1], bundle.ids, "pulse_ids="))
        check_some_id_matches(bundle.ids, both, (repr(like), "pulse_ids="), remedy)
        noted = places_of(bundle, like) if frames.most_rows() is None else None
        rows = _PerPulse(column, bundle.ids, name, frames, noted, pulse_ids=matched)
    identities = {**bundle.identities, **identities_for(bundle, {name: like})}
    return dataclasses.replace(
        bundle, columns={**bundle.columns, name: rows}, identities=identities
    )


def _ids_of_slots(bundle: Bundle, given: ArrayLike | Name) -> Column:
    if bundle.names.is_one_name(given):
        column = bundle.column(given)
        if column.field.framed or len(column.field.shape) != 1:
            raise ValueError(f"pulse_ids= needs one list of IDs for each train, unlike {given!r}.")
        return column
    ids = np.array(given)
    if ids.ndim != 1:
        raise ValueError("pulse_ids= must be a list of IDs, or the name of a field.")
    return array_column(np.broadcast_to(ids, (len(bundle.ids), len(ids))))


def _as_rows(column: Column, ids: Array, name: Name) -> Column:
    """The slots of each train's array as its rows."""
    most = column.most_rows()
    has_array = np.ones(len(ids), bool) if most is None else most > 0
    return _PerPulse(column, ids, name, Column(NUMBERS, has_array * column.field.shape[0]))


def with_pulses_as_rows(bundle: Bundle, unnamed_too: bool) -> Bundle:
    """The bundle with a row for each pulse, where a train's array has an axis of pulses.

    With `unnamed_too`, the only axis of a lone array is taken for the places in the train.
    """
    columns, identities = {}, {}
    for name in bundle.visible:
        column = bundle.columns[name]
        field = column.field
        label = pulse_axis(field.axes)
        is_lone_list = len(bundle.visible) == len(field.shape) == 1 and field.size > 1
        if field.framed or not (label or (unnamed_too and is_lone_list)):
            continue
        axis = field.axes.index(label) if label else 0
        columns[name] = _as_rows(_with_axis_first(column, axis), bundle.ids, name)
        identities[name] = _identity_of_slots(columns[name], field, label, name)
    if not columns:
        return bundle
    result = dataclasses.replace(
        bundle,
        columns={**bundle.columns, **columns},
        identities={**bundle.identities, **identities},
    )
    is_labelled = all(pulse_axis(bundle.columns[name].field.axes) for name in columns)
    return _without_padding(result, list(columns)) if is_labelled else result


def _without_padding(bundle: Bundle, names: list[Name]) -> Bundle:
    """xarray has NaN for the pulses that a train lacks. As rows, they are left out."""
    columns = [bundle.columns[name] for name in names]
    counts = columns[0].counts
    for column in columns:
        is_number = column.field.dtype.kind == "f" and not column.field.shape
        if not is_number or column.traits.computes or not np.array_equal(column.counts, counts):  # type: ignore[arg-type]
            return bundle

    def has_value(selection: Selection, counts: Array) -> Array:
        keep: Array = ~np.logical_and.reduce([np.isnan(selection.get(c).array) for c in columns])
        return keep

    return keep_frames(bundle, names[0], counts, has_value, columns)


def _with_axis_first(column: Column, axis: int) -> Column:
    if axis == 0:
        return column
    field = column.field
    shape = (field.shape[axis], *field.shape[:axis], *field.shape[axis + 1 :])
    move = functools.partial(np.moveaxis, source=axis + 1, destination=1)
    return Mapped(column, move, Field(shape, field.dtype, units=field.units))


def _identity_of_slots(rows: Column, field: Field, label: Label | None, name: Name) -> Identity:
    if label is None or label not in field.coords:
        if label == "pulseId":
            raise DataError(f"The axis pulseId of {name!r} has no coordinate to give the IDs.")
        return Identity(labelled_by="pulseIndex")
    values = as_keys(field.coords[label])
    if label == "pulseIndex" and (values < 0).any():
        raise DataError(
            f"{name!r} has the pulseIndex {values.min()}, which is no place in a train."
        )
    column = Mapped(Places(rows), functools.partial(np.take, values), NUMBERS)
    return Identity(None, column, label) if label == "pulseId" else Identity(column, None, label)
