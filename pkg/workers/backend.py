"""The interface of a back end: it runs shares and reports events, and nothing else."""

from __future__ import annotations

import enum
from types import TracebackType
from typing import Protocol, Self

from .job import Job
from .messages import Event, Task
from .options import Options

# How long workers get to finish their trains, after another has failed.
GRACE_SECONDS = 10.0


class Ending(enum.Enum):
    """How a job's workers are stopped."""

    FINISHED = "no share is running"
    AFTER_TRAIN = "workers may finish the train in hand"
    AT_ONCE = "workers are ended where they are"


class Pool(Protocol):
    """The workers of one job, from `Backend.start` to `stop`."""

    def has_room(self) -> bool:
        """Whether another task may be submitted now."""

    def submit(self, task: Task) -> None:
        """Have a worker run this task."""

    def events(self, timeout: float) -> list[Event]:
        """What has happened, waiting up to `timeout` seconds for something.

        Each task ends in one `Outcome`, `Failed` or `Lost`, after the other events that it sent.
        """

    def stop(self, ending: Ending) -> list[Event]:
        """End the job in its workers, and give the events that are left."""


class Backend:
    """A context for one call. The call's jobs run one after another, each on a `Pool`.

    Attributes
    ----------
    workers
        How many shares can run at once.
    shares_memory
        Whether workers can write to this process's shared arrays.
    forks
        Whether workers are forked copies of this process.
    """

    name = ""
    workers = 1
    shares_memory = True
    forks = False

    def __init__(self, options: Options) -> None:
        self.options = options

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        pass

    @property
    def worker_memory(self) -> int | None:
        """The bytes that a worker may use by a limit of its own, or None if it has none."""
        return None

    def follow(self) -> bool:
        """If another process leads this call, work for it to the end, and return True."""
        return False

    def start(self, job: Job, workers: int | None) -> Pool:
        """Get ready to run a job's shares, at most `workers` at once on a node."""
        raise NotImplementedError
