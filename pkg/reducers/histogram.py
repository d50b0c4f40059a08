"""Histograms, over whole rows or for each pixel.

Values are first given a place: 0 below the bins, 1 to n within them, and n + 1 above them.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.columns.field import Field, Name
from ..functors.errors import DataError
from ..functors.runtime.arrays import Array, is_masked
from ..functors.runtime.buffers import scratch
from ..functors.runtime.jit import jit
from ..functors.runtime.public import suggests_options
from .base import About, Arrays, Attributes, Batch, Reducer, Slot
from .combining import ExpectedOutputs, add_exactly
from .numeric import flat, loop_rows, require_real
from .shaping import native

if TYPE_CHECKING:
    import xarray

MOST_BINS = 1 << 24
_STRIP = 512


@jit
def _place_even(values: Array, edges: Array, grid: Array, places: Array) -> None:
    """Arithmetic finds the places. A strip with a value too near an edge is checked against them.

    `grid` has numbers in the type of the arithmetic; see `_even_grid`.
    """
    first, scale, doubt, half, one, highest = grid[0], grid[1], grid[2], grid[3], grid[4], grid[5]
    for start in range(0, len(values), _STRIP):
        part, out = values[start : start + _STRIP], places[start : start + _STRIP]
        doubtful = np.int32(0)
        for p in range(len(part)):
            place = (grid.dtype.type(part[p]) - first) * scale + one
            place = place if place > half else half
            place = place if place < highest else highest
            whole = np.int32(place)
            out[p] = whole
            from_centre = abs(place - grid.dtype.type(whole) - half)
            doubtful = np.int32(doubtful + (from_centre >= doubt))
        if doubtful:
            _place_by_edges(part, edges, out)


@jit
def _place_by_edges(values: Array, edges: Array, places: Array) -> None:
    """Arithmetic finds the nearest edge, and comparing with that edge makes the place exact."""
    first, last = edges[0], np.float64(len(edges) - 1)
    scale = last / (edges[-1] - first)
    for p in range(len(values)):
        near = (np.float64(values[p]) - first) * scale + 0.5
        near = near if near > 0 else 0.0
        places[p] = np.int32(near if near < last else last)
    for p in range(len(values)):
        places[p] += np.float64(values[p]) >= edges[places[p]]


def _even_grid(edges: Array, dtype: np.dtype[Any]) -> Array:
    """The numbers for `_place_even`, in the narrowest floats that hold the values.

    The third is how far from its bin's centre a value must be for rounding to matter.
    """
    real, bins = np.promote_types(dtype, np.float32), len(edges) - 1
    with np.errstate(all="ignore"):
        first, scale = np.array([edges[0], bins / (edges[-1] - edges[0])]).astype(real)
        off = np.abs((edges - first) * scale - np.arange(bins + 1)).max()
    doubt = 0.5 - off - 4 * (bins + 2) * float(np.finfo(real).eps)
    return np.array([first, scale, doubt if doubt > 0 else -1, 0.5, 1, bins + 1.5], real)


@jit
def _place_any(values: Array, edges: Array, places: Array) -> None:
    """A binary search without branches, which the processor could not predict."""
    for p in range(len(values)):
        x, low, size = values[p], 0, len(edges) - 1
        while size > 1:
            half = size // 2
            low += half * (edges[low + half] <= x)
            size -= half
        places[p] = low + 1 if edges[0] <= x <= edges[-1] else 0


@jit
def _place_of(code: int, table: Array | None) -> int:
    """Without a table, the codes are the places."""
    if table is None:
        return code
    return table[code]  # type: ignore[no-any-return]


@jit
def _tally(counts: Array, codes: Array, table: Array | None, group: Array, weights: Array) -> None:
    bins, pixels = counts.shape[1], codes.shape[1]
    # Neighbours tend to fall in one bin, so they count in separate copies and need not wait.
    copies = np.empty((4, bins + 2 if pixels >= 4 * bins else 0), np.int64)
    a, b, c, d = copies[0], copies[1], copies[2], copies[3]
    for i in range(len(codes)):
        out, row, weight = counts[group[i]], codes[i], weights[i]
        if len(a):
            copies[:] = 0
            for p in range(pixels // 4):
                a[_place_of(row[4 * p], table)] += 1
                b[_place_of(row[4 * p + 1], table)] += 1
                c[_place_of(row[4 * p + 2], table)] += 1
                d[_place_of(row[4 * p + 3], table)] += 1
            for j in range(bins):
                out[j] += weight * (a[j + 1] + b[j + 1] + c[j + 1] + d[j + 1])
            row = row[pixels // 4 * 4 :]
        for p in range(len(row)):
            at = np.int64(_place_of(row[p], table)) - 1
            if 0 <= at < bins:
                out[at] += weight


@jit
def _tally_pixels(
    counts: Array, codes: Array, table: Array | None, group: Array, weights: Array
) -> None:
    """A strip at a time, so that the rows of a batch find its counters in the cache."""
    bins = counts.shape[1]
    for start in range(0, codes.shape[1], _STRIP):
        for i in range(len(codes)):
            out, row, weight = counts[group[i]], codes[i, start : start + _STRIP], weights[i]
            for p in range(len(row)):
                j = np.int64(_place_of(row[p], table)) - 1
                if 0 <= j < bins:
                    out[j, start + p] += weight


class _Placer:
    """Finds the places of values of one type."""

    def __init__(self, edges: Array, dtype: np.dtype[Any]) -> None:
        common = np.result_type(edges, dtype)
        exact = common.kind != "f" and dtype.itemsize == 8  # Floats would round these.
        self._edges = edges = edges.astype(common if exact else np.float64)
        with np.errstate(all="ignore"):
            scale = (len(edges) - 1) / (edges[-1] - edges[0])
            off = np.abs((edges - edges[0]) * scale - np.arange(len(edges)))
        # Edges within a quarter of a bin of an even grid can be found by arithmetic.
        self._even = not exact and bool((off < 0.25).all())
        if self._even:
            edges[-1] = np.nextafter(edges[-1], np.inf)  # The last bin includes its right edge.
            self._grid = _even_grid(edges, dtype)
        # Integers of 16 bits or fewer look their places up, in a table of all their values.
        self._table = None
        if dtype.kind != "f" and dtype.itemsize <= 2:
            every = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
            places = np.searchsorted(edges, every, "right")
            if not self._even:
                places[every == edges[-1]] -= 1
            self._table = places.astype(np.uint32)

    def codes(self, rows: Array, mask: Array | None) -> tuple[Array, Array | None]:
        """Unsigned codes for flat rows, and the table for `_place_of`."""
        if self._table is not None:
            codes = rows.view(f"u{rows.itemsize}")
            if mask is None:
                return codes, self._table
            places = self._table[codes]
        else:
            places = scratch(rows.shape, np.uint32)
            if self._even:
                _place_even(rows.reshape(-1), self._edges, self._grid, places.reshape(-1))
            else:
                _place_any(rows.reshape(-1), self._edges, places.reshape(-1))
        if mask is not None:
            places *= ~flat(mask)
        return places, None


def _checked_bins(bins: int | Sequence[float] | Array, ends: Sequence[float] | None) -> int | Array:
    """The number of bins, or their edges. Their number is checked before any array is made."""
    if isinstance(bins, numbers.Integral):
        bounds = np.array(ends if ends is not None else (), float)
        if bounds.shape != (2,) or not (np.isfinite(bounds).all() and bounds[0] < bounds[1]):
            raise ValueError(
                f"With a number of bins, Histogram needs range=(low, high), not {ends!r}, "
                "since the data is read only once. tm.Min and tm.Max can find it."
            )
        _check_number(int(bins))
        return int(bins)
    if ends is not None:
        raise ValueError("Histogram takes range= only with a number of bins, not with edges.")
    if isinstance(bins, Sequence) and len(bins) > MOST_BINS:  # A range() only claims its length.
        _check_number(len(bins) - 1)
    edges = np.array(bins)
    if edges.dtype.kind not in "iuf" or edges.ndim != 1:
        raise ValueError(f"bins must be a number of bins or a list of edges, not {bins!r}.")
    if not (edges[1:] > edges[:-1]).all():
        raise ValueError("The edges of a Histogram must rise, such as np.linspace(0, 1, 11).")
    _check_number(len(edges) - 1)
    return edges


def _check_number(bins: int) -> None:
    if not 1 <= bins <= MOST_BINS:
        raise ValueError(f"A Histogram has 1 to {MOST_BINS:,} bins, not {bins:,}.")


def _centres(edges: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(edges[:-1].astype(float) / 2 + edges[1:].astype(float) / 2)


@dataclasses.dataclass(frozen=True)
class _JointBins:
    """The bins of several fields, each along its own axis."""

    names: list[Name]
    bins: list[int | Array]
    edges: list[Array]
    units: Sequence[str | None] = ()
    placers: dict[object, _Placer] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, names: list[Name], bins: Any, ends: Sequence[Any] | None) -> _JointBins:
        if not names or not all(isinstance(name, str | tuple) for name in names):
            raise TypeError(f"Histogram takes a field's name or a list of them, not {names!r}.")
        each_bins = list(bins) if np.iterable(bins) else [bins] * len(names)
        each_ends = [None] * len(names) if ends is None else list(ends)
        if not len(set(names)) == len(names) == len(each_bins) == len(each_ends):
            raise ValueError(
                f"A Histogram of {names} needs distinct fields, and an entry for each in bins= and "
                "in range=, such as bins=(4, 4), range=[(0, 8), (0, 8)]."
            )
        checked = list(map(_checked_bins, each_bins, each_ends))
        _check_number(math.prod(n if isinstance(n, int) else len(n) - 1 for n in checked))
        edges = [np.histogram_bin_edges([], *pair) for pair in zip(checked, each_ends, strict=True)]
        return cls(list(names), checked, edges)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(edges) - 1 for edges in self.edges)

    def add(self, counts: Array, batch: Batch) -> None:
        fields = [batch.masked(), *(batch.beside[name] for name in self.names[1:])]
        at, inside = batch.group[:, None], np.ones((), bool)
        for axis, (values, size) in enumerate(zip(fields, self.shape, strict=True)):
            rows = loop_rows(np.asarray(values))
            if (axis, rows.dtype) not in self.placers:
                self.placers[axis, rows.dtype] = _Placer(self.edges[axis], rows.dtype)
            mask = np.ma.getmaskarray(values) if is_masked(values) else None
            codes, table = self.placers[axis, rows.dtype].codes(rows, mask)
            places = (codes if table is None else table[codes]).astype(np.int64)
            inside = inside & (places >= 1) & (places <= size)
            at = at * size + places - 1
        if batch.weights is None:
            np.add.at(counts.reshape(-1), at[inside], 1)
        else:
            weights = np.broadcast_to(batch.weights[:, None], at.shape)
            np.add.at(counts.reshape(-1), at[inside], weights[inside])

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        dims = tuple((name if isinstance(name, str) else name[1]) for name in self.names)
        dims = tuple(dim.replace("/", "_") for dim in dims)  # A saved result can have no slash.
        coords: dict[str, object] = {}
        for dim, edges, units in zip(dims, self.edges, self.units, strict=True):
            attrs = {"units": units} if units else {}
            coords[dim] = (dim, _centres(edges), attrs)
            coords[f"{dim}_edges"] = (f"{dim}_edge", edges.copy(), attrs)
        return about.dataset(outputs, dims={"count": dims}, coords=coords)


@suggests_options()
class Histogram(Reducer):
    """The ``count`` of values in each bin, or the sum of their weights, as from ``np.histogram``.

    The dimension ``bin`` is labelled with the centres, and the coordinate ``edges`` has the edges.
    Bins include their left edge, and the last one its right edge too. NaN is left out.

    Parameters
    ----------
    bins
        The rising edges, or the number of equal bins in `range`; at most 16,777,216. With several
        fields, it is one number for all, or a list with an entry for each, and so is `range`.
    range
        The first and last edge. It must be given with a number, as the data is read only once.
    per_pixel
        Whether each pixel gets a histogram of its own.
    field
        The field whose rows are reduced. ``"data"`` also stands for a source's only field. A list
        of fields counts them together, as ``np.histogramdd`` does. Each is then a dimension, with
        its edges in the coordinate ``<field>_edges``.
    by
        What to group the rows by: a field, `Bins`, `Steps`, `Pattern`, or a list of these.
    where
        A field that is true for the rows to use, or for the pixels if it has the rows' shape.
    weights
        A field with a weight for each row or train.

    Examples
    --------
    >>> rows = np.array([[0, 1, 1], [1, 4, 9]])
    >>> found = tm.reduce({"h": tm.Histogram(bins=2, range=(0, 4))}, rows)["h"]
    >>> found["count"].values, found["edges"].values
    (array([4, 1]), array([0., 2., 4.]))
    """

    _outputs = ExpectedOutputs(("count",))
    _joint: _JointBins | None = None

    def __init__(
        self,
        field: Name | list[Name] = "data",
        bins: int | Sequence[Any] | Array = 100,
        by: object = None,
        *,
        range: Sequence[Any] | None = None,
        per_pixel: bool = False,
        where: Name | None = None,
        weights: Name | None = None,
    ) -> None:
        if isinstance(field, list):
            if per_pixel:
                raise ValueError("A Histogram of several fields cannot be per_pixel.")
            self._joint = _JointBins.of(field, bins, range)
            super().__init__(field[0], by, where=where, weights=weights)
            self.needs = tuple(field[1:])
            self.bins: Any = self._joint.bins
        else:
            super().__init__(field, by, where=where, weights=weights)
            self.bins = _checked_bins(bins, range)
        self.range = None if range is None else tuple(range)
        self.per_pixel = bool(per_pixel)

    @property
    def pixelwise(self) -> bool:  # type: ignore[override]
        return self.per_pixel

    @property
    def _size(self) -> int:
        return self.bins if isinstance(self.bins, int) else len(self.bins) - 1

    def _edges(self, dtype: np.dtype[Any]) -> Array:
        """NumPy rounds the edges of equal bins to the type of the data."""
        like = np.empty(0, np.uint8 if dtype.kind == "b" else native(dtype))
        return np.histogram_bin_edges(like, self.bins, self.range)

    @functools.cached_property
    def _placers(self) -> dict[np.dtype[Any], _Placer]:
        return {}

    def bind(self, field: Field, beside: Mapping[Name, Field]) -> Reducer:
        if self._joint is None:
            return self
        fields = (field, *(beside[name] for name in self.needs))
        for name, each in zip(self._joint.names, fields, strict=True):
            if each.dtype.kind not in "biuf" or each.shape != field.shape:
                raise DataError(
                    f"A Histogram of several fields needs real numbers in rows of one shape, but "
                    f"{name!r} has {each.dtype} of shape {each.shape}."
                )
        bound = copy.copy(self)
        bound._joint = dataclasses.replace(self._joint, units=[each.units for each in fields])
        return bound

    def state(self, field: Field) -> dict[str, Slot]:
        require_real(self, field)
        dtype = np.int64 if self.weights is None else np.float64
        if self._joint is not None:
            return {"count": Slot(self._joint.shape, dtype)}
        self._edges(field.dtype)  # Refuses more bins than the type can tell apart.
        shape = (self._size, *(field.shape if self.per_pixel else ()))
        return {"count": Slot(shape, dtype)}

    def update(self, state: Arrays, batch: Batch) -> None:
        if self._joint is not None:
            return self._joint.add(state["count"], batch)
        rows, counts, dtype = loop_rows(batch.values), state["count"], batch.values.dtype
        if dtype not in self._placers:
            self._placers[dtype] = _Placer(self._edges(dtype), rows.dtype)
        codes, table = self._placers[dtype].codes(rows, batch.mask)
        weights = np.ones(len(rows), np.int64) if batch.weights is None else batch.weights
        if self.per_pixel:
            counts = counts.reshape(len(counts), self._size, rows.shape[1])
            _tally_pixels(counts, codes, table, batch.group, weights)
        else:
            _tally(counts, codes, table, batch.group, weights)

    def merge(self, state: Arrays, other: Arrays) -> None:
        state["count"] += other["count"]

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        if self._joint is not None:
            return self._joint.present(outputs, about)
        edges = self._edges(about.field.dtype).copy()
        units = {"units": about.field.units} if about.field.units else {}
        return about.dataset(
            outputs,
            dims={"count": ("bin", *(about.field.axes if self.per_pixel else ()))},
            coords={"bin": ("bin", _centres(edges), units), "edges": ("edge", edges, units)},
        )

    @classmethod
    def combine_outputs(cls, first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
        return {"count": add_exactly(first["count"], second["count"])}
