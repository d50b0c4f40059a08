"""Every built-in reducer agrees with NumPy, and has the same bits however it is run."""

import dataclasses
import os
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reducer_cases import Case, assert_same_bits
from tuned import OWNING, Tuned

import trainmap as tm
from trainmap.testing import check_reducer

cases = st.builds(
    Case,
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(["uint16", "float32", "int64"]),
    shape=st.sampled_from([(), (5,), (2, 3)]),
    trains=st.integers(3, 20),
    holes=st.booleans(),
    by=st.sampled_from([None, "cell", "bins", "both"]),
    where=st.sampled_from([None, "hit", "good"]),
    weights=st.sampled_from([None, "weight"]),
).filter(lambda case: case.shape or case.where != "good")


many_shares = Tuned(strategies=("by_train",), ranges=7)
owned = Tuned(**OWNING)


@given(cases)
def test_merged_shares_match_numpy(case):
    result = many_shares.reduce(case.reducers(), case.source, backend="serial")
    assert result.report.passes == 1 and result.report.shares > 1
    case.check(result)


@settings(max_examples=20)
@given(cases.filter(lambda case: case.by is not None))
def test_owned_groups_match_numpy(case):
    assert owned.strategies(case.reducers(), case.source)["MeanStd"] == "by_group"
    case.check(owned.reduce(case.reducers(), case.source, backend="serial"))


@settings(max_examples=10)
@given(cases.filter(lambda case: case.shape))
def test_owned_regions_match_numpy(case):
    tuned = Tuned(**OWNING | {"strategies": ("by_region",)})
    reducers = {name: case.reducers()[name] for name in ("Median", "MeanStd", "Max")}
    assert set(tuned.strategies(reducers, case.source).values()) == {"by_region"}
    case.check(tuned.reduce(reducers, case.source, backend="serial"))


def dawdle(rows):
    time.sleep(os.urandom(1)[0] / 255 * 0.004)
    return rows


@pytest.mark.parametrize("plan", [many_shares, owned], ids=["merged", "owned"])
@settings(max_examples=3)
@given(case=cases)
def test_bits_do_not_depend_on_workers_or_back_end(plan, case):
    source, reducers = case.source.apply_frames(dawdle, field="data"), case.reducers()
    expected = plan.reduce(reducers, source, backend="serial")
    assert expected.report.shares > 1
    case.check(expected)
    for backend, workers in [("processes", 1), ("processes", 3), ("threads", 4)]:
        assert_same_bits(plan.reduce(reducers, source, backend=backend, workers=workers), expected)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
@pytest.mark.parametrize("by", [None, "cell"])
def test_bits_do_not_depend_on_regions(dtype, by):
    case = Case(1, dtype, (6, 50), trains=200, by=by, where="good")
    reducers = case.reducers()
    reducers = {n: reducers[n] for n in ("Median", "Quantile", "MeanStd", "Max", "Pixels", "Ratio")}
    roomy = owned.plan(reducers, case.source, workers=1)
    memory = int(roomy.peak_memory * 0.9)
    while len(owned.plan(reducers, case.source, memory=memory).shares) <= len(roomy.shares):
        memory = int(memory * 0.9)
    tiled = owned.reduce(reducers, case.source, memory=memory, workers=2)
    assert_same_bits(tiled, owned.reduce(reducers, case.source, backend="serial"))
    case.check({name: tiled[name] for name in ("Median", "MeanStd", "Max", "Ratio")})


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
@pytest.mark.parametrize("name", Case(0).reducers())
def test_built_in_reducers_keep_the_laws(name, dtype):
    case = Case(2, dtype, weights="weight" if dtype == "float32" else None)
    assert check_reducer(case.reducers()[name], case.source) is None


@pytest.mark.parametrize("name", Case(0).reducers())
def test_no_rows_give_no_values(name):
    case = Case(3, "uint16", where="hit")
    case.fields["hit"][:] = False
    job = {name: case.reducers()[name], "all rows": tm.Count("hit")}  # Alone it is refused.
    case.check({name: tm.reduce(job, case.source, backend="serial")[name]})


def test_labels_that_a_step_computes():
    case = Case(4)
    source = case.source.apply_frames(lambda cell: cell + 0, field="cell")
    case.check(many_shares.reduce(case.reducers(), source, workers=2))


@settings(max_examples=15)
@given(cases, st.integers(1, 2))
def test_combined_parts_match_numpy(case, cut):
    case = dataclasses.replace(case, trains=case.trains + 2)
    reducers = {n: r for n, r in case.reducers().items() if n not in ("Median", "Quantile")}
    parts = [
        tm.reduce(reducers, case.source[part], backend="serial")
        for part in (slice(cut), slice(cut, cut + 1), slice(cut + 1, None))
    ]
    case.check(tm.combine(parts))


@pytest.mark.parametrize("dtype", ["uint16", "int64", "uint64"])
def test_integer_sums_never_wrap(dtype):
    ends = np.iinfo(dtype)
    rows = np.tile(np.array([ends.max, ends.min, ends.max - 1], dtype), (70_000, 1))
    total = many_shares.reduce({"s": tm.Sum()}, rows, workers=2)["s"]["sum"]
    assert total.values.tolist() == [70_000 * n for n in (ends.max, ends.min, ends.max - 1)]


def test_a_spread_of_1_on_an_offset_of_1e9():
    rng = np.random.default_rng(5)
    x, y = 1e9 + rng.normal(size=(2, 3000, 2))
    wide = rng.uniform(1e-3, 1e9, 3000)
    source = {"data": x, "y": y, "wide": wide, "double": 2 * wide + (x[:, 0] - 1e9)}
    reducers = {
        "noise": tm.MeanStd(),
        "self": tm.Covariance(ddof=1),
        "ratio": tm.Ratio("data", "y"),
        "tight": tm.Ratio("double", "wide"),
    }
    source = tm.trains(source)
    whole = many_shares.reduce(reducers, source, workers=2)
    halves = tm.combine(many_shares.reduce(reducers, part) for part in (source[:900], source[900:]))
    for result in (whole, halves):
        np.testing.assert_allclose(result["noise"]["std"], x.std(0), rtol=1e-8)
        np.testing.assert_allclose(result["self"]["covariance"], np.cov(x.T), atol=1e-8)
        for name, a, b in (("ratio", x, y), ("tight", 2 * wide + (x[:, 0] - 1e9), wide)):
            misses = ((a - a.sum(0) / b.sum(0) * b) ** 2).sum(0)
            error = np.sqrt(misses * 3000 / 2999) / b.sum(0)
            np.testing.assert_allclose(result[name]["error"], error, rtol=1e-6)
