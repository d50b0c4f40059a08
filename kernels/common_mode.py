"""Subtracting the drift that the pixels of an ASIC share."""

from __future__ import annotations

from typing import Any

import numpy as np

import trainmap as tm

from ..functors.runtime.declared import fingerprinted
from .mask import Mask
from .pixels import Array, Stored, shown


@tm.jit
def _at_most(keys: Any, limit: Any) -> Any:
    count = np.int32(0)
    for p in range(len(keys)):
        count = np.int32(count + (keys[p] <= limit))
    return count


@tm.jit
def _median(values: Any, keys: Any, top: Any) -> Any:
    """`keys` is `values` seen as integers, and `top` the largest. Both are overwritten.

    Bisecting the keys has no branch that depends on a pixel, so it runs on whole vectors.
    """
    count = 0
    for p in range(len(keys)):
        x, key = values[p], keys[p]
        count += x == x
        keys[p] = (key ^ top if key < 0 else key) if x == x else top
    if not count:
        return np.nan
    narrow = np.empty(1, keys.dtype)
    low, high = -np.int64(top) - 1, np.int64(top)
    while low < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        narrow[0] = middle
        if _at_most(keys, narrow[0]) > (count - 1) // 2:
            high = middle
        else:
            low = middle + 1
    narrow[0] = low
    lower = upper = narrow[0]
    if _at_most(keys, lower) <= count // 2:
        upper = top
        for p in range(len(keys)):
            upper = min(upper, keys[p] if keys[p] > lower else top)
    keys[0] = lower ^ top if lower < 0 else lower
    first = np.float64(values[0])
    keys[0] = upper ^ top if upper < 0 else upper
    return (first + values[0]) / 2


@tm.jit
def _subtract_medians(
    images: Any, height: Any, width: Any, limit: Any, values: Any, keys: Any, top: Any
) -> None:
    for image in images:
        for y in range(0, image.shape[0], height):
            for x in range(0, image.shape[1], width):
                for line in range(height):
                    own, to = image[y + line, x : x + width], values[line * width :]
                    for p in range(width):
                        to[p] = own[p]
                values[0] = _median(values, keys, top)
                shift = values[0]
                if abs(shift) <= limit:
                    for line in range(height):
                        own = image[y + line, x : x + width]
                        for p in range(width):
                            own[p] -= shift


@fingerprinted("CommonMode", "block limit")
class CommonMode(Mask):
    """Subtracts from each ASIC the median of its good pixels. Bad pixels become NaN.

    Parameters
    ----------
    block
        The shape of an ASIC, or of any block that drifts as one, such as ``(1, 64)``.
    limit
        A median further from zero than this is taken for light, and stays. The default is half a
        photon for data in photons. None always subtracts.
    field, mask, mask_bits
        As for `LitPixels`.

    Examples
    --------
    >>> frames = np.array([[[0.25, 0.25, 1.25, 2, 2, 2]]])
    >>> next(iter(tm.trains(frames).apply_frames(kernels.CommonMode((1, 3)))))[2]
    array([[0., 0., 1., 2., 2., 2.]])
    """

    def __init__(
        self, block: tuple[int, int] = (64, 64), limit: float | None = 0.5, **masks: Any
    ) -> None:
        super().__init__(**masks)
        if np.shape(block) != (2,) or not all(n == int(n) > 0 for n in block):
            raise ValueError(f"block must be two positive integers, not {block!r}.")
        if limit is not None and not limit >= 0:
            raise ValueError(f"limit must be 0 or more, or None, not {limit}.")
        self.block = int(block[0]), int(block[1])
        self.limit = np.inf if limit is None else float(limit)

    def prepare(self, field: tm.Field, stored: Stored) -> None:
        if len(field.shape) < 2 or np.remainder(field.shape[-2:], self.block).any():
            raise tm.DataError(f"Blocks of {self.block} do not tile {shown(field)}.")

    def change(self, rows: Array) -> None:
        values = np.empty(self.block[0] * self.block[1], rows.dtype)
        keys = values.view(f"i{values.itemsize}")
        top = keys.dtype.type(np.iinfo(keys.dtype).max)
        images = rows.reshape(-1, *self.pixels.shape[-2:])
        _subtract_medians(images, *self.block, self.limit, values, keys, top)
