"""What a function on blocks of rows returns: checking it, and adding it up over modules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..columns.field import Field, Name
from ..columns.objects import as_array
from ..columns.program import Gathered
from ..errors import DataError
from ..runtime.arrays import Array, is_masked

# By name. None stands for a bare value, which replaces the field.
Outputs = dict[Name | None, Field]
Results = dict[Name | None, Array]


def checked(value: Any, rows: int) -> Results:
    """What a function returned, as arrays by name that each have a row for each row."""
    # The test for a mapping is a Python call, so the two usual types are tried first.
    if not isinstance(value, dict) and (
        type(value) is np.ndarray or not isinstance(value, Mapping)
    ):
        value = {None: value}
    results = {}
    for name, item in value.items():
        ready = type(item) is np.ndarray and item.dtype.kind not in "US"
        results[name] = array = item if ready else as_array(item)
        if array.shape[:1] != (rows,):
            what = "None" if item is None else f"shape {array.shape}"
            raise DataError(
                f"apply_frames() gave its function {rows} rows, and got back {what}"
                f"{'' if name is None else f' for {name!r}'}. It must return one row for each."
            )
    return results


class ModuleTotals:
    """What a step returns for so many rows, added up. The modules must come in their order."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._totals: dict[Name | None, Gathered] = {}

    def add(self, module: int, block: slice, value: object) -> None:
        for name, sums in checked(value, block.stop - block.start).items():
            if name not in self._totals:
                self._totals[name] = Gathered(np.zeros((self._rows, *sums.shape[1:]), sums.dtype))
            total = self._totals[name]
            if not module:
                total.put(block, sums)
            elif sums.dtype == total.array.dtype and not is_masked(sums):
                total.array[block] += sums
            else:
                total.put(block, total.array[block] + sums)

    def of(self, block: slice) -> object:
        """The totals of a block, in the form in which the step returns them."""
        totals = {name: total.array[block] for name, total in self._totals.items()}
        return totals.get(None, totals)
