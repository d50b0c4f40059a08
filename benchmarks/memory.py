"""The planned against the measured peak of memory, for every kind of source."""

from pathlib import Path

import h5py
import numpy as np
from extra_data.components import AGIPD1M

import trainmap as tm

from . import data
from .data import WORKERS
from .measure import peak_memory

BUDGET = "200 MB"
SHAPE = (1024, 512, 512)


def frames(start, count=64):
    return np.broadcast_to(
        np.arange(start, start + count, dtype="u2")[:, None, None], (count, *SHAPE[1:])
    )


def filled(array):
    step = max(array.chunks[0] if array.chunks else 1, 64)
    for start in range(0, SHAPE[0], step):
        array[start : start + step] = frames(start, step)


def hdf5(folder, name, **options):
    with h5py.File(folder / f"{name}.h5", "w") as file:
        filled(file.create_dataset("data", SHAPE, "u2", **options))
    return tm.hdf5(folder / f"{name}.h5", "data")


def zarr(folder):
    import zarr

    filled(
        zarr.create_array(folder / "frames.zarr", shape=SHAPE, dtype="u2", chunks=(16, 512, 512))
    )
    return tm.zarr(folder / "frames.zarr")


def chunk_store(folder):
    with tm.ChunkWriter(folder / "store", capacity=16) as writer:
        for frame in frames(0, 512):
            writer.append({"data": frame})
    return tm.chunks(folder / "store")


def brightest(index, train_id, data):
    return data["data"].max(axis=0)


def sources(folder):
    """Each source with what it is, and the reducers to run on it."""
    noise, gzip = {"m": tm.MeanStd()}, {"compression": "gzip", "compression_opts": 1}
    plain = hdf5(folder, "plain")
    yield "an array", noise, tm.trains(frames(0, SHAPE[0]))
    yield "plain HDF5", noise, plain
    yield "the same, for a median", {"m": tm.Median()}, plain
    yield "the same, through a user's function", noise, plain.apply(lambda i, t, x: x + 1)
    yield "the same, from a cache on disk", noise, plain[:256].cache(folder / "cache")
    trains = tm.hdf5(folder / "plain.h5", "data", rows_per_train=32)
    masked = tm.trains({"data": trains, "mask": trains.apply_frames(lambda rows: rows % 7 == 0)})
    yield "trains of 17 MB behind a filter", noise, trains.filter(lambda i, t, x: x.any())
    yield "the same with a mask, through a kernel", noise, masked.apply(brightest)
    yield "a chunk for each frame", noise, hdf5(folder, "each", chunks=(1, 512, 512), **gzip)
    yield "chunks through all frames", noise, hdf5(folder, "all", chunks=(1024, 64, 64), **gzip)
    yield "Zarr", noise, zarr(folder)
    yield "a chunk store", noise, chunk_store(folder)
    detector = tm.trains(AGIPD1M(data.run("sixteen"), raw=True)["image.data"]).roi(0)
    yield "16 modules of a run", noise, detector
    rows = {"data": np.ones(13_500_000, "u2"), "cell": np.tile(np.arange(2700, dtype="u2"), 5000)}
    scalars = tm.trains({name: tm.trains(each, rows_per_train=2700) for name, each in rows.items()})
    yield "13.5 million labelled numbers", {"s": tm.Sum(by="cell")}, scalars


def budgets():
    with data.scratch_folder() as folder:
        for title, job, source in sources(Path(folder)):
            options = {"memory": BUDGET, "workers": WORKERS}
            tm.reduce(job, source[:2], workers=1)  # Imports and compiled code are not the call's.
            planned = tm.plan(job, source, **options).peak_memory
            peak = peak_memory(lambda j=job, s=source, o=options: tm.reduce(j, s, **o))
            figures = f"{peak / 1e6:.0f} MB, planned {planned / 1e6:.0f} MB"
            yield f"peak memory on {title}", figures, f"within {BUDGET}"
