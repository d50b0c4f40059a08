"""The synthetic runs that the benchmarks read. Each is written once and kept."""

import functools
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import extra_data
import h5py
import hdf5plugin
import numpy as np

import trainmap as tm

WORKERS = 2
CELLS = 64
FOLDER = Path(os.environ.get("TRAINMAP_BENCH_DATA", "bench-output/data")).resolve()

RUNS = {
    "raw": {"kind": "raw", "trains": 320, "frames": CELLS, "trains_per_file": 160},
    "corrected": {"kind": "corrected", "trains": 320, "frames": CELLS, "trains_per_file": 160},
    "photons": {"kind": "photons", "trains": 192, "frames": CELLS, "hit_rate": 0.1},
    "small": {"detector": None, "trains": 20_000, "trains_per_file": 500},
    "sixteen": {"kind": "dark", "trains": 80, "frames": 8, "modules": 16},
    "agipd": {"kind": "raw", "trains": 48, "frames": 16, "modules": 16},
    "agipd-stages": {"kind": "raw", "trains": 48, "frames": 16, "modules": 16},
    "proc": {"kind": "corrected", "trains": 32, "frames": 16, "modules": 16},
    "counts": {"kind": "photons", "trains": 32, "frames": 16, "modules": 16, "rate": 0.01},
    "holes": {"kind": "raw", "trains": 600, "frames": 352, "modules": 16, "holes": True},
    "jungfrau": {"detector": "jungfrau", "kind": "corrected", "trains": 64, "frames": 16},
    "files": {"detector": None, "trains": 100_000, "trains_per_file": 100},
}


def raise_stages(image, planted, module):
    """Put 3 % of the pixels of each frame into the second or the third gain stage."""
    rng, frames = np.random.default_rng(module), image["data"]
    thresholds = planted.thresholds[:, :, module].reshape(2, planted.thresholds.shape[1], -1)
    for row in range(len(frames)):
        levels = frames[row, 1]
        at = rng.choice(levels.size, levels.size * 3 // 100, replace=False)
        levels.flat[at] = thresholds[at % 2, row % thresholds.shape[1], at] + 2
        frames[row, 1] = levels


def vary_masks(image, planted, module):
    """Flag 20 more pixels in each frame, as the facility flags values that are out of range."""
    rng, masks = np.random.default_rng(module), image["mask"]
    for row in range(len(masks)):
        mask = masks[row]
        mask.flat[rng.integers(mask.size, size=20)] |= 1 << 14
        masks[row] = mask


CHANGES = {"agipd-stages": raise_stages, "proc": vary_masks, "counts": vary_masks}


@functools.cache
def truth(name):
    folder = FOLDER / name
    if not (folder / "truth.pickle").exists():
        shutil.rmtree(folder, ignore_errors=True)
        written = tm.testing.write_run(folder, **RUNS[name])
        if name in CHANGES:
            for module, source in enumerate(written.sources):
                for path in folder.glob(f"*AGIPD{module:02d}*.h5"):
                    with h5py.File(path, "r+") as file:
                        CHANGES[name](file[f"INSTRUMENT/{source}/image"], written, module)
        (folder / "truth.pickle").write_bytes(pickle.dumps(written))
        os.sync()
    return pickle.loads((folder / "truth.pickle").read_bytes())


@functools.cache
def run(name):
    return extra_data.RunDirectory(truth(name).folder, parallelize=False)


def key(name, key=None):
    """The first module's frames, or another of its keys."""
    return run(name)[truth(name).sources[0], key or truth(name).key]


def bitshuffle_stack():
    """1,280 frames of 512 × 1024 counts, as an EIGER writes them."""
    path = FOLDER / "bitshuffle" / "stack.h5"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        frames = np.random.default_rng(0).poisson(0.2, (16, 512, 1024)).astype(np.uint16)
        with h5py.File(path.with_suffix(".part"), "w") as file:
            options = {"chunks": (1, 512, 1024), **hdf5plugin.Bitshuffle(cname="lz4")}
            stack = file.create_dataset("data", (1280, 512, 1024), np.uint16, **options)
            for at in range(0, len(stack), len(frames)):
                stack[at : at + len(frames)] = np.roll(frames, at, axis=2)
        path.with_suffix(".part").rename(path)
    return path


def scratch_folder():
    """A temporary folder on the disk of the runs."""
    FOLDER.parent.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=FOLDER.parent)


def evict(paths):
    """Drop these files from the page cache."""
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
