"""What a function's code does, and which names from outside it reads."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

OUTER_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_STORES = ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")


class Read(NamedTuple):
    """One place where code reads a global or captured name.

    Attributes
    ----------
    attributes
        Those that follow the name: ``("linalg", "norm")`` in ``np.linalg.norm(x)``.
    by_key
        Whether it only asks for one key, as ``name[key]`` and ``key in name`` do.
    """

    name: str
    attributes: tuple[str, ...]
    by_key: bool


class Import(NamedTuple):
    """``from module import names``, with `level` dots before the module."""

    module: str
    level: int
    names: tuple[str, ...]


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of the functions, classes and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


def names_in(code: CodeType) -> set[str]:
    """All the globals and attributes that the code names, to read or to write them."""
    return {name for inner in nested_codes(code) for name in inner.co_names}


def essence(code: CodeType) -> tuple[object, ...]:
    """What decides a code object's behaviour. Its file, lines and comments do not."""
    constants = tuple(essence(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    arguments = (code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_freevars)
    return code.co_code, code.co_exceptiontable, code.co_names, arguments, constants


def instructions(code: CodeType) -> list[dis.Instruction]:
    """The instructions of this code alone, without those that only widen the next one."""
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def closure_of(function: FunctionType) -> dict[str, object]:
    """The variables that a function has captured, as far as they are assigned yet."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            continue
    return values


def reads(code: CodeType) -> Iterator[Read]:
    """Each read of an outer name. Writing to it, as in ``counts[i] += 1``, is no read."""
    for inner in nested_codes(code):
        steps = instructions(inner)
        # The source text of ``x[i] += 1``, like that of ``x[i]``, begins where that of ``x`` does.
        written = {_start(step) for step in steps if step.opname in _STORES} - {None}
        indexed = {_start(step) for step in steps if _is_indexing(step)} - {None}
        for at, step in enumerate(steps[:-1]):
            if step.opname not in OUTER_LOADS or _start(step) in written:
                continue
            later = (steps[place] for place in range(at + 1, len(steps)))
            chain = itertools.takewhile(lambda each: each.opname in ATTRIBUTE_LOADS, later)
            attributes = tuple(each.argval for each in chain)
            if attributes:
                by_key = attributes == ("get",)
            else:
                by_key = _start(step) in indexed or steps[at + 1].opname == "CONTAINS_OP"
            yield Read(step.argval, attributes, by_key)


def imports(code: CodeType) -> Iterator[Import]:
    """Each import statement in the code."""
    for inner in nested_codes(code):
        steps = instructions(inner)
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":  # The level and the names are loaded just before it.
                yield Import(step.argval, steps[at - 2].argval, steps[at - 1].argval or ())


def _is_indexing(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname == "BINARY_OP" and step.argrepr == "[]")


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    """The line and column where an instruction's source text begins."""
    place = step.positions
    if place is None or place.col_offset is None:
        return None
    return place.lineno, place.col_offset
