"""Scans that store their images as a grid, such as (y, x, row, column).

A line of the grid is a train, and its points are the frames.
"""

from __future__ import annotations

import dataclasses
import posixpath
import re
from typing import TYPE_CHECKING

import numpy as np

from ..columns.stored import Stored
from ..h5.names import text
from .euxfel.cells import Cells

if TYPE_CHECKING:
    import h5py

_PART_OF_A_FRAME = re.compile("module|panel|tile|gain|channel", re.IGNORECASE)


def grid_of(file: h5py.File, name: str) -> tuple[int, ...]:
    """The points of a scan in each row of a dataset, if its NeXus attributes tell of any."""
    dataset = file[name]
    if dataset.ndim < 4:
        return ()
    group = file[posixpath.dirname(name) or "/"]
    listed = [text(each) or "." for each in np.ravel(group.attrs.get("axes", ()))]
    axes = re.split("[:,]", ":".join(listed))  # Older files have one string for all axes.
    between = axes[1:-2] if len(axes) == dataset.ndim else ["."]
    if any(map(_PART_OF_A_FRAME.search, between)):
        return ()
    holds_images = text(dataset.attrs.get("interpretation")) == "image"
    if "." not in between:
        is_grid = holds_images or axes[-2:] == [".", "."]
    else:  # NXmx keeps a detector's modules in these axes.
        definition = group.parent.get("definition")
        is_grid = holds_images and (definition is None or text(definition[()]) != "NXmx")
    return tuple(dataset.shape[1:-2]) if is_grid else ()


def by_point(column: Stored, grid: tuple[int, ...]) -> Stored:
    """The column with a row for each point of the grid, if its rows begin with those axes."""
    if column.field.shape[: len(grid)] != grid:
        return column
    for points in grid:
        store, field = column.store, column.field
        cells = Cells(store, points, store.chunk_shape)
        field = dataclasses.replace(field, shape=field.shape[1:], framed=True)
        column = Stored(cells, field, column.first * points, column.counts * points)
    return column
