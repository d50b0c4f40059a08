"""``trainmap reduce`` and ``trainmap run``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import trainmap as tm

from ..kernels.analyses.analysis import Analysis
from . import geometry, overview
from .delivery import deliver
from .display import Answer
from .errors import UsageError
from .inputs import Input
from .invocation import Invocation
from .jobs import CommandWork, execute
from .script import Script
from .selection import end_to_end, open_source

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The reducers that take no arguments of their own, by their flags.
_PLAIN: dict[str, type[tm.Reducer]] = {
    "sum": tm.Sum,
    "mean": tm.MeanStd,
    "median": tm.Median,
    "min": tm.Min,
    "max": tm.Max,
    "count": tm.Count,
    "collect": tm.Collect,
}
_UNWEIGHTED = {"min", "max", "top", "collect", "median", "quantile"}


def reduce(call: Invocation) -> Answer | None:
    _reducers(call)  # Wrong flags are refused before any file is opened.
    return execute(call, reduce_job)


def reduce_job(call: Invocation, inputs: Sequence[Input]) -> CommandWork:
    sources = [open_source(found) for found in inputs]
    layout = geometry.load(call.geometry, sources[0])

    def answer(result: tm.Result) -> Answer:
        return deliver(call, result, lambda figure: overview.draw(figure, result, layout))

    return CommandWork(Analysis(_reducers(call), end_to_end(inputs, sources)), answer)


def run(call: Invocation) -> Answer | None:
    script = Script.load(call.script, travels=call.backend == "mpi" or bool(call.scheduler))
    return execute(call, functools.partial(_script_job, script))


def _script_job(script: Script, call: Invocation, inputs: Sequence[Input]) -> CommandWork:
    given = [open_source(found) for found in inputs]
    layout = geometry.load(call.geometry, given[0])
    # The script's steps get each run on its own, so that they see the same data as with one run.
    source = end_to_end(inputs, [script.steps(each) for each in given])
    reducers = script.reducers_for(given[0], source, call.options)

    def answer(result: tm.Result) -> Answer:
        def draw(figure: Figure) -> None:
            if script.plot is None:
                overview.draw(figure, result, layout)
            else:
                script.plot(result, figure)

        return deliver(call, result, draw)

    return CommandWork(Analysis(reducers or {}, source), answer)


def _grouping(flag: str, value: Any, pulse_ids: list[int] | None) -> object:
    """What one of the ``--by`` flags stands for. Each flag's value has a type of its own."""
    if flag == "--by-bins":
        name, (low, high, count) = value
        return tm.Bins(name, np.linspace(low, high, count + 1))
    if flag == "--by-steps":
        return tm.Steps(value)
    if flag == "--by-pattern":
        return tm.Pattern(value, pulse_ids=pulse_ids)
    return value


def _reducers(call: Invocation) -> dict[str, tm.Reducer]:
    for flag, needs in (("per_pixel", "histogram"), ("top_key", "top")):
        if getattr(call, flag) and getattr(call, needs) is None:
            raise UsageError(f"--{flag.replace('_', '-')} goes with --{needs}.")
    chosen: dict[str, Callable[..., tm.Reducer]]
    chosen = {flag: kind for flag, kind in _PLAIN.items() if getattr(call, flag)}
    if call.quantile is not None:
        chosen["quantile"] = functools.partial(tm.Quantile, q=call.quantile)
    if call.histogram is not None:
        low, high, count = call.histogram
        chosen["histogram"] = functools.partial(
            tm.Histogram, bins=count, range=(low, high), per_pixel=call.per_pixel
        )
    if call.top is not None:
        chosen["top"] = functools.partial(tm.TopK, k=call.top, key=call.top_key)
    if call.ratio is not None:
        chosen["ratio"] = functools.partial(tm.Ratio, denominator=call.ratio)
    if call.covariance is not None:
        chosen["covariance"] = functools.partial(tm.Covariance, other=call.covariance or None)
    if not chosen and call.write is None:
        raise UsageError("Choose a reducer, such as --sum or --mean. See 'trainmap reduce --help'.")
    unweighted = _UNWEIGHTED & set(chosen)
    if call.weights is not None and unweighted:
        raise UsageError(f"--weights does not apply to --{min(unweighted)}.")
    if call.pulse_ids is not None and "--by-pattern" not in dict(call.by or ()):
        raise UsageError("--pulse-ids goes with --by-pattern. To choose frames, use --pulses.")
    by = [_grouping(flag, value, call.pulse_ids) for flag, value in call.by or ()]
    shared = {"by": by or None, "where": call.where}
    if call.weights is not None:
        shared["weights"] = call.weights
    reducers = {flag: make(call.field, **shared) for flag, make in chosen.items()}
    if call.write is not None:
        reducers["write"] = tm.Write(call.write, call.field, where=call.where, overwrite=call.force)
    return reducers
