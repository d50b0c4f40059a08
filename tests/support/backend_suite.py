"""What every back end must do. Under MPI each rank runs these cases, and rank 0 checks them."""

import dataclasses
import logging
import os
import sys
import threading
import traceback
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
import threadpoolctl

import trainmap as tm
from trainmap import kernels

IDS = np.arange(100, 140)
# Of such different sizes that another order of additions gives other bits.
VALUES = np.random.default_rng(1).normal(size=(40, 5)) * 10.0 ** (IDS % 13)[:, None]
EVERYWHERE, ON_CLUSTERS = [], []


def everywhere(case):
    EVERYWHERE.append(case)
    return case


def on_clusters(case):
    ON_CLUSTERS.append(case)
    return case


@dataclasses.dataclass
class Site:
    """A back end with two workers, a folder, and whether this process gets the results."""

    backend: object
    folder: Path
    leads: bool = True

    def reduce(self, reducers, source, **options):
        result = tm.reduce(reducers, source, backend=self.backend, workers=2, **options)
        assert (result is not None) == self.leads
        return result

    def map(self, kernel, source, **options):
        return tm.map(kernel, source, backend=self.backend, workers=2, **options)

    def collect(self, kernel):
        result = self.reduce({"all": tm.Collect()}, numbers().apply(kernel))
        return result and result["all"]["value"].values


def numbers():
    return tm.trains(VALUES, train_ids=IDS)


def assert_same_bits(result, expected):
    assert list(result) == list(expected)
    for name in expected:
        for key, variable in expected[name].variables.items():
            assert result[name][key].values.tobytes() == variable.values.tobytes(), (name, key)


@everywhere
def same_bits_for_arrays(site):
    scale = np.linspace(1, 2, 5000)
    source = tm.trains({"x": numbers(), "group": tm.trains(IDS % 3, train_ids=IDS)})
    source = source.apply(lambda i, t, data: {"y": data["x"][0] * scale + tm.rng().random()})
    reducers = {"sum": tm.Sum("x"), "y": tm.MeanStd("y", by="group"), "all": tm.Collect("y")}
    if result := site.reduce(reducers, source, seed=3):
        assert result.report.shares > 4
        assert_same_bits(result, tm.reduce(reducers, source, seed=3, backend="serial"))
        np.testing.assert_allclose(result["sum"]["sum"], VALUES.sum(0), rtol=1e-12)


@everywhere
def same_bits_for_groups_that_shares_own(site):
    path, source = site.folder / "frames.h5", None
    frames = np.random.default_rng(2).normal(size=(96, 256, 256)).astype(np.float32)
    reducers = {"dark": tm.MeanStd("frames", by="cell")}
    if site.leads:
        with h5py.File(path, "w") as file:
            file.create_dataset("frames", data=frames, chunks=(1, 256, 256))
        source = tm.trains({"frames": tm.hdf5(path, "frames"), "cell": np.arange(96) % 24})
    if result := site.reduce(reducers, source):
        assert "by cell" in repr(tm.plan(reducers, source))
        assert_same_bits(result, tm.reduce(reducers, source, backend="serial"))
        np.testing.assert_allclose(result["dark"]["mean"][5], frames[5::24].mean(0), atol=1e-5)
        h5py.File(path, "a").close()


@everywhere
def same_bits_for_a_detector_run(site):
    def source():
        shape = {"modules": 2, "module_shape": (16, 8), "rate": 0.5}
        run = tm.testing.write_run(site.folder / "run", kind="photons", gaps=True, **shape)
        return tm.trains(run.folder).select((run.sources[1], run.key))

    reducers, frames = {"sum": tm.Sum(), "all": tm.Collect()}, site.leads and source()
    if result := site.reduce(reducers, frames):
        expected = tm.reduce(reducers, frames, backend="serial")
        assert_same_bits(result, expected)
        assert result.report.missing == expected.report.missing != []


@everywhere
def map_calls_the_kernel_once_for_each_train(site):
    path, ticks = site.folder / "calls", []

    def kernel(index, train_id, data):
        with open(path, "a") as file:
            file.write(f"{train_id} {tm.worker_id()}\n")

    if report := site.map(kernel, numbers(), progress=lambda *tick: ticks.append(tick)):
        calls = np.loadtxt(path, int)
        assert sorted(calls[:, 0]) == IDS.tolist()
        assert set(calls[:, 1]) <= {0, 1}
        assert report.processed == 40
        assert ticks == sorted(ticks)
        assert ticks[-1] == (40, 40)


@everywhere
def an_error_comes_back_with_its_train(site):
    def kernel(index, train_id, data):
        if train_id == 117:
            raise KeyError("no such cell")
        return data

    with pytest.raises(KeyError, match="no such cell") as caught:
        site.collect(kernel)
    assert "index 17, train 117" in caught.value.__notes__[0]
    assert 'raise KeyError("no such cell")' in "".join(traceback.format_exception(caught.value))


@everywhere
def a_mistake_in_planning_is_raised(site):
    with pytest.raises(KeyError, match="no field 'typo'"):
        site.reduce({"sum": tm.Sum("typo")}, numbers())


@everywhere
def trains_are_skipped_and_dropped(site):
    def kernel(index, train_id, data):
        return None if index == 9 else data / int(train_id not in (100, 131)) * (1 // (index != 5))

    with warnings.catch_warnings(record=True) as caught, np.errstate(divide="raise"):
        warnings.simplefilter("always")
        result = site.reduce({"all": tm.Collect()}, numbers().apply(kernel), on_error="skip")
    if result:
        assert list(result.report.skipped) == [100, 105, 131]
        assert result.report.dropped == [109]
        assert "3 trains were skipped" in str(caught[-1].message)
        assert (result["all"]["value"] == np.delete(VALUES, [0, 5, 9, 31], 0)).all()


@everywhere
def logs_and_warnings_reach_the_caller(site):
    def kernel(index, train_id, data):
        logging.getLogger("suite").debug("too fine")
        logging.getLogger("suite").info("saw %d", train_id)
        if index == 4:
            warnings.warn("odd train", UserWarning, stacklevel=1)

    records, logger, handler = [], logging.getLogger("suite"), logging.Handler()
    handler.emit = records.append
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            site.map(kernel, numbers())
    finally:
        logger.removeHandler(handler)
    if site.leads:
        found = sorted((record.train_id, record.getMessage()) for record in records)
        assert found == [(train_id, f"saw {train_id}") for train_id in IDS]
        assert [w.message.train_id for w in caught if w.category is UserWarning] == [104]
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="odd train"):
        warnings.simplefilter("error", UserWarning)
        site.map(kernel, numbers()[4:5].apply(lambda i, t, data: kernel(4, t, data)))


@everywhere
def workers_have_one_blas_thread(site):
    def kernel(index, train_id, data):
        pools = threadpoolctl.threadpool_info() if index == 39 else []
        return max((pool["num_threads"] for pool in pools), default=1)

    if (found := site.collect(kernel)) is not None:
        assert (found == 1).all()


@everywhere
def watch_can_be_left_and_its_checkpoint_resumed(site):
    reducers, path = {"sum": tm.Sum()}, site.folder / "sum.ckpt"
    options = {"backend": site.backend, "workers": 2, "checkpoint": path, "every": 0}
    seen = []
    for result in tm.watch(reducers, numbers(), **options):
        seen.append(int(result["sum"]["count"][0]))
        if result.coverage >= 0.5:
            break
    if result := site.reduce(reducers, numbers(), checkpoint=path):
        assert seen == [5, 10, 15, 20]
        assert result.report.resumed == 0.5
        assert_same_bits(result, tm.reduce(reducers, numbers(), backend="serial"))


@everywhere
def write_streams_rows_in_order(site):
    path = site.folder / "out.h5"
    source = tm.trains(np.arange(12.0)).apply(lambda i, t, data: np.full(1 << 18, data))
    if site.reduce({"out": tm.Write(path)}, source):
        with h5py.File(path) as file:
            assert file["data"][:, -1].tolist() == file["trainId"][:].tolist() == list(range(12))


@on_clusters
def events_go_to_a_file_and_back_to_frames(site):
    rng = np.random.default_rng(0)
    counts = np.where(rng.random((24, 9, 8)) < 0.1, np.nan, rng.poisson(0.3, (24, 9, 8)))
    counts[4:8] = 0
    frames, path = tm.trains(counts, rows_per_train=4), site.folder / "list.h5"
    events = tm.trains({"list": kernels.photon_list(frames), "i0": frames.roi(np.s_[0, 0])})
    write = tm.Write(path, {"pixel": "list.pixel", "photons": "list.photons"})
    reducers = {"i0": tm.Collect("i0"), "sum": tm.Sum("list.photons", by=tm.Pattern([0, 1]))}
    if result := site.reduce({**reducers, "out": write._with_sizes(small_shares=0)}, events):
        expected = tm.reduce(reducers, events, backend="serial")
        assert all(result[name].equals(expected[name]) for name in reducers)
    if result := site.reduce({"all": tm.Collect()}, kernels.to_frames(tm.hdf5(path))):
        np.testing.assert_array_equal(result["all"]["value"], counts)
    rings = np.ones((9, 8), int)
    if result := kernels.xpcs(tm.hdf5(path), rings, backend=site.backend, workers=2):
        expected = kernels.xpcs(frames, rings, backend="serial")
        np.testing.assert_allclose(result["xpcs"]["g2"], expected["xpcs"]["g2"], rtol=1e-12)


@everywhere
def an_empty_source_gives_an_empty_result(site):
    if result := site.reduce({"all": tm.Collect()}, numbers()[:0]):
        assert result["all"]["value"].shape == (0, 5)


@on_clusters
def local_classes_and_compiled_loops_travel(site):
    class Saturated(Exception):
        pass

    @tm.jit
    def total(values):
        return values[0] + values[1]

    def kernel(index, train_id, data):
        raise Saturated(total(data) == data[0] + data[1])

    with pytest.raises(Saturated if site.leads else Exception, match="True"):
        site.map(kernel, numbers(), only=3)


@on_clusters
def a_shared_array_is_refused_before_any_work(site):
    total, started = tm.alloc(40), site.folder / "started"

    def kernel(index, train_id, data):
        started.touch()
        total[index] = 1

    with pytest.raises(ValueError, match="through 'total'.*tm.Collect"):
        site.map(kernel, numbers())
    assert not started.exists()


@on_clusters
def shared_memory_may_be_a_source(site):
    if result := site.reduce({"sum": tm.Sum()}, tm.alloc((8, 2), fill=3)):
        assert result["sum"]["sum"].values.tolist() == [24, 24]


@on_clusters
def a_write_to_an_ordinary_array_is_refused(site):
    plain = np.zeros(40)

    def kernel(index, train_id, data):
        plain[index] = index == 22

    with pytest.raises(tm.KernelError if site.leads else Exception, match="'plain'.*tm.alloc"):
        site.map(kernel, numbers())


@on_clusters
def what_cannot_travel_is_explained(site):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="must pickle"):
        site.map(lambda index, train_id, data: lock, numbers())
    with pytest.raises(TypeError, match="cannot pickle"):
        site.collect(lambda index, train_id, data: threading.Lock())
    with pytest.raises(ValueError, match="timeout= must be able to end a worker"):
        site.map(print, numbers(), timeout=5)
    with pytest.raises(tm.KernelError, match="SystemExit: 3"):
        site.map(lambda index, train_id, data: sys.exit(3), numbers())


@on_clusters
def a_file_that_a_node_cannot_see_is_named(site):
    path, source, before = "/proc/self/cwd/near.h5", None, os.getcwd()
    try:
        if site.leads:
            os.chdir(site.folder)  # So the path leads to the file in this process alone.
            with h5py.File(path, "w") as file:
                file["values"] = VALUES
            source = tm.hdf5(path, "values")
        with pytest.raises(tm.DataError, match=f"node {os.uname().nodename} cannot see {path}"):
            site.reduce({"sum": tm.Sum()}, source, on_error="skip")
    finally:
        os.chdir(before)
