"""In-memory sources and the core steps, against NumPy and plain Python."""

import pickle

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import trainmap as tm

CUBE = np.arange(4 * 5 * 6 * 7).reshape(4, 5, 6, 7)


def values(source):
    return [data for _, _, data in source]


def collected(source, field="data"):
    return tm.reduce({"c": tm.Collect(field)}, source, backend="serial")["c"]["value"]


@pytest.mark.parametrize("axis", [0, 2, -1])
def test_arrays_along_any_axis(axis):
    assert np.array_equal(values(tm.trains(CUBE, axis=axis)), np.moveaxis(CUBE, axis, 0))


def test_xarray_keeps_its_labels():
    coords = {"trainId": [7, 9, 12], "q": [0.1, 0.2]}
    array = xr.DataArray(np.arange(6).reshape(2, 3), coords, ("q", "trainId"), attrs={"units": "J"})
    source = tm.trains(array)
    assert source.train_ids.tolist() == [7, 9, 12] and values(source)[1].equals(
        array.sel(trainId=9)
    )
    total = tm.reduce({"s": tm.Sum()}, source)["s"]["sum"]
    assert total.equals(array.sum("trainId")) and total.attrs["units"] == "J"
    assert list(tm.trains(xr.Dataset({"a": array, "b": -array})).fields) == ["a", "b"]


def test_sequences_pass_any_objects_and_reduce_numbers():
    items = ["text", None, [1, 2], {3}]
    assert values(tm.trains(items)) == items
    assert collected([1, 2.5, True]).values.tolist() == [1, 2.5, 1]
    assert values(tm.trains([{"a": 1}, {"b": 2}])) == [{"a": 1}, {"b": 2}]
    with pytest.raises(tm.DataError, match="train 1 has rows of shape \\(2,\\)"):
        collected([np.ones(1), np.ones(2)])
    with pytest.raises(TypeError, match="list\\(\\)"):
        tm.trains(iter(items))


@given(st.data())
def test_nested_rois_index_as_numpy(data):
    source, expected = tm.trains(CUBE), CUBE
    for _ in range(2):
        shape = expected.shape[1:]
        indices = hnp.basic_indices(shape, allow_newaxis=True)
        if shape and all(shape):
            indices |= hnp.integer_array_indices(shape) | hnp.arrays(bool, shape)
        index = data.draw(indices)
        source, expected = source.roi(index), np.array([row[index] for row in expected])
    assert np.array_equal(values(pickle.loads(pickle.dumps(source))), expected)


def test_a_single_value_can_gain_an_axis():
    assert np.array_equal(values(tm.trains(np.arange(3)).roi(None)), [[0], [1], [2]])


def test_selection():
    source = tm.trains(np.arange(5), train_ids=[10, 11, 13, 14, 15])
    mask = xr.DataArray([True, False, True], {"trainId": [15, 14, 10]})
    chosen = [
        source[::-2],
        source[[True, False] * 2 + [True]],
        source.by_id([14, 10]),
        source[mask],
    ]
    assert list(map(values, chosen)) == [[4, 2, 0], [0, 2, 4], [3, 0], [0, 4]]
    assert values(source.by_id(np.s_[11:15])) == [1, 2, 3]
    with pytest.raises(tm.DataError, match="no train 12"):
        source.by_id([12])
    with pytest.raises(IndexError, match="2 entries for 5"):
        source[[True, False]]


ID_SETS = st.lists(st.integers(1, 9), unique=True, max_size=6).flatmap(
    lambda ids: st.permutations([0, *ids])
)


@given(ID_SETS, ID_SETS, st.sampled_from(["inner", "left", "outer"]))
def test_joins_go_by_id(first, second, how):
    """The IDs are too large for a float to tell apart, and of two types."""
    base = 2**60
    a = tm.trains(first, train_ids=np.array(first, np.uint64) + base)
    b = tm.trains(second, train_ids=np.array(second, np.int64) + base)
    ids = {
        "inner": [i for i in first if i in second],
        "left": first,
        "outer": sorted({*first, *second}),
    }
    expected = [
        (index, base + i, {"a": i if i in first else None, "b": i if i in second else None})
        for index, i in enumerate(ids[how])
    ]
    assert list(tm.trains({"a": a, "b": b}, join=how)) == expected


def test_joins_refuse_what_cannot_be_matched():
    run = tm.trains([1, 2], train_ids=[1000, 1001])
    with pytest.raises(tm.DataError, match="no train ID in common.*train_ids="):
        tm.trains({"run": run, "plain": np.ones(2)}, join="left")
    with pytest.raises(tm.DataError, match="'twice' has duplicate train IDs, such as 1000"):
        tm.trains({"run": run, "twice": run[[0, 0]]})
    assert len(tm.trains({"run": run, "none": run[:0]})) == 0


def test_a_join_reports_its_losses_and_leaves_out_unlabelled_rows():
    frames = tm.trains(np.arange(6), rows_per_train=2)
    sources = {"data": frames, "label": tm.trains([5, 6], train_ids=[0, 2])}
    for how, unlabelled in (("inner", {}), ("left", {"s": 2})):
        result = tm.reduce({"s": tm.Sum(by="label")}, tm.trains(sources, join=how))
        assert result["s"]["sum"].values.tolist() == [1, 9]
        assert (
            result.report.lost == {"data": 0, "label": 1} and result.report.unlabelled == unlabelled
        )


def test_a_train_dropped_from_one_side_leaves_an_inner_join():
    strong = tm.trains([1, 9, 9]).apply(lambda index, train_id, x: x if x > 5 else None)
    sources = {"data": np.array([10, 20, 30]), "pulse": strong}
    assert collected(sources).values.tolist() == [20, 30]
    assert collected(tm.trains(sources, join="left")).values.tolist() == [10, 20, 30]


def test_fields_with_other_frames_are_not_paired():
    rows = {
        key: tm.trains(np.arange(4), rows_per_train=n) for key, n in (("data", [1, 3]), ("b", 2))
    }
    with pytest.raises(tm.DataError, match="Train 0 has 1 rows of 'data' but 2 of 'b'"):
        tm.plan({"s": tm.Sum(by="b")}, rows)


def test_frames_keep_their_places_and_pulses():
    det = tm.trains(np.arange(9), rows_per_train=[4, 0, 2, 3])
    xgm = 10 * np.arange(4)[:, None] + np.arange(5.0)
    joined = tm.trains({"data": det, "xgm": xgm}, join="left")
    for source in (
        joined.frames(np.s_[1:]).per_pulse("xgm"),
        joined.per_pulse("xgm").frames([1, 2, 3]),
    ):
        assert collected(source, "xgm").values.tolist() == [1, 2, 3, 21, 31, 32]
        assert collected(source)["frame"].values.tolist() == [1, 2, 3, 1, 1, 2]
    hits = collected(joined.frames(np.s_[1:])) % 2 == 1
    assert collected(joined.frames(hits)).values.tolist() == [1, 3, 5, 7]
    spaced = collected(joined.per_pulse("xgm", slots=[0, -1, 1, -1]), "xgm")
    np.testing.assert_array_equal(spaced[:4], [0, np.nan, 1, np.nan])


def test_apply_adds_replaces_and_multiplies():
    source = tm.trains(np.array([2, 0, 1]))
    assert values(source.apply(lambda i, t, x: {"twice": 2 * x}))[0] == {"data": 2, "twice": 4}
    ragged = source.apply(lambda i, t, x: {"hits": tm.Rows(np.arange(x) + 0.5)})
    result = tm.reduce({"s": tm.Sum("hits", by="data")}, ragged)["s"]
    assert result["sum"].to_series().to_dict() == {1: 0.5, 2: 2.0}


def test_steps_cannot_spoil_their_input_or_earlier_outputs():
    buffer = np.zeros(2)

    def per_train(index, train_id, data):
        data += 1
        buffer[:] = index
        return {"index": buffer}

    def per_block(rows):
        rows += 1
        return {"more": rows}

    source = tm.trains(np.zeros((600, 2))).apply(per_train).apply_frames(per_block)
    result = tm.reduce({key: tm.Sum(key) for key in ("more", "index", "data")}, source)
    assert [int(each["sum"][0]) for each in result.values()] == [600, 599 * 300, 0]


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda i, t, x: 0.5 if i else 0, "float64 values that do not fit the first train's int64"),
        (lambda i, t, x: np.ones(i + 1), "tm.Rows"),
        (lambda i, t, x: {"data": 1, "new": 1} if i else {"data": 1}, "same keys"),
    ],
)
def test_outputs_that_change_are_refused(kernel, words):
    with pytest.raises(tm.DataError, match=words):
        collected(tm.trains(range(3)).apply(kernel))


def test_mistakes_are_named():
    with pytest.raises(tm.DataError, match="one row for each"):
        collected(tm.trains(CUBE).apply_frames(np.sum))
    with pytest.raises(KeyError, match="Did you mean 'energy'"):
        collected({"energy": [1], "motor": [2]}, "enrgy")
    with pytest.raises(ValueError, match="Say which field"):
        tm.trains({"a": CUBE, "b": CUBE}).roi(0)
    with pytest.raises(IndexError, match="shape \\(5, 6, 7\\)"):
        tm.trains(CUBE).roi(5)
    with pytest.raises(ValueError, match="at most 64 steps"):
        source = tm.trains(CUBE)
        for _ in range(65):
            source = source[:]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"data": x}])
def test_the_deepest_allowed_chain_runs(wrap):
    source = tm.trains(np.zeros(3))
    for _ in range(64):
        source = source.apply(lambda index, train_id, data: wrap(data + 1))
    assert collected(source).values.tolist() == [64] * 3
