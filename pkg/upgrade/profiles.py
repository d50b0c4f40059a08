"""Checkpoints of `kernels.integrate` that hold two sums, and nothing for the error."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from ..reducers.sums import Sum
from ..results.result import Result

if TYPE_CHECKING:
    from ..kernels.analyses.analysis import Analysis


def as_begun(analysis: Analysis) -> Analysis:
    """The analysis with the reducers of such a checkpoint. Its error is NaN."""
    others = dict(analysis.reducers)
    ratio = others.pop("profile")
    sums = {name: Sum(name, ratio.by, where=ratio.where) for name in ("signal", "norm")}
    return dataclasses.replace(
        analysis, reducers=sums | others, finish=lambda result: analysis.finish(_as_ratio(result))
    )


def _as_ratio(result: Result) -> Result:
    others = dict(result)
    summed, norm = others.pop("signal"), others.pop("norm")["sum"]
    signal = summed["sum"]
    unknown = signal.dims, np.full(signal.shape, np.nan)
    ratio = summed[["count"]].assign(
        numerator=signal,
        denominator=norm,
        ratio=signal / norm.where(norm > 0),
        trains=summed["count"] * 0,
    )
    ratio = ratio.assign(dict.fromkeys(["error", "slope", "squares", "residual"], unknown))
    return Result({"profile": ratio} | others, result.report)
