"""The tables by which fingerprints know a bound `Correct`.

Stored checkpoints and caches hold digests of these very arrays, as (stage, cell, module, pixel), so
their form is a file format. They are as large as the constants, so they are made only when a
fingerprint is asked for, and then for one stage and cell at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...kernels.pixels import Array
from ...kernels.steps.gain_tables import FittedConstants
from ..declared import ArrayInParts


def folded_gain(constants: FittedConstants, stages: slice) -> ArrayInParts:
    gain = constants.gain

    def of_cell(stage: int, cell: int) -> Array:
        return _frame(constants, gain, stage, cell)

    return _table(constants, range(len(gain))[stages], gain.shape[1], of_cell)


def folded_offset(constants: FittedConstants, stages: slice, bad_bits: int) -> ArrayInParts:
    """The offsets, with NaN wherever the gain, the mask or the thresholds make a pixel bad."""
    offset = constants.offset

    def of_cell(stage: int, cell: int) -> Array:
        return _offset(constants, stage, cell, bad_bits)

    return _table(constants, range(len(offset))[stages], offset.shape[1], of_cell)


def folded_thresholds(constants: FittedConstants, thresholds: Array, bad_bits: int) -> ArrayInParts:
    """The thresholds, with infinity for a pixel that is bad in every stage."""
    stages, cells = constants.offset.shape[:2]

    def dead(cell: int) -> Array:
        found = np.isnan(_offset(constants, 0, cell, bad_bits))
        for stage in range(1, stages):
            if found.any():
                found &= np.isnan(_offset(constants, stage, cell, bad_bits))
        return found

    def of_cell(boundary: int, cell: int) -> Array:
        return np.where(
            dead(cell), np.float32(np.inf), _frame(constants, thresholds, boundary, cell)
        )

    if thresholds.shape[1] == 1 and not any(dead(cell).any() for cell in range(cells)):
        cells = 1
    return _table(constants, range(2), cells, of_cell)


def _offset(constants: FittedConstants, stage: int, cell: int, bad_bits: int) -> Array:
    gain = _frame(constants, constants.gain, stage, cell)
    bad = (gain == 0) | ~np.isfinite(gain)
    bad |= _frame(constants, constants.mask, stage, cell) & np.uint32(bad_bits) != 0
    if constants.thresholds is not None:
        lower, upper = (_frame(constants, constants.thresholds, at, cell) for at in range(2))
        bad |= ~(lower <= upper)
    return np.where(bad, np.float32(np.nan), _frame(constants, constants.offset, stage, cell))


def _frame_shape(constants: FittedConstants) -> tuple[int, ...]:
    shape, places = constants.offset.shape[2:], constants.module_places
    return shape if places is None else (len(places), *shape[1:])


def _frame(constants: FittedConstants, values: Array, stage: int, cell: int) -> Array:
    """A constant for each pixel of the data."""
    frame = values[min(stage, len(values) - 1), min(cell, values.shape[1] - 1)]
    if constants.module_places is not None and len(frame) > 1:
        frame = frame[list(constants.module_places)]
    return np.broadcast_to(frame, _frame_shape(constants))


def _table(
    constants: FittedConstants,
    stages: Sequence[int],
    cells: int,
    of_cell: Callable[[int, int], Array],
) -> ArrayInParts:
    stages = stages or [0]  # A gain that serves all stages has only that one.

    def parts() -> Iterator[Array]:
        return (of_cell(stage, cell) for stage in stages for cell in range(cells))

    frame = _frame_shape(constants)
    shape = (len(stages), cells, math.prod(frame[:-2]), math.prod(frame[-2:]))
    return ArrayInParts(np.dtype(np.float32), shape, parts)
