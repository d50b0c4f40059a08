"""A scan of profiles that are normalised by their own signal, and the frames that it leaves out."""

import numpy as np
import pytest
import xarray

import trainmap as tm
from trainmap import kernels

SERIAL = {"backend": "serial"}
Q = np.arange(1.0, 31)
WATER = 1 + 2 * np.exp(-(((Q - 20) / 4) ** 2))
CHANGE = 0.3 * np.sin(Q) * (Q < 10)  # It is large against the noise, and must not stand out.
PUMP = np.array([0, 0, 0, 1.0])
IN_RANGE = (Q >= 12) & (Q <= 18)
TRAINS, FRAMES = 10, 8


class AsProfile(tm.Step):
    def __call__(self, data):
        return {"intensity": data}

    def describe(self, name, field):
        dims = ("chi", "q")[-len(field.shape) :]
        return tm.Field(field.shape, field.dtype, True, dims=dims, coords={"q": Q})


def liquid(seed=0):
    """Profiles of (train, frame, q), from a jet whose thickness changes from frame to frame."""
    rng = np.random.default_rng(seed)
    pumped = PUMP.repeat(TRAINS)[:, None, None] * (np.arange(FRAMES) % 2 == 0)[:, None]
    photons = 1e4 * rng.gamma(4, 1 / 4, pumped.shape) * (WATER + pumped * CHANGE)
    return rng.poisson(photons).astype(np.float32)


def scan(profiles, **options):
    frames = tm.trains(profiles.reshape(-1, *profiles.shape[2:]), rows_per_train=FRAMES)
    delay = np.arange(4.0).repeat(TRAINS)
    options = {"field": "intensity", "normalise": (12, 18), **SERIAL, **options}
    return kernels.scan(frames.apply_frames(AsProfile()), None, delay, **options)


def assert_planted(curve):
    truth = xarray.DataArray(np.outer(PUMP, CHANGE) / WATER[IN_RANGE].mean(), dims=("delay", "q"))
    misses = (curve["difference"] - truth) / curve["difference_error"]
    assert 0.8 < misses.std() < 1.4 and curve["difference_error"].max() < 0.01


def test_ice_is_left_out_and_counted():
    profiles = liquid()
    profiles[[3, 17, 35], [0, 1, 4], 24] *= 1.5
    profiles[22, :, 15] *= 3  # A whole train, and within the range that normalises.
    profiles[5, 2], profiles[6, 2] = np.nan, 0
    result = scan(profiles, outliers=5)
    assert_planted(result["scan"])
    assert result["scan"]["difference"].dims == ("delay", "q")
    assert result.report.counted == {
        "frames that stand out": 3 + FRAMES,
        "frames without a signal": 1,
        "frames without a signal to normalise by": 1,
    }
    assert scan(profiles)["scan"]["on_error"][2, 15] > 0.05


def test_the_normalised_curve_equals_its_twin():
    profiles = liquid().astype(float)
    on = profiles[:TRAINS, ::2].sum(axis=(0, 1))
    np.testing.assert_allclose(scan(profiles)["scan"]["on"][0], on / on[IN_RANGE].mean())


def test_cakes_that_lack_bins_in_some_frames():
    cakes = np.stack([liquid(0), liquid(0)], axis=2)
    cakes[:, :, 1, 25] = np.nan
    cakes[:, 0, 0, 14:18] = np.nan  # The strongest bins of the range, in pumped frames alone.
    cakes[7, 3, 1, 2] *= 2
    result = scan(cakes, outliers=5)
    assert result["scan"]["difference"].dims == ("delay", "chi", "q")
    assert_planted(result["scan"].isel(chi=0))
    assert result.report.counted == {"frames that stand out": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normalise": (120, 180)}, "no bin lies there: q runs from 1 to 30"),
        ({"normalise": (18, 12)}, "rising range"),
        ({"outliers": 0}, "number of deviations"),
        ({"pattern": ["on", "off", "dark"]}, "'dark' frames"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        scan(liquid(), **options)


def test_other_ranges_do_not_pool():
    with pytest.raises(ValueError, match="q from 12 to 20.*q from 12 to 18"):
        tm.combine([scan(liquid(0)), scan(liquid(1), normalise=(12, 20))])


def test_every_frame_is_used_or_counted():
    signal, i0, veto = np.ones((6, 6)), np.full((6, 6), 2.0), np.zeros((6, 6), bool)
    signal[0, :2], i0[1], veto[2, 0] = np.nan, np.nan, True
    frames, delay = tm.trains(signal.ravel(), rows_per_train=6), np.array([0, 0, 0, 0, 0, 9])
    options = {"pattern": ["on", "off", None], "veto": veto, "bins": [0, 1], **SERIAL}
    result = kernels.scan(frames, i0, delay, **options)
    assert result.report.counted == {
        "frames outside the pattern": 10,
        "frames vetoed": 1,
        "frames without I0": 4,
        "frames without a signal": 2,
    }
    assert result.report.unlabelled == {"scan": 6}
    assert result["scan"]["on_count"] + result["scan"]["off_count"] == 36 - 17 - 6
