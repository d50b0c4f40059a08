"""Workers are killed at random moments, and many calls are made in one process."""

import contextlib
import gc
import os
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from leaks import nothing_left

import trainmap as tm

soak = pytest.mark.soak


@contextlib.contextmanager
def killer(seed, pids):
    """Kills up to ten workers that have written down their IDs, whatever they are doing."""
    choice, stop = random.Random(seed), threading.Event()

    def kill():
        for _ in range(10):
            if stop.wait(choice.uniform(0, 0.04)):
                return
            listed = set(pids.tolist())
            children = [child for child in psutil.Process().children() if child.pid in listed]
            if children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    choice.choice(children).send_signal(signal.SIGKILL)

    thread = threading.Thread(target=kill)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("kills", [25, pytest.param(1000, marks=soak)])
def test_random_kills_change_no_bit(kills):
    rows = np.random.default_rng(0).normal(1e3, 1, (16 * 24, 1 << 14)).astype(np.float32)
    fields = {"data": rows, "cell": np.tile(np.arange(24), 16)}
    pids = tm.alloc(3, int)

    def slow(block):
        pids[tm.worker_id()] = os.getpid()
        time.sleep(0.002)
        return {"data": block, "first": block[:, 0]}

    joined = tm.trains({key: tm.trains(value, rows_per_train=24) for key, value in fields.items()})
    source = joined.apply_frames(slow)
    reducers = {"cells": tm.MeanStd(by="cell"), "all": tm.Sum(), "first": tm.Collect("first")}
    clean = tm.reduce(reducers, source, backend="serial")
    replays = 0
    with nothing_left():
        while replays < kills:
            with killer(replays, pids):
                result = tm.reduce(reducers, source, workers=3, retries=10)
            assert all(result[name].equals(clean[name]) for name in reducers)
            replays += len(result.report.replays)


@pytest.mark.parametrize("calls", [20, pytest.param(1000, marks=soak)])
def test_many_calls_leave_memory_and_descriptors_flat(calls, tmp_path):
    truth = tm.testing.write_run(tmp_path, trains=4, frames=4, module_shape=(64, 64))
    source = tm.trains(tmp_path).select((truth.sources[0], "image.data"))

    def call(number):
        if number % 3 == 0:
            tm.reduce({"m": tm.MeanStd()}, source, workers=2)
        elif number % 3 == 1:
            out = tm.alloc(1 << 20, fill=1)
            tm.map(lambda index, train_id, data: out.__setitem__(index, 0), source, workers=2)
        else:
            with pytest.raises(tm.WorkerDied):
                tm.map(lambda *train: os._exit(1), source, workers=2)

    for number in range(12):
        call(number)
    gc.collect()
    before = psutil.Process().memory_info().rss
    with nothing_left():
        for number in range(calls):
            call(number)
    gc.collect()
    assert psutil.Process().memory_info().rss - before < 16 << 20
