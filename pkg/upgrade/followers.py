"""The progress in a follower's checkpoint of 452db06, which noted no lineage and no arguments."""

from __future__ import annotations

from ..following.lineage import Lineage, keywords_of
from ..following.progress import Progress
from ..functors.columns.ancestry import ancestry
from ..functors.functor import Functor


class EarlierProgress(Progress):
    """It gains what it lacks with the first update."""

    def change_in_making(self, source: Functor, lineage: Lineage, arguments: str) -> str | None:
        if self.lineage:
            return super().change_in_making(source, lineage, arguments)
        # That release got batches and windows wrong.
        if any("groups" in keywords_of(step) for step in ancestry(source)):
            return "other trains in their batches or windows"
        return None
