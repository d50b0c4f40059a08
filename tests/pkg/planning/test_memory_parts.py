"""Each thing that a call holds is in its plan. In each test one of them dwarfs the others."""

import h5py
import numpy as np
import pytest
from tuned import OWNING, Tuned

import trainmap as tm

BY_TRAIN = Tuned(strategies=("by_train",), ranges=8, block_bytes=64 << 10)
PIXELS = 128 * 128
GROUPS = 50
STATE = GROUPS * PIXELS * 5 * 8  # MeanStd of floats has five numbers for each pixel.
OUTPUTS = GROUPS * PIXELS * 3 * 8


def frames(count, shape=(128, 128)):
    return np.broadcast_to(np.float32(1), (count, *shape))


def noise_plan(tuned, **options):
    source = {"data": frames(4000), "cell": np.arange(4000) % GROUPS}
    return tuned.plan({"x": tm.MeanStd(by="cell")}, source, memory="10 GB", **options)


def test_a_merged_state_is_in_the_worker_on_its_way_and_in_the_caller():
    plan = noise_plan(BY_TRAIN, workers=8)
    assert plan._room.share_bytes >= 2 * STATE
    waiting = plan._room.window - 8
    in_caller = plan.peak_memory - 8 * plan._room.share_bytes - waiting * (STATE + 1000)
    assert in_caller >= STATE + 2 * OUTPUTS  # Finished outputs are then copied into the result.


def test_outcomes_that_wait_for_a_slow_share_count():
    plan = noise_plan(BY_TRAIN, workers=1)
    waiting = plan._room.window - 1
    assert waiting >= 4
    assert plan.peak_memory - plan._room.share_bytes >= (1 + waiting) * STATE + OUTPUTS
    assert plan._room.spare == plan.memory - plan.peak_memory


def test_a_share_holds_the_outputs_of_the_groups_that_it_owns():
    plan = noise_plan(Tuned(**OWNING, ranges=1, block_bytes=64 << 10), workers=1)
    assert plan.passes[0].owned
    assert plan._room.share_bytes >= (STATE + OUTPUTS) / plan.passes[0].region_sets


def test_a_worker_holds_a_frame_a_step_s_output_and_a_copy():
    source = tm.trains(frames(4, (2048, 2048))).apply_frames(lambda rows: (rows + 1).sum((1, 2)))
    plan = BY_TRAIN.plan({"x": tm.Sum()}, source, backend="serial")
    assert plan._room.share_bytes >= 3 * 4 * 2048**2


def test_the_index_of_the_rows_in_hand_counts():
    rows = tm.trains(np.broadcast_to(np.uint8(1), 10**6), rows_per_train=10**5)
    plan = Tuned(ranges=1).plan({"x": tm.Sum()}, rows, workers=1)
    assert plan._room.share_bytes >= 10**5 * 4 * 8  # Each row's train, place, group and weight.


def test_a_cache_in_memory_counts():
    source = tm.trains(frames(2000)).apply_frames(np.negative).cache()
    with pytest.raises(MemoryError, match="reads a cache of .* in memory"):
        BY_TRAIN.plan({"x": tm.Sum()}, source, backend="serial", memory="100 MB")


def test_decoded_chunks_are_kept_as_far_as_there_is_room(tmp_path):
    with h5py.File(tmp_path / "frames.h5", "w") as file:
        file.create_dataset("data", (1024, 128, 128), "f4", chunks=(256, 32, 128), compression=1)
    job, source = {"x": tm.Sum()}, tm.hdf5(tmp_path / "frames.h5", "data")
    chunk = 256 * 32 * 128 * 4
    roomy = BY_TRAIN.plan(job, source, workers=1, memory="1 GB")
    (kept,) = roomy._room.decoded_bytes
    assert kept >= 4 * chunk // roomy.passes[0].region_sets  # Those across a frame.
    assert roomy._room.share_bytes - kept >= 3 * chunk  # Compressed, inflated and unshuffled.
    tight = BY_TRAIN.plan(job, source, workers=1, memory="16 MB")
    assert tight._room.decoded_bytes[0] + 3 * chunk <= 16e6
