"""After any chain of steps, each frame has the identity that was planted in its pixels."""

import numpy as np
import pandas as pd
import pytest

import trainmap as tm

TRAINS, FRAMES = 7, 6


def planted(first_id=100, counts=(6, 6, 0, 4, 6, 5, 6)):
    """A detector whose pixels are (train ID, place, pulse ID)."""
    ids = np.arange(first_id, first_id + TRAINS)
    pixels = np.array(
        [(i, k, 4 * k + 2) for i, n in zip(ids, counts, strict=True) for k in range(n)]
    )
    fields = {"data": pixels, "pulseId": pixels[:, 2].astype(np.uint64)}
    rows = {"train_ids": ids, "rows_per_train": list(counts)}
    return tm.trains({key: tm.trains(each, **rows) for key, each in fields.items()}, join="left")


def labelled(frames, level, values=None):
    frames = np.array(frames, int).reshape(-1, 3)
    levels = [frames[:, 0], frames[:, 1 if level == "pulseIndex" else 2]]
    index = pd.MultiIndex.from_arrays(levels, names=["trainId", level])
    return pd.Series(frames[:, 1] if values is None else values, index)


def collect(source, field="data", **options):
    return tm.reduce({"c": tm.Collect(field, **options)}, source, backend="serial")["c"]


EVERY = [(i, k, 4 * k + 2) for i in range(100, 220) for k in range(FRAMES)]


def one_step(rng, source, trains, tmp_path):
    """A random step on a source with the field "data", and on its model: a list of trains."""
    x = int(rng.integers(2, 4))
    some = {frame for frame in EVERY if rng.random() < 0.8}
    level = ["pulseIndex", "pulseId"][rng.integers(2)]
    mask = labelled(EVERY, level, [frame in some for frame in EVERY]).sample(frac=1, random_state=x)
    plain = source.select("data")

    def rows_of(data):
        return data["data"] if isinstance(data, dict) else data

    def same_rows(index, train_id, data):
        return tm.Rows(rows_of(data) * 1)

    def chosen_rows(index, train_id, data):
        keep = rows_of(data)[:, 1] % x > 0
        return {"data": tm.Rows(rows_of(data)[keep], frames=keep)}

    def where(test):
        return [[frame for frame in train if test(frame)] for train in trains]

    def joined(partner, **options):
        return tm.trains({"data": plain, "other": partner}, **options).select("data")

    order = rng.permutation(len(source))
    steps = {
        "slice": lambda: (source.frames(np.s_[1:]), [train[1:] for train in trains]),
        "from the end": lambda: (source.frames(np.s_[-4:]), [train[-4:] for train in trains]),
        "pulses": lambda: (source.pulses(np.s_[3:]), where(lambda frame: frame[2] >= 3)),
        "mask": lambda: (source.frames(mask), where(some.__contains__)),
        "filter": lambda: (
            source.filter(lambda index, train_id, data: train_id % 5 != x),
            where(lambda frame: frame[0] % 5 != x),
        ),
        "apply": lambda: (source.apply(lambda index, train_id, data: {"more": 1}), trains),
        "rows": lambda: (plain.apply(same_rows), trains),
        "field": lambda: (source.apply_field(tm.Rows, field="data"), trains),
        "chosen": lambda: (plain.apply(chosen_rows), where(lambda frame: frame[1] % x > 0)),
        "apply_frames": lambda: (
            plain.apply_frames(lambda rows: {"new": rows + 0}).select("new").rename(new="data"),
            trains,
        ),
        "roi": lambda: (source.roi(np.s_[:3], field="data"), trains),
        "order": lambda: (source[order], [trains[at] for at in order]),
        "cache": lambda: (source.cache(), trains),
        "disk": lambda: (source.cache(tmp_path / "cache"), trains),
        "concat": lambda: (tm.concat([plain[:2], plain[2:]]), trains),
        "join": lambda: (joined(tm.trains(np.ones(300)), join="left"), trains),
        "left": lambda: (joined(mask[mask], on=level, join="left"), trains),
        "inner": lambda: (joined(mask[mask], on=level), where(some.__contains__)),
    }
    name = list(steps)[rng.integers(len(steps))]
    result, model = steps[name]()
    # An inner join leaves out the trains without data.
    kept = np.isin(source.train_ids, result.train_ids)
    return name, result, model if kept.all() else [model[at] for at in kept.nonzero()[0]]


@pytest.mark.parametrize("seed", range(60))
def test_frames_keep_their_identity_through_any_steps(seed, tmp_path):
    rng = np.random.default_rng(seed)
    source = planted()
    found = {train_id: data["data"].tolist() for _, train_id, data in source}
    trains = [list(map(tuple, found.get(train_id, []))) for train_id in source.train_ids.tolist()]
    names = []
    for _ in range(rng.integers(1, 5)):
        name, source, trains = one_step(rng, source, trains, tmp_path)
        names.append(name)
    expected = np.array([frame for train in trains for frame in train])

    slots = tm.trains(np.arange(300)[:, None] * 10 + np.arange(FRAMES))
    source = tm.trains({"det": source, "slots": slots}, join="left").per_pulse("slots", like="det")
    reducers = {
        "det": tm.Collect("det", by=tm.Pattern([0, 1, 2])),
        "slots": tm.Collect("slots"),
        "places": tm.Collect("pulseIndex"),
    }
    result = tm.reduce(reducers, source.with_places(field="det"), backend="serial")
    np.testing.assert_equal(result["det"]["value"].values, expected, str(names))
    for found in result.values():
        labels = np.transpose([found[key].values for key in ("trainId", "frame", "pulseId")])
        np.testing.assert_equal(labels, expected, str(names))
    np.testing.assert_equal(result["det"]["pattern"].values, expected[:, 1] % 3)
    np.testing.assert_equal(result["slots"]["value"].values, expected[:, 0] * 10 + expected[:, 1])
    np.testing.assert_equal(result["places"]["value"].values, expected[:, 1])


def test_a_complete_cache_keeps_the_identity_without_its_source(tmp_path):
    source = planted().select("data").frames(np.s_[2:]).apply_field(tm.Rows)
    expected = collect(source.cache(tmp_path / "kept"))["value"].values
    found = collect(tm.chunks(tmp_path / "kept").pulses([14]))
    np.testing.assert_equal(found["value"].values, expected[expected[:, 2] == 14])
    assert set(found["frame"].values) == {3}


def test_rows_that_are_not_the_frames_have_no_place():
    fewer = planted().apply(lambda index, train_id, data: tm.Rows(data["data"][1:]))
    assert collect(fewer)["frame"].values[:3].tolist() == [0, 1, 2]
    assert "pulseId" not in collect(fewer).coords
    assert collect(fewer.frames([0]))["value"].values[:, 1].tolist() == [1] * 6
    with pytest.raises(tm.DataError, match=r"tm\.Pattern goes by.*frames=keep"):
        collect(fewer, by=tm.Pattern(["on", "off"]))
    with pytest.raises(tm.DataError, match=r"per_pulse\(\) goes by"):
        collect(tm.trains({"det": fewer, "i0": np.ones((200, 6))}).per_pulse("i0"), "i0")


@pytest.mark.parametrize("frames", [None, [1, 3, 4]])
def test_pulses_cut_from_one_trace_are_counted_as_given(frames):
    pulses = tm.trains(np.ones((2, 6))).apply_field(lambda x: tm.Rows(x.reshape(3, 2), frames))
    found = collect(pulses, by=tm.Pattern([0, 1]))
    assert found["frame"].values.tolist() == (frames or [0, 1, 2]) * 2
    assert found["pattern"].values.tolist() == ([1, 1, 0] if frames else [0, 1, 0]) * 2


@pytest.mark.parametrize("frames", [[0], [0, 99], [True, True], "ab"])
def test_rows_refuse_frames_that_do_not_fit(frames):
    source = planted().apply(lambda index, train_id, data: tm.Rows(data["data"][:2], frames))
    with pytest.raises(tm.DataError, match=r"train 100.*frames="):
        collect(source)


def test_other_fields_follow_a_choice_of_frames_after_apply():
    def outputs(index, train_id, data):
        odd = data["data"][:, 1] % 2 == 1
        return {"odd": tm.Rows(data["data"][odd], odd), "peaks": tm.Rows(np.zeros(9))}

    source = planted().apply(outputs).frames(np.s_[2:4], field="data")
    assert set(collect(source, "odd")["value"].values[:, 1]) == {3}
    with pytest.raises(tm.DataError, match="6 rows of 'data' and 9 of 'peaks'"):
        collect(source, "peaks")


def test_a_kernel_s_own_pulse_ids_replace_the_stored_ones():
    def shifted(data):
        return data["pulseId"] + np.uint64(600)

    source = planted().rename(data="det")
    for changed in (
        source.apply_frames(lambda data: {"pulseId": shifted(data)}, field=["pulseId"]),
        source.apply(lambda index, train_id, data: {"pulseId": tm.Rows(shifted(data))}),
        source.apply_field(lambda ids: tm.Rows(ids + np.uint64(600)), field="pulseId"),
    ):
        assert set(collect(changed.pulses([606], field="det"), "det")["frame"].values) == {1}


def test_frames_after_a_filter_on_another_field_are_all_that_is_read():
    seen = []

    class Note(tm.Step):
        def __call__(self, rows):
            seen.append(len(rows))
            return rows

    source = tm.trains({"det": planted().select("data").apply_frames(Note()), "x": np.arange(200)})
    source = source.filter(lambda index, train_id, x: x < 102, field="x").frames([1])
    assert collect(source, "det")["value"].values.tolist() == [[100, 1, 6], [101, 1, 6]]
    assert sum(seen) == 2


def test_frames_are_chosen_although_another_source_never_gives_a_value():
    nothing = planted().apply(lambda index, train_id, data: None)
    joined = tm.trains({"det": planted(), "other": nothing.select("x")}, join="left")
    assert set(collect(joined.frames([1], field="det"), "det")["frame"].values) == {1}
    assert collect(joined.row_windows(2, field="det"), "det")["value"].shape[1:] == (2, 3)
    assert not len(collect(nothing.select("x").frames([1]).pulses([4]), "x")["value"])


def reduced(first_id=100, first_pulse=0):
    """Every other train has lost its first frame before it was stored. On is 10, and off is 1."""
    pulses = np.concatenate([np.arange(train % 2, 4) for train in range(4)])
    rows = {"train_ids": np.arange(4) + first_id, "rows_per_train": [4, 3, 4, 3]}
    fields = {"data": np.where(pulses % 2, 1, 10), "pulseId": first_pulse + pulses * 4}
    return tm.trains({key: tm.trains(each, **rows) for key, each in fields.items()})


def test_vetoed_frames_are_refused_if_the_first_pulse_is_unknown():
    message = "frame 0 of train 100 is pulse 2 and frame 0 of train 101 is pulse 6"
    frames, i0 = reduced(first_pulse=2), np.ones((200, 4))
    for chosen in (frames, frames.pulses([6]), frames.select("data").apply_field(tm.Rows)):
        with pytest.raises(tm.DataError, match=message):
            collect(chosen, by=tm.Pattern(["on", "off"]))
    for slots in (None, np.s_[:]):
        with pytest.raises(tm.DataError, match=message):
            tm.trains({"det": frames, "i0": i0}).per_pulse("i0", slots=slots)
        with pytest.raises(tm.DataError, match=message):
            tm.trains({"det": frames, "i0": i0}, on="pulseIndex", slots=slots)


def test_runs_of_other_pulse_patterns_are_not_taken_for_vetoes(tmp_path):
    def run(ids, pulses):
        rows = tm.trains(np.tile(pulses, 2), rows_per_train=len(pulses), train_ids=ids)
        return tm.trains({"data": rows, "pulseId": rows})

    def slots(frames):
        both = tm.trains({"det": frames, "i0": np.tile(np.arange(8), (4, 1))}, on="pulseIndex")
        return tm.reduce({"c": tm.Collect("i0")}, both, backend="serial")["c"]["value"].values

    runs = tm.concat([run([0, 1], [0, 4, 8, 12]), run([2, 3], [0, 8, 16])])
    for source in (runs, runs.cache(tmp_path / "cache")):
        assert slots(source).tolist() == [0, 1, 2, 3] * 2 + [0, 1, 2] * 2
    tm.reduce({"out": tm.Write(tmp_path / "merged.h5")}, runs, backend="serial")
    with pytest.raises(tm.DataError, match="needs to know which pulse each frame is"):
        slots(tm.hdf5(tmp_path / "merged.h5"))


def test_a_gap_in_the_ids_of_every_train_is_refused_unless_slots_settle_it():
    fields = {"data": np.arange(6), "pulseId": np.tile([0, 8, 12], 2)}
    frames = tm.trains({key: tm.trains(each, rows_per_train=3) for key, each in fields.items()})
    source = tm.trains({"det": frames.frames([1]), "i0": np.arange(8.0).reshape(2, 4)})
    with pytest.raises(tm.DataError, match="frame 1 of train 0 is pulse 8 and frame 2"):
        source.per_pulse("i0")
    assert collect(source.per_pulse("i0", slots=[0, 2, 3]), "i0")["value"].values.tolist() == [2, 6]


def test_a_pattern_begins_again_with_each_gain_stage():
    fields = {"data": np.arange(6), "pulseId": np.tile([2, 6, 10], 2)}
    frames = tm.trains({key: tm.trains(each, rows_per_train=6) for key, each in fields.items()})
    assert collect(frames, by=tm.Pattern([0, 1]))["pattern"].values.tolist() == [0, 1, 0] * 2


def test_runs_with_other_pulse_ids_each_have_their_own():
    runs = tm.concat([planted().roi(0), reduced(200)]).shuffle()
    found = collect(runs, by=tm.Pattern([0, 1]))
    expected = np.where(found["trainId"] < 200, found["frame"] % 2, found["value"] == 1)
    np.testing.assert_equal(found["pattern"].values, expected)
    assert len(found["value"]) == 33 + 14


def test_a_pattern_can_go_by_pulse_id():
    found = collect(reduced(), by=tm.Pattern(["on", "off"], pulse_ids=[0, 4, 8]))
    assert found["pattern"].values.tolist() == [
        {10: "on", 1: "off"}[x] for x in found["value"].values
    ]
    assert set(found["pulseId"].values) == {0, 4, 8}
    with pytest.raises(tm.DataError, match="has 0, 4, 8, 12 and pulse_ids= has 600, 604"):
        collect(reduced(), by=tm.Pattern(["on", "off"], pulse_ids=[600, 604]))


def test_the_first_frames_of_a_cache_are_no_integrating_detector():
    """A scan would divide them by the I0 of the whole train."""
    first = tm.trains(np.arange(6), rows_per_train=3).frames([0])
    assert not first.cache().recorded_frames().one_a_train
    assert tm.trains(np.arange(6), rows_per_train=1).cache().recorded_frames().one_a_train
