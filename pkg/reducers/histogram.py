"""Histograms, over whole rows or for each pixel."""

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
from ..functors.runtime.public import suggests_options
from ..functors.steps.step import Step
from .base import About, Arrays, Attributes, Batch, Reducer, Slot
from .binning import CountInBins, Placer, tally_pixels
from .combining import ExpectedOutputs, add_exactly
from .numeric import loop_rows, require_real
from .shaping import native

if TYPE_CHECKING:
    import xarray

MOST_BINS = 1 << 24
# Up to this many bins, and with this many pixels for each, counts are small beside a module.
_MOST_MODULE_BINS = 4096
_PIXELS_FOR_BIN = 16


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
    placers: dict[object, Placer] = dataclasses.field(default_factory=dict)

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
                self.placers[axis, rows.dtype] = Placer(self.edges[axis], rows.dtype)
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
    _gets_counts = False  # Whether its rows are the histograms of frames.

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
    def _placers(self) -> dict[np.dtype[Any], Placer]:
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

    def _after_modules(self, field: Field) -> tuple[Step, Reducer] | None:
        if type(self) is not Histogram or self.per_pixel or self._joint is not None:
            return None
        module_pixels = field.size // len(field.modules or [0])
        if self._size > min(_MOST_MODULE_BINS, module_pixels // _PIXELS_FOR_BIN):
            return None
        adding = copy.copy(self)
        adding._gets_counts = True
        self.state(field)  # This refuses what cannot be counted.
        return CountInBins(self._edges(field.dtype), field.dtype), adding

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
        if self._gets_counts:
            weights = 1 if batch.weights is None else batch.weights[:, None]
            return np.add.at(state["count"], batch.group, weights * batch.values)
        rows, counts, dtype = loop_rows(batch.values), state["count"], batch.values.dtype
        if dtype not in self._placers:
            self._placers[dtype] = Placer(self._edges(dtype), rows.dtype)
        placer = self._placers[dtype]
        weights = np.ones(len(rows), np.int64) if batch.weights is None else batch.weights
        if self.per_pixel:
            counts = counts.reshape(len(counts), self._size, rows.shape[1])
            tally_pixels(counts, *placer.codes(rows, batch.mask), batch.group, weights)
        else:
            placer.tally(counts, rows, batch.mask, batch.group, weights)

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
