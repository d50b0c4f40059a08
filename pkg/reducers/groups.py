"""What rows can be grouped by. Each grouping becomes a column of labels."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..functors.core.arrays import Array, absent, blank, expand
from ..functors.core.bundle import Bundle
from ..functors.core.column import Column, Mapped, Selection, Values
from ..functors.core.field import Field, Name
from ..functors.core.stored import array_column
from ..functors.errors import DataError


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """A group dimension. Rows whose label is NaN or masked belong to no group.

    `levels` are the labels that the result has even where no row does.
    """

    name: str
    column: Column
    levels: Array | None = None


class Grouping:
    def labels(self, bundle: Bundle, lead: Column) -> Labels:
        """The labels for the rows of `lead`."""
        raise NotImplementedError


def labels_for(by: Any, bundle: Bundle, lead: Column) -> list[Labels]:
    """The group dimensions that a ``by=`` argument stands for."""
    if by is None:
        return []
    if isinstance(by, Grouping):
        return [by.labels(bundle, lead)]
    if isinstance(by, str) or (_is_pair(by) and not bundle.find(by[0])):
        return [Labels(_dimension(by), one_value(bundle, by, "by"))]
    if not isinstance(by, list | tuple):
        raise TypeError(
            f"by= takes a field's name, tm.Bins, tm.Steps, tm.Pattern or a list of them, not a "
            f"{type(by).__name__}. Join values in first, as tm.trains({{'data': ..., 'name': x}})."
        )
    found = [labels for part in by for labels in labels_for(part, bundle, lead)]
    if len({labels.name for labels in found}) < len(found):
        raise ValueError(f"by= names a dimension twice: {[labels.name for labels in found]}.")
    return found


def _is_pair(by: Any) -> bool:
    return isinstance(by, tuple) and len(by) == 2 and all(isinstance(part, str) for part in by)


def _dimension(name: Name) -> str:
    return name if isinstance(name, str) else name[1]


def one_value(bundle: Bundle, name: Name, option: str) -> Column:
    """The column of a field that must have a single value in each row, without axes."""
    column = bundle.column(name)
    if column.field.size != 1:
        raise ValueError(
            f"{option}= needs one value for each row or train, but {name!r} has shape "
            f"{column.field.shape}. Pick one with roi(), or match pulses to frames by per_pulse()."
        )
    return column.narrow((0,) * len(column.field.shape)) if column.field.shape else column


@dataclasses.dataclass(frozen=True, eq=False)
class Bins(Grouping):
    """Group by the bin that a field's value falls in. The labels are the bins' centres.

    Bins include their left edge, and the last one its right edge too, as in ``np.histogram``.
    Rows outside them are left out.

    Examples
    --------
    >>> source = {"data": np.array([1, 2, 4]), "delay": np.array([0.1, 0.9, 1.2])}
    >>> total = tm.reduce({"s": tm.Sum(by=tm.Bins("delay", [0, 1, 2]))}, source)["s"]["sum"]
    >>> total["delay"].values, total.values
    (array([0.5, 1.5]), array([3, 4]))
    """

    field: Name
    edges: Sequence[float] | Array

    def __post_init__(self) -> None:
        edges = np.asarray(self.edges, float)
        if edges.ndim != 1 or len(edges) < 2 or not (np.diff(edges) > 0).all():
            raise ValueError("Bins needs at least two rising edges, such as np.linspace(0, 1, 11).")
        if not np.isfinite(edges).all():
            raise ValueError("The edges of Bins must be finite, as the labels are their centres.")

    def labels(self, bundle: Bundle, lead: Column) -> Labels:
        column = one_value(bundle, self.field, "by")
        edges = np.asarray(self.edges, float)
        centres = (edges[:-1] + edges[1:]) / 2
        field = dataclasses.replace(column.field, dtype=centres.dtype)
        binned = Mapped(column, functools.partial(_centre, edges, centres), field)
        return Labels(_dimension(self.field), binned, centres)


def _centre(edges: Array, centres: Array, values: Array) -> Array:
    values = np.ma.filled(values.astype(float), np.nan)
    inside = (values >= edges[0]) & (values <= edges[-1])
    return np.where(inside, centres[edges[1:-1].searchsorted(values, "right")], np.nan)


@dataclasses.dataclass(frozen=True)
class Steps(Grouping):
    """Group by the steps of a motor scan. The labels are the steps' median positions.

    A step is a run of at least `min_trains` trains in which the motor stays within `tolerance`.
    Trains between steps are left out, and steps that return to a position are one group. By
    default the tolerance is found from the gap between the motor's jitter and its moves.

    Examples
    --------
    >>> motor = np.array([1.0, 1.001, 1.0, 1.5, 2.0, 2.001, 2.0])
    >>> source = {"data": np.ones(7), "motor": motor}
    >>> total = tm.reduce({"s": tm.Sum(by=tm.Steps("motor"))}, source)["s"]["sum"]
    >>> total["motor"].values, total.values
    (array([1., 2.]), array([3., 3.]))
    """

    field: Name
    tolerance: float | None = None
    min_trains: int = 2

    def labels(self, bundle: Bundle, lead: Column) -> Labels:
        column = one_value(bundle, self.field, "by")
        if column.computes or column.field.framed:
            raise ValueError(
                f"tm.Steps needs a stored value for each train, which {self.field!r} is not. "
                "Use tm.Bins, or join the motor in after the step that computes or filters."
            )
        values, counts = column.read(Selection(np.arange(len(bundle.ids))))
        labels = np.full(len(counts), np.nan)
        there = counts.nonzero()[0]
        if (unknown := absent(values)) is not None:
            there, values = there[~unknown], values[~unknown]
        in_time = np.argsort(bundle.ids[there], kind="stable")
        if len(there):
            labels[there[in_time]] = self._detect(np.asarray(values, float)[in_time])
        field = dataclasses.replace(column.field, dtype=labels.dtype)
        return Labels(_dimension(self.field), array_column(labels, field=field))

    def _detect(self, positions: Array) -> Array:
        moves = np.abs(np.diff(positions))
        tolerance = self._jitter(moves, positions) if self.tolerance is None else self.tolerance
        runs = np.split(np.arange(len(positions)), (moves > tolerance).nonzero()[0] + 1)
        steps = []
        for run in runs:
            centre = np.median(positions[run])
            run = run[np.abs(positions[run] - centre) <= tolerance]
            if len(run) >= self.min_trains:
                steps.append((centre, run))
        if sum(len(run) for _, run in steps) < len(positions) / 4:
            raise DataError(
                f"{self.field!r} does not rest in steps: it runs from {positions.min():g} to "
                f"{positions.max():g}, and seldom stays within {tolerance:g} for "
                f"{self.min_trains} trains. Give tolerance= or min_trains=, or use tm.Bins."
            )
        steps.sort(key=lambda step: float(step[0]))
        place = np.cumsum(np.diff([centre for centre, _ in steps], prepend=steps[0][0]) > tolerance)
        members: dict[int, list[Array]] = {}
        for number, (_, run) in zip(place.tolist(), steps, strict=True):
            members.setdefault(number, []).append(run)
        labels = np.full(len(positions), np.nan)
        for trains in map(np.concatenate, members.values()):
            labels[trains] = np.median(positions[trains])
        return labels

    def _jitter(self, moves: Array, positions: Array) -> float:
        """A size between the jitter and the real moves, which lie far apart in a step scan."""
        sizes = np.sort(moves[moves > 0])
        if not len(sizes):
            return 0.0
        still = len(moves) - len(sizes)
        # At least a third of the trains rest, so the gap is not sought among the smallest moves.
        lowest = max(len(moves) // 3 - still - 1, 0)
        ratios = sizes[lowest + 1 :] / sizes[lowest:-1]
        wide = (ratios >= 4).nonzero()[0] + lowest
        if still >= len(moves) / 3:
            # A motor that repeats its readings exactly: a small move is jitter only if it is undone.
            first = sizes[wide[0]] if len(wide) else sizes[-1]
            small = np.diff(positions)[(moves > 0) & (moves <= first)]
            if len(small) < 4 or np.mean(small[1:] * small[:-1] < 0) < 0.5:
                return 0.0
            if not len(wide):
                return 0.0 if np.ptp(positions) > 0 else float(first)
        if len(wide):
            return float(min(np.sqrt(sizes[wide[0]] * sizes[wide[0] + 1]), 4 * sizes[wide[0]]))
        raise DataError(
            f"The steps of {self.field!r} cannot be told from its jitter: it moves by "
            f"{sizes[0]:g} to {sizes[-1]:g} between trains. Give tolerance=, or use tm.Bins."
        )


@dataclasses.dataclass(frozen=True)
class Pattern(Grouping):
    """Group frames by a pattern of labels that repeats along each train. None leaves one out.

    The pattern follows the frames' places as they were stored, whichever are selected.

    Examples
    --------
    >>> source = tm.trains(np.array([5, 1, 6, 2]), rows_per_train=4)
    >>> total = tm.reduce({"s": tm.Sum(by=tm.Pattern(["on", "off"]))}, source)["s"]["sum"]
    >>> int(total.sel(pattern="on") - total.sel(pattern="off"))
    8
    """

    sequence: Sequence[Any]
    name: str = "pattern"

    def __post_init__(self) -> None:
        if isinstance(self.sequence, str) or all(label is None for label in self.sequence):
            raise ValueError("Pattern needs a list of labels, such as ['on', 'off'].")

    def labels(self, bundle: Bundle, lead: Column) -> Labels:
        if not lead.field.framed and not bundle.vacant:
            raise ValueError(
                "tm.Pattern runs along the frames of a train, but this field has one row a train. "
                "To alternate between trains, join in a label such as train_ids % 2."
            )
        used = np.array([label is not None for label in self.sequence])
        given = np.array([label for label in self.sequence if label is not None])
        given = given.astype(object) if given.dtype.kind in "US" else given
        cycle = given
        if not used.all():
            cycle = blank((len(used),), given.dtype)
            cycle[used] = given
        return Labels(self.name, _Cycle(lead, cycle), np.unique(given))


class _Cycle(Column):
    """Reads the field only where nothing else can tell its rows."""

    def __init__(self, lead: Column, cycle: Array) -> None:
        field = Field((), cycle.dtype, framed=True)
        super().__init__(field, lead.counts, [lead] if lead.counts is None else [])
        self.lead = lead
        self.cycle = cycle

    def read(self, selection: Selection) -> Values:
        if self.counts is None:
            counts = selection.get(self.lead).counts
            entry, row = expand(counts)
        else:
            entry, row, counts = self.locate(selection)
        frame = self.lead.numbers(selection.index[entry], row)
        return Values(self.cycle[frame % len(self.cycle)], counts)
