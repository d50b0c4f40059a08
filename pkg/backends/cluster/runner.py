"""What Dask and MPI have in common: the caller's pacing, and the running of a shipped job."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Mapping
from typing import Any

from ...engine.lost_writes import Captured
from ...engine.map import KernelJob
from ...functors.runtime.scope import current
from ...workers.backend import Backend
from ...workers.blas import one_openmp_thread
from ...workers.errors import Packed, stand_in, summary
from ...workers.job import Failed, Job, Outcome, Task, Worker, execute
from ...workers.options import Options
from .settings import Settings
from .shipping import Parcel, Shipment, answer


class Remote(Backend):
    """A back end whose workers have their own memory, and belong to somebody else."""

    shares_memory = False

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.timeout is not None:
            raise ValueError(
                f"timeout= must be able to end a worker, which {self.name} does not allow. Use the "
                "batch system's time limit with checkpoint=, or backend='processes'."
            )


class Pace:
    """How long a job's shares have lately taken. It is infinite until one is done."""

    seconds = float("inf")

    def note(self, outcome: Outcome) -> None:
        latest = sum(outcome.seconds)
        self.seconds = latest if self.seconds == float("inf") else (3 * self.seconds + latest) / 4


class Runner:
    """A job in a worker's process. It is loaded for the first share, and serves any thread."""

    def __init__(self, shipment: Shipment) -> None:
        self._shipment = shipment
        self._lock = threading.Lock()
        self._loaded: tuple[Job, Settings] | None = None
        self._classes: Mapping[int, type] = {}
        self._shares = 0

    def run(self, task: Task, worker: Worker) -> Outcome | Failed:
        try:
            job, settings = self._load()
            with settings.applied(), one_openmp_thread():
                end = execute(job, task, worker, remote=False)
                if isinstance(end, Outcome):
                    self._look_for_writes(job, worker)
                    return end
        except Exception as error:
            end = Failed(task.number, error)
        assert isinstance(end.error, BaseException)
        return Failed(task.number, self._packed(end.error))

    def pack(self, event: Any) -> Parcel:
        """An event for the caller. An outcome that cannot travel becomes a failure."""
        try:
            return answer(event, self._classes)
        except Exception as error:
            if not isinstance(event, Outcome):
                raise
            return Parcel.of(Failed(event.number, Packed.of(error)))

    def interrupted(self, task: Task, error: KeyboardInterrupt) -> Failed:
        """The end of a share whose kernel raised this itself."""
        notes = getattr(error, "__notes__", [])
        return Failed(task.number, Packed.of(stand_in(summary(error), notes)))

    def _load(self) -> tuple[Job, Settings]:
        with self._lock:
            if self._loaded is None:
                job, settings, self._classes = self._shipment.open()
                if isinstance(job, KernelJob):
                    job.captured = Captured(job.kernel)
                self._loaded = job, settings
            return self._loaded

    def _look_for_writes(self, job: Job, worker: Worker) -> None:
        """No share is known to be a worker's last, so this looks after the 1st, 2nd, 4th, ..."""
        self._shares += 1
        if self._shares.bit_count() == 1:
            outer, current.scope = current.scope, worker
            try:
                job.farewell()
            finally:
                current.scope = outer

    def _packed(self, error: BaseException) -> Packed:
        """Packed so that a class from a script or notebook comes home as itself."""
        packed = Packed.of(error)
        with contextlib.suppress(Exception):
            body, *large = answer(error.__reduce_ex__(5), self._classes).buffers
            return packed if large else dataclasses.replace(packed, pickled=body.tobytes())
        return packed
