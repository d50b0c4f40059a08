"""Finding out by a trial what a function does with bad pixels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..columns.field import Name
from ..columns.masks import gaps_in
from ..runtime.arrays import Array, blank
from .frame_call import FrameCall
from .outputs import Results, checked

_SHARE_PLANTED = 0.25


class GapsInImage(NamedTuple):
    """Whether pixels that were made bad got a value, and whether others lost or changed theirs."""

    lost: bool
    gained: bool
    changed: bool


def trace_gaps(
    call: FrameCall, arrays: Mapping[Name, Array], before: Results
) -> dict[Name | None, GapsInImage]:
    """For each image among the results `before`, what happens if more pixels are bad."""
    rows = arrays[call.main]
    images = [name for name, each in before.items() if each.shape == rows.shape]
    if not images:
        return {}
    planted = (np.random.default_rng(0).random(rows.shape) < _SHARE_PLANTED) & ~gaps_in(rows)
    if rows.dtype.kind in "fc":
        holed = np.where(planted, blank((), rows.dtype), rows)
    else:
        holed = np.ma.masked_where(planted, rows)
    with np.errstate(invalid="ignore"):  # The planted NaN is not the user's to hear of.
        value = call.call(call.function_for(call.region), {**arrays, call.main: holed})
    after, found = checked(value, len(rows)), {}
    for name in images:
        gaps, expected = gaps_in(after[name]), gaps_in(before[name]) | planted
        differs = np.asarray(after[name]) != np.asarray(before[name])
        found[name] = GapsInImage(
            lost=bool((planted & ~gaps).any()),
            gained=bool((gaps & ~expected).any()),
            changed=bool((differs & ~expected & ~gaps_in(rows)).any()),
        )
    return found
