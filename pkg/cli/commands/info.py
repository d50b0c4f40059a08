"""``trainmap info``."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from ..flags import switch
from ..shared_flags import Choosing, InputPaths

if TYPE_CHECKING:
    from ..display import Answer
    from ..invocation import Invocation


@dataclasses.dataclass(frozen=True)
class Info(InputPaths):
    """List sources, trains, gaps and storage, and where the fast reader applies."""

    heading = "output"
    examples = ("r0042", "'scan_*.h5' --dataset entry/data --json")

    all: bool = switch("list every key of a run, not only the largest of each source")

    def run(self, call: Invocation) -> Answer:
        from ..contents import describe
        from ..inputs import Input

        everything = Choosing(
            paths=self.paths,
            dataset=self.dataset,
            id_dataset=self.id_dataset,
            rows_per_train=self.rows_per_train,
        )
        return describe(Input(everything, call, self.paths), self.all)
