"""Darks, constants and correction, against the synthetic truth and a NumPy twin."""

from pathlib import Path

import numpy as np
import pytest
from extra_data import RunDirectory
from extra_data.components import AGIPD1M, JUNGFRAU

import trainmap as tm
from trainmap import kernels
from trainmap.kernels import BadPixel, Constants, Correct, Layout

SIZES = {"frames": 3, "modules": 2, "module_shape": (16, 8)}
SERIAL = {"backend": "serial"}


def collect(source, **options):
    return tm.reduce({"x": tm.Collect()}, source, **SERIAL | options)["x"]["value"]


def opened(truth):
    return (AGIPD1M if truth.key == "image.data" else JUNGFRAU)(
        RunDirectory(truth.folder), raw=True
    )


@pytest.fixture(scope="module", params=["agipd", "jungfrau"])
def runs(request, tmp_path_factory):
    """Three darks, a run with light and gaps, and the constants from the darks."""
    folder, write = tmp_path_factory.mktemp("runs"), tm.testing.write_run
    darks = [
        write(folder / f"{stage}", request.param, "dark", gain_stage=stage, trains=60, **SIZES)
        for stage in range(3)
    ]
    light = write(folder / "light", request.param, "raw", rate=1, hit_rate=0.5, gaps=True, **SIZES)
    return darks, light, kernels.darks([opened(dark) for dark in darks], workers=2)


def test_darks_find_the_planted_constants(runs):
    (truth, *_), _, constants = runs
    assert (constants.cells.tolist(), constants.modules) == ([0, 1, 2], truth.modules)
    assert (np.abs(constants.offset - truth.offset) <= 0.51 + truth.noise * 0.8).all()
    np.testing.assert_allclose(constants.noise, truth.noise, rtol=0.45)
    assert (constants.mask[:, :, truth.hot] == BadPixel.OFFSET | BadPixel.NOISE)[0].all()
    assert (constants.mask[:, :, truth.hot] & BadPixel.NOISE).all()
    assert (constants.mask[:, :, truth.dead] == BadPixel.ZERO_DEVIATION | BadPixel.NOISE).all()
    assert not constants.mask[:, :, truth.mask == 0].any()
    if truth.key == "image.data":
        np.testing.assert_allclose(constants.thresholds, truth.thresholds, atol=10)
    assert constants.report.processed == 180


def test_one_module_has_numpy_s_median_and_deviation(runs):
    (truth, *_), _, constants = runs
    raw = RunDirectory(truth.folder)[truth.sources[1], truth.key].ndarray()
    raw = raw[:, 0].reshape(60, 3, 16, 8) if truth.key == "image.data" else raw
    raw = raw[:, truth.cell_ids.argsort()]
    np.testing.assert_array_equal(constants.offset[0, :, 1], np.median(raw, axis=0))
    np.testing.assert_allclose(constants.noise[0, :, 1], raw.std(axis=0), rtol=1e-6)


def test_correction_gives_the_planted_photons_in_every_stage(runs):
    _, truth, constants = runs
    corrected = tm.trains(opened(truth)).apply_frames(Correct(constants.replace(gain=truth.gain)))
    found = collect(corrected, workers=2, backend="processes")
    assert found.dims == ("trainId", "module", "slow_scan", "fast_scan")
    assert (found.dtype, found.units) == (np.float32, "photons")
    there = truth.present.any(axis=1)
    photons = np.concatenate([truth.photons(train) for train in truth.train_ids[there]])
    good = truth.present[there].repeat(3, axis=0)[:, :, None, None] & (truth.mask == 0)
    np.testing.assert_array_equal(np.isfinite(found), good)
    for low, high, error in [(0, 50, 0.6), (50, 1500, 10), (1500, 9999, 50)]:
        stage = good & (photons >= low) & (photons < high)
        assert np.abs(found.values - photons)[stage].max() < error


def test_constants_serve_some_of_their_modules(runs):
    _, truth, constants = runs
    step = Correct(constants.replace(gain=[60, 2, 0.4]))
    whole = collect(tm.trains(opened(truth)).apply_frames(step))
    backwards = collect(tm.trains(opened(truth), modules=truth.modules[::-1]).apply_frames(step))
    np.testing.assert_array_equal(backwards, whole[:, ::-1])


@pytest.mark.parametrize("roi", [np.s_[..., 4:12, :], np.s_[..., ::2, 1:5]], ids=str)
def test_whole_constants_serve_a_region_before_and_after_correction(runs, roi):
    _, truth, constants = runs
    step, raw = Correct(constants.replace(gain=truth.gain)), tm.trains(opened(truth))
    expected = collect(raw.apply_frames(step)).values[roi]
    whole_read = tm.reduce({"x": tm.Sum()}, raw.apply_frames(step), **SERIAL).report.bytes_read
    for source in (raw.roi(roi).apply_frames(step), raw.apply_frames(step).roi(roi)):
        np.testing.assert_array_equal(collect(source), expected)
        assert tm.reduce({"x": tm.Sum()}, source, **SERIAL).report.bytes_read < 0.6 * whole_read


@pytest.mark.parametrize("runs", ["agipd"], indirect=True)
def test_unlabelled_constants_of_all_sixteen_modules_serve_some(runs):
    offset = np.arange(16.0).reshape(1, 1, 16, 1, 1) + np.zeros((16, 8))
    raw = tm.trains(opened(runs[1]), modules=[1])
    found = collect(raw.apply_frames(Correct(Constants(offset), stage=0)))
    np.testing.assert_array_equal(found, collect(raw.roi(0)) - 1.0)


def test_constants_that_do_not_match_are_refused_with_both_sides(runs):
    _, truth, constants = runs
    source, constants = tm.trains(opened(truth)), constants.replace(gain=truth.gain)
    with pytest.raises(tm.DataError, match="cells 0-2, but the constants have 0-1, 7 and lack 2"):
        source.apply_frames(Correct(constants.replace(cells=[0, 1, 7])))
    with pytest.raises(tm.DataError, match=r"modules \[5, 6\].*modules \[\d, \d\]"):
        source.apply_frames(Correct(constants.replace(modules=[5, 6])))
    with pytest.raises(tm.DataError, match=r"\(2, 16, 4\).*\(2, 16, 8\)"):
        source.apply_frames(Correct(Constants(constants.offset[:1, ..., :4]), stage=0))
    with pytest.raises(tm.DataError, match="integers"):
        source.apply_frames(Correct(constants)).apply_frames(Correct(constants))
    with pytest.raises(ValueError, match="replace"):
        Correct(constants.replace(gain=None))


def test_darks_in_the_wrong_order_or_with_other_cells_are_refused(runs):
    high, medium, low = (tm.trains(opened(dark))[:4] for dark in runs[0])
    with pytest.raises(tm.DataError, match="order"):
        kernels.darks([medium, high, low], **SERIAL)
    with pytest.raises(tm.DataError, match=r"stage 2 has the cells \[\d, \d\].*\[0, 1, 2\]"):
        kernels.darks([high, medium, low.frames([0, 1])], **SERIAL)
    with pytest.raises(tm.DataError, match=r"stage 1 .*\(2, 16, 4\).*\(2, 16, 8\)"):
        kernels.darks([high, medium.roi(np.s_[..., :4]), low], **SERIAL)


def test_one_dark_of_one_module(tmp_path):
    sizes = SIZES | {"modules": 1}
    truth = tm.testing.write_run(tmp_path, "agipd", "dark", trains=21, gaps=True, **sizes)
    key = RunDirectory(truth.folder)[truth.sources[0], truth.key]
    constants = kernels.darks(key, offset_limits=(0, 5100), **SERIAL)
    assert constants.offset.shape == (1, 3, 16, 8)
    np.testing.assert_array_equal(constants.mask & BadPixel.OFFSET > 0, constants.offset > 5100)
    with pytest.raises(ValueError, match="stage=0"):
        Correct(constants)
    found = collect(tm.trains(key).apply_frames(Correct(constants, stage=0, mask_bits=0)))
    raw = key.ndarray()[:, 0].reshape(-1, 3, 16, 8)
    np.testing.assert_array_equal(found, (raw - constants.offset[0]).reshape(-1, 16, 8))
    assert found.units == "ADU"


@pytest.mark.parametrize("runs", ["agipd"], indirect=True)
def test_the_gain_plane_is_not_taken_for_pixels(runs):
    raw = tm.trains(opened(runs[1]))
    with pytest.raises(tm.DataError, match=r"roi\(0\)"):
        kernels.find_hits(raw)
    assert "lit" in raw.roi(0).apply_frames(kernels.LitPixels(6000)).fields


def test_a_module_without_dark_data_is_flagged(runs):
    truth = runs[1]
    alone = truth.train_ids[truth.present[:, 0] & ~truth.present[:, 1]]
    source = tm.trains(opened(truth)).by_id(alone)
    mask = kernels.darks(source, **SERIAL).mask
    assert (mask[:, :, 1] == BadPixel.NO_DARK_DATA).all()
    assert not (mask[:, :, 0] & BadPixel.NO_DARK_DATA).any()


def random_constants(rng, frame, layout):
    shape = (3, 4, *frame)
    return Constants(
        rng.uniform(0, 500, shape),
        gain=rng.uniform(0.5, 60, shape),
        mask=rng.choice([0] * 20 + [1, 1 << 22], shape),
        thresholds=np.sort(rng.uniform(5000, 9000, shape), 0)[:2] if layout == "agipd" else None,
        cells=[9, 2, 4, 7],
        layout=layout,
    )


def twin(constants, values, stage, places):
    def pick(array):
        return np.take_along_axis(array[:, places], stage.clip(max=2)[None], axis=0)[0]

    found = (values.astype("f4") - pick(constants.offset)) / pick(constants.gain)
    return np.where((pick(constants.mask) & 1 > 0) | (stage > 2), np.nan, found)


@pytest.mark.parametrize(
    "layout", ["agipd", "jungfrau", "jungfrau-packed", Layout("bits", 12, (12, 2))], ids=str
)
def test_correction_equals_its_numpy_twin(layout):
    rng, frame = np.random.default_rng(0), (2, 131, 130)  # More than a band, and a ragged tile.
    constants, places = random_constants(rng, frame, layout), rng.integers(0, 4, 7)
    values = rng.integers(0, 4096, (7, *frame), np.uint16)
    stage = rng.choice(4, values.shape, p=[0.9985, 0.0005, 0.0005, 0.0005])
    codes = np.array([0, 1, 3, 2] if isinstance(layout, str) else [0, 1, 2, 3], np.uint16)[stage]
    fields = {"cellId": constants.cells[places, None]}
    if layout == "agipd":
        level = np.where(stage > 0, rng.integers(4000, 10000, stage.shape), 4000).astype("u2")
        stage = (level > constants.thresholds[:, places]).sum(axis=0)
        fields["data"] = np.stack([values, level], axis=2)
    elif layout == "jungfrau":
        fields |= {"data": values, "gain": codes.astype(np.uint8)}
    elif layout == "jungfrau-packed":
        fields["data"] = values | codes << 14
    else:
        fields["data"] = (values | codes << 12 | 1 << 15)[:, :, None]
    found = collect(tm.trains(fields).apply_frames(Correct(constants, mask_bits=1)))
    np.testing.assert_array_equal(found, twin(constants, values, stage, places))


def test_dssc_s_zero_stands_for_256():
    raw = np.array([[255, 10], [0, 12], [0, 11]], np.uint16).reshape(3, 1, 1, 2)
    source = tm.trains({"data": raw, "cellId": np.zeros(3, int)})
    with pytest.raises(ValueError, match="layout"):
        kernels.darks(source)
    constants = kernels.darks(source, layout="dssc", **SERIAL)
    assert constants.offset.ravel().tolist() == [256, 11]
    found = collect(source.apply_frames(Correct(constants, mask_bits=0)))
    assert found.values.tolist() == [[[-1, -1]], [[0, 1]], [[0, 0]]]


def test_darks_of_packed_words_flag_the_wrong_gain():
    rng = np.random.default_rng(0)
    values = rng.integers(100, 120, (2, 41, 6, 6), np.uint16)
    words = values | np.array([0, 1 << 14], np.uint16)[:, None, None, None]
    words[1, 3, 2, 2] = values[1, 3, 2, 2]
    constants = kernels.darks(list(words), layout="jungfrau-packed", **SERIAL)
    np.testing.assert_array_equal(constants.offset[:, 0], np.median(values, axis=1))
    assert np.argwhere(constants.mask & BadPixel.WRONG_GAIN).tolist() == [[1, 0, 2, 2]]


def test_a_stage_without_constants_and_a_gain_of_zero_give_nan():
    constants = Constants(np.zeros((1, 1, 3)), gain=[[[2, 2, 0]]], layout="jungfrau-packed")
    raw = tm.trains(np.array([[8, 8 + (1 << 14), 8]], np.uint16))
    np.testing.assert_array_equal(
        collect(raw.apply_frames(Correct(constants))), [[4, np.nan, np.nan]]
    )


def test_going_cell_by_cell_gives_the_bits_of_going_train_by_train():
    rng = np.random.default_rng(0)
    raw, cells = rng.integers(0, 99, (60, 4, 4), np.uint16), np.tile(np.arange(20), 3)
    offset = rng.uniform(0, 50, (1, 20, 4, 4)).astype("f4")
    source = tm.trains(
        {k: tm.trains(v, rows_per_train=20) for k, v in {"data": raw, "cellId": cells}.items()}
    )
    corrected = source.apply_frames(Correct(Constants(offset)))
    np.testing.assert_array_equal(collect(corrected), raw - offset[0, cells])
    by_train = np.concatenate([data["data"] for _, _, data in corrected])
    np.testing.assert_array_equal(by_train, raw - offset[0, cells])


def assert_same(one, other):
    for name, value in vars(one).items():
        if name != "report":
            np.testing.assert_array_equal(vars(other)[name], value, strict=True, err_msg=name)


def test_constants_survive_their_file(runs, tmp_path):
    constants = runs[2].replace(gain=[60, 2, 0.4], units="keV")
    constants.save(tmp_path / "c.h5")
    assert_same(constants, Constants.load(tmp_path / "c.h5"))
    with pytest.raises(FileExistsError):
        constants.save(tmp_path / "c.h5")
    bare = Constants(np.ones((1, 1, 5)), mask=[[[0, 1 << 31, 0, 0, 0]]], layout="dssc")
    bare.save(tmp_path / "c.h5", overwrite=True)
    assert_same(bare, Constants.load(tmp_path / "c.h5"))


def test_the_first_format_of_constants_still_opens():
    found = Constants.load(Path(__file__).parents[1] / "formats" / "constants-1.h5")
    offset = np.arange(48).reshape(3, 2, 2, 2, 2)
    given = {"noise": offset / 4, "mask": offset % 3, "thresholds": offset[1:] + 100}
    assert_same(Constants(offset, gain=[60, 2, 0.5], cells=[1, 3], modules=[4, 9], **given), found)


def test_other_files_and_later_versions_are_refused(tmp_path):
    tm.reduce({"sum": tm.Sum()}, np.ones(3), **SERIAL).save(tmp_path / "sum.h5")
    with pytest.raises(tm.DataError, match="sum.h5 holds no constants"):
        Constants.load(tmp_path / "sum.h5")
    result = Constants(np.ones((1, 1, 5))).to_result()
    result["constants"].attrs["format_version"] = 2
    result.save(tmp_path / "later.h5")
    with pytest.raises(tm.DataError, match="version 2"):
        Constants.load(tmp_path / "later.h5")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Constants(np.zeros((512, 128))), r"image\[None, None\]"),
        (lambda: Constants(np.zeros((3, 2, 4)), gain=np.ones((2, 4))), r"\(2, 4\).*\(3, 2, 4\)"),
        (lambda: Constants(np.zeros((3, 2, 4)), gain=5), "3 entries"),
        (lambda: Constants(np.zeros((1, 2, 4)), cells=[1, 1]), "different"),
        (lambda: Constants(np.zeros((1, 2, 4)), layout="pnccd"), "kernels.Layout"),
        (lambda: Layout("bits", 12, (11, 2)), "above"),
        (lambda: Layout("bits", 12, (12, 1)), "codes"),
        (lambda: kernels.darks([np.zeros((3, 4))] * 2), "layout"),
        (lambda: kernels.darks(np.zeros((3, 4)), noise_limits=(0, [1, 2])), "Limits"),
    ],
)
def test_unusable_parameters(make, message):
    with pytest.raises(ValueError, match=message):
        make()
