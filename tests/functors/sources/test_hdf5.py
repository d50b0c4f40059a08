"""tm.hdf5 and h5py datasets as sources: names, IDs, links, virtual datasets and bad input."""

import csv
import io
import os
import pickle
import subprocess
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainmap as tm
from trainmap.functors.h5.stack import Stack

FRAMES = np.arange(6 * 4 * 5, dtype="u2").reshape(6, 4, 5)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, **datasets):
    with h5py.File(path, "w") as file:
        for name, value in datasets.items():
            file[name.replace("__", "/")] = value


def everything(source):
    return np.array([data for _, _, data in source])


def copied_by_workers(source, **options):
    out = tm.alloc((len(source), *source.fields["data"].shape))
    tm.map(lambda index, train_id, data: out.__setitem__(index, data), source, workers=2, **options)
    return out


def test_public_files_give_their_sums(shared_data):
    with open(shared_data / "MANIFEST.tsv") as file:
        entries = list(csv.DictReader(file, delimiter="\t"))
    entries = [entry for entry in entries if entry["file"].endswith((".h5", ".cxi"))]
    assert len(entries) >= 8
    for entry in entries:
        path = shared_data / entry["file"]
        array = everything(tm.hdf5(path, entry["dataset"]))
        expected = pytest.approx(float(entry["sum_float64"]), rel=1e-12, nan_ok=True)
        assert array.sum(dtype="f8") == expected
        assert np.isnan(array).sum() == int(entry["nan_count"])
        assert Stack([(path, entry["dataset"])]).describe()[0]["direct"] == (path.stem != "blosc")
        with h5py.File(path) as file:
            np.testing.assert_array_equal(array, file[entry["dataset"]])


def test_a_pattern_is_in_natural_order_and_a_list_in_its_own():
    for number in (1, 2, 10):
        write(f"scan_{number}.h5", x=[number] * 2)
    write("odd[1].h5", x=[7])
    assert everything(tm.hdf5("scan_*.h5", "x")).tolist() == [1, 1, 2, 2, 10, 10]
    source = tm.hdf5(["scan_10.h5", "odd[1].h5", "scan_?.h5"], "x")
    os.chdir("/")
    assert everything(pickle.loads(pickle.dumps(source))).tolist() == [10, 10, 7, 1, 1, 2, 2]


def test_empty_datasets_and_mixed_byte_orders():
    write("a.h5", x=np.empty((0,)))
    write("b.h5", x=FRAMES[:2].astype(">u2"))
    write("c.h5", x=FRAMES[2:])
    assert list(tm.hdf5("a.h5", "x")) == []
    np.testing.assert_array_equal(everything(tm.hdf5("?.h5", "x")), FRAMES)


def test_train_ids():
    write("a.h5", x=FRAMES[:4], row=[5, 5, 5, 8], train=[[20], [21]], name=["p", "q", "r", "s"])
    write("b.h5", x=FRAMES[4:], row=[8, 9], train=[[23]], name=["t", "long"])
    source = tm.hdf5("?.h5", "x", train_ids="row")
    assert [(train_id, len(data)) for _, train_id, data in source] == [(5, 3), (8, 2), (9, 1)]
    source = tm.hdf5("?.h5", "x", train_ids="train", rows_per_train=2)
    assert source.train_ids.tolist() == [20, 21, 23]
    np.testing.assert_array_equal(everything(source), FRAMES.reshape(3, 2, 4, 5))
    assert tm.hdf5("?.h5", "x", train_ids="name").train_ids.tolist() == [*"pqrst", "long"]
    assert tm.hdf5("b.h5", "x", train_ids=[4, 2]).train_ids.tolist() == [4, 2]


def test_ids_or_fields_that_are_out_of_step_between_files():
    write("a.h5", x=FRAMES[:4], ids=[1, 2, 3], short=[1])
    write("b.h5", x=FRAMES[4:], ids=[4, 5, 6], short=[2])
    with pytest.raises(tm.DataError, match="train IDs does not match the rows of x in .*a.h5"):
        tm.hdf5("?.h5", "x", train_ids="ids")
    with pytest.raises(tm.DataError, match="ids does not match the rows of x in .*a.h5"):
        tm.hdf5("?.h5", ["x", "ids"])
    with pytest.raises(tm.DataError, match="a.h5 and 1 more files has 6 trains but 2 train IDs"):
        tm.hdf5("?.h5", "x", train_ids="short")
    with pytest.raises(tm.DataError, match="short has 2 rows, but x"):
        tm.hdf5("?.h5", ["x", "short"])


def test_a_file_rewritten_with_other_ids_is_refused():
    write("a.h5", x=[1, 2], ids=[10, 11])
    source = tm.hdf5("a.h5", "x", train_ids="ids")
    with h5py.File("a.h5", "a") as file:
        file["result"] = 3
    assert list(source) == [(0, 10, 1), (1, 11, 2)]
    write("a.h5", x=[3, 4], ids=[12, 13])
    with pytest.raises(tm.DataError, match="IDs in .*a.h5 have changed"):
        list(source)


def test_several_fields_and_their_units():
    for name, units in [("a.h5", np.bytes_("mm")), ("b.h5", "m")]:
        write(name, det__data=FRAMES, motor=[0.5, 1.5])
        with h5py.File(name, "a") as file:
            file["motor"].attrs["units"] = units
    source = tm.hdf5("a.h5", {"det": "det/data", "x": "motor"}, rows_per_train=3)
    assert [(f.framed, f.units) for f in source.fields.values()] == [(True, None), (False, "mm")]
    data = list(source)[1][2]
    assert (data["x"], data["det"].tolist()) == (1.5, FRAMES[3:].tolist())
    with pytest.raises(tm.DataError, match="a.h5 is in mm, but .*b.h5 is in m"):
        tm.hdf5("?.h5", "motor")


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ("none.h5", "x", "none.h5 does not exist"),
        ("none*.h5", "x", "No file matches none"),
        ([], "x", "list of files is empty"),
        (".", "x", "is not an HDF5 file"),
        ("empty.h5", "x", "empty.h5 is not an HDF5 file"),
        ("short.h5", "x", "short.h5 is truncated"),
        ("a.h5", "det/frmes", "a.h5 has no dataset 'det/frmes'. Did you mean '/det/frames'"),
        ("a.h5", "dte/frames", "Did you mean '/det/frames'"),
        ("a.h5", "det/frames/x", "has no dataset"),
        ("a.h5", "one", "single value"),
        ("a.h5", "soft", "link to /gone in the same file"),
        ("a.h5", "far/x", "link to /group in gone.h5"),
        ("a.h5", None, "Say which dataset of .*a.h5 to read.*/det/frames"),
        (["a.h5", "b.h5"], "det/frames", r"b.h5 has rows of shape \(3, 5\).*a.h5 has .*\(4, 5\)"),
        (["a.h5", "c.h5"], "det/frames", "c.h5 has .*float32.*a.h5 has .*uint16"),
    ],
)
def test_bad_input(files, name, message):
    links = {"soft": h5py.SoftLink("/gone"), "far": h5py.ExternalLink("gone.h5", "/group")}
    write("a.h5", det__frames=FRAMES, one=1, **links)
    write("b.h5", det__frames=FRAMES[:, 1:])
    write("c.h5", det__frames=FRAMES.astype("f4"))
    for path, size in [("short.h5", 1500), ("empty.h5", 0)]:
        write(path, x=FRAMES)
        os.truncate(path, size)
    with pytest.raises(tm.DataError, match=message):
        tm.hdf5(files, name)


def test_nexus_defaults_lead_to_the_signal():
    write("frames.h5", raw=FRAMES)
    write("scan.nxs", scan__plot__counts=h5py.ExternalLink("frames.h5", "raw"), scan__plot__x=[1])
    with h5py.File("scan.nxs", "a") as file:
        file["other"] = [0]
        file.attrs["default"] = "scan"
        file.create_group("scan/sample")
        file["scan/plot"].attrs.update(NX_class="NXdata", signal=np.bytes_("counts"))
    for name in (None, "scan", "scan/plot", "/scan/plot/counts"):
        np.testing.assert_array_equal(everything(tm.hdf5("scan.nxs", name)), FRAMES)
    assert Stack([("scan.nxs", "scan/plot/counts")]).describe()[0]["direct"]
    with h5py.File("scan.nxs", "a") as file:
        file.attrs["default"] = "."
    with pytest.raises(tm.DataError, match="circle"):
        tm.hdf5("scan.nxs")


def test_an_eiger_master():
    os.mkdir("run")
    links = {}
    for number, frames in [(1, FRAMES[:4]), (2, FRAMES[4:])]:
        write(f"run/data_{number}.h5", entry__data__data=frames)
        link = h5py.ExternalLink(f"data_{number}.h5", "/entry/data/data")
        links[f"entry__data__data_{number:06}"] = link
    write("run/master.h5", entry__instrument__x=[1], **links)
    for name in (None, "entry/data"):
        np.testing.assert_array_equal(everything(tm.hdf5("run/master.h5", name)), FRAMES)
    os.remove("run/data_2.h5")
    with pytest.raises(tm.DataError, match="data_000002 in .*master.h5 is a link to .* data_2.h5"):
        tm.hdf5("run/master.h5")


def virtual(shape, mappings, dtype="u2", path="all.h5"):
    layout = h5py.VirtualLayout(shape, dtype)
    for where, source in mappings:
        layout[where] = source
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("v", layout, fillvalue=999)
    with h5py.File(path) as file:
        return file["v"][...]


A, B = (h5py.VirtualSource(name, "x", FRAMES.shape) for name in ("a.h5", "b.h5"))
ONE, OWN = h5py.VirtualSource("a.h5", "one", (4, 5)), h5py.VirtualSource(".", "x", FRAMES.shape)
MAPPINGS = {
    "stacked, with a gap": ((14, 4, 5), [(np.s_[:6], A), (np.s_[8:], B)], True),
    "interleaved": ((12, 4, 5), [(np.s_[::2], A), (np.s_[1::2], B)], True),
    "modules": ((6, 3, 4, 5), [(np.s_[:, 0], A), (np.s_[1:4, 2], B[::2])], True),
    "tiled": ((6, 9, 5), [(np.s_[:, :8:2], A), (np.s_[:, 1:6:2, 3:], B[:, 1:, 1::2])], True),
    "a plane": ((6, 5), [(np.s_[:], A[:, 2])], True),
    "a frame a file": ((3, 4, 5), [(0, ONE), (2, B[3])], True),
    "same file": ((6, 4, 5), [(np.s_[:], OWN)], True),
    "reshaped": ((6, 20), [(np.s_[:], A)], False),
    "listed": ((7, 4, 5), [(np.s_[[0, 1, 5]], A[:3])], False),
}


@pytest.mark.parametrize("kind", MAPPINGS)
def test_virtual_datasets_equal_h5py(kind):
    write("a.h5", x=FRAMES, one=FRAMES[1])
    write("b.h5", x=FRAMES + 200)
    write("all.h5", x=FRAMES + 400)
    shape, mappings, direct = MAPPINGS[kind]
    expected = virtual(shape, mappings)
    source = tm.hdf5("all.h5", "v")
    np.testing.assert_array_equal(everything(source), expected)
    assert Stack([("all.h5", "v")]).describe()[0]["direct"] == direct

    @given(st.data())
    def regions_agree(data):
        rows = data.draw(st.lists(st.integers(0, shape[0] - 1), min_size=1, max_size=8))
        region = tuple(
            slice(data.draw(st.integers(0, size - 1)), None, data.draw(st.integers(1, 3)))
            for size in shape[1:]
        )
        result = everything(source[rows].roi(region))
        np.testing.assert_array_equal(result, expected[rows][(slice(None), *region)])

    regions_agree()


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: os.remove("b.h5"), "lacks a source.*b.h5 does not exist"),
        (lambda: write("b.h5", y=FRAMES), "lacks a source.*b.h5 has no dataset 'x'"),
        (lambda: write("b.h5", x=FRAMES[:3]), "does not fit its source x in .*b.h5"),
        (lambda: os.truncate("b.h5", 900), "lacks a source.*b.h5 is truncated"),
    ],
)
def test_an_absent_source_is_never_filled_in(fault, message, dtype):
    write("a.h5", x=FRAMES)
    write("b.h5", x=FRAMES)
    virtual((12, 4, 5), [(np.s_[:6], A), (np.s_[6:], B)], dtype)
    before = tm.hdf5("all.h5", "v")
    assert len(list(before)) == 12
    fault()
    with h5py.File("all.h5") as file:
        for source in (before, tm.hdf5("all.h5", "v"), tm.trains(file["v"])):
            with pytest.raises(tm.DataError, match=f"v in .*all.h5 {message}"):
                list(source)
            np.testing.assert_array_equal(everything(source[:6]), FRAMES)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_virtual_datasets_in_virtual_datasets(dtype):
    write("a.h5", x=FRAMES)
    virtual(FRAMES.shape, [(np.s_[:], A)], path="inner.h5")
    virtual(FRAMES.shape, [(np.s_[:], h5py.VirtualSource("inner.h5", "v", FRAMES.shape))], dtype)
    np.testing.assert_array_equal(everything(tm.hdf5("all.h5", "v")), FRAMES)
    os.remove("a.h5")
    with pytest.raises(tm.DataError, match="a.h5 does not exist"):
        list(tm.hdf5("all.h5", "v"))


def test_a_virtual_dataset_made_of_itself():
    layout = h5py.VirtualLayout((4,), "u2")
    for half in (np.s_[:2], np.s_[2:]):
        layout[half] = h5py.VirtualSource(".", "v", (4,))[half]
    with h5py.File("all.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    with pytest.raises(tm.DataError, match="in itself"):
        list(tm.hdf5("all.h5", "v"))


def test_a_virtual_dataset_with_numbered_sources():
    for block in range(3):
        write(f"part{block}.h5", x=FRAMES[2 * block : 2 * block + 2])
    space = h5py.h5s.create_simple(FRAMES.shape, (h5py.h5s.UNLIMITED, 4, 5))
    space.select_hyperslab((0, 0, 0), (h5py.h5s.UNLIMITED, 1, 1), (2, 1, 1), (2, 4, 5))
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_virtual(space, b"part%b.h5", b"x", h5py.h5s.create_simple((2, 4, 5)))
    with h5py.File("all.h5", "w") as file:
        h5py.h5d.create(file.id, b"v", h5py.h5t.STD_U16LE, space, dcpl=creation)
    source = tm.hdf5("all.h5", "v")
    np.testing.assert_array_equal(everything(source), FRAMES)
    os.remove("part1.h5")
    with pytest.raises(tm.DataError, match="part1.h5 does not exist"):
        list(source)


@pytest.mark.parametrize("kind", ["read", "unlocked", "writing", "core", "bytes"])
def test_open_datasets(kind):
    target = io.BytesIO() if kind == "bytes" else "a.h5"
    options = {"driver": "core", "backing_store": False} if kind == "core" else {}
    file = h5py.File(target, "w", **options)
    file.create_dataset("x", data=FRAMES, chunks=(2, 4, 5), compression="gzip")
    file["ids"] = np.arange(10, 16)
    if kind in ("read", "unlocked"):
        file.close()
        file = h5py.File("a.h5", locking=kind == "read")
        np.testing.assert_array_equal(everything(tm.hdf5("a.h5", "x")), FRAMES)
    with file:
        source = tm.trains(file["x"], train_ids=file["ids"])
        assert source.train_ids.tolist() == list(range(10, 16))
        np.testing.assert_array_equal(everything(pickle.loads(pickle.dumps(source))), FRAMES)
        np.testing.assert_array_equal(copied_by_workers(source), FRAMES)
        if file.mode != "r":
            file["x"][0] = 77
            assert (copied_by_workers(source)[0] == 77).all()
    if kind in ("core", "bytes"):
        with pytest.raises(tm.DataError, match="was closed"):
            list(source)
    else:
        np.testing.assert_array_equal(everything(source)[1:], FRAMES[1:])


def test_an_open_dataset_outlives_its_path():
    write("a.h5", x=FRAMES)
    write("b.h5", x=FRAMES + 1)
    with h5py.File("a.h5") as file:
        source = tm.trains(file["x"])
        os.replace("b.h5", "a.h5")
        np.testing.assert_array_equal(everything(source), FRAMES)


def test_a_file_object_is_not_shared_between_processes():
    write("a.h5", x=FRAMES)
    with open("a.h5", "rb") as stream, h5py.File(stream) as file:
        source = tm.trains(file["x"])
        np.testing.assert_array_equal(copied_by_workers(source, backend="threads"), FRAMES)
        with pytest.raises(ValueError, match="processes cannot share"):
            copied_by_workers(source)


WRITER = """
import sys, h5py
file = h5py.File("a.h5", "w", libver="latest")
file.create_dataset("x", data=[1, 2, 3], maxshape=(None,))
if sys.argv[1] == "True":
    file.swmr_mode = True
file.flush()
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("swmr", [False, True])
def test_a_file_that_another_process_is_writing(swmr):
    command = [sys.executable, "-c", WRITER, str(swmr)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        if swmr:
            assert everything(tm.hdf5("a.h5", "x")).tolist() == [1, 2, 3]
            assert not Stack([("a.h5", "x")]).describe()[0]["direct"]
        else:
            with pytest.raises(tm.DataError, match="a.h5 is open for writing in another process"):
                tm.hdf5("a.h5", "x")
