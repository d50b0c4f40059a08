"""Finding the rule by which a dataset combines with another.

A dataset may have been saved, so it holds only the rule's name: in the attribute ``combines_as``,
or in ``reducer`` where that says the same. A name in a file never causes a user's module to be
imported.
"""

from __future__ import annotations

import importlib
from collections.abc import Hashable, Iterator, Mapping

from ..reducers.base import Reducer
from ..reducers.combining import Rule

# A subclass that overrides one of these gives its outputs another meaning than its base does.
_DEFINE_THE_OUTPUTS = {"merge", "finish", "present"}

# The users' classes whose results this process has made. A notebook may hold older classes of the
# same names, and a class that a function has defined may be gone before its results are.
_used: dict[str, type[Reducer]] = {}


def attributes_of(reducer: Reducer) -> dict[str, str]:
    """The attributes that tell which reducer made a dataset, and how that combines."""
    kind = type(reducer)
    attributes = {"reducer": kind.__name__, "parameters": repr(reducer)}
    owner = _owner_of_rule(kind)
    if owner is None:
        if _built_in(kind.__name__):  # A namesake must not be taken for the built-in reducer.
            attributes["combines_as"] = ""
    elif not _is_built_in(owner):
        attributes["combines_as"] = _full_name(owner)
        _used[_full_name(owner)] = owner
    elif owner is not kind:
        attributes["combines_as"] = owner.__name__
    return attributes


def find_rule(attributes: Mapping[Hashable, object]) -> Rule | None:
    """The rule of a dataset with these attributes, if it has one that this process knows."""
    name = str(attributes.get("combines_as", attributes.get("reducer", "")))
    if name.startswith("kernels."):
        from .analyses.rules import RULES  # Most programs never need them.

        return RULES.get(name)
    kind = _built_in(name) or _used.get(name) or _loaded_class(name)
    owner = None if kind is None else _owner_of_rule(kind)
    if owner is None:
        return None
    outputs = owner._outputs if _is_built_in(owner) else None
    return Rule(owner.combine_outputs, outputs, owner.per_row)


def _is_built_in(kind: type) -> bool:
    """Whether it is one of trainmap's own reducers that combine. Each declares its outputs."""
    return vars(kind).get("_outputs") is not None and kind.__module__.startswith("trainmap.")


def _built_in(name: str) -> type[Reducer] | None:
    """The built-in reducer of this public name. The package imports it if need be."""
    package = importlib.import_module("trainmap")
    found = getattr(package, name) if name in package.__all__ else None
    if isinstance(found, type) and issubclass(found, Reducer) and _is_built_in(found):
        return found
    return None


def _owner_of_rule(kind: type[Reducer]) -> type[Reducer] | None:
    """The built-in base whose rule holds for a class, the class if it has its own, or None."""
    for base in kind.__mro__:
        if _is_built_in(base):
            return base
        if base is not Reducer and "combine_outputs" in vars(base):
            return kind
        if _DEFINE_THE_OUTPUTS & vars(base).keys():
            break
    return None


def _loaded_class(name: str) -> type[Reducer] | None:
    """A reducer's class among those that are defined now.

    The module may have another name than when the result was saved, since a script that was run
    can later be imported.
    """
    classes = list(_subclasses(Reducer))
    exact = [kind for kind in classes if _full_name(kind) == name]
    if exact:
        return exact[-1]
    namesakes = [kind for kind in classes if kind.__name__ == name.rpartition(".")[2]]
    namesakes = [kind for kind in namesakes if not _is_built_in(kind)]
    if len({_full_name(kind) for kind in namesakes}) == 1:
        return namesakes[-1]
    return None


def _subclasses(base: type[Reducer]) -> Iterator[type[Reducer]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


def _full_name(kind: type[Reducer]) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
