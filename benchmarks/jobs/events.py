"""Jobs on sparse photon counts, from 16 compressed modules whose masks vary."""

import h5py
import numpy as np

import trainmap as tm
from trainmap import kernels

from .. import data
from ..data import WORKERS
from .base import context
from .whole_detector import Detector

RINGS = 8


class Counts(Detector):
    raw, run = False, "counts"

    def module_trains(self, key):
        """For each train of a module: its ID, its flat frames with 0 where bad, and the good."""
        masks = data.run(self.run)[key.source, "image.mask"].trains()
        for (train_id, frames), (_, mask) in zip(key.trains(), masks, strict=True):
            good = mask.reshape(len(mask), -1) == 0
            frames = frames.reshape(good.shape)
            yield train_id, np.multiply(frames, good, out=frames), good


class PhotonList(Counts):
    """The answers are files, which are read and compared once the clock has stopped."""

    title, floor, goal = "compressed photon counts to a list on disk", 3, 6

    def output(self, name):
        folder = data.FOLDER / "photon-lists"
        folder.mkdir(exist_ok=True)
        return folder / name

    def trainmap(self):
        write = tm.Write(self.output("trainmap.h5"), ["pixel", "photons"], overwrite=True)
        tm.reduce({"list": write}, kernels.photon_list(self.detector), workers=WORKERS)
        return [write.path]

    def pasha(self):
        """A file for each module, with the same compression. They are not merged into one."""
        paths = [self.output(f"pasha-{module}.h5") for module in range(len(self.keys))]

        def kernel(worker, module, key):
            trains = []
            for train_id, frames, _ in self.module_trains(key):
                lit = np.flatnonzero(frames > 0)
                frame, pixel = np.divmod(lit, frames.shape[1])
                pixel += module * frames.shape[1]
                trains.append((np.full(len(lit), train_id), frame, pixel, frames.ravel()[lit]))
            options = {"compression": "gzip", "compression_opts": 1, "shuffle": True}
            with h5py.File(paths[module], "w") as file:
                for name, parts in zip(self.datasets, zip(*trains, strict=True), strict=True):
                    file.create_dataset(name, data=np.concatenate(parts), **options)

        context().map(kernel, self.keys)
        return paths

    datasets = ("trainId", "frame", "pixel", "photons")

    def agree(self, ours, theirs):
        np.testing.assert_array_equal(self.sorted_rows(ours), self.sorted_rows(theirs))

    def sorted_rows(self, paths):
        tables = []
        for path in paths:
            with h5py.File(path) as file:
                tables.append([file[name][:].astype(np.int64) for name in self.datasets])
        rows = np.hstack(tables)
        return rows[:, np.lexsort(rows[::-1])]


class Xpcs(Counts):
    title, floor, goal = "compressed photon counts: xpcs in 8 rings", 3, 10

    def setup(self):
        """Rings of equal area around the middle of the modules, laid side by side."""
        super().setup()
        module, y, x = np.indices((len(self.keys), *self.shape))
        radius = np.hypot(y - y.mean(), module * self.shape[1] + x - len(self.keys) * x.mean())
        edges = np.quantile(radius, np.linspace(0, 1, RINGS + 1)[1:-1])
        self.rings = 1 + edges.searchsorted(radius)

    def trainmap(self):
        result = kernels.xpcs(self.detector, self.rings, background=False, workers=WORKERS)
        return (result["xpcs"]["correlation"].values,)

    def pasha(self):
        """One product of matrices, over values and good pixels together, gives all four sums."""
        n = self.cells
        sums = context().alloc((len(self.keys), self.trains, RINGS, 2 * n, 2 * n), np.float32)

        def kernel(worker, module, key):
            labels = self.rings[module].ravel()
            order = labels.argsort(kind="stable")
            bounds = labels[order].searchsorted(np.arange(1, RINGS + 2))
            both = np.empty((2 * n, len(order)), np.float32)
            for index, (_, frames, good) in enumerate(self.module_trains(key)):
                both[:n], both[n:] = frames.take(order, axis=1), good.take(order, axis=1)
                for ring in range(RINGS):
                    own = both[:, bounds[ring] : bounds[ring + 1]]
                    sums[module, index, ring] = own @ own.T

        context().map(kernel, self.keys)
        total = sums.sum(axis=0, dtype=float)
        scale = total[..., :n, n:] * total[..., n:, :n]
        return ((total[..., n:, n:] * total[..., :n, :n] / scale).mean(axis=0),)
