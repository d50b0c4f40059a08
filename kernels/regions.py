"""Sums over regions of interest, and the centre of mass."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ..functors.runtime.declared import fingerprinted
from .pixel_step import PixelStep
from .pixels import Array, Stored, finite, flat, plain, shown, spread

# Pixel p is added to lane p % _LANES. That fixes the order of the additions, yet fills vectors.
_LANES = 256


@tm.jit
def _add_span(values: Any, flags: Any, bits: Any, lanes: Any) -> Any:
    count = 0
    if len(flags):
        for p in range(len(values)):
            x = np.float64(values[p])
            used = (x == x) & (np.uint32(flags[p] & bits) == 0)
            lanes[p] += x if used else 0.0
            count += used
    else:
        for p in range(len(values)):
            x = np.float64(values[p])
            lanes[p] += x if x == x else 0.0
            count += x == x
    return count


@tm.jit
def _sum_spans(
    rows: Any, flags: Any, bits: Any, first: Any, spans: Any, sums: Any, counts: Any
) -> None:
    lanes, none = np.zeros(_LANES), np.empty(0, np.uint32)
    for i in range(len(rows)):
        for region in range(len(first) - 1):
            count = widest = 0
            for k in range(first[region], first[region + 1]):
                for a in range(spans[k, 0], spans[k, 1], _LANES):
                    b = min(a + _LANES, spans[k, 1])
                    flag = flags[i % len(flags), a:b] if len(flags) else none
                    count += _add_span(rows[i, a:b], flag, bits, lanes)
                    widest = max(widest, b - a)
            total = 0.0
            for lane in range(widest):
                total += lanes[lane]
                lanes[lane] = 0
            sums[i, region], counts[i, region] = total, count


def region_mask(region: Any, field: tm.Field, what: str) -> Array:
    """The pixels of a boolean mask, or of an index that applies within each module."""
    if not isinstance(region, tuple | slice | int | type(...)):
        if np.asarray(region).dtype != bool:
            raise TypeError(f"{what} must be slices, such as np.s_[:8, 2:4], or a boolean mask.")
        chosen = spread(region, field, what)
    else:
        chosen = np.zeros(field.shape, bool)
        try:
            chosen[(slice(None),) * (field.modules is not None) + np.index_exp[region]] = True
        except IndexError as error:
            raise tm.DataError(f"{what} does not fit {shown(field)}: {error}") from None
    if not chosen.any():
        raise tm.DataError(f"{what} holds no pixel of {shown(field)}.")
    return chosen


def labelled(labels: ArrayLike, field: tm.Field) -> tuple[Array, list[Array]]:
    """The positive labels of an image, and the flat pixels of each."""
    image = spread(labels, field, "The label image").reshape(-1)
    if image.dtype.kind not in "biu" or not (image > 0).any():
        raise ValueError("A label image has integers: 1 or more in the regions, and 0 outside.")
    inside = np.flatnonzero(image > 0)
    inside = inside[image[inside].argsort(kind="stable")]
    names, starts = np.unique(image[inside].astype(np.int64), return_index=True)
    return names, np.split(inside, starts[1:])


@fingerprinted("RoiSums", "first names regions spans")
class RoiSums(PixelStep):
    """Adds ``roi_sum``, the sum of the good pixels in each region, and their number ``roi_pixels``.

    Parameters
    ----------
    regions
        A label image, which is 0 outside the regions. Or a dict from names to regions, a list of
        them, or just one: each a boolean mask, or slices that apply within every module.
    field, mask, mask_bits
        As for `LitPixels`.

    Examples
    --------
    >>> step = kernels.RoiSums({"left": np.s_[:, :1], "diagonal": np.eye(3, dtype=bool)})
    >>> source = tm.trains(np.arange(9).reshape(1, 3, 3)).apply_frames(step)
    >>> value = tm.reduce({"sums": tm.Collect("roi_sum")}, source)["sums"]["value"]
    >>> value.sel(roi="diagonal").values
    array([12.])
    """

    def __init__(self, regions: Any, **masks: Any) -> None:
        super().__init__(**masks)
        if isinstance(regions, tuple | slice | type(...)):
            regions = [regions]
        self.regions = dict(enumerate(regions)) if isinstance(regions, list) else regions
        if isinstance(self.regions, Mapping) and not self.regions:
            raise ValueError("RoiSums needs at least one region.")

    def members(self, field: tm.Field) -> tuple[Array, list[Array]]:
        """The regions' names, and the flat pixels of each."""
        if not isinstance(self.regions, Mapping):
            return labelled(self.regions, field)
        masks = (region_mask(each, field, f"ROI {name!r}") for name, each in self.regions.items())
        return np.array(list(self.regions)), [np.flatnonzero(mask) for mask in masks]

    def prepare(self, field: tm.Field, stored: Stored) -> None:
        self.names, members = self.members(field)
        spans = []
        for pixels in members:
            breaks = np.flatnonzero(np.diff(pixels) != 1)
            starts, lasts = pixels[np.append(0, breaks + 1)], pixels[np.append(breaks, -1)]
            spans.append(np.stack([starts, lasts + 1], axis=1))
        self.first, self.spans = np.cumsum([0, *map(len, spans)]), np.concatenate(spans)

    def __call__(self, data: Array, mask: Array | None = None) -> dict[str, Array]:
        flags = self.flags(data, mask)
        sums, counts = (tm.scratch((len(data), len(self.names)), kind) for kind in ("f8", "i8"))
        _sum_spans(flat(data), *flags, self.first, self.spans, sums, counts)
        return {"roi_sum": sums, "roi_pixels": counts}

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        units = self.pixels.units if name == "roi_sum" else "pixels"
        return plain(field, "roi", units=units, roi=self.names)


@tm.jit
def _moments(rows: Any, threshold: Any, positions: Any, out: Any) -> None:
    """The first of `positions` is all ones, for the mass."""
    lanes = np.empty((len(positions), _LANES))
    for i in range(len(rows)):
        lanes[:] = 0
        for a in range(0, rows.shape[1], _LANES):
            values = rows[i, a : a + _LANES]
            for axis in range(len(positions)):
                lane, at = lanes[axis], positions[axis, a : a + _LANES]
                for p in range(len(values)):
                    x, place = values[p], at[p]
                    lane[p] += np.float64(x) * place if x > threshold else 0.0
        for axis in range(len(positions)):
            out[i, axis] = lanes[axis].sum()


@fingerprinted("CentreOfMass", "names positions table threshold")
class CentreOfMass(PixelStep):
    """Adds ``centre``, the mean position of a frame's signal, and its sum ``mass``.

    Parameters
    ----------
    threshold
        Only pixels above it count, if it is given.
    positions
        Each pixel's coordinates on a last axis, such as EXtra-geom's ``get_pixel_positions()``.
        The default is the pixel's indices, which will not do for several modules.
    field, mask, mask_bits
        As for `LitPixels`.

    Examples
    --------
    >>> source = tm.trains(np.array([[[0, 0, 0], [0, 1, 3]]])).apply_frames(kernels.CentreOfMass())
    >>> tm.reduce({"at": tm.Collect("centre")}, source)["at"]["value"].values
    array([[1.  , 1.75]])
    """

    def __init__(
        self, threshold: float | None = None, *, positions: ArrayLike | None = None, **masks: Any
    ) -> None:
        super().__init__(**masks)
        self.threshold = -math.inf if threshold is None else finite(threshold, "The threshold")
        self.positions = None if positions is None else np.asarray(positions, float)

    def prepare(self, field: tm.Field, stored: Stored) -> None:
        if self.positions is None:
            lead = int(field.modules is not None)
            if lead and field.shape[0] > 1:
                raise tm.DataError(f"For {shown(field)}, CentreOfMass needs their positions=.")
            axes, self.names = np.indices(field.shape)[lead:], np.array(field.axes[lead:])
        else:
            if self.positions.shape[:-1] != field.shape or not 0 < self.positions.shape[-1] <= 3:
                raise tm.DataError(
                    f"The positions have shape {self.positions.shape}, but the data has "
                    f"{shown(field)}. Give up to three coordinates of each pixel on a last axis."
                )
            axes = np.moveaxis(self.positions, -1, 0)
            self.names = np.array(["x", "y", "z"][: len(axes)])
        self.table = np.ascontiguousarray(np.vstack([np.ones(field.size), flat(axes)]))

    def __call__(self, data: Array, mask: Array | None = None) -> dict[str, Array]:
        rows = self.cleaned(data, mask)
        sums = np.empty((len(rows), len(self.table)))
        _moments(rows, rows.dtype.type(self.threshold), self.table, sums)
        mass = sums[:, :1]
        return {"centre": sums[:, 1:] / np.where(mass != 0, mass, np.nan), "mass": mass[:, 0]}

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        if name == "mass":
            return plain(field, units=self.pixels.units)
        return plain(
            field, "axis", units="pixels" if self.positions is None else None, axis=self.names
        )
