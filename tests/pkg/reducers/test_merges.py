"""The corners of merging states and of combining results, which random cases seldom reach."""

import numpy as np
import pytest
from tuned import Tuned

import trainmap as tm


def combined(reducer, *sources):
    return tm.combine(tm.reduce({"r": reducer}, each, backend="serial") for each in sources)["r"]


def test_of_equal_keys_the_first_result_wins():
    runs = [tm.trains(np.array([5.0, 1.0]), train_ids=ids) for ids in ([20, 21], [10, 11])]
    assert combined(tm.TopK(k=3), *runs)["trainId"].values.tolist() == [20, 10, 21]


def test_a_group_that_one_result_lacks_adds_no_rows_to_the_top():
    runs = [
        {"data": np.array([value]), "cell": np.array([cell])} for value, cell in ((-1, 0), (-2, 1))
    ]
    assert combined(tm.TopK(k=2, by="cell"), *runs)["value"].values.tolist() == [[-1], [-2]]


@pytest.mark.parametrize(
    ("means", "expected"),
    [((np.inf, 1.0), np.inf), ((1.0, -np.inf), -np.inf), ((np.inf, np.inf), np.inf)],
)
def test_an_infinite_mean_stays_infinite(means, expected):
    assert combined(tm.MeanStd(), *(np.array([mean]) for mean in means))["mean"] == expected


def test_a_result_of_one_row_adds_to_the_spread():
    found = combined(tm.MeanStd(ddof=1), np.array([1.0]), np.array([2.0, 6.0]))
    assert float(found["std"]) == pytest.approx(np.std([1, 2, 6], ddof=1))


def test_weights_that_add_up_to_1_are_not_one_row():
    values, weights = np.array([1.0, 5.0, 2.0, 9.0]), np.array([0.5, 0.5, 1.0, 2.0])
    halves = [{"data": values[part], "w": weights[part]} for part in np.s_[:2, 2:]]
    found = combined(tm.Covariance(weights="w"), *halves)
    assert float(found["covariance"]) == pytest.approx(np.cov(values, aweights=weights, ddof=0))


def test_large_integers_stay_exact_beside_a_result_with_gaps():
    large = np.array([[2**62 + 1, 2**62 + 1]])
    gaps = np.ma.MaskedArray([[1, 1]], [[True, False]])
    assert combined(tm.Max(), large, gaps)["max"].values.tolist() == [2**62 + 1] * 2


def test_merged_sums_of_integers_carry_before_they_wrap():
    reducer = tm.Sum()
    slots = reducer.state(tm.Field((), np.dtype(np.int32)))
    state = {name: np.zeros(1, slot.dtype) for name, slot in slots.items()}
    share = {name: array.copy() for name, array in state.items()}
    share["sum"][:] = 2**60  # What 2**29 of the largest values add up to.
    for _ in range(16):
        reducer.merge(state, share)
    outputs = reducer.finish(state, 1)
    assert int(outputs["high"][0]) * 2**32 + int(outputs["sum"][0]) == 2**64


class CountsAbsent(tm.Sum):
    """It needs a slot that `Sum` itself can merge without, and has a finish of its own."""

    def merge(self, state, other):
        for name in ("rows", "absent", "sum"):
            state[name] += other[name]

    def finish(self, state, groups):
        return {"sum": state["absent"].astype(float), "count": state["absent"]}


@pytest.mark.parametrize("strategy", ["by_train", "by_region", "by_group"])
@pytest.mark.parametrize("gap_in", [0, 5])
def test_large_states_of_which_only_some_shares_have_gaps(strategy, gap_in):
    frames = np.random.default_rng(0).integers(0, 9, (6, 2, 2, 128, 256)).astype(np.float32)
    frames[gap_in, 1, 1, 3, 4] = np.nan
    data, cells = frames.reshape(12, 2, 128, 256), np.tile([7, 3], 6)
    fields = {"data": data, "cell": cells}
    source = tm.trains({name: tm.trains(x, rows_per_train=2) for name, x in fields.items()})
    job = {"sum": tm.Sum(by="cell"), "absent": CountsAbsent(by="cell")}
    tuned = Tuned(strategies=(strategy,), ranges=3, large_state=1)
    result = tuned.reduce(job, source, backend="serial")
    assert result.report.shares > 1
    by_cell = frames[:, ::-1]
    np.testing.assert_array_equal(result["sum"]["sum"], np.nansum(by_cell, axis=0))
    np.testing.assert_array_equal(result["sum"]["count"], np.isfinite(by_cell).sum(axis=0))
    np.testing.assert_array_equal(result["absent"]["sum"], np.isnan(by_cell).sum(axis=0))
