"""How far a follower has got. Its checkpoint holds this and the totals."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..functors.functor import Functor
from ..functors.runtime.arrays import Array
from ..functors.runtime.public import upgrade
from ..results.report import Report
from .folder import Stamp
from .lineage import Lineage, counted_files
from .locality import Imprint


@dataclasses.dataclass
class Progress:
    """All that is known of the data in the totals. The names are part of a file format.

    Attributes
    ----------
    mark, stamps
        How far the recording is reduced, and the files up to there as they were.
    ids, present
        The trains in the totals, and which of them may have data.
    files
        The files that were read.
    shapes
        For each reducer, what its states are like.
    checked, imprints
        How many trains there were when the source of the whole run was last made, and its leaves.
    lineage, counted_files
        Of that source too: a digest of what its trains are made of, and the files that they count.
    arguments
        A digest of the arguments of the steps.
    local
        Whether the source of the new trains alone will do.
    """

    mark: int = 0
    stamps: dict[str, Stamp] = dataclasses.field(default_factory=dict)
    ids: Array = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))
    present: Array = dataclasses.field(default_factory=lambda: np.empty(0, bool))
    files: set[str] = dataclasses.field(default_factory=set)
    shapes: dict[str, str] = dataclasses.field(default_factory=dict)
    checked: int = 0
    imprints: list[Imprint] = dataclasses.field(default_factory=list)
    lineage: str = ""
    counted_files: list[list[str]] = dataclasses.field(default_factory=list)
    arguments: str = ""
    local: bool = False
    report: Report = dataclasses.field(default_factory=lambda: Report(trains=0, processed=0))

    def change_in_making(self, source: Functor, lineage: Lineage, arguments: str) -> str | None:
        """How the source makes the trains that were `checked` in another way now, if it does."""
        if arguments != self.arguments:
            return "other steps, or other arguments for them"
        checked = source._present.nonzero()[0][: self.present[: self.checked].sum()]
        if lineage.digest(checked) != self.lineage:
            return "made them of other trains"
        for before, now in zip(self.counted_files, counted_files(source), strict=False):
            if now[: len(before)] != before:
                return "other files for them"
        return None

    def to_plain(self) -> dict[str, Any]:
        imprints = [tuple(each) for each in self.imprints]
        return vars(self) | {"imprints": imprints, "report": dataclasses.asdict(self.report)}

    @staticmethod
    def from_plain(plain: Mapping[str, Any]) -> Progress:
        kind: type[Progress] = Progress
        if "lineage" not in plain:
            kind = upgrade("followers").EarlierProgress
        imprints = [Imprint(*each) for each in plain["imprints"]]
        return kind(**{**plain, "imprints": imprints, "report": Report(**plain["report"])})
