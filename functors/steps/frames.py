"""Choosing frames within trains."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection
from ..columns.field import Name
from ..columns.ids import as_ids, look_up
from ..columns.reindex import Pick
from ..errors import DataError
from ..runtime.arrays import Array, expand
from ..runtime.declared import fingerprinted


def framed(bundle: Bundle, field: Name | None) -> tuple[Name, Column, Array]:
    """The field whose frames are meant, its column and its counts."""
    candidates = [name for name in bundle.visible if bundle.columns[name].field.framed]
    if field is None and candidates and bundle.find("data") not in candidates:
        # Fields that agree on their frames leave no choice to make.
        counts: list[Any] = [bundle.columns[name].counts for name in candidates]
        if all(np.array_equal(counts[0], other) for other in counts):
            field = candidates[0]
    name = bundle.resolve(field)
    column = bundle.column(name)
    if not column.field.framed:
        raise ValueError(f"Field {name!r} has one value for each train, and no frames to choose.")
    if column.counts is None:
        raise ValueError(
            f"The frames of {name!r} are known only once apply() or filter() has run. "
            "Choose frames before that step."
        )
    return name, column, column.counts


@fingerprinted("frames", "field which")
def frames(bundle: Bundle, which: Any, field: Name | None) -> Bundle:
    _, column, own = framed(bundle, field)
    counts = own
    for other in bundle.columns.values():  # In an outer join, they may have further trains.
        if _follows(other, counts):
            counts = np.maximum(counts, other.counts)  # type: ignore[arg-type]
    index, row = expand(counts)
    if hasattr(which, "coords"):
        index, row = expand(own)
        return keep_rows(bundle, own, _listed(which, bundle.ids, index, column.numbers(index, row)))
    if isinstance(which, slice):
        if (which.step or 1) < 0:
            raise ValueError("Frames keep their order, so the slice's step must be positive.")
        sizes, size = np.unique(counts, return_inverse=True)
        ends = np.array([which.indices(n) for n in sizes.tolist()], np.int64).reshape(-1, 3)
        start, stop, step = ends[size[index]].T
        return keep_rows(
            bundle, counts, (row >= start) & (row < stop) & ((row - start) % step == 0)
        )
    places, most = np.atleast_1d(which), int(counts.max(initial=0))
    if places.ndim != 1 or (places.size and places.dtype.kind not in "biu"):
        raise TypeError("Frames are chosen by a slice, places, a mask or a Collect result.")
    if places.dtype.kind != "b":
        if most and ((places >= most) | (places < -most)).any():
            raise IndexError(f"No train has more than {most} frames, but {which} are chosen.")
        places = places.astype(np.int64)
        keep = np.isin(row, places) | np.isin(row - counts[index], places)
        return keep_rows(bundle, counts, keep)
    if not most or 0 < len(places) <= most:
        return keep_rows(bundle, counts, places[row % max(len(places), 1)])
    if len(places) != own.sum():
        raise IndexError(
            f"The mask has {len(places)} flags. It needs one for each of the {own.sum()} frames, "
            f"or up to {most} that repeat along each train."
        )
    return keep_rows(bundle, own, places)


@fingerprinted("pulses", "field pulse_ids")
def pulses(bundle: Bundle, pulse_ids: Any, field: Name | None) -> Bundle:
    name, _, counts = framed(bundle, field)
    found = frame_pulse_ids(bundle, name)
    if found.traits.computes:
        raise ValueError("Choose pulses before a step that computes or filters pulseId.")
    values, have = found.read(Selection(np.arange(len(counts))))
    if (have != counts).any():
        raise DataError(f"Train {bundle.ids[have != counts][0]} lacks the pulseId of some frames.")
    values = values.reshape(len(values))
    if isinstance(pulse_ids, slice):
        end = int(values.max(initial=0)) + 1
        pulse_ids = np.arange(end)[pulse_ids]
    return keep_rows(bundle, counts, np.isin(values.astype(np.int64), pulse_ids))


def frame_pulse_ids(bundle: Bundle, name: Name) -> Column:
    """The column with the pulse ID of each frame of a field."""
    found = bundle.sibling(name, "pulseId")
    if found is None:
        raise DataError(f"There is no pulseId beside {name!r}. Choose frames by their places.")
    return bundle.columns[found]


def keep_rows(bundle: Bundle, counts: Array, keep: Array) -> Bundle:
    """Keep the flagged rows of each field that has these counts, where it has any rows."""
    index, row = expand(counts)
    pick = Pick(counts, np.bincount(index[keep], minlength=len(counts)), row[keep])
    columns = {n: pick.apply(c) if _follows(c, counts) else c for n, c in bundle.columns.items()}
    return dataclasses.replace(bundle, columns=columns)


def _follows(column: Column, counts: Array) -> bool:
    """Whether a column has these frames, in the trains where both have any."""
    own = column.counts
    if not column.field.framed or own is None:
        return False
    return bool(((own == counts) | (own == 0) | (counts == 0)).all())


def _listed(hits: Any, ids: Array, index: Array, numbers: Array) -> Array:
    """Flag the rows that an xarray object names by its ``trainId`` and ``frame``."""
    if hasattr(hits, "data_vars") and "value" in hits.data_vars:
        hits = hits["value"]
    if not all(key in hits.coords or key in getattr(hits, "data_vars", ()) for key in _KEYS):
        raise ValueError("A list of frames needs the coordinates trainId and frame, as Collect's.")
    train, frame = (hits[key].values.ravel() for key in _KEYS)
    if getattr(hits, "dtype", None) == np.dtype(bool):
        if hits.size != len(frame):
            raise ValueError(f"A mask of frames needs one flag for each, not shape {hits.shape}.")
        train, frame = train[hits.values.ravel()], frame[hits.values.ravel()]
    at = look_up(as_ids(train), ids, "The source")
    width = int(max(frame.max(initial=0), numbers.max(initial=0))) + 1
    there = (at >= 0) & (frame >= 0)
    return np.isin(index * width + numbers, at[there] * width + frame[there].astype(np.int64))


_KEYS = ("trainId", "frame")
