"""What the readers of ``.poni`` and ``.geom`` files share.

pyFAI and EXtra-geom pass over a line that they do not understand, and then use a default, such as
a distance of 1 m. So the lines are read here first, and handed on in the spelling that they know.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import tempfile
from collections.abc import Iterator
from types import ModuleType

import trainmap as tm

from ...functors.files.text import read_text

_MOST_BYTES = 16 << 20

Settings = dict[str, str]


def library(module: str) -> ModuleType:
    """A module of pyFAI or EXtra-geom, or an error that says how to install them."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = "Geometry needs pyFAI and EXtra-geom: pip install 'trainmap[geometry]'."
        raise ImportError(message, name=error.name) from error


def text_of(path: str) -> str:
    """The text of a geometry file."""
    if not os.path.exists(path) or os.path.isdir(path):
        raise tm.DataError(f"The geometry file {path} does not exist.")
    return read_text(path, _MOST_BYTES).replace("−", "-")


@contextlib.contextmanager
def handed_on(text: str, path: str, reader: str) -> Iterator[str]:
    """A temporary file for a library that only takes paths. Its errors name the user's file."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(text)
        file.flush()
        try:
            yield file.name
        except Exception as error:  # The parsers raise whatever they run into.
            cause = f"{type(error).__name__}: {error}".replace(file.name, path)
            raise tm.DataError(f"{path} is no {reader} ({cause[:300]}).") from error


def number(text: str) -> float | None:
    """The finite number that this text spells, if any."""
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    return None
