"""Joins of three sources by train ID, against Python's sets."""

import pytest

import trainmap as tm

IDS = {"a": [5, 1, 2, 3, 4], "b": [2, 3, 4, 5, 6], "c": [1, 3, 4, 5, 7]}


def sources():
    return {key: tm.trains(ids, train_ids=ids) for key, ids in IDS.items()}


@pytest.mark.parametrize(
    ("how", "expected"),
    [("inner", [5, 3, 4]), ("left", IDS["a"]), ("outer", [1, 2, 3, 4, 5, 6, 7])],
)
def test_a_join_has_the_right_trains_and_counts_what_each_source_cost(how, expected):
    joined = tm.trains(sources(), join=how)
    assert [(train_id, data) for _, train_id, data in joined] == [
        (i, {key: i if i in ids else None for key, ids in IDS.items()}) for i in expected
    ]
    possible = set(IDS["a"]) if how == "left" else set().union(*IDS.values())
    report = tm.map(lambda index, train_id, data: None, joined, backend="serial")
    assert report.lost == {key: len(possible - set(ids)) for key, ids in IDS.items()}


def test_an_inner_join_drops_the_trains_that_any_source_drops():
    parts = sources()
    parts["b"] = parts["b"].filter(lambda index, train_id, x: x != 3)
    parts["c"] = parts["c"].filter(lambda index, train_id, x: x != 4)
    assert [train_id for _, train_id, _ in tm.trains(parts)] == [5]


@pytest.mark.parametrize("how", ["inner", "left", "outer"])
def test_one_source_without_a_train_in_common_is_refused(how):
    with pytest.raises(tm.DataError, match="no train ID in common.*'d' has 0 to 0"):
        tm.trains({**sources(), "d": [9]}, join=how)
