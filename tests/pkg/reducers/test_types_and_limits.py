"""The edges of each reducer: types, limits, ties and refusals."""

import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import trainmap as tm
from trainmap.reducers import selection
from trainmap.testing import check_reducer


def run(reducer, source):
    return tm.reduce({"x": reducer}, source, backend="serial")["x"]


any_rows = arrays(
    st.sampled_from(["u1", "i1", "u2", "i2", "i4", "u8", "i8", "f2", "f4", "f8"]),
    st.tuples(st.integers(1, 20), st.integers(1, 4)),
)


@given(any_rows, st.floats(0, 1))
def test_selection_finds_the_neighbours_among_any_bit_patterns(rows, q):
    group = np.zeros(len(rows), np.int64)
    counts, low, high = selection.neighbours(rows, None, group, 1, np.array([q]))
    for p, column in enumerate(np.sort(rows, axis=0).T):
        column = column[column == column]
        assert counts[0, p] == len(column)
        if len(column):
            rank = int((len(column) - 1) * q)
            assert low[0, 0, p] == column[rank]
            assert high[0, 0, p] == column[min(rank + 1, len(column) - 1)]


@pytest.mark.parametrize("dtype", ["u2", ">i2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(101, 1500), (64, 257), (70_000, 3)])
def test_medians_and_quantiles_have_the_bits_of_numpy(dtype, shape):
    rng = np.random.default_rng(0)
    rows = (rng.normal(rng.uniform(100, 9000, shape[1]), 20, shape)).astype(dtype)
    rows[rng.random(shape) < 0.01] = 32767
    median = run(tm.Median(), rows)["median"].values
    np.testing.assert_array_equal(median, np.median(rows, axis=0), strict=True)
    expected = np.quantile(rows.astype(float), 0.123, axis=0).astype(median.dtype)
    np.testing.assert_array_equal(run(tm.Quantile(q=0.123), rows)["quantile"], expected)


def test_masked_integers_at_the_ends_of_their_range():
    rows = np.ma.MaskedArray([[65535, 0, 7], [65535, 0, 7], [3, 65535, 7]], dtype="u2")
    rows[2, 0] = rows[0, 1] = rows[:, 2] = np.ma.masked
    np.testing.assert_array_equal(run(tm.Median(), rows)["median"], [65535, 32767.5, np.nan])
    np.testing.assert_array_equal(run(tm.Min(), rows)["min"], [65535, 0, np.nan])
    np.testing.assert_array_equal(run(tm.Max(), rows)["max"], [65535, 65535, np.nan])


def test_infinities_are_values():
    rows = np.array([[np.inf, -np.inf, 1], [np.inf, 1, 2], [np.nan, np.nan, np.inf]], "f4")
    np.testing.assert_array_equal(run(tm.Median(), rows)["median"], [np.inf, -np.inf, 2])
    np.testing.assert_array_equal(run(tm.Min(), rows)["min"], [np.inf, -np.inf, 1])
    assert run(tm.Max(), rows)["count"].values.tolist() == [2, 2, 3]


@pytest.mark.parametrize("dtype", ["?", ">u2", "i8", "f2"])
def test_extremes_keep_the_type(dtype):
    rows = np.array([[0, 1], [1, 1]], dtype)
    found = run(tm.Min(), rows)["min"].values
    assert found.dtype == np.dtype(dtype).newbyteorder("=")
    assert found.tolist() == [0, 1]


def test_a_gap_does_not_round_large_integers():
    rows = np.ma.MaskedArray([[2**62 + 1, 0]], [[False, True]])
    found = run(tm.Max(), rows)["max"].values
    assert found[0] == 2**62 + 1
    assert np.isnan(found[1])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "i8"])
@given(
    low=st.floats(-100, 100), width=st.floats(0.1, 300), bins=st.integers(1, 70), even=st.booleans()
)
def test_histograms_agree_with_numpy_on_and_beside_every_edge(dtype, low, width, bins, even):
    options = {"bins": bins, "range": (low, low + width)}
    if not even:
        options = {"bins": low + width * np.linspace(0, 1, bins + 1) ** 3}
    edges = np.histogram_bin_edges(np.empty(0, dtype), **options)
    near = edges.astype(dtype if dtype[0] == "f" else float)
    around = [near, np.nextafter(near, np.inf), np.nextafter(near, -np.inf), near + 1, near - 1]
    rows = np.tile(np.concatenate(around).astype(dtype), (2, 1))
    found = run(tm.Histogram(**options), rows)
    np.testing.assert_array_equal(found["count"], np.histogram(rows, **options)[0])
    np.testing.assert_array_equal(found["edges"], edges, strict=True)


@pytest.mark.parametrize(
    ("values", "edges"),
    [
        ([-np.inf, -1, 0, np.nan, np.inf], [-np.inf, 0, np.inf]),
        ([-np.inf, 0.5, 1e308, np.inf], [0, 1, 2]),
        ([2**60, 2**60 + 1, 2**60 + 2, 2**60 + 3], [2**60 + 1, 2**60 + 2]),
        (np.array([0, 1, 2, 2, 3], "u2"), [0, 1, 2]),
        (np.array([0, 1, 9, 9, 10], "u2"), [0, 1, 9]),
    ],
)
def test_histograms_of_extreme_values(values, edges):
    found = run(tm.Histogram(bins=edges), np.array(values))["count"]
    np.testing.assert_array_equal(found, np.histogram(values, edges)[0])


def test_the_brightest_frames_come_with_their_ids():
    rng = np.random.default_rng(1)
    frames = rng.integers(0, 50, (12, 700)).astype("f4")
    frames[7] += 5
    frames[2] = frames[9] = frames[7] + 1
    frames[4] = np.nan
    shape = {"train_ids": [10, 11, 13], "rows_per_train": 4}
    source = {
        "data": tm.trains(frames, **shape),
        "pulseId": tm.trains(np.arange(12) % 4 * 8, **shape),
    }
    top = run(tm.TopK(k=3), source)
    np.testing.assert_array_equal(top["value"], frames[[2, 9, 7]])
    np.testing.assert_array_equal(top["key"], frames[[2, 9, 7]].sum(1))
    assert top["trainId"].values.tolist() == [10, 13, 11]
    assert top["frame"].values.tolist() == [2, 1, 3]
    assert top["pulseId"].values.tolist() == [16, 8, 24]
    assert run(tm.TopK(k=100), source).sizes["rank"] == 11


def test_units_and_axes_are_carried():
    def labelled(values, units, *dims, **coords):
        return xarray.DataArray(values, coords, ("trainId", *dims), attrs={"units": units})

    source = {
        "data": labelled(np.arange(8.0).reshape(4, 2), "keV", "q", q=[0.5, 1.5]),
        "xgm": labelled(np.arange(1.0, 5), "uJ"),
    }
    assert run(tm.Ratio("data", "xgm"), source)["ratio"].units == "keV / uJ"
    assert run(tm.Covariance("data", "xgm"), source)["covariance"].units == "keV * uJ"
    assert run(tm.Median(), source)["median"].units == run(tm.Max(), source)["max"].units == "keV"
    assert run(tm.Histogram(bins=[0, 9]), source)["edges"].units == "keV"
    assert run(tm.TopK(key="xgm"), source)["key"].units == "uJ"
    square = run(tm.Covariance(), source)["covariance"]
    assert square.dims == ("q", "other_q")
    assert float(square.sel(q=0.5, other_q=1.5)) == 5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tm.Median(weights="one"), "takes no weights"),
        (lambda: tm.Quantile(q=50), "from 0 to 1"),
        (lambda: tm.Quantile(q=[]), "from 0 to 1"),
        (lambda: tm.Histogram(bins=10), "needs range="),
        (lambda: tm.Histogram(bins=10, range=(1, 1)), "needs range="),
        (lambda: tm.Histogram(bins=[0, 1], range=(0, 1)), "only with a number"),
        (lambda: tm.Histogram(bins="auto"), "list of edges"),
        (lambda: tm.Histogram(bins=[1, 0]), "must rise"),
        (lambda: tm.Histogram(bins=10**9, range=(0, 1)), "1 to 16,777,216 bins"),
        (lambda: tm.TopK(k=0), "at least 1"),
        (lambda: tm.TopK(key=np.sum), "name of a field"),
        (lambda: tm.TopK(key="three"), "one value for each row"),
        (lambda: tm.Ratio("data", "three"), "numerator's shape"),
        (lambda: tm.Ratio("data", np.ones(2)), "name of a field"),
        (lambda: tm.Covariance("wide"), "pairs of pixels"),
        (lambda: tm.Covariance(weights="one"), "negative weight"),
        (lambda: tm.Max("complex"), "real numbers"),
        (lambda: tm.Ratio("data", "complex"), "real numbers"),
    ],
)
def test_refusals(make, message):
    source = {"data": np.ones((2, 2)), "one": -np.ones(2), "three": np.ones((2, 3))}
    source |= {"wide": np.ones((2, 10**5), "u1"), "complex": np.ones(2, complex)}
    with pytest.raises((ValueError, TypeError), match=message):
        run(make(), source)


class Total(tm.Reducer):
    pixelwise = True

    def state(self, field):
        return {"total": tm.Slot(field.shape)}

    def update(self, state, batch):
        np.add.at(state["total"], batch.group, batch.values)

    def merge(self, state, other):
        state["total"] += other["total"]


class Remembers(Total):
    def finish(self, state, groups):
        self.calls = getattr(self, "calls", 0) + 1
        return {"total": state["total"] * self.calls}


class Overwrites(Total):
    def update(self, state, batch):
        state["total"][0] = batch.values.sum(0)


class StartsAtOne(Total):
    def state(self, field):
        return {"total": tm.Slot(field.shape, fill=1)}


class KeepsTheLarger(Total):
    def merge(self, state, other):
        state["total"] = np.maximum(state["total"], other["total"])


class Last(Total):
    def update(self, state, batch):
        state["total"][batch.group] = batch.values

    def merge(self, state, other):
        state["total"] = np.where(other["total"] != 0, other["total"], state["total"])


class Normalises(Total):
    def update(self, state, batch):
        np.add.at(state["total"], batch.group, batch.values / batch.values.sum(1, keepdims=True))


class SumsEachBatch(Total):
    def update(self, state, batch):
        state["total"][0] += batch.values[::-1].cumsum(0)[-1]


class Flattens(Total):
    def finish(self, state, groups):
        return {"total": state["total"].sum(1)}


class Scribbles(Total):
    def update(self, state, batch):
        batch.values[...] = 0


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Remembers, "law of repetition"),
        (Overwrites, "law of batches"),
        (StartsAtOne, "law of identity"),
        (KeepsTheLarger, "law of splitting"),
        (Last, "law of order.*ordered = True"),
        (Normalises, "law of pixelwise"),
        (SumsEachBatch, "law of pixelwise"),
        (Flattens, "must end in the field's shape"),
        (Scribbles, "changes batch.values"),
    ],
)
def test_check_reducer_names_the_broken_law(kind, message):
    rows = np.random.default_rng(0).uniform(1, 2, (30, 4))
    check_reducer(Total(), rows)
    with pytest.raises(AssertionError, match=message):
        check_reducer(kind(), rows)


def test_check_reducer_does_not_pass_for_lack_of_rows():
    with pytest.raises(ValueError, match="3 trains"):
        check_reducer(Total(), np.ones(2))
    with pytest.raises(ValueError, match="leave in"):
        check_reducer(Total(where="never"), {"data": np.ones(5), "never": np.zeros(5, bool)})


def test_a_claimed_size_is_refused_before_it_is_built():
    with pytest.raises(ValueError, match="at most 16,777,216 rows"):
        tm.TopK(k=10**12)
    with pytest.raises(ValueError, match="1 to 16,777,216 bins"):
        tm.Histogram(bins=range(10**12))
    with pytest.raises(MemoryError):
        tm.reduce({"top": tm.TopK(k=2**24)}, np.ones((2, 1024, 1024)), backend="serial")
