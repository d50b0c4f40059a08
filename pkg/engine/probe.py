"""Learning the fields of a user's function by running it on one train, in a worker."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ..functors.columns.bundle import Bundle
from ..functors.columns.column import Selection
from ..functors.columns.ids import comparable
from ..functors.errors import DataError
from ..functors.runtime.arrays import Array
from ..workers.backend import Backend
from ..workers.driver import Driver, Ledger
from ..workers.job import Job, Worker
from ..workers.messages import Task
from ..workers.options import Options

T = TypeVar("T")


@dataclasses.dataclass
class WorkerProbe:
    """A `Prober` for one call. `outer` are the train IDs that the caller knows.

    A trial that needs more than `memory` is refused. `held` is the most that one has needed.
    """

    backend: Backend
    options: Options
    replays: list[str]
    outer: Array
    memory: float
    held: int = 0

    def __call__(
        self, trial: Callable[[Selection], T | None], bundle: Bundle, positions: Array
    ) -> T | None:
        # A train that fails here runs again in the real work, and is reported then.
        ledger = Ledger(replays=self.replays)
        job = _ProbeJob(
            ids=bundle.ids,
            sizes=[1],
            seed=self.options.seed,
            skips=self.options.skips,
            trial=trial,
            positions=positions,
            outer=self.outer,
            memory=self.memory,
            muted=self.backend.shares_memory and not self.backend.forks,
        )
        with Driver(job, self.backend, self.options, ledger, workers=1, quiet=True) as driver:
            while (outcome := driver.next()) is None:
                pass
        answer: T | None
        answer, held = outcome.payload or (None, 0)
        self.held = max(self.held, held)
        if answer is None and len(ledger.skipped) == len(positions) > 0:
            position, reason = next(iter(ledger.skipped.items()))
            raise DataError(f"A step failed on every train. Train {bundle.ids[position]}: {reason}")
        return answer


@dataclasses.dataclass(eq=False, kw_only=True)
class _ProbeJob(Job):
    """Tries trains until one gives an answer, which it returns with the memory that it took."""

    trial: Callable[[Selection], object]
    positions: Array
    outer: Array
    memory: float
    muted: bool

    def run(self, task: Task, worker: Worker) -> object:
        worker.muted = self.muted  # The train will run again, and log then.
        worker.free_bytes, worker.claimed = self.memory, 0
        for position in self.positions.tolist():
            if position not in task.skip:
                selection = Selection(np.array([position]), scope=worker)
                answer, _ = self.guarded(task, worker, selection, self.trial, self.trial)
                if answer is not None:
                    return answer, worker.claimed
        return None, worker.claimed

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
