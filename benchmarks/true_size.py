"""An AGIPD-1M run of 352 cells and 600 trains, whose 886 GB are holes, planned for a large node."""

import collections
import contextlib
import dataclasses
import os
import resource
import time
from unittest import mock

import numpy as np
import psutil
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels
from trainmap.engine.call import Call
from trainmap.engine.reduce import Reduction
from trainmap.workers.options import Options

from . import data
from .measure import peak_memory, system_memory

NODE = {"workers": 128, "memory": "500 GB"}
CELLS, FRAME = 352, (16, 512, 128)
BLOCK, BLOCKS_KEPT = 4 << 20, 64
MODULE_BYTES = 2 * 512 * 128 * 2


def checks():
    if psutil.virtual_memory().available < 18e9:
        yield "a whole detector at its true size", "left out: it needs 18 GB", ""
        return
    raw = tm.trains(AGIPD1M(data.run("holes"), raw=True)["image.data"])
    tables = [
        np.full((stages, CELLS, *FRAME), value, np.float32)
        for stages, value in ((3, 0), (3, 8), (2, 5000))
    ]
    chain_job = {"lit": tm.Collect("lit"), "image": tm.Sum()}
    made = {}

    def build(tables=tables):
        offset, gain, thresholds = tables
        constants = kernels.Constants(offset, gain=gain, thresholds=thresholds, cells=range(CELLS))
        made["corrected"] = raw.apply_frames(kernels.Correct(constants))
        made["chain"] = made["corrected"].apply_frames(kernels.LitPixels(0.7))
        tm.plan(chain_job, made["chain"], **NODE)

    start = time.perf_counter()
    copied = peak_memory(build, gauge=system_memory)
    figures = f"{time.perf_counter() - start:.1f} s and {copied / 1e9:.2f} GB"
    yield "building three-stage `Constants`, adding `Correct` and planning", figures, "4 s, 1 GB"
    corrected, run_bytes = made["corrected"], 600 * CELLS * FRAME[0] * MODULE_BYTES

    times = tm.plan({"m": tm.Median()}, corrected, **NODE).bytes_to_read / run_bytes
    yield "times that `Median()` of corrected frames reads the run", f"{times:.2f}", "at most 1.1"

    # Each worker of a filter of frames holds a train, and has room for a copy.
    for field, target in (("cellId", "at most 60 GB"), ("data", f"within {NODE['memory']}")):
        filtered = raw.roi(0).filter(lambda index, train_id, rows: index % 2 == 0, field=field)
        peak = tm.plan({"m": tm.MeanStd(by="cellId")}, filtered, **NODE).peak_memory
        title = f'planned peak memory of `MeanStd(by="cellId")` after a `.filter()` of `{field}`'
        yield title, f"{peak / 1e9:.0f} GB", target

    darks = {"offset": tm.Median(by="cellId"), "noise": tm.MeanStd(by="cellId")}
    for name, job, source, part_read in [
        ("darks", darks, raw.roi(0), 0.5),
        ("a sum", {"s": tm.Sum()}, raw, 1),
        ("the correction chain", chain_job, made["chain"], 1),
    ]:
        title = f"bytes fetched in 4 MB blocks for each byte of the frames read: {name}"
        yield title, f"{fetched_for_each_byte(job, source) * part_read:.2f}", "at most 1.5"

    title = "the caller's CPU time over the workers', in `MeanStd()` of corrected frames"
    yield title, f"{callers_part({'m': tm.MeanStd()}, corrected):.2%}", "at most 0.39 %"


@contextlib.contextmanager
def reducing(job, source, sample=None, **options):
    """A reduction that is left after a few shares. These are the same for any number of workers."""
    with Call(Options(**options)) as call:
        reduction = Reduction(call, job, source, NODE["memory"])
        if sample is not None:
            shares = sample(reduction.plan)
            reduction.plan = dataclasses.replace(reduction.plan, shares=shares)
            reduction._sizes = reduction._sizes[: len(shares)]
        with reduction.running():
            yield reduction


def run_until(reduction, shares):
    while reduction.done < shares:
        reduction.step()


def one_of_each_place(plan):
    """A share for each run of cells, since each lies differently among the store's blocks."""
    runs = plan.passes[0].group_runs
    return tuple(share for share in plan.shares if share.range < runs and share.region_set == 0)


def fetched_for_each_byte(job, source):
    """By a store that keeps the blocks that were used last."""
    kept, totals, preadv = collections.OrderedDict(), collections.Counter(), os.preadv

    def noting(file, buffers, offset, *flags):
        size = preadv(file, buffers, offset, *flags)
        if not flags:  # With them, the reader only asks whether a byte is in the page cache.
            totals["read"] += size
            inode = os.fstat(file).st_ino
            for block in range(offset // BLOCK, (offset + size - 1) // BLOCK + 1):
                totals["fetched"] += 0 if kept.pop((inode, block), False) else BLOCK
                kept[inode, block] = True
                if len(kept) > BLOCKS_KEPT:
                    kept.popitem(last=False)
        return size

    with (
        reducing(job, source, one_of_each_place, backend="serial") as reduction,
        mock.patch("os.preadv", noting),
    ):
        run_until(reduction, len(reduction.plan.shares))
    return totals["fetched"] / totals["read"]


def callers_part(job, source, shares=24):
    """The caller's planning and its merging of all shares, from the cost of the first ones."""

    def workers_seconds():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start, before = time.process_time(), workers_seconds()
    with reducing(job, source, workers=data.WORKERS) as reduction:
        planning = time.process_time() - start
        run_until(reduction, 16)  # The first share of each module is copied, and not merged.
        start = time.process_time()
        run_until(reduction, shares)
        merging = (time.process_time() - start) / (shares - 16)
    # The shares that were still running count as done, which errs against the caller.
    working = (workers_seconds() - before) / (shares + data.WORKERS)
    total = len(reduction.plan.shares)
    return (planning + total * merging) / (total * working)
