"""Flat-field a real tomography scan, and find its rotation axis from the centre of mass.

The file is in the Data Exchange layout, with projections evenly spread over half a turn. TomoPy's
``tooth.h5`` is one.

    python examples/tomography.py tooth.h5
"""

import argparse

import numpy as np

import trainmap as tm
from trainmap import kernels

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("path", help="a file with exchange/data, data_dark and data_white")
path = parser.parse_args().path

dark = kernels.darks(tm.hdf5(path, "exchange/data_dark"))
white = tm.reduce({"white": tm.MeanStd()}, tm.hdf5(path, "exchange/data_white"))["white"]["mean"]
constants = dark.replace(gain=white.values - dark.offset, units="transmission")

absorption = (
    tm.hdf5(path, "exchange/data")
    .apply_frames(kernels.Correct(constants, mask_bits=kernels.BadPixel.ZERO_DEVIATION))
    .apply_frames(lambda transmission: -np.log(transmission))
    .apply_frames(kernels.CentreOfMass())
)
column = tm.reduce({"at": tm.Collect("centre")}, absorption)["at"]["value"].values[:, -1]

# The sample's centre of mass goes round the axis, so its projection is a sine about that column.
angle = np.linspace(0, np.pi, len(column), endpoint=False)
axis = np.linalg.lstsq(np.c_[np.ones_like(angle), np.sin(angle), np.cos(angle)], column)[0][0]
print(f"{len(column)} projections turn about column {axis:.1f}")
