"""Turning bad pixels into NaN."""

from __future__ import annotations

from typing import Any, Self

import trainmap as tm

from ..functors.runtime.declared import fingerprinted
from .pixel_step import PixelStep
from .pixels import Array, Cleaned, Stored


@fingerprinted("Mask")
class Mask(PixelStep):
    """Replaces the frames by floats with NaN in the bad pixels, which reducers then leave out.

    Parameters
    ----------
    mask_bits, field, mask
        As for `LitPixels`.

    Examples
    --------
    >>> bits = np.array([[0, 1, kernels.BadPixel.NON_STANDARD_SIZE]], np.uint32)
    >>> source = tm.trains({"data": np.ones((1, 3)), "mask": bits})
    >>> masked = source.apply_frames(kernels.Mask(~kernels.BadPixel.NON_STANDARD_SIZE))
    >>> next(iter(masked))[2]["data"]
    array([ 1., nan,  1.])
    """

    def __init__(self, mask_bits: int | None = None, **masks: Any) -> None:
        super().__init__(mask_bits=mask_bits, **masks)

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        bound = super().bind(field, stored)
        if type(self) is Mask and self.mask is None and "mask" in bound.wants:
            bound.needs = ("mask",)  # Without it, this step would do nothing and not say so.
        return bound

    def __call__(self, data: Array, mask: Array | None = None) -> Array:
        rows = self.cleaned(data, mask)
        self.change(rows)
        return rows.reshape(data.shape)

    def change(self, rows: Array) -> None:
        """What a subclass does to the masked copy, in place."""

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return Cleaned.of(self.pixels, dtype=field.dtype)
