"""Finding the values that a file holds, behind the built-in steps that have corrected them."""

from __future__ import annotations

from ..columns.bundle import Bundle
from ..columns.column import Column, walk
from ..columns.field import Field, Name
from ..columns.masks import with_hidden
from ..columns.valid import ValidValues
from .frame_call import FrameCall, Output
from .regions import is_built_in

UNCORRECTED = "uncorrected"


def _corrects(column: Column) -> bool:
    """Whether a built-in step changes values here that a file has marked, unlike raw words."""
    if not isinstance(column, FrameCall) or column.field.raw is not None:
        return False
    step = column.cutting.function
    return is_built_in(type(step)) and getattr(step, "_changes_values", False)


def corrected_from(bundle: Bundle, name: Name) -> Field | None:
    """The field that the first such step behind this one got, or None if there is none."""
    columns = list(walk([bundle.columns[name]]))
    if any(column.field.raw is not None for column in columns):
        return None  # The marks of a geometry are meant for a raw run's corrected frames.
    first = [
        column
        for column in filter(_corrects, columns)
        if not any(map(_corrects, walk(column.inputs)))
    ]
    return first[0].field if first else None


def with_uncorrected(bundle: Bundle, name: Name) -> Bundle | None:
    """The bundle with that field as `UNCORRECTED`. None if anything else lies between the two."""
    column = bundle.columns[name]
    while any(map(_corrects, walk([column]))):
        if isinstance(column, ValidValues):
            column = column.inputs[0]
        elif isinstance(column, Output) and is_built_in(type(column.call.cutting.function)):
            column = column.call.named[column.call.main]
        else:
            return None
    if column.field.shape != bundle.columns[name].field.shape:
        return None
    return with_hidden(bundle, {UNCORRECTED: column})
