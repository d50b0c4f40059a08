"""Ordered parallel iteration, with real workers."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import h5py
import numpy as np
import psutil
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import trainmap as tm


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    this = psutil.Process()
    children = set(this.children())
    yield
    assert set(this.children()) <= children


def test_items_come_in_order_and_are_safe_to_keep(tmp_path):
    array = np.random.default_rng(0).integers(2**16, size=(60, 256, 1024), dtype=np.uint16)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = array
    source = tm.hdf5(tmp_path / "a.h5", "x").shuffle(1)
    kept = list(source.prefetch(2))
    assert [index for index, _, _ in kept] == list(range(60))
    for _, train_id, data in kept:
        assert_array_equal(data, array[train_id])
        data[...] = 0


def test_a_slow_train_keeps_its_place():
    def slow_first(index, train_id, data):
        time.sleep(0.1 * (index == 1))
        return {"pid": os.getpid()}

    found = [data for _, _, data in tm.trains(range(40)).apply(slow_first).prefetch(3)]
    assert [data["data"] for data in found] == list(range(40))
    assert len({data["pid"] for data in found} - {os.getpid()}) == 3


def test_values_of_any_kind_and_size_arrive():
    items = [
        np.zeros(1),
        np.arange(5_000_000),
        np.arange(6000).reshape(3, -1).T,
        np.ma.masked_less(np.arange(3000), 5),
        np.array(["a", None], object),
    ]
    source = tm.trains(range(len(items))).apply(lambda index, train_id, data: items[index])
    for (_, _, data), wanted in zip(source.prefetch(2), items, strict=True):
        assert_array_equal(data, wanted)
        assert_array_equal(np.ma.getmaskarray(data), np.ma.getmaskarray(wanted))


def test_workers_stay_a_bounded_way_ahead_and_stop_on_break():
    read = tm.alloc(5000, bool)

    def note(index, train_id, data):
        read[index] = True
        return data

    for index, _, _ in tm.trains(np.arange(5000)).apply(note).prefetch(2):
        if index == 20:
            time.sleep(0.1)
            break
    assert 21 < read.sum() < 70


def test_an_exception_comes_back_as_itself():
    source = tm.trains(range(-30, 30), train_ids=range(100, 160)).apply_field(lambda x: 1 // x)
    with pytest.raises(ZeroDivisionError) as caught:
        list(source.prefetch(2))
    assert "index 30, train 130" in "".join(caught.value.__notes__)


def test_an_error_in_a_later_step_stops_the_workers():
    stream = tm.trains(range(5000)).prefetch(2).apply_field(lambda x: 1 // x).batch(2)
    before = len(psutil.Process().children())
    with pytest.raises(ZeroDivisionError) as caught:
        list(stream)
    assert len(psutil.Process().children()) == before, caught


@pytest.mark.parametrize("fatal", [0, 17])
def test_a_dead_worker_is_an_error(fatal):
    parent = os.getpid()

    def crash(index, train_id, data):
        assert os.getpid() != parent
        if index == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return data

    with pytest.raises(tm.WorkerDied, match=f"train {fatal}.*SIGKILL"):
        list(tm.trains(range(40)).apply(crash).prefetch(2))


def test_a_worker_that_is_killed_once_costs_no_item():
    killed = tm.alloc((), bool)

    def crash(index, train_id, data):
        if index == 17 and not killed:
            killed[...] = True
            os._exit(1)
        return np.full(1000, data)

    found = [int(data[-1]) for _, _, data in tm.trains(range(40)).apply(crash).prefetch(2)]
    assert found == list(range(40))


def test_the_functors_behind_a_stream_are_read_in_workers():
    def noisy(index, train_id, data):
        return {"noise": tm.rng().random(), "pid": os.getpid()}

    stream = tm.trains(range(7)).apply(noisy).stream(shuffle=1).repeat().batch(4).cycle(5)
    parallel = stream.prefetch(2)
    for _ in range(2):
        for (_, _, here), (_, _, there) in zip(stream, parallel, strict=True):
            assert_array_equal(here["noise"], there["noise"])
            assert os.getpid() not in there["pid"]


def test_the_loop_keeps_its_blas_threads():
    def threads():
        return [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]

    with threadpoolctl.threadpool_limits(2):
        before = threads()
        for _ in tm.trains(range(4)).prefetch(2):
            assert threads() == before


def test_a_loop_goes_on_after_other_calls_have_forked():
    held = threading.local()  # A worker may change this.
    held.loop = iter(tm.trains(range(2000)).prefetch(2))
    next(held.loop)
    workers = set(psutil.Process().children())

    def forget(index, train_id, data):
        del held.loop
        gc.collect()

    tm.map(forget, range(1), workers=1)
    assert all(worker.status() != psutil.STATUS_ZOMBIE for worker in workers)
    assert [data for _, _, data in held.loop] == list(range(1, 2000))


def test_a_program_ends_with_a_loop_half_done():
    program = "import trainmap as tm; it = iter(tm.trains(range(9000)).prefetch(2)); next(it)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
