import csv
import pickle

import numpy as np
import pytest

import trainmap as tm
from trainmap.functors.fingerprint.entries import fingerprint
from trainmap.functors.runtime import lru

zarr = pytest.importorskip("zarr")

DATA = np.arange(23 * 6 * 5, dtype=np.uint16).reshape(23, 6, 5)
LAYOUTS = {
    "v2": {"zarr_format": 2, "chunks": (4, 3, 5), "order": "F"},
    "v3": {"chunks": (1, 6, 5)},
    "sharded": {"chunks": (2, 3, 5), "shards": (8, 6, 5)},
}
CLIPS = {"007": DATA[:5], "a": DATA[5:5], "b": DATA[5:6], "c": DATA[6:]}


def write(store, layout="sharded", name=None):
    array = zarr.create_array(store, name=name, shape=DATA.shape, dtype="u2", **LAYOUTS[layout])
    array[:] = DATA
    return array


def rows(source):
    return np.array([data for _, _, data in source])


def total(source, **options):
    return tm.reduce({"s": tm.Sum()}, source, **options)["s"]["sum"].values


@pytest.fixture
def clips(tmp_path):
    group = zarr.open_group(tmp_path / "clips", mode="w")
    for name, clip in CLIPS.items():
        group.create_array(name, shape=clip.shape, dtype="u2", chunks=(4, 6, 5))[:] = clip
    return group


@pytest.fixture
def limit(request, monkeypatch):
    monkeypatch.setattr(lru, "DEFAULT_BYTES", request.param)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("limit", [1, 1 << 25], indirect=True)
def test_any_order_and_region(tmp_path, layout, limit):
    write(tmp_path, layout)
    source = pickle.loads(pickle.dumps(tm.zarr(tmp_path)))
    np.testing.assert_array_equal(rows(source), DATA)
    order = [22, 3, 3, 0, 17, 4, 9]
    np.testing.assert_array_equal(rows(source[order].roi(np.s_[1::2, 3])), DATA[order, 1::2, 3])


def test_shares_begin_at_shards(tmp_path):
    write(tmp_path)
    assert tm.zarr(tmp_path)._bind().column(None).cuts().nonzero()[0].tolist() == [0, 8, 16]


@pytest.mark.parametrize("kind", ["folder", "zip", "memory"])
@pytest.mark.parametrize("backend", ["processes", "threads"])
def test_workers_read_after_the_parent_has(tmp_path, kind, backend):
    store = {"folder": tmp_path, "memory": zarr.storage.MemoryStore()}.get(kind)
    if kind == "zip":
        with zarr.storage.ZipStore(store := tmp_path / "a.zip", mode="w") as zipped:
            write(zipped, "v3")
    else:
        write(store, "v3")
    source = tm.zarr(store)
    np.testing.assert_array_equal(rows(source), DATA)
    out = tm.alloc(like=DATA)
    tm.map(lambda i, _, data: out.__setitem__(i, data), source, workers=3, backend=backend)
    np.testing.assert_array_equal(out, DATA)


def test_group_of_clips(clips, tmp_path):
    source = tm.zarr(tmp_path / "clips")
    assert source.train_ids.tolist() == list(CLIPS)
    found = {train_id: data for _, train_id, data in source[::-1]}
    np.testing.assert_equal(found, {name: clip for name, clip in CLIPS.items() if len(clip)})
    np.testing.assert_array_equal(total(source, workers=2), DATA.sum(axis=0))


def test_the_arrays_of_a_group_must_agree_on_their_units(tmp_path):
    group = zarr.open_group(tmp_path)
    group["a"] = group["b"] = group["c"] = np.ones((2, 3))
    group["b"].attrs["units"] = "keV"
    assert tm.reduce({"s": tm.Sum()}, tm.zarr(tmp_path))["s"]["sum"].attrs["units"] == "keV"
    group["c"].attrs["units"] = "eV"
    with pytest.raises(tm.DataError, match="'b' is in keV, but 'c' is in eV"):
        tm.zarr(tmp_path)


def test_ids_from_the_store(tmp_path):
    write(tmp_path, name="det/frames")
    zarr.open_group(tmp_path)["ids"] = 100 + np.arange(23) // 10
    source = tm.zarr(tmp_path, "det/frames", train_ids="ids", rows_per_train="auto")
    assert [(i, len(data)) for _, i, data in source] == [(100, 10), (101, 10), (102, 3)]


def test_refusals(clips, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        tm.zarr(tmp_path / "nowhere")
    with pytest.raises(tm.DataError, match="not Zarr"):
        tm.zarr(tmp_path)
    with pytest.raises(tm.DataError, match="Did you mean '007'"):
        tm.zarr(clips, "0007")
    source = tm.zarr(clips)
    chunk = tmp_path / "clips/c/c/1/0/0"
    chunk.write_bytes(chunk.read_bytes()[:20])
    with pytest.raises(tm.DataError, match="clips, array 'c'.*damaged"):
        list(source)
    clips["d"] = np.zeros((2, 6, 4), np.uint16)
    with pytest.raises(tm.DataError, match=r"'d' is uint16 \(2, 6, 4\)"):
        tm.zarr(clips)


@pytest.mark.parametrize("in_memory", [False, True])
def test_rewritten_chunks_are_noticed(tmp_path, in_memory):
    array = write(zarr.storage.MemoryStore() if in_memory else tmp_path)
    source = tm.zarr(array)
    before = fingerprint(source)
    rows(source)
    assert fingerprint(source) == before
    array[22] = 1
    assert fingerprint(source) != before
    assert (rows(source)[22] == 1).all()


def test_public_stores_give_their_sums(shared_data):
    with (shared_data / "MANIFEST.tsv").open() as file:
        listed = [row for row in csv.DictReader(file, delimiter="\t") if ".zarr" in row["file"]]
    assert len(listed) == 2
    for row in listed:
        found = total(tm.zarr(shared_data / row["file"]), workers=2)
        assert found.sum() == float(row["sum_float64"])
