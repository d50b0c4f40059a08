"""Events: rows that belong to a frame, such as photons or Bragg peaks.

The events of a train lie end to end, in the order of their frames. Their `Identity` has each one's
place and pulse ID. The hidden field `FRAMES` beside them has the place of every frame, with events
or without, and so goes along through any step that keeps hidden fields. So does
`BAD_PIXELS`, which has the changes of those frames' masks (`events/bad_pixels.py`).
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array, expand, starts
from .align import beside
from .bundle import BLOCK_BYTES, Bundle, compute_in_blocks
from .column import Column, Gap, Mapped, Selection, Values
from .field import Field, Name
from .frames import NUMBERS, places_of
from .identity import Identity, Label
from .keys import Keys, as_keys, find
from .reindex import Reindexed

FRAMES = "eventFrames"
BAD_PIXELS = "eventBadPixels"
HIT_INDEX = "hitIndex"  # EXtra's name for an event's number within its frame.

# Plans assume that events take up to this part of the bytes that they are made from.
_PART_KEPT = 1 / 16


def is_event(bundle: Bundle, name: Name) -> bool:
    """Whether a field has a row for each event."""
    identity = bundle.identities.get(name)
    return identity is not None and identity.labelled_by in ("event", "frameOfEvent")


def is_frames_field(name: Name) -> bool:
    return isinstance(name, str) and name.rpartition(".")[2] == FRAMES


def is_bad_pixels_field(name: Name) -> bool:
    return isinstance(name, str) and name.rpartition(".")[2] == BAD_PIXELS


def is_about_frames(name: Name) -> bool:
    """Whether it is one of the two fields that describe the frames behind events."""
    return is_frames_field(name) or is_bad_pixels_field(name)


def frames_of(bundle: Bundle, name: Name) -> Name:
    """The hidden field with the frames that a field's events belong to."""
    found = bundle.sibling(name, FRAMES)
    every = [each for each in bundle.columns if is_frames_field(each)]
    if found is None and len(every) != 1:
        raise DataError(
            f"The events of {name!r} no longer know their frames. Do this before the step that "
            "replaces or renames their fields."
        )
    return found or every[0]


def bad_pixels_of(bundle: Bundle, name: Name) -> Column | None:
    """The column of `BAD_PIXELS` for a field's events, if they have one."""
    return bundle.columns.get(str(frames_of(bundle, name)).removesuffix(FRAMES) + BAD_PIXELS)


def frames_column(places: Column, frames: Field) -> Column:
    """The column of `FRAMES`. It notes the shape of the frames, so that they can be made again."""
    coords = {"shape": np.array(frames.shape, np.int64)}
    if frames.modules is not None:
        coords["modules"] = np.array(frames.modules, np.int64)
    return Mapped(places, as_keys, Field((), NUMBERS.dtype, frames.framed, coords=coords))


class EventRows(Column):
    """A column with a row for each event. `frames` is the column of `FRAMES`."""

    def __init__(self, field: Field, frames: Column, *inputs: Column) -> None:
        super().__init__(dataclasses.replace(field, framed=True), None, [*inputs, frames])
        self.frames = frames

    def items(self, selection: Selection) -> list[Any]:
        """A train whose frames have no events still has data: an empty list of them."""
        array, counts = selection.get(self)
        has_frames = selection.get(self.frames).counts > 0
        trains = zip(starts(counts).tolist(), counts.tolist(), has_frames.tolist(), strict=True)
        return [array[first : first + n] if there else Gap.MISSING for first, n, there in trains]


class LinkRuns(NamedTuple):
    """For each run of events its frame and its length, and the events of each selected entry."""

    frame: Array
    lengths: Array
    counts: Array


class Link(Column):
    """For each event, the number of its frame among all the selected frames."""

    def runs(self, selection: Selection) -> LinkRuns:
        """The link as runs of events of the same frame."""
        raise NotImplementedError

    def read(self, selection: Selection) -> Values:
        frame, lengths, counts = self.runs(selection)
        return Values(frame.repeat(lengths), counts)

    def spread(self, by_frame: Array, selection: Selection) -> Values:
        """A row for each selected frame, as a row for each event."""
        frame, lengths, counts = self.runs(selection)
        return Values(by_frame[frame].repeat(lengths, axis=0), counts)


class FrameLink(Link):
    """The link of events that tell their frames' places."""

    def __init__(self, places: Column, frames: Column) -> None:
        super().__init__(NUMBERS, None, [places, frames])

    def runs(self, selection: Selection) -> LinkRuns:
        return selection.once((self, "runs"), self._find)

    def _find(self, selection: Selection) -> LinkRuns:
        places, counts = selection.get(self.inputs[0])
        first, lengths = _runs(places, counts)
        train = counts.cumsum().searchsorted(first, "right")
        found = find(Keys(train, as_keys(places[first])), Keys.read(self.inputs[1], selection))
        if (found < 0).any():
            raise DataError(
                "Some events belong to none of their train's frames. If apply() has chosen among "
                "events, say which they are, as tm.Rows(rows[keep], frames=keep)."
            )
        return LinkRuns(found, lengths, counts)


def link_of(bundle: Bundle, name: Name) -> Link:
    places, frames = places_of(bundle, name), bundle.columns[frames_of(bundle, name)]
    if isinstance(places, Spread) and places.by_frame is frames:  # They were made from the link.
        return places.link
    return FrameLink(places, frames)


def _runs(places: Array, counts: Array) -> tuple[Array, Array]:
    """Where the events of each frame begin, and how many they are."""
    is_first = np.ones(len(places), bool)
    is_first[1:] = places[1:] != places[:-1]
    is_first[starts(counts)[counts > 0]] = True
    first = is_first.nonzero()[0]
    return first, np.diff(first, append=len(places))


class HitIndex(Column):
    """Each event's number within its frame."""

    def __init__(self, places: Column) -> None:
        super().__init__(NUMBERS, None, [places])

    def read(self, selection: Selection) -> Values:
        places, counts = selection.get(self.inputs[0])
        return Values(expand(_runs(places, counts)[1])[1], counts)


def hit_index_of(bundle: Bundle, name: Name) -> Column:
    """The numbers that the events came with, or else their count from 0 in each frame."""
    found = bundle.sibling(name, HIT_INDEX)
    if found is not None and is_event(bundle, found):
        return bundle.columns[found]
    return HitIndex(places_of(bundle, name))


class Spread(EventRows):
    """The value of its frame for each event."""

    def __init__(self, by_frame: Column, link: Link, frames: Column, ids: Array, name: Name):
        super().__init__(by_frame.field, frames, by_frame, link)
        self.by_frame = by_frame
        self.link = link
        self.ids = ids
        self.name = name

    def read(self, selection: Selection) -> Values:
        compute_in_blocks([self.by_frame], selection)  # It may be made of large frames.
        frames = selection.get(self.frames).counts
        names = ("the frames of the events", self.name)
        by_frame = beside(selection, frames, self.by_frame, self.ids, names)
        return self.link.spread(by_frame, selection)


def before_spreading(column: Column) -> Column | None:
    """The column by frame that a `Spread` has given to the events, if it is still at hand."""
    if isinstance(column, Spread):
        return column.by_frame
    if isinstance(column, Reindexed):
        inner = before_spreading(column.inputs[0])
        return inner and column.change.apply(inner)
    return None


def for_each_event(bundle: Bundle, name: Name, by_frame: Column) -> Column:
    """A column with a row for each frame of a field's events, with one for each event."""
    frames = bundle.columns[frames_of(bundle, name)]
    return Spread(by_frame, link_of(bundle, name), frames, bundle.ids, name)


def spread_fields(
    bundle: Bundle, link: Link, frames: Column, events: Identity
) -> tuple[dict[Name, Column], dict[Name, Identity]]:
    """The fields of a bundle that have one number for each frame, with a row for each event."""
    columns: dict[Name, Column] = {
        name: Spread(column, link, frames, bundle.ids, name)
        for name, column in bundle.columns.items()
        if column.field.framed and column.field.size == 1
    }
    identity = dataclasses.replace(events, labelled_by="frameOfEvent")
    return columns, dict.fromkeys(columns, identity)


def events_bundle(
    ids: Array,
    fields: Mapping[Name, Column],
    link: Link,
    frames: Column,
    bad_pixels: Column | None,
    pulse_ids: Column | None,
    labelled_by: Label | None,
) -> Bundle:
    """The bundle of events with these fields, given the columns of their frames."""
    event_ids = pulse_ids and Spread(pulse_ids, link, frames, ids, "pulseId")
    places = Spread(frames, link, frames, ids, "frame")
    identities: dict[Name, Identity] = dict.fromkeys(fields, Identity(places, event_ids, "event"))
    identities[FRAMES] = Identity(frames, pulse_ids, labelled_by)
    hidden: dict[Name, Column] = {FRAMES: frames}
    if bad_pixels is not None:
        hidden[BAD_PIXELS] = bad_pixels
    return Bundle(ids, {**fields, **hidden}, hidden=frozenset(hidden), identities=identities)


def check_same_rows(bundle: Bundle, name: Name, others: Sequence[Any]) -> None:
    """Refuse to pair events with frames by position, which would work where their numbers match."""
    for other in filter(None, (each and bundle.find(each) for each in others)):
        pair = bundle.column(name), bundle.column(other)
        if is_event(bundle, name) != is_event(bundle, other) and all(c.field.framed for c in pair):
            events, frames = (name, other) if is_event(bundle, name) else (other, name)
            raise DataError(
                f"{events!r} has a row for each event and {frames!r} one for each frame, so they "
                "cannot be paired. Go back to frames with per_frame(), or join one number for "
                "each frame to the events with tm.trains({...})."
            )


class Passing(NamedTuple):
    """A key of `Column.reads`, for frames of `row_bytes` that pass by a few at a time."""

    key: object
    row_bytes: int


def held_bytes(columns: Sequence[Column], trains: int) -> Array:
    """`train_bytes`, but of frames that become events it counts only what is held at once."""
    held, passing = np.zeros((2, trains), np.int64)
    block = BLOCK_BYTES
    for key, cost in {key: cost for each in columns for key, cost in each.reads().items()}.items():
        if (found := _passing_in(key)) is None:
            held += cost
        else:
            passing += cost
            block = max(block, found.row_bytes)
    total: Array = held + np.minimum(passing, block + (passing * _PART_KEPT).astype(np.int64))
    return total


def _passing_in(key: object) -> Passing | None:
    """A step that chooses or joins trains puts the keys of its input into tuples."""
    if isinstance(key, Passing):
        return key
    return next(filter(None, map(_passing_in, key)), None) if isinstance(key, tuple) else None
