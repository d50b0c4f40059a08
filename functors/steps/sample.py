"""A subset of trains that depends on a seed and their IDs alone."""

from __future__ import annotations

import hashlib
import numbers
import operator

import numpy as np

from ..runtime.arrays import Array


def sample(ids: Array, present: Array, rate: float, seed: int) -> Array:
    """The positions of the trains whose lot is below `rate`, and of at least one with data."""
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 < rate <= 1:
        raise ValueError(f"rate is a fraction above 0 and at most 1, not {rate!r}.")
    lots = _lots(ids, operator.index(seed))
    chosen = lots < rate
    candidates = present.nonzero()[0] if present.any() else np.arange(len(ids))
    if len(candidates):
        chosen[candidates[lots[candidates].argmin()]] = True
    return chosen.nonzero()[0]


def _bits(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:8])


def _lots(ids: Array, seed: int) -> Array:
    """A number in [0, 1) for each ID. Stored samples rely on it, so it must never change."""
    if ids.dtype.kind == "U":
        state = np.array([_bits(name) for name in ids.tolist()], np.uint64)
    else:
        state = ids.astype(np.uint64)
    state = state * np.uint64(0x9E3779B97F4A7C15) + np.uint64(_bits(f"sample {seed}"))
    for shift, factor in (
        (30, 0xBF58476D1CE4E5B9),
        (27, 0x94D049BB133111EB),
        (31, 1),
    ):  # SplitMix64
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    lots: Array = (state >> np.uint64(11)) / 2.0**53
    return lots
