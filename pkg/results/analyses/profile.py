"""The error of an azimuthal profile, and how profiles are pooled."""

from __future__ import annotations

import numpy as np

from ...functors.runtime.arrays import Array
from ...reducers.base import Arrays, Attributes
from ...reducers.collect import Collect
from ...reducers.combining import ExpectedOutputs, Rule
from ...reducers.ratio import Ratio

# The profile's outputs that tm.Ratio calls otherwise.
NAMES = {"numerator": "signal", "denominator": "norm", "ratio": "intensity"}
OUTPUTS = (*NAMES.values(), "error", "count", "trains", "slope", "squares", "residual")


def error_of(ratio: Arrays) -> Array:
    """`tm.Ratio` also counts trains without a good pixel. A single other one has no scatter."""
    is_one_train = ratio["squares"] >= ratio["denominator"] ** 2 * (1 - 1e-12)
    return np.where(is_one_train, np.nan, ratio["error"])


def _combine(first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
    sides = [side | {name: side[own] for name, own in NAMES.items()} for side in (first, second)]
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = Ratio.combine_outputs(sides[0], sides[1], attrs)
    renamed = {NAMES.get(name, name): each for name, each in ratio.items()}
    return renamed | {"error": error_of(ratio)}


RULE = Rule(_combine, ExpectedOutputs(OUTPUTS))
FRAMES_RULE = Rule(Collect.combine_outputs, ExpectedOutputs(("intensity",)), per_row=True)
