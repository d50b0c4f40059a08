"""Compiled chains give the bits of the stages, and leave every fault for the stages to name."""

import contextlib
import os
import subprocess
import sys

import extra_data
import h5py
import numpy as np
import pytest
from extra_data.components import AGIPD1M, JUNGFRAU
from tuned import Tuned

import trainmap as tm
from trainmap import kernels
from trainmap.functors.columns.fusion import Fusion

SHAPE = (66, 70)  # Large enough for direct reads, and no multiple of a tile or of a vector.
SMALL = {"block_bytes": 256 << 10, "fused_block_bytes": 96 << 10, "least_fused_bytes": 0}
FUSED, STAGED = Tuned(tile_pixels=1000, **SMALL), Tuned(tile_pixels=0, **SMALL)


@contextlib.contextmanager
def at_each_chain(action):
    """Call `action` in this thread whenever a chain is about to run."""

    def profile(frame, event, argument):
        if event == "call" and frame.f_code is Fusion.runner.__code__:
            action()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def same_as_stages(job, source, *, is_fused=True):
    chains = []
    with at_each_chain(lambda: chains.append(1)):
        staged = STAGED.reduce(job, source, backend="serial")
        assert not chains
        fused = FUSED.reduce(job, source, backend="serial")
    assert bool(chains) == is_fused
    for result in (fused, FUSED.reduce(job, source, workers=2)):
        assert all(result[name].identical(staged[name]) for name in job)
        assert result.report.counted == staged.report.counted
        assert result.report.unlabelled == staged.report.unlabelled
    return fused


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
    result = same_as_stages(job, source, is_fused=dtype == "f4" or chunks != (5, 33, 70))
    np.testing.assert_allclose(result["sum"]["sum"], np.nansum(frames, 0, float), rtol=1e-12)
    np.testing.assert_array_equal(result["sum"]["count"], (frames == frames).sum(0))
    std = [np.nanstd(frames[group == each].astype(float), 0) for each in range(3)]
    np.testing.assert_allclose(result["noise"]["std"], std, rtol=1e-9)


def test_weights_and_rows_out_of_order(tmp_path):
    frames, weights = random_frames("f4"), np.linspace(0, 2, 37)
    source = tm.trains({"data": stack(tmp_path, frames), "w": weights})[::-2]
    job = {"sum": tm.Sum(weights="w"), "mean": tm.MeanStd(weights="w")}
    expected = np.nansum((frames * weights[:, None, None])[::-2], 0)
    np.testing.assert_allclose(same_as_stages(job, source)["sum"]["sum"], expected, rtol=1e-12)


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
    result = same_as_stages({"s": Twice()}, source, is_fused=False)
    np.testing.assert_array_equal(result["s"]["sum"], 2 * frames.sum(0))
    source = source.apply_frames(NeverLit(1))
    assert not same_as_stages({"lit": tm.Collect("lit")}, source, is_fused=False)["lit"][
        "value"
    ].any()


@pytest.mark.parametrize("options", [{"dtype": ">u2"}, {"compression": "gzip"}, {"dtype": "i8"}])
def test_what_needs_converting_runs_as_stages(tmp_path, options):
    frames = random_frames("u2")
    result = same_as_stages({"s": tm.Sum()}, stack(tmp_path, frames, **options), is_fused=False)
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
    result = same_as_stages({"lit": tm.Collect("lit"), "image": tm.Sum()}, source)
    assert bool(result.report.counted) == lacks_a_stage
    assert result["lit"]["value"].min() > 0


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
    if os.getpid() != caller and frame.f_code.co_name in ("load_overload", "runner"):
        print(frame.f_code.co_name, flush=True)

sys.setprofile(note)
tuning = Tuning(block_bytes=256 << 10, least_fused_bytes=0)
tm.reduce({"lit": tm.Collect("lit"), "image": tm.Sum()}, source, workers=2, _tuning=tuning)
"""


def test_workers_inherit_all_compiled_code(tmp_path):
    """Loading a loop in each worker of each call would cost more than the chain saves."""
    command = [sys.executable, "-c", LOADS_IN_WORKERS]
    called = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "runner" in called
    assert "load_overload" not in called


@pytest.mark.parametrize("change", ["cut short", "written to"])
def test_a_file_that_changes_under_a_chain_is_named(tmp_path, change):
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
        at_each_chain(spoil),
        pytest.raises(tm.DataError, match=f"stack.h5 (was {change}|is trunc)"),
    ):
        FUSED.reduce({"s": tm.Sum()}, source, backend="serial")


def test_a_new_mode_is_no_change(tmp_path):
    frames = random_frames("u2")
    source = stack(tmp_path, frames)
    with at_each_chain(lambda: (tmp_path / "stack.h5").chmod(0o400)):
        result = FUSED.reduce({"s": tm.Sum()}, source, backend="serial")
    np.testing.assert_array_equal(result["s"]["sum"], frames.sum(0))
    assert result.report.times["reading"] > 0


@pytest.mark.parametrize("tuned", [FUSED, STAGED], ids=["fused", "staged"])
@pytest.mark.parametrize("detector", ["agipd", "jungfrau"])
def test_a_train_that_a_suspect_one_claims_is_not_read(tmp_path, detector, tuned):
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
        tuned.reduce({"s": tm.Sum()}, source, backend="serial")
