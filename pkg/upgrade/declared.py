"""What the project's classes and functions declare about themselves for fingerprints.

Checkpoints and caches recognise their job by its entries, which are stored with them. So the
labels and values of entries are a file format, which must outlive any renaming in the code.

A fingerprint has two sets of entries. The first is that of release 5be12cd, and must match in
every file. The second holds all that has been checked since. Files of that release lack it, and
are not asked for it.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Final

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


OMITTED: Final = object()
"""What a function in ``found=`` returns if the object has no such entry."""


@dataclasses.dataclass(frozen=True)
class Declaration:
    """The arguments of `declare`."""

    tag: str
    entries: tuple[str, ...]
    found: Mapping[str, str | Callable[[Any], object]]
    options: Mapping[str, object]
    flags: Mapping[str, Callable[[Any], bool]]
    added: tuple[str, ...]
    derived: tuple[str, ...]
    revision: int | Callable[[Any], int]
    counts_as: Callable[[Any], object] | None


@dataclasses.dataclass(frozen=True, eq=False)
class StandIn:
    """Counts as an object with this tag and these entries, whose class no longer exists."""

    tag: str
    entries: Mapping[str, object]


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayInParts:
    """Counts as an array that is too large to build. `parts` gives its values in C order."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    parts: Callable[[], Iterable[NDArray[Any]]]


_declarations: dict[int, tuple[object, Declaration]] = {}


def declare(
    owner: object,
    tag: str,
    entries: str = "",
    *,
    found: Mapping[str, str | Callable[[Any], object]] | None = None,
    options: Mapping[str, object] | None = None,
    flags: Mapping[str, Callable[[Any], bool]] | None = None,
    added: str = "",
    derived: str = "",
    revision: int | Callable[[Any], int] = 0,
    counts_as: Callable[[Any], object] | None = None,
) -> None:
    """Declare the entries of a class, or of a function that recipes hold in a ``partial``.

    A class inherits all but its tag and `counts_as`. For a function, read "keyword of the
    partial" for "attribute". Lists of names are separated by spaces.

    Parameters
    ----------
    tag
        The name in labels. It never changes, whatever the class or function comes to be called.
    entries
        The names of the first set, which never change either. Each is the value of the
        attribute of that name, if the instance has one. A class whose entries are not in
        alphabetical order returns them from ``__fingerprint__()`` instead.
    found
        For each entry that is no longer an attribute of its name, the attribute that holds it
        now, or a function of the object that gives the value or `OMITTED`.
    options
        New attributes that change the results, each with the value at which nothing changes.
        Any other value counts in the first set, so that no old file can match.
    flags
        Options that counted where they were True, and that a function of the object now tells.
    added
        New attributes that count in the second set.
    derived
        Attributes that do not count, as they follow from the entries or change no result.
    revision
        Raise it when wrong numbers are corrected, but not for a change in the last bits. Stored
        work then no longer matches. A function of the object can give 0 for jobs that were right.
    counts_as
        A function of the object that gives another to count in its place, such as the column
        that this one is a faster form of, or a `StandIn`. It may give the object itself.
    """
    declaration = Declaration(
        tag,
        tuple(entries.split()),
        found or {},
        options or {},
        flags or {},
        tuple(added.split()),
        tuple(derived.split()),
        revision,
        counts_as,
    )

    _declarations[id(owner)] = owner, declaration  # Holding the owner keeps its ID its own.


@functools.cache
def _load_tables() -> None:
    importlib.import_module("trainmap.upgrade.entries")


def declaration_of(owner: object) -> Declaration | None:
    """What this very class or function declares, without what it inherits."""
    _load_tables()
    return _declarations.get(id(owner), (None, None))[1]


@dataclasses.dataclass(frozen=True)
class Sorted:
    """An object's attributes, sorted by how they count."""

    first: dict[str, object]
    changed: dict[str, object]  # The options and the revision, which join the first set.
    second: dict[str, object]
    undeclared: dict[str, object]


def sort_attributes(
    value: object, attributes: Mapping[str, object], declarations: list[Declaration]
) -> Sorted:
    """Apply the declarations of an object's classes, bases first, to its attributes."""
    places: dict[str, str | Callable[[Any], object]] = {}
    for declaration in declarations:
        places |= {entry: entry for entry in declaration.entries}
        places |= declaration.found

    first: dict[str, object] = {}
    for entry, place in places.items():
        item = attributes.get(place, OMITTED) if isinstance(place, str) else place(value)
        if item is not OMITTED:
            first[entry] = item

    changed: dict[str, object] = {}
    second: dict[str, object] = {}
    known = {place for place in places.values() if isinstance(place, str)}
    revision = 0
    for declaration in declarations:
        known.update(declaration.options, declaration.added, declaration.derived)
        for name, neutral in declaration.options.items():
            item = attributes.get(name, neutral)
            if type(item) is not type(neutral) or item != neutral:
                changed[name] = item
        changed |= {name: True for name, is_set in declaration.flags.items() if is_set(value)}
        second |= {name: attributes[name] for name in declaration.added if name in attributes}
        own = declaration.revision
        revision += own if isinstance(own, int) else own(value)
    if revision:
        changed["(revision)"] = revision  # No attribute of a user's subclass can have this name.

    undeclared = {name: item for name, item in attributes.items() if name not in known}
    return Sorted(first, changed, second, undeclared)
