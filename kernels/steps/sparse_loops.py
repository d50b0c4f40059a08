"""Loops that list the few pixels of a block that are not dark, comparing 64 at once.

numba does not turn comparisons into bits, so that is written as LLVM's portable vector operations.
This module imports numba, so it is itself imported on first use.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

import trainmap as tm

from ..pixels import Array

_WORD = ir.IntType(64)
_ONE = np.uint64(1)

AHEAD = 4
"""So many places are written for each word, whatever it has. A branch would be mispredicted."""


def _load(context: Any, builder: ir.IRBuilder, kind: Any, array: ir.Value, word: ir.Value) -> Any:
    """The 64 values of a contiguous array that belong to a word."""
    data = context.make_array(kind)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(kind.dtype), 64)
    first = builder.gep(data, [builder.mul(word, _WORD(64))])
    return builder.load(builder.bitcast(first, vector.as_pointer()), align=1)


def _repeated(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    vector = ir.Constant(ir.VectorType(value.type, 64), None)
    first = builder.insert_element(vector, value, ir.IntType(32)(0))
    zeros = ir.Constant(ir.VectorType(ir.IntType(32), 64), None)
    return builder.shuffle_vector(first, first, zeros)


@intrinsic  # type: ignore[untyped-decorator]
def _compare(_: Any, row: Any, word: Any, low: Any, high: Any) -> Any:
    """For a word's pixels, a bit for each that lies below `low` or above `high`, and for NaN."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        values = _load(context, builder, row, *arguments[:2])
        below, above = (_repeated(builder, each) for each in arguments[2:])
        if isinstance(row.dtype, types.Float):
            compare = builder.fcmp_ordered
            nan = builder.bitcast(builder.fcmp_unordered("uno", values, values), _WORD)
        else:
            compare = builder.icmp_signed if row.dtype.signed else builder.icmp_unsigned
            nan = _WORD(0)
        outside = builder.or_(compare("<", values, below), compare(">", values, above))
        bits = builder.bitcast(outside, _WORD)
        return context.make_tuple(builder, signature.return_type, [bits, nan])

    return types.UniTuple(types.uint64, 2)(row, types.int64, row.dtype, row.dtype), write


@intrinsic  # type: ignore[untyped-decorator]
def _flagged(_: Any, flags: Any, word: Any, bits: Any) -> Any:
    """For a word's pixels, a bit for each whose flag has any of the `bits`."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        values = _load(context, builder, flags, *arguments[:2])
        chosen = builder.and_(values, _repeated(builder, arguments[2]))
        is_set = builder.icmp_unsigned("!=", chosen, ir.Constant(values.type, None))
        return builder.bitcast(is_set, _WORD)

    return types.uint64(flags, types.int64, flags.dtype), write


@intrinsic  # type: ignore[untyped-decorator]
def lowest_bit(_: Any, word: Any) -> Any:
    """The number of the lowest set bit, or 64."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.uint64), write


@intrinsic  # type: ignore[untyped-decorator]
def _count_bits(_: Any, word: Any) -> Any:
    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.uint64(types.uint64), write


@tm.jit
def list_pixels(
    rows: Array,
    flags: Array,
    bits: np.uint32,
    dark: Array,
    wanted: Array,
    out: tuple[Array, Array, Array, Array],
) -> int:
    """List the good pixels in the bitmap `wanted` with values outside ``dark[0]`` to ``dark[1]``.

    `out` gets their pixels, their values, their number in each row, and the bitmap of bad pixels.
    The first needs room for `AHEAD` more. The result is the number listed.
    """
    pixel, value, per_row, bad = out
    low, high, found = dark[0], dark[1], np.uint64(0)
    for i in range(len(rows)):
        row, first = rows[i], found
        flag = flags[i % len(flags)] if len(flags) else flags.reshape(-1)
        for word in range(len(wanted)):
            if 64 * word + 64 <= len(row):
                lit, holes = _compare(row, word, low, high)
                if len(flag):
                    holes |= _flagged(flag, word, bits)
            else:
                lit = holes = np.uint64(0)
                for p in range(64 * word, len(row)):
                    bit = _ONE << np.uint64(p % 64)
                    if row[p] != row[p] or (len(flag) and flag[p] & bits):
                        holes |= bit
                    elif not low <= row[p] <= high:
                        lit |= bit
            bad[i, word] = holes
            lit &= wanted[word] & ~holes
            at, found = found, found + _count_bits(lit)
            while True:
                for _ in range(AHEAD):
                    pixel[at] = 64 * word + lowest_bit(lit)
                    lit &= lit - _ONE
                    at += _ONE
                if not lit:
                    break
        for listed in range(first, found):
            value[listed] = row[np.uint32(pixel[listed])]
        per_row[i] = found - first
    return int(found)
