"""pandas and xarray objects, which carry their own train IDs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Gap, Selection, Values
from ..columns.field import Field, Name, Region
from ..columns.ids import trains_of_rows
from ..columns.labels import (
    FrameTable,
    Labelled,
    is_pandas,
    is_per_frame,
    is_xarray,
    row_labels,
    train_name,
)
from ..columns.stored import array_column
from ..pulses.numbering import identity_of_table
from ..runtime.arrays import Array, is_masked, starts
from .by_run import names_runs
from .euxfel.models import raw_model, raw_model_of_path
from .memory import array_bundle
from .tables.values import with_gaps

# What EXtra-data calls the axes of a detector's frames within a train. LPD may have two of them.
_FRAME_AXES = ("gain", "pulse", "cell")


class _Labelled(Column):
    """Plain rows for steps and reducers, and labelled ones for kernels."""

    def __init__(self, labelled: Labelled, counts: Array | None) -> None:
        dims = tuple(map(str, labelled.dims[1:]))
        field = Field(
            labelled.shape[1:],
            labelled.dtype,
            framed=counts is not None,
            modules=_modules(labelled) if dims[:1] == ("module",) else None,
            units=labelled.attrs.get("units"),
            dims=dims,
            coords={dim: labelled[dim].values for dim in dims if dim in labelled.coords},
            raw=_raw_model(labelled),
        )
        plain = array_column(labelled.values, counts, field)
        super().__init__(field, plain.counts, [plain])
        self.labelled = labelled
        self.first = None if counts is None else starts(counts)

    def read(self, selection: Selection) -> Values:
        return selection.get(self.inputs[0])

    def items(self, selection: Selection) -> list[object]:
        if self.first is None or self.counts is None:
            return [self.labelled[index].copy() for index in selection.index]
        runs = zip(self.first[selection.index], self.counts[selection.index], strict=True)
        return [self.labelled[at : at + n].copy() if n else Gap.MISSING for at, n in runs]

    def narrow(self, region: Region) -> Column:
        return self.inputs[0].narrow(region)


def _raw_model(labelled: Labelled) -> str | None:
    """EXtra-data names an array after its key, and AGIPD's axis of planes ``data_gain``."""
    if labelled.sizes.get("data_gain") == 2:
        return raw_model("agipd", labelled.dtype)
    return raw_model_of_path(str(labelled.name), labelled.dtype)


def _modules(labelled: Labelled) -> tuple[int, ...] | None:
    numbers = labelled["module"].values
    return tuple(numbers.tolist()) if numbers.dtype.kind in "iu" else None


def xarray_bundle(
    value: Labelled,
    axis: int | str | None = None,
    train_ids: object = None,
    rows_per_train: object = None,
) -> Bundle:
    """A row for each entry along the trains. Entries that are labelled as frames form trains."""
    if not value.dims:
        raise ValueError("A single value has no axis of trains.")
    train = train_name(value.coords)
    if train is not None and axis is None and train_ids is None and rows_per_train is None:
        from_detector = train == "train" and "module" in value.coords
        if from_detector and "train" in value.dims:
            value = _with_frames_stacked(value)
        labels = row_labels(value)
        if is_per_frame(labels) or (from_detector and "cellId" in labels):
            return _xarray_frames(value, value[train].dims[0], FrameTable.of(labels))
    dims = list(value.dims)
    along = () if train is None else value[train].dims
    if axis is None:
        axis = next(iter(along), "trainId" if "trainId" in dims else 0)
    dim = dims[axis] if isinstance(axis, int) else axis
    if dim not in dims:
        raise ValueError(f"There is no dimension {dim!r}, only {dims}.")
    if train_ids is None and along == (dim,):
        train_ids = value[train].values
    elif train_ids is None and train is None and names_runs(dim) and dim in value.coords:
        train_ids = value[dim].values
    ids, counts = trains_of_rows(value.sizes[dim], train_ids, rows_per_train, "The xarray object")
    return Bundle(ids, _variables(value, dim, counts), _form(value))


def name_of_ids(value: object, axis: int | str | None) -> object:
    """What a pandas or xarray object calls its IDs, unless they are marked as train IDs."""
    given: Labelled = value
    if is_pandas(given):
        return given.index.name
    if not is_xarray(given) or train_name(given.coords):
        return None
    dim = axis if isinstance(axis, str) else list(given.dims)[axis or 0]
    return dim if dim in given.coords else None


def _variables(value: Labelled, dim: object, counts: Array | None) -> dict[Name, Column]:
    variables = value.data_vars if _form(value) == "dict" else {"data": value}
    return {
        str(name): _Labelled(variable.transpose(dim, ...), counts)
        for name, variable in variables.items()
        if dim in variable.dims
    }


def _form(value: Labelled) -> Literal["bare", "dict"]:
    return "dict" if hasattr(value, "data_vars") else "bare"


def _xarray_frames(value: Labelled, dim: object, table: FrameTable) -> Bundle:
    if table.order is not None:
        value = value.isel({dim: table.order})
    return frames_bundle(table, _variables(value, dim, table.counts), _form(value))


def _with_frames_stacked(value: Labelled) -> Labelled:
    """A detector's array with one axis for all frames, in place of one for trains and pulses."""
    axes = [axis for axis in _FRAME_AXES if axis in value.dims]
    if not axes or _form(value) == "dict":
        return value
    value = value.assign_coords({axis: value[axis].values for axis in axes})
    value = value.stack(train_pulse=["train", *axes]).transpose("train_pulse", ...)
    if value.dtype.kind != "f" or not value.size or "pulse" not in axes:
        return value
    # Unstacking has filled in NaN for the pulses that a train lacks. Those are no frames.
    rows = value.values
    suspects = np.isnan(rows[(slice(None), *(0,) * (rows.ndim - 1))]).nonzero()[0]
    fillers = [row for row in suspects.tolist() if np.isnan(rows[row]).all()]
    return value.isel(train_pulse=np.delete(np.arange(len(rows)), fillers)) if fillers else value


def frames_bundle(
    table: FrameTable, columns: Mapping[Name, Column], form: Literal["bare", "dict"]
) -> Bundle:
    """The bundle of labelled rows. Their labels come along as hidden fields, for ``by=``."""
    labels: dict[Name, Column] = {
        name: table.label_column(name) for name in table.labels if name not in columns
    }
    identity = identity_of_table(table)
    return Bundle(
        table.ids,
        {**columns, **labels},
        form,
        hidden=frozenset(labels),
        identities=dict.fromkeys([*columns, *labels], identity),
    )


def pandas_bundle(value: Labelled) -> Bundle:
    """A Series goes by its index, and so does a DataFrame whose index has a level ``trainId``."""
    labels = row_labels(value)
    is_table = value.ndim == 2
    if names_runs(value.index.name):
        labels = {"trainId": value.index.to_numpy()}
    if not labels and is_table:
        raise TypeError(
            "Use tm.table(frame, id=...) for a DataFrame, to say where its IDs are, or "
            "frame.set_index(['trainId', 'pulseId']) if it has a row for each pulse."
        )
    if value.index.nlevels > 1 and not is_per_frame(labels):
        raise TypeError(
            f"The index has the levels {list(value.index.names)}. It needs trainId, and pulseId "
            "or pulseIndex."
        )
    units = value.attrs.get("units")
    if value.index.nlevels == 1 and not is_table:
        values = _values(value)
        if is_masked(values):
            there = ~np.ma.getmaskarray(values)
            values = with_gaps(np.asarray(values)[there], there)
        return array_bundle(values, train_ids=value.index.to_numpy(), units=units)
    if is_table and value.columns.has_duplicates:
        raise TypeError(f"The columns of a DataFrame need distinct names: {list(value.columns)}.")
    variables = {str(name): each for name, each in value.items()} if is_table else {"data": value}
    form: Literal["bare", "dict"] = "dict" if is_table else "bare"
    columns: dict[Name, Column] = {}
    if value.index.nlevels == 1:
        ids, _ = trains_of_rows(len(value), labels["trainId"], None, "The DataFrame")
        for name, each in variables.items():
            rows = _values(each)
            columns[name] = array_column(rows, field=Field((), rows.dtype, units=units))
        return Bundle(ids, columns)
    table = FrameTable.of(labels)
    for name, each in variables.items():
        rows = table.sorted(_values(each))
        field = Field((), rows.dtype, framed=True, units=units)
        columns[name] = array_column(rows, table.counts, field)
    return frames_bundle(table, columns, form)


def _values(series: Labelled) -> Array:
    """The values of a Series. pandas' integers and flags with NA become a masked array."""
    plain = getattr(series.dtype, "numpy_dtype", None)
    if plain is None or plain.kind not in "biuf":
        return np.asarray(series.to_numpy())
    if plain.kind == "f":
        return np.asarray(series.to_numpy(plain, na_value=np.nan))
    values, lacking = series.to_numpy(plain, na_value=0), series.isna().to_numpy()
    return np.ma.MaskedArray(values, lacking) if lacking.any() else np.asarray(values)
