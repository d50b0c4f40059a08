"""Mean and standard deviation.

Integers of up to 16 bits are summed exactly. Other values are summed as differences from a
shift near their mean, so a large offset costs no precision.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.columns.field import Field, Name
from ..functors.errors import DataError
from ..functors.runtime.arrays import Array
from ..functors.runtime.buffers import scratch
from ..functors.runtime.jit import jit
from ..functors.runtime.public import suggests_options
from .base import About, Arrays, Attributes, Batch, Slot
from .combining import ExpectedOutputs, pool_means, pooled_products, products_from, spread_from
from .numeric import STRIP, flat, loop_rows, require_real
from .sums import Counting

if TYPE_CHECKING:
    import xarray

_MOST_EXACT_ROWS = 2**31


@jit
def _add_exact(total: Array, squares: Array, rows: Array, group: Array) -> None:
    for start in range(0, rows.shape[1], STRIP):
        strip = slice(start, start + STRIP)
        i, stop = 0, len(rows)
        while i < stop:
            s, q, r0 = total[group[i], strip], squares[group[i], strip], rows[i, strip]
            if i + 3 < stop and group[i] == group[i + 1] == group[i + 2] == group[i + 3]:
                r1, r2 = rows[i + 1, strip], rows[i + 2, strip]
                r3 = rows[i + 3, strip]
                for p in range(len(s)):
                    a, b, c, d = np.int64(r0[p]), np.int64(r1[p]), np.int64(r2[p]), np.int64(r3[p])
                    s[p] += a + b + c + d
                    q[p] += a * a + b * b + c * c + d * d
                i += 4
            else:
                for p in range(len(s)):
                    a = np.int64(r0[p])
                    s[p] += a
                    q[p] += a * a
                i += 1


@jit
def _finish_exact(
    total: Any, squares: Any, rows: Any, absent: Any, ddof: Any, mean: Any, std: Any, count: Any
) -> None:
    for g in range(len(total)):
        s, q, lacking, m, d, c = total[g], squares[g], absent[g], mean[g], std[g], count[g]
        for p in range(len(s)):
            n = c[p] = rows[g] - lacking[p]
            average = m[p] = s[p] / np.float64(n)
            # Moving the sums to an integer near the mean is exact.
            near = np.int64(average if n > 0 else 0.0)
            rest = np.float64(s[p] - n * near)
            spread = np.float64(q[p] - near * (2 * s[p] - n * near)) - rest * rest / n
            d[p] = np.sqrt(spread / (n - ddof)) if n > ddof else np.nan


@jit
def _follow_heavy(k: Any, s: Any, q: Any, n: Any, row: Any, w: float) -> None:
    """A value that outweighs all before it becomes the shift, as they may have been outliers."""
    for p in range(len(row)):
        x = np.float64(row[p])
        if 0 < n[p] < w and abs(x) < np.inf:
            a = k[p] - x
            q[p] += a * (2 * s[p] + n[p] * a)
            s[p] += n[p] * a
            k[p] = x


@jit
def _add_shifted(
    sums: tuple[Array, ...], absent: Array, rows: Array, group: Array, weights: Array
) -> None:
    """A pixel's first finite value becomes its shift. NaN is counted, unless `absent` is empty."""
    shift, total, squares, weight = sums
    for start in range(0, rows.shape[1], STRIP):
        strip = slice(start, start + STRIP)
        for i in range(len(rows)):
            g, row = group[i], rows[i, strip]
            k, s = shift[g, strip], total[g, strip]
            q, n = squares[g, strip], weight[g, strip]
            w, holes = 1.0, False
            if len(weights):
                w = weights[i]
                _follow_heavy(k, s, q, n, row, w)
            for p in range(len(row)):
                x = np.float64(row[p])
                near = x if (n[p] == 0) & (abs(x) < np.inf) else k[p]
                used = (x == x) & (w > 0)
                d = x - near if used else 0.0
                k[p] = near
                s[p] += w * d
                q[p] += w * d * d
                n[p] += w if used else 0.0
                holes |= x != x
            if holes and len(absent):
                lacking = absent[g, strip]
                for p in range(len(row)):
                    lacking[p] += row[p] != row[p]


@jit
def _merge_shifted(k: Any, s: Any, q: Any, n: Any, k2: Any, s2: Any, q2: Any, n2: Any) -> None:
    """Move both to a shift near their common mean, and add them."""
    for p in range(len(k)):
        if n[p] == 0:
            k[p], s[p], q[p], n[p] = k2[p], s2[p], q2[p], n2[p]
        elif n2[p] != 0:
            near = k[p] + (s[p] + s2[p] + n2[p] * (k2[p] - k[p])) / (n[p] + n2[p])
            if not abs(near) < np.inf:
                near = k[p]
            a, b = k[p] - near, k2[p] - near
            q[p] = (q[p] + a * (2 * s[p] + n[p] * a)) + (q2[p] + b * (2 * s2[p] + n2[p] * b))
            s[p] = (s[p] + n[p] * a) + (s2[p] + n2[p] * b)
            n[p] += n2[p]
            k[p] = near


_SHIFTED = ("shift", "sum", "squares", "weight")


@suggests_options()
class MeanStd(Counting):
    """The ``mean``, ``std`` and ``count`` of each pixel. NaN is left out.

    Parameters
    ----------
    ddof
        The variance is divided by the count, or the sum of the weights, less this.
    field
        The field whose rows are reduced. ``"data"`` also stands for a source's only field.
    by
        What to group the rows by: a field, `Bins`, `Steps`, `Pattern`, or a list of these.
    where
        A field that is true for the rows to use, or for the pixels if it has the rows' shape.
    weights
        A field with a weight for each row or train. The result then has their sum, ``weight``.

    Examples
    --------
    >>> source = {"data": np.array([1, 3, 10, 30]), "cell": np.array([0, 0, 1, 1])}
    >>> noise = tm.reduce({"noise": tm.MeanStd(by="cell")}, source)["noise"]
    >>> noise["mean"].values, noise["std"].values
    (array([ 2., 20.]), array([ 1., 10.]))
    """

    _outputs = ExpectedOutputs(("mean", "std", "count"), optional=("weight", "scatter"))

    def __init__(
        self,
        field: Name = "data",
        by: Any = None,
        *,
        where: Name | None = None,
        weights: Name | None = None,
        ddof: float = 0,
    ) -> None:
        super().__init__(field, by, where=where, weights=weights)
        if not ddof >= 0:
            raise ValueError(f"ddof must be 0 or more, not {ddof}.")
        self.ddof = ddof

    def state(self, field: Field) -> dict[str, Slot]:
        require_real(self, field)
        slots = super().state(field)
        if field.dtype.kind != "f" and field.dtype.itemsize <= 2 and self.weights is None:
            return slots | dict.fromkeys(("sum", "squares"), Slot(field.shape, np.int64))
        return slots | dict.fromkeys(_SHIFTED, Slot(field.shape))

    def update(self, state: Arrays, batch: Batch) -> None:
        super().update(state, batch)
        rows = loop_rows(batch.values)
        if "shift" not in state:
            _add_exact(flat(state["sum"]), flat(state["squares"]), rows, batch.group)
            return
        weights = np.empty(0) if batch.weights is None else batch.weights
        if batch.weights is not None and (weights < 0).any():
            raise DataError(f"{self!r} got a negative weight, {weights.min()}.")
        absent = flat(state["absent"])
        if batch.mask is not None:
            rows = np.where(flat(batch.mask), np.nan, rows)
            absent = absent[:0]  # What is masked has been counted.
        sums = tuple([flat(state[name]) for name in _SHIFTED])
        _add_shifted(sums, absent, rows, batch.group, weights)

    def merge(self, state: Arrays, other: Arrays) -> None:
        if "shift" in state:
            _merge_shifted(
                *(each[name].reshape(-1) for each in (state, other) for name in _SHIFTED)
            )
            state = {name: array for name, array in state.items() if name not in _SHIFTED}
        super().merge(state, other)

    def finish(self, state: Arrays, groups: int) -> Arrays:
        if "shift" not in state:
            types = {"mean": np.float64, "std": np.float64, "count": np.int64}
            exact = {name: scratch(state["sum"].shape, dtype) for name, dtype in types.items()}
            self._finish_exact(state, exact)
            return exact
        weight, offset = state["weight"], state["sum"] / state["weight"]
        spread = np.maximum(state["squares"] - state["sum"] * offset, 0)
        outputs = {
            "mean": state["shift"] + offset,
            "std": np.sqrt(spread_from(spread, weight, self.ddof)),
            "count": self._count(state),
        }
        if self.weights is not None:
            outputs["weight"] = weight
            if self.ddof:
                outputs["scatter"] = spread
        return outputs

    def _finish_into(self, state: Arrays, outputs: Arrays) -> bool:
        if type(self) is not MeanStd or "shift" in state:
            return False
        self._finish_exact(state, outputs)
        return True

    def _finish_exact(self, state: Arrays, outputs: Arrays) -> None:
        if (state["rows"] >= _MOST_EXACT_ROWS).any():
            raise OverflowError(
                f"{self!r} sums the squares of under {_MOST_EXACT_ROWS} integer rows for a group. "
                "Convert the field to floats with apply_frames()."
            )
        sums = flat(state["sum"]), flat(state["squares"]), state["rows"], flat(state["absent"])
        mean, std, count = (flat(outputs[name]) for name in ("mean", "std", "count"))
        _finish_exact(*sums, float(self.ddof), mean, std, count)

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        dataset = about.dataset(outputs, units=dict.fromkeys(("mean", "std"), about.field.units))
        return dataset.assign_attrs(ddof=self.ddof)

    @classmethod
    def combine_outputs(cls, first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
        weight = "weight" if "weight" in first else "count"
        weights = first[weight], second[weight]
        mean, gap = pool_means(weights, (first["mean"], second["mean"]))
        totals = {name: first[name] + second[name] for name in ("count", weight)}
        ddof = attrs["ddof"]
        if "scatter" in first:
            own = [first["scatter"], second["scatter"]]
        else:
            own = [
                products_from(x["std"] ** 2, x[weight], x["count"], ddof) for x in (first, second)
            ]
        scatter = pooled_products(weights, own, gap * gap)
        outputs = {"mean": mean, "std": np.sqrt(spread_from(scatter, totals[weight], ddof))}
        if "scatter" in first:
            outputs["scatter"] = scatter
        return outputs | totals
