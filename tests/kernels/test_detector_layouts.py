"""The layout of raw data follows from its detector, and no pixel gets another stage's constants."""

import h5py
import numpy as np
import pytest
from extra_data import RunDirectory
from extra_data.components import DSSC1M, JUNGFRAU, LPD1M

import trainmap as tm
from trainmap import kernels
from trainmap.kernels import BadPixel, Constants, Correct

SIZES = {"frames": 2, "modules": 2, "module_shape": (16, 8)}
SERIAL = {"backend": "serial"}
LACKING = "pixels without constants"


def collect(source, **options):
    result = tm.reduce({"x": tm.Collect()}, source, **SERIAL | options)
    return result["x"]["value"].values, result.report


def opened(kind, truth, **options):
    return kind(RunDirectory(truth.folder, parallelize=False), raw=True, **options)


def planted(truth):
    return np.concatenate([truth.photons(train) for train in truth.train_ids])


@pytest.fixture(scope="module")
def lpd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lpd")
    dark = tm.testing.write_run(
        folder / "dark", "lpd", "dark", parallel_gain=True, trains=40, **SIZES
    )
    light = tm.testing.write_run(folder / "light", "lpd", "raw", rate=1, hit_rate=0.5, **SIZES)
    source = tm.trains(opened(LPD1M, dark, parallel_gain=True))
    return source, light, kernels.darks(source, gain=light.gain, **SERIAL)


def test_one_dark_in_parallel_gain_gives_all_three_stages(lpd):
    source, truth, constants = lpd
    assert constants.offset.shape == truth.offset.shape == (3, 2, 2, 16, 8)
    assert (np.abs(constants.offset - truth.offset) <= 0.51 + truth.noise)[:, :, ~truth.hot].all()
    with pytest.raises(ValueError, match="holds all three stages"):
        kernels.darks([source, source])


def test_a_frame_in_parallel_gain_gets_the_constants_of_its_own_stage(lpd):
    source, _, constants = lpd
    values = (collect(source[:2])[0] & 0xFFF).reshape(2, *constants.offset.shape)
    expected = (values - constants.offset) / constants.gain
    for stage in range(3):
        alone = source[:2].frames([2 * stage, 2 * stage + 1])
        found, report = collect(alone.apply_frames(Correct(constants, mask_bits=0)))
        np.testing.assert_array_equal(found.reshape(expected[:, 0].shape), expected[:, stage])
        assert not report.counted

    found, report = collect(source[:2].apply_frames(Correct(constants, stage=1, mask_bits=0)))
    is_nan = np.isnan(found).reshape(2, 3, -1)
    assert is_nan[:, [0, 2]].all() and not is_nan[:, 1].any()
    assert report.counted == {LACKING: is_nan.sum()}


def test_parallel_gain_gives_each_pulse_once_in_its_finest_unsaturated_stage(lpd, tmp_path):
    constants = lpd[2]
    truth = tm.testing.write_run(
        tmp_path, "lpd", "raw", parallel_gain=True, trains=4, rate=20, hit_rate=0.5, **SIZES
    )
    raw = tm.trains(opened(LPD1M, truth, parallel_gain=True))
    values = (collect(raw)[0] & 0xFFF).reshape(4, *constants.offset.shape)
    each = (values - constants.offset) / constants.gain
    fine, medium = (values[:, stage] <= 3583 for stage in (0, 1))
    assert fine.any() and (medium & ~fine).any()
    expected = np.select([fine, medium], [each[:, 0], each[:, 1]], each[:, 2])

    step = Correct(constants, mask_bits=0)
    corrected = raw.apply_frames(step)
    np.testing.assert_array_equal(
        collect(corrected, workers=2, backend="processes")[0], np.vstack(expected)
    )
    np.testing.assert_array_equal(next(iter(corrected))[2]["data"], expected[0])
    second = raw.pulses([truth.pulse_ids[1]]).roi(np.s_[2:9, 1:5]).apply_frames(step)
    np.testing.assert_array_equal(collect(second)[0], expected[:, 1, :, 2:9, 1:5])
    with pytest.raises(tm.DataError, match="each pulse in all three stages"):
        collect(raw.frames([0, 3, 4]).apply_frames(step))


def test_a_stage_that_a_dark_in_parallel_gain_lacks_has_no_constants(lpd):
    source, _, whole = lpd
    constants = kernels.darks(source.frames([0, 1, 4, 5]), **SERIAL)
    np.testing.assert_array_equal(constants.offset[[0, 2]], whole.offset[[0, 2]])
    assert np.isnan(constants.offset[1]).all()
    assert (constants.mask[1] == BadPixel.NO_DARK_DATA).all()


def test_lpd_gives_the_planted_photons_in_every_stage(lpd):
    _, truth, constants = lpd
    found, _ = collect(tm.trains(opened(LPD1M, truth)).apply_frames(Correct(constants)))
    stages = collect(tm.trains(opened(LPD1M, truth)))[0] >> 12 & 3
    photons, good = planted(truth), np.isfinite(found)
    assert good.mean() > 0.9 and set(stages[good]) == {0, 1, 2}
    most_error = 6 * truth.noise.max(axis=(1, 2, 3, 4)) / truth.gain.min(axis=(1, 2, 3, 4))
    assert (np.abs(found - photons) < most_error[stages])[good].all()


@pytest.mark.parametrize("handed_in", ["component", "its key", "one module's key"])
def test_constants_without_a_layout_take_the_detector_s(lpd, handed_in, tmp_path):
    _, truth, _ = lpd
    detector = opened(LPD1M, truth, modules=[0])
    source = {
        "component": detector,
        "its key": detector["image.data"],
        "one module's key": RunDirectory(truth.folder)[truth.sources[0], "image.data"],
    }[handed_in]
    Constants(np.ones((1, 1, 16, 8))).replace(gain=2).save(tmp_path / "constants.h5")
    step = Correct(Constants.load(tmp_path / "constants.h5"))
    found, report = collect(tm.trains(source).apply_frames(step), backend="processes", workers=2)
    words = detector["image.data"].ndarray().reshape(found.shape)
    np.testing.assert_array_equal(found, np.where(words >> 12, np.nan, (words - 1.0) / 2))
    assert report.counted == {LACKING: np.count_nonzero(words >> 12)} != {LACKING: 0}


def test_a_stated_plain_layout_holds_against_the_detector_s(lpd, tmp_path):
    raw = tm.trains(opened(LPD1M, lpd[1], modules=[0]))
    Constants(np.zeros((1, 1, 16, 8)), layout="plain").replace(units="x").save(tmp_path / "c.h5")
    found, _ = collect(raw.apply_frames(Correct(Constants.load(tmp_path / "c.h5"))))
    np.testing.assert_array_equal(found, collect(raw)[0])


def test_dssc_is_recognised_and_its_zero_stands_for_256(tmp_path):
    dark = tm.testing.write_run(tmp_path / "dark", "dssc", "dark", trains=9, **SIZES)
    light = tm.testing.write_run(tmp_path / "light", "dssc", "raw", rate=1, hit_rate=1, **SIZES)
    constants = kernels.darks(opened(DSSC1M, dark), **SERIAL)
    raw = tm.trains(opened(DSSC1M, light))
    words = collect(raw)[0].reshape(-1, *constants.offset.shape[1:])
    assert (words == 0).any()
    found, _ = collect(raw.apply_frames(Correct(constants, mask_bits=0)))
    expected = np.where(words == 0, 256, words) - constants.offset[0]
    np.testing.assert_array_equal(found.reshape(words.shape), expected)


def test_agipd_pixels_in_a_stage_of_nan_offsets_are_counted():
    offset = np.array([1, np.nan, 3]).reshape(3, 1, 1, 1) + np.zeros((1, 4))
    constants = Constants(offset, gain=[1, 1, 1], thresholds=[100, 200])
    raw = np.array([[[[10, 10, 10, 10]], [[50, 150, 250, 150]]]], np.uint16)
    found, report = collect(tm.trains(raw).apply_frames(Correct(constants)))
    np.testing.assert_array_equal(found, [[[9, np.nan, 7, np.nan]]])
    assert report.counted == {LACKING: 2}


def test_an_absent_module_is_not_counted_as_lacking_constants(tmp_path):
    sizes = SIZES | {"gaps": True, "trains": 12}
    truth = tm.testing.write_run(tmp_path, "jungfrau", "dark", **sizes)
    step = Correct(Constants(np.zeros((1, 1, 2, 16, 8))))
    found, report = collect(tm.trains(opened(JUNGFRAU, truth)).apply_frames(step))
    assert np.isnan(found).any() and not report.counted


def test_darks_go_on_without_a_train_whose_slots_are_all_empty(tmp_path):
    truth = tm.testing.write_run(tmp_path, "jungfrau", "dark", trains=7, **SIZES)
    for path in tmp_path.glob("*JNG*.h5"):
        with h5py.File(path, "r+") as file:
            for source in truth.sources:
                if f"INSTRUMENT/{source}" in file:
                    file[f"INSTRUMENT/{source}/data/memoryCell"][3] = 255
    source = tm.trains(opened(JUNGFRAU, truth))
    constants = kernels.darks(source, **SERIAL)
    others = kernels.darks(source.by_id(np.delete(truth.train_ids, 3)), **SERIAL)
    np.testing.assert_array_equal(constants.offset, others.offset)


@pytest.mark.filterwarnings("ignore:1 train was skipped")
@pytest.mark.parametrize(
    "cells",
    [
        np.array([0, 1, 255, 1], np.uint8),
        np.array([0, 1, np.nan, 1]),
        np.ma.masked_equal([0, 1, -1, 1], -1),
    ],
    ids=["marker", "NaN", "masked"],
)
def test_a_missing_cell_id_follows_on_error(cells):
    source = tm.trains({"data": np.full((4, 1), 5), "cellId": cells})
    corrected = source.apply_frames(Correct(Constants([[[1], [2]]])))
    with pytest.raises(tm.DataError, match="no cellId"):
        collect(corrected)
    found, report = collect(corrected, on_error="skip")
    assert (found.ravel().tolist(), list(report.skipped)) == ([4, 3, 3], [2])
