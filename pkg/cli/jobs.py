"""The shape of every command that reduces: one analysis, and what is done with its result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import trainmap as tm

from ..kernels.analyses.analysis import Analysis
from .display import Answer
from .inputs import Input, inputs_of
from .invocation import Invocation


@dataclasses.dataclass(frozen=True)
class CommandWork:
    """A command's work, of which none has been done yet.

    Attributes
    ----------
    deliver
        Saves, draws and summarises the analysis's result.
    second_pass
        Further work that needs the whole result. Every MPI rank calls it, and all but rank 0 with
        None.
    """

    analysis: Analysis
    deliver: Callable[[tm.Result], Answer]
    second_pass: Callable[[tm.Result | None], None] = lambda result: None


JobMaker = Callable[[Invocation, Sequence[Input]], CommandWork]


def execute(call: Invocation, make_job: JobMaker) -> Answer | None:
    """Do a command's work on the runs that it names."""
    if call.follow:
        from .follow import follow

        return follow(call, make_job)
    job = make_job(call, inputs_of(call))
    result = job.analysis.run(**call.options)
    job.second_pass(result)
    return job.deliver(result) if call.leads else None
