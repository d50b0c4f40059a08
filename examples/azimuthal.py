"""The I(q) of one AGIPD module, with an EXtra-geom geometry. Needs the extra `geometry`."""

import tempfile

from extra_data import RunDirectory
from extra_data.components import AGIPD1M
from extra_geom import AGIPD_1MGeometry

import trainmap as tm
from trainmap import kernels

distance, wavelength = 0.5, 1.3e-10
step = kernels.Azimuthal(AGIPD_1MGeometry.example(), 200, distance=distance, wavelength=wavelength)

with tempfile.TemporaryDirectory() as folder:
    truth = tm.testing.write_run(folder, trains=4, modules=[3], rate=0.2, peaks=False)
    intensity = kernels.integrate(AGIPD1M(RunDirectory(folder)), step)["profile"]["intensity"]

first_ring = float(intensity.sel(q=slice(1.5, 4.5)).idxmax())
print(f"The first ring is at q = {first_ring:.2f} {intensity['q'].units}")
