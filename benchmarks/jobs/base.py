"""A job: the same answer, worked out by each contender as its expert would."""

import os

import numpy as np
import pasha

import trainmap as tm

from .. import data
from ..data import WORKERS

CONTENDERS = ("trainmap", "pasha", "pasha_numba", "dask", "libertem", "bare_read")


class Job:
    """Each contender is a method. Opening the run and starting clusters is not timed."""

    title = ""
    run = ""
    floor = goal = None
    tolerance = 1e-9

    def setup(self):
        self.frames = data.key(self.run)
        self.trains = len(self.frames.train_ids)
        self.shape = self.frames.entry_shape[-2:]

    @property
    def paths(self):
        return sorted(file.filename for file in self.frames.files)

    @property
    def nbytes(self):
        return int(self.frames.nbytes)

    def agree(self, ours, theirs):
        for one, other in zip(ours, theirs, strict=True):
            scale = np.nanmax(np.abs(other))
            np.testing.assert_allclose(
                np.ravel(one), np.ravel(other), rtol=self.tolerance, atol=self.tolerance * scale
            )

    def bare_read(self):
        """Every byte of the files, in large requests, with nothing done to it."""

        def read(part):
            buffer = bytearray(1 << 20)
            for path in self.paths:
                with open(path, "rb", buffering=0) as file:
                    pieces = -(-os.fstat(file.fileno()).st_size // len(buffer))
                    file.seek(part * pieces // WORKERS * len(buffer))
                    for _ in range((part + 1) * pieces // WORKERS - part * pieces // WORKERS):
                        file.readinto(buffer)

        children = []
        for part in range(WORKERS):
            children.append(os.fork())
            if not children[-1]:
                read(part)
                os._exit(0)
        for child in children:
            os.waitpid(child, 0)

    def dask_frames(self):
        """Chunks of four trains measured best. EXtra-data's own hold up to 2 GB."""
        import dask.array as da

        rows = 4 * self.frames.shape[0] // self.trains
        parts = []
        for path in self.paths:
            part = Reopened(path, self.frames.hdf5_data_path)
            parts.append(da.from_array(part, (rows, *part.shape[1:]), meta=np.empty(0, part.dtype)))
        return da.concatenate(parts)

    def libertem_run(self, udf):
        """The results for each file."""
        name, dims = self.frames.hdf5_data_path, len(self.frames.entry_shape)
        stacks = [
            self.context.load("hdf5", path=p, ds_path=name, sig_dims=dims) for p in self.paths
        ]
        return [self.context.run_udf(dataset=stack, udf=udf) for stack in stacks]


class Reopened:
    """A dataset that travels to Dask's workers by name."""

    def __init__(self, path, name):
        import h5py

        self.path, self.name = path, name
        with h5py.File(path) as file:
            self.shape, self.dtype, self.ndim = file[name].shape, file[name].dtype, file[name].ndim

    def __getitem__(self, index):
        import h5py
        import hdf5plugin  # noqa: F401

        with h5py.File(self.path) as file:
            return file[self.name][index]


def context():
    return pasha.ProcessContext(WORKERS)


def as_stored(frames):
    """The frames without their mask, for a job whose peers read none."""
    if tm.__version__ == "0.1.0":  # As a baseline, it has no such option, and reads no mask.
        return tm.trains(frames)
    return tm.trains(frames, mask_bits=0)
