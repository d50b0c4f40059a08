"""From the sums of `xpcs` to its dataset, and the rule by which such datasets combine."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

import trainmap as tm

from .analysis import AnalysisRule, Arrays, Attributes, attributes, pooled_mean

MATRICES = ("correlation", "two_time")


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
            variables["g2"] = by_lag, g2["mean"].values
            variables["g2_error"] = by_lag, g2["std"].values / np.sqrt(g2["count"].values)
        variables["trains"] = by_lag, g2["count"].values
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
    error = g2["std"] / np.sqrt(g2["count"])
    return both | {"g2": g2["mean"], "g2_error": error, "trains": g2["count"]}


def _as_mean_std(side: Arrays) -> Arrays:
    count = side["trains"]
    return {"mean": side["g2"], "std": side["g2_error"] * np.sqrt(count), "count": count}


_VARIABLES = (*MATRICES, "g2", "g2_error", "trains", *(f"{name}_trains" for name in MATRICES))
RULE = AnalysisRule(_combine, _VARIABLES, united=("frame_a", "frame_b", "lag"))
