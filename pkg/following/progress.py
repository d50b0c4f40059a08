"""How far a follower has got. Its checkpoint holds this and the totals."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..functors.runtime.arrays import Array
from ..results.report import Report
from .folder import Stamp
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

    def to_plain(self) -> dict[str, Any]:
        imprints = [tuple(each) for each in self.imprints]
        return vars(self) | {"imprints": imprints, "report": dataclasses.asdict(self.report)}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Progress:
        imprints = [Imprint(*each) for each in plain["imprints"]]
        return cls(**{**plain, "imprints": imprints, "report": Report(**plain["report"])})
