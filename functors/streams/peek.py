"""A first look at what a source gives, and at how fast it comes."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import reprlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..columns.objects import as_array
from ..columns.source import Items
from ..runtime.arrays import absent

_LISTED = 4
_DEEPEST = 8


class _Text(str):
    """Text that shows as itself at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def peek(items: Items, number: int) -> str:
    lines: list[str] = []
    with contextlib.closing(items):
        for index, train_id, data in itertools.islice(items, number):
            lines += _describe(f"index {index}, train {train_id}", data, 0)
    return _Text("\n".join(lines) or "no items")


def _describe(name: object, value: Any, depth: int) -> Iterator[str]:
    start = f"{'  ' * depth}{name}: "
    if not isinstance(value, Mapping | list | tuple):
        yield start + _outline(value)
        return
    yield f"{start}{type(value).__name__} of {len(value)}"
    if depth < _DEEPEST:
        parts = value.items() if isinstance(value, Mapping) else enumerate(value[:_LISTED])
        for key, part in parts:
            yield from _describe(key, part, depth + 1)


def _outline(value: Any) -> str:
    if value is None:
        return "None"
    if not getattr(value, "ndim", 0):
        shown = value.item() if isinstance(value, np.generic) else value
        return f"{type(value).__name__} {reprlib.repr(shown)}"
    array = as_array(value)
    text = f"{value.dtype} {array.shape}"
    if array.dtype.kind not in "biuf":
        return text
    lacking = absent(array)
    values = np.asarray(array) if lacking is None else np.asarray(array)[~lacking]
    if values.size:
        style = ".6g" if array.dtype.kind == "f" else ""
        text += f", {values.min().item():{style}} to {values.max().item():{style}}"
    return text + (f", {array.size - values.size} absent" if values.size < array.size else "")


@dataclasses.dataclass(frozen=True)
class Speed:
    """How many items, holding how many bytes of arrays, came in how many seconds."""

    items: int
    nbytes: int
    seconds: float

    @property
    def items_per_s(self) -> float:
        return self.items / self.seconds

    @property
    def gb_per_s(self) -> float:
        return self.nbytes / self.seconds / 1e9

    def __repr__(self) -> str:
        return (
            f"{self.items} items in {self.seconds:.3g} s: {self.items_per_s:,.1f} items/s, "
            f"{self.gb_per_s:.3g} GB/s"
        )


def speed(endless: Items, number: int, warmup: int) -> Speed:
    with contextlib.closing(endless):
        collections.deque(itertools.islice(endless, warmup), maxlen=0)
        start = time.perf_counter()
        nbytes = sum(_bytes(item[2]) for item in itertools.islice(endless, number))
        return Speed(number, nbytes, time.perf_counter() - start)


def _bytes(value: Any) -> int:
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_bytes, value.values() if isinstance(value, Mapping) else value))
    return int(getattr(value, "nbytes", 0))
