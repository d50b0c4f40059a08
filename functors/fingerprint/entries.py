"""Telling whether a job is the one that a checkpoint or cache was made for, and what changed.

The project's own classes declare their entries with `declared.fingerprinted`. Any other object
can return them from a ``__fingerprint__()`` method. Otherwise its pickled state counts, without
its ``functools.cached_property`` values.
"""

from __future__ import annotations

import collections
import copyreg
import enum
import functools
import hashlib
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ..columns.column import Column
from ..columns.stored import Store
from ..runtime.arrays import Array, is_masked
from ..runtime.declared import Sorted, StandIn, declaration_of, sort_attributes
from .bytecode import essence, library, surroundings

FILE = "file "
ABSENT = "absent"
SECOND = "+"  # The labels of the second set begin with it.
RELEASE = "trainmap"  # The label of the release number, which is recorded but not compared.
_HAS_SECOND = {SECOND: "checked"}  # It tells an empty second set from a file that has none.
_MOST_LISTED = 64  # A longer container gets one digest for all that it holds.
_SHORT = 60
_BLOCK = 1 << 22
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis))
_CLASS_NOISE = {"_abc_impl", "_is_protocol", "_field_defaults", "_fields", "__repr__"}
_CLASS_NOISE |= {"__annotate__", "__annotate_func__"}  # From Python 3.14, they hold line numbers.

_Parts = Iterable[tuple[str, Any]]


def fingerprint(value: Any) -> dict[str, str]:
    """Readable labels, and a digest or short text for each. Equal jobs give equal dicts.

    Pass a dict to name the parts: ``{"source": bundle, "reducers": ..., "seed": 0}``. No step is
    run, and input files count by path, size and modification time.
    """
    walk = _Walk()
    named = type(value) is dict and all(isinstance(key, str) for key in value)
    walk.run(sorted(value.items()) if named else [("value", value)])
    first_files = set(walk.files)
    first = walk.entries | {FILE + path: _stamp(path) for path in sorted(first_files)}
    second = walk.second_set()
    second |= {FILE + path: _stamp(path) for path in sorted(walk.files - first_files)}
    return first | _HAS_SECOND | {SECOND + label: text for label, text in second.items()}


def first_set(entries: Mapping[str, str]) -> dict[str, str]:
    """The entries that release 5be12cd gives for the same value."""
    return {label: text for label, text in entries.items() if not label.startswith(SECOND)}


def differences(old: Mapping[str, str], new: Mapping[str, str], most: int = 8) -> list[str]:
    """What changed between two fingerprints, in at most `most` phrases and a count of the rest."""
    if SECOND not in old:
        new = first_set(new)
    changed, others = [], []
    for label in {**old, **new}:
        before, after = old.get(label), new.get(label)
        if before == after or label == RELEASE:
            continue
        label = label.removeprefix(SECOND)
        if before is None or after is None:
            others.append(f"{label} is {'new' if before is None else 'no longer used'}")
        elif before.startswith("#") or after.startswith("#"):
            changed.append(f"{label} changed")
        else:
            changed.append(f"{label} changed from {before} to {after}")
    found = changed + sorted(others, key=lambda text: not text.startswith(FILE))
    return found if len(found) <= most else [*found[:most], f"and {len(found) - most} more"]


def digest(entries: Mapping[str, str]) -> str:
    """One digest for a whole fingerprint."""
    return _hash(repr(sorted(entries.items())))[1:]


def _hash(text: str) -> str:
    return "#" + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return ABSENT
    if not os.path.isdir(path):
        when = np.datetime64(status.st_mtime_ns, "ns")
        return f"{status.st_size} bytes, modified {when}"
    files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return _hash(repr([(file, _stamp(file)) for file in sorted(files)]))


class _Walk:
    """Goes through all that a value holds, without recursion and each object once."""

    def __init__(self, outer: _Walk | None = None) -> None:
        self._outer = outer
        self.entries: dict[str, str] = {}
        self.files: set[str] = set()
        self._seen: dict[int, tuple[Any, str]] = {}  # It holds the objects, so IDs stay theirs.
        self._substitutes: dict[int, tuple[Any, Any]] = {}
        self._names: collections.Counter[str] = collections.Counter()
        self._later: list[tuple[str, Any]] = []  # The parts of the second set.

    def second_set(self) -> dict[str, str]:
        """Walk what was put off. It comes last, so as not to shift the numbers in any label."""
        self.entries = {}
        while self._later:
            parts, self._later = self._later, []
            self.run(parts)
        return self.entries

    def run(self, parts: _Parts) -> None:
        todo: list[tuple[str, Any, str | None]] = [(k, v, None) for k, v in parts]
        todo.reverse()
        while todo:
            label, value, pool = todo.pop()
            value = self._substitute(value)
            inner: list[tuple[str, Any]] = []
            text = _plain(value)
            if text is None and id(value) in self._seen:
                text = self._seen[id(value)][1]
            elif text is None:
                text, found = self._open(value, label)
                inner = list(found)
                shared = inner and isinstance(value, Collection)  # Its text names no one.
                self._seen[id(value)] = value, f"the same as {label}" if shared else text
            if pool is not None:
                self.entries[pool] = _hash(f"{self.entries[pool]}{label}={text}")
            else:
                while label in self.entries:
                    label += "'"
                self.entries[label] = text if len(text) <= _SHORT else _hash(text)
                pool = label if len(inner) > _MOST_LISTED else None
            todo.extend((name, item, pool) for name, item in reversed(inner))

    def _substitute(self, value: Any) -> Any:
        """What counts in place of a value. That is mostly the value itself."""
        declaration = declaration_of(type(value))
        if declaration is None or declaration.counts_as is None:
            return value
        if id(value) not in self._substitutes:
            other = declaration.counts_as(value)
            other = value if other is value else self._substitute(other)
            self._substitutes[id(value)] = value, other
        return self._substitutes[id(value)][1]

    def _name(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name} ({self._names[name]})"

    def _open(self, value: Any, label: str) -> tuple[str, _Parts]:
        """A text for the value itself, and the labelled values within it."""
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value, label)
        if type(value) in (list, tuple, collections.deque):
            return f"{len(value)} items", ((f"{label}[{at}]", v) for at, v in enumerate(value))
        if type(value) in (set, frozenset):
            return "set", [(f"{label} members", sorted(map(self._key, value)))]
        if type(value) in (dict, collections.defaultdict, type(vars(type))):
            pairs = sorted(((self._key(k), v) for k, v in value.items()), key=lambda p: p[0])
            return "dict", [(f"{label}[{key}]", item) for key, item in pairs]
        if isinstance(value, ModuleType):
            return f"module {value.__name__} {library(value.__name__) or ''}".strip(), ()
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        kind = type(value)
        name = self._name(value.tag if kind is StandIn else _tag(kind, kind.__name__.lstrip("_")))
        first, second = self._sets(value)
        parts = [(f"{name}.{key}", item) for key, item in first.items()]
        self._later += [(f"{name}.{key}", item) for key, item in second.items()]
        if library(kind.__module__) is None:
            return name, [(f"the class of {name}", kind), *parts]
        return name, parts

    def _key(self, value: Any) -> str:
        """A text to sort a dict's key or a set's member by."""
        if (text := _plain(value)) is not None:
            return text
        walk = _Walk(self)
        walk.files = self.files
        if self._outer is not None and self._outer._outer is not None:  # Keys may hold their set.
            return type(value).__name__
        walk.run([("key", value)])
        text = digest(walk.entries)
        if second := walk.second_set():
            self._later.append((f"the key {text}", digest(second)))
        return text

    def _array(self, value: Any, label: str) -> tuple[str, _Parts]:
        if is_masked(value):
            return "masked", [(label + ".data", value.data), (label + ".mask", value.mask)]
        about = f"{_plain(value.dtype)} {value.shape}"
        if value.dtype.names:  # The padding between fields holds anything.
            return about, [(f"{label}[{name!r}]", value[name]) for name in value.dtype.names]
        if value.dtype.hasobject:
            return about, [(f"{label} values", value.ravel().tolist())]
        root = value
        while isinstance(root.base, np.ndarray):
            root = root.base
        if isinstance(root, np.memmap) and root.filename and root.mode == "r":
            path = os.path.abspath(root.filename)
            self.files.add(path)
            start = root.offset + value.ctypes.data - root.ctypes.data
            return f"{about} {value.strides} at {start} of {path}", ()
        return _hash(about + _contents(np.asarray(value))), ()

    def _function(self, function: FunctionType) -> tuple[str, _Parts]:
        # A decorator copies __module__ from what it wraps, so ask where the code really is.
        package = library(function.__globals__.get("__name__"))
        title = _tag(function, function.__code__.co_qualname)
        if package is not None and "<" not in title:
            return f"{title} of {package}", ()
        name = self._name(f"function {function.__name__}")
        parts: list[tuple[str, Any]] = [
            (f"the code of {name}", _Text(_hash(str(_plain(essence(function.__code__)))))),
            (f"the defaults of {name}", function.__defaults__),
            (f"the keyword defaults of {name}", function.__kwdefaults__),
            (f"the attributes of {name}", vars(function) or None),
        ]
        outer = surroundings(function, deep=package is None)
        return name, parts + [(f"{key} in {name}", item) for key, item in outer.items()]

    def _class(self, kind: type) -> tuple[str, _Parts]:
        package = library(kind.__module__)
        if package is not None:
            return f"{kind.__qualname__} of {package}", ()
        name = self._name(f"class {kind.__name__}")
        parts: list[tuple[str, Any]] = [(f"the bases of {name}", kind.__bases__)]
        for key, item in sorted(vars(kind).items()):
            special = key.startswith("__") and not isinstance(item, FunctionType)
            if not special and key not in _CLASS_NOISE:
                parts.append((f"{name}.{key}", item))
        return name, parts

    def _sets(self, value: Any) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """What identifies an object, by name: the first set and the second."""
        if isinstance(value, Store | Column):
            self.files.update(map(os.path.abspath, value.files()))
        if isinstance(value, StandIn):
            return value.entries, {}
        declared = declared_attributes(value)
        if declared is None:
            return self._state(value), {}
        if isinstance(value, functools.partial):
            first = {"function": value.func, "arguments": value.args} | _by_name(declared.first)
            return first | declared.changed, declared.second | declared.undeclared
        if hasattr(type(value), "__fingerprint__"):
            return dict(value.__fingerprint__()) | declared.changed, declared.second
        if declaration_of(type(value)) is None:
            # A subclass that declares nothing, such as a user's: its own attributes count too.
            first, second = declared.first | declared.undeclared, declared.second
        else:
            first, second = declared.first, declared.second | declared.undeclared
        if isinstance(value, Store) and value.files():
            # Private attributes are handles and tables that were read from those files.
            first = {key: item for key, item in first.items() if key[0] != "_"}
        return _by_name(first) | declared.changed, second

    def _state(self, value: Any) -> Mapping[str, Any]:
        """What identifies an object of which the project declares nothing."""
        if hasattr(type(value), "__fingerprint__"):
            return dict(value.__fingerprint__())
        known = _wrapped(value) or self._of_library(value)
        return _attributes(value) if known is None else known

    def _of_library(self, value: Any) -> Mapping[str, Any] | None:
        """Objects that hold handles, or fill caches as they are used."""
        package = type(value).__module__.partition(".")[0]
        if package == "h5py" and getattr(value, "id", None) and hasattr(value, "file"):
            self.files.add(path := os.path.abspath(value.file.filename))
            return {"file": path, "name": value.name}
        if package == "extra_data" and type(value).__name__ == "FileAccess":
            self.files.add(path := os.path.abspath(value.filename))
            return {"file": path}
        if package == "extra_data" and hasattr(value, "files") and hasattr(value, "train_ids"):
            files = sorted(value.files, key=lambda file: file.filename)
            names = ("train_ids", "source", "key", "sel_keys", "selection", "inc_suspect_trains")
            return {"files": files} | {name: getattr(value, name, None) for name in names}
        if package == "pandas" and hasattr(value, "to_numpy") and hasattr(value, "ndim"):
            columns = [item for _, item in value.items()] if value.ndim == 2 else [value]
            labels = [np.asarray(axis) for axis in getattr(value, "axes", ())]
            return {"values": [np.asarray(column) for column in columns], "labels": labels}
        if package == "xarray" and hasattr(value, "coords"):
            variables = value.variables if hasattr(value, "data_vars") else {None: value.variable}
            every = {**value.coords.variables, **variables}
            return {str(key): (v.dims, v.values, v.attrs) for key, v in every.items()}
        if package == "pyFAI" and hasattr(value, "get_config"):
            mask = getattr(value, "mask", None)
            return {"config": dict(value.get_config()), "mask": mask}
        if (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return {"type": str(value.dtype), "shape": tuple(value.shape), "values": flat}
        return None


def declared_attributes(value: object) -> Sorted | None:
    """How the attributes of an object, or the keywords of a partial, count, if that is declared."""
    owners = [value.func] if isinstance(value, functools.partial) else type(value).__mro__[::-1]
    declarations = [found for owner in owners if (found := declaration_of(owner)) is not None]
    if not declarations:
        return None
    if isinstance(value, functools.partial):
        return sort_attributes(value, value.keywords, declarations)
    attributes = vars(value) if hasattr(type(value), "__fingerprint__") else _attributes(value)
    return sort_attributes(value, attributes, declarations)


def _tag(owner: object, default: str) -> str:
    declaration = declaration_of(owner)
    return default if declaration is None else declaration.tag


def _by_name(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: entries[name] for name in sorted(entries)}


class _Text(str):
    """A text that stands in a fingerprint as it is."""


def _plain(value: Any, depth: int = 0) -> str | None:
    """The text of a value that is made of scalars alone, and otherwise None."""
    kind = type(value)
    if kind is _Text:
        return str(value)
    if kind in _SCALARS:
        return hex(value) if kind is int and value.bit_length() > 256 else repr(value)
    if isinstance(value, np.dtype):  # Its repr tells "<f4" from the equal "=f4".
        return str(value) if value.kind in "VT" else value.str
    if isinstance(value, np.number | np.bool_ | np.str_ | os.PathLike | enum.Enum):
        return repr(value)
    if kind is slice:
        return _plain(("slice", value.start, value.stop, value.step), depth)
    if (kind in (tuple, frozenset) and depth < 50) or (kind is list and depth == 0):
        texts = []
        for item in value:
            if (text := _plain(item, depth + 1)) is None:
                return None
            texts.append(text)
        brackets = "({})" if kind is tuple else "[{}]" if kind is list else "{{{}}}"
        return brackets.format(", ".join(sorted(texts) if kind is frozenset else texts))
    return None


def _contents(array: Array) -> str:
    """A digest of the values in C order, in flat memory however the array is laid out."""
    hasher = hashlib.sha256()
    todo = [np.atleast_1d(array)] if array.nbytes else []
    while todo:
        part = todo.pop()
        if part.flags.c_contiguous or part.nbytes <= _BLOCK or part.size == 1:
            hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        elif len(part) == 1:
            todo.append(part[0])
        else:
            todo += [part[len(part) // 2 :], part[: len(part) // 2]]
    return hasher.hexdigest()


def _wrapped(value: Any) -> Mapping[str, Any] | None:
    """The function inside a partial, method, property, or compiled or memoised function."""
    if isinstance(value, functools.partial):
        keywords = dict(sorted(value.keywords.items()))
        return {"function": value.func, "arguments": value.args} | keywords
    if isinstance(value, MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, property | functools.cached_property):
        return {"function": value.fget if isinstance(value, property) else value.func}
    if library(type(value).__module__) is None:
        return None
    if type(value).__module__.startswith("numba.") and callable(value):
        inner = getattr(value, "_dispatcher", value)
        if hasattr(inner, "py_func"):
            options = getattr(inner, "targetoptions", {})
            return {"function": inner.py_func, "fastmath": options.get("fastmath")}
    if isinstance(value, staticmethod | classmethod):
        return {"function": value.__func__}
    if type(value).__name__ in ("_lru_cache_wrapper", "_ArrayFunctionDispatcher"):
        return {"function": value.__wrapped__}
    return None


def _attributes(value: Any) -> dict[str, Any]:
    """An object's state as pickle would see it. Locks, files and the like have none."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        if library(type(value).__module__) not in (None, library(__name__)):
            return {}
        reduced = (None, (), getattr(value, "__dict__", None))
    if isinstance(reduced, str):
        return {"name": reduced}
    padded: list[Any] = [*reduced, None, None, None]
    maker, arguments, state, items, pairs = padded[:5]
    found: dict[str, Any] = {}
    if getattr(maker, "__name__", "") == "__newobj__":
        arguments = arguments[1:]
    if arguments:
        found["arguments"] = arguments
    if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:  # Slots.
        state = {**(state[0] or {}), **state[1]} if isinstance(state[0], dict | None) else state
    if type(state) is dict and all(isinstance(key, str) for key in state):
        for key in sorted(state):
            if not isinstance(getattr(type(value), key, None), functools.cached_property):
                found[key] = state[key]
    elif state is not None:
        found["state"] = state
    if items is not None or pairs is not None:
        found["items"] = [*(items or ()), *(pairs or ())]
    return found
