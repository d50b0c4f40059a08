"""All that a user's function can reach and change, and a note of its state to compare later."""

from __future__ import annotations

import array
import collections
import dis
import functools
import gc
import io
import itertools
import operator
import queue
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...functors.columns.foreign import comes_from, is_instance
from ...functors.fingerprint import reach
from ...functors.fingerprint.reach import Members, Reached
from ...functors.runtime.arrays import Array
from ...functors.runtime.bytecode import instructions, names_in, nested_codes
from ..shared import is_shared
from .memory import checksum
from .values import PLAIN, UNKNOWN, Variable, attributes_of, is_users, undecorated

_COLLECTIONS = (dict, list, tuple, set, frozenset, collections.deque)
_FILE_MODULES = ("_io", "gzip", "bz2", "lzma")

# Starts to watch an array, and gives the function that tells whether it has changed since.
ArrayWatcher = Callable[[Array], Callable[[], bool]]


class Change(NamedTuple):
    """A `value` has new contents, or is the new value of a `variable`."""

    name: str
    value: object
    holders: tuple[object, ...]
    variable: Variable | None = None


# Gives what has changed since it was made.
Watch = Callable[[], list[Change]]


def reachable(functions: Iterable[object]) -> Iterator[Reached]:
    """The values that these functions, steps and reducers lead to, at any depth.

    The search opens the user's own objects and containers of data. A library minds its own state.
    """
    return reach.walk("self", tuple(functions), _changeable_members)


def _changeable_members(reached: Reached) -> Members:
    found = _members(reached.name, reached.value)
    if reached.holder is None:
        return [("self", item) for _, item in found]
    return [(name, item) for name, item in found if type(item) not in PLAIN]


def _members(name: str, value: Any) -> Members:
    if isinstance(value, np.ndarray):
        return _of_array(name, value)
    if isinstance(value, _COLLECTIONS):
        return [*_items(name, value), *_attributes(name, value)]
    if (inner := undecorated(value)) is not value:
        return [(name, inner)]
    if isinstance(value, types.FunctionType):
        return _of_function(name, value)
    if isinstance(value, functools.partial):
        return [(name, value.func), *_arguments(value), *value.keywords.items()]
    if isinstance(value, types.MethodType):
        return [(name, value.__func__), (name, value.__self__)]
    if isinstance(value, types.BuiltinMethodType):  # Such as `found.append`.
        return [(name, value.__self__)]
    if (parts := reach.wrapped(value)) is not None:
        return [(name, part) for part in parts.values()]
    if isinstance(value, type):
        own = [base for base in value.__mro__ if is_users(base)]
        return [(f"{base.__name__}.{key}", item) for base in own for key, item in _own(base)]
    return _of_object(name, value)


def _own(kind: type) -> Members:
    """What a class holds, without Python's own tables."""
    items = vars(kind).items()
    return [(key, item) for key, item in items if callable(item) or not key.startswith("__")]


def _of_array(name: str, value: Array) -> Members:
    if isinstance(value, np.ma.MaskedArray):
        return [(name, np.ma.getmask(value))]
    return _items(name, value.ravel().tolist()) if value.dtype == object else ()


def _items(name: str, container: Any) -> Members:
    is_dict = isinstance(container, dict)
    values = dict.values(container) if is_dict else container
    if all(kind in PLAIN or issubclass(kind, np.generic) for kind in set(map(type, values))):
        return ()  # The quick way through a long list of numbers.
    pairs = dict.items(container) if is_dict else enumerate(container)
    return [(f"{name}[{key!r}]", item) for key, item in pairs]


def _is_record(value: object) -> bool:
    return is_users(type(value)) or isinstance(value, types.SimpleNamespace)


def _attributes(name: str, value: object) -> Members:
    if not _is_record(value):
        return ()
    own = [(f"{name}.{key}", item) for key, item in _users_attributes(value).items()]
    return [*own, (name, type(value))]


def _users_attributes(value: object) -> dict[str, object]:
    """Of a subclass of a library's class, only the attributes that the user's methods name."""
    bases = type(value).__mro__[:-1]
    own = attributes_of(value)
    kept = {key for base in bases for key, item in vars(base).items() if _is_cached(item)}
    if not isinstance(value, types.SimpleNamespace) and not all(map(is_users, bases)):
        methods = [item for base in filter(is_users, bases) for item in vars(base).values()]
        codes = [each.__code__ for each in methods if isinstance(each, types.FunctionType)]
        kept |= own.keys() - set().union(*map(names_in, codes))
    return {key: item for key, item in own.items() if key not in kept}


def _is_cached(member: object) -> bool:
    return isinstance(member, functools.cached_property)


def _of_function(name: str, function: types.FunctionType) -> Members:
    variables = reach.named_variables(function)
    if not is_users(function):  # It may be a wrapper around a function of the user's.
        captured = (variables.get(key) for key in function.__code__.co_freevars)
        return [(name, each) for each in captured if callable(each)]
    attached = [(f"{function.__name__}.{key}", item) for key, item in vars(function).items()]
    in_modules = reach.module_attributes(function, variables)
    return [*variables.items(), *in_modules.items(), *attached]


def _arguments(partial: functools.partial[object]) -> Members:
    code = getattr(partial.func, "__code__", None)
    parameters = code.co_varnames[: code.co_argcount] if code else ()
    names = itertools.chain(parameters, itertools.repeat("an argument"))
    return zip(names, partial.args, strict=False)


def _of_object(name: str, value: Any) -> Members:
    if _is_record(value):
        return _attributes(name, value)
    if isinstance(value, queue.Queue):
        return [(name, value.queue)]
    if comes_from(value, "_csv"):
        return [(name, each) for each in gc.get_referents(value)]
    if comes_from(value, "tempfile") and hasattr(value, "file"):
        return [(name, value.file)]
    if is_instance(value, "xarray", "Dataset"):
        return [(f"{name}[{key!r}]", each._data) for key, each in value.variables.items()]
    if is_instance(value, "xarray", "DataArray"):
        return [(name, value.variable._data)]  # `data` would load one that is still in its file.
    if is_instance(value, "torch", "Tensor") and value.is_cpu and not value.is_sparse:
        try:
            return [(name, value.detach().numpy())]
        except (TypeError, RuntimeError):  # NumPy lacks its type.
            return ()
    return ()


def is_written_file(value: Any) -> bool:
    """Whether a value is a file, or stands in for one, that is open for writing."""
    is_file = isinstance(value, io.IOBase) and type(value).__module__ in _FILE_MODULES
    if not is_file or value is sys.stdout or value is sys.stderr:
        return False
    return not value.closed and bool(value.writable())


def takes_lines(file: object) -> bool:
    """Whether it is a plain text file, to which several processes can write whole lines."""
    return isinstance(file, io.TextIOWrapper) and hasattr(file.buffer, "raw")


def watch(reached: Reached, watch_array: ArrayWatcher) -> Iterator[Watch]:
    """Note the state of a value, and of the variables that it has."""
    name, value = reached.name, reached.value
    if (has_changed := _watch_contents(reached, watch_array)) is not None:
        change = Change(name, value, tuple(reached.path()))
        yield lambda: [change] if has_changed() else []
    if isinstance(value, np.ma.MaskedArray):  # It gets a mask with the first masked value.
        yield _variable(name, value, functools.partial(np.ma.getmask, value))
    elif isinstance(value, types.FunctionType) and is_users(value):
        yield from _watch_variables(value)
        yield _watch_attributes(reached, value.__name__, attributes_of)
    elif _is_record(value):
        yield _watch_attributes(reached, name, _users_attributes)
    elif isinstance(value, type) and is_users(value):
        yield _watch_attributes(reached, value.__name__, lambda kind: dict(_own(kind)))


def _watch_contents(reached: Reached, watch_array: ArrayWatcher) -> Callable[[], bool] | None:
    value: Any = reached.value
    if isinstance(value, np.ndarray):
        if value.flags.writeable and not is_shared(value):
            return watch_array(value)
    elif isinstance(value, dict):
        return _differs(lambda: [*dict.keys(value), *dict.values(value)], _are_identical)
    elif isinstance(value, list | set | collections.deque):
        return _differs(lambda: list(value), _are_identical)
    elif isinstance(value, bytearray | array.array):
        return _differs(lambda: checksum(np.frombuffer(value, np.uint8)))
    elif isinstance(value, queue.SimpleQueue):
        return _differs(value.qsize)
    elif is_instance(value, "pandas", "Series", "DataFrame"):
        return _watch_table(reached, watch_array)
    elif is_instance(value, "xarray", "Dataset"):
        return _differs(lambda: list(value.variables.values()), _are_identical)
    elif is_written_file(value) and not takes_lines(value) and not isinstance(value, io.FileIO):
        return _differs(lambda: value.closed or not value.seekable() or value.tell())
    return None


def _watch_table(reached: Reached, watch_array: ArrayWatcher) -> Callable[[], bool]:
    """pandas writes to the array of a column, or replaces it."""
    import pandas

    table: Any = reached.value

    def arrays() -> list[Array]:
        """Each column's own array, or its hashes where `to_numpy` would convert every value."""
        columns = [table] if table.ndim == 1 else [column for _, column in table.items()]
        return [
            column.to_numpy()
            if isinstance(column.dtype, np.dtype)
            else np.array(checksum(pandas.util.hash_pandas_object(column, index=False).to_numpy()))
            for column in columns
        ]

    shape, before = table.shape, arrays()
    in_place = [watch_array(array) for array in before if array.ndim]

    def has_changed() -> bool:
        if table.shape != shape or any(changed() for changed in in_place):
            return True
        pairs = zip(before, arrays(), strict=True)
        replaced = ((old, new) for old, new in pairs if not np.may_share_memory(old, new))
        return any(checksum(old) != checksum(new) for old, new in replaced)

    return has_changed


def _watch_variables(function: types.FunctionType) -> Iterator[Watch]:
    """The globals and captured variables that a function assigns to, and attributes of modules."""
    space, code = function.__globals__, function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    modules = {
        name: value
        for name, value in reach.named_variables(function).items()
        if isinstance(value, types.ModuleType) and is_users(value)
    }
    for opname, name in _assignments(code):
        if opname == "STORE_GLOBAL":
            yield _variable(name, space, functools.partial(space.get, name, UNKNOWN))
        elif opname == "STORE_DEREF" and name in cells:
            yield _variable(name, cells[name], functools.partial(_held, cells[name]))
        elif opname == "STORE_ATTR":
            for label, module in modules.items():
                current = functools.partial(vars(module).get, name, UNKNOWN)
                yield _variable(f"{label}.{name}", vars(module), current)


@functools.lru_cache(256)
def _assignments(code: types.CodeType) -> list[tuple[str, str]]:
    stores = {dis.opmap[name] for name in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
    codes = [each for each in nested_codes(code) if stores.intersection(each.co_code[::2])]
    steps = (step for each in codes for step in instructions(each) if step.opcode in stores)
    return sorted({(step.opname, step.argval) for step in steps})


def _held(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNKNOWN


def _variable(name: str, holder: object, current: Callable[[], object]) -> Watch:
    before, variable = current(), (id(holder), name.rpartition(".")[2])
    return lambda: [] if current() is before else [Change(name, current(), (), variable)]


def _watch_attributes(
    reached: Reached, name: str, attributes: Callable[[Any], dict[str, object]]
) -> Watch:
    holder = reached.value
    before = attributes(holder)

    def changes() -> list[Change]:
        return [
            Change(f"{name}.{key}", item, tuple(reached.path()), (id(holder), key))
            for key, item in attributes(holder).items()
            if item is not before.get(key, UNKNOWN)
        ]

    return changes


def _differs(
    state: Callable[[], Any], are_same: Callable[[Any, Any], bool] = operator.eq
) -> Callable[[], bool]:
    before = state()
    return lambda: not are_same(state(), before)


def _are_identical(these: list[object], those: list[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
