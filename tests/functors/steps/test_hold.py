"""tm.hold against pandas' asof."""

import numpy as np
import pandas as pd
import pytest

import trainmap as tm

SIGNAL = tm.trains(np.ones(8), train_ids=[17, 10, 11, 12, 14, 15, 16, 30])


def held_values(joined, field="slow"):
    return {train_id: data[field] for _, train_id, data in joined}


@pytest.mark.parametrize("how", ["inner", "left", "outer"])
def test_each_train_gets_the_latest_value(how):
    slow = pd.Series([3.0, 1.0, 2.0, 4.0, np.nan, np.nan], [16, 12, 13, 99, 10, 15])
    joined = tm.trains({"signal": SIGNAL, "slow": tm.hold(slow)}, join=how)
    expected = slow.sort_index().asof(SIGNAL.train_ids)
    early = {} if how == "inner" else {10: None, 11: None}
    assert held_values(joined) == expected.dropna().to_dict() | early
    report = tm.map(lambda index, train_id, data: None, joined, backend="serial")
    assert report.lost == {"signal": 0, "slow": 2}


def test_a_value_from_before_the_run_serves_all_trains_even_after_further_steps():
    logbook = tm.hold(tm.trains({"sample": tm.trains(["water"], train_ids=[3])}))
    for source in (logbook, logbook.select("sample"), logbook[:1].cache()):
        joined = tm.trains({"slow": source, "signal": SIGNAL})
        assert held_values(joined) == dict.fromkeys(SIGNAL.train_ids.tolist(), "water")
    # The join is no longer held, so it lacks train 13.
    assert len(tm.trains({"a": joined, "b": tm.trains([1, 2], train_ids=[12, 13])})) == 1


def test_each_field_holds_its_own_value():
    channels = {
        "x": tm.trains([1, 2], train_ids=[10, 15]),
        "y": tm.trains([7, 7], train_ids=[12, 15]),
    }
    joined = tm.trains({"signal": SIGNAL, "slow": tm.hold(tm.trains(channels, join="outer"))})
    assert held_values(joined, "slow.x") == {10: 1, 11: 1, 12: 1, 14: 1, 15: 2, 16: 2, 17: 2, 30: 2}
    assert held_values(joined, "slow.y") == {10: None, 11: None} | dict.fromkeys(
        [12, 14, 15, 16, 17, 30], 7
    )


def test_a_logbook_s_empty_cells_change_nothing(tmp_path):
    path = tmp_path / "logbook.csv"
    path.write_text("train,sample,kelvin\n5,water,290\n12,,77\n16,ice,\n")
    joined = tm.trains({"signal": SIGNAL, "log": tm.hold(tm.table(path, id="train"))})
    samples, kelvin = held_values(joined, "log.sample"), held_values(joined, "log.kelvin")
    found = [(samples[train_id], kelvin[train_id]) for train_id in (11, 14, 30)]
    assert found == [("water", 290), ("water", 77), ("ice", 77)]


@pytest.mark.parametrize(
    ("slow", "message"),
    [
        (tm.trains([1, 2]), "no train IDs and counts from 0"),
        (tm.trains([1, 2], train_ids=[11, 11]), "duplicate train IDs"),
        (SIGNAL.filter(lambda index, train_id, x: True), "may drop the train"),
    ],
)
def test_a_source_whose_latest_value_is_unclear_is_refused(slow, message):
    with pytest.raises(ValueError, match=message):
        tm.trains({"signal": SIGNAL, "slow": tm.hold(slow)})


def test_some_source_must_give_the_trains():
    with pytest.raises(ValueError, match="Every source is held"):
        tm.trains({"slow": tm.hold(SIGNAL)})
    with pytest.raises(ValueError, match="first source, which cannot be held"):
        tm.trains({"slow": tm.hold(SIGNAL), "signal": SIGNAL}, join="left")
