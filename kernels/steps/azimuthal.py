"""Azimuthal integration."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ...geometry import Geometry, Marks, PixelMap, library
from ..pixels import Array, Name, Region, Stored, floating, plain
from ..units import refuse_raw
from .bins import ModuleBins, SplitPixels, WholePixels
from .marked_step import Dummy, MarkedStep
from .masking import blank
from .pixel_step import RegionSetup, SummingStep

MOST_BINS = 1 << 20

_Bins = ModuleBins | SplitPixels


@dataclasses.dataclass(frozen=True)
class _Profile:
    """How the frames of one field become profiles.

    Attributes
    ----------
    radial, chi
        The centres of the bins, and of a cake's sectors.
    dummy
        The value with which the detector marks a bad pixel, and how far from it that reaches.
    marks
        What else makes a pixel bad, by the geometry's file.
    """

    radial: Array
    chi: Array | None
    bins: WholePixels | SplitPixels
    dummy: Dummy | None
    marks: Marks | None


@dataclasses.dataclass(frozen=True)
class _Matrix:
    """Bin b has these `parts` of these `pixels` of pyFAI's image, from ``starts[b]`` on."""

    starts: Array
    pixels: Array
    parts: Array

    def in_order(self, bins: Array) -> _Matrix:
        counts = np.diff(self.starts)[bins]
        starts = np.append(0, counts.cumsum())
        entries = np.arange(starts[-1]) + np.repeat(self.starts[bins] - starts[:-1], counts)
        return _Matrix(starts, self.pixels[entries], self.parts[entries])


@suggests_options()
class Azimuthal(MarkedStep[_Profile, _Bins], SummingStep[_Profile, _Bins]):
    """Adds each frame's ``signal``, ``norm`` and their ratio ``intensity``, along pyFAI's q axis.

    To pool frames, sum ``signal`` and ``norm`` and then divide, as `integrate` does. A bin without
    a good pixel has the intensity NaN. The geometry's own mask, and the values with which a
    detector such as an EIGER marks pixels, count as bad together with `mask`.

    Parameters
    ----------
    integrator
        The path of a ``.poni``, ``.geom`` or NeXus file, a pyFAI integrator, or an EXtra-geom
        geometry. It describes the frames as they were recorded, before any ``roi``.
    npt
        The number of bins. With `sectors`, there may be up to 2**20 in all.
    sectors
        The number of sectors of a cake. The outputs then run along ``chi``, in degrees, and q.
    name
        A prefix for the outputs, for a second profile in one chain: ``"left"`` gives
        ``left_signal``, ``left_norm`` and ``left_intensity``.
    distance, wavelength
        In metres, in place of those of a ``.geom`` file, a NeXus file or EXtra-geom. The distance
        is the whole way from the sample.
    modules
        The place in the geometry of each of the data's modules, from 0. It is needed where the
        data has fewer, unless it has module numbers and the geometry is not pyFAI's.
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
        sectors: int | None = None,
        name: str | None = None,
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
        if sectors is not None and not 0 < operator.index(sectors) <= MOST_BINS // npt:
            raise ValueError(f"sectors must be from 1 to {MOST_BINS // npt} here, not {sectors}.")
        if split not in ("no", "bbox", "full"):
            raise ValueError(f"split must be 'no', 'bbox' or 'full', not {split!r}.")
        if radial_range is not None and not radial_range[0] < radial_range[1]:
            raise ValueError(f"radial_range must rise, unlike {radial_range}.")
        geometry = Geometry.of(integrator, distance, wavelength, modules)
        _, self.axis, self.axis_units = geometry.unit(unit)
        self.geometry: Geometry | None = geometry
        self.npt = int(npt)
        self.sectors = None if sectors is None else int(sectors)
        self.prefix = f"{name}_" if name else ""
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
        refuse_raw(field, "Azimuthal")
        geometry = self.geometry
        if geometry is None:
            raise TypeError("This step belongs to another source. Make a new Azimuthal.")
        pixel_map = geometry.over(field)
        integrator, places = pixel_map.integrator, pixel_map.places
        detector = integrator.detector
        if detector.darkcurrent is not None or detector.flatfield is not None:
            raise ValueError(
                "Apply the pyFAI detector's dark and flat with kernels.Correct instead."
            )
        good = np.flatnonzero(~(self.fixed(field) | pixel_map.bad()))
        if not len(good):
            raise tm.DataError("The mask of Azimuthal leaves no pixel. Nonzero means bad.")
        matrix, radial, chi = self._bins_of_pyfai(pixel_map, places[good])

        weights = np.ones(field.shape)
        if self.solid_angle:
            weights *= pixel_map.solid_angles()
        if self.polarization_factor is not None:
            polarization = integrator.polarization(pixel_map.shape, self.polarization_factor)
            weights *= pixel_map.pick(polarization)
        weights = weights.reshape(-1)

        # pyFAI counts the pixels of its own image, and the loops those of a frame.
        place_in_frame = np.zeros(math.prod(pixel_map.shape), np.uint32)
        place_in_frame[places[good]] = good
        pixels = place_in_frame[matrix.pixels]
        bins: WholePixels | SplitPixels
        if self.split == "no":
            bins = WholePixels.of(matrix.starts, pixels, weights)
        else:
            bins = SplitPixels(matrix.starts, pixels, matrix.parts.astype(float), weights)

        return _Profile(radial, chi, bins, pixel_map.dummy(), pixel_map.marks(self.mask_bits))

    def _bins_of_pyfai(
        self, pixel_map: PixelMap, places: Array
    ) -> tuple[_Matrix, Array, Array | None]:
        """The bins of the pixels at these places, and their centres along q and chi."""
        integrator, units = pixel_map.integrator, library("pyFAI.units")
        hidden = np.ones(pixel_map.shape, np.int8)
        hidden.flat[places] = 0
        unit = units.to_unit(self.unit)
        radial, azimuth = self.ranges
        is_cake = self.sectors is not None
        found = integrator.setup_sparse_integrator(
            pixel_map.shape,
            (self.npt, self.sectors) if is_cake else self.npt,
            hidden,
            radial and tuple(edge / unit.scale for edge in radial),
            azimuth and integrator.normalize_azimuth_range(azimuth),
            unit=(unit, units.CHI_DEG) if is_cake else unit,
            split=self.split,
            algo="CSR",
            scale=False,
        )
        starts = np.array(found.indptr, np.int64)
        matrix = _Matrix(starts, np.asarray(found.indices), np.asarray(found.data))
        if not is_cake:
            return matrix, np.asarray(found.bin_centers, float) * unit.scale, None
        by_sector = np.arange(len(starts) - 1).reshape(self.npt, -1).T.reshape(-1)
        centres = np.asarray(found.bin_centers0, float) * unit.scale
        return matrix.in_order(by_sector), centres, np.degrees(found.bin_centers1, dtype=float)

    @property
    def revision(self) -> int:
        """Earlier releases integrated the pixels that a file marks by their values or bits."""
        has_marks = self._binding is not None and self._binding.prepared.marks is not None
        return int(has_marks or self._gets_uncorrected)

    def _marks(self) -> tuple[Dummy | None, Marks | None]:
        return self.binding.prepared.dummy, self.binding.prepared.marks

    def tables_for(self, region: Region, stored: Stored) -> _Bins:
        return self.binding.prepared.bins.of_module(self.flat_span(region))

    def __call__(
        self, data: Array, mask: Array | None = None, uncorrected: Array | None = None
    ) -> Mapping[str, Array]:
        span = slice(None) if self._own_region is None else self.flat_span(self._own_region)
        return super().__call__(self._without_marked(data, uncorrected, span), mask)

    def sums(self, part: RegionSetup[_Bins], data: Array, mask: Array | None) -> dict[str, Array]:
        rows, flags, bits = part.masking.rows_and_flags(data, self._with_bad_bits(mask))
        by_value = self._marks_by_value()
        # Corrected frames are floats with NaN already. A call on no rows compiles every loop.
        if len(flags) or rows.dtype.kind != "f" or by_value or not len(rows):
            given, rows = rows, tm.scratch(rows.shape, floating(rows.dtype))
            blank(given, flags, bits, rows)
        if by_value:
            self._blank_marked(rows, self.flat_span(part.region))
        signal, weight = part.tables.add_up(rows)
        return {"signal": signal, "weight": weight}

    def after_adding(self, sums: Mapping[str, Array]) -> Mapping[str, Array]:
        if "weight" not in sums:
            return sums
        rest = dict(sums)
        signal, norm, bins = rest.pop("signal"), rest.pop("weight"), self.binding.prepared.bins
        if isinstance(bins, WholePixels):
            norm = norm * bins.grain
        self.tally("frames without a good pixel", len(norm) - int(norm.any(axis=1).sum()))
        with np.errstate(invalid="ignore", divide="ignore"):
            own = {"signal": signal, "norm": norm, "intensity": signal / norm}
        shape = (len(signal), *map(len, self._coords().values()))
        return {self.prefix + name: values.reshape(shape) for name, values in own.items()} | rest

    def _coords(self) -> dict[str, Array]:
        profile = self.binding.prepared
        sectors = {} if profile.chi is None else {"chi": profile.chi}
        return sectors | {self.axis: profile.radial}

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        units = None if name == f"{self.prefix}norm" else self.pixels.units
        return plain(field, *self._coords(), units=units, **self._coords())
