"""Adding pixels to their bins, for four frames at once.

Which bin a pixel goes to is irregular, so no compiler vectorises that loop along the pixels. But
it is the same in every frame. These loops turn 8 pixels of 4 frames round, and add the 4 values of
each pixel with one vector operation::

    frame a   a0 a1 ... a7        pixel 0   a0 b0 c0 d0  ->  sums[slot of pixel 0]
    frame b   b0 b1 ... b7   ->   pixel 1   a1 b1 c1 d1  ->  sums[slot of pixel 1]
    ...                           ...

A frame's sum gets the same additions in the same order as from a plain loop, whichever frames it
goes with. numba has no vector type, so the two vector steps are written as LLVM instructions, which
hold for any CPU. This module imports numba, so it is itself imported on first use.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

import trainmap as tm

from ..pixels import Array

# Neighbouring pixels share a bin. Each adds to its own copy of it, so none waits for another.
# More copies would push the sums out of the first-level cache.
LANES = 4
# The frames whose sums lie side by side, so that one vector operation adds to them all.
FRAMES = 4
_PIXELS = 8


def _shuffle(builder: ir.IRBuilder, one: ir.Value, other: ir.Value, places: list[int]) -> ir.Value:
    """A vector of the values at these places, counted through both vectors."""
    indices = ir.Constant(ir.VectorType(ir.IntType(32), len(places)), places)
    return builder.shuffle_vector(one, other, indices)


def _by_pixel(builder: ir.IRBuilder, frames: Sequence[ir.Value]) -> list[ir.Value]:
    """From 4 vectors of 8 pixels to 8 vectors of 4 frames.

    Each shuffle keeps values within their half of the vector, which CPUs do quickest.
    """
    a, b, c, d = frames
    pairs = [[0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]]
    fours = [[0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]]
    both_halves = []  # Vector k holds pixel k and pixel k + 4.
    for pair in pairs:
        ab, cd = _shuffle(builder, a, b, pair), _shuffle(builder, c, d, pair)
        both_halves += [_shuffle(builder, ab, cd, four) for four in fours]
    halves = [[0, 1, 2, 3], [4, 5, 6, 7]]
    return [_shuffle(builder, each, each, half) for half in halves for each in both_halves]


class _Writer:
    """Writes the instructions of an intrinsic of (a, b, c, d, first, slots, totals, ...)."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        self.builder = builder
        self.first = arguments[4]
        self.starts = {
            place: context.make_array(kind)(context, builder, value).data
            for place, (kind, value) in enumerate(zip(signature.args, arguments, strict=True))
            if isinstance(kind, types.Array)
        }
        self.pixels = ir.VectorType(context.get_value_type(signature.args[0].dtype), _PIXELS)

    def load_frames(self) -> list[ir.Value]:
        """8 pixels of each frame."""
        builder = self.builder
        starts = (builder.gep(self.starts[frame], [self.first]) for frame in range(FRAMES))
        return [
            builder.load(builder.bitcast(at, self.pixels.as_pointer()), align=1) for at in starts
        ]

    def load(self, argument: int, pixel: int) -> ir.Value:
        """The entry for one of the 8 pixels in an array."""
        place = self.builder.add(self.first, ir.Constant(self.first.type, pixel))
        return self.builder.load(self.builder.gep(self.starts[argument], [place]))

    def is_nan(self, values: ir.Value) -> ir.Value:
        return self.builder.fcmp_unordered("uno", values, values)

    def add_to_slot(self, pixel: int, values: ir.Value) -> None:
        builder = self.builder
        slot = builder.zext(self.load(5, pixel), ir.IntType(64))
        at = builder.bitcast(builder.gep(self.starts[6], [slot]), values.type.as_pointer())
        add = builder.add if isinstance(values.type.element, ir.IntType) else builder.fadd
        builder.store(add(builder.load(at, align=8), values), at, align=8)


@intrinsic  # type: ignore[untyped-decorator]
def _add_values(_: Any, a: Any, b: Any, c: Any, d: Any, first: Any, slots: Any, sums: Any) -> Any:
    """Add 8 pixels of 4 frames to their slots, with 0 for NaN. Tell whether there was a NaN."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        writer = _Writer(context, builder, signature, arguments)
        any_nan = ir.Constant(ir.VectorType(ir.IntType(1), _PIXELS), None)
        frames = []
        for values in writer.load_frames():
            is_nan = writer.is_nan(values)
            any_nan = builder.or_(any_nan, is_nan)
            frames.append(builder.select(is_nan, ir.Constant(values.type, None), values))
        for pixel, values in enumerate(_by_pixel(builder, frames)):
            writer.add_to_slot(pixel, builder.fpext(values, ir.VectorType(ir.DoubleType(), FRAMES)))
        as_bits = builder.bitcast(any_nan, ir.IntType(_PIXELS))
        return builder.icmp_unsigned("!=", as_bits, ir.Constant(as_bits.type, 0))

    return types.boolean(a, b, c, d, types.int64, slots, sums), write


@intrinsic  # type: ignore[untyped-decorator]
def _add_lost_weights(
    _: Any, a: Any, b: Any, c: Any, d: Any, first: Any, slots: Any, lost: Any, weights: Any
) -> Any:
    """Add the weights of those of 8 pixels of 4 frames that are NaN to their slots."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        writer = _Writer(context, builder, signature, arguments)
        nothing = ir.Constant(ir.VectorType(ir.IntType(64), FRAMES), None)
        for pixel, values in enumerate(_by_pixel(builder, writer.load_frames())):
            zero = ir.Constant(ir.IntType(32), 0)
            weight = builder.insert_element(nothing, writer.load(7, pixel), zero)
            weight = _shuffle(builder, weight, weight, [0] * FRAMES)
            writer.add_to_slot(pixel, builder.select(writer.is_nan(values), weight, nothing))
        return context.get_dummy_value()

    return types.none(a, b, c, d, types.int64, slots, lost, weights), write


@tm.jit
def add_to_bins(
    rows: Array,
    slots: NDArray[np.uint32],
    weights: NDArray[np.int64],
    bins: NDArray[np.int64],
    whole_weights: NDArray[np.int64],
    signal: NDArray[np.float64],
    weight: NDArray[np.int64],
) -> None:
    """Fill in each row's `signal` and `weight` for the bins of a `bins.ModuleBins`.

    `rows` are floats with NaN in the bad pixels. A bin's weight starts from all of its pixels and
    loses the bad ones, in integers so that this is exact.
    """
    frames, pixels = rows.shape
    in_vectors = pixels - pixels % _PIXELS
    sums = np.empty((len(bins) + 1) * LANES * FRAMES)
    lost = np.empty(len(sums), np.int64)
    with_nan = np.empty(pixels // _PIXELS + 1, np.int64)
    for first in range(0, frames, FRAMES):
        count = min(FRAMES, frames - first)
        last = first + count - 1  # A short group repeats its last frame.
        a, b, c, d = rows[first], rows[min(first + 1, last)], rows[min(first + 2, last)], rows[last]
        sums[:] = 0
        lost[:] = 0

        # A branch on NaN would often be mispredicted, so those places are listed for later.
        found = 0
        for p in range(0, in_vectors, _PIXELS):
            with_nan[found] = p
            found += _add_values(a, b, c, d, p, slots, sums)
        for k in range(found):
            _add_lost_weights(a, b, c, d, with_nan[k], slots, lost, weights)

        for frame in range(count):
            for p in range(in_vectors, pixels):
                value = rows[first + frame, p]
                if value == value:
                    sums[slots[p] + frame] += value
                else:
                    lost[slots[p] + frame] += weights[p]
            for k in range(len(bins)):
                total, left = 0.0, whole_weights[k]
                for lane in range(LANES):
                    total += sums[(k * LANES + lane) * FRAMES + frame]
                    left -= lost[(k * LANES + lane) * FRAMES + frame]
                signal[first + frame, bins[k]] = total
                weight[first + frame, bins[k]] = left
