"""Random compositions of steps, filters, joins and reducers equal NumPy, in blocks of any size."""

import dataclasses
import warnings

import extra_data
import numpy as np
import pytest
from extra_data.components import AGIPD1M
from tuned import Tuned

import trainmap as tm
from trainmap import kernels

TRAINS, CELLS, MODULES, SHAPE = 9, 16, 2, (16, 72)
BLOCK_BYTES = (12 << 10, 100 << 10, 4 << 20)


@dataclasses.dataclass(frozen=True)
class Twin:
    """A source, and in NumPy its frames as (train, frame, module, ...), their cells and trains."""

    source: tm.Functor
    frames: np.ndarray
    cells: np.ndarray
    ids: np.ndarray

    def step(self, step, frames):
        return dataclasses.replace(self, source=self.source.apply_frames(step), frames=frames)

    def trains(self, source, which):
        return Twin(source, self.frames[which], self.cells, self.ids[which])


@pytest.fixture(scope="module")
def corrected(tmp_path_factory):
    options = {"trains": TRAINS, "frames": CELLS, "modules": MODULES, "module_shape": SHAPE}
    truth = tm.testing.write_run(tmp_path_factory.mktemp("run"), "agipd", "raw", rate=1, **options)
    run = extra_data.RunDirectory(truth.folder, parallelize=False)
    raw = np.stack([run[name, "image.data"].ndarray() for name in truth.sources], axis=1)
    raw = raw.reshape(TRAINS, CELLS, MODULES, 2, *SHAPE)
    offset, gain, thresholds = (
        x.astype("f4") for x in (truth.offset, truth.gain, truth.thresholds)
    )
    stage = (raw[:, :, :, 1] > thresholds[0]).astype(int) + (raw[:, :, :, 1] > thresholds[1])
    frames = (raw[:, :, :, 0] - np.choose(stage, offset)) / np.choose(stage, gain)
    constants = kernels.Constants(offset, gain=gain, thresholds=thresholds, cells=range(CELLS))
    source = tm.trains(AGIPD1M(run, raw=True)["image.data"])
    source = source.apply_frames(kernels.Correct(constants))
    return Twin(source, frames, np.arange(CELLS), source.train_ids)


class Halved(tm.Step):
    acts_on = "pixel"

    def __call__(self, data):
        return data / 2


def plus_one_in_place(rows):
    rows += 1
    return rows


def masked(twin, rng):
    bad = rng.random(twin.frames.shape[2:]) < 0.1
    return twin.step(kernels.Mask(mask=bad), np.where(bad, np.nan, twin.frames))


def common_mode(twin, rng):
    median = np.nanmedian(twin.frames.astype("f8"), axis=-1, keepdims=True).astype("f4")
    return twin.step(kernels.CommonMode((1, SHAPE[1]), limit=None), twin.frames - median)


def region(twin, rng):
    source = twin.source.roi(np.s_[1:])
    return dataclasses.replace(twin, source=source, frames=twin.frames[..., 1:, :])


def some_frames(twin, rng):
    if len(twin.cells) < CELLS:
        return twin
    return Twin(twin.source.frames(np.s_[1:-2]), twin.frames[:, 1:-2], twin.cells[1:-2], twin.ids)


def filtered(twin, rng):
    dropped = int(rng.choice(twin.ids))
    source = twin.source.filter(lambda index, train_id, data: train_id != dropped)
    return twin.trains(source, twin.ids != dropped)


def halves(twin, rng):
    cut = int(rng.integers(1, len(twin.source)))
    return twin.trains(tm.concat([twin.source[:cut], twin.source[cut:]]), slice(None))


CHANGES = [
    lambda twin, rng: twin.step(Halved(), twin.frames / 2),
    lambda twin, rng: twin.step(plus_one_in_place, twin.frames + 1),
    lambda twin, rng: twin.step(kernels.Photons(), np.maximum(np.floor(twin.frames + 0.5), 0)),
    masked,
    common_mode,
    region,
    some_frames,
    filtered,
    halves,
]


def reductions(frames, cells, weight):
    """Reducers, each with the name of an output and its value. The frames are laid end to end."""
    wide, lit = frames.astype("f8"), (frames > 0.7).sum(axis=(1, 2, 3))
    by_cell = [wide[cells == cell] for cell in np.unique(cells)]
    weighted = np.nansum(wide * weight[:, None, None, None], 0)
    counts = [np.histogram(each[each == each], np.arange(-2.0, 7))[0] for each in by_cell]
    return {
        "lit": (tm.Collect("lit"), "value", lit),
        "sum": (tm.Sum(), "sum", np.nansum(wide, 0)),
        "weighted": (tm.Sum(weights="weight"), "sum", weighted),
        "lit only": (tm.Count(where="lit"), "count", (frames == frames)[lit > 0].sum(0)),
        "max": (tm.Max(), "max", np.nanmax(frames, 0)),
        "std": (tm.MeanStd(by="cellId"), "std", [np.nanstd(each, 0) for each in by_cell]),
        "counts": (tm.Histogram(bins=8, range=(-2, 6), by="cellId"), "count", counts),
    }


@pytest.mark.parametrize("seed", range(24))
def test_a_random_composition(corrected, seed):
    rng, twin = np.random.default_rng(seed), corrected
    for change in rng.choice(CHANGES, rng.integers(5)):
        twin = change(twin, rng)
    source = twin.source.apply_frames(kernels.LitPixels(0.7))
    weights = tm.trains(corrected.ids % 5 + 1.0, train_ids=corrected.ids)
    joined = tm.trains({"det": source, "weight": weights})
    names = {name: name.removeprefix("det.") for name in joined.fields if name.startswith("det.")}
    joined = joined.rename(names | {joined.resolve("det.data"): "data"})

    frames = twin.frames.reshape(-1, *twin.frames.shape[2:])
    with warnings.catch_warnings(action="ignore"):  # Some pixels are all NaN.
        weight = (twin.ids % 5 + 1.0).repeat(len(twin.cells))
        known = reductions(frames, np.tile(twin.cells, len(twin.ids)), weight)
    job = {name: known[name][0] for name in rng.choice(list(known), 3, replace=False).tolist()}
    for block_bytes in BLOCK_BYTES:
        tuned = Tuned(block_bytes=block_bytes, large_state=int(rng.choice([1, 8 << 20])))
        result = tuned.reduce(job, joined, backend="serial")
        for name in job:
            _, output, expected = known[name]
            np.testing.assert_allclose(result[name][output], expected, 1e-9, 1e-9, err_msg=name)
    parallel = tuned.reduce(job, joined, workers=3)
    assert all(parallel[name].identical(result[name]) for name in job)
    np.testing.assert_array_equal([train["data"] for _, _, train in joined], twin.frames)
