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
    Link,
    events_bundle,
    frames_column,
    is_event,
    spread_fields,
)
from ..columns.field import Field, Name
from ..columns.frames import identity_of, places_of
from ..columns.masks import MASK, has_pixels, mask_beside, valid_column
from ..steps.apply_frames import call_on, empty_rows
from ..steps.arguments import check_parameters
from ..steps.frames import without_dropped
from ..steps.held import held_in_probe
from ..steps.regions import Function, is_built_in
from ..steps.roi import field_names
from ..steps.step import Step
from .call import (
    BadPixelChanges,
    EventCall,
    EventField,
    Events,
    Fields,
    NotesBadPixels,
    checked_events,
)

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
    given = bundle
    if isinstance(function, Step):
        function, given = function._rearranged(bundle, field_names(bundle, field)[0])
    call = call_on(EventCall, given, function, field)
    if is_event(bundle, call.main):
        raise ValueError(f"{call.main!r} holds events already. Change them with apply_frames().")
    if call.adds_up:
        raise ValueError(f"{type(function).__name__} adds up over modules, so it gives no events.")
    if isinstance(function, NotesBadPixels):
        call = _with_mask_beside(call, bundle)
    first = _first_events(call, bundle, probe)
    if first is None:
        return Bundle(bundle.ids, {}, dropped=bundle.dropped, fields_unknown=True)
    fields = {name: Field(array.shape[1:], array.dtype, True) for name, array in first.items()}
    if isinstance(step := call.cutting.function, Step):
        fields = {name: step.describe(str(name), each) for name, each in fields.items()}

    # A built-in step notes the bad pixels itself, with those of its own arguments.
    is_ours = is_built_in(type(function))
    has_bad_pixels = isinstance(function, NotesBadPixels) if is_ours else has_pixels(call.field)
    has_bad_pixels &= call.field.size > 0
    valid = valid_column(bundle, call.main) if has_bad_pixels and not is_ours else None
    found = Events(call, fields, valid)
    places = places_of(bundle, call.main)
    frames = recorded = frames_column(places, call.field)
    if call.counts is None:
        frames = frames_column(without_dropped(places, call.named[call.main]), call.field)
    columns: dict[Name, Column] = {
        name: EventField(found, name, each, frames) for name, each in fields.items()
    }
    columns = columns or {HIT_INDEX: HitIndex(found)}
    own = identity_of(bundle, call.main)
    bad = BadPixelChanges(found, frames) if has_bad_pixels else None
    made = events_bundle(bundle.ids, columns, found, frames, bad, own.pulse_ids, own.labelled_by)
    # As after a filter of frames, their labels can be read ahead of the work.
    of_frames = dataclasses.replace(made.identities[FRAMES], places=recorded)
    made = dataclasses.replace(made, identities={**made.identities, FRAMES: of_frames})
    return _with_small_fields(made, bundle, call, found)


def _with_mask_beside(call: EventCall, bundle: Bundle) -> EventCall:
    """The call with the stored values and their mask, if it has them with the mask applied."""
    mask = mask_beside(bundle, call.main)
    if mask is None or MASK not in call.keywords or call.keywords[MASK] is not None:
        return call
    stored = valid_column(bundle, call.main, by_row=False, fixed=False)
    named = {**call.named, call.main: stored, mask: bundle.columns[mask]}
    keywords = {**call.keywords, MASK: mask}
    return EventCall(call.cutting, call.region, call.ids, named, call.names, False, keywords)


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
    train.scope.claim(held_in_probe(events.call))
    if events.call.counts is not None:
        train = train.inner(slice(None), train.index, np.zeros(1, np.int64))
    found, _ = events.found(train)
    return {name: a[:1] for name, a in found.fields.items()} if len(found.per_frame) else None


def _of_train_with_events(events: Events, train: Selection) -> Fields | None:
    found, counts = events.found(train)
    return {name: a[:1] for name, a in found.fields.items()} if counts.any() else None


def _with_small_fields(made: Bundle, bundle: Bundle, call: EventCall, link: Link) -> Bundle:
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
