"""A detector made of flat panels, as CrystFEL and NeXus describe one, and its form in pyFAI.

Vectors are (x, y, z) in metres from the sample: z along the beam, y up, and x to the left.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.errors import DataError
from ..functors.runtime.arrays import Array
from .files import MOST_PIXELS, library

if TYPE_CHECKING:
    from pyFAI.integrator.azimuthal import AzimuthalIntegrator

MOST_PANELS = 4096

# pyFAI holds corners as float32, so a flat detector at a distance of metres is this rough.
FLAT_METRES = 1e-6

# A range of values with both its bounds.
Interval = tuple[float, float]


def below(limit: float) -> Interval:
    return -math.inf, math.nextafter(limit, -math.inf)


def above(limit: float) -> Interval:
    return math.nextafter(limit, math.inf), math.inf


@dataclasses.dataclass(frozen=True, eq=False)
class Panel:
    """A rectangle of the data, and where it lies.

    Attributes
    ----------
    block
        Its index along the axes that the data has besides rows and columns.
    corner, slow, fast
        The outer corner of its first pixel, and the steps to the next row and the next column.
    flagged
        The values that mark a bad pixel.
    """

    name: str
    block: tuple[int, ...]
    rows: range
    columns: range
    corner: Array
    slow: Array
    fast: Array
    flagged: tuple[Interval, ...] = ()

    @property
    def index(self) -> tuple[int | slice, ...]:
        """Its place in an array of `Panels.shape`."""
        rows, columns = self.rows, self.columns
        return *self.block, slice(rows.start, rows.stop), slice(columns.start, columns.stop)

    @property
    def centre(self) -> Array:
        diagonal = len(self.rows) * self.slow + len(self.columns) * self.fast
        return np.asarray(self.corner + diagonal / 2)

    @property
    def normal(self) -> Array:
        """At right angles to the panel, and as long as a pixel's area."""
        return np.cross(self.fast, self.slow)

    @property
    def height(self) -> float:
        """The distance of its plane from the sample."""
        return float(abs(self.corner @ self.normal) / np.linalg.norm(self.normal))

    def first_corners(self) -> Array:
        """The first corner of each pixel, as (row, column, xyz)."""
        rows, columns = np.indices((len(self.rows), len(self.columns), 1), sparse=True)[:2]
        corners: Array = self.corner + rows * self.slow + columns * self.fast
        return corners


@dataclasses.dataclass(frozen=True)
class StoredMask:
    """A mask in the data files. A pixel needs all of its good bits, and none of its bad ones."""

    location: str
    good_bits: int
    bad_bits: int

    @property
    def lacking(self) -> str:
        """What to tell a user whose frames came without it."""
        return (
            f"The geometry names the mask {self.location} of the data files, but the source has "
            "no field mask. Open that dataset under this name too. If it has been applied, or to "
            "go without it, give mask_bits=0 beside the geometry."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Panels:
    """What a geometry file says.

    Attributes
    ----------
    owners
        Each pixel's panel, or -1, with the axes (*block, row, column).
    axes
        Those axes in the order that the data has them.
    bad
        Flags of the same shape, for the pixels that the file masks.
    has_distance
        If not, the panels' z tells only how they differ from each other.
    has_shape
        If not, there is one panel, which is as large as the frames.
    """

    panels: Sequence[Panel]
    owners: Array
    axes: tuple[int, ...]
    bad: Array
    wavelength: float | None
    has_distance: bool
    has_shape: bool = True
    stored_masks: tuple[StoredMask, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.owners.shape

    @property
    def image_shape(self) -> tuple[int, int]:
        """That of pyFAI's image, which has the blocks one below the other."""
        return math.prod(self.shape[:-1]), self.shape[-1]

    def _mean(self, values: Sequence[float]) -> float:
        """The mean over the pixels of a value for each panel. Equal values give just that."""
        sizes = [len(panel.rows) * len(panel.columns) for panel in self.panels]
        return values[0] + float(np.average(np.subtract(values, values[0]), weights=sizes))

    @property
    def distance(self) -> float:
        """That of the panels' planes, averaged over the pixels."""
        if self._faces_the_beam():
            return self._mean([panel.centre[2] for panel in self.panels])
        return self._mean([panel.height for panel in self.panels])

    def _faces_the_beam(self) -> bool:
        return not any(panel.slow[2] or panel.fast[2] for panel in self.panels)

    def moved_to(self, distance: float) -> Panels:
        """The panels, shifted along the beam so that this is their pixels' mean z."""
        now = self._mean([panel.centre[2] for panel in self.panels])
        moved = [
            dataclasses.replace(panel, corner=panel.corner - (0, 0, now) + (0, 0, distance))
            for panel in self.panels
        ]
        return dataclasses.replace(self, panels=moved, has_distance=True)

    def integrator(self, wavelength: float | None) -> AzimuthalIntegrator:
        first = self.panels[0]
        sizes = (float(np.linalg.norm(step)) for step in (first.slow, first.fast))
        shape = self.image_shape if self.has_shape else None
        detector = library("pyFAI.detectors").Detector(*sizes, max_shape=shape)
        if self.bad.any():
            detector.mask = self.bad.reshape(self.image_shape)
        # An even grid needs no table of corners, which takes 0.9 GB for an EIGER 16M.
        placement = _as_even_grid(first) if len(self.panels) == 1 else None
        if placement is None or math.prod(self.shape[:-2]) > 1:
            placement = {"dist": self.distance}
            detector.set_pixel_corners(self._corners())
        make = library("pyFAI.integrator.azimuthal").AzimuthalIntegrator
        return make(**placement, detector=detector, wavelength=wavelength)

    def _corners(self) -> Array:
        """Four corners for each pixel, in pyFAI's (z, y, x), with z counted from `distance`."""
        corners = np.empty((*self.shape, 4, 3), np.float32)
        origin = np.array([0, 0, self.distance])
        for panel in self.panels:
            first = panel.first_corners()
            for number, step in enumerate([0, panel.slow, panel.slow + panel.fast, panel.fast]):
                corners[panel.index][..., number, ::-1] = first + step - origin
        # Pixels on no panel are masked, but pyFAI needs some place for them.
        corners[self.owners < 0] = corners[self.panels[0].index][0, 0]
        if np.abs(corners[..., 0]).max() < FLAT_METRES:
            corners[..., 0] = 0
        return corners.reshape(*self.image_shape, 4, 3)

    def solid_angle_factors(self) -> Array:
        """For each panel, what pyFAI's solid angle lacks.

        pyFAI goes by the angle of incidence alone, as if all pixels had one size and one plane.
        """
        areas = np.array([np.linalg.norm(panel.normal) for panel in self.panels])
        heights = np.array([panel.height for panel in self.panels])
        factors: Array = areas / areas[0] * (self.distance / heights) ** 2
        is_rounding = np.abs(factors - 1).max() < 1e-3  # Files give few digits of their vectors.
        return np.ones(len(factors)) if is_rounding else factors


def _as_even_grid(panel: Panel) -> dict[str, Any] | None:
    """pyFAI's six parameters for a panel. None if it is skewed or lies nearly level.

    The distance is negative if the panel is mirrored, and so shows the sample its back.
    """
    slow, fast = (step / np.linalg.norm(step) for step in (panel.slow, panel.fast))
    normal = np.cross(fast, slow)
    origin = panel.corner - panel.rows.start * panel.slow - panel.columns.start * panel.fast
    if abs(slow @ fast) > 1e-9 or not origin @ normal or abs(slow[2]) > 0.999:
        return None
    return {
        "dist": float(origin @ normal),
        "poni1": float(-origin @ slow),
        "poni2": float(-origin @ fast),
        "rot1": math.atan2(-fast[2], normal[2]),
        "rot2": math.asin(slow[2]),
        "rot3": math.atan2(slow[0], slow[1]),
    }


def owners_of(panels: Sequence[Panel], path: str) -> Array:
    """For each pixel of the smallest array that holds the panels, its panel's number or -1."""
    ends = [
        (*(at + 1 for at in panel.block), panel.rows.stop, panel.columns.stop) for panel in panels
    ]
    shape = tuple(map(max, zip(*ends, strict=True)))
    if math.prod(shape) > MOST_PIXELS or len(panels) > MOST_PANELS:
        raise DataError(
            f"{path} has {len(panels)} panels in frames of shape {shape}. The limits are "
            f"{MOST_PANELS} panels and {MOST_PIXELS} pixels."
        )
    owners = np.full(shape, -1, np.int16)
    for number, panel in enumerate(panels):
        if min(*panel.block, panel.rows.start, panel.columns.start) < 0:
            raise DataError(f"{panel.name} in {path} begins at a negative index.")
        if not (panel.rows and panel.columns):
            raise DataError(f"{panel.name} in {path} has no pixels: it ends before it begins.")
        if not np.linalg.norm(panel.normal) > 0:
            raise DataError(f"{panel.name} in {path} has no two different scan directions.")
        if (other := owners[panel.index].max()) >= 0:
            raise DataError(
                f"{panels[other].name} and {panel.name} in {path} have the same pixels of the "
                "data, but a pixel can lie in one place only."
            )
        owners[panel.index] = number
    return owners
