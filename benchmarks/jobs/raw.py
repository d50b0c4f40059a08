"""Jobs on raw frames, grouped by memory cell. Every train has the same cells in order."""

import numba
import numpy as np
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels

from .. import data
from ..data import CELLS, WORKERS
from .base import Job, context


@numba.njit(cache=True)
def add_moments(frames, total, squares):
    for cell in range(len(frames)):
        signal, s, q = frames[cell, 0].ravel(), total[cell].ravel(), squares[cell].ravel()
        for p in range(len(signal)):
            x = np.uint64(signal[p])
            s[p] += x
            q[p] += x * x


def moments(total, squares, count):
    mean = total / count
    return mean, np.sqrt(np.maximum(squares / count - mean * mean, 0))


class MeanStd(Job):
    title, run, floor, goal = "mean and std per cell", "raw", 4, 8
    tolerance = 1e-6

    def trainmap(self, **options):
        source = tm.trains(self.frames).roi(0)
        options = options or {"workers": WORKERS}
        result = tm.reduce({"dark": tm.MeanStd(by="cellId")}, source, **options)
        return result and (result["dark"]["mean"].values, result["dark"]["std"].values)

    def pasha(self, add=None):
        ctx, shape = context(), (CELLS, *self.shape)
        total = ctx.alloc(shape, np.uint32, per_worker=True)
        squares = ctx.alloc(shape, np.uint64, per_worker=True)
        wide = np.empty(self.shape, np.uint32)

        def kernel(worker, index, train_id, frames):
            if add is not None:
                return add(frames, total[worker], squares[worker])
            for cell, frame in enumerate(frames):  # A frame at a time stays in the cache.
                wide[...] = frame[0]
                total[worker, cell] += wide
                squares[worker, cell] += np.multiply(wide, wide, out=wide)

        ctx.map(kernel, self.frames)
        return moments(total.sum(axis=0), squares.sum(axis=0), self.trains)

    def pasha_numba(self):
        empty = np.empty((0, 2, 1, 1), np.uint16)
        add_moments(empty, empty[:, 0].astype(np.uint32), empty[:, 0].astype(np.uint64))
        return self.pasha(add_moments)

    def dask(self):
        import dask

        signal = self.dask_frames()[:, 0].reshape(-1, CELLS, *self.shape)
        total = signal.sum(axis=0, dtype=np.uint32)
        squares = (signal.astype(np.uint32) ** 2).sum(axis=0, dtype=np.uint64)
        return moments(*dask.compute(total, squares), self.trains)


class Median(Job):
    title, run, floor, goal = "exact median per cell", "raw", 8, 20

    def setup(self):
        """The first file alone, since the peers take long."""
        super().setup()
        self.trains //= 2
        self.frames = self.frames[: self.trains]

    def trainmap(self):
        source = tm.trains(self.frames).roi(0)
        result = tm.reduce({"dark": tm.Median(by="cellId")}, source, workers=WORKERS)
        return [result["dark"]["median"].values]

    def pasha(self):
        ctx = context()
        signal = ctx.alloc((CELLS, self.trains, *self.shape), np.uint16)
        median = ctx.alloc((CELLS, *self.shape))

        def load(worker, index, train_id, frames):
            signal[:, index] = frames[:, 0]

        def reduce(worker, cell, rows):
            np.median(rows, axis=0, out=median[cell])

        ctx.map(load, self.frames)
        ctx.map(reduce, signal)
        return [median]

    def dask(self):
        import dask.array as da

        signal = self.dask_frames()[:, 0].reshape(-1, CELLS, *self.shape)
        return [da.median(signal.rechunk({0: -1, 1: 1}), axis=0).compute()]


class Correction(Job):
    title, run, floor, goal = "correction + lit pixels + mean image", "raw", 4, 8
    tolerance = 1e-4

    def setup(self):
        super().setup()
        planted = data.truth(self.run)
        self.offset, self.gain, self.thresholds = (
            np.ascontiguousarray(each[:, :, 0], np.float32)
            for each in (planted.offset, planted.gain, planted.thresholds)
        )

    def trainmap(self):
        constants = kernels.Constants(
            self.offset, gain=self.gain, thresholds=self.thresholds, cells=range(CELLS)
        )
        source = tm.trains(self.frames).apply_frames(kernels.Correct(constants))
        source = source.apply_frames(kernels.LitPixels(0.7))
        result = tm.reduce({"lit": tm.Collect("lit"), "image": tm.Sum()}, source, workers=WORKERS)
        image = result["image"]
        return result["lit"]["value"].values, (image["sum"] / image["count"]).values

    def pasha(self):
        ctx = context()
        lit = ctx.alloc((self.trains, CELLS), int)
        total = ctx.alloc(self.shape, per_worker=True)
        photons = np.empty(self.shape, np.float32)

        def kernel(worker, index, train_id, frames):
            for cell, (signal, level) in enumerate(frames):
                np.subtract(signal, self.offset[0, cell], out=photons)
                np.divide(photons, self.gain[0, cell], out=photons)
                for stage in (1, 2):  # Few pixels leave the first stage.
                    at = np.flatnonzero(level > self.thresholds[stage - 1, cell])
                    above = signal.flat[at] - self.offset[stage, cell].flat[at]
                    photons.flat[at] = above / self.gain[stage, cell].flat[at]
                lit[index, cell] = np.count_nonzero(photons > 0.7)
                total[worker] += photons

        ctx.map(kernel, self.frames)
        return lit, total.sum(axis=0) / lit.size


class SixteenModules(Job):
    title, run = "mean and std per cell, 16 modules", "sixteen"
    tolerance = 1e-6

    def setup(self):
        super().setup()
        self.detector = AGIPD1M(data.run(self.run), raw=True)
        self.keys = [
            data.run(self.run)[name, "image.data"] for name in data.truth(self.run).sources
        ]

    @property
    def paths(self):
        return [file.filename for key in self.keys for file in key.files]

    @property
    def nbytes(self):
        return int(sum(key.nbytes for key in self.keys))

    def trainmap(self):
        source = tm.trains(self.detector["image.data"]).roi(0)
        dark = tm.reduce({"dark": tm.MeanStd(by="cellId")}, source, workers=WORKERS)["dark"]
        return dark["mean"].values, dark["std"].values

    def pasha(self):
        """A module for each task, so that no sums are doubled."""
        ctx, cells = context(), self.frames.shape[0] // self.trains
        mean, std = (ctx.alloc((cells, len(self.keys), *self.shape)) for _ in range(2))

        def kernel(worker, module, key):
            total, squares = (np.zeros((cells, *self.shape), t) for t in (np.uint32, np.uint64))
            for _, frames in key.trains():
                wide = frames[:, 0].astype(np.uint32)
                total += wide
                squares += np.multiply(wide, wide, out=wide)
            mean[:, module], std[:, module] = moments(total, squares, self.trains)

        ctx.map(kernel, self.keys)
        return mean, std
