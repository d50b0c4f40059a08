"""A finished synthetic run, whose files are brought into a folder bit by bit."""

import os
import shutil
from pathlib import Path

import extra_data
import numpy as np
import xarray

import trainmap as tm
from trainmap.following.folder import Pace

QUICK = Pace(poll=0.005, quiet=0.02, longest_quiet=0.1, recheck=0.05)
# Each module has files 0 to 3 of 4 trains, and DA01 has files 0 and 1 of 9 and 7 trains.
RUN = {"trains": 16, "trains_per_file": 4, "frames": 2, "modules": 2, "module_shape": (4, 2)}
MOTOR = "SPB_LAS_PPL/MOTOR/DELAY", "actualPosition"


class Arriving:
    def __init__(self, root, **options):
        self.truth = tm.testing.write_run(root / "finished", **{**RUN, "rate": 2, **options})
        self.folder = root / "live"

    def named(self, *parts):
        """The finished files whose names have any of these parts."""
        files = sorted(self.truth.folder.iterdir())
        return [file for file in files if any(part in file.name for part in parts)]

    def bring(self, *parts):
        self.folder.mkdir(exist_ok=True)
        for file in self.named(*parts):
            if not (self.folder / file.name).exists():
                shutil.copy(file, self.folder / ".part")
                os.replace(self.folder / ".part", self.folder / file.name)

    def bring_half(self, part):
        """Gives the function that writes the other half."""
        (file,) = self.named(part)
        self.folder.mkdir(exist_ok=True)
        content, target = file.read_bytes(), Path(self.folder / file.name)
        target.write_bytes(content[: len(content) // 2])
        return lambda: target.write_bytes(content)

    def follow(self, reducers, **options):
        defaults = {"every": 0, "idle": 0.1, "backend": "serial", "_pace": QUICK}
        return tm.follow(reducers, self.folder, **(defaults | options))

    def reduce(self, reducers, source, **options):
        run = extra_data.RunDirectory(self.folder, parallelize=False)
        return tm.reduce(reducers, source(run), backend="serial", **options)


def assert_same(followed, reduced):
    """Exactly for integers and labels, and to rounding for floats."""
    assert list(followed) == list(reduced)
    for name, dataset in reduced.items():
        xarray.testing.assert_allclose(followed[name], dataset, rtol=1e-6, atol=1e-9)
        for key, variable in dataset.variables.items():
            assert followed[name][key].dtype == variable.dtype
            assert followed[name][key].attrs.get("tolerance") == variable.attrs.get("tolerance")
            if variable.dtype.kind != "f":
                np.testing.assert_array_equal(followed[name][key], variable)
        for key in ("reducer", "parameters", "groups"):
            assert followed[name].attrs[key] == dataset.attrs[key]
    for key in ("trains", "processed", "missing", "dropped", "lost"):
        assert getattr(followed.report, key) == getattr(reduced.report, key), key
    assert (followed.coverage, followed.report.waiting) == (1, {})
