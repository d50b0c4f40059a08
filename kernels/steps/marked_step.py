"""The base of the steps that leave out the pixels which their geometry marks as bad."""

from __future__ import annotations

import copy
import dataclasses
from typing import Self

import numpy as np

import trainmap as tm

from ...functors.columns.bundle import Bundle
from ...functors.steps.uncorrected import UNCORRECTED, corrected_from, with_uncorrected
from ...geometry import Marks
from ..pixels import Array, Name, Stored, flat, floating, stored_dtype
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
    """A geometry marks bad pixels by their values, or by the bits of a mask in the data files.

    The values are those of the file, so after a correction the step gets those too.
    """

    _before_correction: tm.Field | None = None
    _gets_uncorrected = False

    def _rearranged(self, bundle: Bundle, name: Name) -> tuple[Self, Bundle]:
        step = copy.copy(self)
        step._before_correction = corrected_from(bundle, name)
        if step._before_correction is None:
            return self, bundle
        both = with_uncorrected(bundle, name)
        step._gets_uncorrected = both is not None
        return step, both or bundle

    def _marks(self) -> tuple[Dummy | None, Marks | None]:
        """What the detector marks, and what the geometry's file does, once the step is bound."""
        raise NotImplementedError

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        before = self._before_correction
        if before is not None:
            field = dataclasses.replace(field, stored_dtype=stored_dtype(before))
        bound = super().bind(field, stored)
        bound._gets_uncorrected &= bound._has_value_marks()
        if bound._gets_uncorrected:
            bound.needs = (*bound.needs, UNCORRECTED)
        # A file that states its valid range has put the marked pixels into the field's mask.
        elif before is not None and before.valid_range is None and bound._has_value_marks():
            raise tm.DataError(
                "The geometry marks bad pixels by their stored values, which a correction has "
                "changed. Put Correct, CommonMode and Photons right before this step, after "
                "any choice of trains, frames or pixels."
            )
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

    def _has_value_marks(self) -> bool:
        dummy, marks = self._marks()
        return dummy is not None or (marks is not None and len(marks.flagged) > 0)

    def _marks_by_value(self) -> bool:
        """Whether the values that the step is given can mark a pixel."""
        return self._before_correction is None and self._has_value_marks()

    def _without_marked(
        self, data: Array, uncorrected: Array | None, span: slice = slice(None)
    ) -> Array:
        """Corrected frames, with NaN where their stored values were marks."""
        if uncorrected is None:
            return data
        values = flat(uncorrected)
        values = values.astype(floating(values.dtype))
        self._blank(values, span)
        return np.where(np.isnan(values).reshape(data.shape), data.dtype.type(np.nan), data)

    def _blank_marked(self, rows: Array, span: slice = slice(None)) -> None:
        """Put NaN in the marked values of (row, pixel), which are this span of a flat frame."""
        if self._marks_by_value():
            self._blank(rows, span)

    def _blank(self, rows: Array, span: slice) -> None:
        dummy, marks = self._marks()
        if dummy is not None:
            _blank_dummies(rows, np.float32(dummy[0]), np.float32(dummy[1]))
        if marks is not None:
            marks.blank(rows, span)
