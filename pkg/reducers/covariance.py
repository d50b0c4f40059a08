"""The covariance of each pixel with each other.

Values are summed as differences from a shift near their mean, so a large offset costs no precision.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..functors.columns.field import Field, Name
from ..functors.errors import DataError
from ..functors.runtime.arrays import Array
from ..functors.runtime.jit import jit
from ..functors.runtime.public import suggests_options
from .base import About, Arrays, Attributes, Batch, Reducer, Slot
from .combining import ExpectedOutputs, pool_means, pooled_products, products_from, spread_from
from .numeric import flat, require_real
from .shaping import changed, field_name, floats, joined_units

if TYPE_CHECKING:
    import xarray

MOST_PAIRS = 1 << 26


@jit
def _centre(shift: Array, rows: Array, group: Array, weights: Array, holes: Array) -> Array:
    """Rows less their group's shift, which is each pixel's first finite value. Marks NaN rows."""
    result = np.empty(rows.shape)
    for i in range(len(rows)):
        shifts, row, centred = shift[group[i]], rows[i], result[i]
        counted, has_nan = weights[i] > 0, False
        for p in range(len(row)):
            x, old = row[p], shifts[p]
            near = x if (old != old) & (abs(x) < np.inf) & counted else old
            shifts[p] = near
            centred[p] = x - near if near == near else x
            has_nan |= x != x
        holes[i] |= has_nan
    return result


@jit
def _add_products(
    whole: tuple[Array, ...],
    paired: tuple[Array, ...],
    products: Array,
    xs: Array,
    ys: Array,
    group: Array,
    weights: Array,
    holes: Array,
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


# The count and the sums of either side. Rows without NaN add to the first three, which are per
# pixel, and only the other rows to the second three, which are per pair of pixels.
_WHOLE = ("whole_count", "whole_x", "whole_y")
_PAIRED = ("count", "x", "y")


def _totals(state: Arrays) -> tuple[Array, Array, Array]:
    """For each pair of pixels, its count and the sums of either side."""
    return (
        state["count"] + state["whole_count"][:, :, None],
        state["x"] + state["whole_x"][:, :, None],
        state["y"] + state["whole_y"][:, None, :],
    )


@suggests_options()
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
    field
        The field whose rows are reduced. ``"data"`` also stands for a source's only field.
    by
        What to group the rows by: a field, `Bins`, `Steps`, `Pattern`, or a list of these.
    where
        A field that is true for the rows to use, or for the pixels if it has the rows' shape.
    weights
        A field with a weight for each row or train.

    Examples
    --------
    >>> rows = np.array([[0, 4], [2, 0]])
    >>> tm.reduce({"c": tm.Covariance()}, rows)["c"]["covariance"].values
    array([[ 1., -2.],
           [-2.,  4.]])
    """

    _outputs = ExpectedOutputs(("covariance", "count", "mean", "other_mean"), ("scatter",))

    def __init__(
        self,
        field: Name = "data",
        other: Name | None = None,
        by: object = None,
        *,
        where: Name | None = None,
        weights: Name | None = None,
        ddof: float = 0,
    ) -> None:
        super().__init__(field, by, where=where, weights=weights)
        if not ddof >= 0:
            raise ValueError(f"ddof must be 0 or more, not {ddof}.")
        self.other: Name | None = None if other is None else field_name("other", other)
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
            "whole_count": Slot((1,)),
            "whole_x": Slot((field.size,)),
            "whole_y": Slot((second.size,)),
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
        whole = tuple(state[name] for name in _WHOLE)
        paired = tuple(state[name] for name in _PAIRED)
        _add_products(whole, paired, state["products"], xs, ys, group, weights, holes)

    def merge(self, state: Arrays, other: Arrays) -> None:
        # The other state's sums are moved to this one's shifts before they are added.
        moves = []
        for name in ("shift_x", "shift_y"):
            np.copyto(state[name], other[name], where=np.isnan(state[name]))
            moves.append(np.nan_to_num(other[name] - state[name]))
        move_x, move_y = moves[0][:, :, None], moves[1][:, None, :]
        count, x, y = _totals(other)
        with np.errstate(invalid="ignore"):
            moved = other["products"] + (move_x * y + move_y * x) + move_x * move_y * count
            state["products"] += moved
            state["x"] += x + move_x * count
            state["y"] += y + move_y * count
        state["count"] += count

    def finish(self, state: Arrays, groups: int) -> Arrays:
        count, x, y = _totals(state)
        scatter = state["products"] - x * y / count
        outputs = {
            "covariance": spread_from(scatter, count, self.ddof),
            "count": count.astype(np.int64) if self.weights is None else count,
            "mean": np.nan_to_num(state["shift_x"])[:, :, None] + x / count,
            "other_mean": np.nan_to_num(state["shift_y"])[:, None, :] + y / count,
        }
        if self.weights is not None and self.ddof:
            outputs["scatter"] = scatter
        return outputs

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
                "covariance": joined_units(first.units, "*", second.units),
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
        count, ddof = counts[0] + counts[1], attrs["ddof"]
        if "scatter" in first:
            own = [first["scatter"], second["scatter"]]
        elif ddof:
            own = [
                products_from(x["covariance"], x["count"], x["count"], ddof)
                for x in (first, second)
            ]
        else:  # With weights the count is their sum, and a sum of 1 may stand for many rows.
            own = [x["covariance"] * x["count"] for x in (first, second)]
        scatter = pooled_products(counts, own, gap * other_gap)
        outputs = {"covariance": spread_from(scatter, count, ddof), "count": count}
        if "scatter" in first:
            outputs["scatter"] = scatter
        return outputs | {"mean": mean, "other_mean": other_mean}
