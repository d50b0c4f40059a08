"""Scans, against planted signals and NumPy twins."""

import numpy as np
import pytest
import xarray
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
            x = ((signal[trains, first::3] - dark.mean()) * used).sum(axis=1)
            y, n, m = (y * used).sum(axis=1), used.sum(), used.any(axis=1).sum()
            means[label] = x.sum() / y.sum()
            own = (x - means[label] * y) * np.sqrt(m / (m - 1))
            by_dark = n * (dark.mean(axis=1) - dark.mean()) / 6 * np.sqrt(6 / 5)
            variance = ((own - by_dark) ** 2).sum()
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


def scan(*inputs, **options):
    return kernels.scan(*inputs, **options, **SERIAL)["scan"]


def with_padding(pulses):
    return np.pad(pulses, [(0, 0), (0, 5)], constant_values=1)


RNG = np.random.default_rng(1)
I0 = RNG.uniform(2, 4, (8, 4))
DELAY = np.repeat([0.0, 1], 4)
PUMPED = np.arange(8) % 2 == 0


def test_each_input_may_be_a_field():
    flags = np.tile([True, False], (8, 2))
    veto = np.arange(32).reshape(8, 4) == 5
    signal = I0 * np.where(flags, 3, 2) + 1000 * veto
    fields = {"i0": with_padding(I0), "motor": DELAY, "laser": flags, "bad": in_trains(veto)}
    source = tm.trains({"det": in_trains(signal), **fields})
    for delay in ("motor", DELAY):
        curve = scan(source, "i0", delay, pattern="laser", veto="bad", field="det")
        np.testing.assert_allclose(curve["ratio"], 1.5)
        assert curve["off_count"].values.tolist() == [7, 8] and curve["on"].dims == ("delay",)
    with pytest.raises(KeyError, match="no field 'io'"):
        scan(source, "io", "motor", field="det")


@pytest.mark.parametrize("rows_per_train", [None, 1])
@pytest.mark.parametrize("i0", [with_padding(I0), in_trains(I0)], ids=["slots", "rows"])
def test_a_frame_that_integrates_its_train_is_divided_by_all_its_pulses(rows_per_train, i0):
    signal = I0.sum(axis=1) * np.where(PUMPED, 3, 2)
    veto = np.zeros((8, 9), bool)
    signal[2], veto[2, 3] = 1e6, True
    source = tm.trains(signal, rows_per_train=rows_per_train)
    curve = scan(source, i0, DELAY, pattern=PUMPED, veto=veto)
    np.testing.assert_allclose([curve["on"], curve["off"]], [[3, 3], [2, 2]])
    with pytest.raises(ValueError, match="a flag for each pulse"):
        scan(source, i0, DELAY, pattern=veto)


@pytest.mark.parametrize("place", [0, 2])
def test_one_frame_that_was_chosen_or_has_a_slot_keeps_its_own_pulse(place):
    chosen = in_trains(2 * I0).frames([place])
    np.testing.assert_allclose(scan(chosen, I0, DELAY, pattern=None)["signal"], 2)
    single = in_trains(2 * I0[:, [place]])
    np.testing.assert_allclose(scan(single, I0, DELAY, pattern=None, slots=[place])["signal"], 2)


def test_a_scan_without_a_pump_gives_the_signal_and_its_absorption():
    signal = np.stack([5 + I0[:, 0] * (1 + DELAY), np.full(8, 5.0)], axis=1)
    curve = scan(in_trains(signal), I0, DELAY, pattern=["on", "dark"], absorption=True)
    np.testing.assert_allclose(curve["signal"], [1, 2])
    np.testing.assert_allclose(curve["absorption"], -np.log([1, 2]), atol=1e-12)
    assert curve["signal_count"].values.tolist() == [4, 4] and "on" not in curve


@pytest.mark.parametrize("roi", [np.s_[1:], np.array([[0, 0], [1, 1], [1, 1]], bool)])
def test_a_scan_per_pixel_gives_difference_images(roi):
    response = np.arange(6.0).reshape(3, 2)
    on = (np.arange(4) % 2 == 0) * (1 + DELAY[:, None])
    frames = I0[..., None, None] * (1 + on[..., None, None] * response)
    frames[0, 0, 1, 1] = np.nan
    bad = np.arange(6).reshape(3, 2) == 5
    curve = scan(in_trains(frames), I0, DELAY, per_pixel=True, roi=roi, mask=bad)
    expected = np.multiply.outer([1, 2], np.where(bad, np.nan, response))
    np.testing.assert_allclose(curve["difference"][:, -2:], expected[:, 1:])
    assert curve["on_count"][0, -2].values.tolist() == [8, 7]
    assert curve["difference"].shape[1] == 2 or curve["difference"][:, 0].isnull().all()


def test_extras_components_give_the_own_beamline_the_pump_and_the_steps(tmp_path):
    components = pytest.importorskip("extra.components")
    options = {"module_shape": (8, 8), "rate": 30, "hit_rate": 0, "trains": 40}
    truth = tm.testing.write_run(tmp_path, shared_tunnel=True, pumped=0.5, **options)
    run = RunDirectory(tmp_path)
    detector, motor = AGIPD1M(run), run[truth.motor]
    flags = tm.trains(truth.pumped, train_ids=truth.train_ids)
    expected = scan(detector, run[truth.xgm], motor, pattern=flags)
    assert (abs(expected["ratio"] - truth.curve) < 4 * expected["ratio_error"]).all()
    pump = components.PumpProbePulses(run, pulse_offset=0)
    found = scan(detector, components.XGM(run), motor, pattern=pump)
    xarray.testing.assert_allclose(found, expected)
    found = scan(detector, run[truth.xgm], components.Scan(run[truth.motor[0]]), pattern=flags)
    np.testing.assert_allclose(found["delay"], truth.delays, atol=2e-3)
    np.testing.assert_allclose(found["ratio"], truth.curve, atol=0.05)
    with pytest.raises(tm.DataError, match="SASE1 and SASE3 together"):
        scan(detector, run[truth.xgm[0], "data.intensityTD"], motor)


def test_files_that_lost_frames_go_by_the_pulse_ids(tmp_path):
    options = {"module_shape": (8, 8), "rate": 30, "hit_rate": 0, "trains": 40}
    truth = tm.testing.write_run(tmp_path, vetoes=0.3, **options)
    run = RunDirectory(tmp_path)
    inputs = AGIPD1M(run), run[truth.xgm], run[truth.motor]
    curve = scan(*inputs, pulse_ids=truth.pulse_ids)
    xarray.testing.assert_equal(scan(*inputs), curve)
    assert (abs(curve["ratio"] - truth.curve) < 4 * curve["ratio_error"]).all()
    assert (curve["ratio_error"] < 0.03).all()
    assert curve["on_count"].sum() == (truth.kept & truth.pumped).sum()
    with pytest.raises(tm.DataError, match="no frame is 'dark'"):
        scan(*inputs, pulse_ids=truth.pulse_ids, pattern=["on", "off", "dark"])
