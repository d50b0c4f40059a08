"""Exact medians and quantiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.columns.field import Field, Name
from ..functors.runtime.arrays import Array, is_masked
from ..functors.runtime.buffers import scratch
from ..functors.runtime.jit import jit
from ..functors.runtime.public import suggests_options
from .base import About, Arrays, Batch, Reducer, Slot
from .numeric import flat, loop_rows, require_real
from .selection import neighbours
from .shaping import native

if TYPE_CHECKING:
    import xarray


@jit
def _between(counts: Any, low: Any, high: Any, qs: Any, halve: bool, out: Any) -> None:
    """Interpolate with the roundings of ``np.quantile``, or of ``np.median`` if `halve`."""
    for g in range(len(out)):
        for j in range(len(qs)):
            count, first, second, result, q = counts[g], low[g, j], high[g, j], out[g, j], qs[j]
            for p in range(len(result)):
                place = (np.float64(count[p]) - 1) * q
                t = place - np.floor(place)
                a, b = np.float64(first[p]), np.float64(second[p])
                x = a + (b - a) * t if t < 0.5 else b - (b - a) * (1 - t)
                x = (a + b) / 2 if halve else x
                x = x if abs(x) < np.inf else a * (1 - t) + b * t
                x = a if (t == 0) | (a == b) else x
                result[p] = x if count[p] else np.nan


class _Ranked(Reducer):
    pixelwise = True

    def __init__(self, field: Name, by: Any, where: Name | None, weights: Name | None) -> None:
        if weights is not None:
            raise ValueError(
                f"{type(self).__name__} takes no weights, since weighted quantiles have no one "
                "definition. Use tm.Histogram with weights=, or select rows with where=."
            )
        super().__init__(field, by, where=where)

    def state(self, field: Field) -> dict[str, Slot]:
        require_real(self, field)
        return {"value": Slot(field.shape, native(field.dtype), kept=True)}

    def update(self, state: Arrays, batch: Batch) -> Arrays:
        return {"value": batch.masked()}

    def _at(self, state: Arrays, groups: int, qs: Array, *, halve: bool) -> Array:
        """The quantiles, with the axes (group, q, ...)."""
        value = state["value"]
        mask = flat(np.ma.getmaskarray(value)) if is_masked(value) else None
        counts, *pair = neighbours(flat(np.asarray(value)), mask, state["group"], groups, qs)
        low, high = (loop_rows(side).reshape(side.shape) for side in pair)
        out = scratch(low.shape, low.dtype if low.dtype.kind == "f" else np.float64)
        _between(counts, low, high, qs, halve, out)
        return out.reshape(groups, len(qs), *value.shape[1:])


@suggests_options()
class Median(_Ranked):
    """The exact ``median`` of each pixel, as from ``np.nanmedian``.

    It needs all of a pixel's values at once, so a run beyond ``memory=`` is read a group or a
    region at a time. Integers give float64.

    Parameters
    ----------
    field
        The field whose rows are reduced. ``"data"`` also stands for a source's only field.
    by
        What to group the rows by: a field, `Bins`, `Steps`, `Pattern`, or a list of these.
    where
        A field that is true for the rows to use, or for the pixels if it has the rows' shape.
    weights
        Must be None, since a weighted quantile has no single definition.

    Examples
    --------
    >>> source = {"data": np.array([1, 2, 90, 7, 8]), "cell": np.array([0, 0, 0, 1, 1])}
    >>> tm.reduce({"offset": tm.Median(by="cell")}, source)["offset"]["median"].values
    array([2. , 7.5])
    """

    def __init__(
        self,
        field: Name = "data",
        by: Any = None,
        *,
        where: Name | None = None,
        weights: Name | None = None,
    ) -> None:
        super().__init__(field, by, where, weights)

    def finish(self, state: Arrays, groups: int) -> Arrays:
        return {"median": self._at(state, groups, np.array([0.5]), halve=True)[:, 0]}

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        return about.dataset(outputs, units={"median": about.field.units})


@suggests_options()
class Quantile(_Ranked):
    """The exact ``quantile`` of each pixel, as from ``np.nanquantile``.

    It needs all of a pixel's values at once, so a run beyond ``memory=`` is read a group or a
    region at a time. Integers give float64.

    Parameters
    ----------
    q
        A number from 0 to 1, or a list of them, which adds the dimension ``q``.
    field
        The field whose rows are reduced. ``"data"`` also stands for a source's only field.
    by
        What to group the rows by: a field, `Bins`, `Steps`, `Pattern`, or a list of these.
    where
        A field that is true for the rows to use, or for the pixels if it has the rows' shape.
    weights
        Must be None, since a weighted quantile has no single definition.

    Examples
    --------
    >>> result = tm.reduce({"x": tm.Quantile(q=[0.25, 1])}, np.array([0, 10, 20]))
    >>> result["x"]["quantile"].values
    array([ 5., 20.])
    """

    def __init__(
        self,
        field: Name = "data",
        q: float | Sequence[float] | Array = 0.5,
        by: Any = None,
        *,
        where: Name | None = None,
        weights: Name | None = None,
    ) -> None:
        super().__init__(field, by, where, weights)
        qs = np.asarray(q)
        fine = qs.dtype.kind in "iuf" and qs.ndim <= 1 and qs.size
        if not fine or not ((qs >= 0) & (qs <= 1)).all():
            raise ValueError(f"q must be a number from 0 to 1, or a list of them, not {q!r}.")
        self.q = qs.astype(float).tolist()

    def finish(self, state: Arrays, groups: int) -> Arrays:
        found = self._at(state, groups, np.array(self.q, ndmin=1), halve=False)
        return {"quantile": found if np.ndim(self.q) else found[:, 0]}

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        return about.dataset(
            outputs,
            dims={"quantile": ("q",) * np.ndim(self.q) + about.field.axes},
            coords={"q": self.q},
            units={"quantile": about.field.units},
        )
