"""The masks of the images that a kernel returns. It has had the stored values, bad ones too."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.field import Field, Name
from ..columns.masks import MASK, flags_like, has_pixels, mask_beside, own_mask_name, with_hidden
from ..columns.objects import Rows
from ..columns.valid import as_words
from ..runtime.arrays import concatenate, starts
from .rearrange import WhenRead

RowsOf = Callable[[Name | None, Selection], list[Rows | None]]


def _origin(given: Bundle, key: Name | None, field: Field) -> Name | None:
    """The field whose pixels an output has: the one that it replaces, or else the main one."""
    main = given.find("data") or next(iter(given.visible), None)
    for name in (key, main):
        if name is not None and name in given.visible and has_pixels(field) and field.shape:
            own = given.columns[name].field
            if (own.shape, own.framed) == (field.shape, field.framed):
                return name
    return None


def described(given: Bundle, key: Name | None, field: Field) -> Field:
    """An output's field, with the bad pixels and the bits of the field that it was made of."""
    origin = _origin(given, key, field)
    if origin is None:
        return field
    own = given.columns[origin].field
    return dataclasses.replace(field, bad_pixels=own.bad_pixels, mask_bits=own.mask_bits)


def with_masks(
    made: Bundle, given: Bundle, outputs: Mapping[Name | None, Field], call: Column, rows: RowsOf
) -> Bundle:
    """The kernel's bundle, with the mask of each image's own rows beside it."""
    masks: dict[Name, Column] = {}
    for key, field in outputs.items():
        origin, name = _origin(given, key, field), key or "data"
        found = None if origin is None else mask_beside(given, origin)
        if found is None or key == found or made.sibling(name, MASK) in set(outputs) - {None}:
            continue
        mask = given.columns[found]
        if field.framed:
            read = functools.partial(_masks_of_rows, functools.partial(rows, key), mask)
            masks[own_mask_name(name)] = WhenRead(read, [call, mask], flags_like(field, np.uint32))
        elif mask_beside(made, name) is None:
            masks[own_mask_name(name)] = mask
    return with_hidden(made, masks)


def _masks_of_rows(
    rows: Callable[[Selection], list[Rows | None]], mask: Column, selection: Selection
) -> Values:
    """A row that is no known frame lacks each pixel that is bad in any frame of its train."""
    stored, had = selection.get(mask)
    words, first = as_words(stored), starts(had)
    parts, counts = [words[:0]], np.zeros(len(selection), np.int64)
    for entry, made in enumerate(rows(selection)):
        if made is None:
            continue
        own = words[first[entry] : first[entry] + had[entry]]
        counts[entry] = count = len(np.asanyarray(made.array))
        if made.frames is not None and count and mask.field.framed:
            own = own[made.frames if isinstance(made.frames, slice) else np.asarray(made.frames)]
        if len(own) != count:
            own = np.broadcast_to(np.bitwise_or.reduce(own), (count, *words.shape[1:]))
        parts.append(own)
    return Values(concatenate(parts), counts)
