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

from ..functors.columns.recipe import is_ours, recipe_of
from ..functors.columns.source import Source
from ..functors.steps.step import Step

_OF_ONE_RUN = {"mask", "integrator", "distance", "wavelength", "energy", "modules", "field"}
# These calibrate a run, or bring the inputs of a scan into one form.
_STEPS_OF_ONE_RUN = {"Correct", "Mask", "Renamed", "Unpadded", "Flags", "SumOfSlots"}


def settings_of(sources: Iterable[Source]) -> list[str]:
    """A line for each region and each step, among these sources' own calls."""
    lines = set()
    for source in sources:
        keywords = getattr(source._build, "keywords", {})
        if "index" in keywords:
            lines.add(f"roi({_in_words(keywords['index'])})")
        if line := _call_of(keywords.get("function", keywords.get("kernel"))):
            lines.add(line)
    return sorted(lines)


def _call_of(function: object) -> str | None:
    """How a step was made, or the keywords that are bound to a function."""
    if isinstance(function, functools.partial):
        return f"{getattr(function.func, '__name__', '')}({_listed(function.keywords, {})})"
    if not isinstance(function, Step) or type(function).__name__ in _STEPS_OF_ONE_RUN:
        return None
    parameters = inspect.signature(type(function)).parameters
    # A user's own step has no recipe, but mostly keeps its arguments under their names.
    arguments = {name: vars(function).get(name) for name in parameters}
    if is_ours(type(function)) and (recipe := recipe_of(function)):
        arguments = dict(recipe.arguments)
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    return f"{type(function).__name__.lstrip('_')}({_listed(arguments, defaults)})"


def _listed(arguments: Mapping[str, object], defaults: Mapping[str, object]) -> str:
    listed = []
    for name in sorted(arguments.keys() - _OF_ONE_RUN):
        words = _in_words(arguments[name])
        if words and words != _in_words(defaults.get(name)):
            listed.append(f"{name}={words}")
    return ", ".join(listed)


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
        checksum = zlib.crc32(np.ascontiguousarray(value, np.int64).data)
        return f"<array of {value.shape}, checksum {checksum:08x}>"
    return ""
