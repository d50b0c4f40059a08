"""Photon lists: out to files, back to frames, and into xpcs."""

import tracemalloc

import h5py
import numpy as np
import pytest
from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels

IDS = np.arange(100, 106)
COUNTS = np.random.default_rng(0).poisson(0.06, (6, 4, 16, 12)).astype(np.int16)
COUNTS[2] = COUNTS[:, 1] = 0  # A train and a frame of each train without photons.
COUNTS[0, 0, 0, :3] = 1, 2, 5


def by_frame(array):
    return tm.trains(array.reshape(24, *array.shape[2:]), train_ids=IDS, rows_per_train=4)


def frames(counts=COUNTS, **more):
    pulses = by_frame(np.tile([0, 4, 8, 12], (6, 1)))
    return tm.trains({"data": by_frame(counts), "pulseId": pulses, **more})


def collect(source, field):
    return tm.reduce({"c": tm.Collect(field)}, source, backend="serial")["c"]


def written(events, path, **options):
    tm.reduce(
        {"out": tm.Write(path, list(events.fields))}, events, **{"backend": "serial", **options}
    )
    return tm.hdf5(path)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.float64])
@pytest.mark.parametrize(("adu", "rounding"), [(1, 0.5), (7.3, 0.7), (10, 1), (4, 0.5)])
def test_the_list_has_the_photons_of_the_image(dtype, adu, rounding):
    source = by_frame((np.arange(COUNTS.size).reshape(COUNTS.shape) % 400 / 10).astype(dtype))
    image = collect(source.apply_frames(kernels.Photons(adu, rounding)), "data")["value"]
    listed = collect(kernels.to_frames(kernels.photon_list(source, adu, rounding)), "data")["value"]
    np.testing.assert_array_equal(listed, image)


@pytest.mark.parametrize("backend", ["serial", "processes"])
def test_a_written_list_opens_as_events_with_its_empty_frames(tmp_path, backend):
    stored = written(kernels.photon_list(frames()), tmp_path / "list.h5", backend=backend)
    train, frame, pixel = np.nonzero(COUNTS.reshape(6, 4, -1))
    found = collect(stored, "pixel")
    np.testing.assert_array_equal(found["value"], pixel)
    np.testing.assert_array_equal(found["pulseId"], 4 * frame)
    np.testing.assert_array_equal(found["trainId"], IDS[train])
    dense = collect(kernels.to_frames(stored), "data")
    np.testing.assert_array_equal(dense["value"], COUNTS.reshape(24, 16, 12))
    np.testing.assert_array_equal(dense["pulseId"], np.tile([0, 4, 8, 12], 6))
    sums = tm.reduce({"s": tm.Sum("photons", by=tm.Pattern([0, 1, 2, 3]))}, stored)["s"]["sum"]
    np.testing.assert_array_equal(sums, COUNTS.sum(axis=(0, 2, 3)))
    joined = tm.trains({"list": stored, "delay": tm.trains(IDS, train_ids=IDS)}).per_frame()
    counts = collect(joined, "list.photons")["value"]
    np.testing.assert_array_equal(counts, COUNTS.sum(axis=(2, 3)).ravel())


@pytest.mark.filterwarnings("ignore:1 train was skipped")
def test_a_list_has_no_frames_of_trains_that_were_dropped_or_skipped(tmp_path):
    def fail(index, train_id, data):
        if train_id == 104:
            raise ValueError("a bad train")
        return train_id != 101

    events = kernels.photon_list(frames().filter(fail))
    stored = written(events, tmp_path / "list.h5", on_error="skip", checkpoint=tmp_path / "ckpt")
    assert stored.train_ids.tolist() == [100, 102, 103, 105]


def test_a_list_without_any_photon(tmp_path):
    stored = written(kernels.photon_list(frames(0 * COUNTS)), tmp_path / "list.h5")
    assert collect(stored.per_frame(), "count")["value"].values.tolist() == [0] * 24


def test_a_dense_train_is_never_held(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:  # A train has 105 MB.
        data = file.create_dataset("data", (400, 512, 128), "f4", chunks=(1, 512, 128))
        data[::100, 2, 3] = 2
    source = tm.hdf5(tmp_path / "a.h5", "data", rows_per_train=400)
    collect(kernels.photon_list(source.frames([0])), "photons")
    tracemalloc.start()
    try:
        reducers = {"n": tm.Collect("photons")}
        found = tm.reduce(reducers, kernels.photon_list(source), backend="serial", memory="50 MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found["n"]["value"].values.tolist() == [2] * 4
    assert peak < 50e6


def test_an_emc_file_has_dragonflys_layout(tmp_path):
    path = tmp_path / "photons.emc"
    result = kernels.write_emc(kernels.photon_list(frames()), path, backend="serial")
    words, flat = np.fromfile(path, np.int32), COUNTS.reshape(24, -1)
    expected = [
        [24, 192, *[0] * 254],
        (flat == 1).sum(axis=1),
        (flat > 1).sum(axis=1),
        (flat == 1).nonzero()[1],
        (flat > 1).nonzero()[1],
        flat[flat > 1],
    ]
    np.testing.assert_array_equal(words, np.concatenate(expected))
    np.testing.assert_array_equal(result["emc"]["trainId"], IDS.repeat(4))
    assert [each.name for each in tmp_path.iterdir() if each.name[0] != "."] == ["photons.emc"]
    with pytest.raises(FileExistsError):
        kernels.write_emc(kernels.photon_list(frames()), path)
    with pytest.raises(ValueError, match="photons"):
        kernels.write_emc(frames(), tmp_path / "other.emc")


RINGS = np.arange(192).reshape(16, 12) % 3


def assert_same_correlations(found, expected):
    for name in ("correlation", "two_time", "g2"):
        assert np.isfinite(expected["xpcs"][name]).any()
        np.testing.assert_allclose(
            found["xpcs"][name], expected["xpcs"][name], rtol=1e-12, atol=1e-12
        )


@pytest.mark.parametrize("rate", [0.06, 2])
def test_xpcs_of_counts_is_that_of_floats_whatever_the_mask(rate):
    rng = np.random.default_rng(1)
    counts, mask = rng.poisson(rate, COUNTS.shape), rng.random(COUNTS.shape) < 0.03
    mask[..., 0, :3] = mask[3, 2, 5] = mask[4, :, 7, :2] = True
    found, expected = (
        kernels.xpcs(frames(each, mask=by_frame(mask)).frames([0, 1, 3]), RINGS, backend="serial")
        for each in (counts, counts.astype(float))
    )
    assert_same_correlations(found, expected)


@pytest.mark.parametrize("chosen", [np.s_[:], [0, 2, 3]])
def test_xpcs_takes_photon_lists(tmp_path, chosen):
    mask = np.eye(16, 12, dtype=bool)
    source = frames(COUNTS.astype(float)).frames(chosen)
    events = kernels.photon_list(source, mask=mask)
    expected = kernels.xpcs(source, RINGS, mask=mask, backend="serial")
    for listed in (events, written(events, tmp_path / "list.h5")):
        assert_same_correlations(kernels.xpcs(listed, RINGS, mask=mask, backend="serial"), expected)


def test_caches_and_batches_keep_a_train_without_photons(tmp_path):
    events = kernels.photon_list(frames())
    assert [train_id for _, train_id, _ in events.cache(tmp_path)] == IDS.tolist()
    [(_, _, batch)] = events.batch(6, stack=False)
    assert list(map(len, batch["pixel"])) == (COUNTS > 0).sum(axis=(1, 2, 3)).tolist()


def test_following_a_run_gives_the_list_of_the_whole_run(tmp_path):
    shape = {"trains": 4, "frames": 3, "modules": 2, "module_shape": (8, 8), "trains_per_file": 2}
    tm.testing.write_run(tmp_path, kind="photons", rate=0.3, **shape)

    def source(run):
        return kernels.photon_list(AGIPD1M(run))

    reducers = {"c": tm.Collect("pixel")}
    *_, last = tm.follow(reducers, tmp_path, source=source, idle=0, backend="serial")
    assert last["c"].equals(collect(source(RunDirectory(tmp_path, parallelize=False)), "pixel"))
