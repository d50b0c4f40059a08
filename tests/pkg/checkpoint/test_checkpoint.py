"""Checkpoints: after any ending, the same call gives the bits of an unbroken run."""

import concurrent.futures
import errno
import multiprocessing
import os
import random
import shutil
import signal
import time

import h5py
import numpy as np
import pytest
import xarray  # noqa: F401  Once, and not in each forked child.
from disk_faults import full_disk, in_child, killed_at_each_step, public_folder, read_only
from leaks import nothing_left, wait_until
from leaks import run as run_program
from tuned import Tuned

import trainmap as tm
from trainmap.functors.files.npz import Npz, write_npz

FRAMES = np.random.default_rng(5).normal(100, 10, (160, 4, 8))
CELLS = np.tile(np.arange(4), 40)


def source(frames=FRAMES):
    ids = np.arange(40) + 1000
    fields = {"data": frames, "cell": CELLS}
    return tm.trains({k: tm.trains(v, rows_per_train=4, train_ids=ids) for k, v in fields.items()})


def reducers():
    return {"all": tm.MeanStd(), "cell": tm.MeanStd(by="cell"), "rows": tm.Collect()}


def stepped(hook):
    """A source with a step that calls `hook`, which the checkpoint cannot see into."""
    hook = Unseen(hook)

    def step(index, train_id, data):
        hook.function(index)
        return {"data": tm.Rows(data["data"] + tm.rng().random())}

    return source().apply(step)


class Unseen:
    def __init__(self, function):
        self.function = function

    def __fingerprint__(self):
        return {}


def nothing(index):
    pass


def assert_same(one, other):
    assert list(one) == list(other)
    for name in one:
        assert one[name].equals(other[name])
        for key, variable in one[name].items():
            assert variable.values.tobytes() == other[name][key].values.tobytes()
    for fact in ("processed", "skipped", "dropped", "unlabelled"):
        assert getattr(one.report, fact) == getattr(other.report, fact)


def stop_at(part, reducers, source, path, **options):
    for result in tm.watch(reducers, source, every=0, checkpoint=path, **options):
        if result.coverage >= part:
            assert result.coverage < 1
            return result.coverage


def header(path):
    with Npz(path, kind="checkpoint", version=3) as file:
        return file.meta["header"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.ckpt"


# Small data is treated as large: shares own groups, and records go to segments.
LARGE = {"strategies": ("by_group", "by_region"), "large_state": 256, "head_bytes": 100_000}


@pytest.fixture
def large():
    tuned = Tuned(**LARGE)
    assert tuned.strategies(reducers(), source())["cell"] == "by_group"
    return tuned


@pytest.mark.parametrize(
    ("backend", "part"), [("processes", 0.2), ("threads", 0.5), ("serial", 0.7)]
)
def test_a_resumed_call_gives_the_same_bits(path, large, backend, part):
    whole = large.reduce(reducers(), source(), workers=1)
    np.testing.assert_allclose(whole["cell"]["std"], FRAMES.reshape(40, 4, 4, 8).std(0))
    coverage = stop_at(part, reducers(), source(), path, workers=2, **large.options)
    with nothing_left():
        result = large.reduce(reducers(), source(), checkpoint=path, workers=3, backend=backend)
    assert_same(result, whole)
    assert result.report.resumed == coverage and whole.report.resumed == 0
    assert {file.name for file in path.parent.iterdir()} <= {"job.ckpt", "job.ckpt.pieces"}


def test_computed_labels_masks_text_and_dropped_trains(path):
    def step(index, train_id, data):
        if index % 7 == 3:
            return None
        value = np.ma.masked_greater(np.arange(3) + index % 5, 4)
        return {
            "value": value,
            "kind": "abc"[index % 3],
            "x": np.nan if index == 5 else index % 4.0,
        }

    def job():
        by_kind, by_x = tm.Sum("value", by="kind"), tm.MeanStd("value", by="x")
        return {"kind": by_kind, "x": by_x, "rows": tm.Collect("value"), "text": tm.Collect("kind")}

    steps = tm.trains(np.arange(30)).apply(step)
    stop_at(0.5, job(), steps, path)
    result, whole = tm.reduce(job(), steps, checkpoint=path), tm.reduce(job(), steps)
    assert all(result[name].equals(whole[name]) for name in whole)
    assert result.report.dropped == [3, 10, 17, 24] and result.report.unlabelled == {"x": 1}


def test_every_reducer_resumes(path):
    large = Tuned(**LARGE, large_kept=256)
    job = {
        "median": tm.Median(by="cell"),
        "quantile": tm.Quantile("data", [0.1, 0.9]),
        "max": tm.Max(),
        "count": tm.Count(by="cell"),
        "histogram": tm.Histogram("data", np.linspace(60, 140, 9)),
        "top": tm.TopK("data", 3, key="cell"),
        "covariance": tm.Covariance("data", "cell"),
    }
    whole = large.reduce(job, source(), backend="serial")
    for part in (0.1, 0.5, 0.8):
        stop_at(part, job, source(), path, backend="serial", **large.options)
    assert_same(large.reduce(job, source(), checkpoint=path, backend="serial"), whole)


PROGRAM = """
    import sys, trainmap as tm
    from extra_data import RunDirectory
    from extra_data.components import AGIPD1M
    source = tm.trains(AGIPD1M(RunDirectory(sys.argv[1]))).apply_frames(lambda x: x * 2)
    job = {"cell": tm.Collect("cellId"), "rows": tm.Collect()}
    for result in tm.watch(job, source, every=0, checkpoint=sys.argv[2]):
        break
    print(result.report.resumed, result.coverage)
    for result in tm.watch(job, source, every=0, checkpoint=sys.argv[2]):
        break
    print(result.report.resumed, result.coverage)
"""


def test_a_run_is_recognised_by_the_same_program_and_by_a_new_one(tmp_path, path, monkeypatch):
    options = {"trains": 16, "frames": 3, "modules": [0, 1], "module_shape": (8, 8), "rate": 0.5}
    tm.testing.write_run(tmp_path / "run", "agipd", "corrected", **options)
    parts = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        parts += map(float, run_program(PROGRAM, tmp_path / "run", path)[0].split())
    assert parts[0] == 0 and parts[2::2] == parts[1:-1:2] and parts[-2] > parts[1] > 0


def test_a_finished_checkpoint_reads_nothing(path):
    def refuse(index):
        assert index in (0, 20, 39)  # These trains show the step's fields.

    first = tm.reduce(reducers(), stepped(nothing), checkpoint=path)
    before = path.read_bytes()
    again = tm.reduce(reducers(), stepped(refuse), checkpoint=path)
    assert_same(again, first)
    assert (again.report.resumed, again.report.bytes_read) == (1, 0)
    assert path.read_bytes() == before


def test_an_empty_source(path):
    for _ in range(2):
        result = tm.reduce({"n": tm.Sum()}, np.zeros((0, 2)), checkpoint=path)
        assert result["n"]["count"].values.tolist() == [0, 0]


def test_another_memory_keeps_the_regions(path):
    large = Tuned(**LARGE, large_kept=256)
    frames = np.random.default_rng(1).random((160, 16, 64))
    job = {"cell": tm.Median(by="cell")}
    small = large.plan(job, source(frames), workers=1, memory="1 GB").peak_memory
    plans = [large.plan(job, source(frames), workers=2, memory=size) for size in (small, "1 GB")]
    shares = [len(plan.shares) for plan in plans]
    assert shares[0] != shares[1]
    stop_at(0.5, job, source(frames), path, workers=2, memory=small, **large.options)
    result = large.reduce(job, source(frames), checkpoint=path, memory="1 GB")
    assert result.report.shares == shares[0] and result.report.resumed >= 0.5
    expected = np.median(frames.reshape(40, 4, 16, 64), 0)
    np.testing.assert_allclose(result["cell"]["median"], expected, rtol=1e-15)


def test_finished_pieces_and_kept_rows_are_written_once(path):
    large = Tuned(**LARGE | {"head_bytes": 1}, segment_bytes=20_000)
    seen = {}
    for _ in large.watch(reducers(), source(), every=0, checkpoint=path, checkpoint_every=0):
        for file in path.with_name("job.ckpt.pieces").iterdir():
            assert seen.setdefault(file, file.stat().st_ino) == file.stat().st_ino
    assert len(seen) > 4 and all(file.exists() for file in seen)
    arrays = [array for file in seen for array in np.load(file).values() if hasattr(array, "ndim")]
    assert sum(array.nbytes for array in arrays) < 1.3 * FRAMES.nbytes
    assert_same(
        large.reduce(reducers(), source(), checkpoint=path), large.reduce(reducers(), source())
    )


def test_the_default_interval_spares_what_is_quick_to_do_again(path):
    for _ in tm.watch(reducers(), source(), every=0, checkpoint=path):
        assert not path.exists() or header(path)["done"] == header(path)["shares"]
    path.unlink()
    slow_disk = Tuned(commit_seconds=0, large_commit=0, commit_speed=1)
    slow_disk.reduce(reducers(), source(), checkpoint=path)
    assert not path.exists()
    slow_disk.reduce(reducers(), source(), checkpoint=path, checkpoint_every=3600)
    assert header(path)["done"] == header(path)["shares"]


def test_sigkill_at_each_step_of_a_commit(tmp_path, path, large):
    job, trains = {"cell": tm.MeanStd(by="cell")}, source()
    whole, resumed = large.reduce(job, trains), set()

    def run():
        large.reduce(job, trains, checkpoint=path, checkpoint_every=0, backend="serial")

    for _ in killed_at_each_step(run):
        result = large.reduce(job, trains, checkpoint=path, backend="serial")
        assert_same(result, whole)
        resumed.add(result.report.resumed)
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()
    assert resumed == {0, 0.25, 0.5, 0.75, 1}


def started(action):
    """A forked process that leads a process group of its own."""

    def run():
        os.setsid()
        action()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    return child


def test_sigkill_at_random_moments(path, large):
    whole, chance, done = large.reduce(reducers(), stepped(nothing)), random.Random(3), [0]

    def run():
        slow = stepped(lambda index: time.sleep(0.01))
        workers = chance.randint(1, 3)
        large.reduce(reducers(), slow, checkpoint=path, checkpoint_every=0, workers=workers)

    def progressed():
        return not child.is_alive() or (path.exists() and header(path)["done"] > done[-1])

    for _ in range(6):
        child = started(run)
        wait_until(progressed)
        time.sleep(chance.random() * 0.02)
        child.kill()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        done.append(header(path)["done"])
    assert 0 < done[1] < whole.report.shares and done == sorted(done)
    assert_same(large.reduce(reducers(), stepped(nothing), checkpoint=path), whole)


def stalled(path, ready, **options):
    """A call that hangs at train 24, and would not commit by itself."""

    def hook(index):
        if index == 24:
            time.sleep(60)

    options = {"workers": 1, "checkpoint": path, "checkpoint_every": 3600} | options
    for result in tm.watch(reducers(), stepped(hook), every=0, **options):
        if result.report.processed == 24:
            ready.touch()


@pytest.mark.parametrize(
    ("kill", "options"),
    [
        (os.kill, {}),
        (os.kill, {"backend": "serial"}),
        (os.killpg, {}),
        (os.killpg, {"on_error": "skip", "retries": 0}),
    ],
)
def test_sigterm_commits_and_then_ends_the_process(tmp_path, path, kill, options):
    child = started(lambda: stalled(path, tmp_path / "ready", **options))
    wait_until((tmp_path / "ready").exists)
    assert not path.exists()
    kill(child.pid, signal.SIGTERM)
    child.join(30)
    assert child.exitcode == -signal.SIGTERM
    result = tm.reduce(reducers(), stepped(nothing), checkpoint=path)
    assert result.report.resumed == pytest.approx(0.6)
    assert_same(result, tm.reduce(reducers(), stepped(nothing)))


class Signalling(tm.Reducer):
    """Sends a signal from the middle of its third merge."""

    def __init__(self, number):
        super().__init__()
        self.signal = Unseen([number, 0, 0])

    def state(self, field):
        return {"one": tm.Slot(), "other": tm.Slot()}

    def update(self, state, batch):
        for array in state.values():
            array += batch.values.sum()

    def merge(self, state, other):
        state["one"] += other["one"]
        if other["one"].any() and self.signal.function and (number := self.signal.function.pop()):
            signal.raise_signal(number)
        state["other"] += other["other"]


@pytest.mark.parametrize(("number", "shares"), [(signal.SIGTERM, 3), (signal.SIGINT, 2)])
def test_a_half_merged_state_is_never_saved(path, number, shares):
    def run():
        signal.signal(signal.SIGINT, lambda *_: 1 / 0)
        every = 0 if number == signal.SIGINT else 3600
        tm.reduce(
            {"x": Signalling(number)}, np.arange(800), checkpoint=path, checkpoint_every=every
        )

    code, error = in_child(run)
    assert code == -signal.SIGTERM or isinstance(error, ZeroDivisionError)
    assert header(path)["done"] == shares
    result = tm.reduce({"x": Signalling(0)}, np.arange(800), checkpoint=path)["x"]
    assert result["one"] == result["other"] == np.arange(800).sum()


def test_the_programs_own_handler_is_called_and_put_back(path):
    def run():
        seen = []

        def handler(number, frame):
            seen.append(header(path)["done"])

        signal.signal(signal.SIGTERM, handler)
        for result in tm.watch({"x": tm.Sum()}, np.arange(800), every=0, checkpoint=path):
            if result.coverage == 0.25:
                signal.raise_signal(signal.SIGTERM)
        return seen, signal.getsignal(signal.SIGTERM) is handler, int(result["x"]["sum"])

    assert in_child(run) == (0, ([2], True, 799 * 400))


def test_another_thread_needs_no_handler(path):
    before = signal.getsignal(signal.SIGTERM)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        result = pool.submit(tm.reduce, {"x": tm.Sum()}, np.arange(9), checkpoint=path).result()
    assert result["x"]["sum"] == 36 and path.exists()
    assert signal.getsignal(signal.SIGTERM) == before


def fail_at_30(index):
    if index == 30:
        raise OSError("unreadable")


@pytest.mark.filterwarnings("ignore:1 train was skipped")
def test_after_an_error_the_call_can_go_on_with_skipping(path):
    with pytest.raises(OSError, match="unreadable"):
        tm.reduce(reducers(), stepped(fail_at_30), checkpoint=path, workers=1)
    result = tm.reduce(reducers(), stepped(fail_at_30), checkpoint=path, on_error="skip")
    assert result.report.resumed == pytest.approx(0.75)
    assert_same(result, tm.reduce(reducers(), stepped(fail_at_30), on_error="skip"))
    again = tm.reduce(reducers(), stepped(fail_at_30), checkpoint=path, on_error="skip")
    assert list(again.report.skipped) == [1030]
    with pytest.raises(tm.CheckpointError, match="skipped trains"):
        tm.reduce(reducers(), stepped(fail_at_30), checkpoint=path)


@pytest.mark.filterwarnings("ignore:1 train was skipped")
def test_totals_with_part_of_a_skipped_train_are_never_saved(tmp_path, large):
    def picky(frames):
        if (frames == FRAMES[82]).all(axis=(1, 2)).any():  # Cell 2 of train 20.
            raise ValueError("a bad frame")
        return frames

    job, trains = {"cell": tm.MeanStd(by="cell")}, source().apply_frames(picky)
    copies, options = [], {"on_error": "skip", "backend": "serial", "checkpoint_every": 0}
    path = tmp_path / "live" / "job.ckpt"

    def copy(done, total):
        copies.append(shutil.copytree(path.parent, tmp_path / f"copy{len(copies)}") / path.name)

    whole = large.reduce(job, trains, checkpoint=path, progress=copy, **options)
    expected = np.delete(FRAMES.reshape(40, 4, 4, 8), 20, 0).mean(0)
    np.testing.assert_allclose(whole["cell"]["mean"], expected)
    assert len(copies) >= 8
    for each in copies:
        assert_same(large.reduce(job, trains, checkpoint=each, **options), whole)


def test_a_mismatch_says_what_changed(tmp_path, path):
    file = tmp_path / "frames.h5"
    with h5py.File(file, "w") as out:
        out["data"] = FRAMES

    def run(gain=2, pick=slice(None), ddof=0, square=False, flip=False, **options):
        step = (lambda x: x * x * gain) if square else (lambda x: x * gain)
        job = [("noise", tm.MeanStd(ddof=ddof)), ("total", tm.Sum())]
        trains = tm.hdf5(file, "data")[pick].apply_frames(step)
        return tm.reduce(dict(job[::-1] if flip else job), trains, checkpoint=path, **options)

    run()
    before = path.read_bytes()
    changes = {
        "gain.* from 2 to 3": {"gain": 3},
        "code of function": {"square": True},
        "MeanStd.ddof is new": {"ddof": 1},
        "selection.positions changed": {"pick": slice(1, None)},
        "seed changed": {"seed": 1},
        "version changed from None to 'b'": {"version": "b"},
        "order of (the )?reducers": {"flip": True},
    }
    for words, change in changes.items():
        with pytest.raises(tm.CheckpointError, match=words):
            run(**change)
    assert run(workers=1, backend="threads", checkpoint_every=5).report.resumed == 1
    os.utime(file, ns=(0, 0))
    with pytest.raises(tm.CheckpointError, match=r"frames\.h5 changed"):
        run()
    assert path.read_bytes() == before


def test_a_damaged_or_foreign_file_is_refused_and_kept(tmp_path, path):
    stop_at(0.5, reducers(), source(), path)
    good = path.read_bytes()
    flipped = bytearray(good)
    flipped[good.index(FRAMES[0].tobytes())] ^= 1
    np.savez(tmp_path / "mine.npz", x=np.arange(3))
    write_npz(tmp_path / "newer", {}, {"header": {}}, kind="checkpoint", version=4)
    write_npz(tmp_path / "hollow", {}, {"header": {}}, kind="checkpoint")
    others = [(tmp_path / name).read_bytes() for name in ("mine.npz", "newer", "hollow")]
    for contents in [b"", b"my notes", good[:100], good[:-1], bytes(flipped), *others]:
        path.write_bytes(contents)
        with pytest.raises(tm.CheckpointError, match=r"job\.ckpt"):
            tm.reduce(reducers(), source(), checkpoint=path)
        assert path.read_bytes() == contents


def test_a_lost_or_short_segment_is_named(path, large):
    large.reduce(reducers(), source(), checkpoint=path)
    segment = min(path.with_name("job.ckpt.pieces").iterdir())
    os.truncate(segment, 200)
    with pytest.raises(tm.CheckpointError, match=f"{segment.name} is damaged"):
        large.reduce(reducers(), source(), checkpoint=path)
    segment.unlink()
    with pytest.raises(tm.CheckpointError, match=f"{segment.name} is missing"):
        large.reduce(reducers(), source(), checkpoint=path)


def test_a_full_disk_leaves_the_last_commit(path):
    def run():
        with full_disk(path.stat().st_size + 100):
            tm.reduce(reducers(), source(), checkpoint=path, checkpoint_every=0)

    coverage = stop_at(0.3, reducers(), source(), path)
    _, error = in_child(run)
    assert error.errno == errno.EFBIG and "job.ckpt" in str(error)
    assert os.listdir(path.parent) == ["job.ckpt"]
    result = tm.reduce(reducers(), source(), checkpoint=path)
    assert result.report.resumed == coverage
    assert_same(result, tm.reduce(reducers(), source()))


def test_a_read_only_folder_fails_before_any_work_unless_all_is_done():
    with public_folder() as folder:
        tm.reduce(reducers(), source(), checkpoint=folder / "finished")
        stop_at(0.5, reducers(), source(), folder / "half")

        def run(name, trains):
            with read_only(folder):
                return tm.reduce(reducers(), trains, checkpoint=folder / name).report.resumed

        for attempt in (
            lambda: run("new", stepped(lambda _: 1 / 0)),
            lambda: run("half", source()),
        ):
            error = in_child(attempt)[1]
            assert isinstance(error, PermissionError) and "read-only" in str(error)
        assert in_child(lambda: run("finished", source())) == (0, 1)


def test_a_second_call_is_kept_out(path):
    def second():
        tm.reduce(reducers(), source(), checkpoint=path)

    for result in tm.watch(reducers(), source(), every=0, checkpoint=path, checkpoint_every=0):
        if 0.4 < result.coverage < 0.7:
            with pytest.raises(tm.CheckpointError, match="Another call"):
                second()
            refused = in_child(second)[1]
    assert isinstance(refused, tm.CheckpointError)
    assert_same(tm.reduce(reducers(), source(), checkpoint=path), result)


def test_bad_arguments(tmp_path, path):
    for every in (-1, np.nan, "5"):
        with pytest.raises(ValueError, match="checkpoint_every"):
            tm.reduce(reducers(), source(), checkpoint=path, checkpoint_every=every)
    with pytest.raises(ValueError, match="needs checkpoint="):
        tm.reduce(reducers(), source(), checkpoint_every=1)
    with pytest.raises(IsADirectoryError, match="a folder has that name"):
        tm.reduce(reducers(), source(), checkpoint=tmp_path)
    with pytest.raises(TypeError, match="without pickle"):
        tm.reduce({"x": tm.Collect()}, [object(), object()], checkpoint=path)
    tm.plan(reducers(), source(), checkpoint=path)
    assert not os.listdir(tmp_path)
