"""The numbers by which the frames of one source find their partners in another.

Joins and labelled masks both come here, so both refuse the same mistakes.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Mapped
from ..columns.field import Name
from ..columns.frames import (
    NUMBERS,
    frame_numbers,
    identity_of,
    places_of,
    real_places_of,
    same_frames,
)
from ..columns.identity import Identity
from ..columns.keys import NO_KEY, find, keys_ahead, shown
from ..errors import DataError
from ..runtime.arrays import Array
from .numbering import (
    FEWEST_IDS,
    as_recorded,
    ids_at_equal_places,
    labels_by_run,
    numbers_by_id,
    recorded_labels,
)
from .pairing import Partner
from .slots import PulsePlaces, Slots, SlotValues, check_not_integrating, check_one_beamline

On = Literal["pulseIndex", "pulseId"]


class Side(NamedTuple):
    """A source with frames, and the field whose frames these are."""

    key: str
    bundle: Bundle
    name: Name

    @property
    def identity(self) -> Identity:
        return identity_of(self.bundle, self.name)

    @property
    def counts(self) -> Array | None:
        return self.bundle.column(self.name).most_rows()

    @property
    def places(self) -> Column:
        return places_of(self.bundle, self.name)

    @property
    def pulse_ids(self) -> Column:
        if (found := self.identity.pulse_ids) is None:
            raise DataError(
                f"Source {self.key!r} has no pulse IDs, so it cannot be matched by them. To go by "
                "the place in the train, use on='pulseIndex' and labels of that name."
            )
        return found


def partner_of(
    frames: Side, side: Side, on: On | None, slots: Slots | None, *, alone: bool = True
) -> Partner:
    """How `frames` find their rows of `side`.

    It is not `alone` if a further source takes the frames' places for those of the X-ray pulses.
    """
    both = (frames, side)
    labels = [each.identity.labelled_by for each in both]
    if on == "pulseId" or (on is None and "pulseId" in labels):
        remedy = "To pair them by their places in the train, use on='pulseIndex'"
        remedy += ", and label the rows by pulseIndex." if "pulseId" in labels else "."
        frame_ids, own_ids = frames.pulse_ids, side.pulse_ids
        names = (repr(frames.key), repr(side.key))
        check_some_id_matches(side.bundle.ids, (frame_ids, own_ids), names, remedy)
        _check_no_offset(frames, side, remedy)
        return Partner(side.key, side.places, own_ids, frame_ids, True, None)
    if "pulseId" in labels:
        raise DataError(
            f"The rows of {both[labels.index('pulseId')].key!r} are labelled by pulseId alone, "
            "which does not tell their places in the train. Join with on='pulseId', or label them "
            "by pulseIndex, as EXtra does with pulse_dim='pulseIndex'."
        )
    # A result has the stored places of its frames, which another device does not share.
    with_ids = [each.identity.labelled_by for each in both if each.identity.pulse_ids]
    if "frame" in labels and "pulseIndex" not in labels and with_ids != ["frame"]:
        frame_keys, own_keys = (stored_places(each) for each in both)
        if slots is None:
            _check_same_ids(frames, side, frame_keys, own_keys)
    else:
        what = f"Matching {frames.key!r} with {side.key!r}"
        frame_keys, own_keys = (_pulse_numbers(each, what, slots is not None) for each in both)
        own_keys = _with_laser_only(frames, side, frame_keys, slots, alone) or own_keys
    rows = side.bundle.column(side.name)
    if slots is None:
        check_one_beamline(rows, side.key)
        if side.identity.labelled_by == "pulseIndex":
            check_not_integrating(frames.bundle.column(frames.name), rows, side.key)
    if isinstance(rows, SlotValues) and rows.padding is not None:
        own_keys = PulsePlaces(own_keys, rows)
    return Partner(side.key, side.places, own_keys, frame_keys, False, slots)


def stored_places(side: Side) -> Column:
    """The numbers that a result gives to all rows, even to those that are no frames."""
    return Mapped(side.places, frame_numbers, NUMBERS)


def _pulse_numbers(side: Side, what: str, has_slots: bool) -> Column:
    remedy = (
        "Join the run's LITFRM source too, or give the ID of each slot to "
        "per_pulse(pulse_ids=...). If every pulse has its frame, say so with slots=np.s_[:]."
    )
    by_id = numbers_by_id(side.bundle, side.name, what, remedy, has_slots=has_slots)
    return by_id or real_places_of(side.bundle, side.name, what)


def check_some_id_matches(
    train_ids: Array, columns: tuple[Column, Column], names: tuple[str, str], remedy: str
) -> None:
    """Refuse two lists of pulse IDs that have none in common in any train."""
    example = None
    for index, (own, other) in keys_ahead(columns):
        if (find(own, other) >= 0).any():
            return
        shared = np.intersect1d(*(keys.train[keys.values != NO_KEY] for keys in (own, other)))
        if example is None and len(shared):
            train = int(shared[0])
            example = (
                f"In train {train_ids[index[train]]}, {names[0]} has {shown(own, train)} and "
                f"{names[1]} has {shown(other, train)}."
            )
    if example is not None:
        raise DataError(
            f"No pulse ID of {names[0]} matches one of {names[1]}. {example} A detector need not "
            f"count pulses as the machine does. {remedy}"
        )


def _check_no_offset(frames: Side, side: Side, remedy: str) -> None:
    """Refuse IDs that overlap, but seem to count from different pulses."""
    label = side.identity.labelled_by
    if label and label == frames.identity.labelled_by:
        return  # Two tables may each list any of the pulses.
    theirs = recorded_labels(side.bundle, side.name)
    if label:  # A table's own choice of pulses counts, so that a user can settle the matter.
        theirs = labels_by_run(side.places, side.pulse_ids, len(side.bundle.ids))
    their_run = np.full(len(side.bundle.ids), -1)
    for number, other_run in enumerate(theirs):
        their_run[other_run.trains] = number
    for run in recorded_labels(frames.bundle, frames.name):
        own = np.unique(run.pulse_ids)
        for other_run in (theirs[n] for n in np.unique(their_run[run.trains]) if n >= 0):
            other = np.unique(other_run.pulse_ids)
            early, late = own[0] < other[0], own[0] > other[0]
            overhangs = (early and own[-1] < other[-1]) or (late and own[-1] > other[-1])
            shifted = overhangs and min(len(own), len(other)) >= FEWEST_IDS
            # The machine's pattern tells its first pulse, which only a veto keeps from frame 0.
            if label == "pulseIndex" and other_run.places[0] == 0:
                shifted |= early or (late and run.is_regular and run.places[0] == 0)
            if shifted:
                raise DataError(
                    f"The pulse IDs of {frames.key!r} run from {own[0]} to {own[-1]}, and those of "
                    f"{side.key!r} from {other[0]} to {other[-1]}, so equal IDs may be different "
                    f"pulses. Join the run's LITFRM source too, which matches them. {remedy} If "
                    "the IDs are right, choose the pulses that both have with .pulses()."
                )


def _check_same_ids(frames: Side, side: Side, frame_keys: Column, own_keys: Column) -> None:
    """Refuse a result that goes by its places, if it has other pulse IDs there than the frames."""
    frame_ids, own_ids = frames.identity.pulse_ids, side.identity.pulse_ids
    if frame_ids is None or own_ids is None:
        return
    for train, place, own, other in ids_at_equal_places(frame_keys, frame_ids, own_keys, own_ids):
        for row in (own != other).nonzero()[0][:1]:
            raise DataError(
                f"{side.key!r} goes by the place of each frame, but frame {place[row]} of train "
                f"{frames.bundle.ids[train[row]]} is pulse {other[row]} there and pulse {own[row]} "
                f"in {frames.key!r}. To go by pulse ID, pass result.series(name). To go by place, "
                "pass it without its coordinate pulseId."
            )


def _with_laser_only(
    frames: Side, side: Side, frame_keys: Column, slots: Slots | None, alone: bool
) -> Column | None:
    """The places that count a pattern's laser-only pulses, if the frames evidently do so.

    Otherwise it is None, and only X-ray pulses count, as in `identity_of_table`.
    """
    found = side.bundle.sibling(side.name, "pulseIndex")
    if side.identity.labelled_by != "pulseIndex" or found is None:
        return None
    labels = side.bundle.columns[found]
    if not same_frames(labels, side.counts) or frames.identity.labelled_by == "pulseIndex":
        return None
    x_rays = np.full(len(side.bundle.ids), np.iinfo(np.int64).max)
    for index, (place, label) in keys_ahead([side.places, labels]):
        if len(place.values) == len(label.values):
            moved = place.values > label.values
            np.minimum.at(x_rays, index[place.train[moved]], place.values[moved])
    has_laser_only = x_rays < np.iinfo(np.int64).max
    if not has_laser_only.any():
        return None
    needed = _pulses_needed(frames, frame_keys, slots)
    beyond = has_laser_only & (needed > x_rays)
    # The IDs tell which of the two counts the frames follow, if they fit one of them alone.
    fits_x_rays = fits_all = True
    if slots is None:
        fits_x_rays, fits_all = (
            _in_step(frames, side, frame_keys, n) for n in (side.places, labels)
        )
    if not beyond.any() and (fits_x_rays or not fits_all):
        return None
    has_a_frame_each = (needed == np.asarray(side.counts))[beyond].all()
    if alone and fits_all and has_a_frame_each:
        return labels
    train = int((beyond if beyond.any() else has_laser_only).argmax())
    raise DataError(
        f"In train {side.bundle.ids[train]}, {side.key!r} has {x_rays[train]} X-ray pulses with "
        f"laser-only pulses among them, and {frames.key!r} has {needed[train]} frames. Say which "
        "X-ray pulse each frame has seen with slots=, and -1 for none."
    )


def _in_step(frames: Side, side: Side, frame_keys: Column, own_keys: Column) -> bool:
    """Whether the IDs of paired rows, if they have any, differ by one offset in each train."""
    frame_ids, own_ids = frames.identity.pulse_ids, side.identity.pulse_ids
    if frame_ids is None or own_ids is None:
        return True
    blocks = ids_at_equal_places(frame_keys, frame_ids, own_keys, own_ids)
    return not any(
        np.diff(own - other)[np.diff(train) == 0].any() for train, _, own, other in blocks
    )


def _pulses_needed(frames: Side, frame_keys: Column, slots: Slots | None) -> Array:
    """For each train, how many pulses the recorded frames reach over."""
    recorded = as_recorded(frames.identity.pulse_ids or frames.places)
    counts = np.zeros(len(frames.bundle.ids), np.int64)
    if recorded is not None and recorded.counts is not None:
        counts += recorded.counts
    for index, (keys,) in keys_ahead([frame_keys]):
        np.maximum.at(counts, index[keys.train], keys.values + 1)
    if slots is None:
        return counts
    highest = np.maximum.accumulate([-1, *slots[: counts.max()]])
    needed: Array = highest[np.minimum(counts, len(highest) - 1)] + 1
    return needed
