"""Which pixels were bad in the frames behind events, so that they do not pass for dark ones.

A *bitmap* has a row of uint64 for each frame, in which bit k of word w is pixel ``64 * w + k``.

Masks mostly repeat, so a train keeps only their *changes*, as rows of ``(place, pixel, bits)``. It
begins without bad pixels. From the frame at that place on, each set bit k turns ``pixel + k`` from
good to bad, or back. The rows name their frames, so they still hold after a choice of frames.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..columns.field import Field
from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.buffers import scratch

CHANGES = Field((3,), np.dtype(np.int64), framed=True, mask_bits=0)
NO_CHANGES = np.empty((0, 3), np.int64)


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


def changes_of(modules: Sequence[Array], module_size: int, places: Array) -> Array:
    """The changes in one train, given each module's bitmap and the places of the frames."""
    if (places[1:] < places[:-1]).any():
        order = places.argsort(kind="stable")
        modules, places = [bitmap[order] for bitmap in modules], places[order]
    lists = [NO_CHANGES]
    for module, bitmap in enumerate(modules):
        differs = bitmap != 0
        np.not_equal(bitmap[1:], bitmap[:-1], out=differs[1:])
        frame, word = np.divmod(np.flatnonzero(differs), bitmap.shape[1])
        bits = bitmap[frame, word] ^ np.where(frame > 0, bitmap[frame - 1, word], np.uint64(0))
        pixel = module * module_size + 64 * word
        lists.append(np.stack([places[frame], pixel, bits.view(np.int64)], axis=1))
    return np.concatenate(lists)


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
