"""Jobs with every source, step, kernel and reducer, whose fingerprints release 5be12cd recorded.

To record a new job, run this file with the Python of that release. Never record with later code.
"""

import contextlib
import json
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import extra_data
import h5py
import numpy as np
import pandas as pd
import pasha.functor
import xarray as xr
import zarr
from extra_data.components import AGIPD1M, JUNGFRAU
from pyFAI.integrator.azimuthal import AzimuthalIntegrator

import trainmap as tm
from trainmap import kernels
from trainmap.kernels.analyses.analysis import Analysis
from trainmap.upgrade.analyses import as_begun

RECORDED = Path(__file__).parents[1] / "formats" / "fingerprints-1.json"
HERE = Path("/proc/self/cwd")  # Paths count, and this one is the same in every folder.
PIXELS = np.arange(12 * 4 * 4, dtype=np.float32).reshape(12, 4, 4)


def double(index, train_id, data):
    return {"data": 2 * data["data"]}


def even(index, train_id, data):
    return train_id % 2 == 0


def negative(rows):
    return -rows


@tm.jit
def compiled(rows):
    return rows + 1


class Shift(tm.Step):
    def __init__(self):
        self._by, self.field = 3, "data"

    def __call__(self, data):
        return data + self._by


class ScaledSum(tm.Sum):
    def __init__(self):
        super().__init__("data")
        self._scale, self.unit = 2, "keV"


class NotedCorrect(kernels.Correct):
    def __init__(self, constants):
        super().__init__(constants)
        self.note, self._limit = "mine", 4


class Counter(pasha.functor.Functor):
    def split(self, workers):
        return [range(3)]

    def iterate(self, share):
        return ((at, at, 2 * at) for at in share)


def sources():
    with h5py.File("a.h5", "w") as file:
        file["x"], file["train"] = PIXELS, np.arange(12) // 3
    group = zarr.open_group("a.zarr", mode="w")
    group["a"], group["b"] = PIXELS[:2], PIXELS[:3]
    Path("a.csv").write_text("train,delay\n1,0.5\n2,1.5\n")
    with tm.ChunkWriter(HERE / "chunks", capacity=9) as writer:
        writer.append({"step": 1})
    framed = tm.trains(PIXELS, rows_per_train=3)
    tm.reduce({"w": tm.Write("written.h5")}, framed.frames([0, 2]), backend="serial")
    in_memory = h5py.File("core.h5", "w", driver="core", backing_store=False)
    in_memory["x"] = PIXELS
    cached = {}
    for name, source in {"rows": framed, "objects": tm.trains(["a", "b"])}.items():
        list(source.cache(name))
        [made] = Path(name).iterdir()
        cached[f"cached {name}"] = tm.chunks(made)
    return cached | {
        "array": tm.trains(PIXELS),
        "masked array": tm.trains(np.ma.masked_less(PIXELS, 3)),
        "xarray": tm.trains(xr.DataArray(PIXELS, coords={"dim_0": np.arange(12)})),
        "series": tm.trains(pd.Series([1.0, 2.0], index=[4, 5])),
        "sequence": tm.trains([{"a": 1}, {"a": 2}]),
        "pasha functor": tm.trains(Counter()),
        "hdf5": tm.hdf5(HERE / "a.h5", "x", train_ids="train"),
        "h5py": tm.trains(h5py.File(HERE / "a.h5")["x"]),
        "h5py in memory": tm.trains(in_memory["x"]),
        "zarr": tm.zarr(HERE / "a.zarr"),
        "table": tm.table(HERE / "a.csv"),
        "chunks": tm.chunks(HERE / "chunks"),
        "written": tm.hdf5(HERE / "written.h5"),
    }


def detectors():
    small = {"trains": 3, "frames": 2, "modules": 2, "module_shape": (4, 4)}
    runs = {}
    for name in ("agipd raw", "agipd corrected", "jungfrau raw"):
        tm.testing.write_run(name, *name.split(), **small)
        runs[name] = extra_data.RunDirectory(HERE / name)
    raw = tm.trains(AGIPD1M(runs["agipd raw"], raw=True))
    source = min(runs["agipd raw"].detector_sources)
    constants = kernels.Constants(
        np.ones((3, 2, 2, 4, 4)),
        thresholds=np.ones((2, 2, 2, 4, 4)),
        gain=[3, 2, 1],
        layout="agipd",
    )
    module = tm.trains(runs["agipd raw"][source])
    return {
        "key": tm.trains(runs["agipd raw"][source, "image.data"]),
        "module": module,
        "run": tm.trains(runs["agipd raw"].select(source, "image.cellId")),
        "raw detector": raw,
        "corrected detector": tm.trains(AGIPD1M(runs["agipd corrected"])),
        "jungfrau": tm.trains(JUNGFRAU(runs["jungfrau raw"], raw=True)),
        "detector roi": raw.roi(np.s_[..., :2]),
        "detector pulses": raw.pulses([0]),
        "detector Correct": raw.apply_frames(kernels.Correct(constants)),
    }


STEPS = {
    "slice": lambda s: s[1:],
    "by_id": lambda s: s.by_id([1, 2]),
    "roi": lambda s: s.roi(np.s_[:2], field="data"),
    "roi of points": lambda s: s.roi(np.s_[[0, 2], [1, 3]], field="data"),
    "frames": lambda s: s.frames([0, 2], field="data"),
    "pulses": lambda s: s.pulses([0, 2], field="data"),
    "per_pulse": lambda s: s.per_pulse("i0", like="data"),
    "apply": lambda s: s.select("data").apply(double),
    "apply_frames": lambda s: s.apply_frames(negative, field="data"),
    "apply_frames compiled": lambda s: s.apply_frames(compiled, field="data"),
    "apply_field": lambda s: s.apply_field(negative, field="data"),
    "step": lambda s: s.apply_frames(Shift()),
    "roi after a step": lambda s: s.apply_frames(Shift()).roi(np.s_[:2], field="data"),
    "select": lambda s: s.select("data", "i0"),
    "rename": lambda s: s.rename(i0="energy"),
    "with_ids": lambda s: s.with_ids(),
    "filter": lambda s: s.filter(even),
    "filter, then more": lambda s: s.filter(even).with_ids()[1:].apply_frames(Shift()),
    "join of a filter": lambda s: tm.trains({"a": s.filter(even), "b": s}, join="outer"),
    "join": lambda s: tm.trains({"a": s, "b": s[1:]}, join="left"),
    "batch": lambda s: s.batch(2),
    "windows": lambda s: s.windows(2, pad=True),
    "windows of a filter": lambda s: s.filter(even).windows(2),
    "row_windows": lambda s: s.row_windows(2, pad=True, field="data"),
    "clip": lambda s: s.clip(2, seed=1, field="data"),
    "repeat": lambda s: s.repeat(2),
    "sample": lambda s: s.sample(0.5),
    "concat": lambda s: tm.concat([s[:2], s[2:]]),
    "zip": lambda s: tm.zip({"a": s, "b": s}),
    "cache": lambda s: s.cache(version=2),
}


def integrator():
    return AzimuthalIntegrator(dist=1, pixel1=1e-3, pixel2=1e-3, wavelength=1e-10)


def pixel_steps():
    constants = kernels.Constants(np.ones((1, 1, 4, 4)), gain=2, mask=[[np.eye(4, dtype=int)]])
    return {
        "Correct": kernels.Correct(constants),
        "subclass of Correct": NotedCorrect(constants),
        "Mask": kernels.Mask(mask=np.eye(4, dtype=bool)),
        "CommonMode": kernels.CommonMode((2, 2)),
        "Photons": kernels.Photons(10),
        "LitPixels": kernels.LitPixels(0.7),
        "RoiSums": kernels.RoiSums({"left": np.s_[:, :1], "eye": np.eye(4, dtype=bool)}),
        "CentreOfMass": kernels.CentreOfMass(),
        "Azimuthal": kernels.Azimuthal(integrator(), 3),
    }


def reducers():
    return {
        "Sum": tm.Sum("a", by=tm.Bins("b", [0, 1]), weights="w", where="ok"),
        "Count": tm.Count(by=tm.Steps("motor")),
        "MeanStd": tm.MeanStd(by=["cellId", tm.Pattern(["on", "off"])], ddof=1),
        "Min": tm.Min(),
        "Max": tm.Max(),
        "TopK": tm.TopK(k=2),
        "Collect": tm.Collect("a"),
        "Median": tm.Median(),
        "Quantile": tm.Quantile(q=[0.1, 0.9]),
        "Histogram": tm.Histogram(bins=4, range=(0, 1)),
        "Ratio": tm.Ratio("a", "b"),
        "Covariance": tm.Covariance("a", "b"),
        "Write": tm.Write(HERE / "out.h5"),
        "subclass of Sum": ScaledSum(),
        "Slot": tm.Slot((2,)),
    }


class _AskedError(Exception):
    pass


def job_of(analysis, *arguments, **options):
    """The first job that a ready-made analysis hands to `tm.reduce`."""

    def stop(reducers, source, **options):
        raise _AskedError({"reducers": reducers, "source": tm.trains(source)})

    try:
        with mock.patch.object(tm, "reduce", stop):
            analysis(*arguments, **options)
    except _AskedError as asked:
        return asked.args[0]
    raise AssertionError(f"{analysis.__name__} did not call tm.reduce.")


def jobs():
    """Each job by name. The files go to the current folder."""
    found = sources() | detectors() | reducers()
    framed = tm.trains(PIXELS, rows_per_train=3)
    pulse_ids = tm.trains(np.arange(12) % 3, rows_per_train=3)
    fixed = tm.trains({"data": framed, "pulseId": pulse_ids, "i0": np.ones((4, 3))})
    # A source counts by its columns, but by its recipe once a user's function is in it.
    probed = fixed.apply_frames(negative, field="data")
    for name, step in STEPS.items():
        found[name] = step(fixed)
        found[f"{name}, as a recipe"] = step(probed)
    for name, step in pixel_steps().items():
        found[name] = framed.apply_frames(step)
        found[f"{name}, as a recipe"] = framed.apply_frames(negative).apply_frames(step)
    digitizer = kernels.Digitizer([2, 5], baseline=np.s_[:2], threshold=1)
    i0, delay = np.full((4, 3), 2.0), np.arange(4) // 2
    return found | {
        "Digitizer": tm.trains(np.ones((2, 8))).apply_frames(digitizer),
        "photon_list": kernels.photon_list(framed),
        "darks": job_of(kernels.darks, found["raw detector"]),
        "find_hits": job_of(kernels.find_hits, framed),
        "integrate": job_of(
            as_begun(Analysis.of(kernels.integrate, framed, pixel_steps()["Azimuthal"])).run
        ),
        "scan": job_of(kernels.scan, framed, i0, delay, veto=i0 < 0),
        "xpcs": job_of(kernels.xpcs, framed, np.ones((4, 4), int)),
        "Rings": kernels.Rings(integrator(), [0, 0.5, 1]),
    }


def portable(entries):
    """Entries without what depends on the moment, or on the releases of Python and libraries."""
    kept = {}
    for label, text in entries.items():
        if label.startswith("file /"):
            label, text = label.replace(os.getcwd(), str(HERE)), "a stamp"
            label = re.sub(r"[^/]+\.npz$", "a chunk", label)
        elif label.startswith("the code of ") or re.fullmatch(r"(Cached|Objects).*\.source", label):
            text = "a digest"
        kept[label] = re.sub(r"( of \w+) \d[\w.+]*$", r"\1", text)
    return kept


if __name__ == "__main__":
    from fingerprint_jobs import jobs as imported_jobs

    from trainmap.functors.store.fingerprint import fingerprint

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        table = {name: portable(fingerprint(job)) for name, job in imported_jobs().items()}
    lines = [f"{json.dumps(name)}: {json.dumps(entries)}" for name, entries in table.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
