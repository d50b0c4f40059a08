"""SwissFEL's channels, each of which misses other pulses. Each reading is its own pulse ID."""

import h5py
import numpy as np
import pytest

import trainmap as tm

IDS = {"data/JF07": [100, 101, 103, 104], "I0": [100, 102, 103, 104], "DIODE": [100, 101, 102, 104]}


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / "acq0001.JF07.h5", tmp_path / "acq0001.BSDATA.h5"]
    for channel, ids in IDS.items():
        with h5py.File(paths[channel != "data/JF07"], "a") as file:
            file[f"{channel}/data"] = np.array(ids, float)
            file[f"{channel}/pulse_id"] = np.array(ids, "u8")[:, None]
    return paths


def test_channels_of_several_files_are_joined_by_their_own_ids(paths):
    names = {"det": "data/JF07/data", "i0": "I0/data"}
    expected = [(pulse, {"det": pulse, "i0": pulse}) for pulse in (100, 103, 104)]
    for source in (
        tm.hdf5(paths, names),
        {key: tm.hdf5(paths, name) for key, name in names.items()},
    ):
        assert [(pulse, data) for _, pulse, data in tm.trains(source)] == expected


def test_the_named_ids_choose_the_trains_but_pair_no_other_channel(paths):
    source = tm.hdf5(paths[1], {"d": "DIODE/data", "i0": "I0/data"}, train_ids="DIODE/pulse_id")
    assert {pulse: data["i0"] for _, pulse, data in source} == {
        100: 100,
        101: None,
        102: 102,
        104: 104,
    }
