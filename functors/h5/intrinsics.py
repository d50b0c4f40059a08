"""Machine code that the decoders need, and that numba does not make from a loop.

It is written as LLVM's portable vector operations. Importing this module imports numba.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core.typing import Signature
from numba.extending import intrinsic

COLUMNS = 32
"""The bytes that one vector takes from a plane."""

_LANE = 16  # Processors exchange bytes quickest within 16 of them.
_BYTES = ir.VectorType(ir.IntType(8), COLUMNS)
_WORDS = ir.VectorType(ir.IntType(64), COLUMNS // 8)
_LANE_BYTES = ir.VectorType(ir.IntType(8), _LANE)
# For each distance between two bit planes, the bits of each byte that the later one gives up.
_EXCHANGES = {1: 0x55, 2: 0x33, 4: 0x0F}

Writer = Callable[[object, ir.IRBuilder, Signature, list[ir.Value]], ir.Value | None]


@intrinsic  # type: ignore[untyped-decorator]
def call_c(
    typing: object, address: object, a: object, b: object, c: object, d: object
) -> tuple[Signature, Writer]:
    """Call the C function at an address, which takes up to four integers and gives an ``int``."""

    def write(
        context: object, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * 4)
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.int32(*[types.int64] * 5), write


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def untranspose(
    typing: object, itemsize: types.IntegerLiteral, source: object, stride: object, target: object
) -> tuple[Signature, Writer]:
    """Turn `COLUMNS` bytes of each bit plane into items at the address `target`.

    The planes begin at the address `source`, and lie `stride` bytes apart. `itemsize` is a
    constant, and a power of two.
    """
    size = itemsize.literal_value

    def write(
        context: object, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> None:
        _, source, stride, target = values
        planes = _load_planes(builder, source, stride, 8 * size)
        by_byte = [_exchange_bits(builder, planes[at : at + 8]) for at in range(0, 8 * size, 8)]
        # Column i now holds the items 8i to 8i + 7, and the rows are their bytes in order.
        rows = [by_byte[byte][item] for item in range(8) for byte in range(size)]
        _store_columns(builder, rows, target)

    return types.void(itemsize, types.int64, types.int64, types.int64), write


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def interleave(
    typing: object, itemsize: types.IntegerLiteral, source: object, stride: object, target: object
) -> tuple[Signature, Writer]:
    """As `untranspose`, for one plane for each byte of an item."""
    size = itemsize.literal_value

    def write(
        context: object, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> None:
        _, source, stride, target = values
        _store_columns(builder, _load_planes(builder, source, stride, size), target)

    return types.void(itemsize, types.int64, types.int64, types.int64), write


def _load_planes(
    builder: ir.IRBuilder, source: ir.Value, stride: ir.Value, count: int
) -> list[ir.Value]:
    addresses = [builder.add(source, builder.mul(stride, stride.type(at))) for at in range(count)]
    return [builder.load(builder.inttoptr(at, _WORDS.as_pointer()), align=1) for at in addresses]


def _store_columns(builder: ir.IRBuilder, rows: list[ir.Value], target: ir.Value) -> None:
    """Store the first byte of each row, then the second of each, and so on."""
    rows = _columns_first(builder, [builder.bitcast(row, _BYTES) for row in rows])
    for lane in range(COLUMNS // _LANE):
        for number, row in enumerate(rows):
            part = _pick(builder, row, row, list(range(lane * _LANE, (lane + 1) * _LANE)))
            address = builder.add(target, target.type((lane * len(rows) + number) * _LANE))
            builder.store(part, builder.inttoptr(address, _LANE_BYTES.as_pointer()), align=1)


def _exchange_bits(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """In each column of eight rows, exchange bit j of row k with bit k of row j."""
    rows = list(rows)
    for distance, bits in _EXCHANGES.items():
        shift = ir.Constant(_WORDS, [distance] * _WORDS.count)
        mask = ir.Constant(_WORDS, [bits * 0x0101010101010101] * _WORDS.count)
        for low in (row for row in range(8) if not row & distance):
            high = low + distance
            differ = builder.and_(builder.xor(builder.lshr(rows[low], shift), rows[high]), mask)
            rows[high] = builder.xor(rows[high], differ)
            rows[low] = builder.xor(rows[low], builder.shl(differ, shift))
    return rows


def _columns_first(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """Transpose the bytes of each lane, by interleaving the two halves of the rows repeatedly."""
    half = len(rows) // 2
    interleavings = [
        [
            side + lane + start + at
            for lane in range(0, COLUMNS, _LANE)
            for at in range(_LANE // 2)
            for side in (0, COLUMNS)
        ]
        for start in (0, _LANE // 2)
    ]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [_pick(builder, *pair, places) for pair in pairs for places in interleavings]
    return rows


def _pick(builder: ir.IRBuilder, one: ir.Value, other: ir.Value, places: list[int]) -> ir.Value:
    """The bytes at these places of two vectors that lie end to end."""
    kind = ir.VectorType(ir.IntType(32), len(places))
    return builder.shuffle_vector(one, other, ir.Constant(kind, places))
