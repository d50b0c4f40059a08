"""Which steps run again on the same pixels, so that their tallies count each pixel once.

A step that needs the whole frame runs once for each region of its output, and in each pass.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from ..functors.columns.column import Column, walk
from ..functors.columns.field import Region
from ..functors.steps.frame_call import FrameCall, Output


def repeated(own: Sequence[Column], before: Sequence[Column]) -> set[Column]:
    """The columns behind those of a region whose pixels are counted elsewhere.

    `before` has the columns of the previous region. Regions with the same input are neighbours.
    """
    behind = {column for column in walk(own) if column.traits.computes}
    again = behind.intersection(walk(before))
    # A step may run on the region, and also on the whole frame, as for a computed where=.
    calls = [column for column in behind if isinstance(column, FrameCall)]
    parts = {call for call in calls if any(_is_part_of(call, other) for other in calls)}
    outputs = {column for column in behind if isinstance(column, Output) and column.call in parts}
    return again | parts | outputs


def _is_part_of(call: FrameCall, other: FrameCall) -> bool:
    if call.cutting is not other.cutting or call.region == other.region:
        return False
    return all(
        own.start >= outer.start and own.stop <= outer.stop
        for own, outer in zip(_ranges(call.region), _ranges(other.region), strict=True)
    )


def _ranges(region: Region) -> list[range]:
    return [range(axis, axis + 1) if isinstance(axis, int) else axis for axis in region]


def over_passes(
    tallies: Sequence[collections.Counter[str]], columns: Sequence[Collection[Column]]
) -> dict[str, int]:
    """Passes that share a step see the same pixels, so their highest count stands. Others add."""
    groups: list[tuple[set[Column], collections.Counter[str]]] = []
    for counted, own in zip(tallies, columns, strict=True):
        steps = {column for column in walk(own) if column.traits.computes}
        for group in [group for group in groups if group[0] & steps]:
            groups.remove(group)
            steps, counted = steps | group[0], counted | group[1]
        groups.append((steps, counted))
    return dict(sum((counted for _, counted in groups), collections.Counter[str]()))
