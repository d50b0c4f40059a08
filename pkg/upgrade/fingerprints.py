"""The fingerprints of 5be12cd and 452db06, which held private attributes and not recipes.

They have two sets of entries. The first is that of 5be12cd, and must match in every old file. The
second holds what 452db06 checked besides. The tables in `entries` say where today's objects keep
each value. What those tables do not list was added later, and does not count here.
"""

from __future__ import annotations

import dis
import functools
import inspect
import os
from collections.abc import Mapping
from types import FunctionType

from ..functors.columns.column import Column
from ..functors.columns.field import Field
from ..functors.columns.recipe import is_ours, revision_of
from ..functors.columns.stored import Store
from ..functors.fingerprint.contents import Contents
from ..functors.fingerprint.entries import FILE, Findings, differences, named_parts
from ..functors.fingerprint.hdf5 import files_behind_path
from ..functors.fingerprint.objects import (
    by_name,
    left_out_of_the_state,
    open_plainly,
    own_entries_method,
    state_of,
)
from ..functors.fingerprint.reach import attached_to, library
from ..functors.fingerprint.texts import array_digest, hashed, plain, stamp
from ..functors.fingerprint.walk import Walk, _Item
from .declared import ArrayInParts, Sorted, StandIn, declaration_of, sort_attributes
from .entries.ordered import ORDERED
from .parameters import PARAMETERS

SECOND = "+"  # The labels of the second set begin with it.
_RELEASE = "trainmap"  # The label of the release number, which is not compared.


def old_fingerprint(value: object) -> dict[str, str]:
    """The entries that 452db06 gave for the same job."""
    walk = _OldWalk()
    first = walk.own_parts(named_parts(value))
    first_files = set(walk.files)
    first |= {FILE + path: stamp(path) for path in sorted(first_files)}
    second = walk.surroundings()
    second |= {FILE + path: stamp(path) for path in sorted(walk.files - first_files)}
    # The bare label tells an empty second set from a file that has none.
    return first | {SECOND: "checked"} | {SECOND + label: text for label, text in second.items()}


def first_set(entries: Mapping[str, str]) -> dict[str, str]:
    """The entries that 5be12cd gave."""
    return {label: text for label, text in entries.items() if not label.startswith(SECOND)}


def new_arguments(findings: Findings) -> list[str]:
    """A phrase for each argument in a job that no old file can have been made with."""
    return [
        f"{call}.{name} is new"
        for call, names in findings.calls
        for name in names
        if call in PARAMETERS and name not in PARAMETERS[call].split()
    ]


def changes(stored: Mapping[str, str], job: object, findings: Findings) -> list[str]:
    """What differs between the job of an old file and this one, whose `findings` these are."""
    now = old_fingerprint(job)
    if SECOND not in stored:
        now = first_set(now)
    then = {label: text for label, text in stored.items() if label != _RELEASE}
    return new_arguments(findings) or [text.lstrip(SECOND) for text in differences(then, now)]


class _OldWalk(Walk):
    def __init__(self, outer: Walk | None = None) -> None:
        super().__init__(outer)
        self._substitutes: dict[int, tuple[object, object]] = {}

    def _substitute(self, value: object) -> object:
        """What counts in place of a value. That is mostly the value itself."""
        declaration = declaration_of(type(value))
        if declaration is None or declaration.counts_as is None:
            return value
        if id(value) not in self._substitutes:
            other = declaration.counts_as(value)
            if other is not value:
                other = self._substitute(other)
            self._substitutes[id(value)] = value, other
        return self._substitutes[id(value)][1]

    def _title(self, function: FunctionType) -> str:
        declaration = declaration_of(function)
        return super()._title(function) if declaration is None else declaration.tag

    def _open(self, value: object, item: _Item) -> tuple[str, Contents]:
        if isinstance(value, ArrayInParts):
            about = f"{plain(value.dtype)} {value.shape}"
            return hashed(about + array_digest(value.parts())), Contents()
        return super()._open(value, item)

    def _open_object(self, value: object) -> tuple[str, Contents]:
        if isinstance(value, StandIn):
            return value.tag, Contents(dict(value.entries))
        declaration = declaration_of(type(value))
        tag = type(value).__name__.lstrip("_") if declaration is None else declaration.tag
        if isinstance(value, Field) and value.stored_dtype is not None:
            tag = "Cleaned"  # A field whose bad pixels were NaN had a class of its own.
        declared = _declared_attributes(value)
        contents = open_plainly(value) if declared is None else _open_declared(value, declared)
        if isinstance(value, Store | Column):
            contents.files += map(os.path.abspath, value.files())
        if tag in ("Part", "LivePart") and "file" in contents.first:
            place = str(contents.first["file"]), str(contents.first["dataset"])
            contents.files_behind += files_behind_path(*place)
        if revision := revision_of(value):
            contents.first["(revision)"] = revision
        return tag, contents


def _declared_attributes(value: object) -> Sorted | None:
    """How the attributes of an object, or the keywords of a partial, count, if that is declared."""
    if isinstance(value, functools.partial):
        declaration = declaration_of(value.func)
        if declaration is None:
            return None
        return sort_attributes(value, value.keywords, [declaration])
    bases_first = type(value).__mro__[::-1]
    declarations = [found for base in bases_first if (found := declaration_of(base)) is not None]
    if not declarations:
        return None
    says_itself = own_entries_method(value) or isinstance(value, tuple(ORDERED))
    attributes = vars(value) if says_itself else state_of(value)
    return sort_attributes(value, attributes or {}, declarations)


def _open_declared(value: object, declared: Sorted) -> Contents:
    is_users = not is_ours(type(value))
    second, method = dict(declared.second), own_entries_method(value)
    ordered = next((ORDERED[kind] for kind in type(value).__mro__ if kind in ORDERED), None)
    if isinstance(value, functools.partial):
        first = {"function": value.func, "arguments": value.args} | by_name(declared.first)
    elif ordered and not (method and library(method.__module__) is None):
        first = ordered(value)
        if is_users:
            second |= _users_own(value, declared.undeclared)
    elif method:
        first = dict(method())
        if hasattr(value, "__wrapped__"):
            second |= {k: item for k, item in attached_to(value).items() if k != "function"}
    else:
        first = declared.first
        if declaration_of(type(value)) is None:  # Such as a user's subclass.
            first = first | _users_own(value, declared.undeclared)
        if isinstance(value, Store) and value.files():
            # Private attributes are handles and tables that were read from those files.
            first = {key: item for key, item in first.items() if not key.startswith("_")}
        first = by_name(first)
        if is_users:
            second |= left_out_of_the_state(value, state_of(value) or {})
    return Contents(first | declared.changed, second)


def _users_own(value: object, attributes: Mapping[str, object]) -> dict[str, object]:
    """Of the attributes that no table lists, those that no declared base class sets."""
    ours = {"_recipe"}
    for base in filter(declaration_of, type(value).__mro__):
        for member in vars(base).values():
            if isinstance(member, FunctionType):
                steps = dis.get_instructions(inspect.unwrap(member))
                ours |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return {name: item for name, item in attributes.items() if name not in ours}
