"""Stepping through one function's bytecode, with a `Value` in the place of each real value."""

from __future__ import annotations

import builtins
import dis
import functools
import types
from dataclasses import replace

import numpy as np

from ...functors.runtime.bytecode import instructions
from .use_log import NEW_AXES, NOTHING, UseLog, part_of, traced
from .values import DATA, PLAIN, UNKNOWN, Role, UseKind, Value

_NULL = Value()  # The interpreter's filler beside a callable.
# Instructions that leave no result on the stack, and those of them that change nothing on it.
_NO_RESULT = ("POP_", "JUMP", "STORE_", "DELETE_", "END_", "LIST_", "SET_", "MAP_", "DICT_", "R")
_IGNORED = {"PRECALL", "NOP", "TO_BOOL", "MAKE_CELL", "COPY_FREE_VARS", "NOT_TAKEN", "RESUME"}
_NEVER_GO_ON = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACK")
_instructions = functools.lru_cache(256)(instructions)


def _is_copy(value: Value) -> bool:
    """Whether ``+=`` on it leaves what it came from as it is, until the sum is stored there."""
    target = value.target
    if isinstance(value.known, int | float | complex | str | bytes | tuple | np.generic):
        return True
    if isinstance(target, np.ndarray):
        single = [key for key in value.keys if key.role is not Role.SLICE and key.known is not ...]
        return NEW_AXES not in value.keys and len(single) >= max(target.ndim, 1)
    if isinstance(target, dict | list | tuple):
        items = target.values() if isinstance(target, dict) else target
        return bool(value.keys) and type(next(iter(items), [])) in PLAIN
    return target is not None and bool(value.keys or value.owner)


def _is_stored_part(value: Value) -> bool:
    """Whether it was only taken out of something, as ``data["cellId"][0]``, and not computed."""
    return bool(value.keys) and NOTHING not in value.keys


def _is_surely_view(value: Value) -> bool:
    return all(key.role is not Role.OTHER or type(key.known) is int for key in value.keys)


def _each_of(items: Value) -> Value:
    """The variable of a loop."""
    each = part_of(items, NOTHING)
    if items.formula[:1] != ("enumerate",) or len(items.formula) != 2:
        return replace(each, formula=("in", items))
    places = Value(formula=("range", Value(formula=("len", items.formula[1]))))
    item = part_of(each, NOTHING)
    return replace(each, parts=(replace(item, formula=("in", places)), item))


class Frame:
    """One pass through the code of a function, or of a comprehension or function within it."""

    def __init__(
        self,
        uses: UseLog,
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
        missing = [NOTHING] * max(count - len(self._stack), 0)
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
            self._stack += reversed(packed.parts or [part_of(packed, NOTHING)] * count)
        elif name == "MAKE_FUNCTION":
            self._nested(self._pop(1 - effect)[-1].known)
        elif name == "GET_ITER" and self._stack and self._stack[-1].is_outside:
            pass  # Its items are parts of it.
        elif name == "GET_ITER" and self._stack and self._stack[-1].formula:
            pass
        elif name == "RETURN_VALUE":
            self._returned += self._pop(1)
        elif name == "FOR_ITER":
            [items] = self._pop(1)
            self._stack += [items, _each_of(items)]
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
            self._stack += [NOTHING] * effect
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
        old = self._names.get(name, NOTHING)
        if old.keys and old.token != value.token:  # On another branch, the old value is used.
            self._uses.read([old])
        if not value.parts and not _is_stored_part(value):
            value = traced(value, f"={name}.")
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
            bounds = self._pop(count or 2)
            read = self._uses.read(bounds)
            self._stack.append(replace(read, role=Role.SLICE, formula=("slice", *bounds)))
        if name.startswith("BINARY"):
            self._stack.append(self._uses.item(*self._pop(2)))
        elif name.startswith("STORE"):
            value, container, key = self._pop(3)
            if container.token != value.token or not value.is_outside or _is_copy(value):
                self._uses.write(part_of(container, key), value)
            else:  # The end of ``container[key] += ...``, or a copy within the container.
                self._uses.note(UseKind.ADD, part_of(container, key), value)
        elif name.startswith("DELETE"):
            self._uses.note(UseKind.GROW, part_of(*self._pop(2)))

    def _operator(self, symbol: str, left: Value, right: Value) -> None:
        if symbol.endswith("=") and left.is_outside and not _is_copy(left):
            self._uses.read([right])
            self._uses.note(UseKind.ADD if _is_surely_view(left) else UseKind.MAY_ADD, left, right)
            self._stack.append(replace(left, origins=left.origins | right.origins))
            return
        # Adding to one element is noted when the sum is stored, so that is no read of its own.
        is_sum = symbol.endswith("=") and left.is_outside
        self._uses.read([right] if is_sum else [left, right])
        result = replace(Value.made_of([left, right]), formula=(symbol, left, right))
        for moving, fixed in ((left, right), (right, left)):
            if symbol in ("+", "-", "*") and type(fixed.known) is int:
                result = replace(result, role=moving.role)
        self._stack.append(result)

    def _call(self, name: str, count: int) -> None:
        keywords, self._keywords = self._keywords, ()
        if name == "CALL_KW":
            keywords = self._pop(1)[0].known  # type: ignore[assignment]
        values = self._pop(count + 2)
        callee, *given = [each for each in values if each is not _NULL] or [NOTHING]
        positional = len(given) - len(keywords)
        named = dict(zip(keywords, given[positional:], strict=False))
        self._stack.append(self._uses.call(callee, given[:positional], named))

    def _nested(self, code: object) -> None:
        """Take a comprehension or an inner function as called where it is made."""
        result = NOTHING
        if isinstance(code, types.CodeType):
            names = {name: self._names[name] for name in code.co_freevars if name in self._names}
            names[".0"] = NOTHING  # What a comprehension goes through. Its call adds the origins.
            result = self._uses.read([Frame(self._uses, self._function, code, names).run()])
        self._stack.append(result)
