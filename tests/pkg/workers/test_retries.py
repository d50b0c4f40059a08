"""The rules for a lost share, as a table. test_faults.py has real deaths and hangs."""

import pytest

from trainmap.workers.messages import Lost, Task
from trainmap.workers.retries import RetryRules, Verdict, after_loss, next_attempt

SKIP, SEARCH, REPLAY, FAIL = (
    Verdict.SKIP_TRAIN,
    Verdict.TRAIN_BY_TRAIN,
    Verdict.REPLAY,
    Verdict.FAIL,
)

REDUCE = RetryRules(skips=False, replayable=True, retries=2)
REDUCE_SKIPPING = RetryRules(skips=True, replayable=True, retries=2)
MAP = RetryRules(skips=False, replayable=False, retries=2)
MAP_SKIPPING = RetryRules(skips=True, replayable=False, retries=2)
NO_RETRIES = RetryRules(skips=False, replayable=True, retries=0)
NO_RETRIES_SKIPPING = RetryRules(skips=True, replayable=True, retries=0)

# Position 0 is a train like any other.
ON_TRAIN = Lost(7, "died", 0, 0, done=3)
ON_OTHER_TRAIN = Lost(7, "died", 4, 4, done=3)
ON_BLOCK = Lost(7, "died", 0, 5, done=3)
ON_NO_TRAIN = Lost(7, "died", done=3)
SLOW_TRAIN = ON_TRAIN._replace(timed_out=True)
SLOW_BLOCK = ON_BLOCK._replace(timed_out=True)

IN_BLOCKS = Task(7)
BY_TRAIN = Task(7, train_by_train=True)

# The rules, the task, the earlier deaths and the loss; then the verdict and the next task.
TABLE = {
    "a death is replayed": (REDUCE, IN_BLOCKS, [], ON_TRAIN, REPLAY, IN_BLOCKS),
    "so is the last allowed": (REDUCE, IN_BLOCKS, [ON_TRAIN], ON_TRAIN, REPLAY, IN_BLOCKS),
    "one more fails": (REDUCE, IN_BLOCKS, [ON_TRAIN] * 2, ON_TRAIN, FAIL, None),
    "without retries the first fails": (NO_RETRIES, IN_BLOCKS, [], ON_TRAIN, FAIL, None),
    "a first death on a block may be chance": (REDUCE, IN_BLOCKS, [], ON_BLOCK, REPLAY, IN_BLOCKS),
    "a second starts the search": (REDUCE, IN_BLOCKS, [ON_BLOCK], ON_BLOCK, REPLAY, BY_TRAIN),
    "a search goes on": (REDUCE, BY_TRAIN, [], ON_TRAIN, REPLAY, BY_TRAIN),
    "a slow train fails": (REDUCE, IN_BLOCKS, [], SLOW_TRAIN, FAIL, None),
    "a slow block is searched": (REDUCE, IN_BLOCKS, [], SLOW_BLOCK, SEARCH, BY_TRAIN),
    "which needs no retry": (NO_RETRIES, IN_BLOCKS, [], SLOW_BLOCK, SEARCH, BY_TRAIN),
    "but only once": (REDUCE, BY_TRAIN, [], SLOW_BLOCK, FAIL, None),
    "a map repeats no train": (MAP, IN_BLOCKS, [], ON_TRAIN, FAIL, None),
    "nor a block": (MAP, IN_BLOCKS, [], ON_BLOCK, FAIL, None),
    "nor a slow block": (MAP, IN_BLOCKS, [], SLOW_BLOCK, FAIL, None),
    "a train gets a second chance": (REDUCE_SKIPPING, IN_BLOCKS, [], ON_TRAIN, REPLAY, IN_BLOCKS),
    "but no third": (REDUCE_SKIPPING, IN_BLOCKS, [ON_TRAIN], ON_TRAIN, SKIP, IN_BLOCKS),
    "another train's death is not held against it": (
        *(REDUCE_SKIPPING, IN_BLOCKS, [ON_OTHER_TRAIN], ON_TRAIN),
        *(REPLAY, IN_BLOCKS),
    ),
    "nor is its block's": (REDUCE_SKIPPING, BY_TRAIN, [ON_BLOCK], ON_TRAIN, REPLAY, BY_TRAIN),
    "without retries it goes at once": (
        *(NO_RETRIES_SKIPPING, IN_BLOCKS, [], ON_TRAIN),
        *(SKIP, IN_BLOCKS),
    ),
    "a slow train goes at once": (REDUCE_SKIPPING, IN_BLOCKS, [], SLOW_TRAIN, SKIP, IN_BLOCKS),
    "skipping searches at once": (REDUCE_SKIPPING, IN_BLOCKS, [], ON_BLOCK, REPLAY, BY_TRAIN),
    "no train, no skip": (REDUCE_SKIPPING, BY_TRAIN, [ON_NO_TRAIN] * 2, ON_NO_TRAIN, FAIL, None),
    "a map goes on after the train": (MAP_SKIPPING, IN_BLOCKS, [], ON_TRAIN, SKIP, Task(7, done=3)),
    "and from between two kernels": (
        *(MAP_SKIPPING, IN_BLOCKS, [], ON_BLOCK),
        *(REPLAY, Task(7, train_by_train=True, done=3)),
    ),
}


@pytest.mark.parametrize("case", TABLE)
def test_what_becomes_of_a_lost_share(case):
    rules, task, earlier, lost, verdict, next_task = TABLE[case]
    assert after_loss(lost, task, earlier, rules) is verdict
    if verdict is not FAIL:
        assert next_attempt(lost, task, earlier, rules) == next_task
