import numpy as np

from trainmap.workers.parcel import Parcel


def test_only_large_arrays_are_kept_apart_and_none_of_them_is_copied():
    value = {"small": np.arange(5), "large": np.arange(10_000.0).reshape(100, 100).T}
    parcel = Parcel.of(value)
    assert parcel.sizes[0] < 1000 and parcel.sizes[1:] == [80_000]
    opened = parcel.open()
    np.testing.assert_equal(opened, value)
    assert np.shares_memory(opened["large"], value["large"])


def test_arrays_arrive_aligned_and_writable_from_any_buffer():
    array = np.arange(10_000.0)
    pickled, memory = Parcel.of(array).buffers
    read_only = np.frombuffer(memory.tobytes(), np.uint8)
    shifted = np.concatenate([memory[:1], memory])[1:]
    for buffer in (read_only, shifted):
        opened = Parcel([pickled, buffer]).open()
        assert (opened == array).all() and opened.flags.writeable and opened.flags.aligned
