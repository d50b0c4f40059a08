"""The error of g2, and how the datasets of `xpcs` are pooled."""

from __future__ import annotations

import numpy as np

from ...functors.runtime.arrays import Array
from ...reducers.base import Arrays, Attributes
from ...reducers.combining import ExpectedOutputs, Rule
from ...reducers.moments import MeanStd
from .images import pooled_mean

MATRICES = ("correlation", "two_time")


def error_of_g2(sums: Arrays) -> Array:
    """The standard error of a mean over trains, each of which is correlated with its neighbours."""
    variance, trains, pairs = sums["g2_std"] ** 2, sums["trains"], sums["g2_pairs"]
    # Each pair adds twice its covariance, which is the variance less half its squared jump.
    of_sum = (trains + 2 * pairs) * variance - sums["g2_jumps"]
    # Even if all else cancels, each unbroken series keeps the noise of its two ends.
    return np.asarray(np.sqrt(np.maximum(of_sum, (trains - pairs) * variance)) / trains)


def _combine(first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
    both = {}
    for name in MATRICES:
        trains = f"{name}_trains"
        both[name] = pooled_mean(first, second, name, trains)
        both[trains] = first[trains] + second[trains]
    g2 = MeanStd.combine_outputs(_as_mean_std(first), _as_mean_std(second), {"ddof": 1})
    both |= {"g2": g2["mean"], "g2_std": g2["std"], "trains": g2["count"]}
    both |= {name: first[name] + second[name] for name in ("g2_jumps", "g2_pairs")}
    return both | {"g2_error": error_of_g2(both)}


def _as_mean_std(side: Arrays) -> Arrays:
    return {"mean": side["g2"], "std": side["g2_std"], "count": side["trains"]}


_VARIABLES = (
    *MATRICES,
    *("g2", "g2_error", "trains", "g2_std", "g2_jumps", "g2_pairs"),
    *(f"{name}_trains" for name in MATRICES),
)
RULE = Rule(_combine, ExpectedOutputs(_VARIABLES, united=("frame_a", "frame_b", "lag")))
