"""What a function's code does, and which values from outside it reads."""

from __future__ import annotations

import collections
import dis
import functools
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
_STORES = ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")
_OWN = __name__.partition(".")[0]


def library(module: str | None) -> str | None:
    """The name and version of the installed package of a module, or None for the user's own."""
    top = (module or "").partition(".")[0]
    if top in (_OWN, "builtins"):
        return top
    loaded = sys.modules.get(top)
    if loaded is None or top in ("__main__", "__mp_main__"):
        return None
    file = vars(loaded).get("__file__") or next(iter(vars(loaded).get("__path__", ())), None)
    if not (_installed(file) if file else top in sys.stdlib_module_names):
        return None
    return f"{top} {vars(loaded).get('__version__', '')}".strip()


@functools.cache
def _installed(file: str) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(Path(file).is_relative_to(folder) for folder in folders)


def essence(code: CodeType) -> tuple[Any, ...]:
    """What decides a code object's behaviour. Its file, lines and comments do not."""
    constants = tuple(essence(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    arguments = (code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_freevars)
    return code.co_code, code.co_exceptiontable, code.co_names, arguments, constants


def surroundings(function: FunctionType, *, deep: bool) -> dict[str, Any]:
    """The captured values that a function reads and, if `deep`, its globals and imports."""
    codes = list(_nested(function.__code__))
    uses = {use for code in codes for use in _uses(code)}
    read = {name for name, _ in uses}
    values: dict[str, Any] = {}
    if deep:
        values = {name: function.__globals__[name] for name in read & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in read:
            try:
                values[name] = cell.cell_contents
            except ValueError:  # Not assigned yet.
                values.pop(name, None)
    for name, value in list(values.items()):
        if type(value) in (list, collections.deque) and (name, False) not in uses:
            del values[name]
    attributes = {name for code in codes for name in code.co_names}
    modules = [(name, value) for name, value in sorted(values.items()) if _is_users_module(value)]
    seen = set()
    for name, module in modules:  # It grows by the submodules.
        if module not in seen:
            seen.add(module)
            for attribute in sorted(attributes & vars(module).keys()):
                values[f"{name}.{attribute}"] = value = vars(module)[attribute]
                if _is_users_module(value):
                    modules.append((f"{name}.{attribute}", value))
    if deep:
        values.update(pair for code in codes for pair in _imports(code))
    return dict(sorted(values.items()))


def _is_users_module(value: object) -> bool:
    return isinstance(value, ModuleType) and library(value.__name__) is None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _uses(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Each use of an outer name, and whether it is ``.append``. Writing to it is no use."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # In ``x[i] += 1`` the store's source text begins where the load of ``x`` does.
    targets = {_place(step) for step in steps if step.opname in _STORES} - {None}
    for step, following in zip(steps, steps[1:], strict=False):  # noqa: RUF007
        if step.opname in _LOADS and _place(step) not in targets:
            method = following.opname in ("LOAD_METHOD", "LOAD_ATTR")
            yield step.argval, method and following.argval == "append"


def _place(step: dis.Instruction) -> tuple[int | None, int] | None:
    at = step.positions
    return None if at is None or at.col_offset is None else (at.lineno, at.col_offset)


def _imports(code: CodeType) -> Iterator[tuple[str, bytes]]:
    """The text of the user's modules that the code imports, which may not be loaded yet."""
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] not in ("", _OWN):
            try:
                spec = importlib.util.find_spec(step.argval.partition(".")[0])
                if spec and spec.has_location and not _installed(spec.origin):
                    origin = (importlib.util.find_spec(step.argval) or spec).origin
                    yield f"import {step.argval}", Path(str(origin)).read_bytes()
            except (ImportError, ValueError, OSError):
                continue
