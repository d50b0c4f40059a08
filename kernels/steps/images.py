"""Frames as a stack of images, for the steps whose events lie in a module."""

from __future__ import annotations

import math

import numpy as np

import trainmap as tm

from ..pixels import Array, shown


def module_numbers(field: tm.Field, who: str) -> Array:
    """The number of each image of a frame: its module's, or else its place from 0."""
    axes = (2, 3) if field.modules is None else (3,)
    if len(field.shape) not in axes or not 0 < field.size < 2**31:
        raise tm.DataError(
            f"{who} takes frames of (ss, fs) or (module, ss, fs), with under 2**31 pixels, but "
            f"the data has {shown(field)}."
        )
    return np.array(field.modules or range(math.prod(field.shape[:-2])), np.int32)
