"""Bad pixels stay bad in what a user's code returns, wherever it puts them."""

import dataclasses

import h5py
import numpy as np
import pytest
import scipy.ndimage

import trainmap as tm
from trainmap import kernels

RANDOM = np.random.default_rng(1)
FRAMES = RANDOM.integers(1, 100, (6, 12, 12)).astype("i4")
FIXED = RANDOM.random((12, 12)) < 0.1
MOVING = RANDOM.random(FRAMES.shape) < 0.1
MASKS = ["field", "fixed", "saturation", "cleaned", "written"]


class Applies(tm.Step):
    def __init__(self, function):
        self.function = function

    def __call__(self, data):
        return self.function(data)


def on_frames(function):
    def kernel(index, train_id, data):
        return tm.Rows(function(data["data"] if isinstance(data, dict) else data))

    return kernel


WAYS = {
    "function": lambda source, function: source.apply_frames(function),
    "step": lambda source, function: source.apply_frames(Applies(function)),
    "kernel": lambda source, function: source.apply(on_frames(function)),
    "field": lambda source, function: source.apply_field(lambda data: tm.Rows(function(data))),
}


def rows_of(source, **options):
    options = {"backend": "serial"} | options
    return tm.reduce({"x": tm.Collect("data")}, source, **options)["x"]["value"].values


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each kind of mask, with the pixels that it calls bad."""
    folder = tmp_path_factory.mktemp("masks")

    def nexus(key, value):
        with h5py.File(folder / key, "w") as file:
            file.update({"entry/data/data": FRAMES, f"entry/instrument/detector/{key}": value})
        return tm.hdf5(folder / key, "entry/data/data", rows_per_train=2)

    field = tm.trains(
        {"data": tm.trains(FRAMES, rows_per_train=2), "mask": tm.trains(MOVING, rows_per_train=2)}
    )
    cleaned = field.apply_frames(kernels.Mask())
    tm.reduce({"x": tm.Write(folder / "written.h5")}, cleaned.select("data"), backend="serial")
    return {
        "field": (field, MOVING),
        "fixed": (nexus("pixel_mask", FIXED.astype("u4")), np.broadcast_to(FIXED, FRAMES.shape)),
        "saturation": (nexus("saturation_value", 90), FRAMES > 90),
        "cleaned": (cleaned, MOVING),
        "written": (tm.hdf5(folder / "written.h5"), MOVING),
    }


MOVES = [
    lambda rows: rows,
    lambda rows: rows[:, ::-1],
    lambda rows: np.swapaxes(rows, 1, 2),
    lambda rows: np.roll(rows, 1, axis=2),
    lambda rows: np.swapaxes(rows[:, 2:7], 1, 2),
    lambda rows: rows.reshape(len(rows), 144)[:, ::3],
    lambda rows: np.concatenate([rows[:, :10], rows[:, :9:-1]], axis=1),
]
CHANGES = [
    lambda rows: rows * 2,
    lambda rows: np.asarray(rows) > 40,
    lambda rows: np.nan_to_num(np.asarray(rows)).astype(int),
    lambda rows: (np.asarray(rows) > 30) & (np.asarray(rows) < 70),
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", MASKS)
def test_bad_pixels_go_where_the_values_go(sources, kind, way):
    source, bad = sources[kind]
    for at, move in enumerate(MOVES):
        for change in (CHANGES[at % 2], CHANGES[2 + at % 2]):
            found = rows_of(WAYS[way](source, lambda rows: change(move(rows))))  # noqa: B023
            expected = np.where(move(bad), np.nan, change(move(FRAMES)))
            np.testing.assert_array_equal(found, expected, f"move {at}")


@pytest.mark.parametrize("way", ["function", "step", "kernel"])
def test_they_stay_bad_in_a_crop_of_few_pixels(sources, way):
    source, bad = sources["field"]
    for line in range(12):
        crop = np.s_[:, line, 3:5]
        found = rows_of(WAYS[way](source, lambda rows: CHANGES[1](rows[crop])))  # noqa: B023
        np.testing.assert_array_equal(found, np.where(bad, np.nan, FRAMES > 40)[crop])


@pytest.mark.parametrize("way", ["function", "step", "kernel"])
@pytest.mark.parametrize("test", [lambda x: x == 2, lambda x: x < -5, lambda x: x > 1e5])
def test_they_pass_a_test_that_the_first_frame_does_not_meet(sources, way, test):
    source, bad = sources["field"]
    for move in (MOVES[1], MOVES[4]):
        found = rows_of(WAYS[way](source, lambda rows: test(np.asarray(move(rows)))))  # noqa: B023
        np.testing.assert_array_equal(found, np.where(move(bad), np.nan, test(move(FRAMES))))


@pytest.mark.parametrize("first", WAYS)
@pytest.mark.parametrize("second", WAYS)
def test_they_stay_bad_through_two_functions_and_on_workers(sources, first, second):
    source, bad = sources["saturation"]
    flipped = WAYS[first](source, lambda rows: rows[:, ::-1] * 1.0)
    lit = WAYS[second](flipped, CHANGES[1]).roi(np.s_[3:])
    found = rows_of(lit, **({"backend": "processes", "workers": 2} if first == second else {}))
    np.testing.assert_array_equal(found, np.where(bad, np.nan, FRAMES > 40)[:, ::-1][:, 3:])


@pytest.mark.parametrize("way", ["function", "step", "kernel"])
def test_what_a_whole_frame_or_the_neighbours_add_moves_nothing(sources, way):
    source, bad = sources["cleaned"]

    def centred(rows):
        return np.nan_to_num(rows - np.nanmedian(rows, axis=2, keepdims=True))

    def smoothed(rows):
        return scipy.ndimage.uniform_filter(np.nan_to_num(rows), (1, 3, 3))

    def normalised_and_flipped(rows):
        return np.nan_to_num(rows / np.nanmean(rows, axis=(1, 2), keepdims=True))[:, ::-1]

    for function in (centred, smoothed):
        np.testing.assert_array_equal(np.isnan(rows_of(WAYS[way](source, function))), bad)
    found = rows_of(WAYS[way](source, normalised_and_flipped))
    np.testing.assert_array_equal(np.isnan(found), bad[:, ::-1])
    binned = WAYS[way](source, lambda rows: np.nansum(rows.reshape(-1, 6, 2, 6, 2), axis=(2, 4)))
    assert not np.isnan(rows_of(binned)).any()


def test_a_trains_image_lacks_the_bad_pixels_of_its_frames_unless_the_kernel_heeds_them(sources):
    source, bad = sources["field"]
    valid = np.where(bad, np.nan, FRAMES).reshape(3, 2, 12, 12)
    summed = source.apply(lambda index, train_id, data: data["data"].sum(axis=0))
    np.testing.assert_array_equal(rows_of(summed), valid.sum(axis=1))

    def brightest(index, train_id, data):
        return np.fmax.reduce(np.where(data["mask"], np.nan, data["data"]))

    np.testing.assert_array_equal(rows_of(source.apply(brightest)), np.fmax.reduce(valid, axis=1))


@pytest.mark.parametrize("kind", ["field", "saturation"])
def test_a_train_that_is_returned_as_one_array_keeps_the_mask_of_each_frame(sources, kind):
    source, bad = sources[kind]
    valid = np.where(bad, np.nan, FRAMES).reshape(3, 2, 12, 12)
    for move in MOVES[:2] + MOVES[4:6]:
        found = rows_of(source.apply_field(lambda rows: move(rows) * 2, field="data"))  # noqa: B023
        np.testing.assert_array_equal(found, [move(train) * 2 for train in valid])
    in_any = np.isnan(valid).any(axis=1, keepdims=True)
    backwards = rows_of(source.apply_field(lambda rows: rows[::-1], field="data"))
    np.testing.assert_array_equal(backwards, np.where(in_any, np.nan, valid[:, ::-1]))


def test_rows_that_come_from_different_pixels_are_refused(sources):
    halves = WAYS["kernel"](sources["field"][0], lambda rows: rows.reshape(4, 6, 12))
    with pytest.raises(tm.DataError, match="mask cannot follow"):
        rows_of(halves)


@pytest.mark.parametrize("kind", ["fixed", "saturation"])
def test_the_difference_of_a_window_lacks_the_bad_pixels_of_both_trains(sources, kind):
    source, bad = sources[kind]
    valid = np.where(bad, np.nan, FRAMES)[::2]
    pairs = source.frames([0]).windows(2).roi(np.s_[:, 0])
    for move in MOVES[:2]:
        moves = pairs.apply(lambda index, train_id, pair: move(np.diff(pair, axis=0))[0])  # noqa: B023
        np.testing.assert_array_equal(rows_of(moves), move(np.diff(valid, axis=0)))


@pytest.mark.parametrize("way", ["function", "step", "kernel"])
def test_an_image_lacks_the_bad_pixels_of_the_fields_that_it_is_made_of(sources, way):
    (first, fixed), (second, saturated) = sources["fixed"], sources["saturation"]
    joined = tm.trains({"i0": tm.trains(np.ones(6), rows_per_train=2), "a": first, "b": second})

    def images(data):
        a, b = np.asarray(data["a"]), np.asarray(data["b"])
        return {"both": a + b[:, ::-1], "one": b / data["i0"][:, None, None]}

    if way == "kernel":
        made = joined.apply(lambda i, t, data: {k: tm.Rows(x) for k, x in images(data).items()})
    else:
        function = images if way == "function" else Applies(images)
        made = joined.apply_frames(function, field=["i0", "a", "b"])
    found = made.xarray()
    expected = np.where(fixed | saturated[:, ::-1], np.nan, FRAMES + FRAMES[:, ::-1])
    np.testing.assert_array_equal(found["both"].values.reshape(FRAMES.shape), expected)
    expected = np.where(saturated, np.nan, FRAMES)
    np.testing.assert_array_equal(found["one"].values.reshape(FRAMES.shape), expected)


def test_a_single_pixel_and_a_masked_array_keep_their_masks(sources):
    row, column = np.argwhere(MOVING[0])[0]
    pixel, good = sources["field"][0].roi(np.s_[row, column]), ~MOVING[:, row, column]
    lit = rows_of(pixel.apply_frames(lambda rows: np.asarray(rows) > 0))
    np.testing.assert_array_equal(lit, np.where(good, 1, np.nan))
    job = {"n": tm.Sum("x", weights="w")}
    weighed = tm.trains({"x": tm.trains(np.ones(6), rows_per_train=2), "w": pixel.select("data")})
    total = tm.reduce(job, weighed, backend="serial")["n"]["sum"]
    assert total == FRAMES[good, row, column].sum()
    own = tm.trains(np.ma.MaskedArray(FRAMES, MOVING)).apply_frames(CHANGES[1])
    np.testing.assert_array_equal(rows_of(own), np.where(MOVING, np.nan, FRAMES > 40))


def test_moves_that_cannot_be_followed_are_refused_where_a_mask_is_needed(sources):
    source, _ = sources["fixed"]

    def flips_odd_trains(index, train_id, data):
        return tm.Rows(data[:, ::-1] if train_id % 2 else data)

    def turned(rows):
        return scipy.ndimage.rotate(np.asarray(rows, float), 170, (1, 2), reshape=False, order=1)

    for made in (source.apply(flips_odd_trains), *(WAYS[way](source, turned) for way in WAYS)):
        with pytest.raises(tm.DataError, match="mask cannot follow.*mask_bits=0"):
            rows_of(made, on_error="skip")
    assert len(list(source.apply(flips_odd_trains))) == 3
    as_stored = tm.trains(source, mask_bits=0).apply(flips_odd_trains)
    np.testing.assert_array_equal(rows_of(as_stored)[2], FRAMES[2, ::-1])


def test_a_step_that_gets_the_mask_or_fills_on_purpose(sources):
    class Flips(tm.Step):
        needs = ("mask",)

        def __call__(self, data, mask):
            return data[:, ::-1]

    class Fills(Applies):
        def describe(self, name, field):
            return dataclasses.replace(field.without_mask(), units="photons")

    flipped = rows_of(sources["field"][0].apply_frames(Flips()))
    np.testing.assert_array_equal(flipped, np.where(MOVING, np.nan, FRAMES)[:, ::-1])
    filled = rows_of(sources["cleaned"][0].apply_frames(Fills(np.nan_to_num)))
    np.testing.assert_array_equal(filled, np.where(MOVING, 0, FRAMES))


@pytest.mark.parametrize("kind", ["field", "cleaned"])
def test_a_mask_that_comes_later_counts_too(sources, kind):
    source, bad = sources[kind]
    expected = np.where(bad | (FRAMES > 80), np.nan, FRAMES)
    joined = {"data": source.select("data"), "mask": tm.trains(FRAMES > 80, rows_per_train=2)}
    np.testing.assert_array_equal(rows_of(tm.trains(joined)), expected)
    cleaned = source.apply_frames(lambda rows: rows * 1.0)
    made = cleaned.apply_frames(lambda rows: {"mask": np.asarray(rows) > 80})
    np.testing.assert_array_equal(rows_of(made), expected)


def test_no_trial_runs_without_a_mask():
    seen = []

    def kernel(index, train_id, data):
        seen.append(data.copy())
        return data[::-1]

    rows_of(tm.trains(FRAMES).apply(kernel))
    assert len(seen) == len(FRAMES) + 1
