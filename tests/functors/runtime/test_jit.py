"""A compiled loop never runs with an old global or helper, and needs no usable cache."""

import importlib
import os
import pkgutil
import subprocess
import sys

import numba
import numpy as np
import pytest

import trainmap as tm
from trainmap import kernels, reducers
from trainmap.functors import columns, h5
from trainmap.functors.runtime import jit

SCRIPT = """
import resource, sys, numpy as np, trainmap as tm, helpers
GAIN = float(sys.argv[1])
if sys.argv[2:]:  # As on a full disk, files can be made but not written to.
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

@tm.jit
def scale(x):
    return helpers.shift(x) * GAIN

print(scale(1.0), sum(scale._compiled.stats.cache_hits.values()))
"""


def test_the_cache_on_disk_serves_only_the_same_code(tmp_path):
    def run(*arguments, offset=1):
        helpers = f"import trainmap as tm\n@tm.jit\ndef shift(x): return x + {offset}"
        (tmp_path / "helpers.py").write_text(helpers)
        command = [sys.executable, "-B", tmp_path / "job.py", *arguments]
        options = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "compiled")}
        return subprocess.check_output(command, env=options, text=True).split()

    (tmp_path / "job.py").write_text(SCRIPT)
    assert run("1", "full") == ["2.0", "0"]
    assert run("1") == ["2.0", "0"]
    assert run("5") == ["10.0", "0"]
    assert run("1", offset=2) == ["3.0", "0"]
    for index in tmp_path.rglob("*.nbi"):
        index.write_bytes(b"")
    assert run("1") == ["2.0", "0"]
    assert run("1") == ["2.0", "1"]


def test_code_that_another_process_has_put_under_the_same_number_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def last(values):
        return float(values[1:][0])

    def run(dtype):
        loop = tm.jit(last)  # Like a new process, it knows only the files.
        value = loop(np.full(2, 60000).astype(dtype))
        return value, sum(loop._compiled.stats.cache_hits.values())

    assert [run("i2"), run("u2"), run("i2")] == [(-5536, 0), (60000, 0), (-5536, 1)]
    one, other = tmp_path.rglob("*.nbc")
    codes = one.read_bytes(), other.read_bytes()
    one.write_bytes(codes[1])
    other.write_bytes(codes[0])
    assert [run("i2"), run("u2"), run("u2")] == [(-5536, 0), (60000, 0), (60000, 1)]


@pytest.mark.parametrize(
    "change",
    [
        "GAIN = 2",
        "SMALL[0] = 2",
        "LARGE[0] = 2",
        "settings.gain = 2",
        "INNER = 2",
        "FOREIGN = 2",
        "helper = tm.jit(lambda: 2)",
    ],
)
def test_a_change_in_the_same_process_is_followed(change):
    space = {"tm": tm, "np": np, "numba": numba, "settings": type(os)("settings")}
    name = change.partition(" ")[0]
    used = {"INNER": "helper()", "helper": "helper()", "FOREIGN": "foreign()"}.get(name, name)
    exec(
        "GAIN = INNER = FOREIGN = settings.gain = 1\n"
        "SMALL, LARGE = np.ones(2), np.ones(125_001)\n"
        "helper, foreign = tm.jit(lambda: INNER), numba.njit(lambda: FOREIGN)\n"
        f"loop = tm.jit(lambda at: {used.replace('[0]', '[at]')})",
        space,
    )
    assert space["loop"](0) == 1
    compiled = space["loop"]._compiled
    assert space["loop"](0) == 1 and space["loop"]._compiled is compiled
    exec(change, space)
    assert space["loop"](0) == 2


def test_the_projects_own_loops_can_all_be_cached():
    names = [
        module.name
        for package in (kernels, reducers, columns, h5)
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    loops = [
        value
        for name in names
        for value in vars(importlib.import_module(name)).values()
        if isinstance(value, jit._Loop)
    ]
    uncached = []
    for loop in loops:
        inputs = jit._Inputs()
        inputs.add_function(loop.function)
        if not inputs.cacheable:
            uncached.append(loop.__name__)
    assert loops and not uncached
