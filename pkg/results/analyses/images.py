"""How the images that the analyses save beside their results are pooled."""

from __future__ import annotations

import numpy as np

from ...functors.runtime.arrays import Array
from ...reducers.base import Arrays, Attributes
from ...reducers.combining import ExpectedOutputs, Rule
from ...reducers.moments import MeanStd


def pooled_mean(first: Arrays, second: Arrays, mean: str, count: str) -> Array:
    """The mean over both sides, each of which has these two arrays."""
    old, new = (
        {"mean": side[mean], "std": np.zeros(()), "count": side[count]} for side in (first, second)
    )
    return MeanStd.combine_outputs(old, new, {"ddof": 0})["mean"]


def _pool_means(first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
    mean = pooled_mean(first, second, "mean", "count")
    return {"mean": mean.astype(np.float32), "count": first["count"] + second["count"]}


def _add_counts(first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
    return {"count": first["count"] + second["count"]}


MEAN_RULE = Rule(_pool_means, ExpectedOutputs(("mean", "count")))
POWDER_RULE = Rule(_add_counts, ExpectedOutputs(("count",)))
