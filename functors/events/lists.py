"""Each frame's own events: as a list, or drawn into a dense frame."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.events import bad_pixels_of, frames_of, is_event, link_of
from ..columns.field import Field, Name
from ..columns.frames import frame_numbers
from ..columns.keys import NO_KEY, as_keys
from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.buffers import scratch
from ..runtime.workspace import current
from .bad_pixels import bitmap_of, unpacked
from .per_frame import with_frames

# A train is asked for again by the next block of its frames, or as the one before the next train.
_TRAINS_KEPT = 2


@dataclasses.dataclass(frozen=True)
class FrameEvents:
    """The events of one frame: an array for each field, which must not be changed.

    `bad` is the frame's row of the bitmap of bad pixels, if that was asked for.
    """

    fields: tuple[Array, ...]
    bad: Array | None


def bad_pixels_in(frames: Sequence[FrameEvents]) -> Array:
    """The bitmap of some frames whose bad pixels were asked for."""
    return np.stack([each.bad for each in frames if each.bad is not None])


class _Recent(dict[Column, dict[Hashable, list[FrameEvents]]]):
    """The trains that this thread has read last, for each column."""


class _FromLists(Column):
    """A row for each frame, made of the frame's events in some fields."""

    def __init__(
        self, field: Field, bundle: Bundle, names: Sequence[Name], *, whole: bool, with_bad: bool
    ) -> None:
        frames = bundle.columns[frames_of(bundle, names[0])]
        self.link = link_of(bundle, names[0])
        self.event_fields = [bundle.columns[name] for name in names]
        self.bad_pixels = bad_pixels_of(bundle, names[0]) if with_bad else None
        if with_bad and self.bad_pixels is None:
            raise DataError(
                f"The events of {names[0]!r} do not record the bad pixels of their frames, which "
                "would pass for dark ones. Those of photon_list(), droplets() and events() do."
            )
        inputs = [frames, self.link, *self.event_fields, *filter(None, [self.bad_pixels])]
        self.pixels = frame_field(bundle, names[0]).size
        field = dataclasses.replace(field, framed=frames.field.framed)
        super().__init__(field, None if whole else frames.counts, inputs)

    def lists(self, selection: Selection) -> tuple[list[FrameEvents], Array]:
        """The selected frames' events, and how many frames each entry has."""
        found, counts = [], np.zeros(len(selection), np.int64)
        for entry in range(len(selection)):
            frames = self._train(selection, entry)
            if selection.row is not None and self.field.framed:
                frames = frames[selection.row[entry] :][:1]
            found += frames
            counts[entry] = len(frames)
        return found, counts

    def _train(self, selection: Selection, entry: int) -> list[FrameEvents]:
        repeat = 0 if selection.repeat is None else int(selection.repeat[entry])
        key = (int(selection.index[entry]), repeat, selection.scope)
        columns: _Recent = current.memos[_Recent]
        recent = columns.setdefault(self, {})
        if key not in recent:
            if len(recent) >= _TRAINS_KEPT:
                del recent[next(iter(recent))]
            at = slice(entry, entry + 1)
            recent[key] = self._read_train(selection.inner(at, selection.index[at]))
        return recent[key]

    def _read_train(self, train: Selection) -> list[FrameEvents]:
        places = as_keys(train.get(self.inputs[0]).array)
        fields = [train.get(column).array for column in self.event_fields]
        frame, lengths, _ = self.link.runs(train)
        if (frame[1:] < frame[:-1]).any():  # A kernel has put the events in another order.
            order = np.argsort(frame.repeat(lengths), kind="stable")
            fields = [array[order] for array in fields]
        per_frame = np.bincount(frame, lengths, len(places)).astype(np.int64)
        bounds = [0, *per_frame.cumsum().tolist()]
        runs = zip(map(slice, bounds, bounds[1:]), self._bitmap(train, places), strict=True)
        return [FrameEvents(tuple(array[run] for array in fields), bad) for run, bad in runs]

    def _bitmap(self, train: Selection, places: Array) -> Iterable[Array | None]:
        if self.bad_pixels is None:
            return [None] * len(places)
        bitmap = bitmap_of(train.get(self.bad_pixels).array, frame_numbers(places), self.pixels)
        bitmap[places == NO_KEY] = ~np.uint64(0)  # An outer join has added these frames.
        return bitmap

    def numbers(self, index: Array, row: Array) -> Array:
        return self.inputs[0].numbers(index, row)

    def most_rows(self) -> Array | None:
        return self.inputs[0].most_rows()


class _Lists(_FromLists):
    def read(self, selection: Selection) -> Values:
        found, counts = self.lists(selection)
        return Values(np.fromiter(found, object, len(found)), counts)


class _Dense(_FromLists):
    def read(self, selection: Selection) -> Values:
        found, counts = self.lists(selection)
        frames = scratch((len(found), self.field.size), self.field.dtype)
        frames.fill(0)
        for frame, events in zip(frames, found, strict=True):
            pixel, value = events.fields
            if len(pixel) and not 0 <= pixel.min() <= pixel.max() < len(frame):
                raise DataError(
                    f"Events have the pixels {pixel.min()} to {pixel.max()}, which do not all lie "
                    f"in frames of shape {self.field.shape}."
                )
            np.add.at(frame, pixel, value)
        if found and (bitmap := bad_pixels_in(found)).any():
            bad = unpacked(bitmap, self.pixels)
            if frames.dtype.kind == "f":
                frames[bad] = np.nan
            else:
                frames[bad] = 0
                frames = np.ma.MaskedArray(frames, bad)
        return Values(frames.reshape(len(found), *self.field.shape), counts)


def frame_field(bundle: Bundle, name: Name) -> Field:
    """The frames that a field's events were found in."""
    if not is_event(bundle, name):
        raise ValueError(
            f"{name!r} holds no events. Make them with kernels.photon_list() or events(), or open "
            "a file to which tm.Write has written such events."
        )
    frames = bundle.columns[frames_of(bundle, name)].field
    modules = tuple(frames.coords["modules"].tolist()) if "modules" in frames.coords else None
    shape = tuple(frames.coords["shape"].tolist())
    return Field(shape, bundle.columns[name].field.dtype, frames.framed, modules)


def as_lists(
    bundle: Bundle,
    name: Name,
    fields: Sequence[Name],
    *,
    whole: bool = True,
    with_bad: bool = False,
) -> Bundle:
    """Frames with the one field `name`, whose rows are `FrameEvents` of these fields.

    Unless they are for readers of `whole` trains, single frames can be asked for.
    """
    names = [bundle.resolve(field) for field in fields]
    column = _Lists(Field((), np.dtype(object)), bundle, names, whole=whole, with_bad=with_bad)
    return _alone(bundle, name, column, names[0])


def as_dense(bundle: Bundle, pixel: str, values: Name) -> Bundle:
    """Frames in which the `values` of events are added up at their flat index `pixel`."""
    values = bundle.resolve(values)
    names = [bundle.sibling(values, pixel) or bundle.resolve(pixel), values]
    where, what = (bundle.column(name).field for name in names)
    field = dataclasses.replace(frame_field(bundle, names[1]), units=what.units)
    if where.shape or what.shape or where.dtype.kind not in "iu" or what.dtype.kind not in "iuf":
        raise DataError(f"Each event needs one integer in {pixel!r} and one number in {values!r}.")
    return _alone(
        bundle, "data", _Dense(field, bundle, names, whole=False, with_bad=True), names[0]
    )


def _alone(bundle: Bundle, name: Name, column: Column, events: Name) -> Bundle:
    """What the frames and trains have besides is hidden, so that ``by=`` can still name it."""
    frames = with_frames(bundle, frames_of(bundle, events), {name: column})
    return dataclasses.replace(frames, form="bare", hidden=frozenset(frames.columns) - {name})
