"""Events in a file of `trainmap.Write`, which lists all their frames beside them."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.events import EventRows, FrameLink, events_bundle, frames_column
from ..columns.field import Field, Name
from ..columns.keys import NO_KEY, masked_keys
from ..columns.stored import Stored, array_column
from ..errors import DataError
from ..h5.files import opened
from ..h5.names import LIBRARY_ERRORS, text
from ..runtime.arrays import Array, starts
from .bad_pixels import CHANGES

GROUP = "index/frames"
BAD_PIXELS_DATASET = f"{GROUP}/badPixels"
BAD_PIXELS_RANGES = f"{GROUP}/badPixelRows"  # For each train, its first row there and their number.

# The bundle of datasets, given their names, the train IDs, the rows of each, and if it is bare.
Reader = Callable[[Mapping[str, str | None], Array | str | None, Array | None, bool], Bundle]


class _Listed(EventRows):
    """Stored events. They hide their counts, or a train without any would pass for absent."""

    def __init__(self, stored: Column, frames: Column) -> None:
        super().__init__(stored.field, frames, stored)

    def read(self, selection: Selection) -> Values:
        return selection.get(self.inputs[0])


@dataclasses.dataclass(frozen=True)
class _FrameList:
    """The group of one file. `about` is its attribute of that name.

    `changes` is the length of `BAD_PIXELS_DATASET`, and `ranges` is None if there is none.
    """

    about: dict[str, Any]
    count: Array
    place: Array
    pulse_id: Array
    changes: int
    ranges: Array | None


def _frames_in(path: str) -> _FrameList | None:
    with opened(path, keep=True) as file:
        try:
            if GROUP not in file:
                return None
            group = file[GROUP]
            about = json.loads(text(group.attrs["about"]) or "")
            count, place, pulse_id = (group[name][:] for name in ("count", "frame", "pulseId"))
            trains, changes, ranges = file["index/trainId"].size, 0, None
            if about["bad_pixels"] is True:
                changes, ranges = len(file[BAD_PIXELS_DATASET]), file[BAD_PIXELS_RANGES][:]
                fits = ranges.shape == (trains, 2) and file[BAD_PIXELS_DATASET].shape[1:] == (3,)
                if not fits or (ranges < 0).any() or (ranges.sum(axis=1) > changes).any():
                    raise ValueError(f"{BAD_PIXELS_RANGES} does not fit {BAD_PIXELS_DATASET}.")
            found = _FrameList(about, count, place, pulse_id, changes, ranges)
        except (*LIBRARY_ERRORS, ValueError) as error:
            raise DataError(f"{path} is damaged: {error}") from error
    frames = {int(found.count.sum()), len(found.place), len(found.pulse_id)}
    if len(found.count) != trains or len(frames) > 1 or (found.count < 0).any():
        raise DataError(f"{path} is damaged: the lengths in {GROUP} do not agree.")
    return found


def _bad_pixels(files: Sequence[_FrameList], read: Reader) -> Column:
    """The changes of the masks. Trains with the same masks have the same rows."""
    lengths = np.array([each.changes for each in files], np.int64)
    rows = read({"data": BAD_PIXELS_DATASET}, None, lengths, True).columns["data"]
    assert isinstance(rows, Stored)
    ranges = [each.ranges for each in files if each.ranges is not None]
    first, counts = np.concatenate(ranges).astype(np.int64).T
    first = first + starts(lengths).repeat([len(each) for each in ranges])
    return Stored(rows.store, CHANGES, first, counts.copy())


def as_events(
    bundle: Bundle,
    paths: Sequence[str],
    datasets: Mapping[str, str],
    places: Name | None,
    read: Reader,
) -> Bundle:
    """The rows of these files as events, if they were written from events.

    `datasets` has the dataset behind each field, and `places` is the field of the rows' places.
    """
    lists = [_frames_in(path) for path in paths]
    found = [each for each in lists if each is not None]
    if not found or places is None:
        return bundle
    about = found[0].about
    for path, each in zip(paths, lists, strict=True):
        if each is None or each.about != about:
            raise DataError(f"{path} has no events of the same frames as the other files.")
    count, place, pulse_id = (
        np.concatenate([getattr(each, name) for each in found])
        for name in ("count", "place", "pulse_id")
    )
    modules = about["modules"] and tuple(about["modules"])
    field = Field(tuple(about["shape"]), np.dtype(bool), about["framed"], modules)
    frames = frames_column(array_column(place, count), field)
    bad = None if found[0].ranges is None else _Listed(_bad_pixels(found, read), frames)
    pulse_ids = None
    if (pulse_id >= 0).any():
        pulse_ids = array_column(masked_keys(np.where(pulse_id < 0, NO_KEY, pulse_id)), count)
    fields = {name: _Listed(column, frames) for name, column in bundle.columns.items()}
    link = FrameLink(fields[places], frames)
    events = events_bundle(bundle.ids, fields, link, frames, bad, pulse_ids, about["labelled_by"])
    identities = dict(events.identities)
    for name, dataset in datasets.items():
        if dataset in about["of_frames"]:
            identities[name] = dataclasses.replace(identities[name], labelled_by="frameOfEvent")
    hidden = bundle.hidden | events.hidden
    return dataclasses.replace(bundle, columns=events.columns, hidden=hidden, identities=identities)
