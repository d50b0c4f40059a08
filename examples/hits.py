"""Find the hits of a run, then read those frames alone for their mean image."""

import tempfile

from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels

with tempfile.TemporaryDirectory() as folder:
    truth = tm.testing.write_run(folder, trains=20, frames=8, module_shape=(64, 32), rate=0.02)

    frames = tm.trains(AGIPD1M(RunDirectory(folder)))
    hits = kernels.find_hits(frames, threshold=0.7)["hits"]
    second = tm.reduce(
        {"image": tm.MeanStd()}, frames.frames(hits["hit"]).apply_frames(kernels.Mask())
    )

print(f"{float(hits['rate']):.1%} of {hits.sizes['trainId']} frames are hits")
print(f"The second pass read {second.report.bytes_read} bytes")
