"""Which frames the `Rows` are that a user's function returns for a train."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.events import is_event
from ..columns.field import Name
from ..columns.frames import NUMBERS, Traced, frame_numbers, places_of, pulse_ids_of
from ..columns.identity import Identity
from ..columns.keys import NO_KEY, as_keys, masked_keys
from ..columns.objects import Rows
from ..errors import DataError
from ..runtime.arrays import Array, concatenate, starts
from .rearrange import WhenRead


class _Origin(NamedTuple):
    """The labels of a field with frames that the kernel was given."""

    places: Column
    pulse_ids: Column | None


class Returned(NamedTuple):
    """One field of rows that a kernel returns.

    Attributes
    ----------
    rows
        What it has returned for each selected train, if it has returned rows.
    are_frames
        Whether rows that do not name their frames are the train's frames, all and in order.
    """

    rows: Callable[[Selection], list[Rows | None]]
    are_frames: bool


def has_other_number(given: Bundle, made: Rows | None, train: Selection) -> bool:
    """Whether a train's rows, which do not name their frames, are more or fewer than those."""
    if made is None or made.frames is not None:
        return False
    had = [int(train.get(places_of(given, name)).counts[0]) for name in _framed(given)]
    return max(had, default=0) > 1 and len(np.asanyarray(made.array)) not in (0, *had)


def _framed(given: Bundle) -> list[Name]:
    return [each for each in given.visible if given.columns[each].field.framed]


def places_by_field(bundle: Bundle) -> dict[Name, Column]:
    return {name: places_of(bundle, name) for name in _framed(bundle)}


def _likeliest_origins(given: Bundle, name: Name | None) -> list[Name]:
    """The field that rows replace is their likeliest origin, and then the main one."""
    return sorted(_framed(given), key=lambda each: (each != name, each != given.find("data")))


def traced_identity(given: Bundle, name: Name | None, call: Column, returned: Returned) -> Identity:
    """The identity of a field of rows that a kernel makes from the `given` bundle."""
    names = _likeliest_origins(given, name)
    origins = [_Origin(places_of(given, each), pulse_ids_of(given, each)) for each in names]
    inputs = [call, *(origin.places for origin in origins)]
    places: Column = WhenRead(functools.partial(_places, given.ids, returned, origins), inputs)
    id_columns = [origin.pulse_ids for origin in origins if origin.pulse_ids is not None]
    pulse_ids = None
    if id_columns:
        read = functools.partial(_pulse_ids, given.ids, returned, origins)
        origin = next(each for each in origins if each.pulse_ids is not None)
        places = Traced(places, origin.places)
        pulse_ids = Traced(WhenRead(read, [*inputs, *id_columns], NUMBERS), origin.pulse_ids)
    labelled_by = given.identities.get(names[0], Identity()).labelled_by if names else None
    if names and is_event(given, names[0]):
        labelled_by = "event" if returned.are_frames else None
    return Identity(places, pulse_ids, labelled_by)


def check_order(
    given: Bundle,
    returned: Mapping[Name | None, Any],
    beside: Mapping[Name, Column],
    selection: Selection,
    entry: int,
) -> None:
    """Fields with equally many rows are paired by position, so their frames must be in one order.

    `beside` has the places of the fields that are kept next to those `returned` for this entry.
    """
    made = {name: value for name, value in returned.items() if isinstance(value, Rows)}
    if len(made) + len(beside) < 2 or all(rows.frames is None for rows in made.values()):
        return
    train_id = given.ids[selection.index[entry]]
    given_places = selection.once((given, "places"), lambda _: places_by_field(given))
    orders: dict[Name | None, Array] = {
        name: order_of(rows_of(column, selection, entry)) for name, column in beside.items()
    }
    for name, rows in made.items():
        origins = (given_places[each] for each in _likeliest_origins(given, name))
        had = next(filter(len, (rows_of(each, selection, entry) for each in origins)), None)
        count = len(np.asanyarray(rows.array))
        if had is not None and rows.frames is not None:
            ranks = order_of(had).argsort()  # Unlike places, they tell a frame's events apart.
            orders[name] = order_of(ranks[_chosen(rows.frames, len(had), count, train_id)])
        elif had is not None and len(had) == count:
            orders[name] = order_of(had)
    first_with: dict[int, Name | None] = {}
    for name, order in orders.items():
        other = first_with.setdefault(len(order), name)
        if name in made and (order != orders[other]).any():
            raise DataError(
                f"In train {train_id}, tm.Rows has the frames of {name!r} in another order than "
                f"those of {other!r}, with which they would be paired. Return all fields with the "
                "same frames=, or the tm.Rows alone."
            )


def order_of(places: Array) -> Array:
    """The positions that would put a train's rows back in the recorded order."""
    return np.argsort(frame_numbers(places), kind="stable")


def rows_of(column: Column, selection: Selection, entry: int) -> Array:
    """The rows of one of the selected trains."""
    values, counts = selection.get(column)
    first = selection.once((column, "starts"), lambda _: starts(counts))[entry]
    return values[first : first + counts[entry]]


class _Trace(NamedTuple):
    """A train's `size` rows are these `rows` of an `origin`, or else rows of their own.

    Those have `places`, which are negative if they may be frames but it is unknown which.
    """

    size: int
    origin: _Origin | None = None
    rows: Array | None = None
    places: Array | None = None


def _traces(
    ids: Array, returned: Returned, origins: Sequence[_Origin], selection: Selection
) -> list[_Trace]:
    frames = [selection.get(origin.places).counts.tolist() for origin in origins]
    traces = []
    for entry, made in enumerate(returned.rows(selection)):
        had = [(origin, own[entry]) for origin, own in zip(origins, frames, strict=True)]
        had = [(origin, count) for origin, count in had if count]
        traces.append(_trace(made, had, ids[selection.index[entry]], returned.are_frames))
    return traces


def _trace(
    made: Rows | None, had: list[tuple[_Origin, int]], train_id: object, are_frames: bool
) -> _Trace:
    count = 0 if made is None else len(np.asanyarray(made.array))
    if made is not None and made.frames is not None:
        if not had:  # The kernel has cut a train's one value into pulses, and tells their places.
            return _Trace(count, places=_chosen(made.frames, None, count, train_id))
        origin, frames = had[0]
        return _Trace(count, origin, _chosen(made.frames, frames, count, train_id))
    for origin, frames in had:
        if frames == count and (are_frames or frames == 1):
            return _Trace(count, origin, np.arange(count))
    if all(frames == 1 for _, frames in had):  # Such as a digitizer's trace, cut into pulses.
        return _Trace(count, places=np.arange(count))
    return _Trace(count, places=-1 - np.arange(count))


def _chosen(which: Any, frames: int | None, count: int, train_id: object) -> Array:
    """The positions that ``Rows(frames=which)`` stands for, among so many frames."""
    try:
        if frames is not None:
            index = which if isinstance(which, slice) or np.size(which) else []
            rows: Array = np.arange(frames)[index]
        elif np.asarray(which).dtype == bool:
            rows = np.flatnonzero(np.asarray(which))
        else:
            rows = as_keys(np.asarray(which))
    except (IndexError, TypeError) as error:
        raise DataError(
            f"In train {train_id}, frames= of tm.Rows is no choice among the train's "
            f"{frames or 0} frames: {error}"
        ) from None
    if rows.shape != (count,) or (rows < 0).any():
        raise DataError(
            f"In train {train_id}, tm.Rows has {count} rows, but its frames= does not name one "
            f"frame for each: {rows}."
        )
    return rows


def _labels(trace: _Trace, column: Column, selection: Selection, entry: int) -> Array | None:
    """A label of the frames that a train's rows are, unless the train lacks that label."""
    labels = rows_of(column, selection, entry)
    return labels[trace.rows] if len(labels) else None


def _places(
    ids: Array, returned: Returned, origins: Sequence[_Origin], selection: Selection
) -> Values:
    traces = _traces(ids, returned, origins, selection)
    parts = [
        _labels(trace, trace.origin.places, selection, entry) if trace.origin else trace.places
        for entry, trace in enumerate(traces)
    ]
    return _joined(parts, traces)


def _pulse_ids(
    ids: Array, returned: Returned, origins: Sequence[_Origin], selection: Selection
) -> Values:
    traces = _traces(ids, returned, origins, selection)
    parts: list[Array | None] = []
    for entry, trace in enumerate(traces):
        if returned.are_frames and trace.places is not None and (trace.places < 0).any():
            raise DataError(
                f"In train {ids[selection.index[entry]]}, tm.Rows has {trace.size} rows. In other "
                "trains it has one for each frame, so it is unknown whether rows are frames. Say "
                "which frames they are, as tm.Rows(rows, frames=...), or use events()."
            )
        column = trace.origin and trace.origin.pulse_ids
        parts.append(_labels(trace, column, selection, entry) if column else None)
    keys, counts = _joined(parts, traces)
    return Values(masked_keys(keys), counts)


def _joined(parts: Sequence[Array | None], traces: Sequence[_Trace]) -> Values:
    arrays = [np.empty(0, np.int64)]
    for part, trace in zip(parts, traces, strict=True):
        arrays.append(np.full(trace.size, NO_KEY) if part is None else as_keys(part))
    return Values(concatenate(arrays), np.array([trace.size for trace in traces], np.int64))
