"""What the commands that make one reduction share: they run it once, or follow a run with it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import trainmap as tm

from . import values
from .errors import UsageError
from .flags import flag, spelt, switch
from .shared_flags import Correcting, Running, Saving

if TYPE_CHECKING:
    from ..kernels.analyses.analysis import Analysis
    from .display import Answer
    from .inputs import Input
    from .invocation import Invocation

_NOT_WITH_FOLLOW = {
    "--aux": "The slow sources must be in the run that is followed.",
    "--write": "Write the rows once the run has ended.",
    "--cxi": "Write the hits once the run has ended.",
}


class CommandWork(NamedTuple):
    """An analysis that has not run yet, and what saves, draws and summarises its result."""

    analysis: Analysis
    deliver: Callable[[tm.Result], Answer]


@dataclasses.dataclass(frozen=True)
class ReducingCommand(Correcting, Running, Saving):
    def work(self, call: Invocation, inputs: Sequence[Input]) -> CommandWork:
        raise NotImplementedError

    def second_pass(
        self, call: Invocation, inputs: Sequence[Input], result: tm.Result | None
    ) -> None:
        """Work that needs the whole result. Every MPI rank comes here, all but 0 with None."""

    def run(self, call: Invocation) -> Answer | None:
        from .inputs import inputs_of

        inputs = inputs_of(self, call)
        work = self.work(call, inputs)
        result = work.analysis.run(**call.options)
        self.second_pass(call, inputs, result)
        return work.deliver(result) if call.leads else None


@dataclasses.dataclass(frozen=True)
class Following(ReducingCommand):
    heading = "a run that is being written"

    follow: bool = switch("watch the folder, and replace the outputs as files arrive")
    idle: float | None = flag(
        "SECONDS", "end after this long without news (default: at Ctrl-C)", values.seconds
    )
    every: float | None = flag("SECONDS", "between two results (default: 1)", values.seconds)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.follow:
            for name, seconds in (("--idle", self.idle), ("--every", self.every)):
                if seconds is not None:
                    raise UsageError(f"{name} goes with --follow.")
            return
        if len(self.paths) > 1:
            raise UsageError("--follow takes one folder, or a quoted pattern such as 'data_*.h5'.")
        for name, _ in self.files("input") + self.files("output"):
            if name in _NOT_WITH_FOLLOW:
                raise UsageError(f"{name} does not go with --follow. {_NOT_WITH_FOLLOW[name]}")

    def settings(self) -> dict[str, object]:
        """The flags that bear on the result's numbers, by which a checkpoint knows its job."""
        no_matter = {"idle", "every", "paths", "output", "plot", "force"}
        no_matter |= {field.name for field in dataclasses.fields(Running)}
        found: dict[str, object] = {"--command": self.name}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name not in no_matter and value is not None and value is not False:
                found[spelt(field.name)] = value
        return found
