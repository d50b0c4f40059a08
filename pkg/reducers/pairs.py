"""Reducers of two fields: ratios and covariances."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.columns.field import Field, Name
from ..functors.errors import DataError
from ..functors.runtime.arrays import Array
from ..functors.runtime.declared import fingerprinted
from ..functors.runtime.jit import jit
from .base import About, Arrays, Attributes, Batch, Reducer, Slot
from .combining import Outputs, pool_means, pool_spreads
from .numeric import flat, loop_rows, require_real
from .shaping import changed, floats

if TYPE_CHECKING:
    import xarray

MOST_PAIRS = 1 << 26


def _field_name(option: str, name: Any) -> Any:
    if not isinstance(name, str | tuple):
        raise TypeError(
            f"{option}= takes the name of a field, not a {type(name).__name__}. Join the values "
            "in first, as tm.trains({'data': ..., 'name': values})."
        )
    return name


@jit
def _add_sums(top: Any, bottom: Any, count: Any, xs: Any, ys: Any, weight: float) -> None:
    for p in range(len(xs)):
        x, y = np.float64(xs[p]), ys[p]
        used = (x == x) & (y == y)
        top[p] += weight * x if used else 0.0
        bottom[p] += weight * y if used else 0.0
        count[p] += used & (weight != 0)


@jit
def _add_to_fit(slope: Any, squares: Any, residual: Any, xs: Any, ys: Any, weight: float) -> None:
    """A least-squares line through the origin, whose residual never comes from a difference."""
    for p in range(len(xs)):
        x, y = weight * np.float64(xs[p]), weight * ys[p]
        used = (x == x) & (y == y)
        b, before, r = slope[p], squares[p], residual[p]
        after, miss = before + y * y, x - b * y
        inverse = 1 / after
        slope[p] = (b * before + x * y) * inverse if used & (after > 0) else b
        residual[p] = r + miss * miss * (before * inverse if after > 0 else 1.0) if used else r
        squares[p] = after if used else before


@jit
def _add_ratios(
    sums: Any, fit: Any, count: Any, xs: Any, ys: Any, group: Any, weights: Any
) -> None:
    spread = np.empty(xs.shape[1])
    for i in range(len(xs)):
        g, y = group[i], ys[i]
        if len(y) != len(spread):
            spread[:] = y[0]
            y = spread
        _add_sums(sums[0][g], sums[1][g], count[g], xs[i], y, weights[i])
        _add_to_fit(fit[0][g], fit[1][g], fit[2][g], xs[i], y, weights[i])


_SUMS = ("numerator", "denominator")
_FIT = ("slope", "squares", "residual")
RATIO_STATE = ("count", *_SUMS, *_FIT)


def merge_ratios(state: Arrays, other: Arrays) -> None:
    squares, gap = state["squares"] + other["squares"], other["slope"] - state["slope"]
    mine, theirs = (each["squares"] / np.where(squares > 0, squares, 1) for each in (state, other))
    state["residual"] += other["residual"] + gap * gap * state["squares"] * theirs
    state["slope"][...] = state["slope"] * mine + other["slope"] * theirs
    for name in ("count", "squares", *_SUMS):
        state[name] += other[name]


def finish_ratios(state: Arrays) -> Arrays:
    count, bottom = state["count"], state["denominator"]
    ratio = state["numerator"] / bottom
    misses = state["residual"] + (ratio - state["slope"]) ** 2 * state["squares"]
    error = np.sqrt(misses * count / np.where(count > 1, count - 1, np.nan)) / np.abs(bottom)
    return {"ratio": ratio, "error": error, **state}


@fingerprinted("Ratio", "_below denominator")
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
    by, where, weights
        See `Reducer`.

    Examples
    --------
    >>> source = {"signal": np.array([2.0, 5.0, 5.0]), "energy": np.array([1.0, 2.0, 3.0])}
    >>> found = tm.reduce({"r": tm.Ratio("signal", "energy")}, source)["r"]
    >>> float(found["ratio"]), round(float(found["error"]), 3)
    (2.0, 0.289)
    """

    _outputs = Outputs(("ratio", "error", *RATIO_STATE))

    def __init__(
        self,
        numerator: Name,
        denominator: Name,
        by: Any = None,
        *,
        where: Name | None = None,
        weights: Name | None = None,
    ) -> None:
        super().__init__(numerator, by, where=where, weights=weights)
        self.denominator: Name = _field_name("denominator", denominator)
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
        return dict.fromkeys(RATIO_STATE, Slot(field.shape)) | {
            "count": Slot(field.shape, np.int64)
        }

    def update(self, state: Arrays, batch: Batch) -> None:
        xs = loop_rows(batch.values if batch.mask is None else floats(batch.masked()))
        ys = flat(floats(batch.beside[self.denominator]))
        weights = np.ones(len(xs)) if batch.weights is None else batch.weights
        sums, fit = (tuple(flat(state[name]) for name in names) for names in (_SUMS, _FIT))
        _add_ratios(sums, fit, flat(state["count"]), xs, ys, batch.group, weights)

    def merge(self, state: Arrays, other: Arrays) -> None:
        with np.errstate(invalid="ignore"):
            merge_ratios(state, other)

    def finish(self, state: Arrays, groups: int) -> Arrays:
        return finish_ratios(state)

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        top, bottom = about.field.units, self._below.units
        units = dict.fromkeys(("ratio", "error", "slope"), _joined(top, "/", bottom))
        if self.weights is None:
            units |= {"numerator": top, "denominator": bottom}
        return about.dataset(outputs, units=units)

    @classmethod
    def combine_outputs(cls, first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
        state = {name: np.array(first[name]) for name in RATIO_STATE}
        merge_ratios(state, second)
        return finish_ratios(state)


def _joined(first: str | None, sign: str, second: str | None) -> str | None:
    if not (first and second):
        return None
    return f"{first} {sign} {second if second.isalpha() else f'({second})'}"


@jit
def _centre(shift: Any, rows: Any, group: Any, weights: Any, holes: Any) -> Any:
    """Rows less their group's shift, which is each pixel's first finite value. Marks NaN rows."""
    result = np.empty(rows.shape)
    for i in range(len(rows)):
        k, row, out, counted, some = shift[group[i]], rows[i], result[i], weights[i] > 0, False
        for p in range(len(row)):
            x, old = row[p], k[p]
            near = x if (old != old) & (abs(x) < np.inf) & counted else old
            k[p] = near
            out[p] = x - near if near == near else x
            some |= x != x
        holes[i] |= some
    return result


@jit
def _add_products(
    whole: Any, paired: Any, products: Any, xs: Any, ys: Any, group: Any, weights: Any, holes: Any
) -> None:
    """Rows without NaN need only the products for each pair, and other sums for each pixel."""
    for i in range(len(xs)):
        if weights[i] > 0 and not holes[i]:
            whole[0][group[i], 0] += weights[i]
            for total, row in ((whole[1][group[i]], xs[i]), (whole[2][group[i]], ys[i])):
                for p in range(len(row)):
                    total[p] += weights[i] * row[p]
    for p in range(xs.shape[1]):
        for i in range(len(xs)):
            g, w, row = group[i], weights[i], ys[i]
            x, out = w * xs[i, p], products[g, p]
            if w == 0 or x != x:
                continue
            for q in range(len(row)):
                out[q] += x * row[q] if row[q] == row[q] else 0.0
            if holes[i]:
                count, first, second = paired[0][g, p], paired[1][g, p], paired[2][g, p]
                for q in range(len(row)):
                    y = row[q]
                    count[q] += w if y == y else 0.0
                    first[q] += x if y == y else 0.0
                    second[q] += w * y if y == y else 0.0


_WHOLE = ("whole_count", "whole_x", "whole_y")
_PAIRED = ("count", "x", "y")


def _totals(state: Arrays) -> tuple[Array, Array, Array]:
    """For each pair of pixels, its count and the sums of either side."""
    return (
        state["count"] + state["whole_count"][:, :, None],
        state["x"] + state["whole_x"][:, :, None],
        state["y"] + state["whole_y"][:, None, :],
    )


@fingerprinted("Covariance", "_second ddof other")
class Covariance(Reducer):
    """The ``covariance`` of each pixel of a field with each pixel of itself, or of another field.

    The second field's dimensions begin with ``other_``. Each pair of pixels uses the rows where
    neither is NaN, so it has its own ``count`` (or sum of weights), ``mean`` and ``other_mean``.
    There can be at most 67,108,864 pairs.

    Parameters
    ----------
    other
        The second field, with a row for each row or train of the first. By default, `field`.
    ddof
        The sum of the products is divided by the count less this. ``np.cov`` takes 1.
    field, by, where, weights
        See `Reducer`.

    Examples
    --------
    >>> rows = np.array([[0, 4], [2, 0]])
    >>> tm.reduce({"c": tm.Covariance()}, rows)["c"]["covariance"].values
    array([[ 1., -2.],
           [-2.,  4.]])
    """

    _outputs = Outputs(("covariance", "count", "mean", "other_mean"))

    def __init__(
        self,
        field: Name = "data",
        other: Name | None = None,
        by: Any = None,
        *,
        where: Name | None = None,
        weights: Name | None = None,
        ddof: float = 0,
    ) -> None:
        super().__init__(field, by, where=where, weights=weights)
        if not ddof >= 0:
            raise ValueError(f"ddof must be 0 or more, not {ddof}.")
        self.other: Name | None = None if other is None else _field_name("other", other)
        self.ddof = ddof
        self._second: Field | None = None

    @property
    def needs(self) -> tuple[Name, ...]:  # type: ignore[override]
        return () if self.other is None else (self.other,)

    def bind(self, field: Field, beside: Mapping[Name, Field]) -> Reducer:
        return self if self.other is None else changed(self, _second=beside[self.other])

    def state(self, field: Field) -> dict[str, Slot]:
        second = self._second or field
        require_real(self, field)
        require_real(self, second)
        if field.size * second.size > MOST_PAIRS:
            raise ValueError(
                f"{self!r} has {field.size:,} × {second.size:,} pairs of pixels, and the limit is "
                f"{MOST_PAIRS:,}. Narrow the rows with roi(), or bin them with apply_frames()."
            )
        return {
            "shift_x": Slot((field.size,), fill=np.nan),
            "shift_y": Slot((second.size,), fill=np.nan),
            **{
                name: Slot((n,))
                for name, n in zip(_WHOLE, (1, field.size, second.size), strict=True)
            },
            **dict.fromkeys((*_PAIRED, "products"), Slot((field.size, second.size))),
        }

    def update(self, state: Arrays, batch: Batch) -> None:
        xs = flat(floats(batch.masked()))
        ys = xs if self.other is None else flat(floats(batch.beside[self.other]))
        group, holes = batch.group, np.zeros(len(xs), bool)
        weights = np.ones(len(xs)) if batch.weights is None else batch.weights
        if (weights < 0).any():
            raise DataError(f"{self!r} got a negative weight, {weights.min()}.")
        xs = _centre(state["shift_x"], xs, group, weights, holes)
        ys = _centre(state["shift_y"], ys, group, weights, holes)
        whole, paired = (tuple(state[name] for name in names) for names in (_WHOLE, _PAIRED))
        _add_products(whole, paired, state["products"], xs, ys, group, weights, holes)

    def merge(self, state: Arrays, other: Arrays) -> None:
        moves = []
        for name in ("shift_x", "shift_y"):
            np.copyto(state[name], other[name], where=np.isnan(state[name]))
            moves.append(np.nan_to_num(other[name] - state[name]))
        a, b = moves[0][:, :, None], moves[1][:, None, :]
        count, x, y = _totals(other)
        with np.errstate(invalid="ignore"):
            state["products"] += other["products"] + (a * y + b * x) + a * b * count
            state["x"] += x + a * count
            state["y"] += y + b * count
        state["count"] += count

    def finish(self, state: Arrays, groups: int) -> Arrays:
        count, x, y = _totals(state)
        freedom = np.where(count > self.ddof, count - self.ddof, np.nan)
        return {
            "covariance": (state["products"] - x * y / count) / freedom,
            "count": count.astype(np.int64) if self.weights is None else count,
            "mean": np.nan_to_num(state["shift_x"])[:, :, None] + x / count,
            "other_mean": np.nan_to_num(state["shift_y"])[:, None, :] + y / count,
        }

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        first, second = about.field, self._second or about.field
        labels = dict(second.coords)
        if second.modules is not None:
            labels[second.axes[0]] = np.array(second.modules)
        dataset = about.dataset(
            {n: a.reshape(a.shape[:-2] + first.shape + second.shape) for n, a in outputs.items()},
            dims=dict.fromkeys(outputs, (*first.axes, *(f"other_{dim}" for dim in second.axes))),
            coords={f"other_{dim}": labels[dim] for dim in second.axes if dim in labels},
            units={
                "covariance": _joined(first.units, "*", second.units),
                "mean": first.units,
                "other_mean": second.units,
            },
        )
        return dataset.assign_attrs(ddof=self.ddof)

    @classmethod
    def combine_outputs(cls, first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
        counts = first["count"], second["count"]
        mean, gap = pool_means(counts, (first["mean"], second["mean"]))
        other_mean, other_gap = pool_means(counts, (first["other_mean"], second["other_mean"]))
        # With weights the count is their sum, and a sum of 1 may stand for many rows.
        single = [(count == 1) & (count.dtype.kind == "i") for count in counts]
        covariances = first["covariance"], second["covariance"]
        return {
            "covariance": pool_spreads(counts, covariances, single, gap * other_gap, attrs["ddof"]),
            "count": first["count"] + second["count"],
            "mean": mean,
            "other_mean": other_mean,
        }
