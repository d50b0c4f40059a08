"""A master file among the files that it stands for."""

import os
import warnings

import h5py
import numpy as np
import pytest

import trainmap as tm


@pytest.fixture(autouse=True)
def _data_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in (1, 2):
        with h5py.File(f"x_data_{number}.h5", "w") as file:
            file["entry/data/data"] = 10 * number + np.arange(3)


def linking(path, *numbers):
    with h5py.File(path, "w") as file:
        for at, number in enumerate(numbers, 1):
            link = h5py.ExternalLink(f"x_data_{number}.h5", "entry/data/data")
            file[f"entry/data/data_{at:06}"] = link


def mapping(path, part, *numbers):
    sources = [h5py.VirtualSource(f"x_data_{n}.h5", "entry/data/data", (3,))[part] for n in numbers]
    count = sources[0].shape[0]
    layout = h5py.VirtualLayout((count * len(sources),), int)
    for at, source in enumerate(sources):
        layout[at * count : (at + 1) * count] = source
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("entry/data/data", layout)


def values(files):
    with warnings.catch_warnings(action="error"):
        return [int(data) for _, _, data in tm.hdf5(files)]


def test_each_frame_is_counted_once():
    linking("x_master.h5", 2, 1)
    assert values("*.h5") == [20, 21, 22, 10, 11, 12]
    mapping("x_virtual.h5", np.s_[:], 2, 1)
    assert values("*.h5") == values(["x_data_1.h5", "x_virtual.h5"]) == [20, 21, 22, 10, 11, 12]


def test_files_that_no_master_names_stay():
    linking("x_master.h5", 1)
    assert values("*.h5") == [20, 21, 22, 10, 11, 12]


def test_a_file_that_is_listed_twice_is_read_twice():
    linking("x_master.h5", 1)
    assert values(["x_master.h5"] * 2) == values(["x_data_1.h5"] * 2) == [10, 11, 12] * 2


def test_parts_of_one_source_are_all_kept():
    mapping("a.h5", np.s_[:1], 1)
    mapping("b.h5", np.s_[1:], 1)
    assert values(["a.h5", "b.h5"]) == [10, 11, 12]
    with pytest.raises(tm.DataError, match="a.h5 and .*x_data_1.h5 share some of their data"):
        tm.hdf5(["a.h5", "x_data_1.h5"])
    mapping("c.h5", np.s_[:2], 1)
    with pytest.raises(tm.DataError, match="b.h5 and .*c.h5 share some of their data"):
        tm.hdf5(["b.h5", "c.h5"])


def test_a_file_with_two_names_counts_once():
    os.symlink("x_data_2.h5", "latest.h5")
    os.link("x_data_1.h5", "y.h5")
    assert values("*.h5") == values(["x*.h5", "*_1.h5"]) == [10, 11, 12, 20, 21, 22]


def test_a_train_that_two_files_hold_is_refused_unless_it_runs_on():
    def opened(*lists):
        for name, ids in zip("ab", lists, strict=True):
            with h5py.File(f"{name}.h5", "w") as file:
                file["x"] = file["train"] = ids
        return tm.hdf5(["a.h5", "b.h5"], "x", train_ids="train")

    assert opened([7, 7, 8], [8, 9, 9]).train_ids.tolist() == [7, 8, 9]
    assert len(opened([0, 1], [0, 1])) == 4
    for lists in (([7, 8], [8, 9]), ([8, 8, 9], [8, 8, 9])):
        with pytest.raises(tm.DataError, match="a.h5 and .*b.h5 both hold train 8"):
            opened(*lists)
