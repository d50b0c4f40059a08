"""Subtracting the drift that the pixels of an ASIC share."""

from __future__ import annotations

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ..pixels import ActsOn, Array, Name, Stored, shown
from ..units import InPhotons, checked_energy, one_photon
from .block_median import MedianRoom, key_of, median, room_for
from .mask import Mask

_HALF_A_PHOTON = InPhotons(0.5)


@tm.jit
def _subtract_medians(
    images: Array, bits: Array, height: int, width: int, limit: float, room: MedianRoom
) -> None:
    """`bits` is the memory of the images, seen as integers."""
    keys, top = room.keys, room.top
    for number in range(len(images)):
        image, words = images[number], bits[number]
        for y in range(0, image.shape[0], height):
            for x in range(0, image.shape[1], width):
                # Unsigned places spare the test for a negative index.
                left, count = np.uint64(x), np.uint64(width)
                for line in range(height):
                    row, first = np.uint64(y + line), np.uint64(line * width)
                    for p in range(count):
                        keys[first + p] = key_of(image[row, left + p], words[row, left + p], top)
                room.number[0] = median(room)
                shift = room.number[0]  # It is rounded to the images' type.
                if abs(shift) <= limit:
                    for line in range(height):
                        row = np.uint64(y + line)
                        for p in range(count):
                            image[row, left + p] -= shift


@suggests_options()
class CommonMode(Mask):
    """Subtracts from each ASIC the median of its good pixels. Bad pixels become NaN.

    Parameters
    ----------
    block
        The shape of an ASIC, or of any block that drifts as one, such as ``(1, 64)``.
    limit
        A median further from zero than this is taken for light, and stays. It is in the units of
        the data, and by default half a photon. None always subtracts.
    photon_energy
        In keV. It converts frames that are in keV or eV, or that state no units.
    field
        The field with the frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        Other bits of the field ``mask`` than those that the source counts, or 0 for none.

    Examples
    --------
    >>> frames = np.array([[[0.25, 0.25, 1.25, 2, 2, 2]]])
    >>> next(iter(tm.trains(frames).apply_frames(kernels.CommonMode((1, 3)))))[2]
    array([[0., 0., 1., 2., 2., 2.]])
    """

    acts_on: ActsOn = "module"
    _changes_values = True
    _band = 0  # If set, it can work on any run of whole bands of this many lines.

    def __init__(
        self,
        block: tuple[int, int] = (64, 64),
        limit: float | None = _HALF_A_PHOTON,
        *,
        photon_energy: float | None = None,
        field: Name | None = None,
        mask: ArrayLike | None = None,
        mask_bits: int | None = None,
    ) -> None:
        super().__init__(field=field, mask=mask, mask_bits=mask_bits)
        if np.shape(block) != (2,) or not all(length == int(length) > 0 for length in block):
            raise ValueError(f"block must be two positive integers, not {block!r}.")
        if limit is not None and not limit >= 0:
            raise ValueError(f"limit must be 0 or more, or None, not {limit}.")
        self.block = int(block[0]), int(block[1])
        self.limit = np.inf if limit is None else float(limit)
        self.goes_by_units = isinstance(limit, InPhotons)
        self.photon_energy = checked_energy(photon_energy, "limit", limit)

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        image = field.shape[-2:]
        if len(image) < 2 or image[0] % self.block[0] or image[1] % self.block[1]:
            raise tm.DataError(f"Blocks of {self.block} do not tile {shown(field)}.")
        bound = super().bind(field, stored)
        if self.goes_by_units:
            bound.limit *= one_photon(field, self.photon_energy, "CommonMode", "limit=")
        if field.modules is not None and len(field.shape) == 2:
            bound.acts_on = "frame"  # Each module is one line, so a block may span several.
        elif field.crops == () and self.block[0].bit_count() == 1:
            # The bands of all such steps in a chain lie within each other, so no tally overlaps.
            bound._band = self.block[0]
        return bound

    def change(self, frames: Array) -> None:
        room = room_for(self.block[0] * self.block[1], frames.dtype)
        images = frames.reshape(-1, *frames.shape[-2:])
        _subtract_medians(images, images.view(room.keys.dtype), *self.block, self.limit, room)
