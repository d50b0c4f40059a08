"""Arrays with a slot for each pulse of a train, such as the XGM's."""

from __future__ import annotations

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from ..columns.align import beside
from ..columns.column import Column, Selection, Values, walk
from ..columns.field import Field, Name
from ..columns.frames import NUMBERS, Places, without_drops
from ..columns.keys import NO_KEY, Keys, as_keys, find, masked_keys, read_ahead
from ..errors import DataError
from ..runtime.arrays import Array, absent, blank, expand, starts

# The slot for each place in turn, with -1 for none.
Slots = Array | range

XGM_PADDING = 1.0
_XGM_SLOTS = 1000
_MOST_SLOTS = 2**62


def as_slots(given: ArrayLike | slice, size: int | None = None) -> Slots:
    """The argument ``slots=``, for arrays of this `size` if they all have one."""
    if not isinstance(given, slice):
        slots = np.array(given)
        if slots.ndim != 1 or slots.dtype.kind not in "iu" or (slots < -1).any():
            raise ValueError("slots= must be a slice, or a list of slots with -1 for none.")
        return slots
    if size is not None:
        return np.arange(size)[given]
    if any(end is not None and end < 0 for end in (given.start, given.stop, given.step)):
        raise ValueError("Trains may have any number of pulses, so slots= cannot count backwards.")
    return range(_MOST_SLOTS)[given]


def slots_at(slots: Slots, places: Array, train_ids: Array) -> Array:
    """The slot for each place, or `NO_KEY`. `train_ids` has the train of each."""
    for row in (places >= len(slots)).nonzero()[0][:1]:
        raise DataError(
            f"Train {train_ids[row]} needs pulse {places[row]}, but slots= lists only "
            f"{len(slots)}. Add -1 for each frame without a pulse."
        )
    known = places.clip(0)
    found = slots.start + slots.step * known if isinstance(slots, range) else slots[known]
    return np.where((found < 0) | (places < 0), NO_KEY, found)


def padding_of(field: Field) -> float | None:
    """The value of an empty slot. An XGM's array is known by its form, wherever it was kept."""
    if field.padding is None and field.shape == (_XGM_SLOTS,) and field.dtype == np.float32:
        return XGM_PADDING
    return field.padding


class SlotValues(Column):
    """For each row of `like`, one slot of its train's array. An empty slot gives a blank.

    Parameters
    ----------
    wanted
        The slot for each row of `like`, or the position in `slots` at which it is listed.
    """

    def __init__(
        self,
        arrays: Column,
        ids: Array,
        name: Name,
        like: Column,
        wanted: Column | None = None,
        slots: Slots | None = None,
    ) -> None:
        self.wanted = wanted or Places(like)
        counts = None
        if arrays.counts is not None and self.wanted.counts is not None:
            counts = np.where(arrays.counts > 0, self.wanted.counts, 0)
        field = Field(arrays.field.shape[1:], arrays.field.dtype, True, units=arrays.field.units)
        super().__init__(field, counts, [arrays, self.wanted])
        self.ids = ids
        self.name = name
        self.like = like
        self.slots = slots
        self.padding = padding_of(arrays.field)

    def read(self, selection: Selection) -> Values:
        found, counts = self.as_stored(selection)
        if self.padding is not None:
            found = np.where(found == self.padding, np.nan, found).astype(found.dtype)
        return Values(found, counts)

    def as_stored(self, selection: Selection) -> Values:
        wanted, counts = selection.get(self.wanted)
        trains, train_of_entry = _each_train_once(selection)
        arrays, have = trains.get(self.inputs[0])
        entry = expand(counts)[0]
        there = have[train_of_entry[entry]] > 0
        train, slot = train_of_entry[entry[there]], as_keys(wanted)[there]
        train_ids = self.ids[trains.index[train]]
        if self.slots is not None:
            slot = slots_at(self.slots, slot, train_ids)
        if (slot >= arrays.shape[1]).any():
            raise DataError(
                f"Train {train_ids[slot.argmax()]} needs pulse {slot.max()}, but {self.name!r} has "
                f"only {arrays.shape[1]}."
            )
        counts = counts * (have[train_of_entry] > 0)
        row = starts(have)[train]
        if (slot >= 0).all():
            return Values(arrays[row, slot], counts)
        found = blank((len(slot), *self.field.shape), self.field.dtype)
        found[slot >= 0] = arrays[row[slot >= 0], slot[slot >= 0]]
        return Values(found, counts)

    def numbers(self, index: Array, row: Array) -> Array:
        return self.like.numbers(index, row)

    def most_rows(self) -> Array | None:
        return self.wanted.most_rows() if self.counts is None else self.counts

    def advise(self, selection: Selection) -> None:
        pass


def _each_train_once(selection: Selection) -> tuple[Selection, Array]:
    """The whole trains of a selection, and each entry's position among them."""
    if selection.row is None:
        return selection, np.arange(len(selection))
    _, once, train_of_entry = np.unique(selection.index, return_index=True, return_inverse=True)
    return selection.inner(once, selection.index[once]), train_of_entry


def slots_as_rows(arrays: Column, ids: Array, name: Name) -> SlotValues:
    most = arrays.most_rows()
    has_array = np.ones(len(ids), bool) if most is None else most > 0
    return SlotValues(arrays, ids, name, Column(NUMBERS, has_array * arrays.field.shape[0]))


class SlotWithId(Column):
    """For each frame at these `places`, the first slot of `listed` that holds its pulse ID."""

    def __init__(self, places: Column, pulse_ids: Column, listed: Column, ids: Array) -> None:
        is_known = pulse_ids.counts is not None and listed.counts is not None
        super().__init__(NUMBERS, places.counts if is_known else None, [places, pulse_ids, listed])
        self.ids = ids

    def read(self, selection: Selection) -> Values:
        places, pulse_ids, listed = self.inputs
        counts = selection.get(places).counts
        own = beside(selection, counts, pulse_ids, self.ids, ("frames", "pulseId"))
        trains, train_of_entry = _each_train_once(selection)
        ones = np.ones(len(trains), np.int64)
        lists = beside(trains, ones, listed, self.ids, ("frames", "pulse_ids="))
        train, slot = expand(ones * lists.shape[1])
        wanted = Keys(train_of_entry.repeat(counts), as_keys(own))
        found = find(wanted, Keys(train, as_keys(lists.ravel())))
        return Values(np.append(slot, -1)[found], counts)

    def most_rows(self) -> Array | None:
        return self.inputs[0].counts


class PulsePlaces(Column):
    """The places of slots, which are masked where a slot holds no pulse."""

    def __init__(self, places: Column, values: Column) -> None:
        super().__init__(NUMBERS, values.counts, [places, values])

    def read(self, selection: Selection) -> Values:
        places, values = self.inputs
        array, counts = selection.get(values)
        keys, slots = selection.get(places)
        keys = as_keys(keys)[(counts > 0).repeat(slots)]  # A step may have dropped trains.
        return Values(masked_keys(np.where(np.asarray(absent(array)), NO_KEY, keys)), counts)


def _mixed_beamlines(column: Column) -> list[str]:
    """The key of each beamline, if an XGM has filed the pulses of both among a column's slots."""
    arrays = [each for each in walk([column]) if isinstance(each, SlotValues)]
    shapes = {column.field.shape, *(each.inputs[0].field.shape for each in arrays)}
    for each in walk([column]):
        beamlines = each.field.beamlines
        is_stored = not each.inputs and each.field.shape in shapes
        own_keys = [key for key in beamlines.values() if key is not None]
        if is_stored and beamlines and all(map(_has_pulses, own_keys)):
            return list(beamlines)
    return []


def standalone_field(column: Column) -> Field:
    """A column's field for a cache or a file, which do without the columns of the beamlines."""
    keys = _mixed_beamlines(column) if column.field.shape else []
    return dataclasses.replace(column.field, beamlines=dict.fromkeys(keys))


def check_one_beamline(column: Column, name: Name) -> None:
    """Refuse slots among which an XGM has filed the pulses of another beamline."""
    if keys := _mixed_beamlines(column):
        raise DataError(
            f"{name!r} holds the pulses of SASE1 and SASE3 together, so frames would get those of "
            f"the other beamline. Take {' or '.join(keys)}, whichever is yours, or EXtra's "
            "XGM(run). Or say which slots are yours with slots=."
        )


def check_not_integrating(frames: Column, pulses: Column, name: Name) -> None:
    """Refuse to give the first of several `pulses` to a frame that has seen its whole train."""
    behind = [each for each in walk([frames]) if each.field.framed and each.counts is not None]
    is_jungfrau = any(each.field.detector == "jungfrau" for each in behind)
    if not is_jungfrau or any(np.max(np.asarray(each.counts), initial=0) > 1 for each in behind):
        return
    if isinstance(pulses, SlotValues):
        arrays = without_drops(pulses.inputs[0])
        if pulses.padding is None or arrays is None or arrays.field.shape[0] < 2:
            return
        several = _has_pulses(arrays, slot=1)
    else:
        several = pulses.counts is not None and pulses.counts.max(initial=0) > 1
    if several:
        raise DataError(
            f"The JUNGFRAU has one frame a train, which sees all the pulses of {name!r}. Sum them "
            "over the train, as kernels.scan does. If it sees only the first, pass slots=[0]."
        )


def _has_pulses(arrays: Column, slot: int = 0) -> bool:
    one_slot = arrays.narrow((slot,))

    def in_block(selection: Selection) -> bool:
        energies = selection.get(one_slot).array
        return bool(((energies != XGM_PADDING) & (energies != 0) & ~np.isnan(energies)).any())

    blocks = read_ahead([one_slot], np.asarray(arrays.counts), in_block)
    return any(found is True for _, found in blocks)
