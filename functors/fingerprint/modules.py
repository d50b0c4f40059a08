"""What counts of a module that a job holds or imports, and of an installed package.

Nothing of the user's is imported for this, since that would run it. So a module that a function
imports in its body counts by its source text, and by the values that the text does not settle.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from ..runtime.bytecode import Import, imports, names_in, nested_codes
from .contents import Contents
from .outside import read_from_outside
from .reach import PROJECT, is_installed, is_users_module, library, library_of
from .texts import Text, code_digest, hashed, plain, stamp

# A beamline's own package is often installed again under the same version, so a package of up to
# this many source files counts by their text. Reading a large library would take too long.
_MOST_FILES_READ = 100


def module_text(module: ModuleType) -> str:
    return f"module {module.__name__} {library(module.__name__) or ''}".strip()


def open_module(module: ModuleType) -> Contents:
    """A module that is handed around, so that any of its attributes may be read."""
    if not is_users_module(module):
        return Contents(second=package_entries(module.__name__))
    return Contents(second=_labelled(module.__name__, _namespace(module)))


def _namespace(module: ModuleType) -> dict[str, object]:
    """A module's variables, without those that Python itself sets."""
    return {
        name: value
        for name, value in sorted(vars(module).items())
        if not name.startswith("__") or isinstance(value, FunctionType)
    }


def _labelled(module: str, values: dict[str, object]) -> dict[str, object]:
    return {f"{name} in module {module}": value for name, value in values.items()}


def package_entries(module: str) -> dict[str, object]:
    """An entry for the code of a small installed package, or none for any other."""
    top = module.partition(".")[0]
    text = _package_digest(top)
    return {} if text is None else {f"the code of package {top}": Text(text)}


def is_small_package(module: str) -> bool:
    return _package_digest(module.partition(".")[0]) is not None


@functools.cache
def _package_digest(top: str) -> str | None:
    """It is worked out once, as a process goes on running the code that it has loaded."""
    if top == PROJECT or top in sys.stdlib_module_names or (spec := _find(top)) is None:
        return None
    if spec.submodule_search_locations is None:
        found: Iterator[Path] = iter([Path(spec.origin)] if spec.origin else [])
    else:
        folders = map(Path, spec.submodule_search_locations)
        found = (file for folder in folders for file in folder.rglob("*.py"))
    files = sorted(itertools.islice(found, _MOST_FILES_READ + 1))
    if len(files) > _MOST_FILES_READ:
        return None
    try:
        return hashed(" ".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in files))
    except OSError:
        return None


def imported_texts(code: CodeType) -> dict[str, object]:
    """The text of each of the user's modules that the code names to import."""
    texts: dict[str, object] = {}
    for statement in imports(code):
        top = statement.module.partition(".")[0]
        if top in ("", PROJECT):
            continue
        with contextlib.suppress(ImportError, ValueError, OSError):
            spec = importlib.util.find_spec(top)
            if spec and spec.has_location and not is_installed(str(spec.origin)):
                origin = (_find(statement.module) or spec).origin
                texts[f"import {statement.module}"] = Path(str(origin)).read_bytes()
    return texts


class _Source(NamedTuple):
    tree: ast.Module
    code: CodeType


def imports_of(code: CodeType, package: str | None) -> Contents:
    """All the modules that some code imports, and those that the user's modules import in turn."""
    contents = Contents()
    sources: dict[str, _Source] = {}
    todo = [name for statement in imports(code) for name in _names(statement, package)]
    seen = set()
    for name in todo:  # The list grows by what these modules import.
        top = name.partition(".")[0]
        if name in seen or top == PROJECT:
            continue
        seen.add(name)
        spec = _find(name)
        if spec is None or not spec.has_location or spec.origin is None:
            if is_users_module(loaded := sys.modules.get(name)):  # Such as a notebook's __main__.
                contents.second[f"module {name}"] = loaded
        elif is_installed(spec.origin):
            contents.second |= _installed_entries(top)
        elif (source := _parse(spec.origin)) is None:
            contents.second[f"the file of module {name}"] = stamp(spec.origin)
        else:
            sources[name] = source
            todo += [new for each in imports(source.code) for new in _names(each, spec.parent)]

    for name, source in sources.items():
        defined = {node.name for node in source.tree.body if isinstance(node, ast.FunctionDef)}
        outside = read_from_outside(source.code, defined)
        contents.unseen += [f"imports {name}, which {phrase}" for phrase in outside.unseen]
        contents.draws |= "rng" in names_in(source.code)
        contents.second[f"the code of module {name}"] = code_digest(source.code)
        contents.second |= outside.second | _labelled(name, _unsettled(name, sources))
    return contents


def _names(statement: Import, package: str | None) -> list[str]:
    """The modules that a statement may load: ``from a.b import c`` gives a, a.b and a.b.c."""
    try:
        name = importlib.util.resolve_name("." * statement.level + statement.module, package)
    except ImportError:
        return []
    parents = itertools.accumulate(name.split("."), "{}.{}".format)
    return [*parents, *(f"{name}.{member}" for member in statement.names)]


def _find(name: str) -> ModuleSpec | None:
    """As ``importlib.util.find_spec``, but without importing the packages above the module."""
    parent, _, last = name.rpartition(".")
    try:
        if not parent or name in sys.modules:
            return importlib.util.find_spec(name)
        above = _find(parent)
        if above is None or above.submodule_search_locations is None:
            return None
        folders = list(above.submodule_search_locations)
        spec = importlib.machinery.PathFinder.find_spec(last, folders)
    except (ImportError, ValueError):
        return None
    if spec is not None:
        if spec.submodule_search_locations is not None:
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        spec.name = name
    return spec


def _installed_entries(top: str) -> dict[str, object]:
    """For a library that may not be loaded yet, and so cannot be asked for its version."""
    if top in sys.stdlib_module_names:
        return {}
    return package_entries(top) or {f"the version of {top}": _version(top)}


@functools.cache
def _version(top: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(top)
    # It is installed under another name, as sklearn is. Finding that name would take seconds.
    spec = _find(top)
    return None if spec is None or spec.origin is None else stamp(spec.origin)


def _parse(file: str) -> _Source | None:
    """None for a compiled module, or one whose import will fail."""
    try:
        tree = ast.parse(Path(file).read_bytes(), file)
        return _Source(tree, compile(tree, file, "exec", dont_inherit=True))
    except (OSError, SyntaxError, ValueError):
        return None


def _unsettled(name: str, sources: dict[str, _Source]) -> dict[str, object]:
    """The values of a loaded module that do not follow from the source text as it is now.

    They were computed, or set from outside, or the file was edited after it was loaded.
    """
    module = sys.modules.get(name)
    if module is None:
        return {}
    literals = _literals(sources[name].tree)
    unsettled = {}
    for key, value in _namespace(module).items():
        if isinstance(value, ModuleType):
            settled = value.__name__ in sources or not is_users_module(value)
        elif isinstance(value, FunctionType):
            settled = library_of(value) is not None or _is_as_written(value, sources)
        elif isinstance(value, type):
            settled = library(value.__module__) is not None
        else:
            settled = key in literals and _is_literal(value, literals[key])
        if not settled:
            unsettled[key] = value
    return unsettled


def _is_as_written(function: FunctionType, sources: dict[str, _Source]) -> bool:
    source = sources.get(function.__globals__.get("__name__", ""))
    if source is None or function.__closure__ or function.__defaults__ or function.__kwdefaults__:
        return False
    alike = (code for code in nested_codes(source.code) if code.co_name == function.__name__)
    return code_digest(function.__code__) in map(code_digest, alike)


def _literals(tree: ast.Module) -> dict[str, object]:
    """The variables that a module sets to a literal, such as ``GAIN = 2.5``."""
    literals: dict[str, object] = {}
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            with contextlib.suppress(ValueError, TypeError):
                value = ast.literal_eval(node.value)
                literals |= {each.id: value for each in targets if isinstance(each, ast.Name)}
    return literals


def _is_literal(value: object, literal: object) -> bool:
    if type(value) is dict and type(literal) is dict:
        value, literal = tuple(value.items()), tuple(literal.items())
    text = plain(value)
    return text is not None and text == plain(literal)
