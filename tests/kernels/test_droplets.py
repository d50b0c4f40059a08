"""Photons from droplets, against planted ones and SciPy's labels."""

import numpy as np
import pytest
from scipy import ndimage, spatial, special

import trainmap as tm
from trainmap import kernels

ADU, NOISE = 150, 5


def photons(events, **options):
    """The (train, module, ss, fs) of each."""
    names = ("module", "ss", "fs")
    options = options or {"backend": "serial"}
    result = tm.reduce({name: tm.Collect(name) for name in names}, events, **options)
    columns = [result[name]["value"].values for name in names]
    return np.column_stack([result["ss"]["trainId"].values, *columns])


def planted(rate, side=200):
    """A noisy image of photons whose charge spreads by a fifth of a pixel, and their places."""
    rng = np.random.default_rng(0)
    places = rng.uniform(0.5, side - 1.5, (int(rate * side**2), 2))
    edges = np.arange(side + 1) - 0.5
    down, across = (np.diff(special.ndtr((edges - at[:, None]) / 0.2)) for at in places.T)
    return (ADU * down.T @ across + rng.normal(0, NOISE, (side, side))).astype(np.float32), places


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
@pytest.mark.parametrize("threshold", [None, 5 * NOISE])
def test_planted_photons_are_counted_and_found(rate, threshold):
    image, places = planted(rate)
    found = photons(kernels.droplets(image[None], ADU, threshold))[:, 2:]
    assert len(found) == pytest.approx(len(places), rel=0.02)
    assert np.quantile(spatial.KDTree(found).query(places)[0], 0.9) < 0.8


def test_counts_are_those_of_scipy_s_labels_in_each_module():
    rng = np.random.default_rng(1)
    frames = rng.exponential(18, (3, 2, 20, 30)).astype(np.float32)
    threshold = rng.uniform(40, 60, frames.shape[1:]).astype(np.float32)
    fixed, stored = rng.random((20, 30)) < 0.05, rng.random(frames.shape) < 0.05
    source = {"data": frames, "mask": stored.astype(np.uint32)}
    events = kernels.droplets(source, 100, threshold, rim_threshold=15, mask=fixed, field="data")
    found = photons(events)
    for train, module in np.ndindex(3, 2):
        image = np.where(fixed | stored[train, module], 0, frames[train, module])
        members = ndimage.binary_dilation(image >= threshold[module]) & (image >= 15)
        labels, count = ndimage.label(members)
        sums = ndimage.sum_labels(image, labels, np.arange(1, count + 1))
        own = (found[:, :2] == (train, module)).all(axis=1)
        assert own.sum() == np.floor(sums / 100 + 0.5).sum()
    np.testing.assert_array_equal(photons(events, workers=2), found)


def test_a_detector_s_modules_keep_their_numbers(tmp_path):
    from extra_data import RunDirectory
    from extra_data.components import AGIPD1M

    small = {"trains": 2, "modules": [3, 7], "module_shape": (16, 8), "rate": 0.3}
    truth = tm.testing.write_run(tmp_path, kind="photons", **small)
    found = photons(kernels.droplets(AGIPD1M(RunDirectory(tmp_path, parallelize=False)), 1))
    counts = np.zeros((8, 16, 8), int)
    np.add.at(counts, tuple(found[:, 1:].astype(int).T), 1)
    expected = sum(truth.photons(train).sum(axis=0) for train in truth.train_ids)
    np.testing.assert_array_equal(counts[[3, 7]], np.where(truth.mask, 0, expected))


def test_several_photons_are_placed_greedily():
    frames = np.zeros((2, 4, 6))
    frames[0, 1, 1:5] = 230, 70, 60, 40
    found = photons(kernels.droplets(frames, 100))
    # Two whole ones. The largest remainder then takes 0.3 of the 0.6 to its right, and the last
    # pixel's 0.4 is the largest that is left.
    np.testing.assert_allclose(found[:, 2:], [[1, 1], [1, 1], [1, 2.3], [1, 3.4]], rtol=1e-6)


def test_too_many_photons_are_an_error():
    with pytest.raises(Exception, match="Mask the direct beam"):
        photons(kernels.droplets(np.full((1, 4, 4), 1e30), 1))


@pytest.mark.parametrize(
    "shape, arguments, options, message",
    [
        ((1, 4, 4), (0,), {}, "must be positive"),
        ((1, 4, 4), (100, np.nan), {}, "must be positive"),
        ((1, 4, 4), (100, 10), {"rim_threshold": 20}, "from 0 to threshold"),
        ((1, 4, 4), (100, np.ones(3)), {}, "A threshold has shape"),
        ((1, 4), (100,), {}, r"frames of \(ss, fs\)"),
    ],
)
def test_bad_arguments(shape, arguments, options, message):
    with pytest.raises((ValueError, tm.DataError), match=message):
        kernels.droplets(np.zeros(shape), *arguments, **options)
