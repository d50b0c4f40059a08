"""Common mode, photon counting and a sparse photon list, in one pass."""

import tempfile

from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels

with tempfile.TemporaryDirectory() as folder:
    truth = tm.testing.write_run(folder, module_shape=(128, 64), peaks=False)

    # Double-sized pixels at an ASIC's edge are flagged, but are no defect.
    step = kernels.CommonMode((64, 64), mask_bits=~kernels.BadPixel.NON_STANDARD_SIZE)
    events = kernels.photon_list(tm.trains(AGIPD1M(RunDirectory(folder))).apply_frames(step))
    result = tm.reduce({name: tm.Collect(name) for name in ("pulse", "pixel", "photons")}, events)

photons = result["photons"]["value"]
print(f"{int(photons.sum())} photons in {photons.size} entries")
