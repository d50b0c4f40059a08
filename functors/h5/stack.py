"""HDF5 datasets that lie end to end, as one store of rows."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..columns.column import Fill
from ..columns.stored import Store
from ..errors import DataError
from ..runtime.arrays import Array, starts
from ..runtime.buffers import scratch
from ..runtime.slabs import Box
from .dataset import NamedDataset, native
from .direct import Direct
from .files import open_for_writing
from .filler import LocatedRows, fast_filler
from .layout import DatasetLayout

_MOST_ROWS = 1 << 56  # So that no sum of row numbers overflows.


@dataclasses.dataclass(frozen=True)
class _Expected:
    """The rows that every part must have, and where that was learnt."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    origin: str

    def __call__(self, layout: DatasetLayout) -> None:
        same = layout.shape[1:] == self.shape and native(layout.dtype) == native(self.dtype)
        # Writers give a dataset without rows whatever shape they like.
        if layout.shape[0] and not same:
            raise DataError(
                f"{layout} has rows of shape {layout.shape[1:]} and type {layout.dtype}, but "
                f"{self.origin} rows of shape {self.shape} and type {self.dtype}. "
                "Shapes and types must not differ between files; open them separately."
            )


class Stack(Store):
    """The rows of several datasets, given as ``(file, dataset name)``.

    With `lengths`, `shape` and `dtype`, no file is opened before it is needed, and a file that
    is not as promised fails only the reads of its own rows.

    Attributes
    ----------
    shape, dtype
        Those of one row. A type that is learnt from the files has this machine's byte order.
    lengths, offsets
        For each part, the number of its rows and the place of its first row in the stack.
    """

    casts = True

    def __init__(
        self,
        parts: Sequence[tuple[str, str] | NamedDataset],
        *,
        lengths: ArrayLike | None = None,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.parts = [
            part
            if isinstance(part, NamedDataset)
            else NamedDataset(os.path.abspath(part[0]), part[1])
            for part in parts
        ]
        self._files = dict.fromkeys(part.path for part in self.parts if part.on_disk)
        if lengths is not None and shape is not None and dtype is not None:
            origin = f"the stack that begins with {self.parts[0].path if parts else None} has"
            expected = _Expected(tuple(shape), np.dtype(dtype), origin)
        elif parts and lengths is None and shape is None and dtype is None:
            expected, lengths = self._survey()
        else:
            raise TypeError("Give lengths, shape and dtype together, or else at least one part.")
        self.shape, self.dtype = expected.shape, expected.dtype
        if sum(map(int, np.ravel(np.array(lengths, object)))) > _MOST_ROWS:
            raise DataError(f"{self.parts[0]} claims more than {_MOST_ROWS:,} rows.")
        self.lengths: Array = np.array(lengths, np.int64)
        self.offsets = starts(self.lengths)
        self._ends: list[int] = self.lengths.cumsum().tolist()
        owner = object()
        for part in self.parts:
            part.owner = owner
            part.checks.append(expected)

    def _survey(self) -> tuple[_Expected, list[int]]:
        layouts = []
        for part in self.parts:
            with part.inspect() as (_, layout):
                layouts.append(layout)
            behind = part.sources() if layout.kind == "virtual" else []
            self._files.update((source.path, None) for source in behind if source.on_disk)
            if part.on_disk:
                self._files[layout.path] = None
        filled = [layout for layout in layouts if layout.shape[0]] or layouts[:1]
        expected = _Expected(filled[0].shape[1:], native(filled[0].dtype), f"{filled[0]} has")
        for layout in filled:
            expected(layout)
        if all(layout.kind != "virtual" for layout in filled):
            self.chunk_rows = max(layout.chunk_rows for layout in filled)
        return expected, [layout.shape[0] for layout in layouts]

    @functools.cached_property
    def chunk_rows(self) -> int:  # type: ignore[override]
        """How many rows are compressed together, judged by the first part that can be opened."""
        for part in itertools.compress(self.parts, self.lengths):
            with contextlib.suppress(DataError):
                return part.chunk_rows()
        return 1

    @functools.cached_property
    def chunk_shape(self) -> tuple[int, ...] | None:
        """Judged by the first part that can be opened."""
        if vars(self).get("compressed") is False:  # Whoever made the stack has seen its header.
            return None
        for part in itertools.compress(self.parts, self.lengths):
            with contextlib.suppress(DataError):
                return part.chunk_shape()
        return None

    @functools.cached_property
    def compressed(self) -> bool:  # type: ignore[override]
        for part in itertools.compress(self.parts, self.lengths):
            with contextlib.suppress(DataError), part.inspect() as (_, layout):
                return bool(layout.filters) or layout.kind == "virtual"
        return False

    @property
    def multi_row_chunks(self) -> bool:  # type: ignore[override]
        return self.chunk_rows > 1

    def read(self, rows: Array, box: Box, out: Array) -> None:
        if not out.size:
            return
        for part, places, local, last in self._split(rows):
            if isinstance(places, slice):
                part.read(local, box, out[places], last)
            else:
                scattered = scratch((len(places), *out.shape[1:]), out.dtype)
                part.read(local, box, scattered, last)
                out[places] = scattered

    def filler(self, rows: Array, box: Box) -> Fill:
        return fast_filler(len(rows), list(self.locate(rows, box)), super().filler(rows, box))

    def locate(self, rows: Array, box: Box) -> Iterator[LocatedRows]:
        """Where the rows lie that the hot path can read. It is left to `read` to name faults."""
        if not len(rows) or not all(box):
            return
        with contextlib.suppress(DataError):
            for part, places, local, last in self._split(rows):
                with contextlib.suppress(DataError):
                    reader = part.reader()
                    if not isinstance(reader, Direct) or last >= reader.layout.shape[0]:
                        continue
                    if (located := reader.locate(local, box)) is not None:
                        yield LocatedRows(places, reader, located)

    def advise(self, rows: Array, box: Box) -> None:
        if len(rows) and all(box):
            for part, _, local, last in self._split(rows):
                part.advise(local, box, last)

    def prepare(self, first: Array, counts: Array) -> None:
        first, counts = first[counts > 0], counts[counts > 0]
        order = np.argsort(first, kind="stable")
        first, reach = first[order], np.maximum.accumulate((first + counts)[order])
        lows, highs = reach.searchsorted(self.offsets, "right"), first.searchsorted(self._ends)
        writing = functools.cache(open_for_writing)
        for at in ((lows < highs) & (self.lengths > 0)).nonzero()[0]:
            runs, offset = slice(lows[at], highs[at]), self.offsets[at]
            self.parts[at].prepare(first[runs] - offset, reach[runs] - offset, writing)

    def files(self) -> tuple[str, ...]:
        return tuple(self._files)

    def describe(self) -> list[dict[str, Any]]:
        """How each part is stored and read.

        The keys are ``file``, ``dataset``, ``shape``, ``dtype``, ``layout``, ``chunks``,
        ``filters``, ``direct``, and the ``reason`` why the direct path does not apply.
        """
        return [part.describe() for part in self.parts]

    def _split(self, rows: Array) -> Iterator[tuple[NamedDataset, slice | Array, Array, int]]:
        """For each part: where its rows are among `rows`, their numbers in it, and the highest."""
        rows = rows.astype(np.int64, copy=False)
        low, high = int(rows[rows.argmin()]), int(rows[rows.argmax()])
        if low < 0 or not self._ends or high >= self._ends[-1]:
            raise DataError(
                f"An index points to row {low if low < 0 else high}, outside the "
                f"{self.lengths.sum()} rows of {self.parts[-1] if self.parts else 'no file'}."
            )
        at = bisect.bisect_right(self._ends, low)
        if high < self._ends[at]:
            offset = self._ends[at - 1] if at else 0
            yield self.parts[at], slice(None), rows - offset if offset else rows, high - offset
            return
        which = self.offsets.searchsorted(rows, "right") - 1
        order = np.argsort(which, kind="stable")
        for places in np.split(order, np.diff(which[order]).nonzero()[0] + 1):
            at = which[places[0]]
            local = rows[places] - self.offsets[at]
            run = places[-1] - places[0] + 1 == len(places)
            where = slice(places[0], places[-1] + 1) if run else places
            yield self.parts[at], where, local, int(local.max())
