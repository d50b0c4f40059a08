"""The tables by which fingerprints know a bound `Correct`.

Stored checkpoints and caches hold digests of these very arrays, so their form is a file format.
They are as large as the constants, and are built only when a fingerprint is asked for.
"""

from __future__ import annotations

import math

import numpy as np

from .gain_tables import FittedConstants
from .pixels import Array


def folded_gain(constants: FittedConstants, stages: slice) -> Array:
    return _table(constants, constants.gain, stages)


def folded_offset(constants: FittedConstants, stages: slice, bad_bits: int) -> Array:
    """The offsets, with NaN wherever the gain, the mask or the thresholds make a pixel bad."""
    offset = _table(constants, constants.offset, stages)
    gain = folded_gain(constants, stages)
    mask = _table(constants, constants.mask, stages)
    bad = [(gain == 0) | ~np.isfinite(gain), mask & np.uint32(bad_bits) != 0]
    if constants.thresholds is not None:
        lower, upper = _table(constants, constants.thresholds, slice(None))
        bad.append(~(lower <= upper))
    if any(flags.any() for flags in bad):
        offset = offset.copy()
        for flags in bad:
            np.copyto(offset, np.nan, where=flags)
    return offset


def folded_thresholds(constants: FittedConstants, bad_bits: int) -> Array:
    """The thresholds, with infinity for a pixel that is bad in every stage."""
    assert constants.thresholds is not None
    thresholds = _table(constants, constants.thresholds, slice(None))
    dead = np.isnan(folded_offset(constants, slice(None), bad_bits)).all(axis=0)
    return np.where(dead, np.float32(np.inf), thresholds) if dead.any() else thresholds


def _table(constants: FittedConstants, values: Array, stages: slice) -> Array:
    """Values as (stage, cell, module, pixel)."""
    frame, places = constants.offset.shape[2:], constants.module_places
    if len(values) > 1:
        values = values[stages]
    if places is not None:
        frame = (len(places), *frame[1:])
        if values.shape[2] > 1:
            values = values[:, :, list(places)]
    values = np.broadcast_to(values, values.shape[:2] + frame)
    return values.reshape(*values.shape[:2], -1, math.prod(frame[-2:]))
