"""What counts of a function or a class: its code, and all that the code reads."""

from __future__ import annotations

import builtins
import collections
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType

from ..runtime.bytecode import Read, names_in, reads
from .contents import AskedByKey, Contents
from .modules import imported_texts, imports_of, is_small_package, module_text, package_entries
from .outside import is_reader, read_from_outside
from .reach import PROJECT, is_users_module, library, library_of, module_attributes, variables
from .texts import Text, code_digest, plain

_CLASS_NOISE = {"_abc_impl", "_is_protocol", "_field_defaults", "_fields", "__repr__"}
_CLASS_NOISE |= {"__annotate__", "__annotate_func__"}  # From Python 3.14, they hold line numbers.
_NO_SETTING = object()


def open_function(
    function: FunctionType, title: str, numbered: Callable[[str], str]
) -> tuple[str, Contents]:
    """The name of a function in labels, and its contents.

    `title` is what a library's function is called, and `numbered` makes a name unique.
    """
    package = library_of(function)
    if package is not None and "<" not in title:  # A lambda or a closure is more than its name.
        contents = Contents(second=_of_a_library(function), draws=title == "rng")
        if is_reader(function.__name__):
            contents.unseen.append("reads a file")
        return f"{title} of {package}", contents

    name = numbered(f"function {function.__name__}")
    all_reads = list(reads(function.__code__))
    values = _values_read(function, all_reads, with_globals=package is None)
    outer = values | module_attributes(function, values)
    contents = Contents()
    if package is None:
        outer |= imported_texts(function.__code__)
        contents = _beyond_its_variables(function, name, all_reads, values)
    contents.draws |= "rng" in names_in(function.__code__)
    contents.first = {
        f"the code of {name}": code_digest(function.__code__),
        f"the defaults of {name}": function.__defaults__,
        f"the keyword defaults of {name}": function.__kwdefaults__,
        f"the attributes of {name}": vars(function) or None,
    }
    used_whole = {read.name for read in all_reads if not read.by_key}
    for key in sorted(outer):
        value = outer[key]
        if isinstance(value, ModuleType):
            value = Text(module_text(value))  # Only what the code takes from it counts.
        elif type(value) is dict and key in values and key not in used_whole:
            value = AskedByKey(value)
        contents.first[f"{key} in {name}"] = value
    return name, contents


def _values_read(
    function: FunctionType, all_reads: list[Read], *, with_globals: bool
) -> dict[str, object]:
    """The outer variables that a function reads. A list that it only appends to is a log."""
    names = {read.name for read in all_reads}
    if not with_globals:
        names &= set(function.__code__.co_freevars)
    more_than_appended = {read.name for read in all_reads if read.attributes[:1] != ("append",)}
    return {
        name: value
        for name, value in variables(function, names).items()
        if name in more_than_appended or type(value) not in (list, collections.deque)
    }


def _beyond_its_variables(
    function: FunctionType, name: str, all_reads: list[Read], values: Mapping[str, object]
) -> Contents:
    """What a user's function reaches through modules, imports, the environment and files."""
    second: dict[str, object] = {}
    users_names = {key for key, value in values.items() if _is_users_code(value)}
    unseen = []
    for read in all_reads:
        if read.name not in values and _is_added_built_in(read.name):
            second[f"the built-in {read.name}"] = vars(builtins)[read.name]
        module = values.get(read.name)
        if not isinstance(module, ModuleType):
            continue
        if library(module.__name__) is not None:
            second |= package_entries(module.__name__)
        path, value = _follow(module, read)
        if _is_users_code(value):
            users_names.add(path.rpartition(".")[2])
        if _draws_from_a_global_generator(value):
            unseen.append(f"draws from the shared generator of {path}, and not from tm.rng()")
        elif value is not _NO_SETTING:
            second[f"{path} in {name}"] = value

    outside = read_from_outside(function.__code__, users_names)
    imported = imports_of(function.__code__, function.__globals__.get("__package__"))
    second |= outside.second | imported.second
    unseen += outside.unseen + imported.unseen
    return Contents(second=second, unseen=unseen, draws=imported.draws)


def _is_added_built_in(name: str) -> bool:
    """Whether the user has put a value or a function of this name among Python's built-ins."""
    if name.startswith("_") or name not in vars(builtins):
        return False
    value = vars(builtins)[name]
    return _is_users_code(value) or not (callable(value) or value is NotImplemented)


def _draws_from_a_global_generator(value: object) -> bool:
    """Whether it is a function like ``np.random.normal``, whose seed is set elsewhere."""
    if not callable(value):
        return False
    return type(getattr(value, "__self__", None)).__name__ in ("RandomState", "Random")


def _is_users_code(value: object) -> bool:
    if isinstance(value, FunctionType):
        return library_of(value) is None
    return isinstance(value, type) and library(value.__module__) is None


def _follow(module: ModuleType, read: Read) -> tuple[str, object]:
    """Where ``module.a.b`` leads. A module that is used as a whole, say passed on, is the end."""
    path, holder = read.name, module
    value: object = module
    for attribute in read.attributes:
        if not isinstance(value, ModuleType):
            break
        holder = value
        if is_users_module(holder) and attribute not in vars(holder):
            return path, holder  # As in ``config.__dict__``, or by the module's ``__getattr__``.
        if not is_users_module(holder) and not _may_be_a_setting(holder, attribute):
            return path, _NO_SETTING
        with warnings.catch_warnings(action="ignore"):  # The user's own line will give them.
            value = getattr(holder, attribute, None)
        path += f".{attribute}"
    if _draws_from_a_global_generator(value):
        return path, value
    if not is_users_module(holder) and callable(value) and not _is_users_code(value):
        if isinstance(value, FunctionType | type) and is_small_package(holder.__name__):
            return path, value
        return path, _NO_SETTING  # The version of the library stands for its functions.
    return path, value


def _may_be_a_setting(module: ModuleType, attribute: str) -> bool:
    """The project has no settings, and `outside` sees to the state of the process."""
    package = module.__name__.partition(".")[0]
    return package not in (PROJECT, "os", "sys") or attribute == "argv"


def _of_a_library(function: FunctionType) -> dict[str, object]:
    """The code of a small package, and the public settings that one of its functions reads."""
    module = str(function.__globals__.get("__name__"))
    if not is_small_package(module):
        return {}
    names = {read.name for read in reads(function.__code__) if not read.name.startswith("_")}
    return package_entries(module) | {
        f"{key} in {module}.{function.__qualname__}": value
        for key, value in variables(function, names).items()
        if plain(value) is not None
    }


def open_class(kind: type, numbered: Callable[[str], str]) -> tuple[str, Contents]:
    """The name of a class in labels, and its contents."""
    package = library(kind.__module__)
    if package is not None:
        second = package_entries(kind.__module__)
        # Before Python 3.12, the classes of ``make_dataclass`` claim to be from this module.
        if kind.__module__ == "types" and dataclasses.is_dataclass(kind):
            members = {key: member for key, member in vars(kind).items() if key[0] != "_"}
            second[f"the members of {kind.__name__}"] = members
        return f"{kind.__qualname__} of {package}", Contents(second=second)
    name = numbered(f"class {kind.__name__}")
    contents = Contents({f"the bases of {name}": kind.__bases__})
    for key, member in sorted(vars(kind).items()):
        if key in _CLASS_NOISE:
            continue
        if not key.startswith("__") or isinstance(member, FunctionType):
            contents.first[f"{name}.{key}"] = member
        elif callable(member) or isinstance(member, classmethod | property):
            contents.second[f"{name}.{key}"] = member  # Such as a decorated ``__call__``.
    if library(type(kind).__module__) is None:
        contents.second[f"the metaclass of {name}"] = type(kind)
    return name, contents
