"""European XFEL runs, given as EXtra-data objects or by their path."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from ...columns.bundle import Bundle
from ...columns.column import Column
from ...columns.field import Name
from ...columns.masks import mask_beside
from ...columns.source import reads_ahead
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
from .passed_over import passed_over
from .run_index import Key, Request, RunIndex
from .xgm import keys_beside, with_slots_described


def open_run(path: str | os.PathLike[str]) -> Functor:
    """All the sources of a run's folder, or of one file, with suspect trains included."""
    path = Path(os.path.abspath(path))
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.glob("*.h5") if file.name.lower() != "overview.h5")
        if not files:
            raise DataError(f"{path} holds no .h5 files, so it is not a run.")
    index, ids = RunIndex.of_files([str(file) for file in files])
    found = {source: with_slots_described(keys, None) for source, keys in index.keys(ids).items()}
    return Functor._of(_nested(ids, found, {}), f"run {path.name}")


@reads_ahead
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
        return _key(cast("KeyData", value))
    if hasattr(value, "sel_keys"):
        return _source(cast("SourceData", value))
    if hasattr(value, "control_sources") and hasattr(value, "selection"):
        return _collection(cast("DataCollection", value))
    raise TypeError(
        f"A {type(value).__name__} has no trains of its own. Pass EXtra-data's run, one of its "
        "sources or keys, or a detector."
    )


def _request(value: OfSource, keys: Iterable[str] | None, extras: Iterable[str] = ()) -> Request:
    files = sorted({file.filename for file in value.files})
    listed = None if keys is None else sorted(keys)
    beside = [*extras, *keys_beside(listed), *_mask_keys(listed)]
    return Request(value.source, value.section, files, listed, list(dict.fromkeys(beside)))


def _mask_keys(keys: Collection[str] | None) -> list[str]:
    """The keys that were not chosen, but would hold the masks of those that were."""
    groups = {key.partition(".")[0] for key in keys or ()} & {"image", "data"}
    return sorted({f"{group}.mask" for group in groups} - set(keys or ()))


def _masks_hidden(bundle: Bundle, masks: Collection[Name]) -> Bundle:
    """These fields were not chosen. They stay, hidden, where they are the masks of others."""
    chosen = [name for name in bundle.visible if name not in masks]
    used = {mask_beside(bundle, name) for name in chosen if masks}
    columns = {
        name: each for name, each in bundle.columns.items() if name not in masks or name in used
    }
    return dataclasses.replace(
        bundle, columns=columns, hidden=bundle.hidden | (set(masks) & set(columns))
    )


class _Found(NamedTuple):
    """The chosen trains, each source's keys on them, and the damaged files that they lack."""

    ids: Array
    keys: dict[str, dict[str, Key]]
    damaged: dict[str, str]

    def functor(self, bundle: Bundle, label: str) -> Functor:
        functor = Functor._of(bundle, label)
        functor._damaged = self.damaged
        return functor


def _read(
    value: Selected, requests: list[Request], family: Callable[[str], str] | None = None
) -> _Found:
    ids = np.array(value.train_ids, np.uint64)
    index = RunIndex(requests)
    found = index.keys(ids, value.inc_suspect_trains)
    keys = {one.source: with_slots_described(found[one.source], one.keys) for one in requests}
    return _Found(ids, keys, passed_over(index.files, ids, family))


def _run_of(aggregator: str) -> str:
    """``RAW-R0042`` for ``RAW-R0042-AGIPD03``."""
    return aggregator.rpartition("-")[0]


def _detector_of(aggregator: str) -> str:
    """``RAW-R0042-AGIPD`` for ``RAW-R0042-AGIPD03``."""
    return aggregator.rstrip("0123456789")


def _sources(run: DataCollection, names: Iterable[str]) -> list[SourceData]:
    with warnings.catch_warnings():
        # The user has not asked for a legacy name by wrapping a run that has one.
        warnings.simplefilter("ignore", DeprecationWarning)
        return [run[name] for name in names]


def _key(value: KeyData) -> Functor:
    image = value.index_group == "image"
    extras = {name: key for name, key in IMAGE_EXTRAS.items() if image and name != "mask"}
    found = _read(value, [_request(value, [value.key], extras.values())])
    keys = found.keys[value.source]
    hidden: dict[Name, Column] = {
        name: frame_labels(keys[key].column) if name.endswith("Id") else keys[key].column
        for name, key in extras.items()
        if key in keys
    }
    columns = {"data": keys[value.key].column, **hidden}
    for key in set(_mask_keys([value.key])) & set(keys):
        columns["mask"] = keys[key].column
    bundle = _masks_hidden(Bundle(found.ids, columns, "bare", frozenset(hidden)), ["mask"])
    return found.functor(bundle, f"{value.source} {value.key}")


def _source(source: SourceData) -> Functor:
    found = _read(source, [_request(source, source.sel_keys)])
    keys = found.keys[source.source]
    columns: dict[Name, Column] = {key: one.column for key, one in keys.items()}
    bundle = _masks_hidden(Bundle(found.ids, columns, "sparse"), _mask_keys(source.sel_keys))
    return found.functor(bundle, source.source)


def _collection(run: DataCollection) -> Functor:
    requests = [_request(one, one.sel_keys) for one in _sources(run, sorted(run.all_sources))]
    found = _read(run, requests, family=_run_of)
    # EXtra-data has no public list of aliases. Without one, fields keep their full names.
    bundle = _nested(found.ids, found.keys, getattr(run, "_aliases", {}))
    masks = {(one.source, key) for one in requests for key in _mask_keys(one.keys)}
    return found.functor(_masks_hidden(bundle, masks), "run")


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
    found = _read(component.data, requests, family=_detector_of if modules is None else None)
    stored = {number: found.keys[source] for number, source in sources.items()}
    label = component.detector_name if keyed is None else f"{component.detector_name} {key}"
    return found.functor(detector.bundle(found.ids, stored, key, keyed), label)


def _chosen(sources: dict[int, str], modules: int | Iterable[int] | None) -> dict[int, str]:
    if modules is None:
        return sources
    chosen = [modules] if isinstance(modules, int | np.integer) else list(modules)
    if not chosen or len(set(chosen)) < len(chosen) or not set(chosen) <= set(sources):
        raise ValueError(
            f"modules= must list some of the modules {list(sources)}, each once, not {chosen}."
        )
    return {int(number): sources[int(number)] for number in chosen}
