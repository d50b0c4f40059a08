"""Calling one compiled loop from another through its address, with arguments that were stored.

numba joins loops only by compiling them together, which takes seconds for each new chain. Here a
loop's arguments are written to memory once, and a *trampoline* of a few instructions loads them
and calls the loop. All trampolines have one signature, so one compiled driver serves any chain.

This is the one place that relies on numba's calling convention. Importing it imports numba.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature
from numba.extending import intrinsic

from .arrays import Array
from .jit import dispatcher, jit

_WORD = ir.IntType(64)
_TILE = types.UniTuple(types.int64, 4)
# It takes the addresses of the loop and of its arguments, and the four numbers of a tile.
_TRAMPOLINE = ir.FunctionType(_WORD, [_WORD] * 6)
_FAILED = -1

# The address of each loop for each trampoline, which stands for the types of the arguments.
_addresses: dict[tuple[Callable[..., int], int], int] = {}

Writer = Callable[[Any, ir.IRBuilder, Signature, list[ir.Value]], ir.Value]


class BoundCall(NamedTuple):
    """Three addresses, and the memory behind the last one. It does not keep the arguments alive."""

    trampoline: int
    loop: int
    arguments: int
    memory: Array


def bind(loop: Callable[..., int], arguments: tuple[object, ...]) -> BoundCall | None:
    """Store the arguments of ``loop(*arguments, tile)``. None if this numba does not allow it."""
    try:
        trampoline, memory = _store(arguments)
        if (loop, trampoline) not in _addresses:
            _addresses[loop, trampoline] = _address(loop, (*numba.typeof(arguments), _TILE))
    except (AttributeError, KeyError, numba.core.errors.NumbaError):
        return None
    address = _addresses[loop, trampoline]
    return BoundCall(trampoline, address, memory.ctypes.data, memory) if address else None


def _address(loop: Callable[..., int], kinds: tuple[types.Type, ...]) -> int:
    """Where the loop's machine code for these types lies, or 0 if a trampoline cannot call it."""
    compiled: Any = dispatcher(loop)
    compiled.compile(kinds)
    overload = compiled.overloads[kinds]
    if types.unliteral(overload.signature.return_type) != types.int64:
        return 0
    return int(overload.library.get_pointer_to_function(overload.fndesc.llvm_func_name) or 0)


def compile_for(loop: Callable[..., int]) -> None:
    """Compile what `bind` and `run` need for each of the forms that a loop has been called in."""
    compiled: Any = dispatcher(loop)
    store: Any = dispatcher(_store)
    for kinds in compiled.signatures:
        try:
            store.compile((types.BaseTuple.from_types(kinds[:-1]),))
        except (AttributeError, numba.core.errors.NumbaError):
            return
    run(np.zeros((0, 4), np.int64), 0, 0, 1, 1)


@jit
def run(calls: Array, first: int, stop: int, block_rows: int, tile_pixels: int) -> int:
    """Take each tile of each block of some rows through all the calls.

    Each row of `calls` has the three addresses of a `BoundCall`, and the pixels of its rows.
    It gives 0, or the negative answer of a loop that has failed.
    """
    most_pixels = 0
    for call in calls:
        most_pixels = max(most_pixels, call[3])
    for row in range(first, stop, block_rows):
        last = min(row + block_rows, stop)
        for start in range(0, most_pixels, tile_pixels):
            for number in range(len(calls)):
                end = min(start + tile_pixels, calls[number, 3])
                if start < end:
                    addresses = calls[number, 0], calls[number, 1], calls[number, 2]
                    answer: int = _call(addresses, (row, last, start, end))
                    if answer < 0:
                        return answer
    return 0


@jit
def _store(arguments: tuple[object, ...]) -> tuple[int, Array]:
    memory = np.empty(_bytes_of(arguments), np.uint8)
    return _write_call(arguments, np.int64(memory.ctypes.data)), memory


@intrinsic  # type: ignore[untyped-decorator]
def _bytes_of(typing: object, arguments: types.BaseTuple) -> tuple[Signature, Writer]:
    def write(context: Any, builder: ir.IRBuilder, _: Signature, values: list[ir.Value]) -> Any:
        return _WORD(context.get_abi_sizeof(values[0].type))

    return types.int64(arguments), write


@intrinsic  # type: ignore[untyped-decorator]
def _write_call(
    typing: object, arguments: types.BaseTuple, address: object
) -> tuple[Signature, Writer]:
    """Write the arguments to an address, and give the address of their trampoline."""

    def write(context: Any, builder: ir.IRBuilder, _: Signature, values: list[ir.Value]) -> Any:
        stored = _borrowed(context, builder, arguments, values[0])
        builder.store(stored, builder.inttoptr(values[1], stored.type.as_pointer()), align=1)
        return builder.ptrtoint(_trampoline(context, builder.module, arguments), _WORD)

    return types.int64(arguments, types.int64), write


def _borrowed(context: Any, builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> ir.Value:
    """The value with arrays that count no references, as their counters will soon be gone."""
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        array.meminfo = cgutils.get_null_value(array.meminfo.type)
        array.parent = cgutils.get_null_value(array.parent.type)
        return array._getvalue()
    if isinstance(kind, types.BaseTuple):
        for place, part in enumerate(kind):
            item = _borrowed(context, builder, part, builder.extract_value(value, place))
            value = builder.insert_value(value, item, place)
    return value


def _trampoline(context: Any, module: ir.Module, arguments: types.BaseTuple) -> ir.Function:
    """A function that loads such arguments and calls a loop. An exception gives `_FAILED`."""
    function = ir.Function(module, _TRAMPOLINE, module.get_unique_name("trampoline"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    loop, address, *tile = function.args

    pointer = builder.inttoptr(address, context.get_value_type(arguments).as_pointer())
    values = cgutils.unpack_tuple(builder, builder.load(pointer, align=1), len(arguments))
    values.append(context.make_tuple(builder, _TILE, tile))
    kinds = (*arguments, _TILE)
    convention = context.call_conv
    callee = builder.inttoptr(loop, convention.get_function_type(types.int64, kinds).as_pointer())
    status, answer = convention.call_function(builder, callee, types.int64, kinds, values)
    builder.ret(builder.select(status.is_error, _WORD(_FAILED), answer))
    return function


@intrinsic  # type: ignore[untyped-decorator]
def _call(typing: object, addresses: object, tile: object) -> tuple[Signature, Writer]:
    def write(context: Any, builder: ir.IRBuilder, _: Signature, values: list[ir.Value]) -> Any:
        trampoline, *rest = cgutils.unpack_tuple(builder, values[0], 3)
        callee = builder.inttoptr(trampoline, _TRAMPOLINE.as_pointer())
        return builder.call(callee, [*rest, *cgutils.unpack_tuple(builder, values[1], 4)])

    return types.int64(types.UniTuple(types.int64, 3), _TILE), write
