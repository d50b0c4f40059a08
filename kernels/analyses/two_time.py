"""The correlations of the frames within one train: the kernel of `xpcs`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

import trainmap as tm

from ..pixels import Array

PIXELS = "ring_pixels"
TIME = "frame_time"  # Each frame's place in its train, or its pulse ID.


@dataclasses.dataclass(frozen=True)
class TwoTime:
    """The kernel of a train. With `paired` it gets the train as ``now``, and another as ``before``.

    Attributes
    ----------
    bounds
        Where each ring's pixels begin in a row, and where the last ring's end.
    frames
        The length of the matrices' two axes.
    paired
        For each train, whether ``before`` is the previous train. None subtracts 1 instead.
    times
        The rising `TIME` of each place along the axes. With None, the frames of every train are
        evenly spaced and fill the axes from the start.
    """

    bounds: tuple[int, ...]
    frames: int
    paired: Array | None
    times: Array | None = None

    def __call__(
        self, index: int, train_id: object, data: Array | Mapping[str, Array | None]
    ) -> dict[str, Array] | None:
        now = self._frames(data, "" if self.paired is None else "now")
        if now is None:
            return None
        own = self._matrices(now, now)
        places = now[1]
        recorded = len(self._pixels(data, "" if self.paired is None else "now"))
        tm.Step.tally("frames beyond frames= or without a time", recorded - len(places))
        tm.Step.tally("frames without a signal", np.isnan(own[:, places, places]).all(axis=0).sum())
        if self.paired is None:
            two_time = own - 1
        else:
            before = self._frames(data, "before") if self.paired[index] else None
            two_time = own - self._matrices(now, before)
            if before is None:
                tm.Step.tally("frames without a background", len(places))
        return {"correlation": own, "two_time": two_time, "g2": 1 + self._along_lags(two_time)}

    @staticmethod
    def _pixels(data: Array | Mapping[str, Array | None], side: str) -> Any:
        """The frames of one train, or None if it has none."""
        if not isinstance(data, Mapping):
            return data
        return data[side] if side in data else data[f"{side}.{PIXELS}" if side else PIXELS]

    def _frames(
        self, data: Array | Mapping[str, Array | None], side: str
    ) -> tuple[Array, Array] | None:
        """The pixels of one train's frames, and each frame's place along the axes."""
        pixels = self._pixels(data, side)
        if pixels is None:
            return None
        if self.times is None:
            return pixels[: self.frames], np.arange(min(len(pixels), self.frames))
        # A frame without a time, or with one that the axes do not have, is left out.
        assert isinstance(data, Mapping)
        times = data[f"{side}.{TIME}" if side else TIME]
        if times is None:
            return None
        times = np.ma.filled(times.reshape(-1).astype(np.int64), -1)
        used = np.isin(times, self.times)
        return pixels[used], self.times.searchsorted(times[used])

    def _matrices(self, first: tuple[Array, Array], second: tuple[Array, Array] | None) -> Array:
        """The correlations of (ring, frame, frame), with NaN where a frame is absent."""
        matrices = np.full((len(self.bounds) - 1, self.frames, self.frames), np.nan)
        if second is None:
            return matrices
        (a, a_places), (b, b_places) = first, second
        if len(a) and len(b):
            matrices[:, a_places[:, None], b_places] = self._correlations(a, b)
        return matrices

    def _correlations(self, a: Array, b: Array) -> Array:
        """The correlations of (ring, frame of a, frame of b)."""
        rings = map(slice, self.bounds, self.bounds[1:])
        return np.stack([_correlate(a[:, ring], b[:, ring]) for ring in rings])

    def _along_lags(self, matrices: Array) -> Array:
        """For each ring and lag above 0, the mean of the known values."""
        if self.times is None:
            places = np.arange(self.frames)
            lag_of_pair, lags = np.abs(np.subtract.outer(places, places)).reshape(-1), self.frames
        else:
            distinct, lag_of_pair = lags_between(self.times)
            lags = len(distinct)
        means = np.full((len(matrices), lags - 1), np.nan)
        for mean, values in zip(means, matrices.reshape(len(matrices), -1), strict=True):
            known = ~np.isnan(values)
            total = np.bincount(lag_of_pair[known], values[known], lags)[1:]
            count = np.bincount(lag_of_pair[known], None, lags)[1:]
            np.divide(total, count, out=mean, where=count > 0)
        return means


def lags_between(times: Array) -> tuple[Array, Array]:
    """The distinct lags from 0 up, and which of them each pair of times has."""
    return np.unique(np.abs(np.subtract.outer(times, times)).reshape(-1), return_inverse=True)


def _correlate(first: Array, second: Array) -> Array:
    """``n * sum(a * b) / (sum(a) * sum(b))`` for each pair of frames, over their n good pixels."""
    holes = np.isnan(first), np.isnan(second)
    somewhere = holes[0].any(axis=0) | holes[1].any(axis=0)
    # Most pixels are good in every frame, and need one product of matrices where others need four.
    a, b = first[:, ~somewhere].astype(float), second[:, ~somewhere].astype(float)
    products, count = a @ b.T, np.array(float(a.shape[1]))
    sum_a, sum_b = a.sum(axis=1)[:, None], b.sum(axis=1)
    changing = somewhere & ~holes[0].all(axis=0) & ~holes[1].all(axis=0)
    if changing.any():
        in_a, in_b = (1.0 - hole[:, changing] for hole in holes)
        a, b = (
            np.where(np.isnan(x), 0.0, x).astype(float)
            for x in (first[:, changing], second[:, changing])
        )
        products, count = products + a @ b.T, count + in_a @ in_b.T
        sum_a, sum_b = sum_a + a @ in_b.T, sum_b + in_a @ b.T
    scale = sum_a * sum_b
    return np.asarray(count * products / np.where(scale > 0, scale, np.nan))
