"""The cache of decoded chunks, and the slabs that it holds."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainmap as tm
from trainmap.functors.h5.stack import Stack
from trainmap.functors.runtime import lru
from trainmap.functors.runtime.slabs import Chunking, read_by_slabs, strips
from trainmap.functors.runtime.workspace import Workspace, workspace
from trainmap.functors.sources.euxfel.cells import Cells

MB = 1 << 20


@pytest.fixture(autouse=True)
def _in_a_workspace():
    with Workspace():
        yield


def misses(names, **options):
    loaded = []
    for name in names:
        lru.fetch(("owner", name), lambda name=name: (loaded.append(name), MB - 1000), **options)
    return "".join(loaded)


def test_the_chunk_that_was_unused_longest_leaves():
    with lru.limited(2 * MB):
        assert misses("abacab") == "abcb"
    with lru.limited(2 * MB):  # The next share.
        assert misses("ab") == ""
    workspace().release()
    assert misses("ab") == "ab"


def test_one_chunk_always_fits():
    with lru.limited(1):
        assert misses("aabb") == "ab"


def test_a_chunk_that_was_read_to_its_end_makes_way():
    assert misses("aaabbbccc", used=1 / 3) == "abc"
    assert lru.held() < MB


class Counted:
    """An array that counts how often its chunks are decoded."""

    def __init__(self, shape, chunk):
        self.array = np.arange(np.prod(shape), dtype="u4").reshape(shape)
        self.chunking = Chunking(shape, chunk)
        self.decoded = np.zeros([-(-a // b) for a, b in zip(shape, chunk, strict=True)], int)

    def decode(self, rows, box, out):
        out[...] = self.array[np.ix_(rows, *box)]
        axes = zip((rows, *box), self.chunking.chunk, strict=True)
        self.decoded[np.ix_(*(np.unique(np.array(part) // size) for part, size in axes))] += 1

    def read(self, rows, box=None):
        box = box or tuple(map(range, self.array.shape[1:]))
        out = np.zeros((len(rows), *map(len, box)), "u4")
        read_by_slabs(self, self.chunking, self.decode, np.array(rows), box, out)
        np.testing.assert_array_equal(out, self.array[np.ix_(rows, *box)])


@given(st.data())
def test_slabs_give_the_rows_under_any_limit(data):
    shape = (data.draw(st.integers(1, 30)), 7, 5)
    counted = Counted(shape, tuple(data.draw(st.integers(1, size + 2)) for size in shape))
    with lru.limited(data.draw(st.sampled_from([1, 1500, MB]))):
        for _ in range(4):
            first = data.draw(st.integers(0, shape[0] - 1))
            listed = st.lists(st.integers(0, shape[0] - 1), min_size=1)
            starts = [data.draw(st.integers(0, size - 1)) for size in shape[1:]]
            box = tuple(map(range, starts, shape[1:], [data.draw(st.integers(1, 4)), 1]))
            counted.read(data.draw(st.just(range(first, shape[0])) | listed), box)


@pytest.mark.parametrize(("limit", "times"), [(2 * MB, 1), (MB // 4, 4)])
@pytest.mark.parametrize("chunk", [(64, 1, 64), (64, 4, 4)])
def test_chunks_that_span_frames_are_decoded_once_for_each_slab(chunk, limit, times):
    counted = Counted((128, 64, 64), chunk)
    with lru.limited(limit):
        for first in range(0, 128, 2):
            counted.read([first, first + 1])
            assert lru.held() < limit + 1000
    assert (counted.decoded == times).all()


def test_stores_that_are_read_in_turn_come_to_share_the_cache():
    stores = [Counted((128, 64, 64), (128, 1, 64)) for _ in range(3)]
    with lru.limited(2 * MB):
        for row in range(128):
            for store in stores:
                store.read([row])
    assert max(store.decoded.max() for store in stores) <= 8


def test_strips_cover_a_box_and_cut_no_chunk():
    box, covered = (range(3, 50, 2), range(1, 40)), np.zeros((50, 40), int)
    values = np.arange(covered.size).reshape(covered.shape)
    wanted, cells = values[np.ix_(*box)], []
    for source, target in strips(box, (4, 8), MB // 4):
        np.testing.assert_array_equal(values[source], wanted[target])
        assert wanted[target].size <= 32
        covered[source] += 1
        cells += {(value // 40 // 4, value % 40 // 8) for value in values[source].flat}
    assert (covered[np.ix_(*box)] == 1).all() and len(cells) == len(set(cells))


def bytes_read():
    with open("/proc/thread-self/io") as file:
        return int(file.read().split()[1])


NOISE = np.random.default_rng(0).integers(0, 2**16, (16, 8, 64, 128), "u2")


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
@pytest.mark.parametrize("chunks", [(1, 8, 64, 128), (1, 3, 32, 128), (4, 2, 64, 128)])
def test_cells_are_read_one_by_one_from_chunks_that_are_read_once(tmp_path, chunks, compression):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=NOISE // 7, chunks=chunks, compression=compression)
    store = Cells(Stack([(tmp_path / "a.h5", "x")]), 8, chunks)
    out, box = np.empty((2, 64, 128), "u2"), (range(64), range(128))
    store.read(np.array([0, 1]), box, out)  # This imports and compiles.
    workspace().release()
    before = bytes_read()
    for cell, pair in np.ndindex(8, 8):
        store.read(np.array([2 * pair, 2 * pair + 1]) * 8 + cell, box, out)
        np.testing.assert_array_equal(out, NOISE[2 * pair : 2 * pair + 2, cell] // 7)
    assert bytes_read() - before < 1.1 * (tmp_path / "a.h5").stat().st_size


def test_each_store_tells_the_shape_of_its_chunks(tmp_path):
    def chunk_shape(source):
        return source._bind().column(None).store.chunk_shape

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("plain", (8, 6, 4), "u2", chunks=(4, 3, 4))
        packed = file.create_dataset("packed", (8, 6, 4), "u2", chunks=(4, 3, 4), compression=1)
        layout = h5py.VirtualLayout((8, 2, 6, 4), "u2")
        layout[:, 0] = layout[:, 1] = h5py.VirtualSource(packed)
        file.create_virtual_dataset("modules", layout)
    found = [chunk_shape(tm.hdf5(tmp_path / "a.h5", key)) for key in ("plain", "packed", "modules")]
    assert found == [None, (4, 3, 4), (4, 1, 3, 4)]
    with tm.ChunkWriter(tmp_path / "chunks", capacity=2) as writer:
        for _ in range(3):
            writer.append({"x": np.ones(5)})
    assert chunk_shape(tm.chunks(tmp_path / "chunks")) == (2, 5)
