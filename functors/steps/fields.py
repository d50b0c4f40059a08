"""Steps that choose, name, map and test fields."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..columns.bundle import Bundle, FieldError, Prober
from ..columns.column import Column, Gap, Mapped, Selection, Values
from ..columns.field import Field, Name
from ..columns.reindex import Drop, flags
from ..columns.stored import array_column
from ..runtime.arrays import Array
from ..runtime.declared import fingerprinted
from .apply import Call, apply, with_fields

FLAG = Field((), np.dtype(bool))


@fingerprinted("select", "fields")
def select(bundle: Bundle, fields: Sequence[Name]) -> Bundle:
    names = [bundle.resolve(field) for field in fields]
    hidden = bundle.hidden - set(names)
    columns = {name: bundle.column(name) for name in names}
    columns |= {name: column for name, column in bundle.columns.items() if name in hidden}
    form = "dict" if bundle.form == "bare" and names != bundle.visible else bundle.form
    return dataclasses.replace(bundle, columns=columns, hidden=hidden, form=form)


def renamed(names: Sequence[Name], changes: Mapping[Name, Name]) -> list[Name]:
    """The names after the changes, which must leave them distinct."""
    result = [changes.get(name, name) for name in names]
    if len(set(result)) < len(result):
        twice = next(name for name in result if result.count(name) > 1)
        raise FieldError(f"Two fields would both be called {twice!r}. Use another name.")
    return result


@fingerprinted("rename", "names")
def rename(bundle: Bundle, names: Mapping[Name, str]) -> Bundle:
    changes: dict[Name, Name] = {bundle.resolve(old): new for old, new in names.items()}
    columns = dict(
        zip(renamed(list(bundle.columns), changes), bundle.columns.values(), strict=True)
    )
    named = bundle.form == "bare" and any(changes.get(old, old) != old for old in bundle.visible)
    return dataclasses.replace(
        bundle,
        columns=columns,
        form="dict" if named else bundle.form,
        hidden=frozenset(changes.get(name, name) for name in bundle.hidden),
        aliases={alias: changes.get(name, name) for alias, name in bundle.aliases.items()},
    )


def add_field(bundle: Bundle, name: str, column: Column, remedy: str) -> Bundle:
    """The bundle with one more field, which must not replace one that kernels get."""
    if name in bundle.visible:
        raise FieldError(f"There is a field {name!r} already. {remedy}")
    return with_fields(bundle, {name: column})


@fingerprinted("with_ids", "name")
def with_ids(bundle: Bundle, name: str) -> Bundle:
    there = bundle.present()
    field = Field((), bundle.ids.dtype)
    column = array_column(bundle.ids[there], there.astype(np.int64), field)
    has = has_data(bundle)
    if has.counts is None:
        column = Drop(Mapped(has, np.logical_not, FLAG)).apply(column)
    return add_field(bundle, name, column, "Give with_ids() another name.")


def has_data(bundle: Bundle) -> Column:
    """A flag for each train that kernels get. Its counts are None if a step has to run for it."""
    if any(column.counts is None for column in bundle.used()):
        return _HasData(bundle)
    return array_column(bundle.present())


@fingerprinted("HasData", "cheap_first gate", found={"gate": "dropped"})
class _HasData(Column):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(FLAG, None, bundle.used())
        self.dropped = bundle.dropped
        columns = (bundle.columns[name] for name in bundle.visible)
        self.cheap_first = sorted(columns, key=lambda c: (c.counts is None, c.field.nbytes))

    def read(self, selection: Selection) -> Values:
        found = np.zeros(len(selection), bool)
        dropped = found.copy() if self.dropped is None else flags(self.dropped, selection)
        for column in self.cheap_first:
            if (found | dropped).all():
                break
            if column.counts is None:
                found |= [item is not Gap.MISSING for item in column.items(selection)]
            else:
                found |= column.counts[selection.index] > 0
        return Values(found & ~dropped, np.ones(len(selection), np.int64))


def gated(bundle: Bundle, gate: Column) -> Bundle:
    """The bundle without the data of the trains that a column flags."""
    drop = Drop(gate)
    columns = {name: drop.apply(column) for name, column in bundle.columns.items()}
    return dataclasses.replace(bundle, columns=columns, dropped=gate)


def _alone(bundle: Bundle, field: Name | None) -> Bundle:
    return Bundle(bundle.ids, {"data": bundle.column(field)}, "bare", dropped=bundle.dropped)


@fingerprinted("keep_if", "field predicate stream")
def keep_if(
    bundle: Bundle, predicate: Callable[..., Any], field: Name | None, stream: int
) -> Bundle:
    tested = bundle if field is None else _alone(bundle, field)
    call = Call(tested, functools.partial(_verdict, predicate), stream)
    return gated(bundle, call if field is None else _Untested(call, bundle.present()))


@fingerprinted("_verdict")
def _verdict(predicate: Callable[..., Any], *train: Any) -> dict[Name, Any] | None:
    return {} if predicate(*train) else None


@fingerprinted("Untested", "call present")
class _Untested(Column):
    """Flags the trains that fail a test of one field, and those that lack the field."""

    def __init__(self, call: Call, present: Array) -> None:
        super().__init__(FLAG, None, [call])
        self.call = call
        self.present = present

    def read(self, selection: Selection) -> Values:
        failed = np.array([isinstance(each, Gap) for each in self.call.results(selection)], bool)
        return Values(failed & self.present[selection.index], np.ones(len(selection), np.int64))


@fingerprinted("apply_field", "field function stream")
def apply_field(
    bundle: Bundle, function: Callable[[Any], Any], field: Name | None, stream: int, probe: Prober
) -> Bundle:
    name = bundle.resolve(field)
    mapped = apply(_alone(bundle, name), functools.partial(_mapped, function), stream, probe)
    assert mapped.dropped is not None
    rest = gated(bundle, mapped.dropped)
    return dataclasses.replace(rest, columns={**rest.columns, name: mapped.columns["data"]})


@fingerprinted("_mapped")
def _mapped(function: Callable[[Any], Any], index: int, train_id: Any, data: Any) -> Any:
    value = function(data)
    return None if value is None else {"data": value}


def matching(bundle: Bundle, field: Name, test: Any) -> Array:
    """The positions of the trains whose one value of a field passes a test."""
    column = bundle.column(field)
    if column.field.framed:
        raise ValueError(f"Field {field!r} has several rows a train. Use filter() or frames().")
    values, counts = Selection(np.arange(len(bundle.ids))).get(column)
    if callable(test):
        passed = np.ma.filled(test(values), False)
    else:
        wanted = list(test) if isinstance(test, Iterable) and not isinstance(test, str) else [test]
        if values.ndim > 1:
            raise ValueError(f"Field {field!r} holds arrays, so the test must be a function.")
        have = values.tolist()
        texts = [{isinstance(v, str) for v in own if v is not None} for own in (have, wanted)]
        if all(texts) and not texts[0] & texts[1]:
            raise TypeError(f"Field {field!r} holds values like {have[0]!r}, never {test!r}.")
        chosen = set(wanted)
        passed = np.array([value in chosen for value in have], bool)
    if passed.dtype != bool or passed.shape != (len(values),):
        raise ValueError(
            f"The test must give one bool for each of the {len(values)} values, not "
            f"{passed.dtype} of shape {passed.shape}."
        )
    positions: Array = counts.nonzero()[0][passed]
    return positions
