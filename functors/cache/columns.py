"""The columns that read a cache."""

from __future__ import annotations

import copy
import functools

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Gap, Selection, Values
from ..columns.identity import Identity
from ..columns.objects import Loose
from ..columns.traits import Traits
from ..runtime.arrays import Array, concatenate, expand, starts
from ..runtime.buffers import private_copy, scratch
from ..steps.stack import gather
from .blocks import BlockFolder
from .filling import Blocks, CachedTrains
from .manifest import field_of


def bundle_of(blocks: Blocks) -> Bundle:
    """The bundle that a manifest describes, with columns that read these blocks."""
    manifest = blocks.manifest
    columns = [
        (_Objects if about["loose"] else Cached)(blocks, part)
        for part, about in enumerate(manifest["columns"])
    ]
    names = manifest["names"]
    parts: dict[int | None, Column] = dict(enumerate(columns))
    identities = {
        name: Identity(parts.get(own["places"]), parts.get(own["pulse_ids"]), own["labelled_by"])
        for name, own in manifest["identities"].items()
    }
    # The flags of dropped trains come last, and are the only further part without frames.
    drops = len(columns) > len(names) and not columns[-1].field.framed
    return Bundle(
        manifest["ids"],
        dict(zip(names, columns, strict=False)),
        form=manifest["form"],
        hidden=manifest["hidden"],
        aliases=manifest["aliases"],
        dropped=columns[-1] if drops else None,
        lost=manifest["lost"],
        fields_unknown=manifest["vacant"],
        identities=identities,
        unpaired=manifest["unpaired"],
    )


class _WholeBlocks:
    """The trains of a block are computed, stored and loaded together."""

    compressed = True
    multi_row_chunks = True


class Cached(Column):
    """It looks the same whether the cache is empty or full, so both get the same plan."""

    def __init__(self, blocks: Blocks, part: int) -> None:
        about = blocks.manifest["columns"][part]
        field = field_of(about)
        own = Traits()
        if about["rows"] is None:  # Otherwise the manifest holds the rows themselves.
            own = Traits(computes=True, opaque=blocks.manifest["opaque"], stores=(_WholeBlocks(),))
        Column.__init__(self, field, about["counts"], own=own)
        self.blocks = blocks
        self.part = part
        self.ids = blocks.manifest["ids"]
        names = blocks.manifest["names"]
        self.name: object = names[part] if part < len(names) else "dropped"
        if part >= len(names) and field.framed:
            self.name = f"identity {part}"
        self._numbers = about["numbers"]
        self._most: Array | None = about["most"]
        self.source_numbers = about.get("sources")
        self.had_several_frames = about.get("had_several_frames", False)
        self.zero_part = about.get("zero_part", 0.0)
        self.cache_key = blocks.manifest["key"]

    def read(self, selection: Selection) -> Values:
        return self._gather(selection, self.blocks.fetch(selection, self.part))

    def _gather(self, selection: Selection, found: list[CachedTrains]) -> Values:
        """The selected rows from the parts of their blocks, in the order of the selection."""
        counts = np.zeros(len(selection), np.int64)
        arrays, served = [], []
        for entries, places, (held, array, _) in found:
            assert not isinstance(array, list)
            if selection.row is None:
                counts[entries] = held[places]
                entry, row = expand(held[places])
            else:
                wanted = selection.row[entries]
                if not self.field.framed:  # A train's one value serves for each of its frames.
                    wanted = np.zeros_like(wanted)
                counts[entries] = there = wanted < held[places]
                entry, row = there.nonzero()[0], wanted[there]
            if len(entry):
                rows = _take(array, starts(held)[places[entry]] + row)
                if rows.shape[1:] != self.field.shape:
                    rows = np.broadcast_to(rows, (len(rows), *self.field.shape))
                arrays.append(rows)
                served.append(entries[entry])
        if not arrays:
            return Values(np.empty((0, *self.field.shape), self.field.dtype), counts)
        if len(arrays) == 1:
            return Values(arrays[0], counts)
        array, order = concatenate(arrays), np.concatenate(served)
        if (np.diff(order) < 0).any():
            array = gather(array, np.argsort(order, kind="stable"), None)
        return Values(array, counts)

    def numbers(self, index: Array, row: Array) -> Array:
        if self._numbers is None or self._most is None:
            return row
        numbers: Array = self._numbers[starts(self._most)[index] + row]
        return numbers

    def most_rows(self) -> Array | None:
        return self._most

    def reads(self) -> dict[object, Array]:
        if not self.traits.computes and self.counts is not None:
            return {self: self.counts * self.field.nbytes}
        return {self.blocks: self.blocks.manifest["work"]}

    @functools.cached_property
    def rows_in_file(self) -> int:
        """The most rows that are loaded together from the disk, or 0 if none are."""
        if not self.traits.computes or not isinstance(self.blocks.shelf, BlockFolder):
            return 0
        most = np.ones(len(self.ids), np.int64) if self._most is None else self._most
        before = np.append(0, most.cumsum())
        return int(np.diff(before[self.blocks.bounds]).max(initial=0))

    def cuts(self) -> Array | None:
        if not self.traits.computes:
            return None
        cuts = np.zeros(len(self.ids), bool)
        cuts[self.blocks.bounds[:-1]] = True
        return cuts

    def prepare(self) -> None:
        self.blocks.prepare()


def _take(array: Array, rows: Array) -> Array:
    if type(array) is not np.ndarray:
        return array[rows]
    out = scratch((len(rows), *array.shape[1:]), array.dtype)
    return np.take(array, rows, axis=0, out=out, mode="clip")  # "raise" would buffer.


class _Objects(Cached, Loose):
    """What a user's function returned, as it returned it."""

    def read(self, selection: Selection) -> Values:
        found = self.blocks.fetch(selection, self.part)
        if any(isinstance(each.part.rows, list) for each in found):
            return Loose.read(self, selection)
        return self._gather(selection, found)

    def items(self, selection: Selection) -> list[object]:
        items: list[object] = [Gap.MISSING] * len(selection)
        for entries, places, (held, rows, there) in self.blocks.fetch(selection, self.part):
            several = self.field.framed and not isinstance(rows, list)
            entries, places = entries[there[places]], places[there[places]]
            spans = entries.tolist(), starts(held)[places].tolist(), held[places].tolist()
            for entry, at, count in zip(*spans, strict=True):
                items[entry] = _own(rows[at : at + count] if several else rows[at])
        return items


def _own(item: object) -> object:
    """A copy that a kernel may change."""
    if item is np.ma.masked or isinstance(item, np.generic | float | int | str):
        return item
    return private_copy(item) if isinstance(item, np.ndarray) else copy.deepcopy(item)
