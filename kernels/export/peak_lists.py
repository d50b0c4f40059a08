"""The peaks of each frame, as the rows of one width that a CXI file holds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

import trainmap as tm

from ...functors.columns.bundle import Bundle
from ...functors.columns.column import Column, Selection, Values
from ...functors.columns.frames import places_of
from ...functors.columns.recipe import record
from ...functors.events.lists import as_lists, frame_field
from ...functors.steps.apply import with_fields
from ...functors.steps.frames import without_dropped
from ..pixels import Array, Name, shown

GROUP = "entry_1/result_1"
DATASETS = ("nPeaks", "peakXPosRaw", "peakYPosRaw", "peakTotalIntensity")
MOST_PEAKS = 1 << 20

_FIELDS = ("module", "ss", "fs", "intensity")
_LISTS = "cxi_peaks"
_REMEDY = "Find the peaks in the frames that are written, or in a source that has them all."


def with_peak_lists(
    frames: tm.Functor,
    name: Name,
    peaks: object,
    rows: tm.Field,
    numbers: Sequence[int] | None,
    width: int,
) -> tm.Functor:
    """Add the fields `DATASETS`, with a row for each frame of the field `name`.

    `rows` describes the frames before they became slabs, with places for the modules `numbers`.
    """
    if not 1 <= operator.index(width) <= MOST_PEAKS:
        raise ValueError(f"max_peaks must be from 1 to {MOST_PEAKS:,}, not {width}.")
    events = tm.trains(peaks)
    if lacking := [each for each in _FIELDS if each not in events.fields]:
        raise ValueError(f"peaks= takes events as kernels.peaks gives them. These lack {lacking}.")
    searched = frame_field(events._bound(), "ss")
    if (searched.shape, searched.modules) != (rows.shape, rows.modules):
        raise tm.DataError(
            f"The peaks were found in {shown(searched)}, but the frames to write have "
            f"{shown(rows)}. Search the same pixels, and leave some out with mask=."
        )
    if numbers is None:
        numbers = range(rows.shape[0] if len(rows.shape) > 2 else 1)

    if not np.array_equal(events.train_ids, frames.train_ids):
        if len(absent := np.setdiff1d(frames.train_ids, events.train_ids)):
            raise tm.DataError(f"Train {absent[0]} was not searched for peaks. {_REMEDY}")
        events = events.by_id(frames.train_ids)
    build = functools.partial(_with_lists, name=name)
    both = type(frames)(frames.train_ids, build, "peak lists", [frames, events])
    record(both, "peak_lists", [frames, events], field=name)
    step = _PaddedLists(tuple(numbers), rows.shape[-2], int(width))
    return both.apply_frames(step, field=_LISTS)


def _with_lists(frames: Bundle, events: Bundle, name: Name) -> Bundle:
    places = places_of(frames, name)
    if frames.column(name).counts is None:
        places = without_dropped(places, frames.column(name))
    lists = as_lists(events, _LISTS, _FIELDS, whole=False)
    column = _ListsByPlace(places, lists.column(_LISTS), places_of(lists, _LISTS), frames.ids)
    return with_fields(frames, {_LISTS: column}, name)


class _ListsByPlace(Column):
    """For each frame to write, the events of the searched frame that has its train and place.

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
                raise tm.DataError(f"{frame} was not searched for peaks. {_REMEDY}")
            found[row] = by_place[place]
        return Values(found, counts)

    def numbers(self, index: Array, row: Array) -> Array:
        return self.inputs[0].numbers(index, row)

    def most_rows(self) -> Array | None:
        return self.inputs[0].most_rows()


class _PaddedLists(tm.Step):
    """A peak has no module in CXI. Its y counts through the modules, each of `height` rows."""

    def __init__(self, numbers: tuple[int, ...], height: int, width: int) -> None:
        self.numbers = numbers
        self.height = height
        self.width = width

    def __call__(self, lists: Array) -> dict[str, Array]:
        counts = np.zeros(len(lists), np.int32)
        x, y, total = np.zeros((3, len(lists), self.width), np.float32)
        for row, events in enumerate(lists):
            module, ss, fs, intensity = events.fields
            count = counts[row] = len(ss)
            if count > self.width:
                raise tm.DataError(
                    f"A frame has {count:,} peaks, and the file has room for {self.width:,}. "
                    "Raise max_peaks= of write_cxi."
                )
            places = np.array([self.numbers.index(number) for number in module.tolist()])
            x[row, :count] = fs
            y[row, :count] = places * self.height + ss
            total[row, :count] = intensity
        return dict(zip(DATASETS, (counts, x, y, total), strict=True))

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return tm.Field(field.shape, field.dtype, field.framed)
