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


@pytest.mark.parametrize("pixels", [1, 63, 64, 65, 4500])
@pytest.mark.parametrize("rate", [0.02, 1])
def test_frames_of_any_size_and_any_density(pixels, rate):
    rng = np.random.default_rng(pixels)
    counts = rng.integers(-2, 9, (6, pixels), np.int16) * (rng.random((6, pixels)) < rate)
    bad = rng.random(counts.shape) < 0.02
    source = tm.trains(
        {"data": tm.trains(counts, rows_per_train=3), "mask": tm.trains(bad, rows_per_train=3)}
    )
    expected = np.where(bad, np.nan, counts.clip(min=0))
    np.testing.assert_array_equal(as_frames(kernels.photon_list(source)), expected)
    if pixels > 1000:
        rings, floats = np.arange(pixels) % 3, np.where(bad, np.nan, counts)
        expected = kernels.xpcs(tm.trains(floats, rows_per_train=3), rings, backend="serial")
        assert_same_correlations(kernels.xpcs(source, rings, backend="serial"), expected)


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


@pytest.mark.parametrize("by", ["train", "frame"])
def test_frames_that_where_leaves_out_do_not_pass_for_empty_ones(tmp_path, by):
    hit = np.arange(24).reshape(6, 4) % 3 > 0
    hit = hit if by == "frame" else hit[:, :1].repeat(4, axis=1)
    flags = by_frame(hit) if by == "frame" else tm.trains(hit[:, 0], train_ids=IDS)
    joined = tm.trains({"list": kernels.photon_list(frames(WITH_GAPS)), "hit": flags})
    write = tm.Write(tmp_path / "a.h5", {"pixel": "list.pixel", "n": "list.photons"}, where="hit")
    if by == "frame":
        with pytest.raises(tm.DataError, match="known only for those with events"):
            tm.reduce({"out": write}, joined.cache(), backend="serial")
    tm.reduce({"out": write}, joined, backend="serial")
    np.testing.assert_array_equal(as_frames(tm.hdf5(write.path), field="n"), WITH_GAPS[hit])
    np.testing.assert_array_equal(
        as_frames(joined, field="list.photons")[hit.ravel()], WITH_GAPS[hit]
    )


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


def varying_mask():
    bad = np.random.default_rng(2).random(COUNTS.shape) < 0.05
    bad[..., 0, :3] = bad[3, 2, :8] = bad[2, 0] = True
    bad[5], bad[1] = bad[4], False  # A train with the masks of the one before, and one with none.
    return bad


BAD = varying_mask()
WITH_GAPS = np.where(BAD, np.nan, COUNTS)


def as_frames(events, **options):
    return collect(kernels.to_frames(events, **options), "data")["value"].values


def own_list(block):
    frame, pixel = np.nonzero(np.ma.filled(block, 0).reshape(len(block), -1) > 0)
    photons = np.asarray(block).reshape(len(block), -1)[frame, pixel]
    return {"frame": frame[::-1], "pixel": pixel[::-1], "photons": photons[::-1]}


LISTS = {
    "a mask": lambda: kernels.photon_list(frames(mask=by_frame(BAD))),
    "NaN": lambda: kernels.photon_list(frames(WITH_GAPS)),
    "chosen bits": lambda: kernels.photon_list(
        tm.trains(frames(mask=by_frame(np.where(BAD, 2, 1).astype(np.uint32))), mask_bits=2)
    ),
    "after a filter": lambda: kernels.photon_list(frames(WITH_GAPS).filter(lambda *train: True)),
    "frames in another order": lambda: kernels.photon_list(
        by_frame(WITH_GAPS).apply(lambda i, t, rows: tm.Rows(rows[::-1], frames=[3, 2, 1, 0]))
    ),
    "a function": lambda: frames(mask=by_frame(BAD)).events(own_list, field="data"),
    "a function after a filter": lambda: (
        frames(WITH_GAPS).filter(lambda *train: True).events(own_list, field="data")
    ),
}


@pytest.mark.parametrize("kind", LISTS)
def test_a_list_knows_the_bad_pixels_of_each_frame(tmp_path, kind):
    events, options = LISTS[kind](), {"backend": "serial", "frames": 4 if "order" in kind else None}
    expected = kernels.xpcs(frames(WITH_GAPS), RINGS, backend="serial")
    for listed in (events, written(events, tmp_path / "list.h5")):
        np.testing.assert_array_equal(as_frames(listed), WITH_GAPS.reshape(24, 16, 12))
        assert_same_correlations(kernels.xpcs(listed, RINGS, **options), expected)


def test_bad_pixels_go_along_with_their_frames(tmp_path):
    events = kernels.photon_list(frames(WITH_GAPS))
    chosen = events.cache()[[5, 3, 0]].frames([3, 1]).select("pixel", "photons")
    expected = collect(by_frame(WITH_GAPS)[[5, 3, 0]].frames([3, 1]), "data")["value"]
    for listed in (chosen, written(chosen, tmp_path / "list.h5")):
        np.testing.assert_array_equal(as_frames(listed), expected)


@pytest.mark.parametrize("small_shares", [0, 1 << 20])
def test_a_file_has_the_changes_of_the_masks(tmp_path, small_shares):
    """It is read as the manual says, from parts and from shares that are too small for one."""
    events = kernels.photon_list(frames(WITH_GAPS)).apply_frames(
        lambda pixel: {"even": pixel % 2 == 0}, field="pixel"
    )
    write = tm.Write(tmp_path / "list.h5", ["pixel", "photons"], where="even")
    write = write._with_sizes(chunk=24, small_shares=small_shares)
    tm.reduce({"out": write}, events, backend="serial")
    bad = np.zeros((6, 4, 192 + 64), bool)
    with h5py.File(write.path) as file:
        for train, (first, count) in enumerate(file["index/frames/badPixelRows"]):
            for frame, pixel, bits in file["index/frames/badPixels"][first : first + count]:
                bad[train, frame:, pixel : pixel + 64] ^= (bits >> np.arange(64)) & 1 == 1
        rows = [file[name][:] for name in ("trainId", "frame", "pulseId", "pixel")]
    np.testing.assert_array_equal(bad[..., :192], BAD.reshape(6, 4, -1))
    train, frame, pixel = np.nonzero(WITH_GAPS.reshape(6, 4, -1)[..., ::2] > 0)
    np.testing.assert_array_equal(rows, [IDS[train], frame, 4 * frame, 2 * pixel])


def test_events_without_a_record_of_bad_pixels_give_no_frames():
    peaks = kernels.peaks(np.ones((2, 64, 64)), np.hypot(*np.indices((64, 64))), threshold=5)
    with pytest.raises(tm.DataError, match="do not record the bad pixels"):
        as_frames(peaks.rename({"pixels": "pixel"}), field="intensity")


def test_masks_of_large_frames_change_from_block_to_block():
    counts = np.zeros((14, 1 << 19), np.float32)
    counts[:, 5] = counts[np.arange(14), 1000 * np.arange(14)] = counts[3:9, -1] = np.nan
    events = kernels.photon_list(tm.trains(counts, rows_per_train=7))
    np.testing.assert_array_equal(np.isnan(as_frames(events)), np.isnan(counts))


def test_masks_that_repeat_are_stored_once(tmp_path):
    counts = np.tile(WITH_GAPS[4], (3000, 1, 1))
    events = kernels.photon_list(tm.trains(counts, rows_per_train=4))
    stored = written(events, tmp_path / "list.h5")
    with h5py.File(tmp_path / "list.h5") as file:
        assert (
            len(file["index/frames/badPixels"]) < file["index/frames/badPixelRows"][:, 1].sum() / 5
        )
    np.testing.assert_array_equal(as_frames(stored[-2:]), counts[-8:])


def test_an_absent_module_is_bad_also_where_modules_begin_within_a_word(tmp_path):
    shape = {"trains": 3, "frames": 3, "modules": 3, "module_shape": (10, 7)}
    tm.testing.write_run(tmp_path / "run", kind="photons", rate=0.1, trains_per_file=2, **shape)
    next((tmp_path / "run").glob("*AGIPD01-S00001.h5")).unlink()
    detector = AGIPD1M(RunDirectory(tmp_path / "run", parallelize=False), min_modules=1)
    expected = collect(tm.trains(detector), "data")["value"].values
    assert np.isnan(expected[-1, 1]).all()
    events = kernels.photon_list(detector)
    for listed in (events, written(events, tmp_path / "list.h5")):
        np.testing.assert_array_equal(as_frames(listed), expected)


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
