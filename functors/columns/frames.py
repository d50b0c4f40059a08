"""A frame's identity: its place in the train as recorded, and its pulse ID if it has one.

Mostly the place is `Column.numbers`, and the ID is in a field ``pulseId`` beside the frames. A step
that would lose either notes an `Identity` in its bundle. The functions here look in both.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array, expand
from .bundle import Bundle
from .column import Column, Mapped, Selection, Values
from .field import Field, Name
from .identity import NO_PLACE, Identity
from .keys import masked_keys
from .reindex import Drop, Reindexed

PULSE_ID = "pulseId"
NUMBERS = Field((), np.dtype(np.int64), framed=True)


class Places(Column):
    """The places of a column's rows. It reads that column only if nothing else tells its rows.

    It has rows for a train even if a step may drop the train, so it can be read ahead of the work.
    """

    def __init__(self, frames: Column) -> None:
        counts = frames.most_rows()
        super().__init__(NUMBERS, counts, [frames] if counts is None else [])
        self.frames = frames

    def read(self, selection: Selection) -> Values:
        if self.counts is None:
            counts = selection.get(self.frames).counts
            entry, row = expand(counts)
        else:
            entry, row, counts = self.locate(selection)
        return Values(self.frames.numbers(selection.index[entry], row), counts)

    def numbers(self, index: Array, row: Array) -> Array:
        return self.frames.numbers(index, row)


def places_of(bundle: Bundle, name: Name) -> Column:
    """The place of each of a field's rows, which is negative for one that is no recorded frame."""
    return _noted(bundle, name).places or Places(bundle.column(name))


def noted_places_of(bundle: Bundle, name: Name, purpose: str) -> Column | None:
    """`places_of` for a `purpose` that needs real frames, or None if `Column.numbers` serves."""
    places = _noted(bundle, name).places
    if places is None:
        return None
    return Mapped(places, functools.partial(_real_places, name, purpose), NUMBERS)


def real_places_of(bundle: Bundle, name: Name, purpose: str) -> Column:
    """`places_of`, refusing the rows that have none. `purpose` names what needs them."""
    return noted_places_of(bundle, name, purpose) or Places(bundle.column(name))


def _real_places(name: Name, purpose: str, places: Array) -> Array:
    if (places < 0).any():
        raise DataError(
            f"{purpose} goes by each frame's place in its train, but some rows of {name!r} have "
            "none. If apply() returned more or fewer rows than the train has frames, say which "
            "frames they are, as tm.Rows(rows[keep], frames=keep), or choose them with .frames(). "
            "If an outer join added them, use join='left'."
        )
    return places


def frame_numbers_of(bundle: Bundle, name: Name) -> Column | None:
    """The column for ``Batch.frame``, or None if `Column.numbers` gives that."""
    places = _noted(bundle, name).places
    return places and Mapped(places, frame_numbers, NUMBERS)


def frame_numbers(places: Array) -> Array:
    """The places, the position of a row that a step made, and -1 for one that a join added."""
    if type(places) is np.ndarray and places.min(initial=0) == 0:
        return places
    numbers = np.where(places < 0, -1 - places, places)
    return np.where(places == NO_PLACE, -1, numbers)


def pulse_ids_of(bundle: Bundle, name: Name) -> Column | None:
    """The pulse ID of each of a field's rows, if they have any."""
    noted = _noted(bundle, name).pulse_ids
    if noted is not None:
        return noted
    frames, found = bundle.column(name), bundle.sibling(name, PULSE_ID)
    if found is None or not frames.field.framed:
        return None
    column = bundle.columns[found]
    if column.field.size != 1 or not same_frames(column, frames.most_rows()):
        return None  # It belongs to other rows.
    if column.field.shape:
        column = column.narrow((0,) * len(column.field.shape))
    return without_drops(column) or column


def frame_pulse_ids(bundle: Bundle, name: Name) -> Column:
    """The column with the pulse ID of each frame of a field."""
    found = pulse_ids_of(bundle, name)
    if found is None:
        raise DataError(
            f"There is no pulseId beside {name!r}, with one value for each of its frames. Choose "
            "frames by their places."
        )
    return found


def same_frames(column: Column, counts: Array | None) -> bool:
    """Whether a column is known to have these frames, in the trains where both have any."""
    own = column.most_rows()
    if not column.field.framed or own is None or counts is None:
        return False
    return bool(((own == counts) | (own == 0) | (counts == 0)).all())


def identity_of(bundle: Bundle, name: Name) -> Identity:
    """A field's identity in a form that no longer depends on the fields beside it."""
    return dataclasses.replace(_noted(bundle, name), pulse_ids=pulse_ids_of(bundle, name))


def identities_for(bundle: Bundle, old_names: Mapping[Name, Name]) -> dict[Name, Identity]:
    """The identities for a new bundle, whose fields have the frames of these fields of this one."""
    identities = {}
    for new, old in old_names.items():
        if old in bundle.columns and bundle.columns[old].field.framed:
            identity = identity_of(bundle, old)
            if identity.places or identity.pulse_ids or identity.labelled_by:
                identities[new] = identity
    return identities


def with_own_pulse_ids(bundle: Bundle, given: Iterable[Name]) -> Bundle:
    """Let a field ``pulseId`` among those that a user has `given` replace the IDs noted so far."""
    given = set(given)
    identities = dict(bundle.identities)
    for name, frames in bundle.columns.items():
        found = bundle.sibling(name, PULSE_ID) if frames.field.framed else None
        if found is None or found not in given:
            continue
        column, noted = bundle.columns[found], _noted(bundle, name)
        if same_frames(column, frames.most_rows()) and name in identities:
            identities[name] = dataclasses.replace(noted, pulse_ids=None)
        elif column.field.framed and column.field.size == 1 and column.most_rows() is None:
            fitting = _IfAsMany(column, places_of(bundle, name))
            identities[name] = dataclasses.replace(noted, pulse_ids=fitting)
    return dataclasses.replace(bundle, identities=identities)


class _IfAsMany(Column):
    """The pulse IDs that a kernel returns, in the trains where it has one for each frame."""

    def __init__(self, pulse_ids: Column, places: Column) -> None:
        super().__init__(NUMBERS, None, [pulse_ids, places])

    def read(self, selection: Selection) -> Values:
        (pulse_ids, counts), (_, frames) = map(selection.get, self.inputs)
        fits = counts == frames
        return Values(masked_keys(pulse_ids[fits.repeat(counts)]), counts * fits)


def _noted(bundle: Bundle, name: Name) -> Identity:
    return bundle.identities.get(name) or Identity()


def without_drops(column: Column) -> Column | None:
    """The stored column behind steps that only drop trains, or None if a step makes its values.

    It can be read ahead of the work, without running any of those steps.
    """
    if not column.traits.computes:
        return column
    if isinstance(column, Reindexed):
        stored = without_drops(column.inputs[0])
        if stored is None or isinstance(column.change, Drop):
            return stored
        return column.change.apply(stored)
    if isinstance(column, Combined):
        parts = [without_drops(part) for part in column.inputs]
        stored_parts = [part for part in parts if part is not None]
        return column.with_inputs(stored_parts) if len(stored_parts) == len(parts) else None
    return None


class Combined(Column):
    """A column whose values all come from its inputs, so that it can be made again from others."""

    def with_inputs(self, inputs: list[Column]) -> Column:
        raise NotImplementedError


class Traced(Column):
    """Places or pulse IDs, with the `origin` that they were picked from, if it is the frames'."""

    def __init__(self, labels: Column, origin: Column | None) -> None:
        super().__init__(labels.field, labels.counts, [labels])
        self.origin = origin

    def read(self, selection: Selection) -> Values:
        return selection.get(self.inputs[0])

    def take(self, positions: Array) -> Column | None:
        labels = self.inputs[0].take(positions)
        return None if labels is None or self.origin else Traced(labels, None)

    def numbers(self, index: Array, row: Array) -> Array:
        return self.inputs[0].numbers(index, row)

    def most_rows(self) -> Array | None:
        return self.inputs[0].most_rows()
