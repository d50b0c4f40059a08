"""What the tests of dataflow steps share."""

import numpy as np
import pytest

import trainmap as tm


def values(source):
    return [data for _, _, data in source]


def lists(source, field=None):
    return [(data if field is None else data[field]).tolist() for data in values(source)]


def everything(index, train_id, data):
    return True


def outer():
    a = tm.trains(np.arange(4), train_ids=[10, 11, 12, 13])
    b = tm.trains(np.array([5, 7]), train_ids=[10, 12])
    return tm.trains({"a": a, "b": b}, join="outer")


@pytest.fixture(params=["functor", "stream"])
def kind(request):
    return (lambda source: source) if request.param == "functor" else tm.Functor.stream
