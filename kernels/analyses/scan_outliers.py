"""Difference scattering: frames that are normalised by their own signal, and judged by the others.

Both need the frames of the whole scan, so the profiles are kept until the end. They are about a
thousandth of the data, and keeping them saves reading it twice.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import trainmap as tm

from ..pixels import Array
from .analysis import Arrays
from .scan_sums import NO_NORM, NO_SIGNAL, OUTLIER, ScanSums

_SIGMAS_IN_MEDIAN_DEVIATION = 1.4826
_ROUNDING = 1e-6  # A deviation of this part of the signal is none, even in data without noise.
_FEWEST_TO_COMPARE = 3
_VALUES_AT_ONCE = 1 << 21


def bins_in_range(field: tm.Field, limits: Sequence[float]) -> Array:
    """Flags for the bins of a profile or cake whose centres lie within these limits."""
    if np.shape(limits) != (2,) or not limits[0] < limits[1]:
        raise ValueError(f"normalise= takes a rising range of q, such as (12, 18), not {limits!r}.")
    radial = [axis for axis in field.axes if axis in field.coords and axis != "chi"]
    if not radial:
        raise ValueError(
            "normalise= needs profiles whose bins are labelled: field='intensity' after "
            "kernels.Azimuthal, or a DataArray with a coordinate such as q."
        )
    axis = radial[-1]
    centres = np.asarray(field.coords[axis])
    inside = (centres >= limits[0]) & (centres <= limits[1])
    if not inside.any():
        raise ValueError(
            f"normalise= is {limits[0]:g} to {limits[1]:g}, but no bin lies there: {axis} runs "
            f"from {centres.min():g} to {centres.max():g}. Give the range in the unit of {axis}."
        )
    along_axis = [len(centres) if each == axis else 1 for each in field.axes]
    return np.broadcast_to(inside.reshape(along_axis), field.shape).copy()


class ComparedScanSums(ScanSums):
    """`ScanSums` of frames that are first compared with each other.

    Parameters
    ----------
    normalise
        Flags for the bins whose mean takes the place of a frame's I0, or None.
    outliers
        How many deviations make a frame stand out, or None.
    """

    pixelwise = False
    ordered = True  # All delays are finished together, as they share the measure of the noise.

    def __init__(self, *arguments: Any, normalise: Array | None, outliers: float | None) -> None:
        super().__init__(*arguments)
        self.normalise = normalise
        self.outliers = outliers

    def state(self, field: tm.Field) -> dict[str, tm.Slot]:
        dtype = np.float32 if field.dtype == np.float32 else np.float64
        return {
            "signal": tm.Slot(field.shape, dtype, kept=True),
            "i0": tm.Slot(kept=True),
            "side": tm.Slot((), np.int64, kept=True),
        }

    def update(self, state: Arrays, batch: tm.Batch) -> Arrays:
        signal, i0, side = self._frames(batch)
        if i0.shape[1] > 1:
            raise ValueError("normalise= and outliers= need one I0 for each frame, or none.")
        side[(side >= 0) & np.isnan(signal).all(axis=1)] = NO_SIGNAL
        return {"signal": signal.reshape(batch.values.shape), "i0": i0[:, 0], "side": side}

    def merge(self, state: Arrays, other: Arrays) -> None:
        """The engine joins the kept frames."""

    def finish(self, state: Arrays, groups: int) -> Arrays:
        shape = state["signal"].shape[1:]
        signal = state["signal"].reshape(len(state["side"]), int(np.prod(shape)))
        i0, side, group = state["i0"], state["side"].copy(), state["group"]
        # The median of a bin that is masked in every frame is NaN, as it should be.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            if self.normalise is not None:
                i0 = _own_signal(signal[:, self.normalise.ravel()], side >= 0)
                side[(side >= 0) & ~((i0 > 0) & (i0 < np.inf))] = NO_NORM
            if self.outliers is not None:
                rows = np.flatnonzero(side >= 0)
                peers = group[rows] * len(self.sides) + side[rows]
                side[rows[_stand_out(signal, i0, rows, peers, self.outliers)]] = OUTLIER
        sums = {
            name: np.full((groups, *slot.shape), slot.fill, slot.dtype)
            for name, slot in self._slots(shape).items()
        }
        self._add(sums, signal, i0.reshape(-1, 1), side, group, state["index"])
        return super().finish(sums, groups)


def _own_signal(bins: Array, used: Array) -> Array:
    """Each frame's mean over these bins.

    A frame may lack some, as when a module is absent. The mean of the others would follow the shape
    of the curve, so it is scaled by the part that they have in the typical frame.
    """
    mean: Array = np.nanmean(bins, axis=1, dtype=float)
    if not used.any():
        return mean
    has = ~np.isnan(bins)
    lacking = used & (has != has[used].any(axis=0)).any(axis=1)
    if lacking.any():
        complete = used & ~lacking
        guides = complete if complete.any() else used
        typical = np.nanmedian(bins[guides] / mean[guides, None], axis=0)
        own_part = np.nanmean(np.where(has[lacking], typical, np.nan), axis=1)
        mean[lacking] *= np.nanmean(typical) / own_part
    return mean


def _stand_out(signal: Array, i0: Array, rows: Array, peers: Array, limit: float) -> Array:
    """Which of these rows stand out from their `peers`, the frames of the same delay and side.

    A frame's score is its largest deviation in any bin. With many bins, or noise that has long
    tails, ordinary frames score highly too. So the score must also stand out among the scores.
    """
    order = np.argsort(peers, kind="stable")
    sets = np.split(order, np.flatnonzero(np.diff(peers[order])) + 1)
    sets = [members for members in sets if len(members) >= _FEWEST_TO_COMPARE]
    if not sets:
        return np.zeros(len(rows), bool)
    # Counting noise makes a weak pulse's profile scatter more, which is no fault.
    allowance = np.ones((len(rows), 1))
    for members in sets:
        own = np.abs(i0[rows[members]])
        allowance[members, 0] = np.fmax(np.sqrt(np.median(own) / own), 1)

    score = np.full(len(rows), np.nan)
    step = max(_VALUES_AT_ONCE // len(rows), 1)
    for start in range(0, signal.shape[1], step):
        values = signal[rows, start : start + step] / i0[rows, None]
        deviation = np.full(values.shape, np.nan)
        for members in sets:
            deviation[members] = np.abs(values[members] - np.nanmedian(values[members], axis=0))
        deviation /= allowance
        noise = _SIGMAS_IN_MEDIAN_DEVIATION * np.nanmedian(deviation, axis=0)
        noise = np.fmax(noise, _ROUNDING * np.nanmedian(np.abs(values), axis=0))
        in_sigmas = deviation / np.where(noise > 0, noise, np.nan)
        score = np.fmax(score, np.fmax.reduce(in_sigmas, axis=1))

    typical = np.nanmedian(score)
    spread = _SIGMAS_IN_MEDIAN_DEVIATION * np.nanmedian(np.abs(score - typical))
    return np.asarray(score > max(limit, typical + limit * spread))
