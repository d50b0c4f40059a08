"""tm.Write: what h5py and tm.hdf5 read is what went in, whatever happened on the way."""

import errno
import functools
import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray  # noqa: F401  Once, and not in each forked child.
from clusters import dask_client
from disk_faults import full_disk, in_child, killed_at_each_step, public_folder, read_only
from leaks import nothing_left
from tuned import Tuned
from zlib_ng import zlib_ng

import trainmap as tm

COUNTS = np.array([3, 0, 5, 1, 4, 4, 2, 0, 6, 3, 2, 5] * 2)
IDS = 500 + 2 * np.arange(len(COUNTS))
FRAMES = np.random.default_rng(2).normal(0, 9, (COUNTS.sum(), 2, 4, 8)).astype(np.float32)
PLACES = np.concatenate([np.arange(count) for count in COUNTS])
KEPT = Path(__file__).parents[2] / "formats" / "write-1"


def frames(values=FRAMES):
    return tm.trains(values, rows_per_train=COUNTS, train_ids=IDS)


def read(path):
    with h5py.File(path) as file:
        return {name: item[:] for name, item in file.items() if isinstance(item, h5py.Dataset)}


def collected(source, field="data"):
    return tm.reduce({"x": tm.Collect(field)}, source, backend="serial")["x"]["value"]


def files(folder):
    return sorted(file for file in Path(folder).rglob("*") if file.is_file())


def assert_whole(path, values=FRAMES):
    found = read(path)
    np.testing.assert_array_equal(found["data"], values, strict=True)
    np.testing.assert_array_equal(found["trainId"], IDS.repeat(COUNTS))
    np.testing.assert_array_equal(found["frame"], PLACES)


def assert_tidy(path):
    assert not Path(f"{path}.parts").exists() and not list(path.parent.glob(".*.tmp"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.h5"


def sized(*arguments, sizes, **options):
    return tm.Write(*arguments, **options)._with_sizes(**sizes)


in_parts = functools.partial(sized, sizes={"small_shares": 0})


@pytest.fixture(params=[0, 16 * 2400, 1 << 24], ids=["parts", "mixed", "one file"])
def any_write(request):
    return functools.partial(sized, sizes={"small_shares": request.param, "chunk": 800})


@pytest.mark.parametrize("backend", ["processes", "threads"])
def test_rows_and_labels_survive_a_move(tmp_path, any_write, backend):
    path = tmp_path / "here" / "100%b of it.h5"
    source = tm.trains({"data": frames(), "pulseId": frames(4 * PLACES)})
    with nothing_left():
        job = {"out": any_write(path), "total": tm.Sum()}
        result = tm.reduce(job, source, backend=backend, workers=3)
    assert result["out"].attrs["path"] == str(path)
    assert result["out"]["rows"].values.tolist() == COUNTS[COUNTS > 0].tolist()
    np.testing.assert_allclose(result["total"]["sum"], FRAMES.sum(0, np.float64))
    assert os.listdir(path.parent) == [path.name]
    path = path.rename(tmp_path / "alone.h5")
    assert_whole(path)
    assert read(path)["pulseId"].tolist() == (4 * PLACES).tolist()
    again = tm.hdf5(path)
    assert again.train_ids.tolist() == IDS[COUNTS > 0].tolist()
    assert [len(data) for _, _, data in again] == COUNTS[COUNTS > 0].tolist()
    assert collected(again).equals(collected(source))


def test_threads_that_write_at_once_do_not_upset_hdf5(tmp_path):
    """Before 3.16, h5py wrote and read raw chunks without its lock."""
    values = np.random.default_rng(3).normal(0, 9, (3000, 16, 16)).astype(np.float32)

    def write():
        sys.setswitchinterval(1e-5)
        for number in range(5):
            out = sized(tmp_path / f"{number}.h5", sizes={"small_shares": 0, "chunk": 800})
            tm.reduce({"out": out}, tm.trains(values), backend="threads", workers=4)

    assert in_child(write) == (0, None)
    for number in range(5):
        np.testing.assert_array_equal(read(tmp_path / f"{number}.h5")["data"], values)


@pytest.mark.parametrize("small_shares", [0, 1 << 24])
def test_without_a_checkpoint_the_rows_are_on_the_disk_once(path, small_shares):
    write = sized(path, sizes={"small_shares": small_shares})
    for _ in tm.watch({"out": write}, frames(), every=0, backend="serial"):
        assert len(list(path.parent.glob("*.parts/*/*.h5"))) <= (small_shares == 0)
    assert_whole(path)


@pytest.mark.parametrize("chunk", [100, 800, 4000])
def test_the_caller_compresses_no_part_again(path, monkeypatch, chunk):
    sizes = []
    compress = zlib_ng.compress
    monkeypatch.setattr(zlib_ng, "compress", lambda *it: sizes.append(len(it[0])) or compress(*it))
    values = np.random.default_rng(0).random((1000, 32))
    write = sized(path, sizes={"small_shares": 0, "chunk": chunk})
    assert Tuned(ranges=4).reduce({"out": write}, values, workers=2).report.shares > 2
    assert sum(sizes) < values.nbytes / 10  # Those are the train IDs.
    with h5py.File(io.BytesIO(path.read_bytes())) as file:
        np.testing.assert_array_equal(file["data"], values)
        assert file["data"].is_virtual == (chunk > 2 * values[0].nbytes)


@pytest.mark.parametrize(
    "dtype", ["u1", "?", "<u2", ">i4", "f2", "f8", "c16", "S3", [("a", "u1"), ("b", "f4", 2)]]
)
def test_types(path, dtype):
    tuned = Tuned(ranges=2)
    values = (FRAMES[:, 0, 0] * 1000).astype(int).astype(dtype)
    compression = None if dtype == "f8" else "gzip"
    tuned.reduce({"out": in_parts(path, compression=compression)}, frames(values), backend="serial")
    assert (read(path)["data"] == values).all()
    with h5py.File(path) as file:
        assert file["data"].compression == compression


@pytest.mark.parametrize("dtype", ["<u2", ">i4", "<i8", "f4", ">f8"])
def test_hdf5_inflates_columns_whose_bytes_are_constant_or_noise(path, dtype):
    rng = np.random.default_rng(0)
    parts = [np.full(3000, 30000), rng.integers(0, 30000, 3000), rng.integers(-2, 2, 3001)]
    values = np.concatenate(parts).astype(dtype)
    tm.reduce({"out": sized(path, sizes={"chunk": 4000})}, values, backend="serial")
    np.testing.assert_array_equal(read(path)["data"], values)


def test_large_rows_are_chunked_by_module_and_compressed(path):
    sizes = {"small_shares": 0, "large_row": 1000, "chunk": 500}
    values = np.random.default_rng(0).poisson(0.1, (len(FRAMES), 3, 64, 64)).astype(np.float32)
    tm.reduce({"out": sized(path, compression=4, sizes=sizes)}, frames(values))
    assert_whole(path, values)
    assert sum(file.stat().st_size for file in files(path.parent)) < values.nbytes / 5
    with h5py.File(path) as file:
        assert file["data"].chunks == (1, 1, 64, 64)


def test_trains_larger_than_a_block(path, any_write):
    tuned = Tuned(block_bytes=2 * FRAMES[0].nbytes)
    result = tuned.reduce({"out": any_write(path)}, frames())
    assert_whole(path)
    assert result["out"]["rows"].values.tolist() == COUNTS[COUNTS > 0].tolist()


def test_hits_with_further_fields(path, any_write):
    hit = FRAMES[:, 0, 0, 0] > 0
    delay = tm.trains(IDS / 10, train_ids=IDS)
    source = tm.trains({"det": frames(), "hit": frames(hit), "motor/x": delay})
    tm.reduce({"out": any_write(path, ["det", "motor/x"], where="hit")}, source)
    found = read(path)
    np.testing.assert_array_equal(found["det"], FRAMES[hit])
    assert found["frame"].tolist() == PLACES[hit].tolist()
    assert (found["motor_x"] == found["trainId"] / 10).all()
    _, train_id, data = next(iter(tm.hdf5(path)))
    assert (train_id, list(data)) == (found["trainId"][0], ["det", "motor_x"])
    assert tm.hdf5(path, "motor_x").train_ids.tolist() == np.unique(found["trainId"]).tolist()


@pytest.mark.parametrize("name", ["data", "frame"])
def test_written_frames_keep_their_places_for_a_pattern(path, any_write, name):
    source = tm.trains({"data": frames(PLACES % 2), "keep": frames(PLACES != 0)})
    tm.reduce({"out": any_write(path, {name: "data"}, where="keep")}, source, backend="serial")
    job = {"odd": tm.MeanStd(by=tm.Pattern([0, 1]))}
    assert tm.reduce(job, tm.hdf5(path), backend="serial")["odd"]["mean"].values.tolist() == [0, 1]


def test_an_index_that_claims_too_many_trains_is_refused(path):
    tm.reduce({"out": tm.Write(path)}, frames(), backend="serial")
    with h5py.File(path, "r+") as file:
        del file["index/count"]
        file.create_dataset("index/count", (10**12,), np.int64, chunks=(10,))
    with pytest.raises(tm.DataError, match="index/count in .*out.h5.*limit"):
        tm.hdf5(path)


def test_ragged_rows_from_a_step(path, any_write):
    def photons(index, train_id, data):
        values = data[data > 12]
        return None if index == 4 else {"e": tm.Rows(values), "i": tm.Rows(np.arange(len(values)))}

    job = {"out": any_write(path, {"energy": "e", "number": "i"})}
    assert tm.reduce(job, frames().apply(photons)).report.dropped == [IDS[4]]
    ids = np.broadcast_to(IDS.repeat(COUNTS)[:, None, None, None], FRAMES.shape)
    wanted, found = (FRAMES > 12) & (ids != IDS[4]), read(path)
    assert found["energy"].tolist() == FRAMES[wanted].tolist()
    assert found["trainId"].tolist() == ids[wanted].tolist()
    assert found["number"].tolist() == found["frame"].tolist()


def test_masked_values_stay_masked(path, any_write):
    tuned = Tuned(block_bytes=2 * FRAMES[0].nbytes)
    mask = (FRAMES > 15) & (np.arange(len(FRAMES)) % 20 == 6)[:, None, None, None]
    values = np.ma.MaskedArray(FRAMES.astype(np.int32), mask)
    source = {"ints": frames(values), "floats": frames(np.ma.MaskedArray(FRAMES, mask))}
    tuned.reduce({"out": any_write(path, ["ints", "floats"])}, source)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["masks/ints"], mask)
        np.testing.assert_array_equal(file["ints"], values.filled(0))
        np.testing.assert_array_equal(file["floats"], np.where(mask, np.nan, FRAMES))
    count = tuned.reduce({"n": tm.Sum("ints")}, tm.hdf5(path))["n"]["count"]
    np.testing.assert_array_equal(count, (~mask).sum(0))


@pytest.mark.parametrize("ids", [[7, 7, 3, 7], ["a", "b", "ü", "dd"]])
def test_single_rows_with_any_ids(path, any_write, ids):
    source = tm.concat([tm.trains(np.full(1, n), train_ids=[each]) for n, each in enumerate(ids)])
    tm.reduce({"out": any_write(path)}, source)
    assert set(read(path)) == {"data", "trainId"}
    assert list(tm.hdf5(path)) == list(source)


def test_no_rows(path):
    source = tm.trains({"data": frames(), "hit": frames(np.zeros(len(FRAMES), bool))})
    for each in (source, source[:0]):
        tm.reduce({"out": tm.Write(path, where="hit", overwrite=True)}, each)
        assert read(path)["data"].shape == (0, 2, 4, 8) and len(tm.hdf5(path)) == 0


def test_a_detector_keeps_its_pulses_and_modules(tmp_path, path):
    import extra_data.components

    options = {"trains": 4, "frames": 3, "modules": [2, 5], "module_shape": (8, 8), "rate": 0.5}
    tm.testing.write_run(tmp_path / "run", "agipd", "corrected", **options)
    detector = extra_data.components.AGIPD1M(extra_data.RunDirectory(tmp_path / "run"))
    tm.reduce({"out": in_parts(path)}, detector)
    found = read(path)
    np.testing.assert_array_equal(found["data"], detector.masked_data().ndarray().swapaxes(0, 1))
    assert found["pulseId"].tolist() == detector["image.pulseId"].ndarray()[0].ravel().tolist()
    assert tm.hdf5(path).fields["data"].modules == (2, 5)


@pytest.mark.filterwarnings("ignore:1 train was skipped")
@pytest.mark.parametrize("large_state", [64, 1 << 30], ids=["two passes", "one pass"])
def test_a_skipped_train_leaves_no_row(path, any_write, large_state):
    tuned = Tuned(
        block_bytes=2 * FRAMES[0].nbytes, large_state=large_state, strategies=("by_group",)
    )

    def picky(rows):
        if (rows == FRAMES[7]).all(axis=(1, 2, 3)).any():  # The last frame of its train.
            raise ValueError("a bad frame")
        return rows

    source = tm.trains({"data": frames(), "cell": frames(PLACES)}).apply_frames(picky)
    job = {"out": any_write(path), "cells": tm.Sum(by="cell")}
    assert list(tuned.reduce(job, source, on_error="skip").report.skipped) == [IDS[2]]
    np.testing.assert_array_equal(read(path)["data"], np.delete(FRAMES, np.s_[3:8], 0))
    with h5py.File(path) as file:
        assert file["index/skipped"][:].tolist() == [IDS[2]]
    assert_tidy(path)


def test_a_worker_that_dies_inside_a_part_is_replayed(tmp_path, path):
    tuned = Tuned(block_bytes=FRAMES[0].nbytes)

    def fragile(rows):
        if (rows == FRAMES[40]).all() and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return rows

    assert tuned.reduce({"out": in_parts(path)}, frames().apply_frames(fragile)).report.replays
    assert_whole(path)
    assert_tidy(path)


def test_the_next_call_removes_the_parts_of_a_killed_one(path):
    def run():
        for result in tm.watch({"out": in_parts(path)}, frames(), every=0, backend="serial"):
            if result.coverage > 0.5:
                os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(run)[0] == -signal.SIGKILL
    assert not path.exists() and files(f"{path}.parts")
    tm.reduce({"out": in_parts(path)}, frames())
    assert_whole(path)
    assert_tidy(path)


def test_an_unfinished_output_does_not_exist(path):
    for result in tm.watch({"out": in_parts(path)}, frames(), every=0):
        assert "path" not in result["out"].attrs and not path.exists()
        if result.coverage > 0.5:
            assert 0 < result["out"]["rows"].sum() < len(FRAMES) and files(path.parent)
            break
    assert not os.listdir(path.parent)
    with pytest.raises(ZeroDivisionError):
        tm.reduce({"out": in_parts(path)}, frames().apply(lambda i, _, data: 1 / (i - 20)))
    assert not os.listdir(path.parent)


def test_an_existing_output_stays_until_the_new_one_is_whole(path):
    tm.reduce({"out": in_parts(path)}, frames())
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tm.reduce({"out": in_parts(path)}, frames(-FRAMES))
    with pytest.raises(ValueError, match="which it reads"):
        tm.reduce({"out": in_parts(path, overwrite=True)}, tm.hdf5(path))
    copy = shutil.copy(path, path.with_name("copy.h5"))
    for result in tm.watch({"out": in_parts(path, overwrite=True)}, frames(-FRAMES), every=0):
        assert_whole(path, -FRAMES if result.coverage == 1 else FRAMES)
    assert_tidy(path)
    assert_whole(copy)


def test_a_file_that_appears_meanwhile_is_not_replaced(path):
    with pytest.raises(FileExistsError, match="overwrite=True"):
        for result in tm.watch({"out": in_parts(path)}, frames(), every=0, backend="serial"):
            if result.coverage > 0.5:
                path.write_text("a colleague's")
    assert path.read_text() == "a colleague's"
    assert_tidy(path)


def test_an_output_in_parts_outlives_the_writing_of_its_path(tmp_path, path):
    shutil.copytree(KEPT, tmp_path, dirs_exist_ok=True)
    copy = shutil.copy(path, path.with_name("copy.h5"))
    tm.reduce({"out": in_parts(path, overwrite=True)}, frames(), backend="serial")
    assert_whole(path)
    assert collected(tm.hdf5(copy)).equals(collected(tm.hdf5(KEPT / "out.h5")))
    for part in files(f"{path}.parts"):
        part.unlink()
    with pytest.raises(tm.DataError, match="out.h5.parts"):
        collected(tm.hdf5(copy))


def test_a_program_may_end_in_the_middle_of_a_write(path):
    program = f"""
import numpy as np, trainmap as tm
write = tm.Write({str(path)!r})._with_sizes(small_shares=0)
results = tm.watch(dict(out=write), np.ones((99, 9)), every=0, backend="serial")
next(results), next(results)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
    assert not path.exists()


def test_two_writers_of_one_path_are_refused(path):
    with pytest.raises(FileExistsError, match="Another reducer or call"):
        tm.reduce({"a": tm.Write(path), "b": tm.Write(path)}, frames())
    assert not os.listdir(path.parent)


def leave_halfway(path, write=in_parts, **options):
    options = {"checkpoint": path.with_name("ckpt")} | (options or {"workers": 2})
    for result in tm.watch({"out": write(path)}, frames(), every=0, **options):
        if result.coverage > 0.5:
            return options


def test_it_resumes_with_the_checkpoint(path, any_write):
    options = leave_halfway(path, any_write)
    assert not path.exists()
    assert tm.reduce({"out": any_write(path)}, frames(), **options).report.resumed > 0.5
    stamp = path.stat().st_mtime_ns
    assert tm.reduce({"out": any_write(path)}, frames(), **options).report.resumed == 1
    assert path.stat().st_mtime_ns == stamp
    assert_whole(path)
    assert_tidy(path)


def test_a_finished_checkpoint_asks_for_its_moved_file(path):
    options = {"checkpoint": path.with_name("ckpt"), "backend": "serial"}
    tm.reduce({"out": in_parts(path)}, frames(), **options)
    path.unlink()
    with pytest.raises(tm.DataError, match="If that has been moved, put it back"):
        tm.reduce({"out": in_parts(path)}, frames(), **options)


def test_workers_of_a_cluster(path, monkeypatch):
    with dask_client(1) as client:
        monkeypatch.chdir(path.parent)
        options = leave_halfway(Path(path.name))
        result = tm.reduce({"out": in_parts(path.name)}, frames(), backend=client, **options)
    assert 0.5 < result.report.resumed < 1
    assert_whole(path)
    assert_tidy(path)


def test_a_short_or_missing_part_is_noticed(path):
    # On several workers the first share may be late, so that the checkpoint lacks its part.
    options = leave_halfway(path, backend="serial")
    part = files(f"{path}.parts")[0]
    contents = part.read_bytes()
    for spoil, words in (
        (lambda: os.truncate(part, 99), "no longer has"),
        (part.unlink, "missing"),
    ):
        spoil()
        with pytest.raises(tm.DataError, match=f"{part.name}.*{words}"):
            tm.reduce({"out": in_parts(path)}, frames(), **options)
    part.write_bytes(contents)
    tm.reduce({"out": in_parts(path)}, frames(), **options)
    assert_whole(path)


def test_sigkill_at_each_step(tmp_path):
    tuned = Tuned(ranges=1)
    options = {"checkpoint": tmp_path / "ckpt"}
    tuned.reduce({"out": in_parts(tmp_path / "old" / "out.h5")}, frames(-FRAMES), backend="serial")
    path = tmp_path / "new" / "out.h5"
    shutil.copytree(tmp_path / "old", path.parent)

    def run():
        write = in_parts(path, overwrite=True)
        tuned.reduce({"out": write}, frames(), backend="serial", **options)

    seen = set()
    for _ in killed_at_each_step(run):
        seen.add(sign := 1 if read(path)["data"][0, 0, 0, 0] == FRAMES[0, 0, 0, 0] else -1)
        assert_whole(path, sign * FRAMES)
        run()
        assert_whole(path)
        assert not list(Path(f"{path}.parts").rglob("*.h5"))
        (tmp_path / "ckpt").unlink(missing_ok=True)
        shutil.rmtree(path.parent)
        shutil.copytree(tmp_path / "old", path.parent)
    assert seen == {1, -1}


@pytest.mark.parametrize("room", [10, 5000])
def test_a_full_disk_is_no_trains_fault(path, any_write, room):
    tm.reduce({"out": any_write(path)}, frames())
    before = files(path.parent)

    def run():
        with full_disk(room):
            tm.reduce({"out": any_write(path, overwrite=True)}, frames(-FRAMES), on_error="skip")

    code, error = in_child(run)
    assert (code, error.errno) == (0, errno.EFBIG) and "out.h5" in str(error)
    assert files(path.parent) == before
    assert_whole(path)


@pytest.mark.parametrize("chunk", [100, 800], ids=["chunks copied", "padded chunks"])
@pytest.mark.parametrize("small_shares", [0, 16 * 2400])
def test_a_single_file_can_be_moved_alone(tmp_path, path, chunk, small_shares):
    mask = np.zeros(FRAMES.shape, bool)
    mask[40, 1] = True
    whole = np.ma.MaskedArray(FRAMES.astype(np.int32), mask)
    sizes = {"small_shares": small_shares, "chunk": chunk, "large_row": chunk}
    fields = {"entry/data": "data", "/entry/more/whole": "whole"}
    write = sized(path, fields, single_file=True, sizes=sizes)
    source = tm.trains({"data": frames(), "whole": frames(whole)}).frames(np.s_[1:])
    assert tm.reduce({"out": write}, source, workers=2).report.shares > 2
    assert os.listdir(tmp_path) == ["out.h5"]
    moved, kept = path.rename(tmp_path / "moved.h5"), PLACES > 0
    with h5py.File(moved) as file:
        np.testing.assert_array_equal(file["entry/data"], FRAMES[kept])
        np.testing.assert_array_equal(file["entry/more/whole"], whole.filled(0)[kept])
        np.testing.assert_array_equal(file["masks/entry/more/whole"], mask[kept])
    for again in (tm.hdf5(moved), tm.hdf5(moved, "entry/data")):
        assert collected(again).equals(collected(source))
    assert collected(tm.hdf5(moved), "whole").equals(collected(source, "whole"))


def test_a_disk_that_fills_while_the_parts_are_copied_loses_nothing(path):
    tm.reduce({"out": tm.Write(path)}, frames(-FRAMES))
    job = {"out": in_parts(path, overwrite=True)}
    options = {"checkpoint": path.with_name("ckpt"), "backend": "serial"}
    trial = path.with_name("trial.h5")
    tm.reduce({"out": in_parts(trial)}, frames(), backend="serial")
    room = trial.stat().st_size - 1  # Enough for each part, and for the checkpoint.

    def run():
        with full_disk(room):
            tm.reduce(job, frames(), **options)

    code, error = in_child(run)
    assert (code, error.errno) == (0, errno.EFBIG) and f"Cannot write {path}:" in str(error)
    assert_whole(path, -FRAMES)
    assert tm.reduce(job, frames(), **options).report.resumed > 0
    assert_whole(path)


def test_a_sync_that_fails_while_the_file_is_written_leaves_the_old_one(path, monkeypatch):
    tm.reduce({"out": tm.Write(path)}, frames(-FRAMES), backend="serial")
    fsync = os.fsync

    def fails_in_the_background(descriptor):  # The last sync would not hear of it again.
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fails_in_the_background)
    monkeypatch.setattr("trainmap.functors.files.hdf5_commit._SYNC_EVERY_BYTES", 1)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        tm.reduce({"out": in_parts(path, overwrite=True)}, frames(), backend="serial")
    assert_whole(path, -FRAMES)


def test_a_read_only_folder():
    with public_folder() as folder:
        tm.reduce({"out": tm.Write(folder / "first.h5")}, frames())

        def run():
            with read_only(folder):
                tm.reduce({"out": tm.Write(folder / "out.h5")}, frames())

        error = in_child(run)[1]
        assert isinstance(error, PermissionError) and "out.h5: the folder is read-only" in str(
            error
        )


def test_memory_is_flat_at_ten_times_the_data(tmp_path):
    def peak(trains, name):
        source = tm.trains(np.broadcast_to(np.float32(1), (trains, 256, 256)))
        write = sized(tmp_path / f"{name}.h5", sizes={"small_shares": 1 << 20})
        tracemalloc.start()
        try:
            tm.reduce({"out": write}, source, backend="serial")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1, "warm")
    # Paths are interned, and now and then Python rebuilds its table of those, which takes 8 MB.
    large = min(peak(1280, "large"), peak(1280, "again"))
    assert large < 1.5 * peak(128, "small") < 128 * 2**18


def test_bad_arguments(path):
    for field in ([], 3, [3]):
        with pytest.raises(TypeError, match="a field's name"):
            tm.Write(path, field)
    paths = ["a//b", "a/./b", "a/", "masks/a", "trainId/a", "a/" * 32 + "b"]
    clashes = [{"a": "a", "a/b": "b"}, {"a/b": "b", "a": "a"}, {"a": "a", "/a": "b"}]
    for field in (["a", "a"], ["index"], *clashes, *({each: "a"} for each in paths)):
        with pytest.raises(ValueError, match="name of a dataset"):
            tm.Write(path, field)
    for compression in ("lzf", 0, True):
        with pytest.raises(ValueError, match="compression must"):
            tm.Write(path, compression=compression)
    with pytest.raises(TypeError, match="cannot store 'data'"):
        tm.reduce({"out": tm.Write(path)}, np.array([0], "M8[s]"))
    with pytest.raises(IsADirectoryError):
        tm.reduce({"out": tm.Write(path.parent, overwrite=True)}, frames())
    os.mkfifo(path)
    with pytest.raises(FileExistsError, match="no ordinary file"):
        tm.reduce({"out": tm.Write(path, overwrite=True)}, frames())
    path.unlink()
    tm.plan({"out": tm.Write(path)}, frames())
    assert not os.listdir(path.parent)


def test_version_1_opens():
    source = tm.hdf5(KEPT / "out.h5")
    value = collected(source)
    np.testing.assert_array_equal(value, [[0, 1], [2, np.nan], [4, 5], [6, 7]])
    assert value["trainId"].values.tolist() == [10, 10, 10, 12]
    assert value["pulseId"].values.tolist() == [0, 4, 8, 0]


def test_a_later_version_is_refused(path):
    tm.reduce({"out": tm.Write(path)}, frames())
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 2
    with pytest.raises(tm.DataError, match="Upgrade trainmap"):
        tm.hdf5(path)
