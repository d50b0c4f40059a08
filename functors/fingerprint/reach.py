"""What a function or an object can reach.

Three things ask this, each with its own policy on where to stop: fingerprints, the check for
lost writes, and the refusal to ship a shared array. How a value is opened is here alone.
"""

from __future__ import annotations

import copyreg
import functools
import site
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import NamedTuple, TypeGuard

from ..runtime.bytecode import closure_of, names_in

PROJECT = __name__.partition(".")[0]

Members = Iterable[tuple[str, object]]


def library(module: str | None) -> str | None:
    """The name and version of the installed package of a module, or None for the user's own."""
    top = (module or "").partition(".")[0]
    if top in (PROJECT, "builtins"):
        return top
    loaded = sys.modules.get(top)
    if loaded is None or top in ("__main__", "__mp_main__"):
        return None
    file = vars(loaded).get("__file__") or next(iter(vars(loaded).get("__path__", ())), None)
    installed = is_installed(file) if file else top in sys.stdlib_module_names
    if not installed:
        return None
    return f"{top} {vars(loaded).get('__version__', '')}".strip()


def library_of(function: FunctionType) -> str | None:
    """`library` for a function. A decorator copies ``__module__``, so ask where the code is."""
    return library(function.__globals__.get("__name__"))


@functools.cache
def is_installed(file: str) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(Path(file).is_relative_to(folder) for folder in folders)


def is_users_module(value: object) -> TypeGuard[ModuleType]:
    return isinstance(value, ModuleType) and library(value.__name__) is None


def variables(function: FunctionType, names: Collection[str]) -> dict[str, object]:
    """The values of those of these names that are a function's globals or captured by it."""
    space = function.__globals__
    unassigned_too = function.__code__.co_freevars
    found = {name: space[name] for name in names if name in space and name not in unassigned_too}
    found |= {name: value for name, value in closure_of(function).items() if name in names}
    return {name: found[name] for name in sorted(found)}


def named_variables(function: FunctionType) -> dict[str, object]:
    """All that a function names, whether it reads it or writes to it, and its defaults."""
    code = function.__code__
    arguments = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(arguments[::-1], (function.__defaults__ or ())[::-1], strict=False))
    defaults |= function.__kwdefaults__ or {}
    outer = variables(function, names_in(code) | set(code.co_freevars))
    # In ``def kernel(..., out=out)`` the name means the default.
    return outer | defaults


def module_attributes(function: FunctionType, values: Mapping[str, object]) -> dict[str, object]:
    """Those attributes of the user's modules among `values` that the function names."""
    names = names_in(function.__code__)
    modules = [(name, value) for name, value in values.items() if is_users_module(value)]
    found: dict[str, object] = {}
    seen = set()
    for name, module in modules:  # The list grows by the submodules.
        if module in seen:
            continue
        seen.add(module)
        for attribute in sorted(names & vars(module).keys()):
            value = found[f"{name}.{attribute}"] = vars(module)[attribute]
            if is_users_module(value):
                modules.append((f"{name}.{attribute}", value))
    return found


def wrapped(value: object) -> dict[str, object] | None:
    """What a partial, a method or a property holds. None for any other value."""
    if isinstance(value, functools.partial):
        keywords = {name: value.keywords[name] for name in sorted(value.keywords)}
        return {"function": value.func, "arguments": value.args} | keywords
    if isinstance(value, MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, property):
        return {"function": value.fget}
    if isinstance(value, functools.cached_property):
        return {"function": value.func}
    if type(value) in (staticmethod, classmethod):
        return {"function": value.__func__}  # type: ignore[attr-defined]
    return None


def attached_to(wrapper: object) -> dict[str, object]:
    """The attributes that a user has given to a wrapped function, as in ``kernel.gain = 2``."""
    if isinstance(wrapper, MethodType | functools.cached_property):
        return {}
    attributes = getattr(wrapper, "__dict__", {})
    return {name: attributes[name] for name in sorted(attributes) if not name.startswith("_")}


class Pickled(NamedTuple):
    """An object as pickle takes it apart. `maker` is a name if it pickles as a global."""

    maker: object
    arguments: tuple[object, ...] = ()
    state: object = None
    items: list[object] | None = None


def pickled(value: object) -> Pickled | None:
    """The parts of an object, or None if it does not pickle, as a lock or an open file."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(parts, str):
        return Pickled(parts)
    maker, arguments, *optional = parts
    state, items, pairs = (*optional, None, None, None)[:3]
    if items is None and pairs is None:
        return Pickled(maker, arguments, state)
    return Pickled(maker, arguments, state, [*(items or ()), *(pairs or ())])


class Reached(NamedTuple):
    """A value, the name of the variable that holds it, and what it was reached through."""

    name: str
    value: object
    holder: Reached | None = None

    def path(self) -> Iterator[object]:
        """The values on the way here, the nearest first."""
        holder = self.holder
        while holder is not None:
            yield holder.value
            holder = holder.holder


def walk(name: str, root: object, members: Callable[[Reached], Members]) -> Iterator[Reached]:
    """Each value that `members` leads to from the root, once, depth first and without recursion."""
    seen: dict[int, object] = {}  # It keeps the values alive, so that no ID comes twice.
    todo = [Reached(name, root)]
    while todo:
        reached = todo.pop()
        if id(reached.value) not in seen:
            seen[id(reached.value)] = reached.value
            yield reached
            todo += [Reached(*member, reached) for member in members(reached)][::-1]
