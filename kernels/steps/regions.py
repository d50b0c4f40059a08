"""Sums over regions of interest, and the centre of mass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ..pixels import Array, Name, Region, Stored, finite, plain, shown, spread
from .masking import Flags
from .pixel_step import RegionSetup, SummingStep

# Pixel p is added to lane p % _LANES. That fixes the order of the additions, yet fills vectors.
_LANES = 256


@tm.jit
def _add_span(values: Array, flags: Flags, bits: np.uint32, lanes: Array) -> int:
    """Add the good values to their lanes, and count them."""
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
    rows: Array,
    flags: Flags,
    bits: np.uint32,
    first: Array,
    spans: Array,
    sums: Array,
    counts: Array,
) -> None:
    """`_Spans` describes `first` and `spans`."""
    lanes, none = np.zeros(_LANES), np.empty(0, flags.dtype)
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


def region_mask(region: object, field: tm.Field, what: str) -> Array:
    """The pixels of a boolean mask, or of an index that applies within each module."""
    if not isinstance(region, tuple | slice | int | type(...)):
        if np.asarray(region).dtype != bool:
            raise TypeError(f"{what} must be slices, such as np.s_[:8, 2:4], or a boolean mask.")
        chosen = spread(np.asarray(region), field, what)
    else:
        chosen = np.zeros(field.shape, bool)
        every_module = () if field.modules is None else (slice(None),)
        index: tuple[Any, ...] = (*every_module, *np.index_exp[region])
        try:
            chosen[index] = True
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


@dataclasses.dataclass(frozen=True)
class _Spans:
    """Regions as runs of neighbouring flat pixels.

    Attributes
    ----------
    names
        The name of each region.
    spans
        The start and the stop of each run.
    first
        Region r has the runs ``spans[first[r] : first[r + 1]]``.
    """

    names: Array
    first: Array
    spans: Array


@suggests_options()
class RoiSums(SummingStep[_Spans, _Spans]):
    """Adds ``roi_sum``, the sum of the good pixels in each region, and their number ``roi_pixels``.

    The sum of a region without a good pixel is NaN.

    Parameters
    ----------
    regions
        A label image, which is 0 outside the regions. Or a dict from names to regions, a list of
        them, or just one: each a boolean mask, or slices that apply within every module.
    field
        The field with the frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        Other bits of the field ``mask`` than those that the source counts, or 0 for none.

    Examples
    --------
    >>> step = kernels.RoiSums({"left": np.s_[:, :1], "diagonal": np.eye(3, dtype=bool)})
    >>> source = tm.trains(np.arange(9).reshape(1, 3, 3)).apply_frames(step)
    >>> value = tm.reduce({"sums": tm.Collect("roi_sum")}, source)["sums"]["value"]
    >>> value.sel(roi="diagonal").values
    array([12.])
    """

    acts_on = "module"
    adds_up = True

    def __init__(
        self,
        regions: object,
        *,
        field: Name | None = None,
        mask: ArrayLike | None = None,
        mask_bits: int | None = None,
    ) -> None:
        super().__init__(field=field, mask=mask, mask_bits=mask_bits)
        if isinstance(regions, tuple | slice | type(...)):
            regions = [regions]
        if isinstance(regions, list):
            regions = dict(enumerate(regions))
        self.regions: Any = regions  # A mapping from names to regions, or a label image.
        if isinstance(self.regions, Mapping) and not self.regions:
            raise ValueError("RoiSums needs at least one region.")

    @property
    def revision(self) -> int:
        """A region without a good pixel once gave 0, as where its only module was absent."""
        if self._binding is None:
            return 0
        good, modules = ~self.fixed(self.pixels).reshape(-1), len(self.pixels.modules or [0])
        regions = (pixels[good[pixels]] for pixels in self.members(self.pixels)[1])
        return int(any(len(np.unique(each * modules // good.size)) < modules for each in regions))

    def members(self, field: tm.Field) -> tuple[Array, list[Array]]:
        """The regions' names, and the flat pixels of each."""
        if not isinstance(self.regions, Mapping):
            return labelled(np.asarray(self.regions), field)
        masks = (region_mask(each, field, f"ROI {name!r}") for name, each in self.regions.items())
        return np.array(list(self.regions)), [np.flatnonzero(mask) for mask in masks]

    def prepare(self, field: tm.Field, stored: Stored) -> _Spans:
        names, members = self.members(field)
        spans = []
        for pixels in members:
            breaks = np.flatnonzero(np.diff(pixels) != 1)
            starts, lasts = pixels[np.append(0, breaks + 1)], pixels[np.append(breaks, -1)]
            spans.append(np.stack([starts, lasts + 1], axis=1))
        return _Spans(names, np.cumsum([0, *map(len, spans)]), np.concatenate(spans))

    def tables_for(self, region: Region, stored: Stored) -> _Spans:
        frame, module = self.binding.prepared, self.flat_span(region)
        spans = frame.spans.clip(module.start, module.stop) - module.start
        inside = spans[:, 0] < spans[:, 1]
        inside_before = np.append(0, inside.cumsum())
        return _Spans(frame.names, inside_before[frame.first], spans[inside])

    def sums(self, part: RegionSetup[_Spans], data: Array, mask: Array | None) -> dict[str, Array]:
        rows, flags, bits = part.masking.rows_and_flags(data, mask)
        shape = (len(rows), len(part.tables.names))
        sums, counts = tm.scratch(shape, np.float64), tm.scratch(shape, np.int64)
        _sum_spans(rows, flags, bits, part.tables.first, part.tables.spans, sums, counts)
        return {"roi_sum": sums, "roi_pixels": counts}

    def after_adding(self, sums: Mapping[str, Array]) -> Mapping[str, Array]:
        if "roi_pixels" not in sums:
            return sums
        return {**sums, "roi_sum": np.where(sums["roi_pixels"] > 0, sums["roi_sum"], np.nan)}

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        units = self.pixels.units if name == "roi_sum" else "pixels"
        return plain(field, "roi", units=units, roi=self.binding.prepared.names)


@tm.jit
def _moments(rows: Array, threshold: float, positions: Array, out: Array) -> None:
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


@dataclasses.dataclass(frozen=True)
class _Positions:
    """The names of the axes, and a table of (1 + axis, pixel) whose first line is all ones."""

    names: Array
    table: Array


@suggests_options()
class CentreOfMass(SummingStep[_Positions, Array]):
    """Adds ``centre``, the mean position of a frame's signal, and its sum ``mass``.

    Parameters
    ----------
    threshold
        Only pixels above it count, if it is given.
    positions
        Each pixel's coordinates on a last axis, such as EXtra-geom's ``get_pixel_positions()``.
        The default is the pixel's indices, which will not do for several modules.
    field
        The field with the frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        Other bits of the field ``mask`` than those that the source counts, or 0 for none.

    Examples
    --------
    >>> source = tm.trains(np.array([[[0, 0, 0], [0, 1, 3]]])).apply_frames(kernels.CentreOfMass())
    >>> tm.reduce({"at": tm.Collect("centre")}, source)["at"]["value"].values
    array([[1.  , 1.75]])
    """

    acts_on = "module"
    adds_up = True

    def __init__(
        self,
        threshold: float | None = None,
        *,
        positions: ArrayLike | None = None,
        field: Name | None = None,
        mask: ArrayLike | None = None,
        mask_bits: int | None = None,
    ) -> None:
        super().__init__(field=field, mask=mask, mask_bits=mask_bits)
        self.threshold = -math.inf if threshold is None else finite(threshold, "The threshold")
        self.positions = None if positions is None else np.asarray(positions, float)

    def prepare(self, field: tm.Field, stored: Stored) -> _Positions:
        if self.positions is None:
            if field.modules is not None and len(field.modules) > 1:
                raise tm.DataError(f"For {shown(field)}, CentreOfMass needs their positions=.")
            image_axes = slice(0 if field.modules is None else 1, None)
            axes = np.indices(field.shape)[image_axes]
            names = np.array(field.axes[image_axes])
        else:
            if self.positions.shape[:-1] != field.shape or not 0 < self.positions.shape[-1] <= 3:
                raise tm.DataError(
                    f"The positions have shape {self.positions.shape}, but the data has "
                    f"{shown(field)}. Give up to three coordinates of each pixel on a last axis."
                )
            axes = np.moveaxis(self.positions, -1, 0)
            names = np.array(["x", "y", "z"][: len(axes)])
        table = np.vstack([np.ones(field.size), axes.reshape(len(axes), field.size)])
        return _Positions(names, table)

    def tables_for(self, region: Region, stored: Stored) -> Array:
        return np.ascontiguousarray(self.binding.prepared.table[:, self.flat_span(region)])

    def sums(self, part: RegionSetup[Array], data: Array, mask: Array | None) -> dict[str, Array]:
        rows = part.masking.cleaned(data, mask)
        sums = np.empty((len(rows), len(part.tables)))
        _moments(rows, rows.dtype.type(self.threshold), part.tables, sums)
        return {"moments": sums[:, 1:], "mass": sums[:, 0]}

    def after_adding(self, sums: Mapping[str, Array]) -> Mapping[str, Array]:
        if "moments" not in sums:
            return sums
        rest = dict(sums)
        mass = rest["mass"][:, None]
        return {"centre": rest.pop("moments") / np.where(mass != 0, mass, np.nan)} | rest

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        if name == "mass":
            return plain(field, units=self.pixels.units)
        units = "pixels" if self.positions is None else None
        return plain(field, "axis", units=units, axis=self.binding.prepared.names)
