"""Sums over the ways in which frames are stored."""

import h5py
import numpy as np

import trainmap as tm

from .. import data
from ..data import WORKERS
from .base import Job, Reopened, as_stored, context


class Deflate(Job):
    title, run, floor, goal = "sum of shuffle + deflate frames", "photons", 6, 8

    def source(self):
        return as_stored(self.frames)

    def trainmap(self):
        return [tm.reduce({"s": tm.Sum()}, self.source(), workers=WORKERS)["s"]["sum"].values]

    def pasha(self):
        ctx = context()
        total = ctx.alloc(self.shape, np.int64, per_worker=True)

        def kernel(worker, index, train_id, frames):
            total[worker] += frames.sum(axis=0, dtype=np.int32)

        ctx.map(kernel, self.frames)
        return [total.sum(axis=0)]

    def dask(self):
        return [self.dask_frames().sum(axis=0, dtype=np.int32).compute()]

    def libertem(self):
        from libertem.udf.sum import SumUDF

        return [sum(part["intensity"].data for part in self.libertem_run(SumUDF()))]


class Jungfrau(Job):
    title, run, floor, goal = "sum over JUNGFRAU's 32 MB chunks", "jungfrau", 2, 3
    tolerance = 1e-5

    def setup(self):
        from extra_data.components import JUNGFRAU

        super().setup()
        self.detector = JUNGFRAU(data.run(self.run))

    def trainmap(self):
        result = tm.reduce({"s": tm.Sum()}, as_stored(self.detector["data.adc"]), workers=WORKERS)
        return [result["s"]["sum"].values]

    def pasha(self):
        ctx = context()
        total = ctx.alloc(self.shape, per_worker=True)

        def kernel(worker, index, train_id, frames):
            total[worker] += frames.sum(axis=0)

        ctx.map(kernel, self.frames)
        return [total.sum(axis=0)]

    def dask(self):
        return [self.dask_frames().sum(axis=(0, 1)).compute()]


class Bitshuffle(Deflate):
    title, floor, goal = "sum of a bitshuffle-LZ4 stack", 1.8, 3
    libertem = None

    def setup(self):
        self.stack = Reopened(data.bitshuffle_stack(), "data")

    @property
    def paths(self):
        return [self.stack.path]

    @property
    def nbytes(self):
        return int(np.prod(self.stack.shape)) * self.stack.dtype.itemsize

    def source(self):
        return tm.hdf5(self.stack.path, "data")

    def pasha(self):
        ctx, opened = context(), []
        total = ctx.alloc(self.stack.shape[1:], np.uint32, per_worker=True)

        def kernel(worker, index, frame):
            if not opened:
                opened.append(h5py.File(self.stack.path)["data"])
            total[worker] += opened[0][frame]

        ctx.map(kernel, range(self.stack.shape[0]))
        return [total.sum(axis=0)]

    def dask_frames(self):
        import dask.array as da

        return da.from_array(self.stack, (32, -1, -1), meta=np.empty(0, self.stack.dtype))
