"""What can be known of a value in a user's function without running it."""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ...functors.fingerprint.reach import PROJECT, library

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice})
UNKNOWN = object()

_NEVER_THE_USERS = {PROJECT, "numba", *sys.stdlib_module_names} - {"__main__"}
_adopted: set[str | None] = set()

# A variable: the ID of the globals, cell or object that holds it, and its name.
Variable = tuple[int, str]


class Role(enum.Enum):
    """What a value means as a subscript."""

    OTHER = "anything else"
    INDEX = "differs for each train"
    WORKER = "differs for each worker"
    SLICE = "a range of places"


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An expression in a user's function.

    Attributes
    ----------
    known
        The value itself, if it exists before the function runs.
    target, variable, keys
        The object from outside the function that it is a part of, the variable that holds that
        object, and the subscripts that lead from there to this part.
    origins
        What it was computed from: ``"index."``, ``"data."`` and parts of that, or the `token` of
        something from outside.
    owner, attribute
        For ``owner.attribute``, which may be called next.
    parts
        The items of a tuple.
    formula
        The name of the operation that gave it, and its operands, where `spans` can evaluate that.
    """

    name: str = ""
    known: object = UNKNOWN
    target: object = None
    variable: Variable | None = None
    keys: tuple[Value, ...] = ()
    origins: frozenset[str] = frozenset()
    role: Role = Role.OTHER
    owner: Value | None = None
    attribute: str = ""
    parts: tuple[Value, ...] | None = None
    formula: tuple[Any, ...] = ()

    @classmethod
    def outside(cls, name: str, known: object, variable: Variable | None = None) -> Value:
        """A global, a captured variable or something that they hold."""
        target = None if type(known) in PLAIN or known is UNKNOWN else known
        value = cls(name, known, target, variable)
        return dataclasses.replace(value, origins=frozenset({value.token}))

    @classmethod
    def made_of(cls, values: Iterable[Value]) -> Value:
        """A new value that is computed from these."""
        return cls(origins=frozenset[str]().union(*(each.origins for each in values)))

    @property
    def is_outside(self) -> bool:
        return self.target is not None or self.variable is not None

    @property
    def token(self) -> str:
        return f"@{self.variable if self.target is None else id(self.target)}"

    @property
    def from_train(self) -> set[str]:
        """Those of its origins that differ from train to train."""
        return {origin for origin in self.origins if not origin.startswith("@")}


DATA = Value(origins=frozenset({"data."}))
INDEX = Value(origins=frozenset({"index."}), role=Role.INDEX, formula=("index",))


class UseKind(enum.Enum):
    """What a function does to something from outside."""

    ASK = "tests whether it is set, or has a key"
    READ = "computes with it"
    PASS = "hands it to code that cannot be read"
    WRITE = "gives it, or a part of it, a new value"
    ADD = "gives it a value that is computed from the old one, as += does"
    MAY_ADD = "uses += on a part of it, which is a copy if the subscript is an array"
    GROW = "calls a method that changes it, such as append"


class Use(NamedTuple):
    """One thing that a function does to `place`. `value` is what it writes there."""

    kind: UseKind
    place: Value
    value: Value
    line: int | None


def adopt(function: object) -> None:
    """Count the package of a kernel, step or reducer as the user's, even if it is installed."""
    if (package := _package(function) or _package(type(function))) not in _NEVER_THE_USERS:
        _adopted.add(package)


def is_users(value: object) -> bool:
    """Whether a function, a class or a module is the user's own, and no library's."""
    package = _package(value)
    if package is None or package in _adopted:
        return package is not None
    file = getattr(sys.modules.get(package), "__file__", None)
    return library(package) is None and not (file and _is_in_distribution(file))


@functools.cache
def _is_in_distribution(file: str) -> bool:
    """Whether a package was installed elsewhere, as by the environment modules of a cluster."""
    path = Path(file)
    return path.name == "__init__.py" and any(path.parent.parent.glob("*.dist-info"))


def _package(value: object) -> str | None:
    if isinstance(value, types.FunctionType):  # A decorator copies ``__module__``.
        module = value.__globals__.get("__name__")
    elif isinstance(value, types.ModuleType):
        module = value.__name__
    elif isinstance(value, type):
        module = value.__module__
    else:
        return None
    return str(module).partition(".")[0]


def attributes_of(value: object) -> dict[str, object]:
    """An object's own attributes, without running any of its code."""
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        found = {}
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                    found[name] = slot.__get__(value)
    return found


def undecorated(value: object) -> object:
    """The user's function behind a library's decorator, such as `tm.jit`, or else the value."""
    if isinstance(value, staticmethod):
        return value.__func__
    if isinstance(value, type | types.ModuleType | types.MethodType | functools.partial):
        return value
    if not callable(value) or is_users(value) or is_users(type(value)):
        return value
    inner = attributes_of(value).get("__wrapped__")
    return value if inner is None else undecorated(inner)
