"""Nested values as JSON and named arrays, so that they are stored without pickle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..runtime.arrays import Array, is_masked

MOST_NESTING = 50
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, arrays: dict[str, Array], depth: int = 0) -> Any:
    """JSON for a value: itself, or ``[kind, ...]``. Its arrays are added to `arrays`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if depth > MOST_NESTING:
        raise TypeError(f"it is nested more than {MOST_NESTING} levels deep")

    def inner(*items: Any) -> list[Any]:
        return [encode(item, arrays, depth + 1) for item in items]

    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, *inner(*value)]
    if type(value) is dict:
        return ["dict", *inner(*(part for pair in value.items() for part in pair))]
    if type(value) is complex:
        return ["complex", value.real, value.imag]
    if type(value) is bytes:
        return ["bytes", value.hex()]
    if is_masked(value):
        return ["masked", *inner(np.asarray(value), np.ma.getmaskarray(value))]
    if isinstance(value, np.generic):
        return ["scalar", *inner(np.asarray(value))]
    if type(value).__name__ == "DataArray":
        coords = {key: (c.dims, c.values, c.attrs) for key, c in value.coords.items()}
        return ["labelled", *inner(value.values, coords, value.dims, value.name, value.attrs)]
    if not isinstance(value, np.ndarray):
        raise TypeError(f"it holds a {type(value).__name__}")
    array = np.asarray(value)
    if array.dtype.hasobject:
        kind = "strings" if array.dtype.kind == "T" else "objects"
        return [kind, *inner(array.shape, *array.ravel().tolist())]
    arrays[name := str(len(arrays))] = array
    return ["array", name]


def decode(coded: Any, read: Callable[[str], Array]) -> Any:
    """The value that `encode` was given. `read` gives an array by its name."""
    if type(coded) is not list:
        return coded
    kind, parts = coded[0], [decode(part, read) for part in coded[1:]]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](parts)
    if kind in ("objects", "strings"):
        array = np.fromiter(parts[1:], object, len(parts) - 1).reshape(parts[0])
        return array.astype("T") if kind == "strings" else array
    makers: dict[str, Callable[..., Any]] = {
        "dict": lambda *flat: dict(zip(flat[::2], flat[1::2], strict=True)),
        "complex": complex,
        "bytes": bytes.fromhex,
        "masked": lambda data, mask: np.ma.MaskedArray(data, mask),
        "scalar": lambda array: array[()],
        "array": read,
        "labelled": _labelled,
    }
    return makers[kind](*parts)


def _labelled(*parts: Any) -> Any:
    import xarray

    return xarray.DataArray(*parts)
