"""Narrowing rows to a region of interest."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Mapped, crop
from ..columns.field import Field, Name, bad_pixels_after, crops_after, whole
from ..columns.masks import MASK, keeping_masks, mask_facts
from ..runtime.arrays import Array


def field_names(bundle: Bundle, field: Name | Sequence[Name] | None) -> list[Name]:
    """The fields that a ``field=`` argument means. A pair that names a field is that field."""
    if field is None or isinstance(field, str):
        return [bundle.resolve(field)]
    if isinstance(field, tuple) and len(field) == 2:
        pair: Any = field
        if all(isinstance(part, str) for part in pair) and not bundle.find(pair[0]):
            return [bundle.resolve(pair)]
    return [bundle.resolve(name) for name in field]


def roi(bundle: Bundle, index: Any, field: Name | Sequence[Name] | None) -> Bundle:
    columns = dict(bundle.columns)
    for name in field_names(bundle, field):
        if name not in columns:  # A step gave no values at all.
            continue
        pixels = columns[name].field
        names = [name]
        for key in (MASK, "gain"):
            other = bundle.sibling(name, key)
            if other is not None and bundle.columns[other].field.shape == pixels.shape:
                names.append(other)
        for each in names:
            try:
                columns[each] = _index(bundle.columns[each], index)
            except IndexError as error:
                shape = pixels.shape[pixels.modules is not None :]
                message = f"The ROI does not fit {name!r}, whose rows have shape {shape}: {error}"
                raise IndexError(message) from None
    uncut = {name: name for name, column in columns.items() if column is bundle.columns[name]}
    return keeping_masks(dataclasses.replace(bundle, columns=columns), bundle, uncut)


def _index(column: Column, index: Any) -> Column:
    """Read the smallest region around an index, and apply what is left of it afterwards."""
    field = column.field
    lead = int(field.modules is not None)
    shape = field.shape[lead:]
    parts = list(index) if isinstance(index, tuple) else [index]
    result = np.broadcast_to(False, shape)[tuple(parts)].shape  # NumPy's own checks.
    region: list[int | range] = list(whole(field.shape))
    basic = all(part is Ellipsis or type(part) in (slice, int) or _is_int(part) for part in parts)
    if basic:
        at = parts.index(Ellipsis) if Ellipsis in parts else len(parts)
        given = len(parts) - (Ellipsis in parts)
        parts[at : at + 1] = [slice(None)] * (len(shape) - given)
        picked: list[int | range] = [range(n)[p] for n, p in zip(shape, parts, strict=True)]
        ranges = [part for part in picked if isinstance(part, range)]
        region[lead:] = [_ascending(part) for part in picked]
        column = crop(column, tuple(region))
        if all(part.step > 0 for part in ranges):
            return column
        flips = [slice(None, None, 1 if part.step > 0 else -1) for part in ranges]
        rest = (slice(None),) * (1 + lead) + tuple(flips)
        bad_pixels = bad_pixels_after(column.field, rest[1:])
        crops = crops_after(column.field, tuple(flips))
        flipped = dataclasses.replace(column.field, coords={}, bad_pixels=bad_pixels, crops=crops)
        return Mapped(column, operator.itemgetter(rest), flipped)
    crops = crops_after(field, tuple(parts))
    if not shape:  # Only new axes can be added to a single value.
        longer = dataclasses.replace(field, shape=(*field.shape, 1), dims=None)
        column = Mapped(column, operator.itemgetter((..., None)), longer)
        shape, parts = (1,), [np.zeros(result, np.int64)]
        region.append(range(1))
    # Index arrays: each chosen pixel's place within the box around all of them.
    places = [grid[tuple(parts)] for grid in np.broadcast_arrays(*np.indices(shape, sparse=True))]
    if np.prod(result):
        region[lead:] = [range(int(place.min()), int(place.max()) + 1) for place in places]
        places = [place - place.min() for place in places]
    chosen = Field(
        field.shape[:lead] + result, field.dtype, field.framed, field.modules, field.units
    )
    box, gather = crop(column, tuple(region)), functools.partial(_gather, tuple(places))
    facts = mask_facts(field)
    facts["bad_pixels"] = bad_pixels_after(box.field, (..., *places))
    return Mapped(box, gather, dataclasses.replace(chosen, crops=crops, **facts))


def _is_int(part: object) -> bool:
    return isinstance(part, np.integer)


def _ascending(part: int | range) -> int | range:
    if isinstance(part, int):
        return part
    return range(0) if not part else part[::-1] if part.step < 0 else part


def _gather(places: tuple[Array, ...], rows: Array) -> Array:
    index: Any = (..., *places)
    found: Array = rows[index]
    return found
