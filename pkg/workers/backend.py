"""The interface of a back end: it runs shares and reports events, and nothing else."""

from __future__ import annotations

import enum
from typing import Any, Self

from .job import Job, Task
from .options import Options

# How long workers get to finish their trains, after another has failed.
GRACE = 10.0


class Ending(enum.Enum):
    FINISHED = "no share is running"
    AFTER_TRAIN = "workers may finish the train in hand"
    AT_ONCE = "workers are ended where they are"


class Backend:
    """A context for one call, in which jobs run one after another from `start` to `stop`.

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

    def __exit__(self, *exception: object) -> None:
        pass

    def follow(self) -> bool:
        """If another process leads this call, work for it to the end, and return True."""
        return False

    def start(self, job: Job, workers: int | None) -> None:
        """Get ready to run a job's shares, at most `workers` at once on a node."""
        raise NotImplementedError

    def idle(self) -> bool:
        """Whether a share could start now."""
        raise NotImplementedError

    def submit(self, task: Task) -> None:
        raise NotImplementedError

    def events(self, timeout: float) -> list[Any]:
        """What has happened, waiting up to `timeout` seconds for something.

        Each task ends in one `Outcome`, `Failed` or `Lost`, after the other events that it sent.
        """
        raise NotImplementedError

    def stop(self, ending: Ending) -> list[Any]:
        """End the job and its workers, and give the events that are left."""
        raise NotImplementedError
