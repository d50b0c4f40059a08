"""Checkpoints of version 3 and caches of version 2 outlive any change to the internals.

To write the samples of a new version, run this file. Never write those of an old one again.
"""

import shutil
from pathlib import Path

import numpy as np

import trainmap as tm
from trainmap import kernels

FORMATS = Path(__file__).parents[1] / "formats"
FRAMES = np.arange(16 * 4 * 4, dtype=np.float32).reshape(16, 4, 4)
EXPECTED = (FRAMES.reshape(8, 2, 4, 4)[1:, 1, :2] / 2 > 30).sum(axis=(1, 2))


def source():
    fields = {"data": tm.trains(FRAMES, rows_per_train=2), "delay": np.arange(8) // 4}
    constants = kernels.Constants(np.zeros((1, 1, 2, 4)), gain=2)
    frames = tm.trains(fields)[1:].frames([1]).roi(np.s_[:2])
    return frames.apply_frames(kernels.Correct(constants)).apply_frames(kernels.LitPixels(30))


def reducers():
    return {"lit": tm.Collect("lit"), "sum": tm.Sum(by=tm.Bins("delay", [-0.5, 0.5, 1.5]))}


def reduce(source, **options):
    return tm.reduce(reducers(), source, backend="serial", **options)


def test_a_checkpoint_gives_its_result(tmp_path):
    result = reduce(source(), checkpoint=shutil.copy(FORMATS / "checkpoint-3.npz", tmp_path))
    assert result.report.resumed == 1
    np.testing.assert_array_equal(result["lit"]["value"], EXPECTED)


def test_a_cache_replays(tmp_path):
    folder = shutil.copytree(FORMATS / "cache-2", tmp_path / "cache")
    files = set(folder.rglob("*"))
    for opened in source().cache(folder), tm.chunks(folder):
        np.testing.assert_array_equal(reduce(opened)["lit"]["value"], EXPECTED)
    assert set(folder.rglob("*")) == files


if __name__ == "__main__":
    reduce(source().cache(FORMATS / "cache-2"))
    reduce(source(), checkpoint=FORMATS / "checkpoint-3.npz")
