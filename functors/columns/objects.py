"""Columns of Python objects, which become rows only when a reducer or step needs them to."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import DataError
from ..runtime.arrays import Array, concatenate, expand, is_masked
from ..runtime.public import suggests_options
from .column import Column, Gap, Selection, Values
from .field import Field


@suggests_options()
@dataclasses.dataclass(frozen=True)
class Rows:
    """Marks what an `apply` step returns as several rows of its train, rather than one.

    If the kernel always returns as many rows as the train has frames, they are those frames, in
    order, and keep their places and pulse IDs. Otherwise they have neither, unless `frames` tells.
    For photons or peaks, see `Functor.events`.

    Parameters
    ----------
    array
        The rows, along its first axis.
    frames
        Which of the frames that the kernel was given these rows are: a mask, positions or a
        slice. If it was given no frames, the rows' places in the train.

    Examples
    --------
    >>> peaks = tm.trains([2, 0, 1]).apply(lambda index, train_id, n: tm.Rows(np.arange(n)))
    >>> tm.reduce({"p": tm.Collect()}, peaks)["p"]["trainId"].values
    array([0, 0, 2])
    """

    array: ArrayLike
    frames: ArrayLike | slice | None = None


def as_array(value: Any) -> Array:
    """A value as an array. Text becomes objects, since its width would vary."""
    try:
        if type(value) in (list, tuple) and np.ma.MaskedArray in set(map(type, value)):
            value = np.ma.stack(value)
        array: Array = value if is_masked(value) else np.asarray(value)
    except ValueError:  # Ragged.
        array = np.empty((), object)
        array[()] = value
    return array.astype(object) if array.dtype.kind in "US" else array


def describe(value: Any) -> Field:
    """The field that a train's value belongs to."""
    if not isinstance(value, Rows):
        array = as_array(value)
        return Field(array.shape, array.dtype)
    array = as_array(value.array)
    if array.ndim == 0:
        raise TypeError("tm.Rows needs an array with an axis of rows, not a single value.")
    return Field(array.shape[1:], array.dtype, framed=True)


def conform(rows: Array, field: Field, what: str) -> Array:
    """Rows in the field's shape and type, or an error if that would change a value."""
    if not len(rows):
        return np.empty((0, *field.shape), field.dtype)
    if rows.shape[1:] != field.shape:
        raise DataError(
            f"{what} has rows of shape {rows.shape[1:]}, but the first train's have shape "
            f"{field.shape}. Return tm.Rows(array) from apply() for a length that varies."
        )
    if rows.dtype == field.dtype:
        return rows
    try:
        with warnings.catch_warnings(action="ignore"):
            cast = rows.astype(field.dtype)
            back = cast.astype(rows.dtype)
        same = ((back == rows) & (cast == rows)) | ((back != back) & (rows != rows))
        if np.all(np.ma.filled(same, True)):
            return cast
    except (TypeError, ValueError, OverflowError):
        pass
    raise DataError(
        f"{what} has {rows.dtype} values that do not fit the first train's {field.dtype}. "
        "Give every train the same type, for example with float() or .astype()."
    )


class Loose(Column):
    """A column that makes one object for each train. Subclasses implement `items`.

    `field` describes the first object. Kernels get the objects as they are, whatever their
    shapes, and only `read` insists that they agree. `ids` and `name` are for messages.
    """

    def __init__(
        self, field: Field, counts: Array | None, ids: Array, name: object, *inputs: Column
    ) -> None:
        super().__init__(field, counts, inputs)
        self.ids = ids
        self.name = name

    def items(self, selection: Selection) -> list[Any]:
        raise NotImplementedError

    def read(self, selection: Selection) -> Values:
        if selection.row is not None:
            return self._read_rows(selection)
        counts = np.zeros(len(selection), np.int64)
        parts = [np.empty((0, *self.field.shape), self.field.dtype)]
        for entry, item in enumerate(self.items(selection)):
            if item is not Gap.MISSING:
                rows = as_array(item) if self.field.framed else as_array(item)[None]
                if rows.dtype != self.field.dtype or rows.shape[1:] != self.field.shape:
                    train_id = self.ids[selection.index[entry]]
                    rows = conform(rows, self.field, f"Field {self.name!r} of train {train_id}")
                counts[entry] = len(rows)
                parts.append(rows)
        return Values(concatenate(parts), counts)

    def _read_rows(self, selection: Selection) -> Values:
        entry, row, counts = self.locate(selection)
        _, once, again = np.unique(selection.index[entry], return_index=True, return_inverse=True)
        trains = self.read(selection.inner(entry[once], selection.index[entry[once]]))
        first = (expand(trains.counts)[1] == 0).nonzero()[0]
        return Values(trains.array[first[again] + row], counts)

    def reads(self) -> dict[object, Array]:
        if self.inputs or self.counts is None:
            return super().reads()
        return {self: self.counts * self.field.nbytes}
