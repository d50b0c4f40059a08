"""Grouping by `tm.Steps` while the scan is going on.

The steps and their positions follow from all readings, so no train's group is known before the
end. Each train therefore keeps a state of its own, and those are merged for each result.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping

import numpy as np

from ..functors.columns.bundle import Bundle
from ..functors.columns.column import Column
from ..functors.columns.field import Field
from ..functors.columns.stored import array_column
from ..functors.runtime.arrays import Array
from ..reducers.groups import Grouping, Labels, Steps
from ..reducers.state import Key, State


class ByTrain(Grouping):
    """Stands in for `steps` in one update. Its label is a train's position among all trains."""

    def __init__(self, steps: Steps, first_index: int) -> None:
        self.steps = steps
        self.name = steps.field if isinstance(steps.field, str) else steps.field[1]
        self.first_index = first_index
        self.readings: Array = np.empty(0)

    def labels(self, bundle: Bundle, lead: Column) -> Labels:
        self.readings = self.steps.readings(bundle)
        positions = self.first_index + np.arange(len(bundle.ids), dtype=np.float64)
        positions[np.isnan(self.readings)] = np.nan
        field = Field((), positions.dtype, units=bundle.column(self.steps.field).field.units)
        return Labels(self.name, array_column(positions, field=field))


def with_stand_ins(by: object, first_index: int) -> object:
    """A ``by=`` argument with a `ByTrain` for each `Steps`."""
    if isinstance(by, Steps):
        return ByTrain(by, first_index)
    if isinstance(by, list | tuple):
        return type(by)(with_stand_ins(part, first_index) for part in by)
    return by


def stand_ins(by: object) -> dict[str, ByTrain]:
    """Those in a ``by=`` argument, by the names of their dimensions."""
    if isinstance(by, ByTrain):
        return {by.name: by}
    parts = by if isinstance(by, list | tuple) else ()
    return {name: each for part in parts for name, each in stand_ins(part).items()}


def merge_by_step(by_train: State, steps_of_trains: Mapping[int, Array], into: State) -> None:
    """Merge the trains' states. For each axis that runs over trains, each has its step or NaN."""
    members: dict[Key, list[int]] = collections.defaultdict(list)
    keys = by_train.keys
    time_axis = min(steps_of_trains)
    for place in sorted(range(len(keys)), key=lambda place: keys[place][time_axis]):
        key = list(keys[place])
        for axis, steps in steps_of_trains.items():
            key[axis] = float(steps[int(key[axis])])
        if not any(math.isnan(key[axis]) for axis in steps_of_trains):
            members[tuple(key)].append(place)

    # One merge takes each group once, so every round takes the next train of all groups.
    grouped, kept = by_train.grouped(), by_train.kept()
    no_rows = {name: array[:0] for name, array in kept.items()}
    for turn in range(max(map(len, members.values()), default=0) if grouped else 0):
        taken = {key: places[turn] for key, places in members.items() if turn < len(places)}
        arrays = {name: array[list(taken.values())] for name, array in grouped.items()}
        into.merge(list(taken), arrays | no_rows)

    if kept:
        new_place = np.full(len(keys), -1)
        for places, target in zip(members.values(), into.places(list(members)), strict=True):
            new_place[places] = target
        group = new_place[kept["group"]]
        into.keep({name: array[group >= 0] for name, array in (kept | {"group": group}).items()})
