import functools
import os
import pickle
import re
import subprocess
import sys
import threading

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import trainmap as tm
from trainmap.functors.fingerprint.entries import differences, digest, fingerprint

SCRIPT = """
import dataclasses, functools, numba, numpy as np, trainmap as tm
LIMIT = 3
NAMES = {name: len(name) for name in {"a", "bb", "ccc", "dddd"}}

@tm.jit
def loop(x):
    return x * 11

@numba.njit
def plain_loop(x):
    return x * 13

@functools.lru_cache
def helper(x, power=2, *, shift=5):
    return x**power + shift + LIMIT + (x in {"p", "q", "r"}) + NAMES["a"]

@dataclasses.dataclass
class Scale:
    _factor: float
    BIAS = 17
    def __call__(self, x):
        return x * self._factor + self.extra + self.BIAS
    @functools.cached_property
    def extra(self):
        return 19

def make(dark):
    scale = functools.partial(Scale(0.25))
    def kernel(index, train_id, data):
        return [scale(helper(int(x))) - dark[1] for x in data] if data.size else loop(plain_loop(1))
    return kernel

source = tm.trains(np.arange(12).reshape(4, 3))[1:].roi(np.s_[:2]).apply(make(np.array([23, 29])))
"""


def build(text=SCRIPT):
    space = {"__name__": "__main__"}
    exec(text, space)
    return space


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("LIMIT = 3", "LIMIT = 4", "LIMIT in function helper changed from 3 to 4"),
        ("x * 11", "x * 12", "the code of function loop changed"),
        ("x * 13", "x + 13", "the code of function plain_loop changed"),
        ("power=2", "power=3", "the defaults of function helper"),
        ("shift=5", "shift=6", "the keyword defaults of function helper"),
        ("0.25", "0.5", "Scale._factor changed from 0.25 to 0.5"),
        ("BIAS = 17", "BIAS = 1", "class Scale.BIAS"),
        ("return 19", "return 18", "function extra"),
        ("29", "28", "dark in function kernel changed"),
        ("[1:]", "[:3]", "positions"),
        ("s_[:2]", "s_[1:]", "roi.index changed"),
        ("arange(12)", "arange(1, 13)", "trains.collection changed"),
    ],
)
def test_each_change_is_named(old, new, words):
    before, after = (
        fingerprint(build(text)["source"]) for text in (SCRIPT, SCRIPT.replace(old, new))
    )
    assert words in "; ".join(differences(before, after))


def test_comments_and_filled_caches_do_not_count():
    space = build("# A comment.\n\n" + SCRIPT)
    list(space["source"])
    space["loop"](1)
    assert differences(fingerprint(build()["source"]), fingerprint(space["source"])) == []


def test_other_processes_and_hash_seeds_agree():
    ending = (
        "from trainmap.functors.fingerprint.entries import *\nprint(digest(fingerprint(source)))"
    )
    command = [sys.executable, "-c", SCRIPT + ending]
    found = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert found.strip() == digest(fingerprint(build()["source"]))


def test_what_is_only_written_does_not_count():
    counts, log, both, calls = np.zeros(2), [], np.zeros(2), 0

    def kernel(index):
        nonlocal calls
        calls += 1
        counts[index] += 1
        log.append(index)
        both[0] = 0
        return both[1]

    before = fingerprint(kernel)
    kernel(0)
    assert fingerprint(kernel) == before
    both[1] = 1
    assert differences(before, fingerprint(kernel)) == ["both in function kernel changed"]


def test_helpers_in_the_users_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "beamline_helpers.py").write_text("GAIN = 2\ndef f(x):\n    return x * GAIN\n")
    import beamline_helpers

    def late(x):
        from beamline_helpers import f

        return f(x)

    functions = [lambda x: beamline_helpers.f(x), late]
    before = fingerprint(functions)
    beamline_helpers.GAIN = 3
    (tmp_path / "beamline_helpers.py").write_text("GAIN = 3\n")
    changes = differences(before, fingerprint(functions))
    assert "GAIN in function f changed from 2 to 3" in changes
    assert "the code of module beamline_helpers changed" in changes


def test_files_count_by_size_and_time(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = file["y"] = np.arange(4, dtype="<f4")
    source = tm.hdf5(tmp_path / "a.h5", "x")
    before = fingerprint(source)
    list(source)
    assert fingerprint(source) == fingerprint(pickle.loads(pickle.dumps(source))) == before
    assert fingerprint(tm.hdf5(tmp_path / "a.h5", "y")) != before
    os.utime(tmp_path / "a.h5", (1, 1))
    [change] = differences(before, fingerprint(source))
    assert change.startswith(f"file {tmp_path / 'a.h5'} changed from")


def test_values_that_differ_have_different_digests(tmp_path):
    np.save(tmp_path / "m.npy", np.arange(6))
    mapped, grid = np.load(tmp_path / "m.npy", mmap_mode="r"), np.arange(4).reshape(2, 2)
    values = [
        *(1, 1.0, True, "1", (1,), [1], {1}, {1: 1}, {1: 2}, np.int8(1), None, slice(1)),
        *(grid, grid.T, grid.ravel(), grid.astype("u8"), np.ma.masked_equal(grid, 1)),
        *(mapped[:3], mapped[3:], np.sum, np.max, np.add, np.subtract, len, "a".join, "b".join),
        *(pd.DataFrame(grid), pd.DataFrame(grid.T), pd.DataFrame(grid, columns=["a", "b"])),
        *(xr.DataArray(grid), xr.DataArray(grid.T), xr.DataArray(grid, dims=["a", "b"])),
        *(np.random.default_rng(1), np.random.default_rng(2), threading.Lock()),
        *(
            functools.partial(max, 1),
            functools.partial(max, 2),
            np.vectorize(abs),
            np.vectorize(len),
        ),
        *([np.array([n]) for n in range(99)], [np.array([n % 98]) for n in range(99)]),
        *(tm.Sum("a"), tm.Sum("b"), tm.Sum("a", by="b"), tm.MeanStd("a")),
    ]
    seen = {}
    for value in [*values, re.compile("a"), re.compile("b")]:
        assert seen.setdefault(digest(fingerprint([value])), value) is value
    assert fingerprint(np.dtype("f4").newbyteorder("<")) == fingerprint(np.dtype("f4"))
    assert fingerprint(grid.T) == fingerprint(grid.T.copy())


def test_deep_and_circular_values():
    deep = circle = []
    for _ in range(3000):
        deep = [deep, deep]
    before = fingerprint(deep)
    circle.append(deep)
    assert fingerprint(deep) != before


def test_keys_that_hold_their_set_and_containers_that_recur():
    class Node:
        def __init__(self, value):
            self.value, self.peers = value, {self}

    assert fingerprint(Node(1).peers) == fingerprint(Node(1).peers) != fingerprint(Node(2).peers)
    one, two = {1}, {2}
    assert fingerprint([one, two, one]) != fingerprint([one, two, two])
