"""A panel for a variable of any shape."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import TYPE_CHECKING

from . import curves, images
from .figures import GREY, label, text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from xarray import DataArray

_MOST_LINES = 8
_MOST_MODULES = 64
_MOST_AVERAGED = 1 << 26


@dataclasses.dataclass(frozen=True)
class VariablePanel:
    """Draws a number, a curve, several curves, a map or an image, as the variable's axes suggest.

    Attributes
    ----------
    name
        What the values are called on their axis or colour bar.
    as_map
        Whether two axes make a map, even where one is short enough for a few curves.
    signed
        Whether it is a difference, whose zero is marked.
    """

    array: DataArray
    name: str
    title: str
    error: DataArray | None = None
    placement: images.Placement = dataclasses.field(default_factory=images.Placement)
    as_map: bool = False
    signed: bool = False

    def __call__(self, axes: Axes) -> None:
        if not self.array.size:
            axes.set_axis_off()
            axes.set_title(text(f"{self.title}, no data"))
            return
        array, notes = _within_three_axes(self.array)
        axes.set_title(text(", ".join([self.title, *notes])), wrap=True)
        error = None
        if self.error is not None and self.error.size == array.size:  # An average's is not known.
            error = array.copy(data=self.error.values.reshape(array.shape))
        if array.ndim == 0:
            number = f"{float(array):.6g}" + ("" if error is None else f" ± {float(error):.2g}")
            shown = label(number, array.attrs.get("units"))
            axes.text(0.5, 0.5, shown, size=18, ha="center", transform=axes.transAxes)
            axes.set_axis_off()
        elif array.ndim > 1 and set(array.dims) <= set(pixel_axes(array)):
            images.image(axes, array, self.name, self.placement)
        elif array.ndim > 1 and (self.as_map or min(array.shape) > _MOST_LINES):
            curves.colour_map(axes, array, self.name, signed=self.signed)
        else:
            if array.ndim == 1:
                curves.line(axes, array, self.name, error)
            else:
                few = next(dim for dim in array.dims if array.sizes[dim] <= _MOST_LINES)
                curves.family(axes, array, self.name, error, few)
            if self.signed:
                axes.axhline(0, color=GREY, linewidth=0.6)


def pixel_axes(array: DataArray) -> list[Hashable]:
    """The axes of a frame. Those of groups, bins and the like have labels."""
    named = ("module", "slow_scan", "fast_scan")
    return [dim for dim in array.dims if dim not in array.coords or dim in named]


def _within_three_axes(array: DataArray) -> tuple[DataArray, list[str]]:
    """An array of two axes at most, or a stack of modules, and what was done to get there."""
    notes = []
    if array.dtype.kind == "c":
        array, notes = abs(array), ["magnitude"]
    single = [dim for dim in array.dims if array.sizes[dim] == 1]
    array = array.squeeze([dim for dim in single if dim != "module" or array.ndim < 3])
    while array.ndim > 2:
        pixels = pixel_axes(array)
        dim = next((dim for dim in array.dims if dim not in pixels), array.dims[0])
        if dim in pixels and array.shape[0] <= _MOST_MODULES:
            if array.ndim == 3:
                break
            dim = array.dims[-3]  # Such as raw AGIPD's planes.
        elif dim not in ("q", "rank") and array.size <= _MOST_AVERAGED:
            notes.append(f"averaged over {dim}")
            array = array.mean([dim], keep_attrs=True)
            continue
        notes.append(f"{dim} {array[dim].values[0]}")
        array = array.isel({dim: 0})
    return array, notes
