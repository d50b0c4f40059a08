"""Pump-probe scans."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ..functors.runtime.declared import fingerprinted
from .analysis import beside, resolve
from .mask import Mask
from .pixels import Array, Name, plain
from .regions import RoiSums, region_mask

if TYPE_CHECKING:
    import xarray

_SIGNAL = "scan_signal"
_MOST_FRAMES = 1 << 15


def scan(
    source: Any,
    i0: Any,
    delay: Any,
    *,
    pattern: Any = ("on", "off"),
    bins: ArrayLike | None = None,
    tolerance: float | None = None,
    absorption: bool = False,
    veto: Any = None,
    slots: Any = None,
    pulse_ids: Any = None,
    padding: float | None = 1.0,
    roi: Any = None,
    field: Name | None = None,
    mask: ArrayLike | None = None,
    mask_bits: int | None = None,
    **options: Any,
) -> tm.Result:
    """Pumped minus unpumped signal against delay, each as a ratio of sums of signal and I0.

    The three sources are joined by train ID, and trains that lack one are left out.

    Parameters
    ----------
    source
        The signal of each frame. A number or a profile is used as it is. An image gives the mean of
        its good pixels in `roi`, and is left out if a module that the ROI touches is absent.
    i0
        The pulse energy: for each frame or train, or the XGM's array of slots for each train.
    delay
        The motor's position in each train.
    pattern
        Labels that repeat along the frames of a train: ``"on"``, ``"off"``, None for a frame to
        leave out, and ``"dark"`` for one without X-rays, whose mean is subtracted and which takes
        no slot. Or a source that is true for the pumped frames or trains.
    bins, tolerance
        The edges of the delay bins. Without them the motor's steps are found, as by `tm.Steps`.
    absorption
        Whether the difference is that of ``-log(on)`` and ``-log(off)``.
    veto
        A source that is true for the frames, slots or trains to leave out.
    slots, pulse_ids
        Which slot belongs to each frame, as for `tm.Functor.per_pulse`.
    padding
        The value in a slot without a pulse. Its frame is left out.
    roi, field, mask, mask_bits
        Slices or a boolean mask as for `RoiSums`, and the options of `LitPixels`.
    **options
        Those of `tm.reduce`.

    Returns
    -------
    Result
        Its dataset ``"scan"`` has ``on``, ``off``, ``difference`` and ``ratio`` along ``delay``,
        each with its standard error as ``on_error`` and so on, and the frames as ``on_count`` and
        ``off_count``. Under MPI, ranks other than 0 get None.

    Examples
    --------
    >>> signal = tm.trains(np.array([4, 2, 8, 4, 6, 2, 6, 2]), rows_per_train=2)
    >>> i0 = np.array([[2.0, 2], [4, 4], [2, 2], [2, 2]])
    >>> curve = kernels.scan(signal, i0, np.array([0.0, 0, 1, 1]))["scan"]
    >>> curve["delay"].values, curve["difference"].values
    (array([0., 1.]), array([1., 2.]))
    """
    source = tm.trains(source)
    field, rows = resolve(source, field)
    step: tm.Step = _Renamed()
    if len(rows.shape) > 1 or roi is not None or mask is not None:
        step = _MeanOfImage(... if roi is None else roi, mask=mask, mask_bits=mask_bits)
    elif (flags := beside(source, field, "mask")) and source.fields[flags].shape == rows.shape:
        source = source.apply_frames(Mask(mask_bits), field=field)
    given = {"i0": i0, "delay": delay, "veto": veto}
    repeats = isinstance(pattern, list | tuple)
    if not repeats:
        given["pattern"] = pattern
    elif not {"on", "off"} <= set(pattern) <= {"on", "off", "dark", None}:
        raise ValueError(
            f"The pattern needs 'on' and 'off', and may have 'dark' and None: {pattern}."
        )
    elif "dark" in pattern and slots is None and pulse_ids is None:
        lit = np.resize([label != "dark" for label in pattern], _MOST_FRAMES)
        slots = np.where(lit, lit.cumsum() - 1, -1)
    sides = {name: _single(each, name) for name, each in given.items() if each is not None}
    described = {name: resolve(each, None)[1] for name, each in sides.items()}
    slotted = [name for name, each in described.items() if each.size > 1 and name != "delay"]
    if "i0" in slotted and padding is not None:
        sides["i0"] = sides["i0"].apply_frames(_Unpadded(padding, described["i0"]))
    if veto is not None:
        sides["veto"] = sides["veto"].apply_frames(_Flags(inverted=True))
    if not repeats:
        sides["pattern"] = sides["pattern"].apply_frames(_Flags(inverted=False))
    joined, signal = (
        tm.trains({"det": source.apply_frames(step, field=field), **sides}),
        f"det.{_SIGNAL}",
    )
    for name in slotted:
        joined = joined.per_pulse(name, like=signal, slots=slots, pulse_ids=pulse_ids)
    delays = tm.Steps("delay", tolerance) if bins is None else tm.Bins("delay", np.asarray(bins))
    by = [delays, tm.Pattern(pattern) if repeats else "pattern"]
    where = None if veto is None else "veto"
    reducers: dict[str, tm.Reducer] = {"ratio": tm.Ratio(signal, "i0", by, where=where)}
    if repeats and "dark" in pattern:
        reducers["dark"] = tm.MeanStd(signal, by, ddof=1)
    result = tm.reduce(reducers, joined, **options)
    if result is None:
        return result
    curve = _curve(result, absorption, ("on", "off") if repeats else (1, 0))
    if described["delay"].units:
        curve["delay"].attrs["units"] = described["delay"].units
    return tm.Result({"scan": curve}, result.report)


def _single(values: Any, name: str) -> tm.Functor:
    source = tm.trains(values)
    try:
        return source.select("data")
    except KeyError:
        raise ValueError(f"{name} must be a single key, such as run[source, key].") from None


@fingerprinted("Renamed", "rows")
class _Renamed(tm.Step):
    def bind(self, field: tm.Field, stored: Any) -> tm.Step:
        self.rows = field
        return self

    def __call__(self, data: Array) -> dict[str, Array]:
        return {_SIGNAL: data}

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return dataclasses.replace(self.rows, dtype=field.dtype)


@fingerprinted("MeanOfImage")
class _MeanOfImage(RoiSums):
    """Modules see different parts of the pattern, so a frame needs all of them."""

    def __init__(self, roi: Any, **masks: Any) -> None:
        super().__init__({"roi": roi}, **masks)

    def members(self, field: tm.Field) -> tuple[Array, list[Array]]:
        chosen = region_mask(self.regions["roi"], field, "The ROI") & ~self.fixed(field)
        pixels = np.flatnonzero(chosen)
        if not len(pixels):
            raise tm.DataError("The mask leaves no pixel of the ROI. Nonzero means bad.")
        module = pixels // (field.size // len(field.modules or [0]))
        names, starts = np.unique(module, return_index=True)
        return names, np.split(pixels, starts[1:])

    def __call__(self, data: Array, mask: Array | None = None) -> dict[str, Array]:
        sums, counts = super().__call__(data, mask).values()
        return {
            _SIGNAL: sums.sum(axis=1) / np.where(counts.all(axis=1), counts.sum(axis=1), np.nan)
        }

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return plain(field, units=self.pixels.units)


@fingerprinted("Unpadded", "padding slots")
@dataclasses.dataclass
class _Unpadded(tm.Step):
    padding: float
    slots: tm.Field

    def __call__(self, data: Array) -> Array:
        return np.where(data == self.padding, np.nan, np.ma.filled(data.astype(float), np.nan))

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return dataclasses.replace(self.slots, dtype=field.dtype)


@fingerprinted("Flags", "inverted")
@dataclasses.dataclass
class _Flags(tm.Step):
    """1 or 0, and NaN where it is unknown."""

    inverted: bool

    def __call__(self, data: Array) -> Array:
        values = np.ma.filled(data.astype(float), np.nan)
        return np.where(np.isnan(values), np.nan, (values != 0) != self.inverted)


def _curve(result: Mapping[str, xarray.Dataset], absorption: bool, labels: Any) -> xarray.Dataset:
    import xarray

    sums = result["ratio"].reindex(pattern=list(labels)).assign_coords(pattern=["on", "off"])
    sums["count"] = sums["count"].fillna(0).astype(np.int64)
    for label in ("on", "off"):
        if not sums["count"].sel(pattern=label).any():
            raise tm.DataError(
                f"No frame is {label!r} and has a signal, an I0 and a delay. Check the pattern, "
                "the slots, the bins, and that no module of the ROI is absent or masked throughout."
            )
    value, variance, count = sums["ratio"], sums["error"] ** 2, sums["count"]
    pull, dark_variance = xarray.zeros_like(value), 0.0
    with np.errstate(invalid="ignore", divide="ignore"):
        if "dark" in result:
            dark: Any = result["dark"].sel(pattern="dark", drop=True)
            pull, dark_variance = count / sums["denominator"], dark["std"] ** 2 / dark["count"]
            value = value - pull * dark["mean"]
            # The squares of signal - dark - value * I0, from those about the least-squares line.
            squares = sums["residual"] + (sums["slope"] - value) ** 2 * sums["squares"]
            squares = (squares - count * dark["mean"] ** 2).clip(min=0)
            variance = (count / (count - 1)).where(count > 1) * squares / sums["denominator"] ** 2
        on, off = _both(value)
        (on_variance, off_variance), (on_pull, off_pull) = _both(variance), _both(pull)

        def error(by_on: Any, by_off: Any) -> Any:
            """From the derivatives. The dark is the same for both, so its error partly cancels."""
            shared = (by_on * on_pull + by_off * off_pull) ** 2 * dark_variance
            return np.sqrt(by_on**2 * on_variance + by_off**2 * off_variance + shared)

        found = {
            "on": (on, np.sqrt(on_variance + on_pull**2 * dark_variance)),
            "off": (off, np.sqrt(off_variance + off_pull**2 * dark_variance)),
            "difference": (np.log(off / on), error(-1 / on, 1 / off))
            if absorption
            else (on - off, error(1, -1)),
            "ratio": (on / off, error(1 / off, -on / off**2)),
        }
    curve, units = xarray.Dataset(), sums["ratio"].attrs
    for name, pair in found.items():
        bare = name == "ratio" or (name == "difference" and absorption)
        for key, array in zip((name, f"{name}_error"), pair, strict=True):
            curve[key] = array.drop_attrs(deep=False).assign_attrs({} if bare else units)
    curve["on_count"], curve["off_count"] = _both(count)
    return curve


def _both(array: xarray.DataArray) -> tuple[Any, Any]:
    return array.sel(pattern="on", drop=True), array.sel(pattern="off", drop=True)
