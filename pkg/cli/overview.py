"""A panel for any reducer's dataset."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from . import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from xarray import DataArray, Dataset

_SHOWN = ("covariance", "ratio", "mean", "median", "sum", "quantile", "min", "max", "value")
_MOST_PANELS = 9
_MOST_LINES = 8
_MOST_MODULES = 64
_MOST_AVERAGED = 1 << 26


def draw(figure: Figure, result: Mapping[Hashable, Dataset], geometry: object) -> None:
    shown: list[tuple[Hashable, Dataset, str]] = []
    for name, dataset in result.items():
        numeric = [str(key) for key, array in dataset.items() if array.dtype.kind in "biuf"]
        first = next((key for key in (*_SHOWN, *numeric) if key in numeric), None)
        for key in (first, "std" if first == "mean" else None):
            if key is not None and key in numeric:
                shown.append((name, dataset, key))
    shown = shown[:_MOST_PANELS]
    for axes, (name, dataset, key) in zip(plots.panels(figure, len(shown) or 1), shown):  # noqa: B905
        notes = _panel(axes, dataset, key, geometry)
        title = name if key in (name, "value", "count") else f"{name}/{key}"
        title = "std" if (name, key) == ("mean", "std") else title
        axes.set_title(plots.text(", ".join([str(title), *notes])))


def _panel(axes: Axes, dataset: Dataset, key: str, geometry: object) -> list[str]:
    """Draw a variable, and tell what was done to make it fit."""
    array, notes = dataset[key], []
    if not array.size:
        axes.set_axis_off()
        return ["no data"]
    if "edges" in dataset.coords and "bin" in array.dims:
        others = [str(dim) for dim in array.dims if dim != "bin"]
        counts = array.sum(others).values
        axes.stairs(counts, dataset["edges"].values, fill=True, color=plots.BLUE)
        axes.set(xlabel=plots.label("value", dataset["bin"].attrs.get("units")), ylabel="count")
        if counts.any() and counts.max() > 100 * counts[counts > 0].min():
            axes.set_yscale("log")
        return [f"summed over {', '.join(others)}"] if others else []
    array = array.squeeze([d for d in array.dims if array.sizes[d] == 1 and d != "module"])
    # Groups have labels, and come before the axes of a frame.
    pixels = [dim for dim in array.dims if dim not in array.coords or dim == "module"]
    while array.ndim > 2 and (array.dims[0] not in pixels or _too_many(array)):
        dim = array.dims[0]
        if dim in ("q", "rank") or array.size > _MOST_AVERAGED:
            notes.append(f"{dim} {array[dim].values[0]}")
            array = array.isel({dim: 0})
        else:
            notes.append(f"averaged over {dim}")
            array = array.mean([dim], keep_attrs=True)
    while array.ndim > 3:  # Such as raw AGIPD's planes.
        notes.append(f"{array.dims[-3]} 0")
        array = array.isel({array.dims[-3]: 0})
    if array.ndim == 0:
        axes.set_axis_off()
        shown = plots.label(f"{float(array):.6g}", array.attrs.get("units"))
        axes.text(0.5, 0.5, shown, size=18, ha="center", transform=axes.transAxes)
    elif array.ndim == 1:
        has_errors = key == "ratio" and "error" in dataset and dataset["error"].size == array.size
        plots.line(axes, array, key, dataset["error"].values.ravel() if has_errors else None)
    elif set(array.dims) <= set(pixels):
        plots.image(axes, array, key, geometry)
    else:
        _family(axes, array, key)
    return notes


def _too_many(array: DataArray) -> bool:
    return bool(array.shape[0] > _MOST_MODULES)


def _family(axes: Axes, array: DataArray, key: str) -> None:
    """A few curves, or else a map."""
    few = min(array.dims, key=lambda dim: array.sizes[dim])
    if array.sizes[few] <= _MOST_LINES:
        places, name = plots.along(array, few)
        for number, place in enumerate(places):
            shown = f" {place:.6g}" if places.dtype.kind == "f" else f" {place}"
            plots.line(axes, array.isel({few: number}), key, color=f"C{number}", label=shown)
        axes.legend(title=name, frameon=True, framealpha=0.9, edgecolor="none")
        return
    drawn = axes.imshow(array.values.astype(np.float32), aspect="auto", origin="lower")
    for axis, dim in zip((axes.yaxis, axes.xaxis), array.dims, strict=True):
        places, name = plots.along(array, dim)
        ticks = np.unique(np.linspace(0, len(places) - 1, 5).astype(int))
        form = ".4g" if places.dtype.kind == "f" else ""
        axis.set_ticks(ticks, [format(place, form) for place in places[ticks]])
        axis.set_label_text(name)
    plots.colour_bar(axes, drawn, key, array)
