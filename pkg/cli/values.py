"""The types of the arguments."""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from ..functors.runtime.arrays import Array

T = TypeVar("T")
Bins = tuple[float, float, int]
Choice = slice | list[int] | None
Interval = tuple[float, float] | None

MOST_ITEMS = 1 << 20


def _expects(what: str) -> Callable[[Callable[[str], T]], Callable[[str], T]]:
    def decorate(parse: Callable[[str], T]) -> Callable[[str], T]:
        @functools.wraps(parse)
        def checked(text: str) -> T:
            try:
                return parse(text)
            except (ValueError, TypeError):
                raise argparse.ArgumentTypeError(f"{text!r} is not {what}") from None

        return checked

    return decorate


def _unless(value: T, wrong: object) -> T:
    if wrong:
        raise ValueError
    return value


def _finite(text: str) -> float:
    return _unless(float(text), not math.isfinite(float(text)))


def _slice(text: str) -> slice:
    found = slice(*(int(part) if part.strip() else None for part in text.split(":")))
    return _unless(found, found.step == 0)


number = _expects("a finite number")(_finite)


@_expects("a whole number from 1")
def count(text: str) -> int:
    return _unless(int(text), int(text) < 1)


@_expects("a list of whole numbers from 1, such as 1,2,4")
def counts(text: str) -> list[int]:
    found = sorted({int(part) for part in text.split(",")})
    return _unless(found, found[0] < 1)


@_expects("a positive number")
def positive(text: str) -> float:
    return _unless(_finite(text), float(text) <= 0)


@_expects("0 or more seconds")
def seconds(text: str) -> float:
    return _unless(_finite(text), float(text) < 0)


@_expects("a size such as 8GB")
def size(text: str) -> str:
    from ..functors.runtime.machine import parse_bytes

    parse_bytes(text)
    return text


@_expects("a list of numbers, such as 0.1,0.9")
def numbers(text: str) -> list[float]:
    return [_finite(part) for part in text.split(",")]


@_expects("a range such as 0:100 or ::10, or a list such as 3,5,8")
def choice(text: str) -> slice | list[int]:
    return _slice(text) if ":" in text else [int(part) for part in text.split(",")]


@_expects("a range such as 0:4, or a list such as 3,5,8")
def listed(text: str) -> list[int]:
    if ":" not in text:
        return [int(part) for part in text.split(",")]
    ends = _slice(text)
    found = range(ends.start or 0, ends.stop, ends.step or 1)
    return list(_unless(found, found[MOST_ITEMS:]))


@_expects("an index such as 0:32 or 0,100:200,:")
def index(text: str) -> tuple[Any, ...]:
    parts = [part.strip() for part in text.split(",")]
    return tuple(... if p == "..." else _slice(p) if ":" in p else int(p) for p in parts)


@_expects("LOW:HIGH, with LOW below HIGH")
def interval(text: str) -> tuple[float, float]:
    low, high = map(_finite, text.split(":"))
    return _unless((low, high), low >= high)


@_expects(f"LOW:HIGH:N, with LOW below HIGH and N from 1 to {MOST_ITEMS}")
def bins(text: str) -> Bins:
    low, high, many = text.split(":")
    found = _finite(low), _finite(high), int(many)
    return _unless(found, found[0] >= found[1] or not 0 < found[2] <= MOST_ITEMS)


def edges(given: Bins) -> Array:
    import numpy as np

    low, high, many = given
    return np.linspace(low, high, many + 1)


@_expects("a number such as 3, 0x1f or 0b101")
def bits(text: str) -> int:
    return int(text, 0)


@_expects("NAME=VALUE")
def named(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return _unless((name, value), not (name and value))


def pattern(text: str) -> list[str | None]:
    return [None if label.strip() in ("", "-") else label.strip() for label in text.split(",")]


@_expects("a whole number from 1, or auto")
def rows(text: str) -> int | str:
    return text if text == "auto" else _unless(int(text), int(text) < 1)


def binned_field(text: str) -> tuple[str, Bins]:
    name, rest = named(text)
    return name, bins(rest)
