"""The decay time of speckle in two rings, from g2 within trains."""

import numpy as np

import trainmap as tm
from trainmap import kernels

trains, frames = 30, 10
# A label image. With a geometry, kernels.Rings(geometry, q_edges) takes its place.
rings = np.digitize(np.hypot(*np.indices((64, 64)) - 31.5), [8, 20, 32]) % 3
planted = np.array([1.0, 12.0, 5.0])

keep = np.exp(-1 / planted[rings])
wave = np.random.default_rng(0).normal(size=(trains, frames, 64, 64, 2)).view(complex)[..., 0]
for frame in range(1, frames):
    wave[:, frame] = keep * wave[:, frame - 1] + np.sqrt(1 - keep**2) * wave[:, frame]
source = tm.trains(np.abs(wave.reshape(-1, 64, 64)) ** 2, rows_per_train=frames)

g2 = kernels.xpcs(source, rings)["xpcs"]["g2"].sel(lag=slice(1, 4))
decay = -2 / np.polyfit(g2["lag"], np.log(g2 - 1).T, 1)[0]
print("Decay times, in frames:", decay.round(1))
