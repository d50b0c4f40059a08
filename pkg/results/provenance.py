"""Where a result came from."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable

from .._version import VERSION
from ..functors.columns.column import Column, walk
from ..functors.columns.source import Source

_LIBRARIES = ("numpy", "numba", "h5py", "extra_data", "xarray", "pyFAI")


def provenance(source: Source, columns: Iterable[Column]) -> dict[str, str]:
    """Attributes for a dataset: the files and versions as JSON, and the selection in words."""
    files = sorted({path for column in walk(columns) for path in column.files()})
    loaded = {name: sys.modules[name] for name in _LIBRARIES if name in sys.modules}
    versions = {name: str(getattr(module, "__version__", "")) for name, module in loaded.items()}
    return {
        "files": json.dumps(files),
        "selection": repr(source).partition("\n")[0][1:-1],
        "versions": json.dumps({"trainmap": VERSION, **versions}),
    }
