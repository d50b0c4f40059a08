"""Sums and counts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.columns.field import Field
from ..functors.columns.program import Buffer, Op, Program
from ..functors.runtime.arrays import Array
from ..functors.runtime.jit import jit
from .base import About, Arrays, Attributes, Batch, Reducer, Slot
from .combining import ExpectedOutputs, add_exactly
from .numeric import STRIP, flat, loop_rows, per_group, require_real

if TYPE_CHECKING:
    import xarray

_MOST_IN_BYTE = 255


@jit
def _add_integers(total: Array, rows: Array, group: Array) -> None:
    """Four rows at a time where they share a group, which quarters the traffic on `total`."""
    for start in range(0, rows.shape[1], STRIP):
        strip = slice(start, start + STRIP)
        i, stop = 0, len(rows)
        while i < stop:
            out, a = total[group[i], strip], rows[i, strip]
            if i + 3 < stop and group[i] == group[i + 1] == group[i + 2] == group[i + 3]:
                b, c, d = rows[i + 1, strip], rows[i + 2, strip], rows[i + 3, strip]
                # Four short values fit 32 bits, of which a vector holds twice as many.
                if rows.itemsize <= 2:
                    for p in range(len(out)):
                        four = np.int64(a[p]) + np.int64(b[p]) + np.int64(c[p]) + np.int64(d[p])
                        out[p] += np.int32(four)
                else:
                    for p in range(len(out)):
                        out[p] += np.int64(a[p]) + np.int64(b[p]) + np.int64(c[p]) + np.int64(d[p])
                i += 4
            else:
                for p in range(len(out)):
                    out[p] += np.int64(a[p])
                i += 1


@jit
def _add_sparse(total: Array, counts: Array) -> None:
    """Add bytes that are mostly 0, without touching the `total` where eight of them are."""
    in_words = len(counts) // 8
    words = counts[: 8 * in_words].view(np.uint64)
    for word in range(in_words):
        if words[word]:
            for k in range(8):
                total[np.uint64(8 * word + k)] += counts[np.uint64(8 * word + k)]
    for p in range(8 * in_words, len(counts)):
        total[p] += counts[p]


@jit
def _add_flags(total: Array, rows: Array, group: Array) -> None:
    """A group's flags are counted in bytes first, as masks mostly repeat."""
    counts, counted = np.zeros(rows.shape[1], np.uint8), 0
    for i in range(len(rows)):
        for p in range(len(counts)):
            counts[p] += rows[i, p]
        counted += 1
        if counted == _MOST_IN_BYTE or i + 1 == len(rows) or group[i + 1] != group[i]:
            _add_sparse(total[group[i]], counts)
            counts.fill(0)
            counted = 0


@jit
def _add_floats(
    total: Array, absent: Array, rows: Array, group: Array, weights: Array | None
) -> None:
    """The rows are added in turn, so taking four at a time changes no bit."""
    nans = np.empty(STRIP, np.uint8)
    for start in range(0, rows.shape[1], STRIP):
        strip = slice(start, start + STRIP)
        i, stop = 0, len(rows)
        while i < stop:
            own = group[i]
            out, a, holes = total[own, strip], rows[i, strip], False
            if i + 3 < stop and own == group[i + 1] == group[i + 2] == group[i + 3]:
                b, c, d = rows[i + 1, strip], rows[i + 2, strip], rows[i + 3, strip]
                wa, wb = _weight(weights, i), _weight(weights, i + 1)
                wc, wd = _weight(weights, i + 2), _weight(weights, i + 3)
                for p in range(len(out)):
                    w, x, y, z = a[p], b[p], c[p], d[p]
                    out[p] = out[p] + _term(w, wa) + _term(x, wb) + _term(y, wc) + _term(z, wd)
                    holes |= (w != w) | (x != x) | (y != y) | (z != z)
                for p in range(len(out) if holes else 0):
                    nans[p] = (a[p] != a[p]) + (b[p] != b[p]) + (c[p] != c[p]) + (d[p] != d[p])
                i += 4
            else:
                wa = _weight(weights, i)
                for p in range(len(out)):
                    out[p] += _term(a[p], wa)
                    holes |= a[p] != a[p]
                for p in range(len(out) if holes else 0):
                    nans[p] = a[p] != a[p]
                i += 1
            if holes:
                _add_sparse(absent[own, strip], nans[: len(out)])


@jit
def _weight(weights: Any, row: int) -> Any:
    """Without weights, this and `_term` compile to a loop that has no multiplication."""
    if weights is None:
        return None
    return weights[row]


@jit
def _term(value: Any, weight: Any) -> Any:
    if weight is None:
        return np.float64(value if value == value else np.float32(0))
    return np.float64(value) * weight if value == value else 0.0


class Counting(Reducer):
    """Counts rows once for each group, and touches a pixel's count only where it is masked."""

    pixelwise = True
    _only_added = ("absent",)

    def state(self, field: Field) -> dict[str, Slot]:
        return {"rows": Slot((), np.int64), "absent": Slot(field.shape, np.int64)}

    def update(self, state: Arrays, batch: Batch) -> None:
        counts = state["rows"]
        if len(counts) == 1:  # ``np.add.at`` takes as long as adding a small frame.
            counts[0] += len(batch.group)
        else:
            np.add.at(counts, batch.group, 1)
        if batch.mask is not None:
            self._count_masked(state, batch.mask, batch.group)

    def _count_masked(self, state: Arrays, mask: Array, group: Array) -> None:
        _add_flags(flat(state["absent"]), loop_rows(mask), group)

    def merge(self, state: Arrays, other: Arrays) -> None:
        for name, array in state.items():
            array += other[name]

    def _count(self, state: Arrays, out: Array | None = None) -> Array:
        absent = state["absent"]
        return np.subtract(per_group(state["rows"], absent), absent, out=out)


class Sum(Counting):
    """The ``sum`` of the rows, and the ``count`` of values that went into each pixel.

    Integer sums are exact: int64, or Python integers where that would overflow. Floats, and
    all weighted sums, are added in float64. NaN is left out.

    Parameters
    ----------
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
    >>> rows = np.array([[1.0, np.nan], [2.0, 5.0]])
    >>> total = tm.reduce({"total": tm.Sum()}, rows)["total"]
    >>> total["sum"].values, total["count"].values
    (array([3., 5.]), array([2, 1]))
    """

    _outputs = ExpectedOutputs(("sum", "count"))

    def state(self, field: Field) -> dict[str, Slot]:
        require_real(self, field)
        exact = field.dtype.kind != "f" and self.weights is None
        slots = {
            **super().state(field),
            "sum": Slot(field.shape, np.int64 if exact else np.float64),
        }
        if exact and field.dtype.itemsize > 2:
            slots["high"] = Slot(field.shape, np.int64)  # In units of 2**32.
        return slots

    def update(self, state: Arrays, batch: Batch) -> None:
        super().update(state, batch)
        rows = loop_rows(batch.values)
        if rows.itemsize == 8 and "high" in state:
            _add_integers(flat(state["high"]), rows >> 32, batch.group)
            rows = rows & 0xFFFFFFFF
        total = flat(state["sum"])
        if total.dtype.kind == "f":
            _add_floats(total, flat(state["absent"]), rows, batch.group, batch.weights)
        else:
            _add_integers(total, rows, batch.group)
        if "high" in state and (state["rows"] >> 30).any():
            _carry(state)

    def _emit(
        self, program: Program, state: Arrays, values: Buffer, group: Array, update: Op
    ) -> None:
        if type(self) is not Sum or "high" in state:
            return super()._emit(program, state, values, group, update)
        counts, total, absent = state["rows"], flat(state["sum"]), flat(state["absent"])

        def add(block: slice) -> None:
            if type(values.rows) is not np.ndarray:  # Some pixels are masked.
                update(block)
                return
            rows = loop_rows(values.rows)
            counts[0] += len(rows)
            if total.dtype.kind == "f":
                _add_floats(total, absent, rows, group[block], None)
            else:
                _add_integers(total, rows, group[block])

        program.add(add)

    def merge(self, state: Arrays, other: Arrays) -> None:
        super().merge(state, other)
        if "high" in state:
            _carry(state)

    def finish(self, state: Arrays, groups: int) -> Arrays:
        if "high" not in state:
            return {"sum": state["sum"], "count": self._count(state)}
        low, high = state["sum"] & 0xFFFFFFFF, state["high"] + (state["sum"] >> 32)
        return {"sum": low, "high": high, "count": self._count(state)}

    def _finish_into(self, state: Arrays, outputs: Arrays) -> bool:
        if type(self) is not Sum or "high" in state:
            return False
        outputs["sum"][...] = state["sum"]
        self._count(state, outputs["count"])
        return True

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        total = outputs["sum"]
        if "high" in outputs:
            high = outputs["high"]
            if ((high < -(2**31)) | (high >= 2**31)).any():
                total = np.array(high.astype(object) * 2**32 + total.astype(object), object)
            else:
                total = high * 2**32 + total
        units = {"sum": about.field.units if self.weights is None else None}
        return about.dataset({"sum": total, "count": outputs["count"]}, units=units)

    @classmethod
    def combine_outputs(cls, first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
        return {name: add_exactly(first[name], second[name]) for name in first}


def _carry(state: Arrays) -> None:
    state["high"] += state["sum"] >> 32
    state["sum"] &= 0xFFFFFFFF


class Count(Counting):
    """The ``count`` of values that are not masked, for each pixel, or the sum of their weights.

    Parameters
    ----------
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
    >>> source = {"data": np.array([1.0, np.nan, 3.0]), "cell": np.array([0, 0, 1])}
    >>> tm.reduce({"n": tm.Count(by="cell")}, source)["n"]["count"].values
    array([1, 1])
    """

    _outputs = ExpectedOutputs(("count",))

    def state(self, field: Field) -> dict[str, Slot]:
        if self.weights is None:
            return super().state(field)
        return {"count": Slot(field.shape)}

    def update(self, state: Arrays, batch: Batch) -> None:
        mask = np.isnan(batch.values) if batch.values.dtype.kind in "fc" else batch.mask
        if batch.weights is None:
            np.add.at(state["rows"], batch.group, 1)
            if mask is not None and mask.any():
                self._count_masked(state, mask, batch.group)
        else:
            there = np.ones(batch.values.shape, bool) if mask is None else ~mask
            unused, rows = np.empty((0, 0), np.int64), loop_rows(there)
            count = flat(state["count"])
            _add_floats(count, unused, rows, batch.group, batch.weights)

    def finish(self, state: Arrays, groups: int) -> Arrays:
        return state if "count" in state else {"count": self._count(state)}

    @classmethod
    def combine_outputs(cls, first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
        return {name: add_exactly(first[name], second[name]) for name in first}
