"""Joining sources by train ID."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.field import Name
from ..columns.frames import PULSE_ID, identities_for, with_own_pulse_ids
from ..columns.identity import Identity
from ..columns.ids import are_positions, comparable, look_up
from ..columns.masks import MASK, heeding_masks, keeping_masks
from ..columns.names import joined_names
from ..columns.reindex import flags
from ..columns.source import Source
from ..errors import DataError
from ..pulses.join import SlotsOfSources, join_pulses
from ..pulses.matching import On
from ..runtime.arrays import Array
from ..steps import hold
from ..steps.apply import gated
from ..steps.fields import FLAG
from .by_run import with_logbooks_by_train
from .euxfel.lit_frames import by_detector_ids, is_lit_frames
from .join_order import checked_columns

S = TypeVar("S", bound=Source)


def join(
    kind: type[S],
    sources: Mapping[str, Source],
    how: str,
    on: On | None = None,
    slots: SlotsOfSources | None = None,
) -> S:
    """The sources side by side, as a functor of the class `kind`."""
    _check_arguments(sources, how, on, slots)
    sources = with_logbooks_by_train(kind, sources)
    keys, parents = list(sources), list(sources.values())
    ids = dict(zip(keys, comparable([parent.train_ids for parent in parents]), strict=True))
    held = _held_keys(sources, how)
    # A held source has a value for any later train, and so brings no trains of its own.
    own_ids = {key: ids[key] for key in keys if key not in held}
    every = np.unique(np.concatenate(list(own_ids.values())))
    found, has = [], []
    for key, source in sources.items():
        with_data = source._with_data()
        positions = look_up(every, ids[key], f"Source {key!r}")
        if key in held:
            _check_holdable(key, source, every)
            if source._fixed is not None:
                with_data = hold.with_values(source._fixed)
            positions = hold.latest(every, ids[key], with_data)
        found.append(positions)
        has.append(np.append(with_data, False)[positions])
    is_own = np.array([key not in held for key in keys])
    _check_overlap(own_ids, np.array(found)[is_own] >= 0, how)

    has_data = np.array(has)
    first_ids = next(iter(own_ids.values()))
    chosen = np.arange(len(every)) if how == "outer" else every.searchsorted(first_ids)
    if how == "inner":
        chosen = chosen[has_data[:, chosen].all(axis=0)]
    # The report counts against each source the trains that the join would have had but for it.
    expected = np.isin(every, first_ids) if how == "left" else has_data[is_own].any(axis=0)
    build = functools.partial(
        _joined,
        keys=keys,
        ids=every[chosen],
        positions=[positions[chosen] for positions in found],
        required={"inner": len(keys), "left": 1, "outer": 0}[how],
        lost={key: int((expected & ~own).sum()) for key, own in zip(keys, has, strict=True)},
        held=held,
        on=on,
        slots=slots,
    )
    joined = kind(
        every[chosen],
        build,
        f"{how} join of {', '.join(keys)}",
        parents,
        present=has_data[:, chosen].sum(axis=0) > 0,
        empties=on is not None or any(map(_is_labelled, parents)),
    )
    joined._held = False
    return joined


def _check_arguments(
    sources: Mapping[str, Source], how: str, on: On | None, slots: SlotsOfSources | None
) -> None:
    if how not in ("inner", "left", "outer"):
        raise ValueError(f"join must be 'inner', 'left' or 'outer', not {how!r}.")
    if not sources or not all(isinstance(key, str) for key in sources):
        raise TypeError("A join needs a dict from names, as strings, to sources.")
    if on not in (None, "pulseIndex", "pulseId"):
        raise ValueError(f"on must be 'trainId', 'pulseIndex' or 'pulseId', not {on!r}.")
    if slots is not None and on != "pulseIndex":
        raise ValueError("slots= maps places in the train, so it needs on='pulseIndex'.")


def _is_labelled(source: Source) -> bool:
    identities = {} if source._fixed is None else source._fixed.identities
    return any(identity.labelled_by for identity in identities.values())


def _held_keys(sources: Mapping[str, Source], how: str) -> tuple[str, ...]:
    held = tuple(key for key, source in sources.items() if source._held)
    if len(held) == len(sources):
        raise ValueError("Every source is held, so none says which trains the join has.")
    if how == "left" and next(iter(sources)) in held:
        raise ValueError("A left join has the trains of its first source, which cannot be held.")
    return held


def _check_holdable(key: str, source: Source, wanted: Array) -> None:
    ids = source.train_ids
    if source._drops:
        raise ValueError(
            f"Source {key!r} is held, but apply() or filter() may drop the train with its latest "
            "value. Use where() or apply_frames() on it, or put that step after the join."
        )
    if ids.dtype.kind == "U":
        raise DataError(
            f"Source {key!r} has strings as IDs, which tell no time, so it cannot be held."
        )
    if len(ids) > 1 and len(wanted) and are_positions(ids) and wanted[0] >= len(ids):
        raise DataError(
            f"Source {key!r} has no train IDs and counts from 0, so every train from {wanted[0]} "
            "on would hold its last value. Give it some with tm.trains(x, train_ids=...)."
        )


def _check_overlap(ids: Mapping[str, Array], listed: Array, how: str) -> None:
    """Refuse sources without an ID in common. `listed` says which source has which train."""
    listed = listed[listed.any(axis=1)]
    if len(listed) < 2:
        return
    if how == "inner":
        overlap = listed.all(axis=0).any()
    else:  # Each source must share a train with some other.
        overlap = (listed & (listed.sum(axis=0) > 1)).any(axis=1).all()
    if overlap:
        return
    spans = [
        f"{key!r} has {np.sort(own)[0]} to {np.sort(own)[-1]}"
        for key, own in ids.items()
        if len(own)
    ]
    raise DataError(
        f"The sources have no train ID in common: {'; '.join(spans)}. A collection without IDs "
        "counts from 0; give it some with tm.trains(x, train_ids=...)."
    )


def _joined(
    *bundles: Bundle,
    keys: list[str],
    ids: Array,
    positions: list[Array],
    required: int,
    lost: dict[str, int],
    held: Collection[str] = (),
    on: On | None = None,
    slots: SlotsOfSources | None = None,
) -> Bundle:
    taken = {
        key: hold.held(bundle, ids) if key in held else bundle.take(at, ids)
        for key, bundle, at in zip(keys, bundles, positions, strict=True)
    }
    how = {0: "outer", 1: "left"}.get(required, "inner")
    if on is not None and any(map(is_lit_frames, taken.values())):
        if slots is not None:
            raise ValueError("LITFRM tells the pulse of each frame. Leave out slots=.")
        taken, on = by_detector_ids(taken), "pulseId"
    paired, unpaired = join_pulses(taken, how, on, slots)
    return side_by_side(paired, required, lost, unpaired)


def side_by_side(
    bundles: Mapping[str, Bundle],
    required: int,
    lost: Mapping[str, int],
    unpaired: Mapping[str, int],
) -> Bundle:
    """The fields of bundles of equal length under their keys, with the first one's IDs.

    A train that one of the first `required` bundles drops is dropped from all.
    """
    parts = list(bundles.values())
    changes, names = joined_names({key: bundle.names for key, bundle in bundles.items()})
    columns: dict[Name, Column] = {}
    identities: dict[Name, Identity] = {}
    lost, unpaired = dict(lost), dict(unpaired)
    for key, bundle in bundles.items():
        checked = checked_columns(bundles, key)
        columns |= {changes[key][name]: column for name, column in checked.items()}
        identities |= identities_for(bundle, {new: old for old, new in changes[key].items()})
        lost |= {f"{key}.{inner}": count for inner, count in bundle.lost.items()}
        unpaired |= {f"{key}.{inner}": count for inner, count in bundle.unpaired.items()}
    joined = Bundle(
        parts[0].ids,
        columns,
        hidden=frozenset(names.hidden),
        aliases=names.aliases,
        lost=lost,
        fields_unknown=any(bundle.fields_unknown for bundle in parts),
        identities=identities,
        unpaired=unpaired,
    )
    for key, bundle in bundles.items():
        joined = keeping_masks(joined, bundle, {new: old for old, new in changes[key].items()})
    joined = heeding_masks(joined, {MASK} & columns.keys())
    joined = with_own_pulse_ids(joined, [PULSE_ID])
    dropped = [bundle.dropped for bundle in parts[:required] if bundle.dropped is not None]
    return gated(joined, _AnyOf(dropped)) if dropped else joined


class _AnyOf(Column):
    """Flags the trains that any of its inputs flags."""

    def __init__(self, dropped: Sequence[Column]) -> None:
        super().__init__(FLAG, None, dropped)

    def read(self, selection: Selection) -> Values:
        dropped = np.logical_or.reduce([flags(column, selection) for column in self.inputs])
        return Values(dropped, np.ones(len(selection), np.int64))
