"""Finding the pixels that stand out from their ring, from sums over 16 pixels at once.

A compiler may not add floats in vectors, since that changes their order. So the loop is written as
LLVM instructions, with an order that holds for any CPU. This module imports numba, so it is itself
imported on first use.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

import trainmap as tm

from ..pixels import Array
from .ring_tables import LANES, LARGEST, RingTables

_ROUNDS = 5
_STRIP = 128  # Most strips of so many pixels have none above the threshold.
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


def _in_all_lanes(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    first = builder.insert_element(ir.Constant(_FLOATS, None), value, cgutils.int32_t(0))
    zeros = ir.Constant(ir.VectorType(cgutils.int32_t, LANES), None)
    return builder.shuffle_vector(first, first, zeros)


def _over_lanes(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """The sum of a vector as a float64, added in pairs."""
    wide = builder.fpext(vector, ir.VectorType(ir.DoubleType(), LANES))
    values = [builder.extract_element(wide, cgutils.int32_t(lane)) for lane in range(LANES)]
    while len(values) > 1:
        values = [builder.fadd(*pair) for pair in zip(values[::2], values[1::2], strict=True)]
    return values[0]


@intrinsic  # type: ignore[untyped-decorator]
def _sums_between(_: Any, ring: Any, low: Any, high: Any, shift: Any) -> Any:
    """The count, sum and sum of squares of ``value - shift``, for values from `low` to `high`."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        vectors = builder.bitcast(array.data, _FLOATS.as_pointer())
        low, high, shift = (_in_all_lanes(builder, each) for each in arguments[1:])
        zeros, ones = ir.Constant(_FLOATS, None), ir.Constant(_FLOATS, [1.0] * LANES)
        sums = [cgutils.alloca_once_value(builder, zeros) for _ in range(3)]
        with cgutils.for_range(builder, builder.udiv(array.nitems, cgutils.intp_t(LANES))) as loop:
            values = builder.load(builder.gep(vectors, [loop.index]), align=4)
            inside = builder.and_(
                builder.fcmp_ordered(">=", values, low), builder.fcmp_ordered("<=", values, high)
            )
            apart = builder.select(inside, builder.fsub(values, shift), zeros)
            terms = builder.select(inside, ones, zeros), apart, builder.fmul(apart, apart)
            for total, term in zip(sums, terms, strict=True):
                builder.store(builder.fadd(builder.load(total), term), total)
        totals = [_over_lanes(builder, builder.load(total)) for total in sums]
        return context.make_tuple(builder, signature.return_type, totals)

    return types.UniTuple(types.float64, 3)(ring, *[types.float32] * 3), write


@tm.jit
def _threshold_of(ring: Array, threshold: float, snr: float) -> np.float32:
    """Clip a ring at `snr` standard deviations, again and again, and give the last upper bound."""
    low, high = -LARGEST, LARGEST
    for _ in range(_ROUNDS):
        # Sums about one of the values themselves stay precise in float32, whatever the offset.
        first = 0
        while first < len(ring) and not low <= ring[first] <= high:
            first += 1
        if first == len(ring):
            break
        count, total, squares = _sums_between(ring, low, high, ring[first])
        mean = ring[first] + total / count
        reach = snr * np.sqrt(max(squares / count - (total / count) ** 2, 0.0))
        before = low, high
        low, high = np.float32(mean - reach), np.float32(max(threshold, mean + reach))
        if (low, high) == before:  # Further rounds would give the same again.
            break
    return high


@tm.jit
def _mark_above(ring: Array, pixels: Array, threshold: np.float32, above: Array) -> None:
    for start in range(0, len(ring), _STRIP):
        strip = ring[start : start + _STRIP]
        count = np.int32(0)
        for p in range(len(strip)):
            count = np.int32(count + (strip[p] > threshold))
        if count:
            for p in range(len(strip)):
                if threshold < strip[p] <= LARGEST:
                    above[pixels[start + p]] = True


@tm.jit
def _mark_bright(
    rows: Array, tables: RingTables, threshold: float, snr: float, band: Array, above: Array
) -> None:
    """Set the pixels of `above` that exceed their ring's threshold. `band` is room for one band."""
    for i in range(len(rows)):
        row = rows[i]
        for b in range(len(tables.first_rings) - 1):
            rings = range(tables.first_rings[b], tables.first_rings[b + 1])
            starts = tables.starts
            origin = starts[tables.first_rings[b]]
            for r in rings:  # A ring need not fill its last vector.
                band[starts[r + 1] - origin - LANES : starts[r + 1] - origin] = np.nan

            sources = tables.sources[tables.first_sources[b] : tables.first_sources[b + 1]]
            targets = tables.targets[tables.first_sources[b] : tables.first_sources[b + 1]]
            for k in range(len(sources)):
                band[targets[k]] = row[sources[k]]

            for r in rings:
                ring = band[starts[r] - origin : starts[r + 1] - origin]
                own = _threshold_of(ring, threshold, snr)
                _mark_above(ring, tables.pixels[starts[r] : starts[r + 1]], own, above[i])


def bright_pixels(rows: Array, tables: RingTables, threshold: float, snr: float) -> Array:
    """Whether each pixel of (row, pixel) is above its ring's threshold. Bad ones are NaN."""
    above = tm.scratch(rows.shape, bool)
    above[...] = False
    _mark_bright(rows, tables, threshold, snr, tm.scratch((tables.longest,), np.float32), above)
    return above
