"""Whatever steps a source has and however its files arrive, `follow` ends as `reduce` does."""

import os
import random

import h5py
import numpy as np
import pytest
from arriving import MOTOR, QUICK, Arriving, assert_same
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap.following.follower import Follower
from trainmap.planning.tuning import Tuning

REDUCERS = {"sum": tm.Sum(), "rows": tm.Collect()}


def above(level):
    return lambda rows: rows * (rows > level)


def beside(other, **options):
    def joined(source):
        both = tm.trains({"a": source, "b": other(source)}, **options)
        return both.apply(lambda i, t, data: data["a"] + (0 if data["b"] is None else data["b"]))

    return joined


STEPS = {
    "batch": lambda s: s.batch(4).apply(lambda index, train_id, data: data.sum(0)),
    "cached batch": lambda s: STEPS["batch"](s).cache(),
    "full batches": lambda s: s.batch(3, remainder=False).apply(lambda i, t, data: data.sum(0)),
    "windows": lambda s: s.windows(2, gaps="bridge"),
    "padded at the end": lambda s: s.windows(3, pad="end", fill=0).select("data"),
    "padded at the start": lambda s: s.windows(3, 2, pad="start", fill=0).select("data"),
    "every other": lambda s: s[::2],
    "all but the last": lambda s: s[:-1],
    "the last few": lambda s: s[-6:],
    "backwards": lambda s: s[::-1],
    "sample": lambda s: s.sample(0.7),
    "shuffle": lambda s: s.shuffle(),
    "repeat_each": lambda s: s.repeat_each(2),
    "twice": lambda s: tm.concat([s, s]),
    "index": lambda s: s.apply(lambda index, train_id, data: data + index),
    "index from the end": lambda s: s[::-1].apply(lambda index, t, data: data + index)[::-1],
    "noise": lambda s: s.apply(lambda index, train_id, data: data + tm.rng().integers(99)),
    "filter": lambda s: s.filter(lambda index, train_id, data: train_id % 3 != 1),
    "doubled": lambda s: s.apply_frames(lambda rows: 2 * rows),
    "a level from the run": lambda s: s.apply_frames(above(len(s))),
    "held": beside(lambda s: tm.hold(s[::3])),
    "left join": beside(lambda s: s[:-2], join="left"),
    "zip": lambda s: tm.zip({"data": s, "b": s[::-1]}).apply(lambda i, t, d: d["data"] + d["b"]),
}


def record(folder, number, ids):
    with h5py.File(folder / f"data_{number}.h5", "w") as file:
        file["ids"] = ids
        file["x"] = np.outer(ids, [1, 3]) % 41
        file["longer"] = number + np.arange(len(ids) + 1)


def follow_with(arrivals, bring, reducers, where, source):
    """All results. The next of the `arrivals` is brought whenever the follower would end."""
    pending = iter(arrivals)

    def arrive():
        for file in (files := next(pending, [])):
            bring(file)
        return files

    is_over = Follower._is_over
    options = {"every": 0, "idle": 0, "backend": "serial", "_pace": QUICK}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Follower, "_is_over", lambda self: is_over(self) and not arrive())
        return list(tm.follow(reducers, where, source=source, **options))


def follow_and_reduce(folder, source, arrivals):
    """`arrivals` are lists of (number, IDs)."""
    pattern = folder / "data_*.h5"
    results = follow_with(arrivals, lambda file: record(folder, *file), REDUCERS, pattern, source)
    files = sorted(map(str, folder.glob("data_*.h5")))
    assert len(files) == sum(map(len, arrivals))
    assert_same(results[-1], tm.reduce(REDUCERS, source(files), backend="serial"))
    return results


def in_order(*sizes):
    ids = np.split(100 + np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return [[file] for file in enumerate(ids)]


@pytest.mark.parametrize("name", STEPS)
def test_each_step(tmp_path, name):
    follow_and_reduce(tmp_path, lambda files: STEPS[name](tm.hdf5(files, "x")), in_order(6, 3, 2))


@pytest.mark.parametrize("seed", range(12))
def test_random_compositions_and_arrivals(tmp_path, seed):
    chance = random.Random(seed)
    ids = np.array(sorted(chance.sample(range(100, 128), 24)))
    files = list(enumerate(np.split(ids, sorted(chance.sample(range(1, 24), 4)))))
    options = chance.choice([{}, {"train_ids": "ids"}])

    def source(paths):
        made = tm.hdf5(paths, "x", **options)
        for name in names:
            made = STEPS[name](made)
        return made

    (tmp_path / "whole").mkdir()
    record(tmp_path / "whole", 0, ids)
    while True:  # Until the steps are ones that go together.
        names = chance.choices(list(STEPS), k=chance.randint(2, 3))
        try:
            tm.reduce(REDUCERS, source([str(tmp_path / "whole" / "data_0.h5")]), backend="serial")
            break
        except (ValueError, TypeError, AttributeError, tm.DataError):
            continue
    print(names, options)
    if chance.random() < 0.3:
        chance.shuffle(files)
    cut = chance.randint(1, 2)
    follow_and_reduce(tmp_path, source, [files[:cut], *([file] for file in files[cut:])])


@pytest.mark.filterwarnings("ignore:Falling back to raw")
@pytest.mark.parametrize("seed", range(4))
def test_random_compositions_over_a_detector_with_gaps(tmp_path, seed):
    chance = random.Random(seed)
    run = Arriving(tmp_path, gaps=True, seed=seed)
    of_trains = ["batch", "windows", "every other", "all but the last", "index", "noise", "held"]
    names = [chance.choice(of_trains), chance.choice(["doubled", "filter", "repeat_each"])]

    def source(opened):
        both = tm.trains({"det": AGIPD1M(opened), "motor": opened[MOTOR]})
        made = tm.trains({"data": both.select("det.data")}).apply_frames(lambda rows: rows)
        for name in names:
            made = STEPS[name](made)
        return made

    # Files come roughly in order, but some overtake others.
    files = [file.name for file in run.named("")]
    files.sort(key=lambda name: int(name[-4]) + 2 * chance.random())
    arrivals = [files[at : at + 3] for at in range(0, len(files), 3)]
    *_, last = follow_with(arrivals, run.bring, REDUCERS, run.folder, source)
    assert_same(last, run.reduce(REDUCERS, source))


@pytest.mark.parametrize("name", ["batch", "padded at the end"])
def test_an_incomplete_batch_or_window_waits_and_nothing_is_read_twice(tmp_path, name):
    def source(files):
        return STEPS[name](tm.hdf5(files, "x", train_ids="ids"))

    first, *_, last = follow_and_reduce(tmp_path, source, in_order(6, 3, 2))
    waiting = {"batch": [104], "padded at the end": [104, 105]}[name]
    assert first.report.waiting == {"the rest of their batch or window": waiting}
    assert last.report.replays == []


@pytest.mark.parametrize(
    "source",
    [
        lambda files: tm.hdf5(files[-1:], "x"),
        lambda files: tm.hdf5(files[::-1], "x"),
        lambda files: tm.trains({"x": tm.hdf5(files, "x"), "data": tm.hdf5(files, "longer")}),
        lambda files: tm.hdf5(files, "x", train_ids="ids").apply_frames(above(9 * len(files))),
    ],
    ids=["the newest file", "the newest first", "uneven datasets", "a level from the files"],
)
def test_sources_that_go_by_the_files(tmp_path, source):
    follow_and_reduce(tmp_path, source, in_order(3, 3, 3, 3))


def test_a_results_memory_is_used_again_only_once_no_view_of_it_is_left(tmp_path):
    frames = np.random.default_rng(0).integers(1, 99, (6, 3, 400, 400), np.uint16)

    def bring(number):
        with h5py.File(tmp_path / f"data_{number}.h5", "w") as file:
            file["x"], file["cell"] = frames[number], [2, 0, 1]

    job = {"mean": tm.MeanStd("x", by="cell"), "max": tm.Max("x", by="cell")}
    options = {"every": 0, "idle": 0, "backend": "serial", "_pace": QUICK}
    bring(0)
    results = tm.follow(
        job, tmp_path / "data_*.h5", source=lambda files: tm.hdf5(files, ["x", "cell"]), **options
    )
    rows, places = [], set()
    for files, result in enumerate(results, 1):
        expected = frames[:files, [1, 2, 0]]
        np.testing.assert_array_equal(result["max"]["max"], expected.max(axis=0))
        np.testing.assert_allclose(result["mean"]["std"], expected.std(axis=0))
        assert (result["mean"]["count"] == files).all()
        rows.append(result["mean"]["mean"].values[2, 7])
        places.add(result["max"]["count"].values.ctypes.data)
        if files == len(frames):
            break
        bring(files)
    for files, row in enumerate(rows, 1):
        np.testing.assert_allclose(row, frames[:files, 0, 7].mean(axis=0))
    assert len(rows) == len(frames) and len(places) == 2


def test_an_update_that_fails_late_leaves_large_totals_as_they_were(tmp_path):
    frames = np.random.default_rng(0).integers(1, 99, (3, 4, 256, 256), np.uint16)
    frames[2, 3] = 0  # The last share of the last update.

    def bring(number):
        with h5py.File(tmp_path / f"data_{number}.h5", "w") as file:
            file["x"], file["cell"] = frames[number], np.arange(4)

    def checked(rows):
        if not rows.all() and os.environ.get("FAILS"):
            raise OSError("a passing fault")
        return rows

    def follow():
        return tm.follow(
            {"mean": tm.MeanStd("x", by="cell")},
            tmp_path / "data_*.h5",
            source=lambda files: tm.hdf5(files, ["x", "cell"]).apply_frames(checked, field="x"),
            checkpoint=tmp_path / "job",
            checkpoint_every=1e9,
            _tuning=Tuning(strategies=("by_group",), large_state=1),
            _pace=QUICK,
            every=0,
            idle=0,
            backend="serial",  # The other shares are then surely in when the last one fails.
        )

    results = follow()
    for number in range(2):
        bring(number)
        before = next(results)
        assert before.report.shares > number + 1
    bring(2)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="passing fault"):
        patch.setenv("FAILS", "1")
        next(results)
    (tmp_path / "data_2.h5").unlink()
    *_, after = follow()
    assert after.report.resumed == 1 and after["mean"].equals(before["mean"])
    np.testing.assert_array_equal(after["mean"]["mean"], frames[:2].mean(axis=0))


def test_a_filter_that_runs_ahead_in_only_some_updates(tmp_path):
    def bring(number):
        with h5py.File(tmp_path / f"data_{number}.h5", "w") as file:
            file["x"], file["label"] = np.ones((3, 4)), [[0, 1, 1], [2, 2, 2]][number]

    bring(0)
    results = tm.follow(
        {"n": tm.Count("x", by="label")},
        tmp_path / "data_*.h5",
        source=lambda files: tm.hdf5(files, ["x", "label"]).filter(lambda i, t, data: t != 2),
        _tuning=Tuning(large_state=1),
        _pace=QUICK,
        every=0,
        idle=0,
        backend="serial",
    )
    next(results)
    bring(1)
    assert next(results)["n"]["count"].values[:, 0].tolist() == [1, 1, 3]
    results.close()


def test_a_logbook_that_is_corrected_during_the_run(tmp_path):
    log, pattern = tmp_path / "log.csv", tmp_path / "data_*.h5"
    reducers = {"sum": tm.Sum("x", by="log")}

    def bring(file):
        record(tmp_path, *file)
        log.write_text(f"train,sample\n100,{['water', 'ice'][file[0]]}\n103,gold\n")

    def source(files):
        return tm.trains({"x": tm.hdf5(files, "x", train_ids="ids"), "log": tm.hold(tm.table(log))})

    first, *_, last = follow_with(in_order(3, 3), bring, reducers, pattern, source)
    assert first["sum"]["log"].values.tolist() == ["water"]
    assert_same(last, tm.reduce(reducers, source(str(pattern)), backend="serial"))
