"""Computed flags, labels and weights that a pass of their own works out ahead of large states."""

import h5py
import numpy as np
import pytest
from tuned import Tuned

import trainmap as tm

TRAINS, CELLS, SHAPE = 10, 4, (32, 16)
FRAMES = np.random.default_rng(0).random((TRAINS * CELLS, *SHAPE))
BRIGHT = FRAMES.sum(axis=(1, 2))
HIT = BRIGHT > 256
CELL = np.arange(len(FRAMES)) % CELLS
NODE = Tuned(large_run=0, large_state=8000, large_kept=8000, piece_bytes=1024, node_workers=16)
SERIAL = {"backend": "serial"}


class Judge(tm.Step):
    def __call__(self, data):
        self.tally("judged", len(data))
        if (data < 0).any():
            raise ValueError("A bad frame.")
        bright = data.sum(axis=(1, 2))
        unsure = np.ma.MaskedArray(bright > 256, bright > 262)
        return {"bright": bright, "hit": bright > 256, "unsure": unsure}


def judged(folder, frames=FRAMES):
    with h5py.File(folder / "frames.h5", "w") as file:
        file["data"], file["cell"] = frames, CELL
    source = tm.hdf5(folder / "frames.h5", ["data", "cell"], rows_per_train=CELLS)
    return source.apply_frames(Judge(), field="data")


def test_a_median_of_hits_reads_the_run_once_and_the_hits_again(tmp_path):
    source, job = judged(tmp_path), {"m": tm.Median(where="hit")}
    assert "ahead" in repr(NODE.plan(job, source))
    for options in (SERIAL, {"workers": 2}):
        result = NODE.reduce(job, source, **options)
        np.testing.assert_array_equal(result["m"]["median"], np.median(FRAMES[HIT], axis=0))
        assert result.report.passes == 2 and result.report.counted == {"judged": len(FRAMES)}
        assert result.report.bytes_read == pytest.approx(FRAMES.nbytes + FRAMES[HIT].nbytes, 0.01)


@pytest.mark.parametrize("frames", [np.s_[:], np.s_[1:]])
def test_flags_labels_and_weights_give_what_one_pass_gives(tmp_path, frames):
    source = judged(tmp_path).frames(frames)
    job = {
        "median": tm.Median(where="unsure"),
        "weighted": tm.MeanStd(by=["cell", "hit"], weights="bright"),
        "listed": tm.Collect("bright", where="hit"),
    }
    assert "ahead" in repr(NODE.plan(job, source))
    ahead, plain = NODE.reduce(job, source, **SERIAL), tm.reduce(job, source, **SERIAL)
    assert plain.report.passes == 1 and ahead.report.unlabelled == plain.report.unlabelled != {}
    assert ahead.report.counted == plain.report.counted
    assert ahead["median"].equals(plain["median"]) and ahead["listed"].equals(plain["listed"])
    for name, values in plain["weighted"].items():
        np.testing.assert_allclose(ahead["weighted"][name], values)


def test_a_train_that_fails_ahead_is_left_out(tmp_path):
    frames = FRAMES.copy()
    frames[3 * CELLS + 1] = -1
    source, job = judged(tmp_path, frames), {"m": tm.Median(where="hit")}
    with pytest.warns(RuntimeWarning, match="skipped"):
        result = NODE.reduce(job, source, on_error="skip", **SERIAL)
    kept = np.arange(len(FRAMES)) // CELLS != 3
    np.testing.assert_array_equal(result["m"]["median"], np.median(FRAMES[HIT & kept], axis=0))
    assert list(result.report.skipped) == [3] and result.report.counted == {"judged": kept.sum()}


class CountsTheRest(tm.Sum):
    _unchosen_are = "left out"


def test_rows_that_stay_unread_still_count_as_left_out(tmp_path):
    flags = tm.trains(HIT, rows_per_train=CELLS)
    source = tm.trains({"data": judged(tmp_path).select("data"), "hit": flags})
    report = tm.reduce({"s": CountsTheRest("data", where="hit")}, source, **SERIAL).report
    assert report.bytes_read < 0.6 * FRAMES.nbytes and report.counted == {"left out": (~HIT).sum()}


def test_a_checkpoint_resumes_with_the_pass_ahead_that_it_was_begun_with(tmp_path):
    source, job = judged(tmp_path), {"m": tm.Median(where="hit")}
    options = {"checkpoint": tmp_path / "c", "checkpoint_every": 0, **SERIAL}
    results = NODE.watch(job, source, every=0, **options)
    next(results)
    results.close()
    for resumed in (1 / 8, 1):
        result = tm.reduce(job, source, **options)  # This would plan no such pass itself.
        assert result.report.resumed == resumed and result.report.passes == 2
        assert result.report.counted == {"judged": len(FRAMES)}
        np.testing.assert_array_equal(result["m"]["median"], np.median(FRAMES[HIT], axis=0))
