"""A reducer's outputs, put together from pieces that were finished apart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..functors.columns.field import Region, as_index
from ..functors.runtime.arrays import Array
from ..reducers.base import Arrays
from ..reducers.state import Key
from ..workers.shared import shared_array


class Canvas:
    """Outputs for every combination of `levels`. If `shared`, workers can paint on it too."""

    def __init__(self, levels: Sequence[Array], blank: Arrays, shared: bool = False) -> None:
        self.levels = tuple(levels)
        self._blank = blank
        self._shape = tuple(map(len, levels))
        self._places = [{label: at for at, label in enumerate(each.tolist())} for each in levels]
        allocate: Any = shared_array if shared else np.empty
        groups = math.prod(self._shape)
        self.arrays: Arrays = {
            name: allocate((groups, *array.shape), array.dtype) for name, array in blank.items()
        }

    def places(self, keys: Sequence[Key]) -> Array:
        """The place of each group along the first axis."""
        found = np.zeros(len(keys), np.int64)
        for axis, places in enumerate(self._places):
            found = found * len(places) + np.array([places[key[axis]] for key in keys], np.int64)
        return found

    def paint(self, keys: Sequence[Key], tile: Region | None, outputs: Arrays) -> None:
        self._put(self.places(keys), tile, outputs)

    def read(self, keys: Sequence[Key], tile: Region | None) -> Arrays:
        """A copy of what `paint` was given."""
        index: Any = (self.places(keys), ..., *as_index(tile or ()))
        return {name: array[index] for name, array in self.arrays.items()}

    def fill_rest(self, painted: Sequence[Key], tile: Region | None) -> None:
        """Give the other groups of a tile the outputs for no rows."""
        rest = np.ones(math.prod(self._shape), bool)
        rest[self.places(painted)] = False
        index = (..., *as_index(tile or ()))
        self._put(rest.nonzero()[0], tile, {name: a[index] for name, a in self._blank.items()})

    def _put(self, places: Array, tile: Region | None, outputs: Arrays) -> None:
        if len(places):
            for name, array in self.arrays.items():
                array[(places, ..., *as_index(tile or ()))] = outputs[name]

    def unfolded(self) -> Arrays:
        """The outputs, with an axis for each group dimension."""
        return {name: a.reshape(self._shape + a.shape[1:]) for name, a in self.arrays.items()}
