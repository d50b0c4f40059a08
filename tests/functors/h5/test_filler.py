"""The hot path gives the rows that h5py gives, with next to no Python."""

import os
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest

import trainmap as tm
from trainmap.functors.h5.stack import Stack
from trainmap.functors.runtime.workspace import Workspace, workspace
from trainmap.functors.sources.euxfel.cells import Cells

DATA = np.random.default_rng(0).integers(0, 4000, (32, 2, 128, 128)).astype("u2")
WHOLE = (range(2), range(128), range(128))
FRAME, PLANE = (1, 2, 128, 128), (1, 1, 128, 128)
DEFLATE = {"shuffle": True, "compression": "gzip", "compression_opts": 1}
CASES = {
    "contiguous": ({}, WHOLE),
    "chunked": ({"chunks": (3, 2, 128, 128)}, WHOLE),
    "a band of both planes": ({"chunks": FRAME}, (range(2), range(32, 96), range(128))),
    "a chunk for each plane": ({"chunks": PLANE}, (range(2), range(32, 96), range(128))),
    "some columns": ({"chunks": FRAME}, (range(1, 2), range(128), range(5, 99, 2))),
    "deflate": ({"chunks": FRAME, **DEFLATE}, WHOLE),
    "deflated planes": ({"chunks": PLANE, "compression": "gzip"}, WHOLE),
    "bitshuffle": ({"chunks": FRAME, **hdf5plugin.Bitshuffle(cname="lz4")}, WHOLE),
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Workspace():
        yield


def two_files(**options):
    for path, half in [("a.h5", DATA[:16]), ("b.h5", DATA[16:])]:
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=half, **options)
    return Stack([("a.h5", "x"), ("b.h5", "x")])


def calls_of(fill, run, out):
    """The number of Python calls, and of reads, that one block takes."""
    events = []

    def note(frame, event, callee):
        if frame.f_code.co_name != "decode":  # numba tells profilers of compiled calls too.
            events.append((event, callee))

    sys.setprofile(note)
    fill(run, out)
    sys.setprofile(None)
    return events.count(("call", None)), events.count(("c_call", os.preadv))


@pytest.mark.parametrize("spread", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_a_block_takes_two_python_calls(case, spread):
    options, box = CASES[case]
    rows = np.array([3, 4, 5, 0, 0, 15, 16, 17, 31, 9, 10, 11, 12, 2])
    expected = DATA[np.ix_(rows, *box)]
    buffer = np.zeros((len(rows), spread, *expected.shape[1:]), "u2")
    fill, out = two_files(**options).filler(rows, box), buffer[:, -1]
    fill(slice(0, 10), out[:10])
    assert calls_of(fill, slice(10, 14), out[10:])[0] == 2
    np.testing.assert_array_equal(out, expected)
    assert not buffer[:, :-1].any()
    assert calls_of(fill, slice(0, 10), out[:10])[0] == 4  # It goes to the other file and back.


@pytest.mark.parametrize("case", ["contiguous", "deflate"])
def test_rows_that_lie_end_to_end_are_one_request(case):
    fill, out = two_files(**CASES[case][0]).filler(np.arange(16), WHOLE), DATA[:16] * 0
    fill(slice(0, 1), out[:1])
    assert calls_of(fill, slice(1, 16), out[1:])[1] == 1


@pytest.mark.parametrize("columns", [range(128), range(3, 77)])
@pytest.mark.parametrize("chunks", [None, FRAME, PLANE])
def test_the_frames_of_trains_with_cells(chunks, columns):
    rows, box = np.array([40, 41, 3, 2, 7, 9, 10, 11]), (range(128), columns)
    fill = Cells(two_files(chunks=chunks), 2, None).filler(rows, box)
    out = np.zeros((len(rows), 128, len(columns)), "u2")
    fill(slice(0, 4), out[:4])
    assert calls_of(fill, slice(4, 8), out[4:])[0] == 2
    np.testing.assert_array_equal(out, DATA.reshape(-1, 128, 128)[np.ix_(rows, *box)])


@pytest.mark.parametrize("dtype", ["u2", ">u4", "i4"])
@pytest.mark.parametrize("shuffle", [True, False])
def test_a_mask_is_read_as_flags(dtype, shuffle):
    rng, bits = np.random.default_rng(0), 8 * np.dtype(dtype).itemsize
    shape = (len(DATA) * 2, *FRAME[1:])
    mask = ((rng.random(shape) < 0.1) << rng.integers(bits, size=shape)).astype(dtype)
    mask[5] = mask[4]
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=mask, chunks=PLANE, compression="gzip", shuffle=shuffle)
    out = np.ones(shape, bool)
    fill = Stack([("a.h5", "x")]).filler(np.arange(len(mask)), WHOLE)
    fill(slice(0, 2), out[:2])
    assert (calls_of(fill, slice(2, len(mask)), out[2:])[0] == 2) == shuffle
    np.testing.assert_array_equal(out.view("u1"), mask != 0)


def test_unwritten_rows_and_other_types_go_the_usual_way():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (4, *FRAME[1:]), "u2", chunks=FRAME, fillvalue=7)[::3] = DATA[:2]
        expected = file["x"][:, 1:]
    for dtype in ("u2", "i2", "f4"):
        out = np.zeros(expected.shape, dtype)
        Stack([("a.h5", "x")]).filler(np.arange(4), (range(1, 2), *WHOLE[1:]))(slice(0, 4), out)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("case", ["contiguous", "deflate"])
def test_a_file_is_followed_when_it_is_closed_or_changed(case):
    fill, out = two_files(**CASES[case][0]).filler(np.arange(32), WHOLE), DATA * 0
    fill(slice(0, 32), out)
    workspace().release()
    with open("b.h5", "rb"):  # This takes the number that the first file had.
        fill(slice(0, 32), out)
    np.testing.assert_array_equal(out, DATA)
    os.utime("b.h5", (0, 0))
    with h5py.File("new.h5", "w") as file:
        file["x"] = DATA[:16]
    os.replace("new.h5", "b.h5")
    with Workspace():  # The next call.
        fill(slice(0, 32), out)
    np.testing.assert_array_equal(out[16:], DATA[:16])
    os.truncate("a.h5", 100_000)
    with pytest.raises(tm.DataError, match="a.h5 is truncated"):
        fill(slice(0, 1), out[:1])


@pytest.mark.parametrize("case", ["deflate", "bitshuffle"])
def test_a_corrupt_chunk_is_named(case):
    stack = two_files(**CASES[case][0])
    with h5py.File("a.h5") as file:
        chunk = file["x"].id.get_chunk_info(5)
    with open("a.h5", "r+b") as file:
        file.seek(chunk.byte_offset + (12 if case == "bitshuffle" else chunk.size - 4))
        file.write(b"\xff" * 4)  # A block's length, or deflate's checksum.
    with pytest.raises(tm.DataError, match="a.h5 has a corrupt chunk at row 5"):
        stack.filler(np.arange(8), WHOLE)(slice(0, 8), DATA[:8] * 0)


@pytest.mark.parametrize("second", [{"chunks": PLANE}, {"chunks": FRAME, **DEFLATE}])
def test_files_that_are_stored_differently(second):
    two_files(chunks=FRAME)
    with h5py.File("b.h5", "w") as file:
        file.create_dataset("x", data=DATA[16:], **second)
    out = DATA * 0
    Stack([("a.h5", "x"), ("b.h5", "x")]).filler(np.arange(32), WHOLE)(slice(0, 32), out)
    np.testing.assert_array_equal(out, DATA)


def test_rows_that_are_not_contiguous_in_memory():
    out = np.zeros((4, 2, 128, 200), "u2")[..., :128]
    two_files().filler(np.arange(4), WHOLE)(slice(0, 4), out)
    np.testing.assert_array_equal(out, DATA[:4])
