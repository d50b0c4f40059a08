"""The constants of one module's region, in the form that the loops of `Correct` take.

A whole detector's constants are gigabytes, so these are views of the user's arrays wherever their
layout allows.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ..pixels import Array, Region, compact


@dataclasses.dataclass(frozen=True)
class FittedConstants:
    """Views of constants as (stage, cell, *pixel axes of the data). An axis of length 1 serves all.

    Attributes
    ----------
    thresholds
        None unless a pixel's stage follows from its level.
    module_places
        For each module of the data its place along the first pixel axis, if these differ.
    """

    offset: NDArray[np.float32]
    gain: NDArray[np.float32]
    mask: NDArray[np.uint32]
    thresholds: NDArray[np.float32] | None
    module_places: tuple[int, ...] | None


class ConstantTable(NamedTuple):
    """A constant's pixels for a stage and cell begin at ``stage * stage_step + cell * cell_step``.

    Flat values with steps have one type for numba, whichever array they are a view of.
    """

    values: Array
    stage_step: int
    cell_step: int


class GainTables(NamedTuple):
    """The constants of one region of one module."""

    offset: ConstantTable
    gain: ConstantTable
    mask: ConstantTable
    thresholds: ConstantTable | None


def module_views(constants: FittedConstants, module: tuple[int, ...], image: Region) -> list[Array]:
    """The offset, gain, mask and any thresholds of a region, each as (stage, cell, *image).

    `module` is the index along the data's axes before the image.
    """
    if constants.module_places is not None:
        module = (constants.module_places[module[0]], *module[1:])
    arrays = [constants.offset, constants.gain, constants.mask]
    if constants.thresholds is not None:
        arrays.append(constants.thresholds)
    index: tuple[int | slice, ...] = (slice(None), slice(None), *module, *image)
    views = []
    for array in arrays:
        everywhere = np.broadcast_to(array, array.shape[:2] + constants.offset.shape[2:])
        views.append(everywhere[index])
    return views


def bytes_copied_for_each_cell(views: list[Array]) -> int:
    """What one more cell adds to the `gain_tables` of these views."""
    by_cell = [view for view in views if compact(view).shape[1] > 1]
    copied = [view for view in by_cell if not _can_be_read_in_place(view)]
    return sum(view[: len(compact(view)), 0].nbytes for view in copied)


def gain_tables(views: list[Array], cells: slice) -> GainTables:
    """The tables of `module_views`, for the cells in these places."""
    offset, gain, mask, *thresholds = (_table(view, cells) for view in views)
    return GainTables(offset, gain, mask, thresholds[0] if thresholds else None)


def _table(view: Array, places: slice) -> ConstantTable:
    stages, cells = compact(view).shape[:2]
    view = view[:stages, places if cells > 1 else slice(1)]
    if not _can_be_read_in_place(view):
        view = np.array(view, order="C")
    stage_step, cell_step = (
        stride // view.itemsize if length > 1 else 0
        for length, stride in zip(view.shape[:2], view.strides, strict=False)
    )
    span = 0
    if view.size:
        span = (len(view) - 1) * stage_step + (view.shape[1] - 1) * cell_step + view[0, 0].size
    # All that lies between the view's first value and its last belongs to the same array.
    values = as_strided(view, (span,), (view.itemsize,), writeable=False)
    return ConstantTable(values, stage_step, cell_step)


def _can_be_read_in_place(view: Array) -> bool:
    """Whether the pixels of each stage and cell lie side by side, a whole number of values on."""
    if not view.size:
        return True
    return view[0, 0].flags.c_contiguous and view.flags.aligned and min(view.strides[:2]) >= 0
