"""Checking the arguments of steps, which functors and streams share, and showing them briefly."""

from __future__ import annotations

import inspect
import operator
import reprlib
from collections.abc import Mapping
from typing import SupportsIndex, TypeVar

import numpy as np

from ..columns.field import Name

T = TypeVar("T")

TRAIN = ("index", "train_id", "data")
_PASHA = "pasha passes worker_id first. Here, leave it out and call tm.worker_id()."


def summary(value: object) -> str:
    """A short text for an argument of a step."""
    if isinstance(value, slice):
        parts = [value.start, value.stop]
        if value.step is not None:
            parts.append(value.step)
        return ":".join("" if part is None else str(part) for part in parts)
    if isinstance(value, tuple):
        return ", ".join(map(summary, value))
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    if getattr(value, "ndim", 0):
        return f"<{np.size(value)} values>"  # type: ignore[arg-type]
    return reprlib.repr(value).split("\n")[0]


def count(value: object, name: str, least: int = 1) -> int:
    """An argument that must be a whole number."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return number


def function(value: T) -> T:
    """An argument that must be a function."""
    if not callable(value):
        raise TypeError(f"Expected a function, not {summary(value)}. A field is named by field=.")
    return value


def check_parameters(value: object, verb: str, given: tuple[str, ...], other: str = "") -> None:
    """Refuse a function that `verb` cannot call with these arguments, before any worker tries.

    `other` is the advice for one that takes a train in place of a value, or the reverse.
    """
    wanted = f"{verb} calls its function with ({', '.join(given)})"
    if not callable(value):
        raise TypeError(f"{wanted}, but {summary(value)} is no function.")
    if isinstance(value, type) and "__call__" in dir(value):
        raise TypeError(f"{verb} needs an instance of the class, as {value.__name__}().")
    try:
        signature = inspect.signature(value, follow_wrapped=False)
    except (TypeError, ValueError):  # Compiled code may not tell.
        return
    names = tuple(signature.parameters)
    try:
        signature.bind(*given)
    except TypeError:
        advice = ""
        if len(names) in (1, len(TRAIN)) and len(names) != len(given):
            advice = other
        elif len(names) > len(given) and (names[0] == "worker_id" or names[1] in ("index", "i")):
            advice = _PASHA
        elif len(names) > len(given):
            advice = "Give further arguments with functools.partial, or capture them."
    else:
        if names[:2] != ("worker_id", "index"):
            return
        advice = _PASHA
    raise TypeError(f"{wanted}, but {summary(value)} takes ({', '.join(names)}). {advice}".strip())


def field_names(fields: tuple[Name, ...]) -> tuple[Name, ...]:
    """The arguments of `select`, which must be names."""
    if not fields or not all(isinstance(field, str | tuple) for field in fields):
        raise TypeError("select() takes the names of fields, as select('a', 'b').")
    return fields


def new_names(names: Mapping[Name, str] | None, more: Mapping[str, str]) -> dict[Name, str]:
    """The arguments of `rename`, as one dict."""
    merged: dict[Name, str] = dict(names or {})
    merged.update(more.items())
    if not all(isinstance(new, str) for new in merged.values()):
        raise TypeError("rename() takes the new names as strings, as rename(old='new').")
    return merged
