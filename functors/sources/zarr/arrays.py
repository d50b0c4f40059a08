"""What a Zarr array's metadata says, and errors that name the array."""

from __future__ import annotations

import base64
import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from ...columns.field import Field
from ...errors import DataError
from ..packed import Packing, packing_of

if TYPE_CHECKING:
    from zarr import Array as ZarrArray
    from zarr import Group

METADATA = ("zarr.json", ".zarray", ".zgroup")


def zarr_library() -> ModuleType:
    try:
        return importlib.import_module("zarr")
    except ImportError as error:
        message = "tm.zarr() needs the zarr package: pip install 'trainmap[zarr]'."
        raise ImportError(message, name="zarr") from error


def address_of(node: ZarrArray | Group) -> str:
    return str(node.store_path).removeprefix("file://")


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Each codec has errors of its own.
        raise DataError(
            f"Cannot read {what}: it is damaged, or not Zarr ({type(error).__name__}: {error})."
        ) from error


def meaning(array: ZarrArray) -> tuple[object, ...]:
    """All that a source has learnt from an array's metadata, but for its length."""
    return (
        array.shape[1:],
        native_dtype(array),
        repr(packing_of_array(array)),
        repr(array.attrs.get("units")),
    )


def packing_of_array(array: ZarrArray) -> Packing:
    attributes = dict(array.attrs)
    fill = attributes.get("_FillValue")
    if isinstance(fill, str) and array.dtype.kind == "f":  # As xarray writes a float in version 3.
        with reading(address_of(array)):
            attributes["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")
    # In version 2, xarray marks missing values with the array's own fill value. Other writers
    # leave that at 0, and mean nothing by it.
    by_xarray = array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes
    fill = array.metadata.fill_value
    if by_xarray and fill is not None and (fill != 0 or packing_of(attributes, array.dtype)):
        attributes["_FillValue"] = fill
    return packing_of(attributes, array.dtype)


def native_dtype(array: ZarrArray) -> np.dtype[np.generic]:
    dtype: np.dtype[np.generic] = np.dtype(array.dtype)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def field_of(array: ZarrArray, framed: bool) -> Field:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    named = names and len(names) == array.ndim and all(names)
    units = array.attrs.get("units")
    return Field(
        array.shape[1:],
        native_dtype(array),
        framed,
        units=units if isinstance(units, str) else None,
        dims=tuple(names[1:]) if named else None,
    )
