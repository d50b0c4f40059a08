"""Running a function that turns blocks of frames into events."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..columns.align import beside
from ..columns.bundle import BLOCK_BYTES, BLOCK_ROWS, train_bytes
from ..columns.column import Column, Selection, Values, sharing_regions
from ..columns.events import EventRows, Passing
from ..columns.field import Field, Name, Region, compose, whole
from ..columns.frames import NUMBERS
from ..columns.objects import as_array, conform
from ..columns.program import Buffer, Program, blocks_of
from ..errors import DataError
from ..runtime.arrays import Array, concatenate, is_masked, starts
from ..runtime.workspace import current
from ..steps.frame_call import FrameCall
from ..steps.mixed_rows import RowTrials, Trials
from ..steps.regions import Function, is_built_in

Fields = dict[Name, Array]


class Found(NamedTuple):
    """The events of some frames, in the order of the frames, and how many each frame has."""

    fields: Fields
    per_frame: Array


def checked_events(value: object, frames: int) -> Found:
    """What a function returned for a block of so many frames."""
    if not isinstance(value, Mapping) or "frame" not in value:
        what = f"the keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__
        raise DataError(
            f"The function of events() returned {what}. It must return a dict of arrays of one "
            "length, in which 'frame' is each event's position in the block."
        )
    fields = {name: as_array(array) for name, array in value.items()}
    frame = fields.pop("frame")
    is_absent, frame = is_masked(frame) and np.ma.is_masked(frame), np.asarray(frame)
    if frame.ndim != 1 or is_absent or (len(frame) and frame.dtype.kind not in "iu"):
        raise DataError(
            "'frame' must hold one integer for each event, its position in the block, and not "
            f"{frame.dtype} of shape {frame.shape}."
        )
    for name, array in fields.items():
        if array.shape[:1] != frame.shape:
            raise DataError(
                f"The function of events() returned {len(frame)} events in 'frame', but shape "
                f"{array.shape} for {name!r}. All arrays must have the same length."
            )
    if (frame[1:] < frame[:-1]).any():
        order = np.argsort(frame, kind="stable")
        frame, fields = frame[order], {name: array[order] for name, array in fields.items()}
    if len(frame) and not 0 <= frame[0] <= frame[-1] < frames:
        raise DataError(
            f"An event has the 'frame' {frame[0] if frame[0] < 0 else frame[-1]}, which is outside "
            f"the block of {frames} frames that the function got. Count frames from 0 in the block."
        )
    ends = frame.searchsorted(np.arange(frames, dtype=np.int32), "right")
    per_frame = ends.copy()
    per_frame[1:] -= ends[:-1]
    return Found(fields, per_frame)


class EventCall(FrameCall):
    """The call of a function that returns events, on whole frames or on one module."""

    def _try_for_mixing(self, function: Function, arrays: Mapping[Name, Array]) -> None:
        """The trials for mixed rows compare each frame's number of events."""

        def on_pair(pair: Mapping[Name, Array]) -> dict[Name | None, Array]:
            return {"count": checked_events(self._call(function, pair, True), 2).per_frame}

        trials = current.memos[Trials].setdefault(self.cutting, RowTrials())
        trials.see(arrays, on_pair, self.cutting.function)


class Events(Column):
    """Finds the events of a selection once, for all their fields.

    As a column, it is their `FrameLink`. Asked for single rows, it gives those frames' events.

    Attributes
    ----------
    fields
        What the function returns besides ``"frame"``, once that is known.
    """

    def __init__(self, call: EventCall, fields: Mapping[Name, Field] | None = None) -> None:
        super().__init__(NUMBERS, None, [call])
        self.call = call
        self.fields = fields

    def read(self, selection: Selection) -> Values:
        found, counts = self.found(selection)
        return Values(np.arange(len(found.per_frame)).repeat(found.per_frame), counts)

    def found(self, selection: Selection) -> tuple[Found, Array]:
        """The events, and how many of them each entry of the selection has."""
        return selection.once((self, "found"), self._find)

    def reads(self) -> dict[object, Array]:
        if self.call.counts is None:
            return super().reads()
        row_bytes = self.call.traits.largest_row
        return {Passing(key, row_bytes): cost for key, cost in super().reads().items()}

    def _find(self, selection: Selection) -> tuple[Found, Array]:
        call = self.call
        if call.counts is None:
            modules, frames = self._in_whole_trains(selection)
        else:
            entry, row, frames = call.locate(selection)
            modules = self._in_rows(selection.inner(entry, selection.index[entry], row))
        found = _by_frame(modules, self.fields or {}, int(frames.sum()))
        before = np.append(0, found.per_frame.cumsum())
        return found, np.diff(before[frames.cumsum()], prepend=0)

    @functools.cached_property
    def _regions(self) -> list[Region]:
        """What the function gets at once: each module, or the whole frame."""
        call, frame = self.call, whole(self.call.field.shape)
        return [frame] if call.cutting.acts_on == "frame" else call.cutting.modules(frame)

    def _in_rows(self, rows: Selection) -> list[list[Found]]:
        """For each module, the events of each block. Only a block of frames is ever held."""
        if not len(rows):
            return []
        with sharing_regions():
            calls = [self.call.within(region) for region in self._regions]
            if not self._reads_modules_alone:  # They take their parts of one buffer.
                return self._run(calls, rows)
            return [blocks for call in calls for blocks in self._run([call], rows)]

    def _in_whole_trains(self, trains: Selection) -> tuple[list[list[Found]], Array]:
        """After a step that drops trains or makes rows, the frames come only as whole trains."""
        call = self.call
        frames = trains.get(call.named[call.main]).counts
        arrays = {
            name: beside(trains, frames, column, call.ids, (call.main, name))
            for name, column in call.named.items()
        }
        modules = []
        for module, region in enumerate(self._regions if frames.any() else []):
            own = arrays if len(self._regions) == 1 else call._one_module(arrays, module)
            function, blocks = call.function_for(compose(call.region, region)), []
            for block in blocks_of(int(frames.sum()), _block_rows(own[call.main][0].nbytes)):
                value = call.call(function, {name: rows[block] for name, rows in own.items()})
                blocks.append(self._checked(value, block))
            modules.append(blocks)
        return modules, frames

    @functools.cached_property
    def _reads_modules_alone(self) -> bool:
        """Whether the steps before let it have a module without working out the whole frame."""
        call, regions = self.call, self._regions
        one = train_bytes([call.within(regions[0])], len(call.ids)).sum()
        return bool(one * len(regions) <= 1.5 * train_bytes([call], len(call.ids)).sum())

    def _run(self, calls: list[FrameCall], rows: Selection) -> list[list[Found]]:
        """For each call, the events of each block."""
        program = Program()
        blocks: list[list[Found]] = [[] for _ in calls]
        for call, own in zip(calls, blocks, strict=True):
            program.add(functools.partial(self._keep, call.emit_function(program, rows), own))
        row_bytes = max(sum(call.field.nbytes for call in calls), calls[0].traits.largest_row)
        for block in blocks_of(len(rows), _block_rows(row_bytes)):
            program.run(block)
        return blocks

    def _keep(self, returned: Buffer, blocks: list[Found], block: slice) -> None:
        blocks.append(self._checked(returned.rows, block))

    def _checked(self, value: object, block: slice) -> Found:
        fields, per_frame = checked_events(value, block.stop - block.start)
        if self.fields is not None:
            if fields.keys() != self.fields.keys():
                raise DataError(
                    f"The function of events() returned the fields {list(fields)}, but "
                    f"{list(self.fields)} for the first frames. It must always return the same "
                    "ones, also for a block without events."
                )
            for name, field in self.fields.items():
                fields[name] = conform(fields[name], field, f"Field {name!r} from events()")
        if not is_built_in(type(self.call.cutting.function)):  # It may fill the same arrays again.
            fields = {name: array.copy() for name, array in fields.items()}
        return Found(fields, per_frame)


def _block_rows(row_bytes: int) -> int:
    """The frames, their mask and what steps make of them should all stay in the cache."""
    return min(max(BLOCK_BYTES // (2 * max(row_bytes, 1)), 1), BLOCK_ROWS)


def _by_frame(modules: list[list[Found]], fields: Mapping[Name, Field], frames: int) -> Found:
    """The events of all modules and blocks, by frame and then by module."""
    blocks = [block for module in modules for block in module]
    if not blocks:
        empty = {name: np.empty((0, *each.shape), each.dtype) for name, each in fields.items()}
        return Found(empty, np.zeros(frames, np.int64))
    counts = np.concatenate([block.per_frame for block in blocks])
    order = None
    if len(modules) > 1:
        first, own = (each.reshape(-1, frames).T.ravel() for each in (starts(counts), counts))
        order = (first - starts(own)).repeat(own)
        order += np.arange(len(order))
    joined = {}
    for name in list(blocks[0].fields):
        arrays = [block.fields.pop(name) for block in blocks]
        array = concatenate([each for each in arrays if len(each)] or arrays)
        joined[name] = array if order is None else array[order]
    return Found(joined, counts.reshape(-1, frames).sum(axis=0))


class EventField(EventRows):
    """One of the fields that the function returns."""

    def __init__(self, events: Events, name: Name, field: Field, frames: Column) -> None:
        super().__init__(field, frames, events)
        self.events = events
        self.name = name

    def read(self, selection: Selection) -> Values:
        found, counts = self.events.found(selection)
        return Values(found.fields[self.name], counts)
