"""From the sums of a scan to its curve, with standard errors.

A curve keeps the sums that it was made of, so that `tm.combine` can add those and make it again.
A *side* is the frames of one label: ``on`` and ``off``, or ``signal`` where nothing is pumped.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

import trainmap as tm

from ..pixels import Array
from .analysis import AnalysisRule, Arrays, Attributes, attributes

if TYPE_CHECKING:
    import xarray

_RATIO_SUMS = ("count", "numerator", "denominator", "slope", "squares", "residual")
_DARK_SUMS = ("count", "mean", "std")
_SIDES = ("on", "off", "signal")
_CURVES = (*_SIDES, "difference", "ratio", "absorption")


@dataclasses.dataclass(frozen=True)
class CurveMaker:
    """Finishes the reduction of a scan.

    Attributes
    ----------
    sides
        Each side's label in the reducers' second group dimension, or None if there is none.
    delays, delay_units
        The grouping by delay, and the units of its labels.
    source
        What was reduced.
    """

    sides: Mapping[str, object]
    absorption: bool
    delays: object
    delay_units: str | None
    source: tm.Functor

    @functools.cached_property
    def _delay_attrs(self) -> dict[str, object]:
        attrs: dict[str, object] = {}
        if self.delay_units:
            attrs["units"] = self.delay_units
        if isinstance(self.delays, tm.Steps):
            # With this, tm.combine can tell that two runs have rested at the same position.
            attrs["tolerance"] = self.delays.reach(self.source)
        return attrs

    def __call__(self, result: tm.Result) -> tm.Result:
        import xarray

        ratios = self._named(result["ratio"])
        sums: Arrays = {}
        for side, label in self.sides.items():
            own = _of_label(ratios, label)
            sums |= {f"{side}_{name}": own[name].values for name in _RATIO_SUMS}
            if result.coverage == 1 and not own["count"].any():
                raise tm.DataError(_why_no_frames(side))
        if "dark" in result:
            dark = _of_label(self._named(result["dark"]), "dark")
            sums |= {f"dark_{name}": dark[name].values for name in _DARK_SUMS}

        variables = {}
        for name, array in _curve(sums, self.absorption).items():
            in_signal_units = name.removesuffix("_error") in _SIDES or (
                name.startswith("difference") and not self.absorption
            )
            variables[name] = (
                own["ratio"].dims,
                array,
                own["ratio"].attrs if in_signal_units else {},
            )
        coords = {**own.coords, "delay": own["delay"].assign_attrs(self._delay_attrs)}
        delays = (
            tm.Bins("delay", self.delays.edges) if isinstance(self.delays, tm.Bins) else "steps"
        )
        parameters = f"{delays}, absorption={self.absorption}"
        attrs = attributes(ratios, "scan", parameters, ["delay"])
        attrs["absorption"] = int(self.absorption)
        return tm.Result({"scan": xarray.Dataset(variables, coords, attrs)}, result.report)

    def _named(self, reduced: xarray.Dataset) -> xarray.Dataset:
        """The group dimensions are named after their fields, whatever those are called."""
        names = ("delay",) if None in self.sides.values() else ("delay", "pattern")
        return reduced.rename(dict(zip(reduced["count"].dims, names, strict=False)))


def _of_label(sums: xarray.Dataset, label: object) -> xarray.Dataset:
    if label is None:
        return sums
    return sums.reindex(pattern=[label], fill_value=0).isel(pattern=0, drop=True)


def _why_no_frames(side: str) -> str:
    what = "has" if side == "signal" else f"is {side!r} and has"
    return (
        f"No frame {what} a signal, an I0 and a delay. Check the pattern, the slots, the bins, "
        "and that no module of the ROI is absent or masked throughout."
    )


@dataclasses.dataclass(frozen=True)
class _Side:
    """One side's signal over I0.

    Attributes
    ----------
    variance
        That of `value`, from the scatter of the side's own frames.
    pull
        How much `value` falls when the dark's mean rises by 1.
    """

    value: Array
    variance: Array
    pull: Array

    @classmethod
    def of(cls, sums: Arrays, side: str) -> _Side:
        own = _with_prefix(sums, side, _RATIO_SUMS)
        count, i0 = own["count"], own["denominator"]
        if "dark_mean" not in sums:
            ratio = tm.Ratio("signal", "i0").finish(own, len(count))
            return cls(ratio["ratio"], ratio["error"] ** 2, np.zeros(count.shape))
        pull = count / i0
        value = own["numerator"] / i0 - pull * sums["dark_mean"]
        # The squares of signal - dark - value * I0, from those about the least-squares line.
        squares = own["residual"] + (own["slope"] - value) ** 2 * own["squares"]
        squares = (squares - count * sums["dark_mean"] ** 2).clip(min=0)
        variance = np.where(count > 1, count / (count - 1), np.nan) * squares / i0**2
        return cls(value, variance, pull)


def _curve(sums: Arrays, absorption: bool) -> Arrays:
    """All the variables of a curve: its values and errors, the counts, and then the other sums."""
    with np.errstate(invalid="ignore", divide="ignore"):
        sides = {name: _Side.of(sums, name) for name in _SIDES if f"{name}_count" in sums}
        dark_variance = sums["dark_std"] ** 2 / sums["dark_count"] if "dark_std" in sums else 0.0
        curves = {}
        for name, side in sides.items():
            curves[name] = side.value, np.sqrt(side.variance + side.pull**2 * dark_variance)
        if "signal" not in sides:
            curves |= _compare(sides["on"], sides["off"], dark_variance, absorption)
        elif absorption:
            signal, error = curves["signal"]
            curves["absorption"] = -np.log(signal), error / np.abs(signal)
    variables: Arrays = {}
    for name, (value, error) in curves.items():
        variables |= {name: value, f"{name}_error": error}
    counts = {f"{name}_count": sums[f"{name}_count"] for name in sides}
    return variables | counts | sums


def _compare(
    on: _Side, off: _Side, dark_variance: Array | float, absorption: bool
) -> dict[str, tuple[Array, Array]]:
    """The difference and the ratio of the two sides, each with its error."""

    def error(by_on: Array | float, by_off: Array | float) -> Array:
        """From the derivatives. The dark is the same for both, so its error partly cancels."""
        shared = (by_on * on.pull + by_off * off.pull) ** 2 * dark_variance
        return np.sqrt(by_on**2 * on.variance + by_off**2 * off.variance + shared)

    if absorption:
        difference = np.log(off.value / on.value), error(-1 / on.value, 1 / off.value)
    else:
        difference = on.value - off.value, error(1, -1)
    ratio = on.value / off.value, error(1 / off.value, -on.value / off.value**2)
    return {"difference": difference, "ratio": ratio}


def _with_prefix(arrays: Arrays, prefix: str, names: tuple[str, ...]) -> Arrays:
    return {name: arrays[f"{prefix}_{name}"] for name in names}


def _combine(first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
    sums: Arrays = {}
    for prefix in (*_SIDES, "dark"):
        if f"{prefix}_count" in first:
            reducer, names = (
                (tm.MeanStd, _DARK_SUMS) if prefix == "dark" else (tm.Ratio, _RATIO_SUMS)
            )
            old, new = (_with_prefix(each, prefix, names) for each in (first, second))
            both = reducer.combine_outputs(old, new, {"ddof": 1})
            sums |= {f"{prefix}_{name}": both[name] for name in names}
    return _curve(sums, bool(attrs["absorption"]))


_VARIABLES = (
    *(f"{name}{suffix}" for name in _CURVES for suffix in ("", "_error")),
    *(f"{side}_{name}" for side in _SIDES for name in _RATIO_SUMS),
    *(f"dark_{name}" for name in _DARK_SUMS),
)
RULE = AnalysisRule(_combine, (), optional=_VARIABLES)
