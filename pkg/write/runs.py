"""Labels of events, which are the same for all those of a frame."""

from __future__ import annotations

import dataclasses

import numpy as np

from ..functors.runtime.arrays import Array


@dataclasses.dataclass(frozen=True)
class Runs:
    """The rows ``values.repeat(lengths)``, which are never made all at once."""

    values: Array
    lengths: Array

    def __len__(self) -> int:
        return int(self.lengths.sum())

    def __getitem__(self, rows: slice) -> Runs:
        start, stop, _ = rows.indices(len(self))
        ends = self.lengths.cumsum()
        lengths = np.minimum(ends, stop) - np.maximum(ends - self.lengths, start)
        return Runs(self.values[lengths > 0], lengths[lengths > 0])

    @property
    def nbytes(self) -> int:
        return len(self) * self.values.itemsize

    def copy(self) -> Array:
        """The rows as an array."""
        return self.values.repeat(self.lengths)


def as_array(rows: Array | Runs) -> Array:
    return rows.copy() if isinstance(rows, Runs) else rows


def runs_of(rows: Array) -> Runs:
    first = np.append(0, np.flatnonzero(rows[1:] != rows[:-1]) + 1)
    return Runs(rows[first], np.diff(first, append=len(rows)))
