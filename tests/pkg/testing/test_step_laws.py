"""`check_step` passes the built-in steps, and names the law that each faulty step breaks."""

import copy

import numpy as np
import pytest
import xarray

import trainmap as tm
from trainmap import kernels
from trainmap.testing import check_step

FRAMES = np.random.default_rng(0).normal(1, 1, (6, 3, 8, 8)).astype(np.float32)
TABLE = np.arange(3 * 64.0).reshape(3, 8, 8)
IMAGE_STEPS = (kernels.Correct, kernels.Mask, kernels.Photons, kernels.CommonMode)


def source():
    dims = ("train", "module", "y", "x")
    return tm.trains(xarray.DataArray(FRAMES, dims=dims, coords={"module": [0, 1, 5]}))


def step(call, **members):
    return type("Faulty", (tm.Step,), {"__call__": staticmethod(call), **members})()


def in_place(data):
    data += 1
    return data


BROKEN = {
    "purity": step(in_place),
    "repetition": step(lambda data: data + np.random.default_rng().random()),
    "rows": step(lambda data: data.cumsum(axis=0)),
    "modules": step(lambda data: data - data.max(axis=1, keepdims=True), acts_on="module"),
    "pixels": step(lambda data: data - data.max(axis=3, keepdims=True), acts_on="pixel"),
    "adding": step(lambda data: data.max(axis=(1, 2, 3)), acts_on="module", adds_up=True),
}


@pytest.mark.parametrize("law", BROKEN)
def test_the_broken_law_is_named(law):
    with pytest.raises(AssertionError, match=f"Faulty breaks the law of {law}"):
        check_step(BROKEN[law], source())


class Subtract(tm.Step):
    acts_on = "pixel"
    table = TABLE

    def __call__(self, data):
        return data - self.table


class SubtractRegion(Subtract):
    def for_region(self, region, stored):
        cut = copy.copy(self)
        cut.table = TABLE[region]
        return cut


def test_tables_must_be_cut_with_the_frames():
    with pytest.raises(AssertionError, match="law of modules"):
        check_step(Subtract(), source())
    assert check_step(SubtractRegion(), source()) == {"data": "passes on"}


def test_sums_must_fit_their_type():
    count = step(lambda data: (data > 0).any(axis=(1, 2, 3)), acts_on="module", adds_up=True)
    with pytest.raises(AssertionError, match="law of adding.*does not fit its type, bool"):
        check_step(count, source())


@pytest.mark.parametrize(
    "built_in",
    [
        kernels.Correct(kernels.Constants(TABLE[None, None], gain=2, modules=[0, 1, 5])),
        kernels.Mask(mask=TABLE % 7 == 0),
        kernels.Photons(0.5),
        kernels.CommonMode((4, 4)),
        kernels.LitPixels(1, scaled=True, mask=TABLE % 5 == 0),
        kernels.RoiSums({"low": TABLE < 100}),
        kernels.CentreOfMass(0.5, positions=np.stack([TABLE, -TABLE], axis=-1)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_built_in_steps_keep_their_declarations(built_in):
    assert built_in.acts_on != "frame"
    gives_images = isinstance(built_in, IMAGE_STEPS)
    assert check_step(built_in, source()) == ({"data": "passes on"} if gives_images else {})
