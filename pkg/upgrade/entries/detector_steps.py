"""What earlier releases recorded of the detector steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...kernels import pixels
from ...kernels.constants import constants, layout
from ...kernels.steps import (
    common_mode,
    correct,
    digitizer,
    lit,
    mask,
    photons,
    pixel_step,
    regions,
)
from ..declared import OMITTED, declare
from . import folded_tables


def once_bound(entry: Callable[[Any], object]) -> Callable[[Any], object]:
    """For ``found=``: an entry of the fingerprint that only a bound step has."""
    return lambda step: OMITTED if step._binding is None else entry(step)


def _of_correction(
    entry: Callable[[correct.Correct, correct._Correction], object],
) -> Callable[[correct.Correct], object]:
    return once_bound(lambda step: entry(step, step.binding.prepared))


def _stages_used(step: correct.Correct) -> slice:
    return slice(None) if step.stage is None else slice(step.stage, step.stage + 1)


def _limits_entry(step: correct.Correct, correction: correct._Correction) -> object:
    constants = correction.constants
    if constants.thresholds is None:
        return OMITTED
    return folded_tables.folded_thresholds(constants, constants.thresholds, step.bad_bits)


declare(
    constants.Constants,
    "Constants",
    "cells gain layout mask modules noise offset report thresholds units",
    added="states_layout",
    derived="unused",
)
declare(layout.Layout, "Layout", "codes gain gain_bits value_bits zero")
declare(common_mode.CommonMode, "CommonMode", "block limit", derived="acts_on")
declare(
    correct.Correct,
    "Correct",
    "cells constants decided gain has_own_bits layout limits needs offset pixels planes size "
    "stage sweep units",
    found={
        "decided": "stage_from",
        "gain": _of_correction(
            lambda step, it: folded_tables.folded_gain(it.constants, _stages_used(step))
        ),
        "limits": _of_correction(_limits_entry),
        "offset": _of_correction(
            lambda step, it: folded_tables.folded_offset(
                it.constants, _stages_used(step), step.bad_bits
            )
        ),
        "pixels": once_bound(lambda step: step.pixels),
        "planes": _of_correction(lambda step, it: it.planes),
        "size": once_bound(lambda step: math.prod(step.pixels.shape[-2:])),
    },
)
declare(
    digitizer.Digitizer,
    "Digitizer",
    "baseline interleave length max_edges quiet sign starts threshold window",
    found={"quiet": once_bound(lambda step: step.binding.prepared)},
)
declare(lit.LitPixels, "LitPixels", "scaled threshold")
declare(mask.Mask, "Mask")
declare(photons.Photons, "Photons", "adu_per_photon rounding")
declare(
    pixel_step.PixelStep,
    "PixelStep",
    "_bits _static field mask mask_bits needs pixels wants",
    found={
        "_bits": once_bound(lambda step: step.bad_bits),
        "_static": once_bound(lambda step: step.fixed_flags(pixels.whole(step.pixels))),
        "pixels": once_bound(lambda step: step.pixels),
    },
    derived="_binding _own_region",
)
declare(pixel_step.SummingStep, "SummingStep")
declare(
    regions.RoiSums,
    "RoiSums",
    "first names regions spans",
    found={
        "first": once_bound(lambda step: step.binding.prepared.first),
        "names": once_bound(lambda step: step.binding.prepared.names),
        "spans": once_bound(lambda step: step.binding.prepared.spans),
    },
)
declare(
    regions.CentreOfMass,
    "CentreOfMass",
    "names positions table threshold",
    found={
        "names": once_bound(lambda step: step.binding.prepared.names),
        "table": once_bound(lambda step: step.binding.prepared.table),
    },
)
