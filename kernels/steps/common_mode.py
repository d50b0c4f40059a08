"""Subtracting the drift that the pixels of an ASIC share."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ..pixels import ActsOn, Array, Name, Stored, shown
from .mask import Mask


@tm.jit
def _count_at_most(keys: Array, limit: np.integer[Any]) -> np.int32:
    count = np.int32(0)
    for p in range(len(keys)):
        count = np.int32(count + (keys[p] <= limit))
    return count


@tm.jit
def _median(values: Array, keys: Array, top: np.integer[Any]) -> float:
    """The median of the values that are not NaN. They are overwritten.

    `keys` is the same memory seen as integers, and `top` the largest such integer. Bisecting the
    keys has no branch that depends on a pixel, so it runs on whole vectors.
    """
    # Flipping the bits of negative floats makes the keys rise with the values. NaN goes last.
    count = 0
    for p in range(len(keys)):
        value, key = values[p], keys[p]
        count += value == value
        keys[p] = (key ^ top if key < 0 else key) if value == value else top
    if not count:
        return np.nan

    narrow = np.empty(1, keys.dtype)  # Passing a number through it gives it the keys' type.
    low, high = -np.int64(top) - 1, np.int64(top)
    while low < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)  # Their sum could overflow.
        narrow[0] = middle
        if _count_at_most(keys, narrow[0]) > (count - 1) // 2:
            high = middle
        else:
            low = middle + 1
    narrow[0] = low
    lower = upper = narrow[0]

    if _count_at_most(keys, lower) <= count // 2:  # The median lies between two different values.
        upper = top
        for p in range(len(keys)):
            upper = min(upper, keys[p] if keys[p] > lower else top)

    # Turn the two keys back into values.
    keys[0] = lower ^ top if lower < 0 else lower
    first = np.float64(values[0])
    keys[0] = upper ^ top if upper < 0 else upper
    return float((first + values[0]) / 2)


@tm.jit
def _subtract_medians(
    images: Array,
    height: int,
    width: int,
    limit: float,
    values: Array,
    keys: Array,
    top: np.integer[Any],
) -> None:
    """`values` has room for one block. `_median` describes `keys` and `top`."""
    for image in images:
        for y in range(0, image.shape[0], height):
            for x in range(0, image.shape[1], width):
                for line in range(height):
                    own, to = image[y + line, x : x + width], values[line * width :]
                    for p in range(width):
                        to[p] = own[p]
                values[0] = _median(values, keys, top)
                shift = values[0]  # It is rounded to the images' type.
                if abs(shift) <= limit:
                    for line in range(height):
                        own = image[y + line, x : x + width]
                        for p in range(width):
                            own[p] -= shift


@suggests_options()
class CommonMode(Mask):
    """Subtracts from each ASIC the median of its good pixels. Bad pixels become NaN.

    Parameters
    ----------
    block
        The shape of an ASIC, or of any block that drifts as one, such as ``(1, 64)``.
    limit
        A median further from zero than this is taken for light, and stays. The default is half a
        photon for data in photons. None always subtracts.
    field
        The field with the frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        The bits of the ``mask`` field that make a pixel bad: by default all, and 0 to leave the
        field unread. After `Mask`, `Correct`, `CommonMode` or `Photons` the default is 0.

    Examples
    --------
    >>> frames = np.array([[[0.25, 0.25, 1.25, 2, 2, 2]]])
    >>> next(iter(tm.trains(frames).apply_frames(kernels.CommonMode((1, 3)))))[2]
    array([[0., 0., 1., 2., 2., 2.]])
    """

    acts_on: ActsOn = "module"

    def __init__(
        self,
        block: tuple[int, int] = (64, 64),
        limit: float | None = 0.5,
        *,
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

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        image = field.shape[-2:]
        if len(image) < 2 or image[0] % self.block[0] or image[1] % self.block[1]:
            raise tm.DataError(f"Blocks of {self.block} do not tile {shown(field)}.")
        bound = super().bind(field, stored)
        if field.modules is not None and len(field.shape) == 2:
            bound.acts_on = "frame"  # Each module is one line, so a block may span several.
        return bound

    def change(self, frames: Array) -> None:
        values = np.empty(self.block[0] * self.block[1], frames.dtype)
        keys = values.view(f"i{values.itemsize}")
        top = keys.dtype.type(np.iinfo(keys.dtype).max)
        images = frames.reshape(-1, *self.pixels.shape[-2:])
        _subtract_medians(images, *self.block, self.limit, values, keys, top)
