"""Follow a drifting spot by its centre of mass, and by the sums on either side of a line."""

import numpy as np

import trainmap as tm
from trainmap import kernels

y, x = np.indices((40, 60))
drift = np.linspace(20, 39, 100)
frames = np.random.default_rng(0).poisson(
    200 * np.exp(-((x - drift[:, None, None]) ** 2 + (y - 15) ** 2) / 18)
)

halves = kernels.RoiSums({"left": np.s_[:, :30], "right": np.s_[:, 30:]})
source = tm.trains(frames).apply_frames(halves).apply_frames(kernels.CentreOfMass())
result = tm.reduce({"sums": tm.Collect("roi_sum"), "centre": tm.Collect("centre")}, source)

sums, centre = result["sums"]["value"], result["centre"]["value"]
crossing = int((sums.sel(roi="right") > sums.sel(roi="left")).values.argmax())
print(f"The spot crosses in train {crossing}, at {centre.values[crossing].round(1)}")
