"""What earlier releases recorded of the pulses."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ...functors.columns.column import Column, Selection, walk
from ...functors.columns.frames import Places, Traced, without_drops
from ...functors.columns.keys import read_ahead
from ...functors.pulses import (
    choose,
    join,
    numbering,
    paired_rows,
    pairing,
    per_pulse,
    slots,
)
from ..declared import StandIn, declare


def pulses_were_wrong(columns: Iterable[Column]) -> bool:
    """Whether earlier releases gave these columns padding for a pulse, or another pulse."""
    return any(
        isinstance(column, numbering.NumbersById) or _gave_padding(column)
        for column in walk(columns)
    )


def _gave_padding(column: Column) -> bool:
    if not isinstance(column, slots.SlotValues) or column.padding is None:
        return False
    if type(column.like) is Column:  # A row for each slot, of which a join has picked some.
        return False
    arrays = without_drops(column.inputs[0])
    wanted: Column | None = column.wanted
    if column.wanted.counts is None and not isinstance(column.wanted, slots.SlotWithId):
        wanted = numbering.as_recorded(column.wanted)  # A kernel's rows are some of these frames.
    if arrays is None or wanted is None or wanted.counts is None or wanted.traits.computes:
        return True  # Only running the user's steps could tell.
    stored = slots.SlotValues(arrays, column.ids, column.name, wanted, wanted, column.slots)

    def in_block(selection: Selection) -> bool:
        return bool(np.any(stored.as_stored(selection).array == column.padding))

    blocks = read_ahead(stored.inputs, wanted.counts, in_block)
    return any(found is True for _, found in blocks)


def _as_per_pulse(column: slots.SlotValues) -> StandIn:
    arrays, places = column.inputs
    inputs, is_noted = [arrays], not (isinstance(places, Places) and places.frames is column.like)
    if isinstance(places, slots.SlotWithId):
        inputs += places.inputs[1:]
        places, is_noted = places.inputs[0], column.like.most_rows() is None
    if is_noted or places.counts is None:
        inputs.append(places)
    entries: dict[str, object] = {
        "computes": column.traits.computes,
        "counts": column.counts,
        "field": column.field,
        "ids": column.ids,
        "inputs": tuple(inputs),
        "like": column.like,
        "name": column.name,
        "opaque": column.traits.opaque,
        "slots": column.slots,
    }
    if is_noted:
        entries["noted"] = places
    if pulses_were_wrong([column]):
        entries["(revision)"] = 1
    return StandIn("PerPulse", entries)


declare(choose.frames, "frames", "field which")
declare(join._is_empty, "_is_empty")
declare(choose._is_listed, "_is_listed")
declare(choose._in_train, "_in_train")
declare(paired_rows._part_of_pairs, "_part_of_pairs")
declare(pairing.Partner, "Partner", "by_id frame_keys key keys rows slots")
declare(pairing.Pairing, "Pairing", "ids key needed partners places pulse_ids")
declare(
    slots.SlotValues,
    "PerPulse",
    derived="ids like name padding slots wanted",
    counts_as=_as_per_pulse,
)
declare(slots.PulsePlaces, "PulsePlaces", counts_as=lambda places: places.inputs[0])
declare(Traced, "Traced", counts_as=lambda traced: traced.inputs[0])
declare(per_pulse.per_pulse, "per_pulse", "field like pulse_ids slots")
