"""Reading a selection piece by piece, with the bookkeeping done once for all its pieces.

Each piece sweeps the CPU's caches, so the Python that runs between two pieces runs slowly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from ..runtime.arrays import Array, concatenate
from ..runtime.buffers import scratch
from .column import Column, Selection, Values

_Reader = Callable[["_Piece"], Values]


class _Piece(Selection):
    __slots__ = ("_readers", "_whole", "entries")

    def __init__(self, whole: Selection, entries: slice, readers: dict[Column, _Reader]) -> None:
        part = whole.subset(entries)
        super().__init__(part.index, part.row, part.scope, part.origin, part.repeat)
        self.entries = entries
        self._whole = whole
        self._readers = readers

    def get(self, column: Column) -> Values:
        values: Values | None = self._known.get(column)
        if values is None:
            if column not in self._readers:
                self._readers[column] = _reader(column, self._whole)
            values = self._known[column] = self._readers[column](self)
        return values


def _reader(column: Column, whole: Selection) -> _Reader:
    if column.traits.slight:
        array, counts = whole.get(column)
        return _by_rows(counts, array.__getitem__)
    fill, field = column.filler(whole), column.field
    if fill is None:
        return column.read

    def read(rows: slice) -> Array:
        out = scratch((rows.stop - rows.start, *field.shape), field.dtype)
        if out.size:
            fill(rows, out)
        return out

    return _by_rows(column.locate(whole)[2], read)


def _by_rows(counts: Array, read: Callable[[slice], Array]) -> _Reader:
    """The reader of pieces, given the rows of each entry and what reads a run of all rows."""
    ends = [0, *counts.cumsum().tolist()]

    def values(piece: _Piece) -> Values:
        entries = piece.entries
        return Values(read(slice(ends[entries.start], ends[entries.stop])), counts[entries])

    return values


def pieces(whole: Selection, cuts: Sequence[slice], kept: Iterable[Column]) -> Iterator[Selection]:
    """The selections of these runs of entries, which must cover `whole` in order.

    When the last is done, `whole` gives the `kept` columns without reading them again.
    """
    readers: dict[Column, _Reader] = {}
    found: dict[Column, list[Values]] = {column: [] for column in kept if not column.traits.slight}
    for entries in cuts:
        piece = _Piece(whole, entries, readers)
        yield piece
        for column, parts in found.items():
            array, counts = piece.get(column)
            parts.append(Values(array.copy(), counts))  # A view would hold on to a large buffer.
    for column, parts in found.items():
        whole._known[column] = Values(*map(concatenate, zip(*parts, strict=True)))
