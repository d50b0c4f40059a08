"""Keeping bad pixels bad in the images that a user's function returns in `apply_frames`.

The function gets them as NaN or masked, but it may erase that, as ``rows > 5`` does, or move them.
So its images lose the mask of its input, and get the gaps that a `Trial` shows them to lack.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..columns.field import ALL_BITS, NO_MASK, Field, Name, Region
from ..columns.masks import gaps_in, has_pixels, is_label
from ..columns.valid import as_words
from ..runtime.arrays import Array, blank, is_masked
from ..runtime.workspace import current
from .mixed_rows import muted
from .outputs import Results, checked
from .pixel_paths import IN_PLACE, NO_PATHS, Paths, Trial


def may_be_image(key: Name | None, field: Field, given: Field) -> bool:
    """Whether the values of an output may each come from one pixel of the `given` field."""
    if not all(has_pixels(each) and each.size for each in (field, given)):
        return False
    if key is not None and is_label(key):
        return False
    if field.shape == given.shape:
        return True
    return bool(field.shape and given.shape) and given.raw is None  # Raw planes are combined.


def with_own_gaps(field: Field) -> Field:
    """The description of an image whose bad pixels are all NaN or masked."""
    return dataclasses.replace(field, **{**NO_MASK, "has_gaps": True})


class Origin(NamedTuple):
    """A field with bad pixels that a function gets, and how it hears of them.

    Attributes
    ----------
    mask
        The name of its mask among the arguments, if the function is to apply that itself.
    bits
        The bits of that mask that count.
    tells
        See `Trial`.
    """

    name: Name
    mask: Name | None
    bits: int | None
    tells: tuple[Name, ...]

    def gaps(self, arrays: Mapping[Name, Array]) -> Array:
        gaps = gaps_in(arrays[self.name])
        if self.mask is not None:
            gaps |= as_words(arrays[self.mask]) & np.uint32(self.bits or ALL_BITS) != 0
        return gaps


# For an output, by its key, the paths from an origin whose bad pixels it does not show by itself.
Lacking = dict[tuple[Name | None, Origin], Paths]


@dataclasses.dataclass(frozen=True, eq=False)
class Images:
    """The `keys` of the images among a function's outputs, and what they may be made of."""

    keys: tuple[Name | None, ...]
    main: Name
    origins: tuple[Origin, ...]

    def lacking_gaps(
        self, function: Callable[..., Any], data: Any, beside: Mapping[str, Array | None]
    ) -> Lacking:
        """Try ``function(data, **beside)`` on the first row."""
        row = {name: rows[:1] for name, rows in self.named(data, beside).items()}

        def run(changed: Mapping[Name, Array]) -> Results:
            own = {name: rows.copy() for name, rows in {**row, **changed}.items()}
            given = {name: own[name] for name in data} if isinstance(data, dict) else own[self.main]
            return checked(function(given, **{key: own.get(key) for key in beside}), 1)

        with muted():
            shapes = {key: rows.shape[1:] for key, rows in run({}).items() if key in self.keys}
        found = {}
        for origin in self.origins:
            planted_in = {
                name: row[name] for name in (origin.name, origin.mask) if name is not None
            }
            trial = Trial(run, planted_in, origin.name, origin.tells)
            for key, shape in shapes.items():
                is_alike = origin.name == self.main and shape == row[self.main].shape[1:]
                found[key, origin] = trial.paths(key, shape, IN_PLACE if is_alike else NO_PATHS)
        return {pair: paths for pair, paths in found.items() if paths.kind != "none"}

    def named(self, data: Any, beside: Mapping[str, Array | None]) -> dict[Name, Array]:
        """A function's arguments by name."""
        arrays: dict[Name, Array] = {key: rows for key, rows in beside.items() if rows is not None}
        return arrays | (data if isinstance(data, dict) else {self.main: data})


@dataclasses.dataclass(frozen=True)
class KeepsGaps:
    """A user's step for a region, whose images have the gaps that it erases.

    A step may run in the caller only on zero rows, so each worker makes its own trial.
    """

    step: Callable[..., Any]
    images: Images
    region: Region

    def __call__(self, data: Any, **beside: Array | None) -> object:
        images, known = self.images, current.memos[KnownPaths]
        rows = data[images.main] if isinstance(data, dict) else data
        lacking = known.get((images, self.region))
        if lacking is None and rows.size:
            lacking = known[images, self.region] = images.lacking_gaps(self.step, data, beside)
        value = self.step(data, **beside)
        if not lacking:
            return value
        results, arrays = checked(value, len(rows)), images.named(data, beside)
        for (key, origin), paths in lacking.items():
            if (gaps := origin.gaps(arrays)).any():
                results[key] = blanked(results[key], paths.follow(gaps))
        return results.get(None, results)


class KnownPaths(dict[tuple[Images, Region], Lacking]):
    """What this thread's trials have shown."""


def blanked(image: Array, gaps: Array) -> Array:
    """A copy with NaN in the gaps, or masked and 0 there in a type without NaN."""
    if image.dtype.kind in "fc" and not is_masked(image):
        return np.where(gaps, blank((), image.dtype), image)
    values = np.where(gaps, image.dtype.type(0), np.asarray(image))
    return np.ma.MaskedArray(values, np.ma.getmaskarray(image) | gaps)
