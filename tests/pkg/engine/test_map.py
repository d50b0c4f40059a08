import os
import threading

import numpy as np
import pytest
import threadpoolctl
from leaks import run, wait_until

import trainmap as tm
from trainmap.functors.runtime import machine

LOCAL = ["processes", "threads", "serial"]


@pytest.mark.parametrize("backend", LOCAL)
@pytest.mark.parametrize("trains", [0, 1, 1000])
def test_each_train_is_mapped_once(backend, trains):
    calls = tm.alloc(trains, int, per_worker=5)

    def kernel(index, train_id, data):
        calls[tm.worker_id(), index] += train_id == index == data

    report = tm.map(kernel, np.arange(trains), workers=5, backend=backend)
    assert (calls.sum(axis=0) == 1).all() and report.processed == report.trains == trains


def test_the_report_lists_missing_and_dropped_trains():
    source = tm.trains(np.arange(3), rows_per_train=[1, 0, 1, 1], train_ids=[5, 6, 7, 8])
    source = source.apply(lambda index, train_id, data: None if train_id == 7 else data)
    for report in (tm.map(lambda *train: None, source), tm.reduce({"s": tm.Sum()}, source).report):
        assert (report.processed, report.missing, report.dropped) == (2, [6], [7])
        assert list(report.times) == [
            "planning",
            "reading",
            "decoding",
            "kernel",
            "merging",
            "idling",
        ]


def test_a_free_worker_takes_the_rest():
    done = tm.alloc(60, bool)

    def kernel(index, train_id, data):
        if index == 0:
            wait_until(done[1:].all)
        done[index] = True

    tm.map(kernel, range(60), workers=2)
    assert done.all()


@pytest.mark.parametrize("backend", LOCAL)
def test_a_kernel_may_change_or_keep_its_data(backend):
    rows = np.arange(40.0).repeat(1 << 17).reshape(40, -1)
    own = threading.local()

    def kernel(index, train_id, data):
        data += 1
        kept = vars(own)
        kept[index] = data[:5]
        assert all((piece == at + 1).all() for at, piece in list(kept.items()))

    tm.map(kernel, rows, backend=backend, workers=2)
    assert rows[:, 0].tolist() == list(range(40))


@pytest.mark.parametrize("backend", LOCAL)
def test_blas_has_one_thread_in_a_kernel_and_its_own_after(backend):
    def threads():
        return [library["num_threads"] for library in threadpoolctl.threadpool_info()]

    seen = tm.alloc(2, int)
    with threadpoolctl.threadpool_limits(2):
        before = threads()
        tm.map(lambda index, *_: seen.__setitem__(index, max(threads())), range(2), backend=backend)
        assert threads() == before
    assert seen.tolist() == [1, 1]


def test_alloc():
    assert tm.alloc(2).dtype == np.float64 and tm.alloc((0, 3)).shape == (0, 3)
    assert tm.alloc((2, 2), int, fill=[1, 2], per_worker=3).tolist() == [[[1, 2], [1, 2]]] * 3
    assert tm.alloc(like=np.ones(2, np.int8)).dtype == np.int8
    assert np.signbit(tm.alloc(1, fill=-0.0)[0])
    for arguments in ({"dtype": int, "fill": np.nan}, {"per_worker": True}, {"dtype": object}):
        with pytest.raises((ValueError, TypeError)):
            tm.alloc(3, **arguments)
    with pytest.raises(MemoryError, match="bytes"):
        tm.alloc((1 << 40, 1 << 40))


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"workers": 1.5}, {"backend": "gpu"}, {"on_error": "ignore"}, {"timeout": 0}],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tm.map(print, [1], **options)


def test_default_workers_follow_affinity_and_slurm(monkeypatch):
    assert tm.default_workers() <= len(os.sched_getaffinity(0))
    out, _ = run("""
        import os, trainmap as tm
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(tm.default_workers())
    """)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert int(out) == tm.default_workers() == 1


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000",
            "sys/fs/cgroup/job/cpu.max": "150000 100000",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/memory.max": "1000",
        },
        {
            "proc/self/cgroup": "2:cpu,cpuacct:/job\n1:memory:/outside/the/container",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "150000",
            "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
        },
    ],
)
def test_cgroup_limits(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(machine.cpu_quotas(tmp_path)) == [1.5] and machine.default_memory(tmp_path) == 800
