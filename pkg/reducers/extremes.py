"""The smallest and the largest value of each pixel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.columns.field import Field, Name
from ..functors.runtime.arrays import Array
from ..functors.runtime.jit import jit
from ..functors.runtime.public import suggests_options
from .base import About, Arrays, Attributes, Batch, Slot
from .combining import ExpectedOutputs, in_one_type
from .numeric import flat, loop_rows, require_real
from .shaping import native, with_gaps
from .sums import Counting

if TYPE_CHECKING:
    import xarray


@jit
def _keep_extreme(best: Array, rows: Array, group: Array, largest: bool) -> bool:
    """Tells whether there was a NaN, which wins no comparison."""
    holes = False
    for i in range(len(rows)):
        out, row = best[group[i]], rows[i]
        if largest:
            for p in range(len(row)):
                x, old = row[p], out[p]
                out[p] = x if x > old else old
                holes |= x != x
        else:
            for p in range(len(row)):
                x, old = row[p], out[p]
                out[p] = x if x < old else old
                holes |= x != x
    return holes


@suggests_options()
class _Extreme(Counting):
    """`Min` or `Max`, as `_output` says."""

    _output: str

    def __init__(
        self, field: Name = "data", by: object = None, *, where: Name | None = None
    ) -> None:
        super().__init__(field, by, where=where)

    def _worst(self, dtype: np.dtype[Any]) -> np.generic:
        """The value that loses against every other, and so stands for no value."""
        lowest, highest = -np.inf, np.inf
        if dtype.kind != "f":
            lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        worst: np.generic = dtype.type(highest if self._output == "min" else lowest)
        return worst

    def state(self, field: Field) -> dict[str, Slot]:
        require_real(self, field)
        dtype = loop_rows(np.empty(0, field.dtype)).dtype
        return {**super().state(field), "best": Slot(field.shape, dtype, self._worst(dtype))}

    def update(self, state: Arrays, batch: Batch) -> None:
        super().update(state, batch)
        rows = loop_rows(batch.values)
        if batch.mask is not None:
            rows = np.where(flat(batch.mask), self._worst(rows.dtype), rows)
        has_nan = _keep_extreme(flat(state["best"]), rows, batch.group, self._output == "max")
        if has_nan or not len(rows):  # The run on no rows compiles the loop for all workers.
            self._count_masked(state, np.isnan(rows), batch.group)

    def merge(self, state: Arrays, other: Arrays) -> None:
        best, later = state["best"].reshape(1, -1), other["best"].reshape(1, -1)
        _keep_extreme(best, later, np.zeros(1, np.int64), self._output == "max")
        super().merge({name: array for name, array in state.items() if name != "best"}, other)

    def finish(self, state: Arrays, groups: int) -> Arrays:
        return {"best": state["best"], "count": self._count(state)}

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        best = outputs["best"].astype(native(about.field.dtype), copy=False)
        return about.dataset(
            {self._output: with_gaps(best, outputs["count"] == 0), "count": outputs["count"]},
            units={self._output: about.field.units},
        )

    @classmethod
    def combine_outputs(cls, first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
        old, new = in_one_type(first[cls._output], second[cls._output])
        beats = new > old if cls._output == "max" else new < old
        takes_new = (second["count"] > 0) & ((first["count"] == 0) | beats)
        count = np.asarray(first["count"] + second["count"])
        return {cls._output: with_gaps(np.where(takes_new, new, old), count == 0), "count": count}


class Min(_Extreme):
    """The ``min`` of each pixel, and the ``count`` of its values. NaN is left out.

    Integers keep their type, unless a pixel has no value: that is NaN, in a type that holds the
    others exactly.

    Parameters
    ----------
    field
        The field whose rows are reduced. ``"data"`` also stands for a source's only field.
    by
        What to group the rows by: a field, `Bins`, `Steps`, `Pattern`, or a list of these.
    where
        A field that is true for the rows to use, or for the pixels if it has the rows' shape.

    Examples
    --------
    >>> tm.reduce({"low": tm.Min()}, np.array([[3, 5], [4, 1]]))["low"]["min"].values
    array([3, 1])
    """

    _output = "min"
    _outputs = ExpectedOutputs(("min", "count"))


class Max(_Extreme):
    """The ``max`` of each pixel, and the ``count`` of its values. NaN is left out.

    Integers keep their type, unless a pixel has no value: that is NaN, in a type that holds the
    others exactly.

    Parameters
    ----------
    field
        The field whose rows are reduced. ``"data"`` also stands for a source's only field.
    by
        What to group the rows by: a field, `Bins`, `Steps`, `Pattern`, or a list of these.
    where
        A field that is true for the rows to use, or for the pixels if it has the rows' shape.

    Examples
    --------
    >>> rows = np.array([[3.0, np.nan], [4.0, np.nan]])
    >>> tm.reduce({"high": tm.Max()}, rows)["high"]["max"].values
    array([ 4., nan])
    """

    _output = "max"
    _outputs = ExpectedOutputs(("max", "count"))
