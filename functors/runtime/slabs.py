"""Reading a few rows at a time from chunks that each hold many rows.

A *slab* is what neighbouring chunks hold of the same rows, decoded and laid out as plain rows. It
is kept in the cache, so a read costs one copy, however many chunks a row is spread over. If the
chunks' rows do not all fit, a slab has fewer, and each chunk is decoded once for each slab.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from . import lru
from .arrays import Array

Box = tuple[range, ...]
"""The wanted positions along each axis of a row."""

Read = Callable[[Array, Box, Array], None]
"""Fills an array with a box of some rows, as `Store.read` does."""

# Slabs shrink when several stores compete for the cache, down to 1/64 of it.
_MOST_HALVINGS = 6
_STRIP_BYTES = 8 << 20
_WORTH_KEEPING = 64 << 10


@dataclasses.dataclass(frozen=True)
class Chunking:
    """The shape of an array and of its chunks, both with the rows first."""

    shape: tuple[int, ...]
    chunk: tuple[int, ...]


def read_by_slabs(
    owner: Hashable,
    chunking: Chunking,
    decode: Read,
    rows: Array,
    box: Box,
    out: Array,
    name: Hashable = None,
) -> None:
    """Fill `out` as `decode` would, but keep the chunks that these rows use only in part.

    An `owner` of several arrays tells them apart by `name`.
    """
    depth = chunking.chunk[0]
    if depth == 1:
        decode(rows, box, out)
        return
    allowed = lru.limit() >> min(lru.reloads(owner), _MOST_HALVINGS)
    height, kept, within = _slab_shape(chunking, box, out.itemsize, allowed)
    firsts = rows - rows % depth % height
    row_fraction = math.prod(map(len, box)) / math.prod(map(len, kept))

    # Rows whose chunks are of no use later are decoded straight into place, many chunks at a time.
    straight: list[slice] = []
    for places in _groups(firsts):
        own = rows[places]
        first = int(firsts[places][0])
        stop = min(first + height, first - first % depth + depth, chunking.shape[0])
        shape = (stop - first, *map(len, kept))
        nbytes = math.prod(shape) * out.itemsize
        in_order = bool((own[1:] - own[:-1] == 1).all())
        all_rows = in_order and len(own) == stop - first
        if all_rows and isinstance(places, slice) and (kept == box or nbytes < _WORTH_KEEPING):
            joins = straight and straight[-1].stop == places.start
            straight.append(slice(straight.pop().start, places.stop) if joins else places)
            continue
        slab = lru.fetch(
            (owner, (name, first, stop, kept)),
            functools.partial(_load, decode, first, kept, shape, out.dtype),
            nbytes=nbytes,
            used=row_fraction * len(own) / (stop - first),
        )
        picked = slice(own[0] - first, own[-1] + 1 - first) if in_order else own - first
        out[places] = slab[(picked, *within)]
        del slab  # So that its memory is free before the next is decoded.
    for places in straight:
        decode(rows[places], box, out[places])


def _load(
    decode: Read, first: int, box: Box, shape: tuple[int, ...], dtype: np.dtype[np.generic]
) -> tuple[Array, int]:
    slab = np.empty(shape, dtype)
    decode(np.arange(first, first + len(slab)), box, slab)
    return slab, slab.nbytes


def _groups(labels: Array) -> list[slice] | list[Array]:
    """The places of each label. They are slices if the labels are in order."""
    if (labels[1:] >= labels[:-1]).all():
        changes = (labels[1:] != labels[:-1]).nonzero()[0] + 1
        return [slice(*pair) for pair in itertools.pairwise([0, *changes.tolist(), len(labels)])]
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.diff(labels[order]).nonzero()[0] + 1)


@functools.lru_cache(maxsize=256)
def _slab_shape(
    chunking: Chunking, box: Box, itemsize: int, allowed: int
) -> tuple[int, Box, tuple[slice, ...]]:
    """A slab's number of rows, its box, and the index of the wanted box in it."""
    depth = min(chunking.chunk[0], chunking.shape[0])
    allowed = max(allowed, math.prod(chunking.chunk) * itemsize)
    hull = tuple(map(_whole_chunks, box, chunking.chunk[1:], chunking.shape[1:]))
    if depth * math.prod(map(len, hull)) * itemsize <= allowed:
        within = tuple(
            slice(None) if part is whole else _moved(part, -whole.start)
            for part, whole in zip(box, hull, strict=True)
        )
        return chunking.chunk[0], hull, within
    most_rows = max(allowed // (math.prod(map(len, box)) * itemsize), 1)
    slabs = math.ceil(depth / most_rows)
    return math.ceil(depth / slabs), box, (slice(None),) * len(box)


def _whole_chunks(part: range, chunk: int, size: int) -> range:
    """The positions in the chunks that `part` touches, or `part` itself if it skips chunks."""
    if part.step > chunk:
        return part
    return range(part[0] - part[0] % chunk, min(part[-1] - part[-1] % chunk + chunk, size))


def _moved(part: range, by: int) -> slice:
    return slice(part.start + by, part.stop + by, part.step)


def overlap(wanted: range, low: int, high: int) -> slice:
    """The positions in `wanted` of its values from `low` up to `high`."""
    start, stop = (max(0, -((wanted.start - bound) // wanted.step)) for bound in (low, high))
    return slice(min(start, len(wanted)), min(stop, len(wanted)))


def strips(
    box: Box, chunk: tuple[int, ...], pixel_bytes: int
) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Cut a large box between chunks, for a library that reads into memory of its own.

    `chunk` is the shape of a chunk's row, and `pixel_bytes` the size of one position in all the
    wanted rows. Each strip comes as its index in a row of the array, and in a row of the box.
    """
    if not box or math.prod(map(len, box)) * pixel_bytes <= _STRIP_BYTES:
        yield tuple(_moved(part, 0) for part in box), (slice(None),) * len(box)
        return
    outer, inner = box[0], box[1:]
    layer_bytes = math.prod(map(len, inner)) * pixel_bytes
    width = chunk[0] * max(_STRIP_BYTES // (chunk[0] * layer_bytes), 1)
    for low in range(outer[0] - outer[0] % chunk[0], outer[-1] + 1, width):
        target = overlap(outer, low, low + width)
        if part := outer[target]:
            for source, place in strips(inner, chunk[1:], len(part) * pixel_bytes):
                yield (_moved(part, 0), *source), (target, *place)
