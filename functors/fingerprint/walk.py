"""Going through all that a job holds, and giving each value a label and a text.

The order of the walk and the form of the labels are a file format.
"""

from __future__ import annotations

import collections
import os
from collections.abc import Collection, Mapping
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from ..runtime.arrays import Array
from .contents import AskedByKey, Contents, UnlessEqual
from .functions import open_class, open_function
from .modules import module_text, open_module
from .reach import PROJECT, library
from .recipes import open_object
from .texts import Text, array_digest, hashed, plain

_MOST_LISTED = 64  # A longer container gets one digest for all that it holds.
_LONGEST_TEXT = 60
_MOST_NESTED_KEYS = 2  # A key may hold the set that it is in.


def digest(entries: Mapping[str, str]) -> str:
    """One digest for a whole fingerprint."""
    return hashed(repr(sorted(entries.items())))[1:]


class _Item(NamedTuple):
    """A value that is yet to be visited.

    Attributes
    ----------
    pool
        The label of the long container whose digest takes the value in, if it is within one.
    quiet
        Whether it is within a value that is vouched for, so that nothing in it is unseen.
    """

    label: str
    value: object
    pool: str | None = None
    quiet: bool = False


class Walk:
    """It visits each object once, and without recursion.

    Attributes
    ----------
    files
        The files that have been met so far.
    unseen
        As keys, a phrase for each thing whose changes cannot be told.
    calls
        The public calls that made the job, with the names of their arguments.
    draws
        Whether the job may depend on the seed of the call.
    memoised
        The functions that remember their results.
    """

    def __init__(self, outer: Walk | None = None) -> None:
        self.calls: list[tuple[str, list[str]]] = []
        self.draws = False
        self.memoised: list[Any] = []
        self.files: set[str] = set()
        self.unseen: dict[str, None] = {}
        self._key_depth: int = 0 if outer is None else outer._key_depth + 1
        # Shared with inner walks, so that comparing two values hashes no array a second time.
        self._arrays: dict[int, tuple[object, str, Contents]] = outer._arrays if outer else {}
        self._entries: dict[str, str] = {}
        self._later: list[_Item] = []
        self._files_behind: set[str] = set()
        self._names: collections.Counter[str] = collections.Counter()
        self._ordered: set[int] = set()
        # It holds the objects, so that their IDs stay theirs.
        self._seen: dict[int, tuple[object, str]] = {}

    def own_parts(self, parts: Mapping[str, object]) -> dict[str, str]:
        self._run([_Item(label, value) for label, value in parts.items()])
        return self._entries

    def surroundings(self) -> dict[str, str]:
        """Walk what was put off. It comes last, so as not to shift the numbers in any label."""
        self._entries = {}
        while self._later:
            items, self._later = self._later, []
            self._run(items)
        self.files |= self._files_behind
        return self._entries

    def _run(self, items: list[_Item]) -> None:
        todo = items[::-1]
        while todo:
            item = todo.pop()
            text, contents = self._visit(item)
            pool = self._record(item, text, len(contents.first))
            quiet = item.quiet or contents.vouched_for
            members = reversed(contents.first.items())
            todo += [_Item(label, value, pool, quiet) for label, value in members]

    def _record(self, item: _Item, text: str, members: int) -> str | None:
        """Make an item's entry, and return the pool of its members."""
        if item.pool is not None:
            so_far = self._entries.get(item.pool, "")
            self._entries[item.pool] = hashed(f"{so_far}{item.label}={text}")
            return item.pool
        label = item.label
        while label in self._entries:
            label += "'"
        self._entries[label] = text if len(text) <= _LONGEST_TEXT else hashed(text)
        return label if members > _MOST_LISTED else None

    def _visit(self, item: _Item) -> tuple[str, Contents]:
        """A text for the value itself, and the labelled values within it."""
        if type(item.value) is AskedByKey:
            value = item.value.value
        else:
            value = self._substitute(item.value)
            self._put_off(item, self._order(value, item))
        if (text := plain(value)) is not None:
            if "<" in text and (classes := _users_classes(value)):  # As in "<Gain.HIGH: 0>".
                self._put_off(item, {f"the classes in {item.label}": classes})
            return text, Contents()
        if id(value) in self._seen:
            return self._seen[id(value)][1], Contents()

        text, contents = self._open(value, item)
        self.files.update(contents.files)
        self._files_behind.update(contents.files_behind)
        self._put_off(item, contents.second)
        self.calls += [contents.call] if contents.call else []
        self.draws |= contents.draws
        if type(value).__name__ == "_lru_cache_wrapper":
            self.memoised.append(value)
        if not item.quiet:
            owner = text if isinstance(value, FunctionType) else item.label
            self.unseen |= dict.fromkeys(f"{owner} {phrase}" for phrase in contents.unseen)
        # The text of a container, such as "3 items", does not say which one it is.
        nameless = contents.first and isinstance(value, Collection)
        self._seen[id(value)] = value, f"the same as {item.label}" if nameless else text
        return text, contents

    def _put_off(self, item: _Item, parts: Mapping[str, object]) -> None:
        for label, value in parts.items():
            if type(value) is UnlessEqual:
                if self._are_equal(value.value, value.expected):
                    continue
                value = value.value
            self._later.append(item._replace(label=label, value=value))

    def _are_equal(self, one: object, other: object) -> bool:
        if self._key_depth >= _MOST_NESTED_KEYS:  # Each may lead back to the object that holds it.
            return True
        walks = type(self)(self), type(self)(self)
        if walks[0].own_parts({"": one}) != walks[1].own_parts({"": other}):
            return False
        return walks[0].surroundings() == walks[1].surroundings()

    # The walk that matches the files of earlier releases overrides these three.

    def _substitute(self, value: object) -> object:
        return value

    def _title(self, function: FunctionType) -> str:
        return function.__code__.co_qualname

    def _open_object(self, value: object) -> tuple[str, Contents]:
        return open_object(value)

    def _numbered(self, name: str) -> str:
        """A name that no other object has: "Field", then "Field (2)"."""
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name} ({self._names[name]})"

    def _open(self, value: object, item: _Item) -> tuple[str, Contents]:
        """The text of a value, and its contents under their full labels."""
        label = item.label
        if type(value) is np.ndarray and not value.dtype.hasobject and not value.dtype.names:
            if id(value) not in self._arrays:
                self._arrays[id(value)] = value, *_open_array(value, label)
            return self._arrays[id(value)][1:]
        if isinstance(value, np.ndarray | np.generic):
            return _open_array(value, label)
        if isinstance(value, ModuleType):
            return module_text(value), open_module(value)
        if isinstance(value, FunctionType):
            return open_function(value, self._title(value), self._numbered)
        if isinstance(value, type):
            return open_class(value, self._numbered)
        if type(value) is list or type(value) is tuple or type(value) is collections.deque:
            members = {f"{label}[{at}]": member for at, member in enumerate(value)}
            contents = Contents(members)
            if isinstance(value, collections.deque):
                contents.second[f"the limit of {label}"] = value.maxlen
            return f"{len(members)} items", contents
        if type(value) is set or type(value) is frozenset:
            keys = sorted(self._key(member, item) for member in value)
            return "set", Contents({f"{label} members": keys})
        if _is_dict(value):
            return "dict", self._open_dict(value, item)

        tag, contents = self._open_object(value)
        name = self._numbered(tag)
        first = {f"{name}.{key}": member for key, member in contents.first.items()}
        second = {f"{name}.{key}": member for key, member in contents.second.items()}
        package = library(type(value).__module__)
        if package is None:
            first = {f"the class of {name}": type(value)} | first
        elif package not in (PROJECT, "builtins"):
            second[f"the class of {name}"] = type(value)
        contents.first, contents.second = first, second
        return name, contents

    def _open_dict(self, value: Mapping[object, object], item: _Item) -> Contents:
        pairs = [(self._key(key, item), member) for key, member in value.items()]
        contents = Contents()
        for key, member in sorted(pairs, key=lambda pair: pair[0]):
            label = f"{item.label}[{key}]"
            while label in contents.first:  # Keys that differ may look alike, as two NaNs do.
                label += "'"
            contents.first[label] = member
        if isinstance(value, collections.defaultdict):
            contents.second[f"the default of {item.label}"] = value.default_factory
        return contents

    def _order(self, value: object, item: _Item) -> dict[str, object]:
        """The order of a dict's keys, which a loop over the dict follows."""
        if not _is_dict(value) or len(value) < 2 or id(value) in self._ordered:
            return {}
        self._ordered.add(id(value))
        keys = ", ".join(self._key(key, item) for key in value)
        return {f"the order of the {item.label}": Text(keys)}

    def _key(self, value: object, item: _Item) -> str:
        """A text to sort a dict's key or a set's member by."""
        if (text := plain(value)) is not None:
            return text
        if self._key_depth >= _MOST_NESTED_KEYS:
            return type(value).__name__
        walk = type(self)(self)
        text = digest(walk.own_parts({"key": value}))
        self.files |= walk.files
        if second := walk.surroundings():
            self._put_off(item, {f"the key {text} of {item.label}": digest(second)})
        self._files_behind |= walk.files
        if not item.quiet:
            self.unseen |= walk.unseen
        return text


def _is_dict(value: object) -> TypeGuard[Mapping[object, object]]:
    return type(value) in (dict, collections.defaultdict, MappingProxyType)


def _users_classes(value: object) -> list[type]:
    """Those of the enumerations in a plain value, whose ``repr`` omits their code."""
    if type(value) is tuple or type(value) is list:
        return list(dict.fromkeys(kind for item in value for kind in _users_classes(item)))
    return [] if library(type(value).__module__) is not None else [type(value)]


def _open_array(value: Array | np.generic, label: str) -> tuple[str, Contents]:
    contents = Contents()
    if isinstance(value, np.ma.MaskedArray):
        contents.first = {f"{label}.data": value.data, f"{label}.mask": value.mask}
        if value is not np.ma.masked:
            contents.second[f"{label}.fill_value"] = value.view().fill_value
        return "masked", contents
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        contents.second[f"the class of {label}"] = type(value)  # It may carry units, say.
        contents.second[f"the attributes of {label}"] = getattr(value, "__dict__", None)

    about = f"{plain(value.dtype)} {value.shape}"
    array = np.asarray(value)
    if value.dtype.names:  # The padding between fields holds anything.
        records = value if isinstance(value, np.ndarray | np.void) else array
        contents.first = {f"{label}[{name!r}]": records[name] for name in value.dtype.names}
        return about, contents
    if value.dtype.hasobject:
        contents.first = {f"{label} values": value.ravel().tolist()}
        return about, contents
    root = value
    while isinstance(root.base, np.ndarray):
        root = root.base
    if isinstance(root, np.memmap) and root.filename and root.mode == "r":
        path = os.path.abspath(root.filename)
        contents.files.append(path)
        start = root.offset + array.ctypes.data - root.ctypes.data
        return f"{about} {value.strides} at {start} of {path}", contents
    return hashed(about + array_digest([array])), contents
