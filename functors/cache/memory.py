"""The memory that caches take, for a plan to count towards ``memory=``."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..columns.column import Column, walk
from .blocks import Memory
from .columns import Cached
from .filling import Blocks
from .manifest import kept_bytes

# While a block is computed and stored, a worker holds its inputs and outputs, a copy to write,
# and the block before it.
_COPIES_OF_A_BLOCK = 4


class CacheMemory(NamedTuple):
    """Bytes for all the processes together, and for each worker on top of its own buffers."""

    shared: int
    each_worker: int


def cache_memory(columns: Iterable[Column]) -> CacheMemory:
    """What the caches behind these columns take once they are filled.

    A cache in memory counts whole. Where only a step can tell how many rows a train has, this
    assumes as many bytes as the step reads.
    """
    shared = each_worker = 0
    for cache in _caches(columns):
        kept = kept_bytes(cache.manifest)
        if not kept.any():
            continue
        if isinstance(cache.shelf, Memory):
            shared += int(kept.sum())
        before = np.concatenate([[0], np.maximum(kept, cache.manifest["work"]).cumsum()])
        each_worker += _COPIES_OF_A_BLOCK * int(np.diff(before[cache.bounds]).max())
    return CacheMemory(shared, each_worker)


def _caches(columns: Iterable[Column]) -> set[Blocks]:
    """The caches that these columns read, and those that filling them reads."""
    found: set[Blocks] = set()
    todo = [list(columns)]
    while todo:
        for column in walk(todo.pop()):
            if isinstance(column, Cached) and column.blocks not in found:
                found.add(column.blocks)
                todo.append(column.blocks.columns or [])
    return found
