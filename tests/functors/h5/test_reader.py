"""Both ways of reading a dataset, held equal to h5py."""

import os
import struct
import subprocess
import sys
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainmap as tm
from trainmap.functors.h5 import btree, chunks
from trainmap.functors.h5.layout import layout_of
from trainmap.functors.h5.library import Reader
from trainmap.functors.h5.stack import Stack
from trainmap.functors.runtime.workspace import Workspace

PADDED = np.dtype(
    {"names": ["a", "b"], "formats": ["u1", "<f4"], "offsets": [0, 4], "itemsize": 12}
)
TYPES = ["u1", "<u2", ">u2", "<i4", "<f2", "<f4", ">f8", "<i8", "<c8", "<c16", "?", "S3", PADDED]
DIRECT = {
    "none": {},
    "deflate": {"compression": "gzip"},
    "shuffle": {"shuffle": True},
    "shuffle+deflate": {"shuffle": True, "compression": "gzip"},
    "bitshuffle": dict(hdf5plugin.Bitshuffle(cname="lz4")),
}
DECLINED = {
    "lzf": {"compression": "lzf"},
    "fletcher32": {"fletcher32": True, "compression": "gzip"},
    "zstd": dict(hdf5plugin.Zstd()),
}


def values(shape, dtype, seed=0):
    numbers = np.random.default_rng(seed).integers(0, 2**40, shape)
    if np.dtype(dtype).kind in "iuS":
        return numbers.astype(dtype)
    return (numbers % (2 if dtype == "?" else 251)).astype(dtype)


def read(stack, rows, box=None, spread=1):
    """Reads into every `spread`-th row of a buffer, and checks that the others stay untouched."""
    box = tuple(map(range, stack.shape)) if box is None else box
    buffer = np.ones((len(rows), spread, *map(len, box)), stack.dtype)
    stack.read(np.array(rows, np.int64), box, buffer[:, -1])
    assert (buffer[:, :-1] == np.ones((), stack.dtype)).all()
    return buffer[:, -1]


def cut(array, rows, box):
    return array[list(rows)][(slice(None), *(slice(p.start, p.stop, p.step) for p in box))]


@st.composite
def boxes(draw, shape):
    box = []
    for size in shape:
        start = draw(st.integers(0, size - 1))
        part = range(start, draw(st.integers(start + 1, size)), draw(st.sampled_from([1, 1, 2, 5])))
        box.append(draw(st.sampled_from([range(size), part])))
    return tuple(box)


def row_orders(length):
    row = st.integers(0, length - 1)
    strided = st.builds(lambda start, step: range(start, length, step), row, st.integers(1, 3))
    return st.just(range(length)) | strided | st.lists(row, min_size=1, max_size=40)


@settings(max_examples=200)
@given(st.data())
def test_both_paths_equal_h5py(tmp_path, data):
    draw = data.draw
    shape = (draw(st.integers(1, 40)), *draw(st.lists(st.integers(1, 7), max_size=2)))
    shape += draw(st.sampled_from([(), (1500,), (9000,)])) if shape[0] < 12 else ()
    dtype = draw(st.sampled_from(TYPES))
    filters = draw(st.sampled_from(["contiguous", "none", *DIRECT, *DECLINED]))
    options = dict((DIRECT | DECLINED).get(filters, {}))
    if filters != "contiguous":
        sizes = [st.just(size) | st.integers(-(-size // 7), size) for size in shape]
        options["chunks"] = (draw(st.just(1) | sizes[0]), *map(draw, sizes[1:]))
        options["maxshape"] = draw(st.sampled_from([shape, (None, *shape[1:])]))
    if np.dtype(dtype).kind in "iuf":
        options["fillvalue"] = draw(st.sampled_from([None, 7]))
    written = draw(st.just(tuple(map(range, shape))) | boxes(shape))
    written = tuple(slice(part.start, part.stop) for part in written)
    path = str(tmp_path / "data.h5")
    file_options = draw(st.sampled_from([{}, {}, {"libver": "latest"}, {"userblock_size": 512}]))
    with h5py.File(path, "w", **file_options) as file:
        dataset = file.create_dataset("x", shape, dtype, **options)
        dataset[written] = values(shape, dtype)[written]
    with h5py.File(path) as file:
        expected = file["x"][...]
    stack = Stack([(path, "x")])
    assert stack.dtype.isnative
    assert stack.describe()[0]["direct"] == (filters not in DECLINED)
    library = Reader(path, stack.parts[0].reader().layout, None)
    for _ in range(3):
        rows, box = draw(row_orders(shape[0])), draw(boxes(shape[1:]))
        wanted = cut(expected, rows, box)
        stack.advise(np.array(rows), box)
        np.testing.assert_array_equal(read(stack, rows, box, draw(st.integers(1, 2))), wanted)
        out = np.empty((len(rows), draw(st.integers(1, 2)), *wanted.shape[1:]), stack.dtype)[:, 0]
        fill, middle = stack.filler(np.array(rows), box), draw(st.integers(0, len(rows)))
        with Workspace():
            for run in (slice(middle, len(rows)), slice(0, middle)):
                fill(run, out[run])
        np.testing.assert_array_equal(out, wanted)
        out = np.empty_like(wanted)
        library.read(np.array(rows), box, out)
        np.testing.assert_array_equal(out, wanted)


def stack_of(tmp_path, array, name="data.h5", **options):
    with h5py.File(tmp_path / name, "w") as file:
        file.create_dataset("x", data=array, **options)
    return Stack([(str(tmp_path / name), "x")])


@pytest.fixture
def requests(monkeypatch):
    """The size of each request that reaches the system."""
    sizes, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: sizes.append(real(*args)) or sizes[-1])
    return sizes


@pytest.mark.parametrize(
    ("box", "count"),
    [
        ((range(1), range(128), range(128)), 6),
        ((range(1, 2), range(32, 64), range(128)), 6),
        ((range(2), range(32, 64), range(128)), 12),
    ],
)
def test_bytes_outside_a_box_are_not_read(tmp_path, requests, box, count):
    array = values((6, 2, 128, 128), "u2")
    result = read(stack_of(tmp_path, array, chunks=(1, 2, 128, 128)), range(6), box)
    np.testing.assert_array_equal(result, cut(array, range(6), box))
    assert (len(requests), sum(requests)) == (count, result.nbytes)


@pytest.mark.parametrize("chunk", [None, (1000, 3)])
@pytest.mark.parametrize("step", [1, 3, -7])
def test_many_small_rows_come_in_few_requests(tmp_path, requests, chunk, step):
    array = values((20_000, 3), "f4")
    rows = range(20_000)[::step]
    result = read(stack_of(tmp_path, array, chunks=chunk), rows, spread=2)
    np.testing.assert_array_equal(result, array[::step])
    assert len(requests) <= 2


def test_short_rows_are_gathered_in_batches(tmp_path):
    array = values((1_000_000, 5), "u1")  # More than one batch.
    rows = np.r_[np.random.default_rng(1).integers(0, 10**6, 5000), 9000, 15_000:16_000:3]
    np.testing.assert_array_equal(read(stack_of(tmp_path, array), rows), array[rows])


def test_requests_served_in_part_are_completed(tmp_path, monkeypatch):
    array, real = values((1100, 2048), "u4"), os.preadv
    stack = stack_of(tmp_path, array)
    np.testing.assert_array_equal(read(stack, range(1100), spread=2), array)
    monkeypatch.setattr(os, "preadv", lambda file, parts, at: real(file, [parts[0][:5000]], at))
    np.testing.assert_array_equal(read(stack, range(9), spread=2), array[:9])


@pytest.mark.parametrize("attributes", [0, 40])
def test_the_chunk_index_is_listed_as_the_library_lists_it(tmp_path, attributes):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        dataset = file.create_dataset("x", (3000, 6), "u2", chunks=(1, 2), compression="gzip")
        dataset.attrs.update({f"a{n}": np.arange(50) for n in range(attributes)})
        dataset[1200:] = values((1800, 6), "u2")
        dataset[:1000:3, 2:] = 1
    with h5py.File(tmp_path / "data.h5") as file:
        ours = btree.list_btree(file["x"], layout_of(file["x"], "x"))
        for one, other in zip(ours, chunks._list_by_library(file["x"]), strict=True):
            np.testing.assert_array_equal(one, other)


def low_level(file, kind=h5py.h5t.STD_I16LE, layout=None):
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if layout is not None:
        creation.set_layout(layout)
    h5py.h5d.create(file.id, b"x", kind, h5py.h5s.create_simple((4, 6)), dcpl=creation)
    file["x"][...] = np.arange(-12, 12).reshape(4, 6)


def twelve_bits(file):
    kind = h5py.h5t.STD_I16LE.copy()
    kind.set_precision(12)
    low_level(file, kind)


def array_type(file):
    file.create_dataset("x", (4,), np.dtype(("f4", (6,))))[...] = values((4, 6), "f4")


def external(file):
    file.create_dataset("x", data=values((4, 6), "u2"), external=file.filename + ".raw")


TRAPS = {
    "not stored as NumPy": twelve_bits,
    "compact": lambda file: low_level(file, layout=h5py.h5d.COMPACT),
    "array type": array_type,
    "external": external,
    "variable length": lambda file: file.create_dataset("x", data=[["a", "bc", ""] * 2] * 4),
    "nothing was written": lambda file: file.create_dataset("x", (4, 6), "f4", fillvalue=3),
    "unlimited": lambda file: file.create_dataset(
        "x", data=values((4, 6), "u2"), chunks=(1, 2), maxshape=(4, None)
    ),
    "scaleoffset": lambda file: file.create_dataset("x", data=values((4, 6), "u1"), scaleoffset=0),
}


@pytest.mark.parametrize("reason", TRAPS)
def test_unproven_layouts_go_through_h5py(tmp_path, reason):
    with h5py.File(tmp_path / "data.h5", "w", libver="latest") as file:
        TRAPS[reason](file)
        expected = file["x"][...]
    stack = Stack([(str(tmp_path / "data.h5"), "x")])
    assert reason in stack.describe()[0]["reason"]
    box = (range(1, 6, 2),)
    np.testing.assert_array_equal(read(stack, [3, 0, 0, 2], box), cut(expected, [3, 0, 0, 2], box))


def test_a_chunk_that_skipped_a_filter(tmp_path):
    array = values((3, 50), "u2")
    with h5py.File(tmp_path / "data.h5", "w") as file:
        x = file.create_dataset("x", data=array, chunks=(1, 50), **DIRECT["shuffle+deflate"])
        file.create_dataset_like("y", x).id.write_direct_chunk(
            (1, 0), zlib.compress(array[1].tobytes()), filter_mask=1
        )
    result = read(Stack([(str(tmp_path / "data.h5"), "y")]), range(3))
    np.testing.assert_array_equal(result, array * [[0], [1], [0]])


def overwrite_chunk(path, row, data, at):
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(row).byte_offset
    with open(path, "r+b") as file:
        file.seek(offset + at)
        file.write(data)


@pytest.mark.parametrize(
    ("filters", "data", "at"),
    [
        ("shuffle+deflate", b"\xff" * 9, 20),
        ("deflate", zlib.compress(b"too short"), 0),
        ("fletcher32", b"\xff" * 9, 20),
        ("bitshuffle", struct.pack(">Q", 1 << 40), 0),
        ("bitshuffle", struct.pack(">I", 0), 8),
        ("bitshuffle", struct.pack(">I", 1 << 30), 12),
        ("bitshuffle", b"\xff" * 200, 16),
    ],
)
def test_a_corrupt_chunk_fails_only_its_own_row(tmp_path, filters, data, at):
    array = values((4, 9001), "u2") % 50
    stack = stack_of(tmp_path, array, chunks=(1, 9001), **(DIRECT | DECLINED)[filters])
    overwrite_chunk(tmp_path / "data.h5", 2, data, at)
    with pytest.raises(tm.DataError, match=r"x in .*data.h5 has a corrupt chunk at row 2"):
        read(stack, [2])
    np.testing.assert_array_equal(read(stack, [0, 1, 3]), array[[0, 1, 3]])


def test_a_filter_without_a_plugin_is_named(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        options = {"chunks": (4,), "compression": 40_000, "allow_unknown_filter": True}
        file.create_dataset("x", (4,), "u1", **options).id.write_direct_chunk((0,), b"abc")
    with pytest.raises(tm.DataError, match="data.h5 needs filter 40000"):
        read(Stack([(str(tmp_path / "data.h5"), "x")]), [0])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (os.remove, "does not exist"),
        (lambda path: os.truncate(path, 3000), "is truncated"),
        (lambda path: path.write_text("text"), "is not an HDF5 file"),
        (lambda path: h5py.File(path, "w").close(), "has no dataset 'x'"),
        (lambda path: stack_of(path.parent, np.zeros((4, 2)), path.name), "has rows of shape"),
        (lambda path: stack_of(path.parent, np.zeros((1, 500)), path.name), "points past"),
    ],
)
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("filters", ["none", "lzf"])
def test_a_bad_part_fails_only_its_own_rows(tmp_path, fault, message, listed, filters):
    array = values((12, 500), "f8")
    for n in range(3):
        stack_of(tmp_path, array[4 * n : 4 * n + 4], f"{n}.h5", **(DIRECT | DECLINED)[filters])
    parts = [(str(tmp_path / f"{n}.h5"), "x") for n in range(3)]
    stack = Stack(parts, lengths=[4, 4, 4], shape=(500,), dtype="f8")
    if listed:
        np.testing.assert_array_equal(read(stack, [9, 5, 0, 6, 1]), array[[9, 5, 0, 6, 1]])
    fault(tmp_path / "1.h5")
    for _ in range(2):
        with pytest.raises(tm.DataError, match=f"1.h5.* {message}"):
            read(stack, [6])
        stack.prepare(np.array([0]), np.array([12]))
        stack.advise(np.arange(12), (range(500),))
    np.testing.assert_array_equal(read(stack, [11, 0, 8]), array[[11, 0, 8]])


@pytest.mark.parametrize("filters", ["none", "deflate", "lzf"])
def test_a_file_cut_short_under_open_handles(tmp_path, filters):
    stack = stack_of(tmp_path, values((8, 5000), "u4"), **(DIRECT | DECLINED)[filters])
    with h5py.File(tmp_path / "data.h5"):
        read(stack, [0])
        os.truncate(tmp_path / "data.h5", 20_000)
        with pytest.raises(tm.DataError, match="data.h5 is truncated"):
            read(stack, [7])


def test_a_rewritten_file_is_listed_again(tmp_path):
    stack = stack_of(tmp_path, np.zeros((5, 40)), chunks=(1, 40))
    read(stack, range(5))
    stack_of(tmp_path, np.ones((5, 40)), chunks=(2, 7), compression="gzip")
    assert (read(stack, range(5)) == 1).all()
    with h5py.File(tmp_path / "data.h5", "r+") as file:
        file["x"][...] = 2
        stack.prepare(np.array([0]), np.array([5]))
        assert (read(stack, range(5)) == 2).all()


def test_only_the_files_of_the_selection_are_listed(tmp_path):
    for n in range(4):
        stack_of(tmp_path, np.arange(5), f"{n}.h5")
    parts = [(str(tmp_path / f"{n}.h5"), "x") for n in range(4)]
    stack = Stack(parts, lengths=[5] * 4, shape=(), dtype=int)
    stack.prepare(np.array([15, 0, 5]), np.array([1, 0, 5]))
    assert [part._reader is not None for part in stack.parts] == [False, True, False, True]


def test_advice_is_given_only_for_what_is_not_cached(tmp_path, monkeypatch):
    stack = stack_of(tmp_path, values((5, 2, 1 << 16), "u1"), chunks=(1, 1, 1 << 16))
    with h5py.File(tmp_path / "data.h5") as file:
        starts = [file["x"].id.get_chunk_info(2 * row).byte_offset for row in (1, 3)]
    hints, rows, box = [], np.array([3, 1, 4]), (range(2), range(1 << 16))
    monkeypatch.setattr(os, "posix_fadvise", lambda file, *run: hints.append(run[:2]))
    for cached in (1, 0):
        # The system answers a read that must not wait with one byte, or with none.
        monkeypatch.setattr(os, "preadv", lambda *_, cached=cached: cached)
        stack.advise(rows, box)
        assert hints == ([] if cached else [(starts[0], 2 << 16), (starts[1], 4 << 16)])


MANY_FILES = """
import os, resource, sys, h5py, numpy as np, trainmap as tm
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
os.chdir(sys.argv[1])
plain, cast = (h5py.VirtualLayout((200, 3), dtype) for dtype in ("i8", "f8"))
for n in range(200):
    with h5py.File(f"part{n}.h5", "w") as file:
        file["x"] = np.full((1, 3), n)
        file.create_dataset("lzf", data=np.full((1, 3), n), compression="lzf")
    plain[n] = cast[n] = h5py.VirtualSource(f"part{n}.h5", "x", (1, 3))
with h5py.File("all.h5", "w") as file:
    file.create_virtual_dataset("plain", plain)
    file.create_virtual_dataset("cast", cast)
source = tm.trains(
    {"a": tm.hdf5("part*.h5", ["x", "lzf"]), "b": tm.hdf5("all.h5", ["plain", "cast"])}
)
for backend in ("threads", "processes"):
    seen = tm.alloc((200, 4))
    def kernel(index, train_id, data):
        seen[index] = [row[2] for row in data.values()]
    tm.map(kernel, source, workers=2, backend=backend)
    assert (seen.T == np.arange(200)).all()
    links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    assert not [link for link in links if link.endswith(".h5")]
assert "numba" not in sys.modules
"""


def test_200_files_under_a_limit_of_64(tmp_path):
    done = subprocess.run([sys.executable, "-c", MANY_FILES, tmp_path], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_files_can_be_closed_while_threads_read(tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    array = values((30, 200), "u2")
    kinds = ["none", "deflate", "lzf"]
    stacks = [stack_of(tmp_path, array, f"{k}.h5", **(DIRECT | DECLINED)[k]) for k in kinds]

    shared = Workspace()

    def work(n):
        with shared.active():
            result = read(stacks[n % 3], [n % 30])
        shared.release()
        return (result == array[n % 30]).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(300)))


@pytest.mark.parametrize("corner", [0, 99])
def test_a_chunk_that_the_index_misplaces_is_not_taken_for_unwritten(tmp_path, corner):
    stack = stack_of(tmp_path, np.ones((4, 8), "u1"), chunks=(1, 8))
    path = tmp_path / "data.h5"
    old, new = (struct.pack("<IIQQQ", 8, 0, row, 0, 0) for row in (2, corner))
    assert path.read_bytes().count(old) == 1
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(tm.DataError, match="data.h5 has a corrupt index"):
        read(stack, [2])
