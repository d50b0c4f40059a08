"""A pump-probe scan over three raw runs: take darks, correct, divide by I0, and add the runs."""

import tempfile
from pathlib import Path

import numpy as np
from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels

small = {"modules": 2, "module_shape": (32, 16)}


def inputs(path, constants):
    """One run's corrected frames, with its pulse energies and its delay beside them."""
    run = RunDirectory(path)
    frames = tm.trains(AGIPD1M(run, raw=True)).apply_frames(kernels.Correct(constants))
    # The tunnel is shared, so the XGM's key data.intensityTD has another beamline's pulses too.
    i0 = run["SA1_XTD2_XGM/XGM/DOOCS:output", "data.intensitySa1TD"]
    return tm.trains(
        {"det": frames, "i0": i0, "delay": run["SPB_LAS_PPL/MOTOR/DELAY", "actualPosition"]}
    )


def delay_curve(source):
    return kernels.scan(source, "i0", "delay", field="det", pattern=["on", "off"])


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    for stage in range(3):
        tm.testing.write_run(
            folder / f"dark{stage}", kind="dark", gain_stage=stage, trains=60, **small
        )
    light = {"kind": "raw", "trains": 16, "rate": 10, "hit_rate": 0, "shared_tunnel": True}
    for number in (42, 43, 44):
        truth = tm.testing.write_run(
            folder / f"r{number}", run=number, first_train=1000 * number, **light, **small
        )

    darks = [AGIPD1M(RunDirectory(folder / f"dark{stage}"), raw=True) for stage in range(3)]
    constants = kernels.darks(darks, gain=truth.gain)
    runs = {number: inputs(folder / f"r{number}", constants) for number in (42, 43, 44)}

    # During the beamtime, each run is analysed when it ends, and added to the earlier ones.
    for number, run in runs.items():
        delay_curve(run).save(folder / f"scan{number}.h5")
    curve = tm.combine(tm.load(folder / f"scan{number}.h5") for number in runs)["scan"]

    # One pass over all the runs gives the same.
    at_once = delay_curve(tm.concat(runs, label="run"))["scan"]
    np.testing.assert_allclose(curve["ratio"], at_once["ratio"])

table = curve[["ratio", "ratio_error", "on_count"]].to_dataframe()
print(table.assign(planted=truth.curve))
