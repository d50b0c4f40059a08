"""Jobs on raw frames, grouped by memory cell. Every train has the same cells in order."""

import functools

import numba
import numpy as np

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


@numba.njit(cache=True, error_model="numpy")
def correct_count_add(frames, offset, gain, thresholds, lit, total):
    """All three jobs on one module's train, in tiles that stay in the first-level cache."""
    tile = np.empty(2048, np.float32)
    sums = total.ravel()
    for cell in range(len(frames)):
        count = 0
        for a in range(0, len(sums), len(tile)):
            b = a + len(tile)
            signal, level = frames[cell, 0].ravel()[a:b], frames[cell, 1].ravel()[a:b]
            o, g = offset[0, cell].ravel()[a:b], gain[0, cell].ravel()[a:b]
            limit, higher = thresholds[0, cell].ravel()[a:b], False
            for p in range(len(tile)):
                tile[p] = (np.float32(signal[p]) - o[p]) / g[p]
                higher |= np.float32(level[p]) > limit[p]
            for stage in range(1, 3 if higher else 1):
                o, g = offset[stage, cell].ravel()[a:b], gain[stage, cell].ravel()[a:b]
                limit = thresholds[stage - 1, cell].ravel()[a:b]
                for p in range(len(tile)):
                    value, before = (np.float32(signal[p]) - o[p]) / g[p], tile[p]
                    tile[p] = value if np.float32(level[p]) > limit[p] else before
            to, above = sums[a:b], np.int32(0)
            for p in range(len(tile)):
                above = np.int32(above + (tile[p] > np.float32(0.7)))
                to[p] += tile[p]
            count += above
        lit[cell] = count


def compiled_chain(offset, gain, thresholds):
    """`correct_count_add`, compiled for these tables before any worker is forked."""
    none = np.empty((0, 2, 1, 1), np.uint16)
    correct_count_add(none, offset, gain, thresholds, np.empty(0, int), np.empty((1, 1)))
    return correct_count_add


def correct(frame, offset, gain, thresholds, photons):
    """One module's frame in NumPy. The tables are those of its cell, by stage."""
    signal, level = frame
    np.subtract(signal, offset[0], out=photons)
    np.divide(photons, gain[0], out=photons)
    for stage in (1, 2):  # Few pixels leave the first stage.
        at = np.flatnonzero(level > thresholds[stage - 1])
        photons.flat[at] = (signal.flat[at] - offset[stage].flat[at]) / gain[stage].flat[at]


def numpy_chain(frames, offset, gain, thresholds, lit, total, photons):
    for cell, frame in enumerate(frames):
        correct(frame, offset[:, cell], gain[:, cell], thresholds[:, cell], photons)
        lit[cell] = np.count_nonzero(photons > 0.7)
        total += photons


def moments(total, squares, count):
    mean = total / count
    return mean, np.sqrt(np.maximum(squares / count - mean * mean, 0))


class MeanStd(Job):
    title, run, floor, goal = "mean and std per cell", "raw", 5, 8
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
    title, run, floor, goal = "exact median per cell", "raw", 15, 20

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

    def pasha(self, chain=None):
        ctx, tables = context(), (self.offset, self.gain, self.thresholds)
        lit = ctx.alloc((self.trains, CELLS), int)
        total = ctx.alloc(self.shape, per_worker=True)
        chain = chain or functools.partial(numpy_chain, photons=np.empty(self.shape, np.float32))

        def kernel(worker, index, train_id, frames):
            chain(frames, *tables, lit[index], total[worker])

        ctx.map(kernel, self.frames)
        return lit, total.sum(axis=0) / lit.size

    def pasha_numba(self):
        return self.pasha(compiled_chain(self.offset, self.gain, self.thresholds))
