"""Programs give the same bits with blocks of any size, keep users' arrays safe, and name faults."""

import contextlib
import os
import sys

import extra_data
import fork_server
import h5py
import numpy as np
import pytest
from extra_data.components import AGIPD1M, JUNGFRAU
from tuned import Tuned

import trainmap as tm
from trainmap import kernels
from trainmap.functors.columns.program import Program

SHAPE = (66, 70)  # Large enough for direct reads, and no multiple of a tile or of a vector.
SMALL, LARGE = Tuned(block_bytes=96 << 10, ranges=2), Tuned(block_bytes=1 << 20, ranges=2)


@contextlib.contextmanager
def before_each_block(action):
    def profile(frame, event, argument):
        if event == "call" and frame.f_code is Program.run.__code__:
            action()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def in_any_blocks(job, source):
    small = SMALL.reduce(job, source, backend="serial")
    large = LARGE.reduce(job, source, workers=2)
    assert all(small[name].identical(large[name]) for name in job)
    assert small.report.counted == large.report.counted
    return small


def stack(folder, frames, **options):
    with h5py.File(folder / "stack.h5", "w") as file:
        file.create_dataset("data", data=frames, **options)
    return tm.hdf5(folder / "stack.h5", "data")


def random_frames(dtype, count=37):
    frames = np.random.default_rng(0).uniform(0, 60000, (count, *SHAPE)).astype(dtype)
    if frames.dtype.kind == "f":
        frames[::3, ::7, ::5] = np.nan
    return frames


@pytest.mark.parametrize("chunks", [None, (1, *SHAPE), (5, 33, 70)])
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_sums_and_moments(tmp_path, dtype, chunks):
    frames, group = random_frames(dtype), np.arange(37) // 6 % 3
    source = tm.trains({"data": stack(tmp_path, frames, chunks=chunks), "group": group})
    job = {"sum": tm.Sum(), "noise": tm.MeanStd(by="group")}
    result = in_any_blocks(job, source)
    np.testing.assert_allclose(result["sum"]["sum"], np.nansum(frames, 0, float), rtol=1e-12)
    np.testing.assert_array_equal(result["sum"]["count"], (frames == frames).sum(0))
    std = [np.nanstd(frames[group == each].astype(float), 0) for each in range(3)]
    np.testing.assert_allclose(result["noise"]["std"], std, rtol=1e-9)


def test_weights_and_rows_out_of_order(tmp_path):
    frames, weights = random_frames("f4"), np.linspace(0, 2, 37)
    source = tm.trains({"data": stack(tmp_path, frames), "w": weights})[::-2]
    job = {"sum": tm.Sum(weights="w"), "mean": tm.MeanStd(weights="w")}
    expected = np.nansum((frames * weights[:, None, None])[::-2], 0)
    np.testing.assert_allclose(in_any_blocks(job, source)["sum"]["sum"], expected, rtol=1e-12)


class Twice(tm.Sum):
    def update(self, state, batch):
        super().update(state, batch)
        super().update(state, batch)


class NeverLit(kernels.LitPixels):
    def __call__(self, data, mask=None):
        return super().__call__(data * 0, mask)


def test_a_subclass_keeps_its_own_way(tmp_path):
    frames = random_frames("u2")
    source = stack(tmp_path, frames)
    result = in_any_blocks({"s": Twice()}, source)
    np.testing.assert_array_equal(result["s"]["sum"], 2 * frames.sum(0))
    source = source.apply_frames(NeverLit(1))
    assert not in_any_blocks({"lit": tm.Collect("lit")}, source)["lit"]["value"].any()


@pytest.mark.parametrize("options", [{"dtype": ">u2"}, {"compression": "gzip"}, {"dtype": "i8"}])
def test_what_needs_converting(tmp_path, options):
    frames = random_frames("u2")
    result = in_any_blocks({"s": tm.Sum()}, stack(tmp_path, frames, **options))
    np.testing.assert_array_equal(result["s"]["sum"], frames.sum(0))


@pytest.fixture(scope="module", params=["agipd", "agipd with gaps", "jungfrau"])
def raw(request, tmp_path_factory):
    detector = request.param.split()[0]
    options = {"trains": 13, "frames": 16, "modules": 2, "module_shape": SHAPE, "rate": 0.3}
    options["gaps"] = "gaps" in request.param
    truth = tm.testing.write_run(tmp_path_factory.mktemp("run"), detector, "raw", **options)
    run = extra_data.RunDirectory(truth.folder, parallelize=False)
    return tm.trains((AGIPD1M if detector == "agipd" else JUNGFRAU)(run, raw=True)), truth


@pytest.mark.parametrize("case", ["plain", "masked", "two stages", "region"])
def test_correction_lit_pixels_and_an_image(raw, case):
    source, truth = raw
    offset, mask = truth.offset, None
    thresholds = truth.thresholds if "AGIPD" in truth.sources[0] else None
    gain = truth.gain
    lacks_a_stage = case == "two stages" and thresholds is None
    if lacks_a_stage:
        offset, gain = offset[:2], gain[:2]
    if case == "masked":
        mask = np.indices(SHAPE).sum(0) % 9 == 0
    constants = kernels.Constants(offset, gain=gain, thresholds=thresholds, cells=truth.cell_ids)
    source = source.apply_frames(kernels.Correct(constants, mask=mask))
    if case == "region":
        source = source.roi(np.s_[1:, :])
    source = source.apply_frames(kernels.LitPixels(0.7, scaled=case == "masked"))
    result = in_any_blocks({"lit": tm.Collect("lit"), "image": tm.Sum()}, source)
    assert bool(result.report.counted) == lacks_a_stage
    assert result["lit"]["value"].min() > 0


def test_whole_frames_are_corrected_as_their_modules_are_read(tmp_path):
    options = {"trains": 5, "frames": 3, "modules": 3, "module_shape": SHAPE}
    truth = tm.testing.write_run(tmp_path, "agipd", "raw", **options)
    words = AGIPD1M(extra_data.RunDirectory(tmp_path, parallelize=False), raw=True)["image.data"]
    offset, stored = truth.offset[:1], words.ndarray().swapaxes(0, 1)
    expected = stored[:, :, 0] - np.tile(offset[0], (5, 1, 1, 1)).astype("f4")
    correct = kernels.Correct(kernels.Constants(offset, cells=truth.cell_ids), stage=0)
    corrected = tm.trains(words).apply_frames(correct)
    np.testing.assert_array_equal(
        in_any_blocks({"x": tm.Collect()}, corrected)["x"]["value"], expected
    )

    # A second reader of the words needs them whole.
    job = {"x": tm.Collect("photons"), "raw": tm.Collect("raw")}
    raw = tm.trains(words)
    result = in_any_blocks(job, tm.trains({"raw": raw, "photons": raw.apply_frames(correct)}))
    np.testing.assert_array_equal(result["x"]["value"], expected)
    np.testing.assert_array_equal(result["raw"]["value"], stored)


LOADS_IN_WORKERS = """
import os, sys, extra_data, numpy as np, trainmap as tm
from extra_data.components import AGIPD1M
from trainmap import kernels
from trainmap.planning.tuning import Tuning

truth = tm.testing.write_run("run", "agipd", "raw", frames=16, modules=2, module_shape=(66, 70))
constants = kernels.Constants(truth.offset, gain=truth.gain, thresholds=truth.thresholds)
source = tm.trains(AGIPD1M(extra_data.RunDirectory("run"), raw=True))
source = source.apply_frames(kernels.Correct(constants)).apply_frames(kernels.LitPixels(3))
caller = os.getpid()

def note(frame, event, argument):
    if os.getpid() != caller and frame.f_code.co_name in ("load_overload", "_emit"):
        print(frame.f_code.co_name, flush=True)

sys.setprofile(note)
tuning = Tuning(block_bytes=256 << 10)
tm.reduce({"lit": tm.Collect("lit"), "image": tm.Sum()}, source, workers=2, _tuning=tuning)
"""


def test_workers_inherit_all_compiled_code(tmp_path):
    """Loading a loop in each worker of each call would cost more than a short job."""
    called = fork_server.output_of(LOADS_IN_WORKERS, tmp_path)
    assert "_emit" in called
    assert "load_overload" not in called


@pytest.mark.parametrize("change", ["cut short", "written to"])
def test_a_file_that_changes_under_a_program_is_named(tmp_path, change):
    source, path = stack(tmp_path, random_frames("u2")), tmp_path / "stack.h5"

    def spoil():
        if change == "cut short":
            os.truncate(path, 100_000)
            return
        with path.open("r+b") as file:
            file.seek(100_000)
            file.write(b"other bytes")
        os.utime(path, ns=(1, 1))

    with (
        before_each_block(spoil),
        pytest.raises(tm.DataError, match=f"stack.h5 (was {change}|is trunc)"),
    ):
        SMALL.reduce({"s": tm.Sum()}, source, backend="serial")


def test_a_new_mode_is_no_change(tmp_path):
    frames = random_frames("u2")
    source = stack(tmp_path, frames)
    with before_each_block(lambda: (tmp_path / "stack.h5").chmod(0o400)):
        result = SMALL.reduce({"s": tm.Sum()}, source, backend="serial")
    np.testing.assert_array_equal(result["s"]["sum"], frames.sum(0))
    assert result.report.times["reading"] > 0


@pytest.mark.parametrize("detector", ["agipd", "jungfrau"])
def test_a_train_that_a_suspect_one_claims_is_not_read(tmp_path, detector):
    truth = tm.testing.write_run(tmp_path, detector, "raw", frames=16, module_shape=SHAPE)
    run = extra_data.RunDirectory(tmp_path, parallelize=False)
    (path,) = (file.filename for file in run[truth.sources[0]].files)
    for file in run.files:
        file.close()
    with h5py.File(path, "r+") as file:
        file["INDEX/trainId"][5], file["INDEX/flag"][5] = truth.train_ids[8], 0
    run = extra_data.RunDirectory(tmp_path, parallelize=False)
    source = tm.trains((AGIPD1M if detector == "agipd" else JUNGFRAU)(run, raw=True)[truth.key])
    with pytest.raises(tm.DataError, match=f"train {truth.train_ids[8]} twice"):
        SMALL.reduce({"s": tm.Sum()}, source, backend="serial")


class Hoards(tm.Count):
    pixelwise = False
    kept = []  # noqa: RUF012

    def update(self, state, batch):
        self.kept.append(batch.values)


def test_rows_that_a_user_keeps_are_not_overwritten(tmp_path):
    frames = random_frames("f4")
    Tuned(block_bytes=96 << 10, ranges=1).reduce(
        {"n": Hoards()}, stack(tmp_path, frames), backend="serial"
    )
    assert len(Hoards.kept) > 3
    np.testing.assert_array_equal(np.concatenate(Hoards.kept), frames)


def zeroed(rows):
    rows[...] = 0
    return {"zero": rows}


@pytest.mark.parametrize("step", [zeroed, kernels.Photons(1e9)], ids=["function", "built-in"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_step_in_place_leaves_other_readers_their_rows(tmp_path, step, order):
    frames = random_frames("f4")
    source = stack(tmp_path, frames)
    both = tm.trains({"changed": source.apply_frames(step), "stored": source})
    job = [("changed", tm.Sum("changed.zero" if step is zeroed else "changed"))]
    job.append(("stored", tm.Sum("stored.data" if "stored.data" in both.fields else "stored")))
    result = in_any_blocks(dict(job[::order]), both)
    assert not result["changed"]["sum"].any()
    np.testing.assert_allclose(result["stored"]["sum"], np.nansum(frames, 0, float), rtol=1e-12)


class Doubled(tm.Step):
    def __init__(self):
        self.largest = 0

    def __call__(self, data):
        self.largest = max(self.largest, len(data))
        return data * 2


def test_a_large_train_passes_through_the_steps_in_blocks():
    frames = np.random.default_rng(0).random((40, 512, 128), np.float32)
    step = Doubled()
    source = tm.trains(frames, rows_per_train=20).apply_frames(step)
    source = source.apply_frames(kernels.LitPixels(1.0))
    for index, _, train in source:
        np.testing.assert_array_equal(train["data"], 2 * frames[20 * index :][:20])
        np.testing.assert_array_equal(train["lit"], (train["data"] > 1).sum((1, 2)))
    assert step.largest == 8


def test_a_filter_before_large_trains_runs_once_and_leaves_small_blocks():
    frames, tested = random_frames("f4", 60), []
    step = Doubled()
    source = tm.trains(frames, rows_per_train=20)
    source = source.filter(lambda index, *train: tested.append(index) or index != 1)
    result = SMALL.reduce({"s": tm.Sum()}, source.apply_frames(step), backend="serial")
    expected = 2 * np.nansum(np.r_[frames[:20], frames[40:]], 0, float)
    np.testing.assert_allclose(result["s"]["sum"], expected, rtol=1e-12)
    assert (tested, result.report.dropped) == ([0, 1, 2], [1])
    assert step.largest < 20
