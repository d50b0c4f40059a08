"""Dropping the trains that fail a user's test.

`filter` and `where` both make a column that flags those trains. `filter` leaves it to be read with
the trains, and `where` reads it at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Gap, Selection, Values
from ..columns.field import Name
from ..columns.masks import valid_column
from ..columns.reindex import flags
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
    if field is None:
        return gated(bundle, call)
    return gated(bundle, _Failed(call, functools.partial(_were_kept, call), bundle.present()))


def passing(bundle: Bundle, field: Name, test: object) -> Array:
    """The positions of the trains whose one value of a field passes a test."""
    if callable(field):
        raise TypeError("where() takes the name of a field first, as where('delay', test).")
    if callable(test):
        check_parameters(test, "where()", ("values",), "For a kernel, use filter().")
    column = valid_column(bundle, bundle.resolve(field))
    if column.field.framed:
        raise ValueError(f"Field {field!r} has several rows a train. Use filter() or frames().")
    trains = np.arange(len(bundle.ids))
    passes = functools.partial(_values_pass, column, field, test)
    failed = _Failed(column, passes, np.ones(len(trains), bool))
    return (~flags(failed, Selection(trains))).nonzero()[0]


class _Failed(Column):
    """Flags the `present` trains that fail a test of one field, or lack the field."""

    def __init__(
        self, tested: Column, passes: Callable[[Selection], Array], present: Array
    ) -> None:
        super().__init__(FLAG, None, [tested])
        self.passes = passes
        self.present = present

    def read(self, selection: Selection) -> Values:
        failed = ~self.passes(selection) & self.present[selection.index]
        return Values(failed, np.ones(len(selection), np.int64))


def _verdict(predicate: Callable[..., Any], *train: Any) -> dict[Name, Any] | None:
    return {} if is_kept(predicate(*train)) else None


def is_kept(verdict: object) -> bool:
    """What the answer of a user's predicate means."""
    if isinstance(verdict, np.ndarray) and verdict.size > 1:
        raise ValueError(
            f"filter() needs one answer for a train, and got {verdict.size}. Use .any() or .all(). "
            "To choose frames, use frames() or a reducer's where=."
        )
    return bool(verdict)


def _were_kept(call: KernelCall, selection: Selection) -> Array:
    return np.array([not isinstance(each, Gap) for each in call.results(selection)], bool)


def _values_pass(column: Column, field: Name, test: object, selection: Selection) -> Array:
    values, counts = selection.get(column)
    verdicts = np.ma.filled(test(values), False) if callable(test) else _among(values, test, field)
    if verdicts.dtype != bool or verdicts.shape != (len(values),):
        raise ValueError(
            f"The test must give one bool for each of the {len(values)} values, not "
            f"{verdicts.dtype} of shape {verdicts.shape}."
        )
    passed = np.zeros(len(selection), bool)
    passed[counts > 0] = verdicts
    return passed


def _among(values: Array, test: object, field: Name) -> Array:
    """Whether each value equals the test, or is in it if that is a list."""
    if values.ndim > 1:
        raise ValueError(f"Field {field!r} holds arrays, so the test must be a function.")
    is_list = isinstance(test, Iterable) and not isinstance(test, str)
    wanted = set(test) if is_list else {test}  # type: ignore[call-overload]
    stored = values.tolist()
    # Text never equals a number, so such a test would keep nothing without a word.
    stored_is_text = {isinstance(value, str) for value in stored if value is not None}
    wanted_is_text = {isinstance(value, str) for value in wanted if value is not None}
    if stored_is_text and wanted_is_text and stored_is_text.isdisjoint(wanted_is_text):
        raise TypeError(f"Field {field!r} holds values like {stored[0]!r}, never {test!r}.")
    return np.array([value in wanted for value in stored], bool)
