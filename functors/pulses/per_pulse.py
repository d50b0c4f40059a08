"""Turning a train's array of slots into rows: one for each frame, or for each pulse."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
from numpy.typing import ArrayLike

from ..columns.bundle import Bundle
from ..columns.column import Column, Mapped, Selection
from ..columns.field import Field, Name
from ..columns.frames import (
    NUMBERS,
    Places,
    frame_pulse_ids,
    identities_for,
    noted_places_of,
    places_of,
)
from ..columns.identity import Identity, Label
from ..columns.keys import as_keys
from ..columns.labels import pulse_axis
from ..columns.stored import array_column
from ..errors import DataError
from ..runtime.arrays import Array
from ..steps.frames import framed, frames_unknown
from ..steps.keep_frames import keep_frames
from .matching import check_some_id_matches
from .numbering import numbers_by_id
from .slots import (
    SlotValues,
    SlotWithId,
    as_slots,
    check_not_integrating,
    check_one_beamline,
    padding_of,
    slots_as_rows,
)


def per_pulse(
    bundle: Bundle,
    field: Name,
    like: Name | None,
    slots: ArrayLike | slice | None,
    pulse_ids: ArrayLike | Name | None,
) -> Bundle:
    name = bundle.resolve(field)
    if name not in bundle.columns or frames_unknown(bundle, like):
        return bundle
    column = bundle.column(name)
    if column.field.framed or not column.field.shape:
        raise ValueError(
            f"per_pulse() needs one array for each train, which {name!r} is not. Rows that are "
            "pulses already are paired by tm.trains({...}, on='pulseIndex')."
        )
    if slots is not None and pulse_ids is not None:
        raise ValueError("Give slots= or pulse_ids=, not both.")
    like = framed(bundle, like)
    listed = None if slots is None else as_slots(slots, column.field.shape[0])
    if pulse_ids is not None:
        wanted: Column | None = slots_by_id(bundle, like, _ids_of_slots(bundle, pulse_ids))
    else:
        if slots is None:
            check_one_beamline(column, name)
        remedy = "Give pulse_ids=, the detector's ID for each slot."
        wanted = numbers_by_id(bundle, like, "per_pulse()", remedy, has_slots=slots is not None)
        wanted = wanted or noted_places_of(bundle, like, "per_pulse()")
    rows = SlotValues(column, bundle.ids, name, bundle.column(like), wanted, listed)
    if slots is None and pulse_ids is None:
        check_not_integrating(bundle.column(like), rows, name)
    identities = {**bundle.identities, **identities_for(bundle, {name: like})}
    return dataclasses.replace(
        bundle, columns={**bundle.columns, name: rows}, identities=identities
    )


def slots_by_id(bundle: Bundle, like: Name, listed: Column) -> Column:
    """For each frame, the slot of its train's array `listed` that holds its pulse ID, or -1."""
    own = frame_pulse_ids(bundle, like)
    both = (own, slots_as_rows(listed, bundle.ids, "pulse_ids="))
    remedy = "Without pulse_ids=, frames go by their places."
    check_some_id_matches(bundle.ids, both, (repr(like), "pulse_ids="), remedy)
    return SlotWithId(places_of(bundle, like), own, listed, bundle.ids)


def _ids_of_slots(bundle: Bundle, given: ArrayLike | Name) -> Column:
    if bundle.names.is_one_name(given):
        column = bundle.column(given)
        if column.field.framed or len(column.field.shape) != 1:
            raise ValueError(f"pulse_ids= needs one list of IDs for each train, unlike {given!r}.")
        return column
    ids = np.array(given)
    if ids.ndim != 1:
        raise ValueError("pulse_ids= must be a list of IDs, or the name of a field.")
    return array_column(np.broadcast_to(ids, (len(bundle.ids), len(ids))))


def with_pulses_as_rows(bundle: Bundle, unnamed_too: bool, *, as_partner: bool = False) -> Bundle:
    """The bundle with a row for each pulse, where a train's array has an axis of pulses.

    With `unnamed_too`, the only axis of a lone array is taken for the places in the train. Empty
    slots are left out, except `as_partner` of a detector's frames, which pass over them.
    """
    columns: dict[Name, Column] = {}
    identities = {}
    for name in bundle.visible:
        column = bundle.columns[name]
        field = column.field
        label = pulse_axis(field.axes)
        is_lone_list = len(bundle.visible) == len(field.shape) == 1 and field.size > 1
        if field.framed or not (label or (unnamed_too and is_lone_list)):
            continue
        axis = field.axes.index(label) if label else 0
        columns[name] = slots_as_rows(_with_axis_first(column, axis), bundle.ids, name)
        identities[name] = _identity_of_slots(columns[name], field, label, name)
    if not columns:
        return bundle
    result = dataclasses.replace(
        bundle,
        columns={**bundle.columns, **columns},
        identities={**bundle.identities, **identities},
    )
    fields = [bundle.columns[name].field for name in columns]
    is_padded = not as_partner and all(padding_of(field) is not None for field in fields)
    if is_padded or all(pulse_axis(field.axes) for field in fields):
        return _without_padding(result, list(columns))
    return result


def _without_padding(bundle: Bundle, names: list[Name]) -> Bundle:
    """Leave out the slots that are NaN in all these fields, as xarray and `SlotValues` pad."""
    columns = [bundle.columns[name] for name in names]
    counts = columns[0].counts
    for column in columns:
        is_number = column.field.dtype.kind == "f" and not column.field.shape
        if not is_number or column.traits.computes or not np.array_equal(column.counts, counts):  # type: ignore[arg-type]
            return bundle

    def has_value(selection: Selection, counts: Array) -> Array:
        keep: Array = ~np.logical_and.reduce([np.isnan(selection.get(c).array) for c in columns])
        return keep

    return keep_frames(bundle, names[0], counts, has_value, columns)


def _with_axis_first(column: Column, axis: int) -> Column:
    if axis == 0:
        return column
    field = column.field
    shape = (field.shape[axis], *field.shape[:axis], *field.shape[axis + 1 :])
    move = functools.partial(np.moveaxis, source=axis + 1, destination=1)
    return Mapped(column, move, Field(shape, field.dtype, units=field.units))


def _identity_of_slots(rows: Column, field: Field, label: Label | None, name: Name) -> Identity:
    if label is None or label not in field.coords:
        if label == "pulseId":
            raise DataError(f"The axis pulseId of {name!r} has no coordinate to give the IDs.")
        return Identity(labelled_by="pulseIndex")
    values = as_keys(field.coords[label])
    if label == "pulseIndex" and (values < 0).any():
        raise DataError(
            f"{name!r} has the pulseIndex {values.min()}, which is no place in a train."
        )
    column = Mapped(Places(rows), functools.partial(np.take, values), NUMBERS)
    return Identity(None, column, label) if label == "pulseId" else Identity(column, None, label)
