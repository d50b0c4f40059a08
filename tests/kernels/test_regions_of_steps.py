"""A step gives the same bits for a region as for that part of whole frames, and does so cheaply."""

import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from pyFAI.integrator.azimuthal import AzimuthalIntegrator

import trainmap as tm
from trainmap import kernels
from trainmap.functors.fingerprint.entries import fingerprint

FRAME = (3, 6, 10)
MODULES = (2, 5, 7)
CELLS = np.array([9, 2, 4, 7])
ALL = slice(None)


def nothing(key):
    return None


def corrected_frames():
    rng = np.random.default_rng(0)
    data = rng.normal(0.3, 2, (7, *FRAME)).astype("f4")
    data[rng.random(data.shape) < 0.1] = np.nan
    mask = (rng.random(data.shape) < 0.1).astype("u4")
    return tm.Field(FRAME, data.dtype, modules=MODULES), data, mask


def fixed_mask():
    return np.random.default_rng(1).random(FRAME) < 0.1


def integrator():
    return AzimuthalIntegrator(0.05, 0.004, 0.002, pixel1=1e-3, pixel2=1e-3, wavelength=1e-10)


POSITIONS = np.random.default_rng(2).normal(size=(*FRAME, 2))
SUMMING = {
    "lit": lambda: kernels.LitPixels(0.7, mask=fixed_mask()),
    "scaled": lambda: kernels.LitPixels(0.7, scaled=True),
    "rois": lambda: kernels.RoiSums([np.s_[:], np.s_[..., 1:3], fixed_mask()]),
    "centre": lambda: kernels.CentreOfMass(0, positions=POSITIONS, mask=fixed_mask()),
    "profile": lambda: kernels.Azimuthal(integrator(), 9, mask=fixed_mask()),
    "split profile": lambda: kernels.Azimuthal(integrator(), 9, split="bbox"),
}


@pytest.mark.parametrize("name", SUMMING)
def test_sums_over_modules_give_the_outputs_of_whole_frames(name):
    field, data, mask = corrected_frames()
    step = pickle.loads(pickle.dumps(SUMMING[name]().bind(field, nothing)))
    assert (step.acts_on, step.adds_up) == ("module", True)
    parts = []
    for place in range(3):
        module = slice(place, place + 1)
        own = step.for_region((module, ALL, ALL), nothing)
        parts.append(own(data[:, module].copy(), mask=mask[:, module].copy()))
    found = step.after_adding({key: sum(part[key] for part in parts) for key in parts[0]})
    expected = step(data, mask=mask)
    assert list(found) == list(expected) == list(step.after_adding(expected))
    for key, values in expected.items():
        np.testing.assert_array_equal(found[key], values, strict=True)

    # A field without module numbers is summed in one go.
    uncut = SUMMING[name]().bind(tm.Field(FRAME, data.dtype), nothing)(data, mask=mask)
    for key, values in uncut.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("step", "region"),
    [
        (kernels.Mask(mask=fixed_mask()), np.s_[1:, 1:5, ::3]),
        (kernels.Photons(0.5, mask=fixed_mask()[0]), np.s_[:1, 2:, :]),
        (kernels.CommonMode((3, 5), mask=fixed_mask()), np.s_[1:2, :, :]),
    ],
    ids=repr,
)
def test_a_region_of_replaced_frames(step, region):
    field, data, mask = corrected_frames()
    step, rows = step.bind(field, nothing), (ALL, *region)
    found = step.for_region(region, nothing)(data[rows], mask=mask[rows])
    np.testing.assert_array_equal(found, step(data, mask=mask)[rows])


def agipd(form):
    """Constants for four modules with arrays in some form, raw frames of three, and their truth."""
    rng, shape = np.random.default_rng(0), (3, 4, 4, *FRAME[1:])
    offset, gain = rng.uniform(1, 500, (2, *shape)).astype("f4")
    thresholds = np.sort(rng.uniform(5000, 9000, shape), axis=0)[:2].astype("f4")
    thresholds[:, :, :, 0, 0] = thresholds[::-1, :, :, 0, 0]
    bits = rng.choice(np.array([0] * 9 + [1], "u4"), shape)
    if form == "transposed":
        offset, bits = np.asfortranarray(offset), np.asfortranarray(bits)
    elif form == "views":
        offset = np.repeat(offset, 2, axis=1)[:, ::2]
        thresholds = thresholds[:, ::-1].copy()[:, ::-1]
    elif form == "broadcast":
        offset, gain, bits = np.broadcast_to(offset[:, :1], shape), gain[..., :1, :1], bits[:1, :1]
    constants = kernels.Constants(
        offset, gain=gain, mask=bits, thresholds=thresholds, cells=CELLS, modules=[7, 1, 2, 5]
    )

    places = np.array([0, 0, 0, 0, 0, 3, 3, 2, 0])  # Whole and short groups of one cell.
    raw = rng.integers(0, 9999, (len(places), 3, 2, *FRAME[1:]), np.uint16)

    def of_frames(array):
        return np.broadcast_to(array, (len(array), *shape[1:]))[:, places][:, :, [2, 3, 0]]

    lower, upper = of_frames(thresholds)
    stage = (raw[:, :, 1] > lower) * 1 + (raw[:, :, 1] > upper)
    offset, gain, bits = (
        np.choose(stage, of_frames(np.broadcast_to(each, shape))) for each in (offset, gain, bits)
    )
    truth = np.where((bits > 0) | (lower > upper), np.nan, (raw[:, :, 0] - offset) / gain)
    return constants, raw, CELLS[places], truth


@pytest.mark.parametrize("form", ["contiguous", "transposed", "views", "broadcast"])
@pytest.mark.parametrize("region", [np.s_[:, :, :], np.s_[2:, 2:5, :], np.s_[:2, ::2, 3:8]])
def test_a_region_is_corrected_with_its_own_constants(form, region):
    constants, raw, cells, truth = agipd(form)
    field = tm.Field(raw.shape[1:], raw.dtype, modules=MODULES)
    step = kernels.Correct(constants, mask=fixed_mask()).bind(field, {"cellId": cells}.get)
    with_planes = (region[0], ALL, *region[1:])
    own = pickle.loads(pickle.dumps(step)).for_region(with_planes, {"cellId": cells}.get)
    found = own(raw[(ALL, *with_planes)], cellId=cells)
    expected = np.where(fixed_mask(), np.nan, truth)[(ALL, *region)]
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_subclass_keeps_its_override_in_a_region():
    class Doubled(kernels.Correct):
        acts_on = "pixel"

        def __call__(self, data, **beside):
            return 2 * super().__call__(data, **beside)

    constants, raw, cells, truth = agipd("contiguous")
    step = Doubled(constants).bind(tm.Field(raw.shape[1:], raw.dtype, modules=MODULES), nothing)
    found = step.for_region(np.s_[:1, :, :, :], nothing)(raw[:, :1], cellId=cells)
    np.testing.assert_array_equal(found, 2 * truth[:, :1])


def test_constants_are_not_copied():
    shape = (3, 64, 16, 64, 32)
    offset, gain, bits = np.zeros(shape, "f4"), np.ones(shape, "f4"), np.zeros(shape, "u4")
    field = tm.Field((16, 2, 64, 32), np.dtype("u2"), modules=tuple(range(16)))
    raw, cells = np.zeros((0, *field.shape), "u2"), np.zeros(0, "u2")

    def add_and_cut():
        constants = kernels.Constants(offset, gain=gain, mask=bits, thresholds=gain[:2])
        step = kernels.Correct(constants).bind(field, nothing)
        step(raw, cellId=cells)
        step.for_region(np.s_[3:4, :, :, :], nothing)
        step.for_region(np.s_[4:5, :, 8:16, :], nothing)
        fingerprint(step)

    add_and_cut()  # This compiles the loops.
    tracemalloc.start()
    add_and_cut()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < offset.nbytes / 10


def python_calls(step, *arguments, **beside):
    step(*arguments, **beside)
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        step(*arguments, **beside)
    finally:
        sys.setprofile(None)
    return calls


def test_a_block_costs_few_python_calls():
    constants, raw, cells, _ = agipd("contiguous")
    field = tm.Field(raw.shape[1:], raw.dtype, modules=MODULES)
    step = kernels.Correct(constants).bind(field, nothing).for_region(np.s_[:1, :, :, :], nothing)
    raw = raw[:, :1].copy()
    no_module_absent = np.broadcast_to(np.uint32(0), raw.shape)
    assert len(python_calls(step, raw, cellId=cells, mask=no_module_absent)) <= 6

    field, data, mask = corrected_frames()
    step = kernels.LitPixels(0.7).bind(field, nothing).for_region(np.s_[:1, :, :], nothing)
    assert len(python_calls(step, data[:, :1].copy())) <= 3
    assert len(python_calls(step, data[:, :1].copy(), mask=mask[:, :1].copy())) <= 3
