"""Shares of many blocks, whose rows are looked up together and run as a flat list."""

import os
import signal

import extra_data
import h5py
import numpy as np
import pytest
from extra_data.components import AGIPD1M
from tuned import Tuned

import trainmap as tm
from trainmap import kernels

SHAPE = (64, 64)


@pytest.fixture(params=[1, 5])
def tuned(request):
    """Blocks of part of a train, and of several trains."""
    return Tuned(block_bytes=request.param << 15, ranges=2)


class Corner(tm.Step):
    """Gives a view of its input, and fails in its own way at one frame."""

    def __init__(self, bad=None, fault=None):
        self.bad, self.fault = bad, fault

    def __call__(self, data):
        if (data[:, 0, 0] == self.bad).any():
            self.fault()
        return {"corner": data[:, 0, 0]}


def write_stack(folder, dtypes=("<f4", "<f4", "<f4"), chunks=(1, *SHAPE)):
    frames = np.random.default_rng(0).integers(100, size=(90, *SHAPE)).astype(np.float32)
    frames[:, 0, 0] = np.arange(90)
    paths = [folder / f"{number}.h5" for number in range(3)]
    for path, part, dtype in zip(paths, np.split(frames, [31, 50]), dtypes, strict=True):
        with h5py.File(path, "w") as file:
            file.create_dataset("data", data=part.astype(dtype), chunks=chunks)
    return frames, paths


def corners_and_sum(tuned, source, step=None, **options):
    reducers = {"corner": tm.Collect("corner"), "total": tm.Sum()}
    return tuned.reduce(reducers, source.apply_frames(step or Corner()), **options)


@pytest.mark.parametrize("modules", [1, 2])
@pytest.mark.parametrize("gaps", [False, True])
def test_small_and_large_rows_of_a_detector_stay_with_their_trains(tuned, tmp_path, modules, gaps):
    options = {"trains": 30, "frames": 3, "module_shape": SHAPE, "trains_per_file": 7}
    tm.testing.write_run(tmp_path, modules=modules, gaps=gaps, **options)
    detector = AGIPD1M(extra_data.RunDirectory(tmp_path, parallelize=False))
    frames = detector["image.data"].ndarray(fill_value=np.nan).swapaxes(0, 1)
    cells = np.fmax.reduce(detector["image.cellId"].ndarray(fill_value=np.nan, astype=float))
    source = tm.trains(detector, mask_bits=0).apply_frames(kernels.LitPixels(0.1))
    reducers = {"lit": tm.Collect("lit"), "total": tm.Sum(by="cellId")}
    result = tuned.reduce(reducers, source, workers=2)
    lit = result["lit"]["value"]
    np.testing.assert_array_equal(lit, (frames > np.float32(0.1)).sum(axis=(1, 2, 3)))
    np.testing.assert_array_equal(lit["trainId"], detector["image.data"].train_id_coordinates())
    for cell in np.unique(cells):
        expected = np.nansum(frames[cells.ravel() == cell], axis=0, dtype=float)
        np.testing.assert_allclose(result["total"]["sum"].sel(cellId=cell), expected, rtol=1e-12)


@pytest.mark.parametrize("chunks", [None, (1, 64, 64), (4, 64, 64), (4, 32, 64), (2, 64, 48)])
@pytest.mark.parametrize("rows", [np.s_[:], np.s_[:40], np.s_[::2]])
def test_any_layout_order_and_region(tuned, tmp_path, chunks, rows):
    frames, paths = write_stack(tmp_path, ("<f4", ">f4", "<f4"), chunks)
    shuffled = tm.hdf5(paths, "data").roi(rows).shuffle(3)
    for source in (shuffled, tm.hdf5(paths, "data").roi(rows)):
        result = corners_and_sum(tuned, source, backend="serial")
        np.testing.assert_array_equal(result["corner"]["value"], source.train_ids)
        np.testing.assert_array_equal(result["total"]["sum"], frames[:, rows].sum(axis=0))


def refuse():
    raise ValueError("A bad frame.")


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("fault", [refuse, crash])
def test_a_fault_within_a_window_costs_its_train_alone(tuned, tmp_path, fault):
    frames, paths = write_stack(tmp_path)
    source = tm.hdf5(paths, "data")
    with pytest.warns(RuntimeWarning, match="1 train was skipped"):
        result = corners_and_sum(tuned, source, Corner(20, fault), on_error="skip", workers=2)
    assert list(result.report.skipped) == [20]
    np.testing.assert_array_equal(result["corner"]["value"], np.delete(np.arange(90), 20))
    np.testing.assert_array_equal(result["total"]["sum"], np.delete(frames, 20, 0).sum(axis=0))


def test_a_file_that_is_cut_short_within_a_window_is_named(tuned, tmp_path):
    paths = write_stack(tmp_path)[1]
    step = Corner(3, lambda: os.truncate(paths[0], 100_000))
    with pytest.raises(tm.DataError, match=r"0\.h5 is truncated"):
        corners_and_sum(tuned, tm.hdf5(paths, "data"), step, backend="serial")


def test_a_cold_run_has_the_next_share_fetched_while_this_one_is_worked_on(tmp_path, monkeypatch):
    frames = np.arange(40.0, dtype="f4").repeat(1 << 16).reshape(40, 256, 256)
    with h5py.File(tmp_path / "cold.h5", "w") as file:
        starts = file.create_dataset("x", data=frames).id.get_offset() + (np.arange(40) << 18)
    seen, hinted_after = [], {}

    class Notes(tm.Step):
        def __call__(self, data):
            seen.extend(data[:, 0, 0].tolist())
            return data

    def note_hint(file, start, length, advice):
        hinted_after.setdefault(int(starts.searchsorted(start)), len(seen))

    monkeypatch.setattr("trainmap.engine.windows.DiskUse.has_grown", lambda self: True)
    monkeypatch.setattr("trainmap.functors.h5.direct.in_memory", lambda *_: False)
    monkeypatch.setattr(os, "posix_fadvise", note_hint)
    source = tm.hdf5(tmp_path / "cold.h5", "x").apply_frames(Notes())
    total = Tuned(ranges=4).reduce({"s": tm.Sum()}, source, backend="serial")["s"]["sum"]
    np.testing.assert_array_equal(total, frames.sum(axis=0))
    assert [hinted_after[first] for first in (10, 20, 30)] == [0, 10, 20]


def test_a_hint_leaves_an_unreadable_train_to_on_error(monkeypatch):
    def unreadable(ids):
        if (ids == 99).any():
            raise tm.DataError("The modules disagree.")
        return ids

    monkeypatch.setattr("trainmap.engine.windows.DiskUse.has_grown", lambda self: True)
    pulses = tm.trains(np.array([0, 4, 0, 99, 0, 4]), rows_per_train=2).apply_frames(unreadable)
    source = tm.trains({"data": tm.trains(np.arange(6), rows_per_train=2), "pulseId": pulses})
    with pytest.warns(RuntimeWarning, match="1 train was skipped"):
        result = tm.reduce({"s": tm.Sum()}, source.pulses([4]), on_error="skip", backend="serial")
    assert result["s"]["sum"] == 1 + 5
