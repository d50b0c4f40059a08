"""Whatever is composed, memory= bounds the peak, and changes neither a bit nor a count."""

import contextlib
import gc
import threading
import time
import tracemalloc

import h5py
import numpy as np
import pytest
from tuned import OWNING, Tuned

import trainmap as tm
from trainmap import kernels

TRAINS, FRAMES, SHAPE = 24, 8, (128, 128)
FRAME_BYTES = 4 * 128 * 128
PIXELS = TRAINS * FRAMES * 128 * 128
TUNED = Tuned(block_bytes=2 * FRAME_BYTES, large_state=1 << 20, large_kept=1 << 20)


class Counts(tm.Step):
    def __init__(self, acts_on, name=None):
        self.acts_on, self.name = acts_on, name or acts_on

    def __call__(self, data):
        self.tally(self.name, data.size)
        return data + 1


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "frames.h5"
    frames = np.random.default_rng(0).normal(size=(TRAINS * FRAMES, *SHAPE)).astype(np.float32)
    frames[:, 8:] = 0.5  # A cache inflates this quickly.
    with h5py.File(path, "w") as file:
        file["data"], file["cell"] = frames, np.arange(len(frames)) % FRAMES
    return tm.hdf5(path, ["data", "cell"], rows_per_train=FRAMES)


def counting(source, *steps):
    for step in steps:
        source = source.apply_frames(step, field="data")
    return source


@pytest.mark.parametrize("after", ["nothing", "where", "filter", "concat"])
def test_regions_count_each_pixel_once(stored, after):
    source, where = counting(stored, Counts("pixel", "first"), Counts("frame")), None
    source = counting(source, Counts("pixel"))
    if after == "where":
        source = source.apply_frames(lambda rows: {"hit": rows[:, 0, 0] > 3}, field="data")
        where = "hit"
    if after == "filter":
        source = source.filter(lambda index, train_id, data: True)
    if after == "concat":
        source = tm.concat([source[:5], source[5:]])
    job = {"median": tm.Median("data", where=where)}
    for memory in ("1 GB", "4 MB"):
        report = TUNED.reduce(job, source, backend="serial", memory=memory).report
        assert report.shares >= 4
        assert report.counted == dict.fromkeys(("first", "frame", "pixel"), PIXELS)


@pytest.mark.parametrize(
    "roi", [np.s_[:], np.s_[5:100], np.s_[120:3:-3, 9:], np.s_[20:90, 7], np.s_[40]], ids=str
)
def test_regions_after_common_mode_take_bands_of_whole_blocks(stored, roi):
    steps = kernels.CommonMode((16, 32), None), kernels.CommonMode((2, 64), None)
    source = counting(stored[:3], Counts("pixel"), *steps).roi(roi, field="data")
    frames = np.concatenate([data["data"] for _, _, data in stored[:3]]) + 1
    for height, width in ((16, 32), (2, 64)):
        blocks = frames.reshape(len(frames), -1, height, 128 // width, width)
        blocks -= np.median(blocks, axis=(2, 4), keepdims=True)
    lines = np.atleast_1d(np.arange(128)[np.index_exp[roi][0]])
    bands = len(np.unique(lines // 16))
    tuned, job = Tuned(large_kept=1, piece_bytes=3000, block_bytes=1), {"m": tm.Median("data")}
    peak = tuned.plan(job, source, backend="serial").peak_memory
    for part in (2, 0.99, 0.7):
        try:
            result = tuned.reduce(job, source, backend="serial", memory=part * peak)
        except MemoryError:
            assert part < 0.9
            continue
        np.testing.assert_allclose(result["m"]["median"], np.median(frames, 0)[roi], atol=1e-6)
        assert result.report.counted == {"pixel": len(frames) * bands * 16 * 128}


def test_passes_count_each_pixel_once_and_add_up_those_of_other_steps(stored):
    sides = {side: counting(stored, Counts("pixel")) for side in "ab"}
    job = {
        "a": tm.Median("a.data"),
        "again": tm.Count("a.data"),
        "b": tm.Histogram("b.data", bins=3, range=(0, 1)),
    }
    both = job | {"b by cell": tm.Sum("b.data", by="b.cell")}
    for reducers in (job, both):
        report = Tuned(**OWNING).reduce(reducers, tm.trains(sides), backend="serial").report
        assert report.passes > 1 and report.counted == {"pixel": 2 * PIXELS}


def test_a_step_on_whole_frames_runs_again_only_where_no_share_would_fit(stored):
    job, source = {"m": tm.MeanStd("data", by="cell")}, counting(stored, Counts("frame"))
    tuned = Tuned(**OWNING, block_bytes=FRAME_BYTES, ranges=1)
    free = tuned.plan(job, source, workers=1, memory="1 GB")
    tight = tuned.plan(job, source, workers=1, memory=free.peak_memory)
    assert tight.bytes_to_read == free.bytes_to_read


def test_a_budget_that_leaves_little_room_shrinks_the_blocks_and_not_the_regions():
    source = tm.trains(np.broadcast_to(np.float32(1), (4000, 256, 256)))
    for reducer, most_shares in ((tm.MeanStd(), 128), (tm.Median(), 256)):
        assert len(tm.plan({"x": reducer}, source, workers=1, memory="10 MB").shares) <= most_shares


def test_a_kernel_counts_with_the_train_that_steps_have_made(stored):
    wide = stored.apply_frames(lambda rows: np.stack([rows] * 8, axis=1), field="data")
    source = wide.apply(lambda index, train_id, data: data["data"].sum())[2:9]
    _, peak, memory = under_a_small_budget({"x": tm.Sum()}, source)
    assert 2 * 8 * FRAMES * FRAME_BYTES < peak <= memory + (1 << 20)


@pytest.fixture(scope="module")
def masked(stored):
    mask = np.zeros((3 * FRAMES, *SHAPE), np.uint32)
    mask[:, 5, 7] = 1
    return tm.trains({"data": stored[:3].select("data"), "mask": in_trains(mask)})


def in_trains(rows):
    return tm.trains(rows, rows_per_train=FRAMES)


def flipped(rows):
    return rows[..., ::-1] > 0


class Flipped(tm.Step):
    def __call__(self, data):
        return flipped(data)


def many_functions(source):
    for _ in range(6):
        source = source.apply_frames(np.negative, field="data")
    return source


OWN_CODE = {
    "a kernel's image": lambda s: s.apply(lambda index, train_id, data: data["data"].sum(0)),
    "a kernel's frames": lambda s: s.apply(lambda i, t, data: tm.Rows(flipped(data["data"]))),
    "a kernel's many rows": lambda s: tm.trains(range(3)).apply(
        lambda *train: tm.Rows(np.ones((16, *SHAPE)))
    ),
    "a function": lambda s: s.apply_frames(flipped, field="data"),
    "a step": lambda s: s.apply_frames(Flipped()),
    "many functions": many_functions,
    "a filter": lambda s: s.filter(lambda *train: True),
    "a function after a filter": lambda s: many_functions(s.filter(lambda *train: True)),
}


@pytest.mark.parametrize("name", OWN_CODE)
def test_the_least_budget_holds_while_a_users_code_is_tried_and_run(masked, name):
    job, source = {"x": tm.Sum("data")}, OWN_CODE[name](masked)
    free = TUNED.reduce(job, source, backend="serial")
    tight, memory = None, 5e6 if "many rows" in name else 5e5  # A first result is unforeseen.
    while tight is None:
        tight, peak = traced(job, source, memory)
        assert peak <= memory + 300_000  # Also where the job is refused.
        memory *= 1.2
    assert tight["x"].equals(free["x"])


def test_filters_run_on_as_many_workers_as_have_room_for_a_train():
    def note_worker(index, train_id, data):
        workers.add(threading.get_ident())
        time.sleep(0.01)
        return True

    frames = np.broadcast_to(np.float32(1), (8 * FRAMES, 512, 256))
    source, workers = in_trains(frames).filter(note_worker), set()
    source = counting(source, Counts("pixel"))
    options = {"backend": "threads", "workers": 8, "memory": "26 MB"}
    assert 25e6 < TUNED.plan({"x": tm.Sum()}, source, **options).peak_memory <= 26e6
    TUNED.reduce({"x": tm.Sum()}, source, **options)
    assert len(workers) <= 2


def test_regions_are_no_smaller_than_the_workers_need():
    rows = {"data": np.broadcast_to(np.float32(1), (64, 512, 512)), "cell": np.arange(64) % 16}
    job = {"x": tm.MeanStd(by="cell")}
    free, tight = (tm.plan(job, rows, workers=1, memory=each) for each in ("9 GB", "150 MB"))
    assert len(free.shares) < len(tight.shares) <= 16 * 4  # Each has 256 kB of a frame.


STEPS = {
    "filter": lambda s, folder: s.filter(lambda index, train_id, data: index % 5 > 0),
    "concat": lambda s, folder: tm.concat([s[:7], s[7:]]),
    "function": lambda s, folder: s.apply_frames(lambda rows: rows * 2, field="data"),
    "pixels": lambda s, folder: counting(s, Counts("pixel")),
    "frames": lambda s, folder: counting(s, Counts("frame")),
    "reversed": lambda s, folder: s[::-1],
    "some frames": lambda s, folder: s.frames(np.s_[1:]),
    "roi": lambda s, folder: s.roi(np.s_[2:, 1:], field="data"),
    "join": lambda s, folder: tm.trains(
        {"data": s.select("data"), "cell": s.select("cell"), "x": s.select("cell")[3:]},
        join="inner",
    ),
    "cache": lambda s, folder: s.cache(folder / "cache"),
}
JOBS = {
    "sum": lambda folder: {"x": tm.Sum("data")},
    "cells": lambda folder: {"x": tm.MeanStd("data", by="cell")},
    "median": lambda folder: {"x": tm.Median("data"), "y": tm.Max("data")},
    "histogram": lambda folder: {
        "x": tm.Histogram("data", bins=9, range=(0, 1)),
        "y": tm.MeanStd("data", by="cell"),
    },
    "write": lambda folder: {"out": tm.Write(folder / "out.h5", "data", overwrite=True)},
}


def traced(job, source, memory):
    """The result, or None after a refusal, and the peak."""
    result = None
    gc.disable()  # Memory that waits in a cycle counts too.
    tracemalloc.start()
    try:
        with contextlib.suppress(MemoryError):
            result = TUNED.reduce(job, source, backend="serial", memory=memory)
        return result, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.enable()


def under_a_small_budget(job, source):
    """The result, its peak and its budget, which grows until it is not refused."""
    memory = 6 << 20
    while (found := traced(job, source, memory))[0] is None:
        memory += memory // 2
    return *found, memory


@pytest.mark.parametrize("seed", range(15))
def test_a_small_budget_holds_and_changes_nothing(stored, tmp_path, seed):
    names = np.random.default_rng(seed).choice(list(STEPS), 3, replace=False)
    source, job = stored, list(JOBS.values())[seed % len(JOBS)](tmp_path)
    for name in names:
        source = STEPS[name](source, tmp_path)
    free = TUNED.reduce(job, source, backend="serial", memory="1 GB")
    tight, peak, memory = under_a_small_budget(job, source)
    assert peak <= memory + (1 << 20), names  # Python's own objects are not planned.
    assert all(tight[name].equals(free[name]) for name in job.keys() - {"out"}), names
    if "cache" not in names:  # A replay runs no step.
        assert tight.report.counted == free.report.counted, names


def test_a_mean_by_cell_does_not_load_a_caches_files_again_for_each_cell(tmp_path):
    frames = np.broadcast_to(np.float32(1), (24 * 32, 256, 256))
    fields = {"data": frames, "cell": np.tile(np.arange(32), 24)}
    source = tm.trains({name: tm.trains(each, rows_per_train=32) for name, each in fields.items()})
    job = {"x": tm.MeanStd(by="cell")}
    assert len(tm.plan(job, source.cache()).shares) > 8
    assert len(tm.plan(job, source.cache(tmp_path / "cache")).shares) <= 4
