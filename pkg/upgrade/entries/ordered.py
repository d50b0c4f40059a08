"""The classes whose entries were in an order of their own, and a function that gives them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ...functors.cache.cache import Cache
from ...functors.cache.columns import Cached
from ...functors.columns.bundle import Bundle
from ...functors.columns.source import Source
from ...functors.h5.dataset import NamedDataset
from ...functors.h5.live import LivePart
from ...write.write import Write


def _of_source(source: Source) -> dict[str, object]:
    if source._fixed is not None:
        return {"contents": source._fixed}
    return {"train_ids": source._ids, "step": source._build, "sources": source._parents}


def _of_bundle(bundle: Bundle) -> dict[str, object]:
    # A detector's gainStage follows from its other fields, and release 5be12cd had none.
    implied = {name for name in bundle.hidden if str(name).endswith("gainStage")}
    columns, hidden = bundle.columns, bundle.hidden
    if implied:
        columns = {name: column for name, column in columns.items() if name not in implied}
        hidden = hidden - implied
    return {
        "aliases": bundle.aliases,
        "columns": columns,
        "form": bundle.form,
        "gate": bundle.dropped,
        "hidden": hidden,
        "ids": bundle.ids,
        "lost": bundle.lost,
        "vacant": bundle.fields_unknown,
        "order": tuple(columns),
    }


def _of_dataset(part: NamedDataset) -> dict[str, object]:
    if isinstance(part, LivePart):
        state = part.__getstate__()  # This also flushes a file that is open for writing.
        if not part.on_disk:
            return {"values": state["dataset"]}
    return {"file": part.path, "dataset": part.name}


def _of_write(write: Write) -> dict[str, object]:
    names = {"path": write.path, "where": write.where, "compression": write.compression}
    return {**names, "fields": list(write.fields.items())}


ORDERED: Mapping[type, Callable[[Any], dict[str, object]]] = {
    Source: _of_source,
    Bundle: _of_bundle,
    NamedDataset: _of_dataset,
    Write: _of_write,
    Cache: lambda cache: {"source": cache.source, "version": cache.version},
    Cached: lambda column: {"source": column.cache_key, "field": column.name},
}
