import contextlib
import os
import pickle
import random
import shutil
from pathlib import Path

import extra_data.components
import h5py
import numpy as np
import pytest
import xarray as xr
from disk_faults import full_disk, in_child, killed_at_each_step, public_folder, read_only

import trainmap as tm
from trainmap.functors.cache import manifest
from trainmap.functors.cache.blocks import save
from trainmap.functors.cache.manifest import describe
from trainmap.functors.cache.memory import cache_memory
from trainmap.functors.fingerprint.entries import digest
from trainmap.upgrade.fingerprints import first_set, old_fingerprint

KEPT = Path(__file__).parents[2] / "formats"
DATA = np.arange(120.0).reshape(12, 2, 5)


@pytest.fixture(params=["disk", "memory"])
def place(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None


@pytest.fixture(autouse=True)
def several_trains_a_block(monkeypatch):
    monkeypatch.setattr(manifest, "_BLOCKS", 4)


def counted(source, scale=2):
    calls = tm.alloc(len(source), int)

    def kernel(index, train_id, data):
        calls[index] += 1
        return data * scale

    return source.apply(kernel), calls


def collect(source, field="data", **options):
    return tm.reduce({"c": tm.Collect(field)}, source, **options)["c"]["value"].values


def rows(source):
    return np.array([data for _, _, data in source])


def write(path, data):
    with h5py.File(path, "w") as file:
        file["x"] = data
    return tm.hdf5(path, "x")


def test_sample_depends_on_seed_and_id_alone():
    source = tm.trains(np.zeros(20_000), train_ids=10**9 + np.arange(20_000))
    states = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    ids = source.sample(0.1, seed=3).train_ids
    assert states == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )
    assert abs(len(ids) - 2000) < 4 * 1800**0.5
    assert set(source[::-2].sample(0.1, seed=3).train_ids) == {i for i in ids if i % 2}
    assert set(source.sample(0.02, seed=3).train_ids) < set(ids)
    assert abs(len(np.intersect1d(ids, source.sample(0.1, seed=4).train_ids)) - 200) < 60
    assert len(source.sample(1)) == len(source)


def test_sample_is_never_empty_and_reads_no_more():
    sparse = tm.trains([np.ones(1)] * 3, train_ids=list("abc"))
    gappy = tm.trains(np.ones(1), rows_per_train=[0] * 20 + [1])
    for seed in range(5):
        assert len(list(sparse.sample(1e-9, seed))) == len(list(gappy.sample(0.1, seed))) == 1
    assert len(sparse[:0].sample(0.5)) == 0
    source, calls = counted(tm.trains(DATA))
    chosen = source.sample(0.3, seed=1)
    np.testing.assert_array_equal(rows(chosen), 2 * DATA[chosen.train_ids])
    assert calls.nonzero()[0].tolist() == chosen.train_ids.tolist()
    for rate in (0, 10, float("nan"), "0.1"):
        with pytest.raises(ValueError, match="fraction"):
            sparse.sample(rate)


@pytest.mark.parametrize("backend", ["processes", "threads"])
def test_parallel_first_pass_and_replay_without_kernels(place, backend):
    source, calls = counted(tm.trains(DATA))
    source = source.cache(place)
    np.testing.assert_array_equal(collect(source, workers=3, backend=backend), 2 * DATA)
    assert (calls[1:] == 1).all()
    calls[:] = 0
    for _, _, data in source:
        data[:] = -1
    np.testing.assert_array_equal(collect(source, workers=2), 2 * DATA)
    np.testing.assert_array_equal(rows(source[[7, 0, 7]].roi(np.s_[1])), 2 * DATA[[7, 0, 7], 1])
    assert not calls.any()


def varied(index, train_id, data):
    if index == 4:
        return None
    return {
        "peaks": tm.Rows(np.arange(index % 3)),
        "ragged": np.ones(index),
        "masked": np.ma.array([index, 2], mask=[False, True]),
        "number": index if index else 0.5,
        "sometimes": None if index % 2 else np.float32(index),
        "nested": {"a": [1, (2.0, "x")], 3: b"\0"},
    }


def framed():
    counts = [2, 0, 3, 1, 3, 2, 0, 1]
    det = tm.trains(DATA.astype(np.uint16), rows_per_train=counts)
    flags = tm.trains(np.arange(3, dtype=np.int8), train_ids=[0, 2, 5])
    return tm.trains({"det": det, "flag": flags}, join="outer")


def labelled():
    coords = {"trainId": np.arange(12) + 50, "module": [3, 7]}
    return tm.trains(xr.DataArray(DATA, coords, ("trainId", "module", "x"), attrs={"units": "keV"}))


SOURCES = {
    "varied": lambda: framed().apply(varied),
    "framed": framed,
    "masked": lambda: tm.trains(np.ma.masked_greater(np.arange(9), 6)),
    "labelled": labelled,
    "text": lambda: tm.trains([{"a": "x"}, {"b": "yy"}, {"a": "z"}], train_ids=["07", "b", "c"]),
    "windows": lambda: tm.trains(DATA).windows(3, pad=True),
    "all dropped": lambda: tm.trains(DATA).apply(lambda *train: None),
    "empty": lambda: tm.trains(DATA[:0]),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_cache_changes_nothing(place, name):
    plain = SOURCES[name]()
    source = plain.cache(place)
    assert repr(list(source)) == repr(list(plain))
    source.fields  # noqa: B018, as a pass over no trains writes nothing.
    passes = [source, source[::-1][::-1]] + ([tm.chunks(place)] if place else [])
    expected = tm.map(lambda *train: None, plain, backend="serial")
    for each in passes:
        assert repr(list(each)) == repr(list(plain))
        assert repr(each.fields) == repr(plain.fields)
        report = tm.map(lambda *train: None, each, backend="serial")
        np.testing.assert_equal(
            [report.missing, report.dropped], [expected.missing, expected.dropped]
        )


def test_rows_reach_reducers_and_later_steps(place):
    plain = framed().apply(varied)
    for field in ("peaks", "masked", "det", "sometimes"):
        found = collect(plain.cache(place), field, backend="serial")
        np.testing.assert_array_equal(found, collect(plain, field, backend="serial"))
    slots = tm.trains(np.arange(24.0).reshape(8, 3))
    later = tm.trains({"det": framed().select("det"), "xgm": slots}).frames(np.s_[1:])
    one, two = (
        each.frames([1]).per_pulse("xgm", like="det") for each in (later, later.cache(place))
    )
    assert repr(list(one)) == repr(list(two))


def test_labels_can_still_be_looked_at_ahead(place):
    pulses = tm.trains(np.arange(12) % 3 * 4, rows_per_train=3)
    det = counted(tm.trains(DATA, rows_per_train=3))[0].apply(lambda i, t, data: tm.Rows(data))
    plain = tm.trains({"data": tm.trains(DATA, rows_per_train=3), "pulseId": pulses})
    np.testing.assert_array_equal(collect(plain.cache(place).pulses([4]), workers=2), DATA[1::3])
    scan = tm.trains({"det": det, "motor": np.array([1.0, 1, 2, 2])}, join="outer").cache(place)
    found = tm.reduce({"s": tm.Sum("det", by=tm.Steps("motor"))}, scan, workers=2)["s"]["sum"]
    np.testing.assert_array_equal(found, 2 * DATA.reshape(2, 6, 2, 5).sum(axis=1))


@pytest.mark.parametrize("kind", ["raw", "corrected"])
def test_a_detector_run_gives_the_same_bits_from_its_cache(tmp_path, kind):
    tm.testing.write_run(
        tmp_path / "run", "agipd", kind, trains=6, frames=4, modules=2, module_shape=(8, 8)
    )

    def source():
        run = extra_data.RunDirectory(tmp_path / "run")
        return tm.trains(extra_data.components.AGIPD1M(run, raw=kind == "raw"))

    jobs = {"m": tm.MeanStd("data", by="cellId")}
    first, again = (tm.reduce(jobs, source().cache(tmp_path / "c"), workers=n)["m"] for n in (2, 1))
    xr.testing.assert_identical(first, again)
    xr.testing.assert_allclose(first, tm.reduce(jobs, source(), workers=1)["m"])
    assert len(list((tmp_path / "c").iterdir())) == 1


def test_changes_are_noticed(place, tmp_path):
    offset = np.zeros(1)
    source = write(tmp_path / "a.h5", DATA).apply(lambda i, t, data: data + offset).cache(place)
    np.testing.assert_array_equal(rows(source), DATA)
    offset[0] = 3
    np.testing.assert_array_equal(rows(source), DATA + 3)
    write(tmp_path / "b.h5", -DATA)
    os.replace(tmp_path / "b.h5", tmp_path / "a.h5")
    source = tm.hdf5(tmp_path / "a.h5", "x").apply(lambda i, t, data: data + offset).cache(place)
    np.testing.assert_array_equal(rows(source), 3 - DATA)


def test_a_version_does_not_hide_a_changed_file(tmp_path):
    gain = tmp_path / "gain"
    source = tm.trains([1]).apply(lambda i, t, x: x * int(gain.read_text()))
    for text, version, expected in [("2", 1, 2), ("30", 1, 30), ("30", 2, 30)]:
        gain.write_text(text)
        assert rows(source.cache(tmp_path, version=version)).tolist() == [expected]


def test_replay_when_the_files_are_gone(place, tmp_path):
    source = counted(write(tmp_path / "a.h5", DATA))[0].cache(place)
    collect(source, workers=2)
    os.truncate(tmp_path / "a.h5", 0)
    os.unlink(tmp_path / "a.h5")
    np.testing.assert_array_equal(collect(source, workers=2), 2 * DATA)
    if place:
        np.testing.assert_array_equal(rows(tm.chunks(place.rename(tmp_path / "moved"))), 2 * DATA)


def test_a_cached_source_pickles(place):
    source = labelled().cache(place)
    list(source[:5])
    np.testing.assert_array_equal(rows(pickle.loads(pickle.dumps(source))), DATA)
    assert not place or len(list(place.iterdir())) == 1


def test_samples_side_by_side(tmp_path):
    source, calls = counted(tm.trains(DATA))
    for _ in range(2):
        calls[:] = 0
        for seed in (1, 2):
            chosen = source.sample(0.5, seed).cache(tmp_path)
            np.testing.assert_array_equal(rows(chosen), 2 * DATA[chosen.train_ids])
    assert not calls.any()
    with pytest.raises(tm.DataError, match=r"(?s)2 caches.*seed=1"):
        tm.chunks(tmp_path)


def test_an_interrupted_pass_is_completed(place):
    source, calls = counted(tm.trains(DATA))
    source = source.cache(place)
    list(source[:4])
    if place:
        with pytest.raises(tm.DataError, match="incomplete: it lacks 6 of 12"):
            tm.chunks(place)
    calls[:] = 0
    np.testing.assert_array_equal(collect(source, workers=2), 2 * DATA)
    assert calls[1:].tolist() == [0] * 5 + [1] * 6


def test_a_fault_in_a_neighbour_does_no_harm(place):
    source = tm.trains(range(12)).apply(lambda i, t, x: 12 // (x - 4)).cache(place)
    assert rows(source[[3, 5]]).tolist() == [-12, 12]
    with pytest.raises(ZeroDivisionError) as caught:
        collect(source, workers=2)
    assert "4" in " ".join(caught.value.__notes__).split("\n")[0]


def test_a_kill_at_each_step(tmp_path):
    folder = tmp_path / "cache"
    source = counted(tm.trains(DATA[:2]))[0].cache(folder)
    rows(counted(tm.trains(DATA[:2]))[0].cache(tmp_path / "warm"))
    for _ in killed_at_each_step(lambda: list(source) and None):
        if list(folder.glob("*/cache.npz")):
            with contextlib.suppress(tm.DataError):
                np.testing.assert_array_equal(rows(tm.chunks(folder)), 2 * DATA[:2])
        np.testing.assert_array_equal(rows(source), 2 * DATA[:2])
        shutil.rmtree(folder)


def test_two_processes_fill_one_cache(tmp_path):
    source = counted(tm.trains(DATA))[0].cache(tmp_path)
    found = tm.alloc((2, *DATA.shape))
    tm.map(lambda i, *_: found.__setitem__(i, rows(source)), range(2), workers=2)
    np.testing.assert_array_equal(found, [2 * DATA] * 2)
    np.testing.assert_array_equal(rows(tm.chunks(tmp_path)), 2 * DATA)
    assert len(list(tmp_path.glob("*/*"))) == 1 + 4


def test_full_disk_and_read_only_folder():
    noise = np.random.default_rng(0).random((8, 2000))
    with public_folder() as folder:
        source = tm.trains(noise).cache(folder)
        list(source[:2])

        def attempt(fault):
            with fault:
                return rows(source)

        assert "no room" in str(in_child(lambda: attempt(full_disk(10_000)))[1])
        assert "read-only" in str(in_child(lambda: attempt(read_only(folder)))[1])
        np.testing.assert_array_equal(rows(source), noise)
        np.testing.assert_array_equal(in_child(lambda: attempt(read_only(folder)))[1], noise)


def test_a_truncated_chunk_is_named_and_can_be_made_again(tmp_path):
    source = tm.trains(DATA).cache(tmp_path)
    list(source)
    path = sorted(tmp_path.glob("*/0*.npz"))[1]
    os.truncate(path, 100)
    with pytest.raises(tm.DataError, match=f"{path.name}.*delete it"):
        list(source)
    path.unlink()
    np.testing.assert_array_equal(rows(source), DATA)


def test_objects_need_the_memory_form(tmp_path):
    source = tm.trains(range(2)).apply(lambda i, t, x: Path(str(x)))
    assert [data for _, _, data in source.cache()] == [Path("0"), Path("1")]
    with pytest.raises(TypeError, match="holds a PosixPath"):
        list(source.cache(tmp_path))


def test_random_steps_draw_from_the_seed_of_the_call(place):
    plain = tm.trains(range(8)).apply(lambda *train: tm.rng().random())
    source = plain.cache(place)
    collect(source[:3], seed=5, backend="serial")
    for seed in 6, 5, 0:
        options = {"seed": seed, "backend": "serial"}
        np.testing.assert_array_equal(collect(source, **options), collect(plain, **options))
    np.testing.assert_array_equal(rows(source), rows(plain))


def test_a_small_budget_does_not_decode_a_cache_again_for_each_region(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "_BLOCKS", 256)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (400, 512, 512), "u2", chunks=(1, 512, 512))
    source = tm.hdf5(tmp_path / "a.h5", "x").cache(tmp_path / "cache")
    plan = tm.plan({"s": tm.Sum()}, source, backend="serial", memory="500 MB")
    small = tm.plan({"s": tm.Sum()}, source, backend="serial", memory="40 MB")
    assert small.bytes_to_read == plan.bytes_to_read


def test_version_1_opens():
    found = list(tm.chunks(KEPT / "cache-1"))
    assert [train_id for _, train_id, _ in found] == [0, 2]
    np.testing.assert_equal(found[1][2], {"data": [4, 5], "peaks": [0, 1], "note": ["a", 2]})


def gappy(name):
    """Trains 0 to 8, of which each field lacks others, and 4 and 8 have no data at all."""
    counts = {"a": [0, 1, 0, 0, 0, 2, 1, 0, 0], "b": [1, 0, 1, 1, 0, 1, 0, 1, 0]}[name]
    return tm.trains(np.arange(2.0 * sum(counts)).reshape(-1, 2), rows_per_train=counts)


@pytest.mark.parametrize(
    "step",
    [
        lambda source: source,
        lambda source: source.filter(lambda index, train_id, data: train_id != 6),
        lambda source: source.apply_frames(lambda rows: 2 * rows, field="b"),
    ],
)
def test_a_pass_over_one_field_completes_a_cache_with_gaps(tmp_path, step):
    source = step(tm.trains({"a": gappy("a"), "b": gappy("b")}, join="outer"))
    tm.reduce({"s": tm.Sum("a")}, source.cache(tmp_path), backend="serial")
    reducers = {name: tm.Collect(name) for name in "ab"}
    expected, found = (
        tm.reduce(reducers, each, backend="serial") for each in (source, tm.chunks(tmp_path))
    )
    assert all(found[name].equals(expected[name]) for name in "ab")
    assert repr(list(tm.chunks(tmp_path))) == repr(list(source))


def test_a_cache_without_the_second_set_serves_until_that_changes(tmp_path):
    order = {"a": 1, "b": 2}
    calls = []

    def kernel(index, train_id, data):
        calls.append(index)
        return np.array(list(order.values()))

    def first_train():
        return next(iter(tm.trains(range(1)).apply(kernel).cache(tmp_path)))[2].tolist()

    # This is how release 5be12cd named and described the cache.
    source = tm.trains(range(1)).apply(kernel)
    key = digest(first_set(old_fingerprint({"source": source, "version": None})))
    key += "-" + digest({})[:16]
    save(tmp_path / key / "cache.npz", [describe(source, source._bind(), key, {})], "cache")
    assert first_train() == [1, 2]
    calls.clear()
    assert first_train() == [1, 2] and not calls and os.listdir(tmp_path) == [key]
    order["a"] = order.pop("a")
    assert first_train() == [2, 1]


def test_the_memory_that_caches_take_is_known_beforehand(tmp_path):
    def needs(source):
        return cache_memory(source._bind().columns.values())

    frames = tm.trains(np.ones((600, 32, 32), np.float32), rows_per_train=2)
    doubles = frames.apply_frames(lambda rows: rows.astype(np.float64))
    kept = 600 * 32 * 32 * 8
    assert needs(doubles) == (0, 0)
    assert needs(doubles.cache()).shared == kept
    assert needs(doubles.cache()[:1].cache(tmp_path)).shared == kept
    on_disk = needs(doubles.cache(tmp_path))
    block = kept // 4
    assert on_disk.shared == 0 and block < on_disk.each_worker <= 4 * block


def test_a_cache_in_memory_that_cannot_fit_is_refused(tmp_path):
    lines = np.ones((4000, 1, 512), np.float32)  # They grow to 4.2 GB.
    source = tm.trains(lines).apply_frames(lambda rows: rows.repeat(512, axis=1))
    with pytest.raises(MemoryError, match="cache"):
        tm.plan({"s": tm.Sum()}, source.cache(), memory="2 GB", workers=1)
    assert tm.plan({"s": tm.Sum()}, source.cache(tmp_path), memory="2 GB", workers=1)


def test_opened_caches_of_two_arrays_share_no_trains(tmp_path):
    results = []
    for name, rows in {"a": DATA, "b": DATA + 1}.items():
        cached = tm.trains(rows)[5:].cache(tmp_path / name)
        first = tm.reduce({"s": tm.Sum()}, cached, backend="serial")
        results.append(tm.reduce({"s": tm.Sum()}, tm.chunks(tmp_path / name), backend="serial"))
        assert results[-1]["s"].identical(first["s"])
    np.testing.assert_array_equal(tm.combine(results)["s"]["sum"], (2 * DATA[5:] + 1).sum(axis=0))
