"""The lazy column: one field of a source, which reads any trains or rows that it is asked for."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..runtime.arrays import Array, expand
from ..runtime.workspace import Scope, current
from .field import Field, Region, as_index, compose, narrowed, whole
from .program import Buffer, Program
from .traits import PLAIN, SLIGHT_BYTES, Traits

T = TypeVar("T")
# Reads a run of some rows that were chosen before into an array.
Fill = Callable[[slice, Array], None]


class Gap(enum.Enum):
    """Stands in a list of items for a train that has none."""

    MISSING = "missing"
    DROPPED = "dropped"


class Values(NamedTuple):
    """Rows, end to end, and how many belong to each entry of the selection.

    `array` is a masked array where values of a type without NaN are absent.
    """

    array: Array
    counts: Array


class Selection:
    """One request: whole trains (`index`), or single rows (`index` and `row`, pairwise).

    Asked for single rows, a field without a frame axis gives the train's one row each time.
    A selection remembers what was read for it, so columns that share an input read it once.
    `origin` holds each entry's position in the outermost source, and `repeat` tells apart the
    entries of a train that comes several times.
    """

    __slots__ = ("_known", "index", "origin", "repeat", "row", "scope")

    def __init__(
        self,
        index: Array,
        row: Array | None = None,
        scope: Scope | None = None,
        origin: Array | None = None,
        repeat: Array | None = None,
    ) -> None:
        self.index = index
        self.row = row
        self.scope = scope or Scope()
        self.origin = index if origin is None else origin
        self.repeat = repeat
        self._known: dict[object, Any] = {}

    def __len__(self) -> int:
        return len(self.index)

    def once(self, key: object, make: Callable[[Selection], T]) -> T:
        """``make(self)``, worked out only the first time for each key."""
        if key not in self._known:
            self._known[key] = make(self)
        result: T = self._known[key]
        return result

    def get(self, column: Column) -> Values:
        """The column's values. Other readers may get the same array."""
        if column not in self.scope.repeated:
            return self.once(column, column.read)
        self.scope.pause_tallies()
        try:
            return self.once(column, column.read)
        finally:
            self.scope.resume_tallies()

    def put(self, column: Column, values: Values) -> None:
        """Have `get` give these values, which were worked out in another way."""
        self._known[column] = values

    def has(self, column: Column) -> bool:
        """Whether `get` has the column's values already."""
        return column in self._known

    def read_plainly(self, program: Program, read: Callable[[Selection], Array]) -> Buffer:
        """Add an op that reads each block as a selection of its own, which all such ops share."""
        program.reads_plainly = True
        # An op that held its program would keep the states alive in a cycle.
        of_block = program.of_block

        def read_block(block: slice) -> Array:
            if self not in of_block:
                of_block[self] = self.subset(block)
            return read(of_block[self])

        return program.compute(read_block)

    def inner(self, entries: Array | slice, index: Array, row: Array | None = None) -> Selection:
        """A request to an input, whose entries serve these `entries` of this one."""
        repeat = None if self.repeat is None else self.repeat[entries]
        return Selection(index, row, self.scope, self.origin[entries], repeat)

    def single_rows(self, counts: Array) -> Selection:
        """The rows of these whole trains one by one, given the rows in each train of the source."""
        entry, row = expand(counts[self.index])
        return self.inner(entry, self.index[entry], row)

    def subset(self, entries: Array | slice) -> Selection:
        """Some of the entries."""
        row = None if self.row is None else self.row[entries]
        return self.inner(entries, self.index[entries], row)


class Column:
    """One field over all the trains of a source. It is immutable, and pickles without handles.

    Attributes
    ----------
    counts
        The rows in each train, or None where only running a step can tell. Single rows can be
        asked for only where it is known.
    inputs
        The columns that this one reads.
    traits
        Its `own` traits, together with those of the inputs.
    sweep
        A column whose equal values are best read together, such as the memory cell.
    zero_part
        The least part of each row that is broadcast zeros, which take no memory even in a copy.
    """

    sweep: Column | None = None
    zero_part = 0.0

    def __init__(
        self, field: Field, counts: Array | None, inputs: Iterable[Column] = (), own: Traits = PLAIN
    ) -> None:
        self.field = field
        self.counts = counts
        self.inputs = tuple(inputs)
        # An object may be of any size, so it never counts as slight.
        least = SLIGHT_BYTES + 1 if field.dtype.hasobject else 0
        size = Traits(largest_row=max(field.nbytes, least))
        self.traits: Traits = Traits.combined([own, size, *(c.traits for c in self.inputs)])

    @property
    def row_memory(self) -> int:
        """The bytes that a row takes when a kernel gets it."""
        return math.ceil(self.field.nbytes * (1 - self.zero_part))

    def read(self, selection: Selection) -> Values:
        """The rows of the selection, in memory that no source owns. Call ``selection.get``."""
        raise NotImplementedError

    def buffer_in(self, program: Program, selection: Selection) -> Buffer:
        """The buffer that has each block of these single rows, all of which the column has."""

        def emit() -> Buffer:
            if self.traits.slight or selection.has(self):
                return program.look_up(selection.get(self).array)
            if self not in selection.scope.repeated:
                return self._emit(program, selection)
            program.add(selection.scope.pause_tallies)
            buffer = self._emit(program, selection)
            program.add(selection.scope.resume_tallies)
            return buffer

        return program.once((self, selection), emit)

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        """Add the ops for `buffer_in`. This default serves whatever has no quicker way."""
        return selection.read_plainly(program, lambda block: block.get(self).array)

    def has_rows(self, selection: Selection) -> bool:
        """Whether it is known to have each of these single rows."""
        return self.counts is not None and bool(self.locate(selection)[2].all())

    def items(self, selection: Selection) -> list[Any]:
        """The value of each of the selected trains, or `Gap.MISSING`. It may be read-only."""
        array, counts = selection.get(self)
        if self.field.framed:
            bounds = zip(counts.tolist(), counts.cumsum().tolist(), strict=True)
            return [array[end - n : end] if n else Gap.MISSING for n, end in bounds]
        if len(array) == len(counts):
            return list(array)
        rows = iter(array)
        return [next(rows) if n else Gap.MISSING for n in counts.tolist()]

    def narrow(self, region: Region) -> Column:
        """The column of a region of each row. Stored columns then read that region alone."""
        return Cropped(self, region)

    def take(self, positions: Array) -> Column | None:
        """The column of these trains (-1 for none), if that is just a change of its index."""
        return None

    def numbers(self, index: Array, row: Array) -> Array:
        """The places that these rows had in their trains, before any frames were left out."""
        return row

    def most_rows(self) -> Array | None:
        """The rows in each train if no step drops it, or None where a step makes the rows."""
        return self.counts

    def reads(self) -> dict[object, Array]:
        """The uncompressed bytes that each train costs, for each stored column behind this."""
        return self._input_reads

    # Steps may reach one input by many ways, so what is asked of the inputs is asked once.
    @functools.cached_property
    def _input_reads(self) -> dict[object, Array]:
        return {key: cost for column in self.inputs for key, cost in column.reads().items()}

    @functools.cached_property
    def _input_cuts(self) -> Array | None:
        return next((cuts for c in self.inputs if (cuts := c.cuts()) is not None), None)

    def cuts(self) -> Array | None:
        """For each train, whether a share does well to begin there. None if all do."""
        return self._input_cuts

    def prepare(self) -> None:
        """Do what workers should inherit, such as listing chunks. Not called on the inputs."""

    def advise(self, selection: Selection) -> None:
        """Hint that these rows will be read soon."""
        for column in self.inputs:
            selection.once((column, "advice"), column.advise)

    def files(self) -> tuple[str, ...]:
        """The files that this column opens itself."""
        return ()

    def locate(self, selection: Selection) -> tuple[Array, Array, Array]:
        """For a column with known counts: each wanted row's entry and place, and the counts."""
        assert self.counts is not None
        counts = self.counts[selection.index]
        if selection.row is None:
            return *expand(counts), counts
        row = selection.row if self.field.framed else np.zeros(len(counts), np.int64)
        there = row < counts
        entry = there.nonzero()[0]
        return entry, row[entry], there.astype(np.int64)


class RowByRow(Column):
    """A column with one row for each row of its input."""

    def numbers(self, index: Array, row: Array) -> Array:
        return self.inputs[0].numbers(index, row)

    def most_rows(self) -> Array | None:
        return self.inputs[0].most_rows()


class Cropped(RowByRow):
    """A region that is cut out after reading."""

    def __init__(self, column: Column, region: Region) -> None:
        super().__init__(narrowed(column.field, region), column.counts, [column])
        self.region = region
        self.sweep = column.sweep

    def read(self, selection: Selection) -> Values:
        array, counts = selection.get(self.inputs[0])
        return Values(array[(slice(None), *as_index(self.region))], counts)

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        uncut = self.inputs[0].buffer_in(program, selection)
        index = (slice(None), *as_index(self.region))
        return program.compute(lambda block: uncut.rows[index])

    def narrow(self, region: Region) -> Column:
        return Cropped(self.inputs[0], compose(self.region, region))


class Rerouted(RowByRow):
    """A `region` of the column `uncut`, which `shortcut` gives without working out the rest."""

    def __init__(self, uncut: Column, region: Region, shortcut: Column) -> None:
        super().__init__(narrowed(uncut.field, region), uncut.counts, [shortcut])
        self.uncut = uncut
        self.region = region
        self.sweep = uncut.sweep

    def read(self, selection: Selection) -> Values:
        return selection.get(self.inputs[0])

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        return self.inputs[0].buffer_in(program, selection)

    def narrow(self, region: Region) -> Column:
        return crop(self.uncut, compose(self.region, region))


class Mapped(RowByRow):
    """A function of the project's own, applied to each row of a column."""

    def __init__(self, column: Column, function: Callable[[Array], Array], field: Field) -> None:
        super().__init__(field, column.counts, [column])
        self.function = function

    def read(self, selection: Selection) -> Values:
        array, counts = selection.get(self.inputs[0])
        return Values(self.function(array), counts)

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        given = self.inputs[0].buffer_in(program, selection)
        return program.compute(lambda block: self.function(given.rows))


class _Regions:
    """The regions of columns that a workspace has made, and whether they are being shared."""

    def __init__(self) -> None:
        self.made: dict[Hashable, Any] = {}
        self.are_shared = False


@contextlib.contextmanager
def sharing_regions() -> Iterator[None]:
    """Within this, the same region of the same column is one object, and so is read once.

    The plan and the workers cut columns within it. A user's `roi` makes columns of its own.
    """
    regions = current.memos[_Regions]
    outer, regions.are_shared = regions.are_shared, True
    try:
        yield
    finally:
        regions.are_shared = outer


def shared(key: Hashable, make: Callable[[], T]) -> T:
    """``make()``, or within `sharing_regions` what it gave for this key before."""
    regions = current.memos[_Regions]
    if not regions.are_shared:
        return make()
    if key not in regions.made:
        regions.made[key] = make()
    result: T = regions.made[key]
    return result


def crop(column: Column, region: Region) -> Column:
    """``column.narrow(region)``, or the column itself for the whole row."""
    if region == whole(column.field.shape):
        return column
    return shared((column, region), functools.partial(column.narrow, region))


def walk(columns: Iterable[Column]) -> Iterator[Column]:
    """These columns and all that they read, each once."""
    seen: set[Column] = set()
    todo = list(columns)
    while todo:
        column = todo.pop()
        if column not in seen:
            seen.add(column)
            todo.extend(column.inputs)
            yield column
