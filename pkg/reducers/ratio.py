"""The ratio of two sums, such as a signal over I0, with its standard error."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..functors.columns.field import Field, Name
from ..functors.runtime.arrays import Array
from ..functors.runtime.jit import jit
from ..functors.runtime.public import suggests_options
from .base import About, Arrays, Attributes, Batch, Reducer, Slot
from .combining import ExpectedOutputs
from .numeric import flat, loop_rows, require_real
from .shaping import changed, field_name, floats, joined_units

if TYPE_CHECKING:
    import xarray


_SUMS = ("numerator", "denominator")
# The error needs the sum of (x - R * y)**2, and R is known only at the end. Expanding that square
# would cancel nearly all its digits. So the state is the least-squares line through the origin,
# from whose residual the one about any other slope follows by an addition.
_FIT = ("slope", "squares", "residual")
_STATE = ("count", *_SUMS, *_FIT)


@jit
def _add_sums(
    numerator: Array, denominator: Array, count: Array, xs: Array, ys: Array, weight: float
) -> None:
    for p in range(len(xs)):
        x, y = np.float64(xs[p]), ys[p]
        used = (x == x) & (y == y)
        numerator[p] += weight * x if used else 0.0
        denominator[p] += weight * y if used else 0.0
        count[p] += used & (weight != 0)


@jit
def _add_to_fit(
    slope: Array, squares: Array, residual: Array, xs: Array, ys: Array, weight: float
) -> None:
    """Move each pixel's line to take in one more pair. It has no branches, so it is vectorised."""
    for p in range(len(xs)):
        x, y = weight * np.float64(xs[p]), weight * ys[p]
        used = (x == x) & (y == y)
        old_slope, old_squares, old_residual = slope[p], squares[p], residual[p]
        new_squares = old_squares + y * y
        inverse = 1 / new_squares
        miss = x - old_slope * y
        # The line moves towards the new pair, so only this part of its miss remains.
        remains = old_squares * inverse if new_squares > 0 else 1.0
        new_slope = (old_slope * old_squares + x * y) * inverse
        slope[p] = new_slope if used & (new_squares > 0) else old_slope
        residual[p] = old_residual + miss * miss * remains if used else old_residual
        squares[p] = new_squares if used else old_squares


@jit
def _add_ratios(
    sums: tuple[Array, ...],
    fit: tuple[Array, ...],
    count: Array,
    xs: Array,
    ys: Array,
    group: Array,
    weights: Array,
) -> None:
    for_each_pixel = np.empty(xs.shape[1])
    for i in range(len(xs)):
        g, y = group[i], ys[i]
        if len(y) != len(for_each_pixel):  # The row has one denominator.
            for_each_pixel[:] = y[0]
            y = for_each_pixel
        _add_sums(sums[0][g], sums[1][g], count[g], xs[i], y, weights[i])
        _add_to_fit(fit[0][g], fit[1][g], fit[2][g], xs[i], y, weights[i])


def _merge(state: Arrays, other: Arrays) -> None:
    """Add `other` to `state`. The new slope is the mean of both, weighted by their squares."""
    squares = state["squares"] + other["squares"]
    divisor = np.where(squares > 0, squares, 1)
    own_part, other_part = state["squares"] / divisor, other["squares"] / divisor
    gap = other["slope"] - state["slope"]
    state["residual"] += other["residual"] + gap * gap * state["squares"] * other_part
    state["slope"][...] = state["slope"] * own_part + other["slope"] * other_part
    for name in ("count", "squares", *_SUMS):
        state[name] += other[name]


def _finish(state: Arrays) -> Arrays:
    count, denominator = state["count"], state["denominator"]
    ratio = state["numerator"] / denominator
    residual = state["residual"] + (ratio - state["slope"]) ** 2 * state["squares"]
    freedom = np.where(count > 1, count - 1, np.nan)
    error = np.sqrt(residual * count / freedom) / np.abs(denominator)
    return {"ratio": ratio, "error": error, **state}


@suggests_options()
class Ratio(Reducer):
    """The ``ratio`` of the sums of two fields, ``R = sum(x) / sum(y)``, for each pixel.

    Its standard ``error`` is ``sqrt(n / (n - 1) * sum((x - R * y)**2)) / abs(sum(y))``, where n is
    the ``count`` of pairs. A pair is left out if either value is NaN, and a weight multiplies both.
    The sums are ``numerator`` and ``denominator``. `combine` also needs the least-squares line
    through the origin: its ``slope``, its squared ``residual``, and the ``squares`` of y.

    Parameters
    ----------
    numerator
        The field whose rows are reduced.
    denominator
        A field with one value for each of those rows or their trains, or with the same shape.
    by
        What to group the rows by: a field, `Bins`, `Steps`, `Pattern`, or a list of these.
    where
        A field that is true for the rows to use, or for the pixels if it has the rows' shape.
    weights
        A field with a weight for each row or train.

    Examples
    --------
    >>> source = {"signal": np.array([2.0, 5.0, 5.0]), "energy": np.array([1.0, 2.0, 3.0])}
    >>> found = tm.reduce({"r": tm.Ratio("signal", "energy")}, source)["r"]
    >>> float(found["ratio"]), round(float(found["error"]), 3)
    (2.0, 0.289)
    """

    _outputs = ExpectedOutputs(("ratio", "error", *_STATE))

    def __init__(
        self,
        numerator: Name,
        denominator: Name,
        by: object = None,
        *,
        where: Name | None = None,
        weights: Name | None = None,
    ) -> None:
        super().__init__(numerator, by, where=where, weights=weights)
        self.denominator: Name = field_name("denominator", denominator)
        self._below = Field((), np.dtype(float))

    @property
    def needs(self) -> tuple[Name, ...]:  # type: ignore[override]
        return (self.denominator,)

    @property
    def pixelwise(self) -> bool:  # type: ignore[override]
        return self._below.size == 1

    def bind(self, field: Field, beside: Mapping[Name, Field]) -> Reducer:
        below = beside[self.denominator]
        require_real(self, below)
        if below.size != 1 and below.shape != field.shape:
            raise ValueError(
                f"{self!r} needs a denominator with one value for each row, or of the numerator's "
                f"shape {field.shape}, not {below.shape}. Pick one value with roi(), or match "
                "pulses to frames by per_pulse()."
            )
        return changed(self, _below=below)

    def state(self, field: Field) -> dict[str, Slot]:
        require_real(self, field)
        slots = dict.fromkeys(_STATE, Slot(field.shape))
        slots["count"] = Slot(field.shape, np.int64)
        return slots

    def update(self, state: Arrays, batch: Batch) -> None:
        xs = loop_rows(batch.values if batch.mask is None else floats(batch.masked()))
        ys = flat(floats(batch.beside[self.denominator]))
        weights = np.ones(len(xs)) if batch.weights is None else batch.weights
        sums = tuple(flat(state[name]) for name in _SUMS)
        fit = tuple(flat(state[name]) for name in _FIT)
        _add_ratios(sums, fit, flat(state["count"]), xs, ys, batch.group, weights)

    def merge(self, state: Arrays, other: Arrays) -> None:
        with np.errstate(invalid="ignore"):
            _merge(state, other)

    def finish(self, state: Arrays, groups: int) -> Arrays:
        return _finish(state)

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        top, bottom = about.field.units, self._below.units
        units = dict.fromkeys(("ratio", "error", "slope"), joined_units(top, "/", bottom))
        if self.weights is None:
            units |= {"numerator": top, "denominator": bottom}
        return about.dataset(outputs, units=units)

    @classmethod
    def combine_outputs(cls, first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
        state = {name: np.array(first[name]) for name in _STATE}
        _merge(state, second)
        return _finish(state)
