"""The base of the steps that leave out the pixels which their geometry marks as bad."""

from __future__ import annotations

from typing import Self

import numpy as np

import trainmap as tm

from ...geometry import Marks
from ..pixels import Array, Stored
from .pixel_step import PixelStep, Prepared, Tables

# The value with which a detector marks a bad pixel, and how far from it that reaches.
Dummy = tuple[np.float32, np.float32]


@tm.jit
def _blank_dummies(rows: Array, dummy: np.float32, reach: np.float32) -> None:
    for row in rows:
        for p in range(len(row)):
            value = row[p]
            row[p] = np.nan if abs(np.float32(value) - dummy) <= reach else value


class MarkedStep(PixelStep[Prepared, Tables]):
    """A geometry marks bad pixels by their values, or by the bits of a mask in the data files."""

    def _marks(self) -> tuple[Dummy | None, Marks | None]:
        """What the detector marks, and what the geometry's file does, once the step is bound."""
        raise NotImplementedError

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        bound = super().bind(field, stored)
        _, marks = bound._marks()
        if marks is not None and marks.stored_masks and "mask" not in bound.wants:
            bound.wants = (*bound.wants, "mask")  # No earlier step has known the geometry's bits.
        return bound

    def _reads_mask(self) -> bool:
        _, marks = self._marks()
        return super()._reads_mask() or (marks is not None and marks.bits is not None)

    @property
    def bad_bits(self) -> int:
        _, marks = self._marks()
        return (marks and marks.bits) or super().bad_bits

    def _with_bad_bits(self, mask: Array | None) -> Array | None:
        """The field ``mask``, in which any of `bad_bits` makes a pixel bad."""
        _, marks = self._marks()
        return mask if marks is None else marks.with_bad_bits(mask)

    def _marks_by_value(self) -> bool:
        dummy, marks = self._marks()
        return dummy is not None or (marks is not None and len(marks.flagged) > 0)

    def _blank_marked(self, rows: Array, span: slice = slice(None)) -> None:
        """Put NaN in the marked values of (row, pixel), which are this span of a flat frame."""
        dummy, marks = self._marks()
        if dummy is not None:
            _blank_dummies(rows, np.float32(dummy[0]), np.float32(dummy[1]))
        if marks is not None:
            marks.blank(rows, span)
