"""The values of a field without those that its mask calls bad."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from ..runtime.arrays import Array, is_masked
from ..runtime.buffers import scratch
from ..runtime.jit import jit
from .align import beside, buffer_beside
from .column import Column, RowByRow, Selection, Values, crop
from .field import ALL_BITS, Name, Region
from .program import Buffer, Program

_STRIP_BYTES = 32
_ANY = np.uint32(ALL_BITS)
_NO_FLAGS = np.zeros((0, 0), np.uint8)


@jit
def _overwrite(rows: Array, words: Array, bits: np.uint32, filler: Any, flags: Array) -> bool:
    """Put `filler` where `words` has any of the `bits`, and tell whether it has.

    `words` has one row for all rows or one for each. `flags` notes the pixels, unless it is empty.
    """
    found, size, strip = False, rows.shape[1], _STRIP_BYTES // words.itemsize
    used = np.empty(size // strip + 1, np.int64)
    for i in range(len(rows)):
        row, word = rows[i], words[i % len(words)]
        # Most of a mask is zero, and the values there are not touched.
        for start in used[: _list_used(word[: size - size % strip].view(np.uint64), used)]:
            pixels = range(np.uint64(start * strip), np.uint64(min((start + 1) * strip, size)))
            for p in pixels:
                value, is_bad = row[p], np.uint32(word[p] & bits) != 0
                row[p] = filler if is_bad else value
                found |= is_bad
            if len(flags):
                for p in pixels:
                    flags[i, p] |= np.uint8(np.uint32(word[p] & bits) != 0)
    return found


@jit
def _list_used(wide: Array, used: Array) -> int:
    """List the strips that are not all 0, and the short one after them. It gives their number."""
    count, strips = np.uint64(0), len(wide) // 4
    for at in range(strips):
        used[count] = at  # It is kept only if it counts. A branch would often be mispredicted.
        seen = wide[4 * at] | wide[4 * at + 1] | wide[4 * at + 2] | wide[4 * at + 3]
        count += np.uint64(seen != 0)
    used[count] = strips
    return int(np.int64(count)) + 1


def as_words(mask: Array) -> Array:
    """A mask as plain uint32. True sets every bit, and so does a place where no mask was stored."""
    if mask.dtype.kind == "f":
        mask = np.ma.masked_invalid(mask).filled(-1).astype(np.int64)
    words = mask.astype(np.uint32, copy=False)
    if mask.dtype == bool:
        words = words * np.uint32(ALL_BITS)
    filled: Array = np.ma.filled(words, ALL_BITS) if is_masked(words) else words
    return filled


class ValidValues(RowByRow):
    """Rows with NaN in their bad pixels, or masked and 0 there in a type without NaN.

    Two of these are equal if they have the same inputs, so that all readers share the work.

    Parameters
    ----------
    mask
        The column of a mask that varies by row, if there is one.
    ids, names
        The train IDs, and the names of the two fields, for errors.
    with_fixed
        Whether `Field.bad_pixels` counts. A step may have that in its own tables.
    """

    def __init__(
        self,
        values: Column,
        mask: Column | None,
        ids: Array,
        names: tuple[Name, Name | None],
        with_fixed: bool,
    ) -> None:
        inputs = [values] if mask is None else [values, mask]
        known = all(column.counts is not None for column in inputs)
        field = dataclasses.replace(values.field, has_gaps=True)
        super().__init__(field, values.counts if known else None, inputs)
        self.mask = mask
        self.ids = ids
        self.names = names
        self.with_fixed = with_fixed
        self.sweep = values.sweep

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ValidValues):
            return False
        return (self.inputs, self.with_fixed) == (other.inputs, other.with_fixed)

    def __hash__(self) -> int:
        return hash(self.inputs)

    def read(self, selection: Selection) -> Values:
        rows, counts = selection.get(self.inputs[0])
        mask = None
        if self.mask is not None:
            mask = beside(selection, counts, self.mask, self.ids, self.names)
        return Values(self._without_bad(rows, mask, self._fixed()), counts)

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        values, fixed = self.inputs[0].buffer_in(program, selection), self._fixed()
        mask = None
        if self.mask is not None:
            mask = buffer_beside(program, selection, self.mask, self.ids, self.names)
            mask.is_taken_as_flags = (self.field.mask_bits or ALL_BITS) == ALL_BITS
        result = program.buffer(private=True)

        def leave_out(block: slice) -> None:
            words, owns_mask = (None, False) if mask is None else (mask.rows, mask.is_private)
            result.rows = self._without_bad(values.rows, words, fixed, values.is_private, owns_mask)

        program.add(leave_out)
        return result

    def narrow(self, region: Region) -> Column:
        mask = None if self.mask is None else crop(self.mask, region)
        values = crop(self.inputs[0], region)
        return ValidValues(values, mask, self.ids, self.names, self.with_fixed)

    def prepare(self) -> None:
        """Compile the loop, so that workers inherit it."""
        rows = np.zeros((0, *self.field.shape), self.field.dtype)
        for dtype in {bool, bool if self.mask is None else self.mask.field.dtype}:
            self._without_bad(rows, np.zeros(rows.shape, dtype), self._fixed())

    def _fixed(self) -> Array | None:
        """The field's bad pixels as one row of bytes."""
        if not self.with_fixed or self.field.bad_pixels is None:
            return None
        flags = np.broadcast_to(self.field.bad_pixels, self.field.shape)
        return flags.astype(np.uint8, order="C").reshape(1, -1)

    def _without_bad(
        self,
        rows: Array,
        mask: Array | None,
        fixed: Array | None,
        owns_rows: bool = False,
        owns_mask: bool = False,
    ) -> Array:
        """Rows that it owns are changed where they are, and so stay in the cache."""
        if rows.shape[1:] != self.field.shape:  # A step has given no rows.
            return rows
        flat = (len(rows), self.field.size)
        values = np.asarray(rows)
        if not (owns_rows and values.flags.carray):
            values = scratch(rows.shape, rows.dtype)
            values[...] = np.asarray(rows)

        reasons = [] if self.field.valid_range is None else self._beyond_range(values)
        if values is not rows and is_masked(rows):
            reasons.append((np.ma.getmaskarray(rows), _ANY))
        if mask is not None and not _repeats_zero(mask):
            if type(mask) is np.ndarray and mask.dtype == bool:
                reasons.append((mask, _ANY))
            else:
                reasons.append((as_words(mask), np.uint32(self.field.mask_bits or ALL_BITS)))
        if fixed is not None:
            reasons.append((fixed, _ANY))

        # A type without NaN needs a mask, and the given one serves if it has all the bad pixels.
        bad, flags = None, _NO_FLAGS
        if values.dtype.kind not in "fc" and reasons:
            bad = reasons[0][0]
            if not (owns_mask and len(reasons) == 1 and bad is mask and bad.dtype == bool):
                flags = scratch(flat, np.uint8)
                flags.fill(0)
                bad = flags.view(bool).reshape(values.shape)
        unsigned, filler = _bits_of_filler(values.dtype)
        target, found = values.reshape(flat).view(unsigned), False
        for words, bits in reasons:
            words = np.ascontiguousarray(words).reshape(len(words), flat[1])
            plain = words.view(np.uint8) if words.dtype == bool else words
            found |= _overwrite(target, plain, bits, filler, flags)
        return np.ma.MaskedArray(values, bad) if found and bad is not None else values

    def _beyond_range(self, values: Array) -> list[tuple[Array, np.uint32]]:
        low, high = self.field.valid_range or (-math.inf, math.inf)
        beyond = []
        if low > -math.inf:
            beyond.append(np.less(values, low, out=scratch(values.shape, bool)))
        if high < math.inf:
            beyond.append(np.greater(values, high, out=scratch(values.shape, bool)))
        return [(flags, _ANY) for flags in beyond]


@functools.cache
def _bits_of_filler(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], Any]:
    """NaN or 0 as an unsigned number. The loop moves bits, so it serves all types of one size."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    return unsigned, np.array(np.nan if dtype.kind in "fc" else 0, dtype).view(unsigned)[()]


def _repeats_zero(mask: Array) -> bool:
    """Whether a mask is a few zeros that were broadcast, as for frames that are all good."""
    if type(mask) is not np.ndarray or not mask.size or mask.strides[-1]:
        return False
    return not mask[tuple(slice(None) if stride else slice(1) for stride in mask.strides)].any()
