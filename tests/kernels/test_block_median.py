"""Common mode finds NumPy's median, and even bins NumPy's counts, however the values are spread."""

import warnings

import numpy as np
import pytest

import trainmap as tm
from trainmap import kernels

SPREADS = {
    "noise": lambda rng, shape: rng.normal(0.1, 0.2, shape),
    "whole numbers": lambda rng, shape: rng.normal(0, 3, shape).round(),
    "mostly zeros": lambda rng, shape: rng.poisson(0.3, shape),
    "two values": lambda rng, shape: rng.choice([-1, 2], shape),
    "all exponents": lambda rng, shape: (
        rng.choice([-1, 1, 1], shape) * 10 ** rng.uniform(-44, 38, shape)
    ),
    "infinities": lambda rng, shape: rng.choice([-np.inf, -0.0, 0, 1, 2, np.inf], shape),
    "mostly NaN": lambda rng, shape: np.where(rng.random(shape) < 0.9, np.nan, rng.random(shape)),
    "near edges": lambda rng, shape: rng.integers(-30, 90, shape) / 10 + rng.normal(0, 2e-7, shape),
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("spread", SPREADS)
def test_medians_and_counts(spread, dtype):
    for width in (1, 2, 7, 64, 1001):
        frames = SPREADS[spread](np.random.default_rng(width), (3, 40, width)).astype(dtype)
        source = tm.trains(frames).apply_frames(kernels.CommonMode((1, width), limit=None))
        with warnings.catch_warnings(action="ignore"):
            median = np.nanmedian(frames.astype("f8"), axis=2, keepdims=True).astype(dtype)
            expected = np.where(np.isnan(median), frames, frames - median)
        np.testing.assert_array_equal([frame for _, _, frame in source], expected)

    for bins, ends in [(80, (-2, 6)), (7, (0.1, 0.8)), (30_000, (-1, 2))]:
        job = {"h": tm.Histogram(bins=bins, range=ends)}
        counts = tm.reduce(job, frames, backend="serial")["h"]["count"]
        edges = np.histogram_bin_edges(frames[:0], bins, ends)
        np.testing.assert_array_equal(counts, np.histogram(frames[frames == frames], edges)[0])
