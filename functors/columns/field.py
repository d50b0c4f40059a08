"""What one row of a field looks like, and regions of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..runtime.arrays import Array

Name = str | tuple[str, str]

ALL_BITS = 0xFFFFFFFF
# The attributes of a `Field` whose values are all valid, or NaN or masked already.
NO_MASK: Mapping[str, Any] = {"bad_pixels": None, "valid_range": None, "mask_bits": 0}

# One entry for each axis of a row: a range with a positive step, or an integer that drops it.
Region = tuple[int | range, ...]

# The shape of rows before a cut, without any axis of modules, and the index arrays of the cut.
Crop = tuple[tuple[int, ...], tuple[Array, ...]]


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """The description of a field's rows.

    Attributes
    ----------
    shape, dtype
        Those of one row.
    framed
        Whether a train may have several rows, so that kernels see a frame axis.
    modules
        The module numbers, if the row's first axis runs over a detector's modules.
    units
        The units of the values, if known.
    dims, coords
        Names for the row's axes, and labels along some of them, for results.
    detector
        ``"agipd"``, ``"dssc"``, ``"jungfrau"`` or ``"lpd"``, if the rows are the frames of such a
        detector in a European XFEL run. The layout of raw data follows from it. With
        ``"lpd-parallel"`` a train holds all its frames in each gain stage in turn, and the field
        ``gainStage`` has each frame's stage.
    raw
        The type of detector whose raw words these are, with their offsets and gain stages. Steps
        that expect photons refuse them.
    overflows
        Whether a NaN may be a pixel that is too bright for its constants, and so counts as lit.
    module_sources
        The source of each module that the run has of this detector, by module number.
    bad_pixels
        Flags for the pixels that the file calls bad in every row, as in an EIGER's ``pixel_mask``.
        They have the shape of the row, or of its last axes.
    padding
        The value in the slots of a train's array that hold no pulse, such as the 1.0 of an XGM.
    beamlines
        For an XGM key that may mix the pulses of two beamlines: the column of each one's own key.
    crops
        The cuts that ``roi`` has made, by which a geometry finds the pixels in the frames as they
        were recorded. None if the rows come from several sources that were cut differently.
    valid_range
        The lowest and the highest valid value, if the file states any.
    mask_bits
        The bits of the field ``mask`` beside this one that make a pixel bad. None stands for all.
        It is 0 once a step has turned the bad pixels into NaN.
    stored_dtype
        After such a step, the type that these values had before it. The values with which a
        detector marks its bad pixels depend on that.

    Examples
    --------
    >>> tm.trains(np.zeros((5, 2, 3))).fields["data"].shape
    (2, 3)
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    framed: bool = False
    modules: tuple[int, ...] | None = None
    units: str | None = None
    dims: tuple[str, ...] | None = None
    coords: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    detector: str | None = None
    bad_pixels: Array | None = dataclasses.field(default=None, repr=False)
    padding: float | None = None
    beamlines: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    crops: tuple[Crop, ...] | None = dataclasses.field(default=(), repr=False)
    raw: str | None = dataclasses.field(default=None, repr=False)
    overflows: bool = dataclasses.field(default=False, repr=False)
    module_sources: Mapping[int, str] = dataclasses.field(default_factory=dict, repr=False)
    valid_range: tuple[float, float] | None = None
    mask_bits: int | None = None
    stored_dtype: np.dtype[Any] | None = dataclasses.field(default=None, repr=False)

    @property
    def size(self) -> int:
        """The number of values in a row."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes in a row."""
        return self.size * self.dtype.itemsize

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the row's axes: `dims`, or else ``module``, ``dim_0``, ``dim_1``, ..."""
        if self.dims is not None:
            return self.dims
        first = () if self.modules is None else ("module",)
        return first + tuple(f"dim_{axis}" for axis in range(len(self.shape) - len(first)))

    def without_mask(self) -> Field:
        """The description of rows in which only what is NaN or masked is bad."""
        return dataclasses.replace(self, **NO_MASK)


def whole(shape: tuple[int, ...]) -> Region:
    """The region that covers a row."""
    return tuple(range(size) for size in shape)


def as_index(region: Region) -> tuple[int | slice, ...]:
    """The NumPy index of a region."""
    return tuple(
        slice(part.start, part.stop, part.step) if isinstance(part, range) else part
        for part in region
    )


def compose(outer: Region, inner: Region) -> Region:
    """The region of the whole row that `inner` picks from within `outer`."""
    rest = iter(as_index(inner))
    return tuple(part[next(rest)] if isinstance(part, range) else part for part in outer)


def narrowed(field: Field, region: Region) -> Field:
    """The description of a region of a field."""
    index = as_index(region)
    kept = {axis: part for axis, part in enumerate(index) if isinstance(part, slice)}
    axes = field.axes
    keeps_slots = 0 in kept and (kept[0].start, kept[0].step) == (0, 1)
    crops, lead = field.crops, int(field.modules is not None)
    if region[lead:] != whole(field.shape[lead:]):
        crops = crops_after(field, index[lead:])
    return dataclasses.replace(
        field,
        beamlines=field.beamlines if keeps_slots else {},
        shape=tuple(len(part) for part in region if isinstance(part, range)),
        modules=field.modules[kept[0]] if field.modules is not None and 0 in kept else None,
        bad_pixels=bad_pixels_after(field, index),
        crops=crops,
        dims=None if field.dims is None else tuple(axes[axis] for axis in kept),
        coords={
            axes[axis]: field.coords[axes[axis]][part]
            for axis, part in kept.items()
            if axes[axis] in field.coords
        },
    )


def bad_pixels_after(field: Field, index: tuple[Any, ...]) -> Array | None:
    """`Field.bad_pixels` once a NumPy index has cut the rows."""
    if field.bad_pixels is None:
        return None
    return np.asarray(np.broadcast_to(field.bad_pixels, field.shape)[index])


def crops_after(field: Field, index: tuple[Any, ...]) -> tuple[Crop, ...] | None:
    """`Field.crops` once a NumPy index has cut the rows, or each of their modules."""
    shape = field.shape[field.modules is not None :]
    if field.crops is None or (len(shape) < 2 and not field.crops):  # Only images have a geometry.
        return field.crops
    places = []
    for grid in np.indices(shape, sparse=True):
        picked = np.asarray(np.broadcast_to(grid, shape)[index])
        without_repeats = tuple(slice(None) if stride else slice(1) for stride in picked.strides)
        places.append(np.array(picked[without_repeats]))
    return (*field.crops, (shape, tuple(places)))


def recorded_places(field: Field) -> tuple[tuple[int, ...], Array] | None:
    """The shape of the rows before any ``roi``, and each value's flat place in them, if known.

    Both leave out an axis of modules, whose numbers tell their places.
    """
    if field.crops is None:
        return None
    shape = field.shape[field.modules is not None :]
    stages = (*field.crops, (shape, ()))
    recorded = stages[0][0]
    places = np.arange(math.prod(recorded)).reshape(recorded)
    for before, index in stages:
        if places.ndim == len(before) + 1 >= 3:  # A correction has merged the planes of raw data.
            places = places[..., 0, :, :]
        if places.shape != before:
            return None
        places = places[index]
    return recorded, places
