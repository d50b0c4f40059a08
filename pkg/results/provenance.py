"""Where a result came from."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import json
import os
from collections.abc import Iterable

from .._version import VERSION
from ..functors.cache.columns import Cached
from ..functors.columns.ancestry import ancestry, files_of, has_local_ids, runs_of, stored_columns
from ..functors.columns.column import Column
from ..functors.columns.source import Source
from ..functors.columns.stored import Stored
from ..functors.h5.stack import Stack
from .overlap import EVERYWHERE, describe_trains
from .settings import settings_of

_LIBRARIES = ("numpy", "numba", "h5py", "extra_data", "xarray", "pyFAI")


def provenance(source: Source, columns: Iterable[Column]) -> dict[str, str]:
    """Attributes for a dataset: the selection in words, and all else as JSON."""
    return {
        "files": json.dumps(sorted(files_of(source, columns))),
        "selection": repr(source).partition("\n")[0][1:-1],
        "settings": json.dumps(settings_of(ancestry(source))),
        "train_ids": describe_trains(source.train_ids[source._present], _scopes(source)),
        "versions": json.dumps({"trainmap": VERSION, **_versions()}),
    }


def _scopes(source: Source) -> list[str]:
    """Where a source's IDs name a train: in a run, in a dataset, or everywhere."""
    columns = stored_columns(source)
    # A cache that was opened without its source has noted what that would tell.
    caches = [column.blocks.manifest for column in columns if isinstance(column, Cached)]
    if not has_local_ids(source) and not any(each.get("has_local_ids") for each in caches):
        runs = runs_of({path for column in columns for path in column.files()})
        return sorted(f"run {number}" for number in runs) or [EVERYWHERE]
    scopes = set()
    for column in columns:
        if isinstance(column, Stored) and isinstance(column.store, Stack):
            # Two datasets of one file are two series of rows.
            parts = column.store.parts
            scopes |= {f"{os.path.realpath(part.path)}:{part.name.lstrip('/')}" for part in parts}
        else:
            scopes |= set(map(os.path.realpath, column.files()))
    return sorted(scopes)


@functools.cache
def _versions() -> dict[str, str]:
    """Those of the installed libraries. Which are loaded by now differs between equal calls."""
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
