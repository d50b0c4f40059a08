"""Columns that read a cache, and compute and keep each block that it lacks."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Gap, Selection, Values, walk
from ..columns.field import Field
from ..columns.identity import Identity
from ..columns.objects import Loose
from ..columns.traits import Traits
from ..errors import DataError
from ..runtime.arrays import Array, concatenate, expand, is_masked, starts
from ..runtime.buffers import private_copy, scratch
from ..runtime.declared import fingerprinted
from ..runtime.lru import by_chunk
from .blocks import Shelf
from .manifest import all_columns, blocks_with_rows, empty_blocks

# One field of a block: how many entries of `rows` each train has, the rows as one array or as a
# list with an object a train, and which trains have a value, though it may be of no rows.
Part = tuple[Array, Any, Array]


class _Fresh(threading.local):
    """The block that a thread has just computed, which need not be read back."""

    block = -1
    parts: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Fresh, ()


class Blocks:
    """A shelf, and the bundle that fills it, which may be None if the shelf is complete."""

    def __init__(self, manifest: Mapping[str, Any], shelf: Shelf, source: Bundle | None) -> None:
        self.manifest = manifest
        self.shelf = shelf
        self.columns = source and all_columns(source, manifest.get("identities", {}))
        self.bounds: Array = manifest["bounds"]
        self._fresh = _Fresh()
        self._failed: set[int] = set()
        self._starts: dict[int, Array] = {}
        self._prepared = False
        self._empty = empty_blocks(manifest)
        self._with_rows: dict[int, Array] = {}
        self._gaps_filled: set[tuple[int, int]] = set()

    def bundle(self) -> Bundle:
        about = self.manifest
        columns = [
            (_Objects if each["loose"] else Cached)(self, part)
            for part, each in enumerate(about["columns"])
        ]
        names = about["names"]
        parts: dict[int | None, Column] = dict(enumerate(columns))
        identities = {
            name: Identity(
                parts.get(own["places"]), parts.get(own["pulse_ids"]), own["labelled_by"]
            )
            for name, own in about.get("identities", {}).items()
        }
        # The flags of dropped trains come last, and are the only further part without frames.
        drops = len(columns) > len(names) and not columns[-1].field.framed
        return Bundle(
            about["ids"],
            dict(zip(names, columns, strict=False)),
            dropped=columns[-1] if drops else None,
            **{key: about[key] for key in ("form", "hidden", "aliases", "lost")},
            fields_unknown=about["vacant"],
            identities=identities,
            unpaired=about.get("unpaired", {}),
        )

    def prepare(self) -> None:
        if self.columns and not self._prepared and not self.shelf.complete():
            self._prepared = True
            for column in walk(self.columns):
                column.prepare()

    def fetch(self, selection: Selection, part: int) -> list[tuple[Array, Array, Part]]:
        """For each block that is meant: its entries, their places in it, and its part."""
        found = []
        for block, entries in selection.once(self, self._split):
            places = selection.index[entries] - self.bounds[block]
            fresh = selection.once((self, "fresh"), lambda _: dict[int, Any]())
            used = len(entries) / self._entries_in(block, part, selection)
            kept = self._kept(block, part, used, look=block not in fresh)
            if kept is None:
                if block not in fresh:
                    fresh[block] = self._fill(block, selection, entries)
                trains, parts = fresh[block]
                places, kept = trains.searchsorted(selection.index[entries]), parts[part]
            found.append((entries, places, kept))
            if self.columns is not None and (block, part) not in self._gaps_filled:
                self._gaps_filled.add((block, part))
                self._fill_gaps(block, part, selection)
        return found

    def _entries_in(self, block: int, part: int, selection: Selection) -> int:
        """How many trains a block has to give, or rows if the selection is of single rows."""
        first, stop = self.bounds[block : block + 2]
        counts = self.manifest["columns"][part]["counts"]
        if selection.row is None or counts is None:
            return int(stop - first)
        return max(int(counts[first:stop].sum()), 1)

    def _fill_gaps(self, block: int, part: int, selection: Selection) -> None:
        """Keep the blocks next to this one in which this field has no rows, but others have.

        A pass over the field never asks for them, and would leave the cache incomplete. Each gap
        is filled with the block before it, and one at the start with the block after it.
        """
        if self.manifest["columns"][part]["rows"] is not None:
            return
        if part not in self._with_rows:
            self._with_rows[part] = blocks_with_rows(self.manifest, part).nonzero()[0]
        with_rows = self._with_rows[part]
        place = int(with_rows.searchsorted(block))
        if place == len(with_rows) or with_rows[place] != block:
            return
        stop = with_rows[place + 1] if place + 1 < len(with_rows) else len(self._empty)
        for other in range(block + 1 if place else 0, stop):
            if other == block or self._empty[other] or self.shelf.has(other):
                continue
            trains = np.arange(self.bounds[other], self.bounds[other + 1])
            # Nobody has asked for these trains. Whoever does will get their errors.
            with contextlib.suppress(Exception):
                self.shelf.put(other, self._compute(Selection(trains, None, selection.scope)))

    def _split(self, selection: Selection) -> list[tuple[int, Array]]:
        return by_chunk(self.bounds, selection.index)

    def _kept(self, block: int, part: int, used: float, look: bool) -> Any:
        about = self.manifest["columns"][part]
        if about["rows"] is not None:
            first, stop = self.bounds[block : block + 2]
            if part not in self._starts:
                self._starts[part] = starts(about["counts"])
            counts = about["counts"][first:stop]
            return counts, about["rows"][self._starts[part][first] :], counts > 0
        if self._empty[block]:
            return self._nothing(block, part)
        if not look:
            return None
        if self._fresh.block == block:
            return self._fresh.parts[part]
        return self.shelf.get(block, part, used)

    def _nothing(self, block: int, part: int) -> Part:
        """A part of a block whose trains have no data."""
        first, stop = self.bounds[block : block + 2]
        about = self.manifest["columns"][part]
        # Only the flags of dropped trains can have rows here, and none of them is set.
        counts = np.zeros(stop - first, np.int64)
        if about["counts"] is not None:
            counts = about["counts"][first:stop]
        field = about["field"]
        return counts, np.zeros((counts.sum(), *field["shape"]), field["dtype"].dtype), counts > 0

    def _fill(self, block: int, selection: Selection, entries: Array) -> tuple[Array, list[Any]]:
        """Some trains in order, among them those of the entries, and their parts."""
        trains = np.arange(self.bounds[block], self.bounds[block + 1])
        if self.columns is None:
            train_id = self.manifest["ids"][trains[0]]
            raise DataError(
                f"The cache has lost its chunk of train {train_id}. Run the pass again."
            )
        wanted, first = np.unique(selection.index[entries], return_index=True)
        origins = selection.origin[entries[first]]
        if block not in self._failed:
            same = (selection.origin == selection.index).all()
            origin = (
                trains if same else origins[wanted.searchsorted(trains).clip(0, len(wanted) - 1)]
            )
            try:
                parts = self._compute(Selection(trains, None, selection.scope, origin))
            except Exception:
                if len(wanted) == len(trains):
                    raise
                self._failed.add(block)  # The fault may lie in a train that was not asked for.
            else:
                self.shelf.put(block, parts)
                self._fresh.block, self._fresh.parts = block, parts
                return trains, parts
        return wanted, self._compute(Selection(wanted, None, selection.scope, origins))

    def _compute(self, selection: Selection) -> list[Any]:
        assert self.columns is not None
        scope, seed = selection.scope, selection.scope.seed
        scope.seed = 0  # What is kept must not depend on which call happened to come first.
        try:
            pairs = zip(self.columns, self.manifest["columns"], strict=True)
            return [
                _pack(column, selection, about["loose"]) if about["rows"] is None else None
                for column, about in pairs
            ]
        finally:
            scope.seed = seed


def _pack(column: Column, selection: Selection, loose: bool) -> Part:
    """One array where that loses nothing, and otherwise the objects as they are."""
    if not loose:
        array, counts = selection.get(column)
        return counts, array, counts > 0
    items = column.items(selection)
    there = np.array([item is not Gap.MISSING for item in items], bool)
    objects = [item for item in items if item is not Gap.MISSING]
    if all(_is_row(item, column.field) for item in objects):
        array, counts = selection.get(column)
        return counts, array, there
    return there.astype(np.int64), objects, there


def _is_row(item: Any, field: Field) -> bool:
    if not field.framed and not field.shape:
        return item is np.ma.masked or (isinstance(item, np.generic) and item.dtype == field.dtype)
    if type(item) is not np.ndarray and not is_masked(item):
        return False
    shaped = item.ndim == field.framed + len(field.shape)
    return bool(shaped and item.shape[field.framed :] == field.shape and item.dtype == field.dtype)


class _WholeBlocks:
    """The trains of a block are computed, stored and loaded together."""

    compressed = True
    multi_row_chunks = True


@fingerprinted("Cached", derived="part ids _most _numbers")
class Cached(Column):
    """It looks the same whether the cache is empty or full, so both get the same plan."""

    def __init__(self, blocks: Blocks, part: int) -> None:
        about = blocks.manifest["columns"][part]
        field = Field(**about["field"] | {"dtype": about["field"]["dtype"].dtype})
        own = Traits()
        if about["rows"] is None:  # Otherwise the manifest holds the rows themselves.
            own = Traits(computes=True, opaque=blocks.manifest["opaque"], stores=(_WholeBlocks(),))
        Column.__init__(self, field, about["counts"], own=own)
        self.blocks = blocks
        self.part = part
        self.ids = blocks.manifest["ids"]
        names = blocks.manifest["names"]
        self.name = names[part] if part < len(names) else "dropped"
        if part >= len(names) and field.framed:
            self.name = f"identity {part}"
        self._numbers = about["numbers"]
        self._most: Array | None = about.get("most", self.counts)

    def __fingerprint__(self) -> dict[str, Any]:
        return {"source": self.blocks.manifest["key"], "field": self.name}

    def read(self, selection: Selection) -> Values:
        return self._gather(selection, self.blocks.fetch(selection, self.part))

    def _gather(self, selection: Selection, found: list[tuple[Array, Array, Part]]) -> Values:
        counts = np.zeros(len(selection), np.int64)
        arrays, served = [], []
        for entries, places, (held, array, _) in found:
            if selection.row is None:
                counts[entries] = held[places]
                entry, row = expand(held[places])
            else:
                wanted = selection.row[entries] * self.field.framed
                counts[entries] = there = wanted < held[places]
                entry, row = there.nonzero()[0], wanted[there]
            if len(entry):
                arrays.append(_take(array, starts(held)[places[entry]] + row))
                served.append(entries[entry])
        if not arrays:
            return Values(np.empty((0, *self.field.shape), self.field.dtype), counts)
        if len(arrays) == 1:
            return Values(arrays[0], counts)
        array, order = concatenate(arrays), np.concatenate(served)
        if (np.diff(order) < 0).any():
            array = array[np.argsort(order, kind="stable")]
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


@fingerprinted("Objects")
class _Objects(Cached, Loose):
    """What a user's function returned, as it returned it."""

    def read(self, selection: Selection) -> Values:
        found = self.blocks.fetch(selection, self.part)
        if any(isinstance(rows, list) for _, _, (_, rows, _) in found):
            return Loose.read(self, selection)
        return self._gather(selection, found)

    def items(self, selection: Selection) -> list[Any]:
        items: list[Any] = [Gap.MISSING] * len(selection)
        for entries, places, (held, rows, there) in self.blocks.fetch(selection, self.part):
            several = self.field.framed and not isinstance(rows, list)
            entries, places = entries[there[places]], places[there[places]]
            spans = entries.tolist(), starts(held)[places].tolist(), held[places].tolist()
            for entry, at, count in zip(*spans, strict=True):
                items[entry] = _own(rows[at : at + count] if several else rows[at])
        return items


def _own(item: Any) -> Any:
    """A copy that a kernel may change."""
    if item is np.ma.masked or isinstance(item, np.generic | float | int | str):
        return item
    return private_copy(item) if isinstance(item, np.ndarray) else copy.deepcopy(item)
