"""The input files of the samples, and the change that shows which work is done again.

A fingerprint knows a file by its size and time. So once the release has stored its work, `alter`
changes the frames and keeps both. Work that is kept then shows the earlier frames, and work that is
done again the later ones. That needs no step to count calls, which would change the job.
"""

import os
from pathlib import Path

import h5py
import numpy as np
import zarr
from release import commands, jobs

import trainmap as tm
from trainmap import kernels

MODIFIED = 1_750_000_000  # Whole seconds, which every archive and file system keeps.
FRAMES = ("/frames", "/counts", "/short", "/traces", "/wide", "/image/data", "/data/adc")


def write(folder):
    rng = np.random.default_rng(0)
    frames = rng.normal(1, 1, (32, 4, 4)).astype(np.float32)
    frames[5, 1, 2] = np.nan
    _write_plain(folder, frames, rng)
    _write_large(folder)
    _write_runs(folder)
    np.save(folder / "frames.npy", frames[:8])
    zarr.create_array(folder / "frames.zarr", data=frames, chunks=(4, 4, 4), compressors=None)
    for train in range(8):
        rows = frames[train : 2 * train + 1]
        zarr.create_array(folder / "clips.zarr", name=f"clip{train}", data=rows, compressors=None)
    (folder / "script.py").write_text(commands.SCRIPT)
    (folder / "detector.poni").write_text(commands.PONI)
    lines = [f"{train},{train / 8},{'ab'[train % 2]}\n" for train in jobs.IDS]
    (folder / "table.csv").write_text("".join(["train,x,kind\n", *lines]))
    with tm.ChunkWriter(folder / "chunks", capacity=3) as writer:
        for step in range(8):
            writer.append({"image": jobs.numbers(2, 3) + step, "step": step, "note": "x" * step})
    tm.reduce({"out": tm.Write(folder / "written.h5")}, jobs.stored(), backend="serial")
    _set_times(folder)


def _write_plain(folder, frames, rng):
    with h5py.File(folder / "plain.h5", "w") as file:
        file["frames"] = frames
        file["counts"] = rng.integers(0, 3 << 12, (32, 4, 4), np.uint16)
        file["cellId"] = np.tile(np.arange(4), 8)
        file["long/frames"] = rng.permuted(np.tile(frames[:8], (128, 1, 1)), axis=0)
        file["long/counts"] = rng.integers(0, 4, (1024, 4, 4), np.uint16)
        file["long/cellId"] = np.tile(np.arange(4), 256)
        file["energy"] = rng.uniform(1, 2, 8)
        file["delay"] = [0.0, 0, 1, 1, 2, 2, 0, 0]
        file["traces"] = rng.normal(0, 2, (8, 16))
        file["short"] = rng.normal(0, 2, (128, 1, 2))
        file["manyCells"] = np.tile(np.arange(16), 8)
        file.create_dataset("deflated", data=frames, chunks=(8, 4, 4), compression="gzip")
    layout = h5py.VirtualLayout((8, 4, 4), np.float32)
    for number in range(2):
        rows = slice(4 * number, 4 * number + 4)
        with h5py.File(folder / f"part{number}.h5", "w") as file:
            file["frames"], file["trainId"] = frames[rows], jobs.IDS[rows]
        layout[rows] = h5py.VirtualSource(f"part{number}.h5", "frames", (4, 4, 4))
    with h5py.File(folder / "virtual.h5", "w") as file:
        file.create_virtual_dataset("frames", layout)


def _write_large(folder):
    """Large enough for shares to own groups and regions, and so regular that it packs well."""
    with h5py.File(folder / "large.h5", "w") as file:
        file["frames"] = np.tile(jobs.numbers(136, 1, 3), (1, 128, 171)).astype(np.float32)
        file["cellId"] = np.tile(np.arange(8), 17)
        file["wide"] = np.tile(jobs.numbers(8, 1, 3), (1, 512, 171)).astype(np.float32)


def _write_runs(folder):
    small = {"trains": 8, "modules": 2, "module_shape": (4, 4), "rate": 1, "peaks": False}
    tm.testing.write_run(folder / "corrected", gaps=True, steps=2, trains_per_file=4, **small)
    tm.testing.write_run(folder / "raw", kind="raw", **small)
    tm.testing.write_run(folder / "jungfrau", "jungfrau", "raw", **small | {"modules": 1})
    tm.testing.write_run(folder / "jungfrau-dark", "jungfrau", "dark", **small | {"trains": 64})
    for stage in range(3):
        options = small | {"trains": 64, "gain_stage": stage}
        tm.testing.write_run(folder / f"dark{stage}", kind="dark", **options)
    runs = [jobs.agipd(f"dark{stage}", raw=True) for stage in range(3)]
    kernels.darks(runs, gain=[60, 2, 0.5], backend="serial").save(folder / "constants.h5")


def alter(folder):
    sizes = {path: path.stat().st_size for path in folder.rglob("*")}
    for path in folder.rglob("*.h5"):
        with h5py.File(path, "r+") as file:
            file.visititems(_alter_dataset)
    np.load(folder / "frames.npy", mmap_mode="r+")[...] += 1
    zarr.open_array(folder / "frames.zarr", mode="r+")[...] += 1
    for _, array in zarr.open_group(folder / "clips.zarr", mode="r+").arrays():
        array[...] += 1
    assert sizes == {path: path.stat().st_size for path in folder.rglob("*")}
    _set_times(folder)


def _alter_dataset(name, item):
    if isinstance(item, h5py.Dataset) and item.name.endswith(FRAMES) and not item.is_virtual:
        rows = item[...]  # Their spread changes too, for reducers that ignore an offset.
        item[...] = 1.5 * rows + 1 if rows.dtype.kind == "f" else rows + 40 + rows % 3


def _set_times(folder):
    for path in Path(folder).rglob("*"):
        os.utime(path, (MODIFIED, MODIFIED))
