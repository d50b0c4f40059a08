"""Putting xarrays of constants into the order (stage, cell, module, slow scan, fast scan)."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from ..pixels import Array, compact
from .layout import STAGES

if TYPE_CHECKING:
    import xarray

_ORDER = ("stage", "cell", "module", "slow_scan", "fast_scan")
# Other names for these, as EXtra, results of `tm.reduce` and `Constants.to_result` have them.
_ALIASES = {"gain": "stage", "gainStage": "stage", "boundary": "stage", "cellId": "cell"}


class Ordered(NamedTuple):
    """The arguments of `Constants`, with plain arrays in place of xarrays."""

    offset: ArrayLike
    others: Mapping[str, ArrayLike | None]
    cells: ArrayLike | None
    modules: Sequence[int] | None


def in_order(
    offset: ArrayLike,
    others: Mapping[str, ArrayLike | None],
    cells: ArrayLike | None,
    modules: Sequence[int] | None,
) -> Ordered:
    """Order the offset's axes, and give the other arrays its axes, cells and modules."""
    if _is_labelled(offset):
        named = _named(offset, "offset")
        for dim in ("cell", "module"):  # Selecting a single one leaves its label behind.
            if dim in named.coords and dim not in named.dims:
                named = named.expand_dims(dim)
        image = [dim for dim in named.dims if dim not in _ORDER]
        image += [dim for dim in _ORDER[3:] if dim in named.dims]
        dims = ["stage", "cell", *(["module"] if "module" in named.dims else []), *image]
        cells = _agreed(named, "cell", cells)
        modules = _agreed(named, "module", modules)
        offset = _plain(named, dims, "offset")
    else:
        dims = _dims_of_plain(np.ndim(offset), has_modules=modules is not None)

    ordered = dict(others)
    for name, values in others.items():
        if _is_labelled(values):
            named = _named(values, name)
            named = _at_labels(named, "cell", cells, name)
            named = _at_labels(named, "module", modules, name)
            ordered[name] = _plain(named, dims, name)
    return Ordered(offset, ordered, cells, modules)


def _is_labelled(values: object) -> TypeGuard[xarray.DataArray]:
    """Whether this is an xarray with a dimension whose name tells what it is."""
    module = sys.modules.get("xarray")
    if module is None or not isinstance(values, module.DataArray):
        return False
    return any(dim in _ORDER or dim in _ALIASES for dim in values.dims)


def _named(array: xarray.DataArray, name: str) -> xarray.DataArray:
    """The array with this module's names for its dimensions, and its stages in their order."""
    dims = [_ALIASES.get(str(dim), dim) for dim in array.dims]
    if len(dims) > 2 and _stand_in_order(dims):
        dims[:2] = _ORDER[:2]  # The first two are these, whatever their names.
    unnamed = [dim for dim in dims if dim not in _ORDER]
    image_axes = len(unnamed) + len(set(dims) & set(_ORDER[3:]))
    if len(set(dims)) < len(dims) or (image_axes > 2 and dims[:2] != [*_ORDER[:2]]):
        raise ValueError(
            f"The dimensions {array.dims} of {name} do not tell which is which. Rename them to "
            "gain, cell, module, slow_scan and fast_scan."
        )
    renamed = {old: new for old, new in zip(array.dims, dims, strict=True) if old != new}
    array = array.drop_vars(list(renamed.values()), errors="ignore").rename(renamed)
    if "stage" not in array.indexes or array["stage"].dtype.kind not in "iu":
        return array

    stages = array["stage"].values.tolist()
    if set(stages) <= set(range(STAGES)) and sorted(stages) != [*range(len(stages))]:
        raise ValueError(
            f"{name} has the gain stages {stages}, but stages count from 0 without a gap. Fill "
            "in the others as NaN, with reindex()."
        )
    return array if stages == sorted(stages) else array.sortby("stage")


def _stand_in_order(dims: Sequence[Hashable]) -> bool:
    """Whether every known name is where a plain array has that axis, and not only a frame's."""
    if dims[0] in _ORDER[1:] or dims[1] in (_ORDER[0], *_ORDER[2:]):
        return False
    return not set(dims[2:]) & set(_ORDER[:2])


def _dims_of_plain(ndim: int, has_modules: bool) -> list[Hashable]:
    dims: list[Hashable] = ["stage", "cell"]
    if has_modules or ndim == len(_ORDER):
        dims.append("module")
    image_axes = ndim - len(dims)
    if image_axes == 2:
        return [*dims, *_ORDER[3:]]
    return [*dims, *(f"dim_{axis}" for axis in range(image_axes))]


def _labels(array: xarray.DataArray, dim: str) -> list[int] | None:
    """The numbers along a dimension, if it has any."""
    if dim not in array.indexes or array[dim].dtype.kind not in "iuf":
        return None
    values = array[dim].values
    if (values != np.rint(values)).any():
        raise ValueError(f"The labels of {dim} must be whole numbers, not {values}.")
    return [int(value) for value in values]


def _agreed(
    offset: xarray.DataArray, dim: str, given: ArrayLike | Sequence[int] | None
) -> list[int] | None:
    """The offset's cells or modules, by its labels and by the argument."""
    own = _labels(offset, dim)
    if given is None:
        if own is None and dim in offset.indexes:
            raise ValueError(
                f"The offset's {dim}s are labelled {offset[dim].values[:3].tolist()}, ... Label "
                f"them by number, or pass {dim}s=."
            )
        return own
    stated: list[int] = np.asarray(given).tolist()
    if own is not None and own != stated:
        raise ValueError(f"The offset is labelled with the {dim}s {own}, but {dim}s= is {stated}.")
    return stated


def _at_labels(
    array: xarray.DataArray, dim: str, wanted: ArrayLike | Sequence[int] | None, name: str
) -> xarray.DataArray:
    """Those cells or modules of an array that the offset has, in the same order."""
    own = _labels(array, dim)
    if own is None:
        return array
    if wanted is None:
        # An offset without labels has the cells from 0 on, and its modules in rising order.
        if own == (sorted(own) if dim == "module" or len(own) == 1 else [*range(len(own))]):
            return array
        raise ValueError(f"{name} has the {dim}s {own}. Say which the offset has, with {dim}s=.")
    numbers = np.asarray(wanted).reshape(-1).tolist()
    if own == numbers:
        return array
    places = {number: place for place, number in enumerate(own)}
    if len(places) < len(own):
        raise ValueError(f"{name} has some of its {dim}s twice: {own}.")
    if lacking := [number for number in numbers if number not in places]:
        raise ValueError(f"{name} lacks the {dim}s {lacking}, which the offset has.")
    return array.isel({dim: [places[number] for number in numbers]})


def _plain(array: xarray.DataArray, dims: Sequence[Hashable], name: str) -> Array:
    """The values with these axes, which have length 1 where the array lacks them."""
    foreign = [dim for dim in array.dims if dim not in dims]
    absent = [dim for dim in dims if dim not in array.dims]
    if foreign:
        # Image axes that one of the arrays does not name can only go by their order.
        image = [dim for dim in dims if dim not in _ORDER[:3]]
        are_unnamed = not (set(foreign) & set(_ORDER) and set(image) & set(_ORDER))
        if not are_unnamed or "module" in foreign or len(foreign) != len(image):
            raise ValueError(f"{name} has the dimensions {array.dims}, but the offset {(*dims,)}.")
        foreign.sort(key=lambda dim: _ORDER.index(dim) if dim in _ORDER else 0)
        array = array.rename(dict(zip(foreign, image, strict=True)))
        absent = [dim for dim in absent if dim not in image]
    values: Array = (
        array.drop_vars(absent, errors="ignore").expand_dims(absent).transpose(*dims).values
    )
    # The loops read one cell's pixels side by side, so another order is copied once here.
    image_axes = len(set(dims) - set(_ORDER[:3]))
    once = compact(values)
    if once.size and not once[(0,) * (once.ndim - image_axes)].flags.c_contiguous:
        return np.broadcast_to(np.ascontiguousarray(once), values.shape)
    return values
