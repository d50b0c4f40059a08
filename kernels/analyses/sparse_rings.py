"""The rings of `xpcs` as events: only their pixels with photons, and their bad pixels.

At a photon in a hundred pixels, a product of two frames is nearly all zeros. Here only the pixels
that both frames list are multiplied. The values are whole numbers, so every sum is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.events.lists import FrameEvents
from ..pixels import ActsOn, Array, Region, Stored
from ..steps.masking import Flags
from ..steps.pixel_step import PixelStep
from ..steps.sparse import flagged_places

# An event's place among the rings' pixels, ring after ring, and its value or NaN.
FIELDS = ("slot", "value")


def slots_of(order: Array, pixels: tm.Field) -> Array:
    """For each pixel its place in `order`, or -1."""
    slots = np.full(pixels.size, -1, np.int32)
    slots[order] = np.arange(len(order))
    return slots.reshape(pixels.shape)


@tm.jit
def _list_rings(
    rows: Array, flags: Flags, bits: np.uint32, marked: Array, slots: Array
) -> tuple[Array, Array, Array]:
    frame, slot = np.empty(len(marked), np.int32), np.empty(len(marked), np.int32)
    value = np.empty(len(marked), np.float64)
    row, start, found = 0, 0, 0
    for at in marked:
        while at >= start + rows.shape[1]:
            row, start = row + 1, start + rows.shape[1]
        pixel = at - start
        if slots[pixel] >= 0:
            is_bad = len(flags) > 0 and flags[row % len(flags), pixel] & bits != 0
            frame[found], slot[found] = row, slots[pixel]
            value[found] = np.nan if is_bad else rows[row, pixel]
            found += 1
    return frame[:found], slot[:found], value[:found]


class RingEvents(PixelStep[Array, Array]):
    """Lists the pixels of the rings that are bad or not 0."""

    acts_on: ActsOn = "module"

    def __init__(self, order: Array, mask: ArrayLike | None, mask_bits: int | None) -> None:
        super().__init__(mask=mask, mask_bits=mask_bits)
        self.order = order

    def prepare(self, field: tm.Field, stored: Stored) -> Array:
        return slots_of(self.order, field)

    def tables_for(self, region: Region, stored: Stored) -> Array:
        return self.binding.prepared[region].reshape(-1)

    def __call__(self, data: Array, mask: Array | None = None) -> dict[str, Array]:
        rows, flags, bits = self._part.masking.rows_and_flags(data, mask)
        marked = rows != 0
        if len(flags):
            marked |= flags != 0
        found = _list_rings(
            rows, flags, bits, flagged_places(marked.reshape(-1)), self._part.tables
        )
        return dict(zip(("frame", *FIELDS), found, strict=True))


class ListedPhotons(tm.Step):
    """Gives the events of a photon list the `FIELDS`. Those outside the rings get the slot -1."""

    def __init__(self, slots: Array) -> None:
        self.slots = slots.reshape(-1)

    def __call__(self, data: dict[str, Array]) -> dict[str, Array]:
        pixel, photons = data.values()
        if len(pixel) and not 0 <= pixel.min() <= pixel.max() < len(self.slots):
            raise tm.DataError(f"A photon's pixel lies outside the frame's {len(self.slots)}.")
        return dict(zip(FIELDS, (self.slots[pixel], photons.astype(np.float64)), strict=True))


class Train(NamedTuple):
    """The events of so many frames, end to end."""

    frames: int
    frame: Array
    slot: Array
    value: Array

    @classmethod
    def of(cls, lists: Sequence[FrameEvents]) -> Train:
        slot = np.concatenate([np.empty(0, np.int32), *(each.fields[0] for each in lists)])
        value = np.concatenate([np.empty(0), *(each.fields[1] for each in lists)])
        sizes = [len(each.fields[0]) for each in lists]
        frame = np.arange(len(lists), dtype=np.int32).repeat(sizes)
        if (inside := slot >= 0).all():
            return cls(len(lists), frame, slot, value)
        return cls(len(lists), frame[inside], slot[inside], value[inside])

    def dense(self, pixels: int) -> Array:
        rows = np.zeros((self.frames, pixels), np.float32)
        np.add.at(rows, (self.frame, self.slot), self.value.astype(np.float32))
        return rows


@tm.jit
def _by_pixel(frames: int, slot: Array, value: Array, pixels: int) -> tuple[Array, Array, Array]:
    """A counting sort: where each pixel's events begin, their order, and the always bad pixels."""
    first, holes = np.zeros(pixels + 2, np.int32), np.zeros(pixels, np.int32)
    for e in range(len(slot)):
        first[slot[e] + 2] += 1
        if np.isnan(value[e]):
            holes[slot[e]] += 1
    for p in range(pixels):
        first[p + 2] += first[p + 1]
    order = np.empty(len(slot), np.int32)
    for e in range(len(slot)):
        order[first[slot[e] + 1]] = e
        first[slot[e] + 1] += 1
    return first, order, holes == frames


@tm.jit
def _add_frames(frame: Array, slot: Array, value: Array, ring: Array, out: Array) -> None:
    """`out` gets the sum and the number of bad pixels, for each ring and frame."""
    for e in range(len(slot)):
        if ring[slot[e]] >= 0:
            is_bad = np.isnan(value[e])
            out[int(is_bad), ring[slot[e]], frame[e]] += 1.0 if is_bad else value[e]


@tm.jit
def _add_pairs(
    a: tuple[Array, Array, Array], b: tuple[Array, Array], first: Array, ring: Array, out: Array
) -> None:
    """Over the pixels that two frames both list, `out` gets four sums for each ring and pair.

    They are the products, what b has where a is bad, what a has where b is bad, and the pixels
    that are bad in both. The events of `b` are in the order of their pixels.
    """
    (a_frame, a_slot, a_value), (b_frame, b_value) = a, b
    for e in range(len(a_slot)):
        pixel = a_slot[e]
        if ring[pixel] < 0:
            continue
        a_bad = np.isnan(a_value[e])
        x = 1.0 if a_bad else a_value[e]
        for other in range(first[pixel], first[pixel + 1]):
            b_bad = np.isnan(b_value[other])
            y = 1.0 if b_bad else b_value[other]
            out[int(a_bad) + 2 * int(b_bad), ring[pixel], a_frame[e], b_frame[other]] += x * y


def correlate(a: Train, b: Train, bounds: Sequence[int]) -> Array:
    """``n * sum(a * b) / (sum(a) * sum(b))`` over the n good pixels, by ring, frame and frame."""
    rings, sizes = len(bounds) - 1, np.diff(bounds)
    first, order, always_bad = _by_pixel(b.frames, b.slot, b.value, bounds[-1])
    ring = np.arange(rings, dtype=np.int32).repeat(sizes)
    sizes = sizes - np.bincount(ring[always_bad], minlength=rings)
    ring[always_bad] = -1  # They take no part in any pair.

    of_a, of_b = np.zeros((2, rings, a.frames)), np.zeros((2, rings, b.frames))
    _add_frames(a.frame, a.slot, a.value, ring, of_a)
    _add_frames(b.frame, b.slot, b.value, ring, of_b)
    pairs = np.zeros((4, rings, a.frames, b.frames))
    _add_pairs((a.frame, a.slot, a.value), (b.frame[order], b.value[order]), first, ring, pairs)

    (sum_a, bad_a), (sum_b, bad_b) = of_a[..., :, None], of_b[..., None, :]
    products, lost_of_b, lost_of_a, bad_in_both = pairs
    count = sizes[:, None, None] - bad_a - bad_b + bad_in_both
    scale = (sum_a - lost_of_a) * (sum_b - lost_of_b)
    return np.asarray(count * products / np.where(scale > 0, scale, np.nan))
