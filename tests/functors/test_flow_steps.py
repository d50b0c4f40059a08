"""Field steps, batches, windows, clips and combinations, against NumPy and plain lists."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import trainmap as tm
from trainmap.functors.core.column import Selection


def values(source):
    return [data for _, _, data in source]


def lists(source, field=None):
    return [(data if field is None else data[field]).tolist() for data in values(source)]


def everything(index, train_id, data):
    return True


class Counted:
    """A sequence that notes which of its items are read."""

    def __init__(self, items):
        self.items, self.read = items, []

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.read.append(index)
        return self.items[index]


def outer():
    a = tm.trains(np.arange(4), train_ids=[10, 11, 12, 13])
    b = tm.trains(np.array([5, 7]), train_ids=[10, 12])
    return tm.trains({"a": a, "b": b}, join="outer")


@pytest.fixture(params=["functor", "stream"])
def kind(request):
    return (lambda source: source) if request.param == "functor" else tm.Functor.stream


def test_field_steps_give_the_same_on_functors_and_streams(kind):
    source = kind(outer())
    assert [list(data) for data in values(source.select("b", "a"))] == [["b", "a"]] * 4
    assert values(source.select("b")) == [{"b": 5}, {"b": 7}]
    assert values(source.rename(a="b", b="a"))[0] == {"b": 0, "a": 5}
    assert values(source.with_ids("id"))[1] == {"a": 1, "b": None, "id": 11}
    mapped = source.apply_field(lambda b: None if b == 7 else -b, field="b")
    assert values(mapped) == [{"a": 0, "b": -5}, {"a": 1, "b": None}, {"a": 3, "b": None}]
    assert values(source.filter(lambda i, t, b: b < 7, field="b")) == [{"a": 0, "b": 5}]
    assert values(source.apply(lambda i, t, d: {"c": t}))[0] == {"a": 0, "b": 5, "c": 10}
    assert values(kind(tm.trains([1])).apply_field(lambda x: {"k": x})) == [{"k": 1}]


def test_wrong_names_are_refused(kind):
    source = kind(outer())
    with pytest.raises(KeyError, match="no field 'c'"):
        list(source.select("c"))
    with pytest.raises(KeyError, match="both be called 'b'"):
        list(source.rename(a="b"))
    with pytest.raises(KeyError, match="'a' already"):
        list(source.with_ids("a"))
    with pytest.raises(TypeError, match="names of fields"):
        source.select(["a", "b"])
    with pytest.raises(TypeError, match="named by field="):
        source.apply_field("a")


def test_steps_read_only_what_they_need():
    big = Counted(list(range(6)))
    source = tm.trains({"big": big, "flag": np.arange(6) % 3 == 0})
    for step, read in [
        (source.select("flag"), []),
        (source.filter(lambda i, t, flag: flag, field="flag"), [0, 3]),
        (source.where("flag", True), [0, 3]),
        (source.batch(2)[1], [2, 3]),
        (source.windows(3), [0, 1, 2, 3, 4, 5]),
    ]:
        big.read.clear()
        list(step)
        assert big.read == read


def test_a_predicate_cannot_change_the_data(kind):
    def spoil(index, train_id, data):
        data[:] = 0
        return True

    assert lists(kind(tm.trains(np.ones((1, 2)))).filter(spoil)) == [[1, 1]]


def test_with_ids_does_not_bring_back_trains_without_data():
    source = tm.trains(np.arange(3), rows_per_train=[1, 0, 2])
    for step in (source, source.filter(everything), source.apply(lambda i, t, d: d.sum())):
        assert [data["train_id"] for data in values(step.with_ids())] == [0, 2]


def test_where():
    source = tm.trains({"split": ["a", "b", "c", "a"], "x": np.arange(4)})
    assert source.where("split", ["a", "c"]).train_ids.tolist() == [0, 2, 3]
    assert outer().where("b", lambda b: b > 0).train_ids.tolist() == [10, 12]
    with pytest.raises(TypeError, match="never '1'"):
        source.where("x", "1")
    with pytest.raises(ValueError, match="one bool for each"):
        source.where("x", lambda x: x % 2)


def test_a_batch_keeps_its_fields_aligned_where_one_is_absent(kind):
    source = kind(outer())
    assert values(source.batch(3))[0]["b"].tolist() == [5, None, 7]
    assert values(source.batch(3))[1]["b"] is None
    assert values(source.batch(3, stack=False))[0] == {"a": [0, 1, 2], "b": [5, None, 7]}


def test_batches_count_only_trains_with_data(kind):
    source = kind(tm.trains(np.arange(4), rows_per_train=[1, 0, 1, 1, 0, 1]))
    assert [(t, d.tolist()) for _, t, d in source.batch(2)] == [(0, [[0], [1]]), (3, [[2], [3]])]


@pytest.mark.parametrize("stored", [True, False])
def test_a_mismatch_names_trains_and_shapes(kind, stored):
    source = tm.trains(np.zeros((7, 4)), train_ids=[10, 11, 12], rows_per_train=[2, 3, 2])
    if not stored:
        source = tm.trains(values(source), train_ids=source.train_ids)
    source = kind(source)
    with pytest.raises(tm.DataError, match=r"\(2, 4\) in train 10, 12; \(3, 4\) in train 11"):
        list(source.batch(3))
    assert [len(part) for part in values(source.batch(3, stack=False))[0]] == [2, 3, 2]
    by_shape = source.batch(2, by_shape="data")
    assert [(t, d.shape) for _, t, d in by_shape] == [(10, (2, 2, 4)), (11, (1, 3, 4))]


def test_batches_of_differing_shapes_are_not_reduced_as_one():
    source = tm.trains(np.zeros(6), rows_per_train=[2, 2, 1, 1]).batch(2)
    with pytest.raises(tm.DataError, match="Train 2 has 1 rows"):
        tm.reduce({"x": tm.Sum()}, source, backend="serial")


def test_stacking_never_rounds_integers():
    source = tm.trains([np.uint64(2**63 + 1), np.int64(-1)]).stream()
    with pytest.raises(tm.DataError, match="do not fit"):
        list(source.batch(2))


@pytest.mark.parametrize(("length", "step"), [(1, 1), (3, 1), (3, 3), (2, 5)])
def test_windows_equal_numpy(length, step):
    array = np.arange(22.0).reshape(11, 2)
    source = tm.trains(array).windows(length, step)
    wanted = sliding_window_view(array, length, axis=0).transpose(0, 2, 1)[::step]
    assert_array_equal(values(source), wanted)
    assert source.train_ids.tolist() == list(range(length - 1, 11, step))


def test_padded_windows():
    source = tm.trains(np.arange(1, 6), train_ids=[1, 2, 3, 7, 8])
    tiles = source.windows(2, 2, pad=True, fill=-1)
    assert lists(tiles, "data") == [[1, 2], [3, -1], [4, 5]]
    assert lists(tiles, "valid") == [[True, True], [True, False], [True, True]]
    assert tiles.train_ids.tolist() == [1, 3, 7]
    assert lists(source.windows(2, 2, pad="start"), "data") == [[None, 1], [2, 3], [4, 5]]
    assert values(source.windows(2, pad="start", stack=False))[3]["data"] == [None, 4]
    with pytest.raises(ValueError, match="does not fit"):
        source.windows(2, pad=True, fill=0.5)
    with pytest.raises(KeyError, match="valid="):
        tiles.windows(2, pad=True)


def test_gaps_are_not_bridged_unasked():
    source = tm.trains(
        np.arange(5), train_ids=[1, 2, 3, 4, 5, 6], rows_per_train=[1, 1, 0, 1, 1, 1]
    )
    assert source.windows(2).train_ids.tolist() == [2, 5, 6]
    assert source.windows(2, gaps="bridge").train_ids.tolist() == [2, 4, 5, 6]
    dropped = source.filter(lambda i, train_id, d: train_id != 6).windows(2)
    assert [train_id for _, train_id, _ in dropped] == [2, 5]
    with pytest.raises(tm.DataError, match="train 3 follows 1.*gaps='bridge'"):
        tm.trains(range(9), train_ids=range(1, 10))[::2].windows(2)
    with pytest.raises(ValueError, match="IDs are strings"):
        tm.trains([1, 2], train_ids=["a", "b"]).windows(2)
    assert len(source[:1].windows(2)) == len(source[:0].windows(2, pad=True)) == 0


def test_a_window_is_left_out_if_a_late_selection_empties_its_train():
    source = outer().apply_frames(lambda a: a + 1, field="a").select("b")
    assert list(source.windows(2)) == []


def test_a_kernel_gets_the_previous_train_across_shares(tmp_path):
    array = np.random.default_rng(0).normal(size=(300, 4000))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = array
    source = tm.hdf5(tmp_path / "a.h5", "x").windows(2)
    change = tm.alloc(len(source))

    def kernel(index, train_id, pair):
        change[index] = (pair[1] - pair[0]).sum()

    tm.map(kernel, source, workers=3)
    assert_array_equal(change, np.diff(array, axis=0).sum(axis=1))


def cut(rows, length, step, pad):
    if pad == "start":
        return [window[::-1] for window in cut(rows[::-1], length, step, "end")[::-1]]
    windows = [rows[at : at + length] for at in range(0, len(rows), step)]
    return [w + [None] * (length - len(w)) for w in windows if pad or len(w) == length]


@given(
    st.lists(st.integers(0, 7), min_size=1, max_size=5),
    st.integers(1, 4),
    st.integers(1, 4),
    st.sampled_from([False, "start", "end"]),
    st.booleans(),
)
def test_row_windows_equal_plain_lists(counts, length, step, pad, computed):
    source = tm.trains(np.arange(sum(counts)), rows_per_train=counts)
    wanted = [own for rows in lists(source) if (own := cut(rows, length, step, pad))]
    windows = (source.filter(everything) if computed else source).row_windows(length, step, pad=pad)
    assert lists(windows, "data" if pad else None) == wanted
    if pad:
        assert lists(windows, "valid") == [[[x is not None for x in w] for w in t] for t in wanted]
    column = windows._bind().column("data")
    if not computed:
        index = column.counts.nonzero()[0]
        last = Selection(index, column.counts[index] - 1)
        assert last.get(column).array.tolist() == [own[-1] for own in wanted]
        column.advise(last)


def test_row_windows_of_several_fields():
    a = tm.trains(np.arange(12).reshape(6, 2), rows_per_train=[4, 2])
    b = tm.trains(np.arange(4), rows_per_train=[4, 0])
    source = tm.trains({"a": a, "b": b, "label": [7, 8]}, join="outer").row_windows(2, 2)
    first, second = values(source.roi(np.s_[1:, 0], field="a"))
    assert (first["a"].tolist(), first["b"].tolist()) == ([[2], [6]], [[0, 1], [2, 3]])
    assert (second["a"].tolist(), second["b"], second["label"]) == ([[10]], None, 8)
    unequal = tm.trains({"a": a, "c": tm.trains(np.arange(6), rows_per_train=3)})
    with pytest.raises(tm.DataError, match="Train 0 has 4 rows of 'a' but 3 of 'c'"):
        unequal.row_windows(2)
    assert values(unequal.row_windows(2, field="c"))[0]["a"].shape == (4, 2)
    with pytest.raises(ValueError, match="no rows to cut"):
        tm.trains(np.zeros((3, 9))).clip(2)


@pytest.mark.parametrize("computed", [False, True])
def test_clips_are_uniform_reproducible_and_new_in_each_epoch(computed):
    source = tm.trains(np.tile(np.arange(6), 400), rows_per_train=6)
    source = source.filter(everything) if computed else source
    clips = source.clip(3, seed=1)
    first = np.array(values(clips))
    assert (np.diff(first) == 1).all()
    assert np.abs(np.bincount(first[:, 0]) - [100] * 4).max() < 30
    assert lists(clips[::-1]) == first[::-1].tolist()
    epochs = clips.stream()
    assert lists(epochs) == first.tolist() != lists(epochs)
    assert lists(source.clip(3, seed=2)) != first.tolist()
    for twice in (clips.repeat(2), source.repeat(2).clip(3), tm.concat([clips, clips])):
        assert lists(twice[:400]) != lists(twice[400:])


def test_clips_do_not_depend_on_the_workers():
    clips = tm.trains(np.arange(600), rows_per_train=20).clip(3).repeat(2)
    assert lists(clips.prefetch(2)) == lists(clips)
    found = [tm.reduce({"c": tm.Collect()}, clips, workers=2, seed=seed) for seed in (0, 1)]
    assert found[0]["c"]["value"].values.tolist() == lists(clips)
    assert found[1]["c"]["value"].values.tolist() != lists(clips)


def test_a_clip_of_a_short_train():
    source = tm.trains(np.arange(1, 3), train_ids=["k"], rows_per_train=[2])
    with pytest.raises(tm.DataError, match="Train k has 2 rows.*pad=True"):
        source.clip(3)
    assert lists(source.clip(3, pad=True, fill=0), "data") == [[1, 2, 0]]
    assert lists(source.clip(3, pad="start"), "valid") == [[False, True, True]]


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


def test_index_steps_fold_into_the_index():
    source = tm.trains(np.arange(10))
    chain = source.shuffle(1).repeat(3)[5:].repeat_each(2).cycle(70)
    assert chain._bind().column(None).inputs == ()
    assert values(chain) == chain.train_ids.tolist()


@pytest.mark.parametrize("step", ["repeat", "repeat_each", "cycle", "batch", "windows"])
def test_bad_sizes_are_refused_at_once(step):
    method = getattr(tm.trains(np.arange(10)), step)
    with pytest.raises(ValueError, match="at least"):
        method(-1)
    with pytest.raises(TypeError, match="must be an integer"):
        method(2.0)
    if step != "batch":
        with pytest.raises(ValueError, match="the limit is"):
            method(10**12)
