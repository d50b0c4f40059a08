"""The limit that storage sets: the bytes that a job reads, read with nothing else to do."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import trainmap as tm

from ..functors.columns.column import Column
from ..functors.h5.runs import in_memory, listener
from .contents import stacks

if TYPE_CHECKING:
    from h5py.h5d import StoreInfo

_REQUEST = 1 << 20
_BATCH = 4 << 20
_PROBES = 16
_COLD_TRIALS = 4


class ByteRange(NamedTuple):
    path: str
    start: int
    stop: int


@contextlib.contextmanager
def traced(found: list[ByteRange]) -> Iterator[None]:
    """Add to `found` what the fast reader reads within the block, here and in forked workers.

    Only the reads can tell exactly: a ROI, a choice of frames and the user's steps all decide it.
    """
    with tempfile.TemporaryFile("a+b", buffering=0) as notes:

        def note(file: int, start: int, length: int) -> None:
            path = os.readlink(b"/proc/self/fd/%d" % file)
            notes.write(b"%d %d %s\0" % (start, start + length, path))

        earlier = listener.set(note)
        try:
            yield
        finally:
            listener.reset(earlier)
        notes.seek(0)
        for line in notes.read().split(b"\0")[:-1]:
            start, stop, path = line.split(b" ", 2)
            if os.path.isfile(path):
                found.append(ByteRange(os.fsdecode(path), int(start), int(stop)))


def library_extents(column: Column) -> list[ByteRange] | None:
    """The chunks of a column that go through h5py, which no trace sees. None if it cannot tell."""
    found: list[ByteRange] = []
    behind = list(stacks(column))
    for stored, stack in behind:
        cells = getattr(stored.store, "cells", 1)
        first, counts = (
            index[stored.counts > 0] // cells for index in (stored.first, stored.counts)
        )
        for part, offset, length in zip(stack.parts, stack.offsets, stack.lengths, strict=True):
            inside = (first < offset + length) & (first + counts > offset)
            if not inside.any() or part.describe()["direct"]:
                continue
            with part.inspect() as (dataset, layout):
                if layout.chunks is None or not hasattr(dataset.id, "chunk_iter"):
                    return None
                chunks: list[StoreInfo] = []
                dataset.id.chunk_iter(chunks.append)
            low, high = first[inside].min() - offset, (first + counts)[inside].max() - offset
            found += [
                ByteRange(layout.path, chunk.byte_offset, chunk.byte_offset + chunk.size)
                for chunk in chunks
                if low - layout.chunks[0] < chunk.chunk_offset[0] < high
            ]
    return found if behind else None


@dataclasses.dataclass
class Bare:
    """Some bytes of some files, in the order in which they are stored, each once."""

    extents: list[ByteRange]

    @classmethod
    def of(cls, extents: Iterable[ByteRange]) -> Bare:
        merged: list[ByteRange] = []
        for extent in sorted(extents):
            if merged and merged[-1].path == extent.path and extent.start <= merged[-1].stop:
                merged[-1] = merged[-1]._replace(stop=max(extent.stop, merged[-1].stop))
            elif extent.stop > extent.start:
                merged.append(extent)
        return cls(merged)

    @property
    def nbytes(self) -> int:
        return sum(extent.stop - extent.start for extent in self.extents)

    @functools.cached_property
    def _batches(self) -> list[dict[str, list[tuple[int, int]]]]:
        batches: list[dict[str, list[tuple[int, int]]]] = []
        room = 0
        for path, start, stop in self.extents:
            for at in range(start, stop, _REQUEST):
                if room <= 0:
                    batches.append(collections.defaultdict(list))
                    room = _BATCH
                batches[-1][path].append((at, min(_REQUEST, stop - at)))
                room -= batches[-1][path][-1][1]
        return batches

    def read(self, workers: int) -> float:
        """The seconds that these workers need, with their start as in any job."""
        batches = self._batches
        buffer = functools.cache(lambda: memoryview(bytearray(_REQUEST)))

        def read(index: int, train_id: int, data: object) -> None:
            for path, requests in batches[index].items():
                with open(path, "rb", buffering=0) as file:
                    for start, length in requests:
                        os.preadv(file.fileno(), [buffer()[:length]], start)

        return tm.map(read, range(len(batches)), workers=workers, progress=False).seconds

    def cached(self) -> float:
        """The share of some sample bytes that the system is known to have in memory."""
        last = len(self.extents) - 1
        # Asking for a byte starts the system reading on from it, so they are asked backwards.
        sample = [self.extents[last * n // _PROBES] for n in range(_PROBES, -1, -1)]
        found = []
        for path, start, stop in dict.fromkeys(sample):
            with open(path, "rb", buffering=0) as file:
                found.append(in_memory(file.fileno(), (start + stop) // 2))
        return sum(found) / len(found)

    def forget(self) -> None:
        """Ask the system to drop these files from its cache."""
        for path in {extent.path for extent in self.extents}:
            with open(path, "rb", buffering=0) as file, contextlib.suppress(OSError):
                with contextlib.suppress(OSError):
                    os.fdatasync(file.fileno())  # Pages that are not yet written would stay.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def can_forget(self) -> bool:
        """Whether `forget` works here. Where the system does not tell, the clock must."""
        warm = min(self.read(1) for _ in range(2))
        if self.cached() > 0.9:
            self.forget()
            return self.cached() < 0.5
        # A busy machine can stall one read, so every trial must be slow.
        slow = max(1.5 * warm, warm + 0.05)
        for _ in range(_COLD_TRIALS):
            self.forget()
            if self.read(1) <= slow:
                return False
        return True
