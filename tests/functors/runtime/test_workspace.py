"""Calls and loops in one process do not disturb each other, and leave nothing open."""

import gc
import os
import threading
import weakref

import h5py
import numpy as np
import pytest

import trainmap as tm
from trainmap.functors.runtime.open_files import most_files
from trainmap.functors.runtime.workspace import Workspace, current

SHAPE = (24, 256, 256)  # Several blocks.


@pytest.fixture(autouse=True)
def _three_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, value in [("a.h5", 1), ("new.h5", 2), ("b.h5", 3)]:
        with h5py.File(path, "w") as file:
            file["x"] = np.full(SHAPE, value, "f4")


def open_here():
    """The names of the files in this folder that this process has open."""
    paths = (os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))
    return sorted(os.path.basename(path) for path in paths if path.startswith(os.getcwd()))


def total(source):
    return float(tm.reduce({"s": tm.Sum()}, source, backend="serial")["s"]["sum"][0, 0])


def replace():
    os.replace("new.h5", "a.h5")


LOOPS = {
    "plain": lambda source: iter(source),
    "prefetch": lambda source: iter(source.prefetch(1)),
    "watch": lambda source: tm.watch({"s": tm.Sum()}, source, every=0, backend="serial"),
}


@pytest.mark.parametrize("later", LOOPS)
def test_a_later_loop_does_not_hide_a_replaced_file_from_an_earlier_one(later):
    first, second = iter(tm.hdf5("a.h5", "x")), LOOPS[later](tm.hdf5("b.h5", "x"))
    next(first), next(second)
    assert current.workspace is None
    replace()
    with pytest.raises(tm.DataError, match="a.h5 was replaced"):
        list(first)
    list(second)
    assert open_here() == []


def test_two_loops_over_one_source_each_keep_their_version():
    source = tm.hdf5("a.h5", "x")
    old = iter(source)
    next(old)
    replace()
    assert {data[0, 0] for _, _, data in source} == {2}
    with pytest.raises(tm.DataError, match="a.h5 was replaced"):
        list(old)


def test_a_loop_that_ends_leaves_the_files_of_another_open():
    loop = iter(tm.hdf5("a.h5", "x"))
    next(loop)
    list(tm.hdf5("b.h5", "x"))
    assert open_here() == ["a.h5"]
    del loop
    assert open_here() == []


def test_a_call_in_another_thread_neither_closes_files_nor_takes_their_versions():
    started, finish = threading.Event(), threading.Event()

    def wait(index, train_id, data):
        started.set()
        finish.wait(60)

    other = threading.Thread(target=tm.map, args=(wait, range(1)), kwargs={"backend": "serial"})
    loop = iter(tm.hdf5("a.h5", "x"))
    next(loop)
    other.start()
    try:
        assert started.wait(60)
        assert open_here() == ["a.h5"]
        replace()
        with pytest.raises(tm.DataError, match="a.h5 was replaced"):
            list(loop)
    finally:
        finish.set()
        other.join()


@pytest.mark.parametrize("backend", ["serial", "threads", "processes"])
def test_a_call_within_a_kernel_has_its_own_files_and_versions(backend):
    source, inner = tm.hdf5("a.h5", "x"), tm.alloc(2)

    def kernel(index, train_id, data):
        if index == 0:
            inner[0] = total(tm.hdf5("b.h5", "x"))
            assert open_here() == ["a.h5"]
            tm.rng()  # The scope is that of this train again.
            replace()
            inner[1] = total(source)

    with pytest.raises(tm.DataError, match="a.h5 was replaced"):
        tm.map(kernel, source, backend=backend, workers=1)
    assert inner.tolist() == [3 * SHAPE[0], 2 * SHAPE[0]]
    assert open_here() == []


def test_many_loops_share_the_limit_on_open_files():
    paths = [f"{number}.h5" for number in range(most_files())]
    for path in paths:
        with h5py.File(path, "w") as file:
            file["x"] = np.zeros((1, 2))
    source = tm.hdf5(paths, "x")
    loops = [iter(source) for _ in range(8)]
    for loop in loops:
        next(loop)
    assert len(open_here()) < 3 * most_files()


def test_each_thread_has_its_own_memo_until_the_workspace_closes():
    made, release = [], threading.Event()
    ready = threading.Event()

    def in_thread():
        with workspace.active():
            made.append(weakref.ref(workspace.memo(threading.Event)))
        ready.set()
        release.wait(60)

    with Workspace() as workspace:
        made.append(weakref.ref(workspace.memo(threading.Event)))
        thread = threading.Thread(target=in_thread)
        thread.start()
        ready.wait(60)
        assert made[0]() is workspace.memo(threading.Event) is not made[1]() is not None
    gc.collect()
    alive = [memo() for memo in made]
    release.set()
    thread.join()
    assert alive == [None, None]
