"""One call of the engine: its back end, its source, and its report."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections.abc import Iterable
from typing import Any, Self

from ..backends.choose import choose_backend
from ..functors.columns.bundle import Bundle
from ..functors.columns.column import Column, walk
from ..functors.columns.source import Source, prepare
from ..functors.columns.stored import Stored
from ..functors.fingerprint.opened import seeded
from ..functors.runtime.arrays import Array
from ..functors.runtime.buffers import release_buffers
from ..functors.runtime.public import users_stacklevel
from ..functors.runtime.workspace import Workspace
from ..results.report import Report
from ..workers.backend import Backend
from ..workers.driver import Ledger
from ..workers.errors import hide_engine
from ..workers.options import Options
from .probe import WorkerProbe

PHASES = ("planning", "reading", "decoding", "kernel", "merging", "idling")


class Call:
    """A context around all the jobs of one call.

    A `backend` that is passed in is open already, and stays so for further calls.
    `held_ahead` is the most memory that workers have held for probes and filters, before any plan.
    """

    def __init__(self, options: Options, backend: Backend | None = None) -> None:
        self.options = options
        self.backend = backend or choose_backend(options)
        self.ledger = Ledger()
        self.held_ahead = 0
        self._damaged: dict[str, str] = {}
        self._checked_at_end: list[Column] = []
        self._opens_backend = backend is None
        self._start = time.perf_counter()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.workspace = stack.enter_context(Workspace())
            stack.callback(release_buffers)
            if self._opens_backend:
                stack.enter_context(self.backend)
            self._exits = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        if exception[0] is None:
            with self._exits:
                for column in self._checked_at_end:  # Workers elsewhere cannot compare versions.
                    column.prepare()
        else:
            self._exits.__exit__(*exception)
            hide_engine(exception[1])

    def bind(self, source: Source, memory: float = math.inf) -> Bundle:
        """The source's bundle. Users' steps run in a worker, to show their fields."""
        if not self.options.skips:
            source._refuse_damaged()
        self._damaged |= source._damaged
        if not self.backend.shares_memory:  # On a cluster, the budget is the caller's alone.
            memory = math.inf
        probe = WorkerProbe(self.backend, self.options, self.ledger.replays, source._ids, memory)
        with seeded(self.options.seed):
            bundle = source._bind(probe)
        self.held_ahead = max(self.held_ahead, probe.held)
        release_buffers()  # No plan counts those of a probe that ran in this process.
        return bundle

    def prepare(self, columns: Iterable[Column]) -> None:
        """Let the columns do once what workers on this node would each do."""
        columns = list(columns)
        if self.backend.shares_memory:
            prepare(columns)
        else:
            paths = (path for column in walk(columns) for path in column.files())
            self.workspace.versions.read_elsewhere(paths)
            for column in walk(columns):
                if isinstance(column, Stored) and column.store.checks_in_prepare:
                    column.prepare()
                    self._checked_at_end.append(column)

    def planned(self) -> None:
        """Note that the real work starts now."""
        self.ledger.seconds["planning"] = time.perf_counter() - self._start

    def report(
        self, ids: Array, present: Array, *, workers: int, coverage: float = 1.0, **facts: Any
    ) -> Report:
        ledger = self.ledger
        wall = time.perf_counter() - self._start
        times = {phase: ledger.seconds[phase] for phase in PHASES}
        busy = times["reading"] + times["decoding"] + times["kernel"]
        times["idling"] = max(workers * (wall - times["planning"]) - busy, 0.0)
        skipped = sorted(ledger.skipped)
        dropped = sorted(ledger.dropped.difference(skipped))
        done = present.copy()
        done[skipped + dropped] = False
        reasons = {ids[position].item(): ledger.skipped[position] for position in skipped}
        return Report(
            trains=len(ids),
            processed=round(int(done.sum()) * coverage),
            missing=ids[~present].tolist(),
            dropped=ids[dropped].tolist(),
            skipped=reasons | self._damaged,
            replays=list(ledger.replays),
            coverage=coverage,
            backend=self.backend.name,
            workers=workers,
            seconds=wall,
            times=times,
            **facts,
        )


def warn_of_skips(report: Report) -> None:
    files = [key for key in report.skipped if isinstance(key, str) and key.endswith(".h5")]
    trains = [key for key in report.skipped if key not in files]
    for noun, keys in (("train", trains), ("file", files)):
        if keys:
            warnings.warn(
                f"{len(keys)} {noun}{' was' if len(keys) == 1 else 's were'} skipped; "
                f"report.skipped tells why. {noun.title()} {keys[0]}: {report.skipped[keys[0]]}",
                RuntimeWarning,
                stacklevel=users_stacklevel(),
            )
