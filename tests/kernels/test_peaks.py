"""Bragg peaks, against planted spots, a plain NumPy peakfinder8 and OM's."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import trainmap as tm
from trainmap import kernels

BENCHMARK = runpy.run_path(str(Path(__file__).resolve().parents[2] / "benchmarks" / "peaks.py"))
collected, distances, peaks_of_om, water_jet = (
    BENCHMARK[name] for name in ("collected", "distances", "peaks_of_om", "water_jet")
)
FIELDS = ("module", "ss", "fs", "intensity", "pixels", "snr")
RADII = np.hypot(*np.indices((64, 64)) - 31.3)


def table(events, **options):
    """The train and the fields of each peak, and the report."""
    options = options or {"backend": "serial"}
    result = tm.reduce({name: tm.Collect(name) for name in FIELDS}, events, **options)
    columns = [result["ss"]["trainId"].values, *(result[name]["value"].values for name in FIELDS)]
    return np.column_stack(columns), result.report


def noise(*shape):
    return np.random.default_rng(0).normal(10, 1, shape).astype(np.float32)


def plain_thresholds(frame, rings, threshold, snr):
    thresholds = np.full(frame.shape, np.inf)
    for ring in np.unique(rings[np.isfinite(frame)]):
        values = frame[(rings == ring) & np.isfinite(frame)]
        kept = values
        for _ in range(5):
            low = kept.mean() - snr * kept.std()
            high = max(threshold, kept.mean() + snr * kept.std())
            kept = values[(low <= values) & (values <= high)]
        thresholds[rings == ring] = high
    return thresholds


def plain_peaks(frame, radii, threshold, snr, min_pixels=2, max_pixels=200, reach=6):
    """The fields of each peak in (module, ss, fs) with NaN in the bad pixels."""
    frame = frame.astype(float)
    bright = frame > plain_thresholds(frame, np.rint(radii), threshold, snr)
    y, x = np.indices(frame.shape[1:])
    for module, image in enumerate(frame):
        labels, _ = ndimage.label(bright[module], np.ones((3, 3)))
        for label in dict.fromkeys(labels[1:-1, 1:-1][bright[module, 1:-1, 1:-1]]):
            own = labels == label
            ss, fs = (np.average(axis[own], weights=image[own]) for axis in (y, x))
            disc = np.hypot(y - round(ss), x - round(fs)) <= reach
            around = image[disc & ~bright[module] & np.isfinite(image)]
            intensity = (image[own] - around.mean()).sum()
            stands_out = intensity >= snr * around.std() and image[own].max() >= around.max()
            if min_pixels <= own.sum() <= max_pixels and stands_out:
                yield module, ss, fs, intensity, own.sum(), intensity / around.std()


@pytest.mark.parametrize("offset, snr", [(0, 3), (0, 5), (5000, 4)])
def test_peaks_are_those_of_the_plain_method(offset, snr):
    rng = np.random.default_rng(snr)
    radii = np.hypot(*np.indices((240, 150)) - 70.2).reshape(3, 80, 150)  # More than one band.
    shape = (2, *radii.shape)
    spots = ndimage.gaussian_filter((rng.random(shape) < 0.002) * 1.0, (0, 0, 0.8, 0.8))
    frames = offset + rng.normal(20 + radii / 10, 2) + spots * rng.uniform(0, 400, shape)
    frames = frames.astype(np.float32)
    frames[rng.random(shape) < 0.02] = np.nan
    fixed, stored = rng.random(radii.shape) < 0.02, (rng.random(shape) < 0.02).astype(np.uint32)
    frames[:, fixed] = frames[stored != 0] = 1e4
    frames[0, 0, 5, 5] = np.inf

    source = {"data": frames, "mask": stored}
    limits = {"max_pixels": 14, "min_radius": 8, "max_radius": 170}
    events = kernels.peaks(source, radii, threshold=28, snr=snr, mask=fixed, field="data", **limits)

    bad = fixed | (stored != 0) | np.isinf(frames) | (radii < 8) | (radii > 170)
    expected = [
        (train, *peak)
        for train, frame in enumerate(np.where(bad, np.nan, frames))
        for peak in plain_peaks(frame, radii, 28, snr, max_pixels=14)
    ]
    assert len(expected) > 40
    found, _ = table(events)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    np.testing.assert_array_equal(table(events, workers=2)[0], found)


@pytest.fixture(scope="module")
def jet():
    """39 crystals among 130 frames, with 12 spots each."""
    crystals = np.random.default_rng(1).permutation(130) < 39
    return crystals, *water_jet(130, 160, 12 * crystals)


def test_crystals_on_a_water_jet_that_fluctuates(jet):
    crystals, frames, radii, planted = jet
    events = kernels.peaks(frames, radii, threshold=10)
    counts = tm.reduce({"n": tm.Collect("count")}, events.per_frame(), backend="serial")
    np.testing.assert_array_equal(counts["n"]["value"] >= 10, crystals)
    found = collected(events)
    assert (distances(planted, found) < 1).mean() >= 154 / 155
    assert (distances(found, planted) >= 1).sum() <= 1


def test_the_peaks_are_those_of_om(jet):
    pytest.importorskip("om.algorithms._crystallography")
    _, frames, radii, _ = jet
    found = collected(kernels.peaks(frames, radii, threshold=10))
    np.testing.assert_allclose(found, peaks_of_om(frames, radii), atol=1e-3)


def test_a_huge_value_hides_no_peak_in_its_ring():
    frames = noise(1, 64, 64)
    frames[0, 31, 55:57] += 50
    frames[0, 7, 31], frames[0, 6, 31], frames[0, 55, 31] = 4e9, 3e38, -1e7
    found, _ = table(kernels.peaks(frames, RADII, threshold=0))
    np.testing.assert_allclose(found[:, 2:4], [[31, 55.5]], atol=0.05)


def test_a_frame_that_is_all_peaks_is_counted():
    frames = noise(2, 64, 64)
    frames[1, 2:-2:3, 2:-2:3] = 1000
    search = {"threshold": 20, "snr": 1, "min_pixels": 1}
    every, report = table(kernels.peaks(frames, RADII, **search))
    assert len(every) > 390 and not report.counted
    first, report = table(kernels.peaks(frames, RADII, max_peaks=100, **search))
    np.testing.assert_array_equal(first, every[:100])
    beyond = {"peaks beyond max_peaks": len(every) - 100, "frames with more than max_peaks": 1}
    assert report.counted == beyond


def test_regions_that_the_method_cannot_judge_are_counted():
    frames = np.zeros((1, 64, 64), np.int16)
    frames[0, 10, 10:12] = frames[0, 31, 50:56] = 9
    found, report = table(kernels.peaks(frames, RADII, threshold=1, max_pixels=5))
    assert not len(found)
    assert report.counted == {
        "peaks rejected for a background without noise": 1,
        "bright regions above max_pixels": 1,
    }


def test_a_geometry_file_gives_rings_panels_and_flags_also_after_a_crop(tmp_path):
    pytest.importorskip("pyFAI")
    lines = ["res = 5000", "clen = 0.1", "photon_energy = 9000", "flag_morethan = 5000"]
    for name, first, corner in (("a", 0, -40), ("b", 32, 8)):
        panel = {"min_ss": first, "max_ss": first + 31, "min_fs": 0, "max_fs": 63}
        panel |= {"fs": "x", "ss": "y", "corner_x": -32, "corner_y": corner}
        lines += [f"{name}/{key} = {value}" for key, value in panel.items()]
    path = tmp_path / "two.geom"
    path.write_text("\n".join(lines))
    frames = noise(1, 64, 64)
    frames[0, 30:34, 10] = 100  # It crosses from one panel to the other.
    frames[0, 50, 40:42] = 9999
    frames[0, 30, 31:33] = 100  # This lies 9.5 pixels from the beam.

    found, _ = table(kernels.peaks(frames, path, threshold=20, min_radius=12))
    np.testing.assert_allclose(found[:, [2, 3, 5]], [[30.5, 10, 2], [32.5, 10, 2]])
    divided = kernels.Correct(kernels.Constants(np.zeros((1, 1, 64, 64)), gain=4))
    below_the_flag = tm.trains(frames).apply_frames(divided)
    again, _ = table(kernels.peaks(below_the_flag, path, threshold=5, min_radius=12))
    np.testing.assert_allclose(again[:, [2, 3, 5]], found[:, [2, 3, 5]], atol=1e-3)
    cut = tm.trains(frames).roi(np.s_[20:, 4:])
    found, _ = table(kernels.peaks(cut, path, threshold=20, min_radius=12))
    np.testing.assert_allclose(found[:, 2:4], [[10.5, 6], [12.5, 6]])
    assert frames.max() == 9999


def test_a_checkpoint_knows_the_search(tmp_path):
    def run(threshold, radii):
        events = kernels.peaks(noise(2, 64, 64), radii, threshold=threshold)
        return table(events, backend="serial", checkpoint=tmp_path / "job")

    run(20, RADII)
    run(20, RADII)
    for other in ((21, RADII), (20, RADII + 1)):
        with pytest.raises(Exception, match="another job"):
            run(*other)


@pytest.mark.parametrize(
    "radii, options, message",
    [
        (RADII * 2e-4, {}, "not in metres"),
        (RADII[:10], {}, "array of radii has shape"),
        (RADII, {"min_radius": 100}, "No good pixel"),
        (RADII, {"snr": 0}, "snr positive"),
        (RADII, {"min_pixels": 300}, "min_pixels"),
        (RADII, {"background_radius": 1000}, "background_radius"),
        (RADII, {"modules": [0]}, "needs a geometry"),
    ],
)
def test_bad_arguments(radii, options, message):
    with pytest.raises((ValueError, tm.DataError), match=message):
        kernels.peaks(noise(1, 64, 64), radii, threshold=20, **options)


def test_raw_frames_are_refused(tmp_path):
    from extra_data import RunDirectory
    from extra_data.components import AGIPD1M

    tm.testing.write_run(tmp_path, kind="raw", trains=1, module_shape=(64, 64))
    raw = AGIPD1M(RunDirectory(tmp_path, parallelize=False), raw=True)
    with pytest.raises(tm.DataError, match="corrected frames"):
        kernels.peaks(raw, RADII, threshold=20)
    with pytest.raises(tm.DataError, match="corrected frames"):
        kernels.droplets(raw, 100)
