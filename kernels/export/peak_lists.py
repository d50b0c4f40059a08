"""The peaks of each frame, as the rows of one width that a CXI file holds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

import trainmap as tm

from ...functors.columns.recipe import record
from ...functors.events.lists import FrameEvents, as_lists, frame_field
from ..pixels import Array, shown

GROUP = "entry_1/result_1"
DATASETS = ("nPeaks", "peakXPosRaw", "peakYPosRaw", "peakTotalIntensity")
MOST_PEAKS = 1 << 20

_FIELDS = ("module", "ss", "fs", "intensity")


def with_peak_lists(
    frames: tm.Functor, peaks: object, rows: tm.Field, numbers: Sequence[int] | None, width: int
) -> tm.Functor:
    """Join the fields `DATASETS` to frames, whose own fields get the prefix ``frames.``.

    `rows` describes the frames before they became slabs, with places for the modules `numbers`.
    """
    if not 1 <= operator.index(width) <= MOST_PEAKS:
        raise ValueError(f"max_peaks must be from 1 to {MOST_PEAKS:,}, not {width}.")
    events = tm.trains(peaks)
    if lacking := [name for name in _FIELDS if name not in events.fields]:
        raise ValueError(f"peaks= takes events as kernels.peaks gives them. These lack {lacking}.")
    searched = frame_field(events._bound(), "ss")
    if (searched.shape, searched.modules) != (rows.shape, rows.modules):
        raise tm.DataError(
            f"The peaks were found in {shown(searched)}, but the frames to write have "
            f"{shown(rows)}. Search the same pixels, and leave some out with mask=."
        )
    if numbers is None:
        numbers = range(rows.shape[0] if len(rows.shape) > 2 else 1)

    listed = functools.partial(as_lists, name="lists", fields=_FIELDS, whole=False)
    lists = events._derive(listed, "")
    record(lists, "peak_lists", [events])
    sides = {"frames": frames, "peaks": lists.select("lists")}
    both = tm.trains(sides, join="left", on="pulseIndex" if rows.framed else "trainId")
    step = _PaddedLists(tuple(numbers), rows.shape[-2], int(width))
    return both.apply_frames(step, field="peaks")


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
            if not isinstance(events, FrameEvents):
                raise tm.DataError(
                    "A frame to write was not searched for peaks. Find the peaks in the frames "
                    "that are written, or in a source that has them all."
                )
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
