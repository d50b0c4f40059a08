"""pandas and xarray objects, which carry their own train IDs."""

from __future__ import annotations

from typing import Any

from ..columns.bundle import Bundle
from ..columns.column import Column, Gap, Selection, Values
from ..columns.field import Field, Name, Region
from ..columns.ids import trains_of_rows
from ..columns.stored import array_column
from ..runtime.arrays import Array, starts
from ..runtime.declared import fingerprinted
from .memory import array_bundle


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


def xarray_bundle(
    value: Any,
    axis: int | str | None = None,
    train_ids: object = None,
    rows_per_train: object = None,
) -> Bundle:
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
    ids, counts = trains_of_rows(value.sizes[dim], train_ids, rows_per_train, "The xarray object")
    bare = not hasattr(value, "data_vars")
    variables = {"data": value} if bare else value.data_vars
    columns: dict[Name, Column] = {
        str(name): _Labelled(variable.transpose(dim, ...), counts)
        for name, variable in variables.items()
        if dim in variable.dims
    }
    return Bundle(ids, columns, "bare" if bare else "dict")


def pandas_bundle(value: Any) -> Bundle:
    if value.ndim == 2:
        raise TypeError("Use tm.table(frame, id=...) for a DataFrame, to say where its IDs are.")
    return array_bundle(value.to_numpy(), train_ids=value.index.to_numpy())
