"""The engine's own costs."""

import contextlib
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels

from . import data
from .data import WORKERS
from .measure import medians, peak_memory, system_memory, timed

CHECKPOINTED_REPEATS = 40


def python(code, *arguments, **options):
    """The number that a new process prints."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout)


IMPORT = """
import time, numpy
start = time.perf_counter()
import trainmap
print(time.perf_counter() - start)
"""
EMPTY_MAP = """
import statistics, timeit, trainmap as tm
call = lambda: tm.map(lambda *train: None, range(2), workers=2)
print(statistics.median(timeit.repeat(call, number=1, repeat=41)))
"""
FIRST_REDUCTION = """
import sys, time
start = time.perf_counter()
import trainmap as tm
source = tm.trains(sys.argv[1]).select((sys.argv[2], "image.data")).roi(0)[:2]
called = time.perf_counter()
report = tm.reduce({"dark": tm.MeanStd()}, source, workers=2).report
print((time.perf_counter() if sys.argv[3:] else called + report.times["planning"]) - start)
"""
# xarray imports both wherever they are installed. trainmap needs neither.
WITHOUT_DASK = """
import sys, warnings
sys.modules.update(dask=None, distributed=None, sparse=None)
warnings.filterwarnings("ignore", "Numba extension module 'sparse")
"""


def start():
    added = statistics.median(python(IMPORT) for _ in range(5))
    yield "`import trainmap` after NumPy", f"{added * 1e3:.1f} ms", "under 100 ms"
    yield "an empty `map`", f"{python(EMPTY_MAP) * 1e3:.1f} ms", "under 25 ms"
    arguments = data.truth("raw").folder, data.truth("raw").sources[0]

    def with_cached_code(code, *end):
        return f"{statistics.median([python(code, *arguments, *end) for _ in range(4)][1:]):.2f} s"

    ended = with_cached_code(FIRST_REDUCTION, "to the end")
    yield "a new process, until its first result is there", ended, "within 1.5 s"
    ended = with_cached_code(WITHOUT_DASK + FIRST_REDUCTION, "to the end")
    yield "the same, with Dask and sparse hidden from xarray", ended, "within 1.5 s"
    begun = with_cached_code(FIRST_REDUCTION)
    yield "a new process, until its first reduction starts", begun, "within 2 s"
    with tempfile.TemporaryDirectory() as folder:
        # A file in the place of each cache folder stops even root from writing there.
        root = Path(__file__).parents[1]
        for source, target in (("pkg", ""), ("functors", "functors"), ("kernels", "kernels")):
            skip = shutil.ignore_patterns("__pycache__")
            shutil.copytree(root / source, Path(folder, "trainmap", target), ignore=skip)
        for package in list(Path(folder).rglob("__init__.py")):
            package.with_name("__pycache__").touch()
        environment = {**os.environ, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": ""}
        fresh = python(FIRST_REDUCTION, *arguments, cwd=folder, env=environment)
    yield "the same, where no compiled code can be cached", f"{fresh:.2f} s", "within 10 s"


SLEEPERS = """
import os, signal, time, trainmap as tm
signal.signal(signal.SIGINT, signal.default_int_handler)
def kernel(*train):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(60)
try:
    tm.map(kernel, range(9), workers=2)
except (KeyboardInterrupt, tm.WorkerDied):
    print(flush=True)
"""


def faults():
    def reaction(fault):
        command = [sys.executable, "-c", SLEEPERS]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as program:
            workers = [int(program.stdout.readline()) for _ in range(2)]
            begun = time.perf_counter()
            fault(program, workers)
            program.stdout.readline()  # The program's word, or the end of all who hold the pipe.
            return time.perf_counter() - begun

    for title, fault in {
        "from a worker's SIGKILL to `WorkerDied`": lambda _, pids: os.kill(pids[0], signal.SIGKILL),
        "from Ctrl-C to `KeyboardInterrupt`": lambda program, _: program.send_signal(signal.SIGINT),
        "from the parent's SIGKILL until its workers are gone": lambda program, _: program.kill(),
    }.items():
        slowest = max(reaction(fault) for _ in range(5))
        yield f"{title}, slowest of 5", f"{slowest * 1e3:.0f} ms", "within 1 s"


def scaling():
    photons = tm.trains(data.key("photons"))

    def spin(index, train_id, item):
        sum(range(200_000))

    for title, call in {
        "a Python kernel": lambda n: tm.map(spin, range(400), workers=n),
        "the sum of deflated frames": lambda n: tm.reduce({"s": tm.Sum()}, photons, workers=n),
    }.items():
        one, two = medians([lambda call=call: call(1), lambda call=call: call(2)], 3)
        yield f"2 workers against 1, {title}", f"{one / two:.2f}×", "at least 1.8×"
    raw = tm.trains(data.key("raw")).roi(0)
    calls = [
        lambda n=n: tm.reduce({"m": tm.MeanStd(by="cellId")}, raw.repeat(n), workers=WORKERS)
        for n in (1, 10)
    ]
    short, long = medians(calls, 1)
    yield "time at ten times the trains", f"{long / short:.1f}×", "at most 11×"
    short, long = (peak_memory(call) / 1e6 for call in calls)
    yield "memory at ten times the trains", f"{short:.0f} MB, then {long:.0f} MB", "flat"
    peaks = []
    for trains in (19, 190):
        with data.scratch_folder() as folder:
            job = {"w": tm.Write(Path(folder, "out.h5"))}, photons[:trains]
            peaks.append(peak_memory(lambda job=job: tm.reduce(*job, workers=WORKERS)) / 1e6)
    yield (
        "memory of `Write` at ten times the data",
        "{:.0f} MB, then {:.0f} MB".format(*peaks),
        "flat",
    )


def memory():
    """16 modules × 352 cells, from a short run whose frames are given new cells."""
    if psutil.virtual_memory().available < 14e9:
        yield "mean and std for 16 × 352 × 512 × 128", "left out: it needs 14 GB", "under 1.5×"
        return
    frames = tm.trains(AGIPD1M(data.run("sixteen"), raw=True)["image.data"]).roi(0)
    cells = tm.trains(np.arange(640) % 352, rows_per_train=8, train_ids=frames.train_ids)
    source = tm.trains({"det": frames, "cell": cells})
    size = 16 * 352 * 512 * 128 * 24
    for workers in (2, 32):
        job = {"m": tm.MeanStd("det", by="cell")}, source
        peak = peak_memory(
            lambda job=job, n=workers: tm.reduce(*job, workers=n), gauge=system_memory
        )
        title = (
            f"peak memory over the result's {size / 1e9:.1f} GB: 16 × 352 cells, {workers} workers"
        )
        yield title, f"{peak / size:.2f}×", "under 1.5×"


def python_calls():
    """Python calls between the blocks, which run slowly since each block sweeps the caches."""
    shape, count = (512, 512), 2048
    with data.scratch_folder() as folder:
        path = Path(folder, "frames.h5")
        with h5py.File(path, "w") as file:
            frames = file.create_dataset("data", (count, *shape), np.uint16, chunks=(1, *shape))
            for start in range(0, count, 64):
                frames[start : start + 64] = np.ones((64, *shape), np.uint16)
        constants = kernels.Constants(np.zeros((1, 1, *shape), np.float32), gain=2)
        source = tm.hdf5(path, "data").apply_frames(kernels.Correct(constants))
        source = source.apply_frames(kernels.LitPixels(0.7))
        job = {"lit": tm.Collect("lit"), "image": tm.Sum()}
        for _ in range(2):  # The first calls of a process also import and look for libraries.
            tm.reduce(job, source, backend="serial")
        calls = []
        sys.setprofile(lambda frame, event, argument: event == "call" and calls.append(None))
        try:
            megabytes = tm.reduce(job, source, backend="serial").report.bytes_read / 1e6
        finally:
            sys.setprofile(None)
    title = "Python calls for each MB of a whole call: `Correct`, `LitPixels`, `Sum` and `Collect`"
    yield title, f"{len(calls) / megabytes:.1f}", "at most 20"


def five_reducers():
    reducers = {"sum": tm.Sum(), "noise": tm.MeanStd(), "min": tm.Min(), "max": tm.Max()}
    reducers["histogram"] = tm.Histogram("data", 16, range=(-0.5, 15.5))
    sets = [reducers, *({name: reducer} for name, reducer in reducers.items())]
    frames = data.key("photons")
    calls = [lambda each=each: tm.reduce(each, frames, workers=WORKERS) for each in sets]
    together, *alone = medians(calls, 3)
    title = "five reducers over deflated frames, against the dearest alone"
    yield title, f"{together / max(alone):.2f}×", "under 2×"


def checkpoint():
    """Long enough for commits at the default interval, besides the last one."""
    source = tm.trains(data.key("raw")).roi(0).repeat(CHECKPOINTED_REPEATS)

    def call(keep, source=source):
        with data.scratch_folder() as folder:
            path = Path(folder, "checkpoint") if keep else None
            tm.reduce({"m": tm.MeanStd(by="cellId")}, source, workers=WORKERS, checkpoint=path)

    call(True, source[: len(source) // CHECKPOINTED_REPEATS])  # This fills the page cache.
    # In this order, a steady drift of the machine's speed cancels.
    times = [timed(lambda keep=keep: call(keep))[0] for keep in (False, True, True, False)]
    plain, kept = (times[0] + times[3]) / 2, (times[1] + times[2]) / 2
    title = f"a checkpoint on a {plain:.0f} s reduction with a 100 MB result"
    yield title, f"{kept / plain - 1:+.1%}", "under 5 %"


class Trains:
    """Trains through h5py, as one writes it for a DataLoader."""

    def __init__(self, frames):
        self.path, self.name = frames.files[0].filename, frames.hdf5_data_path
        self.length, self.dataset = len(frames.files[0].train_ids), None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.dataset is None:
            self.dataset = h5py.File(self.path)[self.name]
        return self.dataset[index * data.CELLS : (index + 1) * data.CELLS]


def dataflow():
    frames = data.key("corrected")

    def chain():
        source = tm.trains(frames)
        return source[::-1].shuffle(1).repeat(2)[: len(source)].by_id(np.s_[:])

    def consume(source):
        tm.map(lambda *train: None, source, workers=WORKERS)

    bare, chained = medians([lambda: consume(frames), lambda: consume(chain())], 5)
    yield "five index steps, over the bare source", f"{chained / bare - 1:+.1%}", "under 10 %"
    title = "`prefetch` against `DataLoader` over h5py"
    with contextlib.suppress(ImportError):
        from torch.utils.data import DataLoader

        loaders = (
            lambda: tm.trains(frames)[: len(Trains(frames))].prefetch(WORKERS),
            lambda: DataLoader(Trains(frames), batch_size=None, num_workers=WORKERS),
        )
        ours, theirs = medians([lambda each=each: sum(1 for _ in each()) for each in loaders], 3)
        yield title, f"{theirs / ours:.2f}×", "at least 1×"
        return
    yield title, "left out: torch is not installed", "at least 1×"


PLANNING = """
import sys, time, trainmap as tm
start = time.perf_counter()
tm.plan({"s": tm.Sum(tuple(sys.argv[2:]))}, sys.argv[1])
print(time.perf_counter() - start)
"""


def planning():
    planted = data.truth("files")
    seconds = python(PLANNING, planted.folder, *planted.xgm)
    yield "opening and planning 100,000 trains in 1,000 files", f"{seconds:.1f} s", "seconds"
