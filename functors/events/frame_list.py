"""The frames behind events, with the empty ones, for a writer that stores them too."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..columns.align import beside
from ..columns.bundle import Bundle
from ..columns.column import Column, Selection
from ..columns.events import (
    Link,
    bad_pixels_of,
    before_spreading,
    frames_of,
    is_event,
    link_of,
)
from ..columns.field import Name
from ..columns.frames import frame_numbers, identity_of
from ..columns.identity import Identity
from ..columns.keys import NO_KEY, as_keys
from ..errors import DataError
from ..runtime.arrays import Array, starts, unknown


class FrameList(NamedTuple):
    """The frames of some trains' events.

    Attributes
    ----------
    labels
        Three rows: each frame's train, its place as ``Batch.frame`` has it, and its pulse ID or -1.
    runs, lengths
        Those three rows for each run of events of the same frame, and its length, which is not 0.
    bad_pixels
        The rows of `BAD_PIXELS`, by train.
    """

    labels: Array
    runs: Array
    lengths: Array
    bad_pixels: dict[int, Array]

    def only(self, keep: Array) -> FrameList:
        """The list for the events that are flagged."""
        lengths = np.add.reduceat(keep, starts(self.lengths), dtype=np.int64)
        return self._replace(runs=self.runs[:, lengths > 0], lengths=lengths[lengths > 0])


@dataclasses.dataclass(frozen=True)
class FramesBehind:
    """The frames of a field's events, for a reducer that keeps them too.

    `of_frames` names the fields whose values the events have from their frames. `chosen` flags
    the frames or trains to keep, if the reducer's ``where=`` is about those and not about events.
    """

    places: Column
    identity: Identity
    of_frames: frozenset[Name]
    link: Link
    bad_pixels: Column | None
    chosen: Column | None

    @classmethod
    def of(
        cls, bundle: Bundle, name: Name, fields: Sequence[Name], where: Name | None
    ) -> FramesBehind:
        frames = frames_of(bundle, name)
        labels = {each: identity_of(bundle, bundle.resolve(each)).labelled_by for each in fields}
        of_frames = frozenset(each for each in fields if labels[each] == "frameOfEvent")
        identity = identity_of(bundle, frames)
        link, bad_pixels = link_of(bundle, name), bad_pixels_of(bundle, name)
        chosen = None if where is None else _flags_of_frames(bundle, bundle.resolve(where))
        return cls(bundle.columns[frames], identity, of_frames, link, bad_pixels, chosen)

    def read(self, trains: Selection, ids: Array, first_index: int) -> FrameList:
        """`first_index` is added to the trains' positions."""
        places, counts = trains.get(self.places)
        places, pulse_ids = as_keys(places), np.full(len(places), NO_KEY)
        if self.identity.pulse_ids is not None:
            names = ("the frames of the events", "pulseId")
            pulse_ids = as_keys(beside(trains, counts, self.identity.pulse_ids, ids, names))
        real = places != NO_KEY  # Others were added by an outer join.
        if self.chosen is not None:  # A frame that is left out must not pass for an empty one.
            names = ("the frames of the events", "where=")
            flags = beside(trains, counts, self.chosen, ids, names).reshape(-1)
            lacking = unknown(flags)
            real &= np.asarray(flags).astype(bool) & (True if lacking is None else ~lacking)
        pulse_ids = np.where(pulse_ids == NO_KEY, -1, pulse_ids)
        index, bad_pixels = trains.index + first_index, {}
        labels = np.stack([index.repeat(counts), frame_numbers(places), pulse_ids])
        if self.bad_pixels is not None:
            changes, rows = trains.get(self.bad_pixels)
            by_train = dict(zip(index.tolist(), np.split(changes, rows.cumsum()), strict=False))
            bad_pixels = {train: by_train[train] for train in np.unique(labels[0, real]).tolist()}
        frame, lengths, _ = self.link.runs(trains)
        return FrameList(labels[:, real], labels[:, frame], lengths, bad_pixels)


def _flags_of_frames(bundle: Bundle, where: Name) -> Column | None:
    """The column of a ``where=`` by train or by frame, or None if it chooses among events."""
    column = bundle.column(where)
    if column.field.size != 1 or identity_of(bundle, where).labelled_by == "event":
        return None
    if not is_event(bundle, where):
        return column
    if (by_frame := before_spreading(column)) is None:
        raise DataError(
            f"where={where!r} chooses frames, but after a cache, a file or a choice of frames it "
            "is known only for those with events. Join it to the events again, or use frames()."
        )
    return by_frame
