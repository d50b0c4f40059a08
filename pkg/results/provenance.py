"""Where a result came from."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import json
from collections.abc import Iterable

from .._version import VERSION
from ..functors.columns.column import Column, walk
from ..functors.columns.source import Source

_LIBRARIES = ("numpy", "numba", "h5py", "extra_data", "xarray", "pyFAI")


def provenance(source: Source, columns: Iterable[Column]) -> dict[str, str]:
    """Attributes for a dataset: the files and versions as JSON, and the selection in words."""
    files = sorted({path for column in walk(columns) for path in column.files()})
    return {
        "files": json.dumps(files),
        "selection": repr(source).partition("\n")[0][1:-1],
        "versions": json.dumps({"trainmap": VERSION, **_versions()}),
    }


@functools.cache
def _versions() -> dict[str, str]:
    """Those of the installed libraries. Which are loaded by now differs between equal calls."""
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
