"""Choosing the panels that show a result."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.columns.field import Field
from . import analyses, curves, figures
from .analyses import Panel
from .images import Placement
from .variables import VariablePanel, pixel_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from xarray import Dataset

# Of a reducer's variables, the first of these is shown.
_SHOWN = ("covariance", "ratio", "mean", "median", "sum", "quantile", "min", "max", "value")
_MOST_PANELS = 12


@dataclasses.dataclass(frozen=True)
class Drawing:
    """Draws the datasets of a result on a figure.

    With `against_time`, train IDs count tenths of a second, as at the European XFEL. The
    panels in `first` show what is not in the result.
    """

    placement: Placement = dataclasses.field(default_factory=Placement)
    against_time: bool = False
    first: tuple[Panel, ...] = ()

    @classmethod
    def of(cls, result: Mapping[Any, Dataset], geometry: object) -> Drawing:
        """Take the result's largest images for the frames that the geometry is of."""
        shapes = [
            array.shape[-2:]
            for dataset in result.values()
            for array in dataset.values()
            if array.ndim > 1 and set(array.dims[-2:]) <= set(pixel_axes(array))
        ]
        frames = Field(max(shapes, key=math.prod, default=()), np.dtype(float))
        return cls(Placement(geometry, frames))

    def __call__(self, result: Mapping[Any, Dataset], figure: Figure) -> None:
        panels = list(self.first)
        for name in sorted(result, key=lambda name: not _is_frame(result[name])):
            panels += self._panels(name, result[name])
        if len(panels) > _MOST_PANELS:
            figure.supxlabel(f"The first {_MOST_PANELS} of {len(panels)} panels")
        panels = panels[:_MOST_PANELS] or [_nothing]
        for panel, axes in zip(panels, figures.grid(figure, len(panels)), strict=True):
            panel(axes)

    def _panels(self, name: object, dataset: Dataset) -> list[Panel]:
        made_by = dataset.attrs.get("combines_as")
        if made_by == "kernels.mean_image":
            mean = VariablePanel(dataset["mean"], "mean", "Mean frame", placement=self.placement)
            return [mean] if mean.array.ndim > 1 else []
        if made_by == "kernels.crystals.powder":
            return [lambda axes: analyses.powder(axes, dataset["count"], self.placement)]
        if made_by in ("kernels.find_hits", "kernels.crystals"):
            return [
                functools.partial(analyses.lit_pixels, hits=dataset),
                functools.partial(analyses.hit_rate, hits=dataset, against_time=self.against_time),
            ]
        if made_by == "kernels.integrate":
            return analyses.profile(dataset)
        if made_by == "kernels.xpcs":
            return analyses.xpcs(dataset)
        if dataset.attrs.get("reducer") == "scan" and "delay" in dataset.dims:
            return analyses.scan(dataset, self.placement)
        if "corrected_units" in dataset.attrs:
            return analyses.constants(dataset, self.placement)
        if "edges" in dataset.coords and "count" in dataset and "bin" in dataset["count"].dims:
            return [functools.partial(_histogram, name=name, dataset=dataset)]
        return self._of_reducer(name, dataset)

    def _of_reducer(self, name: object, dataset: Dataset) -> list[Panel]:
        numeric = [str(key) for key, array in dataset.items() if array.dtype.kind in "biufc"]
        keys = [key for key in (*_SHOWN, *numeric) if key in numeric][:1]
        if keys == ["mean"] and "std" in numeric:
            keys.append("std")
        panels: list[Panel] = []
        for key in keys:
            title = str(name) if key in (name, "value", "count") else f"{name}/{key}"
            error = dataset.get(f"{key}_error", None if key == "std" else dataset.get("error"))
            placement = Placement() if key == "covariance" else self.placement
            panels.append(VariablePanel(dataset[key], key, title, error, placement))
        return panels


def _is_frame(dataset: Dataset) -> bool:
    return dataset.attrs.get("combines_as") in ("kernels.mean_image", "kernels.crystals.powder")


def _histogram(axes: Axes, name: object, dataset: Dataset) -> None:
    others = [str(dim) for dim in dataset["count"].dims if dim != "bin"]
    counts = dataset["count"].sum(others).values
    curves.histogram(axes, counts, dataset["edges"].values, dataset["bin"].attrs.get("units"))
    axes.set_title(figures.text(f"{name}, summed over {', '.join(others)}" if others else name))


def _nothing(axes: Axes) -> None:
    axes.set_axis_off()
    axes.set_title("This result has no numbers to draw")
