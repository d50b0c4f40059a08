"""Real faults, injected. Kernels that must be ended sleep far longer than a test may take."""

import ctypes
import os
import signal
import threading
import time
import traceback

import h5py
import numpy as np
import pytest
from leaks import nothing_left, wait_until

import trainmap as tm

FOREVER = 3600
LOCAL = ["processes", "threads", "serial"]
DEATHS = {
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGSEGV": lambda: ctypes.string_at(0),
    "code 3": lambda: os._exit(3),
}


@pytest.fixture(autouse=True)
def tidy():
    with nothing_left():
        yield


@pytest.fixture
def source():
    rows = np.random.default_rng(0).normal(1e6, 1, (600, 3))
    return tm.trains(rows, train_ids=1000 + np.arange(600))


def at(train, fault):
    def kernel(index, train_id, data):
        if train_id == train:
            fault()
        return data

    return kernel


def fail(error):
    def fault():
        raise error

    return fault


def once(fault):
    done = tm.alloc((), bool)

    def first_time():
        if not done:
            done[()] = True
            fault()

    return first_time


def text(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize("backend", LOCAL)
@pytest.mark.parametrize("verb", ["map", "apply", "apply_frames"])
def test_exception_comes_back_with_its_train(source, backend, verb):
    def faulty_kernel(index, train_id, data):
        return {}["absent"] if train_id == 1307 else data

    [(_, _, row)] = source.by_id(1307)

    def faulty_frames(rows):
        return {}["absent"] if (rows == row).all(axis=1).any() else rows

    steps = {
        "apply": source.apply(faulty_kernel),
        "apply_frames": source.apply_frames(faulty_frames),
    }
    with pytest.raises(KeyError, match="absent") as caught:
        if verb == "map":
            tm.map(faulty_kernel, source, backend=backend, workers=2)
        else:
            tm.reduce({"s": tm.Sum()}, steps[verb], backend=backend, workers=2)
    [note] = caught.value.__notes__
    assert "index 307, train 1307" in note and "backend='serial', only=307" in note
    assert "in faulty_" in text(caught.value)


def test_the_advice_replays_that_train_alone(source):
    seen = []
    report = tm.map(lambda *train: seen.append(train[:2]), source, backend="serial", only=307)
    assert seen == [(307, 1307)] and report.processed == 1


def test_an_error_on_the_first_train_names_the_callers_index(source):
    with pytest.raises(ZeroDivisionError) as caught:
        tm.reduce({"s": tm.Sum()}, source.apply(at(1005, lambda: 1 / 0))[5:])
    assert "index 0, train 1005" in caught.value.__notes__[0]


def test_a_train_that_is_not_selected_cannot_fail(source):
    chosen = source.apply(at(1000, lambda: 1 / 0))[1:]
    assert tm.reduce({"s": tm.Sum()}, chosen).report.processed == 599


def test_the_others_stop_after_their_train():
    begun, ended = tm.alloc(1000, bool), tm.alloc(1000, bool)

    def kernel(index, train_id, data):
        if index == 0:
            wait_until(begun.any)
            raise ValueError
        begun[index] = True
        time.sleep(0.3)
        ended[index] = True

    with pytest.raises(ValueError):
        tm.map(kernel, range(1000), workers=2)
    assert (begun == ended).all() and 1 <= begun.sum() < 100


class TwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Formats(Exception):
    def __init__(self, name):
        super().__init__(f"no {name}")


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (TwoArguments("salt", "pepper"), "TwoArguments: salt and pepper"),
        (ValueError("held", threading.Lock()), "held"),
        (SystemExit("enough"), "SystemExit: enough"),
    ],
)
def test_what_cannot_travel_becomes_a_kernel_error(source, error, words):
    with pytest.raises(tm.KernelError, match=words) as caught:
        tm.map(at(1007, fail(error)), source)
    assert "train 1007" in caught.value.__notes__[0] and "in fault" in text(caught.value)


@pytest.mark.parametrize("backend", LOCAL)
def test_awkward_exceptions_keep_their_type_and_text(source, backend):
    for error in (Formats("salt"), StopIteration("early"), OSError(2, "gone", "a.h5")):
        with pytest.raises(type(error)) as caught:
            tm.map(at(1007, fail(error)), source, backend=backend)
        assert str(caught.value) == str(error)


@pytest.mark.parametrize("death", DEATHS)
def test_a_dead_worker_is_named(source, death):
    def kernel(index, train_id, data):
        if index == 0:
            time.sleep(FOREVER)
        if index == 77:
            DEATHS[death]()

    with pytest.raises(tm.WorkerDied, match=f"index 77, train 1077.*{death}") as caught:
        tm.map(kernel, source, workers=2)
    assert ("memory" in str(caught.value)) == (death != "code 3")
    assert ("in kernel" in str(caught.value)) == (death == "SIGSEGV")
    assert tm.map(lambda *train: None, source).processed == 600


def test_a_death_is_seen_while_a_child_of_the_worker_lives_on(source):
    pid = tm.alloc((), int)

    def fault():
        pid[()] = child = os.fork() or time.sleep(FOREVER)
        os._exit(child % 2 + 1)

    try:
        with pytest.raises(tm.WorkerDied):
            tm.map(at(1007, fault), source)
    finally:
        os.kill(int(pid), signal.SIGKILL)


@pytest.mark.parametrize("death", DEATHS)
def test_a_reduction_replays_to_the_same_bits(source, death):
    reducers = {"m": tm.MeanStd(), "c": tm.Collect()}
    clean = tm.reduce(reducers, source.apply(at(-1, None)), workers=1)
    result = tm.reduce(reducers, source.apply(at(1307, once(DEATHS[death]))), workers=2)
    assert result["m"].equals(clean["m"]) and result["c"].equals(clean["c"])
    [replay] = result.report.replays
    assert "train 1307" in replay and death in replay and "replayed" in repr(result.report)


def test_an_idempotent_map_replays(source):
    out, fault = tm.alloc(600), at(1307, once(DEATHS["SIGKILL"]))

    def kernel(index, train_id, data):
        out[index] = fault(index, train_id, data)[0]

    assert len(tm.map(kernel, source, idempotent=True).replays) == 1
    assert out.tolist() == [data[0] for _, _, data in source]


def deadly_rows(source, train, fault):
    [(_, _, marked)] = source.by_id(train)

    def step(rows):
        if (rows == marked).all(axis=1).any():
            fault()
        return rows

    return source.apply_frames(step)


def test_replays_are_bounded_and_find_the_train_in_a_block(source):
    tries = tm.alloc((), int, per_worker=tm.default_workers())

    def fault():
        tries[tm.worker_id()] += 1
        os._exit(1)

    with pytest.raises(tm.WorkerDied, match="train 1307,.*tried 4 times"):
        tm.reduce({"s": tm.Sum()}, deadly_rows(source, 1307, fault))
    assert tries.sum() == 4


def test_timeout_names_the_train(source):
    def hang():
        time.sleep(FOREVER)

    for call in (
        lambda: tm.map(at(1307, hang), source, timeout=1),
        lambda: tm.reduce({"s": tm.Sum()}, deadly_rows(source, 1307, hang), timeout=1),
    ):
        with pytest.raises(TimeoutError, match="index 307, train 1307.*timeout") as caught:
            call()
        assert isinstance(caught.value, tm.WorkerDied) and "in hang" in str(caught.value)
    with pytest.raises(ValueError, match="backend='processes'"):
        tm.map(print, source, timeout=1, backend="threads")


FAULTS = {"raise": lambda: 1 / 0, "die": DEATHS["SIGKILL"], "hang": lambda: time.sleep(FOREVER)}


@pytest.mark.parametrize("fault", FAULTS)
def test_map_skips_and_runs_the_rest_once(source, fault):
    calls, faulty = tm.alloc(600, int), at(1307, FAULTS[fault])

    def kernel(index, train_id, data):
        calls[index] += 1
        faulty(index, train_id, data)

    with pytest.warns(RuntimeWarning, match="1 train was skipped"):
        report = tm.map(kernel, source, on_error="skip", timeout=2 if fault == "hang" else None)
    assert list(report.skipped) == [1307] and report.processed == 599 and (calls == 1).all()


@pytest.mark.parametrize("by_cell", [False, True])
@pytest.mark.parametrize("fault", ["raise", "die"])
def test_no_part_of_a_skipped_train_reaches_a_result(fault, by_cell):
    """Only the train's last frame is bad, so its others have been taken in by then."""
    frames = np.random.default_rng(1).integers(0, 100, (8 * 12, 1 << 17)).astype(np.float32)
    frames[[12 * 3 - 1, 12 * 6 - 1], 0] = -1
    cells = np.tile(np.arange(12), 8)

    def step(rows):
        if (rows[:, 0] < 0).any():
            FAULTS[fault]()
        return rows

    fields = {"data": frames, "cell": cells}
    joined = tm.trains({key: tm.trains(value, rows_per_train=12) for key, value in fields.items()})
    reducers = {"s": tm.Sum(by="cell" if by_cell else None), "cells": tm.Collect("cell")}
    with pytest.warns(RuntimeWarning, match="2 trains were skipped"):
        result = tm.reduce(reducers, joined.apply_frames(step), on_error="skip", workers=2)
    good = np.delete(frames.reshape(8, 12, -1), [2, 5], axis=0)
    assert list(result.report.skipped) == [2, 5]
    np.testing.assert_array_equal(result["s"]["sum"], good.sum(axis=0 if by_cell else (0, 1)))
    assert set(result["cells"]["trainId"].values) == {0, 1, 3, 4, 6, 7}


def test_a_corrupt_chunk_costs_its_train_alone(tmp_path):
    rows = np.random.default_rng(2).integers(0, 9, (40, 50))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", data=rows, chunks=(1, 50), compression="gzip")
        offset = dataset.id.get_chunk_info(13).byte_offset
    with open(tmp_path / "a.h5", "r+b") as file:
        file.seek(offset + 5)
        file.write(b"\xff" * 12)
    source = tm.hdf5(tmp_path / "a.h5", "x", rows_per_train=2)
    with pytest.raises(tm.DataError, match="a.h5") as caught:
        tm.reduce({"s": tm.Sum()}, source)
    assert "train 6" in caught.value.__notes__[0]
    with pytest.warns(RuntimeWarning):
        result = tm.reduce({"s": tm.Sum()}, source, on_error="skip")
    assert "a.h5" in result.report.skipped[6]
    np.testing.assert_array_equal(result["s"]["sum"], np.delete(rows, [12, 13], 0).sum(0))


def test_map_skips_a_train_that_kills_the_reader_of_its_block(source):
    calls = tm.alloc(600, int)

    def kernel(index, train_id, data):
        calls[index] += 1

    with pytest.warns(RuntimeWarning, match="1 train was skipped"):
        report = tm.map(kernel, deadly_rows(source, 1307, DEATHS["code 3"]), on_error="skip")
    assert list(report.skipped) == [1307] and calls.tolist() == [1] * 307 + [0] + [1] * 292


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_an_outcome_that_cannot_be_loaded_leaves_nothing(source):
    with pytest.raises(ValueError, match="not a number"):
        tm.reduce({"c": tm.Collect()}, source.apply(lambda *train: Unloadable()), workers=2)
