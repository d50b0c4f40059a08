"""Which of its train's pulses a frame is: the one at its place, unless frames were vetoed.

A detector gives its frames evenly spaced pulse IDs. So the IDs of a run show whether frames were
left out before they were stored, and mostly which. Only labels are read here, and no step runs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..columns.align import beside
from ..columns.bundle import Bundle
from ..columns.column import Column, Mapped, Selection, Values
from ..columns.field import Name
from ..columns.frames import (
    NUMBERS,
    Combined,
    Places,
    Traced,
    identity_of,
    places_of,
    real_places_of,
    same_frames,
)
from ..columns.identity import Identity
from ..columns.keys import NO_KEY, Keys, as_keys, find, keys_ahead, masked_keys, repeats
from ..columns.labels import FrameTable
from ..columns.reindex import Reindexed, Take
from ..columns.stored import array_column
from ..errors import DataError
from ..runtime.arrays import Array, expand, starts
from ..steps.concat import source_numbers
from ..steps.rearrange import Rearranged

# Any two IDs are evenly spaced, so they say nothing about the spacing.
FEWEST_IDS = 3


class RunLabels(NamedTuple):
    """Each pair of a place and a pulse ID that occurs in a run, by place, and a train that has it.

    `repeated` is whether an ID comes again within a train, as it does for each gain stage of LPD.
    `spacings` are those with which the IDs rise evenly from 0 in two neighbouring trains.
    """

    trains: Array
    places: Array
    pulse_ids: Array
    examples: Array
    repeated: bool
    spacings: Array

    @property
    def step(self) -> int:
        """By how much the ID rises from each place to the next, or 0 if that varies."""
        places, ids = self.places - self.places[0], self.pulse_ids - self.pulse_ids[0]
        step = int(ids[-1] // max(places[-1], 1))
        return step if step > 0 and np.array_equal(ids, places * step) else 0

    @property
    def is_regular(self) -> bool:
        return len(self.places) == 1 or self.step > 0

    def clash(self) -> Array:
        """Two entries that share their place or their ID, or none if all trains agree."""
        for values in (self.places, self.pulse_ids):
            order = np.argsort(values, kind="stable")
            for at in (np.diff(values[order]) == 0).nonzero()[0][:1]:
                return order[at : at + 2]
        return np.empty(0, np.int64)

    def step_despite_vetoes(self) -> int:
        """The IDs' spacing if each pulse is in some train, from ID 0 on, and otherwise 0.

        No pulse comes before 0. Any other lowest ID may follow a frame that every train lacks.
        """
        ids = np.unique(self.pulse_ids)
        if len(ids) < FEWEST_IDS or not np.array_equal(ids, ids[1] * np.arange(len(ids))):
            return 0
        if (self.spacings != ids[1]).any():  # Another pulse pattern, as in runs that were merged.
            return 0
        return int(ids[1]) if (self.places * ids[1] <= self.pulse_ids).all() else 0

    def fault(self, train_ids: Array) -> str:
        """In words, frames whose places and IDs disagree."""
        shown = self.clash()
        if not len(shown):
            slope = np.diff(self.pulse_ids) / np.diff(self.places)
            first = max(int((slope != slope[0]).argmax()) - 1, 0)
            shown = np.arange(len(self.places))[first : first + 3]
        return " and ".join(
            f"frame {self.places[at]} of train {train_ids[self.examples[at]]} is pulse "
            f"{self.pulse_ids[at]}"
            for at in shown
        )


def as_recorded(labels: Column) -> Column | None:
    """Places or pulse IDs with the frames that steps have left out put back, if they can be."""
    if isinstance(labels, Traced):
        return labels.origin and as_recorded(labels.origin)
    if not isinstance(labels, Reindexed | Rearranged | Mapped | Combined):
        return None if labels.counts is None else labels
    if isinstance(labels, Combined) and not isinstance(labels, Rearranged):
        parts = [part for part in map(as_recorded, labels.inputs) if part is not None]
        return labels.with_inputs(parts) if len(parts) == len(labels.inputs) else None
    inner = as_recorded(labels.inputs[0])
    if inner is not None and isinstance(labels, Mapped):
        return Mapped(inner, labels.function, labels.field)
    if inner is not None and isinstance(labels, Reindexed) and isinstance(labels.change, Take):
        return labels.change.apply(inner)
    return inner


def recorded_labels(bundle: Bundle, name: Name) -> list[RunLabels]:
    """The labels of each run behind a field, whichever of its frames have been chosen since."""
    given = identity_of(bundle, name).pulse_ids
    pulse_ids = given and as_recorded(given)
    if pulse_ids is None:
        return []
    places = as_recorded(places_of(bundle, name))
    if places is None or not same_frames(places, pulse_ids.counts):
        places = Places(pulse_ids)
    return labels_by_run(places, pulse_ids, len(bundle.ids))


def labels_by_run(places: Column, pulse_ids: Column, trains: int) -> list[RunLabels]:
    runs = source_numbers(pulse_ids, trains)
    has_repeats = np.zeros(trains, bool)
    spacing = np.zeros(trains)
    blocks = [np.empty((4, 0), np.int64)]
    for index, (place, pulse) in keys_ahead([places, pulse_ids]):
        place, pulse = _in_common_trains(place, pulse)
        train, again = index[pulse.train], repeats(pulse)
        has_repeats[train[again]] = True
        rows = np.stack([runs[train], place.values, pulse.values, train])
        rows = rows[:, (pulse.values != NO_KEY) & (place.values >= 0) & ~again]
        even_trains, their_spacing = _even_trains(*rows[1:])
        spacing[even_trains] = their_spacing
        blocks.append(_distinct(rows))
    run, place_of, id_of, example = _distinct(np.hstack(blocks))
    by_run = np.argsort(runs, kind="stable")
    ordered, found = runs[by_run], []
    for number in np.unique(run):
        own = by_run[slice(*ordered.searchsorted([number, number + 1]))]
        its = slice(*run.searchsorted([number, number + 1]))
        repeated = bool(has_repeats[own].any())
        of_trains = spacing[own]
        steady = np.unique(of_trains[1:][(np.diff(of_trains) == 0) & (of_trains[1:] > 0)])
        found.append(RunLabels(own, place_of[its], id_of[its], example[its], repeated, steady))
    return found


def _even_trains(places: Array, pulse_ids: Array, trains: Array) -> tuple[Array, Array]:
    """The trains in which each ID is the same multiple of its place, and that multiple."""
    first = np.flatnonzero(np.diff(trains, prepend=-1))
    with np.errstate(divide="ignore", invalid="ignore"):
        multiples = pulse_ids / places  # NaN for pulse 0 at place 0, which fits any.
    lowest, highest = np.fmin.reduceat(multiples, first), np.fmax.reduceat(multiples, first)
    is_even = (lowest == highest) & (np.diff(first, append=len(trains)) >= FEWEST_IDS)
    return trains[first[is_even]], lowest[is_even]


def _in_common_trains(one: Keys, other: Keys) -> tuple[Keys, Keys]:
    return one.only(np.isin(one.train, other.train)), other.only(np.isin(other.train, one.train))


def _distinct(rows: Array) -> Array:
    """The sorted entries that differ in their run, place or ID, which are the first three rows."""
    rows = rows[:, np.lexsort(rows[2::-1])]
    is_new = np.ones(rows.shape[1], bool)
    is_new[1:] = (rows[:3, 1:] != rows[:3, :-1]).any(axis=0)
    return rows[:, is_new]


def numbers_by_id(
    bundle: Bundle,
    name: Name,
    what: str,
    remedy: str,
    *,
    has_slots: bool = False,
    restart: bool = False,
) -> Column | None:
    """Each frame's number among its train's pulses, or None where that is simply its place.

    It refuses frames whose IDs show that places are wrong, but not what is right. A user who
    `has_slots` has answered for the gaps that all trains share. With `restart`, the numbers begin
    again where the IDs do.
    """
    identity = identity_of(bundle, name)
    if identity.pulse_ids is None or identity.labelled_by == "pulseIndex":
        return None
    first, step = np.zeros((2, len(bundle.ids)), np.int64)
    for run in recorded_labels(bundle, name):
        if run.is_regular:
            if run.repeated and restart:
                first[run.trains] = run.pulse_ids[0] - run.places[0] * run.step
                step[run.trains] = run.step
        elif len(run.clash()) and run.step_despite_vetoes():
            step[run.trains] = run.step_despite_vetoes()
        elif len(run.clash()) or not has_slots:
            raise DataError(
                f"{what} needs to know which pulse each frame is, but in {name!r}, "
                f"{run.fault(bundle.ids)}. Frames may have been vetoed before they were stored, "
                f"and the IDs do not tell how many. {remedy}"
            )
    if not step.any():
        return None
    places = real_places_of(bundle, name, what)
    return NumbersById(places, identity.pulse_ids, bundle.ids, first, step)


class NumbersById(Column):
    """``(pulse ID - first) // step`` for each frame, or its place in a train whose step is 0."""

    def __init__(
        self, places: Column, pulse_ids: Column, ids: Array, first: Array, step: Array
    ) -> None:
        counts = None if pulse_ids.counts is None else places.counts
        super().__init__(NUMBERS, counts, [places, pulse_ids])
        self.ids = ids
        self.first = first
        self.step = step

    def read(self, selection: Selection) -> Values:
        places, counts = selection.get(self.inputs[0])
        keys = as_keys(beside(selection, counts, self.inputs[1], self.ids, ("frames", "pulseId")))
        train = selection.index.repeat(counts)
        step = self.step[train]
        by_id = np.where(keys == NO_KEY, NO_KEY, (keys - self.first[train]) // np.maximum(step, 1))
        return Values(masked_keys(np.where(step > 0, by_id, places)), counts)


def identity_of_table(table: FrameTable) -> Identity:
    """The identity of labelled rows, in which a laser-only pulse shifts no X-ray pulse.

    EXtra's ``pulseIndex`` counts both kinds. Here laser-only pulses get the last places.
    """
    identity = table.identity()
    if table.labelled_by != "pulseIndex" or "fel" not in table.labels:
        return identity
    labels, laser_only = as_keys(table.labels["pulseIndex"]), ~table.labels["fel"].astype(bool)
    train = expand(table.counts)[0]
    before = laser_only.cumsum() - laser_only
    before -= before[starts(table.counts)][train]
    x_rays = np.zeros(len(table.counts), np.int64)
    np.maximum.at(x_rays, train[~laser_only], (labels - before + 1)[~laser_only])
    # Those after the last X-ray pulse, and those of a table without any, keep their places.
    last_places = np.maximum(labels, x_rays[train] + before)
    places = np.where(laser_only, last_places, labels - before)
    return dataclasses.replace(identity, places=array_column(places, table.counts))


def ids_at_equal_places(
    places: Column, pulse_ids: Column, other_places: Column, other_ids: Column
) -> Iterator[tuple[Array, Array, Array, Array]]:
    """For the frames that both of two sources have: their trains, places, and the IDs in each."""
    for index, lists in keys_ahead([places, pulse_ids, other_places, other_ids]):
        place, own = _in_common_trains(*lists[:2])
        other_place, other = _in_common_trains(*lists[2:])
        theirs = np.append(other.values, NO_KEY)[find(place, other_place)]
        known = (theirs != NO_KEY) & (own.values != NO_KEY)
        yield index[own.train[known]], place.values[known], own.values[known], theirs[known]
