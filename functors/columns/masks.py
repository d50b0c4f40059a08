"""A field's one mask: finding it, choosing its bits, and keeping it when fields come and go.

What is the same for every row stands in the `Field`: `bad_pixels`, `valid_range` and `mask_bits`.
What varies is the field ``mask`` beside it. That may be hidden, and is cut, picked, joined and
cached like any field. Steps and reducers get both through `valid_column`.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array, compact_rows, is_broadcast, is_masked
from .bundle import Bundle
from .column import Column, RowByRow, Selection, Values, crop
from .field import ALL_BITS, NO_MASK, Field, Name, Region, narrowed
from .names import Names
from .program import Buffer, Program
from .valid import ValidValues, as_words

MASK = "mask"


def checked_bits(mask_bits: int) -> int:
    """The argument ``mask_bits`` as an unsigned number. ``~bit`` is negative."""
    if not -ALL_BITS - 1 <= operator.index(mask_bits) <= ALL_BITS:
        raise ValueError(f"mask_bits must fit in 32 bits, unlike {mask_bits}.")
    return int(mask_bits) & ALL_BITS


def mask_facts(field: Field) -> dict[str, Any]:
    """The attributes of a field that tell its mask and what its values are, for another shape."""
    of_values = ("stored_dtype", "raw", "overflows", "usual_units", "photon_energy")
    return {name: getattr(field, name) for name in (*NO_MASK, *of_values)}


def has_pixels(field: Field) -> bool:
    return field.dtype.kind in "biufc" and field.dtype.itemsize <= 8


def fits(mask: Column, values: Column) -> bool:
    """Whether a column has flags for each pixel of another."""
    flags, field = mask.field, values.field
    if mask is values or not has_pixels(field) or flags.dtype.kind not in "biu":
        return False
    if flags.shape != field.shape or (flags.framed and not field.framed):
        return False
    if not field.shape and not flags.crops:  # A single number is a pixel only if `roi` chose it.
        return False
    if not flags.framed or mask.counts is None or values.counts is None:
        return True
    return not ((mask.counts != values.counts) & (mask.counts > 0) & (values.counts > 0)).any()


def _last_key(name: Name) -> str:
    return re.split(r"[./]", name if isinstance(name, str) else name[1])[-1]


def is_label(name: Name) -> bool:
    """A mask and the gain stages tell how the values were recorded, and hold for bad pixels too."""
    return _last_key(name) in (MASK, "gain")


def mask_beside(bundle: Bundle, name: Name) -> Name | None:
    """The field that holds this field's mask for each row, if there is one and it counts."""
    values = bundle.columns.get(name)
    if values is None or values.field.mask_bits == 0 or is_label(name):
        return None
    found = bundle.sibling(name, MASK)
    if found is None or bundle.columns[found].field.mask_bits == 0:
        return None
    return found if fits(bundle.columns[found], values) else None


def valid_column(bundle: Bundle, name: Name, *, by_row: bool = True, fixed: bool = True) -> Column:
    """A field as steps and reducers get it. Without a mask, that is its own column.

    Parameters
    ----------
    by_row, fixed
        False for a reader that applies the field ``mask``, or `Field.bad_pixels`, itself.
    """
    values = bundle.column(name)
    field, found = values.field, mask_beside(bundle, name) if by_row else None
    fixed = fixed and field.bad_pixels is not None and bool(field.bad_pixels.any())
    if not has_pixels(field) or (found is None and not fixed and field.valid_range is None):
        return values
    mask = None if found is None else bundle.columns[found]
    return ValidValues(values, mask, bundle.ids, (name, found), fixed)


def valid_columns(
    bundle: Bundle, names: Sequence[Name], *, by_row: bool = True, fixed: bool = True
) -> dict[Name, Column]:
    """The columns of a reader of several fields. One that takes a mask among them applies it."""
    return {
        name: valid_column(
            bundle, name, by_row=by_row and mask_beside(bundle, name) not in names, fixed=fixed
        )
        for name in names
    }


def own_mask_name(name: Name) -> Name:
    """The name at which a field looks first for its mask, and where no other field finds it."""
    return f"{name}.{MASK}" if isinstance(name, str) else (name[0], f"{name[1]}.{MASK}")


def with_hidden(bundle: Bundle, columns: Mapping[Name, Column]) -> Bundle:
    """The bundle with further fields, which kernels do not get."""
    if not columns:
        return bundle
    hidden = bundle.hidden | (set(columns) - set(bundle.visible))
    return dataclasses.replace(bundle, columns={**bundle.columns, **columns}, hidden=hidden)


def keeping_masks(new: Bundle, old: Bundle, names: Mapping[Name, Name]) -> Bundle:
    """Give back to the fields of `new` the masks that they no longer find beside them.

    `names` has the name in `old` for each field that was taken over as it is.
    """
    lost: dict[Name, Column] = {}
    for name, before in names.items():
        had = mask_beside(old, before)
        if had is None or name in new.hidden:
            continue
        has = mask_beside(new, name)
        if has is None:
            lost[own_mask_name(name)] = old.columns[had]
        elif new.columns[has] is not old.columns[had]:
            lost[own_mask_name(name)] = AnyMask([old.columns[had], new.columns[has]])
    return with_hidden(new, lost)


def with_own_masks(bundle: Bundle, masks: Mapping[Name, Column]) -> Bundle:
    """The bundle in which each of these fields has that mask, and no other."""
    return with_hidden(bundle, {own_mask_name(name): mask for name, mask in masks.items()})


def heeding_masks(bundle: Bundle, added: Iterable[Name]) -> Bundle:
    """Make a mask among the `added` fields count for those that have, or have had, another."""
    for new in (name for name in added if _last_key(name) == MASK):
        mask = bundle.columns[new]
        for name in bundle.visible:
            values, had = bundle.columns[name], mask_beside(bundle, name)
            is_beside = Names([new]).sibling(name, MASK) is not None and not is_label(name)
            if not is_beside or had == new or mask.field.mask_bits == 0 or not fits(mask, values):
                continue
            if had is not None:
                bundle = with_own_masks(bundle, {name: AnyMask([bundle.columns[had], mask])})
            elif values.field.has_gaps:
                bundle = with_hidden(bundle, {name: Redescribed(values, {"mask_bits": None})})
                bundle = with_own_masks(bundle, {name: mask})
    return bundle


def choose_bits(bundle: Bundle, mask_bits: int) -> Bundle:
    """The bundle in which only these bits of a mask count. With 0, no value is left out."""
    columns, has_mask = dict(bundle.columns), bundle.fields_unknown
    for name, column in bundle.columns.items():
        field, found = column.field, bundle.sibling(name, MASK)
        by_row = found is not None and fits(bundle.columns[found], column)
        if by_row or field.bad_pixels is not None or field.valid_range is not None:
            has_mask = True
            changes = {"mask_bits": mask_bits} if mask_bits else NO_MASK
            columns[name] = Redescribed(column, changes)
    if mask_bits and not has_mask:
        raise DataError(
            f"mask_bits={mask_bits} chooses bits of a mask, and this source has none. Join one in, "
            "as tm.trains({'data': ..., 'mask': ...})."
        )
    return dataclasses.replace(bundle, columns=columns)


def with_masks_alike(bundles: Sequence[Bundle]) -> list[Bundle]:
    """Bundles whose fields can be laid end to end, each row keeping the mask of its own source.

    Where the sources' masks differ, each field's whole mask becomes a hidden field.
    """
    result = list(bundles)
    for name in bundles[0].visible:
        if any(name not in bundle.columns for bundle in bundles):
            continue
        if all(_same_mask(bundles[0], bundle, name) for bundle in bundles[1:]):
            continue
        for at, bundle in enumerate(result):
            values = Redescribed(bundle.columns[name], {**NO_MASK, "mask_bits": None})
            gaps = Gaps(valid_column(bundle, name))
            result[at] = with_hidden(bundle, {name: values, own_mask_name(name): gaps})
    return result


def _same_mask(first: Bundle, second: Bundle, name: Name) -> bool:
    one, other = first.columns[name].field, second.columns[name].field
    found = mask_beside(first, name)
    if found != mask_beside(second, name) or one.valid_range != other.valid_range:
        return False
    if not np.array_equal(np.asarray(one.bad_pixels), np.asarray(other.bad_pixels)):
        return False
    if found is None:
        return True
    same_type = first.columns[found].field.dtype == second.columns[found].field.dtype
    return same_type and one.mask_bits == other.mask_bits


def gaps_in(rows: Array) -> Array:
    """Where rows are NaN or masked."""
    plain = np.asarray(rows)
    gaps: Array = plain != plain
    if is_masked(rows):
        gaps |= np.ma.getmaskarray(rows)
    return gaps


def flags_like(field: Field, dtype: type[np.generic] = np.bool_) -> Field:
    """The description of a mask for a field."""
    crops = () if field.shape else field.crops  # They tell one pixel from any other number.
    return Field(
        field.shape, np.dtype(dtype), field.framed, field.modules, dims=field.dims, crops=crops
    )


class Redescribed(RowByRow):
    """A column whose `Field` says something else of its mask."""

    def __init__(self, column: Column, changes: Mapping[str, Any]) -> None:
        super().__init__(dataclasses.replace(column.field, **changes), column.counts, [column])
        self.sweep = column.sweep
        self.zero_part = column.zero_part

    def read(self, selection: Selection) -> Values:
        return selection.get(self.inputs[0])

    def items(self, selection: Selection) -> list[Any]:
        return self.inputs[0].items(selection)

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        return self.inputs[0].buffer_in(program, selection)

    def narrow(self, region: Region) -> Column:
        return Redescribed(crop(self.inputs[0], region), mask_facts(narrowed(self.field, region)))


class _RowFunction(RowByRow):
    """Flags that follow from the same rows of the inputs, which all have the same trains."""

    def flags(self, *rows: Array) -> Array:
        raise NotImplementedError

    def read(self, selection: Selection) -> Values:
        found = [selection.get(column) for column in self.inputs]
        return Values(self.flags(*(each.array for each in found)), found[0].counts)

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        given = [column.buffer_in(program, selection) for column in self.inputs]
        return program.compute(lambda block: self.flags(*(each.rows for each in given)))


class Gaps(_RowFunction):
    """True where a column is NaN or masked."""

    def __init__(self, column: Column) -> None:
        super().__init__(flags_like(column.field), column.counts, [column])

    def flags(self, *rows: Array) -> Array:
        return gaps_in(rows[0])

    def narrow(self, region: Region) -> Column:
        return Gaps(crop(self.inputs[0], region))


class WholeParts(_RowFunction):
    """The mask of a `field` of which whole frames, or whole modules, are valid or not.

    `valid` has one flag for each row, or for each entry along the row's first axes.
    """

    def __init__(self, valid: Column, field: Field) -> None:
        super().__init__(flags_like(field), valid.counts, [valid])

    def flags(self, *rows: Array) -> Array:
        bad = np.asarray(rows[0]) == 0
        bad = bad.reshape(bad.shape + (1,) * (1 + len(self.field.shape) - bad.ndim))
        return np.broadcast_to(bad, (len(bad), *self.field.shape))

    def narrow(self, region: Region) -> Column:
        valid = self.inputs[0]
        own = crop(valid, region[: len(valid.field.shape)])
        return WholeParts(own, narrowed(self.field, region))


def any_mask(masks: Sequence[Column]) -> Column:
    return masks[0] if len(masks) == 1 else AnyMask(masks)


class AnyMask(_RowFunction):
    """Several masks of the same rows as one, of uint32."""

    def __init__(self, masks: Sequence[Column]) -> None:
        super().__init__(flags_like(masks[0].field, np.uint32), masks[0].counts, masks)

    def flags(self, *rows: Array) -> Array:
        if all(map(is_broadcast, rows)):
            words = (as_words(compact_rows(each)) for each in rows)
            return np.broadcast_to(functools.reduce(np.bitwise_or, words), rows[0].shape)
        return functools.reduce(np.bitwise_or, map(as_words, rows))

    def narrow(self, region: Region) -> Column:
        return AnyMask([crop(mask, region) for mask in self.inputs])
