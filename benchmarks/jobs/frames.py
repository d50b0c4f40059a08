"""Jobs on corrected frames."""

import time

import numpy as np

import trainmap as tm
from trainmap import kernels

from .. import data
from ..data import CELLS, WORKERS
from .base import Job, as_stored, context


class Lit(Job):
    title, run, floor, goal = "lit pixels", "corrected", 3, 5

    def trainmap(self):
        source = as_stored(self.frames).apply_frames(kernels.LitPixels(0.7))
        return [
            tm.reduce({"lit": tm.Collect("lit")}, source, workers=WORKERS)["lit"]["value"].values
        ]

    def pasha(self):
        ctx = context()
        lit = ctx.alloc((self.trains, CELLS), int)

        def kernel(worker, index, train_id, frames):
            lit[index] = [np.count_nonzero(frame > 0.7) for frame in frames]

        ctx.map(kernel, self.frames)
        return [lit]

    def dask(self):
        def count(frames):
            return np.array([np.count_nonzero(frame > 0.7) for frame in frames])

        return [self.dask_frames().map_blocks(count, drop_axis=(1, 2), dtype=int).compute()]

    def libertem(self):
        from libertem.udf import UDF

        class Count(UDF):
            def get_result_buffers(self):
                return {"lit": self.buffer(kind="nav", dtype=int)}

            def process_frame(self, frame):
                self.results.lit[:] = np.count_nonzero(frame > 0.7)

        return [np.concatenate([part["lit"].data for part in self.libertem_run(Count())])]


class Azimuthal(Job):
    title, run, floor, goal = "azimuthal profiles (pasha + pyFAI)", "corrected", 10, 15
    tolerance = 1e-4
    bins = 300

    def setup(self):
        from pyFAI.detectors import Detector
        from pyFAI.integrator.azimuthal import AzimuthalIntegrator

        super().setup()
        detector = Detector(2e-4, 2e-4, max_shape=self.shape)
        self.integrator = AzimuthalIntegrator(
            0.2, -0.002, 0.01, detector=detector, wavelength=1.3e-10
        )

    def trainmap(self):
        step = kernels.Azimuthal(self.integrator, self.bins)
        source = as_stored(self.frames).apply_frames(step)
        return [
            tm.reduce({"i": tm.Collect("intensity")}, source, workers=WORKERS)["i"]["value"].values
        ]

    def pasha(self):
        """pyFAI's engine is called directly, which spares the checks of integrate1d."""
        ctx = context()
        profiles = ctx.alloc((self.trains, CELLS, self.bins))
        method = ("no", "csr", "cython")
        first = self.integrator.integrate1d(
            np.zeros(self.shape, np.float32), self.bins, method=method
        )
        engine = self.integrator.engines[first.method].engine
        solid_angle = self.integrator.solidAngleArray(self.shape).astype(np.float32)

        def kernel(worker, index, train_id, frames):
            for at, frame in enumerate(frames):
                profiles[index, at] = engine.integrate_ng(frame, solidangle=solid_angle).intensity

        ctx.map(kernel, self.frames)
        return [profiles]


class SameKernel(Job):
    title, run, floor, goal = "the same NumPy kernel for each train", "corrected", 1.5, 2.5

    def work(self, frames):
        return frames.max()

    def source(self):
        return self.frames

    def trainmap(self):
        out = tm.alloc(self.trains)

        def kernel(index, train_id, frames):
            out[index] = self.work(frames)

        tm.map(kernel, self.source(), workers=WORKERS)
        return [out]

    def pasha(self):
        ctx = context()
        out = ctx.alloc(self.trains)

        def kernel(worker, index, train_id, frames):
            out[index] = self.work(frames)

        ctx.map(kernel, self.frames)
        return [out]

    def dask(self):
        def each(block):
            return np.array([self.work(frames) for frames in np.split(block, len(block) // CELLS)])

        frames = self.dask_frames()
        chunks = (tuple(rows // CELLS for rows in frames.chunks[0]),)
        return [frames.map_blocks(each, drop_axis=(1, 2), chunks=chunks, dtype=float).compute()]

    def __getstate__(self):
        return {}


class Roi(SameKernel):
    title, floor, goal = "a ROI of 32 rows in 512", 4, 8
    rows = np.s_[240:272]
    dask = None

    def source(self):
        return tm.trains(self.frames).roi(self.rows)

    def pasha(self):
        """Asking EXtra-data for the ROI is quicker than cutting it from pasha's whole trains."""
        ctx = context()
        out = ctx.alloc(self.trains)

        def kernel(worker, index, first):
            block = self.frames[first : first + 4].ndarray(roi=(self.rows,))
            out[first : first + 4] = [
                self.work(part) for part in np.split(block, len(block) // CELLS)
            ]

        ctx.map(kernel, range(0, self.trains, 4))
        return [out]


class SmallTrains(Job):
    title, run, floor, goal = "20,000 small trains, 3 keys", "small", 3, 6

    def setup(self):
        planted = data.truth(self.run)
        self.xgm, self.motor = planted.xgm[0], planted.motor[0]
        keys = {
            self.xgm: {"data.intensityTD", "data.trainId"},
            self.motor: {"actualPosition.value"},
        }
        self.frames = data.run(self.run).select(keys)

    @property
    def nbytes(self):
        return len(self.frames.train_ids) * 4016

    def kernel(self, out, index, train):
        xgm = train[self.xgm]
        out[index] = (
            xgm["data.intensityTD"][0],
            xgm["data.trainId"],
            train[self.motor]["actualPosition.value"],
        )

    def trainmap(self):
        out = tm.alloc((len(self.frames.train_ids), 3))
        tm.map(lambda index, _, train: self.kernel(out, index, train), self.frames, workers=WORKERS)
        return out.T

    def pasha(self):
        ctx = context()
        out = ctx.alloc((len(self.frames.train_ids), 3))
        ctx.map(lambda worker, index, _, train: self.kernel(out, index, train), self.frames)
        return out.T


class Uneven(Job):
    title, floor, goal = "work that is all in the first quarter", 1.7, 1.95
    bare_read, nbytes, paths = None, 0, ()

    def setup(self):
        self.items = np.arange(1000)

    def work(self, index):
        end = time.process_time() + (0.008 if index < len(self.items) // 4 else 0)
        while time.process_time() < end:
            pass
        return index

    def trainmap(self):
        out = tm.alloc(len(self.items))
        tm.map(
            lambda index, *_: out.__setitem__(index, self.work(index)), self.items, workers=WORKERS
        )
        return [out]

    def pasha(self):
        ctx = context()
        out = ctx.alloc(len(self.items))
        ctx.map(lambda worker, index, _: out.__setitem__(index, self.work(index)), self.items)
        return [out]
