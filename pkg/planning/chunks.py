"""How the compressed chunks behind some columns constrain the cuts, and what they cost to keep."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from ..functors.cache.columns import Cached
from ..functors.columns.column import Column, walk
from ..functors.columns.field import Field
from ..functors.columns.stored import Stored
from ..functors.columns.traits import SLIGHT_BYTES


@dataclasses.dataclass(frozen=True)
class Chunks:
    """The chunks behind frames of one shape.

    Attributes
    ----------
    grain
        For each axis of a frame, the pixels that are decoded together.
    across
        How many regions a frame can have before two of them decode the same chunk.
    rows
        The rows that are decoded together.
    largest
        The bytes of the largest decoded chunk, or 0 if nothing is compressed.
    layer
        The decoded bytes of all the chunks that one frame shares with others.
    of_cache
        Whether they are the files of a cache, which counts the memory to load them itself.
    """

    grain: tuple[int, ...]
    across: int
    rows: int = 1
    largest: int = 0
    layer: int = 0
    of_cache: bool = False

    @classmethod
    def behind(cls, columns: Sequence[Column], frame: Field) -> Chunks:
        kinds = _kinds(columns)
        caches = [each for each in walk(columns) if isinstance(each, Cached) and each.rows_in_file]
        cache = max(caches, key=lambda each: each.field.nbytes, default=None)
        stored_bytes = max([SLIGHT_BYTES, *(column.field.nbytes for _, column in kinds)])
        if cache is not None and cache.field.nbytes > stored_bytes:
            size, grain = cache.rows_in_file * cache.field.nbytes, frame.shape
            return cls(tuple(max(n, 1) for n in grain), 1, cache.rows_in_file, size, size, True)
        if not kinds:
            return cls((1,) * len(frame.shape), max(frame.size, 1))
        chunk, column = max(kinds, key=lambda kind: kind[1].field.nbytes)
        grain = _grain(chunk, column, frame)
        across = math.prod(math.ceil(n / g) for n, g in zip(frame.shape, grain, strict=True))
        fields = [each.field for each in walk(columns)]
        modules = max(len(field.modules or [0]) for field in fields)
        return cls(
            grain=grain,
            across=max(across, 1) if column.field.nbytes > SLIGHT_BYTES else max(frame.size, 1),
            rows=chunk[0] if column.field.nbytes > SLIGHT_BYTES else 1,
            largest=max(math.prod(chunk) * each.field.dtype.itemsize for chunk, each in kinds),
            layer=modules * sum(_layer_bytes(chunk, each) for chunk, each in kinds if chunk[0] > 1),
        )


def _kinds(columns: Sequence[Column]) -> list[tuple[tuple[int, ...], Stored]]:
    """The chunk shape and a column for each kind of compressed rows. Modules and runs are alike."""
    stored: dict[object, Stored] = {}
    for column in walk(columns):
        if isinstance(column, Stored) and column.counts.any():
            field = column.stored_field
            stored.setdefault((field.shape, field.dtype, column.traits.compressed), column)
    return [
        (column.store.chunk_shape or (column.store.chunk_rows, *column.stored_field.shape), column)
        for column in stored.values()
        if column.traits.compressed
    ]


def _grain(chunk: tuple[int, ...], column: Stored, frame: Field) -> tuple[int, ...]:
    if column.field.nbytes <= SLIGHT_BYTES:  # Compressed labels do not hinder the frames.
        return (1,) * len(frame.shape)
    kept = [
        (len(part), size)
        for part, size in zip(column.region, chunk[1:], strict=True)
        if isinstance(part, range)
    ]
    # Steps keep the last axes of a frame. Any other axis is left whole, but for the modules.
    grain = [max(size, 1) for size in frame.shape]
    for back in range(1, min(len(kept), len(grain)) + 1):
        length, together = kept[-back]
        if length == frame.shape[-back]:
            grain[-back] = together
    if frame.modules is not None:
        grain[0] = 1
    return tuple(grain)


def _layer_bytes(chunk: tuple[int, ...], column: Stored) -> int:
    values = chunk[0]
    for part, size in zip(column.region, chunk[1:], strict=True):
        places = range(part, part + 1) if isinstance(part, int) else part
        touched = places[-1] // size - places[0] // size + 1 if places else 0
        values *= touched * size
    return values * column.field.dtype.itemsize
