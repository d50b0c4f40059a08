"""The area and arrival time of each pulse in the traces of an interleaved digitizer."""

import numpy as np

import trainmap as tm
from trainmap import kernels

random = np.random.default_rng(0)
starts = range(1000, 5400, 440)
heights = random.uniform(200, 900, (50, len(starts)))
traces = np.tile([40.0, -25.0], (50, 3000)) + random.normal(0, 2, (50, 6000))
pulse = np.exp(-0.5 * ((np.arange(440) - 100) / 8) ** 2)
traces[:, 1000:5400] -= (heights[:, :, None] * pulse).reshape(50, -1)

step = kernels.Digitizer(
    starts, baseline=np.s_[:900], interleave=2, negative=True, window=np.s_[60:140], threshold=100
)
source = tm.trains(traces.round().astype(np.int16)).apply_frames(step)
result = tm.reduce({"area": tm.Collect("integral"), "arrival": tm.MeanStd("edges")}, source)

print("Mean area:", result["area"]["value"].mean("trainId").values.round())
print("Mean arrival, in samples:", result["arrival"]["mean"].values[:, 0].round(1))
