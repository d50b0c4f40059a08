"""Hits are found at any rate, and a faint frame that is no blank shot does not make hits."""

import numpy as np
import pytest

import trainmap as tm
from trainmap import kernels
from trainmap.results.analyses.hit_limits import limits


def found(lit, places=None):
    return lit > limits(lit.astype(float), places, 4, 200)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.2, 0.35, 0.5, 0.7, 0.8, 0.9])
@pytest.mark.parametrize("background", [0, 10, 3000])
def test_hits_of_any_strength_at_any_rate(rate, background):
    rng = np.random.default_rng(1)
    planted = rng.random(20_000) < rate
    blank = rng.poisson(background * rng.normal(1, 0.05, len(planted)))
    lit = blank + planted * (30 + background) * (1 + rng.lognormal(0, 1.5, len(planted)))
    assert (found(lit, np.arange(len(lit)) % 16) != planted).mean() < 0.003


def test_the_rate_and_the_background_may_drift():
    rng = np.random.default_rng(2)
    planted = rng.random(10_000) < np.linspace(0, 0.9, 10_000)
    lit = rng.poisson(np.linspace(20, 400, 10_000) + 200 * planted)
    assert (found(lit) != planted).mean() < 0.003


@pytest.mark.parametrize("faint", ["dark frames", "beam lost"])
def test_faint_frames_that_are_no_blank_shots(faint):
    rng = np.random.default_rng(3)
    frames = np.arange(4000)
    is_faint = frames % 10 == 0 if faint == "dark frames" else frames % 1000 >= 970
    planted = (rng.random(4000) < 0.03) & ~is_faint
    lit = rng.poisson(np.where(is_faint, 1, 100 + 300 * planted))
    assert (found(lit, frames % 10) != planted).mean() < 0.002


def test_combined_runs_are_judged_as_one():
    rng = np.random.default_rng(4)
    planted = (rng.random(400) < 0.6) & (np.arange(400) % 4 != 0)
    frames = rng.random((400, 16, 16)) < np.where(planted, 0.5, 0.02)[:, None, None]
    source = tm.trains(frames.astype("f4"), rows_per_train=4)
    whole, *parts = (
        kernels.find_hits(each, backend="serial") for each in (source, source[:50], source[50:])
    )
    np.testing.assert_array_equal(whole["hits"]["hit"], planted)
    np.testing.assert_array_equal(tm.combine(parts)["hits"]["limit"], whole["hits"]["limit"])
