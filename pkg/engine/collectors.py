"""Where a reducer's shares end up in the caller: merged, placed or listed.

A collector saves itself in two kinds of entries. *States* change with every share. *Records*,
such as finished groups and kept rows, never change, so a checkpoint writes each only once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..functors.columns.field import Region
from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import format_bytes
from ..planning.groups import Census
from ..reducers.base import About, Arrays
from ..reducers.state import Key, State
from ..workers.shared import shared_array
from .outputs import Allocate, Outputs
from .sink import OpenSink

if TYPE_CHECKING:
    import xarray

_WORTH_TESTING = 64 << 10
_GLANCE = 256


class Part(NamedTuple):
    """What a share made for one region of a reducer: a state, finished outputs or a receipt.

    `arrays` is None if the worker has placed them itself. `unlabelled` counts rows left out.
    """

    region: int
    keys: list[Key]
    arrays: Arrays | None
    unlabelled: int = 0


def without_zeros(arrays: Arrays, grouped: Arrays) -> Arrays:
    """A state without its large counts that are all 0, such as those of masked values.

    They are often half of its bytes, and `State.merge` knows what they were.
    """
    counts = [n for n, a in grouped.items() if a.dtype.kind in "iu" and a.nbytes >= _WORTH_TESTING]
    # The first values spare the search through most arrays that are not 0.
    zeros = [n for n in counts if not (grouped[n].flat[:_GLANCE].any() or grouped[n].any())]
    return {name: array for name, array in arrays.items() if name not in zeros}


class Entry(NamedTuple):
    """A saved piece of a collector. `keys` is None for kept rows."""

    region: int
    keys: list[Key] | None
    arrays: Arrays


# How many records have been written: kept rows by their region, and finished parts under None.
Filed = Mapping[int | None, int]


class Collector:
    """One reducer's work from all the shares so far. Parts are added in the plan's order.

    `spare` is the memory for groups and rows that the census could not foresee. `allocate` gives
    that of a result.
    """

    def __init__(self, census: Census, regions: Sequence[Region | None], spare: float) -> None:
        self.census = census
        self.regions = regions
        self.spare = spare
        self.unlabelled = 0
        self.allocate: Allocate = np.empty

    def add(self, part: Part) -> None:
        raise NotImplementedError

    def dataset(self, *, final: bool) -> xarray.Dataset:
        """The labelled result. Unless it is `final`, it shares no memory with work that goes on."""
        raise NotImplementedError

    def save(self, filed: Filed) -> tuple[list[Entry], Iterator[Entry]]:
        """All the states, and the records that are not `filed` yet."""
        raise NotImplementedError

    def unsaved_bytes(self, filed: Filed) -> tuple[int, int]:
        """The bytes and the number of the arrays that `save` would give, without making them."""
        states, records = self.save(filed)
        arrays = [array for entry in (*states, *records) for array in entry.arrays.values()]
        return sum(array.nbytes for array in arrays), len(arrays)

    def restore(self, entry: Entry, *, is_state: bool) -> None:
        """Take back an entry from `save`. States come first, and then records in their order."""
        self.add(Part(entry.region, entry.keys or [], entry.arrays))

    def _labelled(self, outputs: Arrays, levels: Sequence[Array]) -> xarray.Dataset:
        feed = self.census.feed
        groups = {each.name: _plain(level) for each, level in zip(feed.labels, levels, strict=True)}
        dataset = feed.reducer.present(outputs, About(feed.field, groups, feed.ids))
        for each in feed.labels:
            if each.column.field.units and each.name in dataset.coords:
                dataset[each.name].attrs.setdefault("units", each.column.field.units)
            if each.tolerance is not None and each.name in dataset.dims:
                dataset[each.name].attrs["tolerance"] = each.tolerance
        return dataset

    def _completed(self, outputs: Outputs, parts: Sequence[Part]) -> xarray.Dataset:
        """Place the parts that are not there yet, and give the groups without rows their blanks."""
        placed: list[list[Key]] = [[] for _ in self.regions]
        for part in parts:
            placed[part.region] += part.keys
            if part.arrays is not None:
                outputs.place(part.keys, self.regions[part.region], part.arrays)
        for keys, region in zip(placed, self.regions, strict=True):
            outputs.fill_rest(keys, region)
        arrays, levels = outputs.unfolded(), list(outputs.levels)
        for axis, each in enumerate(self.census.feed.labels):
            if self.census.only_met and each.levels is None:
                met = {key[axis] for part in parts for key in part.keys}
                if len(met) < len(levels[axis]):
                    keep = [label in met for label in levels[axis].tolist()]
                    arrays = {name: array.compress(keep, axis) for name, array in arrays.items()}
                    levels[axis] = levels[axis].compress(keep)
        return self._labelled(arrays, levels)

    def _new_outputs(self, parts: Sequence[Part]) -> Outputs:
        """Outputs for the labels that were foreseen, or else for those that the parts have."""
        census = self.census
        if census.levels is not None:
            return Outputs(census.levels, census.blank, self.allocate)
        keys = [key for part in parts for key in part.keys]
        levels = []
        for axis, each in enumerate(census.feed.labels):
            seen = np.array(sorted({key[axis] for key in keys}), each.column.field.dtype)
            levels.append(seen if each.levels is None else each.levels)
        size = math.prod(map(len, levels)) * census.group_output_bytes
        if size > census.output_bytes + 2 * self.spare:
            raise MemoryError(
                f"{census.feed.name!r} has {' × '.join(str(len(each)) for each in levels)} groups, "
                f"whose outputs take {format_bytes(size)}. Group by tm.Bins, or raise memory=."
            )
        return Outputs(levels, census.blank, self.allocate)


class Merged(Collector):
    """A state for each region, into which those of the shares are merged."""

    def __init__(self, census: Census, regions: Sequence[Region | None], spare: float) -> None:
        super().__init__(census, regions, spare)
        self.states: dict[int, State] = {}

    def add(self, part: Part) -> None:
        assert part.arrays is not None
        self.unlabelled += part.unlabelled
        if part.region in self.states:
            self.state(part.region).merge(part.keys, part.arrays)
        else:
            self.state(part.region).adopt(part.keys, part.arrays)

    def parts(self) -> list[Part]:
        return [Part(region, *state.snapshot()) for region, state in self.states.items()]

    def state(self, region: int) -> State:
        if region not in self.states:
            census = self.census
            feed = census.feed.narrow(self.regions[region])
            limit = census.state_bytes + census.kept_bytes + self.spare / len(self.regions)
            rows = 0 if census.grows else int(census.rows.sum())
            self.states[region] = feed.new_state(census.groups, rows, limit, collects=True)
        return self.states[region]

    def dataset(self, *, final: bool) -> xarray.Dataset:
        parts = [Part(region, state.keys, None) for region, state in self.states.items()]
        outputs = self._new_outputs(parts)
        for region, state in self.states.items():
            outputs.finish(state, self.regions[region])
        return self._completed(outputs, parts)

    def save(self, filed: Filed) -> tuple[list[Entry], Iterator[Entry]]:
        states = self.states.items()
        kept = (Entry(region, None, state.kept(filed.get(region, 0))) for region, state in states)
        grouped = [Entry(region, state.keys, state.grouped()) for region, state in states]
        return grouped, (entry for entry in kept if len(entry.arrays.get("group", ())))

    def restore(self, entry: Entry, *, is_state: bool) -> None:
        if is_state:
            self.state(entry.region).restore(entry.keys or [], entry.arrays)
        else:
            self.state(entry.region).keep(entry.arrays)


class Held(Collector):
    """The states of groups that their shares own, as they came. A follower merges them later.

    `store` gets each of their arrays, and gives the one to hold.
    """

    def __init__(self, census: Census, regions: Sequence[Region | None]) -> None:
        super().__init__(census, regions, 0)
        self.store: Callable[[Array], Array] = lambda array: array
        self._parts: list[Part] = []

    def add(self, part: Part) -> None:
        assert part.arrays is not None
        self.unlabelled += part.unlabelled
        arrays = {name: self.store(array) for name, array in part.arrays.items()}
        self._parts.append(part._replace(arrays=arrays))

    def parts(self) -> list[Part]:
        return self._parts


class Listed(Merged):
    """The kept rows of a reducer with one output for each row, such as `Collect`."""

    def dataset(self, *, final: bool) -> xarray.Dataset:
        state = self.state(0)
        outputs = state.finish()
        order = np.lexsort((outputs["frame"], outputs["index"]))
        if (order[1:] < order[:-1]).any():  # Shares by group bring the rows out of order.
            outputs = {name: array[order] for name, array in outputs.items()}
        levels = [
            np.array([key[axis] for key in state.keys], each.column.field.dtype)
            for axis, each in enumerate(self.census.feed.labels)
        ]
        return self._labelled(outputs, levels)


class Placed(Collector):
    """Groups that their shares have finished. Nothing is merged.

    If the labels are known beforehand, the groups go straight into `outputs`. With `shared`
    memory, workers put them there themselves.
    """

    def __init__(
        self, census: Census, regions: Sequence[Region | None], spare: float, shared: bool
    ) -> None:
        super().__init__(census, regions, spare)
        self.shared = shared and not any(array.dtype.hasobject for array in census.blank.values())
        self.outputs: Outputs | None = None
        if census.levels is not None:
            allocate = shared_array if self.shared else self.allocate
            self.outputs = Outputs(census.levels, census.blank, allocate)
        self._parts: list[Part] = []

    def add(self, part: Part) -> None:
        self.unlabelled += part.unlabelled
        if self.outputs is not None and part.arrays is not None:
            self.outputs.place(part.keys, self.regions[part.region], part.arrays)
            part = part._replace(arrays=None)
        self._parts.append(part)

    def dataset(self, *, final: bool) -> xarray.Dataset:
        if final and self.outputs is not None:
            return self._completed(self.outputs, self._parts)
        outputs = self._new_outputs(self._parts)
        for name, array in self.outputs.arrays.items() if self.outputs else ():
            outputs.arrays[name][...] = array
        return self._completed(outputs, self._parts)

    def save(self, filed: Filed) -> tuple[list[Entry], Iterator[Entry]]:
        return [], map(self._entry, self._parts[filed.get(None, 0) :])

    def _entry(self, part: Part) -> Entry:
        if part.arrays is not None:
            return Entry(part.region, part.keys, part.arrays)
        assert self.outputs is not None
        arrays = self.outputs.read(part.keys, self.regions[part.region])
        return Entry(part.region, part.keys, arrays)

    def unsaved_bytes(self, filed: Filed) -> tuple[int, int]:
        parts = self._parts[filed.get(None, 0) :]
        groups = sum(len(part.keys) for part in parts)
        size = groups * self.census.group_output_bytes // len(self.regions)
        return size, len(parts) * len(self.census.blank)


class Receipts(Collector):
    """What the shares of a sink, such as `Write`, say that they have put out."""

    def __init__(self, census: Census, sink: OpenSink) -> None:
        super().__init__(census, (None,), 0)
        self.sink = sink
        self.receipts: list[Arrays] = []

    def add(self, part: Part) -> None:
        assert part.arrays is not None
        self.unlabelled += part.unlabelled
        self.receipts.append(part.arrays)

    def dataset(self, *, final: bool) -> xarray.Dataset:
        return self.sink.dataset(self.receipts, final)

    def save(self, filed: Filed) -> tuple[list[Entry], Iterator[Entry]]:
        return [], (Entry(0, [], receipt) for receipt in self.receipts[filed.get(None, 0) :])


def _plain(labels: Array) -> Array:
    """Text as NumPy strings, which files can hold."""
    text = labels.dtype.hasobject and all(isinstance(label, str) for label in labels)
    return labels.astype(str) if text else labels
