"""Listing what a user's function does to things from outside, in the order of its code.

The bytecode is stepped through once, with a `Value` in the place of each real value. Both sides
of a branch are taken, and calls of the user's other functions are followed. Source text would be
easier to read, but code that was typed in has none.
"""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import types
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...functors.columns.foreign import is_instance
from ...functors.runtime.bytecode import instructions
from .values import (
    DATA,
    PLAIN,
    UNKNOWN,
    Role,
    Use,
    UseKind,
    Value,
    attributes_of,
    is_users,
    undecorated,
)

_MOST_CALLS = 200  # Code beyond them counts as code that cannot be read.
_NOTHING = Value()
_NEW_AXES = Value(role=Role.SLICE)  # Stands for the subscript of a reshaped view.
_NULL = Value()  # The interpreter's filler beside a callable.

# Attributes, methods and functions, by what they do.
_DESCRIBE = {"shape", "size", "ndim", "dtype", "nbytes", "len", "isinstance", "type"}
_DESCRIBE |= {"empty_like", "zeros_like", "ones_like", "full_like"}
_VIEW = {"reshape", "ravel", "view", "squeeze", "transpose", "swapaxes", "numpy", "asarray"}
_OVERWRITE = {"fill", "clear", "fill_", "zero_", "copy_"}
_GROW = {"append", "appendleft", "extend", "insert", "add", "update", "remove", "discard", "put"}
_GROW |= {"write", "writelines", "write_direct", "resize", "create_dataset", "create_group"}
_FILL_FIRST_ARGUMENT = {"copyto", "putmask", "read_direct", "readinto"}
_OUTPUT_KEYWORDS = ("out", "output", "dst")

# Instructions that leave no result on the stack, and those of them that change nothing on it.
_NO_RESULT = ("POP_", "JUMP", "STORE_", "DELETE_", "END_", "LIST_", "SET_", "MAP_", "DICT_", "R")
_IGNORED = {"PRECALL", "NOP", "TO_BOOL", "MAKE_CELL", "COPY_FREE_VARS", "NOT_TAKEN", "RESUME"}
_NEVER_GO_ON = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACK")

_instructions = functools.lru_cache(256)(instructions)


class Uses(list[Use]):
    """The uses of all the functions that `enter` was called for."""

    def __init__(self) -> None:
        self.line: int | None = None
        self._calls = 0
        self._inside: set[types.CodeType] = set()

    def enter(self, function: object, arguments: Sequence[Value], method: str = "") -> None:
        """Add the uses of a function that the engine calls, or of an object's `method`."""
        self._calls = 0
        callee = Value.outside("self", function)
        if method:
            callee = self.attribute(callee, method)
        self.note(UseKind.READ, self.call(callee, list(arguments), {}))

    def note(self, kind: UseKind, place: Value, value: Value = _NOTHING) -> None:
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
        if name in _DESCRIBE:
            return _NOTHING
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
            return replace(owner, known=UNKNOWN, owner=owner, attribute=name, parts=None)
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
        part = _part(container, key)
        if type(key.known) in (int, str) and not container.is_outside:
            return _traced(part, f"{key.known}.")
        return part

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
        result = _Frame(self, function, code, names).run()
        self.line = line
        self._inside.remove(code)
        return result

    def _library_call(
        self, callee: Value, arguments: list[Value], keywords: dict[str, Value]
    ) -> Value:
        """A call whose effect is known by its name alone."""
        name = callee.attribute or callee.name
        owner = callee.owner or _NOTHING
        if name == "worker_id":
            return Value(role=Role.WORKER)
        if name in _DESCRIBE:
            return _NOTHING
        if name == "int" and arguments:
            return replace(self.read(arguments), role=arguments[0].role)
        if name in _VIEW and (callee.owner or arguments):
            return _part(callee.owner or arguments[0], _NEW_AXES)
        if name == "at" and len(arguments) > 1:  # np.add.at
            self.note(UseKind.ADD, _part(arguments[0], arguments[1]), self.read(arguments[1:]))
            return _NOTHING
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
            self.write(_part(owner, inputs[0]), inputs[-1])
        elif name == "setdefault" and inputs:
            self.note(UseKind.ASK, owner)
            self.write(_part(owner, inputs[0]), inputs[-1])
        else:
            self.note(UseKind.READ, owner)
        if name in ("get", "setdefault") and inputs:
            return _part(owner, inputs[0])
        if name in ("values", "items"):
            return replace(owner, known=UNKNOWN)
        return Value.made_of([owner, given])


def _part(container: Value, key: Value) -> Value:
    keys = (*container.keys, *(key.parts or (key,)))
    origins = container.origins | key.origins
    return Value(container.name, UNKNOWN, container.target, container.variable, keys, origins)


def _traced(value: Value, suffix: str) -> Value:
    """The value, with its origins in the train narrowed down. A suffix with ``=`` is the last."""
    narrowed = {origin for origin in value.from_train if "=" not in origin}
    origins = (value.origins - narrowed) | {origin + suffix for origin in narrowed}
    return replace(value, origins=origins)


def _is_copy(value: Value) -> bool:
    """Whether ``+=`` on it leaves what it came from as it is, until the sum is stored there."""
    target = value.target
    if isinstance(value.known, int | float | complex | str | bytes | tuple | np.generic):
        return True
    if isinstance(target, np.ndarray):
        single = [key for key in value.keys if key.role is not Role.SLICE and key.known is not ...]
        return _NEW_AXES not in value.keys and len(single) >= max(target.ndim, 1)
    if isinstance(target, dict | list | tuple):
        items = target.values() if isinstance(target, dict) else target
        return bool(value.keys) and type(next(iter(items), [])) in PLAIN
    return target is not None and bool(value.keys or value.owner)


def _is_stored_part(value: Value) -> bool:
    """Whether it was only taken out of something, as ``data["cellId"][0]``, and not computed."""
    return bool(value.keys) and _NOTHING not in value.keys


def _is_surely_view(value: Value) -> bool:
    return all(key.role is not Role.OTHER or type(key.known) is int for key in value.keys)


class _Frame:
    """One pass through the code of a function, or of a comprehension or function within it."""

    def __init__(
        self,
        uses: Uses,
        function: types.FunctionType,
        code: types.CodeType,
        names: dict[str, Value],
    ) -> None:
        self._uses = uses
        self._function = function
        self._code = code
        self._names = names
        self._cells = dict(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        )
        self._stack: list[Value] = []
        self._keywords: tuple[str, ...] = ()
        self._returned: list[Value] = []

    def run(self) -> Value:
        """Note the uses, and give what the code returns."""
        stacks_at_targets: dict[int, list[Value]] = {}
        for step in _instructions(self._code):
            if not self._stack:
                self._stack = stacks_at_targets.get(step.offset, [])
            self._uses.line = step.positions.lineno if step.positions else None
            if step.opname not in _IGNORED:
                self._do(step)
            if step.opcode in dis.hasjrel:
                stacks_at_targets[step.argval] = list(self._stack)
            if step.opname.startswith(_NEVER_GO_ON) and "_IF_" not in step.opname:
                self._stack = []
        if len(self._returned) == 1:
            return self._returned[0]
        return self._uses.read(self._returned)

    def _pop(self, count: int) -> list[Value]:
        """The top of the stack. What an exception has put there is not known."""
        missing = [_NOTHING] * max(count - len(self._stack), 0)
        split = max(len(self._stack) - count, 0)
        popped = self._stack[split:]
        del self._stack[split:]
        return missing + popped

    def _do(self, step: dis.Instruction) -> None:
        name, count = step.opname, step.arg or 0
        effect = dis.stack_effect(step.opcode, step.arg, jump=False)
        if "_FAST" in name or name.endswith(("_DEREF", "_GLOBAL")):
            self._variables(step, effect)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            role = Role.SLICE if isinstance(step.argval, slice) else Role.OTHER
            self._stack.append(Value(known=step.argval, role=role))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            found = self._uses.attribute(self._pop(1)[0], step.argval)
            self._stack += [found] + [_NULL] * effect
        elif name == "STORE_ATTR":
            value, owner = self._pop(2)
            self._bind(self._uses.attribute(owner, step.argval), value)
        elif name.endswith(("_SUBSCR", "_SLICE")) or (name, step.argrepr) == ("BINARY_OP", "[]"):
            self._subscript(name, count)
        elif name == "BINARY_OP":
            self._operator(step.argrepr, *self._pop(2))
        elif name in ("CALL", "CALL_KW"):
            self._call(name, count)
        elif name == "CALL_FUNCTION_EX":
            callee, packed, *_ = (each for each in self._pop(1 - effect) if each is not _NULL)
            arguments = list(packed.parts or [packed])
            self._stack.append(self._uses.call(callee, arguments, {}))
        elif name == "KW_NAMES":
            self._keywords = self._code.co_consts[count]
        elif name == "PUSH_NULL":
            self._stack.append(_NULL)
        elif name == "COPY":
            top = self._pop(count)
            self._stack += [*top, top[0]]
        elif name == "SWAP":
            top = self._pop(count)
            self._stack += [top[-1], *top[1:-1], top[0]]
        elif name == "BUILD_TUPLE":
            parts = tuple(self._pop(count))
            self._stack.append(replace(Value.made_of(parts), parts=parts))
        elif name == "UNPACK_SEQUENCE":
            [packed] = self._pop(1)
            self._stack += reversed(packed.parts or [_part(packed, _NOTHING)] * count)
        elif name == "MAKE_FUNCTION":
            self._nested(self._pop(1 - effect)[-1].known)
        elif name == "GET_ITER" and self._stack and self._stack[-1].is_outside:
            pass  # Its items are parts of it.
        elif name == "RETURN_VALUE":
            self._returned += self._pop(1)
        elif name == "FOR_ITER":
            [items] = self._pop(1)
            self._stack += [items, _part(items, _NOTHING)]
        else:
            self._any_other(name, effect)

    def _any_other(self, name: str, effect: int) -> None:
        is_test = name in ("IS_OP", "CONTAINS_OP", "UNARY_NOT") or "JUMP" in name
        kind = UseKind.ASK if is_test else UseKind.READ
        if name == "POP_TOP":
            self._pop(1)
        elif name.startswith(_NO_RESULT) and effect <= 0:
            self._uses.read(self._pop(-effect), kind)
        elif name.startswith(("LOAD_", "PUSH_")):
            self._stack += [_NOTHING] * effect
        else:
            operands = self._pop(max(1 - effect, int(name.startswith("BEFORE_"))))
            self._stack += [self._uses.read(operands, kind)] * (len(operands) + effect)

    def _variables(self, step: dis.Instruction, effect: int) -> None:
        """Load or store variables. One instruction may do that for two locals."""
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
        for verb, name in zip(verbs, names, strict=False):
            outer = self._outer(name, step.opname)
            if verb == "LOAD":
                self._stack.append(outer or self._names.get(name, DATA))
                continue
            [value] = self._pop(1)
            if outer is not None:
                self._bind(outer, value)
            else:
                self._assign(name, value)
        if step.opname == "LOAD_GLOBAL" and effect == 2:
            self._stack.insert(-1, _NULL)

    def _assign(self, name: str, value: Value) -> None:
        old = self._names.get(name, _NOTHING)
        if old.keys and old.token != value.token:  # On another branch, the old value is used.
            self._uses.read([old])
        if not value.parts and not _is_stored_part(value):
            value = _traced(value, f"={name}.")
        self._names[name] = value

    def _outer(self, name: str, opname: str) -> Value | None:
        """The global or captured variable that an instruction means, if it means one."""
        if opname.endswith("_GLOBAL"):
            space = self._function.__globals__
            builtin = vars(builtins).get(name, UNKNOWN)
            return Value.outside(name, space.get(name, builtin), (id(space), name))
        if not opname.endswith("_DEREF") or name not in self._cells:
            return None
        cell = self._cells[name]
        try:
            return Value.outside(name, cell.cell_contents, (id(cell), name))
        except ValueError:  # It is not assigned yet.
            return Value.outside(name, UNKNOWN, (id(cell), name))

    def _bind(self, place: Value, value: Value) -> None:
        """Give a variable a new value, which leaves the old value as it is."""
        if place.owner is not None:  # An attribute of a library's object.
            self._uses.write(place, value)
        elif value.variable != place.variable or value.keys:  # After += it holds what it held.
            self._uses.read([value])
            kind = UseKind.ADD if place.token in value.origins else UseKind.WRITE
            self._uses.note(kind, replace(place, target=None), value)

    def _subscript(self, name: str, count: int) -> None:
        if name.endswith("_SLICE"):
            bounds = self._uses.read(self._pop(count or 2))
            self._stack.append(replace(bounds, role=Role.SLICE))
        if name.startswith("BINARY"):
            self._stack.append(self._uses.item(*self._pop(2)))
        elif name.startswith("STORE"):
            value, container, key = self._pop(3)
            if container.token != value.token or not value.is_outside or _is_copy(value):
                self._uses.write(_part(container, key), value)
            else:  # The end of ``container[key] += ...``, or a copy within the container.
                self._uses.note(UseKind.ADD, _part(container, key), value)
        elif name.startswith("DELETE"):
            self._uses.note(UseKind.GROW, _part(*self._pop(2)))

    def _operator(self, symbol: str, left: Value, right: Value) -> None:
        if symbol.endswith("=") and left.is_outside and not _is_copy(left):
            self._uses.read([right])
            self._uses.note(UseKind.ADD if _is_surely_view(left) else UseKind.MAY_ADD, left, right)
            self._stack.append(replace(left, origins=left.origins | right.origins))
            return
        # Adding to one element is noted when the sum is stored, so that is no read of its own.
        is_sum = symbol.endswith("=") and left.is_outside
        self._uses.read([right] if is_sum else [left, right])
        result = Value.made_of([left, right])
        for moving, fixed in ((left, right), (right, left)):
            if symbol in ("+", "-", "*") and type(fixed.known) is int:
                result = replace(result, role=moving.role)
        self._stack.append(result)

    def _call(self, name: str, count: int) -> None:
        keywords, self._keywords = self._keywords, ()
        if name == "CALL_KW":
            keywords = self._pop(1)[0].known  # type: ignore[assignment]
        values = self._pop(count + 2)
        callee, *given = [each for each in values if each is not _NULL] or [_NOTHING]
        positional = len(given) - len(keywords)
        named = dict(zip(keywords, given[positional:], strict=False))
        self._stack.append(self._uses.call(callee, given[:positional], named))

    def _nested(self, code: object) -> None:
        """Take a comprehension or an inner function as called where it is made."""
        result = _NOTHING
        if isinstance(code, types.CodeType):
            names = {name: self._names[name] for name in code.co_freevars if name in self._names}
            names[".0"] = _NOTHING  # What a comprehension goes through. Its call adds the origins.
            result = self._uses.read([_Frame(self._uses, self._function, code, names).run()])
        self._stack.append(result)
