"""Grouping by bins, by the steps of a scan and by patterns."""

import numpy as np
import pytest

import trainmap as tm
from trainmap.reducers.scans import find_steps

EVEN = np.arange(10.0)
UNEQUAL = np.array([0, 0.1, 0.2, 0.5, 1, 2, 5, 10, 100, 1000])
RETURNING = np.array([0.0, 1, 2, 3, 2, 1, 0, 1, 2, 3])
SHUFFLED = np.array([1e3, 1, 1e5, 10, 1e4, 0.1, 100, 1e6, 0.01])
TOGGLING = np.tile([0.0, 1.0], 6)
SCANS = {"even": EVEN, "unequal": UNEQUAL, "returning": RETURNING, "toggling": TOGGLING}


def scan(levels, dwell, moving=0):
    """The positions, and the level of each train, which is NaN while it moves."""
    positions, truth = [], []
    for level, following in zip(levels, [*levels[1:], None], strict=True):
        between = [] if following is None else np.linspace(level, following, moving + 2)[1:-1]
        positions += [level] * dwell + list(between)
        truth += [level] * dwell + [np.nan] * len(between)
    return np.array(positions), np.array(truth)


def labels(motor, **options):
    """The label that each train gets."""
    source = {"data": np.arange(len(motor)), "motor": motor}
    reducer = tm.Collect(by=tm.Steps("motor", **options))
    rows = tm.reduce({"rows": reducer}, source, backend="serial")["rows"]
    found = np.full(len(motor), np.nan)
    found[rows["value"].values] = rows["motor"].values
    return found


def assert_steps(found, truth, within):
    np.testing.assert_allclose(found, truth, rtol=0, atol=within)
    assert len(np.unique(found)) == len(np.unique(truth))


@pytest.mark.parametrize("levels", [*SCANS.values(), SHUFFLED], ids=[*SCANS, "shuffled"])
@pytest.mark.parametrize(("dwell", "moving"), [(2, 0), (5, 3), (40, 1)])
def test_exact_readings(levels, dwell, moving):
    positions, truth = scan(levels, dwell, moving)
    assert_steps(labels(positions), truth, 0)


@pytest.mark.parametrize("levels", SCANS.values(), ids=SCANS)
@pytest.mark.parametrize(("dwell", "moving"), [(5, 0), (8, 6), (100, 2)])
def test_jitter(levels, dwell, moving):
    positions, truth = scan(levels, dwell, moving)
    for seed in range(3):
        noise = np.random.default_rng(seed).normal(0, 1e-4, len(positions))
        assert_steps(labels(positions + noise), truth, 3e-4)


@pytest.mark.parametrize(("steps", "dwell"), [(1, 20), (3, 20), (10, 5)])
def test_short_noisy_scans_are_found_whatever_the_noise_draws(steps, dwell):
    positions, _ = scan(EVEN[:steps], dwell)
    for seed in range(200):
        noise = np.random.default_rng(seed).normal(0, 1e-4, len(positions))
        found = find_steps(positions + noise, None, 2, "motor")
        assert np.unique(found[found == found]).round(3).tolist() == EVEN[:steps].tolist()


@pytest.mark.parametrize("levels", [EVEN, [4.0]], ids=["scan", "constant"])
def test_an_encoder_that_flickers(levels):
    positions, truth = scan(levels, 100)
    noise = np.random.default_rng(0).choice([-1, 0, 1], len(positions), p=[0.05, 0.9, 0.05])
    assert_steps(labels(positions + noise * 1e-3), truth, 0)


def test_noisy_readings_that_are_held_for_ten_trains():
    positions, truth = scan(EVEN, 50)
    noise = np.random.default_rng(0).normal(0, 1e-3, 50).repeat(10)
    assert_steps(labels(positions + noise), truth, 3e-3)


def test_an_overshoot_is_no_jitter():
    positions, truth = scan(EVEN, 6)
    positions[6::6] += 0.3
    truth[6::6] = np.nan
    assert_steps(labels(positions), truth, 0)


@pytest.mark.parametrize(("trains", "noise"), [(1, 0), (50, 0), (50, 1e-3), (5000, 1e-3)])
def test_a_constant_motor_is_one_step(trains, noise):
    positions = 7 + np.random.default_rng(1).normal(0, noise, trains)
    assert_steps(labels(positions), np.full(trains, 7.0), 1e-3)


@pytest.mark.parametrize("noise", [0, 1e-5, 1e-3, 1e-2])
@pytest.mark.parametrize("path", [np.linspace(0, 1, 500), np.sin(np.linspace(0, 20, 500))])
def test_a_fly_scan_is_refused(path, noise):
    with pytest.raises(tm.DataError, match="'motor' does not rest in steps.*tm.Bins"):
        labels(path + np.random.default_rng(2).normal(0, noise, 500))


def test_steps_that_drown_in_jitter_are_refused_and_not_joined():
    positions, _ = scan([0.0, 1.0], 200)
    with pytest.raises(tm.DataError, match="cannot be told from a jitter"):
        labels(positions + np.random.default_rng(3).normal(0, 0.12, 400))


def test_a_slow_motor_with_a_given_tolerance():
    positions, truth = scan([0.0, 1.0, 2.0], 20, moving=49)
    found = labels(positions, tolerance=0.03, min_trains=8)
    np.testing.assert_array_equal(found[~np.isnan(truth)], truth[~np.isnan(truth)])
    assert np.isnan(found).sum() == 2 * 47


def test_trains_without_a_reading_are_left_out():
    assert_steps(labels(np.array([1, np.nan, 1, np.inf, 2, 2])), [1, np.nan, 1, np.nan, 2, 2], 0)


def test_steps_follow_time_and_not_the_order_of_the_source():
    positions, _ = scan(EVEN, 4, moving=1)
    source = tm.trains({"data": np.ones(len(positions)), "motor": positions})
    reducers = {"n": tm.Sum(by=tm.Steps("motor"))}
    for changed, rows in (
        (source[np.random.default_rng(0).permutation(49)], 4),
        (tm.concat([source, source]), 8),
    ):
        total = tm.reduce(reducers, changed, backend="serial")["n"]["sum"]
        assert total["motor"].values.tolist() == EVEN.tolist()
        assert (total == rows).all()


def test_bins_agree_with_numpy_on_their_edges():
    delay = np.array([-0.1, 0, 0.5, 1, 1, 2, 2.1, np.nan])
    source = {"data": np.ones(8), "delay": delay}
    result = tm.reduce({"n": tm.Count(by=tm.Bins("delay", [0, 1, 1.5, 2]))}, source)
    np.testing.assert_array_equal(result["n"]["count"], np.histogram(delay, [0, 1, 1.5, 2])[0])
    assert result.report.unlabelled == {"n": 3}


def test_a_pattern_starts_anew_in_each_train():
    source = tm.trains(np.array([1, 10, 100, 2, 3, 30]), rows_per_train=[4, 2])
    total = tm.reduce({"s": tm.Sum(by=tm.Pattern(["on", "off", None]))}, source)["s"]["sum"]
    assert total.to_series().to_dict() == {"off": 40, "on": 6}


@pytest.mark.parametrize(
    "make",
    [
        lambda: tm.Steps("motor", tolerance=-1),
        lambda: tm.Steps("motor", min_trains=0),
        lambda: tm.Bins("motor", [1, 1]),
        lambda: tm.Bins("motor", 10),
        lambda: tm.Pattern("ab"),
    ],
)
def test_bad_groupings_are_refused(make):
    with pytest.raises(ValueError, match="must|needs"):
        make()


def steps_of(source):
    found = tm.reduce({"s": tm.Sum("data", by=tm.Steps("motor"))}, source, backend="serial")["s"]
    return found["motor"].values.tolist(), found["count"].values.tolist()


def test_steps_do_not_depend_on_the_order_of_the_trains():
    rng = np.random.default_rng(1)
    motor = np.repeat([0, 0.5, 1, 1.5], 30) + rng.normal(0, 1e-3, 120)
    motor[[30, 60]] = 0.2, 0.8  # It is on its way.
    scan, other = (tm.trains({"data": np.ones(120), "motor": x}) for x in (motor, motor + 2))
    positions, counts = steps_of(scan)
    assert counts == [30, 29, 29, 30]
    for source in (scan.shuffle(1).repeat(2), scan.repeat_each(2)):
        assert steps_of(source) == (positions, [2 * count for count in counts])
    drawn = steps_of(scan[rng.integers(0, 120, 120)])[0]
    np.testing.assert_allclose(drawn, positions, atol=2e-3)
    runs = tm.concat([scan, other])  # They have the same IDs.
    assert steps_of(runs.shuffle(2)) == steps_of(runs)
    assert steps_of(runs)[1] == counts * 2


@pytest.mark.parametrize("noise", [0, 1e-4])
@pytest.mark.parametrize("targets", [[0, 0.5, 1, 1.5, 2], [-1, 1], [0.1, 1, 10, 20]])
def test_steps_that_are_visited_at_random_are_not_taken_for_jitter(targets, noise):
    rng = np.random.default_rng(0)
    motor = rng.permutation(np.repeat(targets, 40)) + rng.normal(0, 1, 40 * len(targets)) * noise
    positions, counts = steps_of({"data": np.ones(len(motor)), "motor": motor})
    np.testing.assert_allclose(positions, targets, atol=1e-3)
    assert counts == [40] * len(targets)


@pytest.mark.parametrize("rest", [0, 5])
def test_a_resting_motor_with_a_coarse_encoder_is_one_step(rest):
    motor = rest + 1e-3 * np.round(np.random.default_rng(0).normal(0, 1, 300))
    assert steps_of({"data": np.ones(300), "motor": motor}) == ([rest], [300])


def test_steps_work_after_steps_that_drop_or_compute():
    scan = tm.trains({"data": np.ones(8), "motor": np.repeat([0.0, 1], 4)})
    ran = []

    def not_third(index, train_id, data):
        ran.append(train_id)
        return train_id != 2

    assert steps_of(scan.filter(not_third)[::-1]) == ([0, 1], [3, 4])
    assert len(ran) == 8  # The motor was read without the filter.
    assert steps_of(tm.concat([scan.filter(not_third), scan])) == ([0, 1], [7, 8])
    assert steps_of(scan.filter(not_third).cache()) == ([0, 1], [3, 4])
    assert steps_of(scan.apply_field(lambda x: x * 2, field="motor")) == ([0, 2], [4, 4])
