"""The panels that pictures are made of. They are drawn without a display."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.files.commit import commit
from ..functors.runtime.arrays import Array
from .display import counted, printable
from .geometry import assemble

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage
    from xarray import DataArray, Dataset

BLUE, ORANGE, GREY = "#2a6fb0", "#d9600f", "#8c8c8c"
PANEL = (5.2, 4.0)

_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "savefig.dpi": 120,
}
_SYMBOLS = {"^-1": "⁻¹", "^-2": "⁻²", "uJ": "µJ"}
# Larger images are averaged in blocks, and longer series of points are thinned.
_MOST_PIXELS = 520
_MOST_POINTS = 20_000


def text(value: object) -> str:
    """Any text, safe from being read as a formula."""
    return printable(value).replace("$", r"\$")


def label(name: object, units: object = None) -> str:
    shown = str(units)
    for plain, symbol in _SYMBOLS.items():
        shown = shown.replace(plain, symbol)
    return text(f"{name} ({shown})" if units else name)


@contextlib.contextmanager
def figure(path: str, title: str) -> Iterator[Figure]:
    """A figure that is saved, whole or not at all, when the block ends."""
    import matplotlib.figure
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]):
        made = matplotlib.figure.Figure(layout="constrained")
        made.suptitle(text(title), fontweight="bold", wrap=True)
        yield made
        with commit(path) as file:
            made.savefig(file, format=Path(path).suffix[1:].lower())


def panels(figure: Figure, count: int, columns: int = 3) -> list[Axes]:
    """Size the figure for so many panels, and give their axes."""
    columns = 2 if count == 4 else min(count, columns)
    rows = math.ceil(count / columns)
    figure.set_size_inches(PANEL[0] * columns, PANEL[1] * rows + 0.3)
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def beside_mean_frame(figure: Figure, mean: DataArray, geometry: object, others: int) -> list[Axes]:
    """Draw the mean frame, if frames are images, and give the axes for the other panels."""
    if mean.ndim < 2:
        return panels(figure, others)
    first, *rest = panels(figure, others + 1)
    image(first, mean, "mean", geometry)
    first.set_title("Mean frame")
    return rest


def image(axes: Axes, array: DataArray, name: str, geometry: object = None) -> None:
    """A labelled array of two or more axes. Modules are assembled, or else laid side by side."""
    values = np.asarray(array, np.float32)
    modules = array["module"].values.tolist() if "module" in array.coords else None
    placed = assemble(geometry, values, modules)
    if placed is not None:
        values, options = placed.image, {"extent": placed.extent, "origin": "lower"}
        axes.set(xlabel="x (mm)", ylabel="y (mm)")
    else:
        values, names = _side_by_side(axes, values, array, modules)
        rows, columns = values.shape
        options = {"extent": (-0.5, columns - 0.5, rows - 0.5, -0.5)}
        options["aspect"] = "equal" if 1 / 3 < rows / columns < 3 else "auto"
        axes.set(ylabel=names[0], xlabel=names[1])
    values = _coarse(values)
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, [0.5, 99.5]) if len(finite) else (0, 1)
    if low == high and len(finite):
        low, high = finite.min(), finite.max()
    drawn = axes.imshow(values, vmin=low, vmax=high, interpolation="auto", **options)
    if placed is not None:
        axes.invert_xaxis()  # Looking along the beam, x grows to the left.
    axes.set_facecolor("#e8e8e8")
    colour_bar(axes, drawn, name, array)


def colour_bar(axes: Axes, drawn: AxesImage, name: str, array: DataArray) -> None:
    bar = axes.inset_axes((1.03, 0, 0.04, 1))
    axes.figure.colorbar(drawn, cax=bar, label=label(name, array.attrs.get("units")))


def _side_by_side(
    axes: Axes, values: Array, array: DataArray, modules: list[int] | None
) -> tuple[Array, list[str]]:
    names = [label(str(dim).replace("_", " "), "pixel") for dim in array.dims[-2:]]
    stack = values.reshape(-1, *values.shape[-2:])
    if len(stack) == 1:
        return stack[0], names
    rows, columns = stack.shape[1:]
    across = int(rows >= columns)
    size, gap = stack.shape[1 + across], max(1, stack.shape[1 + across] // 16)
    margin = [(0, 0), (0, gap * (1 - across)), (0, gap * across)]
    whole = np.concatenate(np.pad(stack, margin, constant_values=np.nan), axis=across)
    numbers = modules if modules and len(modules) == len(stack) else range(len(stack))
    step = math.ceil(len(stack) / 16)
    centres = np.arange(len(stack)) * (size + gap) + (size - 1) / 2
    (axes.set_xticks if across else axes.set_yticks)(centres[::step], numbers[::step])
    outer = ", ".join(str(dim) for dim in array.dims[:-2] if array.sizes[dim] > 1)
    names[across] = text(f"{outer} ({size} pixels each)")
    return whole[:, :-gap] if across else whole[:-gap], names


def _coarse(values: Array) -> Array:
    steps = [math.ceil(size / _MOST_PIXELS) for size in values.shape]
    margin = [(0, -size % step) for size, step in zip(values.shape, steps, strict=True)]
    padded = np.pad(values, margin, constant_values=np.nan)
    blocks = padded.reshape(len(padded) // steps[0], steps[0], -1, steps[1])
    with warnings.catch_warnings(action="ignore"):  # A block may lie in a gap.
        return np.asarray(np.nanmean(blocks, axis=(1, 3)))


def along(array: DataArray, dim: Hashable) -> tuple[Array, str]:
    """The places along an axis, and its label."""
    if dim not in array.coords:
        return np.arange(array.sizes[dim]), label(dim, "index")
    places = array[dim].values
    if places.dtype.kind not in "iuf":
        places = np.array([text(place) for place in places])
    return places, label("train ID" if dim == "trainId" else dim, array[dim].attrs.get("units"))


def line(axes: Axes, array: DataArray, name: str, error: Array | None = None, **style: Any) -> None:
    """A labelled array of one axis."""
    places, name_of_axis = along(array, array.dims[0])
    scattered = places.dtype.kind == "U" or array.dims[0] == "trainId"
    style = {"color": BLUE, "linewidth": 1.2, "linestyle": "" if scattered else "-"} | style
    if scattered or len(places) <= 64:
        style = {"marker": "o", "markersize": 3.5 if len(places) <= 500 else 1} | style
    axes.errorbar(places, array.values, error, rasterized=len(places) > _MOST_POINTS, **style)
    axes.set(xlabel=name_of_axis, ylabel=label(name, array.attrs.get("units")))
    if places.dtype.kind in "iu":
        _whole_ticks(axes)


def _whole_ticks(axes: Axes) -> None:
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.ticklabel_format(axis="x", style="plain")


def lit_pixels(axes: Axes, hits: Dataset) -> None:
    """Each frame's count, with the hits marked and the limit that they exceed."""
    trains, lit, hit = hits["trainId"].values, hits["lit"].values, hits["hit"].values
    thinned = slice(None, None, math.ceil(len(lit) / _MOST_POINTS) or 1)
    for chosen, colour, name in ((~hit, BLUE, "no hit"), (hit, ORANGE, "hit")):
        some = chosen.nonzero()[0][:: math.ceil(chosen.sum() / _MOST_POINTS) or 1]
        size = 4 if len(lit) < 2000 else 1.5
        axes.plot(trains[some], lit[some], ".", markersize=size, color=colour, label=name)
    axes.plot(trains[thinned], hits["limit"].values[thinned], color=GREY, lw=1, label="limit")
    axes.set(xlabel="train ID", ylabel="lit pixels in a frame")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.15)
    axes.set_title(f"{counted(int(hit.sum()), 'hit')} in {counted(len(hit), 'frame')}")
    axes.yaxis.set_major_formatter("{x:,.6g}")
    axes.legend(ncols=3, loc="upper right", markerscale=2, columnspacing=1, handletextpad=0.3)
    if trains.dtype.kind in "iu":
        _whole_ticks(axes)


def hit_rate(axes: Axes, hits: Dataset, *, against_time: bool = False) -> None:
    """The share of hits over the run, in groups of enough frames to tell.

    `against_time` suits the European XFEL, whose train IDs count tenths of a second.
    """
    judged = np.isfinite(hits["lit"].values)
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
    axes.set_title(f"Hit rate: {100 * float(hits['rate']):.3g} %")
    if trains.dtype.kind in "iu" and len(trains) and trains.max() > trains.min():
        axes.set_xlim(trains.min(), trains.max())
        _whole_ticks(axes)


def profile(axes: Axes, intensity: DataArray) -> None:
    """I(q), on a logarithmic scale if it spans decades."""
    line(axes, intensity, "intensity")
    values = intensity.values[np.isfinite(intensity.values)]
    if len(values) and values.min() > 0 and values.max() > 100 * values.min():
        axes.set_yscale("log")


def delay_curve(axes: Axes, curve: Dataset, variable: str, name: str, **style: Any) -> None:
    """One variable of a scan, with its standard error if it has one."""
    error = curve.get(f"{variable}_error")
    line(axes, curve[variable], name, None if error is None else error.values, capsize=2, **style)


def scan(figure: Figure, curve: Dataset, geometry: object) -> None:
    """The curves of a scan. One that is per pixel is averaged, and shown at its strongest delay."""
    if "signal" in curve:
        main = "absorption" if "absorption" in curve else "signal"
        name = "-log(signal / I0)" if main == "absorption" else "signal / I0"
        title = "Signal"
    else:
        main = "difference"
        name = "-log(on) + log(off)" if curve.attrs["absorption"] else "on - off"
        title = "Pumped minus unpumped"
    pixels = curve[main].dims[1:]
    axes = panels(figure, 1 + int(main == "difference") + int(bool(pixels)))
    if pixels:
        _strongest_delay(axes.pop(0), curve[main], name, geometry)
        # Pixels rise and fall together, so their errors do not tell that of their mean.
        values = curve[[each for each in (main, "on", "off") if each in curve]]
        curve = values.where(np.isfinite(values)).mean(pixels, keep_attrs=True)
    delay_curve(axes[0], curve, main, name)
    axes[0].set_title(
        f"{title}, mean of the pixels" if pixels else f"{title}, with standard errors"
    )
    if main == "difference":
        axes[0].axhline(0, color=GREY, linewidth=0.6)
        for side, colour in (("on", ORANGE), ("off", BLUE)):
            delay_curve(axes[1], curve, side, "signal / I0", color=colour, label=side)
        axes[1].set_title("Pumped and unpumped")
        axes[1].legend()


def _strongest_delay(axes: Axes, values: DataArray, name: str, geometry: object) -> None:
    finite = values.where(np.isfinite(values))
    strength = abs(finite.mean(values.dims[1:])).fillna(0)
    frame = finite[int(strength.values.argmax())]
    if frame.ndim < 2:
        line(axes, frame, name)
    else:
        image(axes, frame, name, geometry)
    axes.set_title(f"At the delay {float(frame['delay']):.4g}")
