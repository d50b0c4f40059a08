"""Digitizer pulses, against planted ones."""

import numpy as np
import pytest

import trainmap as tm
from trainmap import kernels

SERIAL = {"backend": "serial"}


def test_the_digitizer_finds_planted_pulses_on_an_interleaved_baseline():
    rng, starts = np.random.default_rng(0), np.arange(101, 500, 45)
    traces = np.tile(rng.integers(-50, 50, (5, 2, 4)), 150).astype(np.int16)
    heights = rng.integers(2, 90, (5, 2, len(starts))) * 4
    shape = np.zeros(45)
    shape[10:17], shape[30] = [0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25], 0.5
    planted = heights[..., None] * shape
    traces[..., 101 : 101 + 45 * len(starts)] -= planted.reshape(5, 2, -1).astype(np.int16)
    options = {"interleave": 4, "negative": True, "window": np.s_[5:20], "max_edges": 3}
    step = kernels.Digitizer(starts, baseline=np.s_[3:90], threshold=100, **options)
    names = ("pulses", "integral", "edges", "edge_count")
    result = tm.reduce(
        {n: tm.Collect(n) for n in names}, tm.trains(traces).apply_frames(step), **SERIAL
    )
    pulses, integral, edges, count = (result[name]["value"] for name in names)
    assert pulses.dims == ("trainId", "dim_0", "pulse", "sample")
    np.testing.assert_array_equal(pulses, planted)
    np.testing.assert_array_equal(integral, heights * 4)
    np.testing.assert_array_equal(count, (heights >= 100) * 1 + (heights >= 200))
    np.testing.assert_allclose(edges[..., 0], np.where(heights >= 100, 9 + 400 / heights, np.nan))
    np.testing.assert_allclose(edges[..., 1], np.where(heights >= 200, 29 + 200 / heights, np.nan))
    assert np.isnan(edges[..., 2]).all()


def test_the_digitizer_refuses_what_lies_outside_the_trace():
    source = tm.trains(np.zeros((2, 100)))
    with pytest.raises(tm.DataError, match=r"sample 130.*\(100,\)"):
        source.apply_frames(kernels.Digitizer([10, 70], baseline=None))
    with pytest.raises(ValueError, match="baseline"):
        source.apply_frames(kernels.Digitizer([10, 20], baseline=np.s_[90:200]))
    with pytest.raises(ValueError, match="window"):
        kernels.Digitizer([10, 20], baseline=None, window=np.s_[5:50])


@pytest.mark.parametrize(
    "claimed", [{"starts": range(10**15)}, {"starts": [0, 5], "max_edges": 10**12}], ids=str
)
def test_claimed_sizes_are_refused_before_anything_is_built(claimed):
    with pytest.raises(ValueError, match="may"):
        kernels.Digitizer(baseline=None, **claimed)
