"""How far a follower has got, and the file in which it keeps that."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from .._version import VERSION
from ..checkpoint.checkpoint import CheckpointError
from ..functors.errors import DataError
from ..functors.files.commit import PathLike, check_writable
from ..functors.files.lock import exclusive
from ..functors.files.npz import Npz, write_npz
from ..functors.files.values import decode, encode
from ..functors.fingerprint.entries import RELEASE, differences, fingerprint
from ..functors.runtime.arrays import Array
from ..planning.tuning import DEFAULT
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
    """One file, which each commit replaces. `job` names all that the result depends on."""

    def __init__(self, path: PathLike, every: float | None, job: Mapping[str, object]) -> None:
        if every is not None and not (isinstance(every, numbers.Real) and float(every) >= 0):
            raise ValueError(f"checkpoint_every must be 0 or more seconds, not {every!r}.")
        self._path = Path(path).expanduser().resolve()
        check_writable(self._path)
        self._every = every
        warn_for = "checkpoint" if job.get("version") is None else None
        self._identity = fingerprint(dict(job), warn_for=warn_for) | {RELEASE: VERSION}
        self._next_commit = 0.0

    def exclusive(self) -> AbstractContextManager[None]:
        busy = f"Another call is using the checkpoint {self._path}. Wait for it, or choose another."
        return exclusive(self._path, CheckpointError(busy))

    def load(self, *, skips: bool) -> tuple[Progress, dict[str, Any]] | None:
        """The progress and each reducer's saved total, or None if there is no file yet."""
        if not self._path.exists():
            return None
        limit = max(self._path.stat().st_size, 1 << 30)
        with self._reading(), Npz(self._path, kind=_KIND, limit=limit) as file:
            changes = differences(file.meta["identity"], self._identity)
            progress = Progress.from_plain(decode(file.meta["progress"], file.read))
            totals = {} if changes else decode(file.meta["totals"], file.read)
        if progress.report.skipped and not skips:
            changes.append("it has skipped trains, and on_error changed from 'skip'")
        if changes:
            raise CheckpointError(
                f"{self._path} is the checkpoint of another job: {'; '.join(changes)}. Undo that "
                "to go on, or start again: delete the file, or choose another path."
            )
        return progress, totals

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (DataError, KeyError, IndexError, TypeError, ValueError) as error:
            cause = error if isinstance(error, DataError) else f"It is damaged ({error!r})."
            raise CheckpointError(
                f"Cannot use {self._path} as the checkpoint, and left it as it is. {cause}"
            ) from error

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_commit

    def commit(self, progress: Progress, totals: Mapping[str, Any]) -> None:
        start = time.monotonic()
        arrays: dict[str, Array] = {}
        try:
            coded = {"progress": encode(progress.to_plain(), arrays)}
            coded["totals"] = encode(dict(totals), arrays)
        except TypeError as error:
            raise TypeError(
                f"A checkpoint cannot store this state without pickle: {error}. Turn such values "
                "into numbers or text in a step, or leave out checkpoint=."
            ) from None
        meta = {"identity": self._identity, **coded}
        write_npz(self._path, arrays, meta, kind=_KIND, compress=False)
        now = time.monotonic()
        pause = (now - start) / DEFAULT.commit_part if self._every is None else self._every
        self._next_commit = now + pause
