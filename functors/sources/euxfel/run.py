"""European XFEL runs, given as EXtra-data objects or by their path."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...columns.bundle import Bundle
from ...columns.column import Column
from ...columns.field import Name
from ...errors import DataError
from ...functor import Functor
from ...runtime.arrays import Array
from .detector import IMAGE_EXTRAS, Detector, frame_labels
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


def from_extra_data(value: Any, *, modules: Any = None) -> Functor:
    """The functor of a ``DataCollection``, ``SourceData``, ``KeyData``, detector or its key."""
    if hasattr(value, "modno_to_source") or hasattr(value, "modno_to_keydata"):
        return _detector(value, modules)
    if modules is not None:
        raise TypeError(
            "modules= applies to detectors, such as extra_data.components.AGIPD1M(run), "
            f"and not to a {type(value).__name__}."
        )
    if hasattr(value, "hdf5_data_path"):
        return Functor._of(_key(value), f"{value.source} {value.key}")
    if hasattr(value, "sel_keys"):
        ids, found = _read(value, [_request(value, value.sel_keys)])
        columns: dict[Name, Column] = {key: one.column for key, one in found[value.source].items()}
        return Functor._of(Bundle(ids, columns, "sparse"), value.source)
    if hasattr(value, "control_sources") and hasattr(value, "selection"):
        return Functor._of(_collection(value), "run")
    raise TypeError(
        f"A {type(value).__name__} has no trains of its own. Pass EXtra-data's run, one of its "
        "sources or keys, or a detector."
    )


def _request(value: Any, keys: Iterable[str] | None, extras: Iterable[str] = ()) -> Request:
    files = sorted({file.filename for file in value.files})
    listed = None if keys is None else sorted(keys)
    return Request(value.source, value.section, files, listed, list(extras))


def _read(value: Any, requests: list[Request]) -> tuple[Array, dict[str, dict[str, Key]]]:
    ids = np.array(value.train_ids, np.uint64)
    return ids, RunIndex(requests).keys(ids, value.inc_suspect_trains)


def _sources(run: Any, names: Iterable[str]) -> list[Any]:
    with warnings.catch_warnings():
        # The user has not asked for a legacy name by wrapping a run that has one.
        warnings.simplefilter("ignore", DeprecationWarning)
        return [run[name] for name in names]


def _key(value: Any) -> Bundle:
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


def _collection(run: Any) -> Bundle:
    requests = [_request(one, one.sel_keys) for one in _sources(run, sorted(run.all_sources))]
    ids, found = _read(run, requests)
    # EXtra-data has no public list of aliases. Without one, fields keep their full names.
    return _nested(ids, found, getattr(run, "_aliases", {}))


def _nested(
    ids: Array, found: Mapping[str, Mapping[str, Key]], aliases: Mapping[str, Any]
) -> Bundle:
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


def _detector(value: Any, modules: Any) -> Functor:
    keyed = hasattr(value, "modno_to_keydata")
    component = value.det if keyed else value
    sources = dict(sorted(component.modno_to_source.items()))
    if modules is not None:
        chosen = [modules] if isinstance(modules, int | np.integer) else list(modules)
        if not chosen or len(set(chosen)) < len(chosen) or not set(chosen) <= set(sources):
            raise ValueError(
                f"modules= must list some of the modules {list(sources)}, each once, not {chosen}."
            )
        sources = {int(number): sources[number] for number in chosen}
    detector = Detector.of(component)
    key = value.key if keyed else detector.main
    extras = detector.extras(key).values()
    requests = [_request(one, [key], extras) for one in _sources(component.data, sources.values())]
    ids, found = _read(component.data, requests)
    stored = {number: found[source] for number, source in sources.items()}
    bundle = detector.bundle(ids, stored, key, value if keyed else None)
    return Functor._of(bundle, component.detector_name + f" {key}" * keyed)
