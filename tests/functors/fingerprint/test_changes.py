"""A table of ordinary changes to a job. Each is seen, or else the job needs a version."""

import collections
import dataclasses
import enum
import functools
import importlib
import json
import logging
import math
import os
import re
import sqlite3
import subprocess
import sys
import threading
import types
import weakref
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from pyFAI.integrator.azimuthal import AzimuthalIntegrator

import trainmap as tm
from trainmap.functors.fingerprint.entries import differences, examine

ROWS = np.arange(6.0).reshape(3, 2)
NAMES = {"np": np, "pd": pd, "xr": xr, "h5py": h5py, "zarr": zarr, "tm": tm, "ROWS": ROWS}
NAMES |= {module.__name__: module for module in (collections, dataclasses, enum, functools, json)}
NAMES |= {module.__name__: module for module in (importlib, logging, math, os, sqlite3, sys)}
NAMES |= {module.__name__: module for module in (threading, types, weakref)}


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    importlib.invalidate_caches()


def store(path, factor=1):
    with h5py.File(path, "w") as file:
        file["x"] = ROWS * factor
    os.utime(path, (factor, factor))


def virtual(path, source):
    layout = h5py.VirtualLayout(ROWS.shape, "f8")
    layout[:] = h5py.VirtualSource(source, "x", ROWS.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)


def link(path, source):
    with h5py.File(path, "w") as file:
        file["x"] = h5py.ExternalLink(source, "x")


def raw(path):
    ROWS.tofile("raw.bin")
    with h5py.File(path, "w") as file:
        file.create_dataset("x", ROWS.shape, "f8", external=[("raw.bin", 0, ROWS.nbytes)])


def integrator():
    made = AzimuthalIntegrator(dist=1, pixel1=1e-3, pixel2=1e-3, wavelength=1e-10)
    made.detector.max_shape = made.detector.shape = (4, 4)
    return made


NAMES |= {f.__name__: f for f in (write, store, virtual, link, raw, integrator, Path)}


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs pieces of a user's script in one namespace, and gives the `job` that they define."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "argv", ["job.py", "1"])
    monkeypatch.setenv("GAIN", "1")
    space = {"__name__": "__main__", **NAMES}

    def run(text):
        exec(text, space)
        return space.get("job")

    yield run
    for name in ("config", "mine", "mine.calib", "mine.job", "inner", "outer"):
        sys.modules.pop(name, None)


CONFIG = "write('config.py', 'GAIN = 1\\nTABLE = [1] * 2'); import config\n"
PACKAGE = "write('mine/__init__.py', ''); write('mine/calib.py', 'GAIN = 1')\n"
EDIT = "write('mine/calib.py', 'GAIN = 2')"
HOLD = "\njob = lambda: held"

# For each change: the script, which defines `job`, and what is then done to it.
CHANGES = {
    "module passed on": (CONFIG + "job = lambda: str(config)", "config.GAIN = 2"),
    "module as a default": (CONFIG + "job = lambda c=config: c.GAIN", "config.GAIN = 2"),
    "module by getattr": (CONFIG + "job = lambda: getattr(config, 'GA' + 'IN')", "config.GAIN = 2"),
    "module's __dict__": (CONFIG + "job = lambda: config.__dict__['GAIN']", "config.GAIN = 2"),
    "module in an object": (CONFIG + "job = types.SimpleNamespace(c=config)", "config.GAIN = 2"),
    "new setting": (CONFIG + "job = lambda: getattr(config, 'NEW', 1)", "config.NEW = 2"),
    "submodule passed on": (
        PACKAGE + "import mine.calib\njob = lambda: vars(mine.calib)",
        "mine.calib.GAIN = 2",
    ),
    "setting of a library": ("job = lambda: json.encoder.INFINITY", "json = types.ModuleType('j')"),
    "command line": ("job = lambda: float(sys.argv[1])", "sys.argv[1] = '2'"),
    "environment": ("job = lambda: os.environ['GAIN']", "os.environ['GAIN'] = '2'"),
    "environment by get": ("job = lambda: os.environ.get('GAIN', 1)", "del os.environ['GAIN']"),
    "getenv": ("def job():\n import os\n return os.getenv('GAIN')", "os.environ['GAIN'] = '2'"),
    "import of a submodule": (PACKAGE + "def job():\n from mine import calib", EDIT),
    "dotted import": (PACKAGE + "def job():\n import mine.calib", EDIT),
    "import by an import": (
        PACKAGE + "write('outer.py', 'from mine.calib import *')\ndef job():\n import outer",
        EDIT,
    ),
    "relative import": (
        PACKAGE + "write('mine/job.py', 'def job():\\n from . import calib')\n"
        "from mine.job import job",
        EDIT,
    ),
    "imported, then set": (CONFIG + "def job():\n import config", "config.GAIN = 2"),
    "imported, then changed": (CONFIG + "def job():\n import config", "config.TABLE[0] = 2"),
    "order of a dict": ("d = dict(a=1, b=2)\njob = lambda: list(d)", "d['a'] = d.pop('a')"),
    "order of an inner dict": (
        "d = {0: dict(a=1, b=2)}\njob = lambda: list(d[0])",
        "d[0] = dict(b=2, a=1)",
    ),
    "order of keywords": (
        "job = functools.partial(dict, a=1, b=2)",
        "job = functools.partial(dict, b=2, a=1)",
    ),
    "order in a long list": (
        "job = [dict(a=n, b=n) for n in range(99)]",
        "job[70] = dict(b=70, a=70)",
    ),
    "default of a dict": ("job = collections.defaultdict(int)", "job.default_factory = list"),
    "view of a dict": ("d = dict(a=1); job = d.values()", "d['a'] = 2"),
    "memoryview": ("b = bytearray(2); job = memoryview(b)", "b[0] = 1"),
    "weak reference": ("a = np.ones(2); job = weakref.ref(a)", "a[0] = 2"),
    "thread-local value": ("job = threading.local(); job.gain = 1", "job.gain = 2"),
    "compiled expression": ("job = compile('1', '', 'eval')", "job = compile('2', '', 'eval')"),
    "built-in of another module": ("job = math.sqrt", "from cmath import sqrt as job"),
    "open file": ("write('a', '1'); job = open('a')", "write('a', '22')"),
    "npz file": (
        "np.savez('a', x=1); job = np.load('a.npz')",
        "np.savez('a', x=2); job = np.load('a.npz')",
    ),
    "fill value": ("job = np.ma.masked_less(ROWS, 2)", "job.fill_value = 0"),
    "kind of array": ("job = ROWS", "job = ROWS.view(np.matrix)"),
    "attribute of an array": (
        "class Unit(np.ndarray): pass\njob = ROWS.view(Unit); job.unit = 'eV'",
        "job.unit = 'keV'",
    ),
    "frompyfunc": ("k = 1; job = np.frompyfunc(lambda x: x * k, 1, 1)", "k = 2"),
    "attribute left out of the pickle": (
        "class A:\n def __getstate__(self): return {}\njob = A(); job.gain = 1",
        "job.gain = 2",
    ),
    "slot left out of the pickle": (
        "class A:\n __slots__ = ['gain']\n def __reduce__(self): return A, ()\n"
        "job = A(); job.gain = 1",
        "job.gain = 2",
    ),
    "cached property that is set": (
        "class A:\n @functools.cached_property\n def gain(self): return np.ones(2)\n"
        "job = A(); job.gain",
        "job.gain[0] = 2",
    ),
    "decorated __call__": ("k = 1\nclass job:\n __call__ = staticmethod(lambda: k)", "k = 2"),
    "metaclass": ("class Meta(type):\n gain = 1\nclass job(metaclass=Meta): pass", "Meta.gain = 2"),
    "method of an enum": (
        "k = 1\nclass E(enum.Enum):\n A = 1\n def gain(self): return k\njob = E.A",
        "k = 2",
    ),
    "setter": (
        "k = 1\nclass job:\n gain = property(None, lambda self, value: k)",
        "k = 2",
    ),
    "made dataclass": ("job = dataclasses.make_dataclass('D', [('a', int, 1)])", "job.a = 2"),
    "attribute of a partial": ("job = functools.partial(max)", "job.gain = 2"),
    "attribute of a memoised function": ("job = functools.cache(lambda: 1)", "job.gain = 2"),
    "attribute of a compiled loop": ("job = tm.jit(lambda: 1)", "job.gain = 2"),
    "limit of a deque": ("job = collections.deque([], 1)", "job = collections.deque([], 2)"),
    "large integer beside a gap": ("job = pd.Series([2**60, None], dtype='Int64')", "job[0] += 1"),
    "encoding": ("job = xr.DataArray(ROWS)", "job.encoding['scale_factor'] = 2"),
    "attributes of an HDF5 file": ("f = h5py.File('a.h5', 'w'); job = f.attrs", "job['gain'] = 2"),
    "subclass of Write": ("class W(tm.Write): pass\njob = W('a.h5'); job.k = 1", "job.k = 2"),
    "name of a series": ("job = pd.Series([1], name='a')", "job.name = 'b'"),
    "attrs of a table": ("job = pd.DataFrame(ROWS)", "job.attrs['gain'] = 2"),
    "name of an index": ("job = pd.DataFrame(ROWS)", "job.index.name = 'trainId'"),
    "order of categories": (
        "job = pd.Series(['a', 'b'], dtype='category')",
        "job = job.cat.reorder_categories(['b', 'a'])",
    ),
    "time zone": (
        "job = pd.date_range('2020', periods=2, tz='UTC').to_series()",
        "job = job.dt.tz_convert('Etc/GMT-2')",
    ),
    "name of a DataArray": ("job = xr.DataArray(ROWS, name='a')", "job.name = 'b'"),
    "attrs of a Dataset": ("job = xr.Dataset({'a': 1})", "job.attrs['gain'] = 2"),
    "order of a Dataset": ("job = xr.Dataset(dict(a=1, b=2))", "job = xr.Dataset(dict(b=2, a=1))"),
    "child of a DataTree": ("job = xr.DataTree.from_dict({'a': None})", "job['a']['gain'] = 2"),
    "pyFAI's flat field": ("job = integrator()", "job.detector.flatfield = np.ones((4, 4))"),
    "pyFAI's empty value": ("job = integrator()", "job.empty = -1"),
    "pyFAI's range of chi": ("job = integrator()", "job.setChiDiscAtZero()"),
    "pyFAI's pixel corners": (
        "job = integrator(); c = job.detector.get_pixel_corners().copy()\n"
        "job.detector.set_pixel_corners(c)",
        "c[0, 0] += 1e-4; job.detector.set_pixel_corners(c)",
    ),
    "Zarr array": ("job = zarr.create_array('z', data=ROWS)", "job[0] = 7"),
    "Zarr group": ("job = zarr.open_group('z'); job['a'] = ROWS", "job['a'][0] = 7"),
    "Zarr in memory": ("job = zarr.create_array({}, data=ROWS)", "job[0] = 7"),
    "HDF5 in memory": (
        "job = h5py.File(os.getcwd() + 'a', 'w', driver='core', backing_store=False)\n"
        "job['x'] = ROWS",
        "job['x'][0] = 7",
    ),
    "unflushed HDF5 attribute": (
        "f = h5py.File('a.h5', 'w'); job = f.create_dataset('x', data=ROWS)",
        "job.attrs['gain'] = 2",
    ),
    "held virtual dataset": (
        "store('a.h5'); virtual('v.h5', 'a.h5'); job = h5py.File('v.h5')['x']",
        "os.utime('a.h5', (2, 2))",
    ),
    "held file with a link": (
        "store('a.h5'); link('l.h5', 'a.h5'); job = h5py.File('l.h5')",
        "os.utime('a.h5', (2, 2))",
    ),
    "nested virtual source": (
        "store('a.h5'); virtual('v.h5', 'a.h5'); virtual('w.h5', 'v.h5')\n"
        "job = tm.hdf5('w.h5', 'x')",
        "store('a.h5', 2)",
    ),
    "linked source": (
        "store('a.h5'); link('l.h5', 'a.h5'); job = tm.hdf5('l.h5', 'x')",
        "store('a.h5', 2)",
    ),
    "virtual source of raw storage": (
        "raw('r.h5'); virtual('v.h5', 'r.h5'); job = tm.hdf5('v.h5', 'x')",
        "os.utime('raw.bin', (2, 2))",
    ),
}


def quiet_fingerprint(job):
    findings = examine([job])
    assert findings.unseen == []
    return findings.entries


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(script, name):
    text, change = CHANGES[name]
    job = script(text)
    before = quiet_fingerprint(job)
    assert differences(before, quiet_fingerprint(job)) == []
    assert differences(before, quiet_fingerprint(script(change)))


# What is done here changes no result, so stored work must go on matching.
HARMLESS = {
    "setting that is not read": (CONFIG + "job = lambda: config.GAIN", "config.TABLE = 2"),
    "import that has happened": (PACKAGE + "def job():\n from mine import calib", "job()"),
    "comment in an import": (
        PACKAGE + "def job():\n from mine import calib",
        "write('mine/calib.py', '# In keV.\\nGAIN = 1')",
    ),
    "order of a lookup table": (
        "d = dict(a=1, b=2)\njob = lambda k: d[k] + d.get(k) + (k in d)",
        "d['a'] = d.pop('a')",
    ),
    "other environment variable": ("job = lambda: os.getenv('HOME')", "os.environ['GAIN'] = '2'"),
    "log file": ("def job():\n with open('log', 'a') as file: file.write('x')", "job()"),
    "print, log and lock": (
        "lock, log = threading.Lock(), logging.getLogger('mine')\n"
        "def job():\n with lock: print(log.info(''), file=sys.stderr)",
        "job()",
    ),
    "own method named load": ("class job:\n def f(self): return self.load()", ""),
    "integrator that was used": ("job = integrator()", "job.integrate1d(np.ones((4, 4)), 2)"),
    "masked array that was filled": ("job = np.ma.masked_less(ROWS, 2)", "job.filled()"),
    "Zarr array that was read": ("job = zarr.create_array('z', data=ROWS)", "job[:]"),
    "named tuple and dataclass": (
        "P = collections.namedtuple('P', 'x')\n"
        "@dataclasses.dataclass(slots=True, frozen=True)\nclass D:\n p: P\njob = D(P(1))",
        "repr(job)",
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_changes_no_result_does_not_count(script, name):
    text, change = HARMLESS[name]
    before = quiet_fingerprint(script(text))
    assert differences(before, quiet_fingerprint(script(change))) == []


UNSEEN = {
    "held = sqlite3.connect(':memory:')" + HOLD: "held in function <lambda> is a sqlite3.Conn",
    "held = (n for n in range(3))" + HOLD: "held in function <lambda> is a builtins.generator",
    "import dask.array; held = dask.array.ones(3)" + HOLD: "is a Dask collection",
    "def job(): return xr.open_dataset('dark.nc')": r"function job reads with open_dataset\(\)",
    "def job(): return zarr.open('dark.zarr')": r"reads with open\(\)",
    "job = functools.partial(pd.read_hdf, 'gain.h5')": "read_hdf of pandas .* reads a file",
    "def job(): return np.random.normal()": "shared generator of np.random.normal",
    "def job(name): return os.environ[name]": "environment variable whose name it computes",
    "def job(name): return globals()[name]": r"finds its values with globals\(\)",
    "def job(): return importlib.import_module('config')": "import_module",
    "def job(): return sys.modules['config']": "sys.modules",
    "write('config.py', 'import os\\nD = os.listdir()')\ndef job():\n import config": (
        "imports config, which reads with listdir"
    ),
}


@pytest.mark.parametrize("text", UNSEEN)
def test_what_cannot_be_seen_is_named(script, text):
    assert re.search(f"{UNSEEN[text]}.*version=", examine([script(text)]).refusal("cache"))


def test_a_cache_of_what_cannot_be_seen_needs_a_version(script):
    source = tm.trains(ROWS).apply_frames(script("def job(rows): return rows * len(os.listdir())"))
    for place in None, "kept":
        with pytest.raises(ValueError, match="This cache cannot tell .*listdir.*version="):
            list(source.cache(place))
    assert os.listdir() == []
    assert len(list(source.cache("kept", version=1).cache("outer"))) == 3


def test_an_installed_package_of_ones_own_counts_by_its_code(tmp_path):
    """It is installed again, or a setting in it is changed, and its version stays."""
    packages = tmp_path / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    packages.mkdir(parents=True)
    program = (
        "import sys, beamline\n"
        "from trainmap.functors.fingerprint import entries, reach\n"
        "assert reach.library('beamline')\n"
        "for beamline.GAIN in 1, 2:\n"
        "    print(entries.digest(entries.fingerprint(lambda: beamline.scale(1))))"
    )
    options = {"PYTHONUSERBASE": str(tmp_path), "PYTHONPATH": str(packages)}
    found = []
    for sign in "*/":
        (packages / "beamline.py").write_text(f"def scale(x): return x {sign} GAIN")
        command = [sys.executable, "-B", "-c", program]
        found += subprocess.check_output(command, env=os.environ | options).split()
    assert len(set(found)) == 4


def test_a_checkpoint_of_what_cannot_be_seen_needs_a_version(script):
    def total(**options):
        source = tm.trains(ROWS).apply_frames(script(""))
        result = tm.reduce({"s": tm.Sum()}, source, backend="serial", **options)
        return int(result["s"]["sum"].sum())

    script(CONFIG + "job = lambda x, c=config: c.GAIN * x + 0 * len(os.listdir())")
    with pytest.raises(tm.CheckpointError, match=r"This checkpoint .* listdir\(\).*version="):
        total(checkpoint="a.ckpt")
    assert total(checkpoint="a.ckpt", version=1) == 15
    script("config.GAIN = 2")
    with pytest.raises(tm.CheckpointError, match="GAIN in module config changed from 1 to 2"):
        total(checkpoint="a.ckpt", version=1)
