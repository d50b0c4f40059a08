"""Saving and loading results."""

import dataclasses
import errno
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from disk_faults import full_disk, in_child
from reducer_cases import Case

import trainmap as tm

FORMATS = Path(__file__).resolve().parents[2] / "formats"


def run(reducers, source):
    return tm.reduce(reducers, source, backend="serial")


def assert_identical(found, expected):
    assert list(found) == list(expected)
    assert found.report == expected.report
    for name, dataset in expected.items():
        xarray.testing.assert_identical(found[name], dataset)
        assert found[name].dtypes == dataset.dtypes
        assert found[name].coords.dtypes == dataset.coords.dtypes


@pytest.mark.parametrize("by", [None, "both"])
def test_every_reducer_comes_back_and_opens_in_xarray_and_h5py(tmp_path, by):
    case = Case(0, "uint16", by=by)
    result = run(case.reducers(), case.source)
    result.save(tmp_path / "all.h5")
    assert_identical(tm.load(tmp_path / "all.h5"), result)
    for name, dataset in result.items():
        opened = xarray.load_dataset(tmp_path / "all.h5", group=name, engine="h5netcdf")
        xarray.testing.assert_identical(opened, dataset)
    with h5py.File(tmp_path / "all.h5") as file:
        np.testing.assert_array_equal(file["MeanStd/std"], result["MeanStd"]["std"])


@pytest.mark.parametrize(
    "values",
    [
        np.array([True, False]),
        np.array(["on", "öff", ""]),
        np.array(["a\0b", "\udc80"]),
        np.array([b"\xff", b"ab"]),
        np.array([2**70 + 1, -3, np.nan], object),
        np.array([2**64 - 1], np.uint64),
        np.array([1.5, np.nan], np.float16),
        np.array([1, 2], ">i4"),
        np.array([1 + 2j]),
        np.array(["2024-01-02T03:04:05", "NaT"], "M8[s]"),
        np.array([5], "m8[ms]"),
        np.array("alone"),
        np.array(2**70, object),
        np.empty((0, 3)),
        np.empty(0, "U3"),
    ],
    ids=lambda values: f"{values.dtype}{values.shape}",
)
def test_types_come_back(tmp_path, values):
    dataset = xarray.Dataset({"value": (("a", "b")[: values.ndim], values)})
    result = tm.Result({"x": dataset}, tm.Report(trains=1, processed=1))
    result.save(tmp_path / "x.h5")
    assert_identical(tm.load(tmp_path / "x.h5"), result)
    opened = xarray.load_dataset(tmp_path / "x.h5", group="x", engine="h5netcdf")["value"]
    assert opened.shape == values.shape
    if values.dtype.kind in "biufcM":
        np.testing.assert_array_equal(opened, values)


def test_awkward_names_attributes_and_reports_come_back(tmp_path):
    label = "SA1/XGM:output pulse%20"
    source = {"data": np.arange(3), label: np.array(["a", "b", "a"])}
    names = ["a/b", "a%2Fb", "", ".", "1", 1, ("x", 2), "Größe x", "report"]
    result = run({n: tm.Sum(by=label) for n in names} | {"rows": tm.Collect(by=label)}, source)
    notes = {"dtype": "bool", "CLASS": None, "grid": np.eye(2), "run": np.int32(4), 7: True}
    result["1"].attrs.update(notes)
    result["1"]["sum"].attrs.update(notes, scale_factor=2)
    result.report = dataclasses.replace(
        result.report, skipped={2**63: "bad", "7": "worse"}, missing=list(range(50_000))
    )
    result.save(tmp_path / "x.h5")
    assert_identical(tm.load(tmp_path / "x.h5"), result)
    for group in ("a%2Fb", "1", "Größe x"):
        opened = xarray.load_dataset(tmp_path / "x.h5", group=group, engine="h5netcdf")
        assert opened["sum"].values.tolist() == [2, 1]


def test_a_file_is_replaced_only_on_request(tmp_path):
    first, second = (run({"s": tm.Sum()}, np.arange(n)) for n in (3, 4))
    first.save(tmp_path / "s.h5")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        second.save(tmp_path / "s.h5")
    assert_identical(tm.load(tmp_path / "s.h5"), first)
    second.save(tmp_path / "s.h5", overwrite=True)
    assert_identical(tm.load(tmp_path / "s.h5"), second)


@pytest.mark.parametrize("room", [100, 3_000, 50_000])
def test_a_full_disk_leaves_the_old_file(tmp_path, room):
    small, large = (run({"s": tm.Sum()}, np.ones((2, n))) for n in (1, 50_000))
    small.save(tmp_path / "s.h5")

    def save():
        with full_disk(room):
            large.save(tmp_path / "s.h5", overwrite=True)

    code, error = in_child(save)
    assert (code, error.errno) == (0, errno.EFBIG)
    assert "Cannot write" in str(error)
    assert os.listdir(tmp_path) == ["s.h5"]
    assert_identical(tm.load(tmp_path / "s.h5"), small)


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "x.h5"
    with pytest.raises(FileNotFoundError):
        tm.load(path)
    run({"s": tm.Sum()}, np.full((1, 100), 1.25)).save(path)
    good = path.read_bytes()
    flipped = good.replace(np.float64(1.25).tobytes(), np.float64(1.5).tobytes(), 1)
    for damaged in (b"", b"text", good[: len(good) // 2], flipped):
        path.write_bytes(damaged)
        with pytest.raises(tm.DataError, match="x.h5 is damaged"):
            tm.load(path)
    path.write_bytes(good)
    with h5py.File(path, "a") as file:
        file.attrs["version"] = 99
    with pytest.raises(tm.DataError, match="version 99.*Upgrade"):
        tm.load(path)
    h5py.File(path, "w").close()
    with pytest.raises(tm.DataError, match="not written by Result.save"):
        tm.load(path)


def test_a_file_of_version_1_opens_and_combines():
    old = tm.load(FORMATS / "result-1.h5")
    assert old["noise/dark"]["mean"].to_series().to_dict() == {"off": 2.0, "on": 10.0}
    assert old["total"]["sum"].item() == 3 * 2**62
    assert old["hits"]["value"].values.tolist() == [True, False, True]
    assert old.report.processed == 3
    assert tm.combine([old, old])["total"]["sum"].item() == 6 * 2**62


def test_a_pipe_and_a_claim_beyond_the_memory_are_refused(tmp_path):
    result = run({"s": tm.Sum()}, np.ones((2, 3)))
    os.mkfifo(tmp_path / "pipe")
    for use in (tm.load, result.save):
        with pytest.raises(tm.DataError, match="is a pipe"):
            use(tmp_path / "pipe")
    result.save(tmp_path / "x.h5")
    with h5py.File(tmp_path / "x.h5", "a") as file:
        del file["s/sum"], file["s/count"], file["s/dim_0"]
        scale = file["s"].create_dataset("dim_0", (10**15,), "f4", chunks=(10,))
        scale.make_scale()
        for name in ("sum", "count"):
            file["s"].create_dataset(name, (10**15,), "f8", chunks=(10,)).dims[0].attach_scale(
                scale
            )
    with pytest.raises(tm.DataError, match="x.h5 claims .* limit"):
        tm.load(tmp_path / "x.h5")
