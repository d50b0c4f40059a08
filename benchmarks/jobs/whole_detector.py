"""Jobs on all 16 modules of a raw AGIPD-1M."""

import functools

import numba
import numpy as np
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels

from .. import data
from ..data import WORKERS
from .base import Job, context
from .raw import add_moments, compiled_chain, correct, moments, numpy_chain


class Detector(Job):
    raw = True

    def setup(self):
        super().setup()
        run = data.run(self.run)
        self.detector = AGIPD1M(run, raw=self.raw)
        self.keys = [run[name, "image.data"] for name in data.truth(self.run).sources]
        self.cells = self.frames.shape[0] // self.trains

    @property
    def paths(self):
        return [file.filename for key in self.keys for file in key.files]

    @property
    def nbytes(self):
        return int(sum(key.nbytes for key in self.keys))


class MeanStd(Detector):
    title, run, floor, goal = "raw: mean and std for each cell", "sixteen", 4, 8
    tolerance = 1e-6

    def trainmap(self):
        source = tm.trains(self.detector["image.data"]).roi(0)
        dark = tm.reduce({"dark": tm.MeanStd(by="cellId")}, source, workers=WORKERS)["dark"]
        return dark["mean"].values, dark["std"].values

    def pasha(self, add=None):
        """A module for each task, so that no sums are doubled."""
        ctx, shape = context(), (self.cells, *self.shape)
        mean, std = (ctx.alloc((self.cells, len(self.keys), *self.shape)) for _ in range(2))

        def kernel(worker, module, key):
            total, squares = np.zeros(shape, np.uint32), np.zeros(shape, np.uint64)
            for _, frames in key.trains():
                if add is not None:
                    add(frames, total, squares)
                    continue
                wide = frames[:, 0].astype(np.uint32)
                total += wide
                squares += np.multiply(wide, wide, out=wide)
            mean[:, module], std[:, module] = moments(total, squares, self.trains)

        ctx.map(kernel, self.keys)
        return mean, std

    def pasha_numba(self):
        empty = np.empty((0, 2, 1, 1), np.uint16)
        add_moments(empty, empty[:, 0].astype(np.uint32), empty[:, 0].astype(np.uint64))
        return self.pasha(add_moments)


class Corrected(Detector):
    run = "agipd"
    tolerance = 1e-4

    def setup(self):
        """Each contender has the constants in the order that suits it."""
        super().setup()
        planted = data.truth(self.run)
        self.tables = [
            np.ascontiguousarray(each, np.float32)
            for each in (planted.offset, planted.gain, planted.thresholds)
        ]
        self.by_module = [
            [np.ascontiguousarray(table[:, :, module]) for table in self.tables]
            for module in range(len(self.keys))
        ]

    def corrected(self, change=lambda raw: raw):
        offset, gain, thresholds = self.tables
        cells = range(self.cells)
        constants = kernels.Constants(offset, gain=gain, thresholds=thresholds, cells=cells)
        return change(tm.trains(self.detector["image.data"])).apply_frames(
            kernels.Correct(constants)
        )


class Chain(Corrected):
    title, floor, goal = "raw: correct, lit pixels, sum", 3.5, 6

    def trainmap(self, change=lambda raw: raw):
        source = self.corrected(change).apply_frames(kernels.LitPixels(0.7))
        result = tm.reduce({"lit": tm.Collect("lit"), "image": tm.Sum()}, source, workers=WORKERS)
        return result["lit"]["value"].values, result["image"]["sum"].values

    def pasha(self, chain=None):
        """A module for each task, so that its constants and its sum stay in the cache."""
        ctx = context()
        lit = ctx.alloc((len(self.keys), self.trains, self.cells), int)
        total = ctx.alloc((len(self.keys), *self.shape))
        chain = chain or functools.partial(numpy_chain, photons=np.empty(self.shape, np.float32))

        def kernel(worker, module, key):
            for index, (_, frames) in enumerate(key.trains()):
                chain(frames, *self.by_module[module], lit[module, index], total[module])

        ctx.map(kernel, self.keys)
        return lit.sum(axis=0), total

    def pasha_numba(self):
        return self.pasha(compiled_chain(*self.by_module[0]))


@numba.njit(cache=True, error_model="numpy")
def correct_compiled(frame, offset, gain, thresholds, cell, photons):
    signal, level, out = frame[0].ravel(), frame[1].ravel(), photons.ravel()
    o, g = offset[0, cell].ravel(), gain[0, cell].ravel()
    for p in range(len(out)):
        out[p] = (np.float32(signal[p]) - o[p]) / g[p]
    first, second = thresholds[0, cell].ravel(), thresholds[1, cell].ravel()
    for p in range(len(out)):
        if level[p] > first[p]:
            stage = 2 if level[p] > second[p] else 1
            above = np.float32(signal[p]) - offset[stage, cell].ravel()[p]
            out[p] = above / gain[stage, cell].ravel()[p]


def correct_numpy(frame, offset, gain, thresholds, cell, photons):
    correct(frame, offset[:, cell], gain[:, cell], thresholds[:, cell], photons)


class Profiles(Corrected):
    title, floor, goal = "raw: correct, a profile of each frame (pasha + pyFAI)", 6, 12
    bins = 300

    def setup(self):
        from extra_geom import AGIPD_1MGeometry
        from pyFAI.integrator.azimuthal import AzimuthalIntegrator

        super().setup()
        corners = [(-525, 625), (-550, -10), (520, -160), (542.5, 475)]
        detector = AGIPD_1MGeometry.from_quad_positions(corners).to_pyfai_detector()
        self.integrator = AzimuthalIntegrator(0.2, detector=detector, wavelength=1.3e-10)

    def trainmap(self):
        source = self.corrected().apply_frames(kernels.Azimuthal(self.integrator, self.bins))
        result = tm.reduce({"i": tm.Collect("intensity")}, source, workers=WORKERS)
        return [result["i"]["value"].values]

    def pasha(self, correct=correct_numpy):
        """pyFAI's engine is called directly, which spares the checks of integrate1d."""
        ctx, names = context(), data.truth(self.run).sources
        profiles = ctx.alloc((self.trains, self.cells, self.bins))
        photons = np.zeros((len(names), *self.shape), np.float32)
        image = photons.reshape(-1, self.shape[1])
        first = self.integrator.integrate1d(image, self.bins, method=("no", "csr", "cython"))
        engine = self.integrator.engines[first.method].engine
        solid_angle = self.integrator.solidAngleArray(image.shape).astype(np.float32)

        def kernel(worker, index, train_id, train):
            for cell in range(self.cells):
                for module, name in enumerate(names):
                    frame = train[name]["image.data"][cell]
                    correct(frame, *self.by_module[module], cell, photons[module])
                profiles[index, cell] = engine.integrate_ng(image, solidangle=solid_angle).intensity

        ctx.map(kernel, data.run(self.run).select({name: {"image.data"} for name in names}))
        return [profiles]

    def pasha_numba(self):
        frame = np.zeros((2, *self.shape), np.uint16)
        correct_compiled(frame, *self.by_module[0], 0, np.empty(self.shape, np.float32))
        return self.pasha(correct_compiled)
