"""Functors in a real DataLoader, and the example of clips."""

import functools
import runpy
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import trainmap as tm


@pytest.fixture(scope="module", autouse=True)
def torch():
    """Imported only when these tests run, since its 120 MB would slow all others' forks."""
    return pytest.importorskip("torch")


def data_loader(*arguments, **options):
    from torch.utils.data import DataLoader

    return DataLoader(*arguments, **options)


def epochs(loader, numbers):
    for number in numbers:
        loader.dataset.set_epoch(number)
        yield [row for batch in loader for row in batch["data"].tolist()]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_reopen_files_and_draw_by_epoch(tmp_path, start):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(24 * 50)
    source = tm.hdf5(tmp_path / "a.h5", "x", rows_per_train=50)
    dataset = source.clip(3).apply_field(np.negative).with_ids().torch(seed=4)
    first, second = epochs(data_loader(dataset, 5), [0, 1])
    assert first != second
    assert [-clip[0] // 50 for clip in first] == list(range(24))
    loader = data_loader(
        dataset, 3, num_workers=2, multiprocessing_context=start, persistent_workers=True
    )
    assert list(epochs(loader, [0, 1, 0])) == [first, second, first]


def test_no_worker_repeats_the_random_numbers_of_another(torch):
    def draw(index, train_id, data):
        return np.array([tm.rng().random(), np.random.random(), tm.worker_id()])

    def run():
        dataset = tm.trains(range(4)).repeat(2).apply(draw).with_ids().torch()
        seeded = torch.Generator().manual_seed(0)
        options = {"num_workers": 2, "multiprocessing_context": "fork", "generator": seeded}
        return np.array(list(epochs(data_loader(dataset, 2, **options), [0, 1])))

    drawn = run()
    assert len(np.unique(drawn[..., :2])) == 32
    assert set(drawn[..., 2].ravel()) == {0, 1}
    assert_array_equal(run(), drawn)


def test_a_dataset_has_an_item_at_every_position():
    source = tm.trains(np.arange(3), rows_per_train=[1, 0, 2])
    dataset = source.torch()
    assert [item.tolist() for item in dataset] == [[0], [1, 2]]
    assert (len(dataset), dataset.train_ids.tolist()) == (2, [0, 2])
    with pytest.raises(tm.DataError, match="train 2 without data.*where"):
        source.filter(lambda index, train_id, data: index < 2).torch()[1]
    with pytest.raises(tm.DataError, match="no mask.*fill="):
        source.clip(2, pad=True).torch()[0]
    with pytest.raises(TypeError, match="is a stream"):
        list(data_loader(source.repeat()))


def test_flipped_and_byte_swapped_arrays_become_tensors():
    source = tm.trains(np.arange(6, dtype=">i4").reshape(2, 3)).roi(np.s_[::-1])
    assert next(iter(data_loader(source.torch(), 2))).tolist() == [[2, 1, 0], [5, 4, 3]]


def test_collate_joins_windows_and_repeats_labels():
    rows = tm.trains(np.arange(1, 7), train_ids=["a", "b", "c"], rows_per_train=[3, 1, 2])
    labels = tm.trains(np.eye(3)[:, :2], train_ids=["a", "b", "c"])
    source = tm.trains({"x": rows, "y": labels}).with_ids()
    loader = data_loader(
        source.row_windows(2, 2, pad=True, fill=0).torch(), 3, collate_fn=tm.collate
    )
    [batch] = loader
    assert batch["x"].tolist() == [[1, 2], [3, 0], [4, 0], [5, 6]]
    assert batch["valid"].sum(1).tolist() == [2, 1, 1, 2]
    assert batch["y"].tolist() == [[1, 0], [1, 0], [0, 1], [0, 0]]
    assert (batch["train_id"], batch["counts"].tolist()) == (["a", "a", "b", "c"], [2, 1, 1])
    [batch] = data_loader(source.row_windows(2).torch(), 3, collate_fn=tm.collate)
    assert (batch["train_id"], batch["counts"].tolist()) == (["a", "a", "c"], [2, 0, 1])


def test_collate_refuses_what_it_cannot_line_up():
    collate = functools.partial(tm.collate, rows=["a", "b"])
    with pytest.raises(tm.DataError, match="different numbers of windows"):
        collate([{"a": np.zeros(2), "b": np.zeros(3)}])
    with pytest.raises(tm.DataError, match="has no 'y'"):
        collate([{"a": [1], "b": [1], "y": 0}, {"a": [1], "b": [1]}])
    with pytest.raises(tm.DataError, match=r"\(2,\) in train at place 0; \(3,\)"):
        tm.collate([np.zeros((1, 2)), np.zeros((1, 3))])
    with pytest.raises(TypeError, match="rows="):
        tm.collate([{"a": [1]}])


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    pytest.importorskip("zarr")
    names = runpy.run_path(Path(__file__).parents[3] / "examples" / "clips.py")
    return names, *names["write_data"](tmp_path_factory.mktemp("clips"), clips=30)


@pytest.mark.parametrize(
    ("kept", "workers"), [(["video", "audio"], 2), (["video"], 0), (["audio"], 0)]
)
def test_the_example_learns_the_planted_targets(example, capsys, kept, workers):
    names, groups, labels = example
    paths = [f"--{name}={groups[name]}" for name in kept]
    names["main"]([*paths, f"--labels={labels}", f"--workers={workers}"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == ["validation", "test"]
    assert all(int(line.split()[1].rstrip("%")) > 90 for line in lines)


def test_the_example_evaluates_every_row_once(example):
    import zarr

    names, groups, labels = example
    dataset = names["dataset"](groups, labels, names["TARGETS"], "test")
    assert dataset.train_ids.tolist() == [f"{number:04}" for number in range(4, 30, 5)]
    for clip, item in zip(dataset.train_ids, dataset, strict=True):
        stored = [zarr.open_group(path, mode="r")[clip][:] for path in groups.values()]
        assert_array_equal(item["x"][item["valid"]], np.hstack(stored))
        assert not item["x"][~item["valid"]].any()
