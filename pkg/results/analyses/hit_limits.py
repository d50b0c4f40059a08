"""The count of lit pixels above which a frame is a hit.

It is the median of the blank frames nearby, plus some of their standard deviations. Where hits are
few, all frames stand for the blank ones. Where they are many, the blank ones must be found first.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...functors.runtime.arrays import Array

_IQR_OF_NORMAL = 1.349
# From this share of hits on, they would raise the limit by a third or more.
_MANY_HITS = 0.15
# The search for the blank frames starts from the faintest: this share of a window, or this many.
_SEED_SHARE, _LEAST_SEED = 0.04, 4
# Blank frames lie between the hits. Fewer stretches of faint frames are a change of the beam.
_LEAST_STRETCHES = 4
# A place in the train is dark if it is faint in this many trains, and others are in few.
_LEAST_TRAINS, _NEARLY_ALWAYS, _SELDOM = 8, 0.95, 0.05
_VALUES_AT_ONCE = 1 << 20


def limits(lit: Array, places: Array | None, sigmas: float, window: int) -> Array:
    """The limit for each of these finite counts. `places` are those of the frames in the trains."""
    usual = _limits_of_all(lit, sigmas, window)
    of_blanks = _limits_of_blanks(lit, sigmas, window)
    if np.isnan(of_blanks).all():
        return usual
    limit = np.where(np.isnan(of_blanks), usual, of_blanks)
    if places is None or not (is_dark := _never_lit(lit <= limit, places)).any():
        return limit
    # Frames without a pulse are no blank shots. They take the limit of their neighbours.
    shots = np.flatnonzero(~is_dark)
    return np.interp(np.arange(len(lit)), shots, limits(lit[shots], None, sigmas, window))


def _limits_of_all(lit: Array, sigmas: float, window: int) -> Array:
    import pandas

    moving = pandas.Series(lit).rolling(min(window, len(lit)), center=True)
    sigma = (moving.quantile(0.75) - moving.quantile(0.25)) / _IQR_OF_NORMAL
    # The frames at either end take the nearest full window.
    return np.asarray((moving.median() + sigmas * sigma.clip(lower=1)).bfill().ffill())


def _limits_of_blanks(lit: Array, sigmas: float, window: int) -> Array:
    """NaN where hits are few. Frames take the nearest of windows that overlap by three quarters."""
    window = min(window, len(lit))
    last = len(lit) - window
    starts = np.append(np.arange(0, last, max(window // 4, 1)), last)
    windows, at_once = sliding_window_view(lit, window), max(_VALUES_AT_ONCE // window, 1)
    found = [
        _limit_in_each(windows[starts[first : first + at_once]], sigmas)
        for first in range(0, len(starts), at_once)
    ]
    borders = (starts[:-1] + starts[1:] + window) / 2
    return np.asarray(np.concatenate(found)[borders.searchsorted(np.arange(len(lit)))])


def _limit_in_each(windows: Array, sigmas: float) -> Array:
    """Start from the faintest frames, and add all under their limit until no more are."""
    size = windows.shape[1]
    rising = np.sort(windows, axis=1)
    blanks = np.full(len(windows), min(max(int(size * _SEED_SHARE), _LEAST_SEED), size))
    while True:
        quantile = _quantiles_of_first(rising, blanks)
        median = quantile(0.5)
        # A few frames may scatter less than counts do, by chance.
        least = np.sqrt(median.clip(min=1))
        sigma = np.maximum((quantile(0.75) - quantile(0.25)) / _IQR_OF_NORMAL, least)
        limit = median + sigmas * sigma
        under = (rising <= limit[:, None]).sum(axis=1)
        if (under <= blanks).all():
            break
        blanks = np.maximum(blanks, under)
    is_blank = windows <= limit[:, None]
    stretches = is_blank[:, 0] + (is_blank[:, 1:] & ~is_blank[:, :-1]).sum(axis=1)
    has_many_hits = (blanks <= size * (1 - _MANY_HITS)) & (stretches >= _LEAST_STRETCHES)
    return np.where(has_many_hits, limit, np.nan)


def _quantiles_of_first(rising: Array, counts: Array) -> Callable[[float], Array]:
    """For each sorted row, a quantile of its first so many values."""
    rows = np.arange(len(rising))

    def quantile(share: float) -> Array:
        place = share * (counts - 1)
        lower, upper = (rising[rows, each(place).astype(int)] for each in (np.floor, np.ceil))
        return np.asarray(lower + (upper - lower) * (place % 1))

    return quantile


def _never_lit(is_faint: Array, places: Array) -> Array:
    """For each frame, whether its place is faint in train after train, unlike the other places."""
    _, place, trains = np.unique(places, return_inverse=True, return_counts=True)
    share = np.bincount(place, is_faint) / trains
    is_dark: Array = ((share >= _NEARLY_ALWAYS) & (trains >= _LEAST_TRAINS))[place]
    if is_dark.all() or is_faint[~is_dark].mean() > _SELDOM:
        return np.zeros(len(places), bool)
    return is_dark
