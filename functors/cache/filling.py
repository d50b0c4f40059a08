"""Getting the blocks of a cache: from where they are kept, or by computing and keeping them."""

from __future__ import annotations

import contextlib
import threading
from typing import NamedTuple

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Gap, Selection, walk
from ..columns.field import Field
from ..errors import DataError
from ..fingerprint.opened import noting_opens
from ..runtime.arrays import Array, compact_rows, is_broadcast, is_masked, starts
from ..runtime.lru import by_chunk
from .blocks import BlockColumn, Shelf
from .manifest import AboutPart, Manifest, all_columns, blocks_with_rows, empty_blocks


class CachedTrains(NamedTuple):
    """Some `entries` of a selection, and the `places` of their trains in the part of one block."""

    entries: Array
    places: Array
    part: BlockColumn


class _Computed(NamedTuple):
    """Some trains of a block in order, and each of their parts that the manifest lacks."""

    trains: Array
    parts: list[BlockColumn | None]


class _Latest(threading.local):
    """The block that a thread has just computed, which need not be read back."""

    block = -1
    parts: list[BlockColumn | None]

    def __reduce__(self) -> tuple[type[_Latest], tuple[()]]:
        return _Latest, ()


class Blocks:
    """A shelf, and the bundle that fills it, which may be None if the shelf is complete.

    Its steps draw with `seed`, for which the cache is made, in whichever call or epoch they run.
    """

    def __init__(
        self, manifest: Manifest, shelf: Shelf, source: Bundle | None, seed: int = 0
    ) -> None:
        self.seed = seed
        self.manifest = manifest
        self.shelf = shelf
        self.bounds = manifest["bounds"]
        self.columns: list[Column] | None = None
        if source is not None:
            self.columns = all_columns(source, manifest["identities"])
        self._empty = empty_blocks(manifest)
        self._latest = _Latest()
        self._failed: set[int] = set()
        self._prepared = False
        self._gaps_filled: set[tuple[int, int]] = set()
        # These two are by part.
        self._starts: dict[int, Array] = {}
        self._with_rows: dict[int, Array] = {}

    def prepare(self) -> None:
        if self.columns and not self._prepared and not self.shelf.complete():
            self._prepared = True
            for column in walk(self.columns):
                column.prepare()

    def fetch(self, selection: Selection, part: int) -> list[CachedTrains]:
        """One part of each block that the selection touches."""
        # All the fields of one selection share what has been computed for it.
        computed = selection.once((self, "computed"), lambda _: dict[int, _Computed]())
        found = []
        for block, entries in selection.once(self, self._split):
            trains = selection.index[entries]
            places = trains - self.bounds[block]
            kept = self._from_the_manifest(block, part)
            if kept is None and block not in computed:
                used = len(entries) / self._entries_in(block, part, selection)
                kept = self._from_the_shelf(block, part, used)
            if kept is None:
                if block not in computed:
                    computed[block] = self._fill(block, selection, entries)
                places = computed[block].trains.searchsorted(trains)
                kept = computed[block].parts[part]
                assert kept is not None
            found.append(CachedTrains(entries, places, kept))
            if self.columns is not None and (block, part) not in self._gaps_filled:
                self._gaps_filled.add((block, part))
                self._fill_gaps(block, part, selection)
        return found

    def _split(self, selection: Selection) -> list[tuple[int, Array]]:
        return by_chunk(self.bounds, selection.index)

    def _from_the_manifest(self, block: int, part: int) -> BlockColumn | None:
        """A small stored field, or any part of a block whose trains have no data."""
        about = self.manifest["columns"][part]
        if about["rows"] is None and not self._empty[block]:
            return None
        first, stop = self.bounds[block : block + 2]
        every_count = about["counts"]
        counts = np.zeros(stop - first, np.int64)
        if every_count is not None:
            counts = every_count[first:stop]
        if about["rows"] is not None and every_count is not None:
            if part not in self._starts:
                self._starts[part] = starts(every_count)
            return BlockColumn(counts, about["rows"][self._starts[part][first] :], counts > 0)
        # Only the flags of dropped trains can have rows here, and none of them is set.
        field = about["field"]
        rows = np.zeros((counts.sum(), *field["shape"]), field["dtype"].dtype)
        return BlockColumn(counts, rows, counts > 0)

    def _from_the_shelf(self, block: int, part: int, used: float) -> BlockColumn | None:
        if self._latest.block == block:
            return self._latest.parts[part]
        return self.shelf.get(block, part, used)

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

    def _fill(self, block: int, selection: Selection, entries: Array) -> _Computed:
        """Compute and keep a whole block. If that fails, compute only the trains of the entries."""
        trains = np.arange(self.bounds[block], self.bounds[block + 1])
        if self.columns is None:
            train_id = self.manifest["ids"][trains[0]]
            raise DataError(
                f"The cache has lost its chunk of train {train_id}. Run the pass again."
            )
        wanted, first = np.unique(selection.index[entries], return_index=True)
        origins = selection.origin[entries[first]]
        if block not in self._failed:
            origin = trains
            if (selection.origin != selection.index).any():
                # A train that was not asked for is no train of the call. The next one stands in.
                origin = origins[wanted.searchsorted(trains).clip(0, len(wanted) - 1)]
            try:
                parts = self._compute(Selection(trains, None, selection.scope, origin))
            except Exception:
                if len(wanted) == len(trains):
                    raise
                self._failed.add(block)  # The fault may lie in a train that was not asked for.
            else:
                self.shelf.put(block, parts)
                self._latest.block, self._latest.parts = block, parts
                return _Computed(trains, parts)
        return _Computed(wanted, self._compute(Selection(wanted, None, selection.scope, origins)))

    def _compute(self, selection: Selection) -> list[BlockColumn | None]:
        assert self.columns is not None
        scope, seed = selection.scope, selection.scope.seed
        scope.seed = self.seed
        try:
            pairs = zip(self.columns, self.manifest["columns"], strict=True)
            with noting_opens() as opened:
                parts = [
                    _pack(column, selection, about) if about["rows"] is None else None
                    for column, about in pairs
                ]
        finally:
            scope.seed = seed
        self.shelf.note(opened)
        return parts


def _pack(column: Column, selection: Selection, about: AboutPart) -> BlockColumn:
    """One array where that loses nothing, and otherwise the objects as they are."""
    if not about["loose"]:
        array, counts = selection.get(column)
        if "zero_part" in about and is_broadcast(array):
            array = compact_rows(array).copy()
        return BlockColumn(counts, array, counts > 0)
    items = column.items(selection)
    has_value = np.array([item is not Gap.MISSING for item in items], bool)
    objects = [item for item in items if item is not Gap.MISSING]
    if all(_is_row(item, column.field) for item in objects):
        array, counts = selection.get(column)
        return BlockColumn(counts, array, has_value)
    return BlockColumn(has_value.astype(np.int64), objects, has_value)


def _is_row(item: object, field: Field) -> bool:
    """Whether a kernel would get the same object back from an array of the field's rows."""
    if not field.framed and not field.shape:
        return item is np.ma.masked or (isinstance(item, np.generic) and item.dtype == field.dtype)
    if not isinstance(item, np.ndarray) or not (type(item) is np.ndarray or is_masked(item)):
        return False
    if field.framed and item.ndim == 0:
        return False
    row_shape = item.shape[1:] if field.framed else item.shape
    return bool(row_shape == field.shape and item.dtype == field.dtype)
