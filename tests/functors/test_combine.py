"""Concatenating, zipping, choosing among and mixing sources."""

# ruff: noqa: F811

import numpy as np
import pytest
from flows import kind, lists, values  # noqa: F401
from numpy.testing import assert_array_equal

import trainmap as tm


def test_concat_finds_a_type_and_axes_for_all():
    one = tm.trains(np.array([[1, 2]], np.uint8))
    frames = tm.trains(np.array([[0.5, 3], [4, 5]], np.float32), rows_per_train=2)
    both = tm.concat([one, [], frames])
    assert lists(both) == [[[1, 2]], [[0.5, 3], [4, 5]]]
    assert lists(both.frames([-1]).roi(0)) == [[1], [4]]
    assert {data.dtype for data in values(both)} == {np.dtype(np.float32)}
    with pytest.raises(tm.DataError, match="do not fit"):
        list(tm.concat([np.array([2**60 + 1]), np.array([0.5])]))


def test_concat_keeps_the_numbers_of_frames():
    source = tm.trains(np.arange(6), rows_per_train=3)
    both = tm.concat([source.frames([2]), source.frames([1])])
    assert tm.reduce({"c": tm.Collect()}, both)["c"]["frame"].values.tolist() == [2, 2, 1, 1]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([np.zeros((1, 2)), np.zeros((1, 3))], r"shape \(2,\) in source 0 but \(3,\) in source 1"),
        ([{"a": [1]}, {"a": [1], "b": [2]}], "Source 1 has a field 'b' that source 0 lacks"),
        ([np.array(["a"]), np.array([1])], "text in some sources"),
        ([], "at least one"),
    ],
)
def test_concat_refuses_sources_that_differ(sources, message):
    with pytest.raises(ValueError, match=message):
        tm.concat(sources)


def test_concat_of_runs(tmp_path):
    runs = []
    for name in "ab":
        tm.testing.write_run(
            tmp_path / name, "agipd", "raw", trains=3, frames=2, modules=1, module_shape=(4, 4)
        )
        runs.append(tm.trains(tmp_path / name))
    [field] = [name for name in runs[0].fields if name[1] == "image.data"]
    wanted = [data[field[0]][field[1]] for run in runs for data in values(run)]
    both = tm.concat(runs)
    for source in (both, both.stream()):
        [batch] = values(source.select(field).batch(6))
        assert_array_equal(batch[field[0]][field[1]], wanted)


def test_detector_runs_reduce_by_cell_after_concat_and_shuffle(tmp_path):
    import extra_data
    from extra_data.components import AGIPD1M

    options = {"trains": 4, "frames": 3, "modules": 2, "module_shape": (4, 4)}
    detectors = []
    for seed in (1, 2):
        tm.testing.write_run(tmp_path / str(seed), "agipd", "dark", seed=seed, **options)
        detectors.append(AGIPD1M(extra_data.RunDirectory(tmp_path / str(seed)), raw=True))
    frames, cells = (
        np.concatenate([det[key].ndarray(module_gaps=False) for det in detectors], axis=1)
        for key in ("image.data", "image.cellId")
    )
    cells = cells[0].ravel()
    wanted = [frames[:, cells == cell, 0].sum(axis=1) for cell in np.unique(cells)]
    source = tm.concat(detectors).shuffle(1).roi(0)
    found = tm.reduce({"m": tm.Sum("data", by="cellId")}, source, workers=2)["m"]["sum"]
    assert_array_equal(found, wanted)
    first = values(source.row_windows(2).select("cellId"))[0]["cellId"]
    assert first.tolist() == [cells[:2].tolist(), cells[1:3].tolist()]


def test_zip_goes_by_position():
    a = tm.trains(np.arange(3), train_ids=[7, 8, 9, 10], rows_per_train=[1, 0, 1, 1])
    b = tm.trains({"x": [1, 2, 3, 4], "y": [5, 6, 7, 8]}).filter(lambda i, t, d: d["x"] != 3)
    assert [(t, d["a"] is None, d["b.y"]) for _, t, d in tm.zip({"a": a, "b": b})] == [
        (7, False, 5),
        (8, True, 6),
        (10, False, 8),
    ]
    with pytest.raises(ValueError, match="'a': 4, 'b': 1"):
        tm.zip({"a": a, "b": [1]})
    assert len(tm.zip({"a": a, "b": [1]}, strict=False)) == 1


def test_choose_follows_the_weights_and_cycles_each_source(kind):
    sources = [kind(tm.trains(own)) for own in ([0, 1, 2], [10, 11], [20])]
    chosen = values(tm.choose(sources, [3, 1, 0], size=2000, seed=3))
    low, high = [x for x in chosen if x < 10], [x for x in chosen if x >= 10]
    assert 1420 < len(low) < 1580
    assert low == [n % 3 for n in range(len(low))]
    assert high == [10 + n % 2 for n in range(len(high))]
    assert values(tm.choose(sources, [3, 1, 0], size=2000, seed=3)) == chosen
    assert values(tm.choose(sources, [3, 1, 0], size=2000, seed=4)) != chosen


@pytest.mark.parametrize("weights", [[1], [0, 0], [2, -1], [1, np.nan], [1, np.inf]])
def test_choose_refuses_bad_weights(weights):
    with pytest.raises(ValueError, match="weights must be 2"):
        tm.choose([[1], [2]], weights)


def test_mix_gives_each_item_once_in_its_order(kind):
    mixed = values(tm.mix([kind(tm.trains(range(50))), range(50, 80)], seed=2))
    assert sorted(mixed, key=lambda x: x >= 50) == list(range(80)) != mixed


@pytest.mark.parametrize("keys", [(42, 43), ("dark", "lit")])
def test_concat_labels_the_trains_of_each_source(keys):
    gappy = tm.trains(np.array([1, 2, 4]), train_ids=[10, 11, 12], rows_per_train=[2, 0, 1])
    other = tm.trains(np.array([8, 16]), train_ids=[10, 11], rows_per_train=1)
    runs = tm.concat(dict(zip(keys, [gappy, other], strict=True)), label="run")
    result = tm.reduce({"s": tm.Sum(by="run")}, runs, backend="serial")
    total = result["s"]["sum"]
    assert (total["run"].values.tolist(), total.values.tolist()) == (list(keys), [7, 24])
    assert list(result.report.missing) == [11]
    assert [data["run"] for _, _, data in runs] == [keys[0]] * 2 + [keys[1]] * 2


def test_concat_labels_lists_streams_and_dropped_trains():
    odd = tm.trains({"x": [1, 2, 3]}).filter(lambda index, train_id, data: data["x"] % 2)
    expected = [{"x": 1, "n": 0}, {"x": 3, "n": 0}, {"x": 5, "n": 1}]
    for first in (odd, odd.stream()):
        assert [data for _, _, data in tm.concat([first, {"x": [5]}], label="n")] == expected
    total = tm.reduce({"s": tm.Sum(by="n")}, tm.concat([odd, odd], label="n"), backend="serial")
    assert total["s"]["sum"].values.tolist() == [4, 4]


def test_concat_refuses_bad_labels():
    with pytest.raises(TypeError, match="label='run'"):
        tm.concat({1: [1], 2: [2]})
    with pytest.raises(TypeError, match="all numbers or all strings"):
        tm.concat({1: [1], "2": [2]}, label="run")
    with pytest.raises(ValueError, match="field 'data' already"):
        tm.concat({1: [1], 2: [2]}, label="data")
