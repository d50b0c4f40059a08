"""Arrays and sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Gap, Selection
from ..columns.field import Field
from ..columns.ids import trains_of_rows
from ..columns.objects import Loose, Rows, describe
from ..columns.stored import array_column
from ..runtime.arrays import Array, is_masked
from ..runtime.buffers import private_copy


def array_bundle(
    array: Array,
    axis: int = 0,
    train_ids: object = None,
    rows_per_train: object = None,
    units: str | None = None,
) -> Bundle:
    if array.ndim == 0:
        raise ValueError("A single value has no axis of trains.")
    array = np.moveaxis(array, axis, 0)
    ids, counts = trains_of_rows(len(array), train_ids, rows_per_train, "The array")
    framed = counts is not None
    field = Field(array.shape[1:], array.dtype, framed, units=units, has_gaps=is_masked(array))
    return Bundle(ids, {"data": array_column(array, counts, field)}, "bare")


class _Items(Loose):
    """The items of a sequence, or one key of each."""

    def __init__(self, sequence: Sequence[Any], ids: Array, key: str | None = None) -> None:
        self.sequence = sequence
        self.key = key
        there = [True] * len(ids) if key is None else [key in item for item in sequence]
        counts = np.array(there, np.int64)
        field = describe(self._item(int(counts.argmax())) if len(ids) else 0.0)
        if field.framed:
            counts = np.array([_length(self._item(index)) for index in range(len(ids))])
        elif field.dtype.kind in "biuf" and not field.shape and type(sequence) in (list, tuple):
            # As for np.array([0, 0.5]), later numbers may widen the type.
            samples = {type(item): item for item in map(self._item, range(len(ids)))}.values()
            numbers = [
                item for item in samples if isinstance(item, int | float | complex | np.number)
            ]
            field = Field((), np.result_type(field.dtype, *map(np.asarray, numbers)))
        super().__init__(field, counts, ids, key or "data")

    def _item(self, index: int) -> Any:
        item = self.sequence[index]
        return item if self.key is None else item.get(self.key, Gap.MISSING)

    def items(self, selection: Selection) -> list[Any]:
        items = map(self._item, selection.index.tolist())
        return [private_copy(item.array if isinstance(item, Rows) else item) for item in items]


def _length(item: Any) -> int:
    if item is not Gap.MISSING and not isinstance(item, Rows):
        raise TypeError("If one item of a sequence is tm.Rows, all must be.")
    return 0 if item is Gap.MISSING else len(np.asarray(item.array))


def sequence_bundle(sequence: Sequence[Any], train_ids: object = None) -> Bundle:
    """A list of dicts has a field for each key. Any other sequence has one field."""
    ids, _ = trains_of_rows(len(sequence), train_ids, None, "The sequence")
    if type(sequence) in (list, tuple) and all(type(item) is dict and item for item in sequence):
        keys = dict.fromkeys(key for item in sequence for key in item)
        if keys and all(isinstance(key, str) for key in keys):
            return Bundle(ids, {key: _Items(sequence, ids, key) for key in keys}, "sparse")
    return Bundle(ids, {"data": _Items(sequence, ids)}, "bare")
