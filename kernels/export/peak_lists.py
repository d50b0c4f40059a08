"""The peaks of each frame, as the rows of one width that a CXI file holds."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

import trainmap as tm

from ...functors.events.beside import with_lists_of
from ...functors.events.sources import frames_behind
from ..pixels import Array, Name, shown

GROUP = "entry_1/result_1"
DATASETS = ("nPeaks", "peakXPosRaw", "peakYPosRaw", "peakTotalIntensity")
MOST_PEAKS = 1 << 20

_FIELDS = ("module", "ss", "fs", "intensity")
_LISTS = "cxi_peaks"


def with_peak_lists(
    frames: tm.Functor,
    name: Name,
    peaks: object,
    rows: tm.Field,
    numbers: Sequence[int] | None,
    width: int,
) -> tm.Functor:
    """Add the fields `DATASETS`, with a row for each frame of the field `name`.

    `rows` describes the frames before they became slabs, with places for the modules `numbers`.
    """
    if not 1 <= operator.index(width) <= MOST_PEAKS:
        raise ValueError(f"max_peaks must be from 1 to {MOST_PEAKS:,}, not {width}.")
    events = tm.trains(peaks)
    if lacking := [each for each in _FIELDS if each not in events.fields]:
        raise ValueError(f"peaks= takes events as kernels.peaks gives them. These lack {lacking}.")
    searched = frames_behind(events, "ss")
    if (searched.shape, searched.modules) != (rows.shape, rows.modules):
        raise tm.DataError(
            f"The peaks were found in {shown(searched)}, but the frames to write have "
            f"{shown(rows)}. Search the same pixels, and leave some out with mask=."
        )
    if numbers is None:
        numbers = range(rows.shape[0] if len(rows.shape) > 2 else 1)

    both = with_lists_of(events, frames, name, _FIELDS, _LISTS)
    step = _PaddedLists(tuple(numbers), rows.shape[-2], int(width))
    return both.apply_frames(step, field=_LISTS)


class _PaddedLists(tm.Step):
    """A peak has no module in CXI. Its y counts through the modules, each of `height` rows."""

    def __init__(self, numbers: tuple[int, ...], height: int, width: int) -> None:
        self.numbers = numbers
        self.height = height
        self.width = width

    def __call__(self, lists: Array) -> dict[str, Array]:
        counts = np.zeros(len(lists), np.int32)
        x, y, total = np.zeros((3, len(lists), self.width), np.float32)
        for row, events in enumerate(lists):
            module, ss, fs, intensity = events.fields
            count = counts[row] = len(ss)
            if count > self.width:
                raise tm.DataError(
                    f"A frame has {count:,} peaks, and the file has room for {self.width:,}. "
                    "Raise max_peaks= of write_cxi."
                )
            places = np.array([self.numbers.index(number) for number in module.tolist()])
            x[row, :count] = fs
            y[row, :count] = places * self.height + ss
            total[row, :count] = intensity
        return dict(zip(DATASETS, (counts, x, y, total), strict=True))

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return tm.Field(field.shape, field.dtype, field.framed)
