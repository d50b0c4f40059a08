"""Which strategy wins for a whole detector, and the shape of its shares."""

import extra_data
import h5py
import numpy as np
import pytest
from extra_data.components import AGIPD1M
from tuned import Tuned

import trainmap as tm
from trainmap import kernels
from trainmap.planning.plan import Pass

TRAINS, CELLS, FRAME = 600, 352, (2, 512, 128)
NODE = {"workers": 128, "memory": "500 GB"}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """Two modules of a run at its true size, as holes."""
    folder = tmp_path_factory.mktemp("holes")
    tm.testing.write_run(folder, "agipd", "raw", trains=TRAINS, frames=CELLS, modules=2, holes=True)
    return tm.trains(AGIPD1M(extra_data.RunDirectory(folder, parallelize=False))["image.data"])


@pytest.fixture(scope="module")
def corrected(raw):
    def table(stages, value):
        return np.broadcast_to(np.float32(value), (stages, CELLS, *FRAME))

    constants = kernels.Constants(
        table(3, 0), gain=table(3, 8), thresholds=table(2, 5000), cells=range(CELLS)
    )
    return raw.apply_frames(kernels.Correct(constants))


def cells_in_a_share(within):
    return np.diff(np.maximum(within.group_bounds, 0)).min()


def test_darks_own_runs_of_neighbouring_cells(raw):
    plan = tm.plan({"m": tm.Median(by="cellId"), "s": tm.MeanStd(by="cellId")}, raw.roi(0), **NODE)
    [within] = plan.passes
    assert (within.strategy, within.owned, within.region_sets) == ("by_group", {0, 1}, 2)
    assert 32 < cells_in_a_share(within) < 64
    assert "by train would send too much to the caller" in repr(plan)


def test_a_chain_with_sums_takes_each_module_cell_by_cell(corrected):
    source = corrected.apply_frames(kernels.LitPixels(0.7))
    plan = tm.plan({"lit": tm.Collect("lit"), "image": tm.Sum()}, source, **NODE)
    [within] = plan.passes
    assert (within.strategy, within.lanes[0].modules, within.gathered) == ("by_group", 2, [0])
    assert cells_in_a_share(within) > 32 and np.diff(within.train_bounds).min() >= 16
    assert within.modules_apart and "for cache misses" in repr(plan)


def test_a_median_of_corrected_frames_reads_the_run_once(raw, corrected):
    run = tm.plan({"s": tm.Sum()}, raw).bytes_to_read
    plan = tm.plan({"m": tm.Median()}, corrected, workers=128, memory="20 GB")
    assert plan.bytes_to_read < 1.1 * run and plan.peak_memory <= 20e9 and plan.workers >= 8


def test_a_filter_does_not_cost_a_state_for_each_worker(raw):
    job, frames = {"m": tm.MeanStd(by="cellId")}, raw.roi(0)
    filtered = frames.filter(lambda index, train_id, data: 1 / 0)  # A plan does not run it.
    plans = [tm.plan(job, each, **NODE) for each in (filtered, frames)]
    assert plans[0]._room.share_bytes == plans[1]._room.share_bytes
    train = frames.fields["data"].nbytes * 352
    assert plans[0].peak_memory == max(plans[1].peak_memory, 128 * 2 * train)


def test_neither_workers_nor_memory_change_the_rows_of_a_share(corrected):
    job = {"m": tm.MeanStd(), "c": tm.Sum(by="cellId")}
    plans = [tm.plan(job, corrected, workers=n, memory=m) for n, m in [(1, "2 GB"), (256, "1 TB")]]
    for one, other in zip(*(plan.passes for plan in plans), strict=True):
        for name in ("train_bounds", "group_bounds", "code", "window_trains"):
            np.testing.assert_array_equal(getattr(one, name), getattr(other, name))


def test_a_pass_survives_as_plain_data(corrected):
    [within] = tm.plan({"m": tm.MeanStd()}, corrected, **NODE).passes
    np.testing.assert_equal(Pass.from_plain(within.to_plain()).to_plain(), within.to_plain())


def test_the_price_follows_the_tuning(raw):
    job = {"m": tm.MeanStd(by="cellId")}
    assert Tuned().strategies(job, raw.roi(0), memory="500 GB") == {"m": "by_group"}
    assert Tuned().plan(job, raw.roi(0), memory="500 GB").passes[0].owned
    speeds = {"merge_speed": 1e18, "refill_speed": 1e18, "fetch_speed": 1e6}
    assert not Tuned(**speeds).plan(job, raw.roi(0), memory="500 GB").passes[0].owned
    # Only on a large run can shares by group also be merged.
    free = Tuned(**speeds, large_run=10**15)
    assert free.strategies(job, raw.roi(0), memory="500 GB") != {"m": "by_group"}


def test_too_few_cells_to_own_still_take_their_turns(tmp_path):
    """Else each frame would fetch its cell's state from memory, at half the speed."""
    tm.testing.write_run(tmp_path, "agipd", "raw", trains=3000, frames=64, modules=1, holes=True)
    run = extra_data.RunDirectory(tmp_path, parallelize=False)
    [module] = run.detector_sources
    source = tm.trains(run[module, "image.data"]).roi(0)
    [within] = tm.plan({"m": tm.MeanStd(by="cellId")}, source.repeat(2), **NODE).passes
    assert (within.strategy, within.by, within.owned) == ("by_group", "cellId", set())
    assert within.window_trains >= 32 and within.ranges >= 4


def test_groups_in_turn_give_numpys_numbers_on_any_number_of_workers(tmp_path):
    random = np.random.default_rng(0)
    frames = random.normal(size=(90 * 6, 8, 8))
    cells, hit = random.integers(0, 6, len(frames)), random.random(len(frames)) < 0.7
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = frames
    fields = {"data": tm.hdf5(tmp_path / "a.h5", "data"), "cell": cells, "hit": hit}
    source = tm.trains(fields).batch(6)
    reducers = {
        "m": tm.MeanStd("data", by="cell", where="hit"),
        "s": tm.Sum("data"),
        "c": tm.Collect("data"),
    }
    tuned = Tuned(strategies=("by_group",), large_state=1000, large_run=0, ranges=2, fetch_speed=1)
    [within] = tuned.plan(reducers, source).passes
    assert (within.by, within.owned, within.ranges) == ("cell", set(), 2)

    one, three = (tuned.reduce(reducers, source, workers=count) for count in (1, 3))
    assert all(one[name].identical(three[name]) for name in reducers)
    groups = [frames[hit & (cells == cell)] for cell in range(6)]
    np.testing.assert_allclose(one["m"]["mean"], [each.mean(0) for each in groups])
    np.testing.assert_allclose(one["m"]["std"], [each.std(0) for each in groups])
    np.testing.assert_allclose(one["s"]["sum"], frames.sum(0))
    np.testing.assert_array_equal(one["c"]["value"].values.reshape(frames.shape), frames)
