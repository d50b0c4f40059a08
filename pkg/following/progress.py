"""How far a follower has got, and the file in which it keeps that."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..checkpoint.file import CheckpointFile
from ..functors.files.commit import PathLike
from ..functors.runtime.arrays import Array
from ..results.report import Report
from .folder import Stamp
from .locality import Imprint

_KIND = "follower"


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


class FollowerCheckpoint:
    """Keeps a `Progress` and the totals. `job` names all that the result depends on."""

    def __init__(self, path: PathLike, every: float | None, job: Mapping[str, object]) -> None:
        self.file = CheckpointFile(path, every, job)

    def exclusive(self) -> AbstractContextManager[object]:
        return self.file.exclusive()

    def load(self, *, skips: bool) -> tuple[Progress, dict[str, Any]] | None:
        """The progress and each reducer's saved total, or None if there is no file yet."""
        values = self.file.load()
        if values is None:
            return None
        with self.file.reading():
            progress, totals = Progress.from_plain(values["progress"]), values["totals"]
        if progress.report.skipped and not skips:
            raise self.file.mismatch("it has skipped trains, and on_error changed from 'skip'")
        return progress, totals

    @property
    def due(self) -> bool:
        return self.file.due

    def commit(self, progress: Progress, totals: Mapping[str, Any]) -> None:
        self.file.save({"progress": progress.to_plain(), "totals": dict(totals)})
