"""One call reads one version of each file."""

import os
import shutil

import h5py
import numpy as np
import pytest

import trainmap as tm
from trainmap.functors.runtime.workspace import Workspace

SHAPE = (40, 256, 256)  # Several blocks.
STORAGE = {
    "plain": {},
    "deflate": {"chunks": (1, 256, 256), "compression": "gzip"},
    "slabs": {"chunks": (4, 64, 256), "compression": "gzip"},
    "h5py": {"chunks": (1, 256, 256), "compression": "lzf"},
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, value, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.full(SHAPE, value, "f4"), **options)


def first_pixels(source, change, backend="serial"):
    """Reads all rows in one call, and makes the change on the way."""
    seen = tm.alloc(len(source))

    def kernel(index, train_id, data):
        seen[index] = data[0, 0]
        if index == 1:
            change()

    tm.map(kernel, source, backend=backend, workers=1)
    return set(seen.tolist())


def replace():
    os.replace("new.h5", "a.h5")


@pytest.mark.parametrize("storage", STORAGE)
def test_a_file_replaced_during_a_call_is_an_error_and_read_anew_by_the_next(storage):
    write("a.h5", 1, **STORAGE[storage])
    write("new.h5", 2, **STORAGE[storage])
    source = tm.hdf5("a.h5", "x")
    with pytest.raises(tm.DataError, match="a.h5 was replaced while it was being read"):
        first_pixels(source, replace)
    assert first_pixels(source, lambda: None) == {2}


@pytest.mark.parametrize("backend", ["processes", "threads"])
def test_workers_know_the_version_that_the_call_began_with(backend):
    write("a.h5", 1)
    write("new.h5", 2)
    with pytest.raises(tm.DataError, match="a.h5 was replaced"):
        first_pixels(tm.hdf5("a.h5", "x"), replace, backend)


def test_a_file_rewritten_in_place_is_an_error():
    write("a.h5", 1)
    write("new.h5", 2)
    os.utime("a.h5", (0, 0))
    with pytest.raises(tm.DataError, match="a.h5 was written to"):
        first_pixels(tm.hdf5("a.h5", "x"), lambda: shutil.copyfile("new.h5", "a.h5"))


def test_a_new_mode_or_hard_link_is_no_change():
    write("a.h5", 1)
    assert first_pixels(tm.hdf5("a.h5", "x"), lambda: os.link("a.h5", "b.h5")) == {1}


@pytest.mark.parametrize("kind", ["virtual", "link"])
def test_a_file_behind_another_counts_too(kind):
    write("a.h5", 1)
    write("new.h5", 2)
    with h5py.File("front.h5", "w") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink("a.h5", "x")
        else:
            layout = h5py.VirtualLayout(SHAPE, "f4")
            layout[:] = h5py.VirtualSource("a.h5", "x", SHAPE)
            file.create_virtual_dataset("x", layout)
    with pytest.raises(tm.DataError, match="a.h5 was replaced"):
        first_pixels(tm.hdf5("front.h5", "x"), replace)


def test_raw_files_behind_a_dataset():
    half = np.prod(SHAPE) * 2
    write("a.h5", 1, external=[("one.raw", 0, half), ("two.raw", 16, half)])
    source = tm.hdf5("a.h5", "x")
    shutil.copyfile("two.raw", "new.raw")
    with pytest.raises(tm.DataError, match="two.raw was replaced"):
        first_pixels(source, lambda: os.replace("new.raw", "two.raw"))
    assert first_pixels(source, lambda: None) == {1}
    os.truncate("two.raw", half + 15)
    with pytest.raises(tm.DataError, match="two.raw is truncated"):
        list(source[39:])
    assert first_pixels(source[:39], lambda: None) == {1}


def test_a_loop_reads_one_version_too():
    write("a.h5", 1)
    write("new.h5", 2)
    source = tm.hdf5("a.h5", "x")
    loop = iter(source)
    next(loop)
    replace()
    with pytest.raises(tm.DataError, match="a.h5 was replaced"):
        list(loop)


def test_files_read_on_other_computers_are_compared_at_the_end():
    write("a.h5", 1)
    write("new.h5", 2)
    with pytest.raises(tm.DataError, match="a.h5 was replaced"), Workspace() as workspace:
        workspace.versions.read_elsewhere(["a.h5"])
        replace()


@pytest.mark.parametrize(
    ("options", "backend"),
    [({}, "processes"), ({"zarr_format": 2}, "serial"), ({"shards": (6, 256, 256)}, "serial")],
)
@pytest.mark.parametrize("listed", [False, True])
def test_zarr_chunks_that_change_during_a_call_are_an_error(options, backend, listed, monkeypatch):
    zarr = pytest.importorskip("zarr")
    if listed:
        monkeypatch.setattr("trainmap.functors.sources.zarr.store._MOST_LOOKED_UP", 0)
    array = zarr.create_array("a.zarr", shape=SHAPE, chunks=(3, 128, 256), dtype="f4", **options)

    def fill(value):
        return lambda: array.__setitem__(np.s_[36:], value)

    # Zarr stores no chunk that holds only the fill value.
    for value, change in [(1, "made"), (2, "(replaced|written to)"), (0, "deleted")]:
        with pytest.raises(tm.DataError, match=f"a.zarr/.* was {change} while"):
            first_pixels(tm.zarr("a.zarr"), fill(value), backend)
    assert first_pixels(tm.zarr("a.zarr")[:36], fill(1), backend) == {0}
    more = np.full((1, 256, 256), 2, "f4")
    assert first_pixels(tm.zarr("a.zarr"), lambda: array.append(more), backend) == {0, 1}


def test_a_zarr_store_may_grow_during_a_call_but_not_be_replaced():
    zarr = pytest.importorskip("zarr")

    def create(value):
        options = {"shape": SHAPE, "chunks": (1, 256, 256), "dtype": "f4", "fill_value": value}
        return zarr.create_array("a.zarr", overwrite=True, **options)

    array = create(1)
    assert first_pixels(tm.zarr("a.zarr"), lambda: array.resize((50, 256, 256))) == {1}
    os.utime("a.zarr/zarr.json", (0, 0))
    with pytest.raises(tm.DataError, match="a.zarr/zarr.json was"):
        first_pixels(tm.zarr("a.zarr"), lambda: create(2))
    with pytest.raises(tm.DataError, match="a.zarr is gone"):
        first_pixels(tm.zarr("a.zarr"), lambda: shutil.rmtree("a.zarr"))
