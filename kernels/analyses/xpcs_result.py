"""From the sums of `xpcs` to its dataset, and the rule by which such datasets combine."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

import trainmap as tm

from ..pixels import Array
from .analysis import AnalysisRule, Arrays, Attributes, attributes, pooled_mean

MATRICES = ("correlation", "two_time")
_NONE = -1


class Jumps(tm.Reducer):
    """The squared differences between trains that follow each other, and how many such pairs.

    A train is the background of the next, so its noise enters both, with opposite signs. Where the
    pattern has a static part, much of the scatter between trains therefore cancels in their mean.
    """

    ordered = True

    def state(self, field: tm.Field) -> dict[str, tm.Slot]:
        row, index = tm.Slot(field.shape, fill=np.nan), tm.Slot((), np.int64, fill=_NONE)
        ends = {"first": row, "first_index": index, "last": row, "last_index": index}
        return {"jumps": tm.Slot(field.shape), "pairs": tm.Slot(field.shape, np.int64), **ends}

    def update(self, state: Arrays, batch: tm.Batch) -> None:
        for group, index, row in zip(batch.group, batch.index, batch.values, strict=True):
            self._append(state, group, (index, row), (index, row))

    def merge(self, state: Arrays, other: Arrays) -> None:
        for group in np.flatnonzero(other["first_index"] != _NONE).tolist():
            first = other["first_index"][group], other["first"][group]
            self._append(state, group, first, (other["last_index"][group], other["last"][group]))
        state["jumps"] += other["jumps"]
        state["pairs"] += other["pairs"]

    @staticmethod
    def _append(
        state: Arrays, group: int, first: tuple[int, Array], last: tuple[int, Array]
    ) -> None:
        """Go on with further trains, of which these are the positions and rows at either end."""
        if state["first_index"][group] == _NONE:
            state["first_index"][group], state["first"][group] = first
        elif state["last_index"][group] + 1 == first[0]:
            jump = (first[1] - state["last"][group]) ** 2
            state["jumps"][group] += np.nan_to_num(jump)
            state["pairs"][group] += ~np.isnan(jump)
        state["last_index"][group], state["last"][group] = last

    def finish(self, state: Arrays, groups: int) -> Arrays:
        return {"jumps": state["jumps"], "pairs": state["pairs"]}


def _error_of_g2(sums: Arrays) -> Array:
    """The standard error of a mean over trains, each of which is correlated with its neighbours."""
    variance, trains, pairs = sums["g2_std"] ** 2, sums["trains"], sums["g2_pairs"]
    # Each pair adds twice its covariance, which is the variance less half its squared jump.
    of_sum = (trains + 2 * pairs) * variance - sums["g2_jumps"]
    # Even if all else cancels, each unbroken series keeps the noise of its two ends.
    return np.asarray(np.sqrt(np.maximum(of_sum, (trains - pairs) * variance)) / trains)


@dataclasses.dataclass(frozen=True)
class CorrelationMaker:
    """Finishes the reduction of `xpcs`.

    Attributes
    ----------
    coords
        Those of the rings, the frames and the lags, as xarray takes them.
    parameters
        What must be the same in results that combine, in words.
    """

    coords: Mapping[str, object]
    parameters: str

    def __call__(self, result: tm.Result) -> tm.Result:
        import xarray

        g2 = result["g2"]
        groups = g2["mean"].dims[:-2]
        by_pair, by_lag = (*groups, "ring", "frame_a", "frame_b"), (*groups, "ring", "lag")
        variables = {}
        with np.errstate(invalid="ignore", divide="ignore"):
            for name in MATRICES:
                variables[name] = by_pair, result[name]["sum"].values / result[name]["count"].values
            sums = {"trains": g2["count"].values, "g2_std": g2["std"].values}
            for name, blank in (("jumps", 0.0), ("pairs", 0)):
                sums[f"g2_{name}"] = np.full(g2["count"].shape, blank)
                if "jumps" in result:
                    sums[f"g2_{name}"] = result["jumps"][name].values
            for name, array in {
                "g2": g2["mean"].values,
                "g2_error": _error_of_g2(sums),
                **sums,
            }.items():
                variables[name] = by_lag, array
        for name in MATRICES:
            variables[f"{name}_trains"] = by_pair, result[name]["count"].values
        coords = {**{str(dim): g2[dim] for dim in groups}, **self.coords}
        attrs = attributes(g2, "xpcs", self.parameters, groups)
        return tm.Result({"xpcs": xarray.Dataset(variables, coords, attrs)}, result.report)


def _combine(first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
    both = {}
    for name in MATRICES:
        trains = f"{name}_trains"
        both[name] = pooled_mean(first, second, name, trains)
        both[trains] = first[trains] + second[trains]
    g2 = tm.MeanStd.combine_outputs(_as_mean_std(first), _as_mean_std(second), {"ddof": 1})
    both |= {"g2": g2["mean"], "g2_std": g2["std"], "trains": g2["count"]}
    both |= {name: first[name] + second[name] for name in ("g2_jumps", "g2_pairs")}
    return both | {"g2_error": _error_of_g2(both)}


def _as_mean_std(side: Arrays) -> Arrays:
    return {"mean": side["g2"], "std": side["g2_std"], "count": side["trains"]}


_VARIABLES = (
    *MATRICES,
    *("g2", "g2_error", "trains", "g2_std", "g2_jumps", "g2_pairs"),
    *(f"{name}_trains" for name in MATRICES),
)
RULE = AnalysisRule(_combine, _VARIABLES, united=("frame_a", "frame_b", "lag"))
