"""A reducer's output arrays, put together from groups and regions that were finished apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..functors.columns.field import Region, as_index
from ..functors.runtime.arrays import Array
from ..reducers.base import Arrays
from ..reducers.state import Key, State
from ..workers.shared import is_shared, map_pages

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]

_LARGE_GROUP = 64 << 10  # An output of so many bytes is worth a call of its own.


class Outputs:
    """A place for every combination of `levels`, in memory that comes from `allocate`.

    `blank` holds the outputs of a group without rows.
    """

    def __init__(self, levels: Sequence[Array], blank: Arrays, allocate: Allocate) -> None:
        self.levels = tuple(levels)
        self._blank = blank
        self._shape = tuple(map(len, levels))
        self._places = [{label: at for at, label in enumerate(each.tolist())} for each in levels]
        groups = math.prod(self._shape)
        self.arrays: Arrays = {
            name: allocate((groups, *array.shape), array.dtype) for name, array in blank.items()
        }

    def place(self, keys: Sequence[Key], region: Region | None, outputs: Arrays) -> None:
        """Write the finished outputs of these groups within a region."""
        self._put(self._places_of(keys), region, outputs)

    def finish(self, state: State, region: Region | None) -> None:
        """Finish the groups of a region's state, and write their outputs."""
        if not self._finish_without_copy(state, region):
            for keys, outputs in state.finish_in_parts():
                self.place(keys, region, outputs)

    def _finish_without_copy(self, state: State, region: Region | None) -> bool:
        index = (..., *as_index(region or ()))
        for own_place, place in enumerate(self._places_of(state.keys).tolist()):
            room = {name: array[place : place + 1][index] for name, array in self.arrays.items()}
            for part in room.values():
                if part.nbytes < _LARGE_GROUP or not part.flags.c_contiguous:
                    return False
                map_pages(part)
            if not state.finish_into(own_place, room):
                return False
        return True

    def read(self, keys: Sequence[Key], region: Region | None) -> Arrays:
        """A copy of what `place` was given."""
        index: tuple[Any, ...] = (self._places_of(keys), ..., *as_index(region or ()))
        return {name: array[index] for name, array in self.arrays.items()}

    def fill_rest(self, placed: Sequence[Key], region: Region | None) -> None:
        """Give the other groups of a region the outputs for no rows."""
        rest = np.ones(math.prod(self._shape), bool)
        rest[self._places_of(placed)] = False
        index = (..., *as_index(region or ()))
        self._put(rest.nonzero()[0], region, {name: a[index] for name, a in self._blank.items()})

    def unfolded(self) -> Arrays:
        """The outputs, with an axis for each group dimension."""
        return {name: a.reshape(self._shape + a.shape[1:]) for name, a in self.arrays.items()}

    def _places_of(self, keys: Sequence[Key]) -> Array:
        """The place of each group along the first axis."""
        found = np.zeros(len(keys), np.int64)
        for axis, places in enumerate(self._places):
            found = found * len(places) + np.array([places[key[axis]] for key in keys], np.int64)
        return found

    def _put(self, places: Array, region: Region | None, outputs: Arrays) -> None:
        if len(places):
            for name, array in self.arrays.items():
                index = (..., *as_index(region or ()))
                if is_shared(array) and array[:1][index].nbytes >= _LARGE_GROUP:
                    for place in places.tolist():
                        map_pages(array[place : place + 1][index])
                array[(places, *index)] = outputs[name]
