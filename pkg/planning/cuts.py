"""Cutting trains into ranges, and rows into tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ..functors.columns.column import Column
from ..functors.columns.field import Region
from ..functors.runtime.arrays import Array


def even_bounds(weights: Array, parts: int, allowed: Array | None = None) -> Array:
    """The ends of up to `parts` runs of about equal weight, which begin only where `allowed`."""
    if not len(weights):
        return np.zeros(1, np.int64)
    before = np.cumsum(weights, dtype=np.float64) - weights
    candidates = np.arange(len(weights))
    if allowed is not None:
        candidates = np.union1d(allowed.nonzero()[0], [0])
    targets = np.arange(1, parts) * (float(weights.sum()) / parts)
    at = before[candidates].searchsorted(targets * (1 - 1e-12))
    return np.unique(np.concatenate([[0], candidates[at[at < len(candidates)]], [len(weights)]]))


def good_cuts(columns: Sequence[Column], trains: int) -> Array | None:
    """Where shares split no stored chunk, unless that would leave too few of them."""
    for column in sorted(columns, key=lambda column: -column.field.nbytes)[:1]:
        cuts = column.cuts()
        if cuts is not None and len(cuts) == trains and cuts.sum() >= 4:
            return cuts
    return None


def tiles(shape: tuple[int, ...], count: int) -> tuple[Region | None, ...]:
    """At least `count` regions, or one for each pixel, cut along the outer axes first."""
    if count <= 1 or math.prod(shape) <= 1:
        return (None,)
    axes = []
    for size in shape:
        parts = min(size, count)
        count = -(-count // parts)
        ends = [part * size // parts for part in range(parts + 1)]
        axes.append([range(start, stop) for start, stop in itertools.pairwise(ends)])
    return tuple(itertools.product(*axes))
