"""Windows and clips, against NumPy and plain lists."""

import h5py
import numpy as np
import pytest
from flows import everything, lists, outer, values
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import trainmap as tm
from trainmap.functors.columns.column import Selection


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


def test_claimed_sizes_are_refused_before_anything_is_built():
    frames = tm.trains(np.ones((4, 1000)), rows_per_train=2)
    for step in (frames.row_windows, frames.clip, frames.windows):
        with pytest.raises(ValueError, match="The limit is 4,000,000,000"):
            step(10**7, pad=True)
    assert len(frames.windows(10**8)) == 0
    assert len(frames.windows(1, 10**30)) == 1
    for per_train in (10**12, 10**6):
        claimed = tm.trains(np.broadcast_to(0, (10**12,)), rows_per_train=per_train)
        with pytest.raises(tm.DataError, match="1,000,000,000 in all and 10,000,000 in a train"):
            claimed.frames([0])
    with pytest.raises(tm.DataError, match="adds up to 18446744073709551620"):
        tm.trains(np.ones(4), rows_per_train=np.array([2**63, 2**63 + 4], np.uint64))
