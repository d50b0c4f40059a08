"""``trainmap run``."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..flags import flag
from ..reduction import CommandWork, ReducingCommand
from ..shared_flags import Joining, Placing

if TYPE_CHECKING:
    from ..inputs import Input
    from ..invocation import Invocation


@dataclasses.dataclass(frozen=True)
class RunCommand(Placing, Joining, ReducingCommand):
    """Run your own kernel and reducers."""

    heading = "analysis"
    always_saves = False
    examples = (
        "analysis.py r0042 -o result.h5",
        "analysis.py r0042 --backend mpi --checkpoint r42.ckpt",
    )

    script: str = flag(
        "SCRIPT",
        "a Python file with any of prepare(source), kernel(index, train_id, data), reducers and "
        "plot(result, figure)",
        role="input",
        names=[],
    )

    def script_path(self) -> str:
        return self.script

    def work(self, call: Invocation, inputs: Sequence[Input]) -> CommandWork:
        from ...kernels.analyses.analysis import Analysis
        from .. import delivery, geometry, selection
        from ..script import Script

        script = Script.load(self.script, travels=self.backend == "mpi" or bool(self.scheduler))
        given = selection.joined_frames(self, inputs)
        drawing = geometry.drawing(self.geometry, given[0])
        # The script's steps get each run on its own, so that they see the same as with one run.
        source = selection.end_to_end(inputs, [script.steps(each) for each in given])
        reducers = script.reducers_for(given[0], source, call.options)
        return CommandWork(
            Analysis(reducers or {}, source),
            lambda result: delivery.deliver(self, call, result, script.plot or drawing),
        )
