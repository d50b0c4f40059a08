"""``trainmap reduce`` and ``trainmap run``."""

from __future__ import annotations

from typing import Any

import numpy as np

import trainmap as tm

from . import geometry, overview
from .delivery import deliver
from .display import Answer
from .errors import UsageError
from .inputs import Input, open_source
from .invocation import Invocation
from .script import Script


def reduce(call: Invocation) -> Answer | None:
    reducers = _reducers(call)
    source = open_source(Input(call, call.paths))
    layout = geometry.load(call.geometry, source)
    result = tm.reduce(reducers, source, **call.options)
    if not call.leads:
        return None
    return deliver(call, result, lambda figure: overview.draw(figure, result, layout))


def run(call: Invocation) -> Answer | None:
    script = Script.load(call.script, travels=call.backend == "mpi" or bool(call.scheduler))
    given = open_source(Input(call, call.paths))
    layout = geometry.load(call.geometry, given)
    source = script.steps(given)
    reducers = script.reducers_for(given, source, call.options)
    result = tm.reduce(reducers or {}, source, **call.options)
    if not call.leads:
        return None

    def draw(figure: Any) -> None:
        if script.plot is None:
            overview.draw(figure, result, layout)
        else:
            script.plot(result, figure)

    return deliver(call, result, draw)


def _grouping(flag: str, value: Any) -> Any:
    if flag == "--by-bins":
        name, (low, high, count) = value
        return tm.Bins(name, np.linspace(low, high, count + 1))
    kinds: dict[str, Any] = {"--by": str, "--by-steps": tm.Steps, "--by-pattern": tm.Pattern}
    return kinds[flag](value)


def _reducers(call: Invocation) -> dict[str, tm.Reducer]:
    for flag, needs in (("per_pixel", "histogram"), ("top_key", "top")):
        if getattr(call, flag) and getattr(call, needs) is None:
            raise UsageError(f"--{flag.replace('_', '-')} goes with --{needs}.")
    kinds: dict[str, Any] = {"sum": tm.Sum, "mean": tm.MeanStd, "median": tm.Median}
    kinds |= {"min": tm.Min, "max": tm.Max, "count": tm.Count, "collect": tm.Collect}
    chosen: dict[str, Any] = {key: (kind, {}) for key, kind in kinds.items() if getattr(call, key)}
    if call.quantile is not None:
        chosen["quantile"] = tm.Quantile, {"q": call.quantile}
    if call.histogram is not None:
        low, high, count = call.histogram
        own = {"bins": count, "range": (low, high), "per_pixel": call.per_pixel}
        chosen["histogram"] = tm.Histogram, own
    if call.top is not None:
        chosen["top"] = tm.TopK, {"k": call.top, "key": call.top_key}
    if call.ratio is not None:
        chosen["ratio"] = tm.Ratio, {"denominator": call.ratio}
    if call.covariance is not None:
        chosen["covariance"] = tm.Covariance, {"other": call.covariance or None}
    if not chosen and call.write is None:
        raise UsageError("Choose a reducer, such as --sum or --mean. See 'trainmap reduce --help'.")
    unweighted = {"min", "max", "top", "collect", "median", "quantile"} & set(chosen)
    if call.weights is not None and unweighted:
        raise UsageError(f"--weights does not apply to --{min(unweighted)}.")
    shared = {"by": [_grouping(*each) for each in call.by or ()] or None, "where": call.where}
    shared |= {} if call.weights is None else {"weights": call.weights}
    reducers = {key: kind(call.field, **shared, **own) for key, (kind, own) in chosen.items()}
    if call.write is not None:
        reducers["write"] = tm.Write(call.write, call.field, where=call.where, overwrite=call.force)
    return reducers
