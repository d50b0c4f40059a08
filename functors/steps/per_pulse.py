"""Matching arrays with a slot for each pulse to frames."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ..columns.align import beside
from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.field import Field, Name
from ..columns.ids import look_up
from ..columns.stored import array_column
from ..errors import DataError
from ..runtime.arrays import Array, blank, starts
from ..runtime.declared import fingerprinted
from .frames import frame_pulse_ids, framed


@fingerprinted("PerPulse", "ids like name slots")
class _PerPulse(Column):
    """Reads the slots, and the frames' pulse IDs if given, but never the frames."""

    def __init__(
        self,
        bundle: Bundle,
        name: Name,
        like: Column,
        slots: Array | None,
        pulse_ids: tuple[Column, Column] | None,
    ) -> None:
        column = bundle.column(name)
        assert like.counts is not None
        counts = None if column.counts is None else np.where(column.counts > 0, like.counts, 0)
        field = Field(column.field.shape[1:], column.field.dtype, True, units=column.field.units)
        super().__init__(field, counts, [column, *(pulse_ids or ())])
        self.ids = bundle.ids
        self.name = name
        self.like = like
        self.slots = slots

    def read(self, selection: Selection) -> Values:
        entry, row, counts = self.like.locate(selection)
        _, once, again = np.unique(selection.index, return_index=True, return_inverse=True)
        trains = selection.inner(once, selection.index[once])
        array, have = trains.get(self.inputs[0])
        there = have[again] > 0
        entry, row, counts = entry[there[entry]], row[there[entry]], counts * there
        index, train = selection.index[entry], again[entry]
        if len(self.inputs) > 1:
            slot = self._match(selection.inner(entry, index, row), trains, train)
        else:
            slot = self.like.numbers(index, row)
            if self.slots is not None:
                self._check(slot, len(self.slots), index, "slots= lists")
                slot = self.slots[slot]
        self._check(slot, array.shape[1], index, f"{self.name!r} has")
        found = array[starts(have)[train], slot]
        if (slot < 0).any():
            result = blank(found.shape, found.dtype)
            result[slot >= 0] = found[slot >= 0]
            found = result
        return Values(found, counts)

    def _match(self, frames: Selection, trains: Selection, train: Array) -> Array:
        names = (self.name, "pulseId")
        own = beside(frames, np.ones(len(frames), np.int64), self.inputs[1], self.ids, names)
        listed = beside(trains, np.ones(len(trains), np.int64), self.inputs[2], self.ids, names)
        # Each pair of a train and a pulse ID becomes one number, so that a search finds it.
        own, width = own.reshape(len(own)), listed.shape[1]
        wanted, code = np.unique(np.asarray(own), return_inverse=True)
        usable = np.isin(np.asarray(listed), wanted) & ~np.ma.getmaskarray(listed)
        places = usable.ravel().nonzero()[0]
        pairs = places // width * len(wanted) + wanted.searchsorted(np.asarray(listed)[usable])
        pairs, first = np.unique(pairs, return_index=True)
        slot = np.append(places[first] % width, -1)
        found = slot[look_up(train * len(wanted) + code, pairs, "pulse_ids=")]
        return np.where(np.ma.getmaskarray(own), -1, found)

    def _check(self, slot: Array, slots: int, index: Array, holder: str) -> None:
        if (slot >= slots).any():
            raise DataError(
                f"Train {self.ids[index[slot.argmax()]]} needs pulse {slot.max()}, but {holder} "
                f"only {slots}."
            )

    def numbers(self, index: Array, row: Array) -> Array:
        return self.like.numbers(index, row)

    def most_rows(self) -> Array | None:
        return self.like.counts if self.counts is None else self.counts

    def advise(self, selection: Selection) -> None:
        pass


@fingerprinted("per_pulse", "field like pulse_ids slots")
def per_pulse(bundle: Bundle, field: Name, like: Name | None, slots: Any, pulse_ids: Any) -> Bundle:
    name = bundle.resolve(field)
    pulses = bundle.column(name).field
    if pulses.framed or not pulses.shape:
        raise ValueError(f"per_pulse() needs one array for each train, which {name!r} is not.")
    if slots is not None and pulse_ids is not None:
        raise ValueError("Give slots= or pulse_ids=, not both.")
    like, frames, _ = framed(bundle, like)
    if slots is not None:
        slots = np.arange(pulses.shape[0])[slots] if isinstance(slots, slice) else np.array(slots)
        if slots.ndim != 1 or slots.dtype.kind not in "iu" or (slots < -1).any():
            raise ValueError("slots= must be a slice, or a list of slots with -1 for none.")
    matched = None
    if isinstance(pulse_ids, str) or (isinstance(pulse_ids, tuple) and bundle.find(pulse_ids)):
        matched = frame_pulse_ids(bundle, like), bundle.column(pulse_ids)
    elif pulse_ids is not None:
        listed = np.broadcast_to(np.array(pulse_ids), (len(bundle.ids), len(pulse_ids)))
        matched = frame_pulse_ids(bundle, like), array_column(listed)
    column = _PerPulse(bundle, name, frames, slots, matched)
    return dataclasses.replace(bundle, columns={**bundle.columns, name: column})
