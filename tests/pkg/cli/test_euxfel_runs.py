"""How the commands open a run that is not quite sound, and what they find in it."""

import os

import h5py
import numpy as np
import pytest
from command_line import cli  # noqa: F401

import trainmap as tm

# ruff: noqa: F811

TINY = {"module_shape": (4, 2), "trains": 6, "frames": 2}
COUNT = ("reduce", "r", "--count", "--backend", "serial", "--force", "-o", "o.h5")
SECOND = "r/CORR-R0001-AGIPD01-S00000.h5"


def frames_counted():
    counts = tm.load("o.h5")["count"]["count"].values
    return counts.reshape(len(counts), -1)[:, 0].tolist()


def repeat_an_id(file, flag=0):
    file["INDEX/trainId"][4], file["INDEX/flag"][4] = 10001, flag


def index_of(file):
    return next(iter(next(iter(file["INDEX/SPB_DET_AGIPD1M-1"].values())).values()))["image"]


def shorten_the_index(file):
    group = index_of(file)
    group["count"] = group.pop("count")[:3]


def claim_many_frames(file):
    index_of(file)["count"][5] = 10**7


def have_fewer_frames(file):
    index_of(file)["count"][2] = 1


def lose_the_train_ids(file):
    del file["INDEX/trainId"]


def spoiled(spoil):
    tm.testing.write_run("r", modules=2, **TINY)
    with h5py.File(SECOND, "r+") as file:
        spoil(file)


def test_a_suspect_train_that_repeats_an_id_follows_on_error(cli):
    spoiled(repeat_an_id)
    cli(*COUNT, ok=False).refused(1, SECOND, "train 10001 twice", "--on-error skip")
    assert "Left out all suspect trains" in cli(*COUNT, "--on-error", "skip").err
    assert frames_counted() == [12, 10]
    assert cli("info", "r", "--json").json["trains"] == 6


def test_a_trusted_train_that_repeats_an_id_is_refused(cli):
    spoiled(lambda file: repeat_an_id(file, flag=1))
    cli(*COUNT, "--on-error", "skip", ok=False).refused(1, SECOND, "Neither is flagged")


@pytest.mark.parametrize("spoil", [shorten_the_index, claim_many_frames])
def test_an_unsound_index_names_its_file_and_follows_on_error(cli, spoil):
    spoiled(spoil)
    cli(*COUNT, ok=False).refused(1, SECOND, "--on-error skip")
    cli(*COUNT, "--on-error", "skip")
    assert frames_counted() == [12]


@pytest.mark.parametrize(
    "spoil",
    [repeat_an_id, shorten_the_index, claim_many_frames, have_fewer_frames, lose_the_train_ids],
)
def test_a_module_that_is_left_out_causes_no_refusal(cli, spoil):
    spoiled(spoil)
    cli(*COUNT, ok=False)
    cli(*COUNT, "--modules", "0")
    assert frames_counted() == [12]


@pytest.mark.parametrize("detector", ["agipd", "dssc"])
def test_the_xgm_gives_the_pulses_of_the_own_beamline(cli, detector):
    truth = tm.testing.write_run("r", detector, shared_tunnel=True, **TINY)
    cli("reduce", "r", "--source", "DOOCS:output", "--collect", "--backend", "serial", "-o", "o.h5")
    np.testing.assert_equal(tm.load("o.h5")["collect"]["value"].values[:, :2], truth.i0)


def test_hits_of_a_lone_jungfrau_module_in_kev(cli):
    source, frames = "FXE_XAD_JF500K/DET/JNGFR03:daqOutput", np.ones((12, 4, 4, 2), "f4")
    frames[5, 2] = 9.5
    os.mkdir("r")
    with h5py.File("r/CORR-R0001-JNGFR03-S00000.h5", "w") as file:
        file["METADATA/dataSourceId"] = [f"INSTRUMENT/{source}/data".encode()]
        file["INDEX/trainId"] = np.arange(100, 112, dtype="u8")
        index = file.create_group(f"INDEX/{source}/data")
        index["first"], index["count"] = np.arange(12, dtype="u8"), np.ones(12, "u8")
        adc = file.create_dataset(f"INSTRUMENT/{source}/data/adc", data=frames)
        adc.attrs.update(unitSymbol="eV", metricPrefixSymbol="k")
    cli("hits", "r", ok=False).refused(1, "in keV", "--energy")
    for choice in ([], ["--source", source]):
        cli("hits", "r", *choice, "--energy", "9.5", "--cxi", "a.cxi", "--force")
        with h5py.File("a.cxi") as file:
            np.testing.assert_array_equal(
                file["entry_1/data_1/data"], [[frames[5, 2]]], strict=True
            )


def test_parallel_gain_tells_the_stages_apart(cli):
    tm.testing.write_run("r", "lpd", "dark", parallel_gain=True, **TINY)
    cli(*COUNT, "--parallel-gain", "--by", "gainStage")
    assert frames_counted() == [12, 12, 12]
