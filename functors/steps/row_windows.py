"""Windows over the rows of one train: all of them, or one at random."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..columns.align import check_rows
from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values, crop
from ..columns.field import Field, Name, Region
from ..columns.masks import mask_beside, mask_facts, own_mask_name, with_hidden
from ..errors import DataError
from ..runtime.arrays import Array, expand, starts
from .batches import VALID_REMEDY, crop_lead
from .fields import add_field
from .frames import may_have_frames
from .order import Spacing, digest
from .roi import field_names
from .stack import filler, gather, ranks


class _Layout(NamedTuple):
    """Each window's entry and rows (-1 for padding), and the number of windows of each entry."""

    entry: Array
    rows: Array
    counts: Array


class _Cutter:
    """The windows of fields with the same rows. With a `seed`, each train has one, at random."""

    def __init__(
        self, bundle: Bundle, columns: Mapping[Name, Column], spacing: Spacing, seed: int | None
    ) -> None:
        self.ids = bundle.ids
        self.again = bundle.again
        self.columns = dict(columns)
        self.spacing = spacing
        self.seed = seed
        known = {name: c.counts for name, c in columns.items() if c.counts is not None}
        self.sizes = self._agree(known, self.ids) if len(known) == len(columns) else None

    def _agree(self, counts: Mapping[Name, Array], ids: Array) -> Array:
        names = list(counts)
        for at, name in enumerate(names):
            for other in names[:at]:
                check_rows(counts[other], counts[name], ids, (other, name))
        sizes: Array = np.maximum.reduce(list(counts.values()))
        if self.seed is not None and not self.spacing.pad:
            for short in ((sizes > 0) & (sizes < self.spacing.length)).nonzero()[0][:1]:
                raise DataError(
                    f"Train {ids[short]} has {sizes[short]} rows of {names[0]!r}, too few for a "
                    f"clip of {self.spacing.length}. Pass pad=True, or leave such trains out."
                )
        return sizes

    def number(self, sizes: Array) -> Array:
        return self.spacing.number(sizes) if self.seed is None else np.minimum(sizes, 1)

    def layout(self, selection: Selection) -> _Layout:
        return selection.once(self, self._layout)

    def _layout(self, selection: Selection) -> _Layout:
        if self.sizes is None:
            found = {name: selection.get(column).counts for name, column in self.columns.items()}
            sizes = self._agree(found, self.ids[selection.index])
        else:
            sizes = self.sizes[selection.index]
        counts = self.number(sizes)
        if selection.row is None or self.seed is not None:
            entry, window = expand(counts)
        else:
            counts = (selection.row < counts).astype(np.int64)
            entry = counts.nonzero()[0]
            window = selection.row[entry]
        sizes = sizes[entry]
        if self.seed is None:
            first = self.spacing.first(sizes, window)
        else:
            first = self._draw(selection.subset(entry), sizes - self.spacing.length)
        return _Layout(entry, self.spacing.places(sizes, first), counts)

    def _draw(self, selection: Selection, spare: Array) -> Array:
        """Where each clip begins. It depends on the train, and not on what is read with it."""
        repeat = np.zeros(len(spare), int) if selection.repeat is None else selection.repeat
        parts = (self.ids[selection.index], self.again[selection.index], repeat, spare)
        first = np.array(
            [
                digest("clip", self.seed, selection.scope.seed, *train) * (max(room, 0) + 1) >> 64
                for *train, room in zip(*(part.tolist() for part in parts), strict=True)
            ],
            np.int64,
        )
        return first + np.minimum(spare, 0) if self.spacing.pad == "start" else first

    def request(self, selection: Selection) -> tuple[Selection, Array]:
        """A request for just the rows in the windows, each once, and every slot's entry in it."""
        return selection.once((self, "request"), self._request)

    def _request(self, selection: Selection) -> tuple[Selection, Array]:
        entry, rows, _ = self.layout(selection)
        there = rows >= 0
        width = int(rows.max(initial=0)) + 1
        wanted, again = np.unique((entry[:, None] * width + rows)[there], return_inverse=True)
        served, row = np.divmod(wanted, width)
        slots = np.full(rows.shape, -1)
        slots[there] = again
        return selection.inner(served, selection.index[served], row), slots

    def cost(self, cost: Array) -> Array:
        length, step = self.spacing.length, self.spacing.step
        if self.sizes is None:
            return cost if self.seed is not None else cost * -(-length // step)
        result: Array = cost // np.maximum(self.sizes, 1) * self.number(self.sizes) * length
        return result


class _Windows(Column):
    def __init__(self, column: Column, cutter: _Cutter, fill: object) -> None:
        own = column.field
        shape = (cutter.spacing.length, *own.shape)
        field = Field(shape, own.dtype, cutter.seed is None, units=own.units, **mask_facts(own))
        if cutter.sizes is None or column.counts is None:
            super().__init__(field, None, [column, *cutter.columns.values()])
        else:
            super().__init__(field, cutter.number(column.counts), [column])
        self.cutter = cutter
        self.fill = fill
        filler((), own.dtype, fill)

    def read(self, selection: Selection) -> Values:
        column = self.inputs[0]
        entry, rows, counts = self.cutter.layout(selection)
        if self.counts is None:
            array, own = selection.get(column)
            places = np.where(rows >= 0, starts(own)[entry, None] + rows, -1)
        else:
            inner, slots = self.cutter.request(selection)
            array, found = inner.get(column)
            places, own = ranks(found > 0)[slots], self.counts[selection.index]
        places = places[own[entry] > 0]
        array = gather(array, places.ravel(), self.fill)
        return Values(array.reshape(len(places), *self.field.shape), counts * (own > 0))

    def narrow(self, region: Region) -> Column:
        column = crop(self.inputs[0], region[1:])
        return crop_lead(_Windows(column, self.cutter, self.fill), region[:1])

    def reads(self) -> dict[object, Array]:
        return {(key, self.cutter): self.cutter.cost(cost) for key, cost in super().reads().items()}

    def advise(self, selection: Selection) -> None:
        if self.counts is not None:
            selection = self.cutter.request(selection)[0]
        super().advise(selection)


class _Valid(Column):
    def __init__(self, cutter: _Cutter) -> None:
        field = Field((cutter.spacing.length,), np.dtype(bool), framed=cutter.seed is None)
        if cutter.sizes is None:
            super().__init__(field, None, cutter.columns.values())
        else:
            super().__init__(field, cutter.number(cutter.sizes))
        self.cutter = cutter

    def read(self, selection: Selection) -> Values:
        layout = self.cutter.layout(selection)
        return Values(layout.rows >= 0, layout.counts)


def row_windows(
    bundle: Bundle,
    spacing: Spacing,
    field: Name | Sequence[Name] | None,
    fill: object,
    valid: str,
    seed: int | None = None,
) -> Bundle:
    names = [name for name in bundle.visible if bundle.columns[name].field.framed]
    if field is not None:
        names = field_names(bundle, field)
    if bundle.fields_unknown:  # A step never gave a value, so it has no rows to cut.
        names = [name for name in names if may_have_frames(bundle.column(name))]
        if not names:
            return bundle
    flat = [name for name in names or bundle.visible if not bundle.columns[name].field.framed]
    if flat or not names:
        raise ValueError(
            f"Field {(flat or ['data'])[0]!r} has one value for each train, and no rows to cut. "
            "Open it with rows_per_train=, or return tm.Rows(array) from apply()."
        )
    for name in tuple(names):  # A mask that is not cut with its frames would no longer fit them.
        mask = mask_beside(bundle, name)
        if mask is not None and mask not in names:
            names.append(mask if mask in bundle.hidden else own_mask_name(name))
            bundle = with_hidden(bundle, {names[-1]: bundle.columns[mask]})
    cutter = _Cutter(bundle, {name: bundle.columns[name] for name in names}, spacing, seed)
    longest = 0 if cutter.sizes is None else int(cutter.sizes.max(initial=0))
    spacing.check_padding(longest, sum(each.field.nbytes for each in cutter.columns.values()))
    cut = {
        name: _Windows(column, cutter, None if name in bundle.hidden else fill)
        for name, column in cutter.columns.items()
    }
    if field is None and cutter.sizes is not None:
        for name in bundle.hidden:  # Such as cell IDs, which must stay in step with their frames.
            column = bundle.columns[name]
            if column.field.framed and np.array_equal(np.asarray(column.counts), cutter.sizes):
                cut[name] = _Windows(column, cutter, None)
    # A window is no frame.
    identities = {name: each for name, each in bundle.identities.items() if name not in cut}
    result = dataclasses.replace(bundle, columns={**bundle.columns, **cut}, identities=identities)
    return add_field(result, valid, _Valid(cutter), VALID_REMEDY) if spacing.pad else result
