"""The tables of `Correct` for one module, a page of cells at a time.

Constants that are read in place are one page. Those of a region whose rows have gaps between them
must be copied, and a copy of all cells could take gigabytes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..pixels import Array
from .gain_loops import CellLookup
from .gain_tables import GainTables, bytes_copied_for_each_cell, gain_tables

_PAGE_BYTES = 4 << 20


class Page(NamedTuple):
    number: int
    cells: CellLookup
    tables: GainTables


class Pages:
    """The `module_views` of constants with these `cells`. It keeps the page that was used last.

    Attributes
    ----------
    single
        What `for_frames` would give for any frames, if one page has all cells. Otherwise empty.
    """

    def __init__(self, views: list[Array], cells: Array | None) -> None:
        self._views = views
        self._cells = np.zeros(0) if cells is None else cells
        self._lookup = _lookup(self._cells)
        self._size = max(len(self._cells), 1)
        if cost := bytes_copied_for_each_cell(views):
            self._size = max(_PAGE_BYTES // cost, 1)
        self._last: Page | None = None
        self.single = [(slice(None), self._page(0))] if self._size >= len(self._cells) else []

    def for_frames(self, cell_ids: Array) -> Iterator[tuple[slice, Page]]:
        """Each run of neighbouring frames whose cells are on one page, and that page."""
        if not len(cell_ids):  # The loops are compiled on no frames.
            yield slice(None), self._page(0)
            return
        ids, places = self._lookup
        # An unknown cell gets some page, where the loops then miss it.
        numbers = places[ids.searchsorted(cell_ids).clip(max=len(ids) - 1)] // self._size
        bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
        for start, stop in itertools.pairwise(bounds):
            yield slice(start, stop), self._page(int(numbers[start]))

    def _page(self, number: int) -> Page:
        page = self._last
        if page is None or page.number != number:
            places = slice(number * self._size, (number + 1) * self._size)
            page = Page(number, _lookup(self._cells[places]), gain_tables(self._views, places))
            self._last = page
        return page


def _lookup(cells: Array) -> CellLookup:
    order = cells.argsort()
    return CellLookup(cells[order].astype(np.float64), order)
