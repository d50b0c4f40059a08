"""Noting what code does with the values that stand in for real ones."""

from __future__ import annotations

import inspect
import types
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...functors.columns.foreign import is_instance
from .values import PLAIN, UNKNOWN, Role, Use, UseKind, Value, attributes_of, is_users

# Attributes and functions that tell nothing of an array's values.
DESCRIBE = {"shape", "size", "ndim", "dtype", "nbytes", "len", "isinstance", "type"}
DESCRIBE |= {"empty_like", "zeros_like", "ones_like", "full_like"}

NOTHING = Value()
NEW_AXES = Value(role=Role.SLICE)  # Stands for the subscript of a reshaped view.


class UseLog(list[Use]):
    """The uses so far, and the `line` of the code that has the next one."""

    def __init__(self) -> None:
        self.line: int | None = None

    def note(self, kind: UseKind, place: Value, value: Value = NOTHING) -> None:
        for part in place.parts or ():
            self.note(kind, part, value)
        if place.is_outside:
            self.append(Use(kind, place, value, self.line))

    def read(self, values: Sequence[Value], kind: UseKind = UseKind.READ) -> Value:
        """Note that these values are computed with, and give the result."""
        for value in values:
            self.note(kind, value)
        return Value.made_of(values)

    def write(self, place: Value, value: Value) -> None:
        self.read([value])
        self.note(UseKind.ADD if place.token in value.origins else UseKind.WRITE, place, value)

    def attribute(self, owner: Value, name: str) -> Value:
        if name == "shape":
            return Value(formula=(name, owner))
        if name in DESCRIBE:
            return NOTHING
        holder = owner.known
        kind = holder if isinstance(holder, type) else type(holder)
        full_name = f"{owner.name}.{name}"
        if isinstance(holder, types.ModuleType):
            found = vars(holder).get(name, UNKNOWN)
            if not is_users(holder):
                return Value(name, found, attribute=name)
            return Value.outside(full_name, found, (id(vars(holder)), name))
        if not is_users(kind) and not isinstance(
            holder, types.SimpleNamespace | types.FunctionType
        ):
            return replace(
                owner, known=UNKNOWN, owner=owner, attribute=name, parts=None, formula=()
            )
        own = attributes_of(holder)
        found = own[name] if name in own else inspect.getattr_static(holder, name, UNKNOWN)
        if isinstance(found, property):
            return self.call(Value(known=found.fget), [owner], {})
        if isinstance(found, types.FunctionType) and name not in own:
            found = types.MethodType(found, holder)
        return Value.outside(full_name, found, (id(holder), name))

    def item(self, container: Value, key: Value) -> Value:
        self.read([key])
        holder: Any = container.known
        if type(holder) in (dict, list, tuple) and type(key.known) in (int, str):
            try:
                found = holder[key.known]
            except (LookupError, TypeError):
                found = None
            if type(found) not in PLAIN:
                self.note(UseKind.READ, container)
                return Value.outside(f"{container.name}[{key.known!r}]", found)
        if is_instance(holder, "h5py", "Dataset"):
            return self.read([container, key])
        if is_instance(holder, "h5py", "Group") and holder and isinstance(key.known, str):
            return Value.outside(container.name, holder.get(key.known))
        part = replace(part_of(container, key), formula=("item", container, key))
        if type(key.known) in (int, str) and not container.is_outside:
            return traced(part, f"{key.known}.")
        return part

    def call(self, callee: Value, arguments: list[Value], keywords: Mapping[str, Value]) -> Value:
        """Note what a call does, and give its result."""
        raise NotImplementedError


def part_of(container: Value, key: Value) -> Value:
    keys = (*container.keys, *(key.parts or (key,)))
    origins = container.origins | key.origins
    return Value(container.name, UNKNOWN, container.target, container.variable, keys, origins)


def traced(value: Value, suffix: str) -> Value:
    """The value, with its origins in the train narrowed down. A suffix with ``=`` is the last."""
    narrowed = {origin for origin in value.from_train if "=" not in origin}
    origins = (value.origins - narrowed) | {origin + suffix for origin in narrowed}
    return replace(value, origins=origins)
