"""The regions and settings that made a result, in words. Results that differ in them do not pool.

A choice of trains or frames is no setting. Nor is what describes one run, such as its calibration.
"""

from __future__ import annotations

import functools
import inspect
import numbers
import zlib
from collections.abc import Iterable, Mapping

import numpy as np

from ..functors.columns.source import Source
from ..functors.steps.step import Step

_OF_ONE_RUN = {"constants", "mask", "distance", "wavelength", "energy", "field"}
_OF_ONE_RUN |= {"padding", "inverted", "units"}  # How a scan reads its I0 and its veto.


def settings_of(sources: Iterable[Source]) -> list[str]:
    """A line for each region and each step with settings, among these sources' own calls."""
    lines = set()
    for source in sources:
        keywords = getattr(source._build, "keywords", {})
        if "index" in keywords:
            lines.add(f"roi({_in_words(keywords['index'])})")
        name, arguments = _call_of(keywords.get("function", keywords.get("kernel")))
        listed = [
            f"{key}={words}"
            for key, value in arguments.items()
            if key not in _OF_ONE_RUN and value is not None and (words := _in_words(value))
        ]
        if listed:
            lines.add(f"{name}({', '.join(listed)})")
    return sorted(lines)


def _call_of(function: object) -> tuple[str, Mapping[str, object]]:
    """The name and the arguments of a step, or of a function with bound keywords."""
    if isinstance(function, functools.partial):
        return getattr(function.func, "__name__", "function"), function.keywords
    if isinstance(function, Step):
        names = inspect.signature(type(function)).parameters
        return type(function).__name__, {name: getattr(function, name, None) for name in names}
    return "", {}


def _in_words(value: object) -> str:
    """A number, text, slice or choice of pixels, or a collection of them. Others give ""."""
    if isinstance(value, numbers.Real):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, str):
        return repr(value)
    if value is Ellipsis:
        return "..."
    if isinstance(value, slice):
        parts = value.start or None, value.stop, None if value.step == 1 else value.step
        return ":".join(map(_in_words, parts)).removesuffix(":")
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_in_words(each)}" for key, each in value.items()) + "}"
    if isinstance(value, tuple | list):
        words = ", ".join(map(_in_words, value))
        return f"[{words}]" if len(words) < 200 else f"<checksum {zlib.crc32(words.encode()):08x}>"
    if isinstance(value, np.ndarray) and value.dtype.kind in "biu":
        checksum = zlib.crc32(np.ascontiguousarray(value, np.int64))
        return f"<array of {value.shape}, checksum {checksum:08x}>"
    return ""
