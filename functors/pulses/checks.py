"""Noticing ahead of the work that places or pulse IDs do not mean what a step takes them for."""

from __future__ import annotations

import warnings

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column
from ..columns.field import Name
from ..columns.frames import NUMBERS, identity_of, places_of
from ..columns.keys import NO_KEY, find, keys_ahead, repeats, shown
from ..columns.stored import ArrayStore, Stored
from ..errors import DataError, PulseWarning
from ..runtime.arrays import Array
from ..runtime.public import users_stacklevel
from ..steps.concat import source_numbers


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


def check_ids_are_listed(
    train_ids: Array, pulse_ids: Column, listed: Array, name: Name, remedy: str
) -> None:
    """`check_some_id_matches` for ``pulse_ids=``, one list that serves all trains."""
    trains = len(train_ids)
    rows = Stored(
        ArrayStore(listed), NUMBERS, np.zeros(trains, np.int64), np.full(trains, len(listed))
    )
    check_some_id_matches(train_ids, (pulse_ids, rows), (repr(name), "pulse_ids="), remedy)


def warn_if_ids_differ(
    bundle: Bundle, name: Name, places: Column | None, pulse_ids: Column | None, what: str
) -> None:
    """Warn if a result that goes by its places has other pulse IDs there than the frames."""
    own_ids = identity_of(bundle, name).pulse_ids
    if own_ids is None or places is None or pulse_ids is None:
        return
    for index, lists in keys_ahead([places_of(bundle, name), own_ids, places, pulse_ids]):
        own_places, own, other_places, other = lists
        if len(own.values) != len(own_places.values):
            continue
        found = find(own_places, other_places)
        theirs = np.append(other.values, NO_KEY)[found]
        differs = (theirs != own.values) & (theirs != NO_KEY) & (own.values != NO_KEY)
        if differs.any():
            row = int(differs.argmax())
            _warn(
                f"{what} goes by the place of each frame, but frame {own_places.values[row]} of "
                f"train {bundle.ids[index[own.train[row]]]} is pulse {theirs[row]} there and pulse "
                f"{own.values[row]} in {name!r}. To go by pulse ID, pass result.series(name)."
            )
            return


def warn_if_places_shift(bundle: Bundle, name: Name, what: str, remedy: str) -> None:
    """Warn if the trains of one run have their pulses at different places, as reduced data has."""
    if shift := shifted_places(bundle, name):
        _warn(
            f"{what} goes by each frame's place in its train, but in {name!r}, {shift}. If frames "
            f"were vetoed before they were stored, places no longer tell pulses. {remedy}"
        )


def shifted_places(bundle: Bundle, name: Name) -> str | None:
    """In words, two frames of one run whose places and pulse IDs disagree, if there are any."""
    identity = identity_of(bundle, name)
    if identity.pulse_ids is None or identity.labelled_by == "pulseIndex":
        return None
    runs = source_numbers(identity.pulse_ids, len(bundle.ids))
    # Both lists hold columns of (run, key, the other key, train), with each key of a run once.
    by_place = by_id = np.empty((4, 0), np.int64)
    for index, (places, ids) in keys_ahead([places_of(bundle, name), identity.pulse_ids]):
        if len(places.values) != len(ids.values):
            continue
        train = index[ids.train]
        rows = np.stack([runs[train], places.values, ids.values, train])
        rows = rows[:, (ids.values != NO_KEY) & (places.values >= 0)]
        by_place, clash = _distinct(np.hstack([by_place, rows]))
        if clash is None and not repeats(ids).any():  # LPD repeats its IDs for each gain stage.
            by_id, clash = _distinct(np.hstack([by_id, rows[[0, 2, 1, 3]]]))
            clash = None if clash is None else clash[[0, 2, 1, 3]]
        if clash is not None:
            one, other = (
                f"frame {place} of train {bundle.ids[at]} is pulse {pulse_id}"
                for _, place, pulse_id, at in clash.T.tolist()
            )
            return f"{one} and {other}"
    return None


def _distinct(rows: Array) -> tuple[Array, Array | None]:
    """One entry for each run and key, and two that disagree on the other key, if any do."""
    rows = rows[:, np.lexsort([rows[1], rows[0]])]
    again = np.zeros(rows.shape[1], bool)
    again[1:] = (rows[:2, 1:] == rows[:2, :-1]).all(axis=0)
    clashes = (again[1:] & (rows[2, 1:] != rows[2, :-1])).nonzero()[0]
    if len(clashes):
        return rows, rows[:, clashes[0] : clashes[0] + 2]
    return rows[:, ~again], None


def _warn(message: str) -> None:
    warnings.warn(message, PulseWarning, stacklevel=users_stacklevel())
