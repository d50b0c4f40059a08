"""Reading a selection piece by piece, with the bookkeeping done once for all its pieces.

Each piece sweeps the CPU's caches, so the Python that runs between two pieces runs slowly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from .arrays import concatenate
from .buffers import scratch
from .column import Column, Selection, Values

_Reader = Callable[["_Piece"], Values]


class _Piece(Selection):
    __slots__ = ("_readers", "_whole", "entries")

    def __init__(self, whole: Selection, entries: slice, readers: dict[Column, _Reader]) -> None:
        row, repeat = (
            None if each is None else each[entries] for each in (whole.row, whole.repeat)
        )
        super().__init__(whole.index[entries], row, whole.scope, whole.origin[entries], repeat)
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
    if column.slight:
        array, counts = whole.get(column)
    elif (fill := column.filler(whole)) is not None:
        array, counts = None, column.locate(whole)[2]
    else:
        return column.read
    ends, field = [0, *counts.cumsum().tolist()], column.field

    def read(piece: _Piece) -> Values:
        rows = slice(ends[piece.entries.start], ends[piece.entries.stop])
        if array is not None:
            return Values(array[rows], counts[piece.entries])
        out = scratch((rows.stop - rows.start, *field.shape), field.dtype)
        if fill is not None and out.size:
            fill(rows, out)
        return Values(out, counts[piece.entries])

    return read


def pieces(whole: Selection, cuts: Sequence[slice], kept: Iterable[Column]) -> Iterator[Selection]:
    """The selections of these runs of entries, which must cover `whole` in order.

    When the last is done, `whole` gives the `kept` columns without reading them again.
    """
    readers: dict[Column, _Reader] = {}
    found: dict[Column, list[Values]] = {column: [] for column in kept if not column.slight}
    for entries in cuts:
        piece = _Piece(whole, entries, readers)
        yield piece
        for column, parts in found.items():
            array, counts = piece.get(column)
            parts.append(Values(array.copy(), counts))  # A view would hold on to a large buffer.
    for column, parts in found.items():
        whole._known[column] = Values(*map(concatenate, zip(*parts, strict=True)))
