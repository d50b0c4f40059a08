"""Arrays, xarray objects and sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Gap, Selection, Values
from ..columns.field import Field, Name, Region
from ..columns.ids import trains_of_rows
from ..columns.objects import Loose, Rows, describe
from ..columns.stored import array_column
from ..runtime.arrays import Array, starts
from ..runtime.buffers import private_copy
from ..runtime.declared import fingerprinted


def array_bundle(array: Array, axis: int, train_ids: Any, rows_per_train: Any) -> Bundle:
    if array.ndim == 0:
        raise ValueError("A single value has no axis of trains.")
    array = np.moveaxis(array, axis, 0)
    ids, counts = trains_of_rows(len(array), train_ids, rows_per_train, "The array")
    return Bundle(ids, {"data": array_column(array, counts)}, "bare")


@fingerprinted("Labelled", "first labelled")
class _Labelled(Column):
    """Plain rows for steps and reducers, and labelled ones for kernels."""

    def __init__(self, labelled: Any, counts: Array | None) -> None:
        dims = tuple(map(str, labelled.dims[1:]))
        field = Field(
            labelled.shape[1:],
            labelled.dtype,
            framed=counts is not None,
            modules=_modules(labelled) if dims[:1] == ("module",) else None,
            units=labelled.attrs.get("units"),
            dims=dims,
            coords={dim: labelled[dim].values for dim in dims if dim in labelled.coords},
        )
        plain = array_column(labelled.values, counts, field)
        super().__init__(field, plain.counts, [plain])
        self.labelled = labelled
        self.first = None if counts is None else starts(counts)

    def read(self, selection: Selection) -> Values:
        return selection.get(self.inputs[0])

    def items(self, selection: Selection) -> list[Any]:
        if self.first is None or self.counts is None:
            return [self.labelled[index].copy() for index in selection.index]
        runs = zip(self.first[selection.index], self.counts[selection.index], strict=True)
        return [self.labelled[at : at + n].copy() if n else Gap.MISSING for at, n in runs]

    def narrow(self, region: Region) -> Column:
        return self.inputs[0].narrow(region)


def _modules(labelled: Any) -> tuple[int, ...] | None:
    numbers = labelled["module"].values
    return tuple(numbers.tolist()) if numbers.dtype.kind in "iu" else None


def xarray_bundle(value: Any, axis: int | str | None, train_ids: Any, rows: Any) -> Bundle:
    dims = list(value.dims)
    along = value["trainId"].dims if "trainId" in value.coords else ()
    if not dims:
        raise ValueError("A single value has no axis of trains.")
    if axis is None:
        axis = along[0] if along else "trainId" if "trainId" in dims else 0
    dim = dims[axis] if isinstance(axis, int) else axis
    if dim not in dims:
        raise ValueError(f"There is no dimension {dim!r}, only {dims}.")
    if train_ids is None and along == (dim,):
        train_ids = value["trainId"].values
    ids, counts = trains_of_rows(value.sizes[dim], train_ids, rows, "The xarray object")
    bare = not hasattr(value, "data_vars")
    variables = {"data": value} if bare else value.data_vars
    columns: dict[Name, Column] = {
        str(name): _Labelled(variable.transpose(dim, ...), counts)
        for name, variable in variables.items()
        if dim in variable.dims
    }
    return Bundle(ids, columns, "bare" if bare else "dict")


@fingerprinted("Items", "key sequence")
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


def sequence_bundle(sequence: Sequence[Any], train_ids: Any) -> Bundle:
    """A list of dicts has a field for each key. Any other sequence has one field."""
    ids, _ = trains_of_rows(len(sequence), train_ids, None, "The sequence")
    if type(sequence) in (list, tuple) and all(type(item) is dict and item for item in sequence):
        keys = dict.fromkeys(key for item in sequence for key in item)
        if keys and all(isinstance(key, str) for key in keys):
            return Bundle(ids, {key: _Items(sequence, ids, key) for key in keys}, "sparse")
    return Bundle(ids, {"data": _Items(sequence, ids)}, "bare")
