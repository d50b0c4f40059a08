"""Serial crystallography: from raw frames and the facility's constants to a CXI file with peaks.

It needs the package euxfel-EXtra.
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
from extra import calibration
from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels

DETECTOR = "SPB_DET_AGIPD1M-1"


def stand_in_for_the_database(truth, folder):
    """The planted constants, in the files and classes of the facility's calibration database.

    At the facility, calibration.CalibrationData.from_condition(...) takes this function's place.
    """
    planted = {
        "Offset": truth.offset,
        "ThresholdsDark": truth.thresholds,
        "BadPixelsDark": np.broadcast_to(truth.mask, truth.offset.shape),
    }
    constants = {name: {} for name in planted}
    for name, values in planted.items():
        for place, number in enumerate(truth.modules):
            path = f"{name}{number}.h5"
            with h5py.File(folder / path, "w") as file:
                file["constant/data"] = values[:, :, place].T
                file["constant/data"].attrs["dims"] = ["fast_scan", "slow_scan", "cell", "gain"]
            constant = calibration.SingleConstant(path, "constant", None, f"PDU{number}")
            constants[name][f"AGIPD{number:02}"] = constant
    modules = [
        calibration.DetectorModule(
            n, f"PDU{n}", f"AGIPD{n:02}", DETECTOR, None, n, n, "AGIPD-Type", None, None
        )
        for n in range(16)
    ]
    about = {"id": 1, "identifier": DETECTOR, "number_of_modules": 16, "first_module_index": 0}
    about |= {"karabo_id_control": None, "source_name_pattern": None}
    return calibration.CalibrationData(constants, calibration.DetectorData(about, modules))


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    truth = tm.testing.write_run(
        folder / "r42",
        kind="raw",
        trains=20,
        frames=8,
        modules=[3, 4],
        module_shape=(64, 32),
        rate=0.02,
    )

    caldata = stand_in_for_the_database(truth, folder)
    constants = kernels.Constants.from_calibration(caldata, caldb_root=folder)
    # How AGIPD's slopes make a gain is not confirmed, so the gain is given here.
    constants = constants.replace(gain=truth.gain)

    raw = tm.trains(AGIPD1M(RunDirectory(folder / "r42"), raw=True))
    photons = raw.apply_frames(kernels.Correct(constants))

    # Each pixel's distance from the beam. For a real detector, give the path of its .geom file.
    radii = np.hypot(*np.indices((2 * 64, 32))).reshape(2, 64, 32) + 200
    search = {"threshold": 20, "min_pixels": 1}  # The planted peaks are single pixels.
    peaks = kernels.peaks(photons, radii, **search)
    counts = tm.reduce({"n": tm.Collect("count")}, peaks.per_frame())["n"]["value"]
    hits = photons.frames(counts >= 2)
    kernels.write_cxi(hits, folder / "hits.cxi", peaks=kernels.peaks(hits, radii, **search))

    with h5py.File(folder / "hits.cxi") as file:
        frames = file["entry_1/data_1/data"][:]
        names = file["entry_1/experiment_identifier"].asstr()[:].tolist()
        lists = {name: dataset[:] for name, dataset in file["entry_1/result_1"].items()}

print(f"{len(frames)} hits were written, and {truth.hits.sum()} were planted")
print(f"The first is {names[0]}, with {lists['nPeaks'][0]} peaks in a slab of {frames[0].shape}")
print(f"Its brightest peak has {lists['peakTotalIntensity'][0].max():.0f} photons")
