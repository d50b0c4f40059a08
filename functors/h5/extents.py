"""Which bytes of which chunks a box needs. This is worked out once, and serves every row."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from ..runtime.arrays import Array
from ..runtime.slabs import Box, overlap
from .layout import grid_of
from .runs import REQUEST_BYTES


class Extent(NamedTuple):
    """The part of a box that lies in one chunk.

    Attributes
    ----------
    cell
        The chunk's number among those that hold the same rows.
    source, target
        Its index in a row of the chunk, and in a row of the box.
    place
        Its first byte in a row of the box, or None if it is not contiguous there.
    complete
        Whether it is the chunk's whole row.
    starts, length
        The runs of bytes to read from a row of the chunk. End to end they have the shape `hull`.
    crop
        Its index in the hull, or None if it is the whole hull.
    """

    cell: int
    source: tuple[slice, ...]
    target: tuple[slice, ...]
    place: int | None
    complete: bool
    starts: Array
    length: int
    hull: tuple[int, ...]
    crop: tuple[slice, ...] | None


@functools.lru_cache(maxsize=1024)
def extents(
    shape: tuple[int, ...], chunk: tuple[int, ...], itemsize: int, box: Box
) -> list[Extent]:
    """The extents of a box in rows of this `shape`, whose chunks have rows of the shape `chunk`."""
    sizes = tuple(map(len, box))
    cell_steps, box_steps = _steps(grid_of(shape, chunk), 1), _steps(sizes, itemsize)
    result = []
    for pieces in itertools.product(*map(_pieces, box, chunk)):
        inside = tuple(piece[1] for piece in pieces)
        target = tuple(piece[2] for piece in pieces)
        counts = tuple(map(len, inside))
        wide = next((axis for axis, count in enumerate(counts) if count > 1), len(counts))
        place = sum(part.start * step for part, step in zip(target, box_steps, strict=True))
        result.append(
            Extent(
                sum(piece[0] * step for piece, step in zip(pieces, cell_steps, strict=True)),
                tuple(slice(part.start, part.stop, part.step) for part in inside),
                target,
                place if counts[wide + 1 :] == sizes[wide + 1 :] else None,
                counts == chunk,
                *_runs(inside, chunk, itemsize),
            )
        )
    return result


def _pieces(wanted: range, size: int) -> list[tuple[int, range, slice]]:
    """Along one axis: each chunk that is touched, what of it, and where that goes."""
    pieces = []
    for cell in range(wanted[0] // size, wanted[-1] // size + 1):
        target = overlap(wanted, cell * size, (cell + 1) * size)
        if part := wanted[target]:
            inside = range(part[0] - cell * size, part[-1] + 1 - cell * size, part.step)
            pieces.append((cell, inside, target))
    return pieces


def _steps(shape: tuple[int, ...], itemsize: int) -> list[int]:
    return [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _runs(
    inside: Box, chunk: tuple[int, ...], itemsize: int
) -> tuple[Array, int, tuple[int, ...], tuple[slice, ...] | None]:
    """Trade requests against surplus bytes: outer axes are picked, and inner ones read whole."""
    counts = tuple(map(len, inside))
    steps = _steps(chunk, itemsize)
    if not inside:
        return np.zeros(1, np.int64), itemsize, (), None

    def hull_at(axis: int) -> tuple[int, ...]:
        return (*counts[:axis], inside[axis].stop - inside[axis].start, *chunk[axis + 1 :])

    def cost(axis: int) -> int:
        copies = 1 if hull_at(axis) == counts else 2
        size = math.prod(hull_at(axis)) * itemsize
        return math.prod(counts[:axis]) * REQUEST_BYTES + copies * size

    axis = min(range(len(inside)), key=cost)
    hull = hull_at(axis)
    starts = np.array([inside[axis].start * steps[axis]], np.int64)
    for part, step in zip(inside[:axis], steps, strict=False):
        starts = np.add.outer(starts, np.arange(part.start, part.stop, part.step) * step).ravel()
    crop = (
        *[slice(None)] * axis,
        slice(None, None, inside[axis].step),
        *(slice(part.start, part.stop, part.step) for part in inside[axis + 1 :]),
    )
    return starts, hull[axis] * steps[axis], hull, None if hull == counts else crop
