"""Dask workers that come, go and die. The common cases are in test_every_backend.py."""

import os
import signal
import threading
import time

import backend_suite
import h5py
import numpy as np
import psutil
import pytest
from clusters import dask_client

import trainmap as tm
from trainmap.backends.choose import choose_backend
from trainmap.workers.options import Options

dask = pytest.importorskip("dask")
VALUES = 1.1 ** np.arange(64)
ALL = {"all": tm.Collect(), "sum": tm.Sum()}


@pytest.fixture(scope="module")
def cluster_client():
    with dask_client(2) as client:
        yield client


@pytest.fixture
def client(cluster_client):
    cluster_client.wait_for_workers(2, timeout=120)
    yield cluster_client
    until(lambda: leftovers(cluster_client) == [])


def leftovers(client):
    def on_scheduler(dask_scheduler):
        notes = [key for key in dask_scheduler.task_metadata if "trainmap" in key]
        return [*dask_scheduler.tasks, *notes]

    def on_worker(dask_worker):
        threads = [thread.name for thread in threading.enumerate() if "trainmap" in thread.name]
        files = [file.path for file in psutil.Process().open_files() if file.path.endswith(".h5")]
        return [*dask_worker.data, *threads, *files]

    found = client.run(on_worker, on_error="ignore").values()
    return client.run_on_scheduler(on_scheduler) + [item for items in found for item in items]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_counted_once(result, values=VALUES):
    assert result["all"]["value"].values.tolist() == values.tolist()
    assert result["sum"]["count"] == len(values)


def test_the_job_is_loaded_once_by_each_worker_and_files_are_closed(client, tmp_path):
    class Constants:
        def __getstate__(self):
            return {"log": tmp_path / "loads"}

        def __setstate__(self, state):
            with open(state["log"], "a") as file:
                print(os.getpid(), file=file)

    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("values", data=VALUES, compression="lzf")
    constants = Constants()
    source = tm.hdf5(tmp_path / "in.h5", "values")
    report = tm.map(lambda *_: time.sleep(0.002) or constants, source, backend=client)
    assert (report.backend, report.workers, report.processed) == ("dask", 2, 64)
    assert sorted(np.loadtxt(tmp_path / "loads", int)) == sorted(client.run(os.getpid).values())
    h5py.File(tmp_path / "in.h5", "a").close()


def test_ctrl_c_cancels_and_leaves_the_client_usable(client, tmp_path):
    def kernel(index, train_id, data):
        (tmp_path / str(index)).touch()
        time.sleep(0.05)

    def interrupt():
        until(lambda: any(tmp_path.iterdir()))
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            tm.map(kernel, np.arange(256_000), backend=client)
    finally:
        signal.signal(signal.SIGINT, before)
    until(lambda: leftovers(client) == [])
    assert len(list(tmp_path.iterdir())) < 1000  # Less than one share.
    assert_counted_once(tm.reduce(ALL, VALUES, backend=client))


def test_the_client_outlives_many_calls_that_end_while_results_arrive(client):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    def kernel(index, train_id, data):
        if index == 3:
            os.kill(caller, signal.SIGINT)
        time.sleep(0.005)

    caller = os.getpid()
    try:
        for _ in range(25):
            with pytest.raises(KeyboardInterrupt):
                tm.map(kernel, np.arange(25_600), backend=client)
            assert tm.reduce({"s": tm.Sum()}, np.arange(4), backend=client)["s"]["sum"] == 6
    finally:
        signal.signal(signal.SIGINT, before)


def test_the_shares_of_a_killed_worker_count_once(client, tmp_path):
    def kernel(index, train_id, data):
        if index == 30 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return data

    source = tm.trains(VALUES).apply(kernel)
    result = tm.reduce(ALL, source, backend=client)
    assert "died or left the Dask cluster" in result.report.replays[0]
    assert_counted_once(result)
    assert result["sum"]["sum"] == tm.reduce(ALL, source, backend="serial")["sum"]["sum"]


def test_a_kernel_does_not_run_twice_unless_it_may(client, tmp_path):
    def kernel(index, train_id, data):
        with open(tmp_path / "calls", "a") as file:
            print(index, file=file)
        if index == 30:
            os._exit(1)

    with pytest.raises(tm.WorkerDied, match="died or left"):
        tm.map(kernel, VALUES, backend=client)
    calls = np.loadtxt(tmp_path / "calls", int).tolist()
    assert len(calls) == len(set(calls))


def deadly(path):
    def kernel(index, train_id, data):
        if index == 30:
            with open(path, "a") as file:
                file.write("x")
            os._exit(1)
        return data

    return tm.trains(VALUES).apply(kernel)


def test_a_train_that_kills_every_worker_is_named(client, tmp_path):
    with pytest.raises(tm.WorkerDied, match="index 30, train 30.*tried 2 times"):
        tm.reduce(ALL, deadly(tmp_path / "deaths"), backend=client, retries=1)
    assert (tmp_path / "deaths").read_text() == "xx"


def test_a_train_that_kills_every_worker_can_be_skipped(client, tmp_path):
    with pytest.warns(RuntimeWarning, match="1 train was skipped"):
        result = tm.reduce(ALL, deadly(tmp_path / "deaths"), backend=client, on_error="skip")
    assert list(result.report.skipped) == [30]
    assert_counted_once(result, np.delete(VALUES, 30))


def test_workers_join_and_leave(tmp_path):
    def kernel(index, train_id, data):
        (tmp_path / f"{os.getpid()} {tm.worker_id()}").touch()
        while index and len(list(tmp_path.iterdir())) < 4:  # Until each thread has had a share.
            time.sleep(0.01)
        return data

    with dask_client(0, threads=2) as client:
        patience = dask.config.set({"distributed.scheduler.no-workers-timeout": "200ms"})
        with patience, pytest.raises(TimeoutError, match="No worker has joined"):
            tm.reduce(ALL, VALUES, backend=client)

        def grow():
            client.cluster.scale(1)
            until(lambda: any(tmp_path.iterdir()))
            client.cluster.scale(2)

        threading.Thread(target=grow).start()
        for result in tm.watch(ALL, tm.trains(VALUES).apply(kernel), backend=client, every=0):
            if result.coverage == 10 / 64:
                client.cluster.scale(1)
                until(lambda: len(client.nthreads()) == 1)
        assert_counted_once(result)
        assert {path.name[-1] for path in tmp_path.iterdir()} == set("0123")

        def kill_for_good(index, train_id, data):
            os._exit(1)

        until(lambda: len(client.cluster.workers) == 1)
        [nanny] = client.cluster.workers.values()
        nanny.process.on_exit = lambda *_: None  # So it starts no other.
        patience = dask.config.set({"distributed.scheduler.no-workers-timeout": "200ms"})
        with patience, pytest.raises(tm.WorkerDied, match="It was the last"):
            tm.map(kill_for_good, VALUES, backend=client, idempotent=True)
    with pytest.raises(ConnectionError, match="closed"):
        tm.reduce(ALL, VALUES, backend=client)


def test_the_smallest_limit_on_a_workers_memory_is_known():
    def worker_memory(backend):
        return choose_backend(Options(backend=backend)).worker_memory

    # Unless it is asked for all, the scheduler tells of five workers.
    with dask_client(6, processes=False, protocol="tcp", memory_limit=0) as client:
        assert worker_memory(client) is worker_memory("processes") is None
        for workers, limit in ((7, "4 GB"), (8, "3 GB")):
            client.cluster.new_spec["options"]["memory_limit"] = limit
            client.cluster.scale(workers)
            client.wait_for_workers(workers)
        assert worker_memory(client) == 3 * 10**9


def test_workers_may_be_threads_of_the_caller(tmp_path):
    tm.map(lambda *_: None, [1], backend="serial")  # This thread has had a say on BLAS.
    with dask_client(2, threads=2, processes=False, protocol="tcp") as client:
        backend_suite.workers_have_one_blas_thread(backend_suite.Site(client, tmp_path))
        backend_suite.logs_and_warnings_reach_the_caller(backend_suite.Site(client, tmp_path))
