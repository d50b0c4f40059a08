"""The reducers on a detector's files."""

import extra_data
import fork_server
import numpy as np
import pytest
from extra_data.components import AGIPD1M
from tuned import Tuned

import trainmap as tm

pytestmark = pytest.mark.filterwarnings("ignore:Falling back to raw")


def open_detector(folder):
    return AGIPD1M(extra_data.RunDirectory(folder, parallelize=False))


def test_a_median_of_a_run_beyond_the_memory_with_gaps(tmp_path):
    options = {"trains": 60, "frames": 3, "modules": [1, 5], "module_shape": (64, 128)}
    tm.testing.write_run(tmp_path, "agipd", "dark", gaps=True, **options)
    detector = open_detector(tmp_path)
    frames = detector["image.data"].ndarray(fill_value=np.nan, astype=float)[:, :, 0]
    cells = np.fmax.reduce(detector["image.cellId"].ndarray(fill_value=np.nan, astype=float))
    source = tm.trains(detector).roi(np.s_[0])
    reducers = {"median": tm.Median(by="cellId"), "max": tm.Max(by="cellId")}
    tuned = Tuned(large_kept=1, block_bytes=1 << 16)
    result = tuned.reduce(reducers, source, memory=frames.size, workers=2)
    assert result.report.bytes_read > frames.size
    for cell in np.unique(cells):
        own = frames[:, cells.ravel() == cell]
        np.testing.assert_array_equal(
            result["median"]["median"].sel(cellId=cell), np.nanmedian(own, 1)
        )
        np.testing.assert_array_equal(result["max"]["max"].sel(cellId=cell), np.nanmax(own, 1))
    assert result["median"]["module"].values.tolist() == [1, 5]


def test_the_brightest_frames_and_the_steps_are_those_planted(tmp_path):
    options = {"trains": 24, "module_shape": (16, 16), "rate": 1, "peaks": False, "moving": True}
    truth = tm.testing.write_run(tmp_path, "agipd", "photons", **options)
    run = extra_data.RunDirectory(tmp_path, parallelize=False)
    reducers = {
        "top": tm.TopK("det", k=int(truth.hits.sum())),
        "rows": tm.Count("det.pulseId", by=tm.Steps("delay")),
    }
    result = tm.reduce(reducers, {"det": AGIPD1M(run), "delay": run[truth.motor]})
    train, frame = truth.hits.nonzero()
    found = zip(result["top"]["trainId"].values, result["top"]["pulseId"].values, strict=True)
    assert set(found) == set(zip(truth.train_ids[train], truth.pulse_ids[frame], strict=True))
    np.testing.assert_allclose(result["rows"]["delay"], truth.delays, atol=0.01)
    np.testing.assert_array_equal(result["rows"]["count"], 4 * np.bincount(truth.step + 1)[1:])


@pytest.mark.parametrize("kind", ["photons", "corrected"])
def test_a_histogram_takes_one_module_at_a_time(tmp_path, kind):
    options = {"trains": 9, "frames": 3, "modules": [1, 5], "module_shape": (64, 128), "rate": 1}
    tm.testing.write_run(tmp_path, "agipd", kind, gaps=True, **options)
    detector = open_detector(tmp_path)
    frames, mask, cells = (
        detector[f"image.{key}"].ndarray(fill_value=np.nan, astype=float)
        for key in ("data", "mask", "cellId")
    )
    assert (mask > 0).any()
    frames[mask != 0] = np.nan
    cells = np.fmax.reduce(cells).ravel()
    bins = {"bins": 8, "range": (-0.25, 3.75)}
    job = {"n": tm.Histogram(by="cellId", **bins), "w": tm.Histogram(weights="cellId", **bins)}
    tuned = Tuned(block_bytes=1 << 16)
    assert "2 modules in turn" in str(tuned.plan(job, detector))
    result = tuned.reduce(job, detector, workers=2)
    expected = [np.histogram(frames[:, cells == cell], **bins)[0] for cell in np.unique(cells)]
    np.testing.assert_array_equal(result["n"]["count"], expected)
    np.testing.assert_array_equal(result["w"]["count"], np.unique(cells) @ expected)
    assert result["n"]["bin"].attrs.get("units") == tm.trains(detector).fields["data"].units


COMPILED_BY_THE_PLAN = """
import sys, extra_data, trainmap as tm
from extra_data.components import AGIPD1M

def compiled():
    modules = [m for name, m in sys.modules.items() if name.startswith("trainmap.reducers.")]
    loops = [x for m in modules for x in vars(m).values() if type(x).__name__ == "_Loop"]
    return {(x.__name__, s) for x in loops if x._compiled for s in x._compiled.signatures}

source = AGIPD1M(extra_data.RunDirectory("run", parallelize=False))
reducers = dict(enumerate([
    tm.Max(), tm.Median(by="cellId"), tm.Quantile(q=[0.1, 0.9]), tm.TopK(), tm.Covariance(),
    tm.Histogram(bins=5, range=(0, 9)), tm.Histogram(bins=[0, 1, 9], per_pixel=True),
    tm.Ratio("data", "pulseId"),
]))
tm.plan(reducers, source)
before = compiled()
tm.reduce(reducers, source, backend="serial")
print(len(before) > 8, compiled() - before)
"""


@pytest.mark.parametrize("kind", ["raw", "corrected"])
def test_workers_inherit_every_compiled_loop(tmp_path, kind):
    tm.testing.write_run(tmp_path / "run", "agipd", kind, module_shape=(4, 4))
    assert fork_server.output_of(COMPILED_BY_THE_PLAN, tmp_path) == "True set()\n"
