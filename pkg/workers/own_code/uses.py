"""Listing what a user's function does to things from outside, in the order of its code.

The bytecode is stepped through once, with a `Value` in the place of each real value. Both sides
of a branch are taken, and calls of the user's other functions are followed. Source text would be
easier to read, but code that was typed in has none.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from .frame import Frame
from .use_log import DESCRIBE, NEW_AXES, NOTHING, UseLog, part_of
from .values import UNKNOWN, Role, UseKind, Value, is_users, undecorated

_MOST_CALLS = 200  # Code beyond them counts as code that cannot be read.

# Methods and functions, by what they do.
_VIEW = {"reshape", "ravel", "view", "squeeze", "transpose", "swapaxes", "numpy", "asarray"}
_OVERWRITE = {"fill", "clear", "fill_", "zero_", "copy_"}
_GROW = {"append", "appendleft", "extend", "insert", "add", "update", "remove", "discard", "put"}
_GROW |= {"write", "writelines", "write_direct", "resize", "create_dataset", "create_group"}
_IN_PLACE = {"iadd", "isub", "imul", "itruediv", "ior", "iand"}
_FILL_FIRST_ARGUMENT = {"copyto", "putmask", "read_direct", "readinto"}
_OUTPUT_KEYWORDS = ("out", "output", "dst")


class Uses(UseLog):
    """The uses of all the functions that `enter` was called for."""

    def __init__(self) -> None:
        super().__init__()
        self._calls = 0
        self._inside: set[types.CodeType] = set()

    def enter(self, function: object, arguments: Sequence[Value], method: str = "") -> None:
        """Add the uses of a function that the engine calls, or of an object's `method`."""
        self._calls = 0
        callee = Value.outside("self", function)
        if method:
            callee = self.attribute(callee, method)
        self.note(UseKind.READ, self.call(callee, list(arguments), {}))

    def call(self, callee: Value, arguments: list[Value], keywords: Mapping[str, Value]) -> Value:
        function = undecorated(callee.known)
        if isinstance(function, functools.partial):
            first = [Value.outside("an argument", each) for each in function.args]
            given = {key: Value.outside(key, each) for key, each in function.keywords.items()}
            return self.call(Value(known=function.func), first + arguments, {**given, **keywords})
        if isinstance(function, types.MethodType):
            owner = Value.outside("self", function.__self__)
            return self.call(Value(known=function.__func__), [owner, *arguments], keywords)
        if is_users(type(function)) and callable(function):
            return self.call(self.attribute(callee, "__call__"), arguments, keywords)
        if isinstance(function, types.FunctionType) and is_users(function):
            if self._calls < _MOST_CALLS and function.__code__ not in self._inside:
                return self._follow(function, arguments, keywords)
            return self.read([*arguments, *keywords.values()], UseKind.PASS)
        return self._library_call(callee, arguments, dict(keywords))

    def _follow(
        self, function: types.FunctionType, arguments: list[Value], keywords: Mapping[str, Value]
    ) -> Value:
        code = function.__code__
        parameters = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False))
        defaults |= function.__kwdefaults__ or {}
        names = {name: Value.outside(name, each) for name, each in defaults.items()}
        for name, value in zip(parameters, arguments, strict=False):
            names[name] = replace(value, name=name) if value.name == "an argument" else value
        names |= keywords
        if code.co_flags & inspect.CO_VARARGS:
            rest = tuple(arguments[len(parameters) :])
            name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
            names[name] = replace(Value.made_of(rest), parts=rest)
        self._calls += 1
        self._inside.add(code)
        line = self.line
        result = Frame(self, function, code, names).run()
        self.line = line
        self._inside.remove(code)
        return result

    def _library_call(
        self, callee: Value, arguments: list[Value], keywords: dict[str, Value]
    ) -> Value:
        """A call whose effect is known by its name alone."""
        name = callee.attribute or callee.name
        owner = callee.owner or NOTHING
        if name == "worker_id":
            return Value(role=Role.WORKER)
        if name == "len" and arguments:
            return Value(formula=(name, arguments[0]))
        if name in DESCRIBE:
            return NOTHING
        if name == "int" and arguments:
            return replace(
                self.read(arguments), role=arguments[0].role, formula=arguments[0].formula
            )
        if name in ("range", "arange", "slice", "enumerate") and not callee.owner and not keywords:
            return replace(
                Value.made_of([callee, self.read(arguments)]), formula=(name, *arguments)
            )
        if name in _VIEW and (callee.owner or arguments):
            return part_of(callee.owner or arguments[0], NEW_AXES)
        if name == "at" and len(arguments) > 1:  # np.add.at
            self.note(UseKind.ADD, part_of(arguments[0], arguments[1]), self.read(arguments[1:]))
            return NOTHING
        if name.strip("_") in _IN_PLACE and (
            operands := [*filter(None, [callee.owner]), *arguments]
        ):
            self.note(UseKind.ADD, operands[0], self.read(operands[1:]))
            return operands[0]
        if name in ("hasattr", "getattr") and len(arguments) > 1:
            found = self.attribute(arguments[0], str(arguments[1].known))
            self.note(UseKind.ASK, found)
            return found

        output = next((keywords.pop(key) for key in _OUTPUT_KEYWORDS if key in keywords), None)
        if isinstance(callee.known, np.ufunc) and len(arguments) > callee.known.nin:
            output = arguments.pop()
        elif name in _FILL_FIRST_ARGUMENT and arguments:
            output = arguments.pop(0)
        inputs = [*arguments, *keywords.values()]
        if output is not None:
            self.write(output, self.read([owner, *inputs]))
            return replace(output, known=UNKNOWN)
        if owner.is_outside:
            return self._method_call(owner, name, inputs)
        self.read([owner])
        is_harmless = getattr(callee.known, "__module__", None) in ("builtins", "numpy")
        return Value.made_of(
            [callee, self.read(inputs, UseKind.READ if is_harmless else UseKind.PASS)]
        )

    def _method_call(self, owner: Value, name: str, inputs: list[Value]) -> Value:
        given = self.read(inputs, UseKind.PASS)
        if name in _OVERWRITE:
            self.write(owner, given)
        elif name in _GROW:
            self.note(UseKind.GROW, owner, given)
        elif name == "__setitem__" and inputs:
            self.write(part_of(owner, inputs[0]), inputs[-1])
        elif name == "setdefault" and inputs:
            self.note(UseKind.ASK, owner)
            self.write(part_of(owner, inputs[0]), inputs[-1])
        else:
            self.note(UseKind.READ, owner)
        if name in ("get", "setdefault") and inputs:
            return part_of(owner, inputs[0])
        if name in ("values", "items"):
            return replace(owner, known=UNKNOWN)
        return Value.made_of([owner, given])
