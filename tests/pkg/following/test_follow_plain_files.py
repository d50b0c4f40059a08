import h5py
import numpy as np
import pytest
from arriving import QUICK, assert_same

import trainmap as tm

REDUCERS = {"sum": tm.Sum(), "rows": tm.Collect()}


def write(folder, number, ids=None):
    with h5py.File(folder / f"data_{number}.h5", "w") as file:
        file["values"] = 10 * number + np.arange(4)
        file["ids"] = 100 + 4 * number + np.arange(4) if ids is None else ids


def follow(folder, source):
    options = {"every": 0, "idle": 0.1, "backend": "serial", "_pace": QUICK}
    return tm.follow(REDUCERS, folder / "data_*.h5", source=source, **options)


def reduce(folder, source):
    return tm.reduce(REDUCERS, source(str(folder / "data_*.h5")), backend="serial")


@pytest.mark.parametrize("options", [{}, {"train_ids": "ids"}, {"rows_per_train": 2}], ids=str)
def test_each_update_gets_the_new_files(tmp_path, options):
    given = []

    def source(files):
        given.append(len(files))
        return tm.hdf5(files, "values", **options)

    results = follow(tmp_path, source)
    for numbers in (range(9), [9], [10, 11]):
        for number in numbers:
            write(tmp_path, number)
        next(results)
    (last,) = results
    assert given == [9, 1, 2, 12]
    assert_same(last, reduce(tmp_path, source))
    assert last.report.replays == []


def values(files):
    return tm.hdf5(files, "values")


def test_files_wait_for_one_that_is_open_or_absent(tmp_path):
    results = follow(tmp_path, values)
    for number in (0, 1, 2, 4):
        write(tmp_path, number)
    with h5py.File(tmp_path / "data_1.h5", "r+"):
        report = next(results).report
    assert (report.processed, report.waiting) == (4, {"data_1.h5 to be finished": []})
    report = next(results).report
    assert (report.processed, list(report.waiting)) == (12, ["the file before data_4.h5 to appear"])
    write(tmp_path, 3)
    *_, last = results
    assert_same(last, reduce(tmp_path, values))
    assert last.report.replays == []


def test_a_file_that_belongs_before_the_others(tmp_path):
    results = follow(tmp_path, values)
    write(tmp_path, 1)
    next(results)
    write(tmp_path, 0)
    *_, last = results
    assert_same(last, reduce(tmp_path, values))


def test_a_train_that_goes_on_in_the_next_file(tmp_path):
    def source(files):
        return tm.hdf5(files, "values", train_ids="ids", rows_per_train="auto")

    results = follow(tmp_path, source)
    for number in range(4):
        write(tmp_path, number, ids=(4 * number + np.arange(4)) // 3)
        next(results)
    *_, last = results
    assert_same(last, reduce(tmp_path, source))


def scaled_in_a_step(files):
    return values(files).apply(lambda index, train_id, data: data * np.load("gain.npy"))


def scaled_in_the_source(files):
    gain = np.load("gain.npy")
    return values(files).apply(lambda index, train_id, data: data * gain)


@pytest.mark.parametrize("source", [scaled_in_a_step, scaled_in_the_source])
def test_a_checkpoint_notices_a_file_that_the_users_code_reads(tmp_path, monkeypatch, source):
    def follow_on():
        options = {"idle": 0, "backend": "serial", "checkpoint": "job", "_pace": QUICK}
        return list(tm.follow(REDUCERS, "data_*.h5", source=source, **options))[-1]

    monkeypatch.chdir(tmp_path)
    np.save("gain.npy", 2.0)
    write(tmp_path, 0)
    follow_on()
    write(tmp_path, 1)
    assert follow_on().report.resumed == 0.5
    np.save("gain.npy", 3.0)
    if source is scaled_in_a_step:
        with pytest.raises(tm.CheckpointError, match="gain.npy"):
            follow_on()
    else:
        assert_same(follow_on(), reduce(tmp_path, source))
