"""One dataset of a stack: inspected when first touched, and again if its file changes.

A change between two calls is followed. One during a call is an error.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.buffers import scratch
from ..runtime.slabs import Box
from ..runtime.versions import ABSENT, Learnt, stamp_of_file
from ..runtime.workspace import current, workspace
from .chunks import ChunkTable, list_chunks
from .direct import Direct, Filtered
from .files import ChangedError, open_for_writing, opened, stamp_of
from .layout import DatasetLayout, check_unchanged, layout_of
from .library import Reader
from .names import LIBRARY_ERRORS, find_dataset
from .remembered import Key, Remembered, key_of
from .virtual import Virtual

if TYPE_CHECKING:
    import h5py

_MOST_NESTED = 8
_LAYOUT_BYTES = 2048

_listings: Remembered[tuple[DatasetLayout, ChunkTable]] = Remembered(
    most=16 << 20, size=lambda listing: _LAYOUT_BYTES + listing[1].nbytes
)


class NamedDataset:
    """A dataset, named by its file. It holds no handle.

    Attributes
    ----------
    owner
        Shared by the parts that are read one after another, which need one cached chunk in all.
    checks
        Called with the layout at each inspection, to refuse what is unexpected.
    learnt
        What the source knows of the files, which is checked at each inspection too.
    depth
        How many virtual datasets lead to this one.
    """

    on_disk = True

    def __init__(self, path: str, name: str) -> None:
        self.path = path
        self.name = name
        self.owner: object = None
        self.checks: list[Callable[[DatasetLayout], None]] = []
        self.learnt: list[Learnt] = []
        self.depth = 0
        self._link_stamp = ABSENT  # That of the file at `path`, if it links to another.
        self._reader: Reader | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_reader": None}

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[h5py.File, h5py.Dataset]]:
        """The file at `path`, and the dataset."""
        with opened(self.path) as file:
            yield file, find_dataset(file, self.name)

    @contextlib.contextmanager
    def inspect(self) -> Iterator[tuple[h5py.Dataset, DatasetLayout]]:
        """The open dataset and its checked layout."""
        try:
            with self.open() as (_, dataset):
                layout = layout_of(dataset, self.name)
                self._check(layout)
                yield dataset, layout
        except DataError:
            raise
        except LIBRARY_ERRORS as error:
            raise DataError(f"{self} is damaged, or of an unknown type: {error}") from error

    def _check(self, layout: DatasetLayout) -> None:
        for check in self.checks:
            check(layout)
        for learnt in self.learnt:
            learnt.check()

    def reader(self) -> Reader:
        """What reads the dataset. Making it lists the chunks."""
        reader = self._reader
        if reader is None:
            key = self._key(open_for_writing)
            reader = self._reader = self._recalled(key) or self._listed(key)
        return reader

    def _key(self, writing: Callable[[], set[int]]) -> Key | None:
        """The key of its listing. A dataset that the user has open is always asked itself."""
        return key_of(self.path, self.name, writing) if type(self) is NamedDataset else None

    def _recalled(self, key: Key | None) -> Reader | None:
        if (listing := _listings.get(key)) is None:
            return None
        layout, table = listing
        self._check(layout)
        self._see(layout)
        return self._direct(layout, table)

    def _listed(self, key: Key | None) -> Reader:
        self._link_stamp = stamp_of_file(self.path)
        with self.inspect() as (dataset, layout):
            self._see(layout)
            reader = self._make_reader(dataset, layout)
        # Behind an external link lies another file, whose changes the key would not show.
        if isinstance(reader, Direct) and key == (layout.path, layout.stamp, self.name):
            _listings.put(key, (layout, reader.table))
        return reader

    def _see(self, layout: DatasetLayout, rows: Array | None = None) -> None:
        """Raise if the running call has seen another version of the dataset's files."""
        versions = (current.workspace or workspace()).versions
        if layout.stamp is not None:
            versions.see(layout.path, layout.stamp, rows is not None)
        if (external := layout.external) is None:
            return
        paths = [one.path for one in external.segments] if rows is None else external.needed(rows)
        for path in paths:
            if os.path.isfile(path):  # An absent one fails only the reads of its own rows.
                versions.see(path, stamp_of(path), rows is not None)

    def current(self) -> Reader:
        """The reader, made anew if the file has changed."""
        if (reader := self._reader) is not None:
            try:
                check_unchanged(reader.layout)
            except DataError:
                self._reader = None
            else:
                self._see(reader.layout)
        return self.reader()

    def _make_reader(self, dataset: h5py.Dataset, layout: DatasetLayout) -> Reader:
        if layout.stamp is None and dataset.file.mode != "r":
            dataset.file.flush()  # Otherwise each forked worker would write what is pending.
        if layout.kind == "virtual":
            if self.depth >= _MOST_NESTED:
                raise DataError(
                    f"{self} is nested in more than {_MOST_NESTED} virtual datasets, or in itself."
                )
            return Virtual(self.path, layout, self.owner, dataset, self._source)
        if layout.reason is not None:
            return Reader(self.path, layout, self.owner)
        return self._direct(layout, list_chunks(dataset, layout))

    def _direct(self, layout: DatasetLayout, table: ChunkTable) -> Direct:
        return (Filtered if layout.filters else Direct)(self.path, layout, self.owner, table)

    def _source(self, path: str, name: str, lane: object) -> NamedDataset:
        """A source of this virtual dataset. Those in one `lane` fill the same part of a row."""
        part = self._neighbour(path, name)
        part.owner, part.depth = (self.owner, lane), self.depth + 1
        return part

    def anew(self) -> NamedDataset:
        """The same dataset, of which nothing is known or expected yet."""
        return self._neighbour(self.path, self.name)

    def _neighbour(self, path: str, name: str) -> NamedDataset:
        return NamedDataset(path, name)

    def read(self, rows: Array, box: Box, out: Array, last: int) -> None:
        """As `Store.read`. `last` is the highest of the rows."""
        try:
            self._read(rows, box, out, last)
        except ChangedError:
            self._reader = None
            self._read(rows, box, out, last)

    def _read(self, rows: Array, box: Box, out: Array, last: int) -> None:
        reader = self.reader()
        layout = reader.layout
        if last >= layout.shape[0]:
            check_unchanged(layout)
            raise DataError(
                f"{self} has {layout.shape[0]} rows, but its index points past them, to row "
                f'{last}. The file is incomplete: copy it again, or pass on_error="skip".'
            )
        if out.dtype == layout.dtype and out[:1].flags.c_contiguous and out.strides[0] > 0:
            reader.read(rows, box, out)
        else:
            stored = scratch(out.shape, layout.dtype)
            reader.read(rows, box, stored)
            out[...] = stored
        self._see(layout, rows)

    def prepare(self, first: Array, stop: Array, writing: Callable[[], set[int]]) -> None:
        """List the chunks, unless that is done and still holds. Reading reports any damage."""
        if (reader := self._reader) is not None:
            stamp = reader.layout.stamp
            if stamp is None or stamp.inode in writing() or self._others_changed(reader.layout):
                self._reader = None
        with contextlib.suppress(DataError), contextlib.ExitStack() as held:
            self._reader = self._reader or self._recalled(self._key(writing))
            if self.on_disk and self._reader is None:  # Other keys are in the same file.
                held.enter_context(opened(self.path, keep=True))
            self.current().prepare(first, stop)

    def _others_changed(self, layout: DatasetLayout) -> bool:
        """Whether a file has changed that holds no rows, but a link to them, or their IDs."""
        stamps = {learnt.path: learnt.stamp for learnt in self.learnt}
        stamps[self.path] = self._link_stamp
        stamps.pop(layout.path, None)
        return any(stamp_of_file(path) != stamp for path, stamp in stamps.items())

    def advise(self, rows: Array, box: Box, last: int) -> None:
        with contextlib.suppress(OSError):
            reader = self.reader()
            if last < reader.layout.shape[0]:
                reader.advise(rows, box)

    def chunk_rows(self) -> int:
        """How many rows are compressed together, here or in the first source."""
        self._reader = self._reader or self._recalled(self._key(open_for_writing))
        if isinstance(self._reader, Direct):
            return self._reader.layout.chunk_rows
        with self.inspect() as (_, layout):
            if layout.kind != "virtual":
                return layout.chunk_rows
        return next((source.chunk_rows() for source in self.sources()), 1)

    def chunk_shape(self) -> tuple[int, ...] | None:
        """As `Store.chunk_shape`. A virtual dataset goes by its first source."""
        if self._reader is None:
            with self.inspect() as (_, layout):
                if layout.kind != "virtual":
                    return layout.chunk_shape
        reader = self.reader()
        return reader.chunk_shape() if isinstance(reader, Virtual) else reader.layout.chunk_shape

    def sources(self) -> list[NamedDataset]:
        """The parts that a virtual dataset is made of."""
        reader = self.reader()
        return reader.sources() if isinstance(reader, Virtual) else []

    def describe(self) -> dict[str, Any]:
        """See `Stack.describe`."""
        found: dict[str, Any] = {"file": self.path, "dataset": self.name}
        try:
            reader = self.current()
            layout, reason = reader.layout, reader.reason()
        except DataError as error:
            unknown = dict.fromkeys(("shape", "dtype", "layout", "chunks"))
            return found | unknown | {"filters": (), "direct": False, "reason": str(error)}
        return found | {
            "shape": layout.shape,
            "dtype": layout.dtype,
            "layout": layout.kind,
            "chunks": layout.chunks,
            "filters": tuple(entry.name for entry in layout.filters),
            "direct": reason is None,
            "reason": reason,
        }


def native(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """The type in this machine's byte order, which compiled loops need."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")
