"""Telling a compiled loop which pixels of a block are bad."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import trainmap as tm

from ...functors.columns.program import Buffer
from ...functors.columns.valid import as_words
from ..pixels import ALL_BITS, Array, flat, floating

Flags = NDArray[np.uint32] | NDArray[np.uint8]

NO_FLAGS: Flags = np.zeros((0, 0), np.uint32)
_ANY_BIT = np.uint32(ALL_BITS)
_ALL, _FIRST = slice(None), slice(1)


@tm.jit
def blank(rows: Array, flags: Flags, bits: np.uint32, out: Array) -> None:
    """Copy rows to `out`, with NaN in the flagged pixels."""
    for i in range(len(rows)):
        row, to = rows[i], out[i]
        if len(flags):
            flag = flags[i % len(flags)]
            for p in range(len(row)):
                value = row[p]
                to[p] = np.nan if flag[p] & bits else value
        else:
            for p in range(len(row)):
                to[p] = row[p]


@dataclasses.dataclass(frozen=True)
class Masking:
    """What makes a pixel bad in one region of the frames.

    Attributes
    ----------
    fixed
        The user's fixed mask as (1, pixel), or `NO_FLAGS`.
    bits
        The bits of the stored mask that count.
    dtype
        The type of rows that a loop can take as they are.
    has_planes
        Whether the rows are raw, with an axis of planes before the image. The first is the signal.
    """

    fixed: Flags
    bits: np.uint32
    dtype: np.dtype[Any]
    has_planes: bool

    def rows_and_flags(self, data: Array, mask: Array | None) -> tuple[Array, Flags, np.uint32]:
        """Combine the fixed mask, the stored mask and the data's own, for a compiled loop.

        This runs for every block, so the usual cases call no other Python function.

        Returns
        -------
        rows
            The data as contiguous (row, value).
        flags
            Integers of shape (n, pixel). n is 0 if nothing is masked, 1 if one mask serves all
            frames, and otherwise the number of frames.
        bits
            A pixel is bad where ``flags & bits`` is not 0.
        """
        is_plain = type(data) is np.ndarray
        if is_plain and data.dtype == self.dtype and data.flags.c_contiguous:
            rows = data.reshape(len(data), math.prod(data.shape[1:]))
        else:
            rows = flat(data)

        # A detector without a stored mask has a broadcast one, which only flags absent modules.
        if type(mask) is np.ndarray and mask.shape == data.shape and mask.dtype.kind in "biu":
            if not any(mask.strides):
                mask = mask if mask.size and mask.item(0) else None
            elif not mask.strides[-1]:
                each_value_once = []
                for stride in mask.strides:
                    each_value_once.append(_ALL if stride else _FIRST)
                if not np.logical_or.reduce(mask[tuple(each_value_once)], axis=None):
                    mask = None
            elif is_plain and mask.dtype == np.uint32 and mask.flags.c_contiguous:
                is_the_only_mask = not len(self.fixed)
                if is_the_only_mask and not self.has_planes:
                    return rows, mask.reshape(rows.shape), self.bits

        if not is_plain and mask is None and not len(self.fixed) and not self.has_planes:
            return rows, flat(np.ma.getmaskarray(data).view(np.uint8)), _ANY_BIT
        if is_plain and mask is None:
            if len(self.fixed) and not self.has_planes and self.fixed.size != rows.shape[1]:
                raise ValueError(f"The step's mask does not fit rows of shape {data.shape[1:]}.")
            return rows, self.fixed, _ANY_BIT
        return rows, self._merged(data, mask), _ANY_BIT

    def has_no_flags(self, mask: Buffer | None) -> bool:
        """Whether it is known for all of a program's rows that only the data can mark a pixel."""
        if len(self.fixed):
            return False
        if mask is None:
            return True
        words = mask.all_rows
        return type(words) is np.ndarray and not any(words.strides) and not words.flat[:1].any()

    def cleaned(self, data: Array, mask: Array | None, *, private: bool = False) -> Array:
        """The data as floats of (row, pixel), with NaN in the bad pixels.

        That is a copy, unless the data is `private` and of such a type already.
        """
        rows, flags, bits = self.rows_and_flags(data, mask)
        if private and rows.dtype.kind == "f":
            if len(flags):
                blank(rows, flags, bits, rows)
            return rows
        out = tm.scratch(rows.shape, floating(rows.dtype))
        blank(rows, flags, bits, out)
        return out

    def _merged(self, data: Array, mask: Array | None) -> Flags:
        """Flags for each row, which are nonzero wherever any of the three masks has the pixel."""
        if self.has_planes:
            if mask is not None and mask.shape == data.shape:
                mask = mask[..., 0, :, :]
            data = data[..., 0, :, :]
        flags = tm.scratch((len(data), math.prod(data.shape[1:])), np.uint32)
        stored = 0 if mask is None else flat(_as_words(mask, data.shape))
        np.bitwise_and(stored, self.bits, out=flags)
        if len(self.fixed):
            flags |= self.fixed
        if np.ma.isMaskedArray(data):
            flags |= flat(np.ma.getmaskarray(data))
        return flags


def _as_words(mask: Array, shape: tuple[int, ...]) -> Flags:
    """A stored mask as plain uint32."""
    if mask.shape != shape or mask.dtype.kind not in "biu":
        raise tm.DataError(
            f"The field mask has {mask.dtype} rows of shape {mask.shape[1:]}, which are no "
            f"flags for data of shape {shape[1:]}. Pass mask_bits=0 to go without it."
        )
    return as_words(mask)
