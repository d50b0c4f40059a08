"""Jobs that users compose themselves, on all 16 modules of an AGIPD-1M.

The peer takes a module for each task, and goes through it frame by frame in reused buffers.
"""

import numpy as np

import trainmap as tm
from trainmap import kernels

from .. import data
from ..data import WORKERS
from .base import context
from .raw import correct
from .whole_detector import Chain, Corrected, Detector


class OtherStages(Chain):
    title = "raw: correct, lit pixels, sum, with 3 % of the pixels in other gain stages"
    run = "agipd-stages"


class Composed(Corrected):
    def each_frame(self, take):
        """Call ``take(module, index, cell, photons)`` for every corrected frame of every module."""
        photons = np.empty(self.shape, np.float32)

        def kernel(worker, module, key):
            offset, gain, thresholds = self.by_module[module]
            for index, (_, frames) in enumerate(key.trains()):
                for cell, frame in enumerate(frames):
                    correct(frame, offset[:, cell], gain[:, cell], thresholds[:, cell], photons)
                    take(module, index, cell, photons)

        context().map(kernel, self.keys)

    def for_each_frame(self):
        return context().alloc((len(self.keys), self.trains, self.cells))


class Photons(Composed):
    title, floor, goal = "raw: correct, common mode, photons, sum", 3.5, 6

    def trainmap(self):
        source = self.corrected().apply_frames(kernels.CommonMode((64, 64), limit=None))
        source = source.apply_frames(kernels.Photons())
        return [tm.reduce({"s": tm.Sum()}, source, workers=WORKERS)["s"]["sum"].values]

    def pasha(self):
        total = context().alloc((len(self.keys), *self.shape))
        ordered = np.empty((8, 2, 64 * 64), np.float32)

        def take(module, index, cell, photons):
            asics = photons.reshape(8, 64, 2, 64)
            ordered.reshape(8, 2, 64, 64)[...] = asics.transpose(0, 2, 1, 3)
            ordered.sort()  # With vector instructions this is quicker than np.median.
            asics -= ((ordered[..., 2047] + ordered[..., 2048]) / 2)[:, None, :, None]
            photons += 0.5
            np.floor(photons, out=photons)
            total[module] += np.maximum(photons, 0, out=photons)

        self.each_frame(take)
        return [total]


class Histograms(Composed):
    title, floor, goal = "raw: correct, a histogram for each cell", 2.5, 4
    bins, low, high = 128, -2, 6

    def trainmap(self):
        histogram = tm.Histogram(bins=self.bins, range=(self.low, self.high), by="cellId")
        return [tm.reduce({"h": histogram}, self.corrected(), workers=WORKERS)["h"]["count"].values]

    def pasha(self):
        """Arithmetic and np.bincount, which take a third of the time of np.histogram."""
        counts = context().alloc((len(self.keys), self.cells, self.bins + 2), np.int64)
        places, scale = np.empty(self.shape, np.intp), self.bins / (self.high - self.low)

        def take(module, index, cell, photons):
            photons *= scale
            photons += 1 - self.low * scale
            places[...] = np.clip(photons, 0, self.bins + 1, out=photons)
            counts[module, cell] += np.bincount(places.ravel(), minlength=self.bins + 2)

        self.each_frame(take)
        return [counts.sum(axis=0)[:, 1:-1]]


def squares(rows):
    return {"squares": np.square(rows).sum(axis=(1, 2, 3))}


class SquaresOfModules(tm.Step):
    acts_on, adds_up = "module", True

    def __call__(self, data):
        return squares(data)


class PlainFunction(Composed):
    title, floor, goal = "raw: correct, then a plain NumPy function", 1.3, 2
    function = staticmethod(squares)

    def trainmap(self):
        source = self.corrected().apply_frames(self.function)
        return [
            tm.reduce({"s": tm.Collect("squares")}, source, workers=WORKERS)["s"]["value"].values
        ]

    def pasha(self):
        sums = self.for_each_frame()

        def take(module, index, cell, photons):
            sums[module, index, cell] = np.square(photons, out=photons).sum()

        self.each_frame(take)
        return [sums.sum(axis=0)]


class OwnStep(PlainFunction):
    title, floor, goal = "raw: correct, then the same as a `tm.Step` on modules", 2, 3
    function = SquaresOfModules()


class MapKernel(Composed):
    title, floor, goal = "raw: correct, then a `tm.map` kernel for each frame's maximum", 1.6, 2.5

    def trainmap(self):
        highest = tm.alloc((self.trains, self.cells))

        def kernel(index, train_id, frames):
            highest[index] = frames.max(axis=(1, 2, 3))

        tm.map(kernel, self.corrected(), workers=WORKERS)
        return [highest]

    def pasha(self):
        highest = self.for_each_frame()

        def take(module, index, cell, photons):
            highest[module, index, cell] = photons.max()

        self.each_frame(take)
        return [highest.max(axis=0)]


class UnderMask(Detector):
    """The stored masks are compressed, and vary from frame to frame."""

    raw = False

    def each_frame(self, take):
        """Call ``take(module, index, cell, frame, good)`` for every frame of every module."""
        run, good = data.run(self.run), np.empty(self.shape, bool)

        def kernel(worker, module, key):
            masks = run[key.source, "image.mask"].trains()
            for index, ((_, frames), (_, mask)) in enumerate(zip(key.trains(), masks, strict=True)):
                for cell, frame in enumerate(frames):
                    take(module, index, cell, frame, np.equal(mask[cell], 0, out=good))

        context().map(kernel, self.keys)


class CorrectedFiles(UnderMask):
    title, run, floor, goal = "corrected files under their mask: lit pixels, sum", "proc", 4, 6
    tolerance = 1e-5

    def trainmap(self):
        source = tm.trains(self.detector).apply_frames(kernels.LitPixels(0.7))
        job = {"lit": tm.Collect("lit"), "image": tm.Sum()}
        result = tm.reduce(job, source, workers=WORKERS)
        return result["lit"]["value"].values, result["image"]["sum"].values

    def pasha(self):
        lit = context().alloc((len(self.keys), self.trains, self.cells), int)
        total = context().alloc((len(self.keys), *self.shape))

        def take(module, index, cell, frame, good):
            np.copyto(frame, 0, where=~good)
            lit[module, index, cell] = np.count_nonzero(frame > 0.7)
            total[module] += frame

        self.each_frame(take)
        return lit.sum(axis=0), total


class CountedFiles(UnderMask):
    title, run, floor, goal = "compressed photon counts under their mask: sum", "counts", 5, 10

    def trainmap(self):
        total = tm.reduce({"s": tm.Sum()}, self.detector, workers=WORKERS)["s"]
        return total["sum"].values, total["count"].values

    def pasha(self):
        total, count = (context().alloc((len(self.keys), *self.shape), np.int32) for _ in range(2))

        def take(module, index, cell, frame, good):
            total[module] += np.multiply(frame, good, out=frame)
            count[module] += good

        self.each_frame(take)
        return total, count
