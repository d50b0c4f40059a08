"""Keeping a module that missed a train absent, whatever a user's function makes of its rows.

Such a module is NaN, or masked where the type has no NaN. A compiled loop, ``np.where`` or a
comparison would turn it into numbers that look like data.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..columns.field import Name
from ..columns.masks import gaps_in
from ..runtime.arrays import Array, is_masked


@dataclasses.dataclass(frozen=True)
class KeepsAbsent:
    """A function on a detector's rows, whose images lack the modules that its rows lack.

    `main` names those rows if the function gets a dict. With `adds_up`, it returns one module's
    part of some sums instead, and an absent module adds nothing.
    """

    function: Callable[..., Any]
    main: Name
    adds_up: bool

    def __call__(self, data: Any, **beside: object) -> object:
        rows = data[self.main] if isinstance(data, dict) else data
        absent = absent_modules(rows)  # Before the call, as the function may change its rows.
        value = self.function(data, **beside)
        if absent is None:
            return value
        if isinstance(value, Mapping):
            return {name: self._without(each, absent, rows) for name, each in value.items()}
        return self._without(value, absent, rows)

    def _without(self, output: object, absent: Array, rows: Array) -> object:
        if not isinstance(output, np.ndarray) or output.shape[:1] != rows.shape[:1]:
            return output
        if self.adds_up:
            # A sum that the step itself has left masked or NaN stays so.
            sums = output.copy()
            plain = np.asarray(sums)
            plain[_spread(absent[:, 0], plain) & (plain == plain)] = 0
            return sums
        is_image = output.shape == rows.shape or (
            output.ndim > 3 and output.shape[1] == rows.shape[1]
        )
        if not is_image:
            return output
        if output.dtype.kind in "fc" and not is_masked(output):
            return np.where(_spread(absent, output), np.array(np.nan, output.dtype), output)
        return np.ma.MaskedArray(output, np.ma.getmaskarray(output) | _spread(absent, output))


def absent_modules(rows: Array) -> Array | None:
    """Which modules of which rows are absent throughout, or None if none is."""
    if not rows.size or not (is_masked(rows) or rows.dtype.kind in "fc"):
        return None
    # One pixel of each module rules out nearly all of them.
    first_pixels: tuple[Any, ...] = (slice(None), slice(None), *(0,) * (rows.ndim - 2))
    firsts = rows[first_pixels]
    if type(firsts) is np.ndarray and not np.count_nonzero(firsts != firsts):
        return None
    absent = gaps_in(firsts)
    for row, module in np.argwhere(absent).tolist():
        absent[row, module] = gaps_in(rows[row, module : module + 1]).all()
    return absent if absent.any() else None


def _spread(flags: Array, array: Array) -> Array:
    """Flags for the first axes of an array, in its shape."""
    return np.broadcast_to(
        flags.reshape(flags.shape + (1,) * (array.ndim - flags.ndim)), array.shape
    )
