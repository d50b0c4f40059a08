"""Finding a shared array that a user's code can reach, and so might write to."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Iterable

import numpy as np

from ...functors.columns.column import Column
from ...functors.columns.stored import Store
from ...functors.fingerprint import reach
from ...workers.shared import is_output

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice})
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)

# A member without a name of its own goes by the name of what holds it.
_Members = Iterable[tuple[str | None, object]]


def reachable_output(root: object) -> str | None:
    """The name of the variable that leads to such an array, if there is one.

    Pickling alone would not find it: a function from a module travels without its globals.
    """
    for reached in reach.walk("the job", root, _named_members):
        if isinstance(reached.value, np.ndarray) and is_output(reached.value):
            return reached.name
    return None


def _named_members(holder: reach.Reached) -> reach.Members:
    members = _members(holder.value)
    return [(name or holder.name, item) for name, item in members if type(item) not in _PLAIN]


def _members(value: object) -> _Members:
    """Where the search goes on. A write would be lost silently, so it has no limit of depth."""
    if isinstance(value, np.ndarray):
        return _unnamed(value.ravel().tolist() if value.dtype.hasobject else ())
    if type(value) is dict:
        return _unnamed([*value, *value.values()])
    if isinstance(value, _SEQUENCES) and type(value) in _SEQUENCES:
        return _unnamed(value)
    if isinstance(value, types.FunctionType):
        return _of_function(value)
    if isinstance(value, functools.partial):
        return [*_unnamed([value.func, *value.args]), *value.keywords.items()]
    if isinstance(value, property):
        return _unnamed([value.fget, value.fset])
    if (inner := reach.wrapped(value)) is not None:
        return _unnamed(inner.values())
    if isinstance(value, type):
        if reach.library(value.__module__) is not None:
            return ()
        return [*vars(value).items(), (None, value.__bases__)]
    if isinstance(value, types.ModuleType | np.generic | np.dtype):
        return ()
    return _of_object(value)


def _of_function(function: types.FunctionType) -> _Members:
    variables = reach.named_variables(function)
    if reach.library_of(function) is not None:
        return [pair for pair in variables.items() if pair[0] in function.__code__.co_freevars]
    in_modules = reach.module_attributes(function, variables)
    return [*variables.items(), *in_modules.items(), *vars(function).items()]


def _of_object(value: object) -> _Members:
    attributes: dict[str, object] = getattr(value, "__dict__", {})
    package = reach.library(type(value).__module__)
    if package == reach.PROJECT and not isinstance(value, tuple):
        # Kernels get copies of a source's data, and the project's own code writes to no input.
        if isinstance(value, Store) or (isinstance(value, Column) and not value.traits.computes):
            return ()
        return [pair for pair in attributes.items() if not isinstance(pair[1], np.ndarray)]
    parts = reach.pickled(value)
    # If an object that does not pickle has to travel, pickling will object.
    held = attributes.values() if parts is None else [parts.arguments, parts.state, parts.items]
    named = attributes.items() if package is None else ()
    return [*named, *_unnamed([type(value), *held])]


def _unnamed(items: Iterable[object]) -> _Members:
    return ((None, item) for item in items)
