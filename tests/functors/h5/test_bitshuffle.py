"""The bitshuffle decoder, on chunks that the reference filter wrote."""

import h5py
import hdf5plugin
import numpy as np
import pytest

import trainmap as tm
from trainmap.functors.h5.decode import CorruptError, Decoder


def write(path, itemsize, items, block):
    noise = np.random.default_rng(items).integers(256, size=(2, items * itemsize), dtype=np.uint8)
    noise[1] &= 0x13  # This row compresses.
    rows = noise.view({3: "S3", 16: "c16"}.get(itemsize, f"u{itemsize}"))
    with h5py.File(path, "w") as file:
        options = hdf5plugin.Bitshuffle(block, cname="lz4")
        stack = file.create_dataset("data", data=rows, chunks=(1, items), **options)
        return noise, [stack.id.read_direct_chunk((row, 0))[1] for row in range(2)]


def decoded(decoder, chunk):
    unaligned = np.empty(decoder.size + 1, np.uint8)[1:]
    decoder.decode(np.frombuffer(chunk, np.uint8).copy(), unaligned)
    return unaligned


@pytest.mark.parametrize("itemsize", [1, 2, 3, 4, 8, 16])
def test_whole_blocks_a_short_one_and_loose_items(tmp_path, itemsize):
    for items, block in [
        (1, 0),
        (7, 8),
        (8, 8),
        (93, 16),
        (1000, 0),
        (20_003, 0),
        (4099, 2048),
        (999, 264),
    ]:
        rows, chunks = write(tmp_path / "a.h5", itemsize, items, block)
        decoder = Decoder(["bitshuffle-lz4"], itemsize, items * itemsize, compiled=items > 100)
        np.testing.assert_array_equal([decoded(decoder, chunk) for chunk in chunks], rows)


def test_a_chunk_that_ends_anywhere_too_soon_is_refused(tmp_path):
    chunk = write(tmp_path / "a.h5", 2, 93, 16)[1][0]
    decoder = Decoder(["bitshuffle-lz4"], 2, 186, compiled=False)
    for length in range(len(chunk)):
        with pytest.raises(CorruptError, match="past its end"):
            decoded(decoder, chunk[:length])


def test_a_stack_is_summed_in_workers(tmp_path):
    rows = write(tmp_path / "a.h5", 2, 20_003, 0)[0].view("u2")
    result = tm.reduce({"total": tm.Sum()}, tm.hdf5(tmp_path / "a.h5", "data"), workers=2)
    np.testing.assert_array_equal(result["total"]["sum"], rows.sum(axis=0))
