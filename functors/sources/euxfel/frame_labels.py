"""The cell and pulse IDs of a detector's frames."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...columns.column import Column, Gap, Selection, Values
from ...columns.field import Field
from ...columns.stored import Stored
from ...errors import DataError
from ...runtime.arrays import Array, expand
from ...runtime.workspace import workspace

EMPTY_SLOT = 255  # JUNGFRAU's receiver clears its cell IDs to this before each train.


@dataclasses.dataclass(frozen=True)
class LabelKey:
    """Which IDs these are: the detector's name, the key, and the number of each module."""

    detector: str
    key: str
    modules: tuple[int, ...]
    cells: bool
    has_empty_slots: bool = False  # Whether a missing cell ID stands for a slot without a frame.


class AgreedLabels(Column):
    """One ID a frame, of its cell or its pulse, on which all modules must agree.

    A train raises when it is read if its modules disagree, or if a cell ID is missing. With
    several `stages`, a train repeats its frames in each, and only the first has valid IDs.

    Attributes
    ----------
    parts
        The key of each module.
    inputs
        The same, each for the trains that no earlier module has. The IDs are read from these.
    """

    counts: Array
    inputs: tuple[Stored, ...]

    def __init__(self, parts: Sequence[Stored], stages: int, ids: Array, about: LabelKey) -> None:
        counts = np.zeros_like(parts[0].counts)
        speakers: list[Stored] = []
        for part in parts:
            own = np.where(counts > 0, 0, part.counts)
            if own.any() or not speakers:
                speakers.append(Stored(part.store, part.stored_field, part.first, own, part.region))
            counts += own
        super().__init__(parts[0].field, counts, speakers)
        self.parts = tuple(parts)
        self.stages = stages
        self.ids = ids
        self.about = about

    def read(self, selection: Selection) -> Values:
        values, index = self._agreed(selection)
        if self.about.cells and values.array.dtype.kind == "u":
            marker = np.iinfo(values.array.dtype).max
            if self.about.has_empty_slots:
                return Values(np.ma.masked_equal(values.array, marker), values.counts)
            if len(missing := np.nonzero(values.array == marker)[0]):
                raise DataError(
                    f"A frame of train {self.ids[index[missing[0]]]} of {self.about.detector} has "
                    f"no cell ID: {self.about.key} is {marker}. Leave out that train, or pass "
                    'on_error="skip".'
                )
        return values

    def items(self, selection: Selection) -> list[object]:
        """A kernel gets the marker of a missing cell ID as it is stored, as in EXtra-data."""
        array, counts = self._agreed(selection)[0]
        trains = np.split(array, counts.cumsum()[:-1])
        return [rows if len(rows) else Gap.MISSING for rows in trains[: len(counts)]]

    def prepare(self) -> None:
        for part in self.parts:
            part.prepare()

    def take(self, positions: Array) -> AgreedLabels:
        parts = [part.take(positions) for part in self.parts]
        # Position -1 finds the appended ID, which no message names, since it has no rows.
        ids = np.append(self.ids, np.uint64(0))[positions]
        return AgreedLabels(parts, self.stages, ids, self.about)

    def _agreed(self, selection: Selection) -> tuple[Values, Array]:
        """The IDs, and the position of each one's train."""
        entry, row, counts = self.locate(selection)
        index = selection.index[entry]
        # The trains that this call knows to be sound. Its workers then read one module's IDs.
        compared = workspace().shared(self, self._in_one_module)
        unknown = np.unique(index[~compared[index]])
        self._compare_modules(unknown)
        compared[unknown] = True
        if self.stages > 1:
            row = row % (self.counts[index] // self.stages)
        return Values(self._first_of(index, row), counts), index

    def _first_of(self, index: Array, row: Array) -> Array:
        """The IDs of these frames, from the first module that has each."""
        out = np.empty((len(row), *self.field.shape), self.field.dtype)
        if self.about.has_empty_slots:  # A module's slot may be empty where another's is not.
            out.fill(EMPTY_SLOT)
        for part in self.parts if self.about.has_empty_slots else self.inputs:
            has = part.counts[index] > 0
            if self.about.has_empty_slots:
                has &= out == EMPTY_SLOT
            out[has] = _read_rows(part, index[has], row[has])
        return out

    def _in_one_module(self) -> Array:
        modules_with_train = sum((part.counts > 0).astype(np.int64) for part in self.parts)
        return np.asarray(modules_with_train < 2)

    def _compare_modules(self, trains: Array) -> None:
        if not len(trains):
            return
        train, row = expand(self.counts[trains] // self.stages)
        index = trains[train]
        expected = self._first_of(index, row)
        for number, part in zip(self.about.modules, self.parts, strict=True):
            has = (part.counts[index] > 0).nonzero()[0]
            found = _read_rows(part, index[has], row[has])
            differs = found != expected[has]
            if self.about.has_empty_slots:
                differs &= found != EMPTY_SLOT
            if len(differing := differs.nonzero()[0]):
                at = has[differing[0]]
                first = next(n for n, one in enumerate(self.parts) if one.counts[index[at]])
                raise DataError(
                    f"The modules of {self.about.detector} disagree on {self.about.key} in train "
                    f"{self.ids[index[at]]}: frame {row[at]} has {expected[at]} in module "
                    f"{self.about.modules[first]} and {found[differing[0]]} in module {number}. "
                    'Open them separately with modules=, or pass on_error="skip".'
                )


def _read_rows(part: Stored, index: Array, row: Array) -> Array:
    values = np.empty((len(row), *part.field.shape), part.field.dtype)
    part.fill(part.first[index] + row, values)
    return values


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
