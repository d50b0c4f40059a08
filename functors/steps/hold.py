"""Giving each train the latest value of a source at or before it."""

from __future__ import annotations

import dataclasses

import numpy as np

from ..columns.bundle import Bundle
from ..columns.ids import comparable
from ..columns.reindex import Take
from ..runtime.arrays import Array
from ..runtime.declared import fingerprinted


@fingerprinted("hold")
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


def held(bundle: Bundle, ids: Array) -> Bundle:
    """The bundle for these trains. Each field holds its own last value, as its channel would."""
    changes: dict[bytes, Take] = {}
    columns, identities = {}, {}
    for name, column in bundle.columns.items():
        has_value = np.ones(len(bundle.ids), bool) if column.counts is None else column.counts > 0
        # Fields with the same trains share one change, and so share what they read.
        key = has_value.tobytes()
        if key not in changes:
            changes[key] = Take(latest(ids, bundle.ids, has_value))
        columns[name] = changes[key].apply(column)
        if name in bundle.identities:
            identities[name] = bundle.identities[name].changed(changes[key].apply)
    return dataclasses.replace(bundle, ids=ids, columns=columns, identities=identities)
