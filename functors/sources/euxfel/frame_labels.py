"""The cell and pulse IDs of a detector's frames."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...columns.column import Column, Selection, Values
from ...columns.field import Field
from ...columns.stored import Stored
from ...runtime.arrays import Array
from ...runtime.declared import fingerprinted


@fingerprinted("FromAnyModule", "stages")
class FromAnyModule(Column):
    """One value a frame, such as its cell ID, from the first module that has the train.

    With several `stages`, a train repeats its frames in each, and only the first has labels.
    """

    counts: Array
    inputs: tuple[Stored, ...]

    def __init__(self, parts: Sequence[Stored], stages: int = 1) -> None:
        counts = np.zeros_like(parts[0].counts)
        own: list[Stored] = []
        for part in parts:
            mine = np.where(counts > 0, 0, part.counts)
            if mine.any() or not own:
                own.append(Stored(part.store, part.stored_field, part.first, mine, part.region))
            counts += mine
        super().__init__(parts[0].field, counts, own)
        self.stages = stages

    def read(self, selection: Selection) -> Values:
        entry, row, counts = self.locate(selection)
        index = selection.index[entry]
        if self.stages > 1:
            row = row % (self.counts[index] // self.stages)
        out = np.empty((len(row), *self.field.shape), self.field.dtype)
        for part in self.inputs:
            mine = (part.counts[index] > 0).nonzero()[0]
            values = np.empty((len(mine), *out.shape[1:]), out.dtype)
            part.fill(part.first[index[mine]] + row[mine], values)
            out[mine] = values
        return Values(out, counts)

    def take(self, positions: Array) -> FromAnyModule:
        return FromAnyModule([part.take(positions) for part in self.inputs], self.stages)


@fingerprinted("GainStage", "stages")
class GainStage(Column):
    """The gain stage of each frame, where a train holds all its frames in each stage in turn."""

    counts: Array

    def __init__(self, counts: Array, stages: int) -> None:
        super().__init__(Field((), np.dtype(np.uint8), framed=True), counts)
        self.stages = stages

    def read(self, selection: Selection) -> Values:
        entry, row, counts = self.locate(selection)
        frames_in_stage = self.counts[selection.index[entry]] // self.stages
        return Values((row // frames_in_stage).astype(np.uint8), counts)

    def take(self, positions: Array) -> GainStage:
        # Position -1 finds the appended empty train.
        return GainStage(np.append(self.counts, 0)[positions], self.stages)
