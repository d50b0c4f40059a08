"""What the file of `Write` holds: the datasets of rows, an index of trains, and attributes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..functors.runtime.arrays import Array
from ..functors.sources.written import FORMAT, MASKS, VERSION
from ..reducers.base import Arrays
from .parts import ROWS, Parts
from .table import GrowingDatasets, NewFile, file_dtype, joined, storable

if TYPE_CHECKING:
    import h5py

_SMALL = "small/"  # Beside virtual datasets, the group with the rows of the small shares.


def copy_rows(file: NewFile, parts: Parts, receipts: Sequence[Arrays]) -> None:
    """Write datasets that hold all the rows themselves."""
    import h5py

    with GrowingDatasets(file, parts.storage) as table:
        table.append(_no_rows(parts, receipts))
        for receipt in receipts:
            if receipt["size"]:
                with h5py.File(parts.folder.parent / str(receipt["name"]), "r") as part:
                    table.append_part(part, _count_rows(receipt))
            elif rows := _rows_in(receipt):
                table.append({name: rows[name] for name in rows if name in table.names})


def link_rows(file: NewFile, parts: Parts, receipts: Sequence[Arrays]) -> None:
    """Write virtual datasets over the parts, and over the rows of the shares that have none."""
    import h5py

    no_rows = _no_rows(parts, receipts)
    small_shares = [rows for receipt in receipts if (rows := _rows_in(receipt))]
    if small_shares:
        with GrowingDatasets(file, parts.storage, _SMALL) as table:
            blocks = [{n: rows[n] for n in rows if n in no_rows} for rows in small_shares]
            table.append(joined([no_rows, *blocks]))
    counts = [_count_rows(receipt) for receipt in receipts]
    small_rows = sum(_count_rows(receipt) for receipt in receipts if not receipt["size"])
    for name, empty in no_rows.items():
        shape = empty.shape[1:]
        layout = h5py.VirtualLayout((sum(counts), *shape), file_dtype(empty.dtype))
        small = h5py.VirtualSource(".", _literal(_SMALL + name), (small_rows, *shape))
        start = small_start = 0
        for receipt, count in zip(receipts, counts, strict=True):
            if count and not receipt["size"]:
                layout[start : start + count] = small[small_start : small_start + count]
                small_start += count
            elif name in receipt["datasets"].tolist():
                part = _literal(f"{parts.folder.parent.name}/{receipt['name']}")
                source = h5py.VirtualSource(part, _literal(name), (count, *shape))
                layout[start : start + count] = source
            start += count
        # HDF5 gives this value for the rows of a part that has gone.
        fill = np.array(np.nan, empty.dtype) if empty.dtype.kind in "fc" else None
        file.root.create_virtual_dataset(name, layout, fill)


def label(
    root: h5py.File, parts: Parts, receipts: Sequence[Arrays], facts: Mapping[str, str | Array]
) -> None:
    """Add the index of trains and the attributes. `facts` are the provenance, and ``skipped``."""
    ids, counts = trains_written(parts, receipts)
    provenance = dict(facts)
    index = {"trainId": ids, "count": counts, "skipped": np.asarray(provenance.pop("skipped"))}
    for name, array in index.items():
        array = storable(array)
        root.create_dataset(f"index/{name}", data=array.astype(file_dtype(array.dtype)))
    fields = {name: field for name, (_, field) in parts.fields.items()}
    for name, field in fields.items():
        attrs = root[name].attrs
        if field.units:
            attrs["units"] = field.units
        if field.modules is not None:
            attrs["modules"] = field.modules
        if field.dims is not None:
            attrs["dims"] = json.dumps(field.dims)
        if field.detector is not None:
            attrs["detector"] = field.detector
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


def trains_written(parts: Parts, receipts: Sequence[Arrays]) -> tuple[Array, Array]:
    """The IDs of the trains that have rows, and how many each has."""
    none = np.empty(0, np.int64)
    index = np.concatenate([none, *(receipt["index"] for receipt in receipts)])
    counts = np.concatenate([none, *(receipt["count"] for receipt in receipts)])
    return parts.ids[index], counts


def output_id(receipts: Sequence[Arrays]) -> str:
    """What tells the output of these very receipts from any other."""
    names = " ".join(str(receipt["name"]) for receipt in receipts)
    return hashlib.sha256(names.encode()).hexdigest()[:32]


def _count_rows(receipt: Arrays) -> int:
    return int(receipt["count"].sum())


def _rows_in(receipt: Arrays) -> Arrays:
    """The rows that a small share has handed back, by dataset."""
    return {key.removeprefix(ROWS): rows for key, rows in receipt.items() if key.startswith(ROWS)}


def _no_rows(parts: Parts, receipts: Sequence[Arrays]) -> Arrays:
    """An empty array for each dataset, which tells its shape and type."""
    empty = {}
    for name, (_, field) in parts.fields.items():
        empty[name] = storable(np.empty((0, *field.shape), field.dtype))
    with_rows = [receipt for receipt in receipts if _count_rows(receipt)]
    for name in parts.labels:
        # Work that a checkpoint of release 0.1.0 has kept may lack a label.
        if all(name in receipt["datasets"].tolist() for receipt in with_rows):
            empty[name] = storable(parts.ids[:0]) if name == "trainId" else np.empty(0, np.int64)
    for name, (_, field) in parts.fields.items():
        if any(MASKS + name in receipt["datasets"].tolist() for receipt in receipts):
            empty[MASKS + name] = np.empty((0, *field.shape), bool)
    return empty


def _literal(name: str) -> str:
    """In the name of a virtual source, ``%`` begins a pattern."""
    return name.replace("%", "%%")
