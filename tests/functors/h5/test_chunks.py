"""The table of chunks leaves to h5py whatever it cannot vouch for."""

import ctypes
import struct

import h5py
import numpy as np
import pytest

import trainmap as tm
from trainmap.functors.h5.btree import list_btree
from trainmap.functors.h5.chunks import DOUBTFUL, list_chunks
from trainmap.functors.h5.layout import layout_of

DONT_FILTER_PARTIAL_CHUNKS = 2


def rows(path):
    return np.array([data for _, _, data in tm.hdf5(path, "x")])


def test_edge_chunks_that_were_left_unfiltered_without_a_mark(tmp_path):
    set_options = getattr(ctypes.CDLL(h5py.h5p.__file__), "H5Pset_chunk_opts", None)
    if set_options is None:
        pytest.skip("h5py has no method for this option, and its library does not lend it.")
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((1, 4))
    creation.set_shuffle()
    assert set_options(ctypes.c_int64(creation.id), DONT_FILTER_PARTIAL_CHUNKS) == 0
    expected = np.arange(1000, 1018, dtype="u2").reshape(3, 6)
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        space = h5py.h5s.create_simple(expected.shape)
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_U16LE, space, dcpl=creation)
        file["x"][...] = expected
    np.testing.assert_array_equal(rows(tmp_path / "a.h5"), expected)


def test_unwritten_chunks_of_several_rows_give_the_fill_value(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (9, 5), "u2", chunks=(3, 5), fillvalue=7)[3:6] = 1
    assert rows(tmp_path / "a.h5").sum(axis=1).tolist() == [35] * 3 + [5] * 3 + [35] * 3


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.ones((4, 8), "u1"), chunks=(1, 8))
    return tmp_path / "a.h5"


def halve_the_third_chunk(path):
    """Change its size in the index alone."""
    entry = path.read_bytes().index(struct.pack("<IIQQQ", 8, 0, 2, 0, 0))
    with open(path, "r+b") as file:
        file.seek(entry)
        file.write(b"\4")


def test_a_plain_chunk_of_another_size_is_doubtful(path):
    halve_the_third_chunk(path)
    with h5py.File(path) as file:
        table = list_chunks(file["x"], layout_of(file["x"], "x"))
    assert (table.offsets[:, 0] == DOUBTFUL).tolist() == [False, False, True, False]


def test_an_index_that_the_library_contradicts_is_not_used(path):
    with h5py.File(path) as file:
        dataset = file["x"]
        layout = layout_of(dataset, "x")
        assert list_btree(dataset, layout) is not None  # The library now has the index in memory.
        halve_the_third_chunk(path)
        assert list_btree(dataset, layout) is None
