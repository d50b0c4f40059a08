"""Passes, shares and memory."""

import numpy as np
import pytest

import trainmap as tm
from trainmap import kernels

TRAINS, CELLS = 12, 16


@pytest.fixture(scope="module")
def frames():
    return np.random.default_rng(0).normal(100, 1, (TRAINS, CELLS, 256, 256)).astype(np.float32)


@pytest.fixture(scope="module")
def source(frames):
    rows = {"data": frames.reshape(-1, 256, 256), "cell": np.tile(np.arange(CELLS), TRAINS)}
    fields = {name: tm.trains(value, rows_per_train=CELLS) for name, value in rows.items()}
    return tm.trains({**fields, "motor": np.arange(TRAINS) // 2})


def test_shares_do_not_depend_on_the_workers(source):
    plans = [tm.plan({"m": tm.MeanStd(by="cell")}, source, workers=n) for n in (1, 2, 256)]
    assert len({plan.shares for plan in plans}) == 1 and len(plans[0].shares) > 2


def test_reducers_share_a_pass_unless_their_large_states_differ(source, frames):
    reducers = {"a": tm.MeanStd(by="cell"), "b": tm.Median(by="cell"), "c": tm.Sum()}
    plan = tm.plan(reducers, source)
    assert len(plan.passes) == 1 and plan.bytes_to_read == pytest.approx(frames.nbytes, rel=0.01)
    reducers["d"] = tm.MeanStd(by="motor")
    assert "pass 2: d" in repr(tm.plan(reducers, source))
    result = tm.reduce(reducers, source)
    np.testing.assert_allclose(result["a"]["std"], frames.std(axis=0, dtype=float), rtol=1e-10)
    by_motor = frames.reshape(6, -1, 256, 256).mean(axis=1, dtype=float)
    np.testing.assert_allclose(result["d"]["mean"], by_motor, rtol=1e-13)


@pytest.mark.parametrize(("by", "memory"), [(None, "30 MB"), ("cell", "70 MB")])
def test_a_small_budget_changes_no_bit(source, frames, by, memory):
    reducers = {"median": tm.Median(by=by), "mean": tm.MeanStd(by=by), "sum": tm.Sum()}
    expected = np.median(frames.astype(float), axis=0 if by else (0, 1))
    for each in (source, source.apply_frames(lambda rows: rows + 0)):
        plan = tm.plan(reducers, each, memory=memory, workers=64)
        assert plan.workers < 64 and plan.peak_memory <= plan.memory
        tight, free = tm.reduce(reducers, each, memory=memory), tm.reduce(reducers, each)
        assert all(tight[name].equals(free[name]) for name in reducers)
        np.testing.assert_allclose(tight["median"]["median"], expected, rtol=1e-7)


def test_a_noisy_float_label_is_refused_before_any_work():
    frames = np.broadcast_to(np.float32(0), (10_000, 1024, 1024))
    source = {"data": frames, "motor": np.random.default_rng(0).normal(size=10_000)}
    with pytest.raises(MemoryError, match="needs .* GB.* 10,000 groups.*tm.Bins"):
        tm.reduce({"m": tm.MeanStd(by="motor")}, source)
    with pytest.raises(MemoryError, match="keeps 10,000 rows.*tm.Write"):
        tm.reduce({"c": tm.Collect()}, source, memory="1 GB")


def test_computed_labels_grow_only_within_the_budget(source):
    labelled = source.apply_frames(lambda rows: {"noisy": rows[:, 0, 0]})
    with pytest.raises(MemoryError, match="has grown to .* groups.*tm.Bins"):
        tm.reduce({"m": tm.MeanStd(by="noisy")}, labelled, memory="100 MB")


def test_a_whole_detector_fills_a_large_node_without_copies_of_its_state():
    frames = np.broadcast_to(np.uint16(0), (100 * 352, 16, 512, 128))
    rows = {"data": frames, "cell": np.tile(np.arange(352), 100)}
    source = {name: tm.trains(value, rows_per_train=352) for name, value in rows.items()}
    plan = tm.plan({"m": tm.MeanStd(by="cell")}, source, workers=32, memory="100 GB")
    assert len(plan.shares) >= 256 and plan.workers == 32
    assert plan.peak_memory < 1.5 * 352 * frames[0].size * 24


def test_watch_grows_to_the_whole_result(source):
    reducers = {"m": tm.MeanStd(by="cell"), "c": tm.Collect("cell")}
    seen = list(tm.watch(reducers, source, every=0))
    coverage = [result.coverage for result in seen]
    assert coverage == sorted(set(coverage)) and len(seen) > 2 and coverage[-1] == 1
    assert 0 < seen[0]["m"]["count"].sum() < seen[-1]["m"]["count"].sum()
    assert (np.isnan(seen[0]["m"]["mean"]) == (seen[0]["m"]["count"] == 0)).all()
    assert seen[-1]["m"].equals(tm.reduce(reducers, source)["m"])


def test_names_stay_text_in_notebooks():
    source = tm.trains({"<b>": np.arange(3)})
    reducers = {"<b>": tm.Sum("<b>")}
    result = tm.reduce(reducers, source)
    for shown in (source, tm.plan(reducers, source), result):
        assert "<b>" not in shown._repr_html_() and "&lt;b&gt;" in shown._repr_html_()


@pytest.mark.parametrize(
    "source", [np.empty((0, 2)), tm.trains(np.ones((3, 2))).apply(lambda *train: None)]
)
def test_no_rows_give_empty_results(source):
    result = tm.reduce({"s": tm.Sum(), "m": tm.MeanStd(), "c": tm.Collect()}, source)
    assert not result["s"]["count"].any() and np.isnan(result["m"]["mean"]).all()
    assert len(result["c"]["value"]) == result.report.processed == 0


def test_a_label_named_like_an_output_is_refused_before_any_work():
    with pytest.raises(ValueError, match="called 'count'.*rename"):
        tm.plan({"s": tm.Sum(by="count")}, {"data": np.ones(3), "count": np.arange(3)})


def test_collected_integers_stay_exact_beside_masked_ones():
    rows = np.ma.MaskedArray([2**60 + 1, 5], [False, True])
    first, second = tm.reduce({"c": tm.Collect()}, rows)["c"]["value"].values
    assert first == 2**60 + 1 and np.isnan(second)


def test_a_region_narrows_the_further_fields_of_a_reducer():
    class Product(tm.Reducer):
        pixelwise, needs = True, ("other",)

        def state(self, field):
            return {"sum": tm.Slot(field.shape, np.int64)}

        def update(self, state, batch):
            state["sum"][0] += (batch.values * batch.beside["other"]).sum(axis=0)

        def merge(self, state, other):
            state["sum"] += other["sum"]

    rows = np.random.default_rng(0).integers(0, 9, (2, 16, 1 << 18))
    job = {"p": Product()}, {"data": rows[0], "other": rows[1]}
    assert "regions" in repr(tm.plan(*job))
    assert (tm.reduce(*job)["p"]["sum"] == (rows[0] * rows[1]).sum(axis=0)).all()


def test_a_short_run_with_a_large_state_is_shared_all_the_same():
    frames = tm.trains(np.broadcast_to(np.float32(1), (128, 1024, 1024)))
    source = frames.apply_frames(kernels.Mask(mask_bits=0))
    assert len(tm.plan({"image": tm.Sum()}, source, workers=2).shares) == 16
    source = frames.apply_frames(kernels.CommonMode((1024, 1)))  # It needs whole rows.
    assert len(tm.plan({"image": tm.Sum()}, source, workers=2).shares) == 2
