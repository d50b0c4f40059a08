"""A frame's pixels in the order of their rings about the beam.

A ring's mean and deviation take up to five passes. So its pixels are first copied side by side,
where each pass is a few vector operations in the CPU's fastest cache. One ring alone would use a
single pixel of most cache lines, so neighbouring rings are copied together, as a *band*::

    frame, in its own order          band
    . . a b c . . c b a . .    ->    a a a a . . . | b b b b . . . | c c c c . . .
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..pixels import Array

LANES = 16
# A value beyond this is no signal, and its square would overflow the sums. It counts as bad.
LARGEST = np.float32(1e15)
_BAND = 1 << 15  # The values of a band, apart from its last ring.


class RingTables(NamedTuple):
    """The rings that have pixels, laid end to end. Each is padded to a multiple of `LANES`.

    Attributes
    ----------
    starts, pixels
        Where each ring begins in that row, and the flat index in a frame of each entry.
    first_rings, first_sources
        Where each band begins among the rings, and in `sources`.
    sources, targets
        The flat indices of each band's pixels in rising order, and their places in the band.
    longest
        The length of the longest band.
    """

    starts: Array
    pixels: Array
    first_rings: Array
    first_sources: Array
    sources: Array
    targets: Array
    longest: int


def ring_tables(radii: Array, good: Array) -> RingTables:
    """For the `good` pixels of a frame, which lie so many pixels from the beam."""
    flat = np.flatnonzero(good).astype(np.uint32)
    rounded = np.rint(radii.reshape(-1)[flat])
    by_ring = np.argsort(rounded, kind="stable")
    _, counts = np.unique(rounded[by_ring], return_counts=True)
    firsts = np.append(0, counts.cumsum())
    starts = np.append(0, (-(-counts // LANES) * LANES).cumsum())
    places = np.empty(len(flat), np.int64)
    places[by_ring] = np.arange(len(flat)) + (starts - firsts)[:-1].repeat(counts)
    pixels = np.zeros(starts[-1], np.uint32)
    pixels[places] = flat

    _, first_rings = np.unique(starts[:-1] // _BAND, return_index=True)
    first_rings = np.append(first_rings, len(counts))
    origins = starts[first_rings]
    bands = origins.searchsorted(places, "right") - 1
    by_band = np.argsort(bands, kind="stable")
    longest = int(np.diff(origins).max())
    small = np.uint16 if longest <= 1 << 16 else np.uint32
    targets = (places - origins[bands])[by_band].astype(small)
    return RingTables(
        starts, pixels, first_rings, firsts[first_rings], flat[by_band], targets, longest
    )
