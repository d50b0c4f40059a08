"""A worker's side of `Write`: the rows of one share, as an HDF5 file for the caller to copy."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from ..functors.columns.field import Field, Name
from ..functors.runtime.arrays import Array, is_masked
from ..functors.sources.written import MASKS, PLACES_ASIDE
from ..reducers.base import Arrays, Batch
from ..reducers.collect import pulse_ids
from .table import GrowingDatasets, Storage, joined, new_file, storable

ROWS = "rows/"  # In a receipt, the rows of a share that is too small for a part.
FRAME_LIST = "frames"  # In a receipt, the train, place and pulse ID of each frame behind events.


@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """How one call writes its parts. It travels to the workers, wherever they are.

    Attributes
    ----------
    fields
        Each dataset's field, and its name in `Batch.beside`. The first is `Batch.values`.
    ids
        The source's train IDs.
    labels
        The datasets for each row's train, and for a frame's place and pulse ID.
    small
        A share with no more bytes than this hands back its rows, and writes no part.
    resumable
        Whether a later call may need the parts, which must then survive a power cut.
    events
        If the rows are events, what the file says of their frames.
    """

    folder: Path
    fields: Mapping[str, tuple[Name, Field]]
    ids: Array
    labels: tuple[str, ...]
    storage: Storage
    small: int
    resumable: bool
    events: Mapping[str, object] | None = None

    @contextlib.contextmanager
    def __call__(self, share: int) -> Iterator[_Attempt]:
        with contextlib.suppress(Discarded), contextlib.ExitStack() as stack:
            yield _Attempt(self, share, stack)
            raise Discarded  # A part that is still open has no receipt.

    def files(self) -> tuple[str, ...]:
        """What a worker on another node must be able to see."""
        return (str(self.folder),)

    def path_of(self, receipt: Arrays) -> Path:
        """Where a share's part is, which may be in the folder of an earlier call."""
        return self.folder.parent / str(receipt["name"])

    def columns(self, batch: Batch) -> Arrays:
        """A batch's rows for each dataset. Masks are there only where something is masked."""
        columns = {}
        for number, (name, (source, _)) in enumerate(self.fields.items()):
            values = batch.beside[source] if number else batch.masked()
            if is_masked(values) and (mask := np.ma.getmaskarray(values)).any():
                floats = values.dtype.kind in "fc"
                values = np.where(mask, np.array(np.nan if floats else 0, values.dtype), values)
                if not floats:
                    columns[MASKS + name] = mask
            columns[name] = storable(np.asarray(values))
        if "trainId" in self.labels:
            columns["trainId"] = storable(self.ids[batch.index])
        for name in {"frame", PLACES_ASIDE}.intersection(self.labels):
            columns[name] = batch.frame.astype(np.int64)
        if "pulseId" in self.labels:
            columns["pulseId"] = pulse_ids(batch)
        return columns


class Discarded(Exception):
    """Ends the block of a new file so that the file does not get its name."""


class _Attempt:
    """Each attempt at a share has a name of its own, so none can replace another's part."""

    def __init__(self, parts: Parts, share: int, stack: contextlib.ExitStack) -> None:
        self._parts = parts
        self._stack = stack
        self._path = parts.folder / f"{share:06}-{os.urandom(8).hex()}.h5"
        self._batches: list[Batch] = []
        self._held: list[Arrays] = []
        self._bytes = 0
        self._trains: list[tuple[Array, Array]] = []
        self._frames: list[Array] = []
        self._table: GrowingDatasets | None = None

    def update(self, batch: Batch) -> None:
        self._batches.append(batch)

    def add_frames(self, index: Array, places: Array, pulse_ids: Array) -> None:
        self._frames.append(np.stack([index, places, pulse_ids]))

    def flush(self) -> None:
        batches, self._batches = self._batches, []
        for batch in batches:
            self._trains.append(np.unique(batch.index, return_counts=True))
            columns = self._parts.columns(batch)
            self._bytes += sum(array.nbytes for array in columns.values())
            if self._bytes <= self._parts.small:  # A view might keep a large block alive.
                columns = {name: array.copy() for name, array in columns.items()}
            self._held.append(columns)
        if self._bytes > self._parts.small:
            if self._table is None:
                part = new_file(self._path, durable=self._parts.resumable)
                self._table = GrowingDatasets(self._stack.enter_context(part), self._parts.storage)
            while self._held:
                self._table.append(self._held.pop(0))

    def receipt(self) -> Arrays:
        """The part's name and size, the rows of each train, and the names of its datasets."""
        if self._table is not None:
            self._table.finish()
        self._stack.close()
        none = np.empty(0, np.int64)
        index, counts = map(np.concatenate, zip((none, none), *self._trains, strict=True))
        index, first = np.unique(index, return_index=True)  # A train may span several batches.
        rows = joined(self._held)
        return {
            "name": np.array(f"{self._path.parent.name}/{self._path.name}"),
            "size": np.array(0 if self._table is None else self._path.stat().st_size),
            "index": index,
            "count": np.add.reduceat(counts, first),
            "datasets": np.array(list(rows if self._table is None else self._table.names), str),
            **({FRAME_LIST: np.concatenate(self._frames, axis=1)} if self._frames else {}),
            **{ROWS + name: array for name, array in rows.items()},
        }
