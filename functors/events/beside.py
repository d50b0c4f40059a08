"""Fields that bring events beside other frames, and their frames' counts beside events."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.events import link_of
from ..columns.field import Field, Name
from ..columns.frames import places_of
from ..columns.ids import look_up
from ..columns.recipe import record
from ..columns.source import S, Source
from ..errors import DataError
from ..runtime.arrays import Array
from ..steps.apply import with_fields
from ..steps.frames import without_dropped
from .lists import as_lists

_REMEDY = "Find the peaks in the frames that are written, or in a source that has them all."


def with_lists_of(events: Source, frames: S, name: Name, fields: Sequence[Name], new: str) -> S:
    """Add the field `new`: for each frame of `name`, the `FrameEvents` of these `fields`."""
    if not np.array_equal(events.train_ids, frames.train_ids):
        positions = look_up(frames.train_ids, events.train_ids, "The source")
        if len(absent := frames.train_ids[positions < 0]):
            raise DataError(f"Train {absent[0]} was not searched for peaks. {_REMEDY}")
        events = events._take(positions, "")
    build = functools.partial(_with_lists, name=name, fields=fields, new=new)
    both = type(frames)(frames.train_ids, build, "peak lists", [frames, events])
    record(both, "peak_lists", [frames, events], field=name)
    return both


def _with_lists(
    frames: Bundle, events: Bundle, name: Name, fields: Sequence[Name], new: str
) -> Bundle:
    places = places_of(frames, name)
    if frames.column(name).counts is None:
        places = without_dropped(places, frames.column(name))
    lists = as_lists(events, new, fields, whole=False)
    column = _ListsByPlace(places, lists.column(new), places_of(lists, new), frames.ids)
    return with_fields(frames, {new: column}, name)


class _ListsByPlace(Column):
    """For each frame, the events of the searched frame that has its train and place.

    A join would give a frame without a partner an empty list, and refuse repeated train IDs.
    """

    def __init__(self, places: Column, lists: Column, searched: Column, ids: Array) -> None:
        super().__init__(lists.field, places.counts, [places, lists, searched])
        self.ids = ids

    def read(self, selection: Selection) -> Values:
        places, counts = selection.get(self.inputs[0])
        entries = np.arange(len(counts)).repeat(counts)
        found = np.empty(len(places), object)
        train, by_place = -1, {}
        for row, (entry, place) in enumerate(zip(entries, places.tolist(), strict=True)):
            if selection.index[entry] != train:
                train, at = selection.index[entry], slice(entry, entry + 1)
                whole = selection.inner(at, selection.index[at])
                lists, searched = (whole.get(column).array for column in self.inputs[1:])
                by_place = dict(zip(searched.tolist(), lists, strict=False))
            if place not in by_place:
                frame = f"Frame {place} of train {self.ids[train]}"
                raise DataError(f"{frame} was not searched for peaks. {_REMEDY}")
            found[row] = by_place[place]
        return Values(found, counts)

    def numbers(self, index: Array, row: Array) -> Array:
        return self.inputs[0].numbers(index, row)

    def most_rows(self) -> Array | None:
        return self.inputs[0].most_rows()


def with_crowd_flags(events: S, field: Name, least: int, new: str) -> S:
    """Add the field `new`: whether an event's frame has at least so many events."""
    flagged = events._derive(functools.partial(_flagged, field=field, least=least, new=new), "")
    record(flagged, "crowd_flags", [events], field=field, least=least, new=new)
    return flagged


def _flagged(bundle: Bundle, field: Name, least: int, new: str) -> Bundle:
    return with_fields(bundle, {new: _InCrowd(link_of(bundle, field), least)}, field)


class _InCrowd(Column):
    """Flags the events whose frames have enough of them. `link` has each one's frame."""

    def __init__(self, link: Column, least: int) -> None:
        super().__init__(Field((), np.dtype(bool), framed=True), None, [link])
        self.least = least

    def read(self, selection: Selection) -> Values:
        frame, counts = selection.get(self.inputs[0])
        return Values(np.bincount(frame)[frame] >= self.least, counts)
