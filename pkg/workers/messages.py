"""What the driver and the workers say to each other: tasks one way, and events the other.

A task ends in exactly one `Outcome`, `Failed` or `Lost`. Its other events come before that.
Trains are named by their position in the job's IDs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .errors import Packed

# Stands for a position where a worker is on no train.
NO_TRAIN = -1

TrainId = int | float | str


class Task(NamedTuple):
    """An order to run a share.

    Attributes
    ----------
    number
        The share.
    skip
        The trains to leave out.
    train_by_train
        Whether each train is first tried alone, so that a crash or a hang shows which it was.
    done
        How many of the share's trains a map has finished in an earlier attempt.
    """

    number: int
    skip: frozenset[int] = frozenset()
    train_by_train: bool = False
    done: int = 0


class Outcome(NamedTuple):
    """A share is done.

    Attributes
    ----------
    payload
        What the job's `run` returned. Only the job's owner knows its type.
    seconds
        The time that went to reading, to decoding and to all else.
    """

    number: int
    payload: Any
    seconds: tuple[float, float, float]


class Failed(NamedTuple):
    """A share raised an exception. One from another process comes packed."""

    number: int
    error: BaseException | Packed

    def exception(self) -> BaseException:
        """The exception to raise in the caller."""
        if isinstance(self.error, Packed):
            return self.error.unpack()
        return self.error


class Lost(NamedTuple):
    """A share's worker is gone.

    Attributes
    ----------
    reason
        Words that go on from "the worker", such as "was killed by SIGKILL".
    first, last
        The trains that it was on, or `NO_TRAIN`.
    done
        How many of the share's trains a map had finished.
    timed_out
        Whether it was ended for taking longer than ``timeout=``.
    stack
        Its Python stack at the end, if that is known.
    """

    number: int
    reason: str
    first: int = NO_TRAIN
    last: int = NO_TRAIN
    done: int = 0
    timed_out: bool = False
    stack: str = ""

    @property
    def on_one_train(self) -> bool:
        """Whether it was on a single train, and not on a block or between trains."""
        return self.first == self.last != NO_TRAIN


class Skipped(NamedTuple):
    """A train failed under ``on_error="skip"``."""

    number: int
    position: int
    reason: str


class Dropped(NamedTuple):
    """A step dropped these trains."""

    positions: list[int]


class Logged(NamedTuple):
    """The attributes of a worker's log record."""

    attributes: dict[str, object]


class Warned(NamedTuple):
    """A warning that passed the worker's filters."""

    text: str
    category: type[Warning]
    filename: str
    lineno: int
    worker: int
    train_id: TrainId | None


Event = Outcome | Failed | Lost | Skipped | Dropped | Logged | Warned
