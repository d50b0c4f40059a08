"""What becomes of a share whose worker is gone. This decides, and the driver acts."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence

from .messages import Lost, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class RetryRules:
    """What a call allows.

    Attributes
    ----------
    skips
        Whether a bad train may be left out, as with ``on_error="skip"``.
    replayable
        Whether a train may run twice. A reduction's may, and a map's only if it is idempotent.
    retries
        How many deaths a share may survive.
    """

    skips: bool
    replayable: bool
    retries: int


class Verdict(enum.Enum):
    SKIP_TRAIN = "the share runs again without the train that the worker was on"
    TRAIN_BY_TRAIN = "a block was slow, so the share runs again with a timeout for each train"
    REPLAY = "the share runs again, which uses up one of its retries"
    FAIL = "the call ends with an error"


def after_loss(lost: Lost, task: Task, earlier: Sequence[Lost], rules: RetryRules) -> Verdict:
    """Decide what becomes of `task`. `earlier` are the deaths for which it was replayed."""
    if rules.skips and lost.on_one_train:
        # A first death may have come from outside, so the train gets a second chance if it can.
        can_repeat = rules.replayable and rules.retries > 0
        died_here_before = any(death.first == death.last == lost.first for death in earlier)
        if lost.timed_out or died_here_before or not can_repeat:
            return Verdict.SKIP_TRAIN

    if lost.timed_out:
        # A block may be too slow although none of its trains is.
        can_narrow = rules.replayable and not lost.on_one_train and not task.train_by_train
        return Verdict.TRAIN_BY_TRAIN if can_narrow else Verdict.FAIL

    # A map that skips and gets here was between two kernels, so it can go on and repeat none.
    can_go_on = rules.replayable or rules.skips
    if can_go_on and len(earlier) < rules.retries:
        return Verdict.REPLAY
    return Verdict.FAIL


def next_attempt(lost: Lost, task: Task, earlier: Sequence[Lost], rules: RetryRules) -> Task:
    """The task that takes the place of `task`, where the verdict is not to fail."""
    # Going train by train takes twice as long. It pays when the fault seems to lie in the data,
    # or when the train has to be found in order to skip it.
    worth_searching = lost.timed_out or bool(earlier) or rules.skips
    train_by_train = task.train_by_train or (worth_searching and not lost.on_one_train)
    # What a dead worker had added up is gone, but what a map's kernel has done stays done.
    done = 0 if rules.replayable else lost.done
    return Task(task.number, train_by_train=train_by_train, done=done)
