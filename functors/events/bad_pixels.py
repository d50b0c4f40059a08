"""Which pixels were bad in the frames behind events, so that they do not pass for dark ones.

A *bitmap* has a row of uint64 for each frame, in which bit k of word w is pixel ``64 * w + k``.

Masks mostly repeat, so a train keeps only their *changes*, as rows of ``(place, pixel, bits)``. It
begins without bad pixels. From the frame at that place on, each set bit k turns ``pixel + k`` from
good to bad, or back. The rows name their frames, so they still hold after a choice of frames.
"""

from __future__ import annotations

import numpy as np

from ..columns.field import Field
from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.buffers import scratch

CHANGES = Field((3,), np.dtype(np.int64), framed=True, mask_bits=0)
NO_CHANGES = np.empty((0, 3), np.int64)
_BYTES_AT_ONCE = 1 << 18


def words_for(pixels: int) -> int:
    return -(-pixels // 64)


def packed(flags: Array) -> Array:
    """The bitmap of bools of (frame, pixel)."""
    bitmap = np.zeros((len(flags), words_for(flags.shape[1])), np.uint64)
    octets = np.packbits(flags, axis=1, bitorder="little")
    bitmap.view(np.uint8)[:, : octets.shape[1]] = octets
    return bitmap


def unpacked(bitmap: Array, pixels: int) -> Array:
    """Undo `packed`, for all rows or for one."""
    return np.unpackbits(bitmap.view(np.uint8), axis=-1, count=pixels, bitorder="little").view(bool)


class ChangeFinder:
    """Finds the changes in one module block by block, so that no train's bitmap is held.

    `begins_train` has a flag for each frame. In `found`, a frame's number stands for its place.
    """

    def __init__(self, first_pixel: int, begins_train: Array) -> None:
        self.found = [NO_CHANGES]
        self._first_pixel = first_pixel
        self._begins_train = begins_train
        self._waiting: list[Array] = []
        self._last: Array | None = None

    def add(self, bitmap: Array, block: slice) -> None:
        """Take the next block. Small ones are worked on together, which saves calls."""
        self._waiting.append(bitmap)
        is_last = block.stop == len(self._begins_train)
        if not is_last and len(self._waiting) * bitmap.nbytes < _BYTES_AT_ONCE:
            return
        # The first row is the frame before these, which is not looked at where a train begins.
        before = bitmap[:1] if self._last is None else self._last
        rows = np.concatenate([before, *self._waiting])
        self._waiting, self._last = [], bitmap[-1:]
        start = block.stop - (len(rows) - 1)
        begins = self._begins_train[start : block.stop]
        differs = rows[1:] != rows[:-1]
        differs[begins] = rows[1:][begins] != 0
        frame, word = np.divmod(differs.reshape(-1).nonzero()[0], rows.shape[1])
        bits = rows[frame + 1, word] ^ (rows[frame, word] * ~begins[frame])
        columns = [start + frame, self._first_pixel + 64 * word, bits.view(np.int64)]
        self.found.append(np.stack(columns, axis=1))


def by_place(changes: Array, places: Array, pixels: int) -> Array:
    """A train's changes, given them with its frames' positions for their `places`."""
    if (places[1:] < places[:-1]).any():  # A kernel has put the frames in another order.
        order, positions = places.argsort(kind="stable"), np.arange(len(places))
        finder = ChangeFinder(0, positions == 0)
        finder.add(bitmap_of(changes, positions, pixels)[order], slice(0, len(places)))
        changes, places = finder.found[-1], places[order]
    return np.column_stack([places[changes[:, 0]], changes[:, 1:]])


def bitmap_of(changes: Array, places: Array, pixels: int) -> Array:
    """The bitmap of one train's frames at these places."""
    place, pixel, bits = np.asarray(changes).T
    if len(pixel) and not 0 <= pixel.min() <= pixel.max() < pixels:
        raise DataError(f"The events' list of bad pixels goes beyond the frame's {pixels} pixels.")
    rising, rank = np.unique(places, return_inverse=True)
    # The last row takes the changes after the last frame, and the last column what is shifted out.
    width = words_for(pixels) + 1
    bitmap = scratch((len(rising) + 1, width), np.uint64)
    bitmap.fill(0)
    at = rising.searchsorted(place) * width + (pixel >> 6)
    bits, shift = bits.astype(np.uint64), (pixel & 63).astype(np.uint64)
    np.bitwise_xor.at(bitmap.reshape(-1), at, bits << shift)
    if shift.any():  # A module begins within a word.
        np.bitwise_xor.at(bitmap.reshape(-1), at + 1, bits >> (np.uint64(64) - shift))
    for frame in range(1, len(rising)):
        bitmap[frame] ^= bitmap[frame - 1]
    return bitmap[:-1, :-1] if np.array_equal(rising, places) else bitmap[rank, :-1]
