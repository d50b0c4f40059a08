"""Stored work of a release is given up where bad pixels now change what a user's code gives."""

import numpy as np
import pytest

import trainmap as tm
from trainmap import kernels
from trainmap.planning.inputs import Feed
from trainmap.upgrade import bad_pixels, checkpoints

DATA, MASK = np.ones((3, 4, 4), "f4"), np.zeros((3, 4, 4), "u4")
MASK[:, 1, 1] = 1


class Above(tm.Step):
    def __call__(self, data):
        return (data > 0.5).astype("f4")


class Twice(tm.Step):
    def __call__(self, data):
        return 2 * data


def total(rows):
    return np.nansum(rows, axis=(1, 2))


def masked(**options):
    return tm.trains({"data": DATA, "mask": MASK}, **options)


def corrected():
    constants = kernels.Constants(np.zeros((1, 1, 4, 4)), mask=MASK[:1, None])
    return tm.trains(DATA).apply_frames(kernels.Correct(constants))


@pytest.mark.parametrize(
    ("source", "was_wrong"),
    [
        (lambda: masked().apply_frames(total, field="data"), True),
        (lambda: corrected().apply_frames(Above()), True),
        (lambda: corrected().apply_frames(lambda rows: (rows > 0.5) * 1.0), True),
        (lambda: corrected().apply(lambda index, train_id, data: (data > 0.5) * 1.0), True),
        (lambda: corrected().apply_frames(Twice()), False),
        (lambda: corrected().apply_frames(total), False),
        (lambda: masked(mask_bits=0).apply_frames(total, field="data"), False),
        (lambda: masked().apply_frames(kernels.Mask()), False),
    ],
)
def test_only_work_that_bad_pixels_went_into_is_given_up(source, was_wrong):
    columns = Feed.of("sum", tm.Sum(), source()._bound()).columns
    assert bool(checkpoints.flaw(columns)) == was_wrong
    assert bad_pixels.reached_cache(source()) == was_wrong
