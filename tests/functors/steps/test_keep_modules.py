"""``tm.trains(source, modules=...)`` after steps, which then run on those modules alone."""

import numpy as np
import pytest
from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    sizes = {"modules": [1, 4, 5, 9], "module_shape": (16, 8), "frames": 2, "trains": 10}
    truth = tm.testing.write_run(tmp_path_factory.mktemp("run"), kind="raw", gaps=True, **sizes)
    constants = kernels.Constants(
        truth.offset, gain=truth.gain, thresholds=truth.thresholds, modules=truth.modules
    )
    return tm.trains(AGIPD1M(RunDirectory(truth.folder), raw=True)), kernels.Correct(constants)


def collect(source, field="data"):
    result = tm.reduce({"x": tm.Collect(field)}, source, backend="serial")
    return result["x"]["value"], result.report.bytes_read


@pytest.mark.parametrize("modules", [[4], [4, 5], [9, 1]], ids=str)
def test_modules_are_chosen_after_correction_and_no_others_are_read(raw, modules):
    source, step = raw
    whole, all_bytes = collect(source.apply_frames(step))
    expected = whole.sel(module=modules)
    after = tm.trains(source.apply_frames(step), modules=modules)
    for chosen in (after, tm.trains(source, modules=modules).apply_frames(step)):
        found, read = collect(chosen)
        assert found["module"].values.tolist() == modules
        np.testing.assert_array_equal(found, expected)
        assert read < all_bytes * (len(modules) + 0.5) / 4
    lit, _ = collect(after.roi(np.s_[:4]).apply_frames(kernels.LitPixels(0.7)), "lit")
    np.testing.assert_array_equal(lit, (expected.values[:, :, :4] > 0.7).sum(axis=(1, 2, 3)))


def test_modules_that_the_source_lacks_are_refused(raw):
    with pytest.raises(ValueError, match=r"\[1, 4, 5, 9\].*not \[4, 2\]"):
        tm.trains(raw[0], modules=[4, 2])
    with pytest.raises(TypeError, match="no field of this source has modules"):
        tm.trains(tm.trains(np.ones((2, 3))), modules=[0])
