"""What an analysis must know of a source's frames before it reads any.

This is the one place where the analyses look at columns. It reads stored labels and runs no step.
"""

from __future__ import annotations

import dataclasses

import numpy as np

import trainmap as tm

from ..functors.columns.column import Selection, walk
from ..functors.runtime.arrays import expand
from ..reducers.scans import jitter
from .pixels import Array, Name

# These take a frame for each pulse, even if a train has only one.
_PULSE_RESOLVED = ("agipd", "dssc", "lpd", "lpd-parallel")


@dataclasses.dataclass(frozen=True)
class Frames:
    index: Array
    place: Array
    pulse_id: Array | None


def stored_frames(source: tm.Functor, field: Name) -> Frames | None:
    bundle = source._bound()
    column = bundle.column(field)
    if (counts := column.most_rows()) is None:
        return None
    index, row = expand(counts)
    ids = None
    if (name := bundle.sibling(field, "pulseId")) and not bundle.columns[name].traits.computes:
        ids = (
            bundle.columns[name]
            .read(Selection(np.arange(len(counts))))
            .array.reshape(-1)
            .astype(np.int64)
        )
    return Frames(index, column.numbers(index, row), ids)


def shifted_pulse(source: tm.Functor, field: Name) -> str | None:
    return None


def one_row_a_train(source: tm.Functor, field: Name | None = None) -> bool:
    """Whether no train can have more than one row of a field."""
    column = source._bound().column(field)
    if not column.field.framed:
        return True
    most = column.most_rows()
    return most is not None and most.max(initial=0) <= 1


def integrates_trains(source: tm.Functor, field: Name) -> bool:
    """Whether a field comes from a detector that recorded one frame a train, over all its pulses.

    A single frame that was chosen from several is no such frame.
    """
    column = source._bound().column(field)
    if not column.field.framed:
        return True
    if not one_row_a_train(source, field):
        return False
    for behind in walk([column]):
        recorded_more = behind.counts is not None and behind.counts.max(initial=0) > 1
        if recorded_more or behind.field.detector in _PULSE_RESOLVED:
            return False
    frames = stored_frames(source, field)
    return frames is not None and not frames.place.any()


def reach_of(steps: tm.Steps, source: tm.Functor) -> float:
    """How far the readings within one of a motor's steps may differ."""
    if steps.tolerance is not None:
        return float(steps.tolerance)
    column = source._bound().column(steps.field)
    if column.traits.computes:
        return 0.0
    values = np.ma.filled(
        column.read(Selection(np.arange(len(source)))).array.astype(float), np.nan
    )
    return jitter(values[np.isfinite(values)])
