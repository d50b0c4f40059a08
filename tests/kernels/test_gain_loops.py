"""Every path through the loops of `Correct` gives the values and the count of a NumPy twin."""

import numpy as np
import pytest

import trainmap as tm
from trainmap.kernels import Constants, Correct, Layout

FRAME = (2, 25, 100)  # The last tile of a module is ragged.
# Groups of 1, 2, 3, 4, and 4 + 1 frames.
CELLS = np.repeat([0, 1, 0, 1, 0], [1, 2, 3, 4, 5])
LAYOUTS = {
    "level": Layout("plane"),
    "bits": Layout("bits", 12, (12, 2), (0, 1, 3)),
    "field": Layout("field", codes=(0, 1, 3)),
    "field of two codes": Layout("field", codes=(0, 1)),
}


def spoiled(rng, array, values):
    """The array as float32, with the values at a few places."""
    is_spoiled = rng.random(array.shape) < 0.01
    return np.where(is_spoiled, rng.choice(values, array.shape), array).astype("f4")


def random_constants(rng, layout, missing):
    shape = (3, 2, *FRAME)
    offset = spoiled(rng, rng.uniform(0, 500, shape), [np.nan])
    offset[missing] = np.nan
    thresholds = None
    if layout.gain == "plane":
        thresholds = np.stack([np.full(shape[1:], 6000), np.full(shape[1:], 8000)])
        thresholds = spoiled(rng, thresholds, [np.nan, 4000, 7000, 9500])
    return Constants(
        offset,
        gain=spoiled(rng, rng.uniform(0.5, 60, shape), [0, np.nan, np.inf, -np.inf, -2]),
        mask=rng.choice([0] * 20 + [1, 2], shape),
        thresholds=thresholds,
        cells=[0, 1],
        layout=layout,
    )


@pytest.mark.parametrize("missing", [[], [0], [1], [1, 2]], ids=str)
@pytest.mark.parametrize("later", [0.002, 1, [1] * 6 + [0.002] * 16 + [0.5] * 3], ids=np.mean)
@pytest.mark.parametrize("name", LAYOUTS)
def test_scattered_and_crowded_stages_in_groups_of_any_size(name, later, missing):
    rng, layout, shape = np.random.default_rng(0), LAYOUTS[name], (len(CELLS), *FRAME)
    constants = random_constants(rng, layout, missing)
    values = rng.integers(0, 4096, shape, np.uint16)
    is_later = rng.random(shape) < np.reshape(later, (-1, 1))
    stage = np.where(is_later, rng.integers(1, 4, shape), 0)  # 3 stands for no stage.
    is_bad = np.zeros(shape, bool)
    if layout.gain == "plane":
        level = np.array([6000, 8000, 8001, 9000], np.uint16)[stage]
        lower, upper = thresholds = constants.thresholds[:, CELLS]
        stage, is_bad = (level > thresholds).sum(axis=0), ~(lower <= upper)
        fields = {"data": np.stack([values, level], axis=2)}
    elif layout.gain == "bits":
        fields = {"data": values | np.array([0, 1, 3, 2], np.uint16)[stage] << 12}
    else:
        fields = {"data": values, "gain": np.array([0, 1, 3, -1], np.int8)[stage]}
        stage[stage >= len(layout.codes)] = 3

    offset, gain, mask = (
        np.take_along_axis(table[:, CELLS], stage.clip(max=2)[None], axis=0)[0]
        for table in (constants.offset, constants.gain, constants.mask)
    )
    is_lacking = np.isin(stage, [*missing, 3])
    is_bad |= is_lacking | (mask & 1 > 0) | (gain == 0) | ~np.isfinite(gain)
    expected = (values - offset) / np.where(is_bad, np.nan, gain)

    # One train, so that the loops get its frames together and in this order.
    fields["cellId"] = CELLS
    source = tm.trains({k: tm.trains(v, rows_per_train=len(CELLS)) for k, v in fields.items()})
    corrected = source.apply_frames(Correct(constants, mask_bits=1))
    np.testing.assert_array_equal(next(iter(corrected))[2]["data"], expected, strict=True)
    result = tm.reduce({"x": tm.Collect()}, corrected, backend="serial")
    np.testing.assert_array_equal(result["x"]["value"].values, expected)
    assert result.report.counted.get("pixels without constants", 0) == is_lacking.sum()
