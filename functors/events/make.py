"""`Functor.events`: the bundle of the events that a function finds in a bundle's frames."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from ..columns.bundle import Bundle, Prober
from ..columns.column import Column, Selection
from ..columns.events import (
    FRAMES,
    HIT_INDEX,
    HitIndex,
    events_bundle,
    frames_column,
    is_event,
    spread_fields,
)
from ..columns.field import Field, Name
from ..columns.frames import identity_of, places_of
from ..columns.masks import MASK
from ..columns.valid import ValidValues
from ..runtime.arrays import Array
from ..steps.apply_frames import call_on, empty_rows
from ..steps.arguments import check_parameters
from ..steps.frames import without_dropped
from ..steps.regions import Function
from ..steps.roi import field_names
from ..steps.step import Step
from .call import EventCall, EventField, Events, Fields, checked_events

# If the first frame has no events, so many trains are asked for some, which tell their types.
_TRAINS_ASKED = 4


def events(
    bundle: Bundle, function: Function, field: Name | Sequence[Name] | None, probe: Prober | None
) -> Bundle:
    if not isinstance(function, Step):
        check_parameters(function, "events()", ("frames",), "It gets a block of frames.")
    if field is None and isinstance(function, Step):
        field = function.field
    if any(name not in bundle.columns for name in field_names(bundle, field)):
        return bundle  # An earlier step gave no values.
    call = call_on(EventCall, bundle, function, field)
    if is_event(bundle, call.main):
        raise ValueError(f"{call.main!r} holds events already. Change them with apply_frames().")
    if call.adds_up:
        raise ValueError(f"{type(function).__name__} adds up over modules, so it gives no events.")
    first = _first_events(call, bundle, probe)
    if first is None:
        return Bundle(bundle.ids, {}, dropped=bundle.dropped, fields_unknown=True)
    fields = {name: Field(array.shape[1:], array.dtype, True) for name, array in first.items()}
    if isinstance(step := call.cutting.function, Step):
        fields = {name: step.describe(str(name), each) for name, each in fields.items()}

    found = Events(call, fields)
    places = places_of(bundle, call.main)
    if call.counts is None:
        places = without_dropped(places, call.named[call.main])
    frames = frames_column(places, call.field, _bad_in_every_frame(call))
    columns: dict[Name, Column] = {
        name: EventField(found, name, each, frames) for name, each in fields.items()
    }
    columns = columns or {HIT_INDEX: HitIndex(found)}
    own = identity_of(bundle, call.main)
    made = events_bundle(bundle.ids, columns, found, frames, own.pulse_ids, own.labelled_by)
    return _with_small_fields(made, bundle, call, found)


def _bad_in_every_frame(call: EventCall) -> Array | None:
    """The flat indices of the bad pixels, or None if they may differ from frame to frame."""
    frames, field = call.named[call.main], call.field
    has_mask = call.keywords.get(MASK) is not None
    has_mask |= isinstance(frames, ValidValues) and frames.mask is not None
    is_cleaned = field.stored_dtype is not None  # A step has turned bad pixels into NaN.
    if has_mask or is_cleaned or field.valid_range is not None:
        return None
    step = call.cutting.function if isinstance(call.cutting.function, Step) else Step()
    return np.flatnonzero(step._fixed_bad_pixels(field))


def _first_events(call: EventCall, bundle: Bundle, probe: Prober | None) -> Fields | None:
    """Some events, or none in arrays of the right types. None if there is no frame to try."""
    if probe is None:
        return checked_events(call.call(call.cutting.function, empty_rows(call)), 0).fields
    positions = (bundle.present() if call.counts is None else call.counts > 0).nonzero()[0]
    first = probe(functools.partial(_of_first_frame, Events(call)), bundle, positions)
    # NumPy makes floats of an empty list.
    if first and any(array.shape == (0,) and array.dtype == float for array in first.values()):
        some = functools.partial(_of_train_with_events, Events(call))
        return probe(some, bundle, positions[:_TRAINS_ASKED]) or first
    return first


def _of_first_frame(events: Events, train: Selection) -> Fields | None:
    if events.call.counts is not None:
        train = train.inner(slice(None), train.index, np.zeros(1, np.int64))
    found, _ = events.found(train)
    return {name: a[:1] for name, a in found.fields.items()} if len(found.per_frame) else None


def _of_train_with_events(events: Events, train: Selection) -> Fields | None:
    found, counts = events.found(train)
    return {name: a[:1] for name, a in found.fields.items()} if counts.any() else None


def _with_small_fields(made: Bundle, bundle: Bundle, call: EventCall, link: Column) -> Bundle:
    """Events keep what their train has one value of, and what their frame has one number of."""
    frames = made.columns[FRAMES]
    others = {
        name: column
        for name, column in bundle.columns.items()
        if name not in made.columns and name not in call.names and not is_event(bundle, name)
    }
    # Where a train has one frame, its images are such values too, but no one wants them here.
    by_train = {
        name: column
        for name, column in others.items()
        if not column.field.framed and (call.field.framed or column.field.shape != call.field.shape)
    }
    of_frames = {name: each for name, each in others.items() if _has_frames_of(each, call)}
    identity = made.identities[made.visible[0]]
    spread, identities = spread_fields(Bundle(bundle.ids, of_frames), link, frames, identity)
    kept = {**by_train, **spread}
    return dataclasses.replace(
        bundle,
        columns={**made.columns, **kept},
        form="dict",
        hidden=made.hidden | (bundle.hidden & set(kept)),
        aliases={alias: name for alias, name in bundle.aliases.items() if name in kept},
        identities={**made.identities, **identities},
    )


def _has_frames_of(column: Column, call: EventCall) -> bool:
    """Whether a field may have the call's frames. If only reading tells, that checks it."""
    own, frames = column.most_rows(), call.named[call.main].most_rows()
    if own is None or frames is None:
        return call.field.framed
    return call.field.framed and bool(((own == frames) | (own == 0) | (frames == 0)).all())
