"""A source whose files have changed reads them as they now are, or refuses. No file vanishes."""

import glob
import os
import pickle

import h5py
import numpy as np
import pytest
from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm

SERIAL = {"backend": "serial"}
SMALL = {"trains": 6, "modules": 2, "module_shape": (16, 8)}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values(source):
    return [np.asarray(data).tolist() for _, _, data in source]


def total(source, **options):
    return tm.reduce({"s": tm.Sum()}, source, **SERIAL, **options)


def rewrite(path, change):
    with h5py.File(path, "r+") as file:
        change(file)
    os.utime(path, ns=(0, os.stat(path).st_mtime_ns + 1))  # However coarse the clock is.


def put(name, at, value):
    return lambda file: file[name].__setitem__(at, value)


def tag(name, **attributes):
    return lambda file: file[name].attrs.update(attributes)


MASK = "entry/instrument/detector/pixel_mask"
CHANGES = {
    "train IDs": put("ids", 0, 5),
    "units or scale": tag("x", scale_factor=3.0),
    "units or scale of": tag("x", units="keV"),
    "bad pixels": put(MASK, (0, 0), 1),
}


def write(path):
    with h5py.File(path, "w") as file:
        file["x"], file["ids"], file[MASK] = np.ones((2, 1, 1), "u2"), [10, 11], [[0]]
        file["x"].attrs["scale_factor"] = 2.0


@pytest.mark.parametrize("what", CHANGES)
@pytest.mark.parametrize("kind", ["path", "link", "pickled", "open"])
def test_what_was_learnt_from_a_file_is_checked(kind, what):
    write("a.h5")
    if kind == "open":
        with h5py.File("a.h5") as file:
            source = tm.trains(file["x"], train_ids="ids")
    else:
        if kind == "link":  # The frames stay as they are, in a file of their own.
            write("frames.h5")
            rewrite("a.h5", lambda file: file.pop("x"))
            rewrite("a.h5", lambda file: file.update(x=h5py.ExternalLink("frames.h5", "x")))
        source = tm.hdf5("a.h5", "x", train_ids="ids", unpack=False)
    if kind == "pickled":
        source = pickle.loads(pickle.dumps(source))
    scale = 2 if kind == "open" else 1
    assert values(source) == [[[scale]], [[scale]]]
    rewrite("a.h5", put("x", 0, 7))
    assert values(source) == [[[7 * scale]], [[scale]]]
    rewrite("a.h5", CHANGES[what])
    for use in (values, total):
        with pytest.raises(tm.DataError, match=f"{what}.* have changed since it was opened"):
            use(source)


def test_trains_that_were_chosen_by_their_values_are_not_taken_from_a_changed_file():
    write("a.h5")
    source = tm.hdf5("a.h5", "ids")
    chosen = source.where("data", 10)[:1]
    os.link("a.h5", "b.h5")
    assert values(chosen) == [10]
    rewrite("a.h5", put("ids", 0, 5))
    with pytest.raises(tm.DataError, match="were chosen or checked in .*a.h5 have changed"):
        values(chosen)
    assert values(source) == [5, 11]


def test_a_link_that_leads_elsewhere_is_followed():
    for number in (1, 2):
        with h5py.File(f"{number}.h5", "w") as file:
            file["x"] = [number]
        with h5py.File(f"link{number}.h5", "w") as file:
            file["x"] = h5py.ExternalLink(f"{number}.h5", "x")
    source = tm.hdf5("link1.h5", "x")
    assert values(source) == [1]
    os.replace("link2.h5", "link1.h5")
    assert values(source) == [2]


def test_an_output_that_was_written_again_with_other_counts_is_refused():
    for path, counts in [("a.h5", [1, 2]), ("b.h5", [2, 1])]:
        rows = tm.trains(np.arange(3), rows_per_train=counts)
        tm.reduce({"w": tm.Write(path)}, rows, **SERIAL)
    source = tm.hdf5("a.h5")
    assert values(source) == [[0], [1, 2]]
    os.replace("b.h5", "a.h5")
    with pytest.raises(tm.DataError, match="counts or fields in .*a.h5 have changed"):
        values(source)


def test_a_zarr_array_is_opened_anew_for_each_call():
    zarr = pytest.importorskip("zarr")
    group = zarr.open_group("a.zarr", mode="w")
    group["x"], group["ids"] = np.array([1, 2]), np.array([10, 11])
    source = tm.zarr("a.zarr", "x", train_ids="ids")
    assert values(source) == [1, 2]
    group.create_array("x", shape=2, dtype=int, chunks=(1,), overwrite=True)[:] = [3, 4]
    assert values(source) == [3, 4]
    group["x"].attrs["scale_factor"] = 2.0
    with pytest.raises(tm.DataError, match="x has changed its .*scale"):
        values(source)
    del group["x"].attrs["scale_factor"]
    group["ids"][0] = 5
    with pytest.raises(tm.DataError, match="train IDs in .*ids have changed"):
        values(source)


def module_file(truth, module=0, sequence=0):
    [path] = glob.glob(f"run/*AGIPD{truth.modules[module]:02}-S{sequence:05}.h5")
    return path


def test_a_run_is_followed_until_its_index_or_units_change():
    truth = tm.testing.write_run("run", **SMALL)
    name, index = f"INSTRUMENT/{truth.sources[0]}/image/data", f"INDEX/{truth.sources[0]}/image"
    with RunDirectory("run", parallelize=False) as run:
        source = tm.trains(run[truth.sources[0], "image.data"])
    total(source)
    rewrite(module_file(truth), put(name, ..., 1))
    assert np.unique(values(source)).tolist() == [1]
    rewrite(module_file(truth), tag(name, unitSymbol="eV"))
    with pytest.raises(tm.DataError, match="units in .*S00000.h5 have changed"):
        total(source)
    rewrite(module_file(truth), put(f"{index}/count", 0, 1))
    with pytest.raises(tm.DataError, match="trains or rows of .*S00000.h5 have changed"):
        total(source)


def test_the_modules_are_compared_again_after_a_change():
    truth = tm.testing.write_run("run", **SMALL)
    with RunDirectory("run", parallelize=False) as run:
        source = tm.trains(AGIPD1M(run)).select("cellId")
    list(source)
    rewrite(module_file(truth, 1), put(f"INSTRUMENT/{truth.sources[1]}/image/cellId", 0, 77))
    with pytest.raises(tm.DataError, match="disagree on image.cellId"):
        list(source)


def test_frames_that_were_chosen_by_pulse_id_are_not_taken_from_a_changed_file():
    truth = tm.testing.write_run("run", **SMALL)
    with RunDirectory("run", parallelize=False) as run:
        detector = tm.trains(AGIPD1M(run))
    pulse = int(next(iter(detector))[2]["pulseId"][0])
    chosen = detector.pulses([pulse]).select("pulseId")
    assert {int(one) for _, _, data in chosen for one in data["pulseId"]} == {pulse}
    for module, name in enumerate(truth.sources):
        swap = put(f"INSTRUMENT/{name}/image/pulseId", 0, 2000)
        rewrite(module_file(truth, module), swap)
    with pytest.raises(tm.DataError, match="frames were chosen .* have changed"):
        list(chosen)
    assert next(iter(detector))[2]["pulseId"][0] == 2000


def damaged_run(*places):
    truth = tm.testing.write_run("run", trains_per_file=2, **SMALL)
    paths = [os.path.abspath(module_file(truth, *place)) for place in places]
    for path in paths:
        os.truncate(path, os.path.getsize(path) // 2)
    return truth, RunDirectory("run", parallelize=False), paths


@pytest.mark.parametrize("sequence", [0, 1, 2])
def test_a_file_that_extra_data_passes_over_is_an_error_or_is_listed(sequence):
    truth, run, [path] = damaged_run((0, sequence))
    key = run[truth.sources[0], "image.data"]
    for source in (AGIPD1M(run), key, tm.trains(key)[1:].cache(), tm.trains(run)):
        for use in (total, lambda source: list(tm.trains(source))):
            with pytest.raises(tm.DataError, match=f"{path} is truncated.*passed over"):
                use(source)
    with pytest.raises(tm.DataError, match="passed over"):
        tm.trains(key).xarray()
    with pytest.warns(RuntimeWarning, match="1 file was skipped"):
        result = total(key, on_error="skip")
    assert list(result.report.skipped) == [path] and result.report.processed == 4
    result.save("result.h5")
    assert list(tm.load("result.h5").report.skipped) == [path]
    assert total(run[truth.sources[1], "image.data"]).report.processed == 6


def test_a_module_does_not_vanish_with_all_its_files():
    truth, run, paths = damaged_run((0, 0), (0, 1), (0, 2))
    with pytest.raises(tm.DataError, match=paths[0]):
        total(AGIPD1M(run))
    assert total(tm.trains(AGIPD1M(run), modules=truth.modules[1])).report.processed == 6


def test_trains_can_be_chosen_to_get_round_a_damaged_file():
    truth, run, _ = damaged_run((0, 1))
    key = run[truth.sources[0], "image.data"]
    for trains in (np.s_[:2], np.s_[4:]):
        assert total(key.select_trains(trains)).report.processed == 2
