"""What the readers of geometry and mask files share."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from ..functors.errors import DataError
from ..functors.files.paths import refuse_special
from ..functors.files.text import read_text
from ..functors.h5.library import load_filters

if TYPE_CHECKING:
    import h5py

MOST_PIXELS = 1 << 26
_MOST_BYTES = 16 << 20


def library(module: str) -> ModuleType:
    """A module of pyFAI or fabio, or an error that says how to install them."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = "Geometry needs pyFAI and fabio: pip install 'trainmap[geometry]'."
        raise ImportError(message, name=error.name) from error


def file_and_location(name: str, what: str) -> tuple[str, str]:
    """Splits ``file.h5::/location``. The file must exist, and the location may be empty."""
    path, location = name, ""
    if not os.path.exists(name):
        path, _, location = name.partition("::")
    if not os.path.exists(path) or os.path.isdir(path):
        raise DataError(f"The {what} file {path} does not exist.")
    refuse_special(path)
    return path, location


def is_hdf5(path: str) -> bool:
    import h5py

    return bool(h5py.is_hdf5(path))


@contextlib.contextmanager
def open_hdf5(path: str) -> Iterator[h5py.File]:
    """An HDF5 file whose faults, such as a broken link, are errors that name it."""
    import h5py

    load_filters()
    try:
        with h5py.File(path, "r") as file:
            yield file
    except DataError:
        raise
    except (OSError, KeyError) as error:
        raise DataError(f"{path} cannot be read: {error}") from error


def text_of(path: str) -> str:
    """The text of a geometry file."""
    return read_text(path, _MOST_BYTES).replace("−", "-")


def number(text: str) -> float | None:
    """The finite number that this text spells, if any."""
    with contextlib.suppress(ValueError):
        if "_" not in text and math.isfinite(value := float(text)):
            return value
    return None
