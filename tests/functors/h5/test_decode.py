"""Both decoders of shuffle and deflate, on chunks that zlib wrote."""

import zlib

import numpy as np
import pytest

from trainmap.functors.h5.decode import CorruptError, Decoder

pytestmark = pytest.mark.parametrize("compiled", [False, True])


def decoded(decoder, chunk):
    unaligned = np.zeros(decoder.size + 2, np.uint8)
    decoder.decode(np.frombuffer(chunk, np.uint8).copy(), unaligned[1:-1])
    assert unaligned[0] == unaligned[-1] == 0
    return unaligned[1:-1].tobytes()


@pytest.mark.parametrize("itemsize", [1, 2, 3, 4, 8, 16])
def test_items_of_any_size(compiled, itemsize):
    items = np.random.default_rng(0).integers(1, 256, (1001, itemsize), np.uint8)
    decoder = Decoder(["shuffle", "deflate"], itemsize, items.size, compiled)
    assert (decoder.loop is not None) == compiled
    assert decoded(decoder, zlib.compress(items.T.tobytes())) == items.tobytes()


def test_a_chunk_of_another_size_or_checksum_is_refused(compiled):
    decoder, good = Decoder(["deflate"], 2, 500, compiled), zlib.compress(b"a" * 500)
    wrong = [zlib.compress(b"a" * size) for size in (499, 501, 10**6)]
    for chunk in [*wrong, good[:-1], good[:-1] + bytes([good[-1] ^ 1])]:
        with pytest.raises(CorruptError):
            decoded(decoder, chunk)
    assert decoded(decoder, good) == b"a" * 500
