"""Every built-in step works with every method of a functor, in both orders."""

import importlib.util

import numpy as np
import pytest
from pyFAI.integrator.azimuthal import AzimuthalIntegrator

import trainmap as tm
from trainmap import kernels

FRAMES = np.random.default_rng(0).normal(2, 2, (12, 4, 4)).astype(np.float32)
AI = AzimuthalIntegrator(dist=1, pixel1=1e-3, pixel2=1e-3, wavelength=1e-10)

STEPS = {
    "Azimuthal": lambda: kernels.Azimuthal(AI, 3),
    "CentreOfMass": lambda: kernels.CentreOfMass(0.5),
    "CommonMode": lambda: kernels.CommonMode((2, 2)),
    "Correct": lambda: kernels.Correct(kernels.Constants(np.ones((1, 1, 4, 4)), gain=2)),
    "LitPixels": lambda: kernels.LitPixels(1),
    "Mask": lambda: kernels.Mask(mask=np.eye(4)),
    "Photons": lambda: kernels.Photons(),
    "RoiSums": lambda: kernels.RoiSums({"top": np.s_[:2]}),
    "Digitizer": lambda: kernels.Digitizer([8, 12], 4, baseline=np.s_[:8]),
}

# Each gives the same rows before and after a step.
METHODS = {
    "__getitem__": lambda source: source[[3, 1]],
    "apply": lambda source: source.apply(lambda index, train_id, data: {"more": index}),
    "apply_field": lambda source: source.apply_field(abs, field="delay"),
    "apply_frames": lambda source: source.apply_frames(np.negative, field="delay"),
    "by_id": lambda source: source.by_id([1, 2]),
    "cache": lambda source: source.cache(),
    "cache on disk": lambda source: source.cache("kept").cache("kept"),
    "cycle": lambda source: source.cycle(6),
    "filter": lambda source: source.filter(lambda index, train_id, data: train_id != 2),
    "frames": lambda source: source.frames([0, 2]),
    "per_pulse": lambda source: source.per_pulse("i0", like="data"),
    "pulses": lambda source: source.pulses([4]),
    "rename": lambda source: source.rename(delay="motor"),
    "repeat": lambda source: source.repeat(2),
    "repeat_each": lambda source: source.repeat_each(2),
    "roi": lambda source: source.roi(np.s_[:2], field="i0"),
    "sample": lambda source: source.sample(0.5),
    "select": lambda source: source.select(*(name for name in source.fields if name != "i0")),
    "shuffle": lambda source: source.shuffle(1),
    "where": lambda source: source.where("delay", lambda delay: delay > 1),
    "with_ids": lambda source: source.with_ids(),
    "with_places": lambda source: source.with_places(),
}


def first_frames(source):
    """An event for the first frame of each train, with a number from the step's result."""
    [field, *_] = [name for name in source.fields if name not in ("pulseId", "delay", "i0")]

    def first(rows):
        frame = np.flatnonzero(rows["pulseId"] == 0)
        values = rows[field].reshape(len(rows[field]), -1)
        return {"frame": frame, "value": values[frame, -1]}

    return source.events(first, field=[field, "pulseId"])


# These change what a row is, or give no functor, so they only follow a step. Each gives a count.
AFTER_A_STEP = {
    "batch": (lambda source: len(list(source.batch(2))), 2),
    "clip": (lambda source: len(list(source.clip(2))), 4),
    "events": (lambda source: len(list(first_frames(source))), 4),
    "per_frame": (lambda source: collected(first_frames(source).per_frame())["count"].sum(), 4),
    "peek": (lambda source: source.peek(2).count("train "), 2),
    "prefetch": (lambda source: len(list(source.prefetch(1))), 4),
    "recorded_frames": (lambda source: source.recorded_frames().counts.sum(), 12),
    "row_windows": (lambda source: len(list(source.row_windows(2))), 4),
    "speed": (lambda source: source.speed(3, warmup=0).items, 3),
    "stream": (lambda source: len(list(source.stream())), 4),
    "torch": (lambda source: len(source.torch()), 4),
    "xarray": (lambda source: source.xarray().sizes["trainId"], 4),
    "windows": (lambda source: len(list(source.windows(2))), 3),
}


def source_for(step):
    rows = FRAMES.reshape(12, 16) if step == "Digitizer" else FRAMES
    framed = {"data": rows, "pulseId": np.tile([0, 4, 8], 4)}
    fields = {name: tm.trains(values, rows_per_train=3) for name, values in framed.items()}
    return tm.trains(fields | {"delay": np.arange(4.0), "i0": np.arange(2.0, 14).reshape(4, 3)})


def collected(source):
    reducers = {name: tm.Collect(name) for name in source.fields}
    result = tm.reduce(reducers, source, backend="serial")
    return {name: result[name]["value"].values for name in reducers}


def test_the_tables_are_complete():
    members = (getattr(kernels, name) for name in kernels.__all__)
    steps = {kind.__name__ for kind in members if isinstance(kind, type) and tm.Step in kind.mro()}
    assert steps == STEPS.keys()
    own = {*vars(tm.Functor), *vars(tm.Functor.__base__)}
    methods = {name for name in own if not name.startswith("_")}
    assert methods <= METHODS.keys() | AFTER_A_STEP.keys()


@pytest.mark.parametrize("step", STEPS)
def test_a_step_and_a_method_give_the_same_in_either_order(step, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = source_for(step)
    for name, method in METHODS.items():
        first = collected(method(source.apply_frames(STEPS[step]())))
        last = collected(method(source).apply_frames(STEPS[step]()))
        assert first.keys() == last.keys(), name
        for field in first:
            np.testing.assert_array_equal(first[field], last[field], f"{name}: {field}")


@pytest.mark.parametrize("step", STEPS)
def test_the_other_methods_follow_a_step(step):
    source = source_for(step).apply_frames(STEPS[step]())
    for name, (count, expected) in AFTER_A_STEP.items():
        if name != "torch" or importlib.util.find_spec("torch"):
            assert count(source) == expected, name


@pytest.mark.parametrize("on_disk", [False, True])
def test_bits_that_a_mask_let_pass_stay_so_after_a_cache(tmp_path, on_disk):
    flags = np.full(FRAMES.shape, 2, np.uint32)
    masked = tm.trains({"data": FRAMES, "mask": flags}).apply_frames(kernels.Mask(mask_bits=1))
    cached = masked.cache(tmp_path if on_disk else None)
    lit = collected(cached.apply_frames(kernels.LitPixels(1)))["lit"]
    np.testing.assert_array_equal(lit, (FRAMES > 1).sum(axis=(1, 2)))
