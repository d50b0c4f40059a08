"""Noticing writes that a forked worker would take to its grave."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import types
import warnings

import numpy as np
from zlib_ng import zlib_ng

from ..functors.fingerprint.reach import Members, Reached, named_variables, walk
from ..functors.runtime.arrays import Array
from ..functors.runtime.bytecode import nested_codes
from ..functors.runtime.public import users_stacklevel
from ..workers.shared import is_shared

_KERNEL = "the kernel"
_DEPTH = 3
_WRAPPERS = (functools.partial, types.MethodType)  # They do not count towards the depth.
_NOT_SEARCHED = ("builtins", "trainmap", "extra_data", "h5py", "numba", "pyFAI", "pandas")
_MOST_ITEMS = 64
_MOST_BYTES = 8 << 20  # Of one array. Of a larger one, as much is sampled.
_PIECES = 2048  # The sample is spread over the array in this many pieces.


class Captured:
    """The ordinary arrays that a kernel can reach, and their checksums before the fork."""

    def __init__(self, kernel: object) -> None:
        self._arrays: list[tuple[str, Array, int]] = []
        for reached in walk(_KERNEL, kernel, _members):
            name, value = reached.name, reached.value
            if isinstance(value, np.ndarray):
                if value.flags.writeable and not value.dtype.hasobject and not is_shared(value):
                    self._arrays.append((name, value, _checksum(value)))
            elif _is_writable_hdf5(value) and _is_written(reached):
                warnings.warn(
                    f"The kernel seems to write to {name!r}, which is in an HDF5 file that "
                    "was opened before the workers were forked. Such writes are lost, or "
                    "damage the file. Fill an array from tm.alloc, or use tm.Write.",
                    RuntimeWarning,
                    stacklevel=users_stacklevel(),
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


def _members(reached: Reached) -> Members:
    """Where the search goes on. It stays near the kernel, since it runs on each call of `map`."""
    name, value = reached.name, reached.value
    steps = [holder for holder in reached.path() if not isinstance(holder, _WRAPPERS)]
    if len(steps) >= _DEPTH:
        return []
    if isinstance(value, types.FunctionType):
        return named_variables(value).items()
    if isinstance(value, types.MethodType):
        return [(name, value.__func__), ("self", value.__self__)]
    if isinstance(value, functools.partial):
        return [(name, value.func), *_named_arguments(value), *value.keywords.items()]
    if type(value) is dict or type(value) is list or type(value) is tuple:
        if len(value) > _MOST_ITEMS:
            return []
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{name}[{key!r}]", item) for key, item in pairs]
    package = type(value).__module__.partition(".")[0]
    if package == "xarray" and hasattr(value, "variable"):
        return [(name, getattr(value.variable, "_data", None))]
    if package in _NOT_SEARCHED:
        return []
    owner = "self" if name == _KERNEL else name
    return [(f"{owner}.{key}", item) for key, item in getattr(value, "__dict__", {}).items()]


def _named_arguments(partial: functools.partial[object]) -> Members:
    code = getattr(partial.func, "__code__", None)
    parameters = code.co_varnames[: code.co_argcount] if code else ()
    return zip(
        itertools.chain(parameters, itertools.repeat("argument")), partial.args, strict=False
    )


def _is_written(reached: Reached) -> bool:
    """Whether the function that holds a value writes to the items of anything."""
    functions = (holder for holder in reached.path() if isinstance(holder, types.FunctionType))
    nearest = next(functions, None)
    return nearest is not None and _stores(nearest.__code__)


def _stores(code: types.CodeType) -> bool:
    stores = {dis.opmap.get(name) for name in ("STORE_SUBSCR", "STORE_SLICE")}
    calls = {"write_direct", "create_dataset", "resize"}
    return any(
        stores & set(each.co_code[::2]) or calls & set(each.co_names) for each in nested_codes(code)
    )
