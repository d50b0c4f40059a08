"""Noticing writes that a forked worker would take to its grave."""

from __future__ import annotations

import dis
import functools
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from ..functors.runtime.arrays import Array
from ..workers.shared import is_shared

_DEPTH = 3
_MOST_ITEMS = 64
_MOST_BYTES = 8 << 20  # Of one array. Of a larger one, as much is sampled.
_PIECES = 2048


class Captured:
    """The ordinary arrays that a kernel can reach, and their checksums before the fork."""

    def __init__(self, kernel: object) -> None:
        self._arrays: list[tuple[str, Array, int]] = []
        for name, value, writes in _reach(kernel, "the kernel", False, _DEPTH, set()):
            if isinstance(value, np.ndarray):
                if value.flags.writeable and not value.dtype.hasobject and not is_shared(value):
                    self._arrays.append((name, value, _checksum(value)))
            elif writes and _is_writable_hdf5(value):
                warnings.warn(
                    f"The kernel seems to write to {name!r}, which is in an HDF5 file that "
                    "was opened before the workers were forked. Such writes are lost, or "
                    "damage the file. Fill an array from tm.alloc, or use tm.Write.",
                    RuntimeWarning,
                    stacklevel=4,
                )

    def warn_of_writes(self) -> None:
        for name, array, checksum in self._arrays:
            if _checksum(array) != checksum:
                warnings.warn(
                    f"The kernel wrote to {name!r}, an ordinary array. Each worker has its own "
                    "copy, so the caller does not see those writes. Make it with tm.alloc.",
                    RuntimeWarning,
                    stacklevel=1,
                )


def _is_writable_hdf5(value: object) -> bool:
    h5py = sys.modules.get("h5py")
    return bool(h5py and isinstance(value, h5py.HLObject) and value and value.file.mode != "r")


def _checksum(array: Array) -> int:
    array = np.asarray(array)
    if array.flags.f_contiguous:
        array = array.T
    if array.nbytes > _MOST_BYTES:
        if array.flags.c_contiguous:
            values = array.reshape(-1)
            pieces = values[: len(values) // _PIECES * _PIECES].reshape(_PIECES, -1)
            array = pieces[:, : max(_MOST_BYTES // _PIECES // array.itemsize, 1)]
        else:
            array = array.flat[:: array.size // _PIECES]
    return int(zlib_ng.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data))


def _reach(
    value: Any, name: str, writes: bool, depth: int, seen: set[int]
) -> Iterator[tuple[str, Any, bool]]:
    """Each value within reach, its name, and whether the code on the way writes to items."""
    if id(value) in seen:
        return
    seen.add(id(value))
    yield name, value, writes
    if depth:
        if isinstance(value, types.FunctionType):
            writes = _stores(value.__code__)
        wrapper = isinstance(value, functools.partial | types.MethodType)
        for inner, item in _members(value, name):
            yield from _reach(item, inner, writes, depth - (not wrapper), seen)


def _members(value: Any, name: str) -> list[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        return variables_of(value)
    if isinstance(value, types.MethodType):
        return [(name, value.__func__), ("self", value.__self__)]
    if isinstance(value, functools.partial):
        code = getattr(value.func, "__code__", None)
        names = [
            *(code.co_varnames[: code.co_argcount] if code else ()),
            *["argument"] * len(value.args),
        ]
        return [(name, value.func), *zip(names, value.args, strict=False), *value.keywords.items()]
    if type(value) in (dict, list, tuple):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return (
            [(f"{name}[{key!r}]", item) for key, item in pairs] if len(value) <= _MOST_ITEMS else []
        )
    package = type(value).__module__.partition(".")[0]
    if package == "xarray" and hasattr(value, "variable"):
        return [(name, getattr(value.variable, "_data", None))]
    if package in ("builtins", "trainmap", "extra_data", "h5py", "numba", "pyFAI", "pandas"):
        return []
    owner = "self" if name == "the kernel" else name
    return [(f"{owner}.{key}", item) for key, item in getattr(value, "__dict__", {}).items()]


def variables_of(function: types.FunctionType) -> list[tuple[str, Any]]:
    code = function.__code__
    found = list((function.__kwdefaults__ or {}).items())
    found += zip(
        code.co_varnames[: code.co_argcount][::-1],
        (function.__defaults__ or ())[::-1],
        strict=False,
    )
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found.append((name, cell.cell_contents))
        except ValueError:  # Not yet assigned.
            continue
    names = {name for inner in nested_codes(code) for name in inner.co_names}
    return found + [
        (name, function.__globals__[name]) for name in sorted(names & function.__globals__.keys())
    ]


def nested_codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_codes(constant)


def _stores(code: types.CodeType) -> bool:
    stores = {dis.opmap.get(name) for name in ("STORE_SUBSCR", "STORE_SLICE")}
    calls = {"write_direct", "create_dataset", "resize"}
    return any(
        stores & set(each.co_code[::2]) or calls & set(each.co_names) for each in nested_codes(code)
    )
