"""Running a function that turns blocks of frames into events."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..columns.align import beside
from ..columns.bundle import BLOCK_BYTES, BLOCK_ROWS, train_bytes
from ..columns.column import Column, Selection, Values, crop, sharing_regions
from ..columns.events import EventRows, Link, LinkRuns, Passing
from ..columns.field import Field, Name, Region, compose, whole
from ..columns.frames import NUMBERS, frame_numbers
from ..columns.masks import gaps_in
from ..columns.objects import as_array, conform
from ..columns.program import Buffer, Program, blocks_of
from ..errors import DataError
from ..runtime.arrays import Array, concatenate, expand, is_masked, starts
from ..runtime.machine import format_bytes
from ..runtime.workspace import current
from ..steps.frame_call import FrameCall
from ..steps.mixed_rows import RowTrials, Trials
from ..steps.regions import Function, is_built_in
from .bad_pixels import CHANGES, NO_CHANGES, ChangeFinder, by_place, packed, words_for

Fields = dict[Name, Array]


class Found(NamedTuple):
    """The events of some frames, in the order of the frames, and how many each frame has.

    A built-in step may return this in place of a dict, with the bitmap of the `bad` pixels.
    """

    fields: Fields
    per_frame: Array
    bad: Array | None = None


class _Room:
    """Counts the bytes of events as they come, since no plan can know how many there will be."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._used = 0

    def take(self, found: Found) -> None:
        # They are held twice while the blocks are joined.
        self._used += 2 * sum(array.nbytes for array in found.fields.values())
        if self._used > self._limit:
            raise MemoryError(
                f"The events of one train take over the {format_bytes(self._limit)} that memory= "
                "leaves a worker. Find fewer of them, use fewer workers, or raise memory=."
            )


class _Module(NamedTuple):
    """The events of one module's blocks, and what finds the changes of its mask, if needed."""

    blocks: list[Found]
    finder: ChangeFinder | None
    room: _Room

    def add(self, found: Found, block: slice) -> None:
        self.room.take(found)
        if self.finder is not None and found.bad is not None:
            self.finder.add(found.bad, block)
        self.blocks.append(Found(found.fields, found.per_frame))


class NotesBadPixels:
    """Marks a built-in step that applies the field ``mask`` itself, and returns `Found.bad`."""


def checked_events(value: object, frames: int) -> Found:
    """What a function returned for a block of so many frames."""
    if isinstance(value, Found):
        return value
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
            found = checked_events(self._call(function, pair, True), len(pair[self.main]))
            return {"count": found.per_frame}

        trials = current.memos[Trials].setdefault(self.cutting, RowTrials())
        trials.see(arrays, on_pair, self.cutting.function)


class Events(Link):
    """Finds the events of a selection once, for all their fields.

    Asked for single rows, it gives those frames' events.

    Attributes
    ----------
    fields
        What the function returns besides ``"frame"``, once that is known.
    valid
        The frames without their bad pixels, which are then noted here and not by the function.
    """

    def __init__(
        self,
        call: EventCall,
        fields: Mapping[Name, Field] | None = None,
        valid: Column | None = None,
    ) -> None:
        super().__init__(NUMBERS, None, [call] if valid is None else [call, valid])
        self.valid = valid
        self.call = call
        self.fields = fields

    def runs(self, selection: Selection) -> LinkRuns:
        found, counts = self.found(selection)
        frame = np.flatnonzero(found.per_frame)
        return LinkRuns(frame, found.per_frame[frame], counts)

    def found(self, selection: Selection) -> tuple[Found, Array]:
        """The events, and how many of them each entry of the selection has."""
        return selection.once((self, "found"), self._find)[:2]

    def changes(self, trains: Selection) -> Array:
        """The changes of the masks, with each frame's number among the selected for its place."""
        return trains.once((self, "found"), self._find)[2]

    def reads(self) -> dict[object, Array]:
        if self.call.counts is None:
            return super().reads()
        row_bytes = self.call.traits.largest_row
        return {Passing(key, row_bytes): cost for key, cost in super().reads().items()}

    def _find(self, selection: Selection) -> tuple[Found, Array, Array]:
        call = self.call
        if call.counts is None:
            frames = selection.get(call.named[call.main]).counts
            modules = self._new_modules(selection, frames)
            self._in_whole_trains(selection, frames, modules)
        else:
            entry, row, frames = call.locate(selection)
            modules = self._new_modules(selection, frames)
            self._in_rows(selection.inner(entry, selection.index[entry], row), modules)
        found = _by_frame([each.blocks for each in modules], self.fields or {}, int(frames.sum()))
        changes = [rows for each in modules if each.finder for rows in each.finder.found]
        before = np.append(0, found.per_frame.cumsum())
        return (
            found,
            np.diff(before[frames.cumsum()], prepend=0),
            np.concatenate([NO_CHANGES, *changes]),
        )

    def _new_modules(self, selection: Selection, frames: Array) -> list[_Module]:
        room = _Room(selection.scope.free_bytes)
        if selection.row is not None:  # Only whole trains are asked for their bad pixels.
            return [_Module([], None, room) for _ in self._regions]
        begins_train, size = expand(frames)[1] == 0, self.call.field.size // len(self._regions)
        numbers = range(len(self._regions))
        return [_Module([], ChangeFinder(number * size, begins_train), room) for number in numbers]

    @functools.cached_property
    def _regions(self) -> list[Region]:
        """What the function gets at once: each module, or the whole frame."""
        call, frame = self.call, whole(self.call.field.shape)
        return [frame] if call.cutting.acts_on == "frame" else call.cutting.modules(frame)

    def _in_rows(self, rows: Selection, modules: list[_Module]) -> None:
        """Fill in the modules. Only a block of frames is ever held."""
        if not len(rows):
            return
        with sharing_regions():
            if not self._reads_modules_alone:  # They take their parts of one buffer.
                self._run(self._regions, rows, modules)
                return
            for region, module in zip(self._regions, modules, strict=True):
                self._run([region], rows, [module])

    def _in_whole_trains(self, trains: Selection, frames: Array, modules: list[_Module]) -> None:
        """After a step that drops trains or makes rows, the frames come only as whole trains."""
        call = self.call
        if not frames.any():
            return
        arrays = {
            name: beside(trains, frames, column, call.ids, (call.main, name))
            for name, column in call.named.items()
        }
        bad = None
        if self.valid is not None:
            valid = beside(trains, frames, self.valid, call.ids, (call.main, call.main))
            bad = valid.reshape(len(valid), len(self._regions), -1)
        for module, region in enumerate(self._regions):
            own = arrays if len(self._regions) == 1 else call._one_module(arrays, module)
            function = call.function_for(compose(call.region, region))
            for block in blocks_of(int(frames.sum()), _block_rows(own[call.main][0].nbytes)):
                bitmap = None if bad is None else _bad_in(bad[block, module])
                value = call.call(function, {name: rows[block] for name, rows in own.items()})
                modules[module].add(self._checked(value, block, bitmap), block)

    @functools.cached_property
    def _reads_modules_alone(self) -> bool:
        """Whether the steps before let it have a module without working out the whole frame."""
        call, regions = self.call, self._regions
        one = train_bytes([call.within(regions[0])], len(call.ids)).sum()
        return bool(one * len(regions) <= 1.5 * train_bytes([call], len(call.ids)).sum())

    def _run(self, regions: list[Region], rows: Selection, modules: list[_Module]) -> None:
        """Fill in the modules of these regions, in one program."""
        program, calls = Program(), [self.call.within(region) for region in regions]
        for region, call, module in zip(regions, calls, modules, strict=True):
            returned, valid = call.emit_function(program, rows), None
            if module.finder is not None and self.valid is not None:
                valid = crop(self.valid, region).buffer_in(program, rows)
            program.add(functools.partial(self._keep, returned, valid, module))
        row_bytes = max(sum(call.field.nbytes for call in calls), calls[0].traits.largest_row)
        for block in blocks_of(len(rows), _block_rows(row_bytes)):
            program.run(block)

    def _keep(self, returned: Buffer, valid: Buffer | None, module: _Module, block: slice) -> None:
        bad = None if valid is None else _bad_in(valid.rows)
        module.add(self._checked(returned.rows, block, bad), block)

    def _checked(self, value: object, block: slice, bad: Array | None) -> Found:
        if isinstance(value, Found):
            return value
        fields, per_frame, _ = checked_events(value, block.stop - block.start)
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
        return Found(fields, per_frame, bad)


def _bad_in(valid: Array) -> Array:
    """The bitmap of the pixels that are NaN or masked."""
    if valid.dtype.kind not in "fc" and not is_masked(valid):
        return np.zeros((len(valid), words_for(valid[0].size)), np.uint64)
    return packed(gaps_in(valid).reshape(len(valid), -1))


def _block_rows(row_bytes: int) -> int:
    """The frames, their mask and what steps make of them should all stay in the cache."""
    return min(max(BLOCK_BYTES // (2 * max(row_bytes, 1)), 1), BLOCK_ROWS)


def _by_frame(modules: list[list[Found]], fields: Mapping[Name, Field], frames: int) -> Found:
    """The events of all modules and blocks, by frame and then by module."""
    blocks = [block for module in modules for block in module]
    if not blocks:
        empty = {name: np.empty((0, *each.shape), each.dtype) for name, each in fields.items()}
        return Found(empty, np.zeros(frames, np.int64))
    counts = np.concatenate([block.per_frame for block in blocks]).reshape(-1, frames)
    pieces = [(block.fields, slice(None)) for block in blocks if block.per_frame.any()]
    if len(modules) > 1:
        pieces = _in_frame_order(blocks, counts)
    pieces = pieces or [(blocks[0].fields, slice(None))]
    joined = {}
    for name in list(blocks[0].fields):
        joined[name] = concatenate([own[name][run] for own, run in pieces])
        for block in blocks:
            del block.fields[name]
    return Found(joined, counts.sum(axis=0))


def _in_frame_order(blocks: list[Found], counts: Array) -> list[tuple[Fields, slice]]:
    """Where the events of each frame and module lie. `counts` is of (module, frame)."""
    lengths = np.array([len(block.per_frame) for block in blocks])
    block = np.arange(len(blocks)).repeat(lengths)
    first = starts(counts.reshape(-1))
    first -= first[starts(lengths)][block]
    frame, module = counts.T.nonzero()
    at = module * counts.shape[1] + frame
    runs = zip(block[at].tolist(), first[at].tolist(), counts[module, frame].tolist(), strict=True)
    return [(blocks[number].fields, slice(start, start + n)) for number, start, n in runs]


class BadPixelChanges(EventRows):
    """The column of `BAD_PIXELS`."""

    def __init__(self, events: Events, frames: Column) -> None:
        super().__init__(CHANGES, frames, events)
        self.events = events

    def read(self, selection: Selection) -> Values:
        changes, pixels = self.events.changes(selection), self.events.call.field.size
        places, frames = selection.get(self.frames)
        changes = changes[changes[:, 0].argsort(kind="stable")]
        trains, parts = [], np.split(changes, changes[:, 0].searchsorted(frames.cumsum()))
        for own, first, count in zip(parts, starts(frames), frames, strict=False):
            own[:, 0] -= first
            trains.append(by_place(own, frame_numbers(places[first : first + count]), pixels))
        counts = np.array([len(changes) for changes in trains], np.int64)
        return Values(np.concatenate([NO_CHANGES, *trains]), counts)


class EventField(EventRows):
    """One of the fields that the function returns."""

    def __init__(self, events: Events, name: Name, field: Field, frames: Column) -> None:
        super().__init__(field, frames, events)
        self.events = events
        self.name = name

    def read(self, selection: Selection) -> Values:
        found, counts = self.events.found(selection)
        return Values(found.fields[self.name], counts)
