"""Choosing among the frames of events, so that each event goes with its frame."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from .bundle import Bundle
from .column import Column, Selection, Values
from .events import (
    EventRows,
    FrameLink,
    frames_of,
    is_bad_pixels_field,
    is_event,
    is_frames_field,
)
from .field import Field, Name
from .frames import identity_of, places_of
from .identity import Identity
from .keys import Keys, find


def as_frames(bundle: Bundle) -> Bundle:
    """The bundle with the frames in place of their events, for a step that chooses frames."""
    columns = {
        name: column
        for name, column in bundle.columns.items()
        if not is_event(bundle, name) and not is_bad_pixels_field(name)
    }
    hidden = frozenset(name for name in bundle.hidden & set(columns) if not is_frames_field(name))
    identities = {name: each for name, each in bundle.identities.items() if name in columns}
    return dataclasses.replace(bundle, columns=columns, hidden=hidden, identities=identities)


def with_events(chosen: Bundle, bundle: Bundle) -> Bundle:
    """Undo `as_frames`: a bundle of `chosen` frames, with those of the events that are theirs."""
    columns, identities = dict(bundle.columns), dict(chosen.identities)
    columns |= chosen.columns
    kept: dict[tuple[Column, Name], Column] = {}
    for name in [each for each in bundle.columns if is_event(bundle, each)]:
        identity, frames = identity_of(bundle, name), frames_of(bundle, name)
        before, after = bundle.columns[frames], chosen.columns[frames]
        if after is not before:
            places = places_of(bundle, name)
            flags = kept.setdefault(
                (places, frames), _IsKept(FrameLink(places, before), before, after)
            )
            columns[name] = _Kept(bundle.columns[name], flags, after)
            identity = Identity(
                _Kept(places, flags, after),
                identity.pulse_ids and _Kept(identity.pulse_ids, flags, after),
                identity.labelled_by,
            )
        identities[name] = identity
    return dataclasses.replace(chosen, columns=columns, hidden=bundle.hidden, identities=identities)


def choosing_frames(
    bundle: Bundle, field: Name | None, choose: Callable[[Bundle, Name | None], Bundle]
) -> Bundle:
    """``choose(bundle, field)``, where events go with the frames that are chosen."""
    if not any(is_event(bundle, name) for name in bundle.columns):
        return choose(bundle, field)
    if field is not None and is_event(bundle, bundle.resolve(field)):
        field = frames_of(bundle, bundle.resolve(field))
    return with_events(choose(as_frames(bundle), field), bundle)


class _IsKept(Column):
    """Flags the events whose frames are still there."""

    def __init__(self, link: Column, before: Column, after: Column) -> None:
        super().__init__(Field((), np.dtype(bool), framed=True), None, [link, before, after])

    def read(self, selection: Selection) -> Values:
        link, counts = selection.get(self.inputs[0])
        before, after = (Keys.read(column, selection) for column in self.inputs[1:])
        return Values((find(before, after) >= 0)[link], counts)


class _Kept(EventRows):
    """The flagged events of a column."""

    def __init__(self, column: Column, flags: Column, frames: Column) -> None:
        super().__init__(column.field, frames, column, flags)

    def read(self, selection: Selection) -> Values:
        (array, _), (flags, counts) = map(selection.get, self.inputs[:2])
        kept_before = np.append(0, flags.cumsum())
        return Values(array[flags], np.diff(kept_before[counts.cumsum()], prepend=0))
