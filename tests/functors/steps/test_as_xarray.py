"""A small source as labelled xarray."""

import numpy as np
import pytest
from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm


def test_frames_keep_their_trains_and_places_and_gaps_are_nan():
    source = tm.trains(np.arange(7), rows_per_train=[3, 0, 2, 2], train_ids=[7, 8, 9, 12])
    found = source.frames(np.s_[1:]).xarray()
    assert (found.trainId.values.tolist(), found.frame.values.tolist()) == ([7, 9, 12], [1, 2])
    np.testing.assert_array_equal(found, [[1, 2], [4, np.nan], [6, np.nan]])
    assert source[2:].xarray().dtype == np.arange(7).dtype


def test_a_detector_equals_what_extra_data_reads(tmp_path):
    tm.testing.write_run(tmp_path, trains=4, frames=3, modules=[0, 3], module_shape=(4, 2))
    with RunDirectory(tmp_path) as run:
        found = tm.trains(AGIPD1M(run))[1:3].frames([0, 2]).xarray("data")
        expected = AGIPD1M(run).get_array("image.data").isel(train=[1, 2], pulse=[0, 2])
        mask = AGIPD1M(run).get_array("image.mask").isel(train=[1, 2], pulse=[0, 2])
    expected = expected.where(mask.values == 0)
    np.testing.assert_array_equal(found, expected.transpose("train", "pulse", ...))
    assert found.module.values.tolist() == [0, 3]
    assert found.trainId.values.tolist() == expected.train.values.tolist()
    assert found.pulseId.values.tolist() == [expected.pulse.values.tolist()] * 2


def test_joined_fields_make_a_dataset():
    fields = {
        "image": tm.trains(np.ones((3, 2, 2)), train_ids=[1, 2, 3]),
        "trace": tm.trains(np.ones((3, 5)), train_ids=[1, 2, 3]),
        "clock": tm.trains(np.array([2**60 + 1, 5]), train_ids=[1, 3]),
        "name": tm.trains(np.array(["a", "bc", "d"]), train_ids=[1, 2, 3]),
    }
    found = tm.trains(fields, join="left").xarray()
    assert found["trace"].dims == ("trainId", "trace_dim_0") and found["image"].shape == (3, 2, 2)
    assert found["clock"].values[0] == 2**60 + 1 and np.isnan(found["clock"].values[1])
    assert found["name"].values.tolist() == ["a", "bc", "d"]


def test_steps_run_and_dropped_trains_are_absent():
    source = tm.trains(np.arange(4)).apply(lambda index, train_id, x: 2 * x if x % 2 else None)
    assert source.xarray("data").to_series().to_dict() == {1: 2, 3: 6}


def test_what_would_not_fit_is_refused():
    huge = tm.trains(np.broadcast_to(np.uint8(1), (10**6, 10**7)))
    with pytest.raises(MemoryError, match="10 TB of data.*roi"):
        huge.xarray()
    assert huge[:2].roi(np.s_[:3]).xarray().values.tolist() == [[1] * 3] * 2
    kept = tm.trains(np.ones((100, 1000))).filter(lambda index, train_id, data: index < 50)
    assert kept.xarray(memory="1 MB").shape == (50, 1000)
    with pytest.raises(MemoryError, match="the memory is 100 kB"):
        kept.xarray(memory="100 kB")
