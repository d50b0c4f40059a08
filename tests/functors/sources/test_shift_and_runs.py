"""Joins of a device that is late, and of a logbook by run number."""

import extra_data
import numpy as np
import pandas as pd
import pytest

import trainmap as tm

LOG = pd.DataFrame({"kelvin": [280.0, 300.0]}, pd.Index([42, 44], name="Run No."))


def test_a_late_device_is_shifted_onto_its_trains():
    late = tm.trains([10, 11, 12], train_ids=np.array([11, 12, 13], np.uint64))
    joined = tm.trains({"late": tm.trains(late, shift=-1), "own": np.arange(12)})
    assert [data for _, _, data in joined] == [{"late": n, "own": n} for n in (10, 11)]
    with pytest.raises(ValueError, match="IDs -1 to 1, beyond uint64"):
        tm.trains(late, shift=-12)
    with pytest.raises(TypeError, match="whole trains"):
        tm.trains(late, shift=0.5)


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("log", [LOG, LOG["kelvin"], LOG["kelvin"].to_xarray()])
def test_each_train_gets_the_row_of_its_run(log, held):
    # The train IDs overlap the run numbers, which must not matter.
    runs = {
        run: tm.trains([1, 1], train_ids=[130 - 2 * run, 131 - 2 * run]) for run in (42, 43, 44)
    }
    log = tm.hold(log) if held else tm.trains(log).roi(...)
    joined = tm.trains({"det": tm.concat(runs, label="run"), "log": log})
    found = tm.reduce({"c": tm.Collect("log")}, joined, backend="serial")["c"]
    expected = {46: 280, 47: 280, 42: 300, 43: 300} | ({44: 280, 45: 280} if held else {})
    assert dict(zip(found["trainId"].values, found["value"].values, strict=True)) == expected


def test_a_run_of_the_facility_knows_its_number(tmp_path):
    truth = tm.testing.write_run(tmp_path, None, trains=3, run=44)
    motor = extra_data.RunDirectory(str(tmp_path), parallelize=False)[truth.motor]
    joined = tm.trains({"motor": motor, "kelvin": LOG["kelvin"]})
    assert [data["kelvin"] for _, _, data in joined] == [300] * 3
    cached = tm.trains({"motor": tm.trains(motor).cache(), "log": tm.trains(LOG["kelvin"]).cache()})
    assert [data["log"] for _, _, data in cached] == [300] * 3


def test_run_numbers_are_never_taken_for_train_ids():
    with pytest.raises(tm.DataError, match="table by run number, and no other source knows"):
        tm.trains({"det": np.ones(50), "kelvin": LOG["kelvin"]})
