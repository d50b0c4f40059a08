"""What counts of an object: what it says of itself, or else its state."""

from __future__ import annotations

import collections.abc
import contextlib
import copy
import functools
import io
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, MemberDescriptorType

import numpy as np

from ..columns.recipe import is_ours
from .contents import Contents, UnlessEqual
from .libraries import beyond_pickle, of_library
from .reach import PROJECT, attached_to, library, pickled, wrapped
from .texts import code_digest

_LOCKS = ("lock", "RLock", "SemLock", "Lock")


def own_entries_method(value: object) -> collections.abc.Callable[[], Mapping[str, object]] | None:
    if not hasattr(type(value), "__fingerprint__"):
        return None
    return value.__fingerprint__  # type: ignore[attr-defined, no-any-return]


def by_name(entries: Mapping[str, object]) -> dict[str, object]:
    return {name: entries[name] for name in sorted(entries)}


def open_plainly(value: object) -> Contents:
    """What identifies an object, by the names of its attributes."""
    if method := own_entries_method(value):
        contents = Contents(dict(method()))
        if is_ours(type(value)) and hasattr(value, "__wrapped__"):  # It is a compiled loop.
            contents.second = attached_to(value)
            contents.second.pop("function", None)
        return contents
    if (inner := wrapped(value)) is not None:
        contents = Contents(inner, attached_to(value))
        if isinstance(value, property) and value.fset is not None:
            contents.second["setter"] = value.fset
        if isinstance(value, functools.partial) and len(value.keywords) > 1:
            contents.second["order"] = tuple(value.keywords)  # ``**keywords`` shows it.
        return contents
    if (known := of_library(value)) is not None:
        return known
    state = state_of(value)
    if state is None:
        return _without_a_state(value)
    contents = beyond_pickle(value)
    contents.first = state
    if library(type(value).__module__) is None:
        contents.second |= left_out_of_the_state(value, state)
    elif isinstance(value, BuiltinFunctionType):  # Its name alone does not tell math from cmath.
        contents.second["module"] = value.__module__
    return contents


def state_of(value: object) -> dict[str, object] | None:
    """An object's state as pickle would see it, or None if it has none that can be read."""
    parts = pickled(value)
    if parts is None:
        if library(type(value).__module__) not in (None, PROJECT):
            return None
        return _attributes(value, getattr(value, "__dict__", None))
    if isinstance(parts.maker, str):
        return {"name": parts.maker}
    arguments = parts.arguments
    if getattr(parts.maker, "__name__", "") == "__newobj__":
        arguments = arguments[1:]  # The first is the class.
    found: dict[str, object] = {"arguments": arguments} if arguments else {}
    found |= _attributes(value, parts.state)
    if parts.items is not None:
        found["items"] = parts.items
    return found


def _attributes(value: object, state: object) -> dict[str, object]:
    """A pickled state by name. Cached properties fill as the object is used, so they stay out."""
    if type(state) is tuple and len(state) == 2:
        ordinary, slots = state
        if type(slots) is dict and isinstance(ordinary, dict | None):
            state = {**(ordinary or {}), **slots}
    if type(state) is dict and all(isinstance(key, str) for key in state):
        return {key: state[key] for key in sorted(state) if cached_property(value, key) is None}
    return {} if state is None else {"state": state}


def cached_property(value: object, name: str) -> functools.cached_property[object] | None:
    member = getattr(type(value), name, None)
    return member if isinstance(member, functools.cached_property) else None


def left_out_of_the_state(value: object, state: Mapping[str, object]) -> dict[str, object]:
    """The attributes of a user's object that its pickle lacks. Forked workers still see them."""
    attributes = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        for name, member in vars(base).items():
            is_slot = isinstance(member, MemberDescriptorType) and not name.startswith("__")
            if is_slot and library(base.__module__) is None and hasattr(value, name):
                attributes[name] = getattr(value, name)
    left_out = {}
    for name, item in by_name(attributes).items():
        if name in state and state[name] is item:
            continue
        cached = cached_property(value, name)
        if cached is None:
            left_out[f"{name} as it is"] = item
        elif library(cached.func.__module__) is None:
            # What a cached property computes follows from the rest, but it may have been set.
            left_out[f"{name} as it is"] = UnlessEqual(item, _computed_again(value, cached))
    return left_out


def _computed_again(value: object, cached: functools.cached_property[object]) -> object:
    try:
        return cached.func(copy.copy(value))
    except Exception:
        return None


def _without_a_state(value: object) -> Contents:
    """A library's object that does not pickle. Unless its kind is known, it cannot be seen into."""
    kind = type(value)
    if kind.__name__ in _LOCKS or value is sys.stdout or value is sys.stderr:
        return Contents()
    if isinstance(value, io.IOBase):
        if value.closed or not value.readable():
            return Contents()
        name = getattr(value, "name", None)
        if isinstance(name, str | os.PathLike) and os.path.isfile(name):
            return Contents(files_behind=[os.path.abspath(name)])
    if isinstance(value, collections.abc.MappingView) and isinstance(
        value, collections.abc.Iterable
    ):
        return Contents(second={"items": list(value)})
    if isinstance(value, memoryview | mmap.mmap):
        with contextlib.suppress(ValueError):  # It is closed, or of a format that NumPy lacks.
            return Contents(second={"values": np.asarray(memoryview(value))})
    if isinstance(value, weakref.ref):
        return Contents(second={"target": value()})
    if isinstance(value, threading.local):
        return Contents(second={"attributes": vars(value)})
    if isinstance(value, CodeType):
        return Contents(second={"code": code_digest(value)})
    return Contents(unseen=[f"is a {kind.__module__}.{kind.__name__}, whose state cannot be read"])
