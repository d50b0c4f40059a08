"""What rows can be grouped by. Each grouping becomes a column of labels."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..functors.columns.bundle import Bundle, cut, train_bytes
from ..functors.columns.column import Column, Mapped, Selection, walk
from ..functors.columns.event_choice import as_frames
from ..functors.columns.events import for_each_event, frames_of, is_event
from ..functors.columns.field import Field, Name
from ..functors.columns.foreign import comes_from
from ..functors.columns.frames import Places, noted_places_of, without_drops
from ..functors.columns.ids import as_ids, look_up
from ..functors.columns.keys import as_keys
from ..functors.columns.masks import valid_column
from ..functors.columns.stored import array_column
from ..functors.errors import DataError
from ..functors.pulses.numbering import numbers_by_id
from ..functors.pulses.per_pulse import slots_by_id
from ..functors.runtime.arrays import Array, blank
from ..functors.runtime.public import suggests_options
from ..functors.steps.concat import source_numbers
from ..functors.steps.stack import gather
from .scans import find_steps, in_time, tolerance_for
from .shaping import floats


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """A group dimension. Rows whose label is NaN or masked belong to no group.

    `levels` are the labels that the result has even where no row does. Labels of two results
    that lie within `tolerance` are the same step of a motor.
    """

    name: str
    column: Column
    levels: Array | None = None
    tolerance: float | None = None


class Grouping:
    def labels(self, bundle: Bundle, lead: Column) -> Labels:
        """The labels for the rows of `lead`, which must be one of the bundle's own columns."""
        raise NotImplementedError


def labels_for(by: object, bundle: Bundle, lead: Column) -> list[Labels]:
    """The group dimensions that a ``by=`` argument stands for."""
    if by is None:
        return []
    if isinstance(by, Grouping):
        return [by.labels(bundle, lead)]
    if comes_from(by, "extra", "Scan"):
        return [_scan_labels(by, bundle)]
    if bundle.names.is_one_name(by):
        return [Labels(_dimension(by), one_value(bundle, by, "by"))]
    if not isinstance(by, list | tuple):
        raise TypeError(
            f"by= takes a field's name, tm.Bins, tm.Steps, tm.Pattern, EXtra's Scan or a list of "
            f"them, not a {type(by).__name__}. Join values in first, as "
            "tm.trains({'data': ..., 'name': x})."
        )
    found = [labels for part in by for labels in labels_for(part, bundle, lead)]
    if len({labels.name for labels in found}) < len(found):
        raise ValueError(f"by= names a dimension twice: {[labels.name for labels in found]}.")
    return found


def _scan_labels(scan: Any, bundle: Bundle) -> Labels:
    """The position of each train's step in EXtra's ``Scan``. Other trains are in no group."""
    if not len(scan.steps):
        raise DataError(f"The Scan of {scan.name!r} has found no steps. Give it resolution=.")
    positions = np.array(scan.positions, float)
    lists = [as_ids(ids) for ids in scan.positions_train_ids]
    ids = np.concatenate(lists)
    found = look_up(bundle.ids, ids, "The Scan")
    if len(found) and (found < 0).all():
        raise DataError(
            f"The Scan of {scan.name!r} has the trains {ids.min()} to {ids.max()}, and the source "
            f"has none of them: it runs from {bundle.ids.min()} to {bundle.ids.max()}."
        )
    labels = np.append(positions.repeat([len(own) for own in lists]), np.nan)[found]
    # A motor's own name has slashes, which no dimension of a saved result may have.
    name = "position" if "/" in str(scan.name) else str(scan.name)
    return Labels(name, array_column(labels), np.unique(positions))


def _dimension(name: Name) -> str:
    return name if isinstance(name, str) else name[1]


def one_value(bundle: Bundle, name: Name, option: str) -> Column:
    """The column of a field that must have a single value in each row, without axes."""
    column = valid_column(bundle, bundle.resolve(name))
    if column.field.size != 1:
        raise ValueError(
            f"{option}= needs one value for each row or train, but {name!r} has shape "
            f"{column.field.shape}. Pick one with roi(), or match pulses to frames with "
            "per_pulse() or a join with on='pulseIndex'."
        )
    return column.narrow((0,) * len(column.field.shape)) if column.field.shape else column


@dataclasses.dataclass(frozen=True, eq=False)
class Bins(Grouping):
    """Group by the bin that a field's value falls in. The labels are the bins' centres.

    Bins include their left edge, and the last one its right edge too, as in ``np.histogram``.
    Rows outside them are left out. The edges of a field of times may be times in any unit.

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
        edges = _as_edges(self.edges)
        if edges.ndim != 1 or len(edges) < 2 or not (edges[1:] > edges[:-1]).all():
            raise ValueError("Bins needs at least two rising edges, such as np.linspace(0, 1, 11).")
        if not np.isfinite(edges).all():
            raise ValueError("The edges of Bins must be finite, as the labels are their centres.")

    @property
    def revision(self) -> int:
        """1 for edges that are times, whose unit was once ignored."""
        return int(_as_edges(self.edges).dtype.kind in "mM")

    def __repr__(self) -> str:
        """Brief, and yet different for different edges, since `combine` compares it."""
        edges = _as_edges(self.edges)
        if edges.dtype.kind in "mM":
            span = f"{len(edges)} edges from {edges[0]} to {edges[-1]}"
        elif len(edges) <= 4:
            return f"Bins({self.field!r}, {edges.tolist()})"
        else:
            span = f"{len(edges)} edges from {edges[0]:g} to {edges[-1]:g}"
        return f"Bins({self.field!r}, <{span}, checksum {zlib.crc32(edges.tobytes()):08x}>)"

    def labels(self, bundle: Bundle, lead: Column) -> Labels:
        column = one_value(bundle, self.field, "by")
        edges = _as_edges(self.edges)
        if edges.dtype.kind == "f":
            centres, find_centre = (edges[:-1] + edges[1:]) / 2, _centre
        elif edges.dtype.kind == column.field.dtype.kind:
            centres, find_centre = edges[:-1] + np.diff(edges) / 2, _centre_in_time
        else:
            raise TypeError(
                f"The edges of Bins are {edges.dtype}, but {self.field!r} is {column.field.dtype}. "
                "Give edges of the field's kind."
            )
        field = dataclasses.replace(column.field, dtype=centres.dtype)
        binned = Mapped(column, functools.partial(find_centre, edges, centres), field)
        return Labels(_dimension(self.field), binned, centres)


def _as_edges(given: Any) -> Array:
    """Floats, or times in nanoseconds."""
    edges = np.asarray(given)
    if edges.dtype.kind == "O" and edges.ndim == 1:
        import pandas

        edges = pandas.Index(edges.tolist()).values  # It knows Python's times and its own.
    if edges.dtype.kind in "mM":
        return edges.astype(f"{edges.dtype.kind}8[ns]")
    plain: Array = np.asarray(edges, "<f8") + 0.0  # The sum turns -0.0 into 0.0.
    return plain


def _centre_in_time(edges: Array, centres: Array, values: Array) -> Array:
    times = np.asarray(values).astype(edges.dtype)
    inside = (times >= edges[0]) & (times <= edges[-1]) & ~np.ma.getmaskarray(values)
    never = np.array("NaT", edges.dtype)
    return np.where(inside, centres[edges[1:-1].searchsorted(times, "right")], never)


def _centre(edges: Array, centres: Array, values: Array) -> Array:
    values = floats(values)
    inside = (values >= edges[0]) & (values <= edges[-1])
    return np.where(inside, centres[edges[1:-1].searchsorted(values, "right")], np.nan)


@suggests_options()
@dataclasses.dataclass(frozen=True)
class Steps(Grouping):
    """Group by the steps of a motor scan. The labels are the steps' median positions.

    The motor rests where the readings of `min_trains` trains in a row differ by at most
    `tolerance`. Other trains are left out, and all rests at one position are one group. By default
    the tolerance is about seven times the jitter, or 0 for exact readings. A motor that drifts or
    does not rest is refused. The order of the source's trains does not matter, since the readings
    are taken in order of train ID.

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
        column = self._motor(bundle)
        runs = source_numbers(column, len(bundle.ids))
        readings = self.readings(bundle)
        labels = self.find(readings, bundle.ids, runs)
        field = dataclasses.replace(column.field, dtype=labels.dtype)
        tolerance = self._tolerance(readings, bundle.ids, runs)
        return Labels(_dimension(self.field), array_column(labels, field=field), None, tolerance)

    def _tolerance(self, readings: Array, ids: Array, runs: Array) -> float:
        if self.tolerance is not None:
            return float(self.tolerance)
        positions = in_time(readings, ids, runs)[0]
        return tolerance_for(positions)[0] if len(positions) else 0.0

    def _motor(self, bundle: Bundle) -> Column:
        column = one_value(bundle, self.field, "by")
        if column.field.framed:
            raise ValueError(
                f"tm.Steps needs one value for each train, but {self.field!r} has one for each "
                "frame. Use tm.Bins."
            )
        # The motor rested where it did, whichever trains a later step drops.
        return without_drops(column) or column

    def readings(self, bundle: Bundle) -> Array:
        """The motor's position in each train, or NaN. A step that computes it runs here."""
        column, trains = self._motor(bundle), len(bundle.ids)
        for each in walk([column]):
            each.prepare()
        readings = np.full(trains, np.nan)
        for block in cut(train_bytes([column], trains)):
            index = np.arange(block.start, block.stop)
            values, counts = column.read(Selection(index))
            readings[index[counts > 0]] = floats(values)
        return readings

    def find(self, readings: Array, ids: Array, runs: Array | None = None) -> Array:
        """The position of each train's step, or NaN. `runs` tells apart concatenated sources."""
        positions, moment = in_time(readings, ids, runs)
        if not len(positions):
            return np.full(len(readings), np.nan)
        steps = find_steps(positions, self.tolerance, self.min_trains, self.field)
        labels: Array = np.append(steps, np.nan)[moment]
        return labels


@suggests_options()
@dataclasses.dataclass(frozen=True)
class Pattern(Grouping):
    """Group frames by a pattern of labels that repeats along each train. None leaves one out.

    The pattern follows the train's pulses, whichever frames are selected or were vetoed.

    Parameters
    ----------
    sequence
        The labels of the first frames of a train.
    name
        The name of the group dimension.
    pulse_ids
        The ID of each pulse of a train in turn, for data whose own IDs do not tell how many frames
        were vetoed. A frame then takes the place at which its ID is listed, or else is left out.

    Examples
    --------
    >>> source = tm.trains(np.array([5, 1, 6, 2]), rows_per_train=4)
    >>> total = tm.reduce({"s": tm.Sum(by=tm.Pattern(["on", "off"]))}, source)["s"]["sum"]
    >>> int(total.sel(pattern="on") - total.sel(pattern="off"))
    8
    """

    sequence: Sequence[Any]
    name: str = "pattern"
    pulse_ids: Sequence[int] | Array | None = None

    def __post_init__(self) -> None:
        if isinstance(self.sequence, str) or all(label is None for label in self.sequence):
            raise ValueError("Pattern needs a list of labels, such as ['on', 'off'].")
        if self.pulse_ids is not None:
            listed = as_ids(self.pulse_ids, "pulse_ids=")
            if listed.dtype.kind == "U" or len(np.unique(listed)) < max(len(listed), 1):
                raise ValueError("pulse_ids= must list each pulse's ID once, such as [0, 4, 8].")

    def __repr__(self) -> str:
        """`combine` compares it, also with that of stored results."""
        ids = "" if self.pulse_ids is None else f", pulse_ids={as_ids(self.pulse_ids).tolist()}"
        return f"Pattern(sequence={self.sequence!r}, name={self.name!r}{ids})"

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
        return Labels(self.name, self._column(bundle, lead, cycle), np.unique(given))

    def _column(self, bundle: Bundle, lead: Column, cycle: Array) -> Column:
        name = next((name for name, column in bundle.columns.items() if column is lead), None)
        if name is not None and is_event(bundle, name):
            frames = bundle.columns[frames_of(bundle, name)]
            return for_each_event(bundle, name, self.labels(as_frames(bundle), frames).column)
        places: Column | None = None
        if name is not None and self.pulse_ids is not None:
            listed = as_keys(as_ids(self.pulse_ids))
            lists = array_column(np.broadcast_to(listed, (len(bundle.ids), len(listed))))
            places = slots_by_id(bundle, name, lists)
        elif name is not None:  # Otherwise no step has given a value.
            remedy = "Give pulse_ids=, the IDs of all pulses."
            places = numbers_by_id(bundle, name, "tm.Pattern", remedy, restart=True)
            places = places or noted_places_of(bundle, name, "tm.Pattern")
        field = Field((), cycle.dtype, framed=True)
        return Mapped(places or Places(lead), functools.partial(_label_at, cycle), field)


def _label_at(cycle: Array, places: Array) -> Array:
    keys = as_keys(places)
    return gather(cycle, np.where(keys < 0, -1, keys % len(cycle)), None)
