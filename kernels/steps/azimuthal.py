"""Azimuthal integration."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ..geometry.matching import Geometry
from ..pixels import Array, Name, Region, Stored, floating, plain, stored_dtype
from .bins import ModuleBins, SplitPixels, WholePixels
from .masking import blank
from .pixel_step import RegionSetup, SummingStep

MOST_BINS = 1 << 20


@tm.jit
def _blank_markers(rows: Array, marker: np.float32, reach: np.float32) -> None:
    for row in rows:
        for p in range(len(row)):
            value = row[p]
            row[p] = np.nan if abs(np.float32(value) - marker) <= reach else value


@dataclasses.dataclass(frozen=True)
class _Profile:
    """How the frames of one field become profiles.

    Attributes
    ----------
    radial
        The centres of the bins.
    dummy
        The value with which the detector marks a bad pixel, and how far from it that reaches.
    """

    radial: Array
    bins: WholePixels | SplitPixels
    dummy: tuple[np.float32, np.float32] | None


@suggests_options()
class Azimuthal(SummingStep[_Profile, ModuleBins | SplitPixels]):
    """Adds each frame's ``signal``, ``norm`` and their ratio ``intensity``, along pyFAI's q axis.

    To pool frames, sum ``signal`` and ``norm`` and then divide, as `integrate` does. A bin without
    a good pixel has the intensity NaN. The geometry's own mask, and the values with which a
    detector such as an EIGER marks pixels, count as bad together with `mask`.

    Parameters
    ----------
    integrator
        A pyFAI integrator, the path of a ``.poni`` or ``.geom`` file, or an EXtra-geom geometry.
    npt
        The number of bins, up to 2**20.
    distance, wavelength
        In metres, for a ``.geom`` file or EXtra-geom, whose origin is the beam. The distance is
        the whole way from the sample. By default they are the ``.geom`` file's own.
    modules
        The place in the geometry of each of the data's modules, from 0. It is needed where the
        data has fewer, unless the geometry is EXtra-geom's and the data has module numbers.
    unit
        pyFAI's name for the radial axis and its unit, such as ``"q_A^-1"`` or ``"2th_deg"``.
    radial_range
        The lowest and the highest edge of the bins, in that unit. By default they span all pixels.
    azimuth_range
        The first and the last angle about the beam to take pixels from, in degrees.
    polarization_factor
        From -1 for a vertical polarisation to 1 for a horizontal one. None corrects nothing.
    solid_angle
        Whether to correct for the solid angle, as pyFAI does by default.
    split
        pyFAI's pixel splitting: ``"no"``, which is quickest, ``"bbox"`` or ``"full"``.
    field
        The field with the frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        The bits of the ``mask`` field that make a pixel bad: by default all, and 0 to leave the
        field unread. After `Mask`, `Correct`, `CommonMode` or `Photons` the default is 0.

    Examples
    --------
    >>> from pyFAI.integrator.azimuthal import AzimuthalIntegrator
    >>> integrator = AzimuthalIntegrator(dist=1, pixel1=1e-4, pixel2=1e-4, wavelength=1e-10)
    >>> source = tm.trains(np.ones((5, 32, 32))).apply_frames(kernels.Azimuthal(integrator, 3))
    >>> value = tm.reduce({"I": tm.Collect("intensity")}, source)["I"]["value"]
    >>> value.dims, value.values[0].round(3)
    (('trainId', 'q'), array([1., 1., 1.]))
    """

    acts_on = "module"
    adds_up = True

    def __init__(
        self,
        integrator: object,
        npt: int,
        *,
        distance: float | None = None,
        wavelength: float | None = None,
        modules: Sequence[int] | None = None,
        unit: str = "q_nm^-1",
        radial_range: tuple[float, float] | None = None,
        azimuth_range: tuple[float, float] | None = None,
        polarization_factor: float | None = None,
        solid_angle: bool = True,
        split: str = "no",
        field: Name | None = None,
        mask: ArrayLike | None = None,
        mask_bits: int | None = None,
    ) -> None:
        super().__init__(field=field, mask=mask, mask_bits=mask_bits)
        if not 0 < operator.index(npt) <= MOST_BINS:
            raise ValueError(f"npt must be from 1 to {MOST_BINS}, not {npt}.")
        if split not in ("no", "bbox", "full"):
            raise ValueError(f"split must be 'no', 'bbox' or 'full', not {split!r}.")
        if radial_range is not None and not radial_range[0] < radial_range[1]:
            raise ValueError(f"radial_range must rise, unlike {radial_range}.")
        geometry = Geometry.of(integrator, distance, wavelength, modules)
        _, self.axis, self.axis_units = geometry.unit(unit)
        self.geometry: Geometry | None = geometry
        self.npt = int(npt)
        self.unit = str(unit)
        self.ranges = None if radial_range is None else tuple(radial_range), azimuth_range
        self.polarization_factor = polarization_factor
        self.solid_angle = solid_angle
        self.split = split

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        bound = super().bind(field, stored)
        # Both are in the bins now, so workers need neither them nor pyFAI.
        bound.geometry = None
        bound.mask = None
        return bound

    def prepare(self, field: tm.Field, stored: Stored) -> _Profile:
        geometry = self.geometry
        if geometry is None:
            raise TypeError("This step belongs to another source. Make a new Azimuthal.")
        integrator, unit = geometry.integrator, geometry.unit(self.unit)[0]
        detector = integrator.detector
        if detector.darkcurrent is not None or detector.flatfield is not None:
            raise ValueError(
                "Apply the pyFAI detector's dark and flat with kernels.Correct instead."
            )
        shape, places = geometry.locate(field)
        hidden = np.ones(shape, np.int8)  # Modules that the data lacks stay hidden.
        hidden.flat[places] = self.fixed(field).reshape(-1)
        if detector.mask is not None:
            hidden |= detector.mask != 0
        if hidden.all():
            raise tm.DataError("The mask of Azimuthal leaves no pixel. Nonzero means bad.")
        radial, azimuth = self.ranges
        azimuth = azimuth and integrator.normalize_azimuth_range(azimuth)
        matrix = integrator.setup_sparse_integrator(
            shape, self.npt, hidden, radial, azimuth, unit=unit, split=self.split, algo="CSR"
        )

        weights = np.ones(shape)
        if self.solid_angle:
            weights *= integrator.solidAngleArray(shape)
        if self.polarization_factor is not None:
            weights *= integrator.polarization(shape, self.polarization_factor)
        weights = weights.reshape(-1)[places]

        # pyFAI counts the pixels of its own image, and the loops those of a frame.
        place_in_frame = np.zeros(hidden.size, np.uint32)
        place_in_frame[places] = np.arange(len(places))
        pixels = place_in_frame[np.asarray(matrix.indices)]
        starts = np.array(matrix.indptr, np.int64)
        bins: WholePixels | SplitPixels
        if self.split == "no":
            bins = WholePixels.of(starts, pixels, weights)
        else:
            bins = SplitPixels(starts, pixels, np.array(matrix.data, float), weights)

        dummy = None
        if getattr(detector, "dummy", None) is not None and field.dtype.kind != "b":
            # An EIGER's markers are the largest values of the type in the file.
            dummy = detector.get_dummies(stored_dtype(field))
        return _Profile(np.asarray(matrix.bin_centers, float) * unit.scale, bins, dummy)

    def tables_for(self, region: Region, stored: Stored) -> ModuleBins | SplitPixels:
        return self.binding.prepared.bins.of_module(self.flat_span(region))

    def sums(
        self, part: RegionSetup[ModuleBins | SplitPixels], data: Array, mask: Array | None
    ) -> dict[str, Array]:
        rows, flags, bits = part.masking.rows_and_flags(data, mask)
        dummy = self.binding.prepared.dummy
        # Corrected frames are floats with NaN already. A call on no rows compiles every loop.
        if len(flags) or rows.dtype.kind != "f" or dummy is not None or not len(rows):
            given, rows = rows, tm.scratch(rows.shape, floating(rows.dtype))
            blank(given, flags, bits, rows)
        if dummy is not None:
            _blank_markers(rows, np.float32(dummy[0]), np.float32(dummy[1]))
        signal, weight = part.tables.add_up(rows)
        return {"signal": signal, "weight": weight}

    def after_adding(self, sums: Mapping[str, Array]) -> Mapping[str, Array]:
        if "weight" not in sums:
            return sums
        rest = dict(sums)
        norm, bins = rest.pop("weight"), self.binding.prepared.bins
        if isinstance(bins, WholePixels):
            norm = norm * bins.grain
        with np.errstate(invalid="ignore", divide="ignore"):
            return rest | {"norm": norm, "intensity": sums["signal"] / norm}

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        units = None if name == "norm" else self.pixels.units
        return plain(field, self.axis, units=units, **{self.axis: self.binding.prepared.radial})
