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
NO_MASK: Mapping[str, Any] = {
    "bad_pixels": None,
    "valid_range": None,
    "mask_bits": 0,
    "has_gaps": False,
}

# One entry for each axis of a row: a range, or an integer that drops it. Columns are cut by
# ranges with positive steps.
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
    usual_units
        Those that the detector's files have where they state none: keV for a corrected JUNGFRAU.
    photon_energy
        In keV, if the frames are in units of energy and their file states it.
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
        After a cache or a file it is None, and both are known to have pulses.
    crops
        The cuts that ``roi`` has made, by which constants, masks and a geometry find the pixels in
        the frames as they were recorded. None if the rows' sources were cut differently.
    valid_range
        The lowest and the highest valid value, if the file states any.
    mask_bits
        The bits of the field ``mask`` beside this one that make a pixel bad. None stands for all.
        It is 0 once a step has turned the bad pixels into NaN.
    has_gaps
        Whether its NaN or masked values stand for bad pixels, as after such a step. They then stay
        bad whatever a user's function makes of them.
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
    has_gaps: bool = dataclasses.field(default=False, repr=False)
    usual_units: str | None = dataclasses.field(default=None, repr=False)
    photon_energy: float | None = dataclasses.field(default=None, repr=False)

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
        """The description of rows whose bad pixels were filled, so that each value counts."""
        return dataclasses.replace(self, **NO_MASK)


def whole(shape: tuple[int, ...]) -> Region:
    """The region that covers a row."""
    return tuple(range(size) for size in shape)


def as_index(region: Region) -> tuple[int | slice, ...]:
    """The NumPy index of a region."""
    return tuple(as_slice(part) if isinstance(part, range) else part for part in region)


def as_slice(part: range) -> slice:
    """A range that runs down to 0 stops at a negative number, which a slice takes from the end."""
    return slice(part.start, part.stop if part.stop >= 0 else None, part.step)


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
    if field.crops is None or not shape:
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


def position_in_detector(field: Field) -> tuple[Field, Region] | None:
    """Where a field's pixels lie in the frames as they were recorded, if they form a box there.

    Returns
    -------
    field
        The description of the whole frames, with the axes that this field has.
    region
        A range for each of those axes. It runs backwards where the pixels were flipped.
    """
    found = recorded_places(field) if field.crops and field.size else None
    if found is None or (box := _box_of(*found)) is None:
        return None
    modules = () if field.modules is None else field.shape[:1]
    recorded = dataclasses.replace(
        field, shape=modules + found[0], dims=None, coords={}, bad_pixels=None, crops=()
    )
    region = whole(modules) + box
    pairs = zip(region, recorded.shape, strict=True)
    uncut = narrowed(recorded, tuple(range(n) if isinstance(p, range) else p for p, n in pairs))
    region = tuple(part for part in region if isinstance(part, range))
    bad_pixels = None
    if field.bad_pixels is not None:
        bad_pixels = np.zeros(uncut.shape, bool)
        bad_pixels[as_index(region)] = field.bad_pixels
    return dataclasses.replace(uncut, dims=field.dims, bad_pixels=bad_pixels), region


def _box_of(recorded: tuple[int, ...], places: Array) -> Region | None:
    """The region of the recorded shape that has these flat places, if there is one."""
    corner = [int(at) for at in np.unravel_index(places.flat[0], recorded)]
    box: list[int | range] = list(corner)
    axis = len(recorded)
    for own in reversed(range(places.ndim)):
        length, axis, step = places.shape[own], axis - 1, 1
        if length > 1:
            neighbour = np.unravel_index(places.take(1, own).flat[0], recorded)
            steps = np.subtract(neighbour, corner)
            axis = int(np.abs(steps).argmax())
            step = int(steps[axis])
        if axis < 0 or not step:
            return None
        box[axis] = range(corner[axis], corner[axis] + length * step, step)
    chosen = np.arange(math.prod(recorded)).reshape(recorded)[as_index(tuple(box))]
    return tuple(box) if np.array_equal(chosen, places) else None
