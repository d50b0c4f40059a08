"""The plans that keep a node busy on a large run, and their numbers on a small one."""

import extra_data
import h5py
import numpy as np
import pytest
from extra_data.components import AGIPD1M
from tuned import Tuned

import trainmap as tm
from trainmap import kernels

NODE = {"workers": 128, "memory": "500 GB"}
TRAINS, CELLS, MODULES, SHAPE = 12, 16, 3, (8, 8)
BAD = 12345


class Double(tm.Step):
    """It asks for its rows cell by cell, as `Correct` does."""

    acts_on, needs, sweep = "pixel", ("cellId",), "cellId"

    def __call__(self, data, cellId):
        self.tally("frames", len(data))
        self.tally("the same cell again", (cellId[1:] == cellId[:-1]).sum())
        return 2 * data


class Total(tm.Step):
    """Sums of float32, whose bits tell the order of the modules."""

    acts_on, adds_up = "module", True

    def __call__(self, data):
        if (data == 2 * BAD).any():
            raise ValueError("A bad frame.")
        return {"total": np.nansum(data, axis=(1, 2, 3)), "good": (data == data).sum((1, 2, 3))}


class InOrder(tm.Reducer):
    ordered = True

    def state(self, field):
        return {"place": tm.Slot((2,), np.int64, kept=True)}

    def update(self, state, batch):
        return {"place": np.stack([batch.index, batch.frame], axis=1)}

    def merge(self, state, other):
        pass

    def finish(self, state, groups):
        return {"rising": np.array([(np.diff(state["place"] @ [CELLS, 1]) == 1).sum()])}


def detector(folder, raw=False):
    return tm.trains(AGIPD1M(extra_data.RunDirectory(folder, parallelize=False), raw=raw))


def write_small(folder):
    options = {"trains": TRAINS, "frames": CELLS, "modules": MODULES, "module_shape": SHAPE}
    tm.testing.write_run(folder, rate=0.5, **options)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    write_small(folder)
    source = detector(folder).apply_frames(Double())
    frames = tm.reduce({"x": tm.Collect("data")}, source, backend="serial")["x"]["value"].values
    totals = sum(np.nansum(frames[:, [module]], axis=(1, 2, 3)) for module in range(MODULES))
    return source.apply_frames(Total()), frames, totals


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """At the true size of a whole detector, as holes."""
    folder = tmp_path_factory.mktemp("holes")
    tm.testing.write_run(folder, kind="raw", trains=300, frames=352, modules=16, holes=True)
    offset = np.broadcast_to(np.float32(0), (1, 352, 16, 512, 128))
    constants = kernels.Constants(offset, cells=range(352), layout="agipd")
    corrected = detector(folder, raw=True).apply_frames(kernels.Correct(constants, stage=0))
    source = corrected.apply_frames(kernels.LitPixels(0.7))
    delay = tm.trains(np.arange(300) // 15, train_ids=source.train_ids)
    scan = tm.trains({"det": source, "delay": delay})
    quarter = tm.trains(np.arange(300) // 75, train_ids=source.train_ids)
    quarters = tm.trains({"det": corrected, "quarter": quarter})
    common_mode = corrected.apply_frames(kernels.CommonMode(limit=None))
    hits = source.apply_frames(lambda lit: {"hit": lit > 5}, field="lit")
    lit, by_cell = tm.Collect("lit"), tm.MeanStd(by="cellId")
    return {
        "lit and cells": ([lit, by_cell], source),
        "lit and a sum": ([lit, tm.Sum()], source),
        "a histogram and cells": ([tm.Histogram(range=(0, 1)), by_cell], source),
        "a median in a roi": ([tm.Median()], corrected.roi(np.s_[:128])),
        "cells of hits": ([tm.MeanStd(by="cellId", where="hit")], hits),
        "lit and pixel spectra": ([lit, tm.Histogram(range=(0, 1), per_pixel=True)], source),
        "a median after common mode": ([tm.Median()], common_mode),
        "a median in four groups": ([tm.Median("det.data", by="quarter")], quarters),
        "two groups": ([tm.MeanStd(by=tm.Pattern(["on", "off"]))], source),
        "steps": ([tm.MeanStd("det.data", by="delay")], scan),
        "a ratio": ([tm.Ratio("det.lit", "delay")], scan),
        "a ratio of images by cell": ([tm.Ratio("data", "data", by="cellId")], source),
        "images over a count, by cell": ([tm.Ratio("data", "lit", by="cellId")], source),
        "a small roi": ([tm.Covariance()], corrected.roi(np.s_[:4, :4])),
    }


def test_a_whole_detector_has_a_share_for_each_worker_of_a_node(jobs):
    plans = {
        name: tm.plan(dict(enumerate(reducers)), source, **NODE)
        for name, (reducers, source) in jobs.items()
    }
    for name, plan in plans.items():
        assert min(each.shares for each in plan.passes) >= 128, name
        assert len(plan.passes) == 1, name
    [within] = plans["lit and cells"].passes
    assert np.diff(np.maximum(within.group_bounds, 0)).min() > 32  # Most of each block is used.
    assert plans["a ratio"].passes[0].by == "cell"


@pytest.mark.parametrize(
    "pair",
    [
        [tm.Median(), tm.Ratio("data", "lit")],
        [tm.Histogram(range=(0, 1), per_pixel=True), tm.TopK(k=2, key="lit")],
        [tm.Histogram(bins=1000, range=(0, 1)), tm.Histogram(range=(0, 1), per_pixel=True)],
    ],
)
def test_reducers_that_would_leave_workers_idle_together_get_a_pass_each(jobs, pair):
    plan = tm.plan(dict(enumerate(pair)), jobs["lit and cells"][1], **NODE)
    assert [(each.shares >= 128, round(each.times_read)) for each in plan.passes] == [(True, 1)] * 2


def test_a_median_does_not_have_each_region_work_out_another_reducers_value(small):
    job = {"median": tm.Median(), "ratio": tm.Ratio("data", "good")}
    passes = Tuned(large_kept=1).plan(job, small[0], backend="serial").passes
    assert max(each.times_read for each in passes) < 1.1


def test_a_filter_needs_no_room_for_the_zeros_of_a_raw_detectors_mask(jobs):
    source = jobs["lit and cells"][1].filter(lambda index, train_id, data: True)
    assert tm.plan({"sum": tm.Sum()}, source, workers=16, memory="64 GB").workers >= 7


def test_a_small_budget_cuts_modules_only_until_the_workers_would_wait_for_the_store(jobs):
    source = jobs["lit and cells"][1]
    plan = tm.plan({"m": tm.Median(by="cellId")}, source, workers=128, memory="12 GB")
    assert 16 <= plan.workers < 32


@pytest.mark.parametrize("window", [1, 3, 32])
def test_reducers_that_need_whole_trains_get_them_from_shares_that_go_cell_by_cell(small, window):
    source, frames, totals = small
    job = {"r": tm.Ratio("total", "good"), "places": InOrder("total"), "image": tm.Sum()}
    tuned = Tuned(
        strategies=("by_group",), ranges=3, block_bytes=4 << 10, gathered_bytes=256 * window
    )
    result = tuned.reduce(job, source, backend="serial")
    assert ("the same cell again" in result.report.counted) == (window > 1)

    x = totals.astype(float).reshape(TRAINS, CELLS).sum(axis=1)
    y = (frames == frames).reshape(TRAINS, -1).sum(axis=1)
    ratio = x.sum() / y.sum()
    error = np.sqrt(TRAINS / (TRAINS - 1) * ((x - ratio * y) ** 2).sum()) / y.sum()
    np.testing.assert_allclose([result["r"]["ratio"], result["r"]["error"]], [ratio, error])
    assert result["places"]["rising"] == TRAINS * CELLS - 1
    np.testing.assert_allclose(result["image"]["sum"], np.nansum(frames, 0, float))


def test_an_image_that_needs_whole_trains_does_not_go_cell_by_cell(small):
    job = {"r": tm.Ratio("data", "good")}
    assert Tuned(strategies=("by_group",)).strategies(job, small[0]) == {"r": "by_train"}


APART = Tuned(
    strategies=("by_group",),
    large_run=0,
    large_state=1000,
    store_block=455,
    node_workers=12,
    ranges=4,
    merge_speed=1,
    block_bytes=2 << 10,
    window_trains=4,
    gathered_bytes=200,
)
BESIDE_CELLS = {
    "total": tm.Collect("total"),
    "cells": tm.MeanStd(by="cellId"),
    "by cell": tm.Sum("good", by="cellId"),
    "all": tm.MeanStd("total"),
}


def assert_beside_cells(result, frames, totals):
    assert result["total"]["value"].values.tobytes() == totals.tobytes()
    by_cell = frames.reshape(-1, CELLS, MODULES, *SHAPE).astype(float)
    np.testing.assert_allclose(result["cells"]["mean"], by_cell.mean(axis=0), atol=1e-9)
    np.testing.assert_array_equal(result["by cell"]["sum"], (by_cell == by_cell).sum((0, 2, 3, 4)))
    np.testing.assert_allclose(result["all"]["std"], totals.astype(float).std())


def test_the_caller_adds_up_the_sums_of_shares_of_one_module(small):
    source, frames, totals = small
    [within] = APART.plan(BESIDE_CELLS, source).passes
    assert within.modules_apart and within.shares == 4 * MODULES
    serial = APART.reduce(BESIDE_CELLS, source, backend="serial")
    assert serial.report.counted["frames"] == TRAINS * CELLS * MODULES
    assert_beside_cells(serial, frames, totals)
    other = APART.reduce(BESIDE_CELLS, source, workers=3)
    assert all(other[name].identical(serial[name]) for name in BESIDE_CELLS)


def test_shares_of_one_module_are_shown_and_saved_in_whole_ranges(small, tmp_path):
    source, frames, totals = small
    options = {"backend": "serial", "checkpoint": tmp_path / "c", "checkpoint_every": 0}
    results = APART.watch(BESIDE_CELLS, source, every=0, **options)
    first = next(results)
    results.close()
    expected = totals.reshape(TRAINS, CELLS)[:, : CELLS // 4].ravel()
    np.testing.assert_array_equal(first["total"]["value"], expected)
    resumed = APART.reduce(BESIDE_CELLS, source, **options)
    assert resumed.report.resumed == 0.25
    assert_beside_cells(resumed, frames, totals)


def test_a_train_that_fails_in_one_module_is_left_out_of_all(small, tmp_path):
    _, frames, totals = small
    write_small(tmp_path)
    with h5py.File(next(tmp_path.glob("*AGIPD01*")), "r+") as file:
        [group] = file["INSTRUMENT"].values()
        [module] = next(iter(group.values())).values()
        module["image/data"][5 * CELLS + 9] = BAD
    source = detector(tmp_path).apply_frames(Double()).apply_frames(Total())
    with pytest.warns(RuntimeWarning, match="skipped"):
        result = APART.reduce(BESIDE_CELLS, source, backend="serial", on_error="skip")
    kept = np.arange(TRAINS * CELLS) // CELLS != 5
    assert_beside_cells(result, frames[kept], totals[kept])


def test_a_users_function_of_the_sums_does_not_run_in_the_caller(small):
    source = small[0].apply_frames(lambda rows: {"twice": 2 * rows}, field="total")
    job = {"twice": tm.Collect("twice"), "cells": tm.MeanStd(by="cellId")}
    assert not any(each.modules_apart for each in APART.plan(job, source).passes)


@pytest.mark.parametrize("below", ["good", "data"])
def test_ratios_for_each_pixel_and_cell_are_right_in_shares_of_one_module(small, below):
    source, frames, _ = small
    job = {"r": tm.Ratio("data", below, by="cellId")}
    tuned = Tuned(large_run=0, large_state=1000, store_block=455, node_workers=12)
    [within] = tuned.plan(job, source).passes
    assert within.region_sets == MODULES and within.comes_after == (below == "good")
    found = tuned.reduce(job, source, backend="serial")["r"]
    good = (frames == frames).sum(axis=(1, 2, 3), keepdims=True)
    above, under = (
        each.reshape(TRAINS, CELLS, *each.shape[1:]).sum(axis=0, dtype=float)
        for each in (frames, good if below == "good" else frames)
    )
    np.testing.assert_allclose(found["ratio"], above / under)
