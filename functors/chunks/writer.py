"""Appending records to a chain of chunks."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from ..files.commit import PathLike, check_writable
from ..runtime.public import suggests_options
from .chunk import NO_SUCCESSOR, Chunk


@suggests_options()
class ChunkWriter:
    """Appends records to a chain of its own in a folder, which other writers may share.

    A chunk is committed as soon as it holds `capacity` records, and an unfinished one by `flush`
    and `close`. If `append` raises, the record was not added, and the call can be repeated.
    A writer belongs to the process that made it, and to one thread at a time.

    Examples
    --------
    >>> with tm.ChunkWriter("stream", capacity=2) as writer:
    ...     for step in range(5):
    ...         writer.append({"step": step})
    >>> [int(data["step"]) for index, train_id, data in tm.chunks("stream")[1:4]]
    [1, 2, 3]
    """

    def __init__(self, folder: PathLike, capacity: int = 1024) -> None:
        self.folder = Path(folder).absolute()
        self._chunk = Chunk(capacity)
        self._saved = 0
        self._before = 0
        self._pid = os.getpid()
        self._closed = False
        check_writable(self.folder / "*.npz")

    def __len__(self) -> int:
        return self._before + len(self._chunk)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def append(self, record: Mapping[str, ArrayLike]) -> None:
        """Add a record: a dict of arrays with the keys, shapes and types of the first."""
        self._check_process()
        if self._closed:
            raise ValueError("The ChunkWriter is closed.")
        chunk = self._chunk
        chunk.append(record)
        if len(chunk) == chunk.capacity:
            try:
                following = chunk._next()
                chunk.successor = following.id
                chunk.save(self.folder)
            except BaseException:
                chunk.successor = NO_SUCCESSOR
                chunk._length -= 1
                raise
            self._chunk, self._saved, self._before = following, 0, len(self)

    def flush(self) -> None:
        """Commit the records that are not on disk yet."""
        self._check_process()
        if len(self._chunk) > self._saved:
            self._chunk.save(self.folder)
            self._saved = len(self._chunk)

    def close(self) -> None:
        """Flush, and take no more records."""
        self.flush()
        self._closed = True

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "This ChunkWriter was made in another process, so records given to it here would "
                "be lost. Make one in each process, or use tm.Write or .cache() in a parallel pass."
            )
