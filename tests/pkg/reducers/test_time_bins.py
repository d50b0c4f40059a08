"""Bins whose edges are times."""

import numpy as np
import pandas as pd
import pytest

import trainmap as tm

START = np.datetime64("2024-05-01T10:00:00", "s")
MINUTES = np.array(["2024-05-01T10:00", "2024-05-01T10:01", "2024-05-01T10:02"], "M8[m]")


def counts(times, edges):
    source = {"data": np.ones(len(times)), "t": times}
    return tm.reduce({"n": tm.Sum(by=tm.Bins("t", edges))}, source, backend="serial")["n"]["sum"]


@pytest.mark.parametrize("unit", ["s", "ns"])
@pytest.mark.parametrize("edges", [MINUTES, MINUTES.tolist(), pd.DatetimeIndex(MINUTES)])
def test_times_are_binned_in_any_unit(edges, unit):
    times = np.append(START + np.array([-1, 0, 59, 60, 61, 120, 121]), np.datetime64("NaT"))
    found = counts(times.astype(f"M8[{unit}]"), edges)
    assert found.values.tolist() == [2, 3]
    np.testing.assert_equal(found["t"].values, START + np.array([30, 90]))


def test_times_are_no_edges_for_numbers():
    with pytest.raises(TypeError, match="datetime64.*but 't' is float64"):
        counts(np.arange(3.0), MINUTES)
