"""Scans, digitizer pulses and XPCS, against planted signals and NumPy twins."""

import numpy as np
import pytest
from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels

SERIAL = {"backend": "serial"}


def in_trains(array, ids=None):
    """A source from an array of (train, frame, ...)."""
    rows = array.reshape(-1, *array.shape[2:])
    return tm.trains(rows, rows_per_train=array.shape[1], train_ids=ids)


@pytest.mark.parametrize("kind", ["corrected", "photons"])
def test_a_scan_with_gaps_gives_the_planted_curve(tmp_path, kind):
    sizes = {
        "trains": 32,
        "frames": 6,
        "modules": 2,
        "module_shape": (16, 16),
        "trains_per_file": 2,
    }
    truth = tm.testing.write_run(
        tmp_path, kind=kind, rate=30, hit_rate=0, gaps=True, moving=True, **sizes
    )
    run = RunDirectory(truth.folder)
    result = kernels.scan(AGIPD1M(run), run[truth.xgm], run[truth.motor], workers=2)
    curve = result["scan"]
    np.testing.assert_allclose(curve["delay"], truth.delays, atol=2e-3)
    assert (np.abs(curve["ratio"] - truth.curve) < 4 * curve["ratio_error"]).all()
    assert (curve["ratio_error"] < 0.01).all()
    level = 30 * truth.pattern[truth.mask == 0].mean()
    assert (
        np.abs(curve["difference"] - level * (truth.curve - 1)) < 4 * curve["difference_error"]
    ).all()
    whole = truth.present.all(axis=1) & truth.xgm_present & truth.motor_present
    assert curve["on_count"].values.tolist() == [
        3 * (whole & (truth.step == n)).sum() for n in range(4)
    ]
    assert curve["delay"].units == "mm"


def test_a_scan_with_darks_vetoes_and_padding_equals_its_twin():
    rng = np.random.default_rng(0)
    i0 = rng.uniform(2, 4, (12, 5))
    i0[3, 2] = 1.0
    veto = rng.random((12, 5)) < 0.1
    pattern = ["on", "off", "dark"]
    signal = rng.normal(5, 0.1, (12, 6))
    signal[:, [0, 3]] += 3 * i0[:, [0, 2]]
    signal[:, [1, 4]] += 2 * i0[:, [1, 3]]
    given = {"pattern": pattern, "bins": [0, 6, 12, 13], "veto": veto, "absorption": True}
    curve = kernels.scan(in_trains(signal), i0, np.arange(12.0), **given, **SERIAL)["scan"]
    for at, trains in enumerate(np.s_[:6, 6:]):
        dark, means = signal[trains, 2::3], {}
        for first, label in enumerate(pattern[:2]):
            y = i0[trains, first:4:2]
            used = (y != 1) & ~veto[trains, first:4:2]
            x, y, n = signal[trains, first::3][used] - dark.mean(), y[used], used.sum()
            means[label] = x.sum() / y.sum()
            variance = (
                n / (n - 1) * ((x - means[label] * y) ** 2).sum() + n**2 * dark.var(ddof=1) / 12
            )
            assert curve[f"{label}_count"][at] == n
            assert float(curve[label][at]) == pytest.approx(means[label])
            assert float(curve[f"{label}_error"][at]) == pytest.approx(variance**0.5 / y.sum())
        assert float(curve["difference"][at]) == pytest.approx(-np.log(means["on"] / means["off"]))
    assert np.isnan(curve["difference"][2]) and curve["on_count"][2] == 0


def test_the_errors_of_a_scan_match_the_scatter_of_its_points():
    rng = np.random.default_rng(0)
    i0, delay = rng.uniform(2, 4, 8000), np.arange(8000) // 40
    pumped = np.arange(8000) % 2 == 1
    signal = (i0 * np.where(pumped, 1.5, 1))[:, None] + rng.normal(0, 0.2, (8000, 2))
    curve = kernels.scan(signal, i0, delay, pattern=pumped, **SERIAL)["scan"]
    assert curve["difference"].shape == (200, 2)
    for name, value in [("difference", 0.5), ("ratio", 1.5), ("off", 1)]:
        assert float(((curve[name] - value) / curve[f"{name}_error"]).std()) == pytest.approx(
            1, abs=0.12
        )


def test_a_scan_of_profiles_honours_their_mask():
    data, mask = np.tile([[3, 6], [1, 2]], (6, 1)), np.zeros((12, 2), np.uint32)
    data[0, 1], mask[0, 1] = 1000, 1
    source = {"data": in_trains(data.reshape(6, 2, 2)), "mask": in_trains(mask.reshape(6, 2, 2))}
    curve = kernels.scan(source, np.ones(6), np.zeros(6), **SERIAL)["scan"]
    assert curve["difference"].values.tolist() == [[2, 4]]


def test_scans_that_cannot_work_say_why():
    signal, i0, delay = in_trains(np.ones((4, 2))), np.full((4, 2), 2.0), np.array([0.0, 0, 1, 1])
    with pytest.raises(ValueError, match="'on' and 'off'"):
        kernels.scan(signal, i0, delay, pattern=["pumped", "off"])
    with pytest.raises(tm.DataError, match="No frame is 'on'"):
        kernels.scan(signal, i0, delay, bins=[5, 6], **SERIAL)
    with pytest.raises(ValueError, match="i0 must be a single key"):
        kernels.scan(signal, {"a": i0, "b": i0}, delay)


def test_the_digitizer_finds_planted_pulses_on_an_interleaved_baseline():
    rng, starts = np.random.default_rng(0), np.arange(101, 500, 45)
    traces = np.tile(rng.integers(-50, 50, (5, 2, 4)), 150).astype(np.int16)
    heights = rng.integers(2, 90, (5, 2, len(starts))) * 4
    shape = np.zeros(45)
    shape[10:17], shape[30] = [0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25], 0.5
    planted = heights[..., None] * shape
    traces[..., 101 : 101 + 45 * len(starts)] -= planted.reshape(5, 2, -1).astype(np.int16)
    options = {"interleave": 4, "negative": True, "window": np.s_[5:20], "max_edges": 3}
    step = kernels.Digitizer(starts, baseline=np.s_[3:90], threshold=100, **options)
    names = ("pulses", "integral", "edges", "edge_count")
    result = tm.reduce(
        {n: tm.Collect(n) for n in names}, tm.trains(traces).apply_frames(step), **SERIAL
    )
    pulses, integral, edges, count = (result[name]["value"] for name in names)
    assert pulses.dims == ("trainId", "dim_0", "pulse", "sample")
    np.testing.assert_array_equal(pulses, planted)
    np.testing.assert_array_equal(integral, heights * 4)
    np.testing.assert_array_equal(count, (heights >= 100) * 1 + (heights >= 200))
    np.testing.assert_allclose(edges[..., 0], np.where(heights >= 100, 9 + 400 / heights, np.nan))
    np.testing.assert_allclose(edges[..., 1], np.where(heights >= 200, 29 + 200 / heights, np.nan))
    assert np.isnan(edges[..., 2]).all()


def test_the_digitizer_refuses_what_lies_outside_the_trace():
    source = tm.trains(np.zeros((2, 100)))
    with pytest.raises(tm.DataError, match=r"sample 130.*\(100,\)"):
        source.apply_frames(kernels.Digitizer([10, 70], baseline=None))
    with pytest.raises(ValueError, match="baseline"):
        source.apply_frames(kernels.Digitizer([10, 20], baseline=np.s_[90:200]))
    with pytest.raises(ValueError, match="window"):
        kernels.Digitizer([10, 20], baseline=None, window=np.s_[5:50])


def speckle(rng, trains, frames, decay):
    """Intensities whose g2 is 1 + exp(-2 * lag / decay), with a decay time for each pixel."""
    keep = np.exp(-1 / decay)
    field = rng.normal(size=(trains, frames, len(decay), 2)).view(complex)[..., 0]
    for frame in range(1, frames):
        field[:, frame] = keep * field[:, frame - 1] + np.sqrt(1 - keep**2) * field[:, frame]
    return np.abs(field) ** 2


def test_xpcs_finds_the_planted_decay_times_under_a_static_pattern():
    rng, labels = np.random.default_rng(0), np.arange(3000) % 3
    static = rng.uniform(0.5, 1.5, 3000)
    frames = speckle(rng, 30, 8, np.array([1, 4.0, 10])[labels]) * static
    found = kernels.xpcs(in_trains(frames), labels, workers=2)["xpcs"]
    for ring, decay in [(1, 4), (2, 10)]:
        g2 = found["g2"].sel(ring=ring)
        slope = np.polyfit(g2["lag"][:4], np.log(g2[:4] - 1), 1)[0]
        assert -2 / slope == pytest.approx(decay, rel=0.1)
    assert abs(found["g2"][0, -1] - 1 - np.exp(-3.5)) < 4 * found["g2_error"][0, -1] < 0.08
    plain = kernels.xpcs(in_trains(frames), labels, background=False, **SERIAL)["xpcs"]
    assert plain["g2"][0, -1] > 1.08
    assert (found["trains"] == 29).all() and (plain["trains"] == 30).all()


def test_xpcs_equals_its_twin_with_gaps_masks_and_short_trains():
    rng, counts, ids = np.random.default_rng(0), [3, 4, 0, 4, 4, 4], [1, 2, 3, 4, 6, 7]
    rows = rng.uniform(1, 2, (sum(counts), 40))
    rows[rng.random(rows.shape) < 0.03], rows[:, 0] = np.nan, np.nan
    trains = dict(zip(ids, np.split(rows, np.cumsum(counts)), strict=False))

    def twin(first, second):
        out = np.full((4, 4), np.nan)
        for a, b in np.ndindex(len(first), len(second)):
            x, y = (each[np.isfinite(first[a] + second[b])] for each in (first[a], second[b]))
            out[a, b] = (x * y).mean() / (x.mean() * y.mean())
        return out

    source = tm.trains(rows, rows_per_train=counts, train_ids=ids)
    found = kernels.xpcs(source, np.ones(40, int), **SERIAL)["xpcs"].sel(ring=1)
    own = {train: twin(frames, frames) for train, frames in trains.items()}
    np.testing.assert_allclose(found["correlation"], np.nanmean(list(own.values()), axis=0))
    less = [own[train] - twin(trains[train], trains[train - 1]) for train in (2, 7)]
    np.testing.assert_allclose(found["two_time"], np.nanmean(less, axis=0))
    lag = [1 + np.nanmean([*np.diag(each, 2), *np.diag(each, -2)]) for each in less]
    assert float(found["g2"].sel(lag=2)) == pytest.approx(np.mean(lag))


def test_xpcs_refuses_what_it_cannot_correlate():
    with pytest.raises(tm.DataError, match="rows_per_train"):
        kernels.xpcs(np.ones((4, 9)), np.ones(9, int))
    with pytest.raises(ValueError, match="at most"):
        kernels.xpcs(in_trains(np.ones((4, 2, 9))), np.ones(9, int), frames=10**5)
