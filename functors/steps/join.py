"""Joining sources by train ID."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.field import Field, Name
from ..columns.ids import comparable, look_up
from ..columns.names import joined_names
from ..columns.reindex import Drop, flags
from ..columns.source import Source
from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.declared import fingerprinted

S = TypeVar("S", bound=Source)


def join(kind: type[S], sources: Mapping[str, Source], how: str) -> S:
    if how not in ("inner", "left", "outer"):
        raise ValueError(f"join must be 'inner', 'left' or 'outer', not {how!r}.")
    if not sources or not all(isinstance(key, str) for key in sources):
        raise TypeError("A join needs a dict from names, as strings, to sources.")
    keys, parents = list(sources), list(sources.values())
    lists = comparable([parent.train_ids for parent in parents])
    every = np.unique(np.concatenate(lists))
    found = np.array(
        [look_up(every, ids, f"Source {key!r}") for key, ids in zip(keys, lists, strict=True)]
    )
    _check_overlap(keys, lists, found >= 0, how)
    has = np.array(
        [np.append(p._with_data(), False)[at] for p, at in zip(parents, found, strict=True)]
    )
    rows = np.arange(len(every)) if how == "outer" else every.searchsorted(lists[0])
    if how == "inner":
        rows = rows[has[:, rows].all(axis=0)]
    counted = has.any(axis=0) if how != "left" else np.isin(every, lists[0])
    build = functools.partial(
        _joined,
        keys=keys,
        ids=every[rows],
        positions=list(found[:, rows]),
        required={"inner": len(keys), "left": 1, "outer": 0}[how],
        lost={key: int((counted & ~own).sum()) for key, own in zip(keys, has, strict=True)},
    )
    label = f"{how} join of {', '.join(keys)}"
    return kind(every[rows], build, label, parents, present=has[:, rows].sum(axis=0) > 0)


def _check_overlap(keys: list[str], lists: list[Array], listed: Array, how: str) -> None:
    listed = listed[listed.any(axis=1)]
    if len(listed) < 2:
        return
    shared = listed.sum(axis=0) > 1
    if listed.all(axis=0).any() if how == "inner" else (listed & shared).any(axis=1).all():
        return
    spans = [
        f"{key!r} has {np.sort(ids)[0]} to {np.sort(ids)[-1]}"
        for key, ids in zip(keys, lists, strict=True)
        if len(ids)
    ]
    raise DataError(
        f"The sources have no train ID in common: {'; '.join(spans)}. A collection without IDs "
        "counts from 0; give it some with tm.trains(x, train_ids=...)."
    )


@fingerprinted("_joined", "ids keys lost positions required")
def _joined(
    *bundles: Bundle,
    keys: list[str],
    ids: Array,
    positions: list[Array],
    required: int,
    lost: dict[str, int],
) -> Bundle:
    taken = [bundle.take(at, ids) for bundle, at in zip(bundles, positions, strict=True)]
    return side_by_side(dict(zip(keys, taken, strict=True)), required, lost)


def side_by_side(bundles: Mapping[str, Bundle], required: int, lost: Mapping[str, int]) -> Bundle:
    """The fields of bundles of equal length under their keys, with the first one's IDs.

    A train that one of the first `required` bundles drops is dropped from all.
    """
    parts = list(bundles.values())
    gates = [bundle.dropped for bundle in parts[:required] if bundle.dropped is not None]
    gate = _AnyOf(gates) if gates else None
    drop = gate and Drop(gate)
    changes, names = joined_names({key: bundle.names for key, bundle in bundles.items()})
    hidden, aliases = names.hidden, names.aliases
    columns: dict[Name, Column] = {}
    for key, bundle in bundles.items():
        for name, column in bundle.columns.items():
            columns[changes[key][name]] = drop.apply(column) if drop else column
        lost = {**lost, **{f"{key}.{inner}": count for inner, count in bundle.lost.items()}}
    fields_unknown = any(bundle.fields_unknown for bundle in parts)
    return Bundle(
        parts[0].ids, columns, "dict", frozenset(hidden), aliases, gate, lost, fields_unknown
    )


@fingerprinted("AnyOf")
class _AnyOf(Column):
    def __init__(self, gates: Sequence[Column]) -> None:
        super().__init__(Field((), np.dtype(bool)), None, gates)

    def read(self, selection: Selection) -> Values:
        dropped = np.logical_or.reduce([flags(gate, selection) for gate in self.inputs])
        return Values(dropped, np.ones(len(selection), np.int64))
