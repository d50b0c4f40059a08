import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from disk_faults import full_disk, in_child, killed_at_each_step

import trainmap as tm

KEPT = Path(__file__).parents[2] / "formats"
ZEROS = "0" * 22


def record(step):
    return {"step": step, "image": np.full((2, 3), step, np.float32), "note": "x" * (step % 5)}


def write(folder, steps, capacity=4):
    with tm.ChunkWriter(folder, capacity) as writer:
        for step in steps:
            writer.append(record(step))


def steps(source):
    found = [data for _, _, data in source]
    np.testing.assert_equal(found, [record(int(data["step"])) for data in found])
    return [int(data["step"]) for data in found]


def test_chunk(tmp_path):
    chunk = tm.Chunk(5)
    for step in range(3):
        chunk.append({"x": np.full(2, step, np.int16), "y": step / 2})
    chunk.update(1, {"x": [[7, 7], [8, 8]]})
    expected = {"x": [[0, 0], [7, 7], [8, 8]], "y": [0, 0.5, 1]}
    assert (len(chunk), chunk.nbytes) == (3, 5 * (4 + 8))
    np.testing.assert_equal(chunk[:99], expected)
    path = chunk.save(tmp_path)
    assert re.fullmatch(rf"\d{{8}}T\d{{6}}F\d{{6}}-[0-9a-zA-Z]{{22}}-{ZEROS}-3\.npz", path.name)
    with np.load(path) as plain:
        np.testing.assert_equal(dict(plain), expected)
    with pytest.raises(IndexError, match="full"):
        tm.Chunk.load(path).append(chunk[0])
    with pytest.raises(IndexError, match="outside"):
        chunk.update(2, {"y": [1.0, 2.0]})
    roomy = tm.Chunk.load(path, capacity=4)
    roomy.append(chunk[-1])
    assert [roomy.save(tmp_path).name] == os.listdir(tmp_path)
    assert roomy[:]["y"].tolist() == [0, 0.5, 1, 1]


@pytest.mark.parametrize(
    "change",
    [
        {"extra": 1},
        {"small": np.zeros(3, np.uint8)},
        {"small": 1},
        {"small": np.zeros(2)},
        {"small": [1, 300]},
        {"small": [-1, 0]},
        {"small": [[1], 2]},
        {"single": 0.1},
        {"single": np.float64(1)},
        {"single": "1"},
        {"double": np.int64(2**60 + 1)},
        {"double": None},
        {"double": np.ma.masked},
    ],
    ids=str,
)
def test_a_wrong_record_leaves_the_chunk_whole(change):
    first = {"double": 1.0, "single": np.float32(1), "small": np.ones(2, np.uint8)}
    chunk = tm.Chunk(3)
    chunk.append(first)
    fine = {"double": np.int32(2), "single": 0.5, "small": [2, 255]}
    with pytest.raises(tm.DataError, match=next(iter(change))):
        chunk.append(fine | change)
    with pytest.raises(tm.DataError, match=next(iter(change))):
        chunk.update(
            0,
            {"double": [5.0]}
            | {k: np.ma.array(v)[None] if hasattr(v, "dtype") else [v] for k, v in change.items()},
        )
    chunk.append(fine)
    np.testing.assert_equal([chunk[0], chunk[1], len(chunk)], [first, fine, 2])


def test_an_absurd_capacity_is_refused():
    with pytest.raises(ValueError, match="limit of 16 GiB"):
        tm.Chunk(10**12).append({"x": 1.0})


def test_slices_and_windows_cross_chunks_but_not_chains(tmp_path):
    writers = tm.ChunkWriter(tmp_path, 4), tm.ChunkWriter(tmp_path, 3)
    for step in range(10):
        for number, writer in enumerate(writers):
            writer.append(record(100 * number + step))
            writer.flush()
    source = tm.trains(tmp_path)
    every = [*range(10), *range(100, 110)]
    assert len(os.listdir(tmp_path)) == 3 + 4
    assert steps(source) == every
    assert steps(source[::-3]) == every[::-3]
    windows = [data["step"].tolist() for _, _, data in source.windows(6)]
    assert windows == [every[at : at + 6] for at in [*range(5), *range(10, 15)]]
    total = tm.reduce({"s": tm.Sum("image")}, source.roi(np.s_[0], field="image"), workers=2)
    assert total["s"]["sum"].values.tolist() == [sum(every)] * 3


def test_writers_in_several_processes(tmp_path):
    tm.map(lambda i, _, start: write(tmp_path, range(start, start + 9)), [0, 100, 200], workers=3)
    chains = np.reshape(steps(tm.chunks(tmp_path)), (3, 9))
    assert sorted(chains.tolist()) == [list(range(at, at + 9)) for at in (0, 100, 200)]
    writer = tm.ChunkWriter(tmp_path)
    assert "another process" in str(in_child(lambda: writer.append(record(0)))[1])


def test_a_reader_outlives_a_later_flush(tmp_path):
    with tm.ChunkWriter(tmp_path) as writer:
        assert list(tm.chunks(tmp_path)) == []
        writer.append(record(0))
        writer.flush()
        source = tm.chunks(tmp_path)
        writer.append(record(1))
    assert steps(source) == [0]


def test_plain_numpy_chunks_in_any_order_of_time(tmp_path):
    a, b = "a" * 22, "b" * 22
    np.savez_compressed(tmp_path / f"20240102T000000-{a}-{b}-2.npz", x=[0, 1])
    np.savez_compressed(tmp_path / f"20240101T000000-{b}-{ZEROS}-1.npz", x=[2])
    assert [data["x"] for _, _, data in tm.chunks(tmp_path)] == [0, 1, 2]
    np.savez(tmp_path / f"20250101T000000-{'c' * 22}-{ZEROS}-1.npz", x=[0.5])
    with pytest.raises(tm.DataError, match="cccc.*float64"):
        list(tm.chunks(tmp_path))


@pytest.mark.parametrize("damage", ["cut", "empty", "longer", "absurd"])
@pytest.mark.parametrize("which", [0, 1])
def test_damaged_chunk(tmp_path, damage, which):
    write(tmp_path, range(10))
    path = sorted(tmp_path.iterdir())[which]
    if damage in ("cut", "empty"):
        os.truncate(path, 200 if damage == "cut" else 0)
    else:
        length = 5 if damage == "longer" else 10**18
        path = path.rename(str(path).replace("-4.npz", f"-{length}.npz"))
    with pytest.raises(tm.DataError, match=path.name):
        list(tm.chunks(tmp_path))
    with pytest.warns(UserWarning, match=path.name):
        source = tm.chunks(tmp_path, on_error="skip")
    assert steps(source) == [step for step in range(10) if step // 4 != which]
    report = tm.map(lambda *train: None, source, backend="serial")
    assert len(report.missing) == len(source) - 6 > 0


def test_a_kill_at_each_step_leaves_a_prefix(tmp_path):
    folder = tmp_path / "stream"

    def run():
        with tm.ChunkWriter(folder, 2) as writer:
            for step in range(3):
                writer.append(record(step))
                writer.flush()

    lengths = []
    for _ in killed_at_each_step(run):
        found = steps(tm.chunks(folder)) if folder.exists() else []
        assert found == list(range(len(found)))
        lengths.append(len(found))
        shutil.rmtree(folder, ignore_errors=True)
    assert lengths == sorted(lengths) and set(lengths) == {0, 1, 2, 3}


def test_append_can_be_repeated_after_a_full_disk(tmp_path):
    def run():
        with tm.ChunkWriter(tmp_path, 2) as writer:
            for step in range(3):
                writer.append(record(step))
            with full_disk(100), pytest.raises(OSError, match="Cannot write"):
                writer.append(record(3))
            before = steps(tm.chunks(tmp_path))
            writer.append(record(3))
        return before

    assert in_child(run) == (0, [0, 1])
    assert steps(tm.chunks(tmp_path)) == [0, 1, 2, 3]


def test_version_1_opens():
    assert steps(tm.chunks(KEPT / "chunks-1")) == [0, 1, 2]
