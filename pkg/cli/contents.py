"""What an input holds and how it is stored, as facts and in words."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import trainmap as tm

from ..functors.columns.column import Column, walk
from ..functors.columns.field import Name
from ..functors.columns.stored import Stored
from ..functors.h5.dataset import NamedDataset
from ..functors.h5.files import opened
from ..functors.h5.names import _MOST_LISTED, _listing
from ..functors.h5.stack import Stack
from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import format_bytes
from ..functors.runtime.workspace import Workspace
from .display import Answer, counted, printable, table
from .inputs import Input

# A part of the JSON document.
Facts = dict[str, Any]
# The first and the last ID of consecutive trains.
Span = tuple[int | str, int | str]

_GAPS_SHOWN = 3


def describe(found: Input, every_key: bool) -> Answer:
    flags = found.flags
    facts: Facts = {"kind": found.kind, "files": len(found.files)}
    paths = flags.paths if len(flags.paths) <= 3 else [*flags.paths[:3], "..."]
    lines = [f"{' '.join(paths)}: {_KINDS[found.kind]}"]
    if found.kind in ("run", "hdf5"):
        lines[0] += f", {counted(len(found.files), 'file')}"
    with Workspace():
        if found.kind == "hdf5" and flags.dataset is None:
            facts["fields"] = list(_datasets(found.files[0]))
            if len(found.files) > 1:
                lines.append(f"datasets of {found.files[0]}; --dataset follows one through all")
            if len(facts["fields"]) >= _MOST_LISTED:
                lines.append(f"only the first {_MOST_LISTED:,} datasets are listed")
        else:
            source = tm.trains(found.run.data) if found.kind == "run" else found.main()
            facts |= _trains(source.train_ids)
            lines.append(_trains_in_words(facts))
            facts["fields"] = list(_fields(source, every=every_key or found.kind != "run"))
    if found.kind == "run":
        run = found.run
        named = {"detectors": list(run.detectors), "xgms": run.xgms, "motors": run.motors}
        facts |= named | {"damaged": run.damaged}
        lines += [f"{kind}: {'  '.join(names)}" for kind, names in named.items() if names]
        lines += [f"damaged: {reason}" for reason in run.damaged.values()]
    text = "\n".join(map(printable, lines))
    return Answer(facts, f"{text}\n\n{_table(facts['fields'])}")


_KINDS = {
    "run": "European XFEL run",
    "hdf5": "HDF5",
    "zarr": "Zarr store",
    "chunks": "chunk store",
}


def _spans(ids: Array) -> list[Span]:
    """The first and last ID of each run of consecutive ones."""
    if not len(ids) or ids.dtype.kind not in "iu":
        return [(each, each) for each in ids.tolist()]
    ends = (np.diff(ids) != 1).nonzero()[0]
    firsts, lasts = ids[np.append(0, ends + 1)], ids[np.append(ends, -1)]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def _gaps_in_words(spans: list[Span]) -> str:
    shown = [f"{a}" if a == b else f"{a}-{b}" for a, b in spans[:_GAPS_SHOWN]]
    if len(spans) > _GAPS_SHOWN:
        shown.append("...")
    return ", ".join(shown)


def _trains(ids: Array) -> Facts:
    ordered = np.unique(ids)
    spans = _spans(ordered) if ids.dtype.kind in "iu" else []
    gaps = [(int(one[1]) + 1, int(other[0]) - 1) for one, other in itertools.pairwise(spans)]
    first, last = ordered[[0, -1]].tolist() if len(ids) else (None, None)
    return {"trains": len(ids), "first_train": first, "last_train": last, "gaps": gaps}


def _trains_in_words(facts: Facts) -> str:
    text = counted(facts["trains"], "train")
    if facts["trains"]:
        text += f", IDs {facts['first_train']} to {facts['last_train']}"
    return text + (f", without {_gaps_in_words(facts['gaps'])}" if facts["gaps"] else "")


def _fields(source: tm.Functor, every: bool) -> Iterator[Facts]:
    columns = source._bind().columns
    # In a run, each source is shown by its largest key, which should not be a timestamp.
    largest: dict[str, Name] = {}
    for name in sorted(columns, key=lambda name: (_is_timestamp(name), -_size(columns[name]))):
        largest.setdefault(name[0], name)
    for name, column in columns.items():
        if every or largest[name[0]] == name:
            counts = np.ones(len(source), int) if column.counts is None else column.counts
            yield {
                "name": name if isinstance(name, str) else ",".join(name),
                "trains": np.count_nonzero(counts),
                "gaps": _spans(source.train_ids[counts == 0]),
                "rows": counts.sum(),
                "shape": column.field.shape,
                "dtype": str(column.field.dtype),
                "units": column.field.units,
                "bytes": _size(column),
            } | storage_of(column)


def _is_timestamp(name: Name) -> bool:
    return name[-1].endswith(".timestamp")


def _size(column: Column) -> int:
    return 0 if column.counts is None else int(column.counts.sum()) * column.field.nbytes


def stacks(column: Column) -> Iterator[tuple[Stored, Stack]]:
    """The HDF5 datasets behind a column."""
    for each in walk([column]):
        if isinstance(each, Stored):
            store = getattr(each.store, "trains", each.store)
            if isinstance(store, Stack):
                yield each, store


def storage_of(column: Column) -> Facts:
    """Describing a file lists its chunks, so the first and the last stand for all."""
    parts: list[NamedDataset] = []
    for _, stack in stacks(column):
        filled = [part for part, rows in zip(stack.parts, stack.lengths, strict=True) if rows]
        parts += dict.fromkeys(filled[:1] + filled[-1:])
    return _storage(part.describe() for part in parts)


def _storage(described: Iterable[Facts]) -> Facts:
    """How the parts are stored. One that the fast reader declines speaks for all."""
    part = min(described, key=lambda part: bool(part["direct"]), default={})
    found = {key: part.get(key) for key in ("layout", "chunks", "filters", "reason")}
    return found | {"fast": part.get("direct")}


def _datasets(path: str) -> Iterator[Facts]:
    import h5py

    with opened(path) as file:
        for name in sorted(_listing(file, "/")):
            found: Facts = {"name": name}
            try:
                node = file[name]
                if not isinstance(node, h5py.Dataset):
                    continue
                found |= {"shape": node.shape, "dtype": str(node.dtype), "bytes": node.nbytes}
                if node.shape:
                    found |= {"rows": node.shape[0], "shape": node.shape[1:]}
                    found |= _storage(Stack([(path, name)]).describe())
            except (KeyError, OSError, TypeError, RuntimeError) as error:
                reason = error if isinstance(error, tm.DataError) else "it is missing or damaged"
                found |= {"fast": False, "reason": str(reason)}
            yield found


def _table(fields: list[Facts]) -> str:
    def stored(field: Facts) -> str:
        chunks = field.get("chunks")
        layout = f"chunks {_shape(chunks)}" if chunks else field.get("layout")
        return " + ".join(filter(None, [layout, *(field.get("filters") or ())]))

    def fast(field: Facts) -> str:
        return {True: "yes", None: ""}.get(field.get("fast"), f"no: {field.get('reason')}")

    columns: dict[str, Callable[[Facts], str]] = {
        "name": lambda field: field["name"],
        "trains": lambda field: f"{field['trains']:,}" if "trains" in field else "",
        "rows": lambda field: f"{field['rows']:,}" if "rows" in field else "",
        "row": lambda field: f"{_shape(field.get('shape'))} {field.get('dtype', '')}".strip(),
        "size": lambda field: format_bytes(field["bytes"]) if "bytes" in field else "",
        "storage": stored,
        "fast reader": fast,
        "gaps": lambda field: _gaps_in_words(field.get("gaps", [])),
    }
    cells = {title: [cell(field) for field in fields] for title, cell in columns.items()}
    cells = {title: column for title, column in cells.items() if any(column)}
    align = "".join(">" if title in ("trains", "rows", "size") else "<" for title in cells)
    rows = list(zip(*cells.values(), strict=True))
    return table(list(cells), rows, align) if cells else "no datasets"


def _shape(shape: Iterable[int] | None) -> str:
    return "x".join(map(str, shape or ()))
