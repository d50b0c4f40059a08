"""Which frames are hits, by their lit pixels or by their peaks."""

from __future__ import annotations

import numpy as np

from ...functors.runtime.arrays import Array
from ...reducers.base import Arrays, Attributes
from ...reducers.collect import Collect
from ...reducers.combining import ExpectedOutputs, Rule
from .hit_limits import limits


def judge(lit: Array, places: Array | None, sigmas: float, window: int) -> Arrays:
    """Each frame's limit, whether it is a hit, and the share of hits. NaN counts are not judged."""
    known = np.isfinite(lit)
    limit = np.full(len(lit), np.nan)
    if not known.any():
        return {"limit": limit, "hit": known, "rate": np.array(np.nan)}
    limit[known] = limits(lit[known], None if places is None else places[known], sigmas, window)
    hit = lit > limit
    return {"limit": limit, "hit": hit, "rate": np.array(hit.sum() / known.sum())}


def _pool_lit(first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
    """The frames are judged again, since the windows now reach from one run into the next."""
    per_frame = {name: array for name, array in first.items() if name != "rate"}
    rows = Collect.combine_outputs(per_frame, second, attrs)
    return rows | judge(rows["lit"], rows.get("frame"), attrs["sigmas"], attrs["window"])


def hit_rate(hit: Array) -> Array:
    return np.array(hit.mean() if len(hit) else np.nan)


def _pool_peaks(first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
    per_frame = {name: array for name, array in first.items() if name != "rate"}
    rows = Collect.combine_outputs(per_frame, second, attrs)
    return rows | {"rate": hit_rate(rows["hit"])}


LIT_RULE = Rule(_pool_lit, ExpectedOutputs(("lit", "limit", "hit", "rate")), per_row=True)
PEAKS_RULE = Rule(_pool_peaks, ExpectedOutputs(("peaks", "hit", "rate")), per_row=True)
