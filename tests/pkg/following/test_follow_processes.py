"""A real writer and a real follower, in processes of their own, and kills of either."""

import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from arriving import Arriving, assert_same
from extra_data.components import AGIPD1M
from leaks import plain_install

import trainmap as tm

REDUCERS = {"sum": tm.Sum(), "noise": tm.MeanStd(by="cellId"), "cells": tm.Collect("cellId")}

# It writes in place through HDF5, as the facility does, and waits for a line before each close.
WRITER = """
import sys, h5py
finished, folder, *names = sys.argv[1:]
for name in names:
    with h5py.File(f"{finished}/{name}") as source, h5py.File(f"{folder}/{name}", "w") as target:
        for section in ("INDEX", "METADATA", "RUN"):
            source.copy(section, target)
        target.flush()
        print(name, flush=True)
        sys.stdin.readline()
        for section in set(source) - set(target):
            source.copy(section, target)
"""
FOLLOWER = """
import signal, sys, trainmap as tm
from extra_data.components import AGIPD1M
signal.signal(signal.SIGINT, signal.default_int_handler)  # It may be ignored, as under nohup.
folder, checkpoint, output, idle = sys.argv[1:]
reducers = {"sum": tm.Sum(), "noise": tm.MeanStd(by="cellId"), "cells": tm.Collect("cellId")}
options = dict(source=AGIPD1M, every=0, idle=float(idle), checkpoint_every=0, workers=2)
try:
    for result in tm.follow(reducers, folder, checkpoint=checkpoint, **options):
        print(result.report.processed, flush=True)
except KeyboardInterrupt:
    pass
result.save(output, overwrite=True)
"""


@pytest.fixture
def start():
    started = []

    def start(script, *arguments):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=plain_install(), **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def let_write(writer, files):
    for _ in range(files):
        assert writer.stdout.readline()
        print(file=writer.stdin, flush=True)


def wait_for(follower, trains):
    assert any(int(line) == trains for line in follower.stdout)


def test_both_sides_are_killed_and_started_again(tmp_path, start):
    run = Arriving(tmp_path)
    order = ["01-S00000", "00-S00001", "00-S00000", "01-S00001", "00-S00003", "00-S00002"]
    order += ["01-S00003", "01-S00002"]
    names = [run.named(f"AGIPD{part}")[0].name for part in order]
    arguments = run.folder, tmp_path / "job", tmp_path / "result.h5"

    follower = start(FOLLOWER, *arguments, 600)
    run.folder.mkdir()
    writer = start(WRITER, run.truth.folder, run.folder, *names)
    let_write(writer, 5)
    assert writer.stdout.readline().strip() == names[5]
    wait_for(follower, 8)
    writer.kill()  # It leaves a file with an index but no data.
    follower.kill()
    follower.wait()

    follower = start(FOLLOWER, *arguments, 600)
    wait_for(follower, 8)
    writer = start(WRITER, run.truth.folder, run.folder, *names[5:])
    let_write(writer, 3)
    wait_for(follower, 16)
    follower.send_signal(signal.SIGINT)
    assert follower.wait() == 0

    result, expected = tm.load(tmp_path / "result.h5"), run.reduce(REDUCERS, AGIPD1M)
    assert_same(result, expected)
    assert (result.report.resumed, result.report.bytes_read) == (0.5, expected.report.bytes_read)


def test_the_example_plays_both_sides():
    example = Path(__file__).resolve().parents[3] / "examples" / "follow.py"
    names = runpy.run_path(str(example), run_name="__main__")
    truth, result = names["truth"], names["result"]
    np.testing.assert_equal(result["lit"]["trainId"].values, truth.train_ids.repeat(4))
    good = truth.masks(truth.train_ids[0])[0] == 0
    np.testing.assert_array_equal(result["image"]["count"], 4 * 32 * good)
