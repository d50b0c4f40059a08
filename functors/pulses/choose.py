"""Choosing frames within trains: by position, by pulse ID, or by a labelled mask."""

from __future__ import annotations

from numpy.typing import ArrayLike

from ..columns import labels
from ..columns.bundle import Bundle
from ..columns.field import Name
from ..steps import frames as by_position
from ..steps.frames import framed, frames_unknown
from .labelled_frames import labelled_frames


def frames(bundle: Bundle, which: ArrayLike | slice, field: Name | None) -> Bundle:
    is_labelled = labels.is_xarray(which) or labels.row_labels(which)
    if is_labelled and not frames_unknown(bundle, field):
        return labelled_frames(bundle, framed(bundle, field), which)
    return by_position.frames(bundle, which, field)
