"""Azimuthal integration."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import trainmap as tm

from ..functors.runtime.declared import fingerprinted
from .analysis import with_more
from .geometry import Geometry
from .pixel_step import PixelStep
from .pixels import Array, Stored, flat, plain

MOST_BINS = 1 << 20
# Neighbouring pixels share a bin. Each adds to its own copy of it, so none waits for another.
# More copies would push the sums out of the first-level cache.
_LANES = 4


@tm.jit
def _scatter(
    row: Any, flag: Any, bits: Any, slots: Any, weights: Any, sums: Any, lost: Any
) -> None:
    for p in range(len(row)):
        x = row[p]
        if x == x and not (len(flag) and flag[p] & bits):
            sums[slots[p]] += x
        else:
            lost[slots[p]] += weights[p]


@tm.jit
def _scatter_four(rows: Any, slots: Any, weights: Any, sums: Any, lost: Any) -> None:
    """The same additions for four frames, which share one look-up and one test a pixel."""
    r0, r1, r2, r3 = rows[0], rows[1], rows[2], rows[3]
    s0, s1, s2, s3 = sums[0], sums[1], sums[2], sums[3]
    for p in range(len(r0)):
        slot, a, b, c, d = slots[p], r0[p], r1[p], r2[p], r3[p]
        if (a == a) & (b == b) & (c == c) & (d == d):
            s0[slot] += a
            s1[slot] += b
            s2[slot] += c
            s3[slot] += d
        else:
            for i in range(4):
                if rows[i, p] == rows[i, p]:
                    sums[i, slot] += rows[i, p]
                else:
                    lost[i, slot] += weights[p]


@tm.jit
def _unsplit(
    rows: Any, flags: Any, bits: Any, slots: Any, weights: Any, whole: Any, signal: Any, norm: Any
) -> None:
    """`norm` starts from all pixels and loses the bad ones, in integers so that this is exact."""
    bins = len(whole)
    sums = np.empty((4, (bins + 1) * _LANES))
    lost = np.empty((4, (bins + 1) * _LANES), np.int64)
    first = 0
    while first < len(rows):
        count = 4 if first + 4 <= len(rows) and not len(flags) else 1
        sums[:count] = 0
        lost[:count] = 0
        if count == 4:
            _scatter_four(rows[first : first + 4], slots, weights, sums, lost)
        else:
            flag = flags[first % len(flags)] if len(flags) else flags.reshape(-1)
            _scatter(rows[first], flag, bits, slots, weights, sums[0], lost[0])
        for i in range(count):
            for b in range(bins):
                total, left = 0.0, whole[b]
                for lane in range(_LANES):
                    total += sums[i, b * _LANES + lane]
                    left -= lost[i, b * _LANES + lane]
                signal[first + i, b], norm[first + i, b] = total, left
        first += count


@tm.jit
def _split(
    rows: Any, starts: Any, pixels: Any, parts: Any, weights: Any, signal: Any, norm: Any
) -> None:
    for i in range(len(rows)):
        row = rows[i]
        for b in range(len(starts) - 1):
            total = weight = 0.0
            for k in range(starts[b], starts[b + 1]):
                x = np.float64(row[pixels[k]])
                if x == x:
                    total += parts[k] * x
                    weight += parts[k] * weights[pixels[k]]
            signal[i, b], norm[i, b] = total, weight


@fingerprinted(
    "Azimuthal",
    "axis axis_units dummy geometry grain mask npt polarization_factor radial ranges "
    "solid_angle split tables unit",
)
class Azimuthal(PixelStep):
    """Adds each frame's ``signal``, ``norm`` and their ratio ``intensity``, along pyFAI's q axis.

    To pool frames, sum ``signal`` and ``norm`` and then divide, as `integrate` does. A bin without
    a good pixel has the intensity NaN. The detector's own mask and dummy value count as bad.

    Parameters
    ----------
    integrator
        A pyFAI integrator, the path of a ``.poni`` file, or an EXtra-geom geometry.
    npt
        The number of bins.
    distance, wavelength
        In metres, for EXtra-geom. Its origin is the beam.
    modules
        The place in the geometry of each of the data's modules, from 0. It is needed where the
        data has fewer, unless the geometry is EXtra-geom's and the data has module numbers.
    unit, radial_range, azimuth_range, polarization_factor
        As in pyFAI's ``integrate1d``.
    solid_angle
        Whether to correct for the solid angle, as pyFAI does by default.
    split
        pyFAI's pixel splitting: ``"no"``, which is quickest, ``"bbox"`` or ``"full"``.
    field, mask, mask_bits
        As for `LitPixels`.

    Examples
    --------
    >>> from pyFAI.integrator.azimuthal import AzimuthalIntegrator
    >>> integrator = AzimuthalIntegrator(dist=1, pixel1=1e-4, pixel2=1e-4, wavelength=1e-10)
    >>> source = tm.trains(np.ones((5, 32, 32))).apply_frames(kernels.Azimuthal(integrator, 3))
    >>> value = tm.reduce({"I": tm.Collect("intensity")}, source)["I"]["value"]
    >>> value.dims, value.values[0].round(3)
    (('trainId', 'q'), array([1., 1., 1.]))
    """

    def __init__(
        self,
        integrator: Any,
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
        **masks: Any,
    ) -> None:
        super().__init__(**masks)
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
        self.ranges = radial_range and tuple(radial_range), azimuth_range
        self.polarization_factor = polarization_factor
        self.solid_angle = solid_angle
        self.split = split

    def prepare(self, field: tm.Field, stored: Stored) -> None:
        geometry, self.geometry = self.geometry, None  # Workers need the tables alone.
        assert geometry is not None
        integrator, unit = geometry.integrator, geometry.unit(self.unit)[0]
        detector = integrator.detector
        if detector.darkcurrent is not None or detector.flatfield is not None:
            raise ValueError(
                "Apply the pyFAI detector's dark and flat with kernels.Correct instead."
            )
        shape, places = geometry.locate(field)
        hidden = np.ones(shape, np.int8)
        hidden.flat[places] = self.fixed(field).reshape(-1)
        self.mask = None  # It is in the table now.
        if detector.mask is not None:
            hidden |= detector.mask != 0
        if hidden.all():
            raise tm.DataError("The mask of Azimuthal leaves no pixel. Nonzero means bad.")
        radial, azimuth = self.ranges
        azimuth = azimuth and integrator.normalize_azimuth_range(azimuth)
        table = integrator.setup_sparse_integrator(
            shape, self.npt, hidden, radial, azimuth, unit=unit, split=self.split, algo="CSR"
        )
        self.radial = np.asarray(table.bin_centers, float) * unit.scale
        weights = np.ones(shape)
        if self.solid_angle:
            weights *= integrator.solidAngleArray(shape)
        if self.polarization_factor is not None:
            weights *= integrator.polarization(shape, self.polarization_factor)
        weights = weights.reshape(-1)[places]
        self.dummy = detector.get_dummies(field.dtype) if _has_dummy(detector, field) else None

        own = np.zeros(hidden.size, np.uint32)
        own[places] = np.arange(len(places))
        pixels, starts = own[np.asarray(table.indices)], np.array(table.indptr, np.int64)
        if self.split != "no":
            self.tables = (starts, pixels, np.array(table.data, float), weights)
            return
        bins = np.full(field.size, self.npt)  # One more bin takes the pixels outside all others.
        bins[pixels] = np.arange(self.npt).repeat(np.diff(starts))
        slots = bins * _LANES + np.arange(field.size) % _LANES
        weights[bins == self.npt] = 0
        self.grain = 2.0 ** (np.frexp(weights.sum())[1] - 62)
        counted = np.rint(weights / self.grain).astype(np.int64)
        whole = np.zeros(self.npt + 1, np.int64)
        np.add.at(whole, bins, counted)
        small = np.uint16 if slots.max() < 1 << 16 else np.uint32
        self.tables = (slots.astype(small), counted, whole[:-1])  # type: ignore[assignment]

    def __call__(self, data: Array, mask: Array | None = None) -> dict[str, Array]:
        if getattr(self, "dummy", None) is not None:
            value, reach = self.dummy  # type: ignore[misc]
            data = np.ma.masked_where(np.abs(data.astype(np.float32) - value) <= reach, data)
        signal, norm, intensity = (tm.scratch((len(data), self.npt), float) for _ in range(3))
        if self.split == "no":
            _unsplit(flat(data), *self.flags(data, mask), *self.tables, signal, norm)
            norm *= self.grain
        else:
            _split(self.cleaned(data, mask), *self.tables, signal, norm)
        with np.errstate(invalid="ignore", divide="ignore"):
            np.divide(signal, norm, out=intensity)
        return {"signal": signal, "norm": norm, "intensity": intensity}

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        units = None if name == "norm" else self.pixels.units
        return plain(field, self.axis, units=units, **{self.axis: self.radial})


def _has_dummy(detector: Any, field: tm.Field) -> bool:
    return getattr(detector, "dummy", None) is not None and field.dtype.kind != "b"


def integrate(
    source: Any,
    azimuthal: Azimuthal,
    *,
    by: Any = None,
    where: Any = None,
    per_frame: bool = False,
    also: Mapping[Any, tm.Reducer] | None = None,
    **options: Any,
) -> tm.Result:
    """The pooled azimuthal profile of a run: its summed signal over its summed normalisation.

    Parameters
    ----------
    source
        Corrected frames, or anything that `tm.trains` takes.
    azimuthal
        The `Azimuthal` step.
    by, where
        As for reducers: one profile for each group, and the frames to use.
    per_frame
        Whether to keep each frame's intensity too, as ``result["frames"]["intensity"]``.
    also
        Further reducers to run in the same pass.
    **options
        Those of `tm.reduce`.

    Returns
    -------
    Result
        Its dataset ``"profile"`` has ``signal``, ``norm`` and ``intensity``. Under MPI, ranks
        other than 0 get None.

    Examples
    --------
    >>> from pyFAI.integrator.azimuthal import AzimuthalIntegrator
    >>> integrator = AzimuthalIntegrator(dist=1, pixel1=1e-4, pixel2=1e-4, wavelength=1e-10)
    >>> result = kernels.integrate(np.ones((5, 32, 32)), kernels.Azimuthal(integrator, 3))
    >>> result["profile"]["intensity"].values.round(3), result["profile"]["q"].units
    (array([1., 1., 1.]), 'nm^-1')
    """
    if not isinstance(azimuthal, Azimuthal):
        raise TypeError("integrate() takes a step, such as kernels.Azimuthal(integrator, 500).")
    own: dict[str, tm.Reducer] = {
        name: tm.Sum(name, by, where=where) for name in ("signal", "norm")
    }
    if per_frame:
        own["frames"] = tm.Collect("intensity", where=where)
    reducers = with_more(own, also, "profile")
    result = tm.reduce(reducers, tm.trains(source).apply_frames(azimuthal), **options)
    if result is None:
        return result
    found = dict(result)
    signal, norm = (found.pop(name)["sum"] for name in ("signal", "norm"))
    intensity = (signal / norm.where(norm > 0)).assign_attrs(signal.attrs)
    made = {"profile": signal.to_dataset(name="signal").assign(norm=norm, intensity=intensity)}
    if per_frame:
        made["frames"] = found.pop("frames").rename(value="intensity")
    for dataset in made.values():
        dataset[azimuthal.axis].attrs["units"] = azimuthal.axis_units
    return tm.Result(made | found, result.report)
