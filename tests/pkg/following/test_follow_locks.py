"""A follower never stands in the way of the recording, and still waits for it."""

import fcntl
import os

import h5py
import numpy as np
import pytest
from arriving import MOTOR, QUICK, Arriving

import trainmap as tm

pytestmark = pytest.mark.skipif("HDF5_USE_FILE_LOCKING" in os.environ, reason="it overrules h5py")


def lock_as_a_writer(paths):
    """Raises `BlockingIOError` if any reader has one of the files locked."""
    for path in paths:
        with open(path) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("backend", ["serial", "processes"])
def test_a_file_can_be_opened_for_writing_while_hdf5_reads_it(tmp_path, backend):
    path = tmp_path / "data_0.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.ones((8, 4)), compression="lzf")

    def step(index, train_id, row):
        lock_as_a_writer([path])
        return row

    def source(files):
        return tm.hdf5(files, "x").apply(step)

    options = {"idle": 0, "backend": backend, "workers": 1, "_pace": QUICK}
    *_, last = tm.follow({"sum": tm.Sum()}, tmp_path / "data_*.h5", source=source, **options)
    assert last["sum"]["sum"].values.tolist() == [8] * 4
    with h5py.File(path), pytest.raises(BlockingIOError):  # HDF5's default is back.
        lock_as_a_writer([path])


def test_extra_data_takes_no_lock_either(tmp_path):
    run = Arriving(tmp_path)
    run.bring("DA01")

    def source(opened):
        opened[MOTOR].ndarray()
        lock_as_a_writer(run.folder.iterdir())
        return opened[MOTOR]

    for result in run.follow({"sum": tm.Sum()}, source=source):
        lock_as_a_writer(run.folder.iterdir())
        trains = result.report.processed
    assert trains == 16


def test_a_file_waits_while_a_writer_holds_its_lock(tmp_path):
    for number in range(2):
        with h5py.File(tmp_path / f"data_{number}.h5", "w") as file:
            file["x"] = np.ones(4)
    options = {"every": 0, "idle": 0.1, "backend": "serial", "_pace": QUICK}
    results = tm.follow({"sum": tm.Sum()}, tmp_path / "data_*.h5", **options)
    with open(tmp_path / "data_1.h5") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert next(results).report.processed == 4
    assert next(results).report.processed == 8
