"""XPCS, against planted decay times and NumPy twins."""

import numpy as np
import pytest
import xarray

import trainmap as tm
from trainmap import kernels

SERIAL = {"backend": "serial"}


def in_trains(array, ids=None):
    """A source from an array of (train, frame, ...)."""
    rows = array.reshape(-1, *array.shape[2:])
    return tm.trains(rows, rows_per_train=array.shape[1], train_ids=ids)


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


FRAMES = np.random.default_rng(1).uniform(1, 2, (6, 5, 30))


def xpcs(source, **options):
    return kernels.xpcs(source, np.ones(30, int), **options, **SERIAL)["xpcs"]


def test_xpcs_by_group_equals_xpcs_of_each_group():
    source = tm.trains({"data": in_trains(FRAMES), "delay": np.array([0.5, 1.5] * 3)})
    for by in ("delay", tm.Bins("delay", [0, 1, 2])):
        found = xpcs(source, by=by, background=False)
        for first, delay in enumerate([0.5, 1.5]):
            own = xpcs(in_trains(FRAMES[first::2]), background=False)
            xarray.testing.assert_allclose(found.sel(delay=delay, drop=True), own)
    with pytest.raises(ValueError, match="one label a train"):
        xpcs({"data": in_trains(FRAMES), "cell": in_trains(np.zeros((6, 5)))}, by="cell")


def test_the_background_is_never_a_train_of_another_run():
    runs = {1: in_trains(FRAMES[:3], [7, 8, 9]), 2: in_trains(FRAMES[3:], [8, 9, 11])}
    found = xpcs(tm.concat(runs, label="run"), by="run")
    for label, run in runs.items():
        xarray.testing.assert_allclose(found.sel(run=label, drop=True), xpcs(run))


def test_evenly_chosen_frames_keep_their_lags():
    found, plain = xpcs(in_trains(FRAMES).frames(np.s_[1::2])), xpcs(in_trains(FRAMES[:, 1::2]))
    assert (found["frame_a"].values.tolist(), found["lag"].values.tolist()) == ([1, 3], [2])
    np.testing.assert_array_equal(found["g2"], plain["g2"])


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("lost_in", ["a selection", "a step", "the files", "the files, unseen"])
def test_frames_that_are_left_out_shift_no_lag(lost_in, background):
    kept = np.arange(30).reshape(6, 5) % 4 != 0
    if lost_in == "a selection":
        source = in_trains(FRAMES).frames(kept.ravel())
    elif lost_in == "a step":
        source = in_trains(FRAMES).apply(lambda i, _, x: tm.Rows(x[kept[i]], frames=kept[i]))
    else:
        rows = {"data": FRAMES[kept], "pulseId": (2**40 + 4 * np.nonzero(kept)[1]).astype("u8")}
        fields = {name: tm.trains(x, rows_per_train=kept.sum(1)) for name, x in rows.items()}
        source = tm.trains(fields).select("data") if "unseen" in lost_in else fields
    blanked = in_trains(np.where(kept[..., None], FRAMES, np.nan))
    found, expected = (xpcs(each, background=background, frames=5) for each in (source, blanked))
    xarray.testing.assert_allclose(found, expected)
