"""The driver's books, with real workers that follow a script of faults."""

import dataclasses
import os

import numpy as np
import pytest
from leaks import wait_until

import trainmap as tm
from trainmap.backends.choose import choose_backend
from trainmap.workers.driver import Driver, Ledger
from trainmap.workers.job import Job
from trainmap.workers.options import Options

TRAINS_PER_SHARE = 4


@dataclasses.dataclass(eq=False, kw_only=True)
class Scripted(Job):
    """Each share gives the trains that it ran. `on_train(position, attempt)` makes the faults."""

    on_train: object
    attempts: np.ndarray

    def run(self, task, worker):
        start = task.number * TRAINS_PER_SHARE
        trains = [at for at in range(start, start + TRAINS_PER_SHARE) if at not in task.skip]
        for position in trains:
            worker.begin(position, position)
            self.attempts[position] += 1
            try:
                self.on_train(position, self.attempts[position])
            except ValueError as error:
                self.blame(error, task, worker, position)
        return trains


def drive(on_train, shares=2, retries=1, window=None, **job_options):
    trains = shares * TRAINS_PER_SHARE
    job = Scripted(
        ids=100 + np.arange(trains),
        sizes=[TRAINS_PER_SHARE] * shares,
        on_train=on_train,
        attempts=tm.alloc(trains, int),
        **job_options,
    )
    options, ledger, payloads = Options(workers=2, retries=retries), Ledger(), []
    with Driver(job, choose_backend(options), options, ledger, window=window) as driver:
        while not driver.finished:
            if outcome := driver.next():
                payloads.append(outcome.payload)
    return payloads, ledger


def die_if(condition):
    return lambda position, attempt: condition(position, attempt) and os._exit(1)


def test_each_share_has_its_own_retries():
    payloads, ledger = drive(die_if(lambda position, attempt: position % 4 == 1 and attempt == 1))
    assert sorted(payloads) == [[0, 1, 2, 3], [4, 5, 6, 7]] and len(ledger.replays) == 2


def test_deaths_on_different_trains_use_up_a_shares_retries():
    with pytest.raises(tm.WorkerDied, match="index 2, train 102.*tried 2 times"):
        drive(die_if(lambda position, attempt: position in (1, 2) and attempt == 1), skips=True)


def test_a_skipped_train_gives_its_share_the_retries_back():
    payloads, ledger = drive(die_if(lambda position, _: position < 3), shares=1, skips=True)
    assert payloads == [[3]] and list(ledger.skipped) == [0, 1, 2]


@pytest.mark.parametrize(("atomic", "expected"), [(True, [0, 1, 3]), (False, [0, 1, 2, 3])])
def test_only_an_atomic_share_runs_again_after_a_skip(atomic, expected):
    def on_train(position, attempt):
        if position == 2:
            raise ValueError("bad train")

    payloads, ledger = drive(on_train, shares=1, skips=True, atomic=atomic)
    assert payloads == [expected] and ledger.skipped == {2: "ValueError: bad train"}


def test_a_window_keeps_the_order_and_holds_later_shares_back():
    begun = tm.alloc(6, bool)

    def on_train(position, attempt):
        begun[position // TRAINS_PER_SHARE] = True
        if position == 0:
            wait_until(lambda: begun[2])
            if attempt == 1:
                os._exit(1)  # Time for the other worker to run ahead, if it could.
            assert not begun[3:].any()

    payloads, _ = drive(on_train, shares=6, window=3)
    assert [trains[0] for trains in payloads] == [0, 4, 8, 12, 16, 20]
