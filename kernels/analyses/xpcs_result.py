"""From the sums of `xpcs` to its dataset."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

import trainmap as tm

from ...results.analyses.xpcs import MATRICES, error_of_g2
from ..pixels import Array
from .analysis import Arrays, attributes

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
                "g2_error": error_of_g2(sums),
                **sums,
            }.items():
                variables[name] = by_lag, array
        for name in MATRICES:
            variables[f"{name}_trains"] = by_pair, result[name]["count"].values
        coords = {**{str(dim): g2[dim] for dim in groups}, **self.coords}
        attrs = attributes(g2, "xpcs", self.parameters, groups)
        return tm.Result({"xpcs": xarray.Dataset(variables, coords, attrs)}, result.report)
