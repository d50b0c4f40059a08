"""Events in a join. Their frames are paired, and each event then gets its frame's numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from ..columns.bundle import Bundle
from ..columns.event_choice import as_frames, with_events
from ..columns.events import frames_of, is_event, link_of, spread_fields
from ..columns.field import Name
from ..columns.frames import identity_of


def _event_fields(bundles: Mapping[str, Bundle]) -> dict[str, Name]:
    """One field of each source that has events."""
    return {
        key: name
        for key, bundle in bundles.items()
        for name in reversed(bundle.visible)
        if is_event(bundle, name)
    }


def frames_to_pair(bundles: Mapping[str, Bundle]) -> dict[str, Bundle]:
    """The bundles with frames in place of events."""
    return {**bundles, **{key: as_frames(bundles[key]) for key in _event_fields(bundles)}}


def with_their_events(
    paired: Mapping[str, Bundle], bundles: Mapping[str, Bundle]
) -> dict[str, Bundle]:
    """Undo `frames_to_pair`. With events of several kinds, values by frame stay as they are."""
    sources = _event_fields(bundles)
    result = {**paired, **{key: with_events(paired[key], bundles[key]) for key in sources}}
    if len(sources) != 1:
        return result
    [(key, name)] = sources.items()
    events = result[key]
    frames = events.columns[frames_of(events, name)]
    if not frames.field.framed:
        return result
    link, identity = link_of(events, name), identity_of(events, name)
    for other in result.keys() - {key}:
        bundle = result[other]
        columns, identities = spread_fields(bundle, link, frames, identity)
        # Images stay by frame, and can no longer take their pulse IDs from the field beside them.
        own = {each: identity_of(bundle, each) for each in bundle.columns if each not in columns}
        result[other] = dataclasses.replace(
            bundle, columns={**bundle.columns, **columns}, identities={**own, **identities}
        )
    return result
