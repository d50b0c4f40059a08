"""One call of the engine: its back end, its source, and its report."""

from __future__ import annotations

import dataclasses
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import numpy as np

from ..backends.choose import choose_backend
from ..functors.columns.bundle import Bundle
from ..functors.columns.column import Column, Selection, walk
from ..functors.columns.ids import comparable
from ..functors.columns.source import Source
from ..functors.errors import DataError
from ..functors.runtime.arrays import Array
from ..functors.runtime.buffers import release_buffers
from ..functors.runtime.handles import close_files
from ..functors.runtime.versions import one_version
from ..results.report import Report
from ..workers.driver import Driver, Ledger
from ..workers.job import Job, Worker
from ..workers.messages import Task
from ..workers.options import Options

T = TypeVar("T")

PHASES = ("planning", "reading", "decoding", "kernel", "merging", "idling")


class Call:
    """A context around all the jobs of one call."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.backend = choose_backend(options)
        self.ledger = Ledger()
        self._start = time.perf_counter()

    def __enter__(self) -> Self:
        self.backend.__enter__()
        self._watching = one_version()
        self._watch = self._watching.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            self.backend.__exit__(*exception)
        finally:
            release_buffers()
            close_files()
            self._watching.__exit__(*exception)

    def bind(self, source: Source) -> Bundle:
        """The source's bundle. Users' steps run in a worker, to show their fields."""

        def probe(
            trial: Callable[[Selection], T | None], bundle: Bundle, positions: Array
        ) -> T | None:
            ledger = Ledger(replays=self.ledger.replays)
            job = _ProbeJob(
                ids=bundle.ids,
                sizes=[1],
                seed=self.options.seed,
                skips=self.options.skips,
                trial=trial,
                positions=positions,
                outer=source.train_ids,
                muted=self.backend.shares_memory and not self.backend.forks,
            )
            with Driver(job, self.backend, self.options, ledger, workers=1, quiet=True) as driver:
                while (outcome := driver.next()) is None:
                    pass
            answer: T | None = outcome.payload
            if answer is None and len(ledger.skipped) == len(positions) > 0:
                position, reason = next(iter(ledger.skipped.items()))
                raise DataError(
                    f"A step failed on every train. Train {bundle.ids[position]}: {reason}"
                )
            return answer

        return source._bind(probe)

    def prepare(self, columns: Iterable[Column]) -> None:
        """Let the columns do once what workers on this node would each do."""
        if self.backend.shares_memory:
            prepare(columns)
        else:
            self._watch.read_elsewhere(path for column in walk(columns) for path in column.files())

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
        return Report(
            trains=len(ids),
            processed=round(int(done.sum()) * coverage),
            missing=ids[~present].tolist(),
            dropped=ids[dropped].tolist(),
            skipped={ids[position].item(): ledger.skipped[position] for position in skipped},
            replays=list(ledger.replays),
            coverage=coverage,
            backend=self.backend.name,
            workers=workers,
            seconds=wall,
            times=times,
            **facts,
        )


def prepare(columns: Iterable[Column]) -> None:
    """Let the columns do what every worker would otherwise do again."""
    for column in walk(columns):
        column.prepare()
    close_files()


def warn_of_skips(report: Report) -> None:
    if report.skipped:
        train_id, reason = next(iter(report.skipped.items()))
        count = len(report.skipped)
        warnings.warn(
            f"{count} train{' was' if count == 1 else 's were'} skipped; report.skipped tells "
            f"why. Train {train_id}: {reason}",
            RuntimeWarning,
            stacklevel=3,
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class _ProbeJob(Job):
    """Tries trains until one gives an answer. `outer` are the IDs that the caller knows."""

    trial: Callable[[Selection], Any]
    positions: Array
    outer: Array
    muted: bool

    def run(self, task: Task, worker: Worker) -> Any:
        worker.muted = self.muted  # The train will run again, and log then.
        for position in self.positions.tolist():
            if position not in task.skip:
                selection = Selection(np.array([position]), scope=worker)
                answer, _ = self.guarded(task, worker, selection, self.trial, self.trial)
                if answer is not None:
                    return answer
        return None

    def _outer(self, position: int) -> int | None:
        if (self.outer.dtype.kind == "U") != (self.ids.dtype.kind == "U"):
            return None
        outer, ids = comparable([self.outer, self.ids])
        found = (outer == ids[position]).nonzero()[0]
        return int(found[0]) if len(found) else None

    def where(self, first: int, last: int) -> str:
        index = self._outer(first)
        return f"{'' if index is None else f'index {index}, '}train {self.ids[first]}"

    def advice(self, position: int) -> str:
        index = self._outer(position)
        return "" if index is None else super().advice(index)
