"""Carrying out a `Pairing`: ahead of the work where that can be done, or else train by train."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ..columns.column import Column, Selection, Values
from ..columns.identity import Identity
from ..columns.keys import NO_KEY, masked_keys, read_ahead
from ..columns.reindex import Pick
from ..columns.stored import array_column
from ..errors import DataError
from ..runtime.arrays import Array, expand
from ..steps.keep_frames import Change, picked_or_failing
from ..steps.rearrange import Growing, Rearranged, Unreadable, WhenRead
from .pairing import Pairing, Pairs


class PairedRows(NamedTuple):
    """What becomes of the rows of the reference and of each partner.

    `added` is the identity of all frames if the join may add some to those of the reference.
    `counts` and `unpaired` are known unless the frames are paired only when they are read.
    """

    changes: list[Change]
    added: Identity | None
    counts: Array | None
    unpaired: list[int]


def paired_rows(pairing: Pairing) -> PairedRows:
    if all(column.counts is not None for column in pairing.inputs):
        return _paired_ahead(pairing)
    return _paired_when_read(pairing)


def _paired_ahead(pairing: Pairing) -> PairedRows:
    """Pair all frames now, so that only the rows that are kept need be read."""
    columns = [pairing.places, *(partner.rows for partner in pairing.partners)]
    had = [np.asarray(column.counts) for column in columns]
    counts = np.zeros(len(pairing.ids), np.int64)
    unpaired = np.zeros(len(had), np.int64)
    rows, places, pulse_ids = [Growing() for _ in had], Growing(), Growing()
    unchanged = [True] * len(had)
    errors = {}
    for index, pairs in read_ahead(pairing.inputs, np.sum(had, axis=0), pairing.pairs):
        if isinstance(pairs, DataError):
            errors[int(index[0])] = str(pairs)
            pairs = _one_frame(len(had))
        counts[index] = pairs.counts
        unpaired += pairs.unpaired
        all_rows = expand(pairs.counts)[1]
        for source, own in enumerate(pairs.rows):
            rows[source].add(own)
            unchanged[source] &= np.array_equal(own, all_rows)
        if pairing.adds_frames:
            places.add(pairs.places)
            pulse_ids.add(pairs.pulse_ids)
    unreadable = Unreadable(errors)
    changes: list[Change] = []
    for source, own_counts in enumerate(had):
        if unchanged[source] and np.array_equal(own_counts, counts) and not errors:
            changes.append(_unchanged)
        else:
            pick = Pick(own_counts, counts, rows[source].array())
            changes.append(functools.partial(picked_or_failing, pick, unreadable))
    added = None
    if pairing.adds_frames:
        ids_column = pairing.pulse_ids and array_column(masked_keys(pulse_ids.array()), counts)
        added = Identity(array_column(places.array(), counts), ids_column)
    return PairedRows(changes, added, counts, unpaired.tolist())


def _one_frame(sources: int) -> Pairs:
    """The pairs of a train whose labels are unreadable: something must be read for it, and fail."""
    first = np.zeros((sources, 1), np.int64)
    return Pairs(np.ones(1, np.int64), first, first[0], np.full(1, NO_KEY), first[:, 0])


def _unchanged(column: Column) -> Column:
    return column


def _paired_when_read(pairing: Pairing) -> PairedRows:
    """Pair the frames of each train as it is read, since a step makes the rows or their labels."""

    def column(part: str | int) -> Column:
        return WhenRead(functools.partial(_part_of_pairs, pairing, part), pairing.inputs)

    sources = range(len(pairing.partners) + 1)
    changes: list[Change] = [functools.partial(Rearranged, rows=column(n)) for n in sources]
    added = None
    if pairing.adds_frames:
        added = Identity(column("places"), column("pulse_ids") if pairing.pulse_ids else None)
    return PairedRows(changes, added, None, [])


def _part_of_pairs(pairing: Pairing, part: str | int, selection: Selection) -> Values:
    pairs = pairing.pairs(selection)
    if isinstance(part, int):
        return Values(pairs.rows[part], pairs.counts)
    return Values(pairs.places if part == "places" else masked_keys(pairs.pulse_ids), pairs.counts)
