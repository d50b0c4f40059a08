"""One frame for each pulse of an LPD that records every pulse in all three gain stages."""

from __future__ import annotations

import numpy as np

from ...functors.sources.euxfel.gain_stages import LATER_STAGES as LATER_STAGES
from ...functors.sources.euxfel.gain_stages import by_pulse as by_pulse
from ..pixels import Array

# A stage is trusted below this share of its range, which leaves room for an early saturation.
_TRUSTED_RANGE = 7 / 8


def is_saturated(words: Array, value_bits: int) -> Array:
    """For each raw word, whether a less sensitive stage must tell its light."""
    top = (1 << value_bits) - 1
    return np.asarray((np.asarray(words) & top) > int(top * _TRUSTED_RANGE))
