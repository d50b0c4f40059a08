"""Curves with their errors, families of curves, maps and histograms."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.runtime.arrays import Array
from .figures import BLUE, label, text
from .images import colour

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from xarray import DataArray

MOST_POINTS = 20_000
_MOST_MARKERS = 64
_MOST_CELLS = 1 << 19  # A mesh with more takes many seconds to draw.


def along(array: DataArray, dim: Hashable) -> tuple[Array, str]:
    """The places along an axis, and its label."""
    if dim not in array.coords:
        return np.arange(array.sizes[dim]), label(dim, "index")
    places = array[dim].values
    if places.dtype.kind not in "iuf":
        places = np.array([text(place) for place in places])
    return places, label("train ID" if dim == "trainId" else dim, array[dim].attrs.get("units"))


def line(
    axes: Axes, array: DataArray, name: str, error: DataArray | None = None, **style: Any
) -> None:
    """A labelled array of one axis. Its errors are bars, or a band where points are many."""
    places, name_of_axis = along(array, array.dims[0])
    values = array.values.astype(float)
    scattered = places.dtype.kind == "U" or array.dims[0] == "trainId"
    style = {"color": BLUE, "linewidth": 1.2, "linestyle": "" if scattered else "-"} | style
    bars = None
    if scattered or len(places) <= _MOST_MARKERS:
        style = {"marker": "o", "markersize": 3.5 if len(places) <= 500 else 1} | style
        bars = None if error is None else error.values
    elif error is not None:
        low, high = values - error.values, values + error.values
        axes.fill_between(places, low, high, color=style["color"], alpha=0.3, linewidth=0)
    axes.errorbar(places, values, bars, capsize=2, rasterized=len(places) > MOST_POINTS, **style)
    axes.set(xlabel=name_of_axis, ylabel=label(name, array.attrs.get("units")))
    if places.dtype.kind in "iu":
        whole_ticks(axes)


def whole_ticks(axes: Axes) -> None:
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.ticklabel_format(axis="x", style="plain")


def family(axes: Axes, array: DataArray, name: str, error: DataArray | None, dim: Hashable) -> None:
    """A curve for each place along `dim`."""
    places, title = along(array, dim)
    for number, place in enumerate(places):
        # With the space, matplotlib also shows a label that begins with an underscore.
        shown = f" {place:.6g}" if places.dtype.kind == "f" else f" {place}"
        own = None if error is None else error.isel({dim: number})
        line(axes, array.isel({dim: number}), name, own, color=f"C{number}", label=shown)
    axes.legend(title=title, frameon=True, framealpha=0.9, edgecolor="none")


def colour_map(axes: Axes, array: DataArray, name: str, *, signed: bool = False) -> None:
    """A labelled array of two axes. Numbers that rise along an axis are drawn to scale."""
    values, to_scale = array.values.astype(np.float32), array.size <= _MOST_CELLS
    centres = []
    for axis, dim in zip((axes.yaxis, axes.xaxis), array.dims, strict=True):
        places, title = along(array, dim)
        axis.set_label_text(title)
        if to_scale and places.dtype.kind == "f" and (np.diff(places) > 0).all():
            centres.append(places)
            continue
        centres.append(np.arange(len(places)))
        ticks = np.unique(np.linspace(0, len(places) - 1, 5).astype(int))
        form = ".4g" if places.dtype.kind == "f" else ""
        axis.set_ticks(ticks, [format(place, form) for place in places[ticks]])
    if to_scale:
        drawn = axes.pcolormesh(centres[1], centres[0], values, shading="nearest", rasterized=True)
    else:
        drawn = axes.imshow(values, aspect="auto", origin="lower")
    colour(axes, drawn, values, label(name, array.attrs.get("units")), signed=signed)


def histogram(axes: Axes, counts: Array, edges: Array, units: object) -> None:
    axes.stairs(counts, edges, fill=True, color=BLUE)
    axes.set(xlabel=label("value", units), ylabel="count")
    log_scale_for_decades(axes, counts[counts > 0])


def log_scale_for_decades(axes: Axes, values: Array) -> None:
    values = values[np.isfinite(values)]
    if len(values) and values.min() > 0 and values.max() > 100 * values.min():
        axes.set_yscale("log")
