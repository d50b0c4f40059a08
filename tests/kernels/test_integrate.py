"""The error of a pooled profile, and the frames that it leaves out."""

import numpy as np
import pytest

import trainmap as tm
from trainmap import kernels

pyFAI = pytest.importorskip("pyFAI")

SHAPE = (6, 6)


def step(npt=3, **options):
    config = {"dist": 0.1, "poni1": 0, "poni2": 0, "pixelsize1": 1e-3, "pixelsize2": 1e-3}
    return kernels.Azimuthal(pyFAI.load(config | {"wavelength": 1e-10}), npt, **options)


def integrate(source, **options):
    return kernels.integrate(source, step(), backend="serial", **options)


def drifting(rng, trains, drift, frames=8):
    """Photon counts, of which all frames of a train share one brightness."""
    brightness = 20 * (1 + drift * rng.normal(size=trains)).repeat(frames)
    counts = rng.poisson(brightness[:, None, None], (trains * frames, *SHAPE)).astype("f4")
    counts[rng.random(counts.shape) < 0.1] = np.nan
    return tm.trains(counts, rows_per_train=frames)


@pytest.mark.parametrize("drift", [0, 0.2])
def test_the_error_is_the_scatter_over_many_experiments(drift):
    experiments, trains = 200, 12
    frames = drifting(np.random.default_rng(0), experiments * trains, drift)
    source = tm.trains({"data": frames, "experiment": np.arange(experiments).repeat(trains)})
    profile = integrate(source, by="experiment")["profile"]
    typical = np.sqrt((profile["error"] ** 2).mean("experiment"))
    np.testing.assert_allclose(typical / profile["intensity"].std("experiment"), 1, atol=0.15)


@pytest.mark.parametrize("sectors", [None, 2])
def test_errors_survive_saving_and_combining(tmp_path, sectors):
    frames, azimuthal = drifting(np.random.default_rng(1), 9, 0.2), step(sectors=sectors, name="a")
    whole, first, second = (
        kernels.integrate(part, azimuthal, backend="serial")
        for part in (frames, frames[:1], frames[1:])
    )
    assert first["profile"]["error"].isnull().all()
    first.save(tmp_path / "first.h5")
    pooled = tm.combine([tm.load(tmp_path / "first.h5"), second])["profile"]
    assert np.isfinite(whole["profile"]["error"]).all()
    for name in ("signal", "norm", "intensity", "error"):
        np.testing.assert_allclose(pooled[name], whole["profile"][name], rtol=1e-9)


def test_a_bin_that_one_train_fills_has_no_error():
    frames = np.full((3, *SHAPE), np.nan)
    frames[1] = 5
    profile = integrate(frames)["profile"]
    assert profile["intensity"].notnull().all() and profile["error"].isnull().all()


@pytest.mark.parametrize("frames", [None, 3])
def test_every_frame_that_is_left_out_is_counted(frames):
    each = frames or 1
    data = np.ones((7 * each, *SHAPE))
    data[-1] = np.nan
    source = {
        "data": tm.trains(data, rows_per_train=frames),
        "delay": np.array([0, 0, 0, np.nan, 1, 1, 1]),
        "open": np.array([0, 0, 1, 1, 1, 1, 1], bool),
    }
    result = integrate(source, by="delay", where="open")
    assert list(result) == ["profile"]
    assert result.report.counted == {
        "frames without a label or a value of where": each,
        "frames for which where is false": 2 * each,
        "frames without a good pixel": 1,
    }
