"""Detector frames: assembled by a geometry, or else with their modules side by side."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..functors.columns.field import Field
from ..functors.runtime.arrays import Array
from ..geometry.matching import pixel_centres
from .figures import BLUE, label, text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from xarray import DataArray

_EMPTY = "#e8e8e8"
_MOST_PIXELS = 520  # Larger images are averaged in blocks.


@dataclasses.dataclass(frozen=True)
class Placement:
    """Anything that `kernels.Azimuthal` takes as a geometry, or None, and the frames that it is of.

    The frames' description may tell what a result does not: which region of the detector they are.
    """

    geometry: object = None
    frames: Field | None = None

    def is_for(self, shape: tuple[int, ...]) -> bool:
        """Whether an image has such frames' pixels, and not, say, those of a small region."""
        if self.geometry is None:
            return False
        return self.frames is None or self.frames.shape[-2:] == shape[-2:]

    @property
    def x_grows_leftwards(self) -> bool:
        """Looking along the beam, as all conventions but pyFAI's have it."""
        is_poni = str(self.geometry).lower().endswith(".poni")
        return not (is_poni or hasattr(self.geometry, "integrate1d"))

    def centres(self, shape: tuple[int, ...], modules: Sequence[int] | None) -> Array:
        """The x, y and z of each pixel of such an image, in metres."""
        field = self.frames
        if field is None or field.shape != shape:
            field = Field(shape, np.dtype(float), modules=tuple(modules) if modules else None)
        return pixel_centres(self.geometry, field)


def image(axes: Axes, array: DataArray, name: str, placement: Placement) -> None:
    """A labelled array of two axes, or of three with modules along the first."""
    values = np.asarray(array, np.float32)
    modules = _modules(array)
    if placement.is_for(values.shape):
        values, extent = _assembled(values, placement.centres(values.shape, modules) * 1e3)
        drawn = axes.imshow(values, extent=extent, origin="lower")
        _label_places(axes, placement)
    else:
        values = _side_by_side(axes, values, array, modules)
        rows, columns = values.shape
        aspect = "equal" if 1 / 3 < rows / columns < 3 else "auto"
        values = _coarse(values)
        drawn = axes.imshow(values, extent=(-0.5, columns - 0.5, rows - 0.5, -0.5), aspect=aspect)
    colour(axes, drawn, values, label(name, array.attrs.get("units")))


def dots(axes: Axes, array: DataArray, placement: Placement) -> None:
    """The pixels that are not 0, on white modules. It takes a placement that is for the array."""
    centres = placement.centres(array.shape, _modules(array)) * 1e3
    blank, extent = _assembled(np.zeros(array.shape), centres)
    axes.imshow(blank, extent=extent, origin="lower", cmap="Greys", vmin=0, vmax=1)
    axes.set_facecolor(_EMPTY)
    x, y, _ = centres[array.values != 0].T
    axes.scatter(x, y, s=4, color=BLUE, linewidths=0)
    _label_places(axes, placement)


def _modules(array: DataArray) -> list[int] | None:
    return array["module"].values.tolist() if "module" in array.dims else None


def _label_places(axes: Axes, placement: Placement) -> None:
    axes.set(xlabel="x (mm)", ylabel="y (mm)")
    axes.xaxis.set_inverted(placement.x_grows_leftwards)


def colour(
    axes: Axes, drawn: ScalarMappable, values: Array, name: str, *, signed: bool = False
) -> None:
    """Choose colours that a few outliers do not wash out, and add their bar."""
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, [0.5, 99.5]) if len(finite) else (0, 1)
    if low == high and len(finite):
        low, high = finite.min(), finite.max()
    if signed:
        high = max(abs(low), abs(high))
        low = -high
        drawn.set_cmap("RdBu_r")
    drawn.set_clim(low, high)
    axes.set_facecolor(_EMPTY)
    axes.figure.colorbar(drawn, cax=axes.inset_axes((1.03, 0, 0.04, 1)), label=name)


def _assembled(values: Array, centres: Array) -> tuple[Array, tuple[float, ...]]:
    """The mean of the pixels in each cell of a square grid, and its left, right, bottom and top."""
    places = centres[..., :2]
    steps = [np.linalg.norm(np.diff(places, axis=axis), axis=-1) for axis in (-2, -3)]
    pitch = max((float(np.nanmedian(step)) for step in steps if step.size), default=1.0)
    on_panel = np.isfinite(places).all(axis=-1)
    places, values = places[on_panel], values[on_panel]
    low = places.min(axis=0) - pitch / 2
    # Cells are a whole number of pixels wide, as others would beat with the pixels.
    cell = pitch * math.ceil((places - low).max() / pitch / _MOST_PIXELS)
    x, y = ((places - low) // cell).astype(int).T
    columns, rows = x.max() + 1, y.max() + 1
    good = np.isfinite(values)
    cells = (y * columns + x)[good]
    total = np.bincount(cells, values[good], rows * columns)
    count = np.bincount(cells, minlength=rows * columns)
    mean = total / np.where(count > 0, count, np.nan)
    extent = (low[0], low[0] + columns * cell, low[1], low[1] + rows * cell)
    return mean.reshape(rows, columns), extent


def _side_by_side(axes: Axes, values: Array, array: DataArray, modules: list[int] | None) -> Array:
    y_name, x_name = (label(str(dim).replace("_", " "), "pixel") for dim in array.dims[-2:])
    axes.set(xlabel=x_name, ylabel=y_name)
    stack = values.reshape(-1, *values.shape[-2:])
    if len(stack) == 1:
        return np.asarray(stack[0])
    across = int(stack.shape[1] >= stack.shape[2])
    size = stack.shape[1 + across]
    gap = max(1, size // 16)
    margin = [(0, 0), (0, gap * (1 - across)), (0, gap * across)]
    whole = np.concatenate(np.pad(stack, margin, constant_values=np.nan), axis=across)
    step = math.ceil(len(stack) / 16)
    centres = np.arange(len(stack)) * (size + gap) + (size - 1) / 2
    axis = axes.xaxis if across else axes.yaxis
    axis.set_ticks(centres[::step], (modules or range(len(stack)))[::step])
    axis.set_label_text(text(f"{array.dims[0]} ({size} pixels each)"))
    return whole[:, :-gap] if across else whole[:-gap]


def _coarse(values: Array) -> Array:
    steps = [math.ceil(size / _MOST_PIXELS) for size in values.shape]
    margin = [(0, -size % step) for size, step in zip(values.shape, steps, strict=True)]
    padded = np.pad(values, margin, constant_values=np.nan)
    blocks = padded.reshape(len(padded) // steps[0], steps[0], -1, steps[1])
    with warnings.catch_warnings(action="ignore"):  # A block may lie in a gap.
        return np.asarray(np.nanmean(blocks, axis=(1, 3)))
