"""The bad pixels that a NeXus file, such as an EIGER's master file, lists for its frames."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..runtime.arrays import Array
from .library import load_filters

if TYPE_CHECKING:
    import h5py

_PLACES = (
    "entry/instrument/detector/pixel_mask",
    "entry/instrument/detector/detectorSpecific/pixel_mask",
)
_DEFECTS = 0xFFFF  # In NeXus, the higher bits only tag a pixel.


def bad_pixels(file: h5py.File, frames: h5py.Dataset) -> Array | None:
    """A flag for each pixel, if the file has a ``pixel_mask`` of these frames' shape."""
    import h5py

    for place in _PLACES if frames.ndim >= 3 else ():
        mask = file.get(place)
        fits = isinstance(mask, h5py.Dataset) and mask.shape == frames.shape[1:]
        if fits and mask.dtype.kind in "biu":
            load_filters()
            bad: Array = mask[...].astype(np.uint32, copy=False) & _DEFECTS != 0
            return bad if bad.any() else None
    return None
