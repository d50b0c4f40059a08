"""Finding a shared array that a user's code can reach, and so might write to."""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...engine.lost_writes import nested_codes, variables_of
from ...functors.columns.column import Column
from ...functors.columns.stored import Store
from ...functors.fingerprint.bytecode import library
from ...workers.shared import is_output

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice})

_Members = Iterable[tuple[str | None, Any]]


def reachable_output(root: object) -> str | None:
    """The name of the variable that leads to such an array, if there is one.

    Pickling alone would not find it: a function from a module travels without its globals.
    """
    seen: dict[int, object] = {}  # It keeps them alive, so that no ID comes twice.
    todo = [("the job", root)]
    while todo:
        name, value = todo.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, np.ndarray) and is_output(value):
                return name
            members = _members(value)
            todo += [(own or name, item) for own, item in members if type(item) not in _PLAIN]
    return None


def _members(value: Any) -> _Members:
    if isinstance(value, np.ndarray):
        return _unnamed(value.ravel().tolist() if value.dtype.hasobject else ())
    if type(value) is dict:
        return _unnamed([*value, *value.values()])
    if type(value) in (list, tuple, set, frozenset, collections.deque):
        return _unnamed(value)
    if isinstance(value, types.FunctionType):
        return _of_function(value)
    if isinstance(value, types.MethodType):
        return _unnamed([value.__func__, value.__self__])
    if isinstance(value, staticmethod | classmethod):
        return _unnamed([value.__func__])
    if isinstance(value, property):
        return _unnamed([value.fget, value.fset])
    if isinstance(value, type):
        own = library(value.__module__) is None
        return [*vars(value).items(), (None, value.__bases__)] if own else ()
    if isinstance(value, types.ModuleType | np.generic | np.dtype):
        return ()
    return _of_object(value)


def _of_function(function: types.FunctionType) -> _Members:
    found = variables_of(function)
    if library(function.__globals__.get("__name__")) is not None:
        return [pair for pair in found if pair[0] in function.__code__.co_freevars]
    names = {name for code in nested_codes(function.__code__) for name in code.co_names}
    modules = set()
    for name, value in found:  # It grows by what is used of the user's modules.
        mine = isinstance(value, types.ModuleType) and library(value.__name__) is None
        if mine and value not in modules:
            modules.add(value)
            found += [(f"{name}.{key}", vars(value)[key]) for key in names & vars(value).keys()]
    return [*found, *vars(function).items()]


def _of_object(value: Any) -> _Members:
    attributes = list(getattr(value, "__dict__", {}).items())
    package = library(type(value).__module__)
    if package == "trainmap" and not isinstance(value, tuple):
        # Kernels get copies of a source's data, and the project's own code writes to no input.
        if isinstance(value, Store) or (isinstance(value, Column) and not value.traits.computes):
            return ()
        return [pair for pair in attributes if not isinstance(pair[1], np.ndarray)]
    if isinstance(value, functools.partial):
        return [*_unnamed([value.func, *value.args]), *value.keywords.items()]
    pickled: list[Any] = [item for _, item in attributes]
    with contextlib.suppress(Exception):  # If it has to travel, pickling will object.
        _, arguments, state, items, pairs = (*value.__reduce_ex__(4), None, None, None)[:5]
        pickled = [arguments, state, *(items or ()), *(pairs or ())]
    return [*_unnamed([type(value), *pickled]), *(attributes if package is None else ())]


def _unnamed(items: Iterable[Any]) -> _Members:
    return ((None, item) for item in items)
