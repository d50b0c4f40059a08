"""Following a European XFEL run. Files are brought between two results, so nothing is timed."""

import dataclasses
import logging
import shutil
import threading
import warnings

import h5py
import numpy as np
import pytest
from arriving import MOTOR, QUICK, Arriving, assert_same
from extra_data.components import AGIPD1M, JUNGFRAU

import trainmap as tm
from trainmap import kernels
from trainmap.kernels.analyses.scan_sums import ScanSums
from trainmap.planning.tuning import Tuning

pytestmark = pytest.mark.filterwarnings("ignore:Falling back to raw")

SUM = {"sum": tm.Sum()}


def with_motor(run, **options):
    return tm.trains({"det": AGIPD1M(run), "motor": run[MOTOR]}, **options)


def in_four_parts(run, reducers, **options):
    """The results when each sequence number arrives after the result of the one before."""
    results = run.follow(reducers, **options)
    seen = []
    for number in range(4):
        run.bring(f"S0000{number}", "DA01")
        seen.append(next(results))
    return [*seen, *results]


@pytest.fixture
def run(tmp_path):
    return Arriving(tmp_path)


def test_every_kind_of_reducer_ends_as_reduce_does_and_reads_each_train_once(tmp_path):
    run = Arriving(tmp_path, kind="photons", frames=[1] * 8 + [3] * 8)
    reducers = {
        "sum": tm.Sum(),
        "noise": tm.MeanStd(by="cellId"),
        "max": tm.Max(by=tm.Pattern(["on", "off"])),
        "histogram": tm.Histogram(bins=5, range=(0, 10), per_pixel=True),
        "top": tm.TopK("data", k=3, key="pulseId"),
        "cells": tm.Collect("cellId"),
    }
    first, *_, last = in_four_parts(run, reducers, source=AGIPD1M)
    expected = run.reduce(reducers, AGIPD1M)
    assert_same(last, expected)
    assert last["sum"].attrs == expected["sum"].attrs
    assert (last.report.bytes_read, last.report.replays) == (expected.report.bytes_read, [])
    # The first result is still that of its four trains, before cells 1 and 2 appeared.
    assert first["noise"]["cellId"].values.tolist() == [0]
    np.testing.assert_array_equal(first["sum"]["count"], 4 * (run.truth.masks(10000)[0] == 0))


@pytest.mark.parametrize("join", ["inner", "outer"])
@pytest.mark.parametrize("seed", range(2))
def test_files_in_any_order_of_a_run_with_gaps(tmp_path, seed, join):
    run = Arriving(tmp_path, gaps=True)
    names = np.random.default_rng(seed).permutation([file.name for file in run.named("")])
    reducers = {"sum": tm.Sum("det", by=tm.Bins("motor", [-1, 0.7, 2])), "m": tm.Collect("motor")}
    brought = threading.Event()

    def bring():
        for name in names:
            run.bring(name)
            brought.wait(0.05)

    def source(opened):
        return with_motor(opened, join=join)

    thread = threading.Thread(target=bring)
    thread.start()
    *_, last = run.follow(reducers, source=source, idle=1)
    thread.join()
    assert_same(last, run.reduce(reducers, source))


def test_trains_wait_for_each_module_and_device_that_the_source_needs(run):
    results = run.follow({"sum": tm.Sum("det")}, source=with_motor, idle=None)
    run.bring("S00000", "AGIPD00")
    finish = run.bring_half("AGIPD01-S00001")
    report = next(results).report
    assert report.processed == 4
    assert report.waiting == {
        "CORR-R0001-AGIPD01-S00001.h5 to be finished": list(range(10004, 10016)),
        "CORR-R0001-DA01-S00001.h5 to appear": list(range(10009, 10016)),
    }
    assert "12 (10004 to 10015) for CORR-R0001-AGIPD01-S00001.h5" in repr(report)
    assert report.coverage == 0.25

    finish()
    run.bring("AGIPD01-S00003")
    report = next(results).report
    assert report.processed == 8
    assert report.waiting["CORR-R0001-AGIPD01-S00002.h5 to appear"][0] == 10008


def test_a_result_that_only_tells_of_waiting_trains_has_arrays_of_its_own(run):
    results = run.follow({"sum": tm.Sum("det")}, source=with_motor, idle=None)
    run.bring("S00000")
    first = next(results)
    expected = first["sum"]["sum"].values.copy()
    first["sum"]["sum"].values[...] = -1
    run.bring("AGIPD00-S00001")
    second = next(results)
    assert second.report.processed == first.report.processed and second.report.waiting
    np.testing.assert_array_equal(second["sum"]["sum"], expected)


def test_a_device_that_the_source_does_not_need_holds_nothing_up(run):
    results = run.follow(SUM, source=AGIPD1M)
    run.bring("AGIPD", "DA01-S00000")
    assert next(results).report.processed == 16
    run.bring("DA01")
    *_, last = results
    assert last.report.replays == []


def test_a_module_that_starts_late_makes_the_follower_start_again(run):
    results = run.follow(SUM, source=AGIPD1M)
    run.bring("AGIPD00-S00000", "AGIPD00-S00001")
    assert next(results)["sum"]["module"].values.tolist() == [0]
    run.bring("")
    *_, last = results
    assert_same(last, run.reduce(SUM, AGIPD1M))
    assert last.report.replays == [
        "The follower started again after 8 trains: CORR-R0001-AGIPD01-S00000.h5 came late."
    ]


def test_a_module_that_falls_silent_is_not_awaited_for_ever_and_may_come_back(run):
    results = run.follow(
        SUM, source=AGIPD1M, idle=None, _pace=dataclasses.replace(QUICK, patience=0.3)
    )
    run.bring("AGIPD00", "AGIPD01-S00000")
    whole = next(result for result in results if result.report.processed == 16)
    assert whole["sum"]["count"].max(["slow_scan", "fast_scan"]).values.tolist() == [32, 8]
    run.bring("")
    again = next(result for result in results if result["sum"]["count"][1].max() == 32)
    assert_same(again, run.reduce(SUM, AGIPD1M))


def test_a_file_that_changes_after_it_was_read_is_read_again(run):
    results = run.follow(SUM, source=AGIPD1M)
    run.bring("")
    before = next(results)["sum"]["sum"]
    with h5py.File(run.folder / "CORR-R0001-AGIPD00-S00001.h5", "r+") as file:
        file[f"INSTRUMENT/{run.truth.sources[0]}/image/data"][0] += 100
    *_, last = results
    assert_same(last, run.reduce(SUM, AGIPD1M))
    good = run.truth.masks(10004)[0, 0] == 0
    np.testing.assert_allclose((last["sum"]["sum"] - before)[0], 100 * good, rtol=1e-5)


def test_a_file_that_is_still_unreadable_at_the_end_follows_on_error(run):
    run.bring_half("AGIPD01-S00003")
    run.bring("")
    with pytest.raises(tm.DataError, match="AGIPD01-S00003.h5 is truncated"):
        list(run.follow(SUM, source=AGIPD1M))
    with pytest.warns(RuntimeWarning, match="A file was left out.*AGIPD01-S00003"):
        *_, last = run.follow(SUM, source=AGIPD1M, on_error="skip")
    assert last["sum"]["count"].max(["slow_scan", "fast_scan"]).values.tolist() == [32, 24]
    assert list(last.report.skipped) == ["CORR-R0001-AGIPD01-S00003.h5"]


def test_a_source_that_cannot_be_made_waits_and_raises_at_the_end(run, caplog):
    run.bring("AGIPD")
    with caplog.at_level(logging.WARNING), pytest.raises(KeyError, match="MOTOR"):
        list(run.follow({"sum": tm.Sum("det")}, source=with_motor))
    assert "The source cannot be made yet" in caplog.text


def test_an_empty_folder_is_an_error_only_at_the_end(run):
    with pytest.raises(tm.DataError, match="No file has appeared in .*live within 0.1 s"):
        list(run.follow(SUM))


def test_an_update_opens_only_the_files_of_its_trains(tmp_path):
    run = Arriving(tmp_path, trains=24, trains_per_file=2)
    sizes = []

    def source(opened):
        sizes.append((len(opened.files), len(opened.train_ids)))
        return AGIPD1M(opened)

    results = run.follow(SUM, source=source)
    run.bring(*(f"AGIPD0{module}-S0000" for module in (0, 1)))
    next(results)
    run.bring("AGIPD00-S00010", "AGIPD01-S00010")
    assert next(results).report.processed == 22
    assert sizes[-1] == (2, 2)


def every_third_by_extra_data(run):
    return AGIPD1M(run.select_trains(np.s_[::3]))


def by_position(run):
    return tm.trains(AGIPD1M(run)).apply(lambda index, train_id, data: index)


def less_its_mean(run):
    motor = run[MOTOR].xarray()
    return motor - motor.mean()


def held_reading(run):
    readings = tm.trains(run[MOTOR])
    return tm.trains({"det": AGIPD1M(run), "data": tm.hold(readings[::5])})


@pytest.mark.parametrize(
    ("source", "starts_again"),
    [
        (lambda run: tm.trains(AGIPD1M(run))[::3], False),
        (by_position, False),
        (held_reading, False),
        (lambda run: tm.trains(AGIPD1M(run)).filter(lambda i, t, data: t > 10005), None),
        (every_third_by_extra_data, True),
        (less_its_mean, True),
        (lambda run: tm.trains(AGIPD1M(run))[-3:], True),
    ],
)
def test_sources_that_look_beyond_one_train(tmp_path, source, starts_again):
    run = Arriving(tmp_path, trains=24, trains_per_file=4)
    reducers = {"sum": tm.Sum(), "rows": tm.Collect()}
    results = run.follow(reducers, source=source)
    for parts in (["S00000"], ["S00001", "S00002"], ["S00003"], ["S00004"], [""]):
        run.bring(*parts)
        next(results)
    *_, last = results
    assert_same(last, run.reduce(reducers, source))
    assert starts_again in (None, bool(last.report.replays))


def test_the_steps_of_a_scan_are_those_of_the_whole_run(tmp_path):
    run = Arriving(tmp_path, trains=32, trains_per_file=8, steps=3, moving=True)
    by = [tm.Steps("motor"), tm.Pattern(["on", "off"])]
    reducers = {"mean": tm.MeanStd("det", by), "cells": tm.Collect("det.cellId", by[0])}
    *_, last = in_four_parts(run, reducers, source=with_motor)
    assert_same(last, run.reduce(reducers, with_motor))
    np.testing.assert_allclose(last["mean"]["motor"], run.truth.delays, atol=2e-3)


def test_a_scan_of_a_thousand_bins_is_followed_by_steps_but_one_of_more_is_refused(tmp_path):
    run = Arriving(tmp_path, trains=32, trains_per_file=8, steps=3)

    def profiles(opened, bins=1000):
        def profile(rows):
            return {"profile": rows.reshape(len(rows), -1)[:, :1] + np.arange(bins)}

        return with_motor(opened).apply_frames(profile, field="det")

    sides = tm.Pattern([0, 1])
    reducers = {"scan": ScanSums("profile", tm.Steps("motor"), ["on", "off"], sides, None, None)}
    *_, last = in_four_parts(run, reducers, source=profiles)
    assert_same(last, run.reduce(reducers, profiles))
    with pytest.raises(ValueError, match="a state for each train"):
        next(run.follow(reducers, source=lambda opened: profiles(opened, 2000)))


def test_corrected_frames_of_jungfrau_on_worker_processes(tmp_path):
    run = Arriving(tmp_path, detector="jungfrau", kind="raw")
    truth = run.truth
    constants = kernels.Constants(truth.offset, gain=truth.gain, layout="jungfrau", modules=[1, 2])

    def source(opened):
        corrected = tm.trains(JUNGFRAU(opened)).apply_frames(kernels.Correct(constants))
        return corrected.apply_frames(kernels.LitPixels(0.5))

    reducers = {"sum": tm.Sum(), "lit": tm.Collect("lit")}
    *_, last = in_four_parts(run, reducers, source=source, backend="processes", workers=2)
    assert_same(last, run.reduce(reducers, source))
    assert last.report.replays == []


class FlatSum(tm.Reducer):
    """Pixelwise, but with a state that no one else can cut."""

    pixelwise = True

    def state(self, field):
        return {"sum": tm.Slot((field.size,)), "shape": tm.Slot((0, *field.shape))}

    def update(self, state, batch):
        np.add.at(state["sum"], batch.group, batch.values.reshape(len(batch.values), -1))

    def merge(self, state, other):
        state["sum"] += other["sum"]

    def finish(self, state, groups):
        return {"sum": state["sum"].reshape(groups, *state["shape"].shape[2:])}


@pytest.mark.parametrize("reducer", [tm.MeanStd(by="cellId"), FlatSum()], ids=["cut", "flat"])
def test_updates_whose_plans_have_different_regions(run, tmp_path, reducer):
    results = []
    for strategy, parts in [("by_train", "S00000"), ("by_region", "S00001"), ("by_train", "")]:
        run.bring(parts)
        options = {
            "checkpoint": tmp_path / "job",
            "_tuning": Tuning(strategies=(strategy,), ranges=1),
        }
        *_, last = run.follow({"r": reducer}, source=AGIPD1M, **options)
        results.append(last)
    shares = [result.report.shares for result in results]
    if isinstance(reducer, FlatSum):
        assert "cannot be cut" in results[1].report.replays[0]
    else:
        assert (shares, results[-1].report.replays) == ([1, 3, 4], [])
    assert_same(results[-1], run.reduce({"r": reducer}, AGIPD1M))


@pytest.mark.parametrize(
    ("reducer", "advice"),
    [
        (tm.Median(), "tm.Histogram"),
        (tm.Quantile(q=0.1), "tm.MeanStd"),
        (tm.Write("o.h5"), "Collect"),
    ],
)
def test_a_reducer_that_cannot_grow_is_refused_at_the_call(tmp_path, reducer, advice):
    with pytest.raises(ValueError, match=advice):
        tm.follow({"r": reducer}, tmp_path / "absent")


def test_a_checkpoint_goes_on_where_the_loop_was_left(run, tmp_path):
    by_step = tm.Steps("motor", tolerance=0.01)
    reducers = {"mean": tm.MeanStd("det", by_step), "cells": tm.Collect("det.cellId")}
    options = {"source": with_motor, "checkpoint": tmp_path / "job"}
    run.bring("S00000", "S00001")
    results = run.follow(reducers, **options)
    next(results)
    with pytest.raises(tm.CheckpointError, match="Another call is using"):
        next(run.follow(reducers, **options))
    results.close()

    run.bring("")
    *_, last = run.follow(reducers, **options)
    expected = run.reduce(reducers, with_motor)
    assert_same(last, expected)
    assert (last.report.resumed, last.report.bytes_read) == (0.5, expected.report.bytes_read)
    *_, again = run.follow(reducers, **options)
    assert_same(again, expected)
    assert again.report.resumed == 1

    with pytest.raises(tm.CheckpointError, match="another job: seed changed"):
        next(run.follow(reducers, seed=1, **options))


def test_a_checkpoint_does_not_outlive_the_files_that_it_was_made_from(run, tmp_path):
    options = {"source": AGIPD1M, "checkpoint": tmp_path / "job"}
    run.bring("")
    list(run.follow(SUM, **options))
    shutil.rmtree(run.folder)
    other = Arriving(tmp_path / "other", run=1, seed=5)
    shutil.copytree(other.truth.folder, run.folder)
    *_, last = run.follow(SUM, **options)
    assert_same(last, run.reduce(SUM, AGIPD1M))
    assert "has changed" in last.report.replays[0]


def test_a_backlog_gives_results_on_the_way(run):
    run.bring("")
    pace = dataclasses.replace(QUICK, most_trains=6)
    results = list(run.follow({"m": tm.Collect(MOTOR)}, _pace=pace))
    assert [result.report.processed for result in results] == [6, 12, 16, 16]
    assert results[0].report.waiting == {"the next update": list(range(10006, 10016))}
    np.testing.assert_equal(results[-1]["m"]["value"].values, run.truth.position)


def test_trains_that_fail_follow_on_error_in_any_update(tmp_path):
    run = Arriving(tmp_path, detector="jungfrau")
    with h5py.File(run.named("JNGFR02-S00002")[0], "r+") as file:
        file[f"INSTRUMENT/{run.truth.sources[1]}/data/memoryCell"][:] = 9
    reducers = {"sum": tm.Sum(by="cellId")}
    with pytest.warns(RuntimeWarning, match="4 trains were skipped"):
        *_, last = in_four_parts(run, reducers, source=JUNGFRAU, on_error="skip")
        assert_same(last, run.reduce(reducers, JUNGFRAU, on_error="skip"))
    assert (list(last.report.skipped), last.report.replays) == ([10008, 10009, 10010, 10011], [])
    with pytest.raises(tm.DataError, match="disagree on data.memoryCell in train 10008"):
        list(run.follow(reducers, source=JUNGFRAU, idle=None))


def test_a_checkpoint_of_an_ordinary_job_draws_no_warning(run, tmp_path):
    run.bring("")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(run.follow({"sum": tm.Sum("det")}, source=with_motor, checkpoint=tmp_path / "job"))
