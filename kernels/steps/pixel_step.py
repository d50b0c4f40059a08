"""The bases of the steps on pixels.

A step exists in three forms. Each is a copy of the one before, so that a subclass's methods hold
in all of them, and none is changed once it has been handed out::

    as the user made it  --bind-->  with a `Binding`  --for_region-->  with a `RegionSetup`
                         (caller)   to one field       (worker)        for one region
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Generic, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.columns.field import recorded_places
from ...functors.columns.masks import checked_bits
from ..pixels import (
    ALL_BITS,
    ActsOn,
    Array,
    Name,
    Region,
    Stored,
    loop_dtype,
    spread,
    whole,
)
from .masking import NO_FLAGS, Flags, Masking

Prepared = TypeVar("Prepared")
Tables = TypeVar("Tables")


@dataclasses.dataclass(frozen=True)
class Binding(Generic[Prepared]):
    """What a step has learned about the field that it was added to.

    Attributes
    ----------
    field, pixels
        The description of the rows, and of their pixels. These differ for raw data with planes.
    prepared
        What the step's `PixelStep.prepare` gave.
    """

    field: tm.Field
    pixels: tm.Field
    prepared: Prepared


@dataclasses.dataclass(frozen=True)
class RegionSetup(Generic[Tables]):
    """All that a step needs to work on one region of the frames."""

    region: Region
    masking: Masking
    tables: Tables


def nothing_stored(key: str) -> None:
    """Stands for ``stored`` where the rows that a step will see are unknown."""


class PixelStep(tm.Step, Generic[Prepared, Tables]):
    """A step that leaves out the field's bad pixels, and those of its own `mask`."""

    has_own_bits = False  # Whether `mask_bits` has a use without the field.
    _knows_fixed_mask = True
    _binding: Binding[Prepared] | None = None
    _own_region: Region | None = None

    def __init__(
        self,
        *,
        field: Name | None = None,
        mask: ArrayLike | None = None,
        mask_bits: int | None = None,
    ) -> None:
        if mask is not None and np.ndim(mask) == 0:
            raise TypeError(
                "mask= takes an array that is nonzero at bad pixels. To leave the stored mask "
                "unread, pass mask_bits=0."
            )
        if mask_bits is not None:
            checked_bits(mask_bits)
        self.field = field
        self.mask = None if mask is None else np.asarray(mask) != 0
        self.mask_bits = mask_bits

    # What each kind of step fills in.

    def prepare(self, field: tm.Field, stored: Stored) -> Prepared:
        """Refuse data that does not suit the step, and work out what all regions share."""
        return cast("Prepared", None)

    def pixels_of(self, field: tm.Field, prepared: Prepared) -> tm.Field:
        """The description of the pixels in a row."""
        return field

    def tables_for(self, region: Region, stored: Stored) -> Tables:
        """What the step's loop needs for a region of `pixels`."""
        return cast("Tables", None)

    # From the user's step to the bound one.

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        name = type(self).__name__
        if field.dtype.kind not in "biuf" or field.dtype.itemsize > 8:
            raise tm.DataError(f"{name} works on real numbers, not on {field.dtype}.")
        bound = copy.copy(self)  # The step may be added to other sources too.
        if field.bad_pixels is not None and field.bad_pixels.any():
            bound.mask = self.fixed(field) | field.bad_pixels
        prepared = bound.prepare(field, stored)
        pixels = bound.pixels_of(field, prepared)
        if dict(zip(pixels.axes, pixels.shape, strict=True)).get("data_gain", 1) > 1:
            raise tm.DataError(
                f"{name} would take the gain plane of raw data for pixels. Apply Correct first, "
                "or keep the signal plane with roi(0)."
            )
        bound.fixed(pixels)  # This refuses a mask of another shape.
        bound._binding = Binding(field, pixels, prepared)

        if self.mask_bits and not self.has_own_bits:
            bound.needs = (*bound.needs, "mask")  # The bits would be ignored without it.
        elif self.mask_bits or (self.mask_bits is None and field.mask_bits != 0):
            bound.wants = (*bound.wants, "mask")
        return bound

    @property
    def binding(self) -> Binding[Prepared]:
        if self._binding is None:
            raise TypeError(f"Use {type(self).__name__} as tm.trains(x).apply_frames(step).")
        return self._binding

    @property
    def pixels(self) -> tm.Field:
        """The description of the whole frames that the step is bound to."""
        return self.binding.pixels

    # From the bound step to that of a region.

    def for_region(self, region: Region, stored: Stored) -> Self:
        return self._with_part(self._make_part(region, stored))

    def _with_part(self, part: RegionSetup[Tables]) -> Self:
        step = copy.copy(self)
        step._own_region = part.region
        step._part = part
        return step

    @functools.cached_property
    def _part(self) -> RegionSetup[Tables]:
        """The step's region. A bound step that is called directly gets whole frames."""
        return self._make_part(self._own_region or whole(self.binding.field), nothing_stored)

    def _make_part(self, region: Region, stored: Stored) -> RegionSetup[Tables]:
        field = self.binding.field
        has_planes = len(field.shape) > len(self.pixels.shape)
        of_pixels = region
        if has_planes:
            of_pixels = region[:-3] + region[-2:]
            planes = range(field.shape[-3])
            if planes[region[-3]] != planes:
                raise tm.DataError(
                    f"{type(self).__name__} needs both planes of raw data. Keep them, as "
                    "roi(np.s_[:, rows, columns]) does."
                )
        fixed, bits = self.fixed_flags(of_pixels), np.uint32(self.bad_bits)
        masking = Masking(fixed, bits, loop_dtype(field.dtype), has_planes)
        return RegionSetup(region, masking, self.tables_for(of_pixels, stored))

    def __getstate__(self) -> dict[str, object]:
        """Tables are made again where they are needed. Pickling a view would copy its values."""
        made = ("_part", "_module_parts")
        return {name: value for name, value in vars(self).items() if name not in made}

    # The masks.

    def _reads_mask(self) -> bool:
        """With bits of its own it does. Otherwise it shares the valid values with other readers."""
        return self.mask_bits is not None

    @property
    def bad_bits(self) -> int:
        """The bits of a mask that make a pixel bad."""
        return ALL_BITS if self.mask_bits is None else int(self.mask_bits) & ALL_BITS

    def fixed(self, field: tm.Field) -> Array:
        """For each pixel, whether `mask` has it."""
        if self.mask is None:
            return np.broadcast_to(False, field.shape)
        is_of_whole_frames = self.mask.shape != field.shape[-self.mask.ndim :] and field.crops
        if is_of_whole_frames and (recorded := recorded_places(field)) is not None:
            shape, places = recorded
            modules = () if field.modules is None else field.shape[:1]
            for image in (shape, shape[-2:]):  # Raw frames had planes too.
                if self.mask.shape in (image, modules + image):  # It is cut as they were.
                    flat = self.mask.reshape(*self.mask.shape[: -len(image)], -1)
                    return np.broadcast_to(flat[..., places % flat.shape[-1]], field.shape)
        return spread(self.mask, field, f"The mask of {type(self).__name__}")

    def fixed_flags(self, region: Region) -> Flags:
        """A region of `mask`, in the form that loops take."""
        if self.mask is None:
            return NO_FLAGS
        return self.fixed(self.pixels)[region].astype(np.uint32, order="C").reshape(1, -1)

    def cleaned(self, data: Array, mask: Array | None) -> Array:
        """A copy of the data as floats of (row, pixel), with NaN in the bad pixels."""
        return self._part.masking.cleaned(data, mask)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"


class SummingStep(PixelStep[Prepared, Tables]):
    """A step whose outputs follow from sums over the modules, in their order.

    The step of one module gives its sums. The bound step adds those itself and gives the outputs,
    so the bits are the same whether the frames are cut into modules or not.
    """

    acts_on: ActsOn = "module"
    adds_up = True

    def sums(self, part: RegionSetup[Tables], data: Array, mask: Array | None) -> dict[str, Array]:
        """The sums over one module, for each frame."""
        raise NotImplementedError

    def for_region(self, region: Region, stored: Stored) -> Self:
        places = range(len(self._module_parts))
        if self.pixels.modules is not None:
            places = places[region[0]]
        if len(places) != 1:
            return self
        return self._with_part(self._module_parts[places[0]])

    @functools.cached_property
    def _module_parts(self) -> list[RegionSetup[Tables]]:
        frame = whole(self.pixels)
        regions = [frame]
        if self.pixels.modules is not None:
            regions = [(slice(at, at + 1), *frame[1:]) for at in range(self.pixels.shape[0])]
        return [self._make_part(region, nothing_stored) for region in regions]

    def flat_span(self, region: Region) -> slice:
        """Where the pixels of a module's region lie in a flattened frame."""
        if self.pixels.modules is None:
            return slice(0, self.pixels.size)
        module_size = self.pixels.size // self.pixels.shape[0]
        return slice(region[0].start * module_size, region[0].stop * module_size)

    def __call__(self, data: Array, mask: Array | None = None) -> Mapping[str, Array]:
        if self._own_region is not None:
            return self.sums(self._part, data, mask)
        if data.shape[1:] != self.pixels.shape:
            raise ValueError(
                f"{type(self).__name__} was added to rows of shape {self.pixels.shape}, but got "
                f"{data.shape[1:]}."
            )
        totals: dict[str, Array] = {}
        for part in self._module_parts:
            rows = (slice(None), *part.region)
            fits = mask is not None and mask.shape == data.shape  # `sums` refuses any other.
            own_mask = mask[rows] if mask is not None and fits else mask
            for name, values in self.sums(part, data[rows], own_mask).items():
                totals[name] = totals[name] + values if name in totals else values
        outputs: Mapping[str, Array] = self.after_adding(totals)
        return outputs
