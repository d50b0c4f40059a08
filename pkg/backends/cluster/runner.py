"""What Dask and MPI have in common: the caller's pacing, and the running of a shipped job."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
from collections.abc import Mapping

from ...functors.runtime.workspace import Workspace
from ...workers.backend import Backend
from ...workers.blas import one_openmp_thread
from ...workers.errors import Packed, stand_in, summary
from ...workers.job import Job, Worker, execute
from ...workers.messages import Event, Failed, Outcome, Task
from ...workers.options import Options
from ...workers.own_code.guard import Guard
from ...workers.parcel import Parcel
from .settings import Settings
from .shipping import Shipment, pack_answer


class ClusterBackend(Backend):
    """A back end whose workers have their own memory, and belong to somebody else."""

    shares_memory = False

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.timeout is not None:
            raise ValueError(
                f"timeout= must be able to end a worker, which {self.name} does not allow. Use the "
                "batch system's time limit with checkpoint=, or backend='processes'."
            )


class ShareTime:
    """How many `seconds` a job's shares have lately taken. It is infinite until one is done."""

    def __init__(self) -> None:
        self.seconds = math.inf

    def note(self, event: Event) -> None:
        if not isinstance(event, Outcome):
            return
        latest = sum(event.seconds)
        if self.seconds == math.inf:
            self.seconds = latest
        else:
            self.seconds += (latest - self.seconds) / 4


class Runner:
    """A job in a worker's process. It is loaded for the first share, and serves any thread."""

    def __init__(self, shipment: Shipment) -> None:
        self._shipment = shipment
        self._lock = threading.Lock()
        self._loaded: tuple[Job, Settings] | None = None
        self._classes: Mapping[int, type] = {}
        self._workspace = Workspace()
        self._threads: set[int] = set()

    def run(self, task: Task, worker: Worker) -> Outcome | Failed:
        """Run a share under the caller's settings. A job that does not load fails the share."""
        try:
            job, settings = self._load()
            with self._workspace.active(), settings.applied(), one_openmp_thread():
                self._refuse_races_of_threads(job)
                # Not `remote`, since an exception is packed here, with the caller's classes.
                ending = execute(job, task, worker, remote=False)
                if isinstance(ending, Outcome):
                    return ending
        except Exception as error:
            ending = Failed(task.number, error)
        return Failed(task.number, self._pack_error(ending.exception()))

    def close(self) -> None:
        """Release the files and chunks that the job's shares have kept."""
        self._workspace.close()

    def pack(self, event: Event) -> Parcel:
        """An event for the caller. An outcome that cannot travel becomes a failure."""
        try:
            return pack_answer(event, self._classes)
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
                job.guard = Guard(job.runs(), job.ids)
                job.guard.start()
                self._loaded = job, settings
            return self._loaded

    def _refuse_races_of_threads(self, job: Job) -> None:
        """The threads of a Dask worker share one copy of the job, with its buffers."""
        if job.guard is not None and threading.get_ident() not in self._threads:
            with self._lock:
                job.guard.refuse_races(len(self._threads) + 1, forks=False)
                self._threads.add(threading.get_ident())

    def _pack_error(self, error: BaseException) -> Packed:
        """Packed so that a class from a script or notebook comes home as itself."""
        packed = Packed.of(error)
        with contextlib.suppress(Exception):
            pickled, *large_arrays = pack_answer(error.__reduce_ex__(5), self._classes).buffers
            if not large_arrays:
                return dataclasses.replace(packed, pickled=pickled.tobytes())
        return packed
