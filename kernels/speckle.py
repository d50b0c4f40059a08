"""X-ray photon correlation spectroscopy within trains."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ..functors.runtime.declared import fingerprinted
from .analysis import resolve
from .geometry import Geometry
from .pixel_step import PixelStep
from .pixels import Array, Name, Stored, plain
from .regions import labelled

_PIXELS = "ring_pixels"
# Each train gives a matrix of frames by frames for every ring.
MOST_VALUES = 1 << 27
_MOST_PULSES = 4096


@fingerprinted("Rings", "_axis _edges _geometry _symbol _unit")
class Rings:
    """Rings between edges of q, for `xpcs`. A ring holds its lower edge and not its upper one.

    Parameters
    ----------
    integrator, distance, wavelength, modules, unit
        As for `Azimuthal`.
    edges
        The rising edges of the rings.

    Examples
    --------
    >>> from pyFAI.integrator.azimuthal import AzimuthalIntegrator
    >>> integrator = AzimuthalIntegrator(dist=1, pixel1=1e-3, pixel2=1e-3, wavelength=1e-10)
    >>> frames = tm.trains(np.ones((8, 16, 16)), rows_per_train=4)
    >>> kernels.xpcs(frames, kernels.Rings(integrator, [0, 0.5, 1]))["xpcs"]["q"].values
    array([0.25, 0.75])
    """

    def __init__(
        self,
        integrator: Any,
        edges: ArrayLike,
        *,
        distance: float | None = None,
        wavelength: float | None = None,
        modules: Sequence[int] | None = None,
        unit: str = "q_nm^-1",
    ) -> None:
        self._edges = np.asarray(edges, float)
        if self._edges.ndim != 1 or len(self._edges) < 2 or not (np.diff(self._edges) > 0).all():
            raise ValueError("Rings needs at least two rising edges.")
        self._geometry = Geometry.of(integrator, distance, wavelength, modules)
        self._unit, self._axis, self._symbol = self._geometry.unit(unit)

    def _labels(self, field: tm.Field) -> Array:
        integrator = self._geometry.integrator
        shape, places = self._geometry.locate(field)
        radial = integrator.array_from_unit(shape, "center", self._unit, scale=True)
        labels = self._edges.searchsorted(radial, "right") % len(self._edges)
        if integrator.detector.mask is not None:
            labels[integrator.detector.mask != 0] = 0
        if not labels.flat[places].any():
            own = radial.flat[places]
            raise tm.DataError(
                f"The rings run from {self._edges[0]:g} to {self._edges[-1]:g} {self._symbol}, but "
                f"the pixels from {own.min():g} to {own.max():g}."
            )
        return np.asarray(labels.flat[places].reshape(field.shape))

    def _centres(self, labels: Array) -> dict[str, Any]:
        centres = (self._edges[labels - 1] + self._edges[labels]) / 2
        return {self._axis: ("ring", centres, {"units": self._symbol})}


@fingerprinted("Gather", "order")
class _Gather(PixelStep):
    """Keeps the rings' pixels alone, ring after ring."""

    def __init__(self, order: Array, **masks: Any) -> None:
        super().__init__(**masks)
        self.order = order

    def prepare(self, field: tm.Field, stored: Stored) -> None:
        if not field.framed:
            raise tm.DataError(
                "xpcs() correlates the frames within each train, but this source has one frame a "
                "train. Say which belong together with rows_per_train=."
            )

    def __call__(self, data: Array, mask: Array | None = None) -> dict[str, Array]:
        rows = self.cleaned(data, mask)
        out = tm.scratch((len(rows), len(self.order)), rows.dtype)
        return {_PIXELS: rows.take(self.order, axis=1, out=out, mode="clip")}

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return plain(field, "pixel")


def _correlate(first: Array, second: Array) -> Array:
    """``n * sum(a * b) / (sum(a) * sum(b))`` for each pair of frames, over their n good pixels."""
    holes = np.isnan(first), np.isnan(second)
    somewhere = holes[0].any(axis=0) | holes[1].any(axis=0)
    # Most pixels are good in every frame, and need one product of matrices where others need four.
    a, b = first[:, ~somewhere].astype(float), second[:, ~somewhere].astype(float)
    products, count = a @ b.T, np.array(float(a.shape[1]))
    sum_a, sum_b = a.sum(axis=1)[:, None], b.sum(axis=1)
    changing = somewhere & ~holes[0].all(axis=0) & ~holes[1].all(axis=0)
    if changing.any():
        in_a, in_b = (1.0 - hole[:, changing] for hole in holes)
        a, b = (
            np.where(np.isnan(x), 0.0, x).astype(float)
            for x in (first[:, changing], second[:, changing])
        )
        products, count = products + a @ b.T, count + in_a @ in_b.T
        sum_a, sum_b = sum_a + a @ in_b.T, sum_b + in_a @ b.T
    scale = sum_a * sum_b
    return np.asarray(count * products / np.where(scale > 0, scale, np.nan))


def _along_lags(matrices: Array) -> Array:
    """The mean of the known values on the diagonals to both sides of the main one."""
    size = matrices.shape[-1]
    lag = np.abs(np.subtract.outer(np.arange(size), np.arange(size))).reshape(-1)
    means = np.full((len(matrices), size - 1), np.nan)
    for mean, values in zip(means, matrices.reshape(len(matrices), -1), strict=True):
        known = ~np.isnan(values)
        total, count = (np.bincount(lag[known], each, size)[1:] for each in (values[known], None))
        np.divide(total, count, out=mean, where=count > 0)
    return means


@fingerprinted("TwoTime", "bounds frames paired")
@dataclasses.dataclass(frozen=True)
class _TwoTime:
    """The kernel of a train. `paired` flags the trains whose ``before`` is the previous one."""

    bounds: tuple[int, ...]
    frames: int
    paired: Array | None

    def __call__(self, index: int, train_id: Any, data: Any) -> dict[str, Array] | None:
        now, before = (data, None) if self.paired is None else (data["now"], data["before"])
        now = now[_PIXELS] if isinstance(now, dict) else now
        if now is None:
            return None
        own = self._matrices(now, now)
        if self.paired is None:
            two_time = own - 1
        else:
            two_time = own - self._matrices(now, before if self.paired[index] else None)
        return {"correlation": own, "two_time": two_time, "g2": 1 + _along_lags(two_time)}

    def _matrices(self, first: Array, second: Array | None) -> Array:
        out = np.full((len(self.bounds) - 1, self.frames, self.frames), np.nan)
        if second is not None:
            first, second = first[: self.frames], second[: self.frames]
            for matrix, start, stop in zip(out, self.bounds, self.bounds[1:], strict=False):
                matrix[: len(first), : len(second)] = _correlate(
                    first[:, start:stop], second[:, start:stop]
                )
        return out


def _longest(source: tm.Functor) -> int:
    """The most frames in a train. Matching slots to frames tells that without reading any."""
    slots = np.broadcast_to(np.zeros(_MOST_PULSES, bool), (len(source), _MOST_PULSES))
    try:
        matched = tm.zip({"det": source, "slot": slots}).per_pulse("slot", like="det")
        return max((len(data["slot"]) for _, _, data in matched.select("slot")), default=0)
    except (ValueError, tm.DataError) as error:
        raise ValueError("Give xpcs() the frames=, which this source does not tell.") from error


def _previous(ids: Array) -> tuple[Array, Array]:
    """The position of the train before each, or else its own, and whether there is one."""
    if ids.dtype.kind not in "iu":
        raise ValueError("The background needs integer train IDs. Pass background=False.")
    own, order = np.arange(len(ids)), ids.argsort(kind="stable")
    found = order[(ids.searchsorted(ids, sorter=order) - 1).clip(min=0)]
    # Where IDs recur, as in runs put end to end, the neighbour is the right one.
    found = np.where(np.roll(ids, 1) + 1 == ids, np.roll(own, 1), found)
    paired = ids[found] + 1 == ids
    return np.where(paired, found, own), paired


def xpcs(
    source: Any,
    rings: Rings | ArrayLike,
    *,
    frames: int | None = None,
    background: bool = True,
    field: Name | None = None,
    mask: ArrayLike | None = None,
    mask_bits: int | None = None,
    **options: Any,
) -> tm.Result:
    """The two-time correlation of the frames within a train, and g2, for each ring.

    For frames a and b it is ``n * sum(a * b) / (sum(a) * sum(b))`` over the n pixels of the ring
    that are good in both. It is averaged over the trains.

    Parameters
    ----------
    source
        Corrected frames, or anything that `tm.trains` takes.
    rings
        `Rings`, or a label image that is 0 outside the rings.
    frames
        How many frames of each train to use. By default, as many as the longest has.
    background
        Whether to subtract the same quantity against the train whose ID is one less, which
        removes what is static. A train without that one then adds to ``correlation`` alone.
        Otherwise 1 is subtracted.
    field, mask, mask_bits
        As for `LitPixels`.
    **options
        Those of `tm.reduce`.

    Returns
    -------
    Result
        Its dataset ``"xpcs"`` has the plain ``correlation`` and the subtracted ``two_time``, of
        (ring, frame_a, frame_b). ``g2`` is 1 plus the mean of ``two_time`` at each ``lag``, in
        frames, with the standard ``g2_error`` over its ``trains``. Under MPI, ranks other than 0
        get None.

    Examples
    --------
    >>> speckle = np.random.default_rng(0).exponential(size=(20, 1, 4000)).repeat(3, axis=1)
    >>> frames = tm.trains(speckle.reshape(60, 4000), rows_per_train=3)
    >>> kernels.xpcs(frames, np.ones(4000, int))["xpcs"]["g2"].values.round(1)
    array([[2., 2.]])
    """
    source = tm.trains(source)
    field, pixels = resolve(source, field)
    names, members = labelled(rings._labels(pixels) if isinstance(rings, Rings) else rings, pixels)
    gather = _Gather(np.concatenate(members), mask=mask, mask_bits=mask_bits)
    gathered = source.apply_frames(gather, field=field).select(_PIXELS)
    frames = _longest(gathered) if frames is None else frames
    if frames < 2 or len(names) * frames**2 > MOST_VALUES:
        raise ValueError(
            f"xpcs() needs at least 2 frames a train, and at most {MOST_VALUES} values of rings by "
            f"frames by frames, not {len(names)} rings and {frames} frames."
        )
    paired = None
    if background:
        previous, paired = _previous(gathered.train_ids)
        gathered = tm.zip({"now": gathered, "before": gathered[previous]})
    bounds = tuple(np.cumsum([0, *map(len, members)]).tolist())
    reducers = {name: tm.Sum(name) for name in ("correlation", "two_time")}
    kernel = _TwoTime(bounds, frames, paired)
    result = tm.reduce(
        {**reducers, "g2": tm.MeanStd("g2", ddof=1)}, gathered.apply(kernel), **options
    )
    if result is None:
        return result
    import xarray

    g2, lags = result["g2"], ("ring", "lag")
    with np.errstate(invalid="ignore", divide="ignore"):
        found = {
            name: (
                ("ring", "frame_a", "frame_b"),
                (result[name]["sum"] / result[name]["count"]).values,
            )
            for name in reducers
        }
        error = g2["std"].values / np.sqrt(g2["count"].values)
    curves = {
        "g2": (lags, g2["mean"].values),
        "g2_error": (lags, error),
        "trains": (lags, g2["count"].values),
    }
    coords = {"ring": names, "lag": ("lag", np.arange(1, frames), {"units": "frames"})}
    coords |= rings._centres(names) if isinstance(rings, Rings) else {}
    return tm.Result({"xpcs": xarray.Dataset({**found, **curves}, coords)}, result.report)
