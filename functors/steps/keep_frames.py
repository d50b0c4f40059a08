"""Keeping the frames that pass a test, in a field and in all that have the same frames."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.field import Name
from ..columns.frames import identity_of, places_of, same_frames
from ..columns.keys import Keys, find, read_ahead, repeats
from ..columns.masks import mask_beside, own_mask_name
from ..columns.reindex import Pick
from ..errors import DataError
from ..runtime.arrays import Array, expand
from .rearrange import Growing, Rearranged, Unreadable, WhenRead, picked

# Flags the frames to keep, given some whole trains and the number of frames in each.
Test = Callable[[Selection, Array], Array]
Change = Callable[[Column], Column]


def keep_frames(
    bundle: Bundle, name: Name, counts: Array | None, test: Test, inputs: Sequence[Column] = ()
) -> Bundle:
    """Keep the frames of a field that pass a test, which reads the `inputs`.

    `counts` are the frames in each train. The test runs now, unless only a step can tell them
    or the inputs.
    """
    change: Change
    if counts is not None and all(each.counts is not None for each in inputs):
        pick, unreadable = tested_ahead(counts, test, inputs)
        change = functools.partial(picked_or_failing, pick, unreadable)
    else:
        places = places_of(bundle, name)
        rows = WhenRead(functools.partial(_passing_rows, places, test), [places, *inputs])
        change = functools.partial(Rearranged, rows=rows)
    return change_frames(bundle, name, counts, change)


def tested_ahead(counts: Array, test: Test, inputs: Sequence[Column]) -> tuple[Pick, Unreadable]:
    """Run a test on all trains. Beyond the rows that pass, it holds only a block at a time."""

    def passing(selection: Selection) -> Values:
        own = counts[selection.index]
        return _flagged_rows(own, test(selection, own))

    kept = np.zeros(len(counts), np.int64)
    rows = Growing()
    errors = {}
    for index, found in read_ahead(inputs, counts, passing):
        if isinstance(found, DataError):
            errors[int(index[0])] = str(found)
            # The train keeps one row, so that something is read for it and fails.
            found = Values(np.arange(min(counts[index[0]], 1)), np.minimum(counts[index], 1))
        rows.add(found.array)
        kept[index] = found.counts
    return Pick(counts, kept, rows.array()), Unreadable(errors)


def picked_or_failing(pick: Pick, unreadable: Unreadable, column: Column) -> Column:
    return unreadable.apply(picked(column, pick))


def _flagged_rows(counts: Array, keep: Array) -> Values:
    train, row = expand(counts)
    return Values(row[keep], np.bincount(train[keep], minlength=len(counts)))


def _passing_rows(places: Column, test: Test, selection: Selection) -> Values:
    counts = selection.get(places).counts
    return _flagged_rows(counts, test(selection, counts))


def change_frames(bundle: Bundle, name: Name, counts: Array | None, change: Change) -> Bundle:
    """Change the rows of a field, and alike those of the others that have its frames.

    `counts` are the field's frames, if known.
    """
    lead, places = bundle.column(name), places_of(bundle, name)
    changes: dict[Name, Change] = {}
    for other, column in bundle.columns.items():
        if other == name or same_frames(column, counts):
            changes[other] = change
        elif _only_reading_compares(lead, column):
            inputs = (places, change(places), places_of(bundle, other))
            follow = functools.partial(_following_rows, bundle.ids, (name, other), *inputs)
            changes[other] = functools.partial(Rearranged, rows=WhenRead(follow, inputs))
    for other in list(changes):  # A mask that was made for a field knows no places of its own.
        mask = own_mask_name(other)
        if mask_beside(bundle, other) == mask and bundle.columns[mask].field.framed:
            changes[mask] = changes[other]
    return with_rows_changed(bundle, changes)


def _only_reading_compares(lead: Column, other: Column) -> bool:
    """Whether two fields have both passed through apply(), which made the rows of one or both."""
    if not other.field.framed or lead.counts is not None or other.counts is not None:
        return False
    return lead.most_rows() is None or other.most_rows() is None


def with_rows_changed(bundle: Bundle, changes: Mapping[Name, Change]) -> Bundle:
    """The bundle with other rows in some fields, whose identities go along."""
    columns, identities = dict(bundle.columns), dict(bundle.identities)
    for name, change in changes.items():
        columns[name] = change(bundle.columns[name])
        if columns[name].most_rows() is None:
            # The column can no longer tell its places, nor be compared with a pulseId beside it.
            whole = dataclasses.replace(identity_of(bundle, name), places=places_of(bundle, name))
            identities[name] = whole.changed(change)
        elif name in identities:
            identities[name] = identities[name].changed(change)
    return dataclasses.replace(bundle, columns=columns, identities=identities)


def _following_rows(
    ids: Array,
    names: tuple[Name, Name],
    before: Column,
    after: Column,
    follower: Column,
    selection: Selection,
) -> Values:
    """The rows of a follower that go with the frames that are left, given the places of all."""
    had, own = (selection.get(column).counts for column in (before, follower))
    old, places = Keys.read(before, selection), Keys.read(follower, selection)
    no_frames = np.zeros(len(selection), bool)
    for keys in (old, places):
        no_frames[keys.train[keys.values < 0]] = True
    # Stored rows that are more or fewer than the frames may be another detector's.
    comparable = (had == own) | (had == 0) | (own == 0)
    if follower.counts is None:
        comparable |= ~no_frames
    if not comparable.all():
        train = int((~comparable).argmax())
        raise DataError(
            f"Train {ids[selection.index[train]]} has {had[train]} rows of {names[0]!r} and "
            f"{own[train]} of {names[1]!r}, so a choice of the first says nothing of the second. "
            f"Leave {names[1]!r} out with select(), choose frames before apply(), or say which "
            "frames the rows are with tm.Rows(rows, frames=...)."
        )
    # Equally many rows go together by position, unless both are frames that a step has chosen.
    by_position = (had == own) & (no_frames | (follower.counts is not None))
    wanted = places.values.copy()
    wanted[by_position[places.train]] = old.values[by_position[old.train]]
    left = Keys.read(after, selection)
    found = find(Keys(places.train, wanted), left)
    rows, counts = _flagged_rows(own, found >= 0)
    if not repeats(left).any():  # A join may have put the frames in another order.
        rows = rows[found[found >= 0].argsort(kind="stable")]
    return Values(rows, counts)
