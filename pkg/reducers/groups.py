"""What rows can be grouped by. Each grouping becomes a column of labels."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..functors.columns.bundle import Bundle
from ..functors.columns.column import Column, Mapped, Selection, Values
from ..functors.columns.field import Field, Name
from ..functors.columns.stored import array_column
from ..functors.runtime.arrays import Array, blank, expand
from ..functors.runtime.declared import fingerprinted
from .scans import find_steps
from .shaping import floats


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


@fingerprinted("Bins", "edges field")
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

    def __repr__(self) -> str:
        """Brief, and yet different for different edges, since `combine` compares it."""
        edges = np.asarray(self.edges, "<f8") + 0.0
        if len(edges) <= 4:
            return f"Bins({self.field!r}, {edges.tolist()})"
        span = f"{len(edges)} edges from {edges[0]:g} to {edges[-1]:g}"
        return f"Bins({self.field!r}, <{span}, checksum {zlib.crc32(edges.tobytes()):08x}>)"

    def labels(self, bundle: Bundle, lead: Column) -> Labels:
        column = one_value(bundle, self.field, "by")
        edges = np.asarray(self.edges, float)
        centres = (edges[:-1] + edges[1:]) / 2
        field = dataclasses.replace(column.field, dtype=centres.dtype)
        binned = Mapped(column, functools.partial(_centre, edges, centres), field)
        return Labels(_dimension(self.field), binned, centres)


def _centre(edges: Array, centres: Array, values: Array) -> Array:
    values = floats(values)
    inside = (values >= edges[0]) & (values <= edges[-1])
    return np.where(inside, centres[edges[1:-1].searchsorted(values, "right")], np.nan)


@fingerprinted("Steps", "field min_trains tolerance")
@dataclasses.dataclass(frozen=True)
class Steps(Grouping):
    """Group by the steps of a motor scan. The labels are the steps' median positions.

    The motor rests where the readings of `min_trains` trains in a row differ by at most
    `tolerance`. Other trains are left out, and all rests at one position are one group. By default
    the tolerance is about seven times the jitter, or 0 for exact readings. A motor that drifts or
    does not rest is refused.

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

    def __post_init__(self) -> None:
        if not (self.tolerance is None or 0 <= self.tolerance < np.inf):
            raise ValueError(f"tolerance must be 0 or more, not {self.tolerance}.")
        if not isinstance(self.min_trains, numbers.Integral) or self.min_trains < 1:
            raise ValueError(f"min_trains must be an integer of at least 1, not {self.min_trains}.")

    def labels(self, bundle: Bundle, lead: Column) -> Labels:
        column = one_value(bundle, self.field, "by")
        if column.traits.computes or column.field.framed:
            raise ValueError(
                f"tm.Steps needs a stored value for each train, which {self.field!r} is not. "
                "Use tm.Bins, or join the motor in after the step that computes or filters."
            )
        values, counts = column.read(Selection(np.arange(len(bundle.ids))))
        labels = np.full(len(counts), np.nan)
        there = counts.nonzero()[0]
        positions = floats(values)
        there, positions = there[np.isfinite(positions)], positions[np.isfinite(positions)]
        ids, in_time = np.unique(bundle.ids[there], return_index=True)
        if len(ids) == len(there):  # IDs that recur do not tell the time.
            there, positions = there[in_time], positions[in_time]
        if len(there):
            labels[there] = find_steps(positions, self.tolerance, self.min_trains, self.field)
        field = dataclasses.replace(column.field, dtype=labels.dtype)
        return Labels(_dimension(self.field), array_column(labels, field=field))


@fingerprinted("Pattern", "name sequence")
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
        if not lead.field.framed and not bundle.fields_unknown:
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
