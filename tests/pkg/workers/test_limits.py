"""Sizes that an argument claims are refused before anything of that size is built."""

import numpy as np
import pytest

import trainmap as tm


@pytest.mark.parametrize("backend", ["processes", "threads"])
def test_too_many_workers_are_refused(backend):
    with pytest.raises(ValueError, match="workers=1000000000000 is above the limit of 4096"):
        tm.map(print, [1], workers=10**12, backend=backend)
    assert tm.map(lambda *train: None, [1], workers=4096, backend=backend).processed == 1


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: tm.alloc(101 << 20, np.uint8, fill=1),
        lambda: tm.alloc(1 << 20, np.uint8, per_worker=101),
        lambda: tm.alloc(like=np.broadcast_to(0.0, (1 << 20, 13))),
        lambda: tm.alloc(1 << 32, np.uint8, per_worker=np.int64(1 << 32)),
        lambda: tm.PashaContext(1).alloc(shape=101 << 20, dtype=np.uint8),
    ],
)
def test_a_shared_array_must_fit_the_memory(allocate, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    with pytest.raises(MemoryError, match="This process may use 105 MB"):
        allocate()
    assert tm.alloc(100 << 20, np.uint8).nbytes == 100 << 20


def test_data_in_the_place_of_a_shape_is_not_walked_through():
    with pytest.raises(ValueError, match="at most 64 axes.*like="):
        tm.alloc(range(10**15))
