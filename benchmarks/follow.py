"""What following a run costs, beside one reduction of the finished run."""

import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import h5py
from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm

from .data import WORKERS

REDUCERS = {"sum": tm.Sum(), "noise": tm.MeanStd(by="cellId")}


def source(run):
    return AGIPD1M(run, raw=True)


def cpu_seconds():
    """Of this process, and of its workers that have ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def bring(truth, folder, sequences):
    """Hard links appear whole and at once, and cost no time."""
    folder.mkdir(exist_ok=True)
    for sequence in sequences:
        for file in truth.folder.glob(f"*AGIPD*-S{sequence:05}.h5"):
            os.link(file, folder / file.name)


def follow_in_steps(truth, folder, steps):
    """Bring some sequences, and wait for their result. Gives the seconds and CPU time of each."""
    results = tm.follow(REDUCERS, folder, source=source, idle=1, workers=WORKERS)
    costs = []
    for sequences, trains in steps:
        bring(truth, folder, sequences)
        start, used = time.perf_counter(), cpu_seconds()
        result = next(each for each in results if each.report.processed == trains)
        costs.append((time.perf_counter() - start, cpu_seconds() - used, result.report.seconds))
    return costs, results


def whole_run(root):
    """Four raw modules of 16 cells, each in 4 files of 256 trains. That is 17 GB of holes."""
    options = {"trains": 1024, "frames": 16, "modules": 4, "holes": True}
    truth = tm.testing.write_run(root / "large", kind="raw", **options)
    for module, name in enumerate(truth.sources):  # States that are all 0 would not be sent.
        for path in truth.folder.glob(f"*AGIPD{module:02d}*.h5"):
            with h5py.File(path, "r+") as file:
                file[f"INSTRUMENT/{name}/image/data"][: options["frames"]] = 5000

    def reduce_once():
        used = cpu_seconds()
        tm.reduce(REDUCERS, source(RunDirectory(truth.folder, parallelize=False)), workers=WORKERS)
        return cpu_seconds() - used

    reduce_once()  # It compiles the loops.
    used = cpu_seconds()
    steps = [([sequence], 256 * (sequence + 1)) for sequence in range(4)]
    costs, rest = follow_in_steps(truth, root / "large-live", steps)
    list(rest)
    following = cpu_seconds() - used
    reducing = [0.0, *(seconds for _, _, seconds in costs)]
    delay = max(cost[0] - (reducing[at + 1] - reducing[at]) for at, cost in enumerate(costs))
    yield "from a finished file to its result, less the reduction", f"{delay:.2f} s", "under 2 s"
    ratio = following / reduce_once()
    yield "CPU time of following a run, over that of one `reduce`", f"{ratio:.2f}×", "at most 1.3×"


def many_files(root):
    options = {"trains": 2 * 1005, "trains_per_file": 2, "frames": 2, "module_shape": (16, 8)}
    truth = tm.testing.write_run(root / "long", kind="raw", **options)
    medians = []
    for files in (10, 1000):
        steps = [(range(files), 2 * files)]
        steps += [([sequence], 2 * sequence + 2) for sequence in range(files, files + 5)]
        costs, rest = follow_in_steps(truth, root / f"long-live-{files}", steps)
        rest.close()
        medians.append(statistics.median(used for _, used, _ in costs[1:]))
    measured = " and ".join(f"{seconds * 1e3:.0f} ms" for seconds in medians)
    yield (
        "CPU time of an update with its polling, after 10 and 1,000 files",
        measured,
        "about equal",
    )


def follow():
    with tempfile.TemporaryDirectory() as root:
        yield from whole_run(Path(root))
        yield from many_files(Path(root))
