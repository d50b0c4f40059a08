"""Putting the values of several trains into one array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..columns.field import Field
from ..columns.objects import as_array, conform
from ..errors import DataError
from ..runtime.arrays import Array, blank, compact_rows, concatenate, is_broadcast, is_masked
from ..runtime.buffers import scratch

_NAMED = 4


def mismatch(name: object, ids: Sequence[object], shapes: Sequence[tuple[int, ...]]) -> DataError:
    """The error for trains whose values cannot be stacked."""
    trains: dict[tuple[int, ...], list[str]] = {}
    for train_id, shape in zip(ids, shapes, strict=True):
        trains.setdefault(shape, []).append(str(train_id))
    kinds = [
        f"{shape} in train {', '.join(own[:_NAMED])}{', ...' if len(own) > _NAMED else ''}"
        for shape, own in list(trains.items())[:_NAMED]
    ]
    return DataError(
        f"Field {name!r} cannot be stacked, since it has shape {'; '.join(kinds)}. Pass "
        "stack=False for lists, or by_shape=True to batch(), or choose equally many frames."
    )


def filler(shape: tuple[int, ...], dtype: np.dtype[Any], fill: object) -> Array:
    """Padding: absent values, or else `fill`. Text is padded with empty strings."""
    if fill is None:
        return blank(shape, dtype)
    if dtype.kind in "USTO":
        return np.full(shape, "", dtype)
    with np.errstate(invalid="ignore"):
        value = np.asarray(fill).astype(dtype)
    if dtype.kind in "biu" and value.item() != fill:
        raise ValueError(f"fill={fill!r} does not fit a field of type {dtype}.")
    return np.full(shape, value, dtype)


def gather(array: Array, places: Array, fill: object) -> Array:
    """``array[places]``, with padding for -1."""
    there = places >= 0
    if there.all():
        if len(places) == len(array) and (places == np.arange(len(places))).all():
            return array
        if is_masked(array):
            return array[places]
        if is_broadcast(array):
            return np.broadcast_to(compact_rows(array)[places], (len(places), *array.shape[1:]))
        # Any mode but "raise" writes straight into the warm buffer.
        return array.take(places, 0, scratch((len(places), *array.shape[1:]), array.dtype), "clip")
    result = filler((len(places), *array.shape[1:]), array.dtype, fill)
    if is_masked(array):
        result = np.ma.asarray(result)
    result[there] = array[places[there]]
    return result


def ranks(there: Array) -> Array:
    """Each true flag's place among the true ones, and -1 for the others and for index -1."""
    return np.append(np.where(there, there.cumsum() - 1, -1), -1)


def stack(values: Sequence[Any], ids: Sequence[object], name: object, fill: object = None) -> Any:
    """Values along a new first axis, with padding for None. It is None if they all are."""
    if all(value is None for value in values):
        return None
    # A masked scalar has forgotten its type, which must not widen that of the others.
    there = np.array([value is not None and value is not np.ma.masked for value in values])
    if not there.any():
        return np.ma.MaskedArray(np.zeros(len(values)), mask=True)
    own = there.nonzero()[0].tolist()
    rows = [as_array(values[at])[None] for at in own]
    if any(row.shape != rows[0].shape for row in rows):
        raise mismatch(name, [ids[at] for at in own], [row.shape[1:] for row in rows])
    types = {row.dtype for row in rows}
    if len(types) > 1:
        field = Field(rows[0].shape[1:], np.result_type(*types))
        rows = [
            conform(row, field, f"Field {name!r} of train {ids[at]}")
            for at, row in zip(own, rows, strict=True)
        ]
    return gather(concatenate(rows), ranks(there)[:-1], fill)


def merge(items: Sequence[Any], ids: Sequence[object], stacked: bool, name: object = "data") -> Any:
    """One batch from what kernels would get: an array or a list in place of each value."""
    found = [item for item in items if item is not None]
    if found and all(isinstance(item, Mapping) for item in found):
        return {
            key: merge([(item or {}).get(key) for item in items], ids, stacked, key)
            for key in dict.fromkeys(key for item in found for key in item)
        }
    return stack(items, ids, name) if stacked or not found else list(items)
