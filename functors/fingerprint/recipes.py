"""What counts of the project's own objects: the public calls that made them, and their files."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column
from ..columns.foreign import comes_from
from ..columns.recipe import (
    Recipe,
    Recorded,
    built_in_class,
    is_default,
    is_ours,
    recipe_of,
    revision_of,
)
from ..columns.source import Source
from ..columns.stored import ArrayStore, Store
from ..h5.dataset import NamedDataset
from .contents import Contents, UnlessEqual
from .hdf5 import files_behind_path
from .objects import cached_property, open_plainly, own_entries_method
from .opened import noting_opens
from .reach import Members, Reached, library, walk

# It changes no result, and may be needed only to go on.
_NOT_COUNTED = ("overwrite",)


def open_object(value: object) -> tuple[str, Contents]:
    """The name of an object in labels, and what identifies it."""
    if isinstance(value, Recipe):
        return value.name, _of_call(value)
    if isinstance(value, Source):
        return "source", _of_source(value)
    recipe, method = recipe_of(value), own_entries_method(value)
    users_say = method is not None and library(method.__module__) is None
    if recipe is not None and not users_say:
        contents = _of_constructed(value, recipe)
    else:
        contents = open_plainly(value)
        if is_ours(type(value)):
            _leave_out_the_incidental(value, contents)
    if revision := revision_of(value):
        contents.first["(revision)"] = revision  # No attribute of a subclass can have this name.
    return type(value).__name__.lstrip("_"), contents


def _of_call(recipe: Recipe) -> Contents:
    contents = Contents(call=(recipe.name, list(recipe.arguments)))
    for name, now in recipe.arguments.items():
        then = contents.first[name] = recipe.as_given.get(name, now)
        if now is not then:  # A column may still hold the argument itself.
            contents.second[f"{name} as it is now"] = UnlessEqual(now, then)
    contents.first |= {f"(input {at})": each for at, each in enumerate(recipe.inputs)}
    if recipe.leaf is not None:
        contents.first["(train IDs)"] = recipe.leaf.ids
        if _may_have_been_copied(recipe):
            stores = [part for part in _parts(recipe.leaf) if isinstance(part, ArrayStore)]
            contents.first["(values)"] = [store.array for store in stores]
    # With ``version=``, the user answers for what a cache cannot see.
    contents.vouched_for = recipe.name == "cache" and "version" in recipe.arguments
    contents.draws = recipe.name == "clip"
    return contents


def _may_have_been_copied(recipe: Recipe) -> bool:
    """Whether a source may hold values that its argument, such as a table's file, has no longer."""
    if recipe.name != "trains":
        return recipe.name == "table"
    data = recipe.arguments["collection"]
    return not (isinstance(data, np.ndarray | str) or comes_from(data, "extra_data"))


def _of_source(source: Source) -> Contents:
    recipe, bundle = recipe_of(source), source._fixed
    if recipe is not None:
        contents = Contents({"call": recipe})
    elif bundle is None:
        return Contents({"ids": source._ids, "step": source._build, "inputs": source._parents})
    elif source._parents:
        contents = Contents({"step": source._build, "inputs": source._parents})
    else:
        return Contents({"contents": bundle})
    if bundle is not None:
        _add_what_was_found(bundle, contents)
    return contents


def _add_what_was_found(bundle: Bundle, contents: Contents) -> None:
    """What a call does not tell: the files, and what steps made of the field when bound to it."""
    caches, bound, revisions = set(), [], set()
    for part in _parts(bundle):
        if isinstance(part, Store | Column):
            contents.files += map(os.path.abspath, part.files())
        if isinstance(part, Column) and hasattr(part, "cache_key"):
            caches.add(part.cache_key)
        if isinstance(part, NamedDataset) and getattr(part, "on_disk", True):
            part.__getstate__()  # This flushes a file that the user has open for writing.
            contents.files_behind += files_behind_path(part.path, part.name)
        if isinstance(part, Recorded):
            if _binds_in_its_own_way(part):
                bound.append(part)
            if revision := revision_of(part):
                revisions.add((built_in_class(part).__name__, revision))
    found = {"caches": sorted(caches), "steps as bound": bound, "revisions": sorted(revisions)}
    contents.first |= {name: items for name, items in found.items() if items}


def _binds_in_its_own_way(step: Recorded) -> bool:
    users = [kind for kind in type(step).__mro__ if not is_ours(kind)]
    return any("bind" in vars(kind) or "prepare" in vars(kind) for kind in users)


def _parts(bundle: Bundle) -> Iterator[object]:
    """The columns of a bundle, and all that they hold of the project's own, down to the steps."""

    def members(reached: Reached) -> Members:
        value = reached.value
        items: Any = ()
        if isinstance(value, functools.partial):
            items = [value.func, *value.args, *value.keywords.values()]
        elif type(value) in (list, tuple, dict) or is_ours(type(value)):
            items = value if isinstance(value, list | tuple) else _values_of(value)
        return [("", item) for item in items if not isinstance(item, str | int | float)]

    roots = [*bundle.columns.values(), bundle.dropped, *bundle.identities.values()]
    return (reached.value for reached in walk("", roots, members))


def _values_of(value: object) -> list[object]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, Recorded | Recipe):
        return []
    attributes = getattr(value, "__dict__", {})
    return [item for name, item in attributes.items() if cached_property(value, name) is None]


def _of_constructed(value: object, recipe: Recipe) -> Contents:
    """The constructor's arguments, and each attribute that these do not account for."""
    arguments = {k: v for k, v in sorted(recipe.arguments.items()) if k not in _NOT_COUNTED}
    contents = Contents(arguments, call=(recipe.name, list(arguments)))
    contents.files += [
        os.path.abspath(str(each)) for each in arguments.values() if _names_a_file(each)
    ]

    with noting_opens(by_anyone=True) as opened:  # Such as the masks that a geometry file names.
        expected = _constructed_again(value, recipe)
    contents.files += opened
    if "path" in arguments:  # It is the job's output.
        contents.files.clear()

    for name, item in sorted(vars(value).items()):
        if name == "_recipe" or cached_property(value, name) is not None:
            continue
        if name not in expected:
            contents.second[name] = item
        elif item is not expected[name]:
            contents.second[f"{name} as it is now"] = UnlessEqual(item, expected[name])
    if not is_ours(type(value)):
        contents.second |= {
            name: item
            for name, item in open_plainly(value).second.items()
            if name.endswith(" as it is") and not name.startswith("_recipe")
        }
    return contents


def _names_a_file(value: object) -> bool:
    """A field may be called ``data`` or ``det.data``, which hardly any file is."""
    if not isinstance(value, str | os.PathLike):
        return False
    return bool(os.path.splitext(value)[1]) and os.path.isfile(value)


def _constructed_again(value: object, recipe: Recipe) -> dict[str, object]:
    """The attributes that the constructor gives, or none if it no longer takes these arguments."""
    kind: Any = built_in_class(value)
    try:
        with warnings.catch_warnings(action="ignore"):  # The user has had them already.
            return dict(vars(kind(**recipe.arguments)))
    except Exception:
        return {}


def _leave_out_the_incidental(value: object, contents: Contents) -> None:
    """For an object without a recipe, such as `Bins` or `Constants`, which counts by its state."""
    defaults = {}
    if dataclasses.is_dataclass(value):
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
    contents.first = {
        name: item
        for name, item in contents.first.items()
        if not is_default(item, defaults.get(name))
    }
    contents.call = type(value).__name__, [name for name in contents.first if name[0] != "_"]
    if isinstance(value, Store | Column):
        contents.files += map(os.path.abspath, value.files())
    if isinstance(value, Store) and value.files():
        # Private attributes are handles and tables that were read from those files.
        contents.first = {name: item for name, item in contents.first.items() if name[0] != "_"}
