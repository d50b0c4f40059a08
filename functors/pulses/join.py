"""Joining the frames of sources that have the same trains, by place or by pulse ID."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.frames import Traced, identity_of, same_frames
from ..columns.identity import Identity
from ..columns.reindex import flags
from ..errors import DataError, near_matches
from ..events.join import frames_to_pair, with_their_events
from ..runtime.arrays import Array
from ..steps.apply import gated
from ..steps.fields import FLAG
from ..steps.frames import framed
from ..steps.keep_frames import Change, change_frames
from ..steps.rearrange import WhenRead
from .matching import On, Side, partner_of
from .numbering import NumbersById
from .paired_rows import PairedRows, paired_rows
from .pairing import Pairing
from .per_pulse import with_pulses_as_rows
from .slots import Slots, as_slots

SlotsOfSources = ArrayLike | slice | Mapping[str, ArrayLike | slice]


def join_pulses(
    bundles: Mapping[str, Bundle], how: str, on: On | None, slots: SlotsOfSources | None
) -> tuple[Mapping[str, Bundle], dict[str, int]]:
    """The bundles with their frames paired, and how many frames of each have no partner.

    Without `on`, only rows that came with labels are paired. Events go with their frames.
    """
    paired, unpaired = _join_frames(frames_to_pair(bundles), how, on, slots)
    return with_their_events(paired, bundles), unpaired


def _join_frames(
    bundles: Mapping[str, Bundle], how: str, on: On | None, slots: SlotsOfSources | None
) -> tuple[Mapping[str, Bundle], dict[str, int]]:
    if on is not None:
        bundles = _with_pulses_as_rows(bundles, on, slots)
    elif not any(each.labelled_by for b in bundles.values() for each in b.identities.values()):
        return bundles, {}
    sides = [side_of(key, bundle) for key, bundle in bundles.items() if has_frames(bundle)]
    # A detector's frames look for their partners in labelled data, whichever is named first.
    unlabelled = [side for side in sides if not side.identity.labelled_by]
    reference = next(iter(unlabelled or sides), None)
    followers = [] if on else unlabelled[1:]
    others = [side for side in sides if all(side is not each for each in (reference, *followers))]
    if reference is None or not others:
        return bundles, {}
    _check_followers(reference, followers, others[0])

    paired = [reference, *others]
    first = [side.key for side in paired].index(sides[0].key)
    needed = {"inner": tuple(range(len(paired))), "left": (first,), "outer": ()}[how]
    slots_of = _slots_by_source(slots, [side.key for side in others])
    partners = []
    for side in others:
        alone = all(other is side or other.key in slots_of for other in others)
        partners.append(partner_of(reference, side, on, slots_of.get(side.key), alone=alone))
    ids = reference.bundle.ids
    pulse_ids = reference.identity.pulse_ids
    pairing = Pairing(ids, reference.key, reference.places, pulse_ids, tuple(partners), needed)
    outcome = paired_rows(pairing)

    of_frames = _identity_of_frames(reference, others, outcome)
    result = dict(bundles)
    for side in followers:
        result[side.key] = _changed(side, outcome.changes[0], outcome.added)
    is_as_stored = outcome.added is None and not reference.identity.labelled_by
    result[reference.key] = _changed(
        reference, outcome.changes[0], None if is_as_stored else of_frames
    )
    for side, partner, change in zip(others, partners, outcome.changes[1:], strict=True):
        by_place = not partner.by_id and not isinstance(partner.frame_keys, NumbersById)
        result[side.key] = _changed(side, change, of_frames, own_ids=by_place)
    if how == "inner":
        result = _without_empty_trains(result, pairing, outcome.counts)
    return result, dict(zip((side.key for side in paired), outcome.unpaired, strict=False))


def _identity_of_frames(reference: Side, others: Sequence[Side], outcome: PairedRows) -> Identity:
    """The identity of the join's frames, which is that of the reference."""
    own = dataclasses.replace(reference.identity, places=reference.places)
    identity = outcome.added or own.changed(outcome.changes[0])
    pulse_ids = identity.pulse_ids
    if own.labelled_by:
        # An XGM knows only the places of its pulses, and learns their IDs from a pulse pattern.
        for side, change in zip(others, outcome.changes[1:], strict=True):
            if pulse_ids is None and side.identity.pulse_ids is not None:
                pulse_ids = change(side.identity.pulse_ids)
    return Identity(identity.places, pulse_ids, own.labelled_by)


def has_frames(bundle: Bundle) -> bool:
    return any(bundle.columns[name].field.framed for name in bundle.visible)


def side_of(key: str, bundle: Bundle) -> Side:
    try:
        name = framed(bundle, None)
    except ValueError:
        names = [name for name in bundle.visible if bundle.columns[name].field.framed]
        if len(names) > 1:
            raise ValueError(
                f"The fields of {key!r} have different frames, so it cannot be joined by pulse. "
                f"Choose among them with select(). {near_matches('', names)}"
            ) from None
        name = names[0]
    return Side(key, bundle, name)


def _with_pulses_as_rows(
    bundles: Mapping[str, Bundle], on: On, slots: SlotsOfSources | None
) -> dict[str, Bundle]:
    """Turn arrays that have an axis of pulses into rows.

    An axis without a name may as well be a spectrum's. It counts only if `slots` names its source,
    or if there is nothing else to pair.
    """
    named = set(slots) if isinstance(slots, Mapping) else set()
    as_rows = functools.partial(
        with_pulses_as_rows, as_partner=any(map(_is_detector, bundles.values()))
    )
    result = {key: as_rows(bundle, key in named) for key, bundle in bundles.items()}
    if sum(map(has_frames, result.values())) > 1:
        return result
    unnamed_too = {key: as_rows(bundle, True) for key, bundle in result.items()}
    arrays = [key for key in result if unnamed_too[key] is not result[key]]
    if arrays and on == "pulseId":
        raise DataError(
            f"Source {arrays[0]!r} has one array for each train and no pulse IDs. Join it with "
            "on='pulseIndex', or give its IDs to per_pulse(pulse_ids=...)."
        )
    return unnamed_too


def _is_detector(bundle: Bundle) -> bool:
    return has_frames(bundle) and not any(each.labelled_by for each in bundle.identities.values())


def _check_followers(reference: Side, followers: Sequence[Side], labelled: Side) -> None:
    for side in followers:
        if not same_frames(side.bundle.column(side.name), reference.counts):
            raise ValueError(
                f"The rows of {labelled.key!r} are labelled by pulse, but {reference.key!r} and "
                f"{side.key!r} have different frames. Join it with the one that is meant first, "
                "or pair all three with on='pulseIndex' or on='pulseId'."
            )


def _slots_by_source(slots: SlotsOfSources | None, keys: Sequence[str]) -> dict[str, Slots]:
    if slots is None:
        return {}
    if not isinstance(slots, Mapping):
        return dict.fromkeys(keys, as_slots(slots))
    for key in slots:
        if key not in keys:
            raise ValueError(
                f"slots= names {key!r}, which is no source whose pulses are matched to the frames. "
                f"{near_matches(key, keys)}"
            )
    return {key: as_slots(own) for key, own in slots.items()}


def _changed(
    side: Side, change: Change, of_frames: Identity | None, own_ids: bool = False
) -> Bundle:
    """A source with the rows of the join. They are now the frames that `of_frames` describes.

    With `own_ids` it keeps any pulse IDs that it has, as the machine's may not be the detector's.
    """
    bundle = change_frames(side.bundle, side.name, side.counts, change)
    if of_frames is None:
        return bundle
    identities = dict(bundle.identities)
    for name, column in side.bundle.columns.items():
        if name == side.name or same_frames(column, side.counts):
            own = identity_of(bundle, name).pulse_ids if own_ids else None
            # Such IDs are not the detector's, so they say nothing about its vetoes.
            pulse_ids = Traced(own, None) if own else of_frames.pulse_ids
            identities[name] = dataclasses.replace(of_frames, pulse_ids=pulse_ids)
    return dataclasses.replace(bundle, identities=identities)


def _without_empty_trains(
    bundles: dict[str, Bundle], pairing: Pairing, counts: Array | None
) -> dict[str, Bundle]:
    """In an inner join, a train without a pair of frames has no data in any source."""
    if counts is None:
        reference = bundles[pairing.key]
        inputs = [*pairing.inputs, *filter(None, [reference.dropped])]
        empty = WhenRead(functools.partial(_is_empty, pairing, reference.dropped), inputs, FLAG)
        return {**bundles, pairing.key: gated(reference, empty)}
    if counts.all():
        return bundles
    positions = np.where(counts > 0, np.arange(len(counts)), -1)
    return {key: bundle.take(positions, pairing.ids) for key, bundle in bundles.items()}


def _is_empty(pairing: Pairing, dropped: Column | None, selection: Selection) -> Values:
    empty = pairing.pairs(selection).counts == 0
    if dropped is not None:
        empty |= flags(dropped, selection)
    return Values(empty, np.ones(len(selection), np.int64))
