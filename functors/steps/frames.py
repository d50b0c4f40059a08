"""Choosing frames within trains: by position, by a labelled mask or list, or by pulse ID."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..columns import labels
from ..columns.align import beside
from ..columns.bundle import Bundle
from ..columns.column import Column, Mapped, Selection, Values
from ..columns.field import Name
from ..columns.frames import (
    NUMBERS,
    frame_numbers,
    places_of,
    pulse_ids_of,
    real_places_of,
    same_frames,
)
from ..columns.ids import as_ids, look_up
from ..columns.keys import NO_KEY, Keys, as_keys, find, read_ahead
from ..columns.reindex import Drop, Take
from ..errors import DataError
from ..runtime.arrays import Array, expand, starts
from ..runtime.declared import fingerprinted
from .choose_trains import flagged_by_label
from .fields import FLAG, add_field
from .keep_frames import Test, keep_frames
from .pulse_checks import check_some_id_matches, warn_if_ids_differ, warn_if_places_shift
from .rearrange import WhenRead

_ALL_IDS = 2**64


def framed(bundle: Bundle, field: Name | None) -> Name:
    """The field whose frames are meant."""
    candidates = [name for name in bundle.visible if bundle.columns[name].field.framed]
    if field is None and candidates and bundle.find("data") not in candidates:
        # Fields that agree on their frames leave no choice to make.
        counts: list[Any] = [bundle.columns[name].most_rows() for name in candidates]
        if all(np.array_equal(counts[0], other) for other in counts):
            field = candidates[0]
    name = bundle.resolve(field)
    if not bundle.column(name).field.framed:
        raise ValueError(f"Field {name!r} has one value for each train, and no frames to choose.")
    return name


def frame_pulse_ids(bundle: Bundle, name: Name) -> Column:
    """The column with the pulse ID of each frame of a field."""
    found = pulse_ids_of(bundle, name)
    if found is None:
        raise DataError(
            f"There is no pulseId beside {name!r}, with one value for each of its frames. Choose "
            "frames by their places."
        )
    return found


@fingerprinted("with_places", "field name")
def with_places(bundle: Bundle, name: str, field: Name | None) -> Bundle:
    if bundle.fields_unknown:
        return bundle
    frames = framed(bundle, field)
    places = real_places_of(bundle, frames, "with_places()")
    column = bundle.column(frames)
    if column.counts is None:  # A train that a step has dropped must not come back as its places.
        places = Drop(WhenRead(functools.partial(_has_no_rows, column), [column], FLAG)).apply(
            places
        )
    return add_field(bundle, name, places, "Give with_places() another name.", like=frames)


@fingerprinted("_has_no_rows")
def _has_no_rows(column: Column, selection: Selection) -> Values:
    return Values(selection.get(column).counts == 0, np.ones(len(selection), np.int64))


@fingerprinted("frames", "field which")
def frames(bundle: Bundle, which: object, field: Name | None) -> Bundle:
    if bundle.fields_unknown:
        return bundle
    name = framed(bundle, field)
    if labels.is_xarray(which) or labels.row_labels(which):
        return _by_labels(bundle, name, which)
    own = counts = bundle.column(name).most_rows()
    for other in bundle.columns.values():  # In an outer join, they may have further trains.
        if same_frames(other, counts):
            counts = np.maximum(counts, other.most_rows())  # type: ignore[arg-type]
    if isinstance(which, slice):
        if (which.step or 1) < 0:
            raise ValueError("Frames keep their order, so the slice's step must be positive.")
        which.indices(0)  # Python's own checks.
        return keep_frames(bundle, name, counts, functools.partial(_in_slice, which))
    given = np.atleast_1d(which)  # type: ignore[call-overload]
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise TypeError("Frames are chosen by a slice, places, a mask or a Collect result.")
    # Where a step makes the rows, any train may have any number of them.
    most = 0 if counts is None else int(counts.max(initial=0))
    if given.dtype.kind != "b":
        if most and ((given >= most) | (given < -most)).any():
            raise IndexError(f"No train has more than {most} frames, but {which} are chosen.")
        test = functools.partial(_in_list, given.astype(np.int64))
        return keep_frames(bundle, name, counts, test)
    if own is None:
        test = functools.partial(_in_cycle_of_made_rows, bundle.ids, given)
        return keep_frames(bundle, name, None, test)
    if not most or 0 < len(given) <= most:
        return keep_frames(bundle, name, counts, functools.partial(_in_cycle, given))
    if len(given) != own.sum():
        raise IndexError(
            f"The mask has {len(given)} flags. It needs one for each of the {own.sum()} frames, "
            f"or up to {most} that repeat along each train."
        )
    return keep_frames(bundle, name, own, _flagged(own, given))


def keep_rows(bundle: Bundle, counts: Array, keep: Array) -> Bundle:
    """Keep the flagged rows of each field that has these counts, where it has any rows."""
    names = [name for name, column in bundle.columns.items() if same_frames(column, counts)]
    return keep_frames(bundle, names[0], counts, _flagged(counts, keep)) if names else bundle


def _flagged(counts: Array, flags: Array) -> Test:
    """The test that has a flag for every frame of the source."""
    first = starts(counts)

    def test(selection: Selection, counts: Array) -> Array:
        train, row = expand(counts)
        keep: Array = flags[first[selection.index][train] + row]
        return keep

    return test


@fingerprinted("_in_slice")
def _in_slice(which: slice, selection: Selection, counts: Array) -> Array:
    train, row = expand(counts)
    sizes, size = np.unique(counts, return_inverse=True)
    ranges = [range(frames)[which] for frames in sizes.tolist()]
    ends = [(each.start, each.stop, each.step if len(each) > 1 else 2**62) for each in ranges]
    start, stop, step = np.array(ends, np.int64).reshape(-1, 3)[size[train]].T
    keep: Array = (row >= start) & (row < stop) & ((row - start) % step == 0)
    return keep


@fingerprinted("_in_list")
def _in_list(positions: Array, selection: Selection, counts: Array) -> Array:
    train, row = expand(counts)
    return np.isin(row, positions, kind="sort") | np.isin(
        row - counts[train], positions, kind="sort"
    )


@fingerprinted("_in_cycle")
def _in_cycle(flags: Array, selection: Selection, counts: Array) -> Array:
    row = expand(counts)[1]
    keep: Array = flags[row % max(len(flags), 1)]
    return keep


@fingerprinted("_in_cycle_of_made_rows")
def _in_cycle_of_made_rows(ids: Array, flags: Array, selection: Selection, counts: Array) -> Array:
    """`_in_cycle`, which must not mistake a mask over all frames for one that repeats."""
    short = (counts > 0) & (counts < len(flags))
    if short.any() or not len(flags):
        train = int(short.argmax())
        raise DataError(
            f"The mask has {len(flags)} flags, but train {ids[selection.index[train]]} has "
            f"{counts[train]} rows. After tm.Rows, use a list of positions or a labelled mask."
        )
    return _in_cycle(flags, selection, counts)


@fingerprinted("_in_train")
def _in_train(flags: Array, selection: Selection, counts: Array) -> Array:
    return flags[selection.index].repeat(counts)


def _by_labels(bundle: Bundle, name: Name, which: labels.Labelled) -> Bundle:
    """Keep the frames that a pandas or xarray object lists, or its true ones if it is a mask."""
    counts = bundle.column(name).most_rows()
    given, flags = _listed_rows(which)
    if not labels.is_per_frame(given):
        if flags is None or not given:
            raise ValueError(
                "A list of frames needs the coordinates trainId and frame, as Collect's, or "
                "trainId and pulseId or pulseIndex."
            )
        by_train = flagged_by_label(given["trainId"], flags, bundle.ids)
        return keep_frames(bundle, name, counts, functools.partial(_in_train, by_train))
    if "frame" in given:  # Results have -1 where they found no frame.
        real = given["frame"] >= 0
        given = {key: values[real] for key, values in given.items()}
        flags = None if flags is None else flags[real]
    table = labels.FrameTable.of(given)
    look_up(table.ids, bundle.ids, "The source")  # Recurring IDs would be ambiguous.
    to_source = Take(look_up(bundle.ids, table.ids, "The mask"))
    identity = table.identity().changed(to_source.apply)
    if identity.places is None:
        assert identity.pulse_ids is not None
        own, listed = frame_pulse_ids(bundle, name), identity.pulse_ids
        remedy = "Label the mask by pulseIndex to go by the place in the train."
        check_some_id_matches(bundle.ids, (own, listed), (repr(name), "the mask"), remedy)
    else:
        own, listed = Mapped(places_of(bundle, name), frame_numbers, NUMBERS), identity.places
        if table.labelled_by == "frame":
            warn_if_ids_differ(bundle, name, listed, identity.pulse_ids, "The list of frames")
        else:
            what = "A mask that is labelled by pulseIndex"
            warn_if_places_shift(bundle, name, what, "Label it by the detector's pulseId.")
    flags = np.ones(table.counts.sum(), bool) if flags is None else flags
    inputs = [own, listed, to_source.apply(table.column(flags))]
    test = functools.partial(_is_listed, bundle.ids, name, *inputs)
    return keep_frames(bundle, name, counts, test, inputs)


def _listed_rows(which: labels.Labelled) -> tuple[dict[str, Array], Array | None]:
    """The labels of each entry of a mask or list, and its flags if it is a mask."""
    if labels.is_xarray(which) and "value" in getattr(which, "data_vars", ()):
        which = which["value"]
    flags = labels.flags_of(which)
    if not labels.is_xarray(which):
        return labels.row_labels(which), flags
    found = {*which.coords, *getattr(which, "data_vars", ()), *which.dims}
    train = labels.train_name(found)
    if train is None:
        return {}, flags
    pulse = {"pulse"} & found if train == "train" else set()
    names = [train, *sorted(found & {"frame", "pulseIndex", "pulseId", "pulseTime"} | pulse)]
    # The labels may run along several dimensions, as those of TopK or of an XGM's array do.
    template = which[train]
    for name in names:
        template = template.broadcast_like(which[name])
    if flags is not None:
        if set(template.dims) != set(which.dims):
            raise ValueError(f"A mask of frames needs one flag for each, not shape {which.shape}.")
        flags = which.transpose(*template.dims).values.ravel()
    words = {"train": "trainId", "pulse": "pulseId"}
    spread = {name: which[name].variable.set_dims(template.sizes) for name in names}
    return {words.get(name, name): each.values.ravel() for name, each in spread.items()}, flags


@fingerprinted("_is_listed")
def _is_listed(
    ids: Array,
    name: Name,
    own: Column,
    listed: Column,
    flags: Column,
    selection: Selection,
    counts: Array,
) -> Array:
    keys = as_keys(beside(selection, counts, own, ids, (name, "pulseId")))
    wanted = Keys(expand(counts)[0], keys)
    return find(wanted, Keys.read(listed, selection).only(selection.get(flags).array)) >= 0


@fingerprinted("pulses", "field pulse_ids")
def pulses(bundle: Bundle, pulse_ids: object, field: Name | None) -> Bundle:
    if bundle.fields_unknown:
        return bundle
    name = framed(bundle, field)
    own = frame_pulse_ids(bundle, name)
    counts = bundle.column(name).most_rows()
    if counts is not None and own.counts is not None:
        lacking = (own.counts == 0) & (counts > 0)
        if lacking.any():
            raise DataError(f"Train {bundle.ids[lacking][0]} lacks the pulseId of some frames.")
    wanted = _wanted_ids(pulse_ids, own, len(bundle.ids))
    test = functools.partial(_has_id, bundle.ids, name, own, wanted)
    return keep_frames(bundle, name, counts, test, [own])


def _wanted_ids(given: object, own: Column, trains: int) -> Array | range:
    """The argument of `pulses`. A slice stays a range, so that a wild ID costs no memory."""
    if isinstance(given, slice):
        ends = (given.start, given.stop, given.step)
        from_the_end = any(end is not None and end < 0 for end in ends)
        found = range(_largest_id(own, trains) + 1 if from_the_end else _ALL_IDS)[given]
        return found if found.step > 0 else found[::-1]
    if isinstance(given, range):
        return given if given.step > 0 else given[::-1]
    if isinstance(given, set | frozenset | tuple):
        given = list(given)
    listed = np.ravel(given)  # type: ignore[arg-type]
    if listed.size and listed.dtype.kind not in "iufO":
        raise TypeError(
            f"pulses() takes pulse IDs, as a list or a slice, and not values of type "
            f"{listed.dtype}. For a mask, use frames()."
        )
    # NumPy would round a list of very large integers to floats.
    return as_keys(as_ids(given if isinstance(given, list) else listed, "Pulse IDs"))


def _largest_id(pulse_ids: Column, trains: int) -> int:
    def largest(selection: Selection) -> int:
        return int(np.ma.filled(selection.get(pulse_ids).array, 0).max(initial=0))

    rows = np.ones(trains, np.int64) if pulse_ids.counts is None else pulse_ids.counts
    found = (each for _, each in read_ahead([pulse_ids], rows, largest))
    return max((each for each in found if not isinstance(each, DataError)), default=0)


@fingerprinted("_has_id")
def _has_id(
    ids: Array,
    name: Name,
    own: Column,
    wanted: Array | range,
    selection: Selection,
    counts: Array,
) -> Array:
    values = beside(selection, counts, own, ids, (name, "pulseId"))
    keys = as_keys(values)
    if not isinstance(wanted, range):
        return np.isin(keys, wanted, kind="sort") & (keys != NO_KEY)
    # A train has few distinct IDs, and Python tells exactly whether each is in a range.
    distinct, code = np.unique(
        keys.view(np.uint64) if values.dtype.kind == "u" else keys, return_inverse=True
    )
    inside = np.array([value in wanted for value in distinct.tolist()], bool)
    keep: Array = inside[code] & (keys != NO_KEY)
    return keep
