"""Cutting trains into even runs, and rows into regions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ..functors.columns.column import Column
from ..functors.runtime.arrays import Array

Box = tuple[range, ...]

# Fewer places to cut than this would leave most workers idle.
_FEW_CUTS = 4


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
    if not columns:
        return None
    cuts = max(columns, key=lambda column: column.field.nbytes).cuts()
    if cuts is not None and len(cuts) == trains and cuts.sum() >= _FEW_CUTS:
        return cuts
    return None


def rows_together(code: Array) -> float:
    """How many neighbouring rows have the same group: 1 for cells, and many for a scan's steps."""
    return max(len(code), 1) / (np.count_nonzero(code[1:] != code[:-1]) + 1)


def cut_box(box: Box, count: int, grain: Sequence[int], seams: Sequence[Array]) -> list[Box]:
    """At least `count` regions of a box, if it has that many grains, cut outer axes first.

    `grain` has for each axis the number of pixels that must stay together. `seams` has for each
    the places where a step's bands meet: a region has whole bands, or lies within one.
    """
    axes = []
    for axis, together, own in zip(box, grain, seams, strict=True):
        inner = own[(own > axis.start) & (own < axis.stop)].tolist()
        bands = [range(*ends) for ends in itertools.pairwise([axis.start, *inner, axis.stop])]
        if together >= len(axis):
            parts = [axis]
        elif count < len(bands):
            runs = _cut_axis(range(len(bands)), count, 1)
            parts = [range(bands[run[0]].start, bands[run[-1]].stop) for run in runs]
        else:
            each = math.ceil(count / len(bands))
            parts = [part for band in bands for part in _cut_axis(band, each, together)]
        count = math.ceil(count / len(parts))
        axes.append(parts)
    return list(itertools.product(*axes))


def _cut_axis(axis: range, count: int, together: int) -> list[range]:
    grains = max(math.ceil(len(axis) / together), 1)
    parts = max(min(grains, count), 1)
    ends = [min(part * grains // parts * together, len(axis)) for part in range(parts + 1)]
    return [axis[start:stop] for start, stop in itertools.pairwise(ends)]


def pixels(box: Box) -> int:
    return math.prod(map(len, box))
