"""The bad pixels that a geometry file defines by their values, or by the bits of a stored mask."""

from __future__ import annotations

import dataclasses

import numpy as np

from ..functors.errors import DataError
from ..functors.runtime.arrays import Array
from ..functors.runtime.jit import jit
from .panels import Panels, StoredMask


@jit
def _blank_between(rows: Array, lows: Array, highs: Array) -> None:
    """The bounds are one pair for each pixel, or one for all."""
    for row in rows:
        if len(lows) == 1:
            low, high = lows[0], highs[0]
            for p in range(len(row)):
                value = row[p]
                row[p] = np.nan if (low <= value) & (value <= high) else value
        else:
            for p in range(len(row)):
                value = row[p]
                row[p] = np.nan if (lows[p] <= value) & (value <= highs[p]) else value


@dataclasses.dataclass(frozen=True, eq=False)
class Marks:
    """How to tell the bad pixels of each frame.

    Attributes
    ----------
    flagged
        The ranges of values that mark a bad pixel, as (range, low or high, pixel). The last axis
        has length 1 if all pixels agree.
    stored_masks
        What the field ``mask`` stands for.
    """

    flagged: Array
    stored_masks: tuple[StoredMask, ...]

    @classmethod
    def of(cls, panels: Panels, places: Array, *, with_stored_masks: bool) -> Marks | None:
        """For the pixels at these places of pyFAI's image. None if the file defines no marks."""
        flagged = [panel.flagged for panel in panels.panels]
        table = np.full((max(map(len, flagged)), 2, len(flagged)), np.nan)
        for number, own in enumerate(flagged):
            table[: len(own), :, number] = np.reshape(own, (-1, 2))
        owners = [0] if len(set(flagged)) == 1 else panels.owners.flat[places]
        stored_masks = panels.stored_masks if with_stored_masks else ()
        if not len(table) and not stored_masks:
            return None
        return cls(np.ascontiguousarray(table[..., owners]), stored_masks)

    def blank(self, rows: Array, span: slice = slice(None)) -> None:
        """Put NaN in the flagged values of (row, pixel), which are this span of a flat frame."""
        for lows, highs in self.flagged:
            own = span if len(lows) > 1 else slice(None)
            _blank_between(rows, lows[own], highs[own])

    @property
    def bits(self) -> int | None:
        """The bits of `with_bad_bits` that make a pixel bad, if the file says."""
        return next((mask.good_bits | mask.bad_bits for mask in self.stored_masks), None)

    def with_bad_bits(self, mask: Array | None) -> Array | None:
        """The field ``mask``, with the good bits inverted so that any set bit is a bad one."""
        if not self.stored_masks:
            return mask
        first, *others = self.stored_masks
        if mask is None:
            raise DataError(first.lacking)
        if others:
            raise DataError(
                f"The geometry names the masks {first.location} and {others[0].location} with "
                "different bits, but the source has one field mask. Give its mask_bits=."
            )
        if not first.good_bits or mask.dtype.kind not in "biu":
            return mask
        inverted: Array = mask.astype(np.uint32) ^ np.uint32(first.good_bits)
        return inverted
