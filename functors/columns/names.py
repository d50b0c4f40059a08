"""Finding a field by its name, by an alias, or beside another. Nothing else does that."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import TypeGuard

from ..errors import near_matches
from .field import Name


class FieldError(KeyError, ValueError):
    """A field's name is unknown or must be given."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclasses.dataclass(frozen=True)
class Names:
    """The names of a source's fields, and the other ways in which users may spell them."""

    fields: Collection[Name]
    hidden: Collection[Name] = ()
    aliases: Mapping[Name, Name] = dataclasses.field(default_factory=dict)

    def find(self, name: Name) -> Name | None:
        """The field that a name or alias stands for, if any."""
        # The ".value" of a control key may be left out.
        control_key = _with_key(name, f"{_key_of(name)}.value")
        for candidate in (name, self.aliases.get(name), control_key):
            if candidate is not None and candidate in self.fields:
                return candidate
        return None

    def resolve(self, name: Name | None) -> Name:
        """The field that a user means. None and ``"data"`` also stand for the only field."""
        name = "data" if name is None else name
        found = self.find(name)
        if found is not None:
            return found
        if name != "data":
            raise FieldError(f"There is no field {name!r}. {near_matches(name, self.fields)}")
        visible = [field for field in self.fields if field not in self.hidden]
        if len(visible) != 1:
            raise FieldError(f"Say which field to use. {near_matches('', visible or self.fields)}")
        return visible[0]

    def sibling(self, name: Name, key: str) -> Name | None:
        """The field called `key` that came from the same source as `name`, or else any `key`.

        Beside ``"det.image.data"``, that is ``"det.image.data.mask"``, ``"det.image.mask"``,
        ``"det.mask"`` or ``"mask"``, whichever exists first.
        """
        parts = _key_of(name).split(".")
        for length in range(len(parts), -1, -1):
            found = self.find(_with_key(name, ".".join([*parts[:length], key])))
            if found is not None:
                return found
        return self.find(key)

    def is_one_name(self, given: object) -> TypeGuard[Name]:
        """Whether an argument names one field. ``("a", "b")`` does, unless "a" is a field."""
        if isinstance(given, str):
            return True
        if not isinstance(given, tuple) or len(given) != 2:
            return False
        return all(isinstance(part, str) for part in given) and self.find(given[0]) is None


def _key_of(name: Name) -> str:
    return name if isinstance(name, str) else name[1]


def _with_key(name: Name, key: str) -> Name:
    """The name of another key of the same source."""
    return key if isinstance(name, str) else (name[0], key)


def renamed(names: Sequence[Name], changes: Mapping[Name, Name]) -> list[Name]:
    """The names after the changes, which must leave them distinct."""
    result = [changes.get(name, name) for name in names]
    if len(set(result)) < len(result):
        twice = next(name for name in result if result.count(name) > 1)
        raise FieldError(f"Two fields would both be called {twice!r}. Use another name.")
    return result


def check_unused(name: str, taken: Collection[Name], remedy: str) -> None:
    """Refuse a name for a new field if it would replace one."""
    if name in taken:
        raise FieldError(f"There is a field {name!r} already. {remedy}")


def joined_names(sources: Mapping[str, Names]) -> tuple[dict[str, dict[Name, str]], Names]:
    """How a join or zip names the fields: each source's old and new names, and all of them.

    A source with one field gives it its key. The fields of the others become ``key.field``, and
    the key alone then stands for ``key.data``.
    """
    changes: dict[str, dict[Name, str]] = {}
    fields: dict[Name, None] = {}
    hidden: set[Name] = set()
    aliases: dict[Name, Name] = {}
    for key, names in sources.items():
        new = changes[key] = {name: _within(key, name) for name in names.fields}
        visible = [name for name in names.fields if name not in names.hidden]
        if len(visible) == 1:
            aliases[new[visible[0]]] = key
            new[visible[0]] = key
        for name, full in new.items():
            if full in fields:
                raise ValueError(f"Two fields would both be called {full!r}. Use other keys.")
            fields[full] = None
            if name in names.hidden:
                hidden.add(full)
        for alias, name in names.aliases.items():
            aliases[_within(key, alias)] = new.get(name, _within(key, name))
        if "data" in names.fields and key not in fields:
            aliases[key] = f"{key}.data"
    return changes, Names(fields, frozenset(hidden), aliases)


def _within(key: str, name: Name) -> str:
    return ".".join([key, name] if isinstance(name, str) else [key, *name])
