"""Giving each train the latest value of a source at or before it."""

from __future__ import annotations

import dataclasses

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column
from ..columns.ids import comparable
from ..columns.keys import read_ahead
from ..columns.reindex import Take
from ..errors import DataError
from ..runtime.arrays import Array, unknown


def hold(bundle: Bundle) -> Bundle:
    """The recipe of `tm.hold`. On its own the source stays as it is; a join does the holding."""
    return bundle


def latest(wanted: Array, ids: Array, has_value: Array) -> Array:
    """For each wanted ID, the position of the last train with a value at or before it, or -1."""
    wanted, ids = comparable([wanted, ids])
    positions = has_value.nonzero()[0]
    positions = positions[np.argsort(ids[positions], kind="stable")]
    found: Array = np.append(positions, -1)[ids[positions].searchsorted(wanted, "right") - 1]
    return found


def with_values(bundle: Bundle) -> Array:
    """Whether each train has a value in some field."""
    found = np.zeros(len(bundle.ids), bool)
    for name in bundle.visible:
        found |= _has_value(bundle.columns[name], len(found))
    return found


def _has_value(column: Column, trains: int) -> Array:
    """A stored number that is NaN, or a logbook's empty cell, is no new value."""
    if column.counts is None:
        return np.ones(trains, bool)
    has_value = column.counts > 0
    if column.field.framed or column.field.shape or column.traits.computes:
        return has_value
    for index, values in read_ahead([column], column.counts, lambda block: block.get(column)):
        if not isinstance(values, DataError):  # That is left to the trains that hold it.
            has_value[index[values.counts > 0]] = ~_is_empty(values.array)
    return has_value


def _is_empty(values: Array) -> Array:
    empty = unknown(values)
    if empty is None:
        empty = np.zeros(len(values), bool)
    if values.dtype.kind in "OUT":
        empty |= np.array([isinstance(each, str) and not each for each in values.tolist()], bool)
    return empty


def held(bundle: Bundle, ids: Array) -> Bundle:
    """The bundle for these trains. Each field holds its own last value, as its channel would."""
    changes: dict[bytes, Take] = {}
    columns, identities = {}, {}
    for name, column in bundle.columns.items():
        has_value = _has_value(column, len(bundle.ids))
        # Fields with the same trains share one change, and so share what they read.
        key = has_value.tobytes()
        if key not in changes:
            changes[key] = Take(latest(ids, bundle.ids, has_value))
        columns[name] = changes[key].apply(column)
        if name in bundle.identities:
            identities[name] = bundle.identities[name].changed(changes[key].apply)
    return dataclasses.replace(bundle, ids=ids, columns=columns, identities=identities)
