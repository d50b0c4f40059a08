"""Which pixels go to which bins of a profile, for whole frames and for one module."""

from __future__ import annotations

import dataclasses

import numpy as np
from numpy.typing import NDArray

import trainmap as tm

from ..pixels import Array


@dataclasses.dataclass(frozen=True)
class ModuleBins:
    """The bins that one module reaches, without pixel splitting.

    Attributes
    ----------
    slots
        For each pixel, where its sums begin in an array of (place in `bins`, lane, frame). One
        more place at the end takes the pixels outside all bins.
    weights
        Each pixel's weight, in grains.
    bins, whole_weights
        The bins, and the weight of each if no pixel is bad.
    count
        The number of bins in the whole profile.
    """

    slots: NDArray[np.uint32]
    weights: NDArray[np.int64]
    bins: NDArray[np.int64]
    whole_weights: NDArray[np.int64]
    count: int

    def add_up(self, rows: Array) -> tuple[Array, Array]:
        """The signal and the weight of each row and bin. Bad pixels are NaN in `rows`."""
        from .scatter import add_to_bins

        signal = np.zeros((len(rows), self.count))
        weight = np.zeros((len(rows), self.count), np.int64)
        add_to_bins(rows, self.slots, self.weights, self.bins, self.whole_weights, signal, weight)
        return signal, weight


@dataclasses.dataclass(frozen=True)
class WholePixels:
    """The bins of a frame whose pixels each go to one bin.

    Attributes
    ----------
    bins
        Each pixel's bin. It is `count` for a pixel outside all bins.
    weights, grain
        Each pixel's weight as a whole number of grains, so that sums of weights are exact.
    """

    bins: NDArray[np.int64]
    weights: NDArray[np.int64]
    grain: float
    count: int

    @classmethod
    def of(cls, starts: Array, pixels: Array, weights: Array) -> WholePixels:
        """From a matrix in which bin b has ``pixels[starts[b] : starts[b + 1]]``."""
        count = len(starts) - 1
        bins = np.full(len(weights), count)
        bins[pixels] = np.arange(count).repeat(np.diff(starts))
        weights = np.where(bins == count, 0, weights)
        grain = 2.0 ** (np.frexp(weights.sum())[1] - 62)  # The sum of all just fits an int64.
        return cls(bins, np.rint(weights / grain).astype(np.int64), grain, count)

    def of_module(self, span: slice) -> ModuleBins:
        from .scatter import FRAMES, LANES

        own, weights = self.bins[span], self.weights[span]
        reached = np.flatnonzero(np.bincount(own, minlength=self.count)[: self.count])
        places = reached.searchsorted(own)
        slots = (places * LANES + np.arange(len(own)) % LANES) * FRAMES
        whole_weights = _sums(places, weights, len(reached))
        return ModuleBins(slots.astype(np.uint32), weights, reached, whole_weights, self.count)

    def as_entry(self) -> tuple[Array, ...]:
        """The form that fingerprints hold, which must never change."""
        slots = self.bins * 4 + np.arange(len(self.bins)) % 4
        small = np.uint16 if slots.max() < 1 << 16 else np.uint32
        return slots.astype(small), self.weights, _sums(self.bins, self.weights, self.count)


def _sums(places: Array, weights: Array, count: int) -> NDArray[np.int64]:
    """The exact sum of the weights at each place below `count`."""
    sums = np.zeros(count + 1, np.int64)
    np.add.at(sums, places, weights)
    return sums[:-1]


@tm.jit
def _add_parts(
    rows: Array,
    starts: Array,
    pixels: Array,
    parts: Array,
    weights: Array,
    signal: Array,
    weight: Array,
) -> None:
    for i in range(len(rows)):
        row = rows[i]
        for b in range(len(starts) - 1):
            total = total_weight = 0.0
            for k in range(starts[b], starts[b + 1]):
                value = np.float64(row[pixels[k]])
                if value == value:
                    total += parts[k] * value
                    total_weight += parts[k] * weights[pixels[k]]
            signal[i, b] = total
            weight[i, b] = total_weight


@dataclasses.dataclass(frozen=True)
class SplitPixels:
    """The bins of a frame or a module whose pixels are shared out among several bins.

    Attributes
    ----------
    starts, pixels, parts
        Bin b gets these `parts` of these `pixels`, from ``starts[b]`` to ``starts[b + 1]``.
    weights
        Each pixel's weight.
    """

    starts: NDArray[np.int64]
    pixels: NDArray[np.uint32]
    parts: NDArray[np.float64]
    weights: NDArray[np.float64]

    def of_module(self, span: slice) -> SplitPixels:
        inside = (span.start <= self.pixels) & (self.pixels < span.stop)
        inside_before = np.append(0, inside.cumsum())
        pixels = self.pixels[inside] - np.uint32(span.start)
        return SplitPixels(
            inside_before[self.starts], pixels, self.parts[inside], self.weights[span]
        )

    def add_up(self, rows: Array) -> tuple[Array, Array]:
        """The signal and the weight of each row and bin. Bad pixels are NaN in `rows`."""
        shape = (len(rows), len(self.starts) - 1)
        signal, weight = np.empty(shape), np.empty(shape)
        _add_parts(rows, self.starts, self.pixels, self.parts, self.weights, signal, weight)
        return signal, weight

    def as_entry(self) -> tuple[Array, ...]:
        """The form that fingerprints hold, which must never change."""
        return self.starts, self.pixels, self.parts, self.weights
