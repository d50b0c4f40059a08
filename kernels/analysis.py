"""What the whole analyses share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import trainmap as tm

from .pixels import Name


def resolve(source: tm.Functor, field: Name | None) -> tuple[Name, tm.Field]:
    """The full name and the description of the field that a user means."""
    # The selected field comes first, before any that travel with it unseen.
    return next(iter(source.select(field or "data").fields.items()))


def beside(source: tm.Functor, field: Name, key: str) -> Name | None:
    """The name of the field `key` that a `tm.Step` on `field` would be given."""
    fields = source.fields
    *outer, text = (field,) if isinstance(field, str) else field
    parts = text.split(".")
    for length in range(len(parts), -1, -1):
        inner = ".".join([*parts[:length], key])
        name: Name = (outer[0], inner) if outer else inner
        if name in fields:
            return name
    return key if key in fields else None


def with_more(
    own: Mapping[str, tm.Reducer], also: Mapping[Any, tm.Reducer] | None, *taken: str
) -> dict[Any, tm.Reducer]:
    """An analysis's reducers, and those that the caller wants in the same pass."""
    if clash := {*own, *taken} & set(also or ()):
        raise ValueError(f"The names {sorted(clash)} are the analysis's own. Choose others.")
    return {**own, **(also or {})}


def in_turn(reports: Sequence[tm.Report]) -> tm.Report:
    """One report for the passes over several runs."""
    return sum(reports[1:], reports[0])
