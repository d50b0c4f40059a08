"""Both sides of a beamtime: one process records a run slowly, and this one follows it."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels


def record(finished, folder):
    """Stand in for the facility, by copying a finished run's files one after another."""
    Path(folder).mkdir()
    for file in sorted(Path(finished).iterdir(), key=lambda file: file.name[-9:]):
        shutil.copy(file, folder)
        time.sleep(0.3)


def lit_pixels(run):
    """The follower calls this for each update, with the part of the run that is new."""
    return tm.trains(AGIPD1M(run)).apply_frames(kernels.LitPixels(0.7))


if sys.argv[1:2] == ["record"]:
    record(*sys.argv[2:])
else:
    with tempfile.TemporaryDirectory() as root:
        truth = tm.testing.write_run(
            f"{root}/finished", trains=32, trains_per_file=8, modules=2, module_shape=(64, 32)
        )
        folder = f"{root}/r0042"
        reducers = {"image": tm.Sum(), "lit": tm.Collect("lit")}
        with subprocess.Popen([sys.executable, __file__, "record", truth.folder, folder]):
            while not Path(folder).exists():  # Starting Python must not count as idle time.
                time.sleep(0.1)
            for result in tm.follow(reducers, folder, source=lit_pixels, idle=3, every=0.5):
                lit = result["lit"]["value"]
                print(f"{lit.size} frames, with {float(lit.mean()):.1f} lit pixels on average")
                for awaited, train_ids in result.report.waiting.items():
                    print(f"  {len(train_ids)} trains wait for {awaited}")
