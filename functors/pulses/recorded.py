"""What a source tells of its frames before any is read."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, walk
from ..columns.field import Name
from ..columns.frames import identity_of, places_of, pulse_ids_of
from ..columns.keys import NO_KEY, keys_ahead
from ..runtime.arrays import Array, starts
from ..runtime.workspace import Workspace
from .numbering import recorded_labels


@dataclasses.dataclass(frozen=True)
class FrameLabels:
    """For each frame: its train's position in the source, its place there, and its pulse ID.

    A pulse ID that is absent or cannot be read is -1.
    """

    index: Array
    place: Array
    pulse_id: Array


def had_several_frames(column: Column) -> bool:
    """Whether a train is known to have had several frames, before any were chosen or cached."""
    for each in walk([column]):
        has_several = each.counts is not None and each.counts.max(initial=0) > 1
        if each.field.framed and (has_several or getattr(each, "had_several_frames", False)):
            return True
    return False


class RecordedFrames:
    """The identity of a field's frames, as far as it is stored. No step runs and no frame is read.

    Trains that a filter may drop are included.

    Attributes
    ----------
    counts
        The rows in each train, or None where only running a step can tell.
    """

    def __init__(self, bundle: Bundle, field: Name | None) -> None:
        self._bundle = bundle
        self._name = bundle.resolve(field)
        self._column = bundle.column(self._name)
        self.counts = self._column.most_rows()

    @functools.cached_property
    def labels(self) -> FrameLabels | None:
        """The labels of all the frames in order, or None where only running a step can tell."""
        places = places_of(self._bundle, self._name)
        counts = places.counts
        if counts is None or places.traits.computes:
            return None
        first = starts(counts)
        place, pulse_id = np.full((2, counts.sum()), -1)
        pulse_ids = pulse_ids_of(self._bundle, self._name)
        with Workspace():
            for column, values in ((places, place), (pulse_ids, pulse_id)):
                for trains, (keys,) in keys_ahead([column]) if column is not None else ():
                    row = np.arange(len(keys.train)) - keys.train.searchsorted(keys.train)
                    known = np.where(keys.values == NO_KEY, -1, keys.values)
                    values[first[trains[keys.train]] + row] = known
        return FrameLabels(np.arange(len(counts)).repeat(counts), place, pulse_id)

    @functools.cached_property
    def one_a_train(self) -> bool:
        """Whether no train was recorded with more than one frame, whichever were chosen since."""
        if not self._column.field.framed:
            return True
        if had_several_frames(self._column):
            return False
        return self.labels is not None and not self.labels.place.any()

    @functools.cached_property
    def shift(self) -> str | None:
        """In words, two trains of a run that have a pulse at different places, if any do."""
        if identity_of(self._bundle, self._name).labelled_by == "pulseIndex":
            return None
        with Workspace():
            runs = recorded_labels(self._bundle, self._name)
        return next((run.fault(self._bundle.ids) for run in runs if len(run.clash())), None)
