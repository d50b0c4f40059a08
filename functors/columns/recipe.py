"""What the user asked for: the public calls that made a source, a step or a reducer.

Checkpoints and caches know their job by these calls. Public names and arguments are promised to
stay, so everything behind them may change without making stored work useless.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import io
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np

from .bundle import Bundle
from .column import Column
from .foreign import comes_from, is_instance
from .source import Source

Public = TypeVar("Public", bound=Callable[..., object])

_PROJECT = __name__.partition(".")[0]
_MOST_COPIED_FROM_A_STEP = 1 << 20  # Larger arrays are constants, which users must not change.


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """One public call.

    Attributes
    ----------
    arguments
        By name, those that differ from their defaults, so that a new option changes no recipe.
    as_given
        Copies of those that have been used already, and that the user may have changed since.
    inputs
        The sources that the call went on from. Where their columns are made, only their recipes.
    leaf
        What the call opened, if it has no inputs.
    """

    name: str
    arguments: Mapping[str, object]
    as_given: Mapping[str, object] = dataclasses.field(default_factory=dict)
    inputs: tuple[Recipe | Source, ...] = ()
    leaf: Bundle | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """Workers need no recipe, so an argument that does not pickle must not stop a job."""
        try:
            _Trial(io.BytesIO()).dump(self.arguments)
        except Exception:
            return type(None), ()
        return Recipe, tuple(vars(self).values())


class _Trial(pickle.Pickler):
    """Passes over what is large, and over what cloudpickle knows better."""

    def persistent_id(self, value: object) -> int | None:
        return 0 if isinstance(value, np.ndarray | FunctionType | type | Source) else None


def recipe_of(value: object) -> Recipe | None:
    """The call that made a source, step or reducer. None if no public call of ours did."""
    recipe = getattr(value, "__dict__", {}).get("_recipe")
    return recipe if isinstance(recipe, Recipe) else None


def record(source: Source, name: str, inputs: Sequence[Source] = (), /, **given: object) -> None:
    """Note the call that made a source."""
    is_made = source._fixed is not None
    recipes = tuple((recipe_of(each) or each) if is_made else each for each in inputs)
    as_given = {}
    if is_made:
        # The data itself comes first. It may be huge, and is only read later.
        used = list(given) if inputs else list(given)[1:]
        as_given = {key: _as_it_is(given[key], {}) for key in used}
    leaf = None if inputs else source._fixed
    source.__dict__["_recipe"] = Recipe(name, given, as_given, recipes, leaf)


def recorded(public: Public) -> Public:
    """Marks a public function or method whose call is the recipe of the source that it gives.

    Its first argument is the source to go on from, a dict of sources to join, or the data.
    """
    signature = inspect.signature(public)
    first = next(iter(signature.parameters))

    @functools.wraps(public)
    def call(*arguments: Any, **keywords: Any) -> object:
        if public.__name__ == "hdf5" and arguments and isinstance(arguments[0], Iterator):
            arguments = (list(arguments[0]), *arguments[1:])  # Such as ``folder.glob("*.h5")``.
        made = public(*arguments, **keywords)
        if not isinstance(made, Source) or recipe_of(made) is not None:
            return made  # It is a stream, or another public call has made it.
        given = _given(signature, arguments, keywords)
        data = given.pop(first)
        if isinstance(data, Source):
            if made is not data:
                record(made, public.__name__, [data], **given)
        elif isinstance(data, Mapping) and made._parents:
            record(made, public.__name__, made._parents, names=list(data), **given)
        elif not made._parents:
            has_paths = public.__name__ == "hdf5"
            record(made, public.__name__, **{first: _located(data, has_paths)}, **given)
        return made

    return cast(Public, call)


class Recorded:
    """The base of steps and reducers, whose recipe is the call of their built-in constructor.

    That constructor is called again to learn which attributes were changed afterwards, so it must
    have no side effects. A built-in class sets the attribute ``revision = 1``, and later 2, when
    its wrong numbers are corrected. Work that was stored before is then refused.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if is_ours(cls) and "__init__" in vars(cls):
            type.__setattr__(cls, "__init__", _recording(vars(cls)["__init__"]))


def _recording(initialise: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(initialise)

    @functools.wraps(initialise)
    def recording(self: Recorded, /, *arguments: object, **keywords: object) -> None:
        initialise(self, *arguments, **keywords)
        given = _given(signature, (self, *arguments), keywords)
        del given["self"]
        if "path" in given:
            given["path"] = _located(given["path"])
        # A subclass's constructor ends after its base's, so the outermost call is the one kept.
        vars(self)["_recipe"] = Recipe(built_in_class(self).__name__.lstrip("_"), given)
        if any(isinstance(each, Iterator) for each in given.values()):
            del vars(self)["_recipe"]  # It is used up, so only the attributes can tell.

    return recording


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == _PROJECT


def built_in_class(value: object) -> type:
    """The nearest class of the project's own among an object's classes, or else `object`."""
    return next(filter(is_ours, type(value).__mro__), object)


def revision_of(value: object) -> int:
    """The revision of an object's built-in class. A user's attribute of that name is another."""
    revision = getattr(built_in_class(value), "revision", 0)
    if isinstance(revision, property):
        revision = revision.__get__(value)
    return revision if isinstance(revision, int) else 0


def _given(
    signature: inspect.Signature, arguments: Sequence[object], keywords: Mapping[str, object]
) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name, value in signature.bind(*arguments, **keywords).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            given |= {key: item for key, item in value.items() if item is not None}
        elif not is_default(value, parameter.default):
            given[name] = value
    return given


def is_default(value: object, default: object) -> bool:
    if type(value) is tuple and type(default) is tuple and len(value) == len(default):
        return all(map(is_default, value, default))
    is_scalar = type(value) is type(default) and isinstance(value, str | int | float)
    return value is default or (is_scalar and value == default)


def _located(data: Any, has_paths: bool = False) -> object:
    """Paths as absolute ones, and a dataset by its place, since its file may be closed later."""
    if has_paths and isinstance(data, list | tuple):
        return [_located(path) for path in data]
    if isinstance(data, str | os.PathLike) and "://" not in str(data):
        return os.path.abspath(os.path.expanduser(data))
    if is_instance(data, "h5py", "Dataset") and data.name and data.file.driver in ("sec2", "stdio"):
        return os.path.abspath(data.file.filename), data.name
    return data


def _as_it_is(value: Any, copies: dict[int, object], most: float = float("inf")) -> object:
    """A copy that later changes to `value` leave alone. Arrays over `most` bytes are shared."""
    if id(value) in copies:
        return copies[id(value)]
    made = copies[id(value)] = value  # A value that holds itself is shared from there on.
    if type(value) in (list, tuple, set):
        made = type(value)(_as_it_is(item, copies, most) for item in value)
    elif type(value) is dict:
        made = {key: _as_it_is(item, copies, most) for key, item in value.items()}
    elif type(value) in (np.ndarray, np.ma.MaskedArray):
        made = value.copy() if value.nbytes <= most else value
    elif (comes_from(value, "pandas") or comes_from(value, "xarray")) and hasattr(value, "ndim"):
        made = copy.deepcopy(value)
    elif _is_copied_when_bound(value):
        with contextlib.suppress(TypeError):  # A base class of a library may forbid it.
            made = object.__new__(type(value))
            for name, item in vars(value).items():
                vars(made)[name] = _as_it_is(item, copies, _MOST_COPIED_FROM_A_STEP)
    copies[id(value)] = made
    return made


def _is_copied_when_bound(value: object) -> bool:
    """Whether it is a built-in step or part of one. The user's own are looked into as they are."""
    if isinstance(value, Source | Bundle | Column | enum.Enum | type) or not hasattr(
        value, "__dict__"
    ):
        return False
    if comes_from(value, "pyFAI"):
        return hasattr(value, "get_config")
    is_function = hasattr(value, "__wrapped__")
    return recipe_of(value) is not None or (is_ours(type(value)) and not is_function)
