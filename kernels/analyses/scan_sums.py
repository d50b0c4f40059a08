"""The reducer of a scan: the sums of each side, and how they scatter from train to train.

`results/analyses/scatter.py` says what sides, terms and the scatter are.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

import trainmap as tm

from ...results.analyses.scatter import (
    add_to_scatter,
    as_table,
    pooled_scatter,
    scatter_places,
    terms_of,
)
from ..pixels import Array, Name
from .analysis import Arrays

# Why a frame is left out. The side of such a frame is the negative ``~REASONS.index(reason)``.
REASONS = (
    "frames outside the pattern",
    "frames vetoed",
    "frames without I0",
    "frames without a signal to normalise by",
    "frames that stand out",
    "frames without a signal",
)
UNLABELLED, VETOED, NO_I0, NO_NORM, OUTLIER, NO_SIGNAL = (~at for at in range(len(REASONS)))


@tm.jit
def _close_train(totals: tuple[Array, Array, Array, Array], open_train: Array, g: int) -> None:
    """Move the open train of group `g` into its totals."""
    sums, count, trains, scatter = totals[0][g], totals[1][g], totals[2][g], totals[3][g]
    sides, vector = len(count), open_train[g]
    for side in range(sides):
        for p in range(count.shape[1]):
            sums[2 * side, p] += vector[2 * side, p]
            sums[2 * side + 1, p] += vector[2 * side + 1, p]
            frames = np.int64(vector[2 * sides + side, p])
            count[side, p] += frames
            trains[side, p] += frames > 0
    terms = int(math.sqrt(2 * len(scatter)))  # It has terms * (terms + 1) / 2 entries.
    add_to_scatter(scatter, vector[:terms])
    vector[:] = 0


@tm.jit
def _add_frames(
    totals: tuple[Array, Array, Array, Array],
    open_train: Array,
    open_index: Array,
    signal: Array,
    i0: Array,
    side: Array,
    group: Array,
    index: Array,
) -> None:
    """`open_train` has the sums of I0 and of the signal of each side, and then their counts."""
    sides = totals[1].shape[1]
    i0_step = int(i0.shape[1] > 1)
    for i in range(len(signal)):
        g, s = group[i], side[i]
        if s < 0:
            continue
        if index[i] != open_index[g]:
            _close_train(totals, open_train, g)
            open_index[g] = index[i]
        ys, xs = open_train[g, 2 * s], open_train[g, 2 * s + 1]
        frames = open_train[g, 2 * sides + s]
        for p in range(len(xs)):
            x, y = np.float64(signal[i, p]), i0[i, p * i0_step]
            used = (x == x) & (y == y)
            xs[p] += x if used else 0.0
            ys[p] += y if used else 0.0
            frames[p] += 1.0 if used else 0.0


_TOTALS = ("sums", "count", "trains", "scatter")


class ScanSums(tm.Reducer):
    """The sums and the scatter of a scan at each delay, and the frames that it leaves out.

    Parameters
    ----------
    sides
        The names of the sides. ``"dark"`` comes last.
    pattern
        A `tm.Pattern` of places in `sides`, a field that is 1 for pumped frames, or None.
    i0, allowed
        The fields with I0, and with 1 for the frames that are not vetoed. Either may be None.
    """

    pixelwise = True
    by_train = True

    def __init__(
        self,
        field: Name,
        by: object,
        sides: Sequence[str],
        pattern: tm.Pattern | Name | None,
        i0: Name | None,
        allowed: Name | None,
    ) -> None:
        super().__init__(field, by)
        self.sides = tuple(sides)
        self.pattern = pattern
        self.i0 = i0
        self.allowed = allowed

    @property
    def needs(self) -> tuple[Name, ...]:  # type: ignore[override]
        given = (self.pattern, self.i0, self.allowed)
        return tuple(name for name in given if isinstance(name, str | tuple))

    @property
    def _labels_beside(self) -> Mapping[str, object]:  # type: ignore[override]
        return {"(side)": self.pattern} if isinstance(self.pattern, tm.Pattern) else {}

    def bind(self, field: tm.Field, beside: Mapping[Name, tm.Field]) -> tm.Reducer:
        for name, other in {self.field: field, **beside}.items():
            fits_signal = name in (self.field, self.i0) and other.shape == field.shape
            if other.dtype.kind not in "biuf":
                raise TypeError(f"A scan needs real numbers, but {name!r} holds {other.dtype}.")
            if other.size != 1 and not fits_signal:
                raise ValueError(
                    f"A scan needs one value of {name!r} for each frame or train, not the shape "
                    f"{other.shape}. Pick one with roi()."
                )
        return self

    def state(self, field: tm.Field) -> dict[str, tm.Slot]:
        return self._slots(field.shape)

    def _slots(self, shape: tuple[int, ...]) -> dict[str, tm.Slot]:
        sides = len(self.sides)
        entries = len(scatter_places(len(terms_of(self.sides))))
        return {
            "sums": tm.Slot((2 * sides, *shape)),
            "count": tm.Slot((sides, *shape), np.int64),
            "trains": tm.Slot((sides, *shape), np.int64),
            "scatter": tm.Slot((entries, *shape)),
            "open_train": tm.Slot((3 * sides, *shape)),
            "open_index": tm.Slot((), np.int64, fill=-1),
            "frames": tm.Slot((), np.int64),
            "left_out": tm.Slot((len(REASONS),), np.int64),
        }

    def update(self, state: Arrays, batch: tm.Batch) -> Arrays | None:
        self._add(state, *self._frames(batch), batch.group, batch.index)
        return None

    def _frames(self, batch: tm.Batch) -> tuple[Array, Array, Array]:
        """Each frame's signal, I0 and side."""
        rows = len(batch.values)

        def beside(name: Name) -> Array:
            return as_table(np.ma.filled(batch.beside[name].astype(float), np.nan))

        label = np.zeros(rows)
        if isinstance(self.pattern, tm.Pattern):
            label = beside("(side)")[:, 0]
        elif self.pattern is not None:
            label = 1 - beside(self.pattern)[:, 0]
        side = np.where(np.isnan(label), UNLABELLED, label).astype(np.int64)

        # A dark frame has no pulse, and so neither a veto nor an I0.
        is_dark = side == (self.sides.index("dark") if "dark" in self.sides else len(self.sides))
        if self.allowed is not None:
            side[(side >= 0) & ~is_dark & (beside(self.allowed)[:, 0] != 1)] = VETOED
        i0 = np.ones((rows, 1)) if self.i0 is None else beside(self.i0)
        i0[is_dark] = 1
        if i0.shape[1] == 1:
            side[(side >= 0) & np.isnan(i0[:, 0])] = NO_I0

        signal = batch.values
        if signal.dtype != np.float32:
            signal = np.ma.filled(batch.masked().astype(float), np.nan)
        return np.ascontiguousarray(as_table(signal)), np.ascontiguousarray(i0), side

    @staticmethod
    def _add(
        state: Arrays, signal: Array, i0: Array, side: Array, group: Array, index: Array
    ) -> None:
        np.add.at(state["frames"], group, 1)
        np.add.at(state["left_out"], (group[side < 0], ~side[side < 0]), 1)
        totals, open_train = _for_loops(state)
        _add_frames(totals, open_train, state["open_index"], signal, i0, side, group, index)

    def merge(self, state: Arrays, other: Arrays) -> None:
        # No train is in both, so the one that is open here can stay open.
        other = _closed(other)
        for name in ("sums", "count", "trains", "frames", "left_out"):
            state[name] += other[name]
        scatters = state["scatter"].swapaxes(0, 1), other["scatter"].swapaxes(0, 1)
        scatters[0][...] = pooled_scatter(*scatters, len(terms_of(self.sides)))

    def finish(self, state: Arrays, groups: int) -> Arrays:
        state = _closed(state)
        outputs = {}
        for at, side in enumerate(self.sides):
            outputs[f"{side}_count"] = state["count"][:, at]
            outputs[f"{side}_trains"] = state["trains"][:, at]
            outputs[f"{side}_denominator"] = state["sums"][:, 2 * at]
            outputs[f"{side}_numerator"] = state["sums"][:, 2 * at + 1]
        for at in range(state["scatter"].shape[1]):
            outputs[f"scatter_{at}"] = state["scatter"][:, at]

        # Every output ends in the pixels' axes, so that regions can be put together.
        used = state["count"].sum(axis=1)
        over_pixels = (..., *(None,) * (used.ndim - 1))
        left_out = state["left_out"][over_pixels] + np.zeros_like(used)[:, None]
        left_out[:, ~NO_SIGNAL] += state["frames"][over_pixels] - left_out.sum(axis=1) - used
        return outputs | {"left_out": left_out}


def _for_loops(state: Arrays) -> tuple[tuple[Array, Array, Array, Array], Array]:
    """The totals and the open trains, as views of (group, entry, pixel)."""
    sums, count, trains, scatter, open_train = (
        state[name].reshape(*state[name].shape[:2], math.prod(state[name].shape[2:]))
        for name in (*_TOTALS, "open_train")
    )
    return (sums, count, trains, scatter), open_train


def _closed(state: Arrays) -> Arrays:
    """A copy of a state, with its open trains in the totals."""
    own = {name: np.array(array, order="C") for name, array in state.items()}
    totals, open_train = _for_loops(own)
    for group in range(len(open_train)):
        _close_train(totals, open_train, group)
    return own
