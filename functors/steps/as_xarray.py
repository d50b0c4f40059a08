"""A small source as labelled xarray."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column
from ..columns.field import Field, Name
from ..columns.frames import frame_numbers, places_of, pulse_ids_of
from ..columns.masks import valid_column
from ..columns.source import Source
from ..runtime.arrays import Array
from ..runtime.machine import default_memory, format_bytes, parse_bytes

if TYPE_CHECKING:
    import xarray

_COPIES = 2  # The trains as they are read, and the array that they go into.


@dataclasses.dataclass
class _Gathered:
    """The rows of one field so far, by the train's position, and the places of those of frames."""

    field: Field
    rows: dict[int, Array] = dataclasses.field(default_factory=dict)
    places: dict[int, Array] = dataclasses.field(default_factory=dict)

    def add(self, index: int, rows: Any, places: Array | None) -> None:
        self.rows[index] = np.ma.array(rows, copy=True)  # The reader uses its buffer again.
        if places is not None:
            self.places[index] = places

    def dtype(self, trains: int, frames: int) -> np.dtype[Any]:
        """The field's type, or where there are gaps, one that has NaN and keeps values exact."""
        own = self.field.dtype
        expected = trains * self.field.size * (frames if self.field.framed else 1)
        if sum(np.ma.count(rows) for rows in self.rows.values()) == expected or own.kind in "fcMm":
            return own
        if own.kind not in "biu":
            return np.dtype(object)
        if own.itemsize == 8:
            parts = (np.ma.compressed(rows) for rows in self.rows.values())
            if any((part > 2**53).any() or (part < -(2**53)).any() for part in parts):
                return np.dtype(object)
        return np.result_type(own, np.float32)

    def variable(self, trains: list[int], frames: Array) -> tuple[Any, ...]:
        """The dimensions, values and attributes, as xarray takes them."""
        field, dtype = self.field, self.dtype(len(trains), len(frames))
        lead = {"trainId": len(trains)} | ({"frame": len(frames)} if field.framed else {})
        values = np.empty((*lead.values(), *field.shape), dtype)
        gap: Any = np.array("NaT", dtype) if dtype.kind in "Mm" else np.nan
        if dtype.kind in "fcMmO":
            values[...] = gap
        for at, index in enumerate(trains):
            if index in self.rows:
                rows = self.rows.pop(index)
                if np.ma.is_masked(rows):
                    rows = np.ma.filled(rows.astype(dtype), gap)
                if field.framed:
                    values[at, frames.searchsorted(self.places[index])] = rows
                else:
                    values[at : at + 1] = rows
        return (*lead, *field.axes), values, {"units": field.units} if field.units else {}


def as_xarray(
    source: Source, field: Name | None, memory: float | str | None
) -> xarray.DataArray | xarray.Dataset:
    """See `Functor.xarray`."""
    import xarray

    limit = default_memory() if memory is None else parse_bytes(memory)
    source._refuse_damaged()
    bundle = source._bound()
    names = bundle.visible if field is None else [bundle.resolve(field)]
    columns = {name: valid_column(bundle, name) for name in names}
    if not source._drops:
        known = 0
        for column in columns.values():
            if column.counts is not None:
                known += int(column.counts.sum()) * column.field.nbytes
        _check(known, limit)
    found = _read(bundle, columns, limit)
    pulse_ids = found.pop(None, None)

    trains = sorted({index for each in found.values() for index in each.rows})
    places = [np.empty(0, int), *(row for each in found.values() for row in each.places.values())]
    frames = np.unique(np.concatenate(places))
    size = 0
    for each in found.values():
        rows = len(trains) * (len(frames) if each.field.framed else 1)
        size += rows * each.field.size * each.dtype(len(trains), len(frames)).itemsize
    _check(size, limit)

    arrays = {}
    for name, each in found.items():
        title = ",".join(name) if isinstance(name, tuple) else str(name)
        arrays[title] = _labelled(each, trains, frames).rename(title)
    dataset = xarray.Dataset(_with_own_axes(arrays), {"trainId": bundle.ids[trains]})
    if "frame" in dataset.dims:
        dataset.coords["frame"] = frames
    if pulse_ids is not None and "pulseId" not in dataset:
        dataset.coords["pulseId"] = pulse_ids.variable(trains, frames)
    if field is not None or bundle.form == "bare":
        return dataset[next(iter(arrays))]
    return dataset


def _check(size: int, limit: int) -> None:
    if _COPIES * size > limit:
        raise MemoryError(
            f"xarray() needs at least {format_bytes(_COPIES * size)} for {format_bytes(size)} of "
            f"data, and the memory is {format_bytes(limit)}. Choose less, with source[:10], "
            "frames() or roi(), or reduce it with tm.reduce."
        )


def _read(bundle: Bundle, columns: dict[Name, Column], limit: int) -> dict[Name | None, _Gathered]:
    """Read all fields in one loop. The pulse IDs come as None, if one field alone has frames."""
    wanted: dict[Name | None, tuple[Column, Column | None]] = {}
    framed = [name for name, column in columns.items() if column.field.framed]
    for name, column in columns.items():
        wanted[name] = column, places_of(bundle, name) if name in framed else None
    pulse_ids = pulse_ids_of(bundle, framed[0]) if len(framed) == 1 else None
    if pulse_ids is not None and not pulse_ids.field.shape:
        wanted[None] = pulse_ids, wanted[framed[0]][1]
    flat: dict[Name, Column] = {}
    for number, (column, of_places) in enumerate(wanted.values()):
        flat[f"rows {number}"] = column
        if of_places is not None:
            flat[f"places {number}"] = of_places
    found = {name: _Gathered(column.field) for name, (column, _) in wanted.items()}
    size = 0
    for index, train_id, data in Source._of(Bundle(bundle.ids, flat, dropped=bundle.dropped), ""):
        for number, (key, each) in enumerate(found.items()):
            if (rows := data[f"rows {number}"]) is None:
                continue
            places = frame_numbers(data[f"places {number}"]) if each.field.framed else None
            if places is not None and (places.min() < 0 or len(set(places)) < len(places)):
                raise ValueError(
                    f"The frames of {key!r} in train {train_id} have no places of their own, as "
                    "for events or after an outer join. Gather them with tm.Collect."
                )
            each.add(index, rows, places)
            size += each.rows[index].nbytes
        _check(size, limit)
    return found


def _labelled(gathered: _Gathered, trains: list[int], frames: Array) -> xarray.DataArray:
    import xarray

    field = gathered.field
    dims, values, attrs = gathered.variable(trains, frames)
    coords = {dim: labels for dim, labels in field.coords.items() if dim in field.axes}
    if field.modules is not None:
        coords[field.axes[0]] = np.array(field.modules)
    return xarray.DataArray(values, coords, dims, attrs=attrs)


def _with_own_axes(arrays: dict[str, xarray.DataArray]) -> dict[str, xarray.DataArray]:
    """Put a field's name before that of an axis which an earlier field has with other labels."""
    seen: dict[object, Array] = {}
    renamed = {}
    for title, array in arrays.items():
        differ = [
            dim
            for dim in array.dims
            if not np.array_equal(seen.setdefault(dim, array[dim].values), array[dim].values)
        ]
        renamed[title] = array.rename({dim: f"{title}_{dim}" for dim in differ})
    return renamed
