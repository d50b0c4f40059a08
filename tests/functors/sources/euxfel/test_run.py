import os
import pickle
import shutil
import warnings

import extra_data
import h5py
import numpy as np
import pytest
from extra_data import voview
from extra_data.tests import make_examples

import trainmap as tm
from trainmap.functors.runtime.fork import forked_map

CAMERA = "CAM/DET/ONE:output"
KEY = "data.value"


def open_run(folder, **options):
    return extra_data.RunDirectory(folder, parallelize=False, **options)


def write(folder, ids, counts, sequence=0, flags=None, version="1.2", old=False):
    """A file whose rows hold 10 times their train's ID plus their place in it."""
    path = folder / f"RAW-R0001-DA01-S{sequence:05}.h5"
    counts = np.array(counts, np.uint64)
    first = counts.cumsum() - counts
    rows = [10 * tid + row for tid, count in zip(ids, counts, strict=True) for row in range(count)]
    with h5py.File(path, "w") as file:
        file["INDEX/trainId"] = np.array(ids, np.uint64)
        listing = "METADATA/dataSourceId"
        if version != "0.5":
            listing = "METADATA/dataSources/dataSourceId"
            file["METADATA/dataFormatVersion"] = [version.encode()]
            file["INDEX/flag"] = np.array(flags or [1] * len(ids), np.int32) ^ (version == "1.1")
        file[listing] = [f"INSTRUMENT/{CAMERA}/data".encode(), b""]
        file[f"INSTRUMENT/{CAMERA}/data/value"] = np.array(rows, np.int64)
        index = file.create_group(f"INDEX/{CAMERA}/data")
        index["first"] = first
        if old:
            index["last"], index["status"] = first + counts - (counts > 0), counts > 0
        else:
            index["count"] = counts
    return path


def values(source):
    return {(index, tid): np.asarray(data).tolist() for index, tid, data in tm.trains(source)}


def assert_same_trains(ours, run):
    """Against EXtra-data's own mapping, which has a frame axis only in some trains."""
    found = {train_id: data for _, train_id, data in ours}
    assert found
    for train_id, expected in run.trains():
        if train_id not in found:
            assert all(set(keys) == {"metadata"} for keys in expected.values())
            continue
        assert found[train_id].keys() == expected.keys()
        for source, keys in expected.items():
            assert found[train_id][source].keys() == keys.keys()
            for key, value in keys.items():
                got = found[train_id][source][key]
                if key.startswith("image.") and np.ndim(got) > np.ndim(value):
                    got = got[0]
                np.testing.assert_equal(got, value)
                assert np.asarray(got).dtype == np.asarray(value).dtype


@pytest.fixture(scope="module")
def gappy(tmp_path_factory):
    return tm.testing.write_run(
        tmp_path_factory.mktemp("gappy"),
        frames=[3, 2, 1, 3, 0, 2, 3, 3, 1, 2, 3, 3],
        modules=2,
        module_shape=(6, 4),
        rate=2,
        gaps=True,
    )


@pytest.mark.filterwarnings("ignore:Train validation")
@pytest.mark.parametrize("version", ["0.5", "1.0", "1.1", "1.2", "1.3"])
def test_every_version_gives_what_extra_data_gives(tmp_path, version):
    tm.testing.write_run(
        tmp_path, kind="raw", trains=8, module_shape=(4, 2), gaps=True, version=version
    )
    run = open_run(tmp_path, inc_suspect_trains=False)
    assert len(run.train_ids) == 8
    assert_same_trains(tm.trains(run), run)
    assert_same_trains(tm.trains(tmp_path), run)


def test_index_is_right_for_every_kind_of_gap(gappy):
    run = open_run(gappy.folder)
    for place, name in enumerate(gappy.sources):
        source = tm.trains(run[name, "image.data"])
        assert source.train_ids.tolist() == gappy.train_ids.tolist()
        found = list(source)
        assert [index for index, _, _ in found] == gappy.present[:, place].nonzero()[0].tolist()
        good = gappy.mask[place] == 0
        for _, train_id, data in found:
            planted = gappy.photons(train_id)[:, place]
            np.testing.assert_allclose(data[:, good], planted[:, good], rtol=0.05, atol=0.6)


@pytest.mark.parametrize("workers", [1, 3])
def test_map_fills_the_right_places(gappy, workers):
    first = tm.alloc(12, fill=np.nan)

    def kernel(index, train_id, data):
        first[index] = data[0]

    report = tm.map(kernel, open_run(gappy.folder)[gappy.xgm], workers=workers)
    expected = np.where(gappy.frames > 0, gappy.i0[:, 0], 1)
    np.testing.assert_equal(first, np.where(gappy.xgm_present, expected, np.nan))
    assert list(report.missing) == gappy.train_ids[~gappy.xgm_present].tolist()


def test_a_source_gives_the_keys_that_each_train_has(gappy):
    source = open_run(gappy.folder)[gappy.motor[0]]
    found = list(tm.trains(source))
    assert [set(data) for _, _, data in found] == [source.keys()] * 11
    positions = [data["actualPosition.value"] for _, _, data in found]
    assert positions == gappy.position[gappy.motor_present].tolist()
    assert list(tm.trains(source.select_keys("actualPosition")).fields) == ["actualPosition.value"]


def test_an_image_key_brings_hidden_labels(gappy):
    source = tm.trains(open_run(gappy.folder)[gappy.sources[0], "image.data"])
    assert list(source.fields) == ["data", "cellId", "pulseId", "gain", "mask"]
    assert [len(data) for _, _, data in source[:4].pulses([4, 8])] == [2, 2]
    counts = tm.reduce({"n": tm.Sum(by="cellId")}, source)["n"]["count"]
    frames = gappy.frames[gappy.present[:, 0]]
    assert counts.values[:, 0, 0].tolist() == [(frames > cell).sum() for cell in range(3)]


def test_selections_aliases_and_units(gappy):
    run = open_run(gappy.folder).with_aliases({"delay_line": gappy.motor, "xgm": gappy.xgm[0]})
    part = run.select([gappy.motor, gappy.xgm]).select_trains(np.s_[2:9])
    source = tm.trains(part)
    assert_same_trains(source, part)
    assert [field.units for field in source.fields.values()] == ["uJ", "mm"]
    jobs = {"delay": tm.Collect("delay_line"), "xgm": tm.Collect(("xgm", gappy.xgm[1]))}
    result = tm.reduce(jobs, source, backend="serial")
    np.testing.assert_equal(result["delay"]["value"].values, part[gappy.motor].ndarray())
    np.testing.assert_equal(result["xgm"]["value"].values, part[gappy.xgm].ndarray())


def test_no_trains_selected(gappy):
    source = tm.trains(open_run(gappy.folder).select_trains(np.s_[:0]))
    assert len(source) == 0
    assert source.fields[gappy.sources[0], "image.data"].shape == (6, 4)


def test_a_functor_pickles(gappy):
    source = tm.trains(open_run(gappy.folder)[gappy.sources[1], "image.data"])
    expected = values(source)
    assert values(pickle.loads(pickle.dumps(source))) == expected


def test_a_mock_file_with_hundreds_of_keys(tmp_path):
    path = str(tmp_path / "RAW-R0450-DA01-S00001.h5")
    make_examples.make_fxe_da_file(path, format_version="1.0")
    rng = np.random.default_rng(0)
    with h5py.File(path, "r+") as file:
        names = []
        file.visit(names.append)
        for name in names:
            if name.endswith(("/value", "/intensityTD")) and file[name].dtype.kind in "fiu":
                file[name][...] = rng.integers(100, size=file[name].shape)
    run = extra_data.H5File(path).select_trains(np.s_[199:201])
    source = tm.trains(run)
    assert len(source.fields) > 200
    assert_same_trains(source, run)
    assert {name: field.units for name, field in source.fields.items()} == {
        name: run[name].units or None for name in source.fields
    }


def test_a_facility_file_stripped_of_its_metadata(shared_data):
    with pytest.raises(tm.DataError, match="has no METADATA.*tm.hdf5"):
        tm.trains(shared_data / "RAW-R0016-DA03-S00000.h5")


def test_legacy_names_and_auxiliary_sources(tmp_path):
    path = write(tmp_path, [5, 6], [1, 1])
    with h5py.File(path, "r+") as file:
        for section in ("INDEX", "INSTRUMENT"):
            file[f"{section}/OLD:output"] = h5py.SoftLink(f"/{section}/{CAMERA}")
        file["METADATA/dataSources/dataSourceId"][1] = b"INSTRUMENT/OLD:output/data"
        file["METADATA/auxiliarySources/REDUCTION"] = [b"REDUCTION/CUT/data"]
        file["REDUCTION/CUT/data/kept"] = [7]
        file["INDEX/CUT/data/first"], file["INDEX/CUT/data/count"] = [0, 0], [0, 1]
    run = open_run(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sources = [tm.trains(run), tm.trains(tmp_path)]
    for source in sources:
        pairs = [(data[CAMERA][KEY], data["OLD:output"][KEY]) for _, _, data in source]
        assert pairs == [(50, 50), (60, 60)]
    assert values(run.auxiliary["DA01@CUT", "data.kept"]) == {(1, 6): 7}


def test_an_overview_file_follows_a_moved_run(tmp_path):
    truth = tm.testing.write_run(tmp_path / "a", trains=8, module_shape=(4, 2), gaps=True)
    plain = open_run(truth.folder)
    expected = values(plain[truth.sources[0], "image.data"])
    voview.write_atomic(str(truth.folder / "overview.h5"), plain)
    run = open_run(truth.folder)
    assert len(run.files) == 1
    assert_same_trains(tm.trains(run), plain)
    assert_same_trains(tm.trains(truth.folder / "overview.h5"), plain)
    moved = open_run(shutil.move(truth.folder, tmp_path / "b"))
    assert values(moved[truth.sources[0], "image.data"]) == expected


@pytest.mark.parametrize("old", [False, True])
def test_zero_and_unordered_ids(tmp_path, old):
    write(tmp_path, [7, 0, 5, 6, 9, 0], [1, 2, 1, 0, 1, 0], old=old)
    expected = {(0, 5): 50, (2, 7): 70, (3, 9): 90}
    assert values(open_run(tmp_path)[CAMERA, KEY]) == expected
    assert {(i, t): data[CAMERA][KEY] for i, t, data in tm.trains(tmp_path)} == expected


def test_rows_follow_first_across_a_hole(tmp_path):
    with h5py.File(write(tmp_path, [5, 6], [3, 2]), "r+") as file:
        file[f"INDEX/{CAMERA}/data/count"][0] = 2
    assert values(open_run(tmp_path)[CAMERA, KEY]) == {(0, 5): [50, 51], (1, 6): [60, 61]}


@pytest.mark.filterwarnings("ignore:Train validation")
@pytest.mark.parametrize("version", ["0.5", "1.0", "1.1"])
def test_suspect_trains(tmp_path, version):
    path = write(tmp_path, [5, 8, 6, 7, 8], [1] * 5, flags=[1, 0, 1, 1, 1], version=version)
    with h5py.File(path, "r+") as file:
        file[f"INSTRUMENT/{CAMERA}/data/value"][1] = -1
    key = open_run(tmp_path, inc_suspect_trains=False)[CAMERA, KEY]
    assert list(values(key).values()) == [50, 60, 70, 80]
    total = {"total": tm.Sum((CAMERA, KEY))}
    with pytest.raises(tm.DataError, match="train 8 twice.*S00000.h5.*inc_suspect_trains"):
        tm.reduce(total, tmp_path, backend="serial")
    with pytest.warns(RuntimeWarning, match="flagged as suspect"):
        result = tm.reduce(total, tmp_path, backend="serial", on_error="skip")
    assert (result["total"]["sum"], list(result.report.skipped)) == (50 + 60 + 70, [8])


def test_the_frame_axis_does_not_depend_on_the_selection(tmp_path):
    write(tmp_path, [5, 6], [1, 1])
    write(tmp_path, [7, 8], [1, 2], sequence=1)
    key = open_run(tmp_path)[CAMERA, KEY]
    assert values(key[:1]) == {(0, 5): [50]}
    assert values(key[2:3]) == {(0, 7): [70]}


def test_an_index_that_gives_a_row_to_two_trains(tmp_path):
    with h5py.File(write(tmp_path, [5, 6], [2, 2]), "r+") as file:
        file[f"INDEX/{CAMERA}/data/first"][1] = 1
    with pytest.raises(tm.DataError, match="S00000.h5.*row 1 to two trains"):
        tm.trains(tmp_path)


@pytest.mark.parametrize("name", ["INDEX/trainId", "INDEX/flag", f"INDEX/{CAMERA}/data/count"])
def test_an_index_that_claims_a_huge_length(tmp_path, name):
    with h5py.File(write(tmp_path, [5, 6], [1, 1]), "r+") as file:
        del file[name]
        file.create_dataset(name, (2**40,), "u8", chunks=(1024,))
    with pytest.raises(tm.DataError, match="S00000.h5 claims 1,099,511,627,776 entries"):
        tm.trains(tmp_path)


@pytest.mark.parametrize("count", [3, 2**26, 2**30, 2**63])
def test_an_index_past_its_dataset(tmp_path, count):
    with h5py.File(write(tmp_path, [5, 6], [1, 1]), "r+") as file:
        file[f"INDEX/{CAMERA}/data/count"][1] = count
    with pytest.raises(tm.DataError, match="S00000.h5.*points past"):
        list(tm.trains(tmp_path))


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("INDEX/trainId", None, "S00001.h5 has no INDEX/trainId"),
        ("METADATA/dataSources", None, "S00001.h5 has no METADATA"),
        (f"INDEX/{CAMERA}/data/first", None, "S00001.h5 has data of CAM.* but no INDEX"),
        (f"INDEX/{CAMERA}", None, "S00001.h5 has data of CAM.* but no INDEX"),
        (f"INDEX/{CAMERA}/data/count", [1], "S00001.h5 has 1 entries for 2 trains"),
        (f"INSTRUMENT/{CAMERA}/data/value", np.zeros((2, 3)), "S00001.h5 has rows of shape"),
        (f"INSTRUMENT/{CAMERA}/data/value", None, "S00001.h5"),
    ],
)
def test_an_inconsistent_file_is_named(tmp_path, name, replacement, message):
    write(tmp_path, [5, 6], [1, 1])
    with h5py.File(write(tmp_path, [7, 8], [1, 1], sequence=1), "r+") as file:
        del file[name]
        if replacement is not None:
            file[name] = replacement
    with pytest.raises(tm.DataError, match=message):
        list(tm.trains(tmp_path))


def test_many_files_and_a_truncated_one(tmp_path):
    paths = [write(tmp_path, [n + 1], [1], sequence=n) for n in range(60)]
    found = [data[CAMERA][KEY] for _, _, data in tm.trains(tmp_path)]
    assert found == list(range(10, 601, 10))
    os.truncate(paths[31], 1000)
    with pytest.raises(tm.DataError, match="S00031.h5 is truncated"):
        tm.trains(tmp_path)


def test_what_is_not_a_run(tmp_path, gappy):
    with pytest.raises(tm.DataError, match="holds no .h5 files"):
        tm.trains(tmp_path)
    with pytest.raises(tm.DataError, match="does not exist"):
        tm.trains(tmp_path / "r0002")
    with pytest.raises(TypeError, match="modules= applies to detectors"):
        tm.trains(open_run(gappy.folder), modules=[0])
    with pytest.raises(TypeError, match="AliasIndexer has no trains"):
        tm.trains(open_run(gappy.folder).alias)


def test_the_work_of_a_child_that_dies_is_repeated():
    psutil = pytest.importorskip("psutil")
    parent, before = os.getpid(), psutil.Process().children()

    def square(number):
        if os.getpid() != parent and number > 50:
            os._exit(1)
        return number * number

    assert forked_map(square, [(n,) for n in range(100)]) == [n * n for n in range(100)]
    assert set(psutil.Process().children()) <= set(before)


def test_a_remembered_index_follows_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr("trainmap.functors.h5.remembered._SETTLING_NS", 0)
    truth = tm.testing.write_run(tmp_path, None, trains=5)
    run = open_run(tmp_path)
    with run:
        key = run[truth.xgm]
    assert [len(list(tm.trains(key))) for _ in range(2)] == [5, 5]
    with h5py.File(key.files[0].filename, "r+") as file:
        file[f"INDEX/{truth.xgm[0]}/data/count"][2] = 0
    assert [index for index, _, _ in tm.trains(key)] == [0, 1, 3, 4]
