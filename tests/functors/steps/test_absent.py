"""A module that missed a train stays absent through a user's step."""

import extra_data
import numpy as np
import pytest
from extra_data.components import AGIPD1M

import trainmap as tm


class Ones(tm.Step):
    """It ignores masks and NaN, as a compiled loop does."""

    def __init__(self, acts_on, dtype):
        self.acts_on, self.dtype = acts_on, dtype

    def __call__(self, data):
        return np.ones(data.shape, self.dtype)


class Pixels(tm.Step):
    acts_on, adds_up = "module", True

    def __call__(self, data):
        return {"pixels": np.full(len(data), data[0].size if len(data) else 0)}


@pytest.fixture(scope="module", params=["photons", "corrected"])
def gappy(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    truth = tm.testing.write_run(
        folder, kind=request.param, modules=2, module_shape=(8, 4), gaps=True
    )
    return truth, tm.trains(
        AGIPD1M(extra_data.RunDirectory(str(folder), parallelize=False)), mask_bits=0
    )


@pytest.mark.parametrize(
    "step",
    [Ones("frame", "f4"), Ones("pixel", "i2"), lambda rows: {"data": np.ones(rows.shape, bool)}],
)
def test_images_lack_the_modules_that_the_frames_lack(gappy, step):
    truth, detector = gappy
    found = tm.reduce({"s": tm.Sum()}, detector.apply_frames(step), backend="serial")["s"]
    frames = np.broadcast_to(4 * truth.present.sum(axis=0)[:, None, None], (2, 8, 4))
    np.testing.assert_equal([found["sum"].values, found["count"].values], [frames, frames])


def test_an_absent_module_adds_nothing(gappy):
    truth, detector = gappy
    found = tm.reduce({"s": tm.Sum("pixels")}, detector.apply_frames(Pixels()), backend="serial")
    assert found["s"]["sum"] == 4 * 32 * truth.present.sum()
