"""The panels for the datasets of the ready-made analyses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..functors.runtime.arrays import Array
from . import curves, images
from .figures import BLUE, GREY, ORANGE
from .images import Placement
from .variables import VariablePanel, pixel_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from xarray import DataArray, Dataset

Panel = Callable[["Axes"], None]

_STAGES = ("high gain", "medium gain", "low gain")
_MOST_DOTS = 5000


def constants(dataset: Dataset, placement: Placement) -> list[Panel]:
    panels: list[Panel] = []
    for name in (name for name in ("noise", "offset") if name in dataset):
        first = dataset[name].isel(stage=0, missing_dims="ignore")
        mean = first.mean("cell", keep_attrs=True) if "cell" in first.dims else first
        title = f"{name.capitalize()} in the first stage, mean over cells"
        panels.append(VariablePanel(mean, name, title, placement=placement))
    if "noise" in dataset:
        panels.append(functools.partial(noise_histogram, dataset=dataset))
    return panels


def noise_histogram(axes: Axes, dataset: Dataset) -> None:
    noise = dataset["noise"]
    stages = noise.values if "stage" in noise.dims else [noise.values]
    span = (0.0, float(noise.max()) or 1.0)
    for name, values in zip(_STAGES, stages, strict=False):
        axes.stairs(*np.histogram(values, 80, span), label=name)
    axes.set(xlabel="noise (ADU)", ylabel="pixels in all cells", yscale="log")
    if len(stages) > 1:
        axes.legend()
    if "mask" in dataset:
        mask = dataset["mask"]
        bad = mask.any([dim for dim in ("stage", "cell") if dim in mask.dims])
        axes.set_title(f"Bad pixels: {int(bad.sum()):,} of {bad.size:,}, in any cell or stage")


def _counts_of(hits: Dataset) -> tuple[Array, str]:
    """What the frames were judged by, and its name."""
    if "peaks" in hits:
        return hits["peaks"].values, "peaks"
    return hits["lit"].values, "lit pixels"


def lit_pixels(axes: Axes, hits: Dataset) -> None:
    """Each frame's count of lit pixels or peaks, with the hits marked and their limit."""
    trains, hit = hits["trainId"].values, hits["hit"].values
    lit, counted = _counts_of(hits)
    limit = hits["limit"].values if "limit" in hits else np.full(len(lit), hits.attrs["min_peaks"])
    thinned = slice(None, None, math.ceil(len(lit) / curves.MOST_POINTS) or 1)
    for chosen, colour, name in ((~hit, BLUE, "no hit"), (hit, ORANGE, "hit")):
        some = chosen.nonzero()[0][:: math.ceil(chosen.sum() / curves.MOST_POINTS) or 1]
        size = 4 if len(lit) < 2000 else 1.5
        axes.plot(trains[some], lit[some], ".", markersize=size, color=colour, label=name)
    axes.plot(trains[thinned], limit[thinned], color=GREY, lw=1, label="limit")
    axes.set(xlabel="train ID", ylabel=f"{counted} in a frame")
    top = axes.get_ylim()[1] * 1.15
    axes.set_ylim(-0.02 * top, top)  # Frames without any must not lie under the axis.
    axes.set_title(f"Hits: {hit.sum():,} of {len(hit):,} frames")
    axes.yaxis.set_major_formatter("{x:,.6g}")
    axes.legend(ncols=3, loc="upper right", markerscale=2, columnspacing=1, handletextpad=0.3)
    if trains.dtype.kind in "iu":
        curves.whole_ticks(axes)


def hit_rate(axes: Axes, hits: Dataset, *, against_time: bool = False) -> None:
    """The share of hits over the run, in groups of enough frames to tell.

    `against_time` suits the European XFEL, whose train IDs count tenths of a second.
    """
    judged = np.isfinite(_counts_of(hits)[0])
    trains, hit = hits["trainId"].values[judged], hits["hit"].values[judged]
    along = "train ID"
    if against_time and len(trains):
        along = f"time since train {trains.min()} (s)"
        trains = (trains - trains.min()) / 10
    groups = np.array_split(np.arange(len(hit)), np.clip(len(hit) // 50, 1, 60)) if len(hit) else []
    rates = np.array([hit[group].mean() for group in groups])
    errors = np.sqrt(rates * (1 - rates) / [len(group) for group in groups])
    middles = [trains[group[len(group) // 2]] for group in groups]
    axes.errorbar(middles, 100 * rates, 100 * errors, fmt="o-", ms=3.5, lw=1, color=ORANGE)
    axes.set(xlabel=along, ylabel="hit rate (%)", ylim=(0, None))
    axes.set_title(f"Hit rate: {100 * hit.sum() / max(len(hit), 1):.3g} %")
    if trains.dtype.kind in "iu" and len(trains) and trains.max() > trains.min():
        axes.set_xlim(trains.min(), trains.max())
        curves.whole_ticks(axes)


def marked_hit(
    axes: Axes, frame: DataArray, module: Array, ss: Array, fs: Array, placement: Placement
) -> None:
    """A frame, with a circle about each of the peaks that `kernels.peaks` has found in it."""
    title = f"Best hit: {len(ss):,} peaks, train {frame['trainId'].values}"
    if "frame" in frame.coords:
        title += f", frame {frame['frame'].values}"
    VariablePanel(frame, "signal", title, placement=placement)(axes)
    modules = frame["module"].values.tolist() if "module" in frame.dims else None
    centres = placement.centres(frame.shape, modules).reshape(-1, *frame.shape[-2:], 3)
    places = module if modules is None else [modules.index(number) for number in module]
    x, y, _ = centres[places, ss.round().astype(int), fs.round().astype(int)].T * 1e3
    axes.scatter(x, y, s=45, facecolors="none", edgecolors="red", linewidths=0.8)


def powder(axes: Axes, count: DataArray, placement: Placement) -> None:
    """The peaks of all hits. A few are drawn as dots, since single pixels would not show."""
    peaks = int(count.sum())
    title = f"Virtual powder pattern: {peaks:,} peaks"
    if peaks <= _MOST_DOTS and placement.is_for(count.shape):
        images.dots(axes, count, placement)
        axes.set_title(title)
    else:
        VariablePanel(count, "peaks per pixel", title, placement=placement)(axes)


def profile(dataset: Dataset) -> list[Panel]:
    """I(q), on a logarithmic scale if it spans decades, or a cake."""
    intensity = dataset["intensity"]
    if "chi" in intensity.dims:
        return [VariablePanel(intensity, "intensity", "Cake", as_map=True)]

    def draw(axes: Axes) -> None:
        VariablePanel(intensity, "intensity", "Azimuthal profile", dataset.get("error"))(axes)
        if axes.lines:
            curves.log_scale_for_decades(axes, intensity.values)

    return [draw]


def scan(curve: Dataset, placement: Placement) -> list[Panel]:
    """The curves of a scan. That of profiles is a map, and that of images is averaged."""
    if "signal" not in curve:
        main, title = "difference", "Pumped minus unpumped"
        name = "-log(on) + log(off)" if curve.attrs.get("absorption") else "on - off"
    elif "absorption" in curve:
        main, title, name = "absorption", "Signal", "-log(signal / I0)"
    else:
        main, title, name = "signal", "Signal", "signal / I0"
    signed = main == "difference"
    row_axes = curve[main].dims[curve[main].dims.index("delay") + 1 :]
    if not set(row_axes) <= set(pixel_axes(curve[main])):
        values = curve[main].transpose(..., "delay", row_axes[-1])
        return [VariablePanel(values, name, title, as_map=True, signed=signed)]
    panels: list[Panel] = []
    if row_axes:
        curve = curve[[each for each in (main, "on", "off") if each in curve]]
        curve = curve.where(np.isfinite(curve))
        strength = abs(curve[main].mean([d for d in curve[main].dims if d != "delay"])).fillna(0)
        frame = curve[main].isel(delay=int(strength.values.argmax()))
        at = f"At the delay {float(frame['delay']):.4g}"
        panels.append(VariablePanel(frame, name, at, placement=placement))
        # Pixels rise and fall together, so their errors do not tell that of their mean.
        curve = curve.mean(row_axes, keep_attrs=True)
    title += ", mean of the pixels" if row_axes else ", with standard errors"
    error = curve.get(f"{main}_error")
    panels.append(VariablePanel(curve[main], name, title, error, signed=signed))
    if signed and curve[main].ndim == 1:
        panels.append(functools.partial(_on_and_off, curve=curve))
    return panels


def _on_and_off(axes: Axes, curve: Dataset) -> None:
    for side, colour in (("on", ORANGE), ("off", BLUE)):
        error = curve.get(f"{side}_error")
        curves.line(axes, curve[side], "signal / I0", error, color=colour, label=side)
    axes.set_title("Pumped and unpumped")
    axes.legend()


def xpcs(dataset: Dataset) -> list[Panel]:
    """g2 of each ring, and the two-time correlation of the first."""
    two_time = dataset["two_time"].isel(ring=0)
    return [
        VariablePanel(dataset["g2"], "g2", "Correlation by lag", dataset.get("g2_error")),
        VariablePanel(two_time, "correlation", "Two-time correlation, first ring", as_map=True),
    ]
