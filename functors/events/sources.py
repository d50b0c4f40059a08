"""Steps on sources of events that `trainmap.kernels` builds on."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ..columns.events import is_event
from ..columns.field import Field, Name
from ..columns.recipe import record, recorded
from ..columns.source import S, Source
from .labels import with_frame_labels
from .lists import as_dense, as_lists, frame_field


def as_photon_list(events: S) -> S:
    """Events with ``pixel`` and ``photons``, straight from `events`, with their frames' labels."""
    listed = events._derive(functools.partial(with_frame_labels, fields=("pixel", "photons")), "")
    record(listed, "photon_list", [events])
    return listed


@recorded
def dense_frames(events: S, field: Name) -> S:
    """The frames in which a field of the events is added up at their ``pixel``."""
    return events._derive(functools.partial(as_dense, pixel="pixel", values=field), ".to_frames()")


@recorded
def frame_lists(
    events: S,
    fields: Sequence[Name] = ("pixel", "photons"),
    name: Name = "data",
    *,
    with_bad: bool = False,
) -> S:
    """A source of frames, whose one field has the `FrameEvents` of these fields."""
    return events._derive(
        functools.partial(as_lists, name=name, fields=fields, with_bad=with_bad), ""
    )


def listed_photons(source: Source, field: Name | None) -> Name | None:
    """The field with the photons if the source is a photon list, and None if it has frames."""
    bundle = source._bound()
    name = bundle.find("photons" if field is None else field)
    return name if name is not None and is_event(bundle, name) else None


def frames_behind(events: Source, field: Name = "photons") -> Field:
    """The description of the frames that a field's events were found in."""
    bundle = events._bound()
    return frame_field(bundle, bundle.resolve(field))
