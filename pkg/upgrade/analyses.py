"""Checkpoints that an earlier release began with another form of a whole analysis."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np

from ..api import ReduceOptions, reduce
from ..checkpoint.file import CheckpointError
from ..kernels.analyses.analysis import Analysis
from ..kernels.analyses.profile import PooledProfile
from ..reducers.sums import Sum
from ..results.result import Result


def resumed(analysis: Analysis, options: ReduceOptions, refusal: CheckpointError) -> Result:
    """Go on from a checkpoint that today's form of the analysis has refused, or refuse it too."""
    earlier = as_begun(analysis)
    if earlier is not None:
        with contextlib.suppress(CheckpointError):
            result = reduce(earlier.reducers, earlier.source, **options)
            return result if result is None else earlier.finish(result)
    raise refusal


def as_begun(analysis: Analysis) -> Analysis | None:
    """The analysis as earlier releases ran it, if that was another way."""
    if analysis.by_frames is not None:  # They had no events.
        return analysis.by_frames()
    others = dict(analysis.reducers)
    ratio = others.pop("profile", None)
    if not isinstance(ratio, PooledProfile) or ratio.field != "signal":
        return None
    # They pooled a profile from two sums, and kept nothing for its error, which is then NaN.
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
