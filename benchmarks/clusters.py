"""Dask and MPI on this node, and what the driver costs."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import trainmap as tm

from . import data
from .data import WORKERS
from .jobs.raw import MeanStd
from .measure import medians, timed
from .race import local_cluster

REPEATS = 20


def long_job(**options):
    source = tm.trains(data.key("raw")).roi(0).repeat(REPEATS)
    return tm.reduce({"m": tm.MeanStd(by="cellId")}, source, **options)


def caller_cost(reducers, source, **options):
    """CPU seconds of the calling process for each share."""
    costs = []
    for _ in range(3):
        start = time.process_time()
        shares = tm.reduce(reducers, source, **options).report.shares
        costs.append((time.process_time() - start) / shares)
    return statistics.median(costs[1:])


class Ballast(tm.Reducer):
    """A state of some size, which takes no work to fill."""

    def __init__(self, values):
        super().__init__()
        self.values = values

    def state(self, field):
        return {"sum": tm.Slot((self.values,))}

    def update(self, state, batch):
        pass

    def merge(self, state, other):
        state["sum"] += other["sum"]


def driver():
    """Under Dask, the caller's time includes the scheduler's, which runs in its process."""
    source = tm.trains(data.key("raw")).repeat(2)
    stack, client = local_cluster()
    with stack:
        for name, options in (("processes", {"workers": WORKERS}), ("Dask", {"backend": client})):
            small, large = (caller_cost({"b": Ballast(n)}, source, **options) for n in (1, 1 << 18))
            yield f"driver's CPU time for each share, {name}", f"{small * 1e6:.0f} µs", ""
            yield f"and for each merged MB, {name}", f"{(large - small) / 2.097 * 1e3:.2f} ms", ""


def clusters():
    job = MeanStd()
    job.setup()
    job.trainmap()  # This compiles the loops, and fills the page cache.
    local = timed(lambda: long_job(workers=WORKERS))[0]
    stack, client = local_cluster()
    with stack:
        job.agree(job.trainmap(backend=client), job.dask())
        ours, theirs = medians([lambda: job.trainmap(backend=client), job.dask], 1)
        title = "mean and std per cell on 2 Dask workers, against `dask.array`"
        yield title, f"{theirs / ours:.1f}×", "at least 5×"
        on_dask = timed(lambda: long_job(backend=client))[0]
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "3", sys.executable, "-m", __name__]
    on_mpi = float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    for name, seconds in (("Dask", on_dask), ("MPI with 3 ranks", on_mpi)):
        title = f"time on {name}, over the {local:.0f} s of the process back end"
        yield title, f"{seconds / local:.2f}×", "within 1.5×"


if __name__ == "__main__":
    elapsed, result = timed(lambda: long_job(backend="mpi"))
    if result is not None:
        print(elapsed)
