"""European XFEL runs, given as EXtra-data objects or by their path."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import cast

import numpy as np

from ...columns.bundle import Bundle
from ...columns.column import Column
from ...columns.field import Name
from ...errors import DataError
from ...functor import Functor
from ...runtime.arrays import Array
from .detector import IMAGE_EXTRAS, Detector, frame_labels
from .extra_types import (
    Component,
    ComponentKey,
    DataCollection,
    KeyData,
    OfSource,
    Selected,
    SourceData,
)
from .run_index import Key, Request, RunIndex


def open_run(path: str | os.PathLike[str]) -> Functor:
    """All the sources of a run's folder, or of one file, with suspect trains included."""
    path = Path(os.path.abspath(path))
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.glob("*.h5") if file.name.lower() != "overview.h5")
        if not files:
            raise DataError(f"{path} holds no .h5 files, so it is not a run.")
    index, ids = RunIndex.of_files([str(file) for file in files])
    return Functor._of(_nested(ids, index.keys(ids), {}), f"run {path.name}")


def from_extra_data(value: object, *, modules: int | Iterable[int] | None = None) -> Functor:
    """The functor of a ``DataCollection``, ``SourceData``, ``KeyData``, detector or its key."""
    if hasattr(value, "modno_to_keydata"):
        keyed = cast("ComponentKey", value)
        return _detector(keyed.det, keyed, modules)
    if hasattr(value, "modno_to_source"):
        return _detector(cast("Component", value), None, modules)
    if modules is not None:
        raise TypeError(
            "modules= applies to detectors, such as extra_data.components.AGIPD1M(run), "
            f"and not to a {type(value).__name__}."
        )
    if hasattr(value, "hdf5_data_path"):
        key = cast("KeyData", value)
        return Functor._of(_key(key), f"{key.source} {key.key}")
    if hasattr(value, "sel_keys"):
        source = cast("SourceData", value)
        return Functor._of(_source(source), source.source)
    if hasattr(value, "control_sources") and hasattr(value, "selection"):
        return Functor._of(_collection(cast("DataCollection", value)), "run")
    raise TypeError(
        f"A {type(value).__name__} has no trains of its own. Pass EXtra-data's run, one of its "
        "sources or keys, or a detector."
    )


def _request(value: OfSource, keys: Iterable[str] | None, extras: Iterable[str] = ()) -> Request:
    files = sorted({file.filename for file in value.files})
    listed = None if keys is None else sorted(keys)
    return Request(value.source, value.section, files, listed, list(extras))


def _read(value: Selected, requests: list[Request]) -> tuple[Array, dict[str, dict[str, Key]]]:
    ids = np.array(value.train_ids, np.uint64)
    return ids, RunIndex(requests).keys(ids, value.inc_suspect_trains)


def _sources(run: DataCollection, names: Iterable[str]) -> list[SourceData]:
    with warnings.catch_warnings():
        # The user has not asked for a legacy name by wrapping a run that has one.
        warnings.simplefilter("ignore", DeprecationWarning)
        return [run[name] for name in names]


def _key(value: KeyData) -> Bundle:
    # Without the mask, which steps would apply unasked: a key's values are EXtra-data's.
    image = value.index_group == "image"
    extras = {name: key for name, key in IMAGE_EXTRAS.items() if image and name != "mask"}
    ids, found = _read(value, [_request(value, [value.key], extras.values())])
    keys = found[value.source]
    hidden: dict[Name, Column] = {
        name: frame_labels(keys[key].column) if name.endswith("Id") else keys[key].column
        for name, key in extras.items()
        if key in keys
    }
    return Bundle(ids, {"data": keys[value.key].column, **hidden}, "bare", frozenset(hidden))


def _source(source: SourceData) -> Bundle:
    ids, found = _read(source, [_request(source, source.sel_keys)])
    columns: dict[Name, Column] = {key: one.column for key, one in found[source.source].items()}
    return Bundle(ids, columns, "sparse")


def _collection(run: DataCollection) -> Bundle:
    requests = [_request(one, one.sel_keys) for one in _sources(run, sorted(run.all_sources))]
    ids, found = _read(run, requests)
    # EXtra-data has no public list of aliases. Without one, fields keep their full names.
    return _nested(ids, found, getattr(run, "_aliases", {}))


def _nested(
    ids: Array, found: Mapping[str, Mapping[str, Key]], aliases: Mapping[str, Name]
) -> Bundle:
    """A whole run. An alias stands for a source, or for a ``(source, key)``."""
    columns: dict[Name, Column] = {
        (source, key): one.column for source, keys in found.items() for key, one in keys.items()
    }
    names: dict[Name, Name] = {}
    for alias, target in aliases.items():
        for spelling in sorted({alias, alias.replace("-", "_")}):
            source = target if isinstance(target, str) else target[0]
            for key in found.get(source, ()):
                for short in (key, key.removesuffix(".value")):
                    if isinstance(target, str):
                        names[spelling, short] = source, key
                    elif short == target[1]:
                        names[spelling] = source, key
    return Bundle(ids, columns, "nested", aliases=names)


def _detector(
    component: Component, keyed: ComponentKey | None, modules: int | Iterable[int] | None
) -> Functor:
    """Only the chosen modules' files are opened, so no other module can cause a refusal."""
    sources = _chosen(dict(sorted(component.modno_to_source.items())), modules)
    detector = Detector.of(component)
    key = detector.main if keyed is None else keyed.key
    extras = detector.extras(key).values()
    requests = [_request(one, [key], extras) for one in _sources(component.data, sources.values())]
    ids, found = _read(component.data, requests)
    stored = {number: found[source] for number, source in sources.items()}
    label = component.detector_name if keyed is None else f"{component.detector_name} {key}"
    return Functor._of(detector.bundle(ids, stored, key, keyed), label)


def _chosen(sources: dict[int, str], modules: int | Iterable[int] | None) -> dict[int, str]:
    if modules is None:
        return sources
    chosen = [modules] if isinstance(modules, int | np.integer) else list(modules)
    if not chosen or len(set(chosen)) < len(chosen) or not set(chosen) <= set(sources):
        raise ValueError(
            f"modules= must list some of the modules {list(sources)}, each once, not {chosen}."
        )
    return {int(number): sources[int(number)] for number in chosen}
