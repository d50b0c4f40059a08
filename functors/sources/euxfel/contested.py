"""Trains whose ID a suspect train claims as well."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...errors import DataError
from ...h5.filler import LocatedRows
from ...h5.stack import Stack
from ...runtime.arrays import Array
from .file_index import KeyHeader


class ContestedStack(Stack):
    """A stack whose contested rows raise when they are read, so that they follow ``on_error``.

    `reasons` has the message for each such range of rows.
    """

    def __init__(
        self,
        parts: Sequence[tuple[str, str]],
        lengths: Array,
        header: KeyHeader,
        reasons: Mapping[range, str],
    ) -> None:
        super().__init__(parts, lengths=lengths, shape=header.shape[1:], dtype=header.dtype)
        self.reasons = dict(reasons)

    def read(self, rows: Array, box: tuple[range, ...], out: Array) -> None:
        if (reason := self._reason(rows)) is not None:
            raise DataError(reason)
        super().read(rows, box, out)

    def locate(self, rows: Array, box: tuple[range, ...]) -> Iterator[LocatedRows]:
        """Every quick way of reading asks this first, and leaves what is not found to `read`."""
        if self._reason(rows) is None:
            yield from super().locate(rows, box)

    def _reason(self, rows: Array) -> str | None:
        for contested, reason in self.reasons.items():
            if np.any((rows >= contested.start) & (rows < contested.stop)):
                return reason
        return None
