"""Functors that were written for pasha."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import pasha.functor

from ..columns.bundle import Bundle
from ..columns.column import Selection
from ..columns.field import Field
from ..columns.ids import as_ids
from ..columns.objects import Loose, describe
from ..columns.source import Source
from ..runtime.buffers import private_copy

_PARTS = 256


def unwrap(value: Any) -> Any:
    """The collection inside one of pasha's own functors, or else the value's functor, if any."""
    if not isinstance(value, pasha.functor.Functor) and hasattr(value, "_pasha_functor_"):
        value = value._pasha_functor_()
    if type(value) is pasha.ExtraDataFunctor:
        return value.obj
    if type(value) in (pasha.SequenceFunctor, pasha.NdarrayFunctor, pasha.DataArrayFunctor):
        inner = value.sequence
        labelled = "trainId" in getattr(inner, "coords", ())
        if not isinstance(inner, str | bytes | dict) and not labelled:
            return inner
    return value


def is_foreign(value: object) -> bool:
    """Whether this is a functor that offers only ``split`` and ``iterate``."""
    return isinstance(value, pasha.functor.Functor) and not isinstance(value, Source)


def as_train(entry: Any, position: int) -> tuple[Any, Any, Any]:
    """``(index, train_id, data)`` from an entry that may lack the ID, or both."""
    if len(entry) == 3:
        return entry[0], entry[1], entry[2]
    if len(entry) == 2:
        return entry[0], entry[0], entry[1]
    return position, position, entry[0] if len(entry) == 1 else entry


class _Entries(Loose):
    def __init__(self, functor: Any) -> None:
        self.functor = functor
        self.shares = list(functor.split(_PARTS))
        field = Field((), np.dtype(float))
        listed: list[tuple[Any, Any, int, int]] = []
        for number, share in enumerate(self.shares):
            for place, entry in enumerate(functor.iterate(share)):
                index, train_id, data = as_train(entry, len(listed))
                if not listed:
                    field = describe(data)
                listed.append((index, train_id, number, place))
        if all(isinstance(entry[0], int | np.integer) for entry in listed):
            listed.sort(key=lambda entry: int(entry[0]))  # Shares may interleave.
        self.places = [entry[2:] for entry in listed]
        ids = as_ids([entry[1] for entry in listed])
        super().__init__(field, np.ones(len(ids), np.int64), ids, "data")

    def items(self, selection: Selection) -> list[Any]:
        wanted = [self.places[index] for index in selection.index.tolist()]
        found = {}
        for number, group in itertools.groupby(sorted(set(wanted)), key=lambda place: place[0]):
            places = {place for _, place in group}
            entries = itertools.islice(self.functor.iterate(self.shares[number]), max(places) + 1)
            for place, entry in enumerate(entries):
                if place in places:
                    found[number, place] = private_copy(as_train(entry, 0)[2])
        return [found[place] for place in wanted]


def foreign_bundle(functor: Any) -> Bundle:
    """Such a functor does not tell its trains, so this iterates it once to list them."""
    column = _Entries(functor)
    return Bundle(column.ids, {"data": column}, "bare")
