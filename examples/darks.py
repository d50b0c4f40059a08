"""Measure AGIPD's constants from three darks, save them, and correct a raw run."""

import tempfile
from pathlib import Path

from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels

small = {"modules": 2, "module_shape": (32, 16)}

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    for stage in range(3):
        tm.testing.write_run(
            folder / f"dark{stage}", kind="dark", gain_stage=stage, trains=60, **small
        )
    truth = tm.testing.write_run(folder / "light", kind="raw", rate=1, **small)

    runs = [AGIPD1M(RunDirectory(folder / f"dark{stage}"), raw=True) for stage in range(3)]
    # Darks cannot measure the gain. At a facility it comes from the calibration database.
    kernels.darks(runs, gain=truth.gain).save(folder / "constants.h5")

    constants = kernels.Constants.load(folder / "constants.h5")
    raw = tm.trains(AGIPD1M(RunDirectory(folder / "light"), raw=True))
    corrected = raw.apply_frames(kernels.Correct(constants))
    mean = tm.reduce({"image": tm.MeanStd()}, corrected)["image"]["mean"]

print(constants)
print(f"{int(mean.isnull().sum())} bad pixels, {float(mean.mean()):.2f} photons in each other one")
