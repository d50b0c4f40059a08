"""Dropping the trains that fail a user's test, when they are read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Gap, Selection, Values
from ..columns.field import Name
from ..runtime.arrays import Array
from .apply import KernelCall, gated
from .arguments import TRAIN, check_parameters
from .fields import FLAG, alone


def keep_if(
    bundle: Bundle, predicate: Callable[..., Any], field: Name | None, stream: int
) -> Bundle:
    check_parameters(predicate, "filter()", TRAIN, "To test one small field, use where().")
    tested = bundle if field is None else alone(bundle, field)
    call = KernelCall(tested, functools.partial(_verdict, predicate), stream)
    return gated(bundle, call if field is None else _Untested(call, bundle.present()))


def _verdict(predicate: Callable[..., Any], *train: Any) -> dict[Name, Any] | None:
    verdict = predicate(*train)
    if isinstance(verdict, np.ndarray) and verdict.size > 1:
        raise ValueError(
            f"filter() needs one answer for a train, and got {verdict.size}. Use .any() or .all(). "
            "To choose frames, use frames() or a reducer's where=."
        )
    return {} if verdict else None


class _Untested(Column):
    """Flags the trains that fail a test of one field, and those that lack the field."""

    def __init__(self, call: KernelCall, present: Array) -> None:
        super().__init__(FLAG, None, [call])
        self.call = call
        self.present = present

    def read(self, selection: Selection) -> Values:
        failed = np.array([isinstance(each, Gap) for each in self.call.results(selection)], bool)
        return Values(failed & self.present[selection.index], np.ones(len(selection), np.int64))
