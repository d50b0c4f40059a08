"""What earlier releases recorded of the reducers."""

from __future__ import annotations

from ...reducers import (
    base,
    collect,
    covariance,
    extremes,
    groups,
    histogram,
    moments,
    quantiles,
    ratio,
    sums,
    top,
)
from ..declared import declare

declare(base.Slot, "Slot", "dtype fill kept shape")
declare(base.Reducer, "Reducer", "by field weights where")
declare(collect.Collect, "Collect")
declare(covariance.Covariance, "Covariance", "_second ddof other")
declare(extremes.Min, "Min")
declare(extremes.Max, "Max")
declare(groups.Bins, "Bins", "edges field", revision=lambda bins: bins.revision)
declare(groups.Steps, "Steps", "field min_trains tolerance")
declare(groups.Pattern, "Pattern", "name sequence", options={"pulse_ids": None})
declare(histogram.Histogram, "Histogram", "bins per_pixel range")
declare(moments.MeanStd, "MeanStd", "ddof")
declare(quantiles.Median, "Median")
declare(quantiles.Quantile, "Quantile", "q")
declare(ratio.Ratio, "Ratio", "_below denominator")
declare(sums.Sum, "Sum")
declare(sums.Count, "Count")
declare(top.TopK, "TopK", "_key_units k key")
