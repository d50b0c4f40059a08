"""The ratio of two sums, such as a signal over I0, with its standard error."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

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
_TOTALS = ("count", "trains", *_SUMS, *_FIT)
# The frames of a train share their drift, so the line takes one point for each train. A group
# gathers the frames of its latest train in these slots, until its next train begins.
_OPEN = ("open_numerator", "open_denominator", "open_count")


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
def _for_each_pixel(denominators: Array, room: Array) -> Array:
    """A row's denominators, or its only one repeated in `room`."""
    if len(denominators) == len(room):
        return denominators
    room[:] = denominators[0]
    return room


@jit
def _add_trains(
    sums: tuple[Array, ...],
    fit: tuple[Array, ...],
    count: Array,
    xs: Array,
    ys: Array,
    group: Array,
    weights: Array,
) -> None:
    room = np.empty(xs.shape[1])
    for i in range(len(xs)):
        g, y = group[i], _for_each_pixel(ys[i], room)
        _add_sums(sums[0][g], sums[1][g], count[g], xs[i], y, weights[i])
        _add_to_fit(fit[0][g], fit[1][g], fit[2][g], xs[i], y, weights[i])


@jit
def _close_train(
    sums: tuple[Array, ...],
    fit: tuple[Array, ...],
    counts: tuple[Array, ...],
    open_train: tuple[Array, Array, Array],
    g: int,
) -> None:
    """Move the open train of group `g` into its totals."""
    xs, ys, pairs = open_train[0][g], open_train[1][g], open_train[2][g]
    _add_to_fit(fit[0][g], fit[1][g], fit[2][g], xs, ys, 1.0)
    numerator, denominator, count, trains = sums[0][g], sums[1][g], counts[0][g], counts[1][g]
    for p in range(len(xs)):
        numerator[p] += xs[p]
        denominator[p] += ys[p]
        count[p] += pairs[p]
        trains[p] += pairs[p] > 0
        xs[p], ys[p], pairs[p] = 0.0, 0.0, 0


@jit
def _add_frames(
    sums: tuple[Array, ...],
    fit: tuple[Array, ...],
    counts: tuple[Array, ...],
    open_train: tuple[Array, Array, Array],
    open_index: Array,
    xs: Array,
    ys: Array,
    group: Array,
    index: Array,
    weights: Array,
) -> None:
    room = np.empty(xs.shape[1])
    for i in range(len(xs)):
        g, y = group[i], _for_each_pixel(ys[i], room)
        if index[i] != open_index[g]:
            _close_train(sums, fit, counts, open_train, g)
            open_index[g] = index[i]
        _add_sums(open_train[0][g], open_train[1][g], open_train[2][g], xs[i], y, weights[i])


def _for_loops(state: Arrays, *lists: tuple[str, ...]) -> list[Any]:
    """A tuple of flat arrays for each list of slots."""
    return [tuple(flat(state[name]) for name in names) for names in lists]


def _totals(state: Arrays) -> Arrays:
    """The totals of a state, with its open trains in them. The state stays as it is."""
    if "open_index" not in state:
        return {**state, "trains": state["count"].copy()}
    own = {name: np.array(state[name], order="C") for name in (*_TOTALS, *_OPEN)}
    arrays = _for_loops(own, _SUMS, _FIT, ("count", "trains"), _OPEN)
    for group in range(len(state["open_index"])):
        _close_train(arrays[0], arrays[1], arrays[2], arrays[3], group)
    return {name: own[name] for name in _TOTALS}


def _merge(state: Arrays, other: Arrays) -> None:
    """Add `other` to `state`. The new slope is the mean of both, weighted by their squares."""
    squares = state["squares"] + other["squares"]
    divisor = np.where(squares > 0, squares, 1)
    own_part, other_part = state["squares"] / divisor, other["squares"] / divisor
    gap = other["slope"] - state["slope"]
    state["residual"] += other["residual"] + gap * gap * state["squares"] * other_part
    state["slope"][...] = state["slope"] * own_part + other["slope"] * other_part
    for name in state.keys() & {"count", "trains", "squares", *_SUMS}:
        state[name] += other[name]


def _finish(state: Arrays) -> Arrays:
    trains, denominator = state["trains"], state["denominator"]
    ratio = state["numerator"] / denominator
    residual = state["residual"] + (ratio - state["slope"]) ** 2 * state["squares"]
    freedom = np.where(trains > 1, trains - 1, np.nan)
    error = np.sqrt(residual * trains / freedom) / np.abs(denominator)
    return {"ratio": ratio, "error": error, **{name: state[name] for name in _TOTALS}}


@suggests_options()
class Ratio(Reducer):
    """The ``ratio`` of the sums of two fields, ``R = sum(x) / sum(y)``, for each pixel.

    Its standard ``error`` takes the train as the independent unit, since a train's frames drift
    together. With X and Y the sums of x and y in each of n ``trains``, it is
    ``sqrt(n / (n - 1) * sum((X - R * Y)**2)) / abs(sum(Y))``, and NaN for a single train.

    A pair is left out if either value is NaN, and a weight multiplies both. ``count`` counts the
    pairs, and their sums are ``numerator`` and ``denominator``. `combine` also needs the
    least-squares line of X against Y: its ``slope``, its ``residual``, and the ``squares`` of Y.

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

    _outputs = ExpectedOutputs(("ratio", "error", *_TOTALS))
    by_train = True
    pixelwise = True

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
        sums, counts = Slot(field.shape), Slot(field.shape, np.int64)
        slots = {"count": counts, **dict.fromkeys((*_SUMS, *_FIT), sums)}
        if field.framed:
            slots |= {"trains": counts, "open_index": Slot((), np.int64, fill=-1)}
            slots |= dict(zip(_OPEN, (sums, sums, Slot(field.shape, np.int32)), strict=True))
        return slots

    def update(self, state: Arrays, batch: Batch) -> None:
        xs = loop_rows(batch.values if batch.mask is None else floats(batch.masked()))
        ys = flat(floats(batch.beside[self.denominator]))
        weights = np.ones(len(xs)) if batch.weights is None else batch.weights
        sums, fit = _for_loops(state, _SUMS, _FIT)
        if "open_index" not in state:
            _add_trains(sums, fit, flat(state["count"]), xs, ys, batch.group, weights)
            return
        counts, open_train = _for_loops(state, ("count", "trains"), _OPEN)
        rows = xs, ys, batch.group, batch.index, weights
        _add_frames(sums, fit, counts, open_train, state["open_index"], *rows)

    def merge(self, state: Arrays, other: Arrays) -> None:
        # No train is in both, so the one that is open here can stay open.
        with np.errstate(invalid="ignore"):
            _merge(state, _totals(other))

    def finish(self, state: Arrays, groups: int) -> Arrays:
        return _finish(_totals(state))

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        top, bottom = about.field.units, self._below.units
        units = dict.fromkeys(("ratio", "error", "slope"), joined_units(top, "/", bottom))
        if self.weights is None:
            units |= {"numerator": top, "denominator": bottom}
        return about.dataset(outputs, units=units)

    @classmethod
    def combine_outputs(cls, first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
        state = {name: np.array(first[name]) for name in _TOTALS}
        _merge(state, second)
        return _finish(state)
