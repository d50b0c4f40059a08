"""Bringing together the three frames of a pulse, which an LPD in parallel gain files apart."""

from __future__ import annotations

import dataclasses

import numpy as np

from ...columns.bundle import Bundle
from ...columns.column import Selection
from ...columns.field import Name
from ...errors import DataError
from ...runtime.arrays import Array, expand
from ...steps.frames import keep_rows

# The hidden fields with a pulse's frames in the later stages.
LATER_STAGES = ("secondStage", "thirdStage")
_STAGES = 3


def by_pulse(bundle: Bundle, name: Name) -> Bundle | None:
    """The frames of the first stage with the others beside them. None if there is one stage."""
    labels, counts = bundle.sibling(name, "gainStage"), bundle.columns[name].counts
    if labels is None:
        return None
    if counts is None:
        raise DataError(
            "Correct merges the three frames of each pulse in parallel gain, so it must know them "
            "before they are read. Apply it before filter() and apply()."
        )
    stages = _all_rows(bundle, labels)
    if len(np.unique(stages)) < 2:
        return None

    _check_same_pulses(bundle, name, counts, stages)
    first, *others = (keep_rows(bundle, counts, stages == each) for each in range(_STAGES))
    columns = dict(first.columns)
    for key, other in zip(LATER_STAGES, others, strict=True):
        columns[key] = other.columns[name]
    return dataclasses.replace(first, columns=columns, hidden=first.hidden | set(LATER_STAGES))


def _all_rows(bundle: Bundle, name: Name) -> Array:
    return bundle.columns[name].read(Selection(np.arange(len(bundle.ids)))).array


def _check_same_pulses(bundle: Bundle, name: Name, counts: Array, stages: Array) -> None:
    """Refuse a choice of frames that has not kept the same pulses in each stage."""
    train, row = expand(counts)
    places = bundle.columns[name].numbers(train, row)
    first, second, third = (stages == each for each in range(_STAGES))
    if np.array_equal(train[first], train[second]) and np.array_equal(train[first], train[third]):
        # The frames of one pulse lie a third of their train apart.
        gap = places[second] - places[first]
        is_even = (np.diff(gap) == 0) | (np.diff(train[first]) != 0)
        if is_even.all() and np.array_equal(places[third] - places[second], gap):
            return
    raise DataError(
        "In parallel gain, Correct needs each pulse in all three stages, or one stage alone. "
        "Choose frames after Correct, or with pulses()."
    )
