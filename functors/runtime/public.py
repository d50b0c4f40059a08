"""What the public functions share: help with mistyped options, warnings, the way to old files."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

from ..errors import near_matches

Public = TypeVar("Public", bound=Callable[..., object])


def suggests_options(passed_on: type | None = None) -> Callable[[Public], Public]:
    """Make a function or a class refuse an unknown keyword at once, and name the nearest known one.

    Parameters
    ----------
    passed_on
        The ``TypedDict`` of the keywords that the function takes as ``**options``.
    """
    further = list(passed_on.__annotations__) if passed_on is not None else []

    def decorate(public: Public) -> Public:
        if isinstance(public, type):
            type.__setattr__(public, "__init__", _checked(vars(public)["__init__"], further))
            return public
        return cast(Public, _checked(public, further))

    return decorate


def _checked(function: Callable[..., object], further: list[str]) -> Callable[..., object]:
    parameters = inspect.signature(function).parameters.values()
    named = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
    known = [name for name in (*named, *further) if name != "self"]

    @functools.wraps(function)
    def checked(*arguments: object, **keywords: object) -> object:
        for name in keywords:
            # Private keywords, such as the tests' ``_tuning``, are left to the function.
            if name not in known and not name.startswith("_"):
                raise TypeError(f"There is no option {name}=. {near_matches(name, known)}")
        return function(*arguments, **keywords)

    return checked


def users_stacklevel() -> int:
    """The ``stacklevel`` at which the calling function's warning points to the user's own line."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("trainmap."):
        frame, level = frame.f_back, level + 1
    return level


def upgrade(module: str) -> Any:
    """A module of `trainmap.upgrade`, for a file of an earlier release.

    That package knows all the others, so none of them can import it plainly.
    """
    return importlib.import_module(f"trainmap.upgrade.{module}")
