"""Chains of steps that run on one module's frames at a time, against NumPy."""

import copy
import threading

import extra_data
import numpy as np
import pytest
from extra_data.components import AGIPD1M
from tuned import Tuned

import trainmap as tm
from trainmap import kernels

MODULES, CELLS, SHAPE = [0, 3, 7], 16, (16, 16)
OFFSET = np.random.default_rng(0).normal(0, 1, (CELLS, len(MODULES), *SHAPE)).astype(np.float32)


class Seen(threading.local):
    """What the steps were given. A worker may change its own, where a plain list is refused."""

    def __init__(self):
        self.rows = []


seen = Seen()


class Subtract(tm.Step):
    acts_on = "pixel"
    needs = ("cellId",)
    sweep = "cellId"
    offset = OFFSET

    def for_region(self, region, stored):
        cut = copy.copy(self)
        cut.offset = OFFSET[(slice(None), *region)]
        return cut

    def __call__(self, data, cellId):
        seen.rows.extend([data.shape[1:]] * len(data))
        self.tally("pixels", data.size)
        return data - self.offset[cellId.ravel() % CELLS]


class Above(tm.Step):
    acts_on, adds_up = "module", True

    def __call__(self, data):
        return {"above": (data > 1).sum(axis=(1, 2, 3)), "good": (data == data).sum(axis=(1, 2, 3))}

    def after_adding(self, sums):
        return {"part": sums["above"] / sums["good"]}


@pytest.fixture(scope="module", params=[False, True], ids=["complete", "gaps"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = {"trains": 20, "frames": CELLS, "modules": MODULES, "module_shape": SHAPE}
    tm.testing.write_run(folder, gaps=request.param, rate=0.5, **options)
    detector = AGIPD1M(extra_data.RunDirectory(folder, parallelize=False))
    frames = detector["image.data"].ndarray(fill_value=np.nan).swapaxes(0, 1)
    cells = np.fmax.reduce(detector["image.cellId"].ndarray(fill_value=np.nan, astype=float))
    corrected = frames - OFFSET[cells.ravel().astype(int) % CELLS]
    part = (corrected > 1).sum(axis=(1, 2, 3)) / (corrected == corrected).sum(axis=(1, 2, 3))
    return tm.trains(detector, mask_bits=0), corrected, part


@pytest.fixture(autouse=True)
def nothing_seen():
    seen.rows.clear()


JOB = {"part": tm.Collect("part"), "image": tm.Sum()}


def assert_right(result, corrected, part, rows=slice(None)):
    np.testing.assert_array_equal(result["part"]["value"], part)
    expected = np.nansum(corrected[rows], axis=0, dtype=float)
    np.testing.assert_allclose(result["image"]["sum"], expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("strategy", ["by_train", "by_group"])
def test_a_chain_runs_once_on_each_module(run, strategy):
    source, corrected, part = run
    source = source.apply_frames(Subtract()).apply_frames(Above())
    tuned = Tuned(strategies=(strategy,), ranges=3, block_bytes=16 << 10, window_trains=4)
    assert set(tuned.strategies(JOB, source).values()) == {strategy}
    result = tuned.reduce(JOB, source, backend="serial")
    assert_right(result, corrected, part)
    assert [(1, *SHAPE)] * (len(MODULES) * len(corrected)) == seen.rows
    assert result.report.counted == {"pixels": corrected.size}
    for backend, workers in [("processes", 3), ("threads", 2)]:
        other = tuned.reduce(JOB, source, backend=backend, workers=workers)
        assert all(other[name].equals(result[name]) for name in JOB)
        assert other.report.counted == result.report.counted


def test_a_where_from_the_sums_waits_for_all_modules(run):
    source, corrected, part = run
    level = np.median(part)
    source = source.apply_frames(Subtract()).apply_frames(Above())
    source = source.apply_frames(lambda rows: {"hit": rows > level}, field="part")
    job = JOB | {"image": tm.Sum(where="hit")}
    result = Tuned(block_bytes=16 << 10).reduce(job, source, backend="serial")
    assert_right(result, corrected, part, part > level)


def test_joins_selections_and_concatenations_after_the_steps(run):
    source, corrected, part = run
    steps = source.apply_frames(Subtract()).apply_frames(Above())
    tuned = Tuned(block_bytes=16 << 10, ranges=3)
    both = tuned.reduce(JOB, tm.concat([steps[:7], steps[7:]]), backend="serial")
    assert_right(both, corrected, part)
    seen.rows.clear()
    joined = tm.trains(
        {"det": steps.frames(np.s_[::2]), "ids": source.with_ids().select("train_id")}
    )
    job = {"part": tm.Collect("det.part"), "image": tm.Sum("det")}
    assert_right(tuned.reduce(job, joined, backend="serial"), corrected[::2], part[::2])
    assert set(seen.rows) == {(1, *SHAPE)}


def test_iterating_gives_the_bits_of_reducing(run):
    source, _, part = run
    source = source.apply_frames(Subtract()).apply_frames(Above())
    np.testing.assert_array_equal(np.concatenate([data["part"] for *_, data in source]), part)


@pytest.mark.parametrize("index", [np.s_[2:5], np.s_[3], np.s_[::3, 1::2], np.s_[::-1, 4]])
def test_a_roi_after_a_step_computes_and_reads_no_more(run, index):
    source, corrected, _ = run
    source = source.apply_frames(Subtract()).roi(index)
    expected = corrected[(slice(None), slice(None), *np.index_exp[index])]
    result = tm.reduce({"rows": tm.Collect()}, source, backend="serial")
    np.testing.assert_array_equal(result["rows"]["value"], expected)
    assert result.report.counted == {"pixels": expected.size}
    assert result.report.bytes_read < expected.nbytes + 32 * len(expected)


def test_a_median_by_region_computes_each_pixel_once(run):
    source, corrected, _ = run
    job, source = {"m": tm.Median()}, source.apply_frames(Subtract())
    tuned = Tuned(large_kept=1)
    assert tuned.strategies(job, source) == {"m": "by_region"}
    result = tuned.reduce(job, source, backend="serial")
    np.testing.assert_array_equal(result["m"]["median"], np.nanmedian(corrected, axis=0))
    assert result.report.shares > 3 and result.report.counted == {"pixels": corrected.size}


def test_a_subclass_of_a_built_in_step_gets_whole_frames(run):
    class Noting(kernels.LitPixels):
        def __call__(self, data, **beside):
            seen.rows.extend([data.shape[1:]] * len(data))
            return super().__call__(data, **beside)

    class Declaring(Noting):
        acts_on = "module"

    source, *_ = run
    job = {"lit": tm.Collect("lit")}
    expected = tm.reduce(job, source.apply_frames(kernels.LitPixels(0.5)), backend="serial")
    found = tm.reduce(job, source.apply_frames(Noting(0.5)), backend="serial")
    assert set(seen.rows) == {(len(MODULES), *SHAPE)} and found["lit"].equals(expected["lit"])
    found = tm.reduce(job, source.apply_frames(Declaring(0.5)), backend="serial")
    assert found["lit"].equals(expected["lit"])


def test_a_wrong_declaration_is_refused():
    for members, words in [({"acts_on": "tile"}, "acts_on must be"), ({"adds_up": True}, "needs")]:
        step = type("Wrong", (tm.Step,), {"__call__": lambda self, data: data, **members})()
        with pytest.raises(ValueError, match=words):
            tm.trains(np.ones((2, 2))).apply_frames(step)


def test_tables_are_set_up_in_the_worker_and_once():
    made = []

    class OnDevice(tm.Step):
        def for_region(self, region, stored):
            made.append(region)
            return self

        def __call__(self, data):
            return data

    source = tm.trains(np.ones((40, 3))).apply_frames(OnDevice())
    with pytest.raises(tm.KernelError, match="'made'"):  # The list is a worker's.
        tm.reduce({"s": tm.Sum()}, source, workers=2)
    assert made == []
    assert tm.reduce({"s": tm.Sum()}, source, backend="serial").report.shares > 1
    assert made == [(slice(0, 3),)]


def test_rows_that_a_stored_where_excludes_are_not_read():
    frames = np.random.default_rng(1).normal(size=(60, 32, 32))
    hit = np.ma.MaskedArray(np.arange(60) % 7 == 0, np.arange(60) == 3)
    fields = {"data": frames, "hit": hit, "odd": np.arange(60) % 14 == 1}
    source = tm.trains({k: tm.trains(v, rows_per_train=4) for k, v in fields.items()})

    class Noting(tm.Step):
        def __call__(self, data):
            seen.rows.extend(data[:, 0, 0])
            return data

    source = source.apply_frames(Noting())
    job = {"hit": tm.Sum(where="hit"), "odd": tm.Collect(where="odd")}
    result = tm.reduce(job, source, backend="serial")
    np.testing.assert_allclose(result["hit"]["sum"], frames[::7].sum(axis=0), atol=1e-12)
    np.testing.assert_array_equal(result["odd"]["value"], frames[1::14])
    assert sorted(seen.rows) == sorted([*frames[::7, 0, 0], *frames[1::14, 0, 0], frames[3, 0, 0]])
    assert result.report.unlabelled == {"hit": 1} and result.report.bytes_read < frames.nbytes / 3


def test_a_filter_runs_ahead_of_a_large_state(run, tmp_path):
    source, *_ = run

    def keep(index, train_id, cells):
        return index % 3 != 1

    filtered = source.filter(keep, field="cellId").apply_frames(Subtract())
    job, tuned = {"noise": tm.MeanStd(by="cellId")}, Tuned(large_state=1, strategies=("by_group",))
    assert tuned.strategies(job, filtered) == {"noise": "by_group"}
    expected = tm.reduce(job, filtered, backend="serial")
    for partial in tuned.watch(job, filtered, every=0, checkpoint=tmp_path / "job"):
        assert partial.coverage < 1
        break
    result = tuned.reduce(job, filtered, workers=2, checkpoint=tmp_path / "job")
    assert result.report.resumed > 0
    for name in ("mean", "std", "count", "cellId"):
        np.testing.assert_allclose(result["noise"][name], expected["noise"][name], atol=1e-12)
    for fact in ("dropped", "missing", "processed"):
        assert getattr(result.report, fact) == getattr(expected.report, fact)
    assert result.report.dropped


@pytest.mark.parametrize("by", ["label", tm.Steps("label")], ids=["field", "steps"])
def test_a_filter_that_runs_ahead_leaves_the_same_groups(by):
    label = np.arange(16) // 4
    source = tm.trains({"data": np.ones((16, 4)), "label": label, "good": label != 1})
    source = source.filter(lambda index, train_id, label: label != 2, field="label")
    job, tuned = {"n": tm.Sum(by=by, where="good")}, Tuned(large_state=1, strategies=("by_group",))
    assert tuned.strategies(job, source) == {"n": "by_group"}
    ahead = tuned.reduce(job, source, backend="serial")
    assert ahead["n"].equals(tm.reduce(job, source, backend="serial")["n"])


def test_rows_that_where_excludes_are_not_unlabelled_whether_they_are_read_or_not():
    weight = np.array([1, np.nan, np.nan, 1])
    source = {"data": np.ones((4, 32, 32)), "weight": weight, "hit": np.arange(4) < 2}
    job = {"hits": tm.Sum(where="hit", weights="weight")}
    for beside in ({}, {"all": tm.Sum()}):
        assert tm.reduce(job | beside, source, backend="serial").report.unlabelled == {"hits": 1}
