"""Turning bad pixels into NaN."""

from __future__ import annotations

from typing import Self

from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.columns.program import Buffer, Program
from ...functors.runtime.public import suggests_options
from ..pixels import ActsOn, Array, Name, Stored, cleaned_field, stored_dtype
from .pixel_step import PixelStep


@suggests_options()
class Mask(PixelStep[None, None]):
    """Replaces the frames by floats with NaN in the bad pixels.

    Parameters
    ----------
    field
        The field with the frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        Other bits of the field ``mask`` than those that the source counts, or 0 for none.

    Examples
    --------
    >>> bits = np.array([[0, 1, kernels.BadPixel.NON_STANDARD_SIZE]], np.uint32)
    >>> source = tm.trains({"data": np.ones((1, 3)), "mask": bits})
    >>> masked = source.apply_frames(kernels.Mask(~kernels.BadPixel.NON_STANDARD_SIZE))
    >>> next(iter(masked))[2]["data"]
    array([ 1., nan,  1.])
    """

    acts_on: ActsOn = "pixel"

    def __init__(
        self,
        mask_bits: int | None = None,
        *,
        field: Name | None = None,
        mask: ArrayLike | None = None,
    ) -> None:
        super().__init__(field=field, mask=mask, mask_bits=mask_bits)

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        bound = super().bind(field, stored)
        has_own = any(
            each is not None for each in (bound.mask, field.bad_pixels, field.valid_range)
        )
        if type(self) is Mask and not has_own and "mask" in bound.wants:
            bound.needs = ("mask",)  # Without it, this step would do nothing and not say so.
        return bound

    def __call__(self, data: Array, mask: Array | None = None) -> Array:
        frames = self._part.masking.cleaned(data, mask).reshape(data.shape)
        self.change(frames)
        return frames

    def _emit(self, program: Program, data: Buffer, **beside: Buffer | None) -> Buffer:
        """Frames that no other op reads are changed where they are, and so stay in the cache."""
        result, mask = program.buffer(private=True), beside.get("mask")

        def clean(block: slice) -> None:
            rows = data.rows
            words = None if mask is None else mask.rows
            frames = self._part.masking.cleaned(rows, words, private=data.is_private)
            result.rows = frames.reshape(rows.shape)
            self.change(result.rows)

        program.add(clean)
        return result

    def change(self, frames: Array) -> None:
        """What a subclass does to the masked copy, in place."""

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        keeps_values = type(self) is Mask
        stored = stored_dtype(self.pixels) if keeps_values else None
        return cleaned_field(self.pixels, field.dtype, self.pixels.units, stored)
