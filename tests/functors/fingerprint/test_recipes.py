"""Stored work goes by the public calls, the seed, and the files that steps open."""

import functools
import json
import os
import pickle
from pathlib import Path

import fork_server
import h5py
import numpy as np
import pandas as pd
import pytest
from pyFAI.integrator.azimuthal import AzimuthalIntegrator

import trainmap as tm
from trainmap import kernels
from trainmap.functors.fingerprint.entries import differences, fingerprint

FRAMES = np.arange(64, dtype=np.float32).reshape(4, 4, 4)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def total(source, **options):
    return float(tm.reduce({"s": tm.Sum()}, source, **options)["s"]["sum"].sum())


def test_a_fingerprint_holds_the_public_calls_alone():
    source = tm.trains(FRAMES).roi(np.s_[:2]).apply_frames(kernels.Photons(2))
    entries = fingerprint({"source": source, "reducer": tm.MeanStd("data", ddof=1)})
    assert set(entries) == {
        *("reducer", "MeanStd.ddof", "source", "source.call"),
        *("apply_frames.function", "apply_frames.(input 0)", "Photons.adu_per_photon"),
        *("roi.index", "roi.(input 0)", "trains.collection", "trains.(train IDs)"),
    }


def test_a_step_that_is_changed_after_it_was_made_counts_as_it_is():
    step = kernels.LitPixels(1, mask=np.zeros((4, 4)))
    seen = [fingerprint(step)]
    step.threshold = 2
    seen.append(fingerprint(step))
    step.mask[0, 0] = True
    seen.append(fingerprint(step))
    assert seen[0] != seen[1] != seen[2]


def test_sources_that_share_a_changing_argument_are_told_apart():
    mask, which, step = np.zeros((4, 4)), [0], kernels.LitPixels(0)
    integrator = AzimuthalIntegrator(dist=1, pixel1=1e-3, pixel2=1e-3, wavelength=1e-10)
    table = pd.Series([1.0, 2.0])
    made = []
    for number in 1, 2:
        mask[0, number], which[0], step.threshold, integrator.dist = 1, number, number, number
        Path("table.csv").write_text(f"train,x\n1,{number}\n")
        table = table * number
        frames = tm.trains(FRAMES)
        steps = kernels.Mask(mask=mask), step, kernels.Azimuthal(integrator, 3)
        others = frames.roi(which), tm.table("table.csv"), tm.trains(table)
        made.append([*map(frames.apply_frames, steps), *others])
    for first, second in zip(*made, strict=True):
        assert fingerprint(first) != fingerprint(second), first


def test_what_a_users_step_finds_when_it_is_bound_counts():
    class Scale(tm.Step):
        factor = 1

        def bind(self, field, stored):
            bound = Scale()
            bound.factor = int(Path("factor").read_text())
            return bound

        def __call__(self, data):
            return data * self.factor

    for factor in 2, 3:
        Path("factor").write_text(str(factor))
        cached = tm.trains(FRAMES).apply_frames(Scale()).cache("kept")
        assert total(cached, backend="serial") == factor * FRAMES.sum()


def test_a_raised_revision_refuses_a_checkpoint(monkeypatch):
    total(FRAMES, checkpoint="job.ckpt", backend="serial")
    monkeypatch.setattr(tm.Sum, "revision", 7, raising=False)
    with pytest.raises(tm.CheckpointError, match=r"Sum.\(revision\)"):
        total(FRAMES, checkpoint="job.ckpt", backend="serial")


def test_an_argument_that_does_not_pickle_keeps_no_step_from_its_workers():
    with h5py.File("mask.h5", "w") as file:
        step = kernels.Mask(mask=file.create_dataset("mask", data=np.eye(4)))
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(step)).mask, np.eye(4))


def test_a_path_counts_wherever_and_however_it_is_given():
    with h5py.File("a.h5", "w") as file:
        file["x"] = FRAMES
    assert fingerprint(tm.hdf5("a.h5", "x")) == fingerprint(tm.hdf5(Path("a.h5").absolute(), "x"))
    assert fingerprint(tm.hdf5(Path().glob("*.h5"), "x")) == fingerprint(tm.hdf5(["a.h5"], "x"))
    assert differences(*(fingerprint(tm.Write("o.h5", overwrite=flag)) for flag in (0, 1))) == []


def set_gain(gain):
    np.save("gain.npy", gain)
    Path("gain.json").write_text(json.dumps(gain))
    with h5py.File("gain.h5", "w") as file:
        file["gain"] = gain
    for path in Path().glob("gain.*"):
        os.utime(path, (gain, gain))


def from_hdf5():
    with h5py.File("gain.h5") as file:
        return file["gain"][()]


READERS = {
    "numpy": lambda: np.load("gain.npy"),
    "pathlib": lambda: json.loads(Path("gain.json").read_text()),
    "h5py": from_hdf5,
    "memoised": functools.cache(lambda: np.load("gain.npy")),
}


def scaled_late(read):
    """Only the last train opens the file, so the trial on the first does not show it."""
    return tm.trains(np.ones(4)).apply(lambda index, train_id, x: x * (read() if index == 3 else 1))


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("place", [None, "kept"])
def test_a_cache_notices_a_file_that_a_step_opens(reader, place):
    cached = scaled_late(READERS[reader]).cache(place)
    for gain in 2, 5, 2:
        set_gain(gain)
        READERS[reader]()
        assert total(cached, workers=2) == 3 + gain
    assert place is None or len(os.listdir(place)) == 2


def test_a_cache_notices_the_file_that_a_librarys_function_loads():
    cached = tm.trains(["gain.npy"]).apply_field(np.load).cache("kept")
    for gain in 2, 5:
        set_gain(gain)
        assert total(cached, backend="serial") == gain


@pytest.mark.parametrize("way", ["processes", "threads", "a full cache", "a filter"])
def test_a_checkpoint_notices_a_file_that_a_step_opens(way):
    set_gain(2)
    source, options = scaled_late(READERS["numpy"]), {"checkpoint": "job.ckpt", "workers": 2}
    options["checkpoint_every"] = 0
    if way == "a full cache":
        source = source.cache("kept")
        total(source, backend="serial")
    elif way == "a filter":  # It runs ahead of the reducers, since a train is large.
        fields = {"data": np.ones((4, 1 << 20), np.uint8), "x": np.arange(4)}
        source = tm.trains(fields).filter(lambda i, t, x: x < READERS["numpy"](), field="x")
    else:
        options["backend"] = way
    assert total(source, **options) == total(source, **options)
    set_gain(5)
    with pytest.raises(tm.CheckpointError, match=r"gain.npy, which a step opened, changed"):
        total(source, **options)


def test_what_a_step_writes_or_imports_is_no_input():
    def kernel(index, train_id, x):
        import colorsys  # noqa: F401

        Path("scratch").write_text("1" * (index + 1))
        return len(Path("scratch").read_text())

    source = tm.trains(range(3)).apply(kernel)
    assert total(source, checkpoint="job.ckpt", backend="serial") == 6
    assert json.loads(np.load("job.ckpt")["meta.json"])["header"]["opened"] == {}


def test_a_cache_that_draws_nothing_serves_every_seed():
    cached = tm.trains(FRAMES).apply_frames(lambda rows: -rows).cache("kept")
    assert total(cached, seed=1, backend="serial") == total(cached, seed=2, backend="serial")
    assert len(os.listdir("kept")) == 1


def test_new_files_do_not_load_the_code_for_old_ones(tmp_path):
    program = (
        "import sys, trainmap as tm\n"
        "for _ in range(2):\n"
        "    source = tm.trains([1, 2]).cache('kept')\n"
        "    tm.reduce({'s': tm.Sum()}, source, checkpoint='job.ckpt', backend='serial')\n"
        "list(tm.chunks('kept'))\n"
        "assert not [name for name in sys.modules if 'upgrade' in name or '.declared' in name]"
    )
    fork_server.output_of(program, tmp_path)
