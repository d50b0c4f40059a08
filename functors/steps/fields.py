"""Steps that choose, name, add and map fields."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..columns.bundle import Bundle, Prober
from ..columns.column import Column, Gap, Mapped, Selection, Values
from ..columns.field import Field, Name
from ..columns.frames import identities_for, with_own_pulse_ids
from ..columns.masks import MASK, keeping_masks, mask_beside, own_mask_name, with_hidden
from ..columns.names import check_unused, renamed
from ..columns.reindex import Drop, flags
from ..columns.stored import array_column
from ..runtime.arrays import Array
from .apply import apply, gated, with_fields
from .arguments import check_parameters
from .traced_rows import places_by_field

FLAG = Field((), np.dtype(bool))


def select(bundle: Bundle, fields: Sequence[Name]) -> Bundle:
    names = [bundle.resolve(field) for field in fields]
    hidden = bundle.hidden - set(names)
    columns = {name: bundle.column(name) for name in names}
    columns |= {name: column for name, column in bundle.columns.items() if name in hidden}
    form = "dict" if bundle.form == "bare" and names != bundle.visible else bundle.form
    identities = identities_for(bundle, {name: name for name in columns})
    chosen = dataclasses.replace(
        bundle, columns=columns, hidden=hidden, form=form, identities=identities
    )
    masks = [found for name in names if (found := mask_beside(bundle, name))]
    return with_hidden(
        chosen, {name: bundle.columns[name] for name in masks if name not in columns}
    )


def rename(bundle: Bundle, names: Mapping[Name, str]) -> Bundle:
    changes: dict[Name, Name] = {bundle.resolve(old): new for old, new in names.items()}
    columns = dict(
        zip(renamed(list(bundle.columns), changes), bundle.columns.values(), strict=True)
    )
    named = bundle.form == "bare" and any(changes.get(old, old) != old for old in bundle.visible)
    old_names = dict(zip(columns, bundle.columns, strict=True))
    result = dataclasses.replace(
        bundle,
        columns=columns,
        form="dict" if named else bundle.form,
        hidden=frozenset(changes.get(name, name) for name in bundle.hidden),
        aliases={alias: changes.get(name, name) for alias, name in bundle.aliases.items()},
        identities=identities_for(bundle, old_names),
    )
    return keeping_masks(result, bundle, old_names)


def add_field(
    bundle: Bundle, name: str, column: Column, remedy: str, like: Name | None = None
) -> Bundle:
    """The bundle with one more field, which must not replace one that kernels get."""
    check_unused(name, bundle.visible, remedy)
    return with_fields(bundle, {name: column}, like)


def with_ids(bundle: Bundle, name: str) -> Bundle:
    column = per_train_column(bundle, bundle.ids)
    return add_field(bundle, name, column, "Give with_ids() another name.")


def per_train_column(bundle: Bundle, values: Array) -> Column:
    """One value for each train, but none for a train without data, which must stay without."""
    there = bundle.present()
    column = array_column(values[there], there.astype(np.int64), Field((), values.dtype))
    has = has_data(bundle)
    if has.counts is None:
        return Drop(Mapped(has, np.logical_not, FLAG)).apply(column)
    return column


def has_data(bundle: Bundle) -> Column:
    """A flag for each train that kernels get. Its counts are None if a step has to run for it."""
    if any(column.counts is None for column in bundle.used()):
        return _HasData(bundle)
    return array_column(bundle.present())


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


def alone(bundle: Bundle, field: Name | None) -> Bundle:
    """The bundle of one bare field."""
    name = bundle.resolve(field)
    columns: dict[Name, Column] = {"data": bundle.column(name)}
    identities = identities_for(bundle, {"data": name})
    return Bundle(bundle.ids, columns, "bare", dropped=bundle.dropped, identities=identities)


def apply_field(
    bundle: Bundle, function: Callable[[Any], Any], field: Name | None, stream: int, probe: Prober
) -> Bundle:
    check_parameters(function, "apply_field()", ("value",), "For a kernel, use apply().")
    name = bundle.resolve(field)
    given, mask = alone(bundle, name), mask_beside(bundle, name)
    if mask is not None:
        given = with_hidden(given, {MASK: bundle.columns[mask]})
    others = {other: places for other, places in places_by_field(bundle).items() if other != name}
    mapped = apply(given, functools.partial(_mapped, function), stream, probe, others)
    assert mapped.dropped is not None
    rest = gated(bundle, mapped.dropped)
    identities = {other: each for other, each in rest.identities.items() if other != name}
    identities |= identities_for(mapped, {name: "data"})
    columns = {**rest.columns, name: mapped.columns["data"]}
    changed = dataclasses.replace(rest, columns=columns, identities=identities)
    if (own := mapped.columns.get(own_mask_name("data"))) is not None:  # Of the rows that it gave.
        changed = with_hidden(changed, {own_mask_name(name): own})
    return with_own_pulse_ids(changed, [name])


def _mapped(function: Callable[[Any], Any], index: int, train_id: Any, data: Any) -> Any:
    value = function(data)
    return None if value is None else {"data": value}
