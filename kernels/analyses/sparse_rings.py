"""`xpcs` on events: the pixels with photons, and a bitmap of the bad ones.

At a photon in a hundred pixels, a product of two frames is nearly all zeros. Here only the pixels
that both frames list are multiplied. Counts are whole numbers, so every sum of them is exact.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.events.bad_pixels import packed, unpacked
from ...functors.events.call import Found
from ...functors.events.lists import FrameEvents, bad_pixels_in
from ..pixels import ActsOn, Array, Region, Stored, loop_dtype
from ..steps.sparse import ListingStep
from .two_time import TwoTime

FIELDS = ("pixel", "value")
# With a larger part of the pixels listed, products of dense matrices are quicker.
_MOST_LISTED = 0.15


class RingEvents(ListingStep[None, tuple[int, Array]]):
    """Lists the good pixels that are not 0, among those that are `inside` the rings."""

    acts_on: ActsOn = "module"

    def __init__(self, inside: Array, mask: ArrayLike | None, mask_bits: int | None) -> None:
        super().__init__(mask=mask, mask_bits=mask_bits)
        self.inside = inside

    def tables_for(self, region: Region, stored: Stored) -> tuple[int, Array]:
        return self.first_pixel(region), packed(self.inside[region].reshape(1, -1))[0]

    def __call__(self, data: Array, mask: Array | None = None) -> Found:
        first, inside = self._part.tables
        lit, per_frame, bad = self.listed(data, mask, np.zeros(2, loop_dtype(data.dtype)), inside)
        return Found({"pixel": lit["pixel"] + first, "value": lit["value"].copy()}, per_frame, bad)


class _Frames(NamedTuple):
    """The events of some frames end to end, where each frame's begin, and the bad pixels."""

    bounds: Array
    pixel: Array
    value: Array
    bad: Array

    @classmethod
    def of(cls, lists: Sequence[FrameEvents], pixels: int) -> _Frames:
        pixel, value = zip(*(each.fields for each in lists), strict=True)
        if any(len(own) and not 0 <= own.min() <= own.max() < pixels for own in pixel):
            raise tm.DataError(f"A photon's pixel lies outside the frame's {pixels}.")
        return cls(
            np.cumsum([0, *map(len, pixel)]),
            np.concatenate(pixel, dtype=np.int32, casting="unsafe"),
            np.concatenate(value, dtype=np.float64),
            bad_pixels_in(lists),
        )

    def dense(self, order: Array, pixels: int) -> Array:
        """The values of the pixels in `order`, with NaN in the bad ones."""
        rows = np.empty((len(self.bad), len(order)), np.float32)
        for row, bad, start, stop in zip(
            rows, self.bad, self.bounds, self.bounds[1:], strict=False
        ):
            frame = np.bincount(self.pixel[start:stop], self.value[start:stop], pixels)
            row[:] = np.where(unpacked(bad, pixels), np.nan, frame)[order]
        return rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseTwoTime(TwoTime):
    """`TwoTime` for frames that are `FrameEvents`.

    Attributes
    ----------
    order
        The rings' pixels, ring after ring.
    ring_of
        For each flat pixel its ring, or -1. It is filled up to whole words of a bitmap.
    pixels
        The size of a frame.
    """

    order: Array
    ring_of: Array
    pixels: int

    def _correlations(self, a: Array, b: Array) -> Array:
        from .pair_loops import usable

        frames = _Frames.of(list(a) if b is a else [*b, *a], self.pixels)
        if not usable(*frames):
            frames = _tidied(frames, self.pixels)
        always_bad = np.bitwise_and.reduce(frames.bad, axis=0)
        varying = int(np.bitwise_count(frames.bad).sum())
        varying -= len(frames.bad) * int(np.bitwise_count(always_bad).sum())
        if len(frames.pixel) + varying <= _MOST_LISTED * len(frames.bad) * len(self.order):
            return self._from_pairs(frames, always_bad, len(a), len(b))
        dense = frames.dense(self.order, self.pixels)
        return super()._correlations(dense[-len(a) :], dense[: len(b)])

    def _from_pairs(self, frames: _Frames, always_bad: Array, a: int, b: int) -> Array:
        """The first `b` frames against the last `a`, which are all the same or all others."""
        from . import pair_loops as loops

        rings, first_of_a = len(self.bounds) - 1, len(frames.bad) - a
        pairs, singles = np.zeros((4, rings, a, b)), np.zeros((3, rings, len(frames.bad)))
        # Pixels that are always bad take no part in any pair.
        varying = np.bitwise_xor(frames.bad, always_bad, out=frames.bad)
        loops.add_pairs(frames[:3], varying, self.ring_of, b, first_of_a, (pairs, singles))
        lacking = np.zeros(rings + 1, np.int64)  # The last is for the pixels outside the rings.
        loops.count_by_ring(always_bad, self.ring_of, lacking)
        sizes = np.diff(self.bounds) - lacking[:-1]

        correlations = np.empty((rings, a, b))
        for ring, size in enumerate(sizes):
            products, of_b_lost, of_a_lost, both_bad = pairs[:, ring]
            total, bad, squares = singles[:, ring]
            if first_of_a == 0:  # Each pair has come in one order, and no event with itself.
                products = products + products.T + np.diag(squares)
                both_bad = both_bad + both_bad.T + np.diag(bad)
                of_a_lost = of_a_lost + of_b_lost.T
                of_b_lost = of_a_lost.T
            count = size - bad[first_of_a:, None] - bad[:b] + both_bad
            scale = (total[first_of_a:, None] - of_a_lost) * (total[:b] - of_b_lost)
            correlations[ring] = count * products / np.where(scale > 0, scale, np.nan)
        return correlations


def _tidied(frames: _Frames, pixels: int) -> _Frames:
    """A user's own list in the order of its pixels, without the events that are bad or NaN."""
    frame = np.arange(len(frames.bad)).repeat(np.diff(frames.bounds))
    word, bit = frames.pixel >> 6, np.uint64(1) << (frames.pixel & 63).astype(np.uint64)
    bad, is_nan = frames.bad.copy(), np.isnan(frames.value)
    np.bitwise_or.at(bad, (frame[is_nan], word[is_nan]), bit[is_nan])
    kept = np.flatnonzero(bad[frame, word] & bit == 0)
    kept = kept[np.argsort(frame[kept] * pixels + frames.pixel[kept], kind="stable")]
    bounds = frame[kept].searchsorted(np.arange(len(bad) + 1))
    return _Frames(bounds, frames.pixel[kept], frames.value[kept], bad)


def sparse_kernel(dense: TwoTime, members: Sequence[Array], pixels: int) -> SparseTwoTime:
    """The kernel for events, given that for dense frames and the flat pixels of each ring."""
    ring_of = np.full(pixels + -pixels % 64, -1, np.int32)
    for ring, own in enumerate(members):
        ring_of[own] = ring
    return SparseTwoTime(
        **vars(dense), order=np.concatenate(members), ring_of=ring_of, pixels=pixels
    )
