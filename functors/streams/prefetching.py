"""Who reads ahead for `Stream.prefetch`.

That takes workers, which lie above the streams. So the package's ``__init__`` fills this in.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from ..columns.source import Items, Source
    from ..runtime.arrays import Array


class Prefetcher(Protocol):
    def __call__(self, source: Source, positions: Array, seed: int, workers: int | None) -> Items:
        """The trains at these positions that have data, in that order."""


prefetch: Prefetcher
