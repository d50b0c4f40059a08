"""From the sums of a scan to its curve, with standard errors.

A curve keeps the sums that it was made of, so that `tm.combine` can add those and make it again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...functors.runtime.arrays import Array
from ...reducers.base import Arrays, Attributes
from ...reducers.combining import ExpectedOutputs, Rule
from .scatter import pooled_scatter, scatter_places, terms_of

SIDES = ("on", "off", "signal", "dark")
_SUMS = ("count", "trains", "denominator", "numerator")
_CURVES = ("on", "off", "signal", "difference", "ratio", "absorption")


def sides_in(sums: Arrays) -> list[str]:
    return [side for side in SIDES if f"{side}_count" in sums]


@dataclasses.dataclass(frozen=True)
class _Estimate:
    """A value, and by how much it moves with each term of one train."""

    value: Array
    slopes: Arrays

    def error(self, sums: Arrays) -> Array:
        terms = terms_of(sides_in(sums))
        rows: dict[int, Array] = {}
        for entry, (row, column) in enumerate(scatter_places(len(terms))):
            if terms[column] in self.slopes:
                part = sums[f"scatter_{entry}"] * self.slopes[terms[column]]
                rows[row] = rows.get(row, 0) + part
        return np.asarray(np.sqrt(sum(row**2 for row in rows.values())))


def _function_of(value: Array, *parts: tuple[Array | float, _Estimate]) -> _Estimate:
    """A value that follows from other estimates, each with the derivative by it."""
    slopes: Arrays = {}
    for derivative, estimate in parts:
        for term, slope in estimate.slopes.items():
            slopes[term] = slopes.get(term, 0) + derivative * slope
    return _Estimate(value, slopes)


def _over_i0(sums: Arrays, side: str, dark: _Estimate | None) -> _Estimate:
    """One side's signal, less the dark of each frame, over its I0."""
    count, trains, i0, signal = (sums[f"{side}_{name}"] for name in _SUMS)
    value = (signal if dark is None else signal - count * dark.value) / i0
    # The trains scatter less about their own mean than about the truth.
    slope = np.sqrt(trains / np.where(trains > 1, trains - 1, np.nan)) / i0
    slopes = {f"{side}_numerator": slope, f"{side}_denominator": -value * slope}
    if dark is None:
        return _Estimate(value, slopes)
    slopes[f"{side}_count"] = -dark.value * slope
    return _function_of(value, (1, _Estimate(value, slopes)), (-count / i0, dark))


def _compare(on: _Estimate, off: _Estimate, absorption: bool) -> dict[str, _Estimate]:
    ratio = on.value / off.value
    difference = _function_of(on.value - off.value, (1, on), (-1, off))
    if absorption:
        difference = _function_of(-np.log(ratio), (-1 / on.value, on), (1 / off.value, off))
    return {
        "difference": difference,
        "ratio": _function_of(ratio, (1 / off.value, on), (-ratio / off.value, off)),
    }


def curve_of(sums: Arrays, absorption: bool) -> Arrays:
    """All the variables of a curve: its values and errors, the counts, and then the other sums."""
    sides = sides_in(sums)
    variables: Arrays = {}
    with np.errstate(invalid="ignore", divide="ignore"):
        dark = _over_i0(sums, "dark", None) if "dark" in sides else None
        curves = {side: _over_i0(sums, side, dark) for side in sides if side != "dark"}
        if "signal" not in curves:
            curves |= _compare(curves["on"], curves["off"], absorption)
        elif absorption:
            signal = curves["signal"]
            curves["absorption"] = _function_of(-np.log(signal.value), (-1 / signal.value, signal))
        for name, estimate in curves.items():
            variables |= {name: estimate.value, f"{name}_error": estimate.error(sums)}
    if dark is not None:
        variables["dark_mean"] = dark.value
    counts = {f"{side}_count": sums[f"{side}_count"] for side in sides}
    return variables | counts | sums


def _scatter_names(sides: Sequence[str]) -> list[str]:
    return [f"scatter_{entry}" for entry in range(len(scatter_places(len(terms_of(sides)))))]


def _combine(first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
    sides = sides_in(first)
    added = [f"{side}_{name}" for side in sides for name in _SUMS]
    sums = {name: first[name] + second[name] for name in added}
    names = _scatter_names(sides)
    old, new = (np.array([each[name] for name in names]) for each in (first, second))
    sums |= dict(zip(names, pooled_scatter(old, new, len(terms_of(sides))), strict=True))
    return curve_of(sums, bool(attrs["absorption"]))


_VARIABLES = (
    *(f"{name}{suffix}" for name in _CURVES for suffix in ("", "_error")),
    "dark_mean",
    *(f"{side}_{name}" for side in SIDES for name in _SUMS),
    *_scatter_names(["on", "off", "dark"]),
)
RULE = Rule(_combine, ExpectedOutputs((), optional=_VARIABLES))
