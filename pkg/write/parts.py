"""A worker's side of `Write`: the rows of one share, as an HDF5 file for the caller to copy."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from ..functors.columns.field import Field, Name
from ..functors.events.bad_pixels import NO_CHANGES
from ..functors.events.frame_list import FrameList
from ..functors.events.stored import BAD_PIXELS_DATASET
from ..functors.runtime.arrays import Array, is_masked
from ..functors.sources.written import MASKS
from ..reducers.base import Arrays, Batch
from ..reducers.collect import pulse_ids
from .runs import Runs, runs_of
from .table import Columns, GrowingDatasets, Storage, joined, new_file, storable

ROWS = "rows/"  # In a receipt, the rows of a share that is too small for a part.
FRAME_LIST = "frames"  # In a receipt, the train, place and pulse ID of each frame behind events.
# In a receipt, each train with bad pixels, its first row of them in the share, and their number.
BAD_PIXEL_RANGES = "bad pixel ranges"
BAD_PIXEL_ROWS = "bad pixels"  # In a receipt, those rows, if the share is too small for a part.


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

    @property
    def has_bad_pixels(self) -> bool:
        """Whether the rows are events that record the bad pixels of their frames."""
        return self.events is not None and self.events["bad_pixels"] is True

    def files(self) -> tuple[str, ...]:
        """What a worker on another node must be able to see."""
        return (str(self.folder),)

    def path_of(self, receipt: Arrays) -> Path:
        """Where a share's part is, which may be in the folder of an earlier call."""
        return self.folder.parent / str(receipt["name"])

    def columns(self, batch: Batch, frames: FrameList | None) -> Columns:
        """A batch's rows for each dataset. Masks are there only where something is masked.

        Events get their labels from their `frames`.
        """
        columns: dict[str, Array | Runs] = {}
        for number, (name, (source, _)) in enumerate(self.fields.items()):
            values = batch.beside[source] if number else batch.masked()
            if is_masked(values) and (mask := np.ma.getmaskarray(values)).any():
                floats = values.dtype.kind in "fc"
                values = np.where(mask, np.array(np.nan if floats else 0, values.dtype), values)
                if not floats:
                    columns[MASKS + name] = mask
            columns[name] = storable(np.asarray(values))
        for name in self.labels:
            if frames is None:
                columns[name] = self._label(name, batch)
                continue
            index, places, pulse_ids = frames.runs
            values = {"trainId": storable(self.ids[index]), "pulseId": pulse_ids}.get(name, places)
            columns[name] = Runs(values, frames.lengths)
        return columns

    def _label(self, name: str, batch: Batch) -> Array:
        if name == "trainId":
            return storable(self.ids[batch.index])
        return np.asarray(pulse_ids(batch) if name == "pulseId" else batch.frame, np.int64)


class Discarded(Exception):
    """Ends the block of a new file so that the file does not get its name."""


class _BadPixels:
    """The changes of the masks in a share. A train with those of the one before adds no rows."""

    def __init__(self) -> None:
        self.held: list[Array] = []
        self._last = NO_CHANGES
        self._rows = 0
        self._ranges: list[tuple[int, int, int]] = []

    def add(self, train: int, changes: Array) -> int:
        """Take a train's rows, and give the bytes that they add."""
        if not len(changes):
            return 0
        is_new = not np.array_equal(changes, self._last)
        if is_new:
            self._last = np.array(changes)
            self.held.append(self._last)
            self._rows += len(changes)
        self._ranges.append((train, self._rows - len(changes), len(changes)))
        return changes.nbytes if is_new else 0

    def receipt(self) -> Arrays:
        if not self._ranges:
            return {}
        rows = np.concatenate([NO_CHANGES, *self.held])
        return {BAD_PIXEL_RANGES: np.array(self._ranges, np.int64), BAD_PIXEL_ROWS: rows}


class _Attempt:
    """Each attempt at a share has a name of its own, so none can replace another's part."""

    def __init__(self, parts: Parts, share: int, stack: contextlib.ExitStack) -> None:
        self._parts = parts
        self._stack = stack
        self._path = parts.folder / f"{share:06}-{os.urandom(8).hex()}.h5"
        self._batches: list[tuple[Batch, FrameList | None]] = []
        self._last_frames: FrameList | None = None
        self._held: list[Columns] = []
        self._bytes = 0
        self._trains: list[tuple[Array, Array]] = []
        self._frames: list[Array] = []
        self._bad_pixels = _BadPixels()
        self._table: GrowingDatasets | None = None

    def update(self, batch: Batch) -> None:
        self._batches.append((batch, self._last_frames))

    def add_frames(self, frames: FrameList) -> None:
        self._last_frames = frames
        self._frames.append(frames.labels)
        for train, changes in frames.bad_pixels.items():
            self._bytes += self._bad_pixels.add(train, changes)

    def flush(self) -> None:
        batches, self._batches = self._batches, []
        for batch, frames in batches:
            trains = (
                runs_of(batch.index) if frames is None else Runs(frames.runs[0], frames.lengths)
            )
            self._trains.append((trains.values, trains.lengths))
            columns = self._parts.columns(batch, frames)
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
            while self._bad_pixels.held:
                self._table.append_apart(BAD_PIXELS_DATASET, self._bad_pixels.held.pop(0))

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
            **self._bad_pixels.receipt(),
            **{ROWS + name: array for name, array in rows.items()},
        }
