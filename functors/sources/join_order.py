"""Refusing a join whose sources have equally many frames, but in different orders.

Without ``on=``, steps and reducers pair such frames by position. Only ``tm.Rows(frames=)`` can
change their order, but a cache or a written file then keeps it.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, RowByRow, Selection, Values, crop, walk
from ..columns.field import Name, Region
from ..columns.frames import places_of
from ..columns.identity import Identity
from ..columns.keys import read_ahead
from ..errors import DataError
from ..runtime.arrays import Array, expand
from ..steps.traced_rows import order_of, rows_of
from .written import Numbered


def checked_columns(bundles: Mapping[str, Bundle], key: str) -> dict[Name, Column]:
    """The columns of one source of a join, which check their order if it may have changed."""
    bundle = bundles[key]
    columns = dict(bundle.columns)
    names = [name for name in _paired_by_position(bundle) if _has_own_places(bundle, name)]
    if not names:
        return columns
    others = [
        (other, places_of(bundles[other], name))
        for other in bundles
        if other != key
        for name in _paired_by_position(bundles[other])
    ]
    for name in names:
        places = places_of(bundle, name)
        if others and _may_be_reordered(places):
            columns[name] = InOrder(columns[name], places, key, others, bundle.ids)
    return columns


def _paired_by_position(bundle: Bundle) -> list[Name]:
    framed = [name for name in bundle.visible if bundle.columns[name].field.framed]
    return [name for name in framed if not bundle.identities.get(name, Identity()).labelled_by]


def _has_own_places(bundle: Bundle, name: Name) -> bool:
    """Whether a step or a written file tells the places. Other frames are in the recorded order."""
    is_noted = bundle.identities.get(name, Identity()).places is not None
    return is_noted or any(isinstance(each, Numbered) for each in walk([bundle.columns[name]]))


def _may_be_reordered(places: Column) -> bool:
    if places.counts is None:
        return True
    found = read_ahead([places], places.counts, functools.partial(_reordered_entries, places))
    return any(not isinstance(entries, DataError) and len(entries) for _, entries in found)


def _reordered_entries(places: Column, selection: Selection) -> Array:
    """The entries of the trains whose frames are not in the order in which they were recorded."""
    values, counts = selection.get(places)
    entry = expand(counts)[0]
    is_frame = values >= 0
    entry, numbers = entry[is_frame], values[is_frame]
    return np.unique(entry[1:][(entry[1:] == entry[:-1]) & (numbers[1:] < numbers[:-1])])


class InOrder(RowByRow):
    """A column of the source `key`, whose frames must be in the order of the `others`.

    Their places are no inputs, since they are read only for a train that was reordered.
    """

    def __init__(
        self, column: Column, places: Column, key: str, others: list[tuple[str, Column]], ids: Array
    ) -> None:
        super().__init__(column.field, None, [column, places])
        self.zero_part = column.zero_part
        self.key = key
        self.others = others
        self.ids = ids

    def read(self, selection: Selection) -> Values:
        self._check(selection)
        return selection.get(self.inputs[0])

    def items(self, selection: Selection) -> list[Any]:
        self._check(selection)
        return self.inputs[0].items(selection)

    def narrow(self, region: Region) -> Column:
        column, places = self.inputs
        return InOrder(crop(column, region), places, self.key, self.others, self.ids)

    def _check(self, selection: Selection) -> None:
        places = self.inputs[1]
        for entry in _reordered_entries(places, selection).tolist():
            own = order_of(rows_of(places, selection, entry))
            for other, other_places in self.others:
                theirs = order_of(rows_of(other_places, selection, entry))
                if len(theirs) == len(own) and (theirs != own).any():
                    raise DataError(
                        f"In train {self.ids[selection.index[entry]]}, tm.Rows has put the frames "
                        f"of {self.key!r} in another order than those of {other!r}, with which "
                        "they would be paired. Join them with on='pulseIndex'."
                    )
