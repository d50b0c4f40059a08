"""``memory=`` holds. NumPy reports its arrays to tracemalloc, which gives the true peak."""

import gc
import tracemalloc

import h5py
import numpy as np
import pytest
from tuned import Tuned

import trainmap as tm
from trainmap.reducers.state import State

SHAPE = (256, 128, 128)
FRAMES = np.random.default_rng(0).integers(0, 4, SHAPE).astype(np.uint16)
SMALL_BLOCKS = Tuned(block_bytes=128 << 10, large_kept=1 << 20, decoded_bytes=1 << 20)


def traced_peak(tuned, job, source, memory):
    tuned.reduce(job, source[:2], backend="serial")  # Imports and compiled code are not the call's.
    tracemalloc.start()
    try:
        result = tuned.reduce(job, source, backend="serial", memory=memory)
        return tracemalloc.get_traced_memory()[1], result
    finally:
        tracemalloc.stop()


def stack(folder, chunks):
    with h5py.File(folder / "frames.h5", "w") as file:
        file.create_dataset("data", data=FRAMES, chunks=chunks, compression="gzip")
    return tm.hdf5(folder / "frames.h5", "data")


def labelled(cells):
    return tm.trains({"data": FRAMES, "cell": np.arange(len(FRAMES)) % cells})


JOBS = {
    "merged groups": (tm.MeanStd(by="cell"), "40 MB"),
    "a median": (tm.Median(), "3 MB"),
    "kept rows": (tm.Collect(), "40 MB"),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_plan_bounds_the_peak(name):
    (reducer, memory), source = JOBS[name], labelled(16)
    planned = SMALL_BLOCKS.plan({"x": reducer}, source, backend="serial", memory=memory)
    peak, _ = traced_peak(SMALL_BLOCKS, {"x": reducer}, source, memory)
    assert planned.peak_memory <= planned.memory
    assert peak < planned.peak_memory + 500_000


@pytest.mark.parametrize("chunks", [(256, 1, 128), (256, 32, 32)])
def test_chunks_that_span_the_frames_count_and_are_decoded_once(tmp_path, chunks):
    source, job = stack(tmp_path, chunks), {"s": tm.Sum()}
    assert SMALL_BLOCKS.strategies(job, source) == {"s": "by_region"}
    planned = SMALL_BLOCKS.plan(job, source, backend="serial", memory="5 MB")
    assert planned.bytes_to_read == FRAMES.nbytes
    peak, result = traced_peak(SMALL_BLOCKS, job, source, "5 MB")
    np.testing.assert_array_equal(result["s"]["sum"], FRAMES.sum(axis=0))
    assert peak < planned.peak_memory + 500_000 < FRAMES.nbytes


def test_a_call_frees_its_states_without_the_garbage_collector():
    job, source = {"x": tm.MeanStd(by="cell")}, labelled(8)
    tm.reduce(job, source[:2], backend="serial")
    gc.disable()
    tracemalloc.start()
    try:
        tm.reduce(job, source, backend="serial")
        assert tracemalloc.get_traced_memory()[0] < 1e6
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_state_leaves_a_much_larger_buffer_to_the_reads():
    address = tm.scratch((24 << 20,), np.uint8).ctypes.data
    state = State(tm.Sum(), {"sum": tm.Slot((1 << 20,))}, groups=1, rows=0, limit=np.inf)
    assert tm.scratch((24 << 20,), np.uint8).ctypes.data == address and not state.keys


def test_a_chunk_that_cannot_fit_is_refused(tmp_path):
    with pytest.raises(MemoryError, match=r"needs .* MB.*decodes chunks of 8.39 MB"):
        tm.reduce({"s": tm.Sum()}, stack(tmp_path, SHAPE), memory="10 MB")


def test_the_labels_of_many_rows_count():
    rows = {
        "data": np.ones(4_000_000, np.uint8),
        "cell": np.tile(np.arange(50, dtype="u2"), 80_000),
    }
    source = tm.trains({name: tm.trains(each, rows_per_train=2000) for name, each in rows.items()})
    job = {"s": tm.Sum(by="cell")}
    with pytest.raises(MemoryError, match="labels of 4,000,000 rows need 16 MB"):
        tm.plan(job, source, memory="10 MB")
    planned = SMALL_BLOCKS.plan(job, source, backend="serial", memory="40 MB").peak_memory
    peak, result = traced_peak(SMALL_BLOCKS, job, source, "40 MB")
    assert result["s"]["sum"].values.tolist() == [80_000] * 50
    assert planned > 12e6 and peak < 40e6


def test_each_worker_adds_its_share_until_the_budget_is_spent():
    job, source = {"m": tm.MeanStd()}, tm.trains(np.broadcast_to(np.float32(1), (10**6, 256, 256)))
    one, two = (tm.plan(job, source, workers=n, memory="10 GB") for n in (1, 2))
    state = 5 * 8 * 256 * 256
    assert two._room.share_bytes >= 2 * state + (4 << 20)
    assert one.peak_memory >= one._room.share_bytes + state
    tight = tm.plan(job, source, workers=256, memory="200 MB")
    assert 1 < tight.workers <= 200e6 // tight._room.share_bytes and tight.peak_memory <= 200e6


def test_a_share_must_fit_a_dask_workers_own_limit():
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "processes": False, "protocol": "tcp"}
    job = {"c": tm.Covariance()}, np.ones((4, 3000))
    with (
        distributed.LocalCluster(n_workers=1, memory_limit="100 MB", **local) as cluster,
        distributed.Client(cluster) as client,
        pytest.raises(MemoryError, match="a worker's own limit is 100 MB"),
    ):
        tm.plan(*job, backend=client)
