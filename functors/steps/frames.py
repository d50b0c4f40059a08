"""Choosing frames within trains: by position or by pulse ID."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..columns.align import beside
from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.event_choice import choosing_frames
from ..columns.events import for_each_event, frames_of, is_event
from ..columns.field import Name
from ..columns.frames import (
    frame_pulse_ids,
    real_places_of,
    same_frames,
)
from ..columns.ids import as_ids
from ..columns.keys import NO_KEY, as_keys, read_ahead
from ..columns.reindex import Drop
from ..errors import DataError
from ..runtime.arrays import Array, expand, starts
from .fields import FLAG, add_field
from .keep_frames import Test, keep_frames
from .rearrange import WhenRead

_ALL_IDS = 2**64


def frames_unknown(bundle: Bundle, field: Name | None) -> bool:
    """Whether the frames that are meant would come from a step that never gave a value."""
    if not bundle.fields_unknown:
        return False
    names = bundle.visible if field is None else [bundle.resolve(field)]
    return not any(may_have_frames(bundle.column(name)) for name in names)


def may_have_frames(column: Column) -> bool:
    most = column.most_rows()
    return column.field.framed and (most is None or bool(most.any()))


def framed(bundle: Bundle, field: Name | None) -> Name:
    """The field whose frames are meant."""
    candidates = [name for name in bundle.visible if bundle.columns[name].field.framed]
    if field is None and candidates and bundle.find("data") not in candidates:
        # Fields that agree on their frames leave no choice to make.
        counts: list[Any] = [bundle.columns[name].most_rows() for name in candidates]
        if all(np.array_equal(counts[0], other) for other in counts):
            field = candidates[0]
    name = bundle.resolve(field)
    if not bundle.column(name).field.framed:
        raise ValueError(f"Field {name!r} has one value for each train, and no frames to choose.")
    return name


def with_places(bundle: Bundle, name: str, field: Name | None) -> Bundle:
    if frames_unknown(bundle, field):
        return bundle
    frames = framed(bundle, field)
    places = real_places_of(bundle, frames, "with_places()")
    column = bundle.column(frames)
    if is_event(bundle, frames):
        places = for_each_event(bundle, frames, bundle.columns[frames_of(bundle, frames)])
    elif column.counts is None:  # A train that a step has dropped must not come back as its places.
        places = without_dropped(places, column)
    return add_field(bundle, name, places, "Give with_places() another name.", like=frames)


def without_dropped(labels: Column, frames: Column) -> Column:
    """Labels that are known ahead, but only for the trains in which `frames` turns out any rows."""
    return Drop(WhenRead(functools.partial(_has_no_rows, frames), [frames], FLAG)).apply(labels)


def _has_no_rows(column: Column, selection: Selection) -> Values:
    return Values(selection.get(column).counts == 0, np.ones(len(selection), np.int64))


def frames(bundle: Bundle, which: ArrayLike | slice, field: Name | None) -> Bundle:
    if frames_unknown(bundle, field):
        return bundle
    name = framed(bundle, field)
    own = bundle.column(name).most_rows()
    counts = None if own is None else _with_further_trains(bundle, own)
    if isinstance(which, slice):
        if (which.step or 1) < 0:
            raise ValueError("Frames keep their order, so the slice's step must be positive.")
        which.indices(0)  # Python's own checks.
        return keep_frames(bundle, name, counts, functools.partial(_in_slice, which))
    given = np.atleast_1d(which)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise TypeError("Frames are chosen by a slice, places, a mask or a Collect result.")
    # Where a step makes the rows, any train may have any number of them.
    most = 0 if counts is None else int(counts.max(initial=0))
    if given.dtype.kind != "b":
        if most and ((given >= most) | (given < -most)).any():
            raise IndexError(f"No train has more than {most} frames, but {which} are chosen.")
        test = functools.partial(_in_list, given.astype(np.int64))
        return keep_frames(bundle, name, counts, test)
    if own is None:
        test = functools.partial(_in_cycle_of_made_rows, bundle.ids, given)
        return keep_frames(bundle, name, None, test)
    if not most or 0 < len(given) <= most:
        return keep_frames(bundle, name, counts, functools.partial(_in_cycle, given))
    if len(given) != own.sum():
        raise IndexError(
            f"The mask has {len(given)} flags. It needs one for each of the {own.sum()} frames, "
            f"or up to {most} that repeat along each train."
        )
    return keep_frames(bundle, name, own, _flagged(own, given))


def _with_further_trains(bundle: Bundle, counts: Array) -> Array:
    """In an outer join, other fields with the same frames may have them in further trains."""
    for other in bundle.columns.values():
        if same_frames(other, counts):
            counts = np.maximum(counts, np.asarray(other.most_rows()))
    return counts


def keep_rows(bundle: Bundle, counts: Array, keep: Array) -> Bundle:
    """Keep the flagged rows of each field that has these counts, where it has any rows."""
    names = [name for name, column in bundle.columns.items() if same_frames(column, counts)]
    return keep_frames(bundle, names[0], counts, _flagged(counts, keep)) if names else bundle


def _flagged(counts: Array, flags: Array) -> Test:
    """The test that has a flag for every frame of the source."""
    first = starts(counts)

    def test(selection: Selection, counts: Array) -> Array:
        train, row = expand(counts)
        keep: Array = flags[first[selection.index][train] + row]
        return keep

    return test


def _in_slice(which: slice, selection: Selection, counts: Array) -> Array:
    train, row = expand(counts)
    sizes, size = np.unique(counts, return_inverse=True)
    ranges = [range(frames)[which] for frames in sizes.tolist()]
    ends = [(each.start, each.stop, each.step if len(each) > 1 else 2**62) for each in ranges]
    start, stop, step = np.array(ends, np.int64).reshape(-1, 3)[size[train]].T
    keep: Array = (row >= start) & (row < stop) & ((row - start) % step == 0)
    return keep


def _in_list(positions: Array, selection: Selection, counts: Array) -> Array:
    train, row = expand(counts)
    return np.isin(row, positions, kind="sort") | np.isin(
        row - counts[train], positions, kind="sort"
    )


def _in_cycle(flags: Array, selection: Selection, counts: Array) -> Array:
    row = expand(counts)[1]
    keep: Array = flags[row % max(len(flags), 1)]
    return keep


def _in_cycle_of_made_rows(ids: Array, flags: Array, selection: Selection, counts: Array) -> Array:
    """`_in_cycle`, which must not mistake a mask over all frames for one that repeats."""
    short = (counts > 0) & (counts < len(flags))
    if short.any() or not len(flags):
        train = int(short.argmax())
        raise DataError(
            f"The mask has {len(flags)} flags, but train {ids[selection.index[train]]} has "
            f"{counts[train]} rows. After tm.Rows, use a list of positions or a labelled mask."
        )
    return _in_cycle(flags, selection, counts)


def pulses(bundle: Bundle, pulse_ids: ArrayLike | slice, field: Name | None) -> Bundle:
    return choosing_frames(bundle, field, functools.partial(_pulses, pulse_ids))


def _pulses(pulse_ids: ArrayLike | slice, bundle: Bundle, field: Name | None) -> Bundle:
    if frames_unknown(bundle, field):
        return bundle
    name = framed(bundle, field)
    own = frame_pulse_ids(bundle, name)
    counts = bundle.column(name).most_rows()
    if counts is not None and own.counts is not None:
        lacking = (own.counts == 0) & (counts > 0)
        if lacking.any():
            raise DataError(f"Train {bundle.ids[lacking][0]} lacks the pulseId of some frames.")
    wanted = _wanted_ids(pulse_ids, own, len(bundle.ids))
    test = functools.partial(_has_id, bundle.ids, name, own, wanted)
    return keep_frames(bundle, name, counts, test, [own])


def _wanted_ids(given: ArrayLike | slice, own: Column, trains: int) -> Array | range:
    """The argument of `pulses`. A slice stays a range, so that a wild ID costs no memory."""
    if isinstance(given, slice):
        ends = (given.start, given.stop, given.step)
        from_the_end = any(end is not None and end < 0 for end in ends)
        found = range(_largest_id(own, trains) + 1 if from_the_end else _ALL_IDS)[given]
        return found if found.step > 0 else found[::-1]
    if isinstance(given, range):
        return given if given.step > 0 else given[::-1]
    if isinstance(given, set | frozenset | tuple):
        given = list(given)
    listed = np.ravel(given)
    if listed.size and listed.dtype.kind not in "iufO":
        raise TypeError(
            f"pulses() takes pulse IDs, as a list or a slice, and not values of type "
            f"{listed.dtype}. For a mask, use frames()."
        )
    # NumPy would round a list of very large integers to floats.
    return as_keys(as_ids(given if isinstance(given, list) else listed, "Pulse IDs"))


def _largest_id(pulse_ids: Column, trains: int) -> int:
    def largest(selection: Selection) -> int:
        return int(np.ma.filled(selection.get(pulse_ids).array, 0).max(initial=0))

    rows = np.ones(trains, np.int64) if pulse_ids.counts is None else pulse_ids.counts
    found = (each for _, each in read_ahead([pulse_ids], rows, largest))
    return max((each for each in found if not isinstance(each, DataError)), default=0)


def _has_id(
    ids: Array,
    name: Name,
    own: Column,
    wanted: Array | range,
    selection: Selection,
    counts: Array,
) -> Array:
    values = beside(selection, counts, own, ids, (name, "pulseId"))
    keys = as_keys(values)
    if not isinstance(wanted, range):
        listed: Array = np.isin(keys, wanted, kind="sort") & (keys != NO_KEY)
        return listed
    # A train has few distinct IDs, and Python tells exactly whether each is in a range.
    distinct, code = np.unique(
        keys.view(np.uint64) if values.dtype.kind == "u" else keys, return_inverse=True
    )
    inside = np.array([value in wanted for value in distinct.tolist()], bool)
    keep: Array = inside[code] & (keys != NO_KEY)
    return keep
