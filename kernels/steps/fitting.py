"""Matching constants to the modules and cells of the data, without copying them."""

from __future__ import annotations

import math

import numpy as np

import trainmap as tm

from ...functors.columns.field import recorded_places
from ...functors.sources.euxfel.models import number_in_name
from ..constants.constants import Constants
from ..pixels import Array, compact, shown
from .gain_tables import FittedConstants

# These detectors always have 16 modules, numbered from 0. A JUNGFRAU may have any number.
_SIXTEEN_MODULES = ("agipd", "dssc", "lpd", "lpd-parallel")
_MOST_RUNS_LISTED = 12
# A JUNGFRAU module has 2 by 4 chips. The pixels where they meet are two or four times as large.
_JUNGFRAU_MODULE = (512, 1024)
_LARGE_ROWS, _LARGE_COLUMNS = [255, 256], [255, 256, 511, 512, 767, 768]


def fitted(constants: Constants, pixels: tm.Field, *, with_thresholds: bool) -> FittedConstants:
    """The constants for these frames. It is a DataError if they are those of others."""
    places = _module_places(constants, pixels)
    modules = slice(None)
    if places is not None:
        # Dask and MPI send a step to each worker, so it holds little more than its modules.
        modules = slice(min(places), max(places) + 1)
        places = tuple(place - modules.start for place in places)

    def view(array: Array) -> Array:
        if array.shape[2] > 1:
            array = array[:, :, modules]
        if array.ndim - 2 < len(pixels.shape):
            return array[:, :, None]
        if array.ndim - 2 > len(pixels.shape):
            return array[:, :, 0]
        return array

    everywhere = (1,) * constants.offset.ndim
    gain = np.ones(everywhere, np.float32) if constants.gain is None else constants.gain
    mask = np.zeros(everywhere, np.uint32) if constants.mask is None else constants.mask
    thresholds = None
    if with_thresholds and constants.thresholds is not None:
        thresholds = view(constants.thresholds)
    return FittedConstants(view(constants.offset), view(gain), view(mask), thresholds, places)


def numbers_in_sources(pixels: tm.Field) -> tuple[int, ...] | None:
    """The modules as constants number them, which JUNGFRAU's ``first_modno=`` does not change."""
    if pixels.modules is None or pixels.detector != "jungfrau" or not pixels.module_sources:
        return pixels.modules
    return tuple(number_in_name(pixels.module_sources[number]) for number in pixels.modules)


def _numbered_like(own: tuple[int, ...] | None, pixels: tm.Field) -> tuple[int, ...] | None:
    """The data's modules in the numbers of the constants' `own`."""
    if own is not None and pixels.detector == "jungfrau":
        in_sources = set(map(number_in_name, pixels.module_sources.values()))
        if set(own) <= set(pixels.module_sources) and not set(own) <= in_sources:
            return pixels.modules  # Only the new numbers fit them.
    return numbers_in_sources(pixels)


def large_jungfrau_pixels(pixels: tm.Field) -> Array | None:
    """Flags for the last axes of these frames, unless they are no part of a whole module."""
    large = np.zeros(_JUNGFRAU_MODULE, bool)
    large[_LARGE_ROWS] = large[:, _LARGE_COLUMNS] = True
    if pixels.shape[-2:] == _JUNGFRAU_MODULE:
        return large
    shape, places = recorded_places(pixels) or ((), 0)
    if shape[-2:] != _JUNGFRAU_MODULE:
        return None
    return np.asarray(large.reshape(-1)[places % large.size])


def _module_places(constants: Constants, pixels: tm.Field) -> tuple[int, ...] | None:
    """Where the data's modules are in the constants, unless they are the same."""
    shape, own = constants.offset.shape[2:], constants.modules
    theirs = _numbered_like(own, pixels)
    has_some_of_sixteen = pixels.detector in _SIXTEEN_MODULES and 0 < len(theirs or ()) < 16
    if own is None and has_some_of_sixteen and shape == (16, *pixels.shape[1:]):
        own = tuple(range(16))  # Unlabelled constants of the whole detector.
    if own is not None and theirs is not None:
        if set(theirs) <= set(own) and shape[1:] == pixels.shape[1:]:
            return None if own == theirs else tuple(own.index(number) for number in theirs)
    elif shape == pixels.shape or (1, *shape) == pixels.shape or shape == (1, *pixels.shape):
        return None
    modules = "" if constants.modules is None else f" with the modules {list(constants.modules)}"
    renumbered = "" if theirs == pixels.modules else f", whose sources are numbered {theirs}"
    raise tm.DataError(
        f"The constants have frames of shape {shape}{modules}, but the data has {shown(pixels)}"
        f"{renumbered}. Use the constants of these modules, or leave out the others with modules=."
    )


def measured_stages(offset: Array) -> list[bool]:
    """For each stage, whether it has any offset. The search mostly ends in the first cell."""
    return [any(not np.isnan(cell).all() for cell in compact(stage)) for stage in offset]


def one_for_each_frame(values: Array, name: str) -> Array:
    """Labels without the axis of length 1 that raw data gives them."""
    if math.prod(values.shape[1:]) != 1:
        raise tm.DataError(f"{name} must have one value a frame, not {values.shape[1:]}.")
    return values.reshape(len(values))


def missing_cells(cell_ids: Array, known: Array) -> Array:
    """For each frame, whether its cell was not recorded.

    The data acquisition writes the largest value of the type then, such as JUNGFRAU's 255. That
    is a cell like any other if it is among the `known` ones.
    """
    values = np.asarray(cell_ids)
    missing: Array = np.ma.getmaskarray(cell_ids) | (values != values)
    if values.dtype.kind in "iu" and (marker := np.iinfo(values.dtype).max) not in known:
        missing = missing | (values == marker)
    return missing


def refuse_missing_cells(missing: Array) -> None:
    if missing.any():
        raise tm.DataError(
            "Some frames have no cellId, so their memory cell is unknown. Pass on_error='skip' "
            "to go on without such trains."
        )


def refuse_other_cells(cell_ids: Array, known: Array) -> None:
    """It is a DataError if the constants lack a cell that was recorded."""
    recorded = np.unique(np.asarray(cell_ids)[~missing_cells(cell_ids, known)])
    lacking = recorded[~np.isin(recorded, known)]
    if len(lacking):
        raise tm.DataError(
            f"The data has the cells {_listed(recorded)}, but the constants have "
            f"{_listed(known)} and lack {_listed(lacking)}. Take darks with the "
            "same cells, or leave those frames out with frames()."
        )


def _listed(cells: Array) -> str:
    """Runs of numbers, such as ``0-3, 8``."""
    values = np.unique(cells)
    runs = np.split(values, (np.diff(values) != 1).nonzero()[0] + 1)
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    if len(parts) > _MOST_RUNS_LISTED:
        parts[_MOST_RUNS_LISTED:] = ["..."]
    return ", ".join(parts)
