import numpy as np
import pytest
from leaks import wait_until

import trainmap as tm

LOCAL = ["processes", "threads", "serial"]


def test_workers_do_not_share_the_global_random_stream():
    np.random.seed(0)
    draws = tm.alloc(3)

    def kernel(index, train_id, data):
        draws[index] = np.random.random()
        wait_until(draws.all)

    tm.map(kernel, range(3), workers=3)
    assert len({*draws, np.random.random()}) == 4


def test_rng_follows_the_seed_and_the_train():
    source = tm.trains(np.zeros(9), train_ids=1000 + np.arange(9))

    def draws(source, **options):
        out = tm.alloc((len(source), 2))

        def kernel(index, train_id, data):
            out[index] = tm.rng().random(), tm.rng().random()

        tm.map(kernel, source, **options)
        return out

    first = draws(source[:9], workers=1)
    assert len(np.unique(first)) == 18
    for backend in LOCAL:
        assert (draws(source[:9], workers=3, backend=backend) == first).all()
    assert not np.isin(draws(source[:9], seed=1), first).any()
    twice = draws(source[[4, 4]])
    assert (twice[0] == first[4]).all() and (twice[1] != first[4]).all()
    stepped = source.apply(lambda *train: tm.rng().random())[[4, 4]]
    assert len({*(data for _, _, data in stepped), *twice.ravel()}) == 6
    with pytest.raises(RuntimeError, match="inside a kernel"):
        tm.rng()
