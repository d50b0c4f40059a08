"""One dataset of a stack: inspected when first touched, and again if its file changes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.buffers import scratch
from ..errors import DataError
from .files import ChangedError, opened
from .layout import Layout, check_unchanged, layout_of
from .library import Box, Reader
from .names import LIBRARY_ERRORS, find_dataset


class Part:
    """A dataset, named by its file. It holds no handle.

    Attributes
    ----------
    owner
        Shared by the parts that are read one after another, which need one cached chunk in all.
    check
        Called with each new layout, to raise `DataError` if that is not what was expected.
    """

    def __init__(
        self,
        path: str,
        name: str,
        owner: object = None,
        check: Callable[[Layout], None] | None = None,
    ) -> None:
        self.path = path
        self.name = name
        self.owner = owner
        self.check = check
        self._reader: Reader | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_reader": None}

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"

    @contextlib.contextmanager
    def inspect(self, keep: bool = False) -> Iterator[tuple[Any, Layout]]:
        """The open dataset and its checked layout."""
        with opened(self.path, keep=keep) as file:
            try:
                dataset = find_dataset(file, self.name)
                layout = layout_of(dataset, self.name)
                if self.check is not None:
                    self.check(layout)
                yield dataset, layout
            except DataError:
                raise
            except LIBRARY_ERRORS as error:
                raise DataError(f"{self} is damaged, or of an unknown type: {error}") from error

    def reader(self) -> Reader:
        """What reads the dataset. Making it lists the chunks."""
        reader = self._reader
        if reader is None:
            with self.inspect(keep=True) as (dataset, layout):
                reader = self._reader = self._make_reader(dataset, layout)
        return reader

    def _make_reader(self, dataset: Any, layout: Layout) -> Reader:
        return Reader(self.path, layout)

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

    def prepare(self, first: Array, stop: Array, writing: set[int]) -> None:
        """List the chunks, unless that is done and still holds. Reading reports any damage."""
        if self._reader is not None:
            layout = self._reader.layout
            try:
                check_unchanged(layout)
            except DataError:
                self._reader = None
            if layout.stamp is None or layout.stamp.inode in writing:
                self._reader = None
        with contextlib.suppress(DataError):
            self.reader().prepare(first, stop)

    def advise(self, rows: Array, box: Box, last: int) -> None:
        with contextlib.suppress(OSError):
            reader = self.reader()
            if last < reader.layout.shape[0]:
                reader.advise(rows, box)

    def coupled(self) -> bool:
        with self.inspect() as (_, layout):
            return layout.coupled

    def files(self) -> list[str]:
        return [self.path]

    def describe(self) -> dict[str, Any]:
        """See `Stack.describe`."""
        found: dict[str, Any] = {"file": self.path, "dataset": self.name}
        try:
            layout = self.reader().layout
        except DataError as error:
            unknown = dict.fromkeys(("shape", "dtype", "layout", "chunks"))
            return found | unknown | {"filters": (), "direct": False, "reason": str(error)}
        return found | {
            "shape": layout.shape,
            "dtype": layout.dtype,
            "layout": layout.kind,
            "chunks": layout.chunks,
            "filters": tuple(entry.name for entry in layout.filters),
            "direct": layout.reason is None,
            "reason": layout.reason,
        }


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in this machine's byte order, which compiled loops need."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")
