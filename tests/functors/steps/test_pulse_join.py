"""Joins by pulse against pandas' merge, and labelled masks."""

import numpy as np
import pandas as pd
import pytest

import trainmap as tm

IDS = np.arange(100, 106)


def detector(frames=5, ids=IDS, first_pulse=0):
    """Its value is 10 times the train ID plus the place, and its pulse ID 4 times the place."""
    place = np.tile(np.arange(frames), len(ids))
    fields = {"data": ids.repeat(frames) * 10.0 + place, "pulseId": first_pulse + 4 * place}
    rows = {"train_ids": ids, "rows_per_train": frames}
    return tm.trains({key: tm.trains(each, **rows) for key, each in fields.items()})


def series(level, pulses=range(7), ids=IDS):
    """The negative of what the detector has for each pulse."""
    pulses = np.array(pulses)
    labels = pulses * 4 if level == "pulseId" else pulses
    index = pd.MultiIndex.from_product([ids, labels], names=["trainId", level])
    return pd.Series(-(ids[:, None] * 10.0 + pulses).ravel(), index)


def collect(source, *fields, **options):
    reducers = {field: tm.Collect(field) for field in fields}
    return tm.reduce(reducers, source, backend="serial", **options)


def by_train(source, field):
    return {i: data[field].tolist() for _, i, data in source if data[field] is not None}


@pytest.mark.parametrize("when_read", [False, True])
@pytest.mark.parametrize("first", ["det", "a"])
@pytest.mark.parametrize("how", ["inner", "left", "outer"])
@pytest.mark.parametrize("on", ["pulseIndex", "pulseId"])
def test_a_join_pairs_frames_as_pandas_does(on, how, first, when_read):
    tables = {
        "det": -series(on, range(5)).sample(frac=0.7, random_state=1),
        "a": series(on).sample(frac=0.7, random_state=2),
        "b": series(on).sample(frac=0.8, random_state=3) * 2,
    }
    vetoed = detector().frames(tables["det"] > 0).select("data")
    sources = {**tables, "det": vetoed.apply_field(tm.Rows) if when_read else vetoed}
    keys = [first, *(key for key in sources if key != first)]
    joined = tm.trains({key: sources[key] for key in keys}, join=how, on=on)
    everything = pd.concat(tables, axis=1).sort_index()
    expected = everything.dropna(subset={"inner": keys, "left": [first], "outer": []}[how])
    assert len(expected) > 5

    result = collect(joined, *keys)
    for key in keys:
        found = result[key]
        np.testing.assert_equal(found["value"].values, expected[key].values)
        assert found["trainId"].values.tolist() == expected.index.get_level_values(0).tolist()
        pulses = found["frame" if on == "pulseIndex" else "pulseId"].values
        assert pulses.tolist() == expected.index.get_level_values(1).tolist()
    unpaired = {key: len(table) - len(everything.dropna()) for key, table in tables.items()}
    assert result.report.unpaired == ({} if when_read else unpaired)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        (np.s_[::2], {1: 2, 2: 4, 3: 6}),
        (np.s_[2:], {1: 3, 2: 4, 3: 5}),
        ([0, -1, 5, 5], {2: 5, 3: 5}),
        ({"i0": [3, 2, 1, 0]}, {1: 2, 2: 1, 3: 0}),
    ],
)
@pytest.mark.parametrize("kind", ["series", "xarray", "transposed", "array"])
def test_slots_map_the_places_of_frames(slots, expected, kind):
    i0 = series("pulseIndex")
    i0 = {
        "series": i0,
        "xarray": i0.to_xarray()[:, ::-1],
        "transposed": i0.to_xarray().T,
        "array": tm.trains(i0.values.reshape(6, 7), train_ids=IDS),
    }[kind]
    frames = detector(4).frames(np.s_[1:])
    found = collect(tm.trains({"i0": i0, "det": frames}, on="pulseIndex", slots=slots), "i0")["i0"]
    assert found["frame"].values.tolist() == list(expected) * 6
    assert found["pulseId"].values.tolist() == [4 * place for place in expected] * 6
    assert (-found["value"].values % 10).tolist() == list(expected.values()) * 6


def test_the_padding_of_an_xarray_is_no_pulse():
    i0 = series("pulseIndex").sample(frac=0.5, random_state=0)
    joins = [tm.trains({"det": detector(), "i0": x}, on="pulseIndex") for x in (i0, i0.to_xarray())]
    assert by_train(joins[0], "det.data") == by_train(joins[1], "det.data")


def test_an_axis_of_pulses_may_lie_anywhere_and_a_spectrum_stays_whole():
    both = series("pulseId", [3, 1]).to_xarray().expand_dims(q=2, axis=1) * [[1], [2]]
    spectrum = tm.trains(np.ones((6, 9)), train_ids=IDS)
    joined = tm.trains({"det": detector(), "i0": both, "spectrum": spectrum}, on="pulseId")
    assert by_train(joined, "i0")[100] == [[-1001, -2002], [-1003, -2006]]
    assert by_train(joined, "spectrum")[100] == [1] * 9


@pytest.mark.parametrize("level", ["pulseIndex", "pulseId"])
def test_labelled_weights_go_by_their_labels_without_on(level):
    weights = series(level, [4, 0]).iloc[::-1]
    frames = detector().frames([1, 4])  # As many as there are weights, but others.
    joined = tm.trains({"det": frames, "twin": frames.select("data"), "w": weights})
    result = tm.reduce({"s": tm.Sum("twin", weights="w")}, joined, backend="serial")
    assert float(result["s"]["sum"]) == -((IDS * 10 + 4) ** 2).sum()
    assert result.report.unpaired == {"det": 6, "w": 6}


@pytest.mark.parametrize("when_read", [False, True])
def test_an_inner_join_passes_over_a_train_without_a_pair(when_read):
    i0 = series("pulseIndex", [0, 9]).drop((101, 0))
    frames = detector().select("data")
    sources = {"det": frames.apply_field(tm.Rows) if when_read else frames, "i0": i0}
    joined = tm.trains({**sources, "x": np.arange(200)}, on="pulseIndex")
    assert [train_id for _, train_id, _ in joined] == [100, 102, 103, 104, 105]
    assert [data["x"].tolist() for _, _, data in joined.batch(2)] == [[100, 102], [103, 104], [105]]


def test_trains_that_a_source_lacks_have_none_of_its_rows():
    i0 = series("pulseIndex", [1], ids=IDS[:2]).astype(int)
    joined = tm.trains({"det": detector(2), "i0": i0}, join="left", on="pulseIndex")
    assert by_train(joined, "i0") == {100: [None, -1001], 101: [None, -1011]}
    assert len(by_train(joined, "det.data")) == 6


def test_frames_that_an_outer_join_adds_by_id_have_no_place():
    joined = tm.trains({"det": detector(2), "a": series("pulseId")}, join="outer", on="pulseId")
    with pytest.raises(tm.DataError, match="outer join added"):
        tm.reduce({"s": tm.Sum("a", by=tm.Pattern([0, 1]))}, joined, backend="serial")


def with_ids(pulse_ids):
    """One train, whose frames hold their own places."""
    fields = {"data": np.arange(len(pulse_ids)), "pulseId": pulse_ids}
    rows = {"train_ids": [100], "rows_per_train": len(pulse_ids)}
    return tm.trains({key: tm.trains(each, **rows) for key, each in fields.items()})


def test_the_same_pulses_in_another_order_are_sorted_to_the_frames():
    joined = tm.trains({"a": with_ids(np.array([8, 0, 4])), "b": detector(3)}, on="pulseId")
    assert by_train(joined, "b.data") == {100: [1002, 1000, 1001]}


def test_frames_without_an_id_are_no_partners_of_each_other():
    a, b = with_ids(np.array([0, np.nan, 4])), with_ids(np.array([np.nan, 4, 8]))
    assert by_train(tm.trains({"a": a, "b": b}, on="pulseId"), "a.data") == {100: [2]}


def test_an_outer_join_does_not_take_a_place_for_a_pulse_id():
    sources = {"id": series("pulseId", [0, 1]), "place": series("pulseIndex", [0, 4])}
    joined = tm.trains({"det": detector(1), **sources}, join="outer")
    np.testing.assert_equal(by_train(joined, "id")[100], [-1000, -1001, np.nan])
    np.testing.assert_equal(by_train(joined, "place")[100], [-1000, np.nan, -1004])


def test_a_long_run_is_paired_and_counted_across_blocks():
    ids = np.arange(100, 400)
    i0 = series("pulseId", range(1, 352), ids)
    joined = tm.trains({"det": detector(352, ids).frames(np.s_[:-1]), "i0": i0})
    result = collect(joined, "det", "i0")
    np.testing.assert_equal(result["det"]["value"].values, -result["i0"]["value"].values)
    assert result.report.unpaired == {"det": 300, "i0": 300}


def test_ids_that_never_match_are_refused_and_shown():
    message = "In train 100, 'det' has 1, 5, 9 and .* has 0, 4, 8, 12, 16, 20, ... .7 in all"
    frames = detector(3, first_pulse=1)
    with pytest.raises(tm.DataError, match=message):
        tm.trains({"det": frames, "i0": series("pulseId")}, on="pulseId")
    with pytest.raises(tm.DataError, match=message):
        frames.rename(data="det").frames(series("pulseId") < 0)
    with pytest.raises(tm.DataError, match=message):
        slotted = tm.trains({"det": frames.select("data"), "i0": np.ones((200, 7))})
        slotted.per_pulse("i0", pulse_ids=np.arange(7) * 4)


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (series("pulseIndex"), {"on": "pulseId"}, "'i0' has no pulse IDs"),
        (np.ones((200, 5)), {"on": "pulseId"}, "one array for each train and no pulse IDs"),
        (series("pulseId"), {"on": "pulseIndex"}, "labelled by pulseId alone"),
        (series("pulseId", [1, 1]), {}, "Train 100 of 'i0' has the pulseId 4 more than once"),
        (series("pulseIndex"), {"on": "pulse"}, "on must be"),
        (series("pulseIndex"), {"slots": [0]}, "needs on='pulseIndex'"),
        (series("pulseIndex"), {"on": "pulseIndex", "slots": [0, 1, 2, 3]}, "lists only 4"),
        (series("pulseIndex"), {"on": "pulseIndex", "slots": np.s_[-2:]}, "backwards"),
        (series("pulseIndex"), {"on": "pulseIndex", "slots": {"I0": [0]}}, "Did you mean 'i0'"),
        (series("pulseIndex", [-1]), {}, "pulseIndex -1, which is no place"),
        (series("pulseTime"), {}, "pulseTime cannot be matched"),
    ],
)
def test_a_join_that_cannot_be_right_is_refused(other, options, message):
    with pytest.raises(ValueError, match=message):
        tm.trains({"det": detector(), "i0": other}, **options)


def test_labelled_rows_do_not_guess_between_two_detectors():
    with pytest.raises(ValueError, match="'a' and 'b' have different frames"):
        tm.trains({"a": detector(2), "b": detector(3), "w": series("pulseIndex")})


def test_a_wild_id_sizes_no_array():
    wild = np.array([2**64 - 1, 2**62, 0, 2**40], np.uint64)
    rows = {"train_ids": [7, 8], "rows_per_train": 2}
    frames = tm.trains(
        {"data": tm.trains(np.arange(4), **rows), "pulseId": tm.trains(wild, **rows)}
    )
    index = pd.MultiIndex.from_arrays([[7, 7, 8, 8], wild], names=["trainId", "pulseId"])
    weights = pd.Series([5, 6, 7, 8], index)
    assert by_train(tm.trains({"det": frames, "w": weights}), "w") == {7: [5, 6], 8: [7, 8]}
    assert by_train(frames.frames(weights != 6), "data") == {7: [0], 8: [2, 3]}
    assert by_train(frames.pulses(np.s_[2**41 :]), "data") == {7: [0, 1]}
    assert by_train(frames.pulses(np.s_[-1:]), "data") == {7: [0]}
    assert by_train(frames.pulses([2**64 - 1, 0]), "data") == {7: [0], 8: [2]}
    far = series("pulseIndex", [1, 2**50], IDS[:1]) < 0
    assert by_train(detector().frames(far), "data") == {100: [1001]}


@pytest.mark.parametrize("form", ["series", "xarray", "nullable"])
@pytest.mark.parametrize("level", ["pulseIndex", "pulseId"])
def test_a_labelled_mask_keeps_its_frames(level, form):
    values = series(level, ids=IDS[1:]).sample(frac=1, random_state=0)
    mask = (values % 3 == 0) & (values > -1040)
    expected = sorted(-x for x in values[mask] if 1 <= -x % 10 < 5)
    mask = {
        "series": mask,
        "xarray": mask.to_xarray().T,
        "nullable": mask.astype("boolean").where(mask),
    }[form]
    found = collect(detector().frames(np.s_[1:]).frames(mask), "data")["data"]["value"]
    assert found.values.tolist() == expected


def test_a_mask_of_trains_goes_by_id():
    mask = pd.Series([True, False, True, True], pd.Index([104, 103, 101, 7], name="trainId"))
    for each in (mask, mask.to_xarray(), mask.rename_axis(None)):
        assert detector()[each].train_ids.tolist() == [101, 104]
    assert list(by_train(detector().frames(mask), "data")) == [101, 104]
    assert detector()[pd.Series([True] + [False] * 5)].train_ids.tolist() == [100]
    with pytest.raises(tm.DataError, match="no train IDs and counts from 0"):
        tm.trains(np.ones(4))[mask]
    with pytest.raises(TypeError, match=r"Use \.frames\(mask\)"):
        detector()[series("pulseId") > 0]
    with pytest.raises(TypeError, match=r"For a mask, use frames\(\)"):
        detector().pulses([False, True])


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("form", ["series", "value", "dataset"])
def test_a_result_joins_back_to_its_source(form, has_ids):
    source = detector() if has_ids else tm.trains(np.arange(30.0), train_ids=IDS, rows_per_train=5)
    result = collect(source.frames([1, 3]), "data")
    assert result.series("data").index.names == ["trainId", "pulseId" if has_ids else "pulseIndex"]
    found = {"series": result.series("data"), "value": result["data"]["value"][::-1]}
    joined = tm.trains({"det": source.frames([0, 3]), "back": found.get(form, result["data"])})
    both = collect(joined, "det", "back")
    assert both["det"]["frame"].values.tolist() == [3] * 6
    np.testing.assert_equal(both["det"]["value"].values, both["back"]["value"].values)


def test_a_result_of_other_frames_is_refused():
    hits = collect(detector(first_pulse=4), "data")["data"]
    message = "frame 0 of train 100 is pulse 4 there and pulse 0 in"
    with pytest.raises(tm.DataError, match=message):
        detector().frames(hits)
    with pytest.raises(tm.DataError, match=message):
        tm.trains({"det": detector(), "hits": hits})


def test_a_series_needs_one_value_for_each_frame():
    per_train = collect(tm.trains(np.arange(6), train_ids=IDS), "data")
    assert per_train.series("data").equals(pd.Series(np.arange(6), IDS))
    twice = {"data": np.arange(4), "pulseId": np.array([0, 4, 0, 4])}
    source = tm.trains({key: tm.trains(each, rows_per_train=4) for key, each in twice.items()})
    assert collect(source, "data").series("data").index.names == ["trainId", "pulseIndex"]
    with pytest.raises(ValueError, match="has the dimensions"):
        collect(tm.trains(np.ones((2, 2))), "data").series("data")


@pytest.mark.parametrize("step", ["pulses", "join"])
def test_a_train_with_unreadable_ids_follows_on_error(step):
    def unreadable(ids):
        if (ids == 99).any():
            raise tm.DataError("The modules disagree.")
        return ids

    rows = {"train_ids": IDS[:3], "rows_per_train": 2}
    pulse_ids = tm.trains(np.array([0, 4, 0, 99, 0, 4]), **rows).apply_frames(unreadable)
    frames = tm.trains({"data": tm.trains(np.arange(6), **rows), "pulseId": pulse_ids})
    if step == "pulses":
        source = frames.pulses([4])
    else:
        source = tm.trains({"data": frames.select("data"), "a": series("pulseId", [1])})
    with pytest.raises(tm.DataError, match="modules disagree"):
        collect(source, "data")
    with pytest.warns(RuntimeWarning, match="1 train was skipped"):
        result = collect(source, "data", on_error="skip")
    assert result["data"]["value"].values.tolist() == [1, 5]
    assert list(result.report.skipped) == [101]


def test_a_join_by_pulse_has_the_same_bits_on_workers():
    i0 = series("pulseIndex").sample(frac=0.6, random_state=0)
    joined = tm.trains(
        {"det": detector().frames(np.s_[1:]), "i0": i0}, on="pulseIndex", join="left"
    )
    reducers = {"r": tm.Ratio("det", "i0", by=tm.Pattern([0, 1])), "c": tm.Collect("i0")}
    one, two = (tm.reduce(reducers, joined, workers=workers) for workers in (1, 2))
    assert all(one[name].identical(two[name]) for name in reducers)
