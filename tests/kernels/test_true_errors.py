"""Each error is within 25 % of the scatter over many independent repeats, with and without drift.

The repeats lie along the delay, the pixels or the rings, so one call makes them all.
"""

import numpy as np
import pytest
from tuned import OWNING, Tuned

import trainmap as tm
from trainmap import kernels

SERIAL = {"backend": "serial"}
REPEATS, TRAINS, FRAMES = 200, 12, 6
DELAY = np.arange(REPEATS, dtype=float).repeat(TRAINS)
DRIFTS = pytest.mark.parametrize("drift", [0, 0.06])


def assert_true(values, errors):
    assert 0.8 < float(errors.mean() / values.std()) < 1.25


def in_trains(values):
    return tm.trains(values.reshape(-1, *values.shape[2:]), rows_per_train=values.shape[1])


def drifting(drift, seed=0):
    """I0, and a signal that follows it with noise, and with a drift that a train's frames share."""
    rng = np.random.default_rng(seed)
    i0 = rng.uniform(900, 1100, (len(DELAY), FRAMES))
    return i0, i0 * (1 + drift * rng.normal(size=(len(i0), 1)) + 0.02 * rng.normal(size=i0.shape))


@DRIFTS
def test_ratio(drift):
    i0, signal = drifting(drift)
    source = tm.trains({"x": in_trains(signal), "y": in_trains(i0), "delay": DELAY})
    reducers = {"r": tm.Ratio("x", "y", by="delay")}
    # The parts take turns train by train, so each has half of every group.
    parts = [tm.reduce(reducers, source[start::2], **SERIAL) for start in (0, 1)]
    found = tm.combine(parts)["r"]
    assert_true(found["ratio"], found["error"])
    np.testing.assert_allclose(found["error"], tm.reduce(reducers, source, **SERIAL)["r"]["error"])


@DRIFTS
@pytest.mark.parametrize("pattern", ["frames", "trains", "darks"])
def test_scan(drift, pattern):
    i0, signal = drifting(drift)
    options = {"pattern": ["on", "off"]}
    if pattern == "trains":
        options = {"pattern": np.arange(len(DELAY)) % 2 == 0, "absorption": True}
    if pattern == "darks":
        rng = np.random.default_rng(1)
        signal[:, 2::3] = 20 * rng.normal(size=(len(i0), 2))
        signal += 500 + 2000 * drift * rng.normal(size=(len(i0), 1))  # The pedestal drifts too.
        options, i0 = {"pattern": ["on", "off", "dark"]}, i0[:, [0, 1, 3, 4]]
    curve = kernels.scan(in_trains(signal), i0, DELAY, **options, **SERIAL)["scan"]
    for name in ("on", "off", "difference", "ratio"):
        assert_true(curve[name], curve[f"{name}_error"])


def test_a_scan_keeps_a_small_spread_on_a_large_signal():
    i0, signal = drifting(0)
    signal = i0 * (1 + 1e-9 * (signal / i0 - 1))
    curve = kernels.scan(in_trains(signal), i0, DELAY, **SERIAL)["scan"]
    assert_true(curve["difference"], curve["difference_error"])


def test_a_single_train_tells_no_error():
    curve = kernels.scan(in_trains(np.arange(8.0)[None]), None, np.zeros(1), **SERIAL)["scan"]
    assert curve["on"] == 3 and np.isnan(curve["on_error"])


class ByCell(tm.Step):
    """A step whose constants make the planner want to take the frames cell by cell."""

    needs = ("cellId",)
    sweep = "cellId"

    def __call__(self, data, cellId):
        return data


def test_no_plan_splits_a_train():
    x = np.random.default_rng(0).normal(5, 1, (40, 16, 4))
    cells = np.tile(np.arange(16), (40, 1))
    source = tm.trains({"data": in_trains(x), "cellId": in_trains(cells), "y": np.ones(40)})
    reducers = {"r": tm.Ratio("data", "y"), "by cell": tm.MeanStd("data", by="cellId")}
    source = source.apply_frames(ByCell(), field="data")
    found = Tuned(**OWNING).reduce(reducers, source, **SERIAL)["r"]
    np.testing.assert_allclose(found["error"], x.mean(axis=1).std(axis=0, ddof=1) / 40**0.5)


def test_xpcs_counts_the_frames_that_it_leaves_out():
    frames = np.random.default_rng(0).exponential(size=(5, 4, 30))
    frames[2, 1] = 0
    report = kernels.xpcs(in_trains(frames), np.ones(30, int), frames=3, **SERIAL).report
    assert report.counted == {
        "frames beyond frames= or without a time": 5,
        "frames without a signal": 1,
        "frames without a background": 3,
    }


@pytest.mark.parametrize(
    ("static", "contrast", "drift", "background"),
    [(0, 1, 0, True), (0.8, 0.02, 0, True), (0.5, 0.1, 0.1, True), (0.5, 0.1, 0.1, False)],
)
def test_xpcs(static, contrast, drift, background):
    rng, trains, pixels = np.random.default_rng(0), 30, 60
    amplitude = 1 + drift * rng.normal(size=(trains, 1, REPEATS, 1))
    pattern = 1 + static * amplitude * np.linspace(-1, 1, pixels)
    speckle = rng.gamma(1 / contrast, contrast, (trains, 1, REPEATS, pixels))
    frames = pattern * speckle * rng.normal(1, 0.1, (trains, 2, REPEATS, pixels))
    rings = np.arange(1, REPEATS + 1).repeat(pixels).reshape(REPEATS, pixels)
    found = kernels.xpcs(in_trains(frames), rings, background=background, **SERIAL)["xpcs"]
    assert_true(found["g2"], found["g2_error"])
