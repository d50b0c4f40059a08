"""Merging the states of updates whose plans cut the frame into different regions.

States cannot be joined across regions, since a slot such as a count of rows belongs to a whole
region. But they can be cut, so the total is kept in pieces that lie within the regions of all.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from types import EllipsisType

from ..functors.columns.field import Region, whole
from ..planning.inputs import Feed
from ..reducers.base import Arrays

Regions = Sequence[Region | None]


def can_be_cut(feed: Feed) -> bool:
    """Whether each slot either ends in the field's axes, or is the same for any region."""
    return _slots_over_pixels(feed) is not None


def _slots_over_pixels(feed: Feed) -> set[str] | None:
    shape = feed.values.field.shape
    one_pixel = tuple(min(size, 1) for size in shape)
    narrow = feed.narrow(whole(one_pixel)).slots
    names = set()
    for name, slot in feed.slots.items():
        if name not in narrow:
            return None
        if narrow[name].shape != slot.shape:
            leading = slot.shape[: len(slot.shape) - len(shape)]
            if slot.shape != leading + shape or narrow[name].shape != leading + one_pixel:
                return None
            names.add(name)
    return names


def common_pieces(first: Regions, second: Regions, shape: tuple[int, ...]) -> Regions:
    """The regions in which those of two layouts overlap."""
    if list(first) == list(second):
        return first
    pairs = itertools.product(first, second)
    overlaps = (_overlap(_box(one, shape), _box(other, shape)) for one, other in pairs)
    return [box for box in overlaps if all(box)]


def cut(
    feed: Feed, arrays: Arrays, region: Region | None, pieces: Regions
) -> Iterator[tuple[int, Arrays]]:
    """The state of a region as that of each piece within it, with the piece's number."""
    if region in pieces:
        yield list(pieces).index(region), arrays
        return
    shape = feed.values.field.shape
    outer = _box(region, shape)
    over_pixels = (_slots_over_pixels(feed) or set()) & arrays.keys()
    for number, piece in enumerate(pieces):
        box = _box(piece, shape)
        if _overlap(box, outer) == box:
            within: tuple[EllipsisType | slice, ...] = (...,)
            for inner, around in zip(box, outer, strict=True):
                within += (slice(inner.start - around.start, inner.stop - around.start),)
            yield number, arrays | {name: arrays[name][within] for name in over_pixels}


def _box(region: Region | None, shape: tuple[int, ...]) -> tuple[range, ...]:
    """A plan's regions drop no axis, so all their entries are ranges."""
    return tuple(axis for axis in region or whole(shape) if isinstance(axis, range))


def _overlap(one: tuple[range, ...], other: tuple[range, ...]) -> tuple[range, ...]:
    pairs = zip(one, other, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
