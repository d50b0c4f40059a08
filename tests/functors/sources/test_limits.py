"""Sizes that a file only claims, and paths that are no files, under a cap on memory and time."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, resource, h5py, numpy as np, zarr, trainmap as tm

def refused(cause, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except tm.DataError as error:
        assert cause in str(error), (arguments, error)
    else:
        raise AssertionError(arguments)

claims = {"rows": (10**11,), "wide": (2, 10**6, 10**6), "absurd": (2**62,), "two": (2,)}
claims |= {"long": (10**12,), "fine": (2, 60000, 60000)}
group = zarr.open_group("a.zarr", mode="w")
with h5py.File("a.h5", "w") as file:
    for name, shape in claims.items():
        file.create_dataset(name, shape, "u1", chunks=(1,) * len(shape))
        group.create_array(name, shape=shape, dtype="u1", chunks=(1,) * len(shape))
group.create_array("chunky", shape=(2, 2), dtype="u1", chunks=(10**6, 10**6))
os.mkdir("chunks")
with open(f"chunks/t-{'1' * 22}-{'0' * 22}-99000000.npz", "wb") as file:
    file.write(bytes(100_000))
os.mkfifo("pipe")
openers = [tm.hdf5, tm.zarr, tm.table, tm.chunks]

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (600 << 20),) * 2)
for opener, path in [(tm.hdf5, "a.h5"), (tm.zarr, "a.zarr")]:
    refused("over the limit", opener, path, "rows")
    refused("over the limit", opener, path, "rows", rows_per_train=2)
    refused("over the limit", opener, path, "rows", rows_per_train=10**11)
    refused("over the limit", opener, path, "wide")
    refused("over the limit", opener, path, "two", train_ids="rows")
    refused("claims more than", opener, path, "absurd")
    refused("claims more than", opener, path, "long", rows_per_train=10**7)
refused("over the limit", tm.zarr, "a.zarr", "chunky")
assert len(list(tm.zarr("a.zarr", "fine").roi(np.s_[:1, :1]))) == 2
refused("damaged", tm.chunks, "chunks")
os.mkdir("many")
for number in range(1600):  # Each claims too little to be looked at.
    open(f"many/t-{number + 1:022}-{'0' * 22}-65000.npz", "wb").close()
refused("over the limit of 100,000,000", tm.chunks, "many")
for opener in openers:
    refused("pipe is a pipe", opener, "pipe")
    refused("is a device", opener, os.devnull)
refused("pipe is a pipe", tm.reduce, {"n": tm.Sum()}, np.ones(3), checkpoint="pipe")
"""


def test_claims_and_special_files_are_refused_at_once(tmp_path):
    pytest.importorskip("zarr")
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
