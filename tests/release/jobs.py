"""The jobs whose stored work is in the samples. They use public names alone.

The releases ran this very file, and the samples hold fingerprints of its functions, classes and
values. So add jobs, but never change one to make a test pass: users cannot either.

The functions here avoid NumPy's names, which would tie a fingerprint to NumPy's version. The one
job that does use them is skipped under another version.
"""

import dataclasses
import functools
from collections.abc import Callable

import h5py
import numpy as np

import trainmap as tm
from trainmap import kernels

# Fingerprints hold absolute paths. This one means the current folder, wherever that is.
HERE = "/proc/self/cwd"
INPUTS = f"{HERE}/inputs"
IDS = np.arange(1000, 1008)
MODULE = "SPB_DET_AGIPD1M-1/DET/0CH0:xtdf"
XGM = "SA1_XTD2_XGM/XGM/DOOCS:output", "data.intensityTD"
MOTOR = "SPB_LAS_PPL/MOTOR/DELAY", "actualPosition"

# The trains that `noted` was called for. What a function only appends to is not fingerprinted.
NOTED = []


@dataclasses.dataclass(frozen=True)
class Job:
    """A source, and either its reducers or an analysis. By default all fields are collected."""

    source: Callable
    reducers: Callable | None = None
    analysis: Callable | None = None
    options: dict = dataclasses.field(default_factory=dict)
    cached: bool = True  # Whether there are caches of its source too.
    uses_blas: bool = False  # Then its last bits depend on the CPU.
    planned: str = ""  # Words in the release's plan, which show the way that the work was shared.

    def run(self, **options):
        options = {"backend": "serial", **self.options, **options}
        source = self.source()
        if self.analysis is not None:
            return self.analysis(source, **options)
        if self.reducers is None:
            return collect(source, **options)
        return tm.reduce(self.reducers(), source, **options)


def collect(source, **options):
    reducers = {str(name): tm.Collect(name) for name in source.fields}
    return tm.reduce(reducers, source, **{"backend": "serial", **options})


# A user's functions, steps and reducers.


def noted(index, train_id, data):
    NOTED.append(int(train_id))
    return data


def doubled(values):
    return values * 2


def is_bright(energy):
    return {"bright": energy > 1.2}


def all_but_one(index, train_id, data):
    return train_id != 1001


def above(limit):
    def peaks(index, train_id, data, *, most=5):
        if train_id == 1002:
            return None
        return {"peaks": tm.Rows(doubled(data[data > limit][:most])), "kind": "ab"[index % 2]}

    return peaks


def jittered(index, train_id, data):
    return tm.Rows(data + tm.rng().random())


def scaled(rows, factor):
    return rows * factor


def fails_once(index, train_id, data):
    if train_id == 1001:
        raise OSError("unreadable")
    return tm.Rows(data)


def with_numpy(rows):
    return np.sqrt(np.abs(rows))


@tm.jit
def subtract(rows, cells, offsets, out):
    for row in range(len(rows)):
        for y in range(rows.shape[1]):
            for x in range(rows.shape[2]):
                out[row, y, x] = rows[row, y, x] - offsets[cells[row]]


class Subtract(tm.Step):
    needs = ("cellId",)
    sweep = "cellId"

    def __init__(self, offsets):
        self.offsets = offsets

    def __call__(self, data, cellId):
        return data - self.offsets[cellId].reshape(-1, 1, 1)

    def describe(self, name, field):
        return field


class CompiledSubtract(Subtract):
    def __call__(self, data, cellId):
        out = tm.scratch(data.shape, "float32")
        subtract(data, cellId, self.offsets, out)
        return out


class Brighter(kernels.LitPixels):
    def __init__(self, threshold):
        super().__init__(2 * threshold)


class Above(tm.Reducer):
    pixelwise = True

    def __init__(self, threshold, by=None):
        super().__init__("data", by)
        self.threshold = threshold

    def state(self, field):
        return {"above": tm.Slot(field.shape, "int64")}

    def update(self, state, batch):
        for group, row in zip(batch.group, batch.values, strict=True):
            state["above"][group] += row > self.threshold

    def merge(self, state, other):
        state["above"] += other["above"]


class Last(tm.Reducer):
    def state(self, field):
        return {"row": tm.Slot(field.shape, kept=True)}

    def update(self, state, batch):
        return {"row": batch.values}

    def merge(self, state, other):
        pass

    def finish(self, state, groups):
        return {"last": state["row"][-1:].sum(0, keepdims=True)[:groups]}


class Total(tm.Sum):
    pass


# Sources.


def stored(dataset="frames", rows=4):
    return tm.hdf5(f"{INPUTS}/plain.h5", dataset, train_ids=IDS, rows_per_train=rows)


def labelled(group="", rows=4):
    names = {"data": "frames", "cellId": "cellId", "counts": "counts"}
    fields = {name: stored(group + dataset, rows) for name, dataset in names.items()}
    return tm.trains(fields | {name: stored(name, None) for name in ("energy", "delay")})


def long_trains():
    """Enough rows that large states are still cut into several shares."""
    return labelled("long/", 128)


def large(dataset="frames", rows=8):
    return tm.hdf5(f"{INPUTS}/large.h5", dataset, rows_per_train=rows)


def large_by_cell():
    return tm.trains({"data": large(), "cellId": large("cellId")})


def many_cells():
    return tm.trains({"data": stored("short", 16), "cellId": stored("manyCells", 16)})


def run(name):
    import extra_data

    return extra_data.RunDirectory(f"{INPUTS}/{name}", parallelize=False)


def agipd(name="corrected", **options):
    from extra_data.components import AGIPD1M

    return AGIPD1M(run(name), **options)


def jungfrau(name="jungfrau"):
    from extra_data.components import JUNGFRAU

    return tm.trains(JUNGFRAU(run(name), raw=True))


def detector():
    return tm.trains(agipd())


def raw():
    return tm.trains(agipd("raw", raw=True))


def with_xgm(join="inner"):
    sources = {"det": agipd()["image.data"], "i0": run("corrected")[XGM]}
    return tm.trains(sources | {"delay": run("corrected")[MOTOR]}, join=join)


def numbers(*shape):
    """Values that every NumPy computes alike, unlike its random numbers."""
    return (np.arange(np.prod(shape)).reshape(shape) * 37 % 101) / 7


def xarray_source(dataset=False):
    import xarray

    array = xarray.DataArray(numbers(8, 3), {"trainId": IDS}, ("trainId", "x"))
    return tm.trains(xarray.Dataset({"a": array, "b": array + 1}) if dataset else array)


def pandas_source(frame=False):
    import pandas

    if frame:
        return tm.table(pandas.DataFrame({"train": IDS, "x": numbers(8)}))
    return tm.trains(pandas.Series(numbers(8), IDS))


def open_dataset():
    return tm.trains(h5py.File(f"{INPUTS}/part0.h5")["frames"])


def pasha_source():
    import pasha.functor

    return tm.trains(pasha.functor.NdarrayFunctor(numbers(8, 3)))


def constants():
    return kernels.Constants.load(f"{INPUTS}/constants.h5")


def corrected():
    return raw().apply_frames(kernels.Correct(constants()))


def plain_constants(layout, *shape):
    stages = 3 if "jungfrau" in str(layout) or isinstance(layout, kernels.Layout) else 1
    return kernels.Constants(numbers(stages, 1, *shape), gain=[8, 4, 2][:stages], layout=layout)


def integrator():
    from pyFAI.integrator.azimuthal import AzimuthalIntegrator

    return AzimuthalIntegrator(dist=1, pixel1=1e-3, pixel2=1e-3, wavelength=1e-10)


def through(*steps, source=stored):
    """A job that collects what these steps make of the frames. Each is a function for a step."""

    def build():
        return functools.reduce(lambda frames, step: frames.apply_frames(step()), steps, source())

    return Job(build)


def witnessed(source):
    """A job for a source whose values are in its fingerprint, or in compressed files."""
    return Job(lambda: source().apply(noted))


def every_reducer():
    return {
        "sum": tm.Sum(),
        "whole sum": tm.Sum("counts"),
        "count": tm.Count(),
        "mean": tm.MeanStd(ddof=1),
        "min": tm.Min(),
        "max": tm.Max("counts"),
        "median": tm.Median(),
        "quantile": tm.Quantile("data", [0.1, 0.9]),
        "histogram": tm.Histogram("data", 6, range=(-2, 4)),
        "pixel histogram": tm.Histogram("data", [-2, 0, 1, 4], per_pixel=True),
        "ratio": tm.Ratio("data", "energy"),
        "top": tm.TopK("data", 3),
        "top by key": tm.TopK("data", 3, key="energy"),
        "rows": tm.Collect(),
    }


def every_grouping():
    return {
        "field": tm.MeanStd(by="cellId"),
        "bins": tm.Sum(by=tm.Bins("energy", [1, 1.5, 2])),
        "steps": tm.Ratio("data", "energy", by=tm.Steps("delay", 0.01)),
        "pattern": tm.Max(by=tm.Pattern(["on", "off", None])),
        "several": tm.Median(by=[tm.Steps("delay", 0.01), tm.Pattern(["on", "off"], "pump")]),
        "weights": tm.MeanStd(weights="energy"),
    }


def write(*fields, **options):
    return lambda: {"out": tm.Write(f"{HERE}/out.h5", *fields, **options), "sum": tm.Sum()}


def reduction(source, reducers, **options):
    return Job(source, reducers, cached=False, **options)


def analysis(source, function, *arguments, uses_blas=False, **keywords):
    """`arguments` are functions, so that nothing is opened until the job runs."""

    def call(source, **options):
        return function(source, *(argument() for argument in arguments), **keywords, **options)

    return Job(source, analysis=call, cached=False, uses_blas=uses_blas)


def darks(runs, **options):
    return kernels.darks(runs, gain=[60, 2, 0.5], **options).to_result()


def one_dark(run, **options):
    return kernels.darks(run, **options).to_result()


REDUCERS = {
    "every-reducer": reduction(long_trains, every_reducer, planned="shares by train"),
    "every-grouping": reduction(long_trains, every_grouping),
    "covariance": reduction(
        long_trains,
        lambda: {"self": tm.Covariance(), "other": tm.Covariance("data", "energy", ddof=1)},
        uses_blas=True,
    ),
    "where": reduction(
        lambda: labelled().apply_frames(is_bright, field="energy"),
        lambda: {"sum": tm.Sum(where="bright"), "computed label": tm.MeanStd(by="bright")},
    ),
    "users-reducers": reduction(
        long_trains, lambda: {"above": Above(1, "cellId"), "last": Last(), "subclass": Total()}
    ),
    "owned-by-group": reduction(
        large_by_cell,
        lambda: {"mean": tm.MeanStd(by="cellId"), "merged beside it": tm.Max()},
        planned="shares by cellId",
    ),
    "owned-median": reduction(
        large_by_cell, lambda: {"median": tm.Median(by="cellId")}, planned="shares by cellId"
    ),
    "owned-by-region": reduction(
        large, lambda: {"median": tm.Median()}, planned="shares by region ×"
    ),
    "merged-regions": reduction(
        lambda: large("wide", 2), lambda: {"sum": tm.Sum()}, planned="by train ×"
    ),
    "two-passes": reduction(
        large_by_cell,
        lambda: {"mean": tm.MeanStd(by="cellId"), "median": tm.Median()},
        planned="2 passes",
    ),
    "cell-by-cell": reduction(
        lambda: many_cells().apply_frames(Subtract(numbers(16))),
        lambda: {"sum": tm.Sum(), "rows": tm.Collect()},
        planned="shares by cell",
    ),
    "skipped-train": reduction(
        lambda: stored().apply(fails_once), None, options={"on_error": "skip"}
    ),
    "seed-and-version": reduction(
        lambda: stored().apply(jittered), None, options={"seed": 3, "version": "b"}
    ),
    "through-a-cache": reduction(lambda: stored().roi(np.s_[:2]).cache(), None),
}

WRITES = {
    "write-small": reduction(detector, write(["data", "cellId"])),
    "write-where": reduction(
        lambda: labelled().apply_frames(is_bright, field="energy"),
        write({"image": "data", "i0": "energy"}, where="bright", compression=None),
    ),
    "write-parts": reduction(lambda: large()[:8], write()),
}

SOURCES = {
    "array": witnessed(lambda: tm.trains(numbers(16, 3), train_ids=IDS, rows_per_train=2)),
    "masked-array": witnessed(lambda: tm.trains(np.ma.masked_greater(numbers(8, 3), 12))),
    "list": witnessed(lambda: tm.trains([{"x": 0.5 * at, "n": at} for at in range(8)])),
    "xarray": witnessed(xarray_source),
    "xarray-dataset": witnessed(lambda: xarray_source(dataset=True)),
    "pasha": witnessed(pasha_source),
    "series": witnessed(pandas_source),
    "data-frame": witnessed(lambda: pandas_source(frame=True)),
    "table": witnessed(lambda: tm.table(f"{INPUTS}/table.csv")),
    "chunks": witnessed(lambda: tm.chunks(f"{INPUTS}/chunks")),
    "hdf5-compressed": witnessed(lambda: stored("deflated")),
    "output": witnessed(lambda: tm.hdf5(f"{INPUTS}/written.h5")),
    "memory-map": Job(lambda: tm.trains(np.load(f"{INPUTS}/frames.npy", mmap_mode="r"))),
    "hdf5": Job(stored),
    "hdf5-files": Job(lambda: tm.hdf5(f"{INPUTS}/part*.h5", "frames", train_ids="trainId")),
    "hdf5-virtual": Job(lambda: tm.hdf5(f"{INPUTS}/virtual.h5", "frames")),
    "h5py-dataset": Job(open_dataset),
    "zarr": Job(lambda: tm.zarr(f"{INPUTS}/frames.zarr", rows_per_train=4)),
    "zarr-group": Job(lambda: tm.zarr(f"{INPUTS}/clips.zarr")),
    "run-folder": Job(lambda: tm.trains(f"{INPUTS}/corrected").select((MODULE, "image.data"))),
    "run": Job(lambda: tm.trains(run("corrected").select([(MODULE, "image.data"), MOTOR]))),
    "run-source": Job(lambda: tm.trains(run("corrected")[MODULE])),
    "run-key": Job(lambda: tm.trains(run("corrected")[MODULE, "image.data"])),
    "agipd": Job(detector),
    "agipd-raw": Job(lambda: tm.trains(agipd("raw", raw=True), modules=[1]).roi(0)),
    "agipd-masked": Job(lambda: tm.trains(agipd().masked_data().select_pulses(np.s_[:2]))),
    "jungfrau": Job(jungfrau),
    "join": Job(lambda: with_xgm().roi(np.s_[:4], field="i0")),
    "outer-join": Job(lambda: with_xgm("outer").select("det.data", "delay")),
    "concat": Job(lambda: tm.concat([stored()[4:], stored()[:4]])),
    "zip": Job(lambda: tm.zip({"a": stored()[:4], "b": stored()[4:]})),
    "choose": Job(lambda: tm.choose([stored()[:4], stored()[4:]], [1, 2], size=8, seed=1)),
    "mix": Job(lambda: tm.mix([stored()[:4], stored()[4:]], seed=1)),
}

METHODS = {
    "positions": Job(lambda: stored()[1:][[0, 2, 3, 5, 6]]),
    "by-id": Job(lambda: stored().by_id(np.s_[1001:1008]).by_id([1007, 1001, 1004, 1003])),
    "roi": Job(lambda: stored().roi(np.s_[1:3]).roi(np.s_[:, [0, 3]])),
    "frames": Job(lambda: labelled().frames([True, False]).frames(np.s_[1:])),
    "pulses": Job(lambda: detector().pulses([0, 8])),
    "per-pulse": Job(lambda: with_xgm().per_pulse("i0", like="det", slots=np.s_[::2])),
    "fields": Job(lambda: labelled().select("data", "energy").rename(energy="i0").with_ids()),
    "apply": Job(lambda: stored().apply(above(1.5))),
    "apply-field": Job(lambda: labelled().apply_field(doubled, field="energy")),
    "apply-frames": Job(lambda: stored().apply_frames(functools.partial(scaled, factor=3))),
    "lambda": Job(lambda: stored().apply_frames(lambda rows: {"peak": rows.max(axis=(1, 2))})),
    "numpy-function": Job(lambda: stored().apply_frames(with_numpy)),
    "filter": Job(lambda: stored().filter(all_but_one)),
    "where-field": Job(lambda: labelled().where("delay", lambda delay: delay < 1.5)),
    "batch": Job(lambda: stored().batch(2)),
    "windows": Job(lambda: stored().windows(2, pad=True)),
    "row-windows": Job(lambda: stored().row_windows(3, 2, pad="end", fill=0)),
    "clip": Job(lambda: stored().clip(2, seed=1)),
    "repeat": Job(lambda: stored()[:2].repeat(2).repeat_each(2)),
    "cycle": Job(lambda: stored()[:3].cycle(8)),
    "shuffle": Job(lambda: stored().shuffle(1)),
    "sample": Job(lambda: stored().sample(0.7, seed=1)),
    "users-step": through(lambda: Subtract(numbers(4)), source=labelled),
    "users-compiled-step": through(lambda: CompiledSubtract(numbers(4)), source=labelled),
    "users-subclass": through(lambda: Brighter(0.5)),
}

BITS = kernels.Layout("bits", value_bits=12, gain_bits=(12, 2), codes=(0, 1, 2))

KERNELS = {
    "correct": Job(corrected),
    "correct-one-stage": through(lambda: kernels.Correct(constants(), stage=0), source=raw),
    "correct-jungfrau": through(
        lambda: kernels.Correct(plain_constants("jungfrau", 1, 4, 4)), source=jungfrau
    ),
    "correct-bits": through(
        lambda: kernels.Correct(plain_constants(BITS, 4, 4)), source=lambda: stored("counts")
    ),
    "mask": through(lambda: kernels.Mask(~kernels.BadPixel.NON_STANDARD_SIZE), source=detector),
    "common-mode": through(lambda: kernels.CommonMode((2, 4), limit=2)),
    "photons": through(lambda: kernels.Photons(0.5, mask=np.eye(4))),
    "lit-pixels": through(lambda: kernels.LitPixels(0.5, scaled=True), source=detector),
    "roi-sums": through(lambda: kernels.RoiSums({"top": np.s_[:2], "rest": np.eye(4) == 0})),
    "centre-of-mass": through(lambda: kernels.CentreOfMass(0.5)),
    "azimuthal": through(lambda: kernels.Azimuthal(integrator(), 3)),
    "digitizer": through(
        lambda: kernels.Digitizer([8, 12], 4, baseline=np.s_[:8], interleave=2, threshold=1),
        source=lambda: stored("traces", None),
    ),
    "photon-list": Job(lambda: kernels.photon_list(stored())),
    "chain": reduction(
        lambda: corrected().apply_frames(kernels.Photons()).apply_frames(kernels.LitPixels(0.5)),
        lambda: {"image": tm.Sum(), "lit": tm.Collect("lit")},
    ),
    "darks": analysis(lambda: [agipd(f"dark{stage}", raw=True) for stage in range(3)], darks),
    "darks-jungfrau": analysis(lambda: jungfrau("jungfrau-dark"), one_dark),
    "find-hits": analysis(corrected, kernels.find_hits, window=8),
    "integrate": analysis(
        stored, kernels.integrate, lambda: kernels.Azimuthal(integrator(), 3), per_frame=True
    ),
    "scan": analysis(
        detector, kernels.scan, lambda: run("corrected")[XGM], lambda: run("corrected")[MOTOR]
    ),
    "scan-in-bins": analysis(
        stored,
        kernels.scan,
        lambda: stored("energy", None),
        lambda: stored("delay", None),
        pattern=["on", "off", "dark", None],
        bins=[-0.5, 0.5, 2.5],
        roi=np.s_[:2],
    ),
    "xpcs": analysis(stored, kernels.xpcs, lambda: np.eye(4, dtype=int) + 1, uses_blas=True),
    "xpcs-rings": analysis(
        stored, kernels.xpcs, lambda: kernels.Rings(integrator(), [0, 0.2, 0.4]), uses_blas=True
    ),
}

JOBS = REDUCERS | WRITES | SOURCES | METHODS | KERNELS
