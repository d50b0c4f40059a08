"""What the file of `Write` holds: the datasets of rows, an index of trains, and attributes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..functors.columns.field import recorded_places
from ..functors.events.bad_pixels import NO_CHANGES
from ..functors.events.stored import BAD_PIXELS_DATASET, BAD_PIXELS_RANGES, GROUP
from ..functors.runtime.arrays import Array
from ..functors.runtime.public import upgrade
from ..functors.sources.written import FORMAT, MASKS, PIXEL_PLACES, VERSION
from ..reducers.base import Arrays
from .parts import BAD_PIXEL_RANGES, BAD_PIXEL_ROWS, FRAME_LIST, ROWS, Parts
from .table import GrowingDatasets, file_dtype, storable

if TYPE_CHECKING:
    import h5py


def begin(table: GrowingDatasets, parts: Parts, receipts: Sequence[Arrays]) -> None:
    """Make the datasets of the fields and labels, for rows that begin with these shares."""
    empty = {}
    for name, (_, field) in parts.fields.items():
        empty[name] = storable(np.empty((0, *field.shape), field.dtype))
    with_rows = [receipt for receipt in receipts if _count_rows(receipt)]
    labels = parts.labels
    if with_rows and not set(labels).issubset(with_rows[0]["datasets"].tolist()):
        labels = upgrade("outputs").labels_of_all(labels, with_rows)
    for name in labels:
        empty[name] = storable(parts.ids[:0]) if name == "trainId" else np.empty(0, np.int64)
    table.append(empty)
    if parts.has_bad_pixels:
        table.append_apart(BAD_PIXELS_DATASET, NO_CHANGES)


def add_share(table: GrowingDatasets, parts: Parts, receipt: Arrays) -> None:
    """Add the rows of a share, from its part or from the receipt itself."""
    import h5py

    for name, (_, field) in parts.fields.items():
        if MASKS + name in receipt["datasets"].tolist():
            table.add_dataset(MASKS + name, np.empty((0, *field.shape), bool))
    if receipt["size"]:
        with h5py.File(parts.path_of(receipt), "r") as part:
            if _count_rows(receipt):
                table.append_part(part, _count_rows(receipt))
            if BAD_PIXEL_RANGES in receipt:
                table.append_apart(BAD_PIXELS_DATASET, part[BAD_PIXELS_DATASET])
        return
    if rows := _rows_in(receipt):
        table.append({name: rows[name] for name in rows if name in table.names})
    if BAD_PIXEL_RANGES in receipt:
        table.append_apart(BAD_PIXELS_DATASET, receipt[BAD_PIXEL_ROWS])


def label(
    root: h5py.File, parts: Parts, receipts: Sequence[Arrays], facts: Mapping[str, str | Array]
) -> None:
    """Add the index of trains and the attributes. `facts` are the provenance, and ``skipped``."""
    ids, counts = trains_written(parts, receipts)
    provenance = dict(facts)
    index = {"trainId": ids, "count": counts, "skipped": np.asarray(provenance.pop("skipped"))}
    if parts.events is not None:
        index |= _index_of_events(parts, receipts)
        root.require_group(GROUP).attrs["about"] = json.dumps(parts.events)
    for name, array in index.items():
        array = storable(array)
        root.create_dataset(f"index/{name}", data=array.astype(file_dtype(array.dtype)))
    fields = {name: field for name, (_, field) in parts.fields.items()}
    for name, field in fields.items():
        attrs = root[name].attrs
        if units := field.units or field.usual_units:
            attrs["units"] = units
        if field.photon_energy is not None:
            attrs["photon_energy"] = field.photon_energy
        if field.modules is not None:
            attrs["modules"] = field.modules
        if field.dims is not None:
            attrs["dims"] = json.dumps(field.dims)
        if field.detector is not None:
            attrs["detector"] = field.detector
        if field.detector or field.raw:
            attrs["raw"] = field.raw or ""
        if field.padding is not None:
            attrs["padding"] = field.padding
        if field.beamlines:
            attrs["beamlines"] = json.dumps(list(field.beamlines))
        if field.overflows:
            attrs["overflows"] = 1
        if field.has_gaps:
            attrs["has_gaps"] = 1
        if field.mask_bits or (field.has_gaps and field.mask_bits == 0):  # The bits were chosen.
            attrs["mask_bits"] = field.mask_bits
        if field.crops and field.shape and (recorded := recorded_places(field)) is not None:
            places = root.create_dataset(PIXEL_PLACES + name, data=recorded[1])
            places.attrs["recorded_shape"] = recorded[0]
    first = next(iter(fields))
    root.attrs.update(
        provenance,
        format=FORMAT,
        version=VERSION,
        id=output_id(receipts),
        fields=json.dumps(list(fields)),
        framed=int(fields[first].framed),
        signal=first,
    )


def _index_of_events(parts: Parts, receipts: Sequence[Arrays]) -> Arrays:
    """It lists every frame, and so also the trains whose frames have no events."""
    lists = [receipt[FRAME_LIST] for receipt in receipts if FRAME_LIST in receipt]
    train, places, pulse_ids = np.concatenate([np.empty((3, 0), np.int64), *lists], axis=1)
    trains, frames = np.unique(train, return_counts=True)
    with_events, counts = _rows_by_train(receipts)
    events = np.zeros(len(parts.ids), np.int64)
    events[with_events] = counts
    index = {
        "trainId": parts.ids[trains],
        "count": events[trains],
        "frames/count": frames,
        "frames/frame": places,
        "frames/pulseId": pulse_ids,
    }
    if parts.has_bad_pixels:
        ranges = _bad_pixel_ranges(len(parts.ids), receipts)
        index[BAD_PIXELS_RANGES.removeprefix("index/")] = ranges[trains]
    return index


def _bad_pixel_ranges(trains: int, receipts: Sequence[Arrays]) -> Array:
    """For each of the source's trains, its first row of bad pixels and their number."""
    ranges, rows_before = np.zeros((trains, 2), np.int64), 0
    for receipt in receipts:
        if BAD_PIXEL_RANGES in receipt:
            train, first, count = receipt[BAD_PIXEL_RANGES].T
            ranges[train] = np.stack([rows_before + first, count], axis=1)
            rows_before += first[-1] + count[-1]
    return ranges


def trains_written(parts: Parts, receipts: Sequence[Arrays]) -> tuple[Array, Array]:
    """The IDs of the trains that have rows, and how many each has."""
    index, counts = _rows_by_train(receipts)
    return parts.ids[index], counts


def _rows_by_train(receipts: Sequence[Arrays]) -> tuple[Array, Array]:
    none = np.empty(0, np.int64)
    index = np.concatenate([none, *(receipt["index"] for receipt in receipts)])
    counts = np.concatenate([none, *(receipt["count"] for receipt in receipts)])
    return index, counts


def output_id(receipts: Sequence[Arrays]) -> str:
    """What tells the output of these very receipts from any other."""
    names = " ".join(str(receipt["name"]) for receipt in receipts)
    return hashlib.sha256(names.encode()).hexdigest()[:32]


def _count_rows(receipt: Arrays) -> int:
    return int(receipt["count"].sum())


def _rows_in(receipt: Arrays) -> Arrays:
    """The rows that a small share has handed back, by dataset."""
    return {key.removeprefix(ROWS): rows for key, rows in receipt.items() if key.startswith(ROWS)}
